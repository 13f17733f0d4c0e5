import asyncio
import json
import subprocess
import sys
import threading
from contextlib import closing

import pytest

from orts_worker.cli.embedded import embedded_servers
from orts_worker.client import Routing, assign
from orts_worker.client.compacted import follow_compacted
from orts_worker.client.newest import NewestAllocations
from orts_worker.connections.consumer import Consumer
from orts_worker.messages.errors import InvalidInput
from orts_worker.messages.outputs import Allocation
from tests.client.proxy import BrokerProxy
from tests.client.topic import Topic, message
from tests.servers import wait_for


def versions(allocations):
    return {experiment: allocation.version for experiment, allocation in allocations.items()}


@pytest.fixture
def topic(real_servers):
    return Topic(real_servers.kafka)


@pytest.fixture
def proxy(real_servers):
    with closing(BrokerProxy(real_servers.kafka)) as proxy:
        yield proxy


def test_it_holds_the_highest_version_and_honours_tombstones(topic):
    history = [("kept", 1), ("kept", 9), ("kept", 4), ("gone", 2), *((f"e{n}", 1) for n in range(3000))]
    topic.create().send(*((key, message(key, version)) for key, version in history), ("gone", None))
    with topic.subscriber() as subscriber:
        assert subscriber.wait(30)
        assert versions(subscriber.allocations()) == {"kept": 9} | {f"e{n}": 1 for n in range(3000)}
        assert subscriber.assign("gone", "u", fallback="control") == "control"
        topic.send(("kept", message("kept", 10, a=0.0, b=1.0)), ("e7", None))
        wait_for(lambda: subscriber.allocation("kept").version == 10 and not subscriber.allocation("e7"))
    assert subscriber.assign("kept", "u", fallback="a") == "b"


def test_a_unit_keeps_its_arm_until_that_has_no_share(topic):
    topic.create().publish("e", 1, a=1e-9, b=1.0, off=0.0)
    with topic.subscriber() as subscriber:
        assert subscriber.wait(30)
        kept = [subscriber.assign("e", "u", fallback="a", keep=arm) for arm in ("a", "off", "unknown", None)]
    assert kept == ["a", "b", "b", "b"]


def test_it_falls_back_until_the_topic_exists_and_outlives_its_deletion(topic):
    with topic.subscriber() as subscriber:
        wait_for(lambda: "does not exist" in subscriber.problem)
        assert not subscriber.wait(0)
        even = {"x": 0.5, "y": 0.5}
        assert all(subscriber.assign("e", n, fallback=even) == assign("e", n, even) for n in range(20))
        assert subscriber.assign("e", "u", fallback="x", keep="y") == "y"
        topic.create().publish("e", 1)
        wait_for(lambda: subscriber.allocation("e"))
        topic.delete()
        wait_for(lambda: subscriber.problem)
        assert subscriber.allocation("e").version == 1
        topic.create().publish("e", 2)
        wait_for(lambda: versions(subscriber.allocations()) == {"e": 2})


def test_it_holds_only_what_a_recreated_topic_has(topic):
    topic.create().send(("gone", message("gone", 5)), ("again", message("again", 5)))
    with topic.subscriber() as subscriber:
        assert subscriber.wait(30)
        topic.delete()
        topic.create().publish("again", 1)
        wait_for(lambda: versions(subscriber.allocations()) == {"again": 1})


def test_it_does_not_create_the_topic_on_a_broker_that_would():
    with embedded_servers() as servers:
        topic = Topic(servers.kafka)
        with topic.subscriber() as subscriber:
            wait_for(lambda: "does not exist" in subscriber.problem)
            assert topic.name not in topic.admin.list_topics(timeout=10).topics
            topic.publish("e", 1)
            wait_for(lambda: subscriber.allocation("e"))


def test_it_answers_through_an_outage_and_catches_up(topic, proxy):
    topic.create().publish("e", 1, a=1.0)
    with topic.subscriber(proxy.address, request_timeout_ms=2000) as subscriber:
        assert subscriber.wait(30)
        assert subscriber.problem is None
        proxy.cut()
        topic.publish("e", 2, b=1.0)
        wait_for(lambda: subscriber.problem)
        assert subscriber.assign("e", "u", fallback="x") == "a"
        proxy.up = True
        wait_for(lambda: subscriber.problem is None)
        assert subscriber.assign("e", "u", fallback="x") == "b"


