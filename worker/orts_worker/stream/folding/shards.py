"""The shards that the group gives this worker: starting and stopping their owners, and feeding them."""

import asyncio
import ctypes
import logging
import platform
from collections.abc import Callable, Mapping
from contextlib import suppress

from aiokafka import TopicPartition
from aiokafka.errors import OffsetOutOfRangeError

from orts_worker.connections.errors import Broken
from orts_worker.counting.watermark import Watermark
from orts_worker.stream.clients.group import Member, join_group
from orts_worker.stream.clients.kafka import Sender, open_consumer
from orts_worker.stream.deployment.control import Control
from orts_worker.stream.deployment.preconditions import check_eviction
from orts_worker.stream.deployment.store import Store
from orts_worker.stream.folding.loaded import ShardStatus
from orts_worker.stream.folding.owner import Host, Owner, within
from orts_worker.stream.folding.published import Published
from orts_worker.stream.service import Service
from orts_worker.stream.threads import WorkThreads
from orts_worker.stream.vitals import Vitals

log = logging.getLogger(__name__)

_FETCH_BYTES = 16 << 20
_PARTITION_FETCH_BYTES = 4 << 20
# A shard that has just loaded joins the next fetch, so none may wait long.
_FETCH_WAIT_MS = 200
_POLL_SECONDS = 0.2
# A last checkpoint only spares the next owner some folding, so nothing waits long for it.
_HANDOVER_SECONDS = 1.0
_LAST_CHECKPOINT_SECONDS = 3.0
# How long one slow shard may keep the others from new events, or from a checkpoint.
_LONGEST_WAIT_SECONDS = 2.0
_TRIM_SECONDS = 10.0


