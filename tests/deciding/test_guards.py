"""A guard disables an arm that is worse than its margin, and holds back a winner that may be."""

import json
from itertools import product

import numpy as np
import pytest
from msgspec import to_builtins
from scipy.stats import binom

from orts_worker.bandit.checks import margin
from orts_worker.deciding.actions import Conclude, Disable, Enable, Pause, Reset
from orts_worker.messages.definitions import Rules
from orts_worker.messages.goals import Metric
from tests.deciding.desk import Desk, tallies

EAGER = Rules(act=True, hold=1)


def guarded(better="lower", guard=0.1, reward="conversion"):
    return {"m": Metric(goal="refund", better=better, guard=guard, reward=reward, window="14d")}


def harm(hour):
    return tallies(hour, "m", A=(5000, 50), B=(5000, 150), C=(5000, 50))


def breached(desk):
    return desk.allocation.metrics["m"].breached


@pytest.mark.parametrize(("units", "base_units"), list(product([1, 2, 8, 30, 120], repeat=2)))
def test_a_bet_at_the_margin_is_at_most_fair(units, base_units):
    hits, base_hits = np.meshgrid(np.arange(units + 1.0), np.arange(base_units + 1.0))
    arm, reference = np.array([0 * hits + units, hits]), np.array([0 * hits + base_units, base_hits])
    stakes = np.concatenate([margin.HARM_STAKES, -margin.HARM_STAKES, [-1.5, 1.5]])
    for ratio in 0.2, 0.9, 1.0, 1.1, 3.0:
        payoffs = np.exp(margin.conversion_payoffs(arm, reference, ratio, stakes))
        for rate in np.array([0.002, 0.05, 0.3, 0.6, 0.9, 0.999]) / max(1, ratio):
            chances = binom.pmf(hits, units, rate * ratio) * binom.pmf(base_hits, base_units, rate)
            assert np.tensordot(chances, payoffs, 2).max() <= 1 + 1e-9, (ratio, rate)


@pytest.mark.parametrize(
    ("metric", "reference", "bad", "tolerable"),
    [
        (guarded(), (20_000, 200), (20_000, 400), (20_000, 218)),
        (guarded("higher"), (2000, 800), (2000, 500), (2000, 725)),
        (guarded("higher", 0.01), (2000, 1980), (2000, 1880), (2000, 1962)),
        (
            guarded("higher", reward="value"),
            (9000, 900, 9e3, 2e5),
            (9000, 900, 5e3, 6e4),
            (9000, 900, 8.2e3, 2e5),
        ),
        (guarded(reward="value"), (900, 900, 9e4, 4e5), (900, 900, 11e4, 4e5), (900, 900, 9.8e4, 4e5)),
    ],
    ids=["rare", "common", "nearly all", "revenue", "latency"],
)
def test_open_batches_disable_the_arm_beyond_the_margin_and_not_the_one_within(
    metric, reference, bad, tolerable
):
    desk = Desk(metrics=metric)
    desk.preview(*(tallies(hour, "m", A=reference, B=bad, C=tolerable) for hour in range(3)))
    assert (breached(desk), desk.allocation.arms["B"].state) == (["B"], "disabled")
    assert desk.allocation.shares == {"A": 0.5, "B": 0, "C": 0.5}
    assert desk.allocation.history[-1].what.startswith("the guard on m disabled B: it is more than 1")
    desk.preview(*(tallies(hour, "m", A=reference, B=bad, C=tolerable) for hour in range(300)))
    assert breached(desk) == ["B"]


def test_looking_again_at_the_same_batches_adds_no_evidence():
    desk = Desk(metrics=guarded())
    for _ in range(30):
        desk.preview(tallies(0, "m", A=(5000, 50), B=(5000, 80)))
    assert (breached(desk), desk.allocation.metrics["m"].in_doubt) == ([], ["B", "C"])


