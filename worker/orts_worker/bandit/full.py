"""Full-TS: the logistic fit that carries the level as well as the contrasts."""

from collections.abc import Sequence

import numpy as np

from orts_worker.bandit.fit import Binomial, fit
from orts_worker.bandit.gaussian import Gaussian, invert
from orts_worker.bandit.inputs import Array, BatchInput, WarmStart
from orts_worker.bandit.laplace import DEFAULT_PRIOR, LaplacePolicy, Prior, log_odds_of
from orts_worker.bandit.policy import SkipReason, index_of


class FullTS(LaplacePolicy):
    """A baseline that assumes a steady level. Its effects are the arms' log odds."""

    kind = "full-ts"

    def __init__(
        self, decay: float = 0.0, prior: Prior = DEFAULT_PRIOR, warm_start: WarmStart | None = None
    ) -> None:
        super().__init__(decay, prior)
        if warm_start:
            mean, weights = log_odds_of(warm_start)
            self._index = index_of(warm_start)
            self._posterior = Gaussian(mean, np.diag(weights))

    def _learn(self, batch: BatchInput) -> SkipReason | None:
        cells = self._hits_and_misses(batch)
        if isinstance(cells, str):
            return cells
        likelihood = Binomial(*self._lay_out([cells]))
        self._posterior = fit(*self._decayed(float(self._decay)), likelihood, fresh_levels=False).posterior
        return None

    def moments(self, arms: Sequence[str]) -> tuple[Array, Array]:
        places = self._places(arms)
        covariance = invert(self._posterior.precision.copy())
        return self._posterior.mean[places], covariance[np.ix_(places, places)]

    def _forget(self, arm: str) -> None:
        self._posterior = self._posterior.without(self._index[arm])
