"""Each batch's running sums, kept as changes that add and subtract exactly."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from fractions import Fraction
from functools import partial
from itertools import chain

import numpy as np

from orts_worker.bandit.tally import Tally
from orts_worker.counting.attribution import Contribution
from orts_worker.counting.batch_tallies import BatchTallies, Cell
from orts_worker.counting.enrolment import Enrolment
from orts_worker.counting.parts import Parts, Stored
from orts_worker.counting.runs import Runs
from orts_worker.counting.schedule import NEVER
from orts_worker.counting.table import (
    NO_ROWS,
    Column,
    Table,
    fingerprint,
    first_of_each,
    grouping_order,
    narrowest,
)
from orts_worker.messages.goals import GOAL
from orts_worker.messages.times import DAY

# A row's `what` holds its arm, cell, metric and figure, from the top down.
_ARM_SHIFT, _CELL_SHIFT, _METRIC_SHIFT = 36, 24, 8
_EXPOSURES, _CONVERSIONS, _SUM, _SQUARES = 0, 1, 2, 128
# Values are summed in fixed point, with a figure for each of their digits to the base 2^27. So sums are exact
# at any scale, and the same in any order.
_DIGIT_BITS = 27
_POINT = 1_134
# A spread this far below the sum of squares is only the rounding of each unit's square.
_ROUNDING = 2.0**-50

# By `what`.
Sums = dict[int, int]


class Tallies:
    """The sums of every batch that is not final. Rows are changes: an `amount` of `what` in a batch.

    Their `owner` is the experiment, their `time` the batch's start, and their `unit` a hash of both.
    """

    def __init__(self, stored: Stored) -> None:
        self._runs = Runs(stored, partial(_summed, keep_batches=True))
        # The batches that each experiment has, which some of them may since have left empty. An empty
        # one keeps a row, so that a restart finds the same.
        self._starts: defaultdict[int, list[int]] = defaultdict(list)
        self._cached: defaultdict[int, dict[int, dict[str, BatchTallies]]] = defaultdict(dict)
        for rows in self._runs.scan():
            self._note_batches(rows)

    def parts(self) -> Parts:
        return self._runs.parts()

    def add(self, changes: Table) -> None:
        """Take changes that are sorted by unit."""
        self._runs.add(changes)
        self._note_batches(changes)

    def starts(self, owner: int, since: int, until: int = NEVER) -> list[int]:
        """The starts of an experiment's batches between two times, in order."""
        starts = self._starts[owner]
        return starts[bisect_left(starts, since) : bisect_left(starts, until)]

    def totals(self, since: Mapping[int, int]) -> defaultdict[int, dict[int, list[int]]]:
        """For some experiments, each arm's exposures and conversions in the batches from a time on."""
        starts = [self.starts(owner, time) for owner, time in since.items()]
        totals: defaultdict[int, dict[int, list[int]]] = defaultdict(dict)
        if not any(starts):
            return totals
        owners = np.repeat(np.array(list(since), np.int64), list(map(len, starts)))
        rows = self._runs.lookup(np.sort(fingerprint(owners, np.fromiter(chain(*starts), np.int64))))
        what = rows["what"].astype(np.int64)
        # The goal's metric is number 0, so its figures are all that is left below the cell.
        rows = rows.replace(what=what & ~(0xFFF << _CELL_SHIFT), unit=fingerprint(rows["owner"]))
        rows = _summed(rows.where(what & ((1 << _CELL_SHIFT) - 1) <= _CONVERSIONS))
        for owner, key, amount in zip(*(rows[n].tolist() for n in ("owner", "what", "amount")), strict=True):
            totals[owner].setdefault(key >> _ARM_SHIFT, [0, 0])[key & 0xFF] += amount
        return totals

    def export(self, owner: int) -> Table:
        return _summed(Table.concatenate(list(self._runs.scan(owner))))

    def prefetch(self, wanted: Iterable[tuple[Enrolment, list[int]]]) -> None:
        """Get some experiments' batches ready. One call for many is far quicker than one for each."""
        missing = {
            (enrolment.number, start): enrolment
            for enrolment, starts in wanted
            for start in set(starts).difference(self._cached[enrolment.number])
        }
        for (owner, start), sums in self._sums(missing).items():
            self._cached[owner][start] = _as_batches(sums, missing[owner, start], start)

    def read(self, enrolment: Enrolment, starts: list[int]) -> list[dict[str, BatchTallies]]:
        """Some of an experiment's batches, by metric."""
        self.prefetch([(enrolment, starts)])
        return list(map(self._cached[enrolment.number].__getitem__, starts))

    def uncache(self, owner: int, before: int = NEVER) -> None:
        """For batches that will seldom be read again, or whose names have changed."""
        self._cached[owner] = {start: each for start, each in self._cached[owner].items() if start >= before}

    def forget(self, owner: int, before: int) -> None:
        del self._starts[owner][: bisect_left(self._starts[owner], before)]

    def compact(self) -> int:
        return self._runs.compact()

    def expire(self, horizons: Column) -> int:
        return self._runs.expire(horizons, DAY)

    def _note_batches(self, changes: Table) -> None:
        first = first_of_each(changes["unit"])
        for owner, start in zip(
            changes["owner"][first].tolist(), changes["time"][first].tolist(), strict=True
        ):
            if self._cached[owner].pop(start, None) is None:
                starts = self._starts[owner]
                if starts[(place := bisect_left(starts, start)) : place + 1] != [start]:
                    starts.insert(place, start)

    def _sums(self, batches: Collection[tuple[int, int]]) -> dict[tuple[int, int], Sums]:
        sums: dict[tuple[int, int], Sums] = {batch: {} for batch in batches}
        if sums:
            rows = _summed(self._runs.lookup(np.sort(fingerprint(*np.array(list(sums)).T))))
            columns = (rows[name].tolist() for name in ("owner", "time", "what", "amount"))
            for owner, start, what, amount in zip(*columns, strict=True):
                own = sums[owner, start]
                own[what] = own.get(what, 0) + amount
        return sums


