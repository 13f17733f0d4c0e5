"""The deployment's topics."""

import asyncio
import logging
from collections.abc import AsyncIterator, Collection, Mapping
from contextlib import asynccontextmanager
from difflib import get_close_matches

from aiokafka import errors
from aiokafka.admin import AIOKafkaAdminClient, NewTopic
from aiokafka.admin.config_resource import ConfigResource, ConfigResourceType

from orts_worker.connections.clients import check_aiokafka
from orts_worker.messages.errors import Failure, InvalidInput
from orts_worker.messages.times import DAY, MILLISECOND
from orts_worker.stream.clients.brokers import working_broker
from orts_worker.stream.clients.kafka import LARGEST_RECORD, open_admin_client
from orts_worker.stream.clients.rights import check_rights, worker_rights
from orts_worker.stream.settings import Settings

log = logging.getLogger(__name__)

_CREATE_SECONDS = 30
_USUAL_REPLICAS = 3
_UNCLEAN = "unclean.leader.election.enable"


@asynccontextmanager
async def open_admin(settings: Settings) -> AsyncIterator[AIOKafkaAdminClient]:
    """Connect for a command or a worker's start, where any error of Kafka's becomes a clear Failure."""
    check_aiokafka()
    broker = await working_broker(settings)
    try:
        async with open_admin_client(settings, bootstrap_servers=broker) as admin:
            # Kafka hides what we may not see, and the deployment would pass for an empty one.
            await check_rights(
                admin, settings, {settings.definitions_topic: ["Read"], settings.log_topic: ["Describe"]}
            )
            yield admin
    except (errors.KafkaError, TimeoutError) as error:
        raise Failure(f"Kafka at {broker} failed: {error!r}") from error


async def partition_counts(admin: AIOKafkaAdminClient) -> dict[str, int]:
    """Count every topic's partitions. Asking by name could make the broker create one, uncompacted."""
    return {t["topic"]: len(t["partitions"]) for t in await admin.describe_topics() if t["partitions"]}


def wanted_topics(settings: Settings) -> dict[str, tuple[int, dict[str, str]]]:
    """Each topic's partitions and configuration, for when it has to be created.

    Of the event topics only the default is ours to create. Any other that is missing is most likely misspelt.
    """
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
        settings.history_topic: (1, large | kept(-1)),
        settings.rejected_topic: (1, large | rejected),
        **{topic: (settings.shards, {}) for topic in settings.sources if topic == f"{settings.name}.events"},
    }


def check_event_topics(settings: Settings, existing: Collection[str]) -> None:
    if cause := missing_event_topic(settings, existing):
        raise InvalidInput(cause)


def missing_event_topic(settings: Settings, existing: Collection[str]) -> str | None:
    wanted = wanted_topics(settings)
    others = {topic.lower(): topic for topic in existing if topic not in wanted and topic[:2] != "__"}
    for topic in settings.sources:
        if topic not in existing and topic not in wanted:
            nearest = get_close_matches(topic.lower(), others, n=1, cutoff=0.5)
            hint = f"; did you mean {others[nearest[0]]!r}?" if nearest else ""
            return (
                f"Kafka at {','.join(settings.kafka_brokers)} has no event topic {topic!r}{hint or '.'} "
                "Correct ORTS_EVENT_TOPICS, or create the topic"
            )
    return None


async def create_missing_topics(admin: AIOKafkaAdminClient, settings: Settings) -> dict[str, int]:
    """Return the partition counts, once all the topics are there, fit for their use and open to a worker."""
    wanted, rights = wanted_topics(settings), worker_rights(settings)
    await check_rights(admin, settings, rights, (settings.ingest_group, settings.shards_group))
    counts = await partition_counts(admin)
    check_event_topics(settings, counts)
    await _check_configs(
        admin, settings, [t for t in rights if t in counts and "DescribeConfigs" in rights[t]]
    )
    if missing := {topic: wanted[topic] for topic in wanted if topic not in counts}:
        await _create(admin, settings, missing)
        async with asyncio.timeout(_CREATE_SECONDS):
            while not (counts := await partition_counts(admin)).keys() >= wanted.keys():  # noqa: ASYNC110
                await asyncio.sleep(0.05)
        await check_rights(admin, settings, rights)
    return counts


