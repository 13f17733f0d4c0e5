"""A log-structured store of rows, which are looked up by unit and expire by time."""

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np

from orts_worker.counting.parts import Parts, Stored
from orts_worker.counting.table import Column, Index, Mask, Table, equal_pairs

# This bounds the time, the spare memory and the Redis write of any one step.
LARGEST_RUN = 1 << 18
_SMALL_RUN = 256
_FILTERED_RUN = 8192
_DEEPEST = 24
# The share of a run that may have expired before the run is rewritten.
_SLACK = 0.125


class _Range(NamedTuple):
    """The units whose top `depth` bits are `prefix`."""

    depth: int
    prefix: int

    @property
    def lowest(self) -> int:
        return self.prefix << (64 - self.depth)

    @property
    def highest(self) -> int:
        return self.lowest + (1 << (64 - self.depth)) - 1

    def halves(self, rows: Table) -> list[tuple["_Range", Table]]:
        low, high = (_Range(self.depth + 1, 2 * self.prefix + bit) for bit in (0, 1))
        middle = int(rows["unit"].searchsorted(np.uint64(high.lowest)))
        return [(low, rows.span(0, middle)), (high, rows.span(middle, len(rows)))]


_WHOLE = _Range(0, 0)


class _Ages(NamedTuple):
    """For each owner that has rows in a run: how many, and their earliest and latest times."""

    owners: Index
    rows: Column
    earliest: Column
    latest: Column


