"""Clusters of local processes."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from itertools import combinations

from redis import Redis

from tests.servers import LocalKafka, LocalRedis, free_port, wait_for

SLOTS = 16384


@contextmanager
def redis_cluster(folder, config=None):
    """Three nodes, each with an `admin` client: two primaries, and a replica of the first."""
    with ExitStack() as running:
        nodes = []
        for number in range(3):
            own = {"cluster-enabled": "yes", "cluster-port": free_port(), "repl-diskless-sync-delay": 0}
            if "tls-cluster" in (config or {}):
                own["tls-port"] = free_port()
            node = running.enter_context(LocalRedis(folder / f"node-{number}", own | (config or {})))
            node.admin = Redis.from_url(node.url, decode_responses=True)
            nodes.append(node)
        first, second, replica = nodes
        first.admin.execute_command("CLUSTER ADDSLOTS", *range(SLOTS // 2))
        second.admin.execute_command("CLUSTER ADDSLOTS", *range(SLOTS // 2, SLOTS))
        # Left to gossip, two nodes may still be strangers when the one that both know dies.
        for node, other in combinations(nodes, 2):
            node.admin.execute_command("CLUSTER MEET", "127.0.0.1", other.port, other.config["cluster-port"])
        wait_for(lambda: all(_knows_the_cluster(node, len(nodes)) for node in nodes))
        replica.admin.execute_command("CLUSTER REPLICATE", first.admin.execute_command("CLUSTER MYID"))
        wait_for(lambda: replica.admin.info("replication").get("master_link_status") == "up")
        yield nodes


def _knows_the_cluster(node, size):
    """Whether it has met every node, and no two have the same epoch, which would make a takeover a tie."""
    known = node.admin.execute_command("CLUSTER NODES").values()
    epochs = {each["epoch"] for each in known if "handshake" not in each["flags"]}
    return len(epochs) == size and node.admin.execute_command("CLUSTER INFO")["cluster_state"] == "ok"


@contextmanager
def kafka_cluster(folder, config=None):
    """Three nodes, numbered from 0, each both broker and controller. Topics have three replicas."""
    nodes = [LocalKafka(folder / f"node-{number}") for number in range(3)]
    controllers = [node.config["controller.quorum.voters"].partition("@")[2] for node in nodes]
    shared = {
        "controller.quorum.voters": ",".join(f"{n}@{address}" for n, address in enumerate(controllers)),
        "default.replication.factor": 3,
        "offsets.topic.replication.factor": 3,
        "min.insync.replicas": 2,
    }
    with ExitStack() as running, ThreadPoolExecutor(len(nodes)) as starting:
        for number, node in enumerate(nodes):
            node.config |= shared | {"node.id": number} | (config or {})
            running.callback(node.kill)
        # None listens until most have started.
        list(starting.map(LocalKafka.start, nodes))
        yield nodes
