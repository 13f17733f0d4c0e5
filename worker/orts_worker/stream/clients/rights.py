"""What Kafka must allow. It is asked at the start, since a right may be first used days later."""

from collections.abc import Iterable, Mapping, Sequence

from aiokafka.admin import AIOKafkaAdminClient
from aiokafka.errors import GroupAuthorizationFailedError, TopicAuthorizationFailedError
from aiokafka.protocol.api import Request
from aiokafka.protocol.group import HeartbeatRequest

from orts_worker.connections.kafka_requests import NO_ID, MetadataQuestion
from orts_worker.messages.errors import Failure
from orts_worker.stream.settings import Settings

# Each operation's bit among a topic's authorized operations.
_BITS = {"Read": 3, "Write": 4, "Describe": 8, "DescribeConfigs": 10}


class _AskOperations(Request[MetadataQuestion]):  # type: ignore[misc]
    API_KEY = MetadataQuestion.API_KEY

    def __init__(self, topics: Iterable[str]) -> None:
        self._topics = topics

    def build(self, question: type[MetadataQuestion]) -> MetadataQuestion:
        return question([(NO_ID, topic, {}) for topic in self._topics], False, False, True, {})


def worker_rights(settings: Settings) -> dict[str, list[str]]:
    own = (settings.definitions_topic, settings.log_topic, settings.allocations_topic)
    return {
        **{topic: ["Read", "Write", "DescribeConfigs"] for topic in own},
        settings.batches_topic: ["Write", "DescribeConfigs"],
        settings.history_topic: ["Write", "DescribeConfigs"],
        settings.rejected_topic: ["Write"],
        **{topic: ["Read"] for topic in settings.sources},
    }


async def check_rights(
    admin: AIOKafkaAdminClient,
    settings: Settings,
    topics: Mapping[str, list[str]],
    groups: Sequence[str] = (),
) -> None:
    """Raise if we lack a right. Of a topic that does not exist yet, Kafka only tells if we could see it."""
    try:
        described = (await admin._send_request(_AskOperations(topics))).topics
    except NotImplementedError:
        # Older than Kafka 2.8. A missing right then shows when it is first used.
        described = []
    lacking: dict[str, list[str]] = {}
    for error, topic, *_, allowed, _ in sorted(described, key=lambda answer: answer[1]):
        if error == TopicAuthorizationFailedError.errno:
            needed = topics[topic]
        else:
            # A broker that does not tell gives no positive number.
            needed = [right for right in topics[topic] if allowed > 0 and not allowed >> _BITS[right] & 1]
        if needed:
            lacking.setdefault("+".join(needed), []).append(f"topic {topic}")
    for group in groups:
        # A heartbeat of no member does nothing, and any broker checks the right to it first.
        answer = await admin._send_request(HeartbeatRequest(group, -1, "nobody"))
        if answer.error_code == GroupAuthorizationFailedError.errno:
            lacking.setdefault("Read", []).append(f"group {group}")
    if lacking:
        raise _denied(settings, "; ".join(f"{rights} on {', '.join(on)}" for rights, on in lacking.items()))


def refusal_in(error: BaseException | None, settings: Settings) -> Failure | None:
    """The plain account of an error that comes from a missing right."""
    while error:
        if isinstance(error, TopicAuthorizationFailedError | GroupAuthorizationFailedError):
            kind = "topic" if isinstance(error, TopicAuthorizationFailedError) else "group"
            named = error.args[0] if error.args else "in use"
            names = named if isinstance(named, str) else ", ".join(sorted(named))
            return _denied(settings, f"a right on {kind} {names}")
        error = error.__cause__
    return None


def _denied(settings: Settings, what: str) -> Failure:
    return Failure(f"Kafka at {','.join(settings.kafka_brokers)} denies this user {what}")
