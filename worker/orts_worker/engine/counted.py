"""The `counts` messages of one experiment: taking each once, and turning it into tallies."""

from collections.abc import Iterable
from contextlib import suppress

import msgspec
import numpy as np
from xxhash import xxh3_64_intdigest

from orts_worker.counting.batch_tallies import MISSING_VALUE, BatchTallies, Cell
from orts_worker.counting.cells import Cells
from orts_worker.counting.parts import Parts, Stored, under, within
from orts_worker.counting.runs import Runs
from orts_worker.counting.table import Table
from orts_worker.deciding.batch import to_tally
from orts_worker.messages.definitions import Definition
from orts_worker.messages.errors import InvalidInput
from orts_worker.messages.events import UpstreamBatch
from orts_worker.messages.goals import GOAL
from orts_worker.messages.outputs import ArmCounts, SegmentCounts
from orts_worker.messages.times import format_time

_KEPT = 10_000


class Counted:
    """Remembers the time and a digest of each of the latest messages, and the cells that they have named."""

    def __init__(self, stored: Stored) -> None:
        self._runs = Runs(within("runs", stored))
        self._floor = int(stored.get("floor", 0))
        self.cells = msgspec.msgpack.decode(stored["cells"], type=Cells) if "cells" in stored else Cells()

    def parts(self) -> Parts:
        own: Parts = {"floor": b"%d" % self._floor, "cells": msgspec.msgpack.encode(self.cells)}
        return own | under("runs", self._runs.parts())

    def take(
        self, messages: Iterable[UpstreamBatch], definition: Definition, *, lenient: bool
    ) -> tuple[list[BatchTallies], dict[int, dict[str, ArmCounts]]]:
        """The tallies of the messages that are new, and by time their arms as they were sent.

        A message that contradicts an earlier one raises, or with `lenient` is left out.
        """
        batches, as_sent = [], {}
        for message in messages:
            with suppress(*[InvalidInput] * lenient):
                if new := self._tallies_of(message, definition):
                    batches += new
                    as_sent[message.time] = message.arms
        return batches, as_sent

    def _tallies_of(self, counts: UpstreamBatch, definition: Definition) -> list[BatchTallies]:
        if not (exposed := _exposed(counts.arms)) or not self._admit(counts, exposed):
            return []
        by_metric = {GOAL: exposed} | {name: _exposed(arms) for name, arms in counts.metrics.items()}
        attributes = list(definition.attributes)
        split = {GOAL, *(name for each in counts.segments for name in each.metrics)} if attributes else set()
        cells = {
            name: self._cells(arms, counts.segments, name, attributes) if name in split else {}
            for name, arms in by_metric.items()
        }
        return [
            BatchTallies(
                start=counts.time,
                end=counts.time + definition.batch_us,
                metric=name,
                arms={arm: to_tally(own) for arm, own in arms.items()},
                cells={
                    cell: {arm: to_tally(own) for arm, own in within_cell.items()}
                    for cell, within_cell in cells[name].items()
                },
            )
            for name, arms in by_metric.items()
        ]

    def _admit(self, counts: UpstreamBatch, exposed: dict[str, ArmCounts]) -> bool:
        when = format_time(counts.time)
        if counts.time < self._floor:
            raise InvalidInput(
                f"the counts for {when} are older than the last {_KEPT:,}, and may be a repeat"
            )
        numbers = (exposed, counts.metrics, counts.segments) if counts.metrics or counts.segments else exposed
        digest = np.uint64(xxh3_64_intdigest(msgspec.msgpack.encode(numbers, order="sorted")))
        time = np.array([counts.time])
        if found := self._runs.lookup(time.view(np.uint64)):
            if found["digest"][0] != digest:
                raise InvalidInput(f"the counts for {when} were already taken, with other numbers")
            return False
        self._runs.add(Table(unit=time.view(np.uint64), time=time, digest=np.array([digest])))
        if len(self._runs) > 2 * _KEPT:
            self._floor = int(np.sort(Table.concatenate(list(self._runs.scan()))["time"])[-_KEPT])
            while self._runs.expire(np.array([self._floor]), overdue=0):
                pass
        return True

    def _cells(
        self, totals: dict[str, ArmCounts], segments: list[SegmentCounts], metric: str, attributes: list[str]
    ) -> dict[Cell, dict[str, ArmCounts]]:
        """The units that no segment of the message accounts for have no known attribute."""
        self.cells.attributes = len(attributes)
        rows = [(each.when, each.counts_of(metric)) for each in segments]
        rest = {
            arm: _summed([total], less=[arms[arm] for _, arms in rows if arm in arms])
            for arm, total in totals.items()
        }
        found: dict[Cell, dict[str, list[ArmCounts]]] = {}
        for when, arms in (*rows, ({}, rest)):
            if exposed := _exposed(arms):
                number = self.cells.number([when.get(name, MISSING_VALUE) for name in attributes])
                cell = found.setdefault(self.cells.known[number], {})
                for arm, own in exposed.items():
                    cell.setdefault(arm, []).append(own)
        return {cell: {arm: _summed(parts) for arm, parts in found[cell].items()} for cell in sorted(found)}


def _exposed(arms: dict[str, ArmCounts]) -> dict[str, ArmCounts]:
    return {arm: counts for arm, counts in arms.items() if counts.exposures}


def _summed(parts: Iterable[ArmCounts], less: Iterable[ArmCounts] = ()) -> ArmCounts:
    exposures, conversions, total, squares = 0, 0, 0.0, 0.0
    for sign, some in ((1, parts), (-1, less)):
        for part in some:
            exposures += sign * part.exposures
            conversions += sign * part.conversions
            total += sign * (part.value_sum or 0.0)
            squares += sign * (part.value_sum_squares or 0.0)
    exposures = max(0, exposures)
    return ArmCounts(exposures, min(max(0, conversions), exposures), max(0.0, total), max(0.0, squares))
