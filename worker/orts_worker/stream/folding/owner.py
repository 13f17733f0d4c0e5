"""One shard, from its claim until this worker loses it: load, fold, publish and checkpoint."""

import asyncio
import time
from collections import deque
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from orts_worker.engine.checkpoints import FOOTER
from orts_worker.stream.clients.kafka import Sender
from orts_worker.stream.deployment.fenced import FenceLost
from orts_worker.stream.deployment.store import Store
from orts_worker.stream.folding.cadence import Cadence
from orts_worker.stream.folding.loaded import LoadedShard, Publication, ShardStatus
from orts_worker.stream.folding.published import Published
from orts_worker.stream.service import Service
from orts_worker.stream.settings import Settings
from orts_worker.stream.threads import WorkThreads
from orts_worker.stream.vitals import Vitals

_UPKEEP_SECONDS = 2.0
# A step that computes, such as the migration of a large shard, counts as progress for this long.
_LONGEST_STEP_SECONDS = 1_800
_QUEUE_BYTES = 32 << 20
# A rolling restart can take a shard away once or twice while it loads. More often is a livelock.
_FRUITLESS_CLAIMS = 3

_T = TypeVar("_T")


@dataclass(frozen=True)
class Host:
    """What the shards of one worker share."""

    settings: Settings
    vitals: Vitals
    sender: Sender
    published: Published
    threads: WorkThreads
    # The offsets of a shard's log that can be folded.
    log_span: Callable[[int], Awaitable[range]]
    # About how many seconds the next checkpoints of all the shards will take.
    checkpoint_load: Callable[[], float]
    # Waits a short while for the other shards to publish, unless this one has more to do.
    others_published: Callable[["Owner"], Awaitable[None]]
    # Called when a shard has loaded, has folded more, or has been fenced out.
    on_progress: Callable[["Owner"], None]


