"""Writing what ingest fetched to the shard log: definitions first, then one chunk for each shard."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable, Mapping
from functools import partial

from aiokafka import TopicPartition
from msgspec.structs import replace

from orts_worker.connections.record_batches import RecordBatches
from orts_worker.counting.watermark import IdleLimits, ProgressReport
from orts_worker.engine.log.links import with_links_merged
from orts_worker.engine.log.records import Chunk, Define, Load, Record, shard_of
from orts_worker.engine.router import ShardRouter
from orts_worker.messages.formats import Decoder
from orts_worker.stream import wall
from orts_worker.stream.clients.kafka import Outgoing, Sender
from orts_worker.stream.deployment.control import Control, log_records
from orts_worker.stream.deployment.definitions import Definitions
from orts_worker.stream.deployment.preconditions import check_topics
from orts_worker.stream.ingest.pace import Pace
from orts_worker.stream.ingest.partitions import PartitionReader
from orts_worker.stream.ingest.reading import Reading
from orts_worker.stream.ingest.rejections import RejectionWatch
from orts_worker.stream.threads import WorkThreads
from orts_worker.stream.vitals import Vitals

Fetched = Mapping[TopicPartition, list[RecordBatches]]

_CHECK_SECONDS = 5.0


class Forwarder:
    """Decodes and routes fetched records, and holds their events until `send` is called."""

    def __init__(
        self,
        control: Control,
        definitions: Definitions,
        decoders: Mapping[str, Decoder],
        watches: Mapping[str, RejectionWatch],
        pace: Pace,
        sender: Sender,
        vitals: Vitals,
        threads: WorkThreads,
    ) -> None:
        self.definitions = definitions
        self._settings = control.settings
        self._redis = control.redis
        self._shard_count = len(control.stores)
        self._router = ShardRouter(self._shard_count)
        self._decoders = decoders
        self._pace = pace
        self._sender = sender
        self._vitals = vitals
        self._threads = threads
        self._watches = watches
        self._checked_at = 0.0
        self.discard()

    @property
    def holds_counts(self) -> bool:
        return any(load.counts for loads in self._loads for load in loads)

    def discard(self) -> None:
        self._loads: list[list[Load]] = [[] for _ in range(self._shard_count)]
        self._rejected: list[bytes] = []
        self._outcomes: Counter[str] = Counter()

    async def learn_definitions(self) -> None:
        await self._declare(await self.definitions.catch_up())

    async def check_topics(self, *, now: bool = False) -> None:
        """Stop if a topic was recreated. Unless asked to `now`, look only every few seconds."""
        if now or time.monotonic() >= self._checked_at + _CHECK_SECONDS:
            await self._vitals.retrying("check the topics", self._check_topics)
            self._checked_at = time.monotonic()

    async def take(self, fetched: Fetched, sources: Mapping[TopicPartition, PartitionReader]) -> None:
        """Hold a fetch's events, and tell the readers how far they are."""
        decode = partial(self._threads.run, partial(self._decode, fetched))
        # Asked after the fetch, so that every event produced after an `apply` finds its experiment.
        # There is seldom any news, so decoding does not wait for the answer.
        news = asyncio.ensure_future(self.definitions.catch_up())
        try:
            readings = await self._vitals.retrying("decode events", decode)
            if await news:
                await self._declare(news.result())
                readings = await self._vitals.retrying("decode events", decode)
        finally:
            news.cancel()
        await self._threads.run(partial(self._hold, readings, sources))

    def send(
        self, reports: list[ProgressReport], partitions: dict[str, int], on_sent: Callable[[], None]
    ) -> asyncio.Future[dict[int, int]]:
        """Send all that is held, and then call `on_sent`.

        The result is where each shard's chunk lies in its log. `partitions` counts those of each event topic.
        """
        limits, now = IdleLimits(self._settings.idle, self._settings.outage), wall.now()
        chunks = [Chunk(now, limits, partitions, reports, loads) for loads in with_links_merged(self._loads)]
        refusals = [Outgoing(self._settings.rejected_topic, None, message) for message in self._rejected]
        # Only now, since what was never sent is read again.
        self._vitals.events.update(self._outcomes)
        self.discard()

        async def deliver() -> dict[int, int]:
            # These go first: with no commit to go by, the next reader starts after what the shards have had.
            await self._vitals.retrying("write rejected records", partial(self._sender.send, refusals))
            offsets = await self._send(list(enumerate(chunks)))
            on_sent()
            return offsets

        return asyncio.ensure_future(deliver())

    def _decode(self, fetched: Fetched) -> list[Reading]:
        # By a slow clock of ours, good events would seem to come from the future.
        now = wall.now() + self._sender.broker_lead
        return [
            Reading(topic, own, decoder, self._router, now)
            for topic, decoder in self._decoders.items()
            if (own := [fetched[partition][0] for partition in sorted(fetched) if partition.topic == topic])
        ]

    def _hold(self, readings: list[Reading], sources: Mapping[TopicPartition, PartitionReader]) -> None:
        for reading in readings:
            for partition, (times, stamps) in reading.times.items():
                sources[partition].observe(times, stamps, reading.now)
            for shard, load in reading.loads.items():
                self._loads[shard].append(load)
            self._rejected += reading.rejected
            self._outcomes += reading.outcomes
            self._watches[reading.topic].add(reading)

    async def _declare(self, news: list[Define]) -> None:
        if not news:
            return
        for define in news:
            self._router.declare(define.experiment, define.declaration)
        self._pace.declare(declared.definition for declared in self.definitions.declared.values())
        # `apply` sends these too, but may be slower than our events, or may have died before it did.
        await self._send([(shard_of(define.experiment, self._shard_count), define) for define in news])

    async def _check_topics(self) -> None:
        settings, deployment = self._settings, self.definitions.deployment
        ids = await self.definitions.topic_ids([settings.log_topic, *settings.sources])
        await check_topics(settings, self._redis, deployment, ids)
        if deployment and ids.keys() - deployment.topic_ids.keys():
            known = replace(deployment, topic_ids=deployment.topic_ids | ids)
            await self._sender.send([self.definitions.founding(known)])

    async def _send(self, records: list[tuple[int, Record]]) -> dict[int, int]:
        logged = log_records(self._settings.log_topic, records)
        offsets = await self._vitals.retrying("write the shard log", partial(self._sender.send, logged))
        return {record.partition or 0: offset for record, offset in zip(logged, offsets, strict=True)}
