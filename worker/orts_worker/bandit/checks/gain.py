"""The reward gained over an even split of the same traffic.

In each batch, the exposures that an arm got beyond an even share are valued at that arm's own rate in that
batch. The shares were chosen before the batch's outcomes, so the sum is unbiased under a moving level,
drifting effects and any policy, and is free of the winner's curse.
"""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from orts_worker.bandit.checks.effects import Z95, Effects
from orts_worker.bandit.checks.scales import LevelFit, Scale
from orts_worker.bandit.tally import Tally

# Under this part of an even share, an arm's own rate is too noisy to scale up, and the model's is used.
_STARVED = 0.01


@dataclass
class Gain:
    """Sums the reward that the shares have gained over an even split."""

    batches: int = 0
    estimate: float = 0.0
    sampling_variance: float = 0.0
    # The model errs the same way in every batch, so its sds add, and not its variances.
    model_sd: float = 0.0

    def update(
        self, batch: Mapping[str, Tally], fit: LevelFit, among: Collection[str], after: Effects, scale: Scale
    ) -> None:
        """Add a batch, given its fit under the posterior `after`, against an even split over `among`."""
        exposures = {arm: batch[arm].exposures if arm in batch else 0 for arm in among if arm in after.mean}
        if len(exposures) < 2 or not any(exposures.values()):
            return
        self.batches += 1
        even = sum(exposures.values()) / len(exposures)
        doubt: dict[str, float] = {}
        for arm, count in exposures.items():
            if count >= _STARVED * even:
                moved = 1 - even / count
                self.estimate += moved * scale.reward(batch[arm])
                self.sampling_variance += moved * moved * fit.noise[arm]
            else:
                doubt = doubt or after.variance_around(fit.slopes)
                rate, growth = scale.rate(fit.level + after.mean[arm])
                self.estimate -= (even - count) * rate
                self.model_sd += (even - count) * rate * growth * math.sqrt(doubt[arm])

    def interval(self) -> tuple[float, float, float] | None:
        """The estimate and the ends of its 95% interval."""
        if not self.batches:
            return None
        reach = Z95 * math.sqrt(self.sampling_variance + self.model_sd**2)
        return self.estimate, self.estimate - reach, self.estimate + reach
