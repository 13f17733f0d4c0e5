"""Late events, backfills and imports amend batches, at a cost that does not grow with their number."""

import pytest

from orts_worker.deciding.actions import Close, Reset
from orts_worker.engine.log.records import Backfilled
from tests.engine.rig import Rig, statistics, visitors
from tests.plain import (
    HOUR,
    MINUTE,
    SECOND,
    T0,
    conversion,
    counts,
    exposure,
    link,
    plain_join,
    untidy_stream,
)

DAY = 24 * HOUR
ARMS = ["A", "B", "C"]
# With the defaults, the first batch closes then.
CLOSE = T0 + 26 * HOUR


@pytest.fixture
def rig():
    rig = Rig()
    rig.apply("x")
    rig.send([exposure("x", "A", "u", T0), exposure("x", "B", "v", T0)])
    rig.advance(CLOSE)
    return rig


def revisions(rig):
    rig.checkpoint()
    return [batch.revision for batch in rig.audit]


@pytest.mark.parametrize(("delay", "amends"), [(7 * DAY - 1, True), (7 * DAY, False)])
def test_an_event_amends_its_batch_for_seven_days_and_is_then_reported_late(rig, delay, amends):
    rig.send([link("v", "account", T0)])
    rig.advance(CLOSE + delay)
    rig.send([conversion("buy", "u", T0 + 1), conversion("buy", "account", T0), exposure("x", "A", "w", T0)])
    assert rig.batches("x") == {T0: {"A": (2, 1), "B": (1, 1)} if amends else {"A": (1, 0), "B": (1, 0)}}
    events = rig.events("x")
    assert (events.late_exposures, events.late_conversions) == ((0, 0) if amends else (1, 2))
    assert revisions(rig) == [0, 1][: 1 + amends]


def test_an_amendment_is_published_within_seconds_even_if_event_time_stands_still(rig):
    rig.send([conversion("buy", "u", T0)])
    for _ in range(2):
        rig.now += 3 * SECOND
        rig.send([])
    assert revisions(rig) == [0, 1]
    assert rig.allocation("x")["arms"]["A"]["conversions"] == 1


def test_close_publishes_waiting_amendments_even_with_no_open_batch(rig):
    rig.send([conversion("buy", "u", T0)])
    assert revisions(rig) == [0]
    rig.command("x", Close())
    assert revisions(rig) == [0, 1]
    assert rig.allocation("x")["arms"]["A"]["conversions"] == 1


def test_an_earlier_exposure_moves_its_unit_and_amends_both_batches(rig):
    rig.send([conversion("buy", "u", T0), exposure("x", "B", "u", T0 - 1), exposure("x", "A", "v", T0 - 1)])
    assert rig.batches("x") == {T0 - HOUR: {"A": (1, 0), "B": (1, 1)}}
    assert [(batch.revision, len(batch.arms)) for batch in rig.audit] == [(0, 2), (0, 2), (1, 0)]
    assert rig.events("x").units_in_two_arms == 2


@pytest.mark.parametrize(("gap", "rounds", "most"), [(MINUTE, 600, 10 + 4), (SECOND, 600, 1)])
def test_a_trickle_costs_one_revision_a_period_and_a_flood_a_few(rig, gap, rounds, most):
    for number in range(rounds):
        rig.send([exposure("x", "A", f"late-{number}", T0)])
        rig.advance(rig.now + gap)
    for _ in range(2):
        rig.advance(rig.now + 3 * SECOND)
    assert 1 <= max(revisions(rig)) <= most
    assert rig.batches("x")[T0]["A"] == (rounds + 1, 0)


def test_a_cut_makes_every_batch_so_far_final(rig):
    rig.send([exposure("x", "A", "w", CLOSE), conversion("buy", "u", T0)])
    rig.command("x", Close())
    rig.send([conversion("buy", "w", CLOSE), exposure("x", "B", "w", T0)])
    assert rig.batches("x") == {T0: {"A": (1, 1), "B": (1, 0)}, CLOSE: {"A": (1, 0)}}
    assert (rig.events("x").late_exposures, rig.events("x").late_conversions) == (1, 1)


def test_a_periods_allocation_goes_out_before_its_amendments(rig):
    rig.send([conversion("buy", "u", T0)], CLOSE + HOUR)
    assert revisions(rig) == [0]
    rig.send([])
    assert revisions(rig) == [0, 1]


def test_nothing_from_before_a_reset_is_amended(rig):
    rig.command("x", Reset())
    rig.send([exposure("x", "A", "w", T0)])
    assert rig.batches("x") == {T0: {"A": (1, 0), "B": (1, 0)}}


