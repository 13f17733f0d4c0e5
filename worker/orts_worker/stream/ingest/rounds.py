"""Ingest: reading the event topics, round after round. It keeps no state but its group's offsets."""

import asyncio
import time
from copy import copy
from functools import partial
from typing import NamedTuple

from aiokafka import TopicPartition
from aiokafka.errors import OffsetOutOfRangeError

from orts_worker.connections.errors import Broken, UnreadableBatch
from orts_worker.counting.watermark import ProgressReport, Watermark
from orts_worker.messages.formats import decoders_for
from orts_worker.messages.times import MILLISECOND, SECOND
from orts_worker.stream import wall
from orts_worker.stream.clients.group import Member, join_group
from orts_worker.stream.clients.kafka import Sender
from orts_worker.stream.deployment.control import Control
from orts_worker.stream.deployment.definitions import open_definitions
from orts_worker.stream.deployment.offsets import OffsetCommitter, resume_offsets
from orts_worker.stream.folding.shards import Shards
from orts_worker.stream.ingest.forwarder import Fetched, Forwarder
from orts_worker.stream.ingest.notices import Notices
from orts_worker.stream.ingest.pace import ChunkSchedule, Pace
from orts_worker.stream.ingest.partitions import PartitionReader
from orts_worker.stream.ingest.rejections import RejectionWatch
from orts_worker.stream.service import Service
from orts_worker.stream.threads import WorkThreads
from orts_worker.stream.vitals import Vitals

_GLANCE_SECONDS = 0.1
_TOP_UP_SECONDS = 0.02


class _Round(NamedTuple):
    """Where one fetch has left the reading."""

    began: int
    # What a report would now say.
    reports: list[ProgressReport]
    # Whether it brought records, and all that there were.
    live: bool
    passes_a_deadline: bool


