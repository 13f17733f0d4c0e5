"""The deployment's topics."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from aiokafka.admin import AIOKafkaAdminClient, NewTopic
from aiokafka.errors import KafkaError, NoError, TopicAlreadyExistsError, for_code

from orts_worker.messages.errors import Failure
from orts_worker.messages.times import DAY, MILLISECOND
from orts_worker.stream.kafka import LARGEST_RECORD
from orts_worker.stream.settings import Settings

_CONNECT_SECONDS = 10
_CREATE_SECONDS = 30
_MOST_REPLICAS = 3


@asynccontextmanager
async def open_admin(settings: Settings) -> AsyncIterator[AIOKafkaAdminClient]:
    admin = AIOKafkaAdminClient(**settings.kafka_options())
    try:
        try:
            async with asyncio.timeout(_CONNECT_SECONDS):
                await admin.start()
        except (KafkaError, OSError) as error:
            raise Failure(f"cannot reach Kafka at {','.join(settings.kafka_brokers)}") from error
        yield admin
    finally:
        await admin.close()


async def partition_counts(admin: AIOKafkaAdminClient) -> dict[str, int]:
    """Of every topic that we may see. Asking for one by name could make the broker create it, uncompacted."""
    return {t["topic"]: len(t["partitions"]) for t in await admin.describe_topics() if t["partitions"]}


def wanted_topics(settings: Settings) -> dict[str, tuple[int, dict[str, str]]]:
    """Each topic's partitions and configuration, for when it has to be created."""
    large = {"max.message.bytes": str(LARGEST_RECORD)}
    # Short segments get compacted, which keeps a new reader's start quick.
    compacted = large | {"cleanup.policy": "compact", "segment.ms": str(DAY // MILLISECOND // 4)}

    def kept(milliseconds: int, size: int = -1) -> dict[str, str]:
        return {"cleanup.policy": "delete", "retention.ms": str(milliseconds), "retention.bytes": str(size)}

    log = kept(settings.log_retention // MILLISECOND) | {"message.timestamp.type": "LogAppendTime"}
    rejected = kept(7 * DAY // MILLISECOND, 1 << 30) | {"segment.bytes": str(1 << 27)}
    return {
        settings.definitions_topic: (1, compacted),
        settings.log_topic: (settings.shards, large | log),
        settings.allocations_topic: (1, compacted),
        settings.batches_topic: (1, large | kept(-1)),
        settings.rejected_topic: (1, large | rejected),
        **{topic: (settings.shards, {}) for topic in settings.sources},
    }


async def create_missing_topics(admin: AIOKafkaAdminClient, settings: Settings) -> dict[str, int]:
    """Return the partition counts, once all the topics are there."""
    wanted = wanted_topics(settings)
    counts = await partition_counts(admin)
    if missing := [topic for topic in wanted if topic not in counts]:
        replicas = min(_MOST_REPLICAS, len((await admin.describe_cluster())["brokers"]))
        new = [
            NewTopic(topic, wanted[topic][0], replicas, topic_configs=wanted[topic][1]) for topic in missing
        ]
        refusals = [
            f"{topic} ({for_code(code).__name__})"
            for topic, code, *_ in (await admin.create_topics(new)).topic_errors
            if for_code(code) not in (NoError, TopicAlreadyExistsError)
        ]
        if refusals:
            raise Failure(f"may not create the topics {', '.join(refusals)}; create them, or allow it")
        async with asyncio.timeout(_CREATE_SECONDS):
            while not (counts := await partition_counts(admin)).keys() >= wanted.keys():  # noqa: ASYNC110
                await asyncio.sleep(0.05)
    return counts