class _Run:
    def __init__(self, serial: int, rows: Table, depth: int) -> None:
        self.serial, self.rows, self._depth = serial, rows, np.uint64(depth)

    def find(self, units: Column) -> tuple[Index, Index]:
        """The places of equal pairs, in sorted `units` and in the run."""
        own = self.rows["unit"]
        if own[0] > units[-1] or own[-1] < units[0]:
            return np.empty(0, np.intp), np.empty(0, np.intp)
        if len(own) < max(_FILTERED_RUN, len(units) // 2) or len(units) < _FILTERED_RUN // 128:
            return equal_pairs(units, own)
        bits = self._bits(units)
        marked = self._bloom_filter.take(bits >> 3) >> (bits.astype(np.uint8) & 7) & 1
        (candidates,) = marked.view(np.bool_).nonzero()
        index, found = equal_pairs(units.take(candidates), own)
        return candidates.take(index), found

    @cached_property
    def ages(self) -> _Ages:
        owner, time = self.rows["owner"], self.rows["time"].astype(np.int64, copy=False)
        if (only := owner.min()) == owner.max():
            return _Ages(*(np.array([x], np.int64) for x in (only, len(time), time.min(), time.max())))
        rows = np.bincount(owner)
        earliest, latest = np.full(len(rows), time.max()), np.full(len(rows), time.min())
        np.minimum.at(earliest, owner, time)
        np.maximum.at(latest, owner, time)
        (owners,) = rows.nonzero()
        return _Ages(owners, rows[owners], earliest[owners], latest[owners])

    @cached_property
    def _bloom_filter(self) -> Column:
        """One hash, and a byte for each row. It spares most units a search."""
        marked = np.zeros(8 * len(self.rows), np.bool_)
        marked[self._bits(self.rows["unit"])] = True
        return np.packbits(marked, bitorder="little")

    def _bits(self, units: Column) -> Column:
        bits = units << self._depth
        bits >>= np.uint64(32)
        bits *= np.uint64(8 * len(self.rows))
        bits >>= np.uint64(32)
        return bits.view(np.int64)


class Runs:
    """Immutable runs of rows, each sorted by `unit`, which is a hash.

    New rows merge geometrically. Large runs are then split by the hash's top bits, a step at a time, so a
    lookup visits a number of runs that grows only with the logarithm of the size. Rows have a `time` and may
    have an `owner`, which indexes the floors by which they expire. They go lazily, so a lookup may return
    some that are past their floor. `combine` may shorten the rows of a merge.
    """

    def __init__(self, stored: Stored, combine: Callable[[Table], Table] = lambda rows: rows) -> None:
        self._combine = combine
        self._ranges: dict[_Range, list[_Run]] = {}
        for name in sorted(stored, key=lambda name: tuple(map(int, name.split(".")))):
            depth, prefix, serial = map(int, name.split("."))
            run = _Run(serial, Table.load(stored[name]), depth)
            self._ranges.setdefault(_Range(depth, prefix), []).append(run)

    def __len__(self) -> int:
        return sum(len(run.rows) for runs in self._ranges.values() for run in runs)

    def __bool__(self) -> bool:
        return bool(self._ranges)

    def parts(self) -> Parts:
        return {f"{at.depth}.{at.prefix}.{run.serial}": run.rows for at, run in self._each()}

    def add(self, rows: Table) -> None:
        """Add rows that are sorted by unit."""
        at = _WHOLE
        if len(rows) > LARGEST_RUN // 4:
            # A run that was split elsewhere, as an export's are, need not go through every level again.
            first, last = rows["unit"][[0, -1]].tolist()
            depth = min(64 - (first ^ last).bit_length(), _DEEPEST)
            at = _Range(depth, first >> (64 - depth))
        self._push(at, rows)

    def lookup(self, units: Column) -> Table:
        """The rows of these sorted units, each with its unit's place among them as `place`."""
        found = [run.rows.take(rows).replace(place=place) for _, run, place, rows in self._search(units)]
        return Table.concatenate(found)

    def scan(self, owner: int | None = None, since: int = 0) -> Iterator[Table]:
        """One owner's rows from a time on, or everyone's, a run at a time."""
        for _, run in self._each():
            ages, rows = run.ages, run.rows
            if (ages.latest[slice(None) if owner is None else ages.owners == owner] >= since).any():
                recent = rows["time"] >= since
                yield rows.where(recent if owner is None else recent & (rows["owner"] == owner))

    def earliest(self, ceilings: Column) -> Column:
        """Each owner's earliest time, or its ceiling if that is lower."""
        earliest = ceilings.copy()
        for _, run in self._each():
            earliest[run.ages.owners] = np.minimum(earliest[run.ages.owners], run.ages.earliest)
        return earliest

    def remove(self, units: Column, chosen: Callable[[Table], Mask]) -> Table:
        """Take out the chosen rows of these sorted units, and return them."""
        removed = []
        for at, run, _, rows in list(self._search(units)):
            if len(rows := rows[chosen(run.rows.take(rows))]):
                removed.append(run.rows.take(rows))
                self._rewrite(at, run, run.rows.take(np.delete(np.arange(len(run.rows)), rows)))
        return Table.concatenate(removed)

    def compact(self) -> int:
        """Do one step of splitting, if any is due, and return how many rows it moved."""
        crowded = [
            at
            for at, runs in self._ranges.items()
            if len(runs) > 1 and at.depth < _DEEPEST and sum(len(r.rows) for r in runs) > 1.5 * LARGEST_RUN
        ]
        if not crowded:
            return 0
        at = min(crowded)
        largest = sorted(self._ranges[at], key=lambda run: len(run.rows))[-2:]
        for run in largest:
            self._rewrite(at, run, None)
        for half, rows in at.halves(self._merged([run.rows for run in largest])):
            self._push(half, rows)
        return sum(len(run.rows) for run in largest)

    def expire(self, floors: Column, overdue: int, leaving: Callable[[Table], object] | None = None) -> int:
        """Rewrite one run without the rows from before their owners' floors, and return its size, or 0.

        A run is due once much of it has expired, or any row by more than `overdue`. `leaving` sees the
        expired rows while they can still be looked up.
        """
        for at, run in self._each():
            ages = run.ages
            past = floors[ages.owners] - ages.earliest
            if (longest := past.max()) <= 0:
                continue
            share = np.clip(past / (ages.latest - ages.earliest + 1), 0, 1) @ ages.rows / len(run.rows)
            if longest > overdue or share > _SLACK:
                expired = run.rows["time"] < floors.take(run.rows["owner"])
                if leaving:
                    leaving(run.rows.where(expired))
                self._rewrite(at, run, run.rows.where(~expired))
                return len(run.rows)
        return 0

    def _each(self) -> Iterator[tuple[_Range, _Run]]:
        """In an order that is the same after a restart."""
        return ((at, run) for at in sorted(self._ranges) for run in self._ranges[at])

    def _search(self, units: Column) -> Iterator[tuple[_Range, _Run, Index, Index]]:
        ranges = sorted(self._ranges)
        starts = units.searchsorted(np.array([at.lowest for at in ranges], np.uint64)).tolist()
        ends = units.searchsorted(np.array([at.highest for at in ranges], np.uint64), "right").tolist()
        for at, start, end in zip(ranges, starts, ends, strict=True):
            for run in self._ranges[at] if end > start else ():
                place, rows = run.find(units[start:end])
                if len(place):
                    yield at, run, place + start, rows

    def _push(self, at: _Range, rows: Table) -> None:
        if len(rows) > LARGEST_RUN and at.depth < _DEEPEST:
            for half, own in at.halves(rows):
                self._push(half, own)
            return
        if not (size := len(rows)):
            return
        runs, merging = self._ranges.pop(at, []), [rows]
        while runs and (older := len(runs[-1].rows)) <= min(max(2 * size, _SMALL_RUN), LARGEST_RUN - size):
            merging.insert(0, runs.pop().rows)
            size += older
        if len(rows := self._merged(merging)):
            runs.append(_Run(runs[-1].serial + 1 if runs else 0, rows, at.depth))
        if runs:
            self._ranges[at] = runs

    def _merged(self, tables: list[Table]) -> Table:
        if len(tables) == 1:
            return tables[0]
        rows = Table.concatenate(tables)
        return self._combine(rows.take(rows["unit"].argsort(kind="stable")))

    def _rewrite(self, at: _Range, run: _Run, rows: Table | None) -> None:
        runs = self._ranges[at]
        place = runs.index(run)
        runs[place : place + 1] = [_Run(run.serial, rows, at.depth)] if rows else []
        if not runs:
            del self._ranges[at]
