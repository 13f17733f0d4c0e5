"""The two scales on which effects add to a batch's level: log odds, and the log of the mean reward."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import expit

from orts_worker.bandit.checks.effects import Effects, variance_around
from orts_worker.bandit.inputs import Array
from orts_worker.bandit.tally import Tally


class Fit(NamedTuple):
    """One batch explained by given effects and a level of its own. The arrays have one entry an arm."""

    level: float
    residuals: Array  # Observed less expected reward; they sum to zero.
    slopes: Array  # How fast the expected reward grows with the effect.
    noise: Array  # The sampling variance of the observed reward.
    step: float  # How much one conversion typically adds to the reward.

    def doubt(self, fitted: Sequence[str], effects: Effects, arms: Iterable[str]) -> Array:
        """The variance of level + effect for some `arms` that comes of not knowing the effects."""
        weights = np.zeros(len(effects.mean))
        weights[effects.places(fitted)] = self.slopes / self.slopes.sum()
        return variance_around(effects.covariance, weights)[effects.places(arms)]


class Scale(ABC):
    @abstractmethod
    def reward(self, tally: Tally) -> float:
        """The reward of all the tally's units together."""

    @abstractmethod
    def estimate(self, tally: Tally) -> tuple[float, float]:
        """A cell on this scale and its sampling variance, or two NaNs if it gives no estimate."""

    @abstractmethod
    def rates(self, position: Array) -> Array:
        """The reward per exposure at level + effect."""

    @abstractmethod
    def elasticity(self, rates: Array) -> Array:
        """How fast the log of a rate grows with the effect."""

    @abstractmethod
    def fit(self, tallies: Sequence[Tally], effects: Array) -> Fit | None:
        """Find the level at which expected and observed rewards have the same sum, if there is one."""


class LogOdds(Scale):
    def reward(self, tally: Tally) -> float:
        return float(tally.conversions)

    def estimate(self, tally: Tally) -> tuple[float, float]:
        hits, misses = tally.conversions, tally.exposures - tally.conversions
        if not hits or not misses:
            return math.nan, math.nan
        return math.log(hits / misses), 1 / hits + 1 / misses

    def rates(self, position: Array) -> Array:
        rates: Array = expit(position)
        return rates

    def elasticity(self, rates: Array) -> Array:
        return 1 - rates

    def fit(self, tallies: Sequence[Tally], effects: Array) -> Fit | None:
        hits = sum(tally.conversions for tally in tallies)
        misses = sum(tally.exposures for tally in tallies) - hits
        if not hits or not misses:
            return None
        exposures = np.array([float(tally.exposures) for tally in tallies])
        target = math.log(hits / misses)
        span = effects.tolist()
        low, high = target - max(span), target - min(span)
        level = target - float(exposures @ effects) / (hits + misses)
        for _ in range(100):
            position = effects + level
            expected, rest = exposures * expit(position), expit(-position)
            slopes = expected * rest
            up, down = math.fsum(expected.tolist()), float(exposures @ rest)
            # Newton's method on the pooled log odds, which are all but linear in the level.
            error = math.log(up / down) - target
            if abs(error) < 1e-10:
                break
            low, high = (low, level) if error > 0 else (level, high)
            level -= error / (math.fsum(slopes.tolist()) * (1 / up + 1 / down))
            if not low < level < high:
                level = (low + high) / 2
        observed = np.array([float(tally.conversions) for tally in tallies])
        return Fit(level, observed - expected, slopes, slopes, 1.0)


class LogMean(Scale):
    def reward(self, tally: Tally) -> float:
        return tally.total

    def estimate(self, tally: Tally) -> tuple[float, float]:
        if tally.total <= 0 or tally.exposures < 2:
            return math.nan, math.nan
        spread = tally.squared_deviations * tally.exposures / (tally.exposures - 1)
        return math.log(tally.total) - math.log(tally.exposures), spread / tally.total / tally.total

    def rates(self, position: Array) -> Array:
        return np.exp(position)

    def elasticity(self, rates: Array) -> Array:
        return np.ones_like(rates)

    def fit(self, tallies: Sequence[Tally], effects: Array) -> Fit | None:
        exposures, _, totals, deviations = np.array(tallies, dtype=np.float64).T
        total = float(totals.sum())
        step = float((deviations + totals * totals / exposures).sum()) / total if total > 0 else 0.0
        if step == 0:
            return None
        top = float(effects.max())
        sizes = exposures * np.exp(effects - top)
        size = float(sizes.sum())
        expected = sizes * (total / size)
        residuals = totals - expected
        own = deviations + residuals * residuals / exposures
        # A thin arm's own spread is usually too small, and so is the pooled one for an arm with a whale.
        noise = np.maximum(own, expected * (own.sum() / total))
        return Fit(math.log(total) - math.log(size) - top, residuals, expected, noise, step)


def reference_level(fit: Fit, fitted: Sequence[str], reference: str, effects: Effects) -> tuple[float, float]:
    """The batch's level as the reference's rate, from all the arms, and its variance. NaNs if unknown."""
    if reference not in effects:
        return math.nan, math.nan
    slope = math.fsum(fit.slopes.tolist())
    noise = math.fsum(fit.noise.tolist()) / slope / slope
    level = fit.level + float(effects.mean[effects.index[reference]])
    return level, noise + float(fit.doubt(fitted, effects, [reference])[0])


LOG_ODDS = LogOdds()
LOG_MEAN = LogMean()
