"""A deployment of its own for each test, driven as users drive it."""

import json
import os
import re
import signal
import subprocess
import sys
import urllib.error
import urllib.request
import uuid
from contextlib import ExitStack, suppress
from datetime import datetime

import yaml
from confluent_kafka import OFFSET_BEGINNING, Consumer, KafkaException, Producer, TopicPartition
from confluent_kafka.admin import AdminClient, NewTopic

from tests.plain import conversion
from tests.servers import free_port, tethered, wait_for

COMMAND = [sys.executable, "-m", "orts_worker"]


class Worker:
    def __init__(self, deployment, environment, command):
        self.address = f"127.0.0.1:{free_port()}"
        self.log_file = deployment.folder / f"worker-{len(deployment.workers)}.log"
        environment = deployment.environment | {"ORTS_HTTP": self.address} | environment
        self.process = deployment.stack.enter_context(tethered([*command, "run"], self.log_file, environment))
        # Set this where a test means the worker to fail.
        self.may_fail = False

    @property
    def log(self):
        return self.log_file.read_text()

    def get(self, path):
        """The status and the body, or (None, "") while nothing listens."""
        try:
            with urllib.request.urlopen(f"http://{self.address}{path}", timeout=20) as response:
                return response.status, response.read().decode()
        except urllib.error.HTTPError as error:
            return error.code, error.read().decode()
        except OSError:
            return None, ""

    def ready(self):
        assert self.process.poll() is None, self.log
        return self.get("/readyz")[0] == 200

    def metric(self, series):
        found = re.search(rf"^{re.escape(series)} (\S+)$", self.get("/metrics")[1], re.MULTILINE)
        return float(found[1]) if found else None

    def stop(self):
        self.process.terminate()
        return self.process.wait(30)

    def kill(self):
        self.process.kill()
        self.process.wait()


