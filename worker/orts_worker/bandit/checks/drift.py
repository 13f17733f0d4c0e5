"""Do the contrasts hold still? A test of each batch's residuals against the posterior carried into it.

While they do, an arm's residuals have mean zero whatever the level and the shares. They are summed over
several spans, so that both a sudden switch and a slow creep show, and each sum is held to Bennett's
bound, which stays honest for an arm with a handful of conversions.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from orts_worker.bandit.checks.effects import Effects
from orts_worker.bandit.checks.scales import Scale
from orts_worker.bandit.inputs import Array
from orts_worker.bandit.tally import Tally

# Sums that reach back about 1, 4, 16 and 64 batches.
_MEMORIES = (0.0, 0.75, 0.9375, 0.984375)
# Log odds against chance, for one arm. benchmarks/calibration.py measures the false alarms that it gives.
_THRESHOLD = 9.0
# Residuals are only linear in effects that are already known to about half a unit.
_VAGUE = 0.25
_FIRST_VERDICT = 3
LINGER = 24
# `decay: auto` follows a movement before the residuals can add up, so its own belief in one counts too.
_SURELY_MOVING = 0.96

DriftVerdict = Literal["unknown", "steady", "drifting"]


def drift_verdict(tested: int, lingering: int) -> DriftVerdict:
    """The verdict after `tested` batches, while a failed test counts for `lingering` more."""
    if lingering:
        return "drifting"
    return "steady" if tested >= _FIRST_VERDICT else "unknown"


@dataclass
class DriftTest:
    """Tests whether the contrasts between arms hold still.

    Says `drifting` from a failed test until 24 batches in a row have passed.
    """

    sums: dict[str, list[tuple[float, float]]] = field(default_factory=dict)
    tested: int = 0
    lingering: int = 0

    @property
    def verdict(self) -> DriftVerdict:
        return drift_verdict(self.tested, self.lingering)

    def update(self, batch: Mapping[str, Tally], before: Effects, scale: Scale, moving: float = 0.0) -> None:
        """Test a batch against what was believed before it was fitted. `moving` is `Policy.moving` after."""
        scores = _scores(batch, before, scale)
        if not scores:
            return
        threshold, failed = _THRESHOLD + math.log(len(scores)), moving > _SURELY_MOVING
        for arm, (score, variance) in scores.items():
            sums = self.sums.setdefault(arm, [(0.0, 0.0)] * len(_MEMORIES))
            for span, keep in enumerate(_MEMORIES):
                total, spread = sums[span]
                sums[span] = total, spread = keep * total + score, keep * keep * spread + variance
                # Bennett's exponent is never above the normal one, which is cheaper.
                if 0 < 2 * spread * threshold < total * total and bennett(total, spread) > threshold:
                    failed = True
        self.tested += 1
        self.lingering = LINGER if failed else max(0, self.lingering - 1)

    def forget(self, arm: str) -> None:
        self.sums.pop(arm, None)


def _scores(batch: Mapping[str, Tally], before: Effects, scale: Scale) -> dict[str, tuple[float, float]]:
    """Each well-known arm's residual and its variance, in conversions."""
    arms = [arm for arm in batch if arm in before.mean]
    if len(arms) < 2:
        return {}
    vagueness = before.variance_from(before.best_known(arms))
    known = {arm: batch[arm] for arm in arms if vagueness[arm] < _VAGUE}
    fit = scale.fit(known, before.mean) if len(known) > 1 else None
    if fit is None:
        return {}
    doubt = before.variance_around(fit.slopes)
    all_slopes, all_noise = sum(fit.slopes.values()), sum(fit.noise.values())
    scores = {}
    for arm, slope in fit.slopes.items():
        # Fitting the level takes up a part of every arm's noise.
        weight = slope / all_slopes
        noise = (1 - weight) ** 2 * fit.noise[arm] + weight**2 * (all_noise - fit.noise[arm])
        if noise > 0:
            # A batch counts for less while the posterior is too wide to predict it.
            trust = noise / (noise + slope * slope * doubt[arm]) / fit.step
            scores[arm] = (trust * fit.residuals[arm], trust * noise / fit.step)
    return scores


def bennett(total: Array | float, variance: Array | float) -> Array:
    """Minus the log of Bennett's bound on the chance of so large a sum of steps of at most 1."""
    size, variance = np.abs(total), variance + 1e-12
    return np.asarray((variance + size) * np.log1p(size / variance) - size)