class Ingest(Service):
    """Reads this worker's share of the event partitions into the shard log."""

    def __init__(self, control: Control, shards: Shards, vitals: Vitals, threads: WorkThreads) -> None:
        super().__init__()
        self.sources: dict[TopicPartition, PartitionReader] = {}
        self._control = control
        self._settings = settings = control.settings
        self._shards = shards
        self._vitals = vitals
        self._threads = threads
        self._decoders = decoders_for(settings.event_format, settings.sources, settings.schema_registry_url)
        self._watches = {topic: RejectionWatch(topic, decoder) for topic, decoder in self._decoders.items()}
        self._notices = Notices(control, vitals, self._watches, self._watermark)
        self._sender = Sender(settings)
        # A silence is known only from reports, so they must come several times within `idle`.
        self._longest_silence = min(15 * SECOND, settings.idle // 4)
        self._pace = Pace(self._longest_silence)
        self._schedule = ChunkSchedule(self._longest_silence)
        self._committer = OffsetCommitter()
        # The latest chunk, which may still be on its way. Its result is its offset in each shard's log.
        self._sending: asyncio.Future[dict[int, int]]
        # The offsets of the chunk before it.
        self._sent_before: dict[int, int] = {}
        vitals.waiting["ingest"] = "joining the ingest group"

    async def introduce(self) -> None:
        await self._notices.introduce()

    def on_init_dependencies(self) -> list[Service]:
        return [self._notices]

    async def on_start(self) -> None:
        self.async_exit_stack.push_async_callback(self._sender.close)

    @Service.task
    async def _read_events(self) -> None:
        await self._vitals.retrying("read events", self._session)

    async def _watermark(self) -> Watermark:
        stored = self._control.stores[0].watermark
        return self._shards.watermark or await self._vitals.retrying("read a checkpoint", stored)

    async def _session(self) -> None:
        settings = self._settings
        self._sending = asyncio.Future()
        self._sending.set_result({})
        async with (
            open_definitions(settings) as definitions,
            join_group(
                settings,
                settings.ingest_group,
                settings.sources,
                self._release,
                packed=True,
                fetch_max_wait_ms=min(500, settings.idle // MILLISECOND // 4),
            ) as member,
        ):
            forwarder = Forwarder(
                self._control,
                definitions,
                self._decoders,
                self._watches,
                self._pace,
                self._sender,
                self._vitals,
                self._threads,
            )
            try:
                await self._read(member, forwarder)
            except UnreadableBatch as damage:
                # `recover` looks for the damage where our offsets end. Damage in another topic, such as the
                # definitions, may have cut a round short, and a chunk would then pass over its events.
                async with member.lock:
                    if damage.partition in self.sources:
                        await self._send_chunks(member, forwarder)
                        await self._sending
                raise
            except OffsetOutOfRangeError as error:
                await forwarder.check_topics(now=True)
                [(partition, offset)] = error.args[0].items()
                raise Broken(
                    f"{partition.topic} partition {partition.partition} no longer has offset {offset}, "
                    "where reading should go on"
                ) from None
            finally:
                self._sending.cancel()
                await self._release(member)

    async def _read(self, member: Member, forwarder: Forwarder) -> None:
        topping_up = False
        while True:
            self._vitals.moved("ingest")
            began = wall.now()
            wanted = await self._hold_back(member)
            async with member.poll(_TOP_UP_SECONDS if topping_up else self._wait(wanted), wanted) as fetched:
                if member.new is not None:
                    await self._begin(member, forwarder)
                    continue
                await self._take(member, forwarder, fetched)
                latest = self._round(began, bool(fetched))
                if topping_up := not topping_up and self._is_worth_topping_up(latest):
                    continue
                sent = await self._send_if_due(member, forwarder, latest)
                await self._committer.save(member.consumer)
            await self._rest(latest, sent)

    def _wait(self, wanted: list[TopicPartition]) -> float:
        """How many seconds a fetch may wait for records."""
        # While there is no experiment yet, or a partition is paused, the wait may end at any moment.
        reads_all = len(wanted) == len(self.sources) > 0
        return min(1.0, self._longest_silence / SECOND) if reads_all else _GLANCE_SECONDS

    async def _begin(self, member: Member, forwarder: Forwarder) -> None:
        """Start a new assignment, unless there has never been an experiment to count for."""
        self._vitals.resume("ingest", "read events")
        await forwarder.learn_definitions()
        if forwarder.definitions.deployment is None or member.new is None:
            return
        await forwarder.check_topics(now=True)
        resume = partial(resume_offsets, self._settings, member.consumer, member.new, self._control.stores)
        offsets = await self._vitals.retrying("find the offsets", resume)
        self.sources = {
            partition: PartitionReader(partition, offset, offset) for partition, offset in offsets.items()
        }
        self._schedule = ChunkSchedule(self._longest_silence)
        forwarder.discard()
        member.start(offsets)

    async def _take(self, member: Member, forwarder: Forwarder, fetched: Fetched) -> None:
        """Note where a fetch has left each partition, and hand its records to the forwarder."""
        for source in self.sources.values():
            await source.locate(member.consumer)
        if not fetched:
            return
        await forwarder.take(fetched, self.sources)
        for partition, [batches] in fetched.items():
            if batches.damage:
                member.consumer.stop_at_damage(batches)
                await self.sources[partition].locate(member.consumer)

    def _round(self, began: int, brought_records: bool) -> _Round:
        sources = self.sources.values()
        reports = [copy(source).take_report() for source in sources]
        times = ((s.event_time, report.progress) for s, report in zip(sources, reports, strict=True))
        return _Round(
            began,
            reports,
            live=brought_records and all(source.lag == 0 for source in sources),
            passes_a_deadline=any(self._pace.passes_a_deadline(*pair) for pair in times),
        )

    def _is_worth_topping_up(self, latest: _Round) -> bool:
        """aiokafka fetches a round ahead. Near a deadline, what has come since is worth a second fetch."""
        if not latest.live or latest.passes_a_deadline:
            return False
        return self._pace.nears_a_close(latest.reports, latest.began)

    async def _rest(self, latest: _Round, sent: bool) -> None:
        """Let live events gather, and keep no further ahead of the shards than is of use."""
        if latest.live:
            # Once one partition has passed a deadline, the others are about to.
            if not latest.passes_a_deadline:
                await asyncio.sleep(self._pace.rest(latest.reports, latest.began, wall.now()) / SECOND)
            # Allocations that are on their way out go before the next round's decoding.
            await self._shards.handled(await self._sending if sent else {})
        elif sent:
            # Staying one chunk ahead keeps the log short, so no command waits behind a backlog.
            await self._shards.handled(self._sent_before)

    async def _send_if_due(self, member: Member, forwarder: Forwarder, latest: _Round) -> bool:
        records, now = sum(report.end - report.start for report in latest.reports), _monotonic()
        if records and self._schedule.gathers_backlog(latest.reports, now):
            return False
        if not (self._schedule.is_due(records, now) or (records and self._is_awaited(forwarder, latest))):
            return False
        if not records:
            await forwarder.learn_definitions()
        await forwarder.check_topics()
        self._schedule.sent(records, _monotonic())
        await self._send_chunks(member, forwarder)
        # A catch-up decodes on while the brokers take the chunk.
        if not any(report.behind for report in latest.reports):
            await self._sending
        return True

    async def _send_chunks(self, member: Member, forwarder: Forwarder) -> None:
        """Begin to send what has been read, once the last chunk has arrived."""
        self._sent_before = await self._sending
        if not (sources := self.sources):
            return
        partitions = {}
        for topic in self._settings.sources:
            own = [p.partition for p in sources if p.topic == topic]
            partitions[topic] = 1 + max([*own, *(member.consumer.partitions_for_topic(topic) or [0])])
        reports = [source.take_report() for source in sources.values()]
        offsets = {partition: source.sent_until for partition, source in sources.items()}

        def acknowledge() -> None:
            self._committer.acknowledged = offsets

        self._sending = forwarder.send(reports, partitions, acknowledge)

    def _is_awaited(self, forwarder: Forwarder, latest: _Round) -> bool:
        """Whether what we hold may bring a result, or end the wait of a command."""
        awaits_events = any(status.awaits_events for status in self._shards.statuses.values())
        return forwarder.holds_counts or awaits_events or latest.passes_a_deadline

    async def _hold_back(self, member: Member) -> list[TopicPartition]:
        """Pause the partitions that run far ahead, or memory would follow the backlog. Return the rest."""
        if not any(source.lag for source in self.sources.values()):
            waiting = set()
        else:
            waiting = self._pace.far_ahead(self.sources.values(), await self._watermark())
        wanted = [partition for partition in self.sources if partition not in waiting]
        if self.sources:
            member.consumer.pause(*waiting)
            member.consumer.resume(*wanted)
            for partition in waiting:
                # This drops what was fetched ahead, which would keep the broker's whole answer in memory.
                member.consumer.seek(partition, self.sources[partition].position)
        return wanted

    async def _release(self, member: Member) -> None:
        await asyncio.wait([self._sending])
        await self._committer.save(member.consumer, now=True)
        self.sources, self._committer = {}, OffsetCommitter()


def _monotonic() -> int:
    return time.monotonic_ns() // 1000
