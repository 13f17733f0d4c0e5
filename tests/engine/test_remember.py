"""A new `remember` holds after the latest event, so it changes no count so far."""

import math
import random
from collections import Counter, defaultdict

import pytest

from orts_worker.counting import runs
from orts_worker.deciding.actions import Reset
from orts_worker.engine.log.records import Backfilled
from tests.engine.rig import Rig
from tests.plain import HOUR, T0, conversion, exposure, link

TERMS = {"batch": "1h", "window": "1h", "grace": "0"}


def plain_counts(events, spans):
    """Units by batch and arm, where `spans` has each `remember` by the time until which it held."""
    found, again_at = defaultdict(Counter), {}
    exposures = (each for each in events if each["type"] == "exposure")
    for each in sorted(exposures, key=lambda each: (each["time"], each["arm"])):
        person, start = each["unit"].replace("phone", "u"), each["time"] // HOUR * HOUR
        if each["time"] >= again_at.get(person, 0):
            found[start][each["arm"]] += 1
            since = 0
            for until, remember in spans.items():
                if (again := max(start + remember, since)) <= until:
                    break
                since = until
            again_at[person] = again
    return found


def visits(rng, start, end):
    for _ in range(25):
        unit, time = f"{rng.choice(['u', 'phone'])}{rng.randrange(40)}", rng.randrange(start, end)
        yield exposure("x", rng.choice("AAAB"), unit, time)
        if rng.random() < 0.2:
            yield conversion("buy", unit, time + rng.randrange(2 * HOUR))


@pytest.mark.parametrize("seed", range(16))
def test_each_value_holds_for_the_times_that_it_was_set(seed, monkeypatch):
    monkeypatch.setattr(runs, "LARGEST_RUN", [60, runs.LARGEST_RUN][seed % 2])
    rng, rig, spans = random.Random(seed), Rig(), {}
    terms, hours = TERMS | {"lateness": rng.choice(["1h", "3h"])}, rng.choice([5, 12, 2000])
    rig.apply("x", remember=f"{hours}h", **terms)
    events = []
    for now in range(T0 + 2 * HOUR, T0 + 70 * HOUR, HOUR):
        links = [link(f"u{n}", f"phone{n}", now - HOUR) for n in range(40)]
        events += (new := list(visits(rng, now - 2 * HOUR, now)))
        rig.now = now
        rig.send(links + new, now)
        rng.choice([rig.restart, rig.checkpoint])()
        while rng.random() < 0.15:
            before = rig.events("x"), rig.latest("x"), rig.allocation("x")["open"]
            # A value that no event has met, such as a typing error, never held.
            spans.setdefault(max(now, *(each["time"] for each in events)) + 0.001, hours * HOUR)
            hours = rng.choice([each for each in (5, 5.5, 7, 12, 2000) if each != hours])
            rig.apply("x", remember=f"{hours * 60:g}m", **terms)
            assert (rig.events("x"), rig.latest("x"), rig.allocation("x")["open"]) == before
        if rng.random() < 0.05:
            rig.import_(rig.export("x"))
            rig.finish_import("x")
    rig.advance(T0 + 100 * HOUR)
    counted = {
        start: {arm: n for arm, (n, _) in arms.items() if n} for start, arms in rig.batches("x").items()
    }
    assert counted == plain_counts(events, spans | {math.inf: hours * HOUR})


def test_a_shorter_one_frees_the_units_and_leaves_no_trace():
    rig, sizes = Rig(), []
    rig.apply("x")
    rig.send([exposure("x", "A", f"u{n}", T0) for n in range(500)])
    for day in range(1, 21):
        rig.advance(T0 + day * 24 * HOUR)
        if day == 12:
            rig.apply("x", remember="3d")
        rig.checkpoint()
        sizes.append(sum(len(data) for name, data in rig.stored.items() if "remembered" in name))
    assert sizes[10] > 0 == sizes[-1]
    assert rig.shard.experiments["x"].batches.enrolment.earlier_remembers == []


def test_a_longer_one_does_not_bring_back_a_unit_that_was_only_just_forgotten():
    rig = Rig()
    rig.apply("x", remember="5h", lateness="1h", **TERMS)
    rig.send([exposure("x", "A", "u", T0), exposure("x", "A", "latest", T0 + 5 * HOUR)])
    rig.apply("x", lateness="1h", **TERMS)
    for hour in range(6, 20):
        rig.advance(T0 + hour * HOUR)
    rig.send([exposure("x", "B", "u", rig.now)])
    assert rig.events("x").repeated_exposures == 0


def test_a_longer_one_brings_back_nobody_in_an_idle_experiment():
    rig = Rig()
    rig.apply("x", remember="3d")
    rig.send([exposure("x", "A", "u", T0)])
    rig.advance(T0 + 99 * HOUR)
    rig.apply("x")
    rig.send([exposure("x", "A", "u", rig.now)])
    assert rig.events("x").repeated_exposures == 0


def test_a_shorter_one_waits_for_the_longer_windows_that_are_open():
    rig, later = Rig(), T0 + 4 * HOUR
    rig.apply("x", window="7d")
    rig.send([exposure("x", "A", "u", T0)])
    rig.apply("x", window="1h", remember="3h")
    rig.send([exposure("x", "B", "u", later), conversion("buy", "u", later)])
    rig.send([exposure("x", "B", "u", T0 + 170 * HOUR)], T0 + 200 * HOUR)
    assert rig.batches("x") == {T0: {"A": (1, 1)}, T0 + 170 * HOUR: {"B": (1, 0)}}


def test_a_backfill_in_the_midst_of_an_import_keeps_the_earlier_one(monkeypatch):
    monkeypatch.setattr(runs, "LARGEST_RUN", 60)
    old, new, week = Rig(), Rig(), T0 + 168 * HOUR
    old.apply("x", remember="5h", **TERMS)
    old.send([exposure("x", "A", "u", T0), *(link(f"p{n}", f"q{n}", T0) for n in range(200))])
    old.send([exposure("x", "A", "latest", T0 + 5 * HOUR)])
    old.apply("x", **TERMS)
    old.send([exposure("x", "B", "u", week)])
    old.advance(week + 8 * HOUR)
    new.send([conversion("other", "u", T0)])
    new.import_(old.export("x"))
    new.backfill("x", "run")
    new.command("x", Backfilled(0))
    assert new.events("x").repeated_exposures == 0


def test_after_a_reset_only_the_latest_holds():
    rig, twice = Rig(), [exposure("x", "A", "u", T0 + hour * HOUR) for hour in (0, 6)]
    rig.apply("x", **TERMS)
    rig.send(twice)
    rig.apply("x", remember="5h", **TERMS)
    assert rig.events("x").repeated_exposures == 1
    rig.command("x", Reset())
    rig.send(twice)
    assert rig.events("x").repeated_exposures == 0
