"""Results go out at once, whatever becomes of their checkpoints, and no checkpoint is put off for long."""

import asyncio
import uuid
from contextlib import asynccontextmanager
from types import SimpleNamespace

import pytest
from aiokafka.partitioner import DefaultPartitioner
from redis.asyncio import Redis

from orts_worker.deciding.actions import Disable
from orts_worker.engine.checkpoints import Checkpointer
from orts_worker.engine.log.records import Command, Declaration, Define, encode_record
from orts_worker.messages.definitions import Definition
from orts_worker.stream.clients.kafka import partition_of
from orts_worker.stream.deployment.store import Store
from orts_worker.stream.folding import cadence
from orts_worker.stream.folding.cadence import Cadence
from orts_worker.stream.folding.owner import Host, Owner
from orts_worker.stream.folding.published import Published
from orts_worker.stream.settings import Settings
from orts_worker.stream.threads import WorkThreads
from orts_worker.stream.vitals import Vitals


async def until(condition):
    async with asyncio.timeout(20):
        while not await condition():  # noqa: ASYNC110
            await asyncio.sleep(0.01)


class Shard:
    """An owner on real Redis, with a list in place of the topics."""

    def __init__(self, redis, load):
        name, self.sent, self.others_published = f"test-{uuid.uuid4().hex}", [], asyncio.Event()
        self.reader = Store(redis, name, 0)

        async def send(messages):
            self.sent += messages

        async def empty_log(_):
            return range(0)

        host = Host(
            Settings(name=name),
            Vitals(),
            SimpleNamespace(send=send),
            Published(),
            WorkThreads(),
            empty_log,
            lambda: load,
            lambda _: self.others_published.wait(),
            lambda _: None,
        )
        self.owner = Owner(0, Store(redis, name, 0), host)

    def give(self, record):
        offset = self.owner.next_offset
        self.owner.give([SimpleNamespace(value=encode_record(record), timestamp=1 + offset, offset=offset)])

    async def declare(self, key):
        async def is_published():
            return any(each.key == key.encode() and "allocations" in each.topic for each in self.sent)

        self.give(Define(key, 0, Declaration(Definition(arms=("A", "B"), goal="buy"), 0)))
        await until(is_published)

    async def stored(self):
        fields, _, _ = await self.reader.read()
        return set(Checkpointer(fields).shard.experiments) if fields else None

    async def has_stored(self, *keys):
        return await self.stored() == set(keys)


@asynccontextmanager
async def running(servers, load):
    async with Redis.from_url(servers.redis_url, protocol=2) as redis:
        shard = Shard(redis, load)
        async with shard.owner:
            await until(shard.has_stored)
            yield shard
        await shard.reader.erase()


async def test_a_result_is_checkpointed_only_once_the_other_shards_have_published(servers):
    async with running(servers, load=0) as shard:
        await shard.declare("shop")
        assert await shard.stored() == set()
        shard.others_published.set()
        await until(lambda: shard.has_stored("shop"))


async def test_results_go_on_while_costly_checkpoints_rest_and_a_command_waits_for_neither(
    servers, monkeypatch
):
    monkeypatch.setattr(cadence, "_LONGEST_REST_BEFORE_A_RESULT", 1_000)
    async with running(servers, load=100) as shard:
        await shard.declare("shop")
        await shard.declare("search")
        assert await shard.stored() == set()

        shard.give(Command("id", "shop", Disable("B")))
        await until(lambda: shard.reader.reply_to("id"))
        assert await shard.stored() == {"shop", "search"}


async def test_a_checkpoint_that_was_put_off_comes_with_no_further_record(servers, monkeypatch):
    monkeypatch.setattr(cadence, "_LONGEST_REST_BEFORE_A_RESULT", 0.3)
    monkeypatch.setattr(cadence, "_LONGEST_REST_SECONDS", 1_000)
    async with running(servers, load=100) as shard:
        shard.others_published.set()
        await shard.declare("shop")
        await until(lambda: shard.has_stored("shop"))


@pytest.mark.parametrize(
    ("experiments", "written_bytes", "result", "rest"),
    [
        (3, 20_000, "came", 0.028),
        (3, 20_000, "none", 5),
        (3, 20_000, "nears", 7),
        (50, 32_000_000, "came", 1.89),
        (1_000, 0, "none", 9),
        (5_000, 0, "came", 2.5),
        (5_000, 0, "none", 20),
    ],
)
def test_a_costlier_checkpoint_rests_longer(experiments, written_bytes, result, rest):
    own = Cadence(now=0)
    own.checkpointed(100, written_bytes)
    load = own.cost(experiments)
    when = {"with_a_result": result == "came", "before_a_result": result == "nears"}
    due = [own.is_due(100 + rest * part, load, **when) for part in (0.98, 1.02)]
    assert due == [False, True]


def test_a_key_goes_to_the_partition_that_any_other_producer_would_choose():
    partitions = list(range(12))
    for key in (b"", *(b"experiment-%d" % number for number in range(100))):
        assert partition_of(key, partitions, [0]) == DefaultPartitioner()(key, partitions, [0])
    assert partition_of(None, partitions, [7]) == 7
