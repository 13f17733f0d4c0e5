import math

import numpy as np
import pytest
from orts import diagnostics

from orts_worker.bandit import Tally
from orts_worker.bandit.checks.movement import HISTORY, History, implied_decay, level_contrast_ratio
from orts_worker.bandit.checks.scales import LOG_ODDS


def series(exposures, conversions, times=None):
    history = History()
    for time, hits in zip(times or range(len(conversions)), conversions, strict=True):
        history.add(time, *LOG_ODDS.estimate(Tally(exposures, int(hits))))
    return history.series()


def test_figures_agree_with_orts_on_well_filled_cells():
    random = np.random.default_rng(1)
    rates = 0.05 * np.exp(random.normal(0, 0.3, 60))
    reference = series(50_000, random.binomial(50_000, rates))
    contrast = series(50_000, random.binomial(50_000, rates * np.linspace(1, 1.3, 60))).minus(reference)

    level, moved = reference.movement(), contrast.movement()

    assert level_contrast_ratio(level, moved) == pytest.approx(
        diagnostics.level_contrast_ratio(*reference[1:], *contrast[1:])
    )
    assert moved.autocorrelation == pytest.approx(diagnostics.lag1_autocorrelation(contrast.estimates))
    assert implied_decay(moved, 0.02) == pytest.approx(diagnostics.implied_decay(moved.excess_sd**2, 0.0004))


def test_rare_rates_keep_their_contrast():
    contrast = series(10**6, [800]).minus(series(10**6, [500]))
    assert contrast.estimates[0] == pytest.approx(0.4703, abs=1e-4)
    assert contrast.variances[0] == pytest.approx(1 / 500 + 1 / 800, rel=1e-3)


def test_a_cell_at_zero_or_at_all_gives_no_estimate():
    movement = series(1000, [100, 0, 200, 1000]).movement()
    assert movement == series(1000, [100, 200]).movement()
    assert series(1000, [100, 0]).movement() is None


@pytest.mark.parametrize(
    ("conversions", "thin"), [([3, 5, 4], True), ([50, 0, 0], True), ([30, 9, 40], False)]
)
def test_thin_cells_are_recognised(conversions, thin):
    assert series(1000, conversions).thin() is thin


def test_no_ratio_when_nothing_moves_beyond_noise():
    reference = series(10_000, [280, 325, 300, 275, 320])
    contrast = series(10_000, [320, 290, 300, 310, 285]).minus(reference)
    assert reference.movement().excess_sd > 0
    assert contrast.movement().excess_sd > 0
    assert level_contrast_ratio(reference.movement(), contrast.movement()) is None


def test_series_are_paired_by_time_whatever_the_order_of_arrival():
    arm, reference = series(1000, [100, 300, 200], [5, 1, 2]).beside(series(1000, [200, 7, 100], [2, 3, 5]))
    assert arm.times.tolist() == [2, 5]
    assert arm.minus(reference).estimates.tolist() == [0, 0]


def test_only_the_latest_batches_are_kept():
    kept = series(1000, [900] * 10 + [100] * HISTORY)
    assert kept.estimates.tolist() == [math.log(1 / 9)] * HISTORY
