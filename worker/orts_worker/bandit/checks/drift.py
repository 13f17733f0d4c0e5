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

from orts_worker.bandit.checks.effects import Effects, variance_around
from orts_worker.bandit.checks.scales import Scale
from orts_worker.bandit.tally import Tally

# Sums that reach back about 1, 4, 16 and 64 batches.
_MEMORIES = (0.0, 0.75, 0.9375, 0.984375)
# Log odds against chance, for one arm. benchmarks/calibration.py measures the false alarms that it gives.
_THRESHOLD = 9.5
# Residuals are only linear in effects that are already known to about half a unit.
_VAGUE = 0.25
_FIRST_VERDICT = 3
_LINGER = 24


@dataclass
class DriftTest:
    """Says `drifting` from a failed test until 24 batches in a row have passed."""

    sums: dict[str, list[tuple[float, float]]] = field(default_factory=dict)
    tested: int = 0
    lingering: int = 0

    @property
    def verdict(self) -> Literal["unknown", "steady", "drifting"]:
        if self.lingering:
            return "drifting"
        return "steady" if self.tested >= _FIRST_VERDICT else "unknown"

    def update(self, batch: Mapping[str, Tally], before: Effects, scale: Scale) -> None:
        """Test a batch against what was believed before it was fitted."""
        scores = _scores(batch, before, scale)
        if not scores:
            return
        surprise = 0.0
        for arm, (score, variance) in scores.items():
            past = self.sums.get(arm) or [(0.0, 0.0)] * len(_MEMORIES)
            self.sums[arm] = sums = [
                (keep * total + score, keep * keep * spread + variance)
                for keep, (total, spread) in zip(_MEMORIES, past, strict=True)
            ]
            surprise = max(surprise, *(_bennett(total, spread) for total, spread in sums))
        self.tested += 1
        failed = surprise > _THRESHOLD + math.log(len(scores))
        self.lingering = _LINGER if failed else max(0, self.lingering - 1)

    def forget(self, arm: str) -> None:
        self.sums.pop(arm, None)


def _scores(batch: Mapping[str, Tally], before: Effects, scale: Scale) -> dict[str, tuple[float, float]]:
    """Each well-known arm's residual and its variance, in conversions."""
    arms = [arm for arm in batch if arm in before]
    if len(arms) < 2:
        return {}
    mean, covariance = before.of(arms)
    spread = covariance.diagonal()
    anchor = spread.argmin()
    known = spread + spread[anchor] - 2 * covariance[anchor] < _VAGUE
    if not known.all():
        arms = [arm for arm, keep in zip(arms, known, strict=True) if keep]
        mean, covariance = before.of(arms)
    fit = scale.fit([batch[arm] for arm in arms], mean) if len(arms) > 1 else None
    if fit is None:
        return {}
    weights = fit.slopes / fit.slopes.sum()
    # Fitting the level takes up a part of every arm's noise.
    sampling = (1 - 2 * weights) * fit.noise + weights * weights * np.sum(fit.noise)
    doubt = fit.slopes * fit.slopes * variance_around(covariance, weights)
    scores = {}
    for arm, residual, noise, unsure in zip(
        arms, fit.residuals.tolist(), sampling.tolist(), doubt.tolist(), strict=True
    ):
        if noise > 0:
            # A batch counts for less while the posterior is too wide to predict it.
            trust = noise / (noise + unsure) / fit.step
            scores[arm] = (trust * residual, trust * noise / fit.step)
    return scores


def _bennett(total: float, variance: float) -> float:
    """Minus the log of a bound on the chance of so large a sum of steps of at most 1."""
    size = abs(total)
    return (variance + size) * math.log1p(size / variance) - size if variance > 0 else 0.0
