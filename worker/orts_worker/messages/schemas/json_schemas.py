"""JSON Schemas, from the types that the worker itself reads and writes."""

from typing import Any

import msgspec

from orts_worker.messages.definitions import Definition
from orts_worker.messages.experiments_file import Discount
from orts_worker.messages.goals import Margin, Name, Share
from orts_worker.messages.limits import MAX_EXPERIMENTS, MAX_METRICS
from orts_worker.messages.schemas.examples import as_json

Schema = dict[str, Any]

_DIALECT = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
# Zero needs no unit.
_DURATION = {"type": ["string", "integer"], "minimum": 0, "maximum": 0}

# What an editor shows beside each key of the experiments file.
_MEANINGS = {
    "arms": "The arms' names. The first is the reference.",
    "goal": "The conversion that counts. Needed unless `input` is counts.",
    "description": "What the experiment is for, in free text.",
    "owner": "Who looks after it.",
    "where": "Only the conversions that meet this condition count.",
    "subtract": "A conversion, such as a refund, whose value is taken off a unit's total.",
    "better": "Whether more of the goal is better, or less.",
    "metrics": "Further goals to measure over the same units, by name.",
    "segments": "Up to four attributes of a unit's first exposure, by which results are broken down.",
    "shares": "A least, a most or a pinned share for any arm, as `arm: {min: 20%}` or `arm: 20%`.",
    "guard": "Disable an arm that is worse than the reference by more than this margin, such as 10%.",
    "aim": "The least regret (earn), the quickest verdict (learn), or balanced. It only sets defaults.",
    "per_segment": "Whether each segment gets shares of its own.",
    "lateness": "How long after its close a batch is still amended by late events.",
    "input": "Whether the worker joins events, or is sent each batch's counts.",
    "batch": "The length of a batch, such as 15m or 1h, aligned to the Unix epoch.",
    "window": "How long after its exposure a unit's conversion counts.",
    "grace": "How long to wait for stragglers after the last window has ended.",
    "remember": "A unit can count again this long after its batch began. 90d unless given.",
    "spread": "How long a new allocation may take to reach the routers, for the sample-ratio check.",
    "policy": "How the shares are learnt.",
    "reward": "Whether a unit converted, or the sum of its conversions' values.",
    "cap": "The most that one unit's summed value counts for.",
    "prior": "The prior standard deviation of an arm's effect, or flat.",
    "warm_start": "Beta posteriors to start from, as `arm: [a, b]`.",
    "decay": "How much of what was learnt is forgotten at each batch, or auto, which or-ts has unless given.",
    "aggressiveness": "Shares follow each arm's chance of being best, to this power. 0 is an even split.",
    "ramp": "The number of batches over which aggressiveness rises from 0.",
    "floor": "The least share of a live arm. Unless given, it follows the aim and the number of arms.",
    "warmup": "An arm has the uniform share until the shares rest on this many of its exposures.",
    "provisional": "Whether open batches steer the shares.",
    "rules": "When to drop an arm and when to name a winner.",
    "aliases": "Other names under which events give an arm, as `alias: arm`.",
    "starts": "Exposures before this date or time do not enrol. UTC unless it has a zone.",
    "ends": "Exposures from this date or time on do not enrol. Open windows finish.",
}


def message_schema(example: msgspec.Struct) -> Schema:
    _, parts = msgspec.json.schema_components([type(example)])
    root: Schema = parts.pop(type(example).__name__)
    return _DIALECT | root | {"examples": [as_json(example)]} | ({"$defs": parts} if parts else {})


def experiments_schema() -> Schema:
    (definition,), parts = msgspec.json.schema_components([Definition])
    settings = parts["Definition"]
    for key, schema in settings["properties"].items():
        schema["description"] = _MEANINGS[key]
    metric = parts["Metric"]["properties"]
    for key, schema in metric.items():
        schema["description"] = _MEANINGS[key]
    for key in "window", "grace", "lateness", "spread":
        settings["properties"][key] |= _DURATION
    metric["window"] = _DURATION | {"description": "The experiment's window unless given."}
    metric["guard"] = {"description": _MEANINGS["guard"], **_proportion(msgspec.json.schema(Margin))}
    share = _proportion(msgspec.json.schema(Share))
    limit = {"type": "object", "properties": {"min": share, "max": share}, "additionalProperties": False}
    parts.pop("ShareLimit", None)
    settings["properties"].get("shares", {})["additionalProperties"] = {"anyOf": [share, limit]}
    settings["properties"]["metrics"]["maxProperties"] = MAX_METRICS
    # Other YAML readers do not take `true` or `50` for text.
    word = {"type": ["string", "number", "boolean"]}
    group = {"type": "object", "additionalProperties": {"anyOf": [word, {"type": "array", "items": word}]}}
    for keys in settings["properties"], metric:
        keys["where"]["anyOf"] = [group, {"type": "array", "items": group}, {"type": "null"}]
    settings["properties"]["discount"] = msgspec.json.schema(Discount)
    settings["not"] = {"required": ["decay", "discount"]}
    names = msgspec.json.schema(Name)
    return _DIALECT | {
        "title": "Experiments file",
        "type": "object",
        "properties": {
            "experiments": {
                "type": "object",
                "propertyNames": names,
                "additionalProperties": definition,
                "minProperties": 1,
                "maxProperties": MAX_EXPERIMENTS,
            }
        },
        "patternProperties": {"^x-": {"description": "Ignored: a place for YAML anchors."}},
        "required": ["experiments"],
        "additionalProperties": False,
        "examples": [
            {"experiments": {"checkout-button": {"arms": ["control", "green"], "goal": "purchase"}}}
        ],
        "$defs": _as_editors_read(parts, names),
    }


def _proportion(number: Schema) -> Schema:
    return {"anyOf": [number | {"maximum": 1}, {"type": "string", "pattern": r"^[0-9.]+ *(%|/ *[0-9.]+)$"}]}


def _as_editors_read(schema: Any, name: Schema) -> Any:
    """We read every scalar as text, but other YAML readers take `007` for a number and `on` for true."""
    if isinstance(schema, list):
        return [_as_editors_read(member, name) for member in schema]
    if not isinstance(schema, dict):
        return schema
    if name.items() <= schema.items():
        return schema | {"type": ["string", "number", "boolean"]}
    return {key: _as_editors_read(member, name) for key, member in schema.items()}
