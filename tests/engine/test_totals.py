"""The `events` totals are those of an undisturbed run, whatever is imported and read again."""

import random
from itertools import chain

import pytest

from orts_worker.counting import runs
from orts_worker.deciding.actions import Reset
from orts_worker.engine.log.records import Backfilled, Reposition, Sync
from tests.engine.rig import Rig, visitors
from tests.plain import HOUR, T0, conversion, exposure, link

PARTITIONS = {"events": 2, "orders": 1}
SOURCES = [("events", 0), ("events", 1), ("orders", 0)]
TERMS = {"window": "2h", "grace": "0", "lateness": "6h", "starts": "2026-01-05T01:00:00Z"}
TERMS["metrics"] = {"revenue": {"goal": "buy", "reward": "value"}}
NEIGHBOURS = [None, {"goal": "other"}, {"goal": "buy"}, TERMS]
# Event time stands at this hour from the export on, so the same batches are final in every run.
NOW = 20
FINAL = NOW - 8


@pytest.fixture(autouse=True)
def small_runs(monkeypatch):
    monkeypatch.setattr(runs, "LARGEST_RUN", 60)


def traffic(rng, start, end, linked=True, units=120):
    """One chunk between two hours, with repeats, logins, links, and conversions that name the experiment."""
    messages = {source: [] for source in SOURCES}
    for _ in range(40):
        n, time = rng.randrange(units), T0 + rng.randrange(start * HOUR, end * HOUR)
        signed_in = rng.choice([{}, {}, {"account": f"a{n // 2}"}]) if linked else {}
        more = rng.choice([{}, {"id": f"{n}-{time}"}, {"experiment": "x"}])
        events = [exposure("x", rng.choice("AAB"), f"u{n}", time, **signed_in)] * 3
        events += [conversion("buy", f"u{n}", time, value=n, **more)] * 2
        events += [link(f"u{n}", f"u{n ^ 2}", time)] * linked
        messages[rng.choice(SOURCES)].append(rng.choice(events))
    return messages, dict.fromkeys(SOURCES, T0 + end * HOUR)


def late_traffic(rng):
    """One chunk of events from the past, of which some are past `lateness` and one is retried."""
    messages, progress = traffic(rng, FINAL, NOW)
    for n in range(3):
        time = T0 + rng.randrange(FINAL * HOUR)
        messages[rng.choice(SOURCES)] += [
            exposure("x", "A", f"u{n}", time),
            conversion("buy", f"regular{rng.randrange(5)}", rng.choice([time, T0 + 2 * HOUR])),
        ]
    messages[rng.choice(SOURCES)].append(conversion("buy", "u0", T0 + NOW * HOUR, id="retried"))
    return messages, progress


def deployment(neighbour, like=None):
    rig = Rig(PARTITIONS, now=T0 + NOW * HOUR, topic_id=like and like.topic_id)
    if neighbour:
        rig.apply("y", **neighbour)
    return rig


def deliver(rig, chunks):
    for chunk in chunks:
        rig.deliver(*chunk)
        rig.command("", Sync())


def backfill(rig, offsets, records=None):
    rig.finish_import("x")
    run = f"run{len(rig.log)}"
    for source, start in zip(SOURCES, offsets, strict=True):
        rig.backfill("x", run, records, start, source)
    rig.restart()


