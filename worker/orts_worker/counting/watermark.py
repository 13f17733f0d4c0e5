"""Event time: that of the slowest source partition that is not idle."""

from collections.abc import Mapping, Sequence

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from orts_worker.counting.coverage import Epochs, Ranges, offset_range
from orts_worker.counting.table import Column
from orts_worker.messages.errors import Failure
from orts_worker.messages.times import MINUTE, SECOND

_LEAST_REPORT_AGE = 2 * SECOND
# Every worker that reads events reports several times within this.
_LONGEST_REPORT_GAP = MINUTE
_LONGEST_LAG_BEHIND_FRONT = 5 * MINUTE
_SAMPLE = 100
_LEAST_OF_A_BURST = 3
# An import looks back through these for a truncation since its export.
_EPOCHS_KEPT = 8


class Gap(Failure):
    """Some of a partition's records are missing from the shard log."""


class IdleLimits(Struct, frozen=True, array_like=True):
    """How long a partition, and a whole topic, may stay silent while others deliver."""

    idle: int
    outage: int


class ProgressReport(Struct, frozen=True, array_like=True):
    """Ingest has read a partition from offset `start` up to `end`."""

    topic: str
    partition: int
    start: int
    end: int
    # Whether those offsets held an event with a time.
    delivered: bool = False
    progress: int | None = None
    # When the broker last said that there was no more to read.
    drained_at: int | None = None
    behind: bool = False
    # Each leader epoch that was first met in those offsets, after the offset at which it was.
    epochs: tuple[tuple[int, int], ...] = ()

    def later_by(self, shift: int) -> "ProgressReport":
        """The same report by a clock that is `shift` ahead."""
        return self if self.drained_at is None else replace(self, drained_at=self.drained_at + shift)


class Periods(Struct, frozen=True, array_like=True):
    """The end of the last whole period: by the fastest partition, which no silence holds back, and by all."""

    over: int = 0
    read: int = 0


class PartitionState(Struct):
    """One partition. Its `silence` grows only while others deliver."""

    quiet_since: int
    position: int | None = None
    progress: int | None = None
    drained_at: int | None = None
    behind: bool = False
    silence: int = 0
    # The last few leader epochs that were read, each after the offset at which it was first met.
    epochs: list[tuple[int, int]] = []

    @property
    def epoch(self) -> int | None:
        """That of the record before `position`."""
        return self.epochs[-1][1] if self.epochs else None


class Topic(Struct):
    """How far each partition of one event topic has come, and how long the topic has been silent."""

    sources: list[PartitionState] = []
    delivered_at: int = 0
    awake_at: int = 0
    silence: int = 0
    # When a worker last said that it reads this topic, and when one last reported without it.
    listed_at: int = 0
    omitted_at: int = 0


