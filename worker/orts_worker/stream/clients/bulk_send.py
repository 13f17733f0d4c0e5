"""Producing many records, packed a batch at a time. One by one, aiokafka takes several times as long."""

import asyncio
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager

from aiokafka import AIOKafkaProducer

from orts_worker.stream.clients.kafka import stop
from orts_worker.stream.settings import Settings

# Well under the megabyte that a topic takes by default.
_BATCH_BYTES = 256 << 10
_SEND_SECONDS = 30


class BulkSender:
    def __init__(self, producer: AIOKafkaProducer) -> None:
        self._producer = producer

    async def send(self, topic: str, values: Mapping[int, Sequence[bytes]]) -> None:
        """Each partition's values, in order. Returns once all are acknowledged."""
        # An idempotent producer never gives up by itself.
        async with asyncio.timeout(_SEND_SECONDS):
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
    producer = AIOKafkaProducer(
        **settings.kafka_options(), enable_idempotence=True, max_batch_size=_BATCH_BYTES
    )
    try:
        async with asyncio.timeout(_SEND_SECONDS):
            await producer.start()
        yield BulkSender(producer)
    finally:
        await stop(producer)