def test_one_huge_value_breaches_nothing():
    desk, usual = Desk(metrics=guarded("higher", reward="value")), (1000, 50, 2500.0, 2e5)
    for hour in range(10):
        whale = (1000, 50, 1e7, 1e14) if hour == 5 else usual
        desk.learn(tallies(hour, "m", A=whale, B=usual))
    assert breached(desk) == []


def test_segments_with_other_rates_and_other_shares_breach_nothing():
    desk = Desk(metrics=guarded(), segments=["device"], per_segment=True)
    cells = {("phone",): {"A": (1000, 50), "B": (9000, 450)}, ("desk",): {"A": (9000, 90), "B": (1000, 10)}}
    desk.learn(*(tallies(hour, "m", cells=cells, A=(10_000, 140), B=(10_000, 460)) for hour in range(5)))
    assert breached(desk) == []
    assert desk.allocation.metrics["m"].arms["B"].lift.estimate == pytest.approx(0, abs=0.01)


def test_a_breach_lasts_until_enable_and_the_arm_is_then_judged_on_new_batches_alone():
    desk = Desk(metrics=guarded())
    desk.preview(harm(0), harm(1))
    desk.restart()
    desk.carry_out(Reset("B"))
    desk.apply(floor=0.02)
    assert (breached(desk), desk.allocation.shares["B"]) == (["B"], 0)

    desk = Desk(metrics=guarded())
    desk.preview(harm(0), harm(1))
    desk.carry_out(Enable("B"))
    desk.learn(harm(0))
    desk.learn(tallies(0, "m", amended=True, A=(5000, 50), B=(5000, 300)))
    assert (breached(desk), desk.allocation.arms["B"].state) == ([], "live")
    desk.preview(harm(1), harm(2))
    assert breached(desk) == ["B"]


def test_a_guard_that_is_added_or_tightened_reads_the_batches_so_far():
    desk = Desk(metrics=guarded(guard=None))
    desk.learn(*map(harm, range(70)))
    desk.apply(metrics=guarded(guard=3.0))
    assert breached(desk) == []
    desk.apply(metrics=guarded())
    assert (breached(desk), desk.allocation.metrics["m"].batches) == (["B"], 70)


@pytest.mark.parametrize("order", [Pause(), Conclude("B")])
def test_a_guard_acts_while_paused_or_concluded(order):
    desk = Desk(metrics=guarded())
    desk.carry_out(order)
    desk.preview(harm(0))
    assert desk.allocation.shares == {"A": 0.5, "B": 0, "C": 0.5}


def test_the_last_arm_is_reported_but_keeps_the_traffic():
    desk = Desk(arms=("A", "B"), metrics=guarded())
    desk.carry_out(Disable("A"))
    desk.preview(tallies(0, "m", A=(5000, 50), B=(5000, 150)))
    assert (breached(desk), desk.allocation.shares["B"]) == (["B"], 1)


def leading(**settings):
    desk = Desk(metrics=guarded(), **settings)
    for hour in range(3):
        desk.learn(tallies(hour, A=(9000, 360), B=(9000, 600), C=(9000, 360)))
    return desk


def test_no_arm_wins_until_its_guard_has_cleared_it():
    desk = leading(rules=EAGER)
    advice = desk.allocation.advice
    assert (advice.winner, desk.allocation.winner) == (None, None)
    assert "B leads" in advice.withheld
    assert "m (10%)" in advice.withheld
    assert desk.allocation.shares == pytest.approx({"A": 0.05, "B": 0.95, "C": 0})
    desk.preview(*(tallies(hour, "m", A=(9000, 900), B=(9000, 900)) for hour in range(3)))
    assert desk.allocation.winner == "B"


