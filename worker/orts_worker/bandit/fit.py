"""The Laplace approximation: Newton's method on a Gaussian prior and a run of batches."""

import math
from typing import NamedTuple

import numpy as np

from orts_worker.bandit.gaussian import (
    Gaussian,
    balanced,
    diagonals,
    filled,
    solve,
    solve_contrasts,
    symmetric,
)
from orts_worker.bandit.inputs import Array
from orts_worker.bandit.likelihoods import Likelihood

# Convergence is quadratic, so the error left after a step this small is about its square.
LAST_STEP = 1e-4
MAX_STEPS = 200
# A first step longer than this shows that the data are far from the prior.
_FAR = 0.9
# Gives a level a curvature even where every rate has underflowed.
LEAST_WEIGHT = 1e-100


class Fit(NamedTuple):
    """The result of Newton's method, with the likelihood's slopes there, as (batches, arms)."""

    posterior: Gaussian
    gradient: Array
    weights: Array


def fit(prior: Gaussian, pull: Array | float, likelihood: Likelihood, fresh_levels: bool) -> Fit:
    """The most probable effects. With `fresh_levels`, each batch also has an intercept.

    `pull` is a force on the effects at the prior's mean, which spares decay a solve of its own.
    """
    newton = _step_with_levels if fresh_levels else _step
    moved = np.zeros(prior.size)
    scores = prior.mean + likelihood.levels(prior.mean)[:, None] if fresh_levels else prior.mean[None]
    for number in range(MAX_STEPS):
        gradient, weights = likelihood.slopes(scores)
        precision, step, stride = newton(
            prior.precision, pull - prior.precision.dot(moved), gradient, weights
        )
        lengths = np.abs(stride)
        longest = lengths.item(lengths.argmax())
        if not number and longest > _FAR:
            # Start again from the least-squares blend of the prior and each cell's own estimate.
            guess, weights = likelihood.guess()
            _, moved, stride = newton(prior.precision, pull, weights * (guess - prior.mean), weights)
            scores = prior.mean + stride
            continue
        if longest > 0.25:
            # A curvature grows at most e-fold per unit of score, so a step cut to this length always climbs.
            cut = math.log1p(longest) / longest
            step, stride = step * cut, stride * cut
        moved += step
        if longest < LAST_STEP:
            break
        scores = scores + stride
    precision = symmetric(precision)
    posterior = Gaussian(prior.mean + moved, balanced(precision) if fresh_levels else precision)
    return Fit(posterior, gradient - weights * stride, weights)


def _step(prior: Array, force: Array | float, gradient: Array, weights: Array) -> tuple[Array, Array, Array]:
    """The posterior's precision here, and Newton's step for the effects and for the scores."""
    precision = prior.copy()
    diagonals(precision)[...] += weights.sum(axis=0)
    step = solve(precision.copy(), force + gradient.sum(axis=0))
    return precision, step, step[None]


def _step_with_levels(
    prior: Array, force: Array | float, gradient: Array, weights: Array
) -> tuple[Array, Array, Array]:
    """The same with the levels eliminated, so a huge history cannot drown a small batch's in rounding.

    The precision's diagonal is left for `balanced` to set.
    """
    all_batches, all_arms = filled(len(weights)), filled(len(prior))
    total = weights.dot(all_arms) + LEAST_WEIGHT
    level_steps, fractions = gradient.dot(all_arms) / total, weights.T / total
    precision = prior - fractions.dot(weights)
    step = solve_contrasts(precision, force + (all_batches.dot(gradient) - level_steps.dot(weights)))
    return precision, step, step + (level_steps - step.dot(fractions))[:, None]
