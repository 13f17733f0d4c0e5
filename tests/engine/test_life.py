"""Each command and each change, on the engine alone."""

import random

import pytest

from orts_worker.deciding import decider, journal
from orts_worker.deciding.actions import (
    Close,
    Conclude,
    Disable,
    Enable,
    Exclude,
    Include,
    Pause,
    Reset,
    Resume,
)
from orts_worker.engine.log.records import Command
from orts_worker.messages.errors import InvalidInput
from orts_worker.messages.times import to_datetime
from tests.engine.rig import Rig, statistics, visitors
from tests.plain import HOUR, MINUTE, T0, conversion, counts, exposure, plain_join, untidy_stream

ARMS = ["A", "B", "C"]
QUICK = {"arms": ARMS, "window": "1h", "grace": "0"}
COUNTED = {"arms": ARMS, "input": "counts"}


def hourly(hour, **arms):
    rng = random.Random(hour)
    usual = {arm: (5_000, rng.randint(90, 110) + 8 * index) for index, arm in enumerate(ARMS)}
    return counts("x", T0 + hour * HOUR, **(arms or usual))


def fitted(messages, **fields):
    rig = Rig(now=T0 + 9_000 * HOUR)
    rig.apply("x", **COUNTED | fields)
    rig.send(messages)
    return rig


def hours(start, end, arm=None):
    return Exclude((T0 + start * HOUR) * 1000, (T0 + end * HOUR) * 1000, arm)


def shares(rig):
    return rig.allocation("x")["shares"]


@pytest.fixture
def rig():
    rig = Rig()
    rig.apply("x", **QUICK)
    return rig


@pytest.fixture
def learnt():
    return fitted([hourly(hour) for hour in range(4)])


@pytest.fixture
def short_journal(monkeypatch):
    monkeypatch.setattr(journal, "_STEPS_PER_PAGE", 4)
    monkeypatch.setattr(journal, "_SNAPSHOT_GAP", 2)
    monkeypatch.setattr(journal, "_LEAST_PAGES", 8)
    monkeypatch.setattr(journal, "_MOST_PAGES", 8)


def test_a_batch_closes_when_time_reaches_its_end_plus_window_and_grace():
    rig = Rig()
    rig.apply("x", window="2h", grace="30m", lateness="0")
    rig.send([exposure("x", "A", "u", T0), exposure("x", "B", "v", T0)], T0 + 210 * MINUTE - 1)
    assert not rig.batches("x")
    rig.send([conversion("buy", "u", T0 + 1)], T0 + 210 * MINUTE)
    rig.send([conversion("buy", "v", T0 + 1), conversion("buy", "w", T0 + 1), exposure("x", "A", "w", T0)])
    rig.advance(T0 + 9 * HOUR)
    assert rig.batches("x") == {T0: {"A": (1, 1), "B": (1, 0)}}
    counters = rig.events("x")
    assert (counters.late_exposures, counters.late_conversions) == (1, 1)


@pytest.mark.parametrize("beside", [[], [conversion("buy", "stranger", T0)]])
def test_a_conversion_after_the_window_of_a_cut_batch_is_not_late(rig, beside):
    rig.apply("x", window="10m", grace="0")
    rig.now = T0 + MINUTE
    rig.send([exposure("x", "A", "u", T0)])
    rig.command("x", Close())
    rig.send([conversion("buy", "u", T0 + 30 * MINUTE), *beside])
    assert rig.events("x").late_conversions == 0


def test_after_close_a_new_batch_starts_at_the_cut(rig):
    rig.now = T0 + 20 * MINUTE
    rig.send([exposure("x", "A", "u", T0)])
    assert rig.command("x", Close()) == "closed 1 open batch"
    rig.send([exposure("x", "B", unit, T0 + 30 * MINUTE) for unit in "uv"])
    rig.advance(T0 + 9 * HOUR)
    assert rig.batches("x") == {T0: {"A": (1, 0)}, T0 + 20 * MINUTE: {"B": (1, 0)}}


