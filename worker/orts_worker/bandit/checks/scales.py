"""The two scales on which effects add to a batch's level: log odds, and the log of the mean reward.

These run for every batch, mostly on a few arms, where plain floats are several times quicker than arrays.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from itertools import starmap
from operator import mul
from typing import NamedTuple

from orts_worker.bandit.checks.effects import Effects
from orts_worker.bandit.tally import Tally

# Beyond this, a rate or its complement would round to 0, or their products overflow.
_FURTHEST = 200.0


class LevelFit(NamedTuple):
    """One batch explained by given effects and a level of its own."""

    level: float
    residuals: dict[str, float]  # Observed less expected reward; they sum to zero.
    slopes: dict[str, float]  # How fast the expected reward grows with the effect.
    noise: dict[str, float]  # The sampling variance of the observed reward.
    step: float  # How much one conversion typically adds to the reward.

    def level_of(self, arm: str, effects: Effects) -> tuple[float, float]:
        """Where all the arms together put one arm in this batch, with its variance. NaNs if unknown."""
        if arm not in effects:
            return math.nan, math.nan
        slope = sum(self.slopes.values())
        noise = sum(self.noise.values()) / slope / slope
        return self.level + effects.mean[arm], noise + effects.variance_around(self.slopes)[arm]


class Scale(ABC):
    """Converts between rewards and the scale on which effects add to a level."""

    @abstractmethod
    def reward(self, tally: Tally) -> float:
        """The reward of all the tally's units together."""

    @abstractmethod
    def estimate(self, tally: Tally) -> tuple[float, float]:
        """A cell on this scale and its sampling variance, or two NaNs if it gives no estimate."""

    @abstractmethod
    def rate(self, position: float) -> tuple[float, float]:
        """The reward per exposure at level + effect, and how fast its log grows there."""

    @abstractmethod
    def fit(self, batch: Mapping[str, Tally], effects: Mapping[str, float]) -> LevelFit | None:
        """Find the level at which expected and observed rewards have the same sum, if there is one."""


class LogOdds(Scale):
    """The scale for conversions."""

    def reward(self, tally: Tally) -> float:
        return float(tally.conversions)

    def estimate(self, tally: Tally) -> tuple[float, float]:
        hits, misses = tally.conversions, tally.exposures - tally.conversions
        if not hits or not misses:
            return math.nan, math.nan
        return math.log(hits / misses), 1 / hits + 1 / misses

    def rate(self, position: float) -> tuple[float, float]:
        odds = _exp(position)
        return odds / (1 + odds), 1 / (1 + odds)

    def fit(self, batch: Mapping[str, Tally], effects: Mapping[str, float]) -> LevelFit | None:
        cells, exposures, hits = [], 0, 0
        for arm, tally in batch.items():
            cells.append((effects[arm], tally.exposures))
            exposures, hits = exposures + tally.exposures, hits + tally.conversions
        if not 0 < hits < exposures:
            return None
        level = self._solve(cells, math.log(hits / (exposures - hits)), exposures)
        residuals, slopes = {}, {}
        for arm, tally in batch.items():
            odds = _exp(level + effects[arm])
            expected = tally.exposures * odds / (1 + odds)
            residuals[arm], slopes[arm] = tally.conversions - expected, expected / (1 + odds)
        return LevelFit(level, residuals, slopes, slopes, 1.0)

    def _solve(self, cells: list[tuple[float, int]], pooled: float, exposures: int) -> float:
        """Bracketed Newton steps on the pooled log odds, which are all but linear in the level."""
        low, high = pooled - max(cells)[0], pooled - min(cells)[0]
        level = pooled - sum(starmap(mul, cells)) / exposures
        for _ in range(100):
            hits = misses = slope = 0.0
            for effect, count in cells:
                odds = _exp(level + effect)
                rest = 1.0 / (1.0 + odds)
                missed = count * rest
                hits += missed * odds
                misses += missed
                slope += missed * odds * rest
            step = (math.log(hits / misses) - pooled) / (slope / hits + slope / misses)
            if abs(step) < 1e-6:
                return level - step
            low, high = (low, level) if step > 0 else (level, high)
            level = level - step if low < level - step < high else (low + high) / 2
        return level


class LogMean(Scale):
    """The scale for values."""

    def reward(self, tally: Tally) -> float:
        return tally.total

    def estimate(self, tally: Tally) -> tuple[float, float]:
        if tally.total <= 0 or tally.exposures < 2:
            return math.nan, math.nan
        spread = tally.squared_deviations * tally.exposures / (tally.exposures - 1)
        return math.log(tally.total) - math.log(tally.exposures), spread / tally.total / tally.total

    def rate(self, position: float) -> tuple[float, float]:
        return _exp(position), 1.0

    def fit(self, batch: Mapping[str, Tally], effects: Mapping[str, float]) -> LevelFit | None:
        total = sum([tally.total for tally in batch.values()])
        if total < _exp(-_FURTHEST):
            return None
        sizes = {arm: tally.exposures * _exp(effects[arm]) for arm, tally in batch.items()}
        size = sum(sizes.values())
        expected, residuals, own, squares = {}, {}, {}, 0.0
        for arm, (exposures, _, reward, deviations) in batch.items():
            expected[arm] = sizes[arm] / size * total
            residuals[arm] = reward - expected[arm]
            own[arm] = deviations + residuals[arm] ** 2 / exposures
            squares += deviations + reward * reward / exposures
        dispersion = sum(own.values()) / total
        # A thin arm's own spread is usually too small, and so is the pooled one for an arm with a whale.
        noise = {arm: max(spread, expected[arm] * dispersion) for arm, spread in own.items()}
        return LevelFit(math.log(total / size), residuals, expected, noise, squares / total)


def _exp(position: float) -> float:
    return math.exp(position if -_FURTHEST < position < _FURTHEST else math.copysign(_FURTHEST, position))


LOG_ODDS = LogOdds()
LOG_MEAN = LogMean()
