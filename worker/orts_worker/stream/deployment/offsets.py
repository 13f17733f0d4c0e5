"""Where ingest goes on from: its group's offsets, which follow what the shard log has acknowledged."""

import asyncio
import logging
import re
import time
from collections.abc import Mapping, Sequence

from aiokafka import TopicPartition
from aiokafka.errors import CoordinatorNotAvailableError, KafkaError

from orts_worker.connections.consumer import Consumer
from orts_worker.connections.record_batches import NO_EPOCH
from orts_worker.stream.clients.kafka import open_admin_client
from orts_worker.stream.deployment.store import Store, least_position
from orts_worker.stream.settings import Settings

log = logging.getLogger(__name__)

# A commit's metadata marks the offset as ours, since one that a tool has moved would leave a gap in the shard
# log. It also keeps the leader epoch of the last record read, by which a truncation is noticed.
_SIGNATURE = "orts"
_METADATA = re.compile(rf"{_SIGNATURE}( (?P<epoch>-?\d+))?")
_COMMIT_SECONDS = 1.0


async def resume_offsets(
    settings: Settings, consumer: Consumer, partitions: Sequence[TopicPartition], stores: Sequence[Store]
) -> dict[TopicPartition, int]:
    """Where `consumer` should go on: from our commit, or else the checkpoints, or else the start."""
    if not partitions:
        return {}
    async with open_admin_client(settings) as admin:
        commits = await admin.list_consumer_group_offsets(settings.ingest_group, partitions=list(partitions))
    if not commits:
        # aiokafka passes over an error that concerns the whole group.
        raise CoordinatorNotAvailableError(settings.ingest_group)
    offsets = {}
    for partition, (offset, metadata) in commits.items():
        if ours := _METADATA.fullmatch(metadata or ""):
            offsets[partition] = offset
            consumer.follow_on(partition, offset, int(ours["epoch"] or NO_EPOCH))
    if unread := [partition for partition in partitions if partition not in offsets]:
        for partition, earliest in (await consumer.beginning_offsets(unread)).items():
            offsets[partition] = await least_position(stores, *partition) or earliest
    return dict(sorted(offsets.items()))


async def commit(consumer: Consumer, offsets: Mapping[TopicPartition, int]) -> None:
    await consumer.commit(
        {p: (offset, f"{_SIGNATURE} {consumer.epoch_before(p, offset)}") for p, offset in offsets.items()}
    )


class OffsetCommitter:
    """Saves ingest's offsets in its consumer group. Commits `acknowledged` now and then."""

    def __init__(self) -> None:
        self.acknowledged: dict[TopicPartition, int] = {}
        self._committed: dict[TopicPartition, int] = {}
        self._committed_at = 0.0

    async def save(self, consumer: Consumer, *, now: bool = False) -> None:
        due = now or time.monotonic() >= self._committed_at + _COMMIT_SECONDS
        # A report may be acknowledged while the commit is on its way.
        offsets = self.acknowledged
        if not due or offsets in ({}, self._committed):
            return
        self._committed_at = time.monotonic()
        try:
            async with asyncio.timeout(_COMMIT_SECONDS):
                await commit(consumer, offsets)
            self._committed = offsets
        except (KafkaError, TimeoutError) as error:
            # The records will be read again, and the shards will drop them.
            log.debug("could not commit: %r", error)
