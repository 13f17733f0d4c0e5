"""One broker of three fails, and everything goes on without it."""

import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
from confluent_kafka.admin import AdminClient, NewTopic

from orts_worker.client import Subscriber
from tests.plain import HOUR, T0, plain_join, untidy_stream
from tests.servers import wait_for
from tests.servers.choice import Servers
from tests.servers.cluster import kafka_cluster
from tests.stream.deployment import Deployment

ARMS = ["A", "B", "C"]
# aiokafka would wait 40 seconds for a frozen broker.
SOONER_THAN_A_TIMEOUT = 30


@pytest.mark.long
@pytest.mark.real_servers
@pytest.mark.parametrize("blow", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
def test_counts_commands_and_routers_go_on_without_the_coordinator(servers, tmp_path, blow):
    events = untidy_stream(6_000, ["shop"], ARMS, "purchase", hours=6, window=HOUR)
    with (
        ThreadPoolExecutor() as background,
        kafka_cluster(tmp_path, {"broker.session.timeout.ms": 4_000}) as nodes,
    ):
        brokers = ",".join(node.address for node in nodes)
        admin = AdminClient({"bootstrap.servers": brokers, "log_level": 0})
        wait_for(lambda: len(admin.list_topics(timeout=30).brokers) == len(nodes))
        with (
            Deployment(Servers(brokers, *servers[1:]), tmp_path, idle="60s") as deployment,
            Subscriber(brokers, name=deployment.name) as router,
        ):
            topic, group = deployment.topic("events"), deployment.topic("ingest")
            admin.create_topics([NewTopic(topic, 6, len(nodes))])[topic].result(30)
            worker = deployment.start_worker()
            deployment.apply({"shop": {"arms": ARMS, "goal": "purchase", "window": "1h"}})
            deployment.send(events)
            wait_for(lambda: router.allocation("shop"))
            coordinator = admin.describe_consumer_groups([group])[group].result(30).coordinator.id
            deployment.advance(T0 + 48 * HOUR)

            nodes[coordinator].process.send_signal(blow)
            # The cluster lists the broker for some seconds more.
            disabling = background.submit(deployment.run, "disable", "shop", "--arm", "B")
            disabling.result(SOONER_THAN_A_TIMEOUT)
            wait_for(lambda: not router.allocation("shop").serves("B"))

            # Our own reader would wait for a frozen broker.
            nodes[coordinator].kill()
            expected = plain_join(events, "shop", ARMS, "purchase", HOUR, HOUR)
            wait_for(lambda: len(deployment.batches("shop")) >= len(expected), 60)
            assert deployment.batches("shop") == expected
            wait_for(worker.ready)

            with Deployment(Servers(brokers, *servers[1:]), tmp_path) as another:
                another.apply({"shop": {"arms": ARMS, "goal": "purchase"}})
                log = wait_for(lambda: admin.list_topics(timeout=30).topics.get(another.topic("shard-log")))
                assert {len(partition.replicas) for partition in log.partitions.values()} == {3}
