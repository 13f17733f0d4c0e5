"""Producing many records, packed a batch at a time. One by one, aiokafka takes several times as long."""

import asyncio
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager

from aiokafka import AIOKafkaProducer

from orts_worker.connections.clients import stop
from orts_worker.stream.clients.kafka import SEND_SECONDS, start_producer
from orts_worker.stream.settings import Settings


class BulkSender:
    """Produces many records to chosen partitions, a record batch at a time."""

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