def test_a_long_window_delays_no_other_metric_and_comes_as_a_revision():
    rig = Rig()
    rig.apply("x", metrics={"refunds": {"goal": "refund", "window": "14d"}})
    rig.send([exposure("x", "A", "u", T0), conversion("buy", "u", T0)])
    rig.advance(CLOSE)
    assert (rig.batches("x"), rig.batches("x", metric="refunds")) == ({T0: {"A": (1, 1)}}, {})
    rig.advance(T0 + 13 * DAY)
    rig.restart()
    rig.send([conversion("refund", "u", T0 + 13 * DAY)])
    rig.advance(T0 + 15 * DAY)
    assert rig.batches("x") == rig.batches("x", metric="refunds") == {T0: {"A": (1, 1)}}
    assert revisions(rig) == [0, 1]


def test_open_counts_follow_the_first_event_at_once_and_later_ones_within_seconds():
    rig = Rig()
    rig.apply("x")
    rig.send([exposure("x", "A", "u", T0)])
    first = rig.allocation("x")
    assert first["open"] == {"A": {"exposures": 1, "conversions": 0}}
    rig.send([conversion("buy", "u", T0)])
    rig.advance(T0 + 5 * SECOND)
    second = rig.allocation("x")
    assert (second["open"]["A"]["conversions"], second["shares"]) == (1, first["shares"])
    rig.advance(T0 + MINUTE)
    assert rig.allocation("x")["version"] == second["version"] > first["version"]


def shop():
    events = untidy_stream(4_000, ["x"], ARMS, "buy", hours=60, window=DAY)
    return [event | {"value": index % 7} for index, event in enumerate(events)]


@pytest.mark.parametrize("others_goal", ["other", "buy"])
def test_a_backfill_equals_an_earlier_declaration_however_often_it_is_run_or_killed(others_goal):
    events, early, late = shop(), Rig(), Rig()
    early.apply("x", arms=ARMS, reward="value")
    late.apply("other", goal=others_goal)
    for rig in (early, late):
        rig.send(events)
        rig.advance(T0 + 70 * HOUR)
    late.apply("x", arms=ARMS, reward="value")
    late.backfill("x", "killed", records=1_500)
    late.restart()
    assert not late.batches("x")
    for run in ("first", "second"):
        late.backfill("x", run)
        assert late.command("x", Backfilled(T0 * 1000)) == "backfilled from 2026-01-05T00:00:00Z"
        assert late.batches("x", ["exposures", "value_sum"]) == early.batches("x", ["exposures", "value_sum"])
        assert late.events("x") == early.events("x")
        assert late.allocation("x")["arms"] == early.allocation("x")["arms"]
        assert set(revisions(late)) == {0}
    assert "`lateness` reaches no further" in late.command("x", Backfilled((T0 - 9 * DAY) * 1000))


def test_a_metric_added_later_counts_from_the_next_batch_or_from_a_backfill():
    events, rig = shop(), Rig()
    events += [event | {"goal": "refund"} for event in events if event.get("value") == 3 and "goal" in event]
    rig.apply("x", arms=ARMS)
    rig.send(events)
    rig.advance(T0 + 63 * HOUR)
    rig.apply("x", arms=ARMS, metrics={"refunds": {"goal": "refund", "window": "2h"}})
    later = [exposure("x", "A", "new", T0 + 64 * HOUR), conversion("refund", "new", T0 + 64 * HOUR)]
    rig.send(later)
    rig.advance(T0 + 100 * HOUR)
    assert rig.batches("x", metric="refunds") == {T0 + 64 * HOUR: {"A": (1, 1)}}
    rig.backfill("x", "run")
    rig.command("x", Backfilled(T0 * 1000))
    assert rig.batches("x", metric="refunds") == plain_join(
        events + later, "x", ARMS, "refund", HOUR, 2 * HOUR
    )


def test_a_backfill_puts_counts_messages_in_their_places():
    messages = [counts("x", T0 + hour * HOUR, A=(900, 20 + hour), B=(900, 30)) for hour in range(6)]
    early, late = Rig(), Rig()
    early.apply("x", input="counts")
    early.send(messages)
    late.apply("other")
    late.send(messages[:4])
    late.apply("x", input="counts")
    late.send(messages[4:])
    late.backfill("x", "run")
    late.command("x", Backfilled(0))
    assert late.allocation("x")["arms"] == early.allocation("x")["arms"]


def test_an_import_that_awaits_a_backfill_publishes_no_batch_with_lower_counts():
    events, old, new = shop(), Rig(), Rig()
    old.apply("x", arms=ARMS)
    new.apply("other", goal="other")
    old.send(events[:2_500], events[2_500]["time"])
    closed, data = old.batches("x"), old.export("x")
    new.send(events)
    new.advance(T0 + 120 * HOUR)
    new.import_(data, awaits_backfill=True)
    new.advance(T0 + 121 * HOUR)
    assert not new.batches("x")
    new.backfill("x", "run")
    new.command("x", Backfilled(0))
    assert closed | new.batches("x") == plain_join(events, "x", ARMS, "buy", HOUR, DAY)
    assert set(revisions(new)) == {0}


