"""Reads what a deployment holds: its definitions, its results, and how far its workers are."""

import asyncio
from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import TYPE_CHECKING, TypeVar

import msgspec
from aiokafka import TopicPartition
from redis.asyncio import Redis

from orts_worker.engine.log.records import Declaration, shard_of
from orts_worker.messages.errors import InvalidInput
from orts_worker.messages.outputs import Allocation, Change, ClosedBatch
from orts_worker.messages.phrases import suggestion
from orts_worker.stream.clients.kafka import open_consumer, open_reader, read_until
from orts_worker.stream.deployment.definitions import KnownDefinitions, open_definitions
from orts_worker.stream.deployment.intake import Subscription, stored_subscription
from orts_worker.stream.deployment.store import Store
from orts_worker.stream.settings import Settings

if TYPE_CHECKING:
    from orts_worker.engine.shard import Shard

Offsets = list[tuple[str, int, int]]
_Part = TypeVar("_Part")


class DeploymentReader:
    """Answers questions about a deployment, and changes nothing. It lives as long as its connections."""

    def __init__(
        self, settings: Settings, partitions: dict[str, int], redis: Redis, definitions: KnownDefinitions
    ) -> None:
        self.settings = settings
        # Of every topic in the cluster.
        self.partitions = partitions
        self.redis = redis
        # As they were when the connection was opened.
        self.definitions = definitions
        self.declared, self.deployment = definitions.declared, definitions.deployment
        shards = self.deployment.shards if self.deployment else partitions.get(settings.log_topic, 0)
        self.stores = [Store(redis, settings.name, shard) for shard in range(shards)]
        self._upgraded: dict[tuple[int, str], dict[str, bytes]] = {}
        self._upgrading = asyncio.Lock()

    def shard_of(self, key: str) -> int:
        return shard_of(key, len(self.stores))

    def declaration(self, key: str) -> Declaration:
        if key not in self.declared:
            raise InvalidInput(
                f"there is no experiment {key!r} in {self.settings.name}{suggestion(key, self.declared)}"
            )
        return self.declared[key]

    async def allocations(self, keys: Iterable[str]) -> dict[str, Allocation]:
        """The latest allocations of those experiments that a worker has taken up."""
        wanted = sorted(keys)
        stored: dict[str, bytes] = {}
        for shard, own in groupby(sorted(wanted, key=self.shard_of), self.shard_of):
            stored |= await self.stores[shard].allocations(list(own))
        return {key: msgspec.json.decode(stored[key], type=Allocation) for key in wanted if key in stored}

    async def stored_shard(self, number: int) -> "Shard":
        """A private copy of a shard, as of its last checkpoint."""
        # The statistics take long to load, and `disable` must not wait for them.
        from orts_worker.engine.checkpoints import Checkpointer

        state, _, _ = await self.stores[number].read()
        return Checkpointer(state).shard

    async def stored_part(self, key: str, name: str, kind: type[_Part]) -> _Part | None:
        """One part of an experiment's last checkpoint, without the rest of its shard, which may be huge."""
        from orts_worker.engine.head import folder_of

        number, folder = self.shard_of(key), folder_of(key)
        store, field = self.stores[number], f"{folder}/{name}"
        if await store.is_of_format_1():
            data = (await self._upgraded_parts(number, name)).get(key)
        else:
            data = (await store.read_folder(folder, lambda sizes: sizes.keys() & {field}) or {}).get(field)
        return msgspec.msgpack.decode(data, type=kind) if data else None

    async def _upgraded_parts(self, number: int, name: str) -> dict[str, bytes]:
        """That part of each experiment in a shard of format 1, which can only be read whole."""
        from orts_worker.counting.parts import dump

        async with self._upgrading:
            if (number, name) not in self._upgraded:
                experiments = (await self.stored_shard(number)).experiments
                parts = {key: each.parts().get(name) for key, each in experiments.items()}
                self._upgraded[number, name] = {key: dump(part) for key, part in parts.items() if part}
        return self._upgraded[number, name]

    async def closed_batches(self, key: str) -> list[ClosedBatch]:
        """The highest revision of each of the experiment's audit messages."""
        latest: dict[object, ClosedBatch] = {}
        decode = msgspec.json.Decoder(ClosedBatch).decode
        for batch in map(decode, await self._messages(self.settings.batches_topic, key)):
            if batch.revision >= latest.get(batch.start, batch).revision:
                latest[batch.start] = batch
        return list(latest.values())

    async def history(self, key: str) -> list[Change]:
        """Every change that was ever made under this key, oldest first."""
        decode = msgspec.json.Decoder(Change).decode
        published = map(decode, await self._messages(self.settings.history_topic, key))
        # Changes that an import brought from another deployment are only in the allocation.
        recent = [change for each in (await self.allocations([key])).values() for change in each.history]
        # A crash can repeat a message.
        return sorted(dict.fromkeys([*published, *recent]), key=lambda change: change.time)

    async def topic_ids(self, event_topics: Iterable[str]) -> dict[str, str]:
        """Return Kafka's ids of the definitions topic, the shard log and these topics."""
        async with open_definitions(self.settings) as definitions:
            return await definitions.topic_ids([self.settings.log_topic, *event_topics])

    async def subscription(self) -> Subscription | None:
        """How the workers read, whatever our own settings say."""
        return await stored_subscription(self.redis, self.settings.name)

    async def event_topics(self) -> Sequence[str]:
        """Return the topics that the workers read, which our own settings need not name."""
        if subscription := await self.subscription():
            return list(subscription.formats)
        for store in self.stores:
            if subscribed := (await store.watermark()).subscribed:
                return subscribed
        return self.settings.sources

    async def event_ends(self) -> Offsets:
        partitions = self.partitions_of(await self.event_topics())
        async with open_consumer(self.settings, isolation_level="read_uncommitted") as consumer:
            ends = await consumer.end_offsets(partitions)
        return [(*partition, end) for partition, end in ends.items() if end]

    async def any_worker(self) -> bool:
        for store in self.stores:
            if await store.has_owner():
                return True
        return False

    async def wrong_redis(self) -> str | None:
        """Return a complaint if workers have published allocations that this Redis has never heard of."""
        partitions = self.partitions_of([self.settings.allocations_topic])
        if not partitions or await self.subscription():
            return None
        for store in self.stores:
            if await store.has_owner() or await store.allocations():
                return None
        async with open_consumer(self.settings) as consumer:
            if not any((await consumer.end_offsets(partitions)).values()):
                return None
        return (
            f"this Redis holds nothing of {self.settings.name}, though workers have run; "
            "check that ORTS_REDIS_URL names their server and database"
        )

    async def _messages(self, topic: str, key: str) -> list[bytes]:
        wanted = key.encode()
        if not (partitions := self.partitions_of([topic])):
            return []
        async with open_reader(self.settings) as consumer:
            consumer.assign(partitions)
            records = read_until(consumer, await consumer.end_offsets(partitions))
            return [record.value async for record in records if record.key == wanted]

    def partitions_of(self, topics: Iterable[str]) -> list[TopicPartition]:
        return [TopicPartition(topic, n) for topic in topics for n in range(self.partitions.get(topic, 0))]
