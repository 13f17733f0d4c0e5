"""Rows age lazily, and no count depends on whether they have."""

import random
from collections import Counter, defaultdict

import pytest

from orts_worker.counting import runs
from tests.engine.rig import Rig
from tests.plain import HOUR, T0, conversion, exposure, link, people_of

DAY = 24 * HOUR
TERMS = {"batch": "1h", "window": "1h", "grace": "0", "lateness": "2h", "remember": "8h"}
# The share of a run that may be overdue. At 1, rows wait for a whole day.
SLACKS = {"at once": -1, "as usual": runs._SLACK, "a day late": 1}


@pytest.fixture(params=SLACKS)
def ageing(request, monkeypatch):
    monkeypatch.setattr(runs, "_SLACK", SLACKS[request.param])


def hours_of_traffic(seed, devices_pass):
    """Few visitors, who return often and are linked late. An earlier login makes a device pass."""
    rng = random.Random(seed)
    for now in range(T0 + 2 * HOUR, T0 + 40 * HOUR, HOUR):
        events = []
        for _ in range(rng.choice([0, 6, 20])):
            unit, time = f"u{rng.randrange(30)}", now - rng.randrange(1, 2 * HOUR)
            events.append(exposure("x", rng.choice("AAAB"), unit, time))
            if rng.random() < 0.3:
                events.append(conversion("buy", unit, time + rng.randrange(-6 * HOUR, HOUR)))
            if rng.random() < 0.03:
                events.append(link(unit, f"u{rng.randrange(30)}", time))
            if rng.random() < 0.08:
                since = T0 + rng.randrange(HOUR) if devices_pass else now
                events.append(conversion("cart", unit, since, account=f"a{rng.randrange(12)}"))
        yield now, events