def test_security_options_reach_the_wire(topic, proxy):
    login = {"sasl_mechanism": "SCRAM-SHA-512", "sasl_plain_username": "u", "sasl_plain_password": "secret"}
    with topic.subscriber(proxy.address, security_protocol="SASL_PLAINTEXT", **login) as subscriber:
        wait_for(lambda: b"SCRAM-SHA-512" in proxy.requests)
        assert not subscriber.wait(0)


def test_wrong_options_are_not_retried_for_ever(topic):
    with pytest.raises(TypeError, match="sasl_pasword"):
        topic.subscriber(sasl_pasword="x")
    with topic.subscriber(security_protocol="SSL") as subscriber, pytest.raises(InvalidInput, match="ssl_"):
        subscriber.wait(30)


async def test_an_async_program_can_wait_and_the_worker_can_share_the_core(topic):
    topic.create().publish("e", 3)
    async with topic.subscriber() as subscriber:
        assert await subscriber.wait_async(30)
        assert versions(subscriber.allocations()) == {"e": 3}
    newest = NewestAllocations(Allocation)
    task = asyncio.create_task(follow_compacted(topic.name, newest, bootstrap_servers=topic.brokers))
    assert await asyncio.to_thread(newest.loaded.wait, 30)
    task.cancel()
    await asyncio.wait([task])
    assert task.cancelled()
    assert newest.latest["e"].policy == "or-ts"


def test_close_ends_its_thread_even_if_a_connection_never_closes(topic, monkeypatch):
    async def never_stop(consumer, stop=Consumer.stop):
        await stop(consumer)
        await asyncio.Event().wait()

    monkeypatch.setattr(Consumer, "stop", never_stop)
    topic.create().publish("e", 1)
    others = set(threading.enumerate())
    with topic.subscriber() as subscriber:
        assert subscriber.wait(30)
        [thread] = [each for each in set(threading.enumerate()) - others if each.name == "orts-subscriber"]
    wait_for(lambda: not thread.is_alive(), 10)
    assert versions(subscriber.allocations()) == {"e": 1}


FORKING = """
import os, sys, time
from orts_worker.client import Subscriber

def reach(version):
    deadline = time.monotonic() + 30
    while subscriber.allocation("e").version < version and time.monotonic() < deadline:
        time.sleep(0.02)
    print(subscriber.allocation("e").version, flush=True)

subscriber = Subscriber()
subscriber.wait(30)
if os.fork() == 0:
    reach(1)
    reach(2)
    sys.exit()
os.wait()
reach(2)
reach(3)
"""


def test_parent_and_child_both_go_on_after_a_fork(topic):
    topic.create().publish("e", 1)
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", FORKING]
    settings = {"ORTS_KAFKA_BROKERS": topic.brokers, "ORTS_NAME": topic.prefix}
    with subprocess.Popen(command, env=settings, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as program:
        assert program.stdout.readline() == b"1\n"
        topic.publish("e", 2)
        assert [program.stdout.readline() for _ in range(2)] == [b"2\n", b"2\n"]
        topic.publish("e", 3)
        assert program.stdout.read() == b"3\n"
    assert program.returncode == 0


def changed(**fields):
    return json.dumps(json.loads(message("e", 5)) | fields).encode()


@pytest.mark.parametrize(
    "value",
    [
        b"",
        b"not json",
        b"[]",
        b'{"experiment": "\xff"}',
        pytest.param(b'{"other": ' + b"[" * 100_000, id="deep"),
        changed(schema=2),
        changed(experiment="another"),
        changed(version="5"),
        changed(shares={}),
        changed(shares={"a": 0.2}),
        changed(shares={"a": 2, "b": -1}),
        changed(shares={"a": float("nan")}),
        changed(shares={"a": None}),
    ],
)
def test_an_invalid_message_changes_nothing(value):
    newest = NewestAllocations(Routing)
    newest.record(b"e", message("e", 1))
    newest.record(b"e", value)
    assert versions(newest.latest) == {"e": 1}
    newest.record(b"e", changed(version=2, status="a later release's", drift=7))
    assert versions(newest.latest) == {"e": 2}


def test_reading_the_topic_again_never_shows_its_past():
    newest = NewestAllocations(Routing)
    for key in "back", "removed", "absent":
        newest.record(key.encode(), message(key, 5))
    newest.rewound()
    for record in (b"back", None), (b"back", message("back", 4)), (b"removed", None):
        newest.record(*record)
        assert versions(newest.latest) == {"back": 5, "removed": 5, "absent": 5}
    newest.record(b"back", message("back", 6))
    newest.caught_up()
    assert versions(newest.latest) == {"back": 6}
