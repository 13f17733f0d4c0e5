"""Applies a mapping to a run of Kafka records."""

from collections.abc import Container, Sequence

import numpy as np

from orts_worker.messages.errors import InvalidInput
from orts_worker.messages.events import CONVERSION, EXPOSURE, LINK, Counts, Events, Rejection, Rows
from orts_worker.messages.formats import wording
from orts_worker.messages.formats.columns import Integers, Mask, is_blank
from orts_worker.messages.formats.counts import read_arms
from orts_worker.messages.formats.fields import Fields
from orts_worker.messages.formats.layout import Layout
from orts_worker.messages.formats.mapping import Mapping, Rule
from orts_worker.messages.formats.parsing import parse_records
from orts_worker.messages.formats.records import Headers, Records
from orts_worker.messages.formats.registry import Registry
from orts_worker.messages.formats.sources import Field, Header, leaves

_Label = tuple[str, str]


class Decoder:
    def __init__(self, mapping: Mapping, registry: Registry) -> None:
        sources = [leaf for source in mapping.sources() for leaf in leaves(source)]
        self.needs_headers = any(isinstance(source, Header) for source in sources)
        self._mapping = mapping
        self._registry = registry
        self._layout = Layout(source.keys for source in sources if isinstance(source, Field))

    def decode(
        self,
        values: Sequence[bytes | None],
        timestamps: Integers,
        now: int,
        headers: Headers | None = None,
        goals: Container[str] | None = None,
    ) -> Events:
        """A record that cannot be used becomes one rejection and nothing else.

        `timestamps` are the records' own, in milliseconds, with -1 for none; `now` is in microseconds.
        Given the declared `goals`, a faulty conversion of another goal is other traffic and no rejection,
        unless the format is strict. The only error raised is `RegistryUnavailable`.
        """
        structs, causes = parse_records(values, self._layout, self._registry)
        records = Records(self._layout, structs, headers)
        return _Run(self._mapping, records, causes, timestamps, now, goals).events()


