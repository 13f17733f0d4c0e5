"""What the workers tell commands about their reading: which topics, in which formats, and with what success.

It is kept in Redis, outside the shards' state. Losing it loses no count.
"""

import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Self

import msgspec
from msgspec import Struct
from redis.asyncio import Redis

from orts_worker.messages.errors import InvalidInput
from orts_worker.messages.formats import Decoder, decoders_for
from orts_worker.messages.formats.mapping import PRESETS
from orts_worker.messages.formats.setting import mapping_files
from orts_worker.stream.settings import Settings

_INTAKE_SECONDS = 24 * 3600


class Format(Struct, frozen=True):
    """How one event topic is read.

    A preset's name, or a mapping file's name and content, since a command may run on another machine.
    """

    name: str
    mapping: bytes | None = None


class Subscription(Struct, frozen=True):
    """The event topics with their formats. The registry's URL can hold a password, so it is left out."""

    formats: dict[str, Format]
    uses_registry: bool

    @classmethod
    def of(cls, settings: Settings) -> Self:
        # This names the fault in a mapping file that cannot be used.
        decoders_for(settings.event_format, settings.sources)
        presets = {file: name for name, file in PRESETS.items()}
        formats = {
            topic: Format(presets[file]) if file in presets else Format(file.name, file.read_bytes())
            for topic, file in mapping_files(settings.event_format, settings.sources).items()
        }
        return cls(formats, bool(settings.schema_registry_url))

    def decoders(self, registry_url: str | None) -> dict[str, Decoder]:
        if self.uses_registry and not registry_url:
            raise InvalidInput("the workers use a schema registry; set ORTS_SCHEMA_REGISTRY_URL as they do")
        with tempfile.TemporaryDirectory() as folder:
            entries: list[str] = []
            for topic, format_ in self.formats.items():
                name = format_.name
                if format_.mapping is not None:
                    name = f"{folder}/{len(entries)}.yaml"
                    Path(name).write_bytes(format_.mapping)
                entries.append(f"{topic}={name}")
            return decoders_for(",".join(entries), list(self.formats), registry_url)


class Intake(Struct, kw_only=True):
    """What one worker made of a topic's recent records, as of its latest rejection there."""

    topic: str
    time: int
    records: int
    rejected: int
    # The commonest causes of rejection.
    causes: dict[str, int]
    # A preset that would read the records, if most are rejected.
    preset: str | None = None


async def store_subscription(redis: Redis, name: str, subscription: Subscription) -> None:
    await redis.set(f"{name}:subscription", msgspec.msgpack.encode(subscription))


async def stored_subscription(redis: Redis, name: str) -> Subscription | None:
    """Return the subscription that a worker stored last."""
    stored = await redis.get(f"{name}:subscription")
    return msgspec.msgpack.decode(stored, type=Subscription) if isinstance(stored, bytes) else None


async def store_intake(redis: Redis, name: str, intake: Intake) -> None:
    await redis.set(f"{name}:intake:{intake.topic}", msgspec.msgpack.encode(intake), ex=_INTAKE_SECONDS)


async def stored_intakes(redis: Redis, name: str, topics: Iterable[str]) -> list[Intake]:
    """Return the intakes of those topics that had a rejection in the last day."""
    stored = [await redis.get(f"{name}:intake:{topic}") for topic in topics]
    return [msgspec.msgpack.decode(each, type=Intake) for each in stored if isinstance(each, bytes)]
