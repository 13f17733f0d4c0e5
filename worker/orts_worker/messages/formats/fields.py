"""Reads and checks the fields of the records that one rule matched."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from orts_worker.messages.events import hash_ids
from orts_worker.messages.formats import wording
from orts_worker.messages.formats.columns import (
    Integers,
    Mask,
    Objects,
    attempt,
    by_type,
    factorize,
    is_blank,
    is_null,
)
from orts_worker.messages.formats.event_times import EARLIEST, UNREADABLE, parse_times
from orts_worker.messages.formats.mapping import Rule
from orts_worker.messages.formats.records import Records, as_text
from orts_worker.messages.limits import MAX_NAME_LENGTH, MAX_VALUE
from orts_worker.messages.times import HOUR, MILLISECOND

_EMPTY_ID = hash_ids([""])[0]


class Fields:
    """Each method returns a value for every row, and notes in `faults` where that value is not to be used."""

    def __init__(self, records: Records, rule: Rule, rows: Integers, strict: bool) -> None:
        self.rows = rows
        # The first fault of each row, by its place in `rows`.
        self.faults: dict[int, str] = {}
        self._records = records
        self._rule = rule
        self._strict = strict

    def column(self, field: str) -> Objects:
        if field not in self._rule.fields:
            return np.empty(len(self.rows), object)
        return self._records.read(self._rule.fields[field], self.rows)

    def labels(
        self, first: str, second: str, second_required: bool
    ) -> tuple[Integers, list[tuple[str, str]]]:
        """Each row's place among the distinct pairs of two names."""
        pairs = zip(self._texts(first, True), self._texts(second, second_required), strict=True)
        places, labels = factorize(pairs, len(self.rows))
        self._check_names(first, places, [label[0] for label in labels], True)
        self._check_names(second, places, [label[1] for label in labels], second_required)
        return places, labels

    def names(self, field: str) -> list[str]:
        names = self._texts(field, True)
        self._check_names(field, np.arange(len(names)), names, True)
        return names

    def ids(self, field: str) -> NDArray[np.uint64]:
        hashes = hash_ids(self._texts(field, True))
        self._fault(hashes == _EMPTY_ID, lambda _: f"{self._named(field)} is empty")
        return hashes

    def optional_ids(self, field: str) -> NDArray[np.uint64]:
        texts = self._texts(field, False)
        if not any(texts):
            return np.zeros(len(texts), np.uint64)
        hashes = hash_ids(texts)
        return np.where(hashes == _EMPTY_ID, 0, hashes)

    def values(self, field: str) -> NDArray[np.float64]:
        column, name = self.column(field), self._named(field)
        values = np.zeros(len(column))
        wrong = np.zeros(len(column), bool)
        for kind, where in by_type(column):
            if kind is float:
                values[where] = column[where]
            elif kind is int:
                values[where] = column[where].clip(-1e300, 1e300)
            elif kind is str and not self._strict:
                where &= column != ""
                values[where] = attempt(float, column[where].tolist(), lambda _: np.nan)
                wrong |= where & np.isnan(values)
            elif kind is not type(None):
                wrong |= where
        self._fault(wrong, lambda place: wording.wrong_type(name, "a number", column[place]))
        in_range = (values >= 0) & (values <= MAX_VALUE)
        self._fault(~in_range, lambda place: wording.bad_number(name, float(values[place]), MAX_VALUE))
        return values

    def times(self, timestamps: Integers, now: int, required: bool = False) -> Integers:
        column, name = self.column("time"), self._named("time")
        stamps = timestamps[self.rows].clip(-1, 2**62 // MILLISECOND) * MILLISECOND
        stamped = stamps >= 0
        times = parse_times(column)
        absent = unreadable = times == UNREADABLE
        if unreadable.any():
            absent = self._absent(column)
            self._fault(unreadable & ~absent, lambda place: wording.not_a_time(name, column[place]))
            reason = "" if required else ", and the record has no timestamp"
            self._fault(absent & (required | ~stamped), lambda _: wording.missing(name) + reason)
            times = np.where(absent, stamps, times)

        def impossible(place: int, problem: str) -> str:
            origin = "the record's timestamp" if absent[place] else wording.shown(column[place])
            return f"impossible time: {origin} is {problem}"

        self._fault(times < EARLIEST, lambda place: impossible(place, "before 2000"))
        self._fault(times > now + HOUR, lambda place: impossible(place, "over an hour in the future"))
        ahead = stamped & (times > stamps + HOUR)
        self._fault(ahead, lambda place: impossible(place, "over an hour after the record's timestamp"))
        return times

    def _texts(self, field: str, required: bool) -> list[str]:
        column, name = self.column(field), self._named(field)
        texts, unspelled = as_text(column, booleans=field == "arm" and not self._strict)
        if unspelled.any():
            null = is_null(column)
            self._fault(null & required, lambda _: wording.missing(name))
            wanted = "text or a whole number"
            self._fault(unspelled & ~null, lambda place: wording.wrong_type(name, wanted, column[place]))
        return texts

    def _check_names(self, field: str, places: Integers, names: list[str], required: bool) -> None:
        sizes = np.fromiter(map(len, names), np.int64, len(names))
        if required and not sizes.all():
            self._fault((sizes == 0)[places], lambda _: f"{self._named(field)} is empty")
        if (long := sizes > MAX_NAME_LENGTH).any():
            cause = f"{self._named(field)} is longer than the limit of {MAX_NAME_LENGTH} characters"
            self._fault(long[places], lambda _: cause)

    def _absent(self, column: Objects) -> Mask:
        return is_null(column) if self._strict else is_blank(column)

    def _named(self, field: str) -> str:
        """The field, and where it was looked for if that is not plain."""
        source = str(self._rule.fields.get(field, field))
        return field if source == field else f"{field} ({source})"

    def _fault(self, where: Mask, cause: Callable[[int], str]) -> None:
        for place in np.flatnonzero(where).tolist():
            if place not in self.faults:
                self.faults[place] = cause(place)
