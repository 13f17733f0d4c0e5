"""Reads and checks the fields of the records that one rule matched, and numbers their labels."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import count, islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from orts_worker.messages.formats import wording
from orts_worker.messages.formats.columns import (
    Integers,
    Mask,
    Values,
    as_numbers,
    as_text,
    is_blank,
    lengths,
    objects,
)
from orts_worker.messages.formats.event_times import UNREADABLE, parse_times
from orts_worker.messages.formats.ids import Hashes, Ids
from orts_worker.messages.formats.mapping import Rule
from orts_worker.messages.formats.records import Records
from orts_worker.messages.formats.sources import FieldSource, inside
from orts_worker.messages.limits import MAX_NAME_LENGTH, MAX_VALUE
from orts_worker.messages.times import EARLIEST, HOUR, MILLISECOND

# Each rule's rows.
Matches = list[tuple[Rule, Integers]]


class Labels:
    """Numbers the names that rows carry, such as an experiment with its arm.

    A label is a tuple of one name for each of `fields`.
    """

    def __init__(self, *fields: str) -> None:
        self.fields = fields
        self.known: list[Any] = []
        # The lengths of each field's names so far, which spare most blocks a check of every row.
        self.lengths: dict[str, set[int]] = {field: set() for field in fields}
        self._numbers: defaultdict[Any, int] = defaultdict(count().__next__)

    def number(self, columns: Sequence[list[str]]) -> Integers:
        labels = zip(*columns, strict=True)
        numbers = np.fromiter(map(self._numbers.__getitem__, labels), np.int64, len(columns[0]))
        new = list(islice(reversed(self._numbers), len(self._numbers) - len(self.known)))
        self.known += reversed(new)
        for field, names in zip(self.fields, zip(*new, strict=True), strict=False):
            self.lengths[field].update(map(len, names))
        return numbers

    def number_of(self, label: tuple[str, ...]) -> int:
        """Number a label that was not read from a record, and so needs no check."""
        if label not in self._numbers:
            self.known.append(label)
        return self._numbers[label]


class Shared:
    """What the rules have in common. A time that several of them name is read once."""

    def __init__(
        self,
        records: Records,
        ids: Ids,
        matches: Matches,
        timestamps: Integers,
        now: int,
        strict: bool,
    ) -> None:
        self.records = records
        self.ids = ids
        self.strict = strict
        self.now = now
        self.stamps = np.minimum(timestamps, 2**62 // MILLISECOND) * MILLISECOND
        self.latest = np.where(timestamps < 0, now, np.minimum(self.stamps, now)) + HOUR
        self._matches = matches
        self._converted: dict[tuple[FieldSource, object], NDArray[Any]] = {}

    def converted(self, source: FieldSource, convert: Callable[[Values], NDArray[Any]]) -> NDArray[Any]:
        """A result for every record, of which only those in a rule with this source mean anything."""
        if (source, convert) not in self._converted:
            wanted = np.zeros(self.records.count, bool)
            for rule, rows in self._matches:
                wanted[rows] |= source in rule.fields.values()
            results = convert(self.records.read(source, wanted.nonzero()[0]))
            self._converted[source, convert] = np.empty(self.records.count, results.dtype)
            self._converted[source, convert][wanted] = results
        return self._converted[source, convert]


class Fields:
    """Reads one rule's fields from the records that meet it.

    Each method returns a value for every row, and notes in `faults` where that value is not to be used.
    """

    def __init__(self, shared: Shared, rule: Rule, rows: Integers) -> None:
        self.rows = rows
        # The first fault of each row, by its place in `rows`.
        self.faults: dict[int, str] = {}
        # The places of rows that give nothing and are no rejection either.
        self.ignored: list[int] = []
        self.records = shared.records
        self._shared = shared
        self._rule, self._sources = rule, rule.fields

    @contextmanager
    def among(self, places: Integers) -> Iterator["Fields"]:
        """Read only some of the rows, and take over their faults."""
        yield (some := Fields(self._shared, self._rule, self.rows[places]))
        for place, cause in some.faults.items():
            self.faults.setdefault(int(places[place]), cause)

    def has(self, field: str) -> bool:
        return field in self._sources

    def column(self, field: str, where: Mask | None = None) -> Values:
        rows = self.rows if where is None else self.rows[where]
        if field not in self._sources:
            return [None] * len(rows)
        return self._shared.records.read(self._sources[field], rows)

    def labels(self, labels: Labels, optional: str = "") -> Integers:
        """The number of each row's label."""
        lenient = not self._shared.strict
        texts = [as_text(self.column(field), lenient and field == "arm") for field in labels.fields]
        numbers = labels.number(texts)
        for field, names in zip(labels.fields, texts, strict=True):
            if 0 in labels.lengths[field]:
                self._explain_no_text(field, lengths(names) == 0, optional=field == optional)
            if max(labels.lengths[field]) > MAX_NAME_LENGTH:
                self._fault(field, lengths(names) > MAX_NAME_LENGTH, wording.too_long)
        return numbers

    def person(self, field: str, linking: bool = False) -> Hashes:
        """An id that is required. A row that has only a placeholder for it is ignored."""
        ids, source = self._shared.ids, self._sources[field]
        hashes = ids.read(source, self.rows)
        if not hashes.all():
            none = hashes == 0
            rows = self.rows[none]
            if not linking:
                hashes[none] = ids.last_resort(source, rows)
            none[none] = ~ids.has_placeholder(source, rows)
            self._explain_no_text(field, none, optional=False)
            self.ignored += (hashes == 0).nonzero()[0].tolist()
        return hashes

    def accounts(self) -> Hashes:
        """The account beside each unit. It is 0 if the row has only one id, or the unit cannot be linked."""
        ids = self._shared.ids
        units, accounts = (ids.read(self._sources[field], self.rows) for field in ("unit", "account"))
        return np.where((units != 0) & (units != accounts), accounts, np.uint64(0))

    def event_ids(self, field: str) -> Hashes:
        if field not in self._sources:
            return np.zeros(len(self.rows), np.uint64)
        ids, source = self._shared.ids, self._sources[field]
        hashes = ids.read(source, self.rows, tallied=False)
        if not hashes.all():
            none = hashes == 0
            rows = self.rows[none]
            hashes[none] = ids.last_resort(source, rows)
            none[none] = ~ids.has_placeholder(source, rows)
            self._explain_no_text(field, none, optional=True)
        return hashes

    def values(self, field: str) -> NDArray[np.float64]:
        """A value that is absent or faulty is 0."""
        lenient = not self._shared.strict
        values = as_numbers(self.column(field), quoted=lenient)
        if (unusable := ~((values >= 0) & (values <= MAX_VALUE))).any():
            unread = np.isnan(values)
            wrong = unread & ~self._blank_among(field, unread, empty_too=lenient)
            self._fault(field, wrong, wording.not_a_number)
            self._fault(field, unusable & ~unread, partial(wording.bad_number, limit=MAX_VALUE), values)
            values[unusable] = 0
        return values

    def fault_broken(self, *sources: FieldSource) -> None:
        """Fault the rows in which one of these lies inside a string of broken JSON."""
        for keys, broken in self.records.broken.items():
            if any(inside(keys, *sources)):
                for place in np.isin(self.rows, list(broken)).nonzero()[0].tolist():
                    self.faults.setdefault(place, broken[int(self.rows[place])])

    def times(self, required: bool = False) -> Integers:
        shared, rows = self._shared, self.rows
        source = self._sources.get("time")
        times = shared.converted(source, parse_times)[rows] if source else np.full(len(rows), UNREADABLE)
        if (unreadable := times == UNREADABLE).any():
            absent = self._blank_among("time", unreadable, empty_too=not shared.strict)
            self._fault("time", unreadable & ~absent, wording.not_a_time)
            reason = "" if required else ", and the record has no timestamp"
            stamps = shared.stamps[rows]
            self._fault(
                "time", absent & (required | (stamps < 0)), lambda name, _: wording.missing(name) + reason
            )
            times[absent] = stamps[absent]
        if (ahead := times > shared.latest[rows]).any():
            self._impossible(times > shared.now + HOUR, "over an hour in the future")
            self._impossible(ahead, "over an hour after the record's timestamp")
        self._impossible(times < EARLIEST, "before 2000")
        return times

    def _impossible(self, where: Mask, problem: str) -> None:
        self._fault("time", where, lambda _, value: wording.impossible_time(value, problem))

    def _explain_no_text(self, field: str, where: Mask, optional: bool) -> None:
        self._fault(field, where & ~self._blank_among(field, where) if optional else where, wording.no_text)

    def _blank_among(self, field: str, where: Mask, empty_too: bool = True) -> Mask:
        values = objects(self.column(field, where))
        blank = np.zeros(len(where), bool)
        blank[where] = is_blank(values) if empty_too else values == objects([None])
        return blank

    def _fault(
        self, field: str, where: Mask, cause: Callable[[str, Any], str], values: NDArray[Any] | None = None
    ) -> None:
        if not where.any():
            return
        # Say where the field was looked for, if that is not plain.
        source = str(self._sources.get(field, field))
        name = field if source == field else f"{field} ({source})"
        found: Sequence[Any] = self.column(field, where) if values is None else values[where].tolist()
        for place, value in zip(where.nonzero()[0].tolist(), found, strict=True):
            if place not in self.faults:
                self.faults[place] = cause(name, value)
