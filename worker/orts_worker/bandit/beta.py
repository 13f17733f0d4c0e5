"""Beta-Bernoulli Thompson sampling (Thompson, 1933), with optional discounting."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from orts_worker.bandit.independent import best_of_betas, log_odds_moments
from orts_worker.bandit.inputs import Array, BatchInput, WarmStart, read_counts, read_warm_start
from orts_worker.bandit.packing import pack, unpack
from orts_worker.bandit.policy import Policy, SkipReason, index_of

# Below this a Beta's log odds reach further than a float's rate can.
LEAST_COUNT = 0.05


class BetaTS(Policy):
    """A baseline that remembers each arm's own rate, from a uniform prior. Its effects are log odds."""

    kind = "beta-ts"

    def __init__(self, decay: float = 0.0, warm_start: WarmStart | None = None) -> None:
        self.decay = decay
        self._index = index_of(warm_start or {})
        # Conversions and non-conversions, without the prior's one of each, which does not decay.
        self._counts = np.maximum(read_warm_start(warm_start or {}), LEAST_COUNT) - 1

    def _learn(self, batch: BatchInput) -> SkipReason | None:
        counts = read_counts(batch)
        if not counts:
            return "no_exposures"
        self._index = self._index_with(counts)
        exposures, hits = np.array([counts.get(arm, (0.0, 0.0)) for arm in self._index]).T
        updated = np.array([hits, exposures - hits])
        updated[:, : self._counts.shape[1]] += (1 - float(self._decay)) * self._counts
        self._counts = updated
        return None

    def moments(self, arms: Sequence[str]) -> tuple[Array, Array]:
        mean, sd = log_odds_moments(*self._counts[:, self._places(arms)] + 1)
        return mean, np.diag(sd**2)

    def _integrate(self, arms: Sequence[str], sign: int) -> tuple[list[float], list[float]]:
        p_best, loss = best_of_betas(*self._counts[::sign, self._places(arms)] + 1)
        return p_best.tolist(), loss.tolist()

    def _forget(self, arm: str) -> None:
        self._counts = np.delete(self._counts, self._index[arm], axis=1)

    def _save(self) -> dict[str, Any]:
        return {"counts": pack(self._counts)}

    def _load(self, state: Mapping[str, Any]) -> None:
        self._counts = unpack(state["counts"], 2, len(self._index))
