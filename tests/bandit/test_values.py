"""The policies for real-valued rewards."""

import math
from collections import Counter

import numpy as np
import pytest

from orts_worker.bandit import DiscountedTS, OddsRatioTS, Tally, ValueRatioTS
from tests.bandit.worlds import THREE_ARMS, assert_same_contrasts, orders, taught

pytestmark = pytest.mark.filterwarnings("error")
both_policies = pytest.mark.parametrize("make", [DiscountedTS, ValueRatioTS])
ARMS = ["A", "B", "C"]


def revenue(scale):
    rng = np.random.default_rng(0)
    return [
        {arm: scale * rng.lognormal(3, 1, 300) * (rng.random(300) < 0.1) for arm in ARMS} for _ in range(4)
    ]


@both_policies
@pytest.mark.parametrize("scale", [100, 1e-12, 1e15])
def test_the_currency_changes_no_share(make, scale):
    dollars, other = (taught(make(), *revenue(factor)).allocate(ARMS).shares for factor in (1, scale))
    assert other == pytest.approx(dollars, abs=1e-6)
    assert max(dollars.values()) < 0.99


@both_policies
def test_a_tally_stands_for_its_rewards(make):
    listed = taught(make(), {"A": [0, 4.0, 8.0], "B": [0.0, 0.0, 3.0, 1.0], "C": []})
    tallied = taught(make(), {"A": Tally(3, 2, 12.0, 32.0), "B": Tally(4, 2, 4.0, 6.0)})
    assert_same_contrasts(listed.contrasts(), tallied.contrasts(), 1e-9)


@both_policies
def test_the_split_is_even_until_rewards_vary(make):
    bandit = taught(make(), {"A": [0.1] * 3, "B": [0.1] * 7})
    assert bandit.allocate(["A", "B"]).p_best == {"A": None, "B": None}
    assert taught(bandit, {"A": [0.1] * 30, "B": [0.3] * 30}).allocate(["A", "B"]).leader == "B"


@both_policies
@pytest.mark.parametrize("cell", [[1.0, math.nan], [math.inf], ["1"], (12.5, 0.0), Tally(3, 1, 1.0, -1.0)])
def test_bad_rewards_are_refused(make, cell):
    with pytest.raises(ValueError, match="'A'"):
        make().update({"A": cell})


def test_value_ratios_need_revenue():
    bandit = ValueRatioTS()
    assert bandit.skip_reason({"A": [0, 0], "B": [0]}) == "no_conversions"
    assert bandit.skip_reason({"A": [2, 2], "B": [2]}) == "no_variation"
    with pytest.raises(ValueError, match="negative total"):
        bandit.update({"A": [-5.0, 1.0], "B": [3.0]})


def test_value_ratios_of_rare_conversions_are_nearly_odds_ratios():
    contrasts = (taught(make(), THREE_ARMS).contrasts() for make in (ValueRatioTS, OddsRatioTS))
    assert_same_contrasts(*contrasts, within=0.03)


def test_value_intervals_cover_the_truth_under_skew_and_a_moving_level():
    rng = np.random.default_rng(1)
    errors = []
    for _ in range(300):
        bandit = ValueRatioTS()
        for sizes in ((2000, 2000), (3500, 500), (500, 3500), (3900, 100)):
            rate, price = 0.03 * rng.lognormal(0, 0.3), 40 * rng.lognormal(0, 0.3)
            a, b = orders(rng, sizes[0], rate, price, 1), orders(rng, sizes[1], rate * 0.8, price * 1.5, 1)
            bandit.update({"A": a, "B": b})
        mean, sd = bandit.contrasts()["B"]
        errors.append((mean - math.log(1.2)) / sd)
    assert np.mean(np.abs(errors) < 1.96) > 0.92
    assert abs(np.mean(errors)) < 0.2 and np.std(errors) > 0.85


def test_fewer_but_larger_orders_win_even_in_batches_of_one_order():
    rng = np.random.default_rng(2)
    batches = [{"A": orders(rng, 15, 0.04, 10, 0.3), "B": orders(rng, 15, 0.02, 40, 0.3)} for _ in range(900)]
    assert taught(ValueRatioTS(), *batches).contrasts()["B"][0] == pytest.approx(math.log(2), abs=0.25)


def test_every_arm_is_discounted_at_every_step():
    bandit = taught(
        DiscountedTS(ARMS, discount=0.5, variance=4), {"A": [2] * 8, "B": [5] * 8}, {"A": [8] * 12}
    )
    assert bandit.statistics() == {"A": (20, 16, 6.5, 0.5), "B": (8, 4, 5, 1), "C": (0, 0, None, None)}


def test_the_variance_is_pooled_within_arms():
    bandit = taught(DiscountedTS(discount=1), {"A": [1, 2], "B": [50, 54, 52]}, {"A": [3]})
    assert bandit.statistics()["A"].sd == pytest.approx(math.sqrt((2 + 8) / 4 / 3))


def test_a_neglected_arm_regains_exploration():
    rng = np.random.default_rng(3)
    bandit = taught(DiscountedTS(discount=0.9), {"A": rng.normal(1, 1, 500), "B": rng.normal(0.5, 1, 500)})
    assert bandit.allocate(["A", "B"]).shares["B"] < 1e-6
    taught(bandit, *({"A": rng.normal(1, 1, 20)} for _ in range(80)))
    assert bandit.allocate(["A", "B"]).shares["B"] > 0.2


def test_select_draws_arms_by_their_shares():
    rng = np.random.default_rng(4)
    bandit = taught(DiscountedTS(ARMS), {"A": [1, 3, 2]}, {"B": [2, 3]})
    drawn = Counter(bandit.select(rng) for _ in range(2000))
    assert {arm: drawn[arm] / 2000 for arm in ARMS} == pytest.approx(bandit.allocate(ARMS).shares, abs=0.03)


def test_half_life():
    half_lives = [DiscountedTS(discount=discount).half_life for discount in (0.99, 0.95, 0.9, 1)]
    assert half_lives == pytest.approx([68.97, 13.51, 6.58, math.inf], abs=0.01)


def test_reset_save_and_load(tmp_path):
    bandit = taught(DiscountedTS(ARMS, discount=0.3), *revenue(1))
    bandit.reset("B")
    bandit.save(tmp_path / "state.json")
    loaded = DiscountedTS.load(tmp_path / "state.json")
    assert (loaded.discount, loaded.state()) == (0.3, bandit.state())
    assert [arm.n for arm in loaded.statistics().values()] == [1200, 0, 1200]
    loaded.reset()
    assert [arm.n for arm in loaded.statistics().values()] == [0, 0, 0]
