"""The chance that each of several correlated normal effects is the highest, and each one's expected loss."""

import math

import numpy as np
from scipy.special.cython_special import owens_t

from orts_worker.bandit.inputs import Array
from orts_worker.bandit.sampling import LATTICE_ARMS, best_by_lattice, best_by_twins

# An arm this many sd behind another is best less than once in ten billion.
HOPELESS = 6.5
# Two contrasts can be one and the same to rounding, next to an arm about which little is known.
LEAST_VARIANCE = 1e-30


def best_of_correlated(mean: Array, covariance: Array) -> tuple[list[float], list[float]]:
    """Exact for up to three contenders, and as good as 100,000 random draws for more."""
    means, variances = mean.tolist(), covariance.diagonal().tolist()
    order = sorted(range(len(means)), key=means.__getitem__, reverse=True)
    top = order[0]
    gaps, ties = [value - means[top] for value in means], covariance[top].tolist()
    contenders = [
        arm
        for arm in order
        if gaps[arm] ** 2 <= HOPELESS**2 * abs(variances[arm] - 2 * ties[arm] + variances[top])
    ]

    rivals = [gaps[arm] for arm in contenders]
    if len(contenders) <= 3:
        pairs = zip(contenders, contenders[1:] + contenders[:1], strict=True)
        spreads = [
            max(variances[i] + variances[j] - 2 * covariance.item(j, i), LEAST_VARIANCE) for i, j in pairs
        ]
        chances, highest = _best_of_few(rivals, spreads)
    else:
        integrate = best_by_lattice if len(contenders) <= LATTICE_ARMS else best_by_twins
        chances, highest = integrate(np.array(rivals), covariance.take(contenders, 0).take(contenders, 1))
    p_best = [0.0] * len(means)
    for arm, chance in zip(contenders, chances, strict=True):
        p_best[arm] = chance
    return p_best, [max(highest, 0.0) - gap for gap in gaps]


def _best_of_few(mean: list[float], variances: list[float]) -> tuple[list[float], float]:
    """The chances, and the expected highest effect, of up to three arms. The first leads, at 0.

    `variances` are those of each arm's contrast with the next one round.
    """
    size = len(mean)
    if size == 1:
        return [1.0], 0.0
    chances, highest = [0.0] * size, 0.0
    for i, variance in enumerate(variances):
        sd = math.sqrt(variance)
        lead = (mean[i] - mean[i + 1 - size]) / sd
        if size == 2:
            chances[i], on_top = _normal_cdf(lead), 0.5
        else:
            other_sd = math.sqrt(variances[i - 1])
            other_lead = (mean[i] - mean[i - 1]) / other_sd
            correlation = (variance + variances[i - 1] - variances[i - 2]) / (2 * sd * other_sd)
            slack = math.sqrt(max(1 - correlation**2, LEAST_VARIANCE))
            chances[i] = _both_below(lead, other_lead, correlation, slack) if i else 0.0
            on_top = _normal_cdf((other_lead - correlation * lead) / slack)
        # By Stein's lemma, each pair adds its density of a tie times the chance that the tie is for first.
        highest += mean[i] * chances[i] + sd * math.exp(-lead * lead / 2) / math.sqrt(math.tau) * on_top
    chances[0] = 1 - sum(chances[1:])
    return chances, highest


def _both_below(h: float, k: float, correlation: float, slack: float) -> float:
    """The bivariate normal distribution function (Owen, 1956). `slack` is √(1 − correlation²)."""
    h, k = h or 1e-20, k or 1e-20
    wedges = owens_t(h, (k / h - correlation) / slack) + owens_t(k, (h / k - correlation) / slack)
    return max(0.0, (_normal_cdf(h) + _normal_cdf(k) - ((h < 0) != (k < 0))) / 2 - float(wedges))


def _normal_cdf(z: float) -> float:
    return math.erfc(-z / math.sqrt(2)) / 2
