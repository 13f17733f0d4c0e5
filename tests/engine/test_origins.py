"""The links and distrust that an import brings from other topics hold only for the experiments from there."""

import random

import pytest

from orts_worker.counting import runs
from orts_worker.deciding.actions import Reset
from orts_worker.engine.log.records import IMPORTING, Backfilled, Reposition, Sync
from tests.engine.rig import Rig
from tests.plain import HOUR, T0, conversion, exposure, link

TERMS = {"window": "2h", "grace": "0", "reward": "value"}


@pytest.fixture(autouse=True)
def small_runs(monkeypatch):
    monkeypatch.setattr(runs, "LARGEST_RUN", 60)


def site(*keys, like=None):
    rig = Rig(now=T0 + 20 * HOUR, topic_id=like and like.topic_id)
    for key in keys:
        rig.apply(key, **TERMS)
    return rig


def traffic(rng, keys, hour, shared=None):
    """Four hours of a site that numbers its visitors and accounts from 0, as other sites do.

    Half of its visitors sign in to the `shared` account, if it has one.
    """
    for _ in range(300 * len(keys) if shared else 150):
        unit, time = f"u{rng.randrange(600)}", T0 + hour * HOUR + rng.randrange(4 * HOUR)
        signed_in = {"account": f"a{rng.randrange(30)}"} if rng.random() < 0.2 else {}
        signed_in = {"account": shared} if shared and rng.random() < 0.5 else signed_in
        yield exposure(rng.choice(keys), rng.choice("AB"), unit, time, **signed_in)
        if rng.random() < 0.3:
            yield conversion("buy", unit, time, value=rng.randrange(9), id=str(rng.random()), **signed_in)
        if rng.random() < 0.05:
            yield link(unit, f"u{rng.randrange(600)}", time)


def bring(rig, export, key):
    rig.import_(export)
    while rig.command(key, Sync()) == IMPORTING:
        rig.restart()


def counted(rig, key):
    rig.advance(T0 + 40 * HOUR)
    return rig.batches(key, ("exposures", "conversions", "value_sum")), rig.events(key)


def units(rig, key):
    return sum(arm[0] for arms in counted(rig, key)[0].values() for arm in arms.values())


def pair(key, hour):
    return [exposure(key, "A", unit, T0 + hour * HOUR) for unit in ("one", "two")]


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("distrusted", ["nowhere", "there", "here", "later"])
def test_each_counts_as_if_it_had_read_its_old_topics_and_these_but_no_others(distrusted, seed):
    rng, keys = random.Random(seed), ["here", "first", "second"]
    calm, mixed = {key: site(key) for key in keys}, site("here")
    exports = {}
    for account, key in enumerate(keys[1:]):
        shared = f"a{account}" if distrusted == "there" else None
        calm[key].send([*traffic(rng, [key], 0, shared), *traffic(rng, [key], 4)], T0 + 8 * HOUR)
        exports[key] = calm[key].export(key)
    before = [*traffic(rng, ["here"], 0, "a0" if distrusted == "here" else None), *traffic(rng, ["here"], 4)]
    for key, rig in [("here", mixed), *calm.items()]:
        if distrusted == "here" and key != "here":
            rig.apply("here", **TERMS)
        rig.send(before, T0 + 8 * HOUR)
    for key, export in exports.items():
        bring(mixed, export, key)
    for hour in (8, 12):
        since = list(traffic(rng, keys, hour, "a0" if (distrusted, hour) == ("later", 12) else None))
        for rig in (mixed, *calm.values()):
            rig.send(since, T0 + (hour + 4) * HOUR)
        mixed.restart()
    onward = {key: site() for key in keys}
    for key, rig in calm.items():
        for each in (rig, mixed):
            each.apply(key, **TERMS, remember="6h")
        bring(onward[key], mixed.export(key), key)
    for key, rig in calm.items():
        batches, events = counted(mixed, key)
        assert counted(onward[key], key)[1] == events
        assert onward[key].allocation(key)["arms"] == mixed.allocation(key)["arms"]
        expected, expected_events = counted(rig, key)
        # Batches that closed before an import were audited where they closed.
        assert len(batches) >= 10 and batches == {start: expected[start] for start in batches}
        assert mixed.allocation(key)["arms"] == rig.allocation(key)["arms"]
        assert events == expected_events or key != "here"
    assert bool(mixed.shard.distrusted) == (distrusted != "nowhere")


def test_links_that_come_while_a_shard_has_only_imports_hold_for_a_new_experiment():
    there, here = site("x"), site()
    there.send([link("other", "people", T0)])
    bring(here, there.export("x"), "x")
    here.send([link("one", "two", T0)])
    here.apply("y", **TERMS)
    here.send(pair("x", 1) + pair("y", 1))
    assert (units(here, "x"), units(here, "y")) == (1, 1)


def test_a_backup_that_is_restored_on_recreated_topics_has_the_orders_read_since():
    rig = site("x", "y")
    rig.send([link("other", "people", T0), *pair("x", 1)])
    backup = rig.export("x")
    rig.send([conversion("buy", "one", T0 + 2 * HOUR, value=3)])
    rig.forget_records()
    rig.topic_id = "recreated"
    rig.append(Reposition("events", {0: 0}, recreated=True))
    bring(rig, backup, "x")
    assert counted(rig, "x")[0] == {T0 + HOUR: {"A": (2, 1, 3)}}
    assert not [name for name in rig.stored if "imported" in name]


