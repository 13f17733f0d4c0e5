"""What batches say about each arm's score z, which is its effect plus the batch's level."""

from abc import ABC, abstractmethod

import numpy as np
from scipy.special import expit

from orts_worker.bandit.gaussian import filled
from orts_worker.bandit.inputs import Array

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
