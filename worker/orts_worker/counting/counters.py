"""What became of each experiment's events, as running totals."""

from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum, auto

import numpy as np

from orts_worker.counting.attribution import Contribution, Fate
from orts_worker.counting.schedule import NEVER
from orts_worker.counting.table import Column, Mask
from orts_worker.counting.terms import CountingRules
from orts_worker.messages.outputs import EventCounts


class Counter(IntEnum):
    """The columns of `Counters`. Those before the first here are the fates of conversions."""

    CONVERSIONS = len(Fate)
    UNITS = auto()
    IN_TWO_ARMS = auto()
    EXPOSURES = auto()
    LATE = auto()
    UNENROLLED = auto()
    # For each of the three above, how many that were already counted a backfill has yet to meet again.
    EXPOSURES_KNOWN = auto()
    LATE_KNOWN = auto()
    UNENROLLED_KNOWN = auto()
    # Of the exposures that enrol, and of those that are late or do not.
    EARLIEST_EXPOSURE = auto()
    LATEST_EXPOSURE = auto()
    LATEST_REFUSED = auto()
    # Units that counted in a batch before this time are no longer remembered.
    FORGOTTEN_UNTIL = auto()


_COLUMNS = len(Fate) + len(Counter)
RECEIVED = slice(Counter.EXPOSURES, Counter.UNENROLLED + 1)
KNOWN = slice(Counter.EXPOSURES_KNOWN, Counter.UNENROLLED_KNOWN + 1)


class Counters:
    """Running totals of what became of each experiment's events.

    A row for each experiment's number. A late event can lower a figure, as when it explains another.
    """

    def __init__(self, stored: bytes) -> None:
        self.table: Column = np.frombuffer(stored, "<i8").reshape(-1, _COLUMNS).copy()

    def __len__(self) -> int:
        return len(self.table)

    def __getitem__(self, counter: int) -> Column:
        return self.table[:, counter]

    def start(self, number: int) -> None:
        if number == len(self.table):
            self.table = np.vstack([self.table, np.zeros(_COLUMNS, np.int64)])
        self.table[number] = 0
        self.table[number, [Counter.EARLIEST_EXPOSURE, Counter.LATEST_EXPOSURE]] = NEVER, -1

    def begin_backfill(self, number: int) -> None:
        self.table[number, KNOWN] = self.table[number, RECEIVED]

    def receive(self, owner: Column, time: Column, late: Mask, unenrolled: Mask) -> None:
        """Count exposures as they come."""
        kinds = owner, owner[late], owner[unenrolled]
        self.table[:, RECEIVED] += np.column_stack([np.bincount(own, minlength=len(self)) for own in kinds])
        if (refused := late | unenrolled).any():
            np.maximum.at(self[Counter.LATEST_REFUSED], owner[refused], time[refused])
            owner, time = owner[~refused], time[~refused]
        for counter, extreme in (
            (Counter.EARLIEST_EXPOSURE, np.minimum),
            (Counter.LATEST_EXPOSURE, np.maximum),
        ):
            # `at` is slow on a column whose items are not adjacent.
            extreme.at(column := self[counter].copy(), owner, time)
            self.table[:, counter] = column

    def tally(self, contribution: Contribution, sign: int, terms: CountingRules) -> None:
        counted, _, fates = contribution
        if counted:
            changeable = counted["start"] >= terms.horizon.take(counted["owner"])
            units = (counted["others"] + 1) * changeable
            for counter, own in ((Counter.UNITS, units), (Counter.IN_TWO_ARMS, units * counted["two_arms"])):
                self.table[:, counter] += sign * np.bincount(counted["owner"], own, len(self)).astype(
                    np.int64
                )
        if fates:
            cells = np.bincount(fates["owner"] * len(Fate) + fates["fate"], minlength=len(self) * len(Fate))
            self.table[:, : len(Fate)] += sign * cells.reshape(-1, len(Fate))

    @contextmanager
    def keeping_late(self) -> Iterator[None]:
        """Wrap a recount, in which a conversion that did count looks late if its batch is now final."""
        late = self[Fate.LATE].copy()
        yield
        fallen = np.maximum(late - self[Fate.LATE], 0)
        self.table[:, Fate.LATE] += fallen
        self.table[:, Fate.COUNTED] -= fallen

    def read(self, number: int) -> EventCounts:
        row = np.maximum(self.table[number], 0).tolist()
        exposures, late, unenrolled = row[RECEIVED]
        explained = int(self.table[number, : len(Fate)].sum())
        return EventCounts(
            exposures=exposures,
            repeated_exposures=max(0, exposures - late - unenrolled - row[Counter.UNITS]),
            late_exposures=late,
            unenrolled_exposures=unenrolled,
            units_in_two_arms=row[Counter.IN_TWO_ARMS],
            late_conversions=row[Fate.LATE],
            conversions=row[Counter.CONVERSIONS],
            conversions_without_exposure=max(0, row[Counter.CONVERSIONS] - explained),
            conversions_before_exposure=row[Fate.BEFORE_EXPOSURE],
            conversions_after_window=row[Fate.AFTER_WINDOW],
        )