class Deployment:
    """`settings` are ORTS_ variables, in lower case and without the prefix."""

    def __init__(self, servers, folder, **settings):
        self.servers, self.folder, self.workers = servers, folder, []
        self.name = settings.get("name") or f"test-{uuid.uuid4().hex[:10]}"
        self.environment = {name: value for name, value in os.environ.items() if not name.startswith("ORTS_")}
        # pytest-xdist sets it, and commands would wrap their output to fit.
        self.environment.pop("COLUMNS", None)
        self.configure(name=self.name, kafka_brokers=servers.kafka, redis_url=servers.redis_url)
        self.configure(**{"shards": 2, "idle": "1s", "session_timeout": "6s"} | settings)
        self.stack = ExitStack()
        self._kafka = {"bootstrap.servers": servers.kafka, "log_level": 0}
        self._producer = Producer(
            self._kafka | {"enable.idempotence": True, "queue.buffering.max.messages": 0}
        )
        self._readers = {}
        if not servers.real:
            # The embedded broker creates the topics that a client names, and no others.
            for topic in (
                "definitions",
                "shard-log",
                "allocations",
                "batches",
                "rejected",
                "history",
                "events",
            ):
                self._producer.list_topics(self.topic(topic), timeout=5)

    def __enter__(self):
        return self

    def __exit__(self, failure, *_):
        exits = [worker.process.poll() for worker in self.workers]
        for worker in self.workers:
            if worker.process.poll() is None:
                worker.kill()
        self.stack.close()
        for worker, status in zip(self.workers, exits, strict=True):
            print(f"--- {worker.log_file.name}, exit status {status}\n{worker.log[-4000:]}")
            if failure is None and not worker.may_fail:
                assert status in (None, 0, -signal.SIGKILL)
                assert not re.search(r'Traceback|\bERROR\b|"level": ?"error"', worker.log)

    def configure(self, **settings):
        self.environment |= {f"ORTS_{name.upper()}": str(value) for name, value in settings.items()}

    def topic(self, suffix):
        return f"{self.name}.{suffix}"

    def event_topics(self, **partitions):
        """Create these topics, and have the workers read them."""
        self.configure(event_topics=",".join(map(self.topic, partitions)))
        admin = AdminClient(self._kafka)
        if self.servers.real:
            for created in admin.create_topics(
                [NewTopic(self.topic(t), n, 1) for t, n in partitions.items()]
            ).values():
                created.result(30)
        for topic in partitions:
            self.partitions(topic)

    def has_topic(self, topic):
        return self.topic(topic) in self._producer.list_topics(timeout=30).topics

    def partitions(self, topic):
        name = self.topic(topic)
        return wait_for(lambda: len(self._producer.list_topics(name, timeout=30).topics[name].partitions), 60)

    def start_worker(self, *, wait=True, command=COMMAND, **environment):
        worker = Worker(self, environment, command)
        self.workers.append(worker)
        if wait:
            wait_for(worker.ready, 90)
        return worker

    def run(self, *arguments, status=0, text=True, **options):
        options.setdefault("input", "" if text else b"")
        command = [*COMMAND, *map(str, arguments)]
        done = subprocess.run(
            command, env=self.environment, capture_output=True, text=text, timeout=180, **options
        )
        assert done.returncode == status, done.stderr
        return done

    def apply(self, experiments, *arguments, status=0):
        file = self.folder / "experiments.yaml"
        file.write_text(yaml.safe_dump({"experiments": experiments}, sort_keys=False))
        return self.run("apply", file, *arguments, status=status)

    def status(self, key):
        return json.loads(self.run("status", key, "--json").stdout)

    def send(self, messages, topic="events", *, partition=-1, keys=None):
        """Unkeyed messages are dealt out evenly, so that no partition is left behind in time."""
        count = self.partitions(topic)
        for index, message in enumerate(messages):
            value = message if message is None or isinstance(message, bytes) else json.dumps(message)
            where = index % count if keys is None and partition < 0 else partition
            self._producer.produce(self.topic(topic), value, keys and keys(message), where)
        assert self._producer.flush(120) == 0

    def advance(self, time, topics=("events",)):
        """Bring event time to `time`, with events of a goal that nobody has declared."""
        for topic in topics:
            self.send([conversion("tick", "nobody", time)] * 100 * self.partitions(topic), topic)

    def read(self, topic):
        """Every (key, message) of one of the worker's topics so far."""
        name = self.topic(topic)
        if topic not in self._readers:
            options = {"group.id": "unused", "enable.auto.commit": False, "fetch.wait.max.ms": 20}
            # After a clean stop of the broker the client knows no leader, and would not soon ask again.
            options["topic.metadata.refresh.interval.ms"] = 1_000
            consumer = self.stack.enter_context(Consumer(self._kafka | options))
            consumer.assign(
                [TopicPartition(name, p, OFFSET_BEGINNING) for p in range(self.partitions(topic))]
            )
            self._readers[topic] = consumer, []
        consumer, held = self._readers[topic]
        end = sum(self._end_offset(consumer, partition) for partition in consumer.assignment())

        def caught_up():
            for record in consumer.consume(10_000, 0.02):
                if not record.error():
                    held.append(
                        (
                            record.key() and record.key().decode(),
                            record.value() and json.loads(record.value()),
                        )
                    )
            return len(held) >= end

        wait_for(caught_up, 60)
        return list(held)

    def forget_readers(self):
        """Have `read` start afresh. A client that has outlived its broker may never find a leader again."""
        for consumer, _ in self._readers.values():
            consumer.close()
        self._readers.clear()

    def length(self, topic):
        with Consumer(self._kafka | {"group.id": "unused"}) as consumer:
            partitions = range(self.partitions(topic))
            return sum(self._end_offset(consumer, TopicPartition(self.topic(topic), p)) for p in partitions)

    def allocations(self, key):
        return [message for name, message in self.read("allocations") if name == key]

    def batches(self, key):
        """{start in ms: {arm: (exposures, conversions)}} at the highest revision. Repeats must agree."""
        revisions = {}
        for name, batch in self.read("batches"):
            if name == key:
                cells = {arm: (cell["exposures"], cell["conversions"]) for arm, cell in batch["arms"].items()}
                start = round(datetime.fromisoformat(batch["start"]).timestamp() * 1000)
                assert revisions.setdefault(start, {}).setdefault(batch["revision"], cells) == cells
        return {start: own[max(own)] for start, own in revisions.items()}

    @staticmethod
    def _end_offset(consumer, partition):
        def watermarks():
            # After a broker's restart the client's metadata is stale for a moment.
            with suppress(KafkaException):
                return consumer.get_watermark_offsets(partition, timeout=30)

        return wait_for(watermarks, 120)[1]
