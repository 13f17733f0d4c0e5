"""Each arm's rate at a common level, and its relative lift over the reference.

Under moving shares, reward over exposures says when an arm got its traffic as much as how good it is. Here
all arms are put at the one level at which, with the exposures that they had, they would earn what they did.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

from orts_worker.bandit.checks.effects import Z95
from orts_worker.bandit.checks.scales import Scale
from orts_worker.bandit.tally import Tally

# An interval that reaches a ratio of e to this power says nothing.
_LIMITLESS = 100.0


class Adjusted(NamedTuple):
    """One arm's rate at the common level, and its lift.

    `lift` is an estimate and the ends of its 95% interval, where 0.1 is 10% above the reference.
    """

    rate: float
    lift: tuple[float, float, float] | None


def at_one_level(
    totals: Mapping[str, Tally],
    reference: str,
    contrasts: Mapping[str, tuple[float, float, float]],
    scale: Scale,
) -> dict[str, Adjusted]:
    """Figures for the reference, and for the arms that have exposures and a contrast with an interval."""
    if reference not in totals:
        return {}
    means = {reference: 0.0} | {arm: ends[0] for arm, ends in contrasts.items() if arm in totals}
    fit = scale.fit({arm: totals[arm] for arm in means}, means)
    if fit is None:
        return {}
    base, base_growth = scale.rate(fit.level)
    adjusted = {reference: Adjusted(base, None)}
    for arm in list(means)[1:]:
        contrast, low, high = contrasts[arm]
        rate, growth = scale.rate(fit.level + contrast)
        # The delta method for the log of the rate ratio, with the two arms' pooled rate held, and then not.
        own, other = fit.slopes[arm] + 1e-200, fit.slopes[reference] + 1e-200
        slope = (growth * other + base_growth * own) / (own + other)
        level = Z95 * (growth - base_growth) / math.sqrt(own + other)
        ratio = math.log(rate / base)
        down, up = (math.hypot(slope * (end - contrast), level) for end in (low, high))
        lift = None
        if abs(ratio) + max(down, up) < _LIMITLESS:
            lift = math.expm1(ratio), math.expm1(ratio - down), math.expm1(ratio + up)
        adjusted[arm] = Adjusted(rate, lift)
    return adjusted
