"""Makes a client for Redis: one server, the master that Sentinel names, or a cluster."""

import asyncio
import re
from collections.abc import Awaitable, Mapping
from contextlib import AsyncExitStack
from typing import Any, cast
from urllib.parse import urlsplit
from weakref import WeakSet

from redis import exceptions
from redis.asyncio import (
    Connection,
    ConnectionPool,
    Redis,
    RedisCluster,
    Sentinel,
    UnixDomainSocketConnection,
)
from redis.asyncio.connection import AbstractConnection, parse_url
from redis.asyncio.retry import Retry
from redis.asyncio.sentinel import SentinelManagedConnection
from redis.backoff import ExponentialBackoff

from orts_worker.connections.access import Access
from orts_worker.connections.tls import tls_context
from orts_worker.messages.errors import InvalidInput

# What a restart, a failover or a full server raises. The same call can succeed later.
REDIS_AWAY = (
    exceptions.ConnectionError,
    exceptions.TimeoutError,
    exceptions.OutOfMemoryError,
    exceptions.ClusterError,
    exceptions.TryAgainError,
    exceptions.AskError,
    exceptions.RedisClusterException,
)
CONNECT_SECONDS = 5
SENTINEL_SECONDS = 3

# Before Redis 7, an error inside a script is quoted after a dash.
_DEMOTED = re.compile(r"(^| -)READONLY ")
# Full memory; too few replicas, as just after a failover; a full disk; someone's slow script.
PASSING = re.compile(r"(^| -)(OOM|NOREPLICAS|MISCONF|BUSY|MASTERDOWN|CLUSTERDOWN) ")
_FROM = "from the server at "
_ANSWER_SECONDS = 30
_SENTINEL_PORT = 26379
# More than one for each shard that a worker can have.
_MOST_CONNECTIONS = 4096


class _Cancellable(AbstractConnection):
    """Keeps the time limit itself. On Python 3.11, redis-py's can swallow a Ctrl-C or an outer timeout."""

    def __init__(self, *, socket_timeout: float, **options: Any) -> None:
        super().__init__(socket_timeout=None, **options)
        self._answer_seconds = socket_timeout

    async def send_packed_command(self, *arguments: Any, **options: Any) -> None:
        await self._in_time(super().send_packed_command(*arguments, **options))

    async def read_response(self, *arguments: Any, **options: Any) -> Any:
        return await self._in_time(super().read_response(*arguments, **options))

    async def _in_time(self, call: Awaitable[Any]) -> Any:
        try:
            async with asyncio.timeout(self._answer_seconds):
                return await call
        except TimeoutError:
            raise exceptions.TimeoutError(f"no answer within {self._answer_seconds:g} s") from None


class _Recovering(_Cancellable):
    """Turns refusals that will pass into connection errors, and leaves a demoted server."""

    def __init__(self, *, siblings: WeakSet[AbstractConnection], **options: Any) -> None:
        super().__init__(**options)
        self._siblings = siblings
        siblings.add(self)

    async def read_response(self, *arguments: Any, **options: Any) -> Any:
        try:
            return await super().read_response(*arguments, **options)
        except exceptions.ResponseError as error:
            if isinstance(error, exceptions.ReadOnlyError) or _DEMOTED.search(str(error)):
                # The address may lead to the new primary by now, but each open connection still leads here.
                for connection in list(self._siblings):
                    await connection.disconnect(nowait=True)
                raise exceptions.ConnectionError("READONLY the server is a replica") from error
            if PASSING.search(str(error)):
                raise exceptions.ConnectionError(str(error)) from error
            raise


class _Connection(_Recovering, Connection):
    """Takes our own TLS context. redis-py's would trust the public authorities beside the given one."""

    def __init__(self, *, tls: object, **options: Any) -> None:
        super().__init__(**options)
        self._tls = tls

    def _connection_arguments(self) -> Mapping[str, Any]:
        return {**super()._connection_arguments(), "ssl": self._tls}

    async def _in_time(self, call: Awaitable[Any]) -> Any:
        try:
            return await super()._in_time(call)
        except exceptions.RedisError as error:
            error.add_note(f"{_FROM}{self.host}:{self.port}")
            raise


