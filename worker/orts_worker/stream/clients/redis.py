"""Opens Redis for a worker or a command, and says in plain words why it cannot be used."""

import asyncio
import re
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any

from redis import exceptions
from redis.asyncio import Redis, RedisCluster
from redis.asyncio.sentinel import MasterNotFoundError

from orts_worker.connections.redis_client import (
    CONNECT_SECONDS,
    PASSING,
    SENTINEL_SECONDS,
    address_in,
    sentinel_clients,
    server_client,
    uses_tls,
    widen_to_cluster,
)
from orts_worker.connections.tls import connection_trouble
from orts_worker.messages.errors import Failure
from orts_worker.stream.settings import Settings

_ERRORS = (exceptions.RedisError, exceptions.RedisClusterException)
# Answers that are raised as connection errors.
_NOT_NOW = ("Redis is loading", "max number of clients", "READONLY")
_SCRIPT_DENIED = re.compile("ACL failure in script|user executing the script")


@asynccontextmanager
async def open_redis(settings: Settings) -> AsyncIterator[Redis]:
    """Connect to Redis. Its errors leave the block as a Failure that names the server and the cause."""
    async with AsyncExitStack() as stack:
        server = server_client(settings, stack)
        try:
            async with asyncio.timeout(
                2 * CONNECT_SECONDS + SENTINEL_SECONDS * len(settings.redis_sentinels)
            ):
                await server.ping()
                redis = await widen_to_cluster(server, settings, stack)
        except (*_ERRORS, TimeoutError) as error:
            raise await _failure(error, server, settings) from None
        try:
            yield redis
        except _ERRORS as error:
            raise await _failure(error, server, settings) from None


async def server_info(redis: Redis, section: str) -> list[dict[str, Any]]:
    """One section of INFO, from the server or from each of a cluster's primaries."""
    if isinstance(redis, RedisCluster):
        return [await redis.info(section, target_nodes=node) for node in redis.get_primaries()]
    return [await redis.info(section)]


async def _failure(error: Exception, server: Redis, settings: Settings) -> Failure:
    if isinstance(error, MasterNotFoundError):
        # Its own message is a dump of the clients.
        async with AsyncExitStack() as stack:
            sentinels = sentinel_clients(settings, stack)
            return Failure(
                "; ".join(
                    await asyncio.gather(*(_sentinel_trouble(*each, settings) for each in sentinels.items()))
                )
            )
    where = server.connection_pool.connection_kwargs
    host, port = getattr(server.connection_pool, "master_address", None) or (
        where.get("host", "localhost"),
        where.get("port", 6379),
    )
    address = where.get("path") or address_in(error) or f"{host}:{port}"
    return Failure(f"Redis at {address} {_trouble(error, settings)}")


async def _sentinel_trouble(address: str, sentinel: Redis, settings: Settings) -> str:
    name = settings.redis_sentinel_master
    try:
        known = name in await sentinel.sentinel_masters()
    except exceptions.RedisError as error:
        return f"the sentinel at {address} {_trouble(error, settings)}"
    return f"the sentinel at {address} " + (
        f"says that {name!r} is down" if known else f"knows no master called {name!r}"
    )


def _trouble(error: Exception, settings: Settings) -> str:
    # An unknown command is answered with its arguments, which can be a password.
    said = str(error).partition(", with args")[0].rpartition("caused error: ")[2]
    said = re.sub(" script: [0-9a-f]{40}.*", "", said)
    if isinstance(error, exceptions.AuthenticationError):
        return (
            "has no password, but one is set" if "without any" in said else "refused the user or the password"
        )
    if isinstance(error, exceptions.NoPermissionError) or _SCRIPT_DENIED.search(said):
        if re.search(r"\bkeys?\b", said):
            return f"does not let this user use the keys {settings.name}:*"
        if _SCRIPT_DENIED.search(said):
            # Redis 7.0 and earlier do not say which.
            said += " (the scripts need +hget +hset +hdel +hstrlen +set +del +unlink)"
        return f"denies this user a command: {said}"
    if isinstance(error, exceptions.ResponseError) or said.startswith(_NOT_NOW) or PASSING.search(said):
        return f"refused: {said}"
    if isinstance(error, exceptions.RedisClusterException | exceptions.ClusterError):
        return f"is part of a cluster that cannot be used: {said}"
    if isinstance(error, exceptions.InvalidResponse):
        return "does not answer as Redis does; check the port, and whether the URL should be rediss://"
    if trouble := connection_trouble("redis", error):
        return trouble
    silent = isinstance(error, exceptions.TimeoutError | TimeoutError)
    what = "does not answer" if silent else "closed the connection"
    if uses_tls(settings):
        return f"{what}; it may have no TLS on this port, or want another client certificate"
    return what if silent else f"{what}; if it wants TLS, use a rediss:// URL"
