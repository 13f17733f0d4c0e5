"""The best of independent effects, which takes only a one-dimensional integral over the highest."""

import math

import numpy as np
from scipy.special import betainc, betaincinv, digamma, expit, log_ndtr, logit, ndtr, polygamma

from orts_worker.bandit.inputs import Array

REACH = 6.5
TAIL = 1e-10
# With both counts above this, a Beta's log odds are normal to within 0.0002 in probability.
NORMAL_COUNT = 1e5


def best_of_normals(mean: Array, sd: Array) -> tuple[Array, Array]:
    """Each effect's chance of being the highest, and its expected loss."""
    # Measured from where the integral starts, narrow effects keep their digits next to wide ones.
    mean = mean - mean[(mean - REACH * sd).argmax()]
    low, high = mean - REACH * sd, mean + REACH * sd
    points, widths = _grid(low, high, 0.08 / math.sqrt(math.log(len(mean) + 1)))
    z = np.clip((points - mean[:, None]) / sd[:, None], -40, 40)
    below = log_ndtr(z)
    density = np.exp(below.sum(axis=0) - below - z * z / 2) * widths / sd[:, None]
    density /= density.sum()
    return density.sum(axis=1), np.maximum(density.sum(axis=0) @ points - mean, 0)


def best_of_betas(a: Array, b: Array) -> tuple[Array, Array]:
    """The same for the log odds of rates with Beta distributions."""
    mean, sd = log_odds_moments(a, b)
    low, high = mean - REACH * sd, mean + REACH * sd
    skewed = np.minimum(a, b) < NORMAL_COUNT
    a, b = a[skewed], b[skewed]
    low[skewed], high[skewed] = logit(betaincinv(a, b, TAIL)), -logit(betaincinv(b, a, TAIL))
    points, _ = _grid(np.maximum(low, -700), np.minimum(high, 700), 0.01)
    below = ndtr((points - mean[:, None]) / sd[:, None])
    # A rate near 1 is only told apart from 1 by its complement.
    rare = points < 0
    below[np.ix_(skewed, rare)] = betainc(a[:, None], b[:, None], expit(points[rare]))
    below[np.ix_(skewed, ~rare)] = 1 - betainc(b[:, None], a[:, None], expit(-points[~rare]))
    logs = np.log(np.maximum(below, 1e-300))
    # The highest falls in a cell with a known chance, which the arms share by their growth across it.
    growth = np.maximum(np.diff(logs), 0) + 1e-300
    cells = np.maximum(np.diff(np.exp(logs.sum(axis=0))), 0)
    cells /= cells.sum()
    highest = cells @ (points[1:] + points[:-1]) / 2
    return growth / growth.sum(axis=0) @ cells, np.maximum(highest - mean, 0)


def log_odds_moments(a: Array, b: Array) -> tuple[Array, Array]:
    """The mean and sd of the log odds under Beta(a, b)."""
    return digamma(a) - digamma(b), np.sqrt(polygamma(1, a) + polygamma(1, b))


def _grid(low: Array, high: Array, step: float) -> tuple[Array, Array]:
    """Points that cover the highest of effects with these ranges, and the width that each stands for.

    The highest is above every range's start, and only a wide range reaches far beyond the last start.
    So the spacing can grow with the distance, and a few hundred points serve ranges of any mix of widths.
    """
    start = low.max()
    scale = (high - low)[high > start].min() / 3
    steps = np.arange(0, math.asinh((high.max() - start) / scale) + step, step)
    return start + scale * np.sinh(steps), scale * np.cosh(steps)