def plain_counts(hours):
    """Units by batch and arm. Each batch is counted for good by the links that are known when it is final."""
    found, seen, counted, until = defaultdict(Counter), [], [], 0
    for now, events in [*hours, (T0 + 100 * HOUR, [])]:
        seen += events
        person, since, until = people_of(seen), until, now - 3 * HOUR
        due = [each for each in seen if each["type"] == "exposure" and since <= each["time"] < until]
        for each in sorted(due, key=lambda each: (each["time"], each["arm"])):
            if all(person(old) != person(each) or each["time"] >= start + 8 * HOUR for old, start in counted):
                counted.append((each, start := each["time"] // HOUR * HOUR))
                found[start][each["arm"]] += 1
    return found


def run(hours, imports_at=()):
    rig = Rig()
    rig.apply("x", **TERMS)
    for hour, (rig.now, events) in enumerate(hours):
        rig.send(events, rig.now)
        rig.events("x")
        if hour in imports_at:
            rig.import_(rig.export("x"))
            rig.finish_import("x")
    rig.advance(T0 + 100 * HOUR)
    return rig.batches("x"), rig.events("x")


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("devices_pass", [False, True])
def test_a_link_does_not_change_who_counted_in_a_final_batch(devices_pass, seed, monkeypatch):
    hours, results = list(hours_of_traffic(seed, devices_pass)), []
    for slack in SLACKS.values():
        monkeypatch.setattr(runs, "_SLACK", slack)
        results.append(run(hours))
    results.append(run(hours, imports_at=(15, 25)))
    batches = results[0][0]
    units = {start: {arm: n for arm, (n, _) in arms.items() if n} for start, arms in batches.items()}
    # Someone who is parted after a final batch counts on their return, and not by a repeat that was dropped.
    assert units == plain_counts(hours) or devices_pass
    assert results == [results[0]] * 4


def test_by_default_someone_who_counted_on_two_devices_is_remembered_from_the_second(ageing):
    rig = Rig()
    rig.apply("x")
    for day, unit in ((0, "phone"), (80, "laptop"), (81, "another")):
        rig.advance(T0 + day * DAY)
        rig.send([exposure("x", "A", unit, rig.now)])
    rig.advance(T0 + 88 * DAY + 3 * HOUR)
    rig.send([link("phone", "laptop", rig.now)])
    rig.advance(T0 + 91 * DAY)
    rig.send([exposure("x", "B", "phone", rig.now)])
    assert rig.events("x").repeated_exposures == 1


def visits(numbers, time):
    return [exposure("x", "AB"[n % 2], f"u{n}", time + n, account="shared") for n in numbers]


def test_only_the_visitors_whom_a_shared_account_kept_out_of_a_final_batch_count_on_their_return(ageing):
    rig = Rig()
    rig.apply("x", **TERMS)
    rig.send(visits(range(40), T0) + visits([40], T0 + 2 * HOUR), T0 + 4 * HOUR)
    rig.events("x")
    rig.send(visits(range(41, 200), T0 + 4 * HOUR))
    rig.events("x")
    rig.send([exposure("x", "A", f"u{n}", T0 + 5 * HOUR) for n in range(40)])
    rig.advance(T0 + DAY)
    assert rig.batches("x")[T0 + 5 * HOUR] == {"A": (39, 0)}


def test_an_account_stays_remembered_when_its_device_passes_to_another(ageing):
    rig, later = Rig(), T0 + 13 * DAY
    rig.apply("x")
    rig.send([exposure("x", "A", "tablet", T0 + HOUR, account="ann")])
    for day in range(1, 14):
        rig.advance(T0 + day * DAY)
    rig.send([conversion("cart", "tablet", T0, account="bob")])
    rig.send(
        [exposure("x", arm, f"{who}'s", later, account=who) for arm, who in (("A", "ann"), ("B", "bob"))]
    )
    rig.advance(later + 2 * DAY)
    assert rig.batches("x")[later] == {"B": (1, 0)}


def test_an_import_remembers_the_device_of_an_account_that_its_new_shard_distrusts():
    there, here = Rig(), Rig()
    there.apply("x", **TERMS)
    there.send(visits([0], T0), T0 + 4 * HOUR)
    here.apply("y", **TERMS)
    here.send([exposure("y", "AB"[n % 2], f"v{n}", T0, account="shared") for n in range(200)])
    here.import_(there.export("x"))
    here.finish_import("x")
    here.send([exposure("x", "B", "u0", T0 + 5 * HOUR)])
    assert here.events("x").repeated_exposures == 1


def test_the_visitors_of_final_batches_make_no_account_suspect(ageing):
    rig = Rig()
    rig.apply("x", **TERMS)
    rig.send([*visits(range(40), T0), exposure("x", "A", "other", T0 + 2 * HOUR)], T0 + 4 * HOUR)
    rig.events("x")
    rig.send(visits(range(40, 70), T0 + 4 * HOUR))
    assert rig.events("x").repeated_exposures == 69


def test_parting_someone_whose_order_counted_leaves_anothers_late_order_in_the_totals():
    rig = Rig()
    rig.apply("x")
    rig.send([exposure("x", "A", unit, T0) for unit in ("tablet", "slow")])
    rig.send([conversion("cart", "tablet", T0 + 9 * HOUR, account="second")])
    rig.send([conversion("buy", "phone", T0 + 10 * HOUR, account="second")])
    rig.advance(T0 + 8 * DAY + 3 * HOUR)
    rig.send([conversion("buy", "slow", T0 + 2 * HOUR)])
    assert rig.events("x").late_conversions == 1
    rig.send([conversion("cart", "tablet", T0 + 5, account="first")])
    events = rig.events("x")
    assert (events.late_conversions, events.conversions_without_exposure) == (1, 1)


def test_a_short_remember_does_not_drop_the_batch_length_of_rows_that_have_yet_to_age(ageing):
    terms = TERMS | {"lateness": "0", "remember": "4h"}
    rig = Rig()
    rig.apply("x", **terms)
    for hour in range(1, 20):
        rig.send([exposure("x", "A", "u", T0 + hour * HOUR)], T0 + hour * HOUR)
        if hour == 1:
            rig.apply("x", **terms | {"batch": "2h"})
    rig.advance(T0 + 2 * DAY)
    assert [(start - T0) // HOUR for start in rig.batches("x")] == [1, 4, 8, 12, 16]
