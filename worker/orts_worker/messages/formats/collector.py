"""Gathers what each rule read into one `Events`."""

from collections import Counter, defaultdict

import numpy as np

from orts_worker.messages.demand import Demand
from orts_worker.messages.errors import InvalidInput
from orts_worker.messages.events import (
    CONVERSION,
    EXPOSURE,
    LINK,
    Events,
    Rejection,
    Rows,
    UpstreamBatch,
    in_use,
)
from orts_worker.messages.formats.columns import Integers, spelled
from orts_worker.messages.formats.counts import read_arms, read_metrics, read_segments
from orts_worker.messages.formats.fields import Fields, Labels
from orts_worker.messages.formats.mapping import Rule
from orts_worker.messages.formats.records import Records
from orts_worker.messages.formats.sources import FieldSource, inside, tested
from orts_worker.messages.formats.wants import Wants, attribute_values

_DTYPES = {"exposure": EXPOSURE, "conversion": CONVERSION, "link": LINK}


class Collector:
    """Turns each rule's fields into rows of events. It lives for one call of `Decoder.decode`."""

    def __init__(self, demand: Demand | None, wants: Wants, strict: bool) -> None:
        self.placeholders: Counter[str] = Counter()
        self._start = 0
        self._causes: dict[int, str] = {}
        # These are reported like rejections, though their records' events are kept.
        self._blemishes: dict[int, str] = {}
        self._demand = demand
        self._wants = wants
        self._strict = strict
        self._tables: dict[str, list[Rows]] = {kind: [] for kind in _DTYPES}
        self._arms, self._targets = Labels("experiment", "arm"), Labels("goal", "experiment")
        self._cells = Labels()
        self._cells.number_of(())
        self._counts: list[UpstreamBatch] = []

    def begin_block(self, start: int, causes: dict[int, str]) -> None:
        """Rows count from `start` until the next block begins."""
        self._start = start
        self._causes |= {start + row: cause for row, cause in causes.items()}

    def add(self, rule: Rule, fields: Fields) -> None:
        match rule.kind:
            case "exposure":
                self._add_exposures(fields)
            case "conversion":
                self._add_conversions(rule, fields)
            case "link":
                self._add_links(fields)
            case _:
                self._add_counts(fields)
        if fields.faults and not rule.incidental:
            rows = (self._start + fields.rows[list(fields.faults)]).tolist()
            self._causes.update(zip(rows, fields.faults.values(), strict=True))

    def events(self) -> Events:
        links = self._merged("link")
        if len(links):
            links = links.compress(
                (links["unit"] != links["other"]) & ~np.isin(links["row"], list(self._causes))
            )
        exposures, conversions = self._merged("exposure"), self._merged("conversion")
        return Events(
            exposures,
            in_use(exposures, "label", self._arms.known),
            conversions,
            in_use(conversions, "label", self._targets.known),
            cells=[tuple(attribute_values(list(cell))) for cell in self._cells.known],
            links=links,
            counts=sorted(self._counts, key=lambda counts: counts.row),
            rejections=list(map(Rejection._make, sorted((self._causes | self._blemishes).items()))),
            placeholders=self.placeholders,
        )

    def _add_exposures(self, fields: Fields) -> None:
        table = _without(self._table("exposure", fields, fields.labels(self._arms)), fields)
        if self._wants.attributes:
            self._find_cells(table, fields.records)
        self._tables["exposure"].append(table)

    def _find_cells(self, table: Rows, records: Records) -> None:
        """Give each exposure the cell of its experiment's attributes."""
        numbers = table["label"].astype(np.intp)
        alike: defaultdict[tuple[FieldSource, ...], list[int]] = defaultdict(list)
        for number in _distinct(numbers):
            if sources := self._wants.attributes.get(self._arms.known[number][0]):
                alike[sources].append(number)
        for sources, labels in alike.items():
            (chosen,) = np.isin(numbers, labels, kind="table").nonzero()
            rows = table["row"].take(chosen) - self._start
            table["cell"][chosen] = self._cells.number(
                [spelled(records.read(each, rows)) for each in sources]
            )

    def _add_conversions(self, rule: Rule, fields: Fields) -> None:
        labels = fields.labels(self._targets, optional="experiment")
        table = self._table("conversion", fields, labels)
        unusable = set(fields.faults)
        places = self._of_use(labels)
        with fields.among(places) as some:
            table["value"][places], table["id"][places] = some.values("value"), some.event_ids("id")
            some.fault_broken(*(rule.fields[field] for field in ("value", "id") if field in rule.fields))
        if self._demand:
            self._excuse(fields, labels, unusable, self._demand)
        table = _without(table, fields)
        self._tables["conversion"] += (
            self._narrowed(table, fields.records) if self._wants.narrowed else [table]
        )

    def _of_use(self, labels: Integers) -> Integers:
        """The places of the conversions whose value and id matter. Most of a site's events are no goal."""
        if self._strict or not (demand := self._demand):
            return np.arange(len(labels))
        wanted = [number for number in _distinct(labels) if demand.wants(self._targets.known[number][0])]
        return np.isin(labels, wanted).nonzero()[0]

    def _excuse(self, fields: Fields, labels: Integers, unusable: set[int], demand: Demand) -> None:
        """Withdraw the faults that need cost no experiment a conversion.

        The places that are not `unusable` have only a faulty value or id.
        """
        for place in list(fields.faults):
            goal, _ = self._targets.known[labels[place]]
            if not demand.wants(goal):
                if not self._strict:
                    del fields.faults[place]
                    fields.ignored.append(place)
            elif place in unusable or self._hides_a_where(goal, int(fields.rows[place]), fields.records):
                continue
            elif goal not in demand.valued:
                del fields.faults[place]
            elif goal in demand.counted:
                row = self._start + int(fields.rows[place])
                self._blemishes[row] = f"{fields.faults.pop(place)}; the conversion counts without it"

    def _hides_a_where(self, goal: str, row: int, records: Records) -> bool:
        sources = list(tested(*self._wants.narrowed.get(goal, {}).values()))
        return any(row in broken and any(inside(keys, *sources)) for keys, broken in records.broken.items())

    def _narrowed(self, table: Rows, records: Records) -> list[Rows]:
        """The plain rows that are wanted, and then a further row for each `where` that a conversion meets."""
        assert self._demand
        numbers, rows = table["label"].astype(np.intp), table["row"] - self._start
        plain = np.ones(len(table), bool)
        tables = []
        for number in _distinct(numbers):
            goal, experiment = self._targets.known[number]
            if goal not in self._wants.narrowed:
                continue
            among = np.zeros(records.count, bool)
            among[rows[numbers == number]] = True
            for label, condition in self._wants.narrowed[goal].items():
                met = records.matching(condition, among)[rows]
                tables.append(table.compress(met))
                tables[-1]["label"] = self._targets.number_of((label, experiment))
                if goal not in self._demand.goals:
                    plain &= ~met
        return [table.compress(plain), *tables]

    def _add_links(self, fields: Fields) -> None:
        table = np.zeros(len(fields.rows), LINK)
        table["row"] = self._start + fields.rows
        table["unit"] = fields.person("unit", linking=True)
        table["login"] = login = fields.has("account")
        table["other"] = fields.person("account" if login else "other", linking=True)
        table["time"] = fields.times()
        self._tables["link"].append(_without(table, fields))

    def _table(self, kind: str, fields: Fields, labels: Integers) -> Rows:
        """The columns that exposures and conversions share."""
        table = np.zeros(len(fields.rows), _DTYPES[kind])
        table["row"] = self._start + fields.rows
        table["label"] = labels
        table["unit"] = fields.person("unit")
        if fields.has("account"):
            table["account"] = fields.accounts()
        table["time"] = fields.times()
        return table

    def _add_counts(self, fields: Fields) -> None:
        numbers = fields.labels(labels := Labels("experiment"))
        times = fields.times(required=True)
        columns = map(fields.column, ("arms", "metrics", "segments"))
        for place, (arms, metrics, segments) in enumerate(zip(*columns, strict=True)):
            if place not in fields.faults:
                row, (experiment,) = self._start + int(fields.rows[place]), labels.known[numbers[place]]
                try:
                    totals = read_arms(arms)
                    by_metric = read_metrics(metrics, totals)
                    further = by_metric, read_segments(segments, totals, by_metric)
                    self._counts.append(UpstreamBatch(row, experiment, int(times[place]), totals, *further))
                except InvalidInput as error:
                    fields.faults[place] = str(error)

    def _merged(self, kind: str) -> Rows:
        tables = self._tables[kind]
        if len(tables) < 2:
            return tables[0] if tables else np.empty(0, _DTYPES[kind])
        # As plain bytes, since numpy would join structured arrays field by field.
        table = np.concatenate([each.view(np.uint8) for each in tables]).view(_DTYPES[kind])
        in_order = (table["row"][1:] >= table["row"][:-1]).all()
        return table if in_order else table.take(np.argsort(table["row"], kind="stable"))


def _distinct(numbers: Integers) -> list[int]:
    distinct: list[int] = np.bincount(numbers).nonzero()[0].tolist()
    return distinct


def _without(table: Rows, fields: Fields) -> Rows:
    """Leave out the rows that are faulty or ignored."""
    if not (places := [*fields.faults, *fields.ignored]):
        return table
    kept = np.ones(len(table), bool)
    kept[places] = False
    # Many times faster than a mask's index, which copies field by field.
    return table.compress(kept)
