"""The Laplace approximation: Newton's method on one batch and a Gaussian prior."""

import math
from typing import NamedTuple

import numpy as np

from orts_worker.bandit.gaussian import STIFFEN, Gaussians, diagonals, grounded, solve, times
from orts_worker.bandit.inputs import Array
from orts_worker.bandit.likelihoods import Likelihood

# Convergence is quadratic, so the error left after a step this small is about its square.
LAST_STEP = 1e-4
MAX_STEPS = 200
# Gives the level a curvature even where every rate has underflowed.
LEAST_WEIGHT = 1e-100


class Fit(NamedTuple):
    """The most probable scores under each prior, and the precision that the batch has there."""

    scores: Array
    weights: Array


def fit(prior: Gaussians, pull: Array | None, likelihood: Likelihood, fresh_level: bool) -> Fit:
    """`pull` is a force on the effects at the prior's mean, which spares decay a solve of its own."""
    guess, weights = likelihood.guess()
    start, precision = prior
    # With a fresh level, one arm's coordinate stands for the level, which moves every score. The prior
    # then has exact zeros for it, so a huge history cannot drown a small batch in rounding.
    ground = int(weights.argmax()) if fresh_level else None
    if ground is None:
        precision = precision.copy()
    else:
        precision = grounded(precision, ground, 0)
        start = start + (guess[0, ground] - start[:, ground, None])
    stiff = diagonals(precision) * STIFFEN
    curvature = precision.copy()
    diagonal = diagonals(curvature)

    # The first step is to the least-squares blend of the prior and the guesses.
    gradient = weights * (guess - start)
    moved, scores = np.zeros(start.shape), start
    for number in range(MAX_STEPS):
        np.add(stiff, weights, out=diagonal)
        force = gradient - times(precision, moved) if number else gradient.copy()
        if pull is not None:
            force += pull
        if ground is not None:
            curvature[:, ground] = curvature[:, :, ground] = weights
            curvature[:, ground, ground] = np.add.reduce(weights, axis=1) * STIFFEN + LEAST_WEIGHT
            force[:, ground] = np.add.reduce(gradient, axis=1)
        step = solve(curvature, force)
        longest = max(map(abs, step.ravel().tolist()))
        if number and longest > 0.25:
            # A curvature grows at most e-fold per unit of score, so a step this long always climbs.
            step *= math.log1p(2 * longest) / (2 * longest)
        moved += step
        scores = start + moved
        if ground is not None:
            scores += moved[:, ground, None]
            scores[:, ground] -= moved[:, ground]
        if number and longest < LAST_STEP:
            break
        gradient, weights = likelihood.slopes(scores)
    return Fit(scores, weights + LEAST_WEIGHT)