def test_behind_a_backlog_close_waits_and_cuts_where_it_was_called(rig):
    rig.now = T0 + 20 * MINUTE
    rig.append(Command("id", "x", Close(), after=[("events", 0, 2)]))
    rig.send([exposure("x", "A", "u", T0)])
    rig.restart()
    rig.now = T0 + 40 * MINUTE
    rig.send([exposure("x", "A", "v", T0), exposure("x", "B", "w", T0 + 25 * MINUTE)])
    rig.send([exposure("x", "B", "y", T0 + 21 * MINUTE)], T0 + 9 * HOUR)
    assert rig.batches("x") == {T0: {"A": (2, 0)}, T0 + 20 * MINUTE: {"B": (2, 0)}}


def test_late_exposures_are_reported_even_if_there_are_no_others(rig):
    rig.advance(T0 + 900 * HOUR)
    rig.send(visitors("x", T0, A=(5, 0)))
    rig.advance(rig.now + 5_000)
    assert rig.allocation("x")["events"]["late_exposures"] == 5


def test_one_fast_clock_does_not_move_the_cut(rig):
    rig.now = T0 + 20 * MINUTE
    rig.send([*visitors("x", T0, A=(20, 2)), exposure("x", "B", "fast", T0 + 70 * MINUTE)])
    rig.command("x", Close())
    assert rig.command("x", Close()) == "closed 0 open batches"
    rig.send(visitors("x", T0 + 30 * MINUTE, B=(5, 1)))
    rig.advance(T0 + 9 * HOUR)
    assert list(rig.batches("x").values()) == [{"A": (20, 2)}, {"B": (5, 1)}, {"B": (1, 0)}]


@pytest.mark.parametrize("minutes", [(40, 50), (50, 40), (50, 40, 5)])
def test_nor_does_one_that_repeats_its_exposure_in_any_order(rig, minutes):
    rig.now = T0 + 10 * MINUTE
    rig.send(visitors("x", T0, A=(10, 0)))
    for minute in minutes:
        rig.send([exposure("x", "A", "fast", T0 + minute * MINUTE)])
        rig.events("x")
    rig.command("x", Close())
    rig.send(visitors("x", T0 + 20 * MINUTE, B=(5, 1)))
    assert rig.events("x").late_exposures == 0


def test_a_removed_arm_has_no_share_but_its_stragglers_count_even_by_alias(rig):
    rig.apply("x", **QUICK, aliases={"0": "A", "1": "B"})
    rig.send([exposure("x", "0", "u", T0), exposure("x", "1", "v", T0)])
    rig.apply("x", **QUICK | {"arms": ["C", "B"]})
    assert shares(rig) == {"C": 0.5, "B": 0.5}
    assert rig.allocation("x")["arms"]["A"]["state"] == "removed"
    rig.send([exposure("x", "0", "w", T0), exposure("x", "A", "y", T0), exposure("x", "1", "z", T0)])
    rig.send([conversion("buy", "u", T0)], T0 + 2 * HOUR)
    assert rig.batches("x") == {T0: {"A": (3, 1), "B": (1, 0)}}
    assert [cause for _, cause in rig.rejected] == ["unknown arm '1' in the experiment 'x'"]
    rig.advance(T0 + 9 * HOUR)
    assert set(rig.allocation("x")["arms"]) == {"B", "C"}


def test_history_follows_an_arms_name_and_a_new_reference_is_a_shift(learnt):
    before = learnt.allocation("x")
    learnt.apply("x", **COUNTED | {"arms": ["C", "B"]})
    learnt.apply("x", **COUNTED | {"arms": ["B", "C", "A"]})
    after = learnt.allocation("x")
    assert after["shares"] == pytest.approx(before["shares"], abs=0.005)
    assert after["arms"]["A"]["contrast"] == pytest.approx(-before["arms"]["B"]["contrast"])
    assert all(after["arms"][arm]["conversions"] == before["arms"][arm]["conversions"] for arm in ARMS)


