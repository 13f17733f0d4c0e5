"""Ingest: from the event topics to the shard log. It keeps no state but its group's offsets."""

import asyncio
import time
from collections.abc import Mapping
from functools import partial

from aiokafka import TopicPartition
from aiokafka.errors import OffsetOutOfRangeError
from msgspec.structs import replace

from orts_worker.batching.clock import Mark, Patience
from orts_worker.engine.records import Chunk, Load, Record, shard_of
from orts_worker.engine.router import Router
from orts_worker.messages.formats import decoders_for
from orts_worker.messages.times import MILLISECOND, SECOND
from orts_worker.stream import wall
from orts_worker.stream.bookmarks import Bookmarks, committed_offsets
from orts_worker.stream.bulk_fetch import Columns, InBulk
from orts_worker.stream.control import Control
from orts_worker.stream.definitions import Definitions, open_definitions
from orts_worker.stream.group import Member, join_group
from orts_worker.stream.kafka import Outgoing, Sender
from orts_worker.stream.pace import Pace
from orts_worker.stream.preconditions import Broken, check_topics
from orts_worker.stream.reading import Reading
from orts_worker.stream.shard_log import log_records
from orts_worker.stream.shards import Shards
from orts_worker.stream.sources import Source
from orts_worker.stream.vitals import Vitals

Fetched = Mapping[TopicPartition, list[Columns]]

_FETCH_BYTES = 8 << 20
_PARTITION_FETCH_BYTES = 1 << 20
_CHECK_SECONDS = 5.0
_GLANCE_SECONDS = 0.1


