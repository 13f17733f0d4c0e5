"""The level's fit, the adjusted rates, the lift and the gain."""

import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from orts_worker.bandit import OddsRatioTS, Tally
from orts_worker.bandit.checks.effects import Effects
from orts_worker.bandit.checks.gain import Gain
from orts_worker.bandit.checks.lift import at_one_level
from orts_worker.bandit.checks.scales import LOG_ODDS


def fitted(batch):
    policy = OddsRatioTS(prior="flat")
    policy.update(batch)
    return Effects.held_by(policy)


@given(st.lists(st.tuples(st.integers(1, 10**12), st.integers(1, 10**12), st.floats(-30, 30)), min_size=1))
def test_the_fitted_level_explains_the_batchs_conversions(cells):
    batch = {str(arm): Tally(hits + misses, hits) for arm, (hits, misses, _) in enumerate(cells)}
    fit = LOG_ODDS.fit(batch, {str(arm): effect for arm, (*_, effect) in enumerate(cells)})
    assert sum(fit.residuals.values()) == pytest.approx(0, abs=0.01 + 1e-6 * sum(fit.slopes.values()))


@pytest.mark.parametrize(("a", "b"), [(300, 330), (1000, 6000), (9000, 8000)])
def test_one_batch_gives_raw_rates_and_the_textbook_interval_of_a_risk_ratio(a, b):
    batch = {"A": Tally(10_000, a), "B": Tally(20_000, 2 * b)}
    reach = 1.96 * math.sqrt(1 / a - 1 / 10_000 + 1 / (2 * b) - 1 / 20_000)

    contrast = math.log(b / (10_000 - b) * (10_000 - a) / a)
    margin = 1.96 * math.sqrt(1 / a + 1 / (10_000 - a) + 1 / (2 * b) + 1 / (20_000 - 2 * b))

    figures = at_one_level(batch, "A", {"B": (contrast, contrast - margin, contrast + margin)}, LOG_ODDS)

    assert [figures[arm].rate for arm in "AB"] == pytest.approx([a / 10_000, b / 10_000])
    assert figures["A"].lift is None
    assert figures["B"].lift == pytest.approx([b / a * math.exp(x) - 1 for x in (0, -reach, reach)], abs=1e-4)


def gain_of(batch, among, effects):
    gain = Gain()
    gain.update(batch, LOG_ODDS.fit(batch, effects.mean), among, effects, LOG_ODDS)
    return gain.interval()


def test_gain_is_the_conversions_beyond_an_even_splits():
    batch = {"A": Tally(2000, 40), "B": Tally(8000, 400)}
    estimate, low, high = gain_of(batch, "AB", fitted(batch))
    assert estimate == pytest.approx(440 - 5000 * 0.02 - 5000 * 0.05)
    sd = math.sqrt(3000**2 * (0.02 * 0.98 / 2000 + 0.05 * 0.95 / 8000))
    assert (low, high) == pytest.approx((estimate - 1.96 * sd, estimate + 1.96 * sd), rel=1e-4)


def test_an_arm_given_no_traffic_is_valued_by_the_posterior():
    effects = fitted({"A": Tally(10_000, 200), "B": Tally(10_000, 500)})
    estimate, low, high = gain_of({"B": Tally(10_000, 500)}, "AB", effects)
    assert estimate == pytest.approx(150)
    assert 100 < low < 150 < high < 200


def test_stragglers_of_an_arm_that_was_not_on_offer_earn_nothing():
    batch = {"A": Tally(5000, 100), "B": Tally(5000, 200), "gone": Tally(100, 50)}
    assert gain_of(batch, "AB", fitted(batch)) == (0, 0, 0)
