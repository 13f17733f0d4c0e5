import gzip
import json

import pytest

from orts_worker.messages.errors import InvalidInput
from tests.messages.formats.test_doc_examples import blocks
from tests.messages.formats.vendors import FLAG_CALLED, TRACKED, VIEWED

CONTROL = VIEWED | {"properties": {"experiment_id": "button", "variation_id": "control"}}
LONG_AGO = {"timestamp": "2024-03-01T10:00:00Z"}


def test_a_vendors_export_replays_with_its_logins(write, replay):
    """A second device, which only the account ties to the first, is the same unit."""
    views = [VIEWED, VIEWED, CONTROL | {"anonymousId": "c"}, VIEWED | {"anonymousId": None}]
    later = [
        VIEWED | {"anonymousId": "phone"},
        TRACKED | {"anonymousId": "phone", "userId": "v"},
        {"type": "identify", "anonymousId": "u", "userId": "v"},
        TRACKED | {"event": "Scrolled", "properties": {"value": "far"}},
    ]
    packed = gzip.compress("\r\n\r\n".join(json.dumps(event | LONG_AGO) for event in later).encode())
    files = write("b.jsonl.gz", packed), write("a.jsonl", [event | LONG_AGO for event in views])
    result = replay(*files, "--format", "segment", "--goal", "purchase")
    assert result.counts == {"control": (1, 0), "green": (1, 1)}
    assert "0 had no exposure to match" in result.told
    assert "Left out 1 row:" in result.told
    assert "(anonymousId or userId) is missing (a.jsonl, line 4)" in result.told


def test_values_are_read_where_the_goal_is_left_to_be_found(write, replay):
    events = VIEWED, CONTROL | {"anonymousId": "c"}, TRACKED
    arguments = write("a.jsonl", [e | LONG_AGO for e in events]), "--format", "segment", "--reward", "value"
    found, named = replay(*arguments).only["arms"], replay(*arguments, "--goal", "purchase").only["arms"]
    assert found == named
    assert found["green"]["adjusted_rate"] > 10


def test_the_manuals_mapping_makes_arms_of_an_on_off_flag(write, replay):
    [mapping] = [block for block in blocks("formats.md", "yaml") if "posthog" in block]
    calls = [
        FLAG_CALLED
        | LONG_AGO
        | {"distinct_id": unit, "properties": {"$feature_flag": "e", "$feature_flag_response": answer}}
        for unit, answer in enumerate([True, True, False, None])
    ]
    declared = write("e.yaml", "experiments: {e: {arms: [false, true], goal: purchase}}")
    result = replay(write("a.jsonl", calls), "--format", write("m.yaml", mapping), "--experiments", declared)
    assert result.counts == {"false": (1, 0), "true": (2, 0)}
    assert "Left out" not in result.told


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["a.jsonl"], "--format for a vendor's events"),
        (["a.jsonl", "--format", "amplitude"], "see that they are in the format amplitude"),
        (["a.jsonl", "--format", "segmnt"], "did you mean 'segment'"),
        (["a.jsonl", "--format", "segment", "--column", "arm=x"], "no other option"),
        (["a.csv", "--format", "segment"], "JSON Lines"),
        (["empty.jsonl", "--format", "segment"], "empty"),
    ],
)
def test_a_wrong_format_is_explained(write, replay, arguments, words):
    write("a.jsonl", [VIEWED | LONG_AGO])
    write("a.csv", "arm\n")
    write("empty.jsonl", "\n")
    with pytest.raises(InvalidInput, match=words):
        replay(*arguments)