@pytest.mark.parametrize("checkpoints", [True, False])
def test_reordering_arms_does_not_revive_an_exposure_that_lost_a_tie(rig, checkpoints):
    rig.send([*visitors("x", T0, C=(900, 0)), exposure("x", "B", "u", T0)])
    if checkpoints:
        rig.checkpoint()
    rig.send([exposure("x", "A", "u", T0)])
    rig.apply("x", **QUICK | {"arms": ["B", "A", "C"]})
    rig.advance(T0 + 9 * HOUR)
    assert rig.batches("x") == {T0: {"A": (1, 0), "C": (900, 0)}}


def test_the_oldest_removed_arms_go_early_when_the_slots_run_out(rig, monkeypatch):
    monkeypatch.setattr(decider, "MAX_ARM_SLOTS", 4)
    rig.send(visitors("x", T0, A=(1, 1), B=(2, 1), C=(3, 1)))
    rig.apply("x", **QUICK | {"arms": ["D", "E"]})
    rig.send(visitors("x", T0, D=(4, 1), E=(5, 1)), T0 + 9 * HOUR)
    assert rig.batches("x") == {T0: {"B": (2, 1), "C": (3, 1), "D": (4, 1), "E": (5, 1)}}


def test_arms_replaced_daily_leave_the_state_flat(short_journal):
    rig, sizes = Rig(), []
    for day in range(30):
        arms = [f"{day:02}-{n}" for n in range(6)]
        rig.apply("x", arms=arms, batch="6h", window="6h", remember="2d", rules={"act": True, "hold": 1})
        for time in range(T0 + day * 24 * HOUR, T0 + (day + 1) * 24 * HOUR, 6 * HOUR):
            rig.send(visitors("x", time, **dict.fromkeys(arms, (10, 2))))
            rig.advance(time + 6 * HOUR)
        rig.checkpoint()
        sizes.append(rig.checkpointer.size)
    assert max(sizes[20:]) < 1.1 * max(sizes[10:20])
    assert len(rig.allocation("x")["arms"]) <= 12


def test_only_exposures_from_starts_up_to_ends_enrol_and_open_windows_finish(rig):
    starts, ends = T0 + HOUR, T0 + 2 * HOUR
    rig.apply("x", **QUICK, starts=to_datetime(starts * 1000), ends=to_datetime(ends * 1000))
    rig.send([exposure("x", "A", str(time), time) for time in (starts - 1, starts, ends - 1, ends)])
    rig.send([conversion("buy", str(ends - 1), ends + MINUTE)])
    statuses = []
    for time in (starts - 1, starts, ends, ends + HOUR):
        rig.advance(time)
        statuses.append(rig.allocation("x")["status"])
    assert statuses == ["scheduled", "running", "ended", "ended"]
    assert rig.batches("x") == {starts: {"A": (2, 1)}}
    assert rig.allocation("x")["events"]["unenrolled_exposures"] == 2


def test_disable_keeps_the_history_and_outlasts_apply(learnt):
    before = learnt.allocation("x")
    learnt.command("x", Disable("C"))
    learnt.apply("x", **COUNTED | {"arms": ["A", "B"]})
    learnt.apply("x", **COUNTED)
    assert shares(learnt)["C"] == 0
    learnt.command("x", Enable("C"))
    assert statistics(learnt.allocation("x")) == statistics(before)


def test_the_last_arm_cannot_be_disabled(learnt):
    for arm in "AB":
        learnt.command("x", Disable(arm))
    with pytest.raises(InvalidInput, match="last enabled arm"):
        learnt.command("x", Disable("C"))
    with pytest.raises(InvalidInput, match="is disabled"):
        learnt.command("x", Conclude("A"))
    learnt.apply("x", **COUNTED | {"arms": ["A", "B"]})
    assert shares(learnt) == {"A": 1, "B": 0}
    assert "though it is disabled" in learnt.allocation("x")["history"][-1]["what"]


