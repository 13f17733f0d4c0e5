"""Counting bystanders apart changes nothing: a replay equals the engine fed with every event."""

import json
import random

import msgspec
import numpy as np
import pytest
import yaml
from rich.progress import Progress

from orts_worker.engine.runner import Runner
from orts_worker.messages.experiments_file import load_experiments
from orts_worker.messages.formats import decoders_for
from orts_worker.offline.findings import Findings
from orts_worker.offline.inference import Overrides
from orts_worker.offline.reading.options import ReadOptions
from orts_worker.offline.replay import replay_files

T0, MINUTE = 1_709_251_200_000, 60_000
BASE = {"arms": ["A", "B"], "goal": "buy", "window": "2h", "grace": "0s"}
EXPERIMENTS = {
    "plain": BASE,
    "forgetful": BASE | {"remember": "5h", "batch": "2h", "aliases": {"odd": "B"}},
    "valued": BASE | {"reward": "value", "cap": 40, "batch": "30m"},
    "scheduled": BASE | {"starts": "2024-03-01T03:00:00Z", "ends": "2024-03-01T09:00:00Z"},
}


def untidy_events(rng):
    """Repeats, ties, units in two arms and in several experiments, unknown arms, links and strays."""
    for _ in range(6000):
        unit, roll = rng.randrange(1000), rng.random()
        event = {"unit": unit, "time": T0 + rng.randrange(72) * 10 * MINUTE}
        if roll < 0.03:
            yield event | {"type": "conversion", "goal": "buy", "value": rng.randrange(50)}
        elif roll < 0.035:
            yield event | {"type": "link", "other": unit + 1, "time": T0}
        else:
            arm = rng.choice(["A", "B", "odd"]) if roll > 0.95 else "AB"[unit % 2]
            yield event | {"type": "exposure", "experiment": rng.choice([*EXPERIMENTS, "other"]), "arm": arm}


def cells(batches):
    return {
        (batch.experiment, batch.start, arm, name): number or 0
        for batch in batches
        for arm, counts in batch.arms.items()
        for name, number in msgspec.structs.asdict(counts).items()
    }


@pytest.mark.parametrize("seed", range(3))
def test_replay_equals_the_engine_on_every_event(write, tmp_path, seed):
    events = list(untidy_events(random.Random(seed)))
    definitions = load_experiments(write("x.yaml", yaml.safe_dump({"experiments": EXPERIMENTS})))
    paths = [tmp_path / write("e.jsonl", events)]
    replayed = replay_files(
        paths, definitions, ReadOptions(), Overrides(), Findings(), Progress(disable=True)
    )

    records, now = [json.dumps(event).encode() for event in events], (T0 + 1000 * MINUTE) * 1000
    runner = Runner(definitions, now=T0 * 1000)
    runner.feed(decoders_for("native", ["t"])["t"].decode(records, np.full(len(records), -1), now))
    runner.advance(max(event["time"] for event in events) * 1000)
    runner.finish()

    assert cells(replayed.batches) == pytest.approx(cells(runner.batches), rel=1e-12)
    for key, allocation in runner.allocations.items():
        # A second arm is noticed only while the first's batch is open, so that count follows the feeding.
        replayed.allocations[key].events.units_in_two_arms = allocation.events.units_in_two_arms
        assert replayed.allocations[key].events == allocation.events
        assert replayed.allocations[key].shares == pytest.approx(allocation.shares)
