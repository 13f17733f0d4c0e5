"""Each arm's rate at a common level, and its relative lift over the reference.

Under moving shares, reward over exposures says when an arm got its traffic as much as how good it is. Here
all arms are put at the one level at which, with the exposures that they had, they would earn what they did.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

from orts_worker.bandit.checks.effects import Z95, Effects
from orts_worker.bandit.checks.scales import Scale
from orts_worker.bandit.tally import Tally

# An interval that reaches a ratio of e to this power says nothing.
_LIMITLESS = 100.0


class Adjusted(NamedTuple):
    """`lift` is an estimate and the ends of its 95% interval, where 0.1 is 10% above the reference."""

    rate: float
    lift: tuple[float, float, float] | None


def adjust(
    totals: Mapping[str, Tally], reference: str, effects: Effects, scale: Scale
) -> dict[str, Adjusted]:
    """Figures for the arms that have both exposures and an effect."""
    known = {arm: tally for arm, tally in totals.items() if tally.exposures and arm in effects}
    fit = scale.fit(known, effects)
    if fit is None:
        return {}
    rates = {arm: scale.rate(fit.level + effects.mean[arm]) for arm in known}
    adjusted = {arm: Adjusted(rate, None) for arm, (rate, _) in rates.items()}
    if reference not in known:
        return adjusted
    base, base_growth = rates.pop(reference)
    contrasts, doubt = effects.variance_around({reference: 1.0}), effects.variance_around(fit.slopes)
    level_variance = 1 / sum(fit.slopes.values())
    for arm, (rate, growth) in rates.items():
        # The delta method for the log of the rate ratio, in which an effect moves the common level too.
        apart = growth - base_growth
        variance = growth * base_growth * contrasts[arm] + apart * apart * level_variance
        variance += apart * (growth * doubt[arm] - base_growth * doubt[reference])
        ratio, reach = math.log(rate / base), Z95 * math.sqrt(max(variance, 0.0))
        if abs(ratio) + reach < _LIMITLESS:
            lift = math.expm1(ratio), math.expm1(ratio - reach), math.expm1(ratio + reach)
            adjusted[arm] = Adjusted(rate, lift)
    return adjusted
