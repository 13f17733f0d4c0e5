"""How many more batches the stop rule will need, by playing out the experiment from the present posterior.

Each path draws true effects, and follows the best arm's lead over each rival as a Brownian motion in
information. The shares that a lead would be given turn information into time.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtri

from orts_worker.bandit.auto_decay import under_scales
from orts_worker.bandit.inputs import Array

MOST_ARMS = 6
_PATHS, _STEPS = 80, 20
# The paths that stand for the 10th, 50th and 90th percentiles. Coarse steps miss some early verdicts.
_RANKS = [5, 40, 72]
_EVERY_STEP = np.arange(_STEPS + 1, dtype=np.float32)[:, None, None, None]
# Values that hardly vary have a pace without bound, which single precision could not hold.
_FASTEST = 1e24
_QUANTILES = (np.arange(_PATHS) + 0.5) / _PATHS


class Plan(NamedTuple):
    """The settings by which traffic will be shared out and a verdict reached. `horizon` is in batches."""

    aggressiveness: float
    top_two: bool
    decay: float
    scales: tuple[float, ...]
    stop_above: float
    horizon: float


class Outlook(NamedTuple):
    """One experiment as it stands. `pace` is the information in one batch's traffic."""

    plan: Plan
    mean: Array
    covariance: Array
    pace: float
    # The least and the most share of each arm.
    limits: list[tuple[float, float]]


def batches_to_verdict(outlooks: Sequence[Outlook]) -> list[list[float]]:
    """For each, the 10th, 50th and 90th percentiles of the wait for one arm's chance to pass `stop_above`.

    Those with one plan and as many arms are played out together. That is quicker, and changes no result.
    """
    alike = defaultdict(list)
    for place, outlook in enumerate(outlooks):
        alike[outlook.plan, len(outlook.mean)].append(place)
    waits: dict[int, list[float]] = {}
    for (plan, _), places in alike.items():
        stacks = map(np.array, zip(*(outlooks[place][1:] for place in places), strict=True))
        waits.update(zip(places, _play_out(plan, *stacks).tolist(), strict=True))
    return [waits[place] for place in range(len(outlooks))]


def _play_out(plan: Plan, mean: Array, covariance: Array, pace: Array, limits: Array) -> NDArray[np.float32]:
    """The percentiles for a stack of experiments."""
    count, size = mean.shape
    each, pace, (normals, walks) = np.arange(count)[:, None], np.minimum(pace, _FASTEST)[:, None], _draws()
    weights, axes, means, variances = under_scales(mean, covariance, plan.scales, plan.scales[-1])
    drawn = (weights.cumsum(axis=1)[:, :-1, None] < _QUANTILES).sum(axis=1)
    truth = (means[each, drawn] + np.sqrt(variances)[each, drawn] * normals[:, :size]) @ axes

    # From here on, arrays are (steps, rivals, experiments, paths), and take on the layout of `order`.
    order = np.ascontiguousarray((-truth).argsort(axis=2).transpose(2, 0, 1))
    places = each * size + order
    ranked, believed = truth[each, np.arange(_PATHS), order], mean.take(places)
    own = covariance.diagonal(axis1=1, axis2=2)
    known = 1 / np.maximum(own[:, :, None] + own[:, None] - 2 * covariance, 1e-18)
    known = known.take(places[0] * size + order[1:])
    gap, lead = ranked[0] - ranked[1:], believed[0] - believed[1:]
    # Steps are even in the log of the information, up to what this gap should need, or the horizon gives.
    reach = np.minimum(pace * plan.horizon / 4, 40 / (gap * gap + 1e-18))
    growth = (np.log1p(np.maximum(reach / known, 0.5)) / _STEPS).astype(np.float32)
    information = np.exp(_EVERY_STEP * growth)
    gained, root = information[1:] - information[:-1], np.sqrt(known)
    score = (gap * root).astype(np.float32) * (information - 1) + (lead * root).astype(np.float32)
    score[1:] += _accumulate(np.add, np.sqrt(gained) * walks[:, : size - 1, None])
    z = np.abs(score) / np.sqrt(information)

    # The rivals share the doubt that the rule allows, though seldom evenly.
    needed = -float(ndtri((1 - plan.stop_above) / math.sqrt(size - 1)))
    undecided = _accumulate(np.logical_and, z < needed)
    leading, trailing = _shares((z[1:] + z[:-1]) * 0.5, undecided[:-1], plan)
    least, most = limits.astype(np.float32).reshape(-1, 2).T.take(places, axis=1)
    leading = np.minimum(np.maximum(leading, least[0]), most[0])
    trailing = np.minimum(np.maximum(trailing, least[1:]), most[1:])
    speed = (pace / known).astype(np.float32) * leading * trailing / (leading + trailing + 1e-20)
    if plan.decay:
        speed -= plan.decay * information[:-1]
    waits = (gained * undecided[:-1] / np.maximum(speed, 1e-20)).sum(axis=0)
    waits[undecided[-1]] = np.inf
    return np.sort(waits.max(axis=0)).take(_RANKS, axis=1)


def _accumulate(combine: np.ufunc, steps: NDArray[Any]) -> NDArray[Any]:
    """In place along the first axis, where this is many times quicker than `combine.accumulate`."""
    for earlier, later in pairwise(steps):
        combine(earlier, later, later)
    return steps


def _shares(
    z: NDArray[np.float32], undecided: NDArray[np.bool_], plan: Plan
) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
    """The leader's share and each rival's, when it leads them by so many standard deviations."""
    if plan.top_two and plan.aggressiveness:
        return np.full(1, 0.5, np.float32), 0.5 / (undecided.sum(1, np.float32, keepdims=True) + 1e-3)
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
