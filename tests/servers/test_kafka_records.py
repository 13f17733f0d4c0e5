"""No record that Kafka accepts stops a worker, and none that Kafka loses is passed over in silence."""

import asyncio
import json
import struct
import sys

import aiokafka
import pytest
import uvloop
from aiokafka.record.default_records import _DefaultRecordBatchBuilderPy
from confluent_kafka import Producer
from fastcrc import crc32

from orts_worker.connections.consumer import Consumer
from orts_worker.messages.errors import Failure
from orts_worker.stream.clients.kafka import start_producer
from orts_worker.stream.settings import Settings
from tests.plain import HOUR, T0, conversion, exposure
from tests.security.support import EXPERIMENTS
from tests.servers import LocalKafka, wait_for
from tests.stream.deployment import Deployment

pytestmark = pytest.mark.real_servers


def exposures(start, stop):
    return [exposure("checkout", "A", f"u{number}", T0) for number in range(start, stop)]


def counted(deployment):
    deployment.advance(T0 + 4 * HOUR)
    return wait_for(lambda: deployment.batches("checkout").get(T0), 60)["A"][0]


def produce_with_odd_header(deployment, topic, values, codec="none", **record):
    """The Python client refuses such a name, so it is put into the finished batch."""

    class Name(str):
        def encode(self, *_):
            return b"trace-\xff\xfe"

    async def produce():
        options = {"bootstrap_servers": deployment.servers.kafka, "enable_idempotence": False}
        async with aiokafka.AIOKafkaProducer(**options) as producer:
            batch = producer.create_batch()
            number = ["none", "gzip", "snappy", "lz4", "zstd"].index(codec)
            batch._builder = _DefaultRecordBatchBuilderPy(2, number, 0, -1, -1, -1, 1 << 20)
            for value in values:
                headers = [("empty", None), (Name(), b"x"), ("é", b"")]
                batch.append(**{"key": None, "timestamp": None} | record, value=value, headers=headers)
            await (await producer.send_batch(batch, deployment.topic(topic), partition=0))

    asyncio.run(produce())


def test_odd_records_are_counted(servers, tmp_path):
    with Deployment(servers, tmp_path) as deployment:
        deployment.apply(EXPERIMENTS)
        for index, codec in enumerate(["none", "gzip", "snappy", "lz4", "zstd"]):
            values = [json.dumps(event).encode() for event in exposures(10 * index, 10 * index + 10)]
            produce_with_odd_header(deployment, "events", [*values, None, b""], codec)
        produce_with_odd_header(deployment, "allocations", [b"{}"], key=b"\xff")
        producer = Producer({"bootstrap.servers": servers.kafka})
        producer.produce(
            deployment.topic("events"), json.dumps(conversion("tick", "u", T0)), b"\xff", timestamp=1
        )
        assert producer.flush(30) == 0
        worker = deployment.start_worker()
        assert counted(deployment) == 50
        assert worker.get("/experiments/checkout")[0] == 200
        assert "checkout" in deployment.run("doctor").stdout


async def test_other_consumers_are_left_alone_and_another_version_is_refused(monkeypatch):
    assert aiokafka.consumer.fetcher.PartitionRecords.__module__.startswith("aiokafka")
    monkeypatch.setattr(aiokafka, "__version__", "0.15.0")
    with pytest.raises(Failure, match=r"needs aiokafka 0\.14"):
        Consumer()