def outcome(rig):
    rig.finish_import("x")
    return rig.events("x"), rig.allocation("x")["open"], rig.allocation("x")["batches"]


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("way", ["over itself", "after a removal", "ahead", "behind", "from the start"])
def test_totals_after_an_import_and_backfills_are_those_of_an_undisturbed_run(way, seed):
    rng = random.Random(f"{way}{seed}")
    neighbour = rng.choice(NEIGHBOURS)
    calm, old = deployment(neighbour), deployment(neighbour)
    # No backfill here reads what came before the declaration, since it would rightly add it.
    undeclared = {source: [conversion("buy", f"u{n}", T0 + HOUR) for n in range(9)] for source in SOURCES}
    regulars = {SOURCES[0]: [exposure("x", "A", f"regular{n}", T0 + HOUR) for n in range(4)]}
    before = [(regulars, {}), *(traffic(rng, hour, hour + 4) for hour in range(0, NOW, 4)), late_traffic(rng)]
    between, during, after = ([late_traffic(rng) for _ in range(2)] for _ in range(3))
    for rig in (calm, old):
        rig.deliver(undeclared, {})
        rig.apply("x", **TERMS)
        deliver(rig, before)
    export, chunks = old.export("x"), [(undeclared, {}), *before, *between, *during]
    deliver(calm, between + during)

    read = {"behind": 3, "from the start": 0}.get(way, len(chunks) - len(during))
    if way in ("over itself", "after a removal"):
        deliver(new := old, between)
    else:
        deliver(new := deployment(rng.choice(NEIGHBOURS), like=old), chunks[:read])
    if way == "after a removal":
        new.declare("x", None)
    new.import_(export, finish=False, awaits_backfill=read > 0)
    # Ingest goes on for a moment before it hears of the experiment.
    heard = read + 1 if read else 0
    deliver(new, chunks[read:heard])
    new.declare("x", new.shard.experiments["x"].declaration)
    new.restart()
    deliver(new, chunks[heard:])
    if read:
        backfill(new, [rng.randrange(9, 150) for _ in SOURCES], records=rng.randrange(40))
        backfill(new, [9, 9, 9])
        new.command("x", Backfilled(0))
    assert outcome(new) == outcome(calm)

    for chunk in after:
        for rig in (calm, new):
            deliver(rig, [chunk])
        if rng.random() < 0.3:
            new.import_(new.export("x"), awaits_backfill=True)
        backfill(new, [rng.randrange(9, 150) for _ in SOURCES], records=rng.choice([None, 30]))
        new.command("x", Backfilled(0))
        assert outcome(new) == outcome(calm)
    assert min(calm.events("x").late_exposures, calm.events("x").late_conversions) > 0
    for rig in (calm, new):
        rig.advance(T0 + 2 * NOW * HOUR)
    assert new.allocation("x")["arms"] == calm.allocation("x")["arms"]
    assert revenue(new) == revenue(calm)


@pytest.mark.parametrize(("seed", "remember"), [(0, "90d"), (1, "90d"), (2, "12h")])
@pytest.mark.parametrize("way", ["over itself", "ahead", "from the start"])
def test_an_export_that_is_older_than_lateness_catches_up_with_the_totals(way, seed, remember):
    rng = random.Random(f"{way}{seed}")
    # A link would join people in batches that the original had made final before it came.
    chunks = [traffic(rng, hour, hour + 4, linked=False, units=30) for hour in range(0, 60, 4)]
    calm = deployment(rng.choice(NEIGHBOURS))
    calm.apply("x", **TERMS, remember=remember)
    deliver(calm, chunks[:4])
    export = calm.export("x")
    deliver(calm, chunks[4:])
    expected = calm.events("x")

    new = calm if way == "over itself" else deployment(rng.choice(NEIGHBOURS), like=calm)
    deliver(new, chunks if way == "ahead" else [])
    new.import_(export, awaits_backfill=way != "from the start")
    deliver(new, chunks if way == "from the start" else [])
    backfill(new, [0, 0, 0])
    new.command("x", Backfilled(0))
    assert new.events("x") == expected
    assert min(expected.units_in_two_arms, expected.conversions_before_exposure) > 0


