"""Odds-Ratio Thompson Sampling (Kim and Kim, 2020, arXiv:2003.01905)."""

from orts_worker.bandit.fit import Binomial, Likelihood
from orts_worker.bandit.gaussian import Gaussian, balanced
from orts_worker.bandit.inputs import Array, BatchInput, Decay, WarmStart
from orts_worker.bandit.laplace import DEFAULT_PRIOR, ArmData, Prior, log_odds_of
from orts_worker.bandit.policy import SkipReason, index_of
from orts_worker.bandit.ratio import RatioPolicy


class OddsRatioTS(RatioPolicy):
    """Remembers the log odds ratios between arms, so a level that moves all arms together cannot fool it.

    `warm_start` maps arms to the (a, b) of their Beta posteriors in another service.
    """

    kind = "or-ts"

    def __init__(
        self, decay: Decay = 0.0, prior: Prior = DEFAULT_PRIOR, warm_start: WarmStart | None = None
    ) -> None:
        super().__init__(prior=prior)
        if warm_start:
            mean, weights = log_odds_of(warm_start)
            self._index = index_of(warm_start)
            self._posterior = Gaussian(mean, balanced(-weights[:, None] * weights / weights.sum()))
            self._link(warm_start)
        self.decay = decay

    def _read(self, batch: BatchInput) -> ArmData | SkipReason:
        return self._hits_and_misses(batch)

    def _likelihood(self, table: Array, importance: Array | float) -> Likelihood:
        table = table * importance
        return Binomial(table[0], table[1])
