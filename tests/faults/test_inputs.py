"""What event topics do in real life."""

import json
import time

import pytest
from confluent_kafka import Consumer, Producer, TopicPartition
from confluent_kafka.admin import AdminClient, NewPartitions

from orts_worker.engine.log.pieces import Assembly
from orts_worker.engine.log.records import Chunk, Piece, decode_record
from tests.plain import HOUR, MINUTE, T0, conversion, exposure, plain_join, untidy_stream
from tests.servers import wait_for

pytestmark = pytest.mark.real_servers

ARMS = ["A", "B"]
CHECKOUT = {"checkout": {"arms": ARMS, "goal": "purchase", "window": "1h", "grace": "30m"}}
YEAR = 365 * 24 * HOUR


def stream(size=6_000, hours=8):
    return untidy_stream(size, ["checkout"], ARMS, "purchase", hours, window=HOUR)


def assert_all_counted(deployment, events):
    deployment.run("close", "checkout", "--yes")
    assert deployment.batches("checkout") == plain_join(events, "checkout", ARMS, "purchase", HOUR, HOUR)
    assert deployment.status("checkout")["events"]["late_exposures"] == 0


def outlast_idle(deployment):
    """Until the workers have reported on their partitions for well over `idle`."""
    ends = deployment.length("shard-log")
    wait_for(lambda: deployment.length("shard-log") > ends + 2 * 12)


def test_every_codec_and_only_committed_transactions(deployment):
    deployment.event_topics(events=1)
    deployment.apply(CHECKOUT)
    events, topic = stream(), deployment.topic("events")
    for index, codec in enumerate(["lz4", "zstd", "snappy", "gzip"]):
        options = {
            "compression.type": codec,
            "transactional.id": f"{deployment.name}-{codec}",
            "log_level": 0,
        }
        producer = Producer({"bootstrap.servers": deployment.servers.kafka} | options)
        producer.init_transactions(60)
        phantoms = [exposure("checkout", "A", f"phantom-{codec}-{n}", T0 + 7 * HOUR) for n in range(50)]
        own = events[index * 1500 : (index + 1) * 1500]
        for messages, end in ((own, producer.commit_transaction), (phantoms, producer.abort_transaction)):
            producer.begin_transaction()
            for message in messages:
                producer.produce(topic, json.dumps(message))
            producer.flush()
            end(60)
    deployment.start_worker()
    assert_all_counted(deployment, events)


def test_a_partition_behind_an_open_transaction_is_not_idle(deployment):
    deployment.event_topics(events=2)
    deployment.apply(CHECKOUT)
    options = {
        "bootstrap.servers": deployment.servers.kafka,
        "transactional.id": deployment.name,
        "log_level": 0,
    }
    producer, events = Producer(options | {"transaction.timeout.ms": 300_000}), stream()
    producer.init_transactions(60)
    producer.begin_transaction()
    for event in events[::2]:
        producer.produce(deployment.topic("events"), json.dumps(event), partition=1)
    producer.flush()
    deployment.start_worker()
    deployment.send(events[1::2], partition=0)
    outlast_idle(deployment)
    assert deployment.batches("checkout") == {}

    producer.commit_transaction(60)
    assert_all_counted(deployment, events)


def test_a_topic_that_gains_partitions_and_one_that_stays_empty(deployment):
    deployment.event_topics(events=2)
    deployment.apply(CHECKOUT)
    deployment.start_worker()
    events, topic = stream(), deployment.topic("events")
    deployment.send(events[:4000], partition=0)
    wait_for(lambda: deployment.batches("checkout"), 60)

    admin = AdminClient({"bootstrap.servers": deployment.servers.kafka})
    admin.create_partitions([NewPartitions(topic, 3)])[topic].result(30)
    wait_for(lambda: deployment.partitions("events") == 3)
    deployment.send(events[4000:], partition=2)
    assert_all_counted(deployment, events)


