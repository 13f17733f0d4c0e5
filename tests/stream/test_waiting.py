"""Commands that meet a backlog, a question, no worker or Ctrl-C."""

import asyncio
import json
import signal
import subprocess
import types
from contextlib import suppress
from functools import partial
from itertools import count

import psutil
import pytest
from redis import Redis

from orts_worker.deciding.actions import Close
from orts_worker.stream.deployment.control import open_control
from orts_worker.stream.settings import Settings
from tests.plain import T0, exposure
from tests.servers import wait_for
from tests.stream.deployment import COMMAND

pytestmark = pytest.mark.real_servers

SHOP = {"shop": {"arms": ["A", "B"], "goal": "buy"}}
BACKLOG = 30_000


def begin(deployment, *arguments):
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    # A shell's background jobs ignore SIGINT, and pass that on.
    heed = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    process = subprocess.Popen(
        [*COMMAND, *arguments], env=deployment.environment, text=True, preexec_fn=heed, **pipes
    )
    deployment.stack.enter_context(process)
    deployment.stack.callback(process.kill)
    return process


def sent(deployment, *arguments):
    """A command that has written to the shard log, and waits for a reply."""
    before = deployment.length("shard-log")
    process = begin(deployment, *arguments)
    wait_for(lambda: deployment.length("shard-log") > before)
    return process


def freeze(deployment, worker):
    """However long it stays frozen, it still passes for alive."""
    worker.process.send_signal(signal.SIGSTOP)
    with Redis.from_url(deployment.servers.redis_url) as redis:
        assert all(map(redis.persist, redis.keys(f"{deployment.name}:*alive")))


def test_disable_overtakes_a_backlog_and_ctrl_c_before_an_answer_leaves_nothing(deployment):
    deployment.configure(session_timeout="60s")
    deployment.event_topics(events=1)
    deployment.apply(SHOP)
    worker = deployment.start_worker()
    # Padded, so that reading them takes dozens of fetches.
    backlog = [
        json.dumps(exposure("shop", "A", n, T0) | {"page": "x" * 1_000}).encode() for n in range(BACKLOG)
    ]
    wait_for(lambda: deployment.allocations("shop"))
    freeze(deployment, worker)
    deployment.send(backlog)
    closing = sent(deployment, "close", "shop", "--yes")
    closing.send_signal(signal.SIGINT)
    assert closing.wait(30) == 130
    assert "Nothing was done" in closing.stderr.read()
    disabling = sent(deployment, "disable", "shop", "--arm", "B")
    worker.process.send_signal(signal.SIGCONT)

    assert disabling.wait(60) == 0
    assert "closed 1 open batch" in deployment.run("close", "shop", "--yes").stdout
    assert deployment.batches("shop") == {T0: {"A": (BACKLOG, 0)}}
    first = next(allocation for allocation in deployment.allocations("shop") if not allocation["shares"]["B"])
    assert first["events"]["exposures"] < BACKLOG / 2


@types.coroutine
def cancelled_at(nth, work):
    """Run a coroutine, and cancel it as Ctrl-C would just before its nth wait. Return how many it had."""
    resume = partial(work.send, None)
    for waits in count():
        try:
            awaited = resume()
        except StopIteration:
            return waits
        if waits == nth:
            asyncio.current_task().cancel()
        try:
            resume = partial(work.send, (yield awaited))
        except BaseException as error:
            resume = partial(work.throw, error)


def test_ctrl_c_is_heard_at_every_wait_of_a_command(deployment, servers):
    async def close():
        async with open_control(settings) as control:
            await control.command("shop", Close())

    async def interrupted(nth):
        return await cancelled_at(nth, close())

    settings = Settings(kafka_brokers=(servers.kafka,), redis_url=servers.redis_url, name=deployment.name)
    deployment.event_topics(events=1)
    deployment.apply(SHOP)
    deployment.start_worker()
    for nth in count():
        with suppress(asyncio.CancelledError):
            assert 0 < asyncio.run(interrupted(nth)) <= nth, f"it went on after wait {nth}"
            break


@pytest.mark.parametrize("command", ["disable shop --arm B", "remove shop --yes"])
def test_ctrl_c_says_that_a_change_was_sent_and_it_then_takes_effect(deployment, command):
    deployment.configure(session_timeout="60s")
    deployment.event_topics(events=1)
    deployment.apply(SHOP)
    worker = deployment.start_worker()
    wait_for(lambda: deployment.allocations("shop"))
    freeze(deployment, worker)
    waiting = begin(deployment, *command.split(), "--reason", "interrupted")
    assert "Waiting for a worker" in waiting.stderr.readline()
    waiting.send_signal(signal.SIGINT)
    assert waiting.wait(30) == 130
    assert "still pending" in waiting.stderr.read()
    worker.process.send_signal(signal.SIGCONT)
    wait_for(lambda: "interrupted" in deployment.run("history", "shop").stdout, 60)


def test_ctrl_c_says_that_some_of_a_file_was_sent(deployment, tmp_path):
    deployment.event_topics(events=1)
    deployment.apply(SHOP)
    rows = (f"shop,A,u{n},{T0}\n" for n in range(1_000_000))
    (file := tmp_path / "exposures.csv").write_text("experiment,arm,unit,time\n" + "".join(rows))
    sending = begin(deployment, "send", file)
    wait_for(lambda: deployment.length("events"), 60)
    sending.send_signal(signal.SIGINT)
    assert sending.wait(30) == 130
    assert "some of the events may have been sent" in sending.stderr.read()


def test_ctrl_c_at_the_question_does_nothing(deployment):
    deployment.apply(SHOP)
    asking = begin(deployment, "remove", "shop")
    while asking.stderr.read(1) not in "]":
        pass
    # Python misses a signal that comes just before it blocks to read.
    wait_for(lambda: psutil.Process(asking.pid).status() == psutil.STATUS_SLEEPING)
    asking.send_signal(signal.SIGINT)
    assert asking.wait(10) == 2
    assert "nothing was done" in asking.stderr.read()
    assert deployment.apply(SHOP, "--dry-run").stdout == "shop: unchanged\n"