@pytest.mark.parametrize(("size", "count", "least", "most"), [(10, 200_000, 0, 1.1), (20_000, 600, 2.9, 3.1)])
async def test_a_fetch_grows_with_the_size_of_the_records(servers, tmp_path, size, count, least, most):
    with Deployment(servers, tmp_path, shards=1) as deployment:
        deployment.apply(EXPERIMENTS)
        partition = aiokafka.TopicPartition(deployment.topic("events"), 0)
        producer = Producer({"bootstrap.servers": servers.kafka, "batch.size": 1 << 16})
        for number in range(count):
            producer.produce(partition.topic, b"x" * size, partition=0)
            if number % 50_000 == 0:
                producer.flush()
        producer.flush()
        megabytes = []
        async with Consumer(bootstrap_servers=servers.kafka, packed=True) as consumer:
            consumer.assign([partition])
            consumer.seek(partition, 0)
            while await consumer.position(partition) < count:
                for [own] in (await consumer.getmany(timeout_ms=1000)).values():
                    megabytes.append(sum(len(data) for *_, data in own.batches) / 2**20)
    assert len(megabytes) > 2
    assert least < max(megabytes) < most


@pytest.mark.parametrize("kind", ["consumer", "packed", "producer"])
def test_a_client_gets_metadata_just_after_its_connections_are_lost(servers, kind):
    async def brokers():
        if kind == "producer":
            own = await start_producer(Settings(kafka_brokers=(servers.kafka,)))
            client = own.client
        else:
            own = Consumer(bootstrap_servers=servers.kafka, packed=kind == "packed")
            await own.start()
            client = own._client
        try:
            await client.fetch_all_metadata()
            for connection in client._conns.values():
                connection._writer.transport.abort()
            return (await client.fetch_all_metadata()).brokers()
        finally:
            await own.stop()

    assert len(uvloop.run(brokers())) == 1


# A worker that meets damage in the definitions between a fetch and its decoding.
INTERRUPTED = """
from orts_worker.cli.main import main
from orts_worker.connections.errors import UnreadableBatch
from orts_worker.stream.ingest.forwarder import Forwarder

async def take(*_):
    raise UnreadableBatch(("definitions", 0), range(1), "rust")

Forwarder.take = take
main()
"""


def test_damage_in_another_topic_loses_none_of_the_events_that_were_fetched(servers, tmp_path):
    with Deployment(servers, tmp_path) as deployment:
        deployment.apply(EXPERIMENTS)
        deployment.send(exposures(0, 100))
        worker = deployment.start_worker(wait=False, command=[sys.executable, "-c", INTERRUPTED])
        worker.may_fail = True
        assert worker.process.wait(90) == 1
        assert "rust" in worker.log
        deployment.send(exposures(100, 110))
        deployment.start_worker()
        assert counted(deployment) == 110


# A worker whose commits and writes to the rejected topic never arrive.
STALLED = """
import asyncio
from orts_worker.cli.main import main
from orts_worker.stream.clients.kafka import Sender
from orts_worker.stream.deployment import offsets

async def send(self, records, send=Sender.send):
    sent = await send(self, [record for record in records if not record.topic.endswith(".rejected")])
    if len(sent) < len(records):
        print("stalled", flush=True)
        await asyncio.Event().wait()
    return sent

Sender.send, offsets.commit = send, lambda *_: asyncio.sleep(0)
main()
"""


def test_a_stop_before_the_first_commit_loses_no_rejection(servers, tmp_path):
    with Deployment(servers, tmp_path, shards=1) as deployment:
        deployment.apply(EXPERIMENTS)
        deployment.send([b"junk", *exposures(0, 100)], partition=0)
        worker = deployment.start_worker(command=[sys.executable, "-c", STALLED])
        wait_for(lambda: "stalled" in worker.log)
        assert worker.stop() == 0
        deployment.start_worker()
        assert counted(deployment) == 100
        assert [message["record"] for _, message in deployment.read("rejected")] == ["junk"]


def batch_starts(segment):
    """Where in a segment file each batch begins, by its first offset."""
    starts, at = {}, 0
    while at < len(segment):
        offset, length = struct.unpack_from(">qi", segment, at)
        starts[offset], at = at, at + 12 + length
    return starts


