"""An import comes in steps. It changes nothing until it is whole, and holds up no order after that."""

import pytest

from orts_worker.counting import runs
from orts_worker.counting.table import Table
from orts_worker.deciding.actions import Close, Disable, Enable, Reset
from orts_worker.engine.imports import split_import
from orts_worker.engine.log.records import IMPORTING, Backfilled, Import, Sync
from orts_worker.messages.errors import InvalidInput
from tests.engine.rig import Rig, load_export
from tests.plain import HOUR, MINUTE, SECOND, T0, conversion, exposure, link, plain_join, untidy_stream

DAY = 24 * HOUR
ARMS = ["A", "B", "C"]
EVENTS = untidy_stream(4_000, ["x"], ARMS, "buy", hours=60, window=DAY)
EXPORTED = 3_000


@pytest.fixture(autouse=True)
def small_runs(monkeypatch):
    monkeypatch.setattr(runs, "LARGEST_RUN", 200)


@pytest.fixture
def old():
    old = Rig()
    old.apply("x", arms=ARMS)
    for start in range(0, EXPORTED, 100):
        old.send(EVENTS[start : start + 100], EVENTS[start + 100]["time"])
    return old


def in_records(rig):
    return split_import("x", Import(len(rig.log), 0, load_export(rig.export("x"), "it").parts), "run")


def size(fields):
    return sum(len(data or b"") for data in fields.values())


def rows_in(fields):
    kinds = ("join/exposures/", "join/conversions/")
    return sum(len(Table.load(data)) for name, data in fields.items() if name.startswith(kinds))


def test_orders_are_obeyed_and_no_batch_closes_until_an_import_has_ended_by_itself(old):
    closed, shares, new = old.batches("x"), old.allocation("x")["shares"], Rig()
    new.import_(old.export("x"))
    new.send(EVENTS[EXPORTED:], T0 + 120 * HOUR)
    assert (new.allocation("x")["shares"], new.audit) == (shares, [])
    new.command("x", Disable("C"))
    assert (new.allocation("x")["shares"]["C"], new.command("x", Sync())) == (0, IMPORTING)
    with pytest.raises(InvalidInput, match="still being imported"):
        new.command("x", Close())
    for _ in range(40):
        new.restart()
        new.now += SECOND
        new.send([])
    new.checkpoint()
    assert {batch.revision for batch in new.audit} == {0}
    assert closed | new.batches("x") == plain_join(EVENTS, "x", ARMS, "buy", HOUR, DAY)


def test_no_checkpoint_of_an_import_writes_much_of_it(old):
    (rows, action), new, written = in_records(old), Rig(), []
    for record in rows:
        new.append(record)
        written.append(size(new.checkpoint()))
    checkpoint = new.checkpoint
    new.checkpoint = lambda: written.append(size(checkpoint()))
    new.command("x", action)
    new.finish_import("x")
    assert max(written) < size(new.stored) / 2


def test_an_import_that_dies_before_its_command_changes_nothing_and_is_cleared_away(old):
    rows, action = in_records(old)
    old.send(EVENTS[EXPORTED:], T0 + 120 * HOUR)
    for record in rows:
        old.append(record)
    old.restart()
    old.advance(old.now + 11 * MINUTE)
    with pytest.raises(InvalidInput, match="run it again"):
        old.command("x", action)
    assert not [name for name in old.stored if name.startswith("import")]
    assert old.batches("x") == plain_join(EVENTS, "x", ARMS, "buy", HOUR, DAY)


def test_an_arm_that_is_disabled_while_the_rows_come_stays_disabled(old):
    (first, *rest), action = in_records(old)
    old.append(first)
    for command in Disable("B"), Disable("C"), Enable("B"):
        old.command("x", command)
    old.checkpoint()
    old.restart()
    for record in rest:
        old.append(record)
    old.command("x", action)
    old.finish_import("x")
    shares = old.allocation("x")["shares"]
    assert (shares["B"] > 0, shares["C"]) == (True, 0)


def test_a_reset_ends_an_import(old):
    old.import_(old.export("x"))
    old.command("x", Reset())
    assert not [name for name in old.stored if name.startswith("import")]
    assert (old.command("x", Sync()), old.allocation("x")["open"]) == ("done", {})