def test_a_paused_experiment_keeps_its_shares_and_keeps_learning(learnt):
    before, more = shares(learnt), [hourly(hour) for hour in range(4, 9)]
    learnt.command("x", Pause())
    learnt.send(more)
    assert (shares(learnt), learnt.allocation("x")["status"]) == (before, "paused")
    learnt.command("x", Resume())
    assert shares(learnt) == shares(fitted([hourly(hour) for hour in range(9)])) != before


def test_the_kill_switch_beats_pause_and_conclude(learnt):
    learnt.command("x", Pause())
    learnt.command("x", Conclude("B"))
    assert shares(learnt) == {"A": 0, "B": 1, "C": 0}
    learnt.command("x", Disable("B"))
    allocation = learnt.allocation("x")
    assert (allocation["shares"]["B"], allocation["winner"], allocation["status"]) == (0, None, "paused")


@pytest.mark.parametrize("policy", [{}, {"decay": "auto"}, {"policy": "beta-ts", "decay": 0.1}])
@pytest.mark.parametrize("arm", [None, "C"])
def test_exclude_equals_a_run_without_those_batches_and_can_be_taken_back(short_journal, policy, arm):
    messages = [hourly(hour) for hour in range(30)]
    rig = fitted(messages[:28], **policy)
    whole = statistics(fitted(messages, **policy).allocation("x"))
    kept = list(messages)
    for hour in (12, 13, 20, 27, 28):
        kept[hour] = arm and kept[hour] | {"arms": {a: c for a, c in kept[hour]["arms"].items() if a != arm}}
    exclusions = [hours(20, 21, arm), hours(12, 14, arm), hours(27, 29, arm)]
    replies = [rig.command("x", exclusion) for exclusion in exclusions]
    assert "(2 closed so far)" in replies[1]
    rig.restart()
    rig.send(messages[28:])
    without = fitted(list(filter(None, kept)), **policy)
    assert statistics(rig.allocation("x")) == statistics(without.allocation("x"))
    for exclusion in exclusions:
        rig.command("x", Include(exclusion))
    assert statistics(rig.allocation("x")) == whole


def test_open_batches_steer_ahead_of_a_slow_partition_and_again_when_it_has_caught_up():
    rig, fast, slow = Rig({"events": 2}), ("events", 0), ("events", 1)
    rig.apply("x", warmup=0)
    rig.deliver({fast: visitors("x", T0, A=(200, 30), B=(200, 0))}, {fast: T0 + 90 * MINUTE})
    rig.now += 3_000
    rig.deliver({fast: []}, {fast: T0 + 90 * MINUTE})
    assert shares(rig)["B"] == 0.01
    rig.deliver({slow: visitors("x", T0, B=(200, 150))}, {slow: T0 + 90 * MINUTE})
    assert shares(rig)["A"] == 0.01


def test_exclude_holds_for_open_batches_at_once():
    rig = Rig()
    rig.apply("x", warmup=0)
    rig.send(visitors("x", T0, A=(200, 30), B=(200, 0)))
    rig.advance(T0 + HOUR)
    assert shares(rig)["B"] == 0.01
    rig.command("x", hours(0, 1))
    assert shares(rig) == {"A": 0.5, "B": 0.5}


def test_exclusions_that_cannot_be_made_are_refused(short_journal):
    rig = fitted([hourly(hour) for hour in range(50)])
    for order, words in [
        (hours(0, 60), "too old"),
        (Include(hours(40, 41)), "no such"),
        (hours(40, 41, "Z"), "no arm"),
    ]:
        with pytest.raises(InvalidInput, match=words):
            rig.command("x", order)
    with pytest.raises(InvalidInput, match="9999"):
        Exclude(0, 2**62)


