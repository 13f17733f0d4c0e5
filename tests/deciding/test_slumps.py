"""A reference that loses a part of its sales loses their refunds too, and no arm is disabled for that."""

import numpy as np
import pytest

from orts_worker.bandit import Tally
from orts_worker.bandit.checks.spans import Spans, sizes_and_means
from orts_worker.deciding.actions import Conclude, Enable, Pause, Reset
from orts_worker.deciding.batch import Batch
from orts_worker.deciding.guard import recorded
from orts_worker.messages.definitions import Rules
from orts_worker.messages.goals import Metric
from orts_worker.messages.outputs import Advice
from orts_worker.messages.shares import ShareLimit
from orts_worker.views.findings import findings
from tests.deciding.desk import Desk, at, tallies

REFUNDS = {"m": Metric(goal="refund", better="lower", guard=0.1)}


class Shop(Desk):
    """Arms have equal traffic whatever their shares. The goal and the metric each stay open for a time."""

    def __init__(self, seed=0, units=20_000, open_for=(0, 0), cycle=0.0, **settings):
        super().__init__(**{"metrics": REFUNDS} | settings)
        self.rng, self.units, self.open_for, self.cycle = np.random.default_rng(seed), units, open_for, cycle
        self.hours, self.phase = [], seed

    def trade(self, hours, sales=None, refunded=None):
        """`sales` and `refunded` multiply some arms' usual rates. Returns the metric's figures."""
        for _ in range(hours):
            self.hours.append(self._hour(len(self.hours), sales or {}, refunded or {}))
            lags = list(enumerate(self.open_for))
            if closing := [self.hours[-1 - lag][place] for place, lag in lags if len(self.hours) > lag]:
                self.learn(*closing)
            if still_open := [pair[place] for place, lag in lags if lag for pair in self.hours[-lag:]]:
                self.preview(*still_open)
            if len(self.hours) % 5 == 0:
                self.restart()
        return self.figures

    @property
    def figures(self):
        return self.allocation.metrics["m"]

    @property
    def disabled(self):
        return [arm for arm, figures in self.allocation.arms.items() if figures.state == "disabled"]

    def _hour(self, hour, sales, refunded):
        units, rate = self.units, 0.05 * np.exp(self.cycle * np.sin((hour / 24 + self.phase / 6) * 2 * np.pi))
        sold = {arm: int(self.rng.binomial(units, rate * sales.get(arm, 1))) for arm in self.settings["arms"]}
        back = {arm: int(self.rng.binomial(n, 0.3 * refunded.get(arm, 1))) for arm, n in sold.items()}
        return [
            tallies(hour, name, **{arm: (units, n, float(n), n * (1 - n / units)) for arm, n in hits.items()})
            for name, hits in (("", sold), ("m", back))
        ]


@pytest.mark.parametrize("open_for", [(0, 0), (3, 3), (1, 10), (10, 1)], ids=str)
@pytest.mark.parametrize("left", [0.15, 0.75])
def test_a_slump_is_reported_and_neither_disables_nor_holds_a_healthy_arm(left, open_for):
    shop = Shop(open_for=open_for)
    shop.trade(8)
    figures = shop.trade(8, {"A": left})
    assert (figures.breached, figures.held) == ([], [])
    assert figures.excused == figures.in_doubt == ["B", "C"]
    figures = shop.trade(12)
    assert figures.breached == figures.held == figures.excused == figures.in_doubt == []


@pytest.mark.parametrize("healthy_hours", [0, 1, 2, 5])
def test_a_reference_that_breaks_in_its_first_batches_disables_no_arm_at_the_margin(healthy_hours):
    for seed in range(6):
        shop = Shop(seed, units=3_000, cycle=0.3, arms=("A", "B"))
        shop.trade(healthy_hours, {}, {"B": 1.1})
        figures = shop.trade(24, {"A": 0.6}, {"B": 1.1})
        assert (shop.disabled, figures.held + figures.excused) == ([], ["B"])


@pytest.mark.parametrize(
    "settings",
    [
        {"decay": 0.0},
        {"metrics": {"m": Metric(goal="refund", better="lower", guard=0.1, reward="value")}},
        {"steers": False, "open_for": (4, 0)},
    ],
    ids=["no decay", "values", "a replay whose metric closes first"],
)
def test_an_arm_that_does_harm_during_a_slump_is_disabled_and_no_other(settings):
    shop = Shop(**settings)
    shop.trade(8)
    shop.trade(8, {"A": 0.5})
    assert shop.disabled == []
    shop.trade(8, {"A": 0.5}, {"B": 1.6})
    assert shop.disabled == shop.figures.breached == ["B"]


@pytest.mark.parametrize(("units", "luck"), [(300, 1.4), (3_000, 3)], ids=["thin traffic", "a burst"])
def test_a_few_good_hours_of_the_reference_hide_no_harm(units, luck):
    for seed in range(4):
        shop = Shop(seed, units, arms=("A", "B"))
        shop.trade(6)
        shop.trade(3, {"A": luck})
        while not shop.disabled:
            assert shop.trade(1, {}, {"B": 1.6}).excused == []
            assert len(shop.hours) < 10 + 45_000 / units


