"""A Gaussian belief about arms' effects, as the checks read it."""

from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray

from orts_worker.bandit.inputs import Array
from orts_worker.bandit.policy import Policy, index_of

Z95 = 1.959963984540054


class Effects:
    """Log odds, or log mean rewards, up to a common shift: only their differences are ever used."""

    def __init__(self, arms: Sequence[str], mean: ArrayLike, covariance: ArrayLike) -> None:
        self.index = index_of(arms)
        self.mean: Array = np.asarray(mean, dtype=np.float64)
        self.covariance: Array = np.asarray(covariance, dtype=np.float64)

    @classmethod
    def held_by(cls, policy: Policy) -> "Effects":
        """What an OR-TS policy, for conversions or for values, now believes."""
        arms = policy.arms
        return cls(arms, *policy.belief(arms)) if arms else cls((), np.zeros(0), np.zeros((0, 0)))

    def __contains__(self, arm: str) -> bool:
        return arm in self.index

    def places(self, arms: Iterable[str]) -> NDArray[np.intp]:
        return np.array([self.index[arm] for arm in arms], dtype=np.intp)

    def of(self, arms: Iterable[str]) -> tuple[Array, Array]:
        """The mean and covariance of some of the arms, in the order given."""
        rows = self.places(arms)
        return self.mean[rows], self.covariance.take(rows, 0).take(rows, 1)


def variance_around(covariance: Array, weights: Array) -> Array:
    """The variance of each effect less a weighted mean of them all. The weights sum to 1."""
    pull = covariance @ weights
    variance: Array = np.maximum(covariance.diagonal() - 2 * pull + weights @ pull, 0.0)
    return variance
