"""Where a deployment lives, and how its workers behave."""

import re
from dataclasses import dataclass
from typing import Annotated

from orts_worker.connections.access import Access
from orts_worker.connections.fields import SECRET_URL, Name, Password, Secret, Spelling, setting, split_list
from orts_worker.messages.errors import InvalidInput
from orts_worker.messages.times import DAY, HOUR, SECOND, format_duration, parse_duration

MOST_SHARDS = 1024


def _up_to(most: int) -> Spelling:
    def read(text: str) -> int:
        if not (re.fullmatch(r"\d{1,18}", text) and 1 <= int(text) <= most):
            raise InvalidInput(f"give a whole number from 1 to {most}, not {text!r}")
        return int(text)

    return Spelling("N", read)


def _duration(text: str) -> int:
    if not (duration := parse_duration(text)):
        raise InvalidInput("give a duration that is longer than 0s")
    return duration


_Duration = Annotated[int, Spelling("DURATION", _duration, format_duration)]


class _Prefixed:
    """The name of one of the deployment's topics or groups, which starts with its own name."""

    def __init__(self, suffix: str) -> None:
        self._suffix = suffix

    def __get__(self, settings: Access, _: type) -> str:
        return f"{settings.name}.{self._suffix}"


@dataclass(frozen=True, kw_only=True, repr=False)
class Settings(Access):
    """Every setting of a deployment, beside those of `Access`. Durations are in microseconds."""

    event_topics: Annotated[tuple[str, ...], Spelling("A,B", split_list)] = setting(
        "The topics that carry events. By default, <name>.events.", ()
    )
    event_format: Annotated[str, Spelling("FORMAT")] = setting(
        "native, segment, posthog, a mapping file, or TOPIC=FORMAT,...", "native"
    )
    schema_registry_url: Annotated[Secret | None, SECRET_URL] = setting("For Avro and JSON Schema events.")
    shards: Annotated[int, _up_to(MOST_SHARDS)] = setting("The partitions of a new shard log.", 8)
    replicas: Annotated[int | None, _up_to(100)] = setting("Of a new topic: 3, or all brokers if fewer.")
    log_retention: _Duration = setting("How long a new shard log keeps its records.", 30 * DAY)
    http: Annotated[str, Spelling("HOST:PORT")] = setting(
        "Where to listen.", "127.0.0.1:9464", commands="run serve"
    )
    idle: _Duration = setting("How long time waits for a silent partition.", 60 * SECOND, commands="run")
    outage: _Duration = setting("The same for a whole topic.", 24 * HOUR, commands="run")
    session_timeout: _Duration = setting("How soon a dead worker is replaced.", 6 * SECOND, commands="run")
    serve_token: Password = setting("The bearer token of OFREP's callers.", commands="serve")
    serve_topic: Name = setting("The event topic that gets the exposures.", commands="serve")

    definitions_topic = _Prefixed("definitions")
    log_topic = _Prefixed("shard-log")
    batches_topic = _Prefixed("batches")
    history_topic = _Prefixed("history")
    rejected_topic = _Prefixed("rejected")
    ingest_group = _Prefixed("ingest")
    shards_group = _Prefixed("shards")

    def __post_init__(self) -> None:
        super().__post_init__()
        for topic in (self.definitions_topic, *self.sources):
            if not re.fullmatch(r"[A-Za-z0-9._-]{1,249}", topic):
                raise InvalidInput(f"{topic!r} cannot name a topic: use letters, digits, '.', '_' and '-'")
        own = {self.definitions_topic, self.log_topic, self.allocations_topic, self.batches_topic}
        if clash := (own | {self.rejected_topic, self.history_topic}).intersection(self.sources):
            raise InvalidInput(f"{clash.pop()} is the worker's own topic and cannot be an event topic")
        if self.serve_topic not in (None, *self.sources):
            raise InvalidInput(f"{self.serve_topic} is not an event topic, so it cannot get the exposures")
        if not re.fullmatch(r".*:\d{1,5}", self.http) or self.http_address[1] > 65535:
            raise InvalidInput(f"give the HTTP address as host:port, not {self.http!r}")

    @property
    def sources(self) -> tuple[str, ...]:
        """The event topics."""
        return tuple(dict.fromkeys(self.event_topics)) or (f"{self.name}.events",)

    @property
    def http_address(self) -> tuple[str, int]:
        host, _, port = self.http.rpartition(":")
        return host.strip("[]"), int(port)