def test_an_import_over_itself_holds_and_counts_nothing_twice(old):
    old.now += 5 * DAY
    counted, held = old.events("x"), rows_in(old.stored)
    old.import_(old.export("x"), awaits_backfill=True)
    old.finish_import("x")
    old.command("x", Backfilled(1000 * (T0 + 10 * DAY)))
    assert old.events("x") == counted
    assert rows_in(old.stored) <= held


def test_a_visitor_who_returns_before_the_import_has_remembered_them_is_a_repeat():
    old, new, later = Rig(), Rig(), T0 + 10 * DAY
    old.apply("x")
    old.send([exposure("x", "A", f"u{n}", T0) for n in range(5_000)])
    for _ in range(60):
        old.advance(later)
    new.import_(old.export("x"))
    returning = [exposure("x", "B", f"u{n}", later) for n in range(0, 5_000, 50)]
    returning += [link(f"u{n}", f"phone{n}", later) for n in range(50)]
    returning += [exposure("x", "B", f"phone{n}", later) for n in range(50)]
    new.send([*returning, exposure("x", "B", "stranger", later), conversion("buy", "u0", later)])
    assert new.command("x", Sync()) == IMPORTING
    new.finish_import("x")
    new.advance(later + 2 * DAY)
    assert new.batches("x") == {later: {"B": (1, 0)}}


def test_events_that_come_during_an_import_are_counted_as_if_they_had_come_after_it(old):
    export, during, after = old.export("x"), Rig(), Rig()
    for rig in (during, after):
        rig.import_(export)
    after.finish_import("x")
    assert after.events("x") == old.events("x")
    for rig in (during, after):
        rig.send(EVENTS[EXPORTED:], EVENTS[-1]["time"])
    assert during.command("x", Sync()) == IMPORTING
    assert during.allocation("x")["events"] == old.allocation("x")["events"]
    during.finish_import("x")
    assert during.events("x") == after.events("x")


TIDY = sorted(
    (each for each in EVENTS if each["type"] != "link" and T0 <= each["time"] < T0 + 60 * HOUR),
    key=lambda each: each["time"],
)


def counting(events, rig=None, **fields):
    rig = rig or Rig(now=T0 + 70 * HOUR)
    rig.apply("x", arms=ARMS, **fields)
    rig.send(events, events[-1]["time"])
    return rig


def received(rig):
    """The totals that no later event can move from one kind to another."""
    totals = rig.events("x")
    kinds = ("exposures", "repeated_exposures", "late_exposures", "unenrolled_exposures", "conversions")
    return {kind: getattr(totals, kind) for kind in kinds}


def import_and_backfill(rig, export):
    rig.import_(export, awaits_backfill=True)
    rig.finish_import("x")
    rig.backfill("x", f"run{len(rig.log)}")
    rig.command("x", Backfilled(T0 + 20 * HOUR))


def test_an_import_over_itself_changes_no_total():
    rig = counting(TIDY)
    totals = rig.events("x")
    for _ in range(2):
        import_and_backfill(rig, rig.export("x"))
        assert rig.events("x") == totals


@pytest.mark.parametrize("fields", [{}, {"ends": "2026-01-05T20:00:00Z"}], ids=["running", "ended"])
@pytest.mark.parametrize("way", ["over itself", "beside another", "read from the start"])
def test_totals_after_an_import_are_those_of_an_undisturbed_run(way, fields):
    old = counting(TIDY[:2_000], **fields)
    export, new = old.export("x"), Rig(now=T0 + 70 * HOUR)
    old.send(TIDY[2_000:])
    expected = received(old)
    if way == "read from the start":
        new.import_(export)
        new.finish_import("x")
        new.send(TIDY)
    elif way == "beside another":
        new.apply("y", arms=ARMS, goal="other")
        new.send(TIDY)
        import_and_backfill(new, export)
    else:
        import_and_backfill(new := old, export)
    assert received(new) == expected
    new.backfill("x", "once more")
    new.command("x", Backfilled(0))
    assert received(new) == expected


def test_a_backfill_of_a_part_of_the_topic_adds_the_exposures_that_are_new():
    rig = Rig()
    rig.apply("x", arms=["A", "B"])
    rig.send([exposure("x", "C", f"c{n}", T0) for n in range(30)])
    rig.send([exposure("x", "A", f"a{n}", T0) for n in range(100)])
    rig.apply("x", arms=ARMS)
    rig.backfill("x", "run", records=50)
    rig.command("x", Backfilled(0))
    assert (rig.events("x").exposures, rig.events("x").repeated_exposures) == (130, 0)