class Ingest:
    def __init__(self, control: Control, shards: Shards, vitals: Vitals) -> None:
        self.sources: dict[TopicPartition, Source] = {}
        self._settings = settings = control.settings
        self._redis = control.redis
        self._stores = control.stores
        self._shard_count = len(control.stores)
        self._shards = shards
        self._vitals = vitals
        self._decoders = decoders_for(settings.event_format, settings.sources, settings.schema_registry_url)
        self._sender = Sender(settings)
        # A silence is known only from reports, so they must come several times within `idle`.
        self._report_seconds = min(15.0, settings.idle / SECOND / 4)
        self._bookmarks = Bookmarks()
        self._reported_at = self._checked_at = 0.0
        self._pace = Pace()
        self._marks: list[Mark] = []
        vitals.waiting["ingest"] = "joining the ingest group"

    async def run(self) -> None:
        try:
            await self._vitals.patiently("read events", self._session)
        finally:
            await self._sender.close()

    async def _session(self) -> None:
        settings = self._settings
        self._router = Router(self._shard_count)
        async with (
            open_definitions(settings) as definitions,
            join_group(
                settings,
                settings.ingest_group,
                settings.sources,
                self._release,
                value_deserializer=InBulk(any(decoder.needs_headers for decoder in self._decoders.values())),
                fetch_max_bytes=_FETCH_BYTES,
                max_partition_fetch_bytes=_PARTITION_FETCH_BYTES,
                fetch_max_wait_ms=min(500, settings.idle // MILLISECOND // 4),
            ) as member,
        ):
            try:
                await self._read(member, definitions)
            except OffsetOutOfRangeError as error:
                await self._check_topics(definitions)
                [(partition, offset)] = error.args[0].items()
                raise Broken(
                    f"{partition.topic} partition {partition.partition} no longer has offset {offset}, "
                    "where reading should go on"
                ) from None
            finally:
                await self._release(member)

    async def _read(self, member: Member, definitions: Definitions) -> None:
        written: dict[int, int] = {}
        while True:
            self._vitals.moved("ingest")
            began = time.monotonic()
            wanted = await self._hold_back(member)
            # While there is no experiment yet, or a partition is paused, the wait may end at any moment.
            patience = self._report_seconds if len(wanted) == len(self.sources) > 0 else _GLANCE_SECONDS
            async with member.poll(min(1.0, patience), wanted) as fetched:
                if member.new is not None:
                    await self._begin(member, definitions)
                    continue
                for source in self.sources.values():
                    await source.locate(member.consumer)
                live = not any(source.behind for source in self.sources.values())
                if live and fetched:
                    # aiokafka would fetch again at once, and what it brought would be a whole round old.
                    member.consumer.pause(*self.sources)
                earlier, written = written, await self._forward(member, definitions, fetched)
            # Staying one round ahead keeps the log short, so no command waits behind a backlog.
            await self._shards.folded(earlier)
            if live:
                await asyncio.sleep(began + self._pace.round_seconds(self._marks) - time.monotonic())

    async def _begin(self, member: Member, definitions: Definitions) -> None:
        """Start a new assignment, unless there has never been an experiment to count for."""
        self._vitals.resume("ingest", "read events")
        await self._learn_definitions(definitions)
        if definitions.deployment is None or member.new is None:
            return
        await self._check_topics(definitions)
        resume = partial(committed_offsets, member.consumer, member.new, self._stores)
        offsets = await self._vitals.patiently("find the offsets", resume)
        self.sources = {partition: Source(partition, offset, offset) for partition, offset in offsets.items()}
        self._reported_at = 0.0
        member.start(offsets)

    async def _forward(self, member: Member, definitions: Definitions, fetched: Fetched) -> dict[int, int]:
        """Write one chunk to every shard, and return the offsets once all are acknowledged."""
        sources = self.sources
        moved = any(source.position > source.reported for source in sources.values())
        if not moved and time.monotonic() < self._reported_at + self._report_seconds:
            await self._bookmarks.save(member.consumer)
            return {}
        # Read after the fetch: then every event produced after an `apply` finds its experiment.
        await self._learn_definitions(definitions)
        if time.monotonic() >= self._checked_at + _CHECK_SECONDS:
            await self._check_topics(definitions)
        if not sources:
            return {}
        chunks, rejected = await self._pack(member, fetched)
        written = await self._send(list(enumerate(chunks)), rejected)
        self._bookmarks.acknowledged = {partition: source.reported for partition, source in sources.items()}
        self._reported_at = time.monotonic()
        await self._bookmarks.save(member.consumer)
        return written

    async def _pack(self, member: Member, fetched: Fetched) -> tuple[list[Chunk], list[bytes]]:
        """Each shard's chunk, and the messages for the rejected topic."""
        settings, own_time = self._settings, wall.now()
        # By a slow clock of ours, good events would seem to come from the future.
        now = own_time + self._sender.broker_lead
        loads: list[list[Load]] = [[] for _ in range(self._shard_count)]
        rejected: list[bytes] = []
        partitions = {}
        for topic in settings.sources:
            own = {p.partition: source for p, source in self.sources.items() if p.topic == topic}
            partitions[topic] = 1 + max([*own, *(member.consumer.partitions_for_topic(topic) or [0])])
            if columns := {p.partition: fetched[p][0] for p in sorted(fetched) if p.topic == topic}:
                decode = partial(self._decode, topic, columns, now)
                reading = await self._vitals.patiently("decode events", decode)
                routed, refused = reading.route(own, self._vitals.events)
                rejected += refused
                for shard, load in routed.items():
                    loads[shard].append(load)
        self._marks = marks = [source.take_mark() for source in self.sources.values()]
        patience = Patience(settings.idle, settings.outage)
        return [Chunk(own_time, patience, partitions, marks, load) for load in loads], rejected

    async def _decode(self, topic: str, columns: dict[int, Columns], now: int) -> Reading:
        return Reading(topic, columns, self._decoders[topic], self._router, now)

    async def _learn_definitions(self, definitions: Definitions) -> None:
        news = await definitions.catch_up()
        if not news:
            return
        for define in news:
            self._router.declare(define.experiment, define.declaration)
        self._pace = Pace(declaration.definition for declaration in definitions.declared.values())
        # `apply` sends these too, but may be slower than our events, or may have died before it did.
        await self._send([(shard_of(define.experiment, self._shard_count), define) for define in news], [])

    async def _check_topics(self, definitions: Definitions) -> None:
        settings, deployment = self._settings, definitions.deployment

        async def check() -> None:
            ids = await definitions.topic_ids([settings.log_topic, *settings.sources])
            await check_topics(settings, self._redis, deployment, ids)
            if deployment and ids.keys() - deployment.topic_ids.keys():
                known = replace(deployment, topic_ids=deployment.topic_ids | ids)
                await self._sender.send([definitions.founding(known)])

        await self._vitals.patiently("check the topics", check)
        self._checked_at = time.monotonic()

    async def _send(self, records: list[tuple[int, Record]], rejected: list[bytes]) -> dict[int, int]:
        logged = log_records(self._settings.log_topic, records)
        refusals = [Outgoing(self._settings.rejected_topic, None, message) for message in rejected]
        offsets = await self._vitals.patiently(
            "write the shard log", partial(self._sender.send, logged + refusals)
        )
        return {record.partition or 0: offset for record, offset in zip(logged, offsets, strict=False)}

    async def _hold_back(self, member: Member) -> list[TopicPartition]:
        """Pause the partitions that run far ahead, or memory would follow the backlog. Return the rest."""
        if not any(source.lag for source in self.sources.values()):
            waiting = set()
        else:
            clock = self._shards.clock or await self._vitals.patiently(
                "read a checkpoint", self._stores[0].clock
            )
            waiting = self._pace.far_ahead(self.sources.values(), clock)
        wanted = [partition for partition in self.sources if partition not in waiting]
        if self.sources:
            member.consumer.pause(*waiting)
            member.consumer.resume(*wanted)
        return wanted

    async def _release(self, member: Member) -> None:
        await self._bookmarks.save(member.consumer, now=True)
        self.sources, self._bookmarks = {}, Bookmarks()
