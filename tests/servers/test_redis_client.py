"""A call to Redis ends when it is cancelled, as by Ctrl-C, and when the server does not answer."""

import asyncio
import signal
from contextlib import AsyncExitStack

import pytest
from redis import exceptions

from orts_worker.connections.access import Access
from orts_worker.connections.redis_client import server_client
from tests.servers import LocalRedis


@pytest.mark.parametrize("turns", range(6))
async def test_a_cancellation_is_never_lost_and_leaves_no_answer_behind(servers, turns):
    async with AsyncExitStack() as stack:
        redis = server_client(Access(redis_url=servers.redis_url), stack)
        await redis.ping()
        call = asyncio.ensure_future(redis.echo("stale"))
        for _ in range(turns):
            await asyncio.sleep(0)
        in_time = call.cancel()
        await asyncio.wait([call])
        assert call.cancelled() == in_time
        assert await redis.echo("fresh") == b"fresh"


@pytest.mark.real_servers
@pytest.mark.parametrize("size", [1, 64 << 20], ids=["reading", "writing"])
async def test_a_frozen_server_times_out_and_is_used_again_once_it_thaws(tmp_path, monkeypatch, size):
    monkeypatch.setattr("orts_worker.connections.redis_client._ANSWER_SECONDS", 2)
    with LocalRedis(tmp_path) as server:
        async with AsyncExitStack() as stack:
            redis = server_client(Access(redis_url=server.url), stack)
            await redis.ping()
            server.process.send_signal(signal.SIGSTOP)
            with pytest.raises(exceptions.TimeoutError):
                await redis.echo(bytes(size))
            server.process.send_signal(signal.SIGCONT)
            assert await redis.echo("fresh") == b"fresh"
