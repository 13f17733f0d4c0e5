"""How many more batches the stop rule will need, by playing out the experiment from the present posterior.

Each path draws true effects, and follows the best arm's lead over each rival as a Brownian motion in
information. The shares that a lead would be given turn information into time, so no loop is needed.
"""

import math
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtri

from orts_worker.bandit.auto_decay import under_scales
from orts_worker.bandit.inputs import Array

MOST_ARMS = 6
_PATHS, _STEPS = 80, 20
# The paths that stand for the 10th, 50th and 90th percentiles. Coarse steps miss some early verdicts.
_RANKS = [5, 40, 72]
_EVERY_PATH, _EVERY_STEP = np.arange(_PATHS), np.arange(_STEPS + 1, dtype=np.float32)[:, None, None]
_QUANTILES = (_EVERY_PATH + 0.5) / _PATHS
_SO_FAR = np.tri(_STEPS + 1, dtype=np.float32)


class Plan(NamedTuple):
    """How traffic will be shared out. `pace` is the information in one batch's traffic."""

    pace: float
    aggressiveness: float
    top_two: bool
    # The least and the most share of each arm.
    limits: list[tuple[float, float]]
    decay: float


def batches_to_verdict(
    mean: Array, covariance: Array, scales: tuple[float, ...], plan: Plan, stop_above: float, horizon: float
) -> list[float]:
    """The 10th, 50th and 90th percentiles of the wait for one arm's chance to pass `stop_above`."""
    size = len(mean)
    normals, walks = _draws()
    weights, axes, means, variances = under_scales(mean, covariance, scales, scales[-1])
    drawn = weights.cumsum()[:-1].searchsorted(_QUANTILES)
    truth = (means.take(drawn, 0) + np.sqrt(variances).take(drawn, 0) * normals[:, :size]).dot(axes)

    # From here on, arrays are (steps, rivals, paths). Each takes on the layout of `order` in memory.
    order = np.ascontiguousarray((-truth).argsort(axis=1).T)
    best, rivals = order[0], order[1:]
    own, ranked = covariance.diagonal(), truth[_EVERY_PATH, order]
    known = (1 / np.maximum(own[:, None] + own - 2 * covariance, 1e-18))[best, rivals]
    gap, lead = ranked[0] - ranked[1:], mean[best] - mean[rivals]
    # Steps are even in the log of the information, up to what this gap should need, or the horizon gives.
    reach = np.minimum(plan.pace * horizon / 4, 40 / (gap * gap + 1e-18))
    growth = (np.log1p(np.maximum(reach / known, 0.5)) / _STEPS).astype(np.float32)
    information = np.exp(_EVERY_STEP * growth)
    gained, root = information[1:] - information[:-1], np.sqrt(known)
    score = (gap * root).astype(np.float32) * (information - 1) + (lead * root).astype(np.float32)
    score[1:] += _running_sums(np.sqrt(gained) * walks[:, : size - 1])
    z = np.abs(score) / np.sqrt(information)

    # The rivals share the doubt that the rule allows, though seldom evenly.
    needed = -float(ndtri((1 - stop_above) / math.sqrt(size - 1)))
    undecided = _running_sums(z >= needed) == 0
    leading, trailing = _shares((z[1:] + z[:-1]) * 0.5, undecided[:-1], plan)
    least, most = np.array(plan.limits, np.float32).T.take(order, axis=1)
    leading = np.minimum(np.maximum(leading, least[0]), most[0])
    trailing = np.minimum(np.maximum(trailing, least[1:]), most[1:])
    speed = (plan.pace / known).astype(np.float32) * leading * trailing / (leading + trailing + 1e-20)
    if plan.decay:
        speed -= plan.decay * information[:-1]
    waits = (gained * undecided[:-1] / np.maximum(speed, 1e-20)).sum(axis=0)
    waits[undecided[-1]] = np.inf
    slowest = np.sort(waits.max(axis=0))
    return [slowest.item(rank) for rank in _RANKS]


def _running_sums(steps: NDArray[np.float32] | NDArray[np.bool_]) -> NDArray[np.float32]:
    """Along the first axis, where a product is many times quicker than `cumsum`."""
    count = len(steps)
    return np.asarray(_SO_FAR[:count, :count].dot(steps.reshape(count, -1)).reshape(steps.shape))


def _shares(
    z: NDArray[np.float32], undecided: NDArray[np.bool_], plan: Plan
) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
    """The leader's share and each rival's, when it leads them by so many standard deviations."""
    if plan.top_two and plan.aggressiveness:
        return np.full((1, 1, 1), 0.5, np.float32), 0.5 / (undecided.sum(1, np.float32, keepdims=True) + 1e-3)
    # The polynomial is the log odds of the normal distribution function, near enough.
    z = np.minimum(z, 6)
    odds = np.exp(-min(plan.aggressiveness, 3.0) * z * (1.6 + 0.07 * z * z))
    leading = 1 / (1 + odds.sum(axis=1, keepdims=True))
    return leading, odds * leading


@cache
def _draws() -> tuple[Array, NDArray[np.float32]]:
    """The same on every call, so that one state always gives one forecast."""
    random = np.random.default_rng(0)
    normals = random.standard_normal((_PATHS // 2, MOST_ARMS))
    walks = random.standard_normal((_STEPS, MOST_ARMS - 1, _PATHS), np.float32)
    return np.stack([normals, -normals], axis=1).reshape(_PATHS, -1), walks
