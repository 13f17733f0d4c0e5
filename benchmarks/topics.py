"""The benchmarks' side of Kafka: events in, batches and allocations out."""

import uuid
from contextlib import contextmanager
from datetime import datetime

import msgspec
import redis
from confluent_kafka import OFFSET_BEGINNING, Consumer, Producer, TopicPartition
from confluent_kafka.admin import (
    AdminClient,
    AlterConfigOpType,
    ConfigEntry,
    ConfigResource,
    NewTopic,
    OffsetSpec,
)

from benchmarks.records import closing_records, keyed_records
from orts_worker.messages.outputs import ArmCounts, Batches
from tests.servers import best_servers, wait_for


class Decision(msgspec.Struct):
    """The part of an allocation that tells how far its experiment has come."""

    experiment: str
    batches: Batches
    shares: dict[str, float] = {}


class Closed(msgspec.Struct):
    experiment: str
    start: datetime
    arms: dict[str, ArmCounts]


@contextmanager
def real_servers():
    with best_servers(jvm=["-Xms1g", "-Xmx1g"]) as servers:
        if not servers.real:
            raise SystemExit(f"The benchmarks need real Kafka and Redis, and got {servers.description}.")
        print(f"Servers: {servers.description}.", flush=True)
        yield servers


class Namespace:
    """A fresh prefix for topics, groups and keys. Its topics and keys are deleted at the end."""

    def __init__(self, servers):
        self.servers = servers
        self.name = f"bench-{uuid.uuid4().hex[:8]}"
        self.client = {"bootstrap.servers": servers.kafka, "log_level": 2}
        self._admin = AdminClient(self.client)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if topics := [topic for topic in self._topics() if self.name in topic]:
            _await_all(self._admin.delete_topics(topics))
        with redis.from_url(self.servers.redis_url) as store:
            for key in store.scan_iter(f"*{self.name}*", count=1000):
                store.unlink(key)

    def topic(self, kind):
        return f"{self.name}.{kind}"

    def create(self, kind, partitions=1):
        _await_all(self._admin.create_topics([NewTopic(self.topic(kind), partitions)]))
        wait_for(lambda: self.topic(kind) in self._topics())
        return self.topic(kind)

    def stamp_on_arrival(self, kind):
        """Lets the broker's clock say when a message was published, whatever its sender claims."""
        change = AlterConfigOpType.SET
        entry = ConfigEntry("message.timestamp.type", "LogAppendTime", incremental_operation=change)
        topic = ConfigResource("topic", self.topic(kind), incremental_configs=[entry])
        _await_all(self._admin.incremental_alter_configs([topic]))

    @contextmanager
    def reader(self, kind, message_type=None):
        """A function that returns the next (timestamp in seconds, message) pairs, after a short wait."""
        topic = self.topic(kind)
        decode = msgspec.json.Decoder(message_type).decode if message_type else bytes
        with Consumer(
            {**self.client, "group.id": self.topic("reader"), "enable.auto.commit": False}
        ) as consumer:
            partitions = self._topics()[topic].partitions
            consumer.assign([TopicPartition(topic, number, OFFSET_BEGINNING) for number in partitions])
            yield lambda: [
                (r.timestamp()[1] / 1000, decode(r.value())) for r in consumer.consume(100_000, 0.05)
            ]

    def published(self, kind, message_type=None):
        """All that the topic holds now."""
        return list(self.read_through(kind, message_type))

    def read_through(self, kind, message_type=None):
        topic = self.topic(kind)
        latest = {TopicPartition(topic, n): OffsetSpec.latest() for n in self._topics()[topic].partitions}
        left = sum(end.result().offset for end in self._admin.list_offsets(latest).values())
        with self.reader(kind, message_type) as read:
            while left > 0:
                yield from (messages := wait_for(read, what=f"the end of {topic}"))
                left -= len(messages)

    def _topics(self):
        return self._admin.list_topics(timeout=30).topics


class EventTopic:
    """A new topic for one workload."""

    def __init__(self, namespace, workload):
        self.namespace, self.workload = namespace, workload
        self.name = namespace.create("events", workload.partitions)
        batching = {"linger.ms": 5, "batch.size": 1 << 16, "enable.idempotence": True}
        batching["compression.type"] = workload.compression
        self._producer = Producer({**namespace.client, **batching})

    def send(self, records):
        produce = self._producer.produce
        for key, value in records:
            try:
                produce(self.name, value, key)
            except BufferError:
                self.flush()
                produce(self.name, value, key)

    def flush(self):
        self._producer.flush()

    def send_events(self):
        self.send(keyed_records(self.workload))
        self.flush()

    def send_closing_events(self):
        for partition, value in closing_records(self.workload):
            self._producer.produce(self.name, value, b"closing-%d" % partition, partition)
        self.flush()


def _await_all(futures):
    for future in futures.values():
        future.result()