def as_changes(contribution: Contribution, sign: int) -> Table:
    """What a contribution adds to the sums, or with a sign of -1 what taking it back does."""
    return _summed(Table.concatenate(list(_figures(contribution, sign))))


def net(changes: Sequence[Table]) -> Table:
    return _summed(Table.concatenate(changes))


def for_owner(changes: Table, owner: int, sign: int) -> Table:
    """Another shard's sums, as changes to an experiment here."""
    owners = narrowest(np.full(len(changes), owner))
    rows = changes.replace(unit=fingerprint(owners, changes["time"]), owner=owners)
    return rows.replace(amount=sign * rows["amount"].astype(np.int64)).by_unit()


def metrics_in(changes: Table) -> set[tuple[int, int | None, int]]:
    """Each experiment, metric and batch that the changes touch. Exposures belong to no one metric."""
    columns = (changes[name].tolist() for name in ("owner", "what", "time"))
    return {
        (owner, None if what & 0xFF == _EXPOSURES else what >> _METRIC_SHIFT & 0xFFFF, start)
        for owner, what, start in zip(*columns, strict=True)
    }


def _as_batches(sums: Sums, enrolment: Enrolment, start: int) -> dict[str, BatchTallies]:
    """One batch, by metric, with names in place of numbers."""
    # For each metric, cell and arm: the conversions, and the sum and the sum of squares in fixed point.
    rewards: defaultdict[tuple[int, int, str], list[int]] = defaultdict(lambda: [0, 0, 0])
    exposures: defaultdict[tuple[int, str], int] = defaultdict(int)
    names = {n: arm for n, arm in enrolment.arms.items() if start < enrolment.retired.get(n, NEVER)}
    for what in sorted(sums):
        arm, amount = names.get(what >> _ARM_SHIFT), sums[what]
        if arm is None or not amount:
            continue
        cell, figure = what >> _CELL_SHIFT & 0xFFF, what & 0xFF
        if figure == _EXPOSURES:
            exposures[cell, arm] += amount
            continue
        own = rewards[what >> _METRIC_SHIFT & 0xFFFF, cell, arm]
        if figure == _CONVERSIONS:
            own[0] += amount
        else:
            place, first = (1, _SUM) if figure < _SQUARES else (2, _SQUARES)
            own[place] += amount << (figure - first) * _DIGIT_BITS

    batches, end = {}, enrolment.schedule.end_of(start)
    for name, (metric, _) in enrolment.metrics.items():
        by_arm: defaultdict[str, list[tuple[int, ...]]] = defaultdict(list)
        cells: dict[Cell, dict[str, Tally]] = {}
        has_cells = enrolment.cells.attributes and (name == GOAL or enrolment.cells.for_all_metrics)
        for (cell, arm), units in exposures.items():
            by_arm[arm].append(figures := (units, *rewards.get((metric, cell, arm), (0, 0, 0))))
            if has_cells:
                cells.setdefault(enrolment.cells.known[cell], {})[arm] = _tally(*figures)
        arms = {
            arm: _tally(*(rows[0] if len(rows) == 1 else map(sum, zip(*rows, strict=True))))
            for arm, rows in by_arm.items()
        }
        # In an order that does not depend on which cell was met first.
        cells = dict(sorted(cells.items()))
        batches[name] = BatchTallies(start=start, end=end, arms=arms, metric=name, cells=cells, closed=False)
    return batches


