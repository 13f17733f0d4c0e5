"""Evidence that an arm's mean is beyond or within a margin of the reference's, however often we look.

Each batch is a bet against "the arm's mean is `ratio` times the reference's". The bet is placed on the arm
and against the reference in sizes that cancel, whatever the batch's level and shares. So a product of
payoffs stays below 1/alpha for ever with chance 1 - alpha (Ville's inequality). An average over stakes
finds effects of any size, and one over starting batches finds a harm that begins late (Shiryaev-Roberts).
"""

from functools import lru_cache

import numpy as np

from orts_worker.bandit.inputs import Array

# A stake is the log of the ratio, beyond the margin, at which it gains fastest.
HARM_STAKES = 0.02 * 2.0 ** np.arange(7)
_HARM_WEIGHTS = np.log([0.04, 0.07, 0.12, 0.2, 0.3, 0.17, 0.1])
# Safety is likeliest to be shown by an arm that is just like the reference, or far better.
_SAFETY_MULTIPLES = np.array([0.5, 1.0, 2.0, 5.0, 15.0])
_SAFETY_WEIGHTS = np.log([0.15, 0.5, 0.15, 0.12, 0.08])
_LEAST_STAKE, _MOST_STAKE = 0.01, 1.5
SAFETY_STAKE_COUNT = len(_SAFETY_MULTIPLES)

# Half the weight is on the first batch, a quarter on this many after it, and the rest on all later ones.
_EARLY_BATCHES = 100
# Payoffs are centred on the batch's own mean, as if it had this many more units with nothing.
_CENTRE_SHRINKAGE = 10


@lru_cache
def all_stakes(ratio: float, more_is_worse: bool) -> Array:
    """The stakes on harm, and then those on safety."""
    gap = max(abs(np.log(ratio)), 2 * _LEAST_STAKE)
    safety = np.clip(gap * _SAFETY_MULTIPLES, _LEAST_STAKE, _MOST_STAKE)
    return np.asarray(np.concatenate([HARM_STAKES, -safety]) * (1 if more_is_worse else -1))


def conversion_payoffs(arm: Array, reference: Array, ratio: Array | float, stakes: Array) -> Array:
    """The log payoff of each stake, along a new last axis. Tallies lie along the first axis.

    Each unit pays 1 + bet * (converted - centre), so the product has a mean of at most 1 for any rates.
    A positive stake bets on the arm's being above the ratio.
    """
    (units, hits, *_), (base_units, base_hits, *_) = arm[..., None], reference[..., None]
    part, centre = _null(units, base_units, np.maximum(hits + base_hits - 1, 0), ratio)
    growth = np.expm1(stakes)
    bet, base_bet = growth * (1 - part) / (1 + part * growth), -growth * part / (1 + part * growth)
    # No unit may lose more than half.
    centre = np.minimum(centre, 0.5 / np.maximum(np.maximum(bet * ratio, base_bet), 1e-9))

    def side(units: Array, hits: Array, bet: Array, centre: Array) -> Array:
        return hits * np.log1p(bet * (1 - centre)) + (units - hits) * np.log1p(-bet * centre)

    # The centre is fitted to the batch, which hides about one unit's variance. That is paid back.
    curvature = units * (bet * ratio) ** 2 + base_units * base_bet**2
    owed = curvature * centre / (units * ratio + base_units + _CENTRE_SHRINKAGE)
    paid = side(units, hits, bet, centre * ratio) + side(base_units, base_hits, base_bet, centre)
    return np.asarray(paid - owed)


def value_payoffs(arm: Array, reference: Array, ratio: Array | float, stakes: Array, step: Array) -> Array:
    """The same for values, where `step` is the variance of a unit's value over its mean.

    Values have no bound, so a bet x pays exp(x - x²/6 - E[x²]/3) (Delyon, 2009), which no single large
    value can raise by much. E[x²] is estimated from both arms together.
    """
    units, _, total, deviations = arm[..., None]
    base_units, _, base_total, base_deviations = reference[..., None]
    part, centre = _null(units, base_units, total + base_total, ratio)
    excess, base_excess = total - units * centre * ratio, base_total - base_units * centre
    squares = deviations + excess**2 / np.maximum(units, 1)
    base_squares = base_deviations + base_excess**2 / np.maximum(base_units, 1)
    seen = (1 - part) ** 2 * squares + part**2 * base_squares
    # An arm whose values are larger, and not more frequent, has more than its part of the squares.
    expected = part * (1 - part) * (squares + base_squares) * np.maximum(ratio, 1 / ratio) ** 0.5
    # The centre is fitted to the batch, which hides about one unit's variance. That is paid back.
    cost = (seen / 6 + expected / 3) * (1 + 2 / (units + base_units + _CENTRE_SHRINKAGE))
    bet = stakes / step[..., None]
    return np.asarray(bet * ((1 - part) * excess - part * base_excess) - bet**2 * cost)


def grow_harm(wealth: Array, looks: Array, payoffs: Array, present: Array) -> Array:
    """The log wealth of each arm and stake after more batches, each of which brings a new bet of its own.

    `payoffs` is by batch, arm and stake. Each arm was compared in `looks` batches before, and each row stands
    for `present` more.
    """
    number = looks + present.cumsum(axis=0)
    before = number - present
    unspent, left = 0.5 * _EARLY_BATCHES / (np.array([before, number]) + _EARLY_BATCHES - 1)
    weights = np.where(before > 0, unspent, 1.0) - left
    weights = np.log(weights, where=present > 0, out=np.full_like(weights, -np.inf))
    since = payoffs[::-1].cumsum(axis=0)[::-1]
    grown: Array = np.logaddexp(wealth + since[0], np.logaddexp.reduce(weights[..., None] + since, axis=0))
    return grown


def harm_evidence(wealth: Array) -> Array:
    """The log of each arm's e-value."""
    evidence: Array = np.logaddexp.reduce(wealth + _HARM_WEIGHTS, axis=-1)
    return evidence


def safety_evidence(wealth: Array) -> Array:
    evidence: Array = np.logaddexp.reduce(wealth + _SAFETY_WEIGHTS, axis=-1)
    return evidence


def _null(units: Array, base_units: Array, reward: Array, ratio: Array | float) -> tuple[Array, Array]:
    """The arm's part of the reward at exactly the ratio, and the reference's mean there."""
    size = units * ratio + base_units
    return units * ratio / np.maximum(size, 1e-300), reward / (size + _CENTRE_SHRINKAGE)
