"""Which records of the event topics an experiment's totals hold, so that each is added once."""

from collections.abc import Callable, Sequence

import numpy as np
from msgspec import Struct

from orts_worker.counting.table import Column, Mask
from orts_worker.messages.events import Events, Rows

# In a chunk, an event's `row` is its partition above these bits and its offset in them.
OFFSET_BITS = 47

# A set of records: for each topic, the sorted `row` numbers at which its ranges start and stop in turn.
# The entry "" stands for every topic that has none.
Ranges = dict[str, list[int]]
# For each topic and partition, the leader epoch of the last record that was read.
Epochs = dict[str, dict[int, int]]
_EVERYTHING: Ranges = {"": [0]}


class Undeclared(Struct, array_like=True):
    """The records that had been read when some arms were declared, and so without their exposures."""

    arms: list[str]
    declared_at: int
    records: Ranges


class Coverage(Struct, omit_defaults=True):
    """Where an experiment's totals differ from the records that its shard has read. Mostly it is empty."""

    undeclared: list[Undeclared] = []
    # The records since an export, until ingest or a backfill brings them. Ingest may bring one kind before
    # the other, since another experiment can have the same goal.
    missed_exposures: Ranges = {}
    missed_conversions: Ranges = {}
    # The records that an export had read, until the shard has caught up with it.
    inherited: Ranges | None = None
    # For each topic in which an export's offsets mean nothing, the event time up to which it stands.
    inherited_until: dict[str, int] = {}
    # The event time of the export's fastest partition. Until that passes, such a topic may bring its events.
    inherited_front: int = 0
    inherited_epochs: Epochs = {}
    # Format 1 had no total of conversions, so this leaves out those up to an upgrade.
    uncounted_until: int = -1
    # Whether the export's rows come from other topics, where a conversion with no id was given another.
    foreign: bool = False

    def exported(self, read: Ranges, epochs: Epochs, front: int) -> "Coverage":
        """What a shard that has read these records hands on."""
        read = _union(read, self.inherited or {})
        unread = without(_EVERYTHING, read)
        missed = _union(self.missed_exposures, unread), _union(self.missed_conversions, unread)
        epochs = self.inherited_epochs | {
            # Of two epochs the higher belongs to the further record.
            topic: dict(sorted([*own.items(), *self.inherited_epochs.get(topic, {}).items()]))
            for topic, own in epochs.items()
        }
        front = max(front, self.inherited_front)
        return Coverage(
            self.undeclared, *missed, read, self.inherited_until, front, epochs, self.uncounted_until
        )

    def resume(self, same_topics: Sequence[str], read: Ranges, latest: int) -> None:
        """Go on from an export, whose events reach to `latest`, in a shard that has read these records."""
        others = without(_EVERYTHING, {topic: [0] for topic in same_topics})
        self.foreign = not same_topics or bool(_common(self.inherited or {}, others))
        self.forget(others)
        self.inherited_epochs = {topic: self.inherited_epochs.get(topic, {}) for topic in same_topics}
        self.missed_exposures = _union(self.missed_exposures, others)
        self.missed_conversions = _union(self.missed_conversions, others)
        self._trim_undeclared(without(_EVERYTHING, read))
        latest = max([latest, *self.inherited_until.values()])
        self.inherited_until = {"": latest} | {topic: self.until(topic) for topic in same_topics}

    def is_caught_up(self, topics: Sequence[str], read: Ranges, event_time: int) -> bool:
        """Whether ingest will bring none of the export's records in these topics."""
        ahead = without(self.inherited or {}, read)
        times = [max(until, self.inherited_front) for until in map(self.until, topics) if until >= 0]
        return event_time > max(times, default=-1) and not any(_bounds(ahead, topic) for topic in topics)

    def end_catch_up(self, read: Ranges) -> None:
        self.fill(without(_EVERYTHING, read))
        self.inherited, self.inherited_epochs = None, {}

    def hear(self, topic: str, exposures: Rows, conversions: Rows) -> None:
        """Note the rows that ingest has brought. From its first in a partition on, it brings them all."""
        self.missed_exposures = without(self.missed_exposures, _from_first(topic, exposures["row"]))
        self.missed_conversions = without(self.missed_conversions, _from_first(topic, conversions["row"]))

    def fill(self, records: Ranges) -> None:
        """Note that the totals no longer lack these records."""
        self._trim_undeclared(records)
        self.missed_exposures = without(self.missed_exposures, records)
        self.missed_conversions = without(self.missed_conversions, records)

    def forget(self, offsets: Ranges) -> None:
        """Note that these offsets no longer mean the records that they did."""
        self.fill(offsets)
        self.inherited = self.inherited and without(self.inherited, offsets)

    def replaced(self, topic: str, partition: int, epochs: Sequence[tuple[int, int]]) -> Ranges:
        """The export's offsets that a newer leader has given to other records, by where each epoch began."""
        known = self.inherited_epochs.get(topic, {}).get(partition)
        firsts = [first for first, epoch in epochs if known is not None and epoch > known]
        return _common(self.inherited or {}, {topic: offset_range(partition, min(firsts))}) if firsts else {}

    def disinherit(self, offsets: Ranges) -> None:
        """Note that those of these offsets which the export had read now hold records since the export."""
        if lost := _common(self.inherited or {}, offsets):
            self.forget(lost)
            self.missed_exposures = _union(self.missed_exposures, lost)
            self.missed_conversions = _union(self.missed_conversions, lost)

    def expire(self, horizon: int) -> None:
        """Drop what concerns only final batches, which no backfill can amend."""
        self.undeclared = [each for each in self.undeclared if each.declared_at >= horizon]

    def until(self, topic: str) -> int:
        return self.inherited_until.get(topic, self.inherited_until.get("", -1))

    def is_inherited(self, topic: str, rows: Rows) -> Mask:
        return _holds(self.inherited or {}, topic, rows["row"])

    def is_missed(self, missed: Ranges, topic: str, rows: Rows) -> Mask:
        return _holds(missed, topic, rows["row"]) & (rows["time"] > self.until(topic))

    def is_undeclared(self, topic: str, events: Events) -> Mask:
        """Whether each exposure was read before its arm was declared."""
        rows, found = events.exposures, np.zeros(len(events.exposures), np.bool_)
        for each in self.undeclared:
            of_arms = np.array([arm in each.arms for _, arm in events.exposure_labels], np.bool_)
            found |= of_arms.take(rows["label"]) & _holds(each.records, topic, rows["row"])
        return found

    def _trim_undeclared(self, records: Ranges) -> None:
        self.undeclared = [
            Undeclared(each.arms, each.declared_at, left)
            for each in self.undeclared
            if (left := without(each.records, records))
        ]