def test_imported_links_last_while_their_person_is_remembered_and_then_go(moved):
    moved.apply("x", **TERMS, remember="10d", lateness="1h")
    moved.apply("y", **TERMS, remember="10d", lateness="1h")
    for day in range(1, 61):
        moved.advance(T0 + day * 24 * HOUR)
        if day in (9, 18, 27):
            moved.send([exposure("x", "A", "two" if day == 18 else "one", moved.now)])
    assert list(moved.batches("x")) == [T0 + day * 24 * HOUR for day in (9, 27)]
    assert not [name for name in moved.stored if "links" in name]


def test_an_account_that_is_distrusted_elsewhere_is_still_one_person_here():
    there, here = site("x"), site("y")
    there.send([exposure("x", "AB"[n % 2], f"u{n}", T0, account="1") for n in range(120)])
    here.send([exposure("y", "A", device, T0, account="1") for device in ("phone", "laptop")])
    bring(here, there.export("x"), "x")
    here.send([exposure(key, "A", "tablet", T0 + HOUR, account="1") for key in "xy"])
    assert (units(here, "x"), units(here, "y")) == (121, 1)
    assert here.shard.distrusted == there.shard.distrusted != []


def test_an_account_that_an_import_finds_shared_on_these_topics_is_distrusted_for_all(moved):
    moved.send([exposure("x", "AB"[n % 2], f"u{n}", T0, account="shared") for n in range(200)])
    moved.send([exposure("y", "AB"[n % 2], f"v{n}", T0, account="shared") for n in range(40)])
    moved.declare("x", None)
    assert units(moved, "y") == 40


def test_exposures_from_other_topics_make_no_account_suspect_here():
    there, here = site("x"), site("y")
    there.send([exposure("x", "AB"[n % 2], str(n), T0) for n in range(100)])
    here.send([exposure("y", "A", str(n), T0, account="firm") for n in range(60)])
    for rig in (there, here):
        bring(here, rig.export("x"), "x")
        here.send([exposure("y", "A", "0", T0 + 1, account="firm")])
    assert (units(here, "x"), units(here, "y")) == (100, 1)


@pytest.fixture
def moved():
    """A site with "y" of its own, and "x" from a site on which "one" and "two" are one person."""
    there, here = site("x"), site("y")
    there.send([link("one", "two", T0)])
    bring(here, there.export("x"), "x")
    return here


@pytest.mark.parametrize("to", ["itself", "the same topics", "a third site"])
def test_its_links_stay_its_own_through_a_second_import(moved, to):
    rig = moved if to == "itself" else site("y", like=moved if to == "the same topics" else None)
    bring(rig, moved.export("x"), "x")
    rig.send(pair("x", 1) + pair("y", 1))
    assert (units(rig, "x"), units(rig, "y")) == (1, 2)


def test_they_do_not_reach_an_experiment_that_moves_on_with_it(moved):
    third = site()
    moved.send([])
    for key in "xy":
        bring(third, moved.export(key), key)
    third.send(pair("x", 1) + pair("y", 1))
    assert (units(third, "x"), units(third, "y")) == (1, 2)


def test_a_new_link_and_a_backfill_reach_it(moved):
    moved.send([*pair("x", 1), *pair("y", 1), exposure("x", "B", "three", T0 + 2 * HOUR)])
    moved.command("x", Reset())
    moved.backfill("x", "run")
    moved.command("x", Backfilled(0))
    assert moved.allocation("x")["open"]["B"]["exposures"] == 1
    moved.send([link("three", "one", T0)])
    assert (units(moved, "x"), units(moved, "y")) == (1, 2)


@pytest.mark.parametrize("end", ["removed", "replaced"])
def test_its_links_go_with_it(moved, end):
    if end == "removed":
        moved.declare("x", None)
        moved.apply("x", **TERMS)
    else:
        bring(moved, site("x", like=moved).export("x"), "x")
    moved.restart()
    moved.send(pair("x", 1))
    assert units(moved, "x") == 2
    assert not [name for name in moved.stored if "links" in name]


def test_exports_that_name_no_topics_keep_their_links_apart():
    one, other, here = site("x"), site("y"), site()
    one.send([link("one", "two", T0)])
    other.send([link("other", "people", T0)])
    for key, rig in {"x": one, "y": other}.items():
        bring(here, rig.export(key, names_topics=False), key)
    here.send(pair("x", 1) + pair("y", 1))
    assert (units(here, "x"), units(here, "y")) == (1, 2)


def test_a_link_of_ours_that_an_import_has_used_does_not_pass_for_one_from_its_site():
    far, near, here = site("x"), site("y"), site("z")
    far.send([link("one", "two", T0)])
    near.send([link("device", "user", T0), *pair("y", 1)])
    here.send([link("device", "user", T0)])
    bring(here, far.export("x", names_topics=False), "x")
    here.now = T0 + 240 * HOUR
    here.send([exposure("x", "A", "device", here.now)])
    here.restart()
    bring(here, near.export("y", names_topics=False), "y")
    assert units(here, "y") == 2


@pytest.mark.parametrize("names_topics", [True, False])
def test_experiments_from_one_site_store_its_links_once(names_topics):
    first, here, sizes = site(), site("y"), []
    for number, key in enumerate("abcde"):
        # Format 1 exported only the links since an experiment's oldest open window.
        there = site(key, like=first)
        there.send([link(f"d{n}", f"u{n}", T0 + n * 1000) for n in range(100 * number, 500)])
        bring(here, there.export(key, names_topics=names_topics), key)
        here.restart()
        sizes.append(sum(len(data) for name, data in here.stored.items() if "links" in name))
    assert 0 < sizes[0] == sizes[-1]
