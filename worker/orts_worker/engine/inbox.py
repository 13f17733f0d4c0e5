"""Events wait here until there are enough of them to be worth handing to the joins."""

from collections.abc import Iterator, Mapping

import numpy as np
from xxhash import xxh3_64_intdigest

from orts_worker.batching.clock import Clock
from orts_worker.batching.conversions import EVERY_EXPERIMENT
from orts_worker.batching.join import Join
from orts_worker.batching.table import Column, Table, first_of_each
from orts_worker.engine.records import OFFSET_BITS, Chunk, Load
from orts_worker.messages.events import CONVERSION, EXPOSURE, LINK, Counts, Rows, hash_ids

_OFFSET_MASK = (1 << OFFSET_BITS) - 1
_ODD_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


class Inbox:
    def __init__(self) -> None:
        self.rows = 0
        self._exposures: list[Table] = []
        self._labels: dict[tuple[str, str], int] = {}
        self._conversions: dict[str, list[Table]] = {}
        self._links: list[Table] = []

    def add(self, chunk: Chunk, clock: Clock) -> list[tuple[str, Counts]]:
        """Take the events that the clock has not seen. Return the new counts, with their topics."""
        counts = []
        for load in chunk.loads:
            seen = _seen_before(load.topic, chunk, clock)

            def unseen(data: bytes, dtype: np.dtype[np.void], seen: Column | None = seen) -> Rows:
                rows = np.frombuffer(data, dtype)
                self.rows += len(rows)
                return rows if seen is None else rows[_is_new(rows["row"], seen)]

            if load.exposures:
                self._add_exposures(load, unseen(load.exposures, EXPOSURE))
            if load.conversions:
                self._add_conversions(load, unseen(load.conversions, CONVERSION))
            if load.links:
                rows = unseen(load.links, LINK)
                self._links.append(Table(unit=rows["unit"], other=rows["other"], time=rows["time"]))
            counts += [(load.topic, c) for c in load.counts if seen is None or _is_new(c.row, seen)]
        return counts

    def exposures(self, joins: Mapping[str, Join]) -> Iterator[tuple[str, Column, Column, Column]]:
        """Each experiment's units, times and arm slots."""
        if not self._exposures:
            return
        keys = list(dict.fromkeys(key for key, _ in self._labels))
        number = {key: index for index, key in enumerate(keys)}
        experiment_of = np.array([number[key] for key, _ in self._labels], np.min_scalar_type(len(keys)))
        slot_of = np.array([joins[key].slot_of(arm) if key in joins else -1 for key, arm in self._labels])
        rows = Table.concatenate(self._exposures)
        rows = rows.take(experiment_of[rows["label"]].argsort(kind="stable"))
        experiments, slots = experiment_of[rows["label"]], slot_of[rows["label"]]
        starts = first_of_each(experiments).nonzero()[0].tolist()
        for start, end in zip(starts, [*starts[1:], len(rows)], strict=False):
            if (key := keys[experiments[start]]) in joins:
                yield key, rows["unit"][start:end], rows["time"][start:end], slots[start:end]

    def conversions(self) -> Iterator[tuple[str, Table]]:
        """Each goal's conversions, sorted by unit."""
        return ((goal, Table.concatenate(tables).by_unit()) for goal, tables in self._conversions.items())

    def links(self) -> Table | None:
        return Table.concatenate(self._links) if self._links else None

    def _add_exposures(self, load: Load, rows: Rows) -> None:
        known = self._labels
        numbers = np.array([known.setdefault(label, len(known)) for label in load.exposure_labels])
        self._exposures.append(Table(unit=rows["unit"], time=rows["time"], label=numbers[rows["label"]]))

    def _add_conversions(self, load: Load, rows: Rows) -> None:
        goals, experiments = zip(*load.conversion_labels, strict=True)
        targets = np.where([bool(key) for key in experiments], hash_ids(experiments), EVERY_EXPERIMENT)
        # One with no id is known by its record, so it counts once even if an import brings it as well.
        record = (
            rows["row"].astype(np.uint64) * _ODD_MULTIPLIER + rows["time"].astype(np.uint64)
        ) ^ np.uint64(xxh3_64_intdigest(load.topic.encode()))
        table = Table(
            unit=rows["unit"],
            time=rows["time"],
            value=rows["value"],
            id=np.where(rows["id"], rows["id"], record),
            target=targets[rows["label"]],
        )
        names, goal_of = np.unique(np.array(goals, object), return_inverse=True)
        row_goals = goal_of[rows["label"]]
        for index, goal in enumerate(names):
            if len(own := table.where(row_goals == index)):
                self._conversions.setdefault(goal, []).append(own)


def source_of(row: int) -> tuple[int, int]:
    """The partition and the offset of an event in a chunk."""
    return row >> OFFSET_BITS, row & _OFFSET_MASK


def _seen_before(topic: str, chunk: Chunk, clock: Clock) -> Column | None:
    """Each partition's high-water mark, if the chunk repeats anything: after a crash, rows come again."""
    if all(
        mark.start >= clock.position(topic, mark.partition) for mark in chunk.marks if mark.topic == topic
    ):
        return None
    return np.array([clock.position(topic, partition) for partition in range(chunk.partitions[topic])])


def _is_new(rows: Column | int, seen: Column) -> Column:
    new: Column = rows & _OFFSET_MASK >= seen[rows >> OFFSET_BITS]
    return new