class _Run:
    """One call of `decode`."""

    def __init__(
        self,
        mapping: Mapping,
        records: Records,
        causes: dict[int, str],
        timestamps: Integers,
        now: int,
        goals: Container[str] | None,
    ) -> None:
        self._mapping = mapping
        self._records = records
        self._causes = causes
        self._timestamps = timestamps
        self._now = now
        self._goals = None if mapping.strict else goals
        self._tables: dict[str, list[Rows]] = {"exposure": [], "conversion": [], "link": []}
        self._labels: dict[str, list[_Label]] = {"exposure": [], "conversion": []}
        self._counts: list[Counts] = []

    def events(self) -> Events:
        mapping, records = self._mapping, self._records
        for envelope in mapping.envelopes:
            for row, cause in records.broken_at(envelope).items():
                self._causes.setdefault(row, f"inside {Field(envelope)}, {cause}")
        wanted = self._unrejected() & ~records.matching(mapping.exclude)
        unmatched = wanted.copy()
        for rule in mapping.rules:
            if not rule.incidental and unmatched.any():
                matched = unmatched & records.matching(rule.when)
                unmatched &= ~matched
                self._apply(rule, matched)
        if mapping.strict:
            self._reject_unmatched(np.flatnonzero(unmatched))
        wanted &= self._unrejected()
        for rule in mapping.rules:
            if rule.incidental:
                self._apply(rule, wanted)
        return Events(
            *_used_labels(self._merged("exposure", EXPOSURE), self._labels["exposure"]),
            *_used_labels(self._merged("conversion", CONVERSION), self._labels["conversion"]),
            links=self._merged("link", LINK),
            counts=sorted(self._counts, key=lambda counts: counts.row),
            rejections=list(map(Rejection._make, sorted(self._causes.items()))),
        )

    def _apply(self, rule: Rule, matched: Mask) -> None:
        if rule.unless and matched.any():
            matched = matched & ~self._records.matching(rule.unless)
        rows = np.flatnonzero(matched)
        if rule.incidental:
            for field in ("other", "unit"):
                rows = rows[~is_blank(self._records.read(rule.fields[field], rows))]
        if len(rows) == 0:
            return
        fields = Fields(self._records, rule, rows, self._mapping.strict)
        if rule.kind == "counts":
            self._read_counts(fields)
        else:
            read = {"exposure": self._exposures, "conversion": self._conversions, "link": self._links}
            table = read[rule.kind](fields)
            table["row"] = rows
            table["time"] = fields.times(self._timestamps, self._now)
            self._keep(rule, table, fields.faults)
        if not rule.incidental:
            self._causes.update(zip(rows[list(fields.faults)].tolist(), fields.faults.values(), strict=True))

    def _exposures(self, fields: Fields) -> Rows:
        table = np.empty(len(fields.rows), EXPOSURE)
        table["label"] = self._label("exposure", *fields.labels("experiment", "arm", second_required=True))
        table["unit"] = fields.ids("unit")
        return table

    def _conversions(self, fields: Fields) -> Rows:
        table = np.empty(len(fields.rows), CONVERSION)
        table["label"] = self._label(
            "conversion", *fields.labels("goal", "experiment", second_required=False)
        )
        table["unit"] = fields.ids("unit")
        table["value"] = fields.values("value")
        table["id"] = fields.optional_ids("id")
        return table

    def _links(self, fields: Fields) -> Rows:
        table = np.empty(len(fields.rows), LINK)
        table["unit"] = fields.ids("unit")
        table["other"] = fields.ids("other")
        return table

    def _read_counts(self, fields: Fields) -> None:
        experiments = fields.names("experiment")
        times = fields.times(self._timestamps, self._now, required=True)
        for place, arms in enumerate(fields.column("arms")):
            if place not in fields.faults:
                try:
                    row, time = int(fields.rows[place]), int(times[place])
                    self._counts.append(Counts(row, experiments[place], time, read_arms(arms)))
                except InvalidInput as error:
                    fields.faults[place] = str(error)

    def _label(self, kind: str, places: Integers, labels: list[_Label]) -> Integers:
        earlier = len(self._labels[kind])
        self._labels[kind] += labels
        return places + earlier

    def _keep(self, rule: Rule, table: Rows, faults: dict[int, str]) -> None:
        """Keep the sound rows, and leave in `faults` those that are worth a rejection."""
        sound = table["unit"] != table["other"] if rule.kind == "link" else np.ones(len(table), bool)
        sound[list(faults)] = False
        self._tables[rule.kind].append(table if sound.all() else table.compress(sound))
        if rule.kind == "conversion" and self._goals is not None:
            for place in list(faults):
                if self._labels["conversion"][table["label"][place]][0] not in self._goals:
                    del faults[place]

    def _reject_unmatched(self, rows: Integers) -> None:
        """Blame the field that the first rule tests."""
        tests = [test for rule in self._mapping.rules for group in rule.when for test in group]
        if len(rows) == 0 or not tests:
            return
        source = tests[0].source
        known = ", ".join(sorted({word for test in tests if test.source == source for word in test.words}))
        for row, value in zip(rows.tolist(), self._records.read(source, rows), strict=True):
            self._causes[row] = (
                wording.missing(str(source))
                if value is None
                else f"unknown kind of message: {source} is {wording.shown(value)}; the kinds are {known}"
            )

    def _unrejected(self) -> Mask:
        mask = np.ones(len(self._timestamps), bool)
        mask[list(self._causes)] = False
        return mask

    def _merged(self, kind: str, dtype: np.dtype[np.void]) -> Rows:
        tables = self._tables[kind]
        if len(tables) < 2:
            return tables[0] if tables else np.empty(0, dtype)
        table = np.concatenate(tables)
        return table.take(np.argsort(table["row"], kind="stable"))


def _used_labels(table: Rows, labels: list[_Label]) -> tuple[Rows, list[_Label]]:
    """List each label once, and none that only a rejected record had."""
    used = np.flatnonzero(np.bincount(table["label"], minlength=len(labels)))
    if len(used) == len(labels) == len(set(labels)):
        return table, labels
    places: dict[_Label, int] = {}
    renumbered = np.zeros(len(labels), np.uint32)
    renumbered[used] = [places.setdefault(labels[place], len(places)) for place in used.tolist()]
    table["label"] = renumbered[table["label"]]
    return table, list(places)
