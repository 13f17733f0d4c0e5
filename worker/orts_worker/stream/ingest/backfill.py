"""Counting, for one experiment, the records that the workers have already read.

Each event keeps its partition and offset, by which the shard knows one that it already has.
"""

import secrets
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import msgspec
from aiokafka import AIOKafkaConsumer, TopicPartition

from orts_worker.connections.record_batches import RecordBatches
from orts_worker.counting.coverage import Ranges, offset_range
from orts_worker.engine.experiment_state import State
from orts_worker.engine.log.records import Backfill, Backfilled, Load, Sync
from orts_worker.engine.router import ShardRouter
from orts_worker.messages.errors import Failure
from orts_worker.messages.events import CONVERSION, EXPOSURE
from orts_worker.messages.formats import Decoder
from orts_worker.messages.outputs import Rejected
from orts_worker.messages.times import MILLISECOND
from orts_worker.stream import wall
from orts_worker.stream.clients.kafka import open_consumer
from orts_worker.stream.deployment.control import Control, new_command
from orts_worker.stream.ingest.reading import Reading

# At most twice this many events lie in the shard log ahead of live events and commands.
_STRIDE_EVENTS = 100_000

_decode_rejected = msgspec.json.Decoder(Rejected).decode

# Told how many offsets are done, and of how many.
OnProgress = Callable[[int, int], None]
_Offsets = Mapping[TopicPartition, int]


@dataclass
class BackfillSummary:
    """What a backfill read and found."""

    records: int = 0
    # Those that concern the experiment, whether or not they had been counted before.
    exposures: int = 0
    conversions: int = 0
    counts: int = 0
    rejections: Counter[str] = field(default_factory=Counter)
    # The topics that may have deleted wanted records, with the time from which each is whole.
    whole_from: dict[str, int] = field(default_factory=dict)
    reply: str = ""


async def backfill(control: Control, key: str, since: int, on_progress: OnProgress) -> BackfillSummary:
    """Send the experiment the records from `since` on, and return once the result is published.

    After an import it also sends all past the export's offsets, whatever timestamps their producer gave them.
    """
    router = ShardRouter(1)
    router.declare(key, control.declaration(key))
    await control.require_worker(control.shard_of(key))
    if (subscription := await control.subscription()) is None:
        raise Failure("nothing was done: the workers have not yet said how they read events; try again")
    decoders = subscription.decoders(control.settings.schema_registry_url)
    await control.finish_import(key)
    # The workers count whatever lies beyond these offsets, and have finished with all before them.
    seen = await control.event_ends()
    await control.command(key, Sync(), seen)
    ends = {TopicPartition(topic, partition): end for topic, partition, end in seen}
    state = await control.stored_part(key, "state", State)
    exported = state.missing_from.offsets if state and state.missing_from else {}

    summary, feed = BackfillSummary(), _Feed(control, key)
    async with open_consumer(
        control.settings,
        packed=True,
        fetch_max_wait_ms=20,
    ) as consumer:
        starts = await _rewind(consumer, ends, since, exported, summary)
        left = await _unread(consumer, ends)
        total = sum(left.values())
        while left:
            fetched = await consumer.getmany(*left, timeout_ms=500)
            wanted = [own[0] for _, own in sorted(fetched.items())]
            for batches in wanted:
                batches.offsets = range(batches.offsets.start, ends[batches.partition])
            loads = _route(wanted, decoders, router, summary)
            left = await _unread(consumer, ends)
            # The consumer has moved past a damaged batch and those after it, of which nothing was counted.
            left |= {b.partition: ends[b.partition] - b.offsets.stop for b in wanted if b.damage}
            if loads or not left:
                await feed.send(loads, _covered(starts, ends, left))
            for batches in wanted:
                if batches.damage:
                    raise batches.damage
            on_progress(total - sum(left.values()), total)
    summary.reply = await control.command(key, Backfilled(since, max(summary.whole_from.values(), default=0)))
    return summary


class _Feed:
    """Writes loads to the shard log, no faster than the shard takes them."""

    def __init__(self, control: Control, key: str) -> None:
        self._control, self._key, self._run = control, key, secrets.token_hex(8)
        self._shard = control.shard_of(key)
        self._bytes = 0
        self._unanswered: str | None = None

    async def send(self, loads: list[Load], read: Ranges) -> None:
        control = self._control
        control.note_change_sent()
        await control.append([(self._shard, Backfill(self._key, self._run, loads, read))])
        self._bytes += sum(len(load.exposures) + len(load.conversions) + len(load.links) for load in loads)
        if self._bytes >= _STRIDE_EVENTS * EXPOSURE.itemsize:
            sync = new_command("", Sync())
            await control.append([(self._shard, sync)])
            if self._unanswered:
                await control.reply(self._shard, self._unanswered, await_restart=True)
            self._bytes, self._unanswered = 0, sync.id


async def _rewind(
    consumer: AIOKafkaConsumer,
    ends: _Offsets,
    since: int,
    exported: Mapping[str, list[int]],
    summary: BackfillSummary,
) -> dict[TopicPartition, int]:
    """Go to each partition's first record that is wanted, and return those offsets."""
    if not ends:
        return {}
    consumer.assign(list(ends))
    firsts = await consumer.offsets_for_times(dict.fromkeys(ends, since // MILLISECOND))
    resumes = {TopicPartition(topic, n): at for topic, own in exported.items() for n, at in enumerate(own)}
    starts = {}
    for partition, earliest in (await consumer.beginning_offsets(list(ends))).items():
        first = firsts[partition]
        start = first.offset if first else ends[partition]
        starts[partition] = min(start, max(earliest, resumes.get(partition, start)))
        consumer.seek(partition, starts[partition])
        # With no earlier record left to look at, there is no telling how recent the deleted ones were.
        if 0 < earliest >= start:
            whole_from = first.timestamp * MILLISECOND if first else wall.now()
            summary.whole_from[partition.topic] = max(whole_from, summary.whole_from.get(partition.topic, 0))
    return starts


async def _unread(consumer: AIOKafkaConsumer, ends: _Offsets) -> dict[TopicPartition, int]:
    left = {partition: end - await consumer.position(partition) for partition, end in ends.items()}
    consumer.pause(*(partition for partition, count in left.items() if count <= 0))
    return {partition: count for partition, count in left.items() if count > 0}


def _covered(starts: _Offsets, ends: _Offsets, left: _Offsets) -> Ranges:
    """The records that have been read. A finished partition has no end, since the workers bring the rest."""
    covered: Ranges = {}
    for each, start in sorted(starts.items()):
        stop = ends[each] - left[each] if each in left else None
        covered.setdefault(each.topic, []).extend(offset_range(each.partition, start, stop))
    return covered


def _route(
    fetched: list[RecordBatches],
    decoders: Mapping[str, Decoder],
    router: ShardRouter,
    summary: BackfillSummary,
) -> list[Load]:
    loads: list[Load] = []
    for topic, decoder in decoders.items():
        if own := [each for each in fetched if each.partition.topic == topic]:
            reading = Reading(topic, own, decoder, router, wall.now())
            loads += reading.loads.values()
            summary.records += reading.outcomes.total()
            summary.rejections.update(_decode_rejected(message).cause for message in reading.rejected)
    for load in loads:
        summary.exposures += len(load.exposures) // EXPOSURE.itemsize
        summary.conversions += len(load.conversions) // CONVERSION.itemsize
        summary.counts += len(load.counts)
    return loads