class Watermark(Struct):
    """How far event time has come for all of the event topics. It never goes back.

    `holder` is the topic and partition that it waits for. It waits for a topic that any worker has read
    within the outage limit, so a worker that was given fewer topics closes nothing early.
    """

    topics: dict[str, Topic] = {}
    # The topics that some worker reads now, and those that are waited for although some worker does not.
    subscribed: list[str] = []
    disputed: list[str] = []
    delivered_at: int = 0
    awake_at: int = 0
    time: int | None = None
    holder: tuple[str, int] | None = None
    # The event time of the fastest partition.
    front: int | None = None

    @property
    def catching_up(self) -> bool:
        return any(source.behind for topic in self.subscribed for source in self.topics[topic].sources)

    def periods(self, length: int) -> Periods:
        time = self.time or 0
        ahead = max(time, (self.front or 0) - self.front_ending(0, length))
        return Periods(ahead // length * length, time // length * length)

    @staticmethod
    def front_ending(period_end: int, length: int) -> int:
        """The time of the fastest partition at which `periods` takes a period to be over."""
        return period_end + min(length // 2, _LONGEST_LAG_BEHIND_FRONT)

    def position(self, topic: str, partition: int) -> int:
        """The offset below which every record of the partition has been seen."""
        sources = self.topics[topic].sources if topic in self.topics else []
        return (sources[partition].position or 0) if partition < len(sources) else 0

    def positions(self) -> dict[str, list[int]]:
        """The `position` of each partition of each topic."""
        return {name: [each.position or 0 for each in topic.sources] for name, topic in self.topics.items()}

    def read(self) -> Ranges:
        """All the records that have been seen."""
        return {
            name: [row for n, position in enumerate(own) for row in offset_range(n, 0, position)]
            for name, own in self.positions().items()
        }

    def epochs(self) -> Epochs:
        return {
            name: {n: each.epoch for n, each in enumerate(topic.sources) if each.epoch is not None}
            for name, topic in self.topics.items()
        }

    def reposition(self, topic: str, offsets: Mapping[int, int]) -> None:
        """`offsets` names every partition, since a topic that was created anew may have fewer."""
        sources = self.topics[topic].sources if topic in self.topics else []
        del sources[len(offsets) :]
        for partition, source in enumerate(sources):
            source.position, source.epochs = offsets[partition], []

    def forget_replaced(self, report: ProgressReport) -> None:
        """Go back if a new leader has given offsets that were seen to other records.

        Ingest notices a truncation itself, but not of what a worker sent just before it died.
        """
        if report.epochs and (seen := self.position(report.topic, report.partition)):
            source = self.topics[report.topic].sources[report.partition]
            if (known := source.epoch) is not None:
                source.position = min([seen, *(first for first, epoch in report.epochs if epoch > known)])

    def observe(
        self, partitions: Mapping[str, int], reports: Sequence[ProgressReport], now: int, limits: IdleLimits
    ) -> None:
        """Take one worker's report. `partitions` counts those of every event topic, whoever reads them."""
        self._note_topics(partitions, now, limits)
        # Silences go first: on a sparse topic every delivery starts the wait for the others anew.
        for report in reports:
            if not report.delivered:
                self._accept(report)
        self._advance(now, limits)
        if deliveries := [report for report in reports if report.delivered and self._accept(report)]:
            self._count_silences(deliveries, now, limits)
            self._advance(now, limits)

    def _note_topics(self, partitions: Mapping[str, int], now: int, limits: IdleLimits) -> None:
        for name, count in partitions.items():
            topic = self.topics.setdefault(name, Topic())
            topic.sources.extend(PartitionState(now) for _ in range(count - len(topic.sources)))
            topic.listed_at = now
        # A time in which no worker reported at all must not make a topic look abandoned.
        for name in self.disputed + self.subscribed:
            topic = self.topics[name]
            if name not in partitions:
                if now - max(topic.listed_at, topic.omitted_at) > _LONGEST_REPORT_GAP:
                    topic.listed_at = now - _LONGEST_REPORT_GAP - 1
                topic.omitted_at = now
        awaited = {name: self.topics[name] for name in (*partitions, *self.subscribed, *self.disputed)}
        self.subscribed = [name for name, t in awaited.items() if now - t.listed_at <= _LONGEST_REPORT_GAP]
        self.disputed = [
            name
            for name, topic in awaited.items()
            if now - topic.omitted_at <= _LONGEST_REPORT_GAP
            and (name in self.subscribed or now - topic.listed_at <= limits.outage)
        ]

    def _accept(self, report: ProgressReport) -> bool:
        """Record a report unless it is stale, and say whether it reached further."""
        source = self.topics[report.topic].sources[report.partition]
        seen = report.start if source.position is None else source.position
        if report.start > seen:
            raise Gap(
                f"offsets {seen} to {report.start - 1} of {report.topic} partition {report.partition} "
                "never reached the shard log, so counts would be short"
            )
        if report.end < seen:
            return False
        source.position, source.drained_at, source.behind = report.end, report.drained_at, report.behind
        for first, epoch in report.epochs:
            if epoch != source.epoch:
                source.epochs = [*source.epochs, (first, epoch)][-_EPOCHS_KEPT:]
        if report.progress is not None:
            source.progress = max(source.progress or 0, report.progress)
            self.front = max(self.front or 0, report.progress)
        return report.end > seen

    def _count_silences(self, deliveries: Sequence[ProgressReport], now: int, limits: IdleLimits) -> None:
        # A gap in which nobody delivered is an outage or sparse traffic. It counts for a little, so that an
        # outage idles nothing, while a dead partition still cannot hold up a small site for ever.
        gap = max(0, now - self.delivered_at)
        if gap >= limits.idle:
            self.awake_at = now
        self.delivered_at = max(self.delivered_at, now)
        for topic in self.topics.values():
            topic.silence += min(gap, max(limits.idle, limits.outage // 24))

        for name in {report.topic for report in deliveries}:
            topic = self.topics[name]
            gap = max(0, now - topic.delivered_at)
            if gap >= limits.idle:
                topic.awake_at, gap = now, limits.idle // 4
            topic.delivered_at, topic.silence = max(topic.delivered_at, now), 0
            for source in topic.sources:
                source.silence += gap
        for report in deliveries:
            source = self.topics[report.topic].sources[report.partition]
            source.quiet_since, source.silence = now, 0

    def _advance(self, now: int, limits: IdleLimits) -> None:
        # The report of a worker that was frozen must not make the others' old reports look fresh.
        now = max(now, self.delivered_at)
        waited_for = [
            (source.progress or 0, name, partition)
            for name in {*self.subscribed, *self.disputed}
            for partition, source in enumerate(self.topics[name].sources)
            if not self._is_idle(self.topics[name], source, now, limits)
        ]
        slowest = min(waited_for, default=None)
        self.holder = slowest and slowest[1:]
        if slowest and slowest[0]:
            self.time = max(self.time or 0, slowest[0])

    def _is_idle(self, topic: Topic, source: PartitionState, now: int, limits: IdleLimits) -> bool:
        if source.drained_at is None or now - source.drained_at > max(limits.idle, _LEAST_REPORT_AGE):
            return False
        if source.drained_at - max(source.quiet_since, topic.awake_at, self.awake_at) < limits.idle:
            return False
        return source.progress is None or source.silence >= limits.idle or topic.silence >= limits.outage


class PartitionProgress:
    """The median of the latest events' times, so that a few bad clocks close nothing."""

    def __init__(self) -> None:
        self._times: Column = np.empty(0, np.int64)
        self._stamps: Column = np.empty(0, np.int64)
        self._read_at: Column = np.empty(0, np.int64)

    def add(self, times: Column, stamps: Column, now: int) -> None:
        """Take new events' times and their records' timestamps, in offset order."""
        stamps = np.minimum(stamps[-_SAMPLE:], now)
        self._read_at = np.concatenate([self._read_at, np.full(len(stamps), now)])[-_LEAST_OF_A_BURST:]
        self._stamps = np.concatenate([self._stamps, stamps])[-_SAMPLE:]
        self._times = np.concatenate([self._times, np.minimum(times[-_SAMPLE:], stamps)])[-_SAMPLE:]

    def time(self, drained: bool) -> int | None:
        sample = self._times
        if len(sample) < (1 if drained else _SAMPLE):
            return None
        if drained:
            # On a quiet partition the last hundred events may span days.
            recent = np.minimum.accumulate(self._stamps[::-1])[::-1] >= self._stamps[-1] - MINUTE
            # A producer may set the record's timestamp too, so one that leaps ahead of a burst is not enough.
            recent[-len(self._read_at) :] |= self._read_at >= self._read_at[-1] - MINUTE
            sample = sample[recent]
        return int(np.sort(sample)[(len(sample) - 1) // 2])
