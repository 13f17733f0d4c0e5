"""A Kafka consumer that reads any record that a broker accepts, and notices a truncated partition.

aiokafka does neither, and has no hook for them. So this changes its inside, for one consumer at a time.
"""

from collections.abc import Callable
from functools import partial
from types import FunctionType, MethodType, SimpleNamespace
from typing import Any

from aiokafka import AIOKafkaConsumer, TopicPartition
from aiokafka.client import ConnectionGroup
from aiokafka.errors import KafkaError

from orts_worker.connections.clients import add_failover, check_aiokafka
from orts_worker.connections.errors import Truncated
from orts_worker.connections.frames import FrameProtocol, FrameReader
from orts_worker.connections.kafka_requests import end_of_epoch
from orts_worker.connections.record_batches import (
    NO_EPOCH,
    FetchedBytes,
    PartitionRecords,
    RecordBatches,
    Trail,
)

# A packed fetch aims at this many records, since its time and memory follow those and not its bytes.
_FETCH_RECORDS = 80_000
# The most is for all brokers together, and the least for each.
_LEAST_FETCH_BYTES, _MOST_FETCH_BYTES, _LEAST_PARTITION_BYTES = 4 << 20, 24 << 20, 1 << 20


class Consumer(AIOKafkaConsumer):  # type: ignore[misc]
    """Fetch with `getmany`. It returns all that lies before a loss, and then raises `Broken`.

    With `packed=True`, each partition gives one `RecordBatches` in place of its records.
    """

    def __init__(self, **options: Any) -> None:
        check_aiokafka()
        self._packed = options.pop("packed", False)
        super().__init__(**options)
        self._trails: dict[TopicPartition, Trail] = {}
        add_failover(self._client)
        if self._packed:
            self._client._get_conn = partial(_connect_for_bulk, self._client._get_conn)

    async def start(self) -> None:
        await super().start()
        records = partial(PartitionRecords, self._trails, self._packed)
        self._fetcher._proc_fetch_request = _rebound(
            self._fetcher._proc_fetch_request, MemoryRecords=FetchedBytes, PartitionRecords=records
        )
        if self._packed:
            self._limit_fetches(_LEAST_FETCH_BYTES)

    async def getmany(self, *partitions: TopicPartition, **options: Any) -> dict[TopicPartition, list[Any]]:
        for partition, trail in list(self._trails.items()):
            if trail.unreadable or trail.unverified is not None:
                await self._clear_or_raise(partition, trail)
        fetched: dict[TopicPartition, list[Any]] = await super().getmany(*partitions, **options)
        if self._packed and fetched:
            brought = [each for [each] in fetched.values()]
            size = sum(len(data) for each in brought for *_, data in each.batches)
            self._limit_fetches(_FETCH_RECORDS * size // max(1, sum(len(each.offsets) for each in brought)))
        return fetched

    def stop_at_damage(self, fetched: RecordBatches) -> None:
        """Go back to the batch that could not be unpacked. The next fetch then raises."""
        trail = self._trails[fetched.partition]
        trail.end, trail.unreadable = fetched.offsets.stop, fetched.damage
        self.seek(fetched.partition, trail.end)

    def epoch_before(self, partition: TopicPartition, offset: int) -> int:
        """The leader epoch of the record that was read last before `offset`, or NO_EPOCH."""
        return self._trails[partition].epoch_before(offset) if partition in self._trails else NO_EPOCH

    def epochs(self, partition: TopicPartition) -> list[tuple[int, int]]:
        """The offset from which each leader epoch was read, oldest first."""
        return self._trails[partition].epochs if partition in self._trails else []

    def follow_on(self, partition: TopicPartition, offset: int, epoch: int) -> None:
        """Take over from an earlier consumer, which read up to `offset` and last saw `epoch`."""
        self._trails[partition] = Trail(offset, [(offset - 1, epoch)])

    async def truncated_to(self, partition: TopicPartition, position: int) -> int | None:
        """The offset from which the partition differs from what was read before `position`, if it does."""
        epoch = self.epoch_before(partition, position)
        end = None if epoch == NO_EPOCH else await end_of_epoch(self, partition, epoch)
        return end if end is not None and end < position else None

    def _limit_fetches(self, size: int) -> None:
        brokers = set(map(self._client.cluster.leader_for_partition, self.assignment()))
        size = min(size, _MOST_FETCH_BYTES)
        self._fetcher._fetch_max_bytes = max(size // max(1, len(brokers)), _LEAST_FETCH_BYTES)
        self._fetcher._max_partition_fetch_bytes = max(size // 8, _LEAST_PARTITION_BYTES)

    async def _clear_or_raise(self, partition: TopicPartition, trail: Trail) -> None:
        if partition not in self.assignment() or await self.position(partition) != trail.end:
            del self._trails[partition]
        elif trail.unreadable:
            raise trail.unreadable
        elif (epoch := trail.unverified) is not None:
            try:
                offset = await self.truncated_to(partition, trail.end)
            except KafkaError:
                # The leader may still be moving. The partition waits, and the next call asks again.
                return
            if offset is not None:
                raise Truncated(partition, offset, trail.end)
            trail.epochs.append((trail.end, epoch))
            trail.unverified = None


async def _connect_for_bulk(connect: Callable[..., Any], node: object, **options: Any) -> Any:
    """Have a new connection for fetches read its answers without copying them."""
    connection = await connect(node, **options)
    if connection and options.get("group") != ConnectionGroup.COORDINATION:
        transport = connection._writer.transport
        if not isinstance(transport.get_protocol(), FrameProtocol):
            on_frame = _rebound(connection._handle_frame, io=SimpleNamespace(BytesIO=FrameReader))
            transport.set_protocol(FrameProtocol(transport, on_frame))
    return connection


def _rebound(method: Any, **names: object) -> MethodType:
    """A copy of one object's method, in which some global names stand for other things."""
    return MethodType(FunctionType(method.__code__, method.__globals__ | names), method.__self__)
