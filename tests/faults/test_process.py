import signal

import pytest

from tests.faults.harness import SABOTEUR
from tests.plain import HOUR, T0, counts, exposure
from tests.servers import LocalRedis, free_port, wait_for

BANNER = {"banner": {"arms": ["A", "B"], "input": "counts"}}
CELLS = {"A": (1000, 30), "B": (1000, 40)}


@pytest.mark.parametrize("server", ["kafka_brokers", "redis_url"])
@pytest.mark.parametrize("command", ["run", "status"])
def test_an_unreachable_server_gets_one_line_with_its_address(deployment, server, command):
    address = f"127.0.0.1:{free_port()}"
    deployment.configure(**{server: address if server == "kafka_brokers" else f"redis://{address}/0"})
    [line] = deployment.run(command, status=1).stderr.splitlines()
    assert address in line


@pytest.mark.real_servers
@pytest.mark.parametrize("step", ["shard-log", "checkpoint"])
def test_an_unexpected_error_ends_the_worker_and_skips_nothing(deployment, tmp_path, step):
    deployment.apply(BANNER)
    worker = deployment.start_worker(command=SABOTEUR, SABOTAGE=str(tmp_path / "trap"))
    worker.may_fail = True
    (tmp_path / "trap").write_text(f"bug:{step}")
    deployment.send([counts("banner", T0, **CELLS)])
    assert worker.process.wait(60) == 1
    assert "ZeroDivisionError" in worker.log

    deployment.start_worker()
    wait_for(lambda: deployment.batches("banner") == {T0: CELLS}, 60)


def test_healthz_fails_when_a_loop_stops_moving(deployment, tmp_path):
    deployment.apply(BANNER)
    worker = deployment.start_worker(command=SABOTEUR, SABOTAGE=str(tmp_path / "trap"), STUCK_SECONDS="3")
    wait_for(lambda: worker.get("/healthz")[0] == 200)
    (tmp_path / "trap").write_text("hang:checkpoint")
    deployment.send([counts("banner", T0, **CELLS)])
    wait_for(lambda: "the shards loop has stopped moving" in worker.get("/healthz")[1])
    assert worker.get("/healthz")[0] == 503


def test_a_worker_that_waits_for_redis_says_so(deployment, tmp_path):
    with LocalRedis(tmp_path / "redis") as redis:
        deployment.configure(redis_url=redis.url)
        worker = deployment.start_worker()
        redis.stop()
        wait_for(lambda: "waiting for Redis, to " in worker.get("/readyz")[1])
        assert "waiting for Redis, to " in worker.log
        redis.start()
        wait_for(lambda: worker.get("/readyz")[0] == 200)
        assert worker.stop() == 0


@pytest.mark.real_servers
def test_sigterm_checkpoints_and_exits_cleanly_even_with_redis_away(deployment, tmp_path):
    with LocalRedis(tmp_path / "redis") as redis:
        deployment.configure(redis_url=redis.url)
        deployment.apply({"checkout": {"arms": ["A", "B"], "goal": "purchase"}})
        worker = deployment.start_worker()
        deployment.send([exposure("checkout", "A", "u1", T0 + HOUR)])
        wait_for(lambda: worker.metric('orts_events_total{outcome="accepted"}') == 1)
        assert worker.stop() == 0
        assert "No worker is running" in deployment.run("status").stderr

        worker = deployment.start_worker()
        redis.process.send_signal(signal.SIGSTOP)
        assert worker.stop() == 0
