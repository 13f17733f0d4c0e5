"""Each arm's rate at a common level, and its relative lift over the reference.

Under moving shares, reward over exposures says when an arm got its traffic as much as how good it is. Here
all arms are put at the one level at which, with the exposures that they had, they would earn what they did.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from orts_worker.bandit.checks.effects import Z95, Effects
from orts_worker.bandit.checks.scales import Scale
from orts_worker.bandit.tally import Tally


class Adjusted(NamedTuple):
    """`lift` is an estimate and the ends of its 95% interval, where 0.1 is 10% above the reference."""

    rate: float
    lift: tuple[float, float, float] | None


def adjust(
    totals: Mapping[str, Tally], reference: str, effects: Effects, scale: Scale
) -> dict[str, Adjusted]:
    """Figures for the arms that have both exposures and an effect."""
    arms = [arm for arm, tally in totals.items() if tally.exposures and arm in effects]
    mean, covariance = effects.of(arms)
    fit = scale.fit([totals[arm] for arm in arms], mean) if arms else None
    if fit is None:
        return {}
    rates = scale.rates(fit.level + mean)
    lifts: dict[str, tuple[float, float, float]] = {}
    if reference in arms:
        base = arms.index(reference)
        slope = fit.slopes.sum()
        # The delta method for the log of each rate ratio. An effect moves the common level too.
        elasticity = scale.elasticity(rates)
        unshared = elasticity - elasticity[base]
        gradient = np.diag(elasticity) - np.outer(unshared, fit.slopes / slope)
        gradient[:, base] -= elasticity[base]
        variance = ((gradient @ covariance) * gradient).sum(axis=1) + unshared * unshared / slope
        with np.errstate(all="ignore"):
            ends = np.expm1(np.log(rates / rates[base]) + np.outer((0, -Z95, Z95), np.sqrt(variance))).T
        finite = np.isfinite(ends).all(axis=1)
        lifts = {arm: tuple(ends[i].tolist()) for i, arm in enumerate(arms) if finite[i] and i != base}
    return {arm: Adjusted(rate, lifts.get(arm)) for arm, rate in zip(arms, rates.tolist(), strict=True)}
