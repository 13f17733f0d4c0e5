"""Kafka clients with safe settings. aiokafka's own defaults can lose or repeat records."""

import asyncio
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from functools import lru_cache
from typing import Any, NamedTuple

from aiokafka import AIOKafkaConsumer, AIOKafkaProducer, ConsumerRecord, TopicPartition
from aiokafka.admin import AIOKafkaAdminClient
from aiokafka.partitioner import DefaultPartitioner

from orts_worker.connections.clients import add_failover, stop
from orts_worker.connections.consumer import Consumer
from orts_worker.messages.times import MILLISECOND
from orts_worker.stream import wall
from orts_worker.stream.settings import Settings

# An allocation with thousands of arms is the largest record that we write.
LARGEST_RECORD = 8 << 20

# An idempotent producer never gives up by itself.
SEND_SECONDS = 30.0

# Well under the megabyte that a topic takes by default.
_BATCH_BYTES = 256 << 10

_choose_partition = DefaultPartitioner()


class Outgoing(NamedTuple):
    """A record to produce."""

    topic: str
    key: bytes | None
    value: bytes | None
    partition: int | None = None


@asynccontextmanager
async def open_consumer(settings: Settings, **options: Any) -> AsyncIterator[Consumer]:
    safe = {"enable_auto_commit": False, "auto_offset_reset": "none", "isolation_level": "read_committed"}
    consumer = Consumer(**settings.kafka_options(), **safe | options)
    try:
        await consumer.start()
        yield consumer
    finally:
        await stop(consumer)


@asynccontextmanager
async def open_admin_client(settings: Settings, **options: Any) -> AsyncIterator[AIOKafkaAdminClient]:
    admin = AIOKafkaAdminClient(**settings.kafka_options() | options)
    add_failover(admin._client)
    try:
        await admin.start()
        yield admin
    finally:
        # It would take a Ctrl-C for the end of its own task, and swallow it.
        await asyncio.shield(admin.close())


async def start_producer(settings: Settings) -> AIOKafkaProducer:
    producer = AIOKafkaProducer(
        **settings.kafka_options(),
        enable_idempotence=True,
        max_request_size=LARGEST_RECORD,
        max_batch_size=_BATCH_BYTES,
        partitioner=partition_of,
    )
    add_failover(producer.client)
    try:
        async with asyncio.timeout(SEND_SECONDS):
            await producer.start()
    except BaseException:
        await stop(producer)
        raise
    return producer


def partition_of(key: bytes | None, partitions: list[int], available: list[int]) -> int:
    """Choose as Kafka's own producer does."""
    if key is None:
        return int(_choose_partition(key, partitions, available))
    return partitions[_place_of(key, len(partitions))]


@lru_cache(1 << 14)
def _place_of(key: bytes, count: int) -> int:
    """Keys are experiments, and hashing one costs as much as the rest of its send."""
    return int(_choose_partition(key, range(count), ()))


class Sender:
    """A producer that is thrown away after a failure, so that no later record overtakes a failed one."""

    def __init__(self, settings: Settings) -> None:
        # How far the broker's clock is ahead of ours, in microseconds, going by its last stamp.
        self.broker_lead = 0
        self._settings = settings
        self._producer: AIOKafkaProducer | None = None
        self._starting = asyncio.Lock()

    async def send(self, records: Sequence[Outgoing]) -> list[int]:
        """Return the records' offsets once all are acknowledged. If this raises, any may be written."""
        if not records:
            return []
        producer = await self._started()
        acknowledgements = []
        try:
            for topic, key, value, partition in records:
                acknowledgements.append(await producer.send(topic, value, key, partition))
            async with asyncio.timeout(SEND_SECONDS):
                receipts = [await asyncio.shield(acknowledgement) for acknowledgement in acknowledgements]
        except Exception:
            asyncio.gather(*acknowledgements, return_exceptions=True)
            if self._producer is producer:
                await self.close()
            raise
        self.broker_lead = max(0, receipts[0].timestamp * MILLISECOND - wall.now())
        return [receipt.offset for receipt in receipts]

    async def close(self) -> None:
        producer, self._producer = self._producer, None
        if producer:
            await stop(producer)

    async def _started(self) -> AIOKafkaProducer:
        async with self._starting:
            if self._producer is None:
                self._producer = await start_producer(self._settings)
            return self._producer


def open_reader(
    settings: Settings, auto_offset_reset: str = "earliest"
) -> AbstractAsyncContextManager[AIOKafkaConsumer]:
    """A consumer whose fetch past the end comes back soon, since its next question must wait for that."""
    return open_consumer(settings, auto_offset_reset=auto_offset_reset, fetch_max_wait_ms=20)


async def read_until(
    consumer: AIOKafkaConsumer, ends: Mapping[TopicPartition, int]
) -> AsyncIterator[ConsumerRecord]:
    """Each partition's records from its position to its end, and any later ones that came with the last."""
    while unread := [
        partition for partition, end in ends.items() if await consumer.position(partition) < end
    ]:
        for records in (await consumer.getmany(*unread, timeout_ms=100)).values():
            for record in records:
                yield record


class BulkSender:
    """Produces many records to chosen partitions in batches, which is several times as fast as one by one."""

    def __init__(self, producer: AIOKafkaProducer) -> None:
        self._producer = producer

    async def partitions(self, topic: str) -> list[int]:
        return sorted(await self._producer.partitions_for(topic))

    async def send(self, topic: str, values: Mapping[int, Sequence[bytes]]) -> None:
        """Produce each partition's values in order, and return once all are acknowledged."""
        async with asyncio.timeout(SEND_SECONDS):
            await asyncio.gather(*(self._send(topic, *own) for own in values.items()))

    async def _send(self, topic: str, partition: int, values: Sequence[bytes]) -> None:
        sent = 0
        while sent < len(values):
            batch = self._producer.create_batch()
            # An empty batch takes a record of any size.
            while sent < len(values) and batch.append(key=None, value=values[sent], timestamp=None):
                sent += 1
            await (await self._producer.send_batch(batch, topic, partition=partition))


@asynccontextmanager
async def open_bulk_sender(settings: Settings) -> AsyncIterator[BulkSender]:
    producer = await start_producer(settings)
    try:
        yield BulkSender(producer)
    finally:
        await stop(producer)
