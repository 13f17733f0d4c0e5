"""The connection to Redis."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from redis import exceptions
from redis.asyncio import Redis

from orts_worker.messages.errors import Failure, InvalidInput
from orts_worker.stream.settings import Settings

# What a restart, a failover or a full server raises. The same call can succeed later.
REDIS_AWAY = (
    exceptions.ConnectionError,
    exceptions.TimeoutError,
    exceptions.ReadOnlyError,
    exceptions.OutOfMemoryError,
)


@asynccontextmanager
async def open_redis(settings: Settings) -> AsyncIterator[Redis]:
    try:
        redis = Redis.from_url(settings.redis_url, socket_connect_timeout=5, socket_timeout=30)
    except ValueError:
        raise InvalidInput("give the Redis URL like redis://host:6379/0") from None
    try:
        await redis.ping()
        yield redis
    except exceptions.AuthenticationError as error:
        raise Failure(f"Redis at {_address(redis)} refused the user or the password") from error
    except REDIS_AWAY as error:
        raise Failure(f"cannot reach Redis at {_address(redis)}") from error
    finally:
        await redis.aclose()


def _address(redis: Redis) -> str:
    where = redis.connection_pool.connection_kwargs
    return str(where.get("path") or f"{where.get('host', 'localhost')}:{where.get('port', 6379)}")
