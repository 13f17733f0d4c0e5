"""A file that is read in several chunks and counted in several parts gives the plain join's counts."""

import json
import random

from orts_worker.counting import join
from orts_worker.counting.terms import CountingRules
from tests.plain import HOUR, T0, conversion, exposure, link, plain_join, untidy_stream

ARMS = ["control", "green"]
DECLARED = "experiments: {e: {arms: [control, green], goal: buy, window: 2h}}"


def test_a_large_shuffled_file_with_blank_lines(write, replay):
    events = untidy_stream(270_000, ["e"], ARMS, "buy", hours=6, window=2 * HOUR)
    batches = plain_join(events, "e", ARMS, "buy", HOUR, 2 * HOUR).values()
    expected = {arm: [sum(each[arm][at] for each in batches if arm in each) for at in (0, 1)] for arm in ARMS}
    # The two ids of each of these people mostly fall in different parts.
    for number in range(500):
        device, account = f"device{number}", f"account{number}"
        events += [
            exposure("e", "green", device, T0),
            link(device, account, T0),
            conversion("buy", account, T0 + 1),
        ]
    random.Random(0).shuffle(events)
    lines = ["", *map(json.dumps, events), "", json.dumps(exposure("e", "blue", "u", T0)), ""]
    result = replay(write("e.jsonl", "\r\n".join(lines)), "--experiments", write("e.yaml", DECLARED))
    assert result.counts == {
        "control": tuple(expected["control"]),
        "green": tuple(n + 500 for n in expected["green"]),
    }
    assert f"unknown arm 'blue' in the experiment 'e' (e.jsonl, line {len(lines) - 1})" in result.told


def test_a_native_messages_amount_is_not_its_value(write, replay):
    events = [exposure("e", arm, arm, T0) for arm in ARMS]
    events += [conversion("buy", arm, T0, value=5, amount=n) for arm, n in zip(ARMS, (20, 90), strict=True)]
    declared = DECLARED.replace("window: 2h", "reward: value, where: {amount: '>50'}")
    result = replay(write("e.jsonl", events), "--experiments", write("e.yaml", declared))
    assert result.counts == {"control": (1, 0), "green": (1, 1)}


def test_closing_many_experiments_does_not_lay_out_all_their_rules_for_each(write, replay, monkeypatch):
    built = []
    monkeypatch.setattr(join, "CountingRules", lambda *given: built.append(1) or CountingRules(*given))
    events = [exposure(f"e{number}", arm, arm, T0) for number in range(40) for arm in ARMS]
    result = replay(write("e.jsonl", [*events, conversion("buy", "green", T0 + 1)]))
    assert [each["arms"]["green"]["conversions"] for each in result.allocations.values()] == [1] * 40
    assert 0 < len(built) < 5


def test_many_alike_units_keep_their_arms_batches_and_repeats(write, replay):
    events = [exposure("e", ARMS[n % 3 > 0], f"u{n}", T0 + n % 5 * HOUR) for n in range(6_000)]
    events += [exposure("e", "green", f"u{n}", T0 + 6 * HOUR) for n in range(600)]
    events += [conversion("buy", f"u{n}", T0 + 3 * HOUR) for n in range(150)]
    result = replay(write("e.jsonl", events), "--experiments", write("e.yaml", DECLARED))
    # Those exposed in hours 1 to 3 convert within the window.
    assert result.counts == {"control": (2_000, 30), "green": (4_000, 60)}
    counters = result.only["events"]
    # Only for those of hour 4 does the second arm come within the window.
    assert (counters["repeated_exposures"], counters["units_in_two_arms"]) == (600, 40)


def test_keys_that_first_come_far_into_a_file_are_read(write, replay):
    events = [exposure("e", ARMS[n % 2], f"u{n}", T0) for n in range(6_000)]
    events += [link("u1", "account", T0), conversion("buy", "account", T0 + 1, value=30)]
    result = replay(write("e.jsonl", events))
    assert result.counts == {"control": (3_000, 0), "green": (3_000, 1)}
    assert "The conversions have values" in result.told
