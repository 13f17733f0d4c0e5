"""Writes exposures in an event topic's own format, by following its mapping backwards."""

import logging
import re
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from itertools import chain, product
from pathlib import Path
from typing import Any

import numpy as np
from msgspec.json import encode

from orts_worker.messages.demand import Demand
from orts_worker.messages.errors import InvalidInput
from orts_worker.messages.events import hash_ids
from orts_worker.messages.formats import decoder_for, mapping_files
from orts_worker.messages.formats.mapping import Rule, load_mapping
from orts_worker.messages.formats.sources import (
    ANY_ITEM,
    Condition,
    Field,
    FieldSource,
    First,
    Guarded,
    Keys,
    is_index,
    parse_source,
)
from orts_worker.messages.times import MILLISECOND
from orts_worker.stream import wall
from orts_worker.stream.settings import Settings

log = logging.getLogger(__name__)

Paths = Sequence[Sequence[str]]

# No name or condition holds a control character, so a slot is never mistaken for one.
_SLOT = re.compile(rb'"\\u0000(\d+)"')
_LONGEST_LIST = 100


class Template:
    """One experiment's exposure, as JSON with slots."""

    def __init__(self, record: object) -> None:
        text = encode(record).replace(b"%", b"%%")
        self._text, self._order = _SLOT.sub(b"%b", text), [int(slot) for slot in _SLOT.findall(text)]

    def fill(self, arm: str, unit: str, attributes: Sequence[str]) -> bytes:
        values = (arm, unit, datetime.now(UTC), *attributes)
        return self._text % tuple([encode(values[slot]) for slot in self._order])


class ExposureFormat:
    """Makes templates for one mapping file. Each is tried on the worker's own decoder before it is used."""

    def __init__(self, file: Path) -> None:
        self._mapping = load_mapping(file)
        self._decoder = decoder_for(str(file))

    def template(self, experiment: str, arms: Sequence[str], paths: Paths = ()) -> Template | None:
        """Make a template, or None if the worker would not count it. `paths` are those of each attribute."""
        demand = Demand(attributes={experiment: list(map(list, paths))} if paths else {})
        values = [f"value {number}" for number in range(len(paths))]
        for rule in self._mapping.rules:
            if rule.kind != "exposure":
                continue
            for group, avoided in product(rule.when, ((), rule.unless)):
                template = Template(self._record(rule, (group,), avoided, experiment, paths))
                labels = self._read([template.fill(arm, "unit-1", values) for arm in arms], demand)
                if [label[:2] for label in labels] == [(experiment, arm) for arm in arms]:
                    if list(labels[0][2:]) != values:
                        log.warning(
                            "the exposures of %s lack an attribute: its path cannot be written", experiment
                        )
                    return template
        return None

    def _record(
        self, rule: Rule, when: Condition, avoided: Condition, experiment: str, paths: Paths
    ) -> dict[str, Any]:
        record: dict[str, Any] = {}
        _put(record, rule.fields["experiment"], experiment)
        for slot, field in enumerate(("arm", "unit", "time")):
            if field in rule.fields:
                _put(record, rule.fields[field], f"\0{slot}")
        _meet(record, when)
        _avoid(record, avoided)
        for slot, each in enumerate(paths, 3):
            _put(record, parse_source(list(each), self._mapping.envelopes), f"\0{slot}")
        return record

    def _read(self, records: list[bytes], demand: Demand) -> list[tuple[str, ...]]:
        now = wall.now()
        events = self._decoder.decode(records, np.full(len(records), now // MILLISECOND), now, None, demand)
        ours = events.exposures[events.exposures["unit"] == hash_ids(["unit-1"])[0]]
        return [
            events.exposure_labels[label] + events.cells[cell]
            for label, cell in ours[["label", "cell"]].tolist()
        ]


def exposure_topic(settings: Settings) -> tuple[str, ExposureFormat]:
    """The topic that is named, or else the first event topic in whose format we can write an exposure."""
    if settings.schema_registry_url and not settings.serve_topic:
        raise InvalidInput(
            "exposures are written as JSON, which would break the readers of an Avro topic; "
            "name an event topic that may take them in ORTS_SERVE_TOPIC"
        )
    files: Mapping[str, Path] = mapping_files(settings.event_format, settings.sources)
    topics = [settings.serve_topic] if settings.serve_topic else settings.sources
    for topic in topics:
        if (format_ := ExposureFormat(files[topic])).template("experiment", ["arm"]):
            return topic, format_
    raise InvalidInput(
        f"no exposure can be written in the format of {' or '.join(topics)}; give the workers and `serve` "
        "one more event topic, with TOPIC=native in ORTS_EVENT_FORMAT"
    )


def _meet(record: dict[str, Any], condition: Condition) -> None:
    for test in condition[0]:
        if not test.negated and "" not in test.accepted.words:
            _put(record, test.source, min(test.accepted.words, default="exposure"))


def _avoid(record: dict[str, Any], condition: Condition) -> None:
    """Fill in the fields whose absence would meet the condition."""
    for test in chain.from_iterable(condition):
        if test.negated and (word := min(test.accepted.words, default="")):
            _put(record, test.source, True if word == "true" else word)
        elif not test.negated and "" in test.accepted.words:
            _put(record, test.source, "orts")


def _put(record: dict[str, Any], source: FieldSource, value: object) -> bool:
    """Write the value where the source will find it, if there is such a place and it is free."""
    match source:
        case Field(keys):
            return _put_at(record, keys, value)
        case First(parts):
            return any(_put(record, part, value) for part in parts)
        case Guarded(inner, when) if _put(record, inner, value):
            _meet(record, when)
            return True
    return False


def _put_at(holder: Any, keys: Keys, value: object) -> bool:
    key: str | int = keys[0]
    if isinstance(holder, list) and _is_item(keys[0]):
        key = 0 if key == ANY_ITEM else int(key)
        holder += [None] * (key + 1 - len(holder))
    elif isinstance(holder, dict):
        holder.setdefault(key, None)
    else:
        return False
    if holder[key] is None:
        holder[key] = value if len(keys) == 1 else [] if _is_item(keys[1]) else {}
    return holder[key] == value if len(keys) == 1 else _put_at(holder[key], keys[1:], value)


def _is_item(key: str) -> bool:
    return key == ANY_ITEM or (is_index(key) and int(key) < _LONGEST_LIST)
