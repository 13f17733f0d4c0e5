"""Odds-Ratio Thompson Sampling (Kim and Kim, 2020, arXiv:2003.01905)."""

from orts_worker.bandit.gaussian import Gaussians, balanced, level_free
from orts_worker.bandit.inputs import Batch, Decay, WarmStart, read_counts
from orts_worker.bandit.laplace import DEFAULT_PRIOR, Prior, log_odds_of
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
            self._beliefs = Gaussians(mean, balanced(level_free(weights)))
            self._link(warm_start)
        self.decay = decay

    def _learn(self, batch: Batch) -> SkipReason | None:
        counts = read_counts(batch)
        likelihood = self._binomial(counts)
        if isinstance(likelihood, str):
            return likelihood
        self._absorb(likelihood, counts)
        return None
