"""A worker counts right through what hosted Redis services do."""

import pytest
from redis import Redis

from tests.plain import HOUR, T0
from tests.security.support import EXPERIMENTS, PASSWORD, REDIS_ACL, assert_counts_a_batch
from tests.servers import LocalRedis, Relay, wait_for
from tests.servers.cluster import redis_cluster
from tests.stream.deployment import Deployment

pytestmark = pytest.mark.real_servers


@pytest.fixture
def deployment(servers, tmp_path):
    with Deployment(servers, tmp_path) as deployment:
        yield deployment


@pytest.mark.parametrize("program", ["redis-server", "redis-server-6.2"])
def test_a_failover_behind_one_address_and_then_full_memory(deployment, tmp_path, program):
    with (
        LocalRedis(tmp_path / "old", {"repl-diskless-sync-delay": 0}, program=program) as old,
        LocalRedis(tmp_path / "new", {"replicaof": f"127.0.0.1 {old.port}"}, program=program) as new,
        Relay(old.port) as endpoint,
    ):
        deployment.configure(redis_url=f"redis://{endpoint.address}/0")
        deployment.apply(EXPERIMENTS)
        worker = deployment.start_worker()
        assert_counts_a_batch(deployment)
        promoted = Redis.from_url(new.url)
        wait_for(lambda: promoted.info("replication")["master_link_status"] == "up")

        promoted.replicaof("NO", "ONE")
        endpoint.target = new.port
        Redis.from_url(old.url).replicaof("127.0.0.1", new.port)
        assert_counts_a_batch(deployment, T0 + 5 * HOUR)

        promoted.config_set("maxmemory", 1)
        wait_for(lambda: "waiting for Redis" in worker.get("/readyz")[1])
        assert worker.get("/flags/flagd")[0] == worker.get("/healthz")[0] == 200
        promoted.config_set("maxmemory", 0)
        assert_counts_a_batch(deployment, T0 + 10 * HOUR)
        assert worker.stop() == 0


def test_a_cluster_with_the_documented_acl_that_loses_a_primary(deployment, tmp_path):
    rules = REDIS_ACL.replace("~orts:", f"~{deployment.name}:") + " +cluster|slots +command +asking"
    with redis_cluster(tmp_path, {"user orts": f"on >{PASSWORD} {rules}"}) as (first, second, replica):
        deployment.configure(redis_url=first.url, redis_username="orts", redis_password=PASSWORD, shards=4)
        deployment.apply(EXPERIMENTS)
        worker = deployment.start_worker()
        assert_counts_a_batch(deployment)
        assert first.admin.dbsize() and second.admin.dbsize()
        assert not first.admin.acl_log() + second.admin.acl_log()

        first.kill()
        wait_for(lambda: not worker.ready(), 60)
        replica.admin.execute_command("CLUSTER FAILOVER", "TAKEOVER")
        assert_counts_a_batch(deployment, T0 + 5 * HOUR)
        wait_for(worker.ready, 60)

        deployment.configure(redis_url=second.url)
        deployment.run("disable", "checkout", "--arm", "B")
        assert deployment.status("checkout")["shares"]["A"] == 1
        assert worker.stop() == 0
        assert "Nothing is lost" in deployment.run("recover").stdout
        replica.admin.config_set("maxmemory-policy", "allkeys-lru")
        assert "allkeys-lru" in deployment.run("run", "--http", worker.address, status=1).stderr


@pytest.mark.parametrize("dead", [0, 1])
def test_a_command_names_the_node_that_is_down(deployment, tmp_path, dead):
    with redis_cluster(tmp_path) as nodes:
        deployment.configure(redis_url=nodes[1 - dead].url, shards=4)
        deployment.apply(EXPERIMENTS)
        nodes[dead].kill()
        said = deployment.run("status", status=1).stderr
        assert f"Redis at 127.0.0.1:{nodes[dead].port} cannot be reached" in said
