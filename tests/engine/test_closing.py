"""What a shard does ahead of a close, and what it spares an experiment that has nothing new."""

import random

import pytest

from orts_worker.counting import runs
from orts_worker.deciding.learner import Learner
from tests.engine.rig import Rig, statistics, visitors
from tests.plain import HOUR, T0


@pytest.mark.parametrize("restart", [False, True])
def test_waiting_events_are_counted_just_before_a_period_ends(restart):
    rig = Rig(now=T0 + HOUR - 1_500)
    rig.apply("x")
    rig.send(visitors("x", T0, A=(1, 0)), T0 + HOUR - 1_500)
    rig.send(visitors("x", T0 + 1, A=(7_000, 100), B=(7_000, 100)), T0 + HOUR - 1_200)
    if restart:
        rig.restart()
    progress = rig.shard.experiments["x"].progress
    assert progress().events.exposures == 1
    rig.advance(T0 + HOUR - 400)
    assert progress().events.exposures == 14_001


def test_a_deadline_is_near_from_just_before_it_until_the_slowest_partition_has_passed_it():
    rig, first, second = Rig({"events": 2}), ("events", 0), ("events", 1)
    rig.apply("x")
    rig.deliver({first: visitors("x", T0, A=(1, 0)), second: []}, {first: T0, second: T0})
    near = []
    for source, time in (first, HOUR - 1_000), (first, HOUR - 100), (first, HOUR + 1), (second, HOUR + 1):
        rig.now += 3_000
        rig.deliver({source: []}, {source: T0 + time})
        near.append(rig.shard.nears_a_deadline)
    assert near == [False, True, True, False]


def test_runs_are_still_split_while_a_stuck_partition_keeps_a_deadline_near(monkeypatch):
    monkeypatch.setattr(runs, "LARGEST_RUN", 200)
    rig, first, second = Rig({"events": 2}), ("events", 0), ("events", 1)
    rig.apply("x")
    rig.deliver({first: visitors("x", T0, A=(1, 0)), second: []}, {first: T0, second: T0})
    for n in range(40):
        rig.now += 2_000
        rig.deliver({first: visitors("x", T0 + 1 + n, A=(40, 0))}, {first: T0 + HOUR})
    assert rig.shard.nears_a_deadline
    unsplit = [name for name in rig.checkpoint() if "exposures/0.0." in name]
    assert 0 < len(unsplit) <= 3


def test_experiments_that_close_together_get_the_allocations_that_each_would_alone():
    rng, together, alone = random.Random(0), Rig(), {}
    kinds = [{}, {}, {"aim": "learn"}, {"decay": 0.1}, {"better": "lower"}, {"arms": ["A", "B", "C"]}]
    for number in range(24):
        key, kind = f"x{number}", kinds[number % len(kinds)]
        arms = {arm: (rng.randrange(100, 200), rng.randrange(15, 30)) for arm in kind.get("arms", "AB")}
        alone[key] = Rig()
        for rig in together, alone[key]:
            rig.apply(key, window="1h", **kind)
            rig.send(visitors(key, T0 + 10 * number, **arms))
    for rig in together, *alone.values():
        rig.advance(T0 + 5 * HOUR)
    found = {key: statistics(together.allocation(key)) for key in alone}
    assert found == {key: statistics(rig.allocation(key)) for key, rig in alone.items()}
    assert len({each["forecast"]["low"] for each in found.values()}) > 5


def test_an_idle_experiments_learner_is_not_encoded_again(monkeypatch):
    rig = Rig()
    rig.apply("x", window="1h")
    rig.send(visitors("x", T0, A=(500, 50), B=(500, 60)))
    rig.advance(T0 + 5 * HOUR)
    assert rig.allocation("x")["batches"]["fitted"] == 1
    monkeypatch.setattr(Learner, "dump", lambda _: pytest.fail("it was encoded"))
    rig.advance(T0 + 7 * HOUR)
    assert rig.checkpoint()


def test_no_preview_is_made_while_the_other_partitions_are_a_moment_behind():
    rig, first, second = Rig({"events": 2}), ("events", 0), ("events", 1)
    rig.apply("x", window="1h", warmup=0)
    rig.deliver({first: visitors("x", T0, A=(200, 30), B=(200, 5)), second: []}, {first: T0, second: T0})
    for partition in (first, second):
        rig.now += 200
        rig.deliver({partition: []}, {partition: T0 + 5 * HOUR})
        rig.restart()
    assert rig.allocation("x")["batches"]["fitted"] == 1
    assert not any(allocation["provisional"] for allocation in rig.published["x"])
