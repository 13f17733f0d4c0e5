"""A Gaussian belief about arms' effects, as the checks read it."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike

from orts_worker.bandit.inputs import Array
from orts_worker.bandit.policy import Policy
from orts_worker.bandit.shrinkage import Z95 as Z95


class Effects:
    """A belief about the arms' effects, by name.

    Log odds, or log mean rewards, up to a common shift: only their differences are ever used.
    """

    def __init__(self, arms: Sequence[str], mean: ArrayLike, covariance: ArrayLike) -> None:
        self.mean: dict[str, float] = dict(zip(arms, np.asarray(mean, dtype=float).tolist(), strict=True))
        self._covariance: Array = np.asarray(covariance, dtype=float).reshape(len(arms), len(arms))
        self._variance: dict[str, float] = dict(zip(arms, self._covariance.diagonal().tolist(), strict=True))

    @classmethod
    def held_by(cls, policy: Policy) -> "Effects":
        """What an OR-TS policy, for conversions or for values, now believes."""
        arms = policy.arms
        return cls(arms, *policy.moments(arms)) if arms else cls((), (), ())

    def __contains__(self, arm: str) -> bool:
        return arm in self.mean

    def moments(self, arms: Sequence[str]) -> tuple[Array, Array]:
        places = {arm: place for place, arm in enumerate(self.mean)}
        chosen = [places[arm] for arm in arms]
        return np.array([self.mean[arm] for arm in arms]), self._covariance.take(chosen, 0).take(chosen, 1)

    def best_known(self, arms: Iterable[str]) -> str:
        return min(arms, key=self._variance.__getitem__)

    def variance_from(self, arm: str) -> dict[str, float]:
        """The variance of every arm's effect less this one's."""
        return self._variance_less(self._covariance[list(self.mean).index(arm)], self._variance[arm])

    def variance_around(self, weights: Mapping[str, float]) -> dict[str, float]:
        """The variance of every arm's effect less a mean of some arms' effects, weighted in these ratios."""
        total = sum(weights.values())
        vector = np.array([weights.get(arm, 0.0) / total for arm in self.mean])
        ties = self._covariance.dot(vector)
        return self._variance_less(ties, float(ties.dot(vector)))

    def _variance_less(self, ties: Array, own: float) -> dict[str, float]:
        """Of every effect less something that has these covariances with them, and its `own` variance."""
        return {
            arm: max(variance - 2 * tie + own, 0.0)
            for (arm, variance), tie in zip(self._variance.items(), ties.tolist(), strict=True)
        }