@pytest.mark.parametrize("seed", range(6))
def test_an_arm_that_comes_to_sell_and_refund_more_is_held_at_any_time_of_day(seed):
    shop = Shop(seed, cycle=0.3, arms=("A", "B"), rules=Rules(act=True, hold=1))
    shop.trade(24 if seed else 0, {}, {"B": 1.1})
    figures = shop.trade(20, {"B": 1.5})
    assert figures.breached == figures.held == ["B"]
    assert (shop.allocation.shares, shop.allocation.winner) == ({"A": 0.5, "B": 0.5}, None)


def test_a_hold_is_noted_and_ends_by_itself_when_the_reference_is_mended():
    shop = Shop()
    assert shop.trade(6, {"A": 0.5}).held == ["B", "C"]
    assert shop.allocation.history[-1].what == "the guard on m held back C: it may be more than 10% above A"
    figures = shop.trade(12)
    assert figures.breached == figures.held == figures.in_doubt == []
    assert shop.allocation.history[-1].what == "the guard on m let go of C"


def test_a_held_arm_is_disabled_once_it_is_worse_per_conversion_too_and_can_be_enabled():
    shop = Shop()
    assert shop.trade(40, {"B": 1.5}).held == ["B"]
    shop.trade(3, {"B": 1.5}, {"B": 1.5})
    assert (shop.disabled, shop.figures.held) == (["B"], [])
    shop.trade(1)
    shop.carry_out(Enable("B"))
    assert shop.disabled == shop.figures.breached == []


def test_a_fall_too_slight_to_prove_still_earns_an_arm_its_margin():
    for seed in range(4):
        shop = Shop(seed, arms=("A", "B"))
        shop.trade(4, {}, {"B": 1.09})
        shop.trade(60, {"A": 0.91}, {"B": 1.09})
        assert shop.disabled == []


@pytest.mark.parametrize("left", [0.8, 0.85])
@pytest.mark.parametrize("healthy_hours", [0, 2])
def test_a_slight_fall_that_looks_like_an_ordinary_lead_is_a_breach_that_disables_no_arm(left, healthy_hours):
    shop = Shop(arms=("A", "B"))
    shop.trade(healthy_hours)
    figures = shop.trade(60, {"A": left})
    assert (shop.disabled, figures.held + figures.excused) == ([], ["B"])
    assert shop.allocation.advice.winner is None


@pytest.mark.parametrize("sales", [(0, 0), (0, 1), (2, 5)], ids=str)
def test_a_lead_that_may_be_chance_explains_no_breach(sales):
    shop = Shop(arms=("A", "B"))
    shop.learn(
        *(
            tallies(
                0, name, **{arm: (20_000, n, float(n), float(n)) for arm, n in zip("AB", hits, strict=True)}
            )
            for name, hits in (("", sales), ("m", (1_000, 1_500)))
        )
    )
    assert shop.disabled == ["B"]


def test_every_arm_with_a_held_breach_is_named():
    shop = Shop(arms=tuple("ABCDEFGH"))
    shop.trade(4, {"A": 0.5})
    warnings = [each.text for each in findings(shop.allocation) if each.level == "warning"]
    assert "The guard on “m” also holds back “G” and “H”, for the same reason." in warnings


@pytest.mark.parametrize(("refunded", "hours"), [(1.25, 4), (1.08, 60)])
def test_an_ordinary_lead_in_sales_earns_no_margin_on_top_of_itself(refunded, hours):
    shop = Shop()
    shop.trade(hours, {"B": 1.2}, {"B": refunded})
    assert shop.disabled == ["B"]


@pytest.mark.parametrize(
    ("shares", "expected"),
    [
        ({}, [1 / 3, 1 / 3, 1 / 3]),
        ({"C": ShareLimit(min=0.8)}, [0.1, 0.1, 0.8]),
        ({"B": ShareLimit(min=0.6)}, [0.2, 0.6, 0.2]),
        ({"A": 0.1, "C": ShareLimit(max=0.1)}, [0.1, 0.8, 0.1]),
    ],
)
def test_a_hold_keeps_the_declared_limits_and_lasts_through_a_pause(shares, expected):
    shop = Shop(shares=shares)
    assert shop.trade(4, {"B": 1.5}).held == ["B"]
    assert list(shop.allocation.shares.values()) == pytest.approx(expected)
    shop.carry_out(Pause())
    assert list(shop.allocation.shares.values()) == pytest.approx(expected)


@pytest.mark.parametrize("change", [Reset(), Reset("A"), Reset("B"), 1.0, None], ids=str)
def test_a_reset_or_a_wider_margin_ends_a_hold(change):
    shop = Shop()
    assert shop.trade(4, {"B": 1.5}).held == ["B"]
    if isinstance(change, Reset):
        shop.carry_out(change)
    else:
        shop.apply(metrics={"m": Metric(goal="refund", better="lower", guard=change)})
    assert shop.figures.breached == shop.figures.held == []


