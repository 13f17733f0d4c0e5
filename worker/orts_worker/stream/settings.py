"""Where a deployment lives, and how its workers behave."""

import re
from dataclasses import dataclass
from typing import Any

from orts_worker.messages.errors import InvalidInput
from orts_worker.messages.secret import Secret
from orts_worker.messages.times import DAY, HOUR, SECOND
from orts_worker.stream.access import Access

_TOPIC_NAME = re.compile(r"[A-Za-z0-9._-]{1,249}")
_ADDRESS = re.compile(r"(\[[0-9A-Fa-f:.]+\]|([\w-]{1,63}\.)*[\w-]{1,63}\.?)(:(?P<port>\d{1,5}))?")
_MOST_SHARDS = 1024
_MOST_REPLICAS = 100


def _is_address(text: str) -> bool:
    found = _ADDRESS.fullmatch(text)
    return bool(found and 0 < int(found["port"] or 1) <= 65535)


@dataclass(frozen=True, kw_only=True, repr=False)
class Settings(Access):
    """Durations are in microseconds."""

    kafka_brokers: tuple[str, ...] = ("localhost:9092",)
    name: str = "orts"
    event_topics: tuple[str, ...] = ()
    event_format: str = "native"
    schema_registry_url: Secret | None = None
    http: str = "127.0.0.1:9464"
    idle: int = 60 * SECOND
    outage: int = 24 * HOUR
    shards: int = 8
    replicas: int | None = None
    log_retention: int = 30 * DAY
    session_timeout: int = 10 * SECOND

    def __post_init__(self) -> None:
        super().__post_init__()
        for topic in (self.definitions_topic, *self.sources):
            if not _TOPIC_NAME.fullmatch(topic):
                raise InvalidInput(f"{topic!r} cannot name a topic: use letters, digits, '.', '_' and '-'")
        own = {self.definitions_topic, self.log_topic, self.allocations_topic, self.batches_topic}
        if clash := (own | {self.rejected_topic}).intersection(self.sources):
            raise InvalidInput(f"{clash.pop()} is the worker's own topic and cannot be an event topic")
        if not self.kafka_brokers or not all(map(_is_address, self.kafka_brokers)):
            raise InvalidInput("give the Kafka brokers as host:port, separated by commas")
        if not all(map(_is_address, self.redis_sentinels)):
            raise InvalidInput("give the sentinels as host:port, separated by commas")
        if not re.fullmatch(r".*:\d{1,5}", self.http) or self.http_address[1] > 65535:
            raise InvalidInput(f"give the HTTP address as host:port, not {self.http!r}")
        if not 1 <= self.shards <= _MOST_SHARDS:
            raise InvalidInput(f"the number of shards must be from 1 to {_MOST_SHARDS}")
        if self.replicas is not None and not 1 <= self.replicas <= _MOST_REPLICAS:
            raise InvalidInput(f"the number of replicas must be from 1 to {_MOST_REPLICAS}")
        if min(self.idle, self.outage, self.log_retention, self.session_timeout) <= 0:
            raise InvalidInput("idle, outage, log retention and session timeout must be longer than 0s")

    @property
    def sources(self) -> tuple[str, ...]:
        """The event topics."""
        return tuple(dict.fromkeys(self.event_topics)) or (f"{self.name}.events",)

    @property
    def definitions_topic(self) -> str:
        return f"{self.name}.definitions"

    @property
    def log_topic(self) -> str:
        return f"{self.name}.shard-log"

    @property
    def allocations_topic(self) -> str:
        return f"{self.name}.allocations"

    @property
    def batches_topic(self) -> str:
        return f"{self.name}.batches"

    @property
    def rejected_topic(self) -> str:
        return f"{self.name}.rejected"

    @property
    def ingest_group(self) -> str:
        return f"{self.name}.ingest"

    @property
    def shards_group(self) -> str:
        return f"{self.name}.shards"

    @property
    def http_address(self) -> tuple[str, int]:
        host, _, port = self.http.rpartition(":")
        return host.strip("[]"), int(port)

    def kafka_options(self) -> dict[str, Any]:
        """What every Kafka client is made with."""
        # Imported here, to keep --help quick.
        from orts_worker.stream.clients.security import security_options

        where = {"bootstrap_servers": list(self.kafka_brokers), "client_id": f"{self.name}-worker"}
        return where | security_options(self)
