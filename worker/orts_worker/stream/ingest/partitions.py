"""The event partitions that one worker reads, and what it reports of each."""

from dataclasses import dataclass, field

from aiokafka import TopicPartition

from orts_worker.connections.consumer import Consumer
from orts_worker.counting.table import Column
from orts_worker.counting.watermark import PartitionProgress, ProgressReport
from orts_worker.messages.times import MILLISECOND

# A live partition is always a little behind. With more records than this to go, it is catching up.
_BEHIND = 5_000


@dataclass(eq=False)
class PartitionReader:
    """How far ingest has read one event partition, in offsets and in event time."""

    partition: TopicPartition
    # All before `sent_until` is in the shard log or on its way, and all before `position` has been fetched.
    sent_until: int
    position: int
    lag: int | None = None
    drained_at: int | None = None
    event_time: int | None = None
    delivered: bool = False
    # The offset from which each leader epoch was read.
    epochs: list[tuple[int, int]] = field(default_factory=list)
    progress: PartitionProgress = field(default_factory=PartitionProgress)

    async def locate(self, consumer: Consumer) -> None:
        """Note where the last fetch left the partition."""
        self.position = await consumer.position(self.partition)
        self.epochs = consumer.epochs(self.partition)
        end = consumer.last_stable_offset(self.partition)
        if end is not None:
            self.lag = max(0, end - self.position)
            # An open transaction hides all that follows it, and that is no silence.
            drained = self.position >= consumer.highwater(self.partition)
            self.drained_at = consumer.last_poll_timestamp(self.partition) * MILLISECOND if drained else None

    def observe(self, times: Column, stamps: Column, now: int) -> None:
        if len(times):
            self.delivered = True
            self.progress.add(times, stamps, now)

    def take_report(self) -> ProgressReport:
        if self.position > self.sent_until:
            self.event_time = self.progress.time(drained=self.lag == 0) or self.event_time
        report = ProgressReport(
            self.partition.topic,
            self.partition.partition,
            start=self.sent_until,
            end=self.position,
            delivered=self.delivered,
            progress=self.event_time,
            drained_at=self.drained_at,
            behind=self.behind,
            epochs=tuple(each for each in self.epochs if self.sent_until <= each[0] < self.position),
        )
        self.sent_until, self.delivered = self.position, False
        return report

    @property
    def behind(self) -> bool:
        return self.lag is None or self.lag > _BEHIND
