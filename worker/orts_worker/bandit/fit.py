"""The Laplace approximation: Newton's method on a Gaussian prior and a run of batches."""

import math
from typing import NamedTuple

import numpy as np

from orts_worker.bandit.gaussian import Gaussians, balanced, diagonals, grounded, solve, symmetric, times
from orts_worker.bandit.inputs import Array
from orts_worker.bandit.likelihoods import Likelihood

# Convergence is quadratic, so the error left after a step this small is about its square.
LAST_STEP = 1e-4
MAX_STEPS = 200
# Gives a level a curvature even where every rate has underflowed.
LEAST_WEIGHT = 1e-100


class Fit(NamedTuple):
    """`scores` and the likelihood's curvature there, `weights`, are (beliefs, batches, arms)."""

    posterior: Gaussians
    scores: Array
    weights: Array


def fit(prior: Gaussians, pull: Array | float, likelihood: Likelihood, fresh_levels: bool) -> Fit:
    """The most probable effects under each prior. With `fresh_levels`, each batch also has an intercept.

    `pull` is a force on the effects at the prior's mean, which spares decay a solve of its own.
    """
    guess, weights = likelihood.guess()
    scores = prior.mean[:, None]
    # The first step is to the least-squares blend of the prior and the guesses.
    gradient = weights * (guess - scores)
    moved = np.zeros(prior.mean.shape)
    newton = _step_with_levels if fresh_levels else _step
    for number in range(MAX_STEPS):
        carried = pull - times(prior.precision, moved) if number else pull
        precision, step, stride = newton(prior.precision, carried, gradient, weights)
        longest = float(np.maximum.reduce(np.abs(stride), axis=None)) if number else 0.25
        if longest > 0.25:
            # A curvature grows at most e-fold per unit of score, so a step cut to this length always climbs.
            cut = math.log1p(longest) / longest
            step, stride = step * cut, stride * cut
        moved += step
        scores = scores + stride
        if longest < LAST_STEP:
            break
        gradient, weights = likelihood.slopes(scores)
    return Fit(Gaussians(prior.mean + moved, symmetric(precision)), scores, weights)


def _step(prior: Array, force: Array | float, gradient: Array, weights: Array) -> tuple[Array, Array, Array]:
    """The posterior's precision here, and Newton's step for the effects and for the scores."""
    precision = prior.copy()
    diagonals(precision)[...] += weights.sum(axis=1)
    step = solve(precision.copy(), force + gradient.sum(axis=1))
    return precision, step, step[:, None]


def _step_with_levels(
    prior: Array, force: Array | float, gradient: Array, weights: Array
) -> tuple[Array, Array, Array]:
    """The same with the levels eliminated, so a huge history cannot drown a small batch's in rounding."""
    total = np.add.reduce(weights, axis=2, keepdims=True) + LEAST_WEIGHT
    level_steps = np.add.reduce(gradient, axis=2, keepdims=True) / total
    fractions = weights / total
    precision = balanced(prior - weights.transpose(0, 2, 1) @ fractions)
    net = force + np.add.reduce(gradient - weights * level_steps, axis=1)
    ground = int(precision[0].diagonal().argmax())
    net[:, ground] = 0
    step = solve(grounded(precision, ground, 1), net)
    return precision, step, step[:, None] + (level_steps - fractions @ step[:, :, None])
