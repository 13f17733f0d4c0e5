"""Where ingest goes on from: its group's offsets, which follow what the shard log has acknowledged."""

import asyncio
import logging
import time
from collections.abc import Mapping, Sequence

from aiokafka import AIOKafkaConsumer, TopicPartition
from aiokafka.errors import KafkaError

from orts_worker.stream.deployment.store import Store, least_position

log = logging.getLogger(__name__)

# Marks an offset as ours. One that a tool has moved would leave a gap in the shard log.
_SIGNATURE = "orts"
_COMMIT_SECONDS = 1.0


async def committed_offsets(
    consumer: AIOKafkaConsumer, partitions: Sequence[TopicPartition], stores: Sequence[Store]
) -> dict[TopicPartition, int]:
    """Without a commit of ours, a partition goes on from the checkpoints, or else from its start."""
    # The consumer's own `committed` leaves out the signature.
    commits = await consumer._coordinator.fetch_committed_offsets(partitions)
    offsets = {partition: c.offset for partition, c in commits.items() if c.metadata == _SIGNATURE}
    if unread := [partition for partition in partitions if partition not in offsets]:
        for partition, earliest in (await consumer.beginning_offsets(unread)).items():
            offsets[partition] = await least_position(stores, *partition) or earliest
    return dict(sorted(offsets.items()))


async def commit(consumer: AIOKafkaConsumer, offsets: Mapping[TopicPartition, int]) -> None:
    await consumer.commit({partition: (offset, _SIGNATURE) for partition, offset in offsets.items()})


class Bookmarks:
    """Commits `acknowledged` now and then."""

    def __init__(self) -> None:
        self.acknowledged: dict[TopicPartition, int] = {}
        self._committed: dict[TopicPartition, int] = {}
        self._committed_at = 0.0

    async def save(self, consumer: AIOKafkaConsumer, *, now: bool = False) -> None:
        due = now or time.monotonic() >= self._committed_at + _COMMIT_SECONDS
        if not due or self.acknowledged in ({}, self._committed):
            return
        self._committed_at = time.monotonic()
        try:
            async with asyncio.timeout(_COMMIT_SECONDS):
                await commit(consumer, self.acknowledged)
            self._committed = self.acknowledged
        except (KafkaError, TimeoutError) as error:
            # The records will be read again, and the shards will drop them.
            log.debug("could not commit: %r", error)
