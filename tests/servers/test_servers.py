import os
import signal
import socket
import subprocess
import sys
import uuid

import pytest
import redis
from aiokafka import AIOKafkaConsumer, AIOKafkaProducer, TopicPartition
from aiokafka.admin import AIOKafkaAdminClient, NewTopic

from orts_worker.cli.embedded import embedded_servers
from orts_worker.messages.errors import Failure
from tests.servers import LocalKafka, LocalRedis, Missing, best_servers, choice, need, wait_for


async def create_topic(address):
    topic = f"test-{uuid.uuid4().hex}"
    admin = AIOKafkaAdminClient(bootstrap_servers=address)
    await admin.start()
    await admin.create_topics([NewTopic(topic, 1, 1)])
    await admin.close()
    return topic


async def send(address, topic, value):
    async with AIOKafkaProducer(bootstrap_servers=address, acks="all") as producer:
        await producer.send_and_wait(topic, value, partition=0)


async def first_record(address, topic):
    async with AIOKafkaConsumer(bootstrap_servers=address, auto_offset_reset="earliest") as consumer:
        consumer.assign([TopicPartition(topic, 0)])
        return (await consumer.getone()).value


def listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@pytest.fixture
def bare_machine(monkeypatch):
    def no_engine():
        raise Missing("no Docker engine answers")
        yield

    monkeypatch.setenv("PATH", "")
    monkeypatch.delenv("ORTS_TEST_KAFKA", raising=False)
    monkeypatch.setattr(choice, "_containers", choice.contextmanager(no_engine))


@pytest.mark.real_servers
async def test_the_shared_servers_answer(servers):
    topic = await create_topic(servers.kafka)
    await send(servers.kafka, topic, b"hello")
    assert await first_record(servers.kafka, topic) == b"hello"
    assert redis.from_url(servers.redis_url).ping()


async def test_a_private_kafka_keeps_its_records_through_a_kill(tmp_path):
    with LocalKafka(tmp_path) as kafka:
        topic = await create_topic(kafka.address)
        await send(kafka.address, topic, b"kept")
        kafka.kill()
        assert not listening(kafka.port)
        kafka.start()
        assert await first_record(kafka.address, topic) == b"kept"


def test_a_private_redis_takes_extra_config_and_restarts(tmp_path):
    with LocalRedis(tmp_path, {"appendonly": "yes"}) as server, redis.from_url(server.url) as client:
        client.set("key", "kept")
        server.restart()
        assert client.get("key") == b"kept"


async def test_a_bare_machine_gets_working_stand_ins(bare_machine, monkeypatch):
    monkeypatch.delenv("CI", raising=False)
    with best_servers() as servers, redis.from_url(servers.redis_url) as client:
        assert not servers.real
        await send(servers.kafka, "events", b"hello")
        assert await first_record(servers.kafka, "events") == b"hello"
        checkpoint = bytes(range(256)) * 1000
        client.register_script("return redis.call('SET', KEYS[1], ARGV[1])")(["key"], [checkpoint])
        assert client.get("key") == checkpoint
    assert not listening(int(servers.kafka.split(":")[1]))


def test_ci_refuses_the_stand_ins(bare_machine, monkeypatch):
    monkeypatch.setenv("CI", "true")
    with pytest.raises(Missing, match="CI needs real"), best_servers():
        pass


@pytest.mark.parametrize("module", ["confluent_kafka", "fakeredis", "lupa"])
def test_a_missing_extra_is_named(bare_machine, monkeypatch, module):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(Failure, match=r"orts-worker\[demo\]"), embedded_servers():
        pass


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_no_server_outlives_its_parent(ending, tmp_path):
    need("redis-server")
    script = (
        "import signal\n"
        "from orts_worker.cli.embedded import embedded_servers\n"
        "signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        "with embedded_servers() as servers:\n"
        "    print(servers.redis_url, flush=True)\n"
        "    input()\n"
    )
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    env = os.environ | {"TMPDIR": str(tmp_path)}
    with subprocess.Popen([sys.executable, "-c", script], text=True, env=env, **pipes) as parent:
        port = redis.connection.parse_url(parent.stdout.readline().strip())["port"]
        assert listening(port)
        parent.send_signal(ending)
        wait_for(lambda: not listening(port))
