"""A command's exit status says what became of its order, and the history says who gave it."""

import getpass
import json
import signal
import time

import pytest

from tests.servers import LocalRedis, wait_for
from tests.stream.test_waiting import SHOP, begin

pytestmark = pytest.mark.real_servers


def changes(deployment):
    lines = deployment.run("history", "shop", "--json").stdout.splitlines()
    return [(change["what"], change["by"], change["reason"]) for change in map(json.loads, lines)]


def test_after_a_kill_only_disable_is_left_for_the_next_worker(deployment):
    deployment.apply(SHOP)
    worker = deployment.start_worker()
    wait_for(lambda: deployment.allocations("shop"))
    worker.kill()
    # The dead worker's sign of life is still there.
    assert "nothing was done" in deployment.run("reset", "shop", "--yes", status=1).stderr
    began = time.monotonic()
    assert "no worker is running" in deployment.run("conclude", "shop", "--winner", "B", status=1).stderr
    assert time.monotonic() - began < 20
    assert "has no arm 'b'" in deployment.run("disable", "shop", "--arm", "b", status=2).stderr
    assert "The command is stored" in deployment.run("disable", "shop", "--arm", "B", status=4).stderr

    deployment.start_worker()
    deployment.run("pause", "shop")
    assert [what for what, *_ in changes(deployment)] == ["declared", "disabled B", "paused"]


def test_through_the_wrong_redis_nothing_is_concluded(deployment, servers, tmp_path):
    deployment.start_worker()
    deployment.apply(SHOP)
    with LocalRedis(tmp_path / "redis", {}) as other:
        deployment.configure(redis_url=other.url)
        assert "ORTS_REDIS_URL" in deployment.run("conclude", "shop", "--winner", "B", status=1).stderr
        assert "ORTS_REDIS_URL" in deployment.run("status").stderr
        assert "ORTS_REDIS_URL" in deployment.run("doctor", status=1).stdout
    deployment.configure(redis_url=servers.redis_url)
    deployment.run("pause", "shop")
    assert deployment.status("shop")["winner"] is None


def test_an_order_that_was_sent_and_not_confirmed_exits_with_3(deployment, tmp_path):
    with LocalRedis(tmp_path / "redis", {}) as redis:
        deployment.configure(redis_url=redis.url, session_timeout="60s")
        worker = deployment.start_worker()
        worker.may_fail = True
        deployment.apply(SHOP)
        worker.process.send_signal(signal.SIGSTOP)
        before = deployment.length("shard-log")
        disabling = begin(deployment, "disable", "shop", "--arm", "B")
        wait_for(lambda: deployment.length("shard-log") > before)
    assert disabling.wait(60) == 3
    assert "may have taken effect" in disabling.stderr.read()


def test_the_history_keeps_who_and_why_beyond_a_removal(deployment):
    deployment.start_worker()
    shop = SHOP["shop"] | {"description": "One page or two", "owner": "payments"}
    deployment.apply({"shop": shop}, "--by", "ana", "--reason", "ticket 7")
    deployment.run("disable", "shop", "--arm", "B", "--reason", "broken\x1b[2J")
    wrong_year = deployment.run("exclude", "shop", "--from", "2001-01-04", "--to", "2001-01-05", status=2)
    assert "batch" in wrong_year.stderr
    shown = deployment.run("status", "shop").stdout
    for words in ("One page or two", "Owner: payments", "declared, by ana: ticket 7", r"broken\x1b[2J"):
        assert words in shown
    deployment.run("remove", "shop", "--yes", "--by", "bo", "--reason", "done")
    assert changes(deployment) == [
        ("declared", "ana", "ticket 7"),
        ("disabled B", getpass.getuser(), "broken\x1b[2J"),
        ("removed", "bo", "done"),
    ]