def test_an_experiment_that_is_declared_again_outranks_its_old_audit_messages(rig):
    rig.send([conversion("signup", "v", T0)])
    rig.declare("x", None)
    rig.apply("x", goal="signup")
    rig.send([exposure("x", "A", "u", T0)])
    assert rig.batches("x") == {T0: {"A": (1, 0), "B": (1, 0)}}
    rig.backfill("x", "run")
    rig.command("x", Backfilled(0))
    assert rig.batches("x") == {T0: {"A": (1, 0), "B": (1, 1)}}


def test_a_late_event_for_an_arm_that_was_purged_still_amends():
    late, punctual = Rig(), Rig()
    events = visitors("x", T0, A=(50, 5), B=(50, 9), C=(50, 20))
    for rig, first in ((late, events[:-10]), (punctual, events)):
        rig.apply("x", arms=ARMS)
        rig.send(first)
        rig.apply("x", arms=["A", "B"])
        rig.advance(T0 + 3 * DAY)
        assert "C" not in rig.allocation("x")["arms"]
    late.send(events[-10:])
    assert late.batches("x") == punctual.batches("x")
    assert statistics(late.allocation("x")) == statistics(punctual.allocation("x"))


def test_each_experiment_has_its_own_open_counts():
    rig, keys = Rig(), [f"x{number}" for number in range(300)]
    for key in keys:
        rig.apply(key)
    events = [visitors(key, T0 + n, A=(2 + n % 5, 1), B=(3, n % 3)) for n, key in enumerate(keys)]
    rig.send([event for own in events for event in own])
    assert [rig.allocation(key)["open"] for key in keys[::13]] == [
        {"A": {"exposures": 2 + n % 5, "conversions": 1}, "B": {"exposures": 3, "conversions": n % 3}}
        for n in range(0, 300, 13)
    ]


def test_an_export_opens_after_a_metric_was_removed():
    rig, other = Rig(), Rig()
    rig.apply("x", metrics={"orders": {"goal": "buy"}})
    rig.send(visitors("x", T0, A=(5, 2)))
    rig.advance(CLOSE)
    rig.apply("x")
    other.import_(rig.export("x"))
    assert (other.batches("x"), other.allocation("x")["arms"]) == ({}, rig.allocation("x")["arms"])


def test_a_metric_that_is_added_around_a_cut_counts_only_whole_batches_and_loses_no_exposure():
    rig = Rig()
    rig.apply("x")
    rig.send([exposure("x", "A", "u", T0), conversion("refund", "u", T0)])
    rig.apply("x", metrics={"refunds": {"goal": "refund"}})
    rig.now = cut = T0 + 10 * MINUTE
    rig.command("x", Close())
    rig.send([exposure("x", "B", "v", cut), conversion("refund", "v", cut)])
    rig.backfill("x", "run")
    rig.command("x", Backfilled(0))
    rig.advance(CLOSE)
    assert rig.batches("x") == {T0: {"A": (1, 0)}, cut: {"B": (1, 0)}}
    assert rig.batches("x", metric="refunds") == {cut: {"B": (1, 1)}}


def test_a_metric_is_not_backfilled_into_hours_whose_events_kafka_has_deleted(rig):
    rig.apply("x", metrics={"refunds": {"goal": "refund"}})
    rig.command("x", Backfilled(T0 * 1000, whole_from=(T0 + 1) * 1000))
    assert rig.batches("x", metric="refunds") == {}


def test_a_backfilled_counts_message_that_changes_a_later_ones_outcome_revises_it():
    rig = Rig()
    rig.apply("other")
    rig.send([counts("x", T0, A=(100, 5), B=(100, 9))])
    rig.apply("x", input="counts", prior="flat")
    rig.send([counts("x", T0 + HOUR, A=(100, 5), B=(100, 0))])
    rig.backfill("x", "run")
    assert [(batch.revision, batch.outcome) for batch in dict(sorted(rig.latest("x").items())).values()] == [
        (0, "fitted"),
        (1, "fitted"),
    ]


def test_a_backfill_over_final_batches_calls_nothing_late(rig):
    rig.advance(CLOSE + 8 * DAY)
    before = rig.events("x")
    rig.backfill("x", "run")
    rig.command("x", Backfilled(0))
    assert rig.events("x") == before


def test_a_restart_after_a_batch_was_emptied_does_not_move_the_next_amendments():
    stored = []
    for restarts in (False, True):
        rig = Rig()
        rig.apply("x")
        for hour in (3, 2, 1, 0):
            rig.send([exposure("x", "A", "u", T0 + hour * HOUR)])
            rig.events("x")
        if restarts:
            rig.restart()
        rig.advance(CLOSE + 4 * HOUR)
        rig.send([conversion("buy", "u", T0)])
        assert rig.batches("x") == {T0: {"A": (1, 1)}}
        stored.append(rig.stored)
    assert stored[0] == stored[1]
