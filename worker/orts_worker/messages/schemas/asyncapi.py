"""The worker's topics and messages as an AsyncAPI 3 document."""

from typing import Any, Literal, NamedTuple

import msgspec

from orts_worker.messages.schemas.examples import EXAMPLES, as_json


class _Channel(NamedTuple):
    action: Literal["send", "receive"]
    messages: list[str]
    description: str
    configuration: dict[str, Any] | None = None


_TOPICS = {
    "events": _Channel(
        "receive",
        ["exposure", "conversion", "link", "counts"],
        "The default event topic; ORTS_EVENT_TOPICS names others. Any key and any partitioner will do, but "
        "key counts by experiment to fix their order.",
    ),
    "allocations": _Channel(
        "send",
        ["allocation"],
        "Keyed by experiment. Keep the highest version. A record with no value removes the experiment.",
        {"cleanup.policy": ["compact"]},
    ),
    "batches": _Channel(
        "send",
        ["batch"],
        "The audit log: a message for each closed batch, and another when it is amended. Keep the highest "
        "revision.",
        {"retention.ms": -1},
    ),
    "history": _Channel(
        "send", ["change"], "Keyed by experiment: each change to it, by whom and why.", {"retention.ms": -1}
    ),
    "rejected": _Channel("send", ["rejected"], "Each record that could not be used, with the cause."),
}


def asyncapi_document() -> dict[str, Any]:
    types = [type(example) for example in EXAMPLES.values()]
    payloads, schemas = msgspec.json.schema_components(types, ref_template="#/components/schemas/{name}")
    messages = {
        name: {"name": name, "payload": payload, "examples": [{"payload": as_json(example)}]}
        for (name, example), payload in zip(EXAMPLES.items(), payloads, strict=True)
    }
    return {
        "asyncapi": "3.0.0",
        "info": {
            "title": "orts-worker",
            "version": "1",
            "description": "Adaptive experiments on Kafka: events in, allocations out.",
        },
        "defaultContentType": "application/json",
        "servers": {
            "kafka": {
                "host": "{broker}",
                "protocol": "kafka",
                "variables": {"broker": {"default": "localhost:9092", "description": "ORTS_KAFKA_BROKERS"}},
            }
        },
        "channels": {name: _channel(name, topic) for name, topic in _TOPICS.items()},
        "operations": {
            f"{topic.action}{name.title()}": {
                "action": topic.action,
                "channel": {"$ref": f"#/channels/{name}"},
            }
            for name, topic in _TOPICS.items()
        },
        "components": {"messages": messages, "schemas": schemas},
    }


def _channel(name: str, topic: _Channel) -> dict[str, Any]:
    channel = {
        "address": f"{{name}}.{name}",
        "description": topic.description,
        "parameters": {"name": {"default": "orts", "description": "ORTS_NAME"}},
        "messages": {message: {"$ref": f"#/components/messages/{message}"} for message in topic.messages},
    }
    binding = {"kafka": {"topicConfiguration": topic.configuration, "bindingVersion": "0.5.0"}}
    return channel | ({"bindings": binding} if topic.configuration else {})