def test_a_harm_that_begins_late_puts_a_cleared_arm_in_doubt_again():
    desk = leading(rules=Rules(hold=1))
    desk.learn(*(tallies(hour, "m", A=(9000, 900), B=(9000, 900)) for hour in range(50)))
    assert desk.allocation.advice.winner == "B"
    desk.learn(tallies(50, "m", A=(9000, 900), B=(9000, 1190)))
    assert (desk.allocation.advice.winner, breached(desk)) == (None, [])


def test_a_clearance_holds_through_a_dip_but_not_under_a_tighter_margin():
    def cleared(desk, refunds):
        desk.preview(tallies(3, "m", A=(20_000, 2000), B=(20_000, refunds)))
        return desk.allocation.advice.winner == "B"

    desk = leading(rules=Rules(hold=1))
    assert not cleared(desk, 2050)
    assert cleared(desk, 1980)
    desk.restart()
    assert cleared(desk, 2050)
    desk.learn(tallies(1, "m", amended=True, A=(100, 10), B=(100, 10)))
    assert (desk.allocation.advice.winner, desk.allocation.metrics["m"].in_doubt) == ("B", ["C"])
    assert not cleared(desk, 2200)
    assert not cleared(desk, 2050)
    assert cleared(desk, 1980)
    desk.apply(metrics=guarded(guard=0.06))
    assert desk.allocation.advice.winner is None


def test_arms_that_a_harmful_leader_had_beaten_come_back():
    desk = leading(rules=EAGER)
    assert desk.allocation.arms["C"].state == "dropped"
    desk.preview(harm(0), harm(1))
    assert [arm.state for arm in desk.allocation.arms.values()] == ["live", "disabled", "live"]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("reward", ["conversion", "value"])
@pytest.mark.parametrize(("better", "guard"), [("lower", 0.0), ("lower", 100.0), ("higher", 0.999999)])
def test_extreme_counts_keep_every_figure_finite(reward, better, guard):
    desk, most = Desk(metrics=guarded(better, guard, reward)), 10**15
    cells = [
        (1, 0),
        (1, 1, 1e-300, 0.0),
        (1, 1, 1e15, 0.0),
        (most, 0),
        (most, most, 1e30, 0.0),
        (most, 1, 1e15, 1e30),
    ]
    sales = [(1, 0), (most, most), (most, 0), (1, 1), (most, 1), (9, 3), (most, most // 2)]
    for hour, (reference, arm) in enumerate(product(cells, repeat=2)):
        desk.learn(
            tallies(hour, "m", A=reference, B=arm), tallies(hour, A=sales[hour % 7], B=sales[hour % 5])
        )
        json.dumps(to_builtins(desk.allocation.metrics), allow_nan=False)
    desk.restart()
    assert desk.decider.allocation().metrics == desk.allocation.metrics


@pytest.mark.parametrize("open_batches", [0, 6])
def test_a_reference_that_sells_nothing_for_a_while_breaches_no_guard_on_refunds(open_batches):
    desk, waiting = Desk(metrics=guarded()), []

    def trade(hours, reference=1, refunds_of_b=150):
        for hour in hours:
            waiting.append(tallies(hour, A=(9000, 450 * reference), B=(9000, 450), C=(9000, 450)))
            waiting.append(
                tallies(hour, "m", A=(9000, 150 * reference), B=(9000, refunds_of_b), C=(9000, 150))
            )
            if len(waiting) > 2 * open_batches:
                desk.learn(waiting.pop(0), waiting.pop(0))
            if waiting:
                desk.preview(*waiting)
            desk.restart()

    trade(range(8))
    trade(range(8, 18), reference=0)
    assert (breached(desk), desk.allocation.shares["A"]) == ([], pytest.approx(0.05))
    trade(range(18, 26))
    figures = desk.allocation.metrics["m"].arms
    assert (breached(desk), figures["A"].exposures) == ([], (16 - open_batches) * 9000)
    assert figures["B"].lift.estimate == pytest.approx(0, abs=0.005)
    trade(range(26, 29), refunds_of_b=450)
    assert breached(desk) == ["B"]
