"""Kafka's own id for each topic, which alone tells a topic from a later one of the same name.

aiokafka stops at version 5 of the Metadata request, and ids came with version 10 (Kafka 2.8).
"""

from collections.abc import Iterable
from io import BytesIO

from aiokafka import AIOKafkaConsumer
from aiokafka.protocol.api import Request, RequestStruct, Response
from aiokafka.protocol.types import Boolean, CompactArray, CompactString, Int16, Int32, Schema, TaggedFields

_METADATA, _VERSION = 3, 10
NO_ID = bytes(16)
_TEXT = CompactString("utf-8")
_TAGS = ("tags", TaggedFields)


class _Uuid:
    @staticmethod
    def encode(value: bytes) -> bytes:
        return value

    @staticmethod
    def decode(data: BytesIO) -> bytes:
        return data.read(len(NO_ID))


class _Answer(Response):  # type: ignore[misc]
    API_KEY, API_VERSION = _METADATA, _VERSION
    _BROKER = (("id", Int32), ("host", _TEXT), ("port", Int32), ("rack", _TEXT), _TAGS)
    _PARTITION = (
        *(("error", Int16), ("index", Int32), ("leader", Int32), ("epoch", Int32)),
        *((nodes, CompactArray(Int32)) for nodes in ("replicas", "in_sync", "offline")),
        _TAGS,
    )
    _TOPIC = (
        *(("error", Int16), ("name", _TEXT), ("id", _Uuid), ("internal", Boolean)),
        *(("partitions", CompactArray(*_PARTITION)), ("operations", Int32), _TAGS),
    )
    SCHEMA = Schema(
        *(
            ("throttle", Int32),
            ("brokers", CompactArray(*_BROKER)),
            ("cluster", _TEXT),
            ("controller", Int32),
        ),
        *(("topics", CompactArray(*_TOPIC)), ("operations", Int32), _TAGS),
    )


class MetadataQuestion(RequestStruct):  # type: ignore[misc]
    API_KEY, API_VERSION, RESPONSE_TYPE, FLEXIBLE_VERSION = _METADATA, _VERSION, _Answer, True
    SCHEMA = Schema(
        ("topics", CompactArray(("id", _Uuid), ("name", _TEXT), _TAGS)),
        *((flag, Boolean) for flag in ("create", "cluster_operations", "topic_operations")),
        _TAGS,
    )


class _Ask(Request[MetadataQuestion]):  # type: ignore[misc]
    API_KEY = _METADATA

    def __init__(self, topics: Iterable[str]) -> None:
        self._topics = [(NO_ID, topic, dict[int, bytes]()) for topic in topics]

    def build(self, question: type[MetadataQuestion]) -> MetadataQuestion:
        return question(self._topics, False, False, False, {})


async def topic_ids(consumer: AIOKafkaConsumer, topics: Iterable[str]) -> dict[str, str]:
    """A topic that is missing, or whose broker is too old to tell, is left out."""
    client = consumer._client
    try:
        answer = await client.send(client.get_random_node(), _Ask(topics))
    except NotImplementedError:
        return {}
    return {name: id_.hex() for error, name, id_, *_ in answer.topics if not error and id_ != NO_ID}
