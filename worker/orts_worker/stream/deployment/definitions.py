"""The compacted topic that says which experiments are declared."""

import asyncio
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager

import msgspec
from aiokafka import AIOKafkaConsumer, TopicPartition
from msgspec import Struct

from orts_worker.connections.kafka_requests import topic_ids
from orts_worker.engine.log.records import Declaration, Define
from orts_worker.engine.log.versions import open_versioned, versioned
from orts_worker.stream.clients.kafka import Outgoing, open_reader, read_until
from orts_worker.stream.settings import Settings

# No experiment's name has a control character.
_DEPLOYMENT_KEY = b"\0deployment"
_READ_SECONDS = 30


class Deployment(Struct):
    """The facts that are fixed when a deployment begins.

    Written after the first experiments, so that ingest does not begin with only some of them.
    """

    shards: int
    log_partitions: int
    topic_ids: dict[str, str] = {}
    # Where `recover` had a shard skip to. The log before that is of no use.
    log_starts: dict[int, int] = {}


class KnownDefinitions:
    """What the topic held up to the offset `end`, and the records that would change it."""

    def __init__(self, topic: str) -> None:
        self.topic = topic
        self.declared: dict[str, Declaration] = {}
        self.deployment: Deployment | None = None
        self.end = 0

    def declaring(self, key: str, declaration: Declaration | None) -> Outgoing:
        return self._record(key.encode(), declaration)

    def founding(self, deployment: Deployment | None) -> Outgoing:
        return self._record(_DEPLOYMENT_KEY, deployment)

    def _record(self, key: bytes, value: Struct | None) -> Outgoing:
        return Outgoing(self.topic, key, versioned(msgspec.msgpack.encode(value)) if value else None, 0)


class Definitions(KnownDefinitions):
    """The declared experiments, with a consumer that keeps them current."""

    def __init__(self, consumer: AIOKafkaConsumer, topic: str) -> None:
        super().__init__(topic)
        self._consumer = consumer
        self._partition = TopicPartition(topic, 0)
        consumer.assign([self._partition])

    async def catch_up(self) -> list[Define]:
        """Read all that was written before the call, and return the last word on each experiment in it."""
        consumer, partition = self._consumer, self._partition
        try:
            async with asyncio.timeout(_READ_SECONDS):
                end = (await consumer.end_offsets([partition]))[partition]
                if end <= self.end:
                    return []
                consumer.seek(partition, self.end)
                consumer.resume(partition)
                last = {record.key: record async for record in read_until(consumer, {partition: end})}
        finally:
            # A waiting fetch would hold up the next question on the same connection.
            consumer.pause(partition)
        self.end = max([end, *(record.offset + 1 for record in last.values())])
        news = []
        for record in last.values():
            value = record.value and open_versioned(record.value, f"a record of {partition.topic}")
            if record.key == _DEPLOYMENT_KEY:
                self.deployment = msgspec.msgpack.decode(value, type=Deployment) if value else None
                continue
            key = record.key.decode()
            declaration = msgspec.msgpack.decode(value, type=Declaration) if value else None
            news.append(Define(key, record.offset, declaration))
            if declaration:
                self.declared[key] = declaration
            else:
                self.declared.pop(key, None)
        return news

    async def topic_ids(self, others: Iterable[str]) -> dict[str, str]:
        """Return Kafka's ids of this topic and of the others."""
        async with asyncio.timeout(_READ_SECONDS):
            return await topic_ids(self._consumer, [self.topic, *others])


@asynccontextmanager
async def open_definitions(settings: Settings) -> AsyncIterator[Definitions]:
    async with open_reader(settings) as consumer:
        yield Definitions(consumer, settings.definitions_topic)
