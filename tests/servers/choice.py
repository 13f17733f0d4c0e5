"""The most real Kafka and Redis that this machine can give."""

import os
import tempfile
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import NamedTuple

from orts_worker.cli.embedded import embedded_servers
from tests.servers.local import QUICK_JVM, LocalKafka, LocalRedis
from tests.servers.support import Missing, in_ci


class Servers(NamedTuple):
    """Tests share these, so each takes its own ORTS_NAME and never flushes or stops them."""

    kafka: str
    redis_url: str
    real: bool
    description: str


@contextmanager
def best_servers(jvm=QUICK_JVM):
    lacks = []
    with ExitStack() as running:
        for source in (_given(), _containers(), _local(jvm)):
            try:
                servers = running.enter_context(source)
                break
            except Missing as lack:
                lacks.append(str(lack))
        else:
            why = "; ".join(lacks)
            if in_ci():
                raise Missing(f"CI needs real Kafka and Redis: {why}")
            addresses = running.enter_context(embedded_servers())
            servers = Servers(*addresses, False, f"the embedded stand-ins, since {why}")
        yield servers


@contextmanager
def _given():
    kafka, redis_url = os.environ.get("ORTS_TEST_KAFKA"), os.environ.get("ORTS_TEST_REDIS")
    if not (kafka and redis_url):
        raise Missing("ORTS_TEST_KAFKA and ORTS_TEST_REDIS are not both set")
    yield Servers(kafka, redis_url, True, "those named by ORTS_TEST_KAFKA and ORTS_TEST_REDIS")


@contextmanager
def _containers():
    import docker
    from testcontainers.community.kafka import KafkaContainer
    from testcontainers.community.redis import RedisContainer

    try:
        with closing(docker.from_env(timeout=5)) as engine:
            engine.ping()
    except (docker.errors.DockerException, OSError):
        raise Missing("no Docker engine answers") from None
    kafka = KafkaContainer().with_kraft()
    kafka.with_env("KAFKA_AUTO_CREATE_TOPICS_ENABLE", "false")
    kafka.with_env("KAFKA_GROUP_MIN_SESSION_TIMEOUT_MS", "1000")
    kafka.with_env("KAFKA_TRANSACTION_STATE_LOG_REPLICATION_FACTOR", "1")
    kafka.with_env("KAFKA_TRANSACTION_STATE_LOG_MIN_ISR", "1")
    with kafka, RedisContainer("redis:7") as redis:
        url = f"redis://{redis.get_container_host_ip()}:{redis.get_exposed_port(redis.port)}/0"
        yield Servers(kafka.get_bootstrap_server(), url, True, "Kafka and Redis in containers")


@contextmanager
def _local(jvm):
    # On busy cores a broker can miss its heartbeats, and would then be fenced by its own controller.
    patient = {"broker.session.timeout.ms": 120_000}
    with (
        tempfile.TemporaryDirectory(prefix="orts-servers-") as folder,
        LocalRedis(Path(folder, "redis")) as redis,
        LocalKafka(Path(folder, "kafka"), patient, jvm=jvm) as kafka,
    ):
        yield Servers(kafka.address, redis.url, True, "Apache Kafka from its Maven jars, and redis-server")