def offset_range(partition: int, start: int, stop: int | None = None) -> list[int]:
    """The bounds of some of a partition's records, or with no `stop` of all from `start` on."""
    first = partition << OFFSET_BITS
    return [first + start, first + (1 << OFFSET_BITS if stop is None else stop)] if start != stop else []


def without(ranges: Ranges, others: Ranges) -> Ranges:
    return _combine(ranges, others, np.greater)


def _union(ranges: Ranges, others: Ranges) -> Ranges:
    return _combine(ranges, others, np.logical_or)


def _common(ranges: Ranges, others: Ranges) -> Ranges:
    return _combine(ranges, others, np.logical_and)


def _combine(one: Ranges, other: Ranges, keep: Callable[[Mask, Mask], Mask]) -> Ranges:
    combined: Ranges = {}
    for topic in sorted({*one, *other}):
        points = np.unique(np.array(_bounds(one, topic) + _bounds(other, topic), np.int64))
        inside = keep(_holds(one, topic, points), _holds(other, topic, points))
        if (bounds := points[np.diff(inside, prepend=False)].tolist()) != combined.get("", []):
            combined[topic] = bounds
    return combined


def _holds(ranges: Ranges, topic: str, rows: Column) -> Mask:
    inside: Mask = np.array(_bounds(ranges, topic), np.int64).searchsorted(rows, "right") % 2 == 1
    return inside


def _bounds(ranges: Ranges, topic: str) -> list[int]:
    return ranges.get(topic, ranges.get("", []))


def _from_first(topic: str, rows: Column) -> Ranges:
    partitions, first = np.unique((rows := np.sort(rows)) >> OFFSET_BITS, return_index=True)
    return {topic: np.column_stack([rows[first], (partitions + 1) << OFFSET_BITS]).ravel().tolist()}
