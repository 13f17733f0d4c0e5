"""What the policies with a joint Gaussian belief have in common."""

import math
from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any, Literal, TypeAlias

import numpy as np

from orts_worker.bandit.best import best_of_correlated
from orts_worker.bandit.gaussian import Gaussian, centring
from orts_worker.bandit.inputs import Array, BatchInput, Decay, WarmStart, read_counts, read_warm_start
from orts_worker.bandit.packing import pack, pack_symmetric, unpack, unpack_symmetric
from orts_worker.bandit.policy import Policy, SkipReason

Prior: TypeAlias = float | Literal["flat"]
ArmData: TypeAlias = Mapping[str, tuple[float, ...]]

DEFAULT_PRIOR = math.sqrt(2)
# The flat prior's precision: too small to move a fit, but it keeps every matrix invertible.
FLAT = 1e-8


class LaplacePolicy(Policy):
    """A policy that holds one Gaussian belief about all the arms' effects.

    `prior` is the sd of the population that the arms' effects come from.
    """

    def __init__(self, decay: Decay = 0.0, prior: Prior = DEFAULT_PRIOR) -> None:
        self._set_prior(prior)
        self._index = {}
        self._posterior = Gaussian(np.zeros(0), np.zeros((0, 0)))
        self._set_decay(decay)

    @property
    def prior(self) -> Prior:
        return self._prior

    def _set_prior(self, prior: Prior) -> None:
        if prior != "flat" and (isinstance(prior, str) or not 1e-3 <= prior <= 1e3):
            raise ValueError(f'prior must be an sd from 0.001 to 1000, or "flat"; it is {prior!r}')
        self._prior: Prior = prior if prior == "flat" else float(prior)
        self._strength = FLAT if prior == "flat" else prior**-2.0

    def _lay_out(self, run: Sequence[ArmData]) -> Array:
        """Take in new arms, and give the cells of a run of batches as (figures, batches, arms)."""
        self._index = self._index_with(dict.fromkeys(chain.from_iterable(run)))
        if newcomers := len(self._index) - self._posterior.size:
            self._posterior = self._posterior.joined(newcomers, self._strength)
        absent = (0.0,) * len(next(iter(run[0].values())))
        figures = chain.from_iterable([cells.get(arm, absent) for cells in run for arm in self._index])
        return np.fromiter(figures, float).reshape(len(run), -1, len(absent)).transpose(2, 0, 1).copy()

    def _hits_and_misses(self, batch: BatchInput) -> ArmData | SkipReason:
        """The cells of a batch of conversions, or the reason that it has no fit."""
        cells, hits, misses = {}, 0.0, 0.0
        for arm, (exposures, conversions) in read_counts(batch).items():
            cells[arm] = conversions, exposures - conversions
            hits, misses = hits + conversions, misses + (exposures - conversions)
        if not cells:
            return "no_exposures"
        if not hits:
            return "no_conversions"
        if not misses:
            return "all_conversions"
        return self._unfit(cells) or cells

    def _unfit(self, cells: ArmData) -> SkipReason | None:
        """Under the flat prior, nothing stops a new arm with an empty cell from running off to infinity."""
        if self._prior == "flat" and any(0 in cells[arm][:2] for arm in cells if arm not in self._index):
            return "no_finite_fit"
        return None

    def _decayed(self, decay: float) -> tuple[Gaussian, Array | float]:
        """The precision moved towards the prior's, and the force with which the prior then pulls the mean."""
        if not decay:
            return self._posterior, 0.0
        mean, precision = self._posterior
        strength = self._strength
        # Decay towards a flat prior would in the end hand half the traffic to an arm that never converts.
        if self._prior == "flat" and precision.diagonal().min() * (1 - decay) < DEFAULT_PRIOR**-2:
            strength = DEFAULT_PRIOR**-2
        restored = decay * strength * centring(len(self._index))
        return Gaussian(mean, (1 - decay) * precision + restored), -(mean @ restored)

    def _integrate(self, arms: Sequence[str], sign: int) -> tuple[list[float], list[float]]:
        mean, covariance = self.moments(arms)
        return best_of_correlated(sign * mean, covariance)

    def _save(self) -> dict[str, Any]:
        mean, precision = self._posterior
        return {"prior": self._prior, "mean": pack(mean), "precision": pack_symmetric(precision)}

    def _load(self, state: Mapping[str, Any]) -> None:
        self._set_prior(state["prior"])
        [self._posterior] = self._read_beliefs(state, 1)

    def _read_beliefs(self, state: Mapping[str, Any], count: int) -> list[Gaussian]:
        size = len(self._index)
        means = unpack(state["mean"], count, size)
        return list(map(Gaussian, means, unpack_symmetric(state["precision"], count, size)))


def log_odds_of(posteriors: WarmStart) -> tuple[Array, Array]:
    """The mean and precision of the log odds under each Beta posterior."""
    a, b = read_warm_start(posteriors)
    return np.log(a) - np.log(b), np.maximum(a * b / (a + b), FLAT)