def test_a_partition_hours_behind_then_silence_then_the_backlog(deployment):
    deployment.event_topics(events=2)
    deployment.apply(CHECKOUT)
    events = stream()
    fast, slow = events[::2], events[1::2]
    deployment.send(fast[:2500], partition=0)
    deployment.send(slow[:500], partition=1)
    deployment.start_worker()
    outlast_idle(deployment)
    assert deployment.batches("checkout") == {}

    deployment.send(fast[2500:], partition=0)
    deployment.send(slow[500:], partition=1)
    assert_all_counted(deployment, events)


def test_a_silent_conversions_topic_holds_closing_but_not_the_shares(deployment):
    deployment.event_topics(exposures=2, conversions=2)
    deployment.apply(CHECKOUT)
    events = stream()
    exposures, conversions = ([e for e in events if e["type"] == kind] for kind in ("exposure", "conversion"))
    early = sum(event["time"] < T0 + 100 * MINUTE for event in conversions)
    deployment.send(conversions[:early], "conversions")
    deployment.start_worker()
    for start in range(0, len(exposures), 2000):
        deployment.send(exposures[start : start + 2000], "exposures")
        outlast_idle(deployment)
    assert deployment.batches("checkout") == {}
    assert deployment.status("checkout")["provisional"]

    deployment.send(conversions[early:], "conversions")
    assert_all_counted(deployment, events)


def test_one_wild_time_in_a_hundred_changes_nothing(deployment):
    deployment.event_topics(events=2)
    deployment.apply(CHECKOUT)
    deployment.start_worker()
    events, now = stream(), int(time.time() * 1000)
    # The last is no reason to reject an event, but would close every batch if it were believed.
    wild_times = ["1970-01-01T00:00:05Z", now + 30 * YEAR, now]
    for index in range(60):
        wild = conversion("purchase", "stranger", wild_times[index % 3])
        deployment.send([*events[index * 100 : index * 100 + 99], wild, events[index * 100 + 99]])
    assert_all_counted(deployment, events)
    assert len(deployment.read("rejected")) == 40


def test_a_flood_of_bad_records_fills_neither_the_log_nor_the_metrics(deployment):
    deployment.event_topics(events=1)
    deployment.apply(CHECKOUT)
    worker = deployment.start_worker()
    deployment.run("close", "checkout", "--yes")
    log_lines, series = worker.log.count("\n"), worker.get("/metrics")[1].count("\n")
    deployment.send([exposure("checkout", f"arm-{n}", "u", T0) for n in range(10_000)])
    deployment.send([exposure(f"experiment-{n}", "A", "u", T0) for n in range(10_000)])
    deployment.send([b"[" * 900_000, b"x" * 900_000, None])
    deployment.run("close", "checkout", "--yes")

    rejected = [message for _, message in deployment.read("rejected")]
    assert len(rejected) == 10_003
    assert max(len(message["record"]) for message in rejected) <= 2000
    assert worker.log.count("\n") <= log_lines + 2
    assert worker.get("/metrics")[1].count("\n") <= series + 50


def test_in_a_catch_up_a_thin_partition_waits_for_a_thick_one(deployment):
    deployment.configure(shards=1)
    deployment.event_topics(events=2)
    for partition, count in enumerate([4_000, 20_000]):
        times = (T0 + n * 48 * HOUR // count for n in range(count))
        deployment.send([conversion("other", "x" * 900, time) for time in times], partition=partition)
    deployment.apply(CHECKOUT)
    deployment.start_worker()
    deployment.run("close", "checkout", "--yes")

    with Consumer({"bootstrap.servers": deployment.servers.kafka, "group.id": "unused"}) as consumer:
        consumer.assign([TopicPartition(deployment.topic("shard-log"), 0, 0)])
        log = [
            decode_record(record.value()) for record in consumer.consume(deployment.length("shard-log"), 30)
        ]
    log = [Assembly({}).add(record, 0) if isinstance(record, Piece) else record for record in log]
    read = [[report.end for report in record.reports] for record in log if isinstance(record, Chunk)]
    # Left alone, the thin one would end while the thick one had read a fifth.
    assert next(thick for thin, thick in read if thin == 4_000) > 12_000
