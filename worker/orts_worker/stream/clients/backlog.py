"""Reading what a topic already holds."""

from collections.abc import AsyncIterator, Mapping
from contextlib import AbstractAsyncContextManager

from aiokafka import AIOKafkaConsumer, ConsumerRecord, TopicPartition

from orts_worker.stream.clients.kafka import open_consumer
from orts_worker.stream.settings import Settings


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