def test_reset_forgets_what_was_learnt_and_who_was_counted(rig):
    rig.send(
        [*visitors("x", T0, A=(50, 5), B=(50, 20)), exposure("x", "A", "open", T0 + HOUR)], T0 + 2 * HOUR
    )
    rig.command("x", Reset())
    assert rig.allocation("x")["batches"]["fitted"] == 0
    rig.send([exposure("x", "C", f"A{T0}-0", T0 + HOUR)], T0 + 9 * HOUR)
    assert rig.batches("x")[T0 + HOUR] == {"C": (1, 0)}


def test_reset_of_an_arm_forgets_its_open_batches_too_and_spares_the_others(rig):
    for hour in range(3):
        rig.send(visitors("x", T0 + hour * HOUR, A=(50, 5), B=(50, 9), C=(50, 0)), T0 + (hour + 1) * HOUR)
    rig.command("x", Reset("C"))
    rig.send(visitors("x", T0 + 3 * HOUR, A=(50, 5), C=(7, 1)), T0 + 9 * HOUR)
    assert {arm: f["exposures"] for arm, f in rig.allocation("x")["arms"].items()} == {
        "A": 200,
        "B": 150,
        "C": 7,
    }


@pytest.mark.parametrize("act", [True, False])
def test_rules_act_only_when_told_to(act):
    rig = fitted([], decay=0, rules={"act": act, "hold": 2})
    rig.send([hourly(hour, A=(5_000, 20), B=(5_000, 200), C=(5_000, 200)) for hour in range(3)])
    dropped = rig.allocation("x")
    assert (dropped["shares"]["A"], dropped["advice"]["drop"]) == ((0, []) if act else (0.01, ["A"]))
    rig.send([hourly(hour, B=(5_000, 100), C=(5_000, 400)) for hour in range(3, 6)])
    stopped = rig.allocation("x")
    assert (stopped["winner"], stopped["advice"]["winner"]) == ("C" if act else None, "C")
    rig.command("x", Resume())
    rig.command("x", Enable("A"))
    assert min(shares(rig).values()) == 0.01


def test_a_counts_message_is_taken_once(learnt):
    before = learnt.allocation("x")
    learnt.restart()
    learnt.send([hourly(1), hourly(2, A=(1, 1))])
    assert learnt.allocation("x") == before
    assert ["other numbers" in rejected.cause for rejected in learnt.rejected] == [True]


@pytest.mark.parametrize("reread", [False, True])
def test_an_import_goes_on_exactly_as_the_original(reread):
    """With `reread`, the new deployment reads the same topic from its start."""
    events = untidy_stream(6_000, ["x"], ARMS, "buy", hours=12, window=2 * HOUR)
    events = [event | {"value": index % 7} for index, event in enumerate(events)]
    chunks = [events[start : start + 500] for start in range(0, len(events), 500)]
    old, new = Rig(now=T0 + 99 * HOUR), Rig(now=T0 + 50 * HOUR)
    old.apply("x", arms=ARMS, window="2h", reward="value", decay=0.1)
    for chunk in chunks[:7]:
        old.send(chunk, chunk[0]["time"])
    old.command("x", Disable("B"))
    moved, closed = old.allocation("x"), old.batches("x")
    new.import_(old.export("x"))
    assert statistics(new.allocation("x")) == statistics(moved)
    assert new.allocation("x")["version"] > moved["version"]
    new.restart()
    for rig, rest in ((old, chunks[7:]), (new, chunks[0 if reread else 7 :])):
        for chunk in rest:
            rig.send(chunk, chunk[0]["time"])
        rig.send([], T0 + 40 * HOUR)
    assert statistics(new.allocation("x")) == statistics(old.allocation("x"))
    assert closed | new.batches("x") == plain_join(events, "x", ARMS, "buy", HOUR, 2 * HOUR)


def test_a_checkpoint_writes_what_changed_even_after_a_restart(rig):
    for number in range(300):
        rig.apply(f"other-{number}")
    rig.send(visitors("x", T0, A=(20_000, 2_000)))
    rig.restart()
    rig.send([exposure("x", "A", "one more", T0)])
    assert sum(map(len, filter(None, rig.checkpoint().values()))) < 1_000
