"""Amended batches leave what a punctual run would, and exclusions that can do nothing are refused."""

import random

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from msgspec import to_builtins
from msgspec.structs import replace

from orts_worker.deciding import journal
from orts_worker.deciding.actions import Disable, Enable, Exclude, Reset
from orts_worker.deciding.learner import Learner
from orts_worker.messages.errors import InvalidInput
from orts_worker.messages.goals import Metric
from tests.deciding.desk import Desk, at, tallies

METRICS = {"m": Metric(goal="refund", better="lower", guard=50.0)}


def random_batch(rng, hour, metric):
    arms = rng.sample("ABC", rng.choice([0, 1, 3, 3, 3]))
    return tallies(hour, metric, **{arm: (200, rng.choice([0, 5, 9, 20])) for arm in sorted(arms)})


@settings(max_examples=20)
# An amendment changes the outcome of a later batch, which was open when an arm was reset.
@example(435, 0.0, "flat")
@given(st.integers(0, 10**6), st.sampled_from([0.0, 0.1, "auto"]), st.sampled_from([1.0, "flat"]))
def test_any_amendments_end_where_a_punctual_run_does(seed, decay, prior):
    rng = random.Random(seed)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(journal, "_STEPS_PER_PAGE", 3)
        punctual, late = (Desk(steers=False, decay=decay, prior=prior, metrics=METRICS) for _ in range(2))
        owed, audits = [], ({}, {})
        for hour in range(25):
            true = [random_batch(rng, hour, metric) for metric in ("", "m")]
            seen = [batch if rng.random() < 0.6 else random_batch(rng, hour, batch.metric) for batch in true]
            owed += [
                replace(batch, amended=True) for batch, own in zip(true, seen, strict=True) if batch != own
            ]
            order = rng.choice([Reset("B"), (Disable if hour % 2 else Enable)("C"), *[None] * 8])
            for desk, batches, audit in zip((punctual, late), (true, seen), audits, strict=True):
                audit |= {closed.start: closed for closed in desk.learn(*batches)}
                for metric in "", "m":
                    desk.decider.mark_closed(at(hour + 1), metric)
                if order:
                    # The next two batches have exposures already.
                    desk.decider.carry_out(order, desk.now, latest_exposure=at(hour + 2))
                    desk.decide()
            if owed and (hour == 24 or rng.random() < 0.2):
                late.restart()
                audits[1].update({closed.start: closed for closed in late.learn(*owed)})
                owed = []
    assert to_builtins(late.allocation) == to_builtins(punctual.allocation)
    assert late.decider.state.outcomes == punctual.decider.state.outcomes
    assert {start: closed for start, closed in audits[1].items() if closed.arms} == audits[0]


def test_many_amendments_cost_one_refit_from_nearby(monkeypatch):
    desk = Desk(steers=False, decay=0.0)
    desk.learn(*(tallies(hour, A=(100, 5), B=(100, 6)) for hour in range(1_000)))
    fitted, learn = [], Learner.learn
    monkeypatch.setattr(
        Learner, "learn", lambda self, batch: fitted.append(batch.start) or learn(self, batch)
    )
    desk.learn(*(tallies(hour, amended=True, A=(101, 5), B=(100, 6)) for hour in range(1_000 - 168, 1_000)))
    assert 168 <= len(fitted) == len(set(fitted)) <= 2 * 168 + 32
    assert desk.allocation.arms["A"].exposures == 100_168


def test_batches_stay_within_reach_for_as_long_as_they_can_be_amended(monkeypatch):
    for name, value in {"_STEPS_PER_PAGE": 2, "_SNAPSHOT_GAP": 2, "_LEAST_PAGES": 2}.items():
        monkeypatch.setattr(journal, name, value)
    desk = Desk(steers=False, lateness="2d")
    desk.learn(*(tallies(hour, A=(100, 5), B=(100, 6)) for hour in range(100)))
    desk.learn(tallies(99 - 48, amended=True, A=(107, 5), B=(100, 6)))
    assert desk.allocation.arms["A"].exposures == 10_007
    with pytest.raises(InvalidInput, match="too old"):
        desk.carry_out(Exclude(at(30), at(31)))


def test_an_inserted_batch_is_held_against_the_shares_of_its_own_time():
    desk = Desk()
    desk.now = at(2)
    desk.carry_out(Disable("C"))
    for hour in range(3, 140):
        desk.learn(tallies(hour, A=(100, 5 + hour % 3), B=(100, 6)))
        desk.restart()
    (closed,) = desk.learn(tallies(0, amended=True, A=(1, 0), C=(1, 0)))
    assert closed.shares == pytest.approx(dict.fromkeys("ABC", 1 / 3))


@pytest.mark.parametrize(
    ("start", "end", "arm"),
    [(-8_760, -8_750, None), (8_760, 8_770, None), (2.2, 2.8, None), (7.2, 7.8, None), (1, 3, "C")],
    ids=["last year", "next year", "inside a closed batch", "inside an open one", "an arm that was absent"],
)
def test_an_exclusion_that_can_cover_no_batch_is_refused_with_the_span_that_exists(start, end, arm):
    desk = Desk()
    desk.learn(*(tallies(hour, A=(100, 5), B=(100, 6)) for hour in range(5)))
    before = desk.stored()
    with pytest.raises(InvalidInput, match=r"start from 2027-01-04.00:00.* to 2027-01-04.04:00"):
        desk.carry_out(Exclude(at(start), at(end), arm))
    assert desk.stored() == before


def test_last_year_is_refused_before_any_batch_has_closed_unless_events_are_that_old():
    desk, last_year = Desk(), Exclude(at(-8_760), at(-8_750))
    with pytest.raises(InvalidInput, match="none has closed yet"):
        desk.carry_out(last_year)
    assert desk.decider.carry_out(last_year, desk.now, latest_exposure=at(-8_755)).startswith("excluded")


def test_hours_that_are_still_to_come_can_be_excluded():
    desk = Desk()
    desk.carry_out(Exclude(at(720), at(721)))
    assert desk.learn(tallies(720, A=(100, 5), B=(100, 6)))[0].reason == "excluded"


def test_each_change_is_handed_out_once_even_across_a_restart():
    desk = Desk()
    for number in range(60):
        desk.decider.note(f"change {number}", desk.now, by="ana", reason="why")
    desk.restart()
    taken = desk.decider.take_history()
    assert [(c.what, c.by, c.reason) for c in taken] == [(f"change {n}", "ana", "why") for n in range(60)]
    assert desk.decider.take_history() == []