@pytest.mark.parametrize("neighbour", [None, TERMS], ids=["alone", "beside another"])
@pytest.mark.parametrize("way", ["ahead", "from the start", "while importing"])
def test_an_import_on_mirrored_topics_counts_each_event_once(way, neighbour):
    rng, hour = random.Random(way), T0 + (NOW - 1) * HOUR
    before = [traffic(rng, start, start + 4) for start in range(0, NOW, 4)]
    twins = [exposure("x", "A", "twice", hour), *[conversion("buy", "twice", hour, value=5)] * 2]
    before.append(({SOURCES[0]: twins}, {}))
    # The export lacks these, although the first two chunks are dated before its end.
    slow = [*visitors("x", hour, A=(5, 3)), conversion("buy", "twice", hour + 1, value=1)]
    slow += [conversion("buy", "twice", hour + 3 * HOUR // 4, value=2, id="order"), twins[-1]]
    returning = [exposure("x", "B", unit, T0 + NOW * HOUR) for unit in ("twice", "slower", f"A{hour}-0")]
    since = [slow, [*returning, exposure("x", "A", "slower", hour)]]
    since = [({SOURCES[1]: messages}, {}) for messages in since]
    calm, new = deployment(None), deployment(neighbour)
    calm.apply("x", **TERMS)
    deliver(calm, before)
    export = calm.export("x")
    deliver(calm, since)

    # Every record has another offset in the mirror.
    new.deliver({source: [conversion("other", "u", T0)] * 1_000 for source in SOURCES}, {})
    deliver(new, before + since if way == "ahead" else [])
    new.import_(export, awaits_backfill=way == "ahead")
    if way == "from the start":
        new.finish_import("x")
    if way != "ahead":
        deliver(new, before + since)
        assert outcome(new) == outcome(calm)
    for _ in range(2):
        backfill(new, [1_000] * 3)
        new.command("x", Backfilled(0))
        assert outcome(new) == outcome(calm)
        new.import_(new.export("x"), awaits_backfill=True)
    new.finish_import("x")
    new.command("x", Backfilled(0))
    for rig in (calm, new):
        rig.advance(T0 + 2 * NOW * HOUR)
    assert revenue(new) == revenue(calm)


def mirror(events, shift, *keys):
    """A deployment that has read these events, each at an offset of its own."""
    rig = Rig(now=T0 + HOUR)
    for key in keys:
        rig.apply(key, reward="value")
    rig.send([conversion("other", "u", T0)] * shift + events, T0 + HOUR)
    return rig


@pytest.mark.parametrize("named", [False, True], ids=["shared", "named"])
@pytest.mark.parametrize("imports", ["x", "x y", "x x", "x own"])
def test_a_mirrored_order_has_its_value_once_whatever_else_is_imported(imports, named):
    units = [f"u{n}" for n in range(20)]
    events = [exposure(key, "A", unit, T0) for key in "xy" for unit in units]
    orders = [{"experiment": key} for key in "xy"] if named else [{}]
    events += [conversion("buy", unit, T0, value=5, **more) for more in orders * 2 for unit in units]
    rig = mirror(events, 0, "y")
    for shift, name in enumerate(imports.split(), 1):
        key = name.replace("own", "x")
        export = (rig if name == "own" else mirror(events, shift, key)).export(key)
        rig.declare(key, None)
        rig.import_(export, awaits_backfill=True)
        rig.backfill(key, f"run{shift}")
        rig.command(key, Backfilled(0))
        rig.restart()
    rig.advance(T0 + 2 * NOW * HOUR)
    for key in "xy":
        assert rig.batches(key, ("exposures", "conversions", "value_sum")) == {T0: {"A": (20, 20, 200)}}
        assert (rig.events(key).conversions, rig.events(key).conversions_without_exposure) == (40, 0)


@pytest.mark.parametrize("more", [{}, {"experiment": "x"}], ids=["shared", "named"])
@pytest.mark.parametrize(("exported", "read"), [(1, 0), (2, 0), (2, 1)])
def test_mirrored_orders_that_differ_only_in_their_ids_each_count_once(exported, read, more):
    terms = {"metrics": {"net": {"goal": "buy", "reward": "value", "subtract": "refund"}}}
    orders = [
        [
            conversion(goal, "u", T0, value=value, id=id_, **more)
            for goal, value in (("buy", 5), ("refund", 1))
        ]
        for id_ in "ab"
    ]
    old, new = Rig(now=T0 + HOUR), Rig(now=T0 + HOUR)
    for rig, known in (old, exported), (new, read):
        rig.apply("x", **terms)
        rig.send([exposure("x", "A", "u", T0), *chain(*orders[:known])])
    new.import_(old.export("x"))
    for order in orders[read:]:
        new.send(order)
        new.events("x")
    new.backfill("x", "run")
    new.command("x", Backfilled(0))
    new.advance(T0 + 2 * NOW * HOUR)
    assert new.batches("x", ("conversions", "value_sum"), "net") == {T0: {"A": (1, 8)}}
    assert (new.events("x").conversions, new.events("x").conversions_without_exposure) == (2, 0)


@pytest.mark.parametrize("more", [{}, {"experiment": "x"}], ids=["shared", "named"])
def test_an_order_that_is_retried_after_a_move_to_other_topics_counts_once(more):
    order = conversion("buy", "u", T0, value=5, id="order", **more)
    rig = mirror([], 1)
    rig.import_(mirror([exposure("x", "A", "u", T0), order], 0, "x").export("x"))
    rig.advance(T0 + 2 * HOUR)
    rig.send([order])
    assert (rig.events("x").conversions, rig.events("x").conversions_without_exposure) == (1, 0)


def revenue(rig):
    batches = rig.batches("x", ("exposures", "conversions", "value_sum"), "revenue")
    return {start: arms for start, arms in batches.items() if start >= T0 + (NOW - 2) * HOUR}


@pytest.mark.parametrize("missed", ["the experiment", "an arm", "a reset"])
def test_a_partial_backfill_adds_every_exposure_that_it_reads_once(missed):
    rig = Rig()
    if missed != "the experiment":
        rig.apply("x", arms=["A", "B"] if missed == "an arm" else ["A", "B", "C"])
    rig.send([exposure("x", "C", f"c{n % 10}", T0) for n in range(30)])
    rig.apply("x", arms=["A", "B", "C"])
    if missed == "a reset":
        rig.command("x", Reset())
    rig.send([exposure("x", "A", f"a{n}", T0) for n in range(100)])
    for run, (start, exposures) in enumerate([(10, 120), (15, 120), (0, 130)]):
        rig.backfill("x", str(run), start=start, records=50)
        assert (rig.events("x").exposures, rig.events("x").repeated_exposures) == (exposures, exposures - 110)


def test_a_partial_backfill_adds_only_the_conversions_that_it_reads_and_none_to_another_experiment():
    rig = Rig()
    rig.send([conversion("buy", f"v{n}", T0) for n in range(30)])
    rig.apply("y")
    rig.send([conversion("buy", f"u{n}", T0) for n in range(30)])
    rig.apply("x")
    for start, conversions in (50, 10), (10, 50):
        rig.backfill("x", str(start), start=start)
        rig.command("x", Backfilled(0))
        assert (rig.events("x").conversions, rig.events("y").conversions) == (conversions, 30)


def test_offsets_that_a_topic_gives_again_are_not_taken_for_missed_records():
    rig, visits = Rig(), [exposure("x", "A", f"u{n % 10}", T0) for n in range(30)]
    rig.send(visits)
    rig.apply("x")
    rig.append(Reposition("events", {0: 0}))
    rig.forget_records()
    rig.send(visits)
    rig.backfill("x", "run")
    assert rig.events("x").exposures == 30


def imported_ahead_of_its_shard(read):
    """A rig that has read only so many of its export's records, and those records."""
    old, before = Rig(), visitors("x", T0, A=(50, 50))
    old.apply("x")
    old.send(before)
    new = Rig(topic_id=old.topic_id)
    new.import_(old.export("x"))
    new.send(before[:read])
    new.finish_import("x")
    return new, before


@pytest.mark.parametrize("read", [0, 20])
def test_a_topic_that_is_recreated_before_an_import_has_caught_up_adds_to_the_totals(read):
    new, _ = imported_ahead_of_its_shard(read)
    new.append(Reposition("events", {0: 0}, recreated=True))
    new.forget_records()
    new.restart()
    new.send(visitors("x", T0, B=(50, 50)))
    assert (new.events("x").exposures, new.events("x").conversions) == (100, 100)


@pytest.mark.parametrize(("read", "recovered"), [(20, False), (80, False), (80, True)])
@pytest.mark.parametrize("kept", [60, 100])
def test_records_that_replace_an_exports_in_a_truncated_topic_add_to_the_totals(read, recovered, kept):
    new, before = imported_ahead_of_its_shard(read)
    new.send(before[read:kept])
    new.change_leader(kept)
    if recovered:
        new.append(Reposition("events", {0: kept}))
    new.restart()
    new.send(visitors("x", T0, B=(10, 10)) * 3)
    totals = new.events("x")
    assert (totals.exposures, totals.repeated_exposures, totals.conversions) == (80, 20, 80)


@pytest.mark.parametrize("recovered", [False, True])
@pytest.mark.parametrize("read", [20, 60])
def test_a_truncation_that_was_read_past_before_an_import_loses_no_repeats(read, recovered):
    rig, since = Rig(), visitors("x", T0, B=(10, 10)) * 3
    rig.apply("x")
    rig.send(visitors("x", T0, A=(50, 50)))
    export = rig.export("x")
    rig.change_leader(60)
    if recovered:
        rig.append(Reposition("events", {0: 60}))
    rig.send(since[:read])
    rig.change_leader(60 + read)
    rig.send(since[read:])
    rig.restart()
    rig.import_(export, awaits_backfill=True)
    rig.backfill("x", "run", start=60)
    rig.command("x", Backfilled(0))
    totals = rig.events("x")
    assert (totals.exposures, totals.repeated_exposures, totals.conversions) == (80, 20, 80)


def test_what_is_stored_does_not_grow_with_imports_and_backfills():
    rig, sizes = Rig(), []
    rig.send([exposure("x", "A", "early", T0)] * 200)
    rig.apply("x", **TERMS)
    for day in range(1, 13):
        rig.advance(T0 + day * 24 * HOUR)
        export = rig.export("x")
        rig.send([exposure("x", "A", "regular", rig.now)] * 20)
        rig.import_(export, awaits_backfill=True)
        rig.backfill("x", f"killed{day}", start=10 * day, records=3)
        rig.backfill("x", f"run{day}", start=180 + 20 * day)
        rig.command("x", Backfilled(0))
        rig.send([])
        sizes.append(len(rig.shard.experiments["x"].parts()["enrolment"]))
    assert sizes[-1] == sizes[2]
