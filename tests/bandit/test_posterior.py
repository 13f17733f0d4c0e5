"""Posteriors from an independent Newton fit, with `p_best` and the loss from 8 million draws."""

import pytest

from orts_worker.bandit import OddsRatioTS

# Decay, batches, contrasts with A, then each arm's p_best and expected loss.
CASES = {
    "one batch": (
        0,
        [{"A": (30000, 300), "B": (30000, 330), "C": (30000, 290)}],
        {"B": (0.09617032, 0.08013059), "C": (-0.03417751, 0.08268489)},
        [0.1063, 0.8525, 0.0411],
        [0.102, 0.00576, 0.136],
    ),
    "a moving level with a skip and an absence": (
        0,
        [
            {"A": (30000, 300), "B": (30000, 330), "C": (30000, 290)},
            {"A": (9000, 500), "B": (70000, 4100), "C": (4000, 190)},
            {"A": (10, 0), "B": (10, 0)},
            {"A": (9000, 500), "B": (70000, 4100)},
        ],
        {"B": (0.06601717, 0.03160094), "C": (-0.100402, 0.05595293)},
        [0.0183, 0.981, 0.0007],
        [0.0662, 0.00022, 0.167],
    ),
    "the same under decay": (
        0.1,
        [
            {"A": (30000, 300), "B": (30000, 330), "C": (30000, 290)},
            {"A": (9000, 500), "B": (70000, 4100), "C": (4000, 190)},
            {"A": (10, 0), "B": (10, 0)},
            {"A": (9000, 500), "B": (70000, 4100)},
        ],
        {"B": (0.06493362, 0.03280789), "C": (-0.1039117, 0.0603343)},
        [0.0238, 0.9749, 0.0013],
        [0.0652, 0.000315, 0.169],
    ),
    "empty and full cells": (
        0,
        [{"A": (50, 0), "B": (50, 7), "C": (4, 4)}],
        {"B": (1.993619, 0.9147599), "C": (4.626757, 1.174778)},
        [0.0, 0.0038, 0.9961],
        [4.63, 2.63, 0.00117],
    ),
    "rare conversions": (
        0,
        [{"A": (1000000, 500), "B": (1000000, 800)}],
        {"B": (0.4699218, 0.05700065)},
        [0.0, 1.0],
        [0.47, 0.0],
    ),
    "very rare conversions": (
        0,
        [{"A": (20000000, 140), "B": (5000000, 52)}, {"A": (3000000, 9), "B": (40000000, 201)}],
        {"B": (0.4167355, 0.1450215)},
        [0.002, 0.998],
        [0.417, 8.61e-05],
    ),
    "rates near one": (
        0,
        [{"A": (1000000, 999500), "B": (1000000, 999200)}],
        {"B": (-0.4699218, 0.05700065)},
        [1.0, 0.0],
        [0.0, 0.47],
    ),
    "billions of exposures": (
        0,
        [{"A": (5000000000, 150000000), "B": (5000000000, 150020000)}],
        {"B": (0.0001374482, 0.0001172383)},
        [0.1203, 0.8797],
        [0.000144, 6.95e-06],
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_the_posterior_is_right(name):
    decay, batches, contrasts, p_best, losses = CASES[name]
    bandit = OddsRatioTS(decay=decay)
    for batch in batches:
        bandit.update(batch)
    assert bandit.contrasts().keys() == contrasts.keys()
    for arm, (mean, sd) in contrasts.items():
        assert bandit.contrasts()[arm] == pytest.approx((mean, sd), abs=0.001 * sd)
    allocation = bandit.allocate(["A", *contrasts])
    assert list(allocation.p_best.values()) == pytest.approx(p_best, abs=4e-4)
    assert list(allocation.expected_loss.values()) == pytest.approx(losses, rel=0.02, abs=1e-9)
    assert allocation.shares == pytest.approx(allocation.p_best)