def test_a_breach_that_is_only_held_undoes_a_conclusion_but_not_one_made_in_spite_of_it():
    shop = Shop(arms=("A", "B"))
    shop.carry_out(Conclude("B"))
    shop.trade(4, {"B": 1.5})
    assert (shop.allocation.status, shop.allocation.shares["B"]) == ("running", 0.5)
    shop.carry_out(Conclude("B"))
    assert shop.trade(4, {"B": 1.5}).breached == ["B"]
    assert shop.allocation.shares["B"] == 1
    assert "would hold back the winner “B”" in findings(shop.allocation)[0].text


def test_a_held_leader_has_no_other_arm_dropped_and_is_not_said_to_await_data():
    shop = Shop(rules=Rules(act=True, hold=2))
    assert shop.trade(8, {"B": 1.5}).breached == ["B"]
    assert list(shop.allocation.shares.values()) == pytest.approx([1 / 3] * 3)
    assert shop.allocation.advice == Advice(withheld="B leads, but is beyond the margin on m")


def test_arms_that_were_dropped_come_back_when_the_arm_that_beat_them_is_held_for_a_breach():
    shop = Shop(rules=Rules(act=True, hold=1))
    shop.trade(3, {"B": 1.5}, {"B": 1.1 / 1.5})
    assert shop.allocation.arms["C"].state == "dropped"
    assert shop.trade(6, {"B": 1.5}).held == ["B"]
    assert list(shop.allocation.shares.values()) == pytest.approx([1 / 3] * 3)


def test_a_dropped_arm_that_breaches_stays_dropped_and_is_not_said_to_be_disabled():
    shop, sales = Shop(rules=Rules(act=True, hold=1)), {"B": 1.5, "C": 2.5}
    shop.trade(3, sales, {"B": 1 / 1.5, "C": 0.44})
    figures = shop.trade(6, sales, {"C": 0.44})
    assert figures.breached == figures.held == ["B"]
    assert shop.allocation.arms["B"].state == "dropped"
    assert not any("disabled" in each.text for each in findings(shop.allocation))


def test_a_restart_changes_nothing_during_a_review():
    shops = Shop(open_for=(2, 5)), Shop(open_for=(2, 5))
    shops[1].restart = lambda: None
    for shop in shops:
        for sales in {"B": 1.5}, {"A": 0.5}, {}:
            shop.trade(8, sales)
    assert shops[0].stored() == shops[1].stored()


def test_a_reference_that_has_never_converted_is_given_no_more_traffic():
    shop = Shop()
    assert shop.trade(4, {"A": 0}).excused == ["B", "C"]
    assert shop.allocation.shares["A"] == pytest.approx(0.05)


def test_conversions_that_are_bad_excuse_nothing():
    shop = Shop(better="lower")
    shop.trade(4, {"B": 1.6})
    assert shop.disabled == ["B"]


@pytest.mark.parametrize(
    "before", [{"metrics": {"m": Metric(goal="refund", better="lower")}}, {"arms": ("C", "B", "A")}]
)
def test_a_new_guard_or_reference_allows_for_an_earlier_slump(before):
    shop = Shop(**before)
    shop.trade(6)
    shop.trade(6, {"A": 0.5})
    shop.apply(metrics=REFUNDS, arms=("A", "B", "C"))
    assert (shop.figures.breached, shop.figures.excused) == ([], ["B", "C"])


def test_a_slump_that_an_amendment_undoes_counts_in_full():
    shop = Shop()
    shop.trade(6)
    shop.trade(6, {"A": 0.5})
    shop.learn(
        *(tallies(hour, amended=True, **dict.fromkeys("ABC", (20_000, 1000))) for hour in range(6, 12))
    )
    assert shop.figures.breached == shop.disabled == ["B", "C"]


def test_spans_stay_few_and_are_not_misled_by_shares_that_follow_the_level():
    spans, rich, poor = Spans(), (Tally(100, 20), Tally(900, 360)), (Tally(900, 18), Tally(100, 4))
    for hour in range(3_000):
        spans = recorded(
            spans, [Batch(at(hour), dict(zip("AB", rich if hour % 2 else poor, strict=True)))], "A", {}
        )
    _, (rate, base_rate) = sizes_and_means(spans.of_arm("B", np.array([0]))[0])
    assert rate == pytest.approx(2 * base_rate)
    assert len(spans.starts) < 80
    assert spans.starts[1] <= at(1)


def test_people_are_told_what_the_guard_sees():
    held, excused = Shop(), Shop()
    held.trade(4, {"B": 1.5})
    excused.trade(4)
    excused.trade(4, {"A": 0.5})
    warning = findings(held.allocation)[0]
    assert "holds back “B”: it is more than 10% above “A”, but converts more too" in warning.text
    assert warning.step.commands == ["orts-worker disable x --arm B"]
    assert "per conversion, since “A” has slumped" in findings(excused.allocation)[0].text
