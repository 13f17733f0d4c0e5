"""Going on after a loss that stopped the workers, keeping all that can be kept."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Mapping
from functools import partial

from aiokafka import TopicPartition
from aiokafka.errors import CommitFailedError
from msgspec.structs import replace

from orts_worker.connections.errors import UnreadableBatch
from orts_worker.counting.watermark import Gap, Watermark
from orts_worker.engine.checkpoints import FOOTER, Checkpointer, read_footer
from orts_worker.engine.log.records import Declaration, Record, Reposition, decode_record
from orts_worker.messages.errors import Failure
from orts_worker.messages.times import MILLISECOND, SECOND
from orts_worker.stream.clients.kafka import open_consumer, open_reader, read_until
from orts_worker.stream.deployment.control import Control
from orts_worker.stream.deployment.definitions import Deployment
from orts_worker.stream.deployment.offsets import commit, resume_offsets
from orts_worker.stream.deployment.preconditions import definitions_id_key, recreated_topics
from orts_worker.stream.deployment.store import ALIVE_SECONDS

PartitionOffsets = Mapping[TopicPartition, int]

_READ_SECONDS = 30


class Recovery:
    """A plan for going on after a loss.

    `findings` says what is wrong and what going on will cost. Nothing changes before `carry_out`.
    """

    def __init__(self, control: Control) -> None:
        self.findings: list[str] = []
        self._control = control
        self._settings = control.settings
        self._definitions = control.definitions
        self._steps: list[Callable[[], Awaitable[object]]] = []
        self._log_starts = dict(control.deployment.log_starts) if control.deployment else {}
        # How far each shard will have read the event topics when it goes on.
        self._watermarks: list[Watermark] = []
        self._declared: dict[str, Declaration] = {}
        self._last_revision = -1

    async def examine(self) -> None:
        control, settings, deployment = self._control, self._settings, self._definitions.deployment
        self._sources = await control.event_topics()
        self._ids = await control.topic_ids(self._sources)
        recreated = await recreated_topics(settings, control.redis, deployment, self._ids)
        log_partitions = control.partitions[settings.log_topic]
        if log_partitions < len(control.stores):
            raise Failure(f"{settings.log_topic} needs {len(control.stores)} partitions, as it had; add them")
        if deployment and log_partitions != deployment.log_partitions:
            self.findings.append(
                f"The shard log has gained partitions. Only the first {len(control.stores)} will be used."
            )

        log = control.partitions_of([settings.log_topic])[: len(control.stores)]
        events = control.partitions_of(self._sources)
        async with open_consumer(settings) as consumer:
            committed = await resume_offsets(settings, consumer, events, control.stores)
            starts = await consumer.beginning_offsets(log + events)
            ends = await consumer.end_offsets(log + events)
            truncated = {
                partition: offset
                for partition, position in committed.items()
                if (offset := await consumer.truncated_to(partition, position)) is not None
            }
        for partition in log:
            shard = partition.partition
            start = max(starts[partition], self._log_starts.get(shard, 0))
            await self._examine_shard(
                shard, None if settings.log_topic in recreated else start, ends[partition]
            )
        if settings.definitions_topic in recreated:
            self.findings.append(
                f"The definitions are gone. {len(self._declared)} will be restored from the state."
            )
            self._steps.append(self._restore_definitions)
        await self._examine_events(committed, truncated, starts, ends, recreated)

    async def carry_out(self) -> None:
        """Make the changes. It is safe to run again after a crash, since the loss is accepted last."""
        control, settings = self._control, self._settings
        for step in self._steps:
            await step()
        old = self._definitions.deployment or Deployment(len(control.stores), 0)
        ids = old.topic_ids | self._ids
        new = replace(
            old,
            log_partitions=control.partitions[settings.log_topic],
            topic_ids=ids,
            log_starts=self._log_starts,
        )
        await control.sender.send([self._definitions.founding(new)])
        await control.redis.delete(definitions_id_key(settings))

    async def _examine_shard(self, shard: int, log_start: int | None, log_end: int) -> None:
        """`log_start` is None if the log is not the one that the state was folded from."""
        state, _, _ = await self._control.stores[shard].read()
        if FOOTER in state and state[FOOTER].startswith(b"orts"):
            # A newer format raises here. That is no damage, and must not be thrown away.
            read_footer(state[FOOTER])
        try:
            kept = Checkpointer(state)
        except Failure:
            kept, state = Checkpointer({}), {}
            self._steps.append(self._control.stores[shard].erase)
            if log_start == 0:
                self.findings.append(
                    f"Shard {shard} is damaged. It will be rebuilt from its log, with no loss."
                )
        self._declared |= {key: e.declaration for key, e in kept.shard.experiments.items()}
        self._last_revision = max([self._last_revision, *kept.shard.head.revisions.values()])
        in_log = log_start is not None and log_start <= kept.offset <= log_end
        if in_log and (not state or await self._folds_to_the_end(shard, Checkpointer(state), log_end)):
            return
        if state:
            self._watermarks.append(kept.shard.head.watermark)
            cost = "Its events will be read again; commands in the missing part are lost."
            self.findings.append(f"The log of shard {shard} does not go on from its checkpoint. {cost}")
        else:
            lost = [key for key in self._control.declared if self._control.shard_of(key) == shard]
            names = ", ".join(lost) or "none"
            cost = f"These will START AGAIN FROM THE PRIOR, unless you `import` them: {names}."
            self.findings.append(f"Shard {shard} has no usable state, and its log is not whole. {cost}")
        self._steps.append(partial(self._skip_log, shard, kept))

    async def _folds_to_the_end(self, shard: int, trial: Checkpointer, log_end: int) -> bool:
        partition = TopicPartition(self._settings.log_topic, shard)
        async with open_reader(self._settings, auto_offset_reset="none") as consumer:
            consumer.assign([partition])
            consumer.seek(partition, trial.offset)
            try:
                async for record in read_until(consumer, {partition: log_end}):
                    trial.shard.fold(decode_record(record.value), record.timestamp * MILLISECOND)
            except (Gap, UnreadableBatch):
                return False
        self._watermarks.append(trial.shard.head.watermark)
        return True

    async def _skip_log(self, shard: int, kept: Checkpointer) -> None:
        # A record that does nothing, so that even a new log no longer starts at 0 and passes for whole.
        [offset] = await self._control.append([(shard, Reposition("", {}))])
        self._log_starts[shard] = offset + 1
        store = self._control.stores[shard]
        await store.claim()
        await store.checkpoint(kept.take_changes(offset + 1), {}, None)

    async def _examine_events(
        self,
        committed: PartitionOffsets,
        truncated: PartitionOffsets,
        starts: PartitionOffsets,
        ends: PartitionOffsets,
        recreated: list[str],
    ) -> None:
        broken = [topic for topic in self._sources if topic in recreated]
        self.findings += [f"{topic} was recreated. It will be read from its start." for topic in broken]
        resume = {}
        for partition, offset in committed.items():
            start, end = starts[partition], ends[partition]
            needed = min([offset, *filter(None, (each.position(*partition) for each in self._watermarks))])
            if partition.topic in recreated:
                resume[partition] = start
                continue
            where = f"{partition.topic} partition {partition.partition}"
            kept = min(needed, truncated.get(partition, needed))
            resume[partition] = min(max(kept, start), end)
            if resume[partition] != kept:
                finding = (
                    f"{where} no longer has offset {kept}. "
                    f"Reading will go on from {resume[partition]}, and the events in between are lost."
                )
            elif kept != needed:
                finding = (
                    f"{where} was truncated to offset {kept}. The events that took the place of the lost "
                    "ones will be read, and those that were counted before the loss stay counted."
                )
            elif damage := await self._damage_at(partition, kept, end):
                resume[partition] = min(damage.offsets.stop, end)
                finding = f"The {damage.cause}. They will be skipped, and their events are lost."
            else:
                continue
            broken.append(partition.topic)
            self.findings.append(finding)
        records: list[tuple[int, Record]] = []
        for topic in set(broken):
            offsets = {p.partition: offset for p, offset in resume.items() if p.topic == topic}
            record = Reposition(topic, offsets, topic in recreated)
            records += [(shard, record) for shard in range(len(self._control.stores))]
        if resume != committed and not self.findings:
            self.findings.append("Some events never reached a shard. They will be read again, with no loss.")
        if records or resume != committed:
            self._steps += [partial(self._control.append, records), partial(self._commit, resume)]

    async def _damage_at(self, partition: TopicPartition, offset: int, end: int) -> UnreadableBatch | None:
        """The batch at `offset`, if it cannot be read. A worker reads up to such a batch before it stops."""
        if offset >= end:
            return None
        async with open_consumer(self._settings) as consumer:
            consumer.assign([partition])
            consumer.seek(partition, offset)
            try:
                async with asyncio.timeout(_READ_SECONDS):
                    while await consumer.position(partition) == offset:
                        await consumer.getmany(timeout_ms=100)
            except UnreadableBatch as damage:
                return damage
        return None

    async def _commit(self, offsets: PartitionOffsets) -> None:
        settings = self._settings
        async with (
            asyncio.timeout(3 * settings.session_timeout / SECOND),
            open_consumer(settings, group_id=settings.ingest_group, auto_offset_reset="latest") as consumer,
        ):
            consumer.assign(list(offsets))
            while True:
                try:
                    await commit(consumer, offsets)
                    return
                except CommitFailedError:
                    # The group keeps a dead worker as a member until its session runs out.
                    await asyncio.sleep(0.5)

    async def _restore_definitions(self) -> None:
        definitions = self._definitions
        # A shard ignores a definition at an offset that it has passed, so the topic is filled up to there.
        filling = [definitions.founding(None)] * (self._last_revision + 1)
        await self._control.sender.send(
            [*filling, *(definitions.declaring(*item) for item in self._declared.items())]
        )


async def plan_recovery(control: Control) -> Recovery:
    recovery = Recovery(control)
    await recovery.examine()
    # A worker that crashed still shows as alive for a while.
    deadline = time.monotonic() + ALIVE_SECONDS + 1
    while recovery.findings and any([await store.has_owner() for store in control.stores]):
        if time.monotonic() > deadline:
            raise Failure("a worker is running; stop them all first")
        await asyncio.sleep(0.5)
    return recovery