async def _broker_count(admin: AIOKafkaAdminClient) -> int:
    """Kafka lists only the brokers that are up. One that is down still shows among the topics' replicas."""
    brokers = {broker["node_id"] for broker in (await admin.describe_cluster())["brokers"]}
    partitions = (each for topic in await admin.describe_topics() for each in topic["partitions"])
    return len(brokers.union(*(partition["replicas"] for partition in partitions)))


async def _create(
    admin: AIOKafkaAdminClient, settings: Settings, topics: Mapping[str, tuple[int, dict[str, str]]]
) -> None:
    replicas = settings.replicas or min(_USUAL_REPLICAS, await _broker_count(admin))
    # Kafka's default of 1 lets a lone broker acknowledge a record and then lose it. One broker may be down.
    # An unclean election would lose acknowledged records too.
    in_sync = {"min.insync.replicas": "2" if replicas > 2 else "1", _UNCLEAN: "false"}
    new = [
        NewTopic(topic, partitions, replicas, topic_configs=config | in_sync)
        for topic, (partitions, config) in topics.items()
    ]
    refusals: dict[str, list[str]] = {}
    for topic, code, said in (await admin.create_topics(new)).topic_errors:
        error = errors.for_code(code)
        if error is errors.TopicAuthorizationFailedError:
            refusals.setdefault("this user has no Create right; allow it, or create them", []).append(topic)
        elif error not in (errors.NoError, errors.TopicAlreadyExistsError):
            refusals.setdefault(" ".join((said or error.__name__).split()), []).append(topic)
    if refusals:
        causes = "; ".join(f"{', '.join(sorted(names))}: {cause}" for cause, names in refusals.items())
        raise Failure(f"Kafka at {','.join(settings.kafka_brokers)} will not create {causes}")


async def _check_configs(admin: AIOKafkaAdminClient, settings: Settings, topics: list[str]) -> None:
    """Refuse a topic that would lose records, and warn of one that differs in a lesser way."""
    try:
        answers = await admin.describe_configs([ConfigResource(ConfigResourceType.TOPIC, t) for t in topics])
    except errors.IncompatibleBrokerVersion:
        # The embedded broker has no configurations.
        return
    wanted, faults = wanted_topics(settings), []
    for code, _, _, topic, entries in (resource for answer in answers for resource in answer.resources):
        if code:
            log.warning("cannot check the configuration of %s: %s", topic, errors.for_code(code).__name__)
            continue
        config, right = {name: value for name, value, *_ in entries}, wanted[topic][1]
        if loss := _loss(config, right["cleanup.policy"]):
            faults.append(f"{topic} {loss}: set its cleanup.policy to {right['cleanup.policy']}")
        if config.get(_UNCLEAN) == "true":
            log.warning("%s can lose records when a broker fails: set its %s to false", topic, _UNCLEAN)
        if int(config.get("max.message.bytes") or LARGEST_RECORD) < LARGEST_RECORD:
            log.warning(
                "%s may refuse a large record: set its max.message.bytes to %d", topic, LARGEST_RECORD
            )
        if (stamps := right.get("message.timestamp.type")) not in (
            None,
            config.get("message.timestamp.type"),
        ):
            log.warning(
                "%s relies on the workers' clocks: set its message.timestamp.type to %s", topic, stamps
            )
    if faults:
        raise Failure(f"in Kafka at {','.join(settings.kafka_brokers)}, {'; '.join(sorted(faults))}")


def _loss(config: Mapping[str, str], right_policy: str) -> str | None:
    policy = config.get("cleanup.policy") or right_policy
    if right_policy == "delete":
        return "would lose records to compaction" if "compact" in policy else None
    expires = any(int(config.get(limit) or -1) >= 0 for limit in ("retention.ms", "retention.bytes"))
    return "would lose experiments as its records expire" if "delete" in policy and expires else None
