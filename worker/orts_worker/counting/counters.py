"""What became of each experiment's events, as running totals."""

from enum import IntEnum, auto
from operator import add

import numpy as np

from orts_worker.counting.attribution import Contribution, Fate
from orts_worker.counting.schedule import NEVER
from orts_worker.counting.table import Column, Mask, Table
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
    # For each of the same three, how many came with an import. These are not in the others.
    EXPOSURES_INHERITED = auto()
    LATE_INHERITED = auto()
    UNENROLLED_INHERITED = auto()
    # Of the exposures that enrol, and of those that are late or do not.
    EARLIEST_EXPOSURE = auto()
    LATEST_EXPOSURE = auto()
    LATEST_REFUSED = auto()
    # Units that counted in a batch before this time are no longer remembered.
    FORGOTTEN_UNTIL = auto()


_COLUMNS = len(Fate) + len(Counter)
_RECEIVED = slice(Counter.EXPOSURES, Counter.UNENROLLED + 1)
_KNOWN = slice(Counter.EXPOSURES_KNOWN, Counter.UNENROLLED_KNOWN + 1)
_INHERITED = slice(Counter.EXPOSURES_INHERITED, Counter.UNENROLLED_INHERITED + 1)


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
        self.table[number, _KNOWN] = self.table[number, _RECEIVED]

    def inherit(self, number: int, exported: list[int]) -> None:
        row = self.table[number]
        row[:] = exported
        row[_INHERITED] += row[_RECEIVED]
        row[_RECEIVED] = row[_KNOWN] = 0

    def receive(
        self, owner: Column, time: Column, late: Mask, unenrolled: Mask, inherited: Mask, backfill: bool
    ) -> None:
        """Count exposures as they come, but for those that an import or a backfill may have brought again."""
        new = ~inherited
        received = np.column_stack(
            [self._by_owner(owner[own]) for own in (new, late & new, unenrolled & new)]
        )
        if backfill:
            again = np.minimum(received, self.table[:, _KNOWN])
            self.table[:, _KNOWN] -= again
            received -= again
        self.table[:, _RECEIVED] += received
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

    def include_new(self, kept: Table, received: Column, terms: CountingRules) -> None:
        """Count the exposures that `receive` passed over, though the shard had nothing like them.

        `received` is how many it did count for each experiment, of the lot from which these were kept.
        """
        owner = kept["owner"]
        inherited = self._by_owner(owner[kept["time"] <= terms.inherited_until.take(owner)])
        self.table[:, Counter.EXPOSURES_INHERITED] += inherited
        missed = np.maximum(self._by_owner(owner) - inherited - received, 0)
        self.table[:, [Counter.EXPOSURES, Counter.EXPOSURES_KNOWN]] += missed[:, None]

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

    def read(self, number: int) -> EventCounts:
        row = np.maximum(self.table[number], 0).tolist()
        exposures, late, unenrolled = map(add, row[_RECEIVED], row[_INHERITED])
        return EventCounts(
            exposures=exposures,
            repeated_exposures=max(0, exposures - late - unenrolled - row[Counter.UNITS]),
            late_exposures=late,
            unenrolled_exposures=unenrolled,
            units_in_two_arms=row[Counter.IN_TWO_ARMS],
            late_conversions=row[Fate.LATE],
            conversions=row[Counter.CONVERSIONS],
            conversions_without_exposure=max(0, row[Counter.CONVERSIONS] - sum(row[: len(Fate)])),
            conversions_before_exposure=row[Fate.BEFORE_EXPOSURE],
            conversions_after_window=row[Fate.AFTER_WINDOW],
        )

    def _by_owner(self, owner: Column) -> Column:
        return np.bincount(owner, minlength=len(self))