def truncate(kafka, deployment, offset):
    """Lose the events from an offset on, as a leader that was out of sync does."""
    segment = kafka.folder / "data" / f"{deployment.topic('events')}-0" / f"{0:020}.log"
    kafka.stop()
    data = segment.read_bytes()
    segment.write_bytes(data[: batch_starts(data)[offset]])
    for index in segment.parent.glob("*index"):
        index.unlink()
    kafka.start()
    # An idempotent producer would notice the loss itself, and give up.
    deployment._producer = Producer({"bootstrap.servers": kafka.address, "linger.ms": 200, "log_level": 0})
    return segment


UNCOMMITTED = """
import asyncio
from orts_worker.cli.main import main
from orts_worker.stream.deployment import offsets

offsets.commit = lambda *_: asyncio.sleep(0)
main()
"""


@pytest.mark.long
def test_events_count_that_take_the_offsets_of_lost_ones_which_were_never_committed(servers, tmp_path):
    with (
        LocalKafka(tmp_path / "kafka", {"broker.session.timeout.ms": 20_000}) as kafka,
        Deployment(servers._replace(kafka=kafka.address), tmp_path, shards=1) as deployment,
    ):
        deployment.apply(EXPERIMENTS)
        for start, options in (0, {}), (100, {"command": [sys.executable, "-c", UNCOMMITTED]}):
            deployment.send(exposures(start, start + 100))
            worker = deployment.start_worker(**options)
            wait_for(lambda worker=worker: worker.metric('orts_events_total{outcome="accepted"}') == 100)
            assert worker.stop() == 0
        truncate(kafka, deployment, 100)
        deployment.send(exposures(200, 330))
        deployment.start_worker()
        assert counted(deployment) == 330


@pytest.mark.long
def test_a_truncated_partition_and_a_damaged_batch(servers, tmp_path):
    with (
        LocalKafka(tmp_path / "kafka", {"broker.session.timeout.ms": 20_000}) as kafka,
        Deployment(servers._replace(kafka=kafka.address), tmp_path, shards=1) as deployment,
    ):

        def refusal():
            worker = deployment.start_worker(wait=False)
            worker.may_fail = True
            assert worker.process.wait(90) == 1
            assert "Traceback" not in worker.log
            return worker.log

        deployment.apply(EXPERIMENTS)
        deployment.send(exposures(0, 100))
        deployment.send(exposures(100, 200))
        worker = deployment.start_worker()
        wait_for(lambda: worker.metric('orts_events_total{outcome="accepted"}') == 200)
        assert worker.stop() == 0

        segment = truncate(kafka, deployment, 100)
        # The damage lies in a backlog, and beyond the first fetch.
        deployment.send([each | {"padding": "x" * 12_000} for each in exposures(200, 320)])
        for start, stop in (320, 330), (330, 340), (340, 345), (345, 6_350):
            deployment.send(exposures(start, stop))
        assert "was truncated to offset 100, after it was read up to 200" in refusal()
        assert "truncated to offset 100" in deployment.run("recover", "--yes").stdout

        with segment.open("r+b") as file:
            starts = batch_starts(file.read())
            file.seek(starts[230] - 5)
            file.write(b"rust")
            # This one claims to be compressed, under a checksum that fits.
            file.seek(starts[240] + 23)
            checked = b"\0\1" + file.read(starts[245] - starts[240] - 23)
            file.seek(starts[240] + 17)
            file.write(crc32.iscsi(checked).to_bytes(4) + checked)
        first = max(offset for offset in starts if offset < 230)
        assert f"offsets {first} to 229 of" in refusal()
        assert "will be skipped" in deployment.run("recover", "--yes").stdout
        assert "offsets 240 to 244 of" in refusal()
        assert "will be skipped" in deployment.run("recover", "--yes").stdout

        # An ordinary change of leader is no loss.
        worker = deployment.start_worker()
        wait_for(lambda: worker.metric('orts_events_total{outcome="accepted"}') == 6_005)
        kafka.restart()
        assert counted(deployment) == 6_350 - (230 - first) - 5
