"""An allocations topic of a test's own."""

from datetime import UTC, datetime
from uuid import uuid4

import msgspec
from confluent_kafka import Producer
from confluent_kafka.admin import AdminClient, NewTopic

from orts_worker.client import Subscriber
from orts_worker.messages.outputs import Allocation


def message(experiment, version, **shares):
    shares = shares or {"a": 0.5, "b": 0.5}
    now = datetime.now(UTC)
    return msgspec.json.encode(Allocation(experiment=experiment, version=version, time=now, shares=shares))


class Topic:
    def __init__(self, brokers):
        self.brokers = brokers
        self.prefix = f"client-{uuid4().hex[:8]}"
        self.name = f"{self.prefix}.allocations"
        self.admin = AdminClient({"bootstrap.servers": brokers})

    def create(self):
        topic = NewTopic(self.name, 2, config={"cleanup.policy": "compact"})
        self.admin.create_topics([topic])[self.name].result()
        return self

    def delete(self):
        self.admin.delete_topics([self.name])[self.name].result()

    def send(self, *records):
        producer = Producer({"bootstrap.servers": self.brokers, "enable.idempotence": True, "linger.ms": 0})
        for key, value in records:
            producer.produce(self.name, value, key)
        assert producer.flush(30) == 0

    def publish(self, experiment, version, **shares):
        self.send((experiment, message(experiment, version, **shares)))

    def subscriber(self, brokers=None, **options):
        return Subscriber(brokers or self.brokers, name=self.prefix, **options)