def _tally(exposures: int, conversions: int, total: int, squares: int) -> Tally:
    if not total:
        return Tally(exposures, conversions)
    one = 1 << _POINT
    deviations = float(Fraction(squares * one * exposures - total * total, one * one * exposures))
    return Tally(exposures, conversions, total / one, deviations * (deviations > _ROUNDING * (squares / one)))


def _figures(contribution: Contribution, sign: int) -> Iterator[Table]:
    counted, rewards, _ = contribution
    if counted:
        yield _rows(counted, _EXPOSURES, sign * (counted["others"].astype(np.int64) + 1))
    if rewards:
        yield _rows(rewards, _CONVERSIONS, np.full(len(rewards), sign))
    if rewards := rewards.where(rewards["value"] > 0):
        for first, values in ((_SUM, rewards["value"]), (_SQUARES, rewards["value"] ** 2)):
            for place, digit in _digits(values):
                yield _rows(rewards, first + place, sign * digit)


def _digits(values: Column) -> Iterator[tuple[Column, Column]]:
    """The three digits that each value's 53 bits fall in, with their places."""
    top = (np.frexp(values)[1].astype(np.int64) - 1 + _POINT) // _DIGIT_BITS
    rest = np.ldexp(values, _POINT - top * _DIGIT_BITS)
    for place in (top, top - 1, top - 2):
        digit = np.floor(rest)
        rest = np.ldexp(rest - digit, _DIGIT_BITS)
        yield place, digit.astype(np.int64)


def _rows(units: Table, figure: int | Column, amount: Column) -> Table:
    what = units["arm"].astype(np.int64) << _ARM_SHIFT | figure
    for name, shift in (("cell", _CELL_SHIFT), ("metric", _METRIC_SHIFT)):
        if name in units:
            what |= units[name].astype(np.int64) << shift
    owner, start = units["owner"], units["start"]
    return Table(unit=fingerprint(owner, start), owner=owner, time=start, what=what, amount=amount)


def _summed(rows: Table, *, keep_batches: bool = False) -> Table:
    """One row for each figure that does not come to 0, sorted by unit. `keep_batches` spares exposures."""
    if not rows:
        return NO_ROWS
    key = fingerprint(rows["unit"], rows["what"])
    order = grouping_order(key)
    (starts,) = first_of_each(key.take(order)).nonzero()
    amount = np.add.reduceat(rows["amount"].take(order), starts)
    rows, kept = rows.take(order.take(starts)).replace(amount=amount), amount != 0
    if keep_batches:
        kept |= rows["what"] & 0xFF == _EXPOSURES
    return rows.where(kept).by_unit()