class Owner(Service):
    """Works through the log records that it is given, independently of the worker's other shards.

    It lives for one claim. A crash can cut any step short. The next owner takes up from the last checkpoint.
    """

    def __init__(self, number: int, store: Store, host: Host) -> None:
        super().__init__()
        self.number = number
        # Both are None while the shard loads.
        self.status: ShardStatus | None = None
        self.next_offset: int | None = None
        self.fenced_out = False
        # Whether the fence has held since the group last gave us the shard.
        self.confirmed = True
        # Whether it has published all that it has folded, and is busy only with the checkpoint.
        self.checkpointing = False
        self._cadence = Cadence(time.monotonic())
        self._store = store
        self._host = host
        self._retrying = host.vitals.retrying
        self._queue: deque[Any] = deque()
        self._queued_bytes = 0
        self._stepping = asyncio.Lock()
        self._step_began: float | None = None
        self._claimed = asyncio.Event()
        self._work_came = asyncio.Event()
        self._assigned_again = asyncio.Event()
        self._checkpoint_wanted: list[asyncio.Event] = []
        self._never_checkpointed = True
        self._released = self._ended = False
        host.vitals.moved("shards", number)
        host.vitals.waiting[f"shard {number}"] = f"loading shard {number}"

    @property
    def has_room(self) -> bool:
        return self._queued_bytes < _QUEUE_BYTES

    @property
    def has_more_to_do(self) -> bool:
        return bool(self._queue or self._checkpoint_wanted)

    @property
    def checkpoint_cost(self) -> float:
        return self._cadence.cost(self.status.unsaved_experiments if self.status else 0)

    def give(self, records: list[Any]) -> None:
        """Queue the records of the log from `next_offset` on."""
        self._queue += records
        self._queued_bytes += sum(len(record.value or b"") for record in records)
        self.next_offset = records[-1].offset + 1
        self._work_came.set()

    def keep(self) -> None:
        """A new assignment has the shard too. Another worker may have had it in between."""
        self.confirmed = False
        self._assigned_again.set()

    def look(self, read: Callable[[LoadedShard], _T]) -> asyncio.Future[_T]:
        """Call `read` on a fold thread, between two steps of a shard that has loaded. Do not cancel this."""

        async def between_steps(loaded: LoadedShard) -> _T:
            async with self._stepping:
                return await self._host.threads.run(partial(read, loaded))

        return asyncio.ensure_future(between_steps(self._loaded))

    async def checkpoint_now(self) -> None:
        if self.status and not self._ended:
            self._checkpoint_wanted.append(done := asyncio.Event())
            self._work_came.set()
            self._host.on_progress(self)
            await done.wait()

    async def release(self) -> None:
        """Tell commands that no worker has the shard. In a handover they wait for its next owner instead."""
        self._released = True
        with suppress(FenceLost):
            await self._retrying("release a shard", self._store.release)

    async def on_shutdown(self) -> None:
        self._host.vitals.forget_shard(self.number)
        # A service is part of cycles, which the collector may leave for long, however much they hold.
        self.status = None
        self._queue.clear()
        with suppress(AttributeError):
            del self._loaded

    @Service.task
    async def _work(self) -> None:
        try:
            await self._load()
            corrected_at = time.monotonic()
            while True:
                if not self._queue:
                    await _wait(self._work_came, _UPKEEP_SECONDS / 2)
                if time.monotonic() >= corrected_at + _UPKEEP_SECONDS and not self._host.published.problem:
                    corrected_at = time.monotonic()
                    await self._step(self._loaded.correct_topic, self._host.published.last_versions)
                await self._advance()
        except FenceLost:
            self._lose_fence()
        finally:
            self._ended = True

    @Service.task
    async def _show_alive(self) -> None:
        """Apart from the work, so that a long step does not pass for a dead worker. A stuck one does."""
        await self._claimed.wait()
        try:
            while not self._released:
                if self._step_began and time.monotonic() < self._step_began + _LONGEST_STEP_SECONDS:
                    self._host.vitals.moved("shards", self.number)
                if not self._host.vitals.is_stuck("shards", self.number):
                    await self._retrying("show that it is alive", self._store.show_alive)
                    self.confirmed = not self._assigned_again.is_set()
                await _wait(self._assigned_again, _UPKEEP_SECONDS)
        except FenceLost:
            self._lose_fence()

    async def _load(self) -> None:
        host, number = self._host, self.number
        fruitless = await self._retrying("claim a shard", self._store.claim)
        self._claimed.set()
        if fruitless >= _FRUITLESS_CLAIMS:
            host.vitals.livelocks[number] = fruitless
        stored = await self._retrying("load a shard", self._store.read)
        # Only now: until the claim, another owner could still move the checkpoint past an end read earlier.
        span = await self._retrying("find the end of the shard log", partial(host.log_span, number))
        self._loaded = await self._step(LoadedShard, number, stored, span)
        await self._retrying("load a shard", self._store.sweep)
        self.status = await self._step(self._loaded.status)
        self.next_offset = self.status.offset
        self._work_came.set()
        host.on_progress(self)
        host.vitals.resume(f"shard {number}")

    async def _advance(self) -> None:
        """Fold a slice of the queue, publish its results, and make a checkpoint if one is due."""

        def fold() -> tuple[int, ShardStatus, Publication | None]:
            size, status = self._loaded.fold(self._queue), self._loaded.status()
            # In a step of its own, a result would wait for every other shard's fold.
            return size, status, self._take_publication() if status.has_result else None

        host, load = self._host, self._host.checkpoint_load()
        wanted, self._checkpoint_wanted = self._checkpoint_wanted, []
        folded_bytes, status, result = await self._step(fold)
        self._queued_bytes -= folded_bytes
        # The first checkpoint also shows that the claim came to something.
        first = self._never_checkpointed and status.caught_up
        awaited = first or status.has_replies or (status.changed and bool(wanted))
        rested = self._cadence.is_due(
            time.monotonic(), load, with_a_result=bool(result), before_a_result=status.nears_a_deadline
        )
        if awaited or (status.changed and rested):
            await self._publish(publication := result or await self._step(self._take_publication))
            self.checkpointing = True
            host.on_progress(self)
            if result and not awaited:
                await host.others_published(self)
            await self._checkpoint(publication)
            self.checkpointing = False
            status = await self._step(self._loaded.status)
        elif result:
            await self._publish(result)
            self._cadence.put_off()
        self.status = status
        for done in wanted:
            done.set()
        host.on_progress(self)

    def _take_publication(self) -> Publication:
        return self._loaded.take_publication(self._host.settings)

    async def _publish(self, publication: Publication) -> None:
        """Publish, if the fence holds. After a crash the same records give the same messages again."""
        if publication.messages:
            await self._retrying(
                "checkpoint", partial(self._store.store_allocations, publication.allocations)
            )
            await self._retrying("publish", partial(self._host.sender.send, publication.messages))

    async def _checkpoint(self, publication: Publication) -> None:
        """Store the state, the offset and what cannot be published yet. They take effect together."""
        store, changes, size = self._store, self._loaded.changes(), 0
        while True:
            fields = await self._step(changes.__next__)
            size += sum(map(len, filter(None, fields.values())))
            if FOOTER in fields:
                break
            await self._retrying("checkpoint", partial(store.stage, fields))
        await self._retrying(
            "checkpoint", partial(store.checkpoint, fields, publication.replies, publication.outbox)
        )
        self._never_checkpointed = False
        self._host.vitals.livelocks.pop(self.number, None)
        self._cadence.checkpointed(time.monotonic(), size)

    async def _step(self, work: Callable[..., _T], *arguments: object) -> _T:
        async with self._stepping:
            self._step_began = time.monotonic()
            result = await self._host.threads.run(partial(work, *arguments))
        self._step_began = None
        self._host.vitals.moved("shards", self.number)
        return result

    def _lose_fence(self) -> None:
        self.fenced_out = True
        self._host.on_progress(self)


async def within(seconds: float, work: Iterable[Awaitable[object]]) -> None:
    """Do these side by side, and give up on those that take longer."""
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await asyncio.gather(*work)


async def _wait(event: asyncio.Event, seconds: float) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()
    event.clear()
