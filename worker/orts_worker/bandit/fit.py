"""The Laplace approximation: Newton's method on a Gaussian prior and a run of batches.

A cell is one arm in one batch, and its score z is the arm's effect plus the batch's level.
"""

import math
from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np
from scipy.special import expit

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

# Convergence is quadratic, so the error left after a step this small is about its square.
LAST_STEP = 1e-4
MAX_STEPS = 200
# A first step longer than this shows that the data are far from the prior.
_FAR = 0.9
# Gives a level a curvature even where every rate has underflowed.
LEAST_WEIGHT = 1e-100
# Scores are capped here before they are exponentiated, so that products stay finite.
_HIGHEST = 200.0


class Likelihood(ABC):
    """Says how well each score explains its cell, whose `rewards` over `sizes` should be e to the score.

    Its arrays are (batches, arms), with zeros for an arm that is absent from a batch.
    """

    def __init__(self, rewards: Array, sizes: Array) -> None:
        self.rewards, self.sizes = rewards, sizes

    def levels(self, effects: Array) -> Array:
        """An estimate of each batch's level if these effects are right."""
        rewards = self.rewards.dot(filled(len(effects)))
        sizes = self.sizes.dot(np.exp(np.minimum(effects, _HIGHEST)))
        return np.asarray(np.log(rewards + 1e-300) - np.log(sizes + 1e-300))

    @abstractmethod
    def guess(self) -> tuple[Array, Array]:
        """A finite estimate of each score from its own cell, and that estimate's precision."""

    @abstractmethod
    def slopes(self, z: Array) -> tuple[Array, Array]:
        """The gradient of the log likelihood, and its curvature negated."""


class Binomial(Likelihood):
    """The likelihood of the units that converted, against those that did not. Scores are log odds."""

    def guess(self) -> tuple[Array, Array]:
        odds = (self.rewards + 0.1) / (self.sizes + 0.1)
        return np.log(odds), (self.rewards + self.sizes) / (odds + 2 + 1 / odds)

    def slopes(self, z: Array) -> tuple[Array, Array]:
        # Neither rate is taken as 1 less the other, which would lose rates near 1.
        rate, complement = expit(z), expit(-z)
        up, down = self.rewards * complement, self.sizes * rate
        return up - down, up * rate + down * complement


class QuasiPoisson(Likelihood):
    """The quasi-likelihood of total rewards, against exposures.

    Scores are log mean rewards. Both arrays are divided by the rewards' variance-to-mean ratio.
    """

    def guess(self) -> tuple[Array, Array]:
        present = self.sizes > 0
        totals = self.rewards + 0.01 * np.clip(self.rewards.sum(axis=1, keepdims=True), 1e-300, 1)
        return np.log(totals) - np.log(np.where(present, self.sizes, 1)), totals * present

    def slopes(self, z: Array) -> tuple[Array, Array]:
        expected = self.sizes * np.exp(np.minimum(z, _HIGHEST))
        return self.rewards - expected, expected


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
        force = pull - prior.precision.dot(moved)
        precision, step, stride = newton(prior.precision, force, gradient, weights)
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