class _UnixConnection(_Recovering, UnixDomainSocketConnection):
    pass


class _MasterConnection(SentinelManagedConnection, _Connection):
    pass


def uses_tls(access: Access) -> bool:
    return urlsplit(access.redis_url).scheme == "rediss"


def address_in(error: BaseException | None) -> str | None:
    """The server that an error came from. In a cluster that need not be the one in the URL."""
    while error:
        for note in getattr(error, "__notes__", ()):
            if note.startswith(_FROM):
                return str(note).removeprefix(_FROM)
        error = error.__cause__
    return None


def server_client(access: Access, stack: AsyncExitStack) -> Redis:
    """A client of the URL's server or of Sentinel's master. It connects when it is first used."""
    options = _options(access, _ANSWER_SECONDS) | _server(access)
    if access.redis_sentinel_master:
        sentinel = Sentinel([])
        sentinel.sentinels = list(sentinel_clients(access, stack).values())
        options["connection_class"] = _MasterConnection
        client: Redis = sentinel.master_for(access.redis_sentinel_master, **options)
    else:
        if "path" in options:
            options["connection_class"] = _UnixConnection
            del options["tls"]
        client = Redis.from_pool(ConnectionPool(**options))
    stack.push_async_callback(client.aclose)
    return client


def sentinel_clients(access: Access, stack: AsyncExitStack) -> dict[str, Redis]:
    clients = {}
    for address in access.redis_sentinels:
        parts = urlsplit(f"//{address}")
        pool = ConnectionPool(
            **_options(access, SENTINEL_SECONDS),
            host=parts.hostname,
            port=parts.port or _SENTINEL_PORT,
            username=access.redis_sentinel_username,
            password=access.redis_sentinel_password,
        )
        clients[address] = Redis.from_pool(pool)
        stack.push_async_callback(clients[address].aclose)
    return clients


async def widen_to_cluster(server: Redis, access: Access, stack: AsyncExitStack) -> Redis:
    """A client of the whole cluster if the server is one of its nodes, and otherwise `server`."""
    try:
        # A node refuses keys of two slots. Unlike INFO, this needs no right of its own.
        await server.exists(f"{access.name}:{{0}}", f"{access.name}:{{1}}")
    except (exceptions.ClusterCrossSlotError, exceptions.ClusterDownError):
        await server.aclose()
    else:
        return server
    where: dict[str, Any] = {"host": "localhost"} | _server(access)
    if "path" in where:
        raise InvalidInput("a Redis Cluster cannot be reached through a Unix socket")
    cluster = RedisCluster(
        **where,
        protocol=2,
        # The given address outlives the nodes that it led to.
        dynamic_startup_nodes=False,
        # An outage of one shard's primary should hold up only that shard.
        require_full_coverage=False,
        retry=Retry(ExponentialBackoff(cap=0.2), 3),
    )
    # RedisCluster takes no connection class, but makes its nodes from these.
    options = _options(access, _ANSWER_SECONDS)
    cluster.connection_kwargs.update(options)
    for node in cluster.startup_nodes:
        node.connection_class = options.pop("connection_class")
        node.max_connections = options.pop("max_connections")
        node.connection_kwargs.update(options)
    stack.push_async_callback(cluster.aclose)
    # They have the same commands, but no common type that says so.
    return cast(Redis, await cluster.initialize())


def _server(access: Access) -> dict[str, Any]:
    login = {"username": access.redis_username, "password": access.redis_password}
    return login | {
        name: value for name, value in parse_url(access.redis_url).items() if name != "connection_class"
    }


def _options(access: Access, answer_seconds: int) -> dict[str, Any]:
    return {
        "connection_class": _Connection,
        "siblings": WeakSet(),
        "tls": tls_context("redis", access.tls("redis")) if uses_tls(access) else None,
        "socket_connect_timeout": min(answer_seconds, CONNECT_SECONDS),
        "socket_timeout": answer_seconds,
        "max_connections": _MOST_CONNECTIONS,
        "protocol": 2,
        # The least ACL does not allow CLIENT SETINFO, so each connection would log a denial.
        "driver_info": None,
    }