class Shards(Service):
    """Runs an owner for each shard that the group gives this worker, and feeds it its log.

    A shard stays in memory and at work through a rebalance, unless the new assignment leaves it out.
    """

    def __init__(self, control: Control, published: Published, vitals: Vitals, threads: WorkThreads) -> None:
        super().__init__()
        self.owners: dict[int, Owner] = {}
        self._settings = settings = control.settings
        self._redis = control.redis
        self._count = len(control.stores)
        self._log_starts = control.deployment.log_starts if control.deployment else {}
        self._vitals = vitals
        self._host = Host(
            settings,
            vitals,
            Sender(settings),
            published,
            threads,
            self._log_span,
            lambda: sum(owner.checkpoint_cost for owner in self.owners.values()),
            self._others_published,
            self._on_progress,
        )
        # None while there is no assignment.
        self._member: Member | None = None
        self._reading: set[int] = set()
        self._progress = asyncio.Event()
        vitals.waiting["shards"] = "joining the shards group"

    @property
    def statuses(self) -> dict[int, ShardStatus]:
        """Of the shards that have caught up with their log."""
        return {n: s for n, owner in self.owners.items() if (s := owner.status) and s.caught_up}

    @property
    def watermark(self) -> Watermark | None:
        """Every shard hears of every event partition, so any one's watermark tells of them all."""
        return next((status.watermark for status in self.statuses.values()), None)

    async def handled(self, offsets: Mapping[int, int]) -> None:
        """Wait a short while for the shards that have caught up to fold these offsets and act on them.

        Live events do not wait for a checkpoint, or they would still be behind at the next close.
        """
        await self._wait_while(
            lambda: any(
                status.offset <= offsets.get(number, -1)
                and (status.watermark.catching_up or not self.owners[number].checkpointing)
                for number, status in self.statuses.items()
            )
        )

    async def on_start(self) -> None:
        self.async_exit_stack.push_async_callback(self._host.sender.close)
        # Questions about offsets would wait behind the fetches of the consumer that reads.
        self._asker = await self.add_async_context(open_consumer(self._settings))

    async def on_stop(self) -> None:
        await within(_LAST_CHECKPOINT_SECONDS, (owner.checkpoint_now() for owner in self.owners.values()))
        await within(_HANDOVER_SECONDS, (owner.release() for owner in self.owners.values()))

    @Service.task
    async def _read_log(self) -> None:
        await self._vitals.retrying("read the shard log", self._session)

    @Service.task
    async def _return_memory(self) -> None:
        """glibc would keep the pages of replaced runs for good, and lend them to no other thread."""
        if platform.libc_ver()[0] == "glibc":
            trim = ctypes.CDLL(None).malloc_trim
            while True:
                await asyncio.sleep(_TRIM_SECONDS)
                await asyncio.to_thread(trim, 0)

    async def _session(self) -> None:
        settings = self._settings
        async with join_group(
            settings,
            settings.shards_group,
            [settings.log_topic],
            self._on_revoke,
            fetch_max_bytes=_FETCH_BYTES,
            max_partition_fetch_bytes=_PARTITION_FETCH_BYTES,
            fetch_max_wait_ms=_FETCH_WAIT_MS,
        ) as member:
            try:
                while True:
                    await self._poll(member)
            except OffsetOutOfRangeError as error:
                [(partition, offset)] = error.args[0].items()
                raise Broken(
                    f"the log of shard {partition.partition} no longer has offset {offset}"
                ) from None
            finally:
                self._member = None

    async def _poll(self, member: Member) -> None:
        self._vitals.moved("shards")
        async with member.poll(_POLL_SECONDS if self._member else _POLL_SECONDS / 4) as fetched:
            for partition, records in fetched.items():
                if self._member and partition.partition in self._reading:
                    self.owners[partition.partition].give(records)
                    self._on_progress(self.owners[partition.partition])
            if self.should_stop:
                return
            if member.new is not None:
                await self._take_assignment(member, member.new)
            elif self._member:
                await self._replace_fenced_out(member)

    async def _take_assignment(self, member: Member, partitions: list[TopicPartition]) -> None:
        numbers = [partition.partition for partition in partitions if partition.partition < self._count]
        member.new, self._reading = None, set()
        for number in [n for n, owner in self.owners.items() if n not in numbers or owner.fenced_out]:
            await self._drop(number)
        for number in self._vitals.livelocks.keys() - numbers:
            del self._vitals.livelocks[number]
        if numbers - self.owners.keys():
            await check_eviction(self._redis)
        self._member = member
        for number in numbers:
            if owner := self.owners.get(number):
                owner.keep()
                self._regulate(owner)
            else:
                await self._claim(number)
        log.info("owns the shards %s", numbers)
        self._vitals.resume("shards", "read the shard log")

    async def _replace_fenced_out(self, member: Member) -> None:
        """Only the group can say whether such a shard is still ours to claim, unless it has just said so."""
        lost = [owner for owner in self.owners.values() if owner.fenced_out]
        if any(owner.confirmed for owner in lost):
            log.warning("another worker has a shard, or Redis has lost state; claiming the shard anew")
            self._lose_assignment()
            member.rejoin()
            return
        for owner in lost:
            await self._drop(owner.number)
            await self._claim(owner.number)

    async def _claim(self, number: int) -> None:
        self.owners[number] = Owner(number, Store(self._redis, self._settings.name, number), self._host)
        await self.add_runtime_dependency(self.owners[number])

    async def _drop(self, number: int) -> None:
        self._reading.discard(number)
        await self.remove_dependency(self.owners.pop(number))
        self._progress.set()

    async def _on_revoke(self, _: Member) -> None:
        self._lose_assignment()
        await within(_HANDOVER_SECONDS, (owner.checkpoint_now() for owner in self.owners.values()))

    def _lose_assignment(self) -> None:
        self._member = None
        self._vitals.waiting.setdefault("shards", "waiting for an assignment of shards")

    def _on_progress(self, owner: Owner) -> None:
        self._regulate(owner)
        self._progress.set()

    def _regulate(self, owner: Owner) -> None:
        """Fetch a shard's log only while it has loaded and has room, so that it holds up no other."""
        if self._member is None or owner.next_offset is None or self.owners.get(owner.number) is not owner:
            return
        consumer, partition = self._member.consumer, TopicPartition(self._settings.log_topic, owner.number)
        if owner.number not in self._reading:
            self._reading.add(owner.number)
            consumer.seek(partition, owner.next_offset)
        (consumer.resume if owner.has_room else consumer.pause)(partition)

    async def _log_span(self, number: int) -> range:
        partitions = [TopicPartition(self._settings.log_topic, number)]
        [start] = (await self._asker.beginning_offsets(partitions)).values()
        [end] = (await self._asker.end_offsets(partitions)).values()
        return range(max(start, self._log_starts.get(number, 0)), end)

    async def _others_published(self, waiting: Owner) -> None:
        def is_at_work(owner: Owner) -> bool:
            return bool(owner.status and owner.status.offset != owner.next_offset) and not owner.checkpointing

        await self._wait_while(
            lambda: not waiting.has_more_to_do and any(map(is_at_work, self.owners.values()))
        )

    async def _wait_while(self, condition: Callable[[], bool]) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(_LONGEST_WAIT_SECONDS):
                while condition():
                    self._progress.clear()
                    await self._progress.wait()
