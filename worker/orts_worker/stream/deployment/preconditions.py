"""What must hold for the counts to be right. Where it does not, the worker stops and says how to go on."""

from collections.abc import Mapping

from redis.asyncio import Redis
from redis.exceptions import ResponseError

from orts_worker.connections.errors import Broken
from orts_worker.messages.errors import Failure
from orts_worker.stream.clients.redis import server_info
from orts_worker.stream.deployment.definitions import Deployment
from orts_worker.stream.settings import Settings


async def check_eviction(redis: Redis) -> None:
    try:
        policies = [info.get("maxmemory_policy", "") for info in await server_info(redis, "memory")]
    except ResponseError:
        # Some hosted servers do not tell. An evicted shard still fails its fence, and is rebuilt or refused.
        return
    if policy := next((policy for policy in policies if policy.startswith("allkeys")), None):
        raise Failure(f"Redis may evict the state: its maxmemory-policy is {policy}. Set it to noeviction")


def definitions_id_key(settings: Settings) -> str:
    return f"{settings.name}:definitions-topic"


async def recreated_topics(
    settings: Settings, redis: Redis, deployment: Deployment | None, ids: Mapping[str, str]
) -> list[str]:
    """The definitions topic holds the other topics' first ids, and Redis holds its own."""
    known = dict(deployment.topic_ids) if deployment else {}
    if own := ids.get(settings.definitions_topic):
        stored = await redis.get(definitions_id_key(settings))
        if stored is None:
            await redis.set(definitions_id_key(settings), own)
        known[settings.definitions_topic] = stored.decode() if isinstance(stored, bytes) else own
    return [topic for topic, id_ in ids.items() if known.get(topic, id_) != id_]


async def check_topics(
    settings: Settings, redis: Redis, deployment: Deployment | None, ids: Mapping[str, str]
) -> None:
    if recreated := await recreated_topics(settings, redis, deployment, ids):
        raise Broken(f"the topic {' and '.join(recreated)} was recreated, so its old offsets mean nothing")


def check_shard_count(deployment: Deployment | None, log_partitions: int) -> None:
    if deployment and log_partitions != deployment.log_partitions:
        raise Broken(
            f"the shard count changed: the shard log had {deployment.log_partitions} partitions "
            f"and now has {log_partitions}"
        )
