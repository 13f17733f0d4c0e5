"""The sizes that real effects have, and estimates of contrasts that are shrunk accordingly.

A prior that is wide enough for any effect is ten times too wide for most, and lets luck pass for lift.
Averaging over several widths, each weighed by its marginal likelihood, shrinks a doubtful contrast
and leaves a clear one alone.
"""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

# The sds of the populations that effects may come from, and the chance of each. The widest is `prior`.
_NARROW_SCALES = (0.04, 0.13, 0.4)
SCALE_WEIGHTS = (0.35, 0.4, 0.22, 0.03)
Z95 = 1.959963984540054
# People look every day, so an interval leaves 0 only at a lead that grows with the evidence, at this pace.
_LOOKS = 0.65
# A contrast of z standard deviations is shrunk by at most this many over z.
_LEASH = 10.0


class Contest(NamedTuple):
    """Evidence on one contrast, as the conversions of two arms. Equal arms give the log ratio `offset`."""

    won: float
    lost: float
    offset: float

    @property
    def information(self) -> float:
        return self.won * self.lost / (self.won + self.lost)

    @property
    def z(self) -> float:
        """The signed root of the deviance: by how many standard deviations the first arm leads."""
        total = self.won + self.lost
        # Decay can leave a count so small that its part of the total rounds to 0.
        fitted = sum(n * math.log(n / total) for n in (self.won, self.lost) if n and n / total)
        size = math.sqrt(max(0.0, 2 * (fitted - self.log_likelihood(0.0))))
        return math.copysign(size, self.won - self.lost * math.exp(self.offset))

    def log_likelihood(self, contrast: float) -> float:
        odds = math.exp(contrast + self.offset)
        return -self.won * math.log1p(1 / odds) - self.lost * math.log1p(odds)


def scales_under(prior: float | Literal["flat"]) -> tuple[float, ...]:
    widest = math.sqrt(2) if prior == "flat" else prior
    return (*(min(scale, widest) for scale in _NARROW_SCALES), widest)


def shrunk(contests: Sequence[Contest], scales: tuple[float, ...]) -> list[tuple[float, float, float]]:
    """For each arm's contest with one reference, the contrast's posterior mean and a 95% interval.

    The arms tell each other the scale of effects. An interval also holds that of its own contest under
    the widest prior, so it covers large effects as well as small, whatever the other arms have done.
    """
    if not contests:
        return []
    alone = [_alone(contest, 2 * scales[-1] ** 2) for contest in contests]
    # Every contest shares the reference's noise, so it becomes one more arm, seen at 0.
    shared = min(each.from_reference for each in alone)
    seen = [(0.0, shared), *((each.estimate, each.from_arm + each.from_reference - shared) for each in alone)]
    evidence, fits = zip(*(_pooled(seen, scale * scale) for scale in scales), strict=True)
    best = max(evidence)
    weights = [prior * math.exp(each - best) for prior, each in zip(SCALE_WEIGHTS, evidence, strict=True)]
    total, figures = sum(weights), []
    for place, own in enumerate(alone):
        mean = variance = 0.0
        for weight, fit in zip(weights, fits, strict=True):
            mean += weight / total * fit[place][0]
        for weight, fit in zip(weights, fits, strict=True):
            variance += weight / total * (fit[place][1] + (fit[place][0] - mean) ** 2)
        # A normal population has no outliers, and would drag one clear winner back to a crowd of equals.
        leash = _LEASH * own.variance / max(abs(own.mode), 1e-9)
        mean = min(max(mean, own.mode - leash), own.mode + leash)
        figures.append((mean, *_interval(mean, math.sqrt(variance), own)))
    return figures


class _Alone(NamedTuple):
    """A contest under one prior: the posterior, and the normal likelihood that gives the same."""

    mode: float
    variance: float
    estimate: float
    from_arm: float
    from_reference: float


def _alone(contest: Contest, prior_variance: float) -> _Alone:
    won, lost, offset = contest
    guess = math.log((won + 0.5) / (lost + 0.5)) - offset
    mode = guess * contest.information / (contest.information + 1 / prior_variance)
    for _ in range(200):
        odds = math.exp(mode + offset)
        part, rest = odds / (1 + odds), 1 / (1 + odds)
        precision = (won + lost) * part * rest + 1 / prior_variance
        step = (won * rest - lost * part - mode / prior_variance) / precision
        # Newton's step, cut to a length at which it always climbs.
        mode += math.copysign(math.log1p(abs(step)), step) if abs(step) > 0.25 else step
        if abs(step) < 1e-4:
            break
    conversions = max(won + lost, 1e-50)
    from_arm, from_reference = (1 + 1 / odds) / conversions, (1 + odds) / conversions
    estimate = mode * (1 + (from_arm + from_reference) / prior_variance)
    return _Alone(mode, 1 / precision, estimate, from_arm, from_reference)


def _pooled(seen: list[tuple[float, float]], spread: float) -> tuple[float, list[tuple[float, float]]]:
    """Effects from one normal population, seen with noise: the log evidence, and contrasts with the first."""
    total = centre = evidence = 0.0
    for value, noise in seen:
        total += 1 / (noise + spread)
        centre += value / (noise + spread)
    centre /= total
    effects = []
    for value, noise in seen:
        weight = 1 / (noise + spread)
        evidence += math.log(weight) - weight * (value - centre) ** 2
        kept = weight * spread
        effects.append((kept * (value - centre), kept * noise, kept))
    base, doubt, base_kept = effects.pop(0)
    contrasts = [(mean - base, own + doubt + (kept - base_kept) ** 2 / total) for mean, own, kept in effects]
    return (evidence - math.log(total)) / 2, contrasts


def _interval(mean: float, sd: float, own: _Alone) -> tuple[float, float]:
    plain = Z95 * math.sqrt(own.variance)
    low, high = min(mean - Z95 * sd, own.mode - plain), max(mean + Z95 * sd, own.mode + plain)
    needed = math.sqrt(Z95**2 + _LOOKS * math.log1p(0.1 / max(own.variance, 1e-6)))
    # The end nearer 0 waits just across it until the lead is as needed, and then soon catches up.
    near = max(3 * (abs(mean) - needed * sd), -sd / 4)
    return (min(low, near), high) if mean > 0 else (low, max(high, -near))
