"""OR-TS for revenue: log ratios of mean reward, by quasi-likelihood (Wedderburn, 1974)."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from orts_worker.bandit.fit import Fit, Likelihood, QuasiPoisson
from orts_worker.bandit.inputs import Array, BatchInput, Decay, read_rewards
from orts_worker.bandit.laplace import DEFAULT_PRIOR, ArmData, Prior
from orts_worker.bandit.packing import pack, unpack
from orts_worker.bandit.policy import SkipReason
from orts_worker.bandit.ratio import RatioPolicy

# All three are numbers of conversions.
# The past's say in a batch's typical order. A batch of one order must not make every order look typical.
UNIT_MEMORY = 50.0
# The other arms' say in an arm's dispersion, which its own few orders would mostly underestimate.
POOLING = 200.0
# How much of its own past an arm's dispersion rests on.
DISPERSION_MEMORY = 20_000.0

# In standard deviations: the most that one cell can say about a movement.
MOST_SURPRISE = 3.0

LEAST_DISPERSION = 1e-6
# Smaller totals underflow when squared.
LEAST_TOTAL = 1e-100


class ValueRatioTS(RatioPolicy):
    """Remembers the log ratios between the arms' mean rewards, with a fresh level for each batch.

    An arm's total is weighed as a Poisson count, after division by its dispersion: the rewards' variance
    over their mean. That needs no model of order values, and an arm with no orders still has a fit.
    """

    kind = "value-or-ts"

    def __init__(self, decay: Decay = 0.0, prior: Prior = DEFAULT_PRIOR) -> None:
        super().__init__(decay, prior)
        # The typical order and the conversions behind it. Rewards are measured in it, so no currency matters.
        self._unit = np.zeros(2)
        # Each arm's conversions, total and squared deviations, in those units.
        self._sums: Array = np.zeros((3, 0))

    def _read(self, batch: BatchInput) -> ArmData | SkipReason:
        tallies = read_rewards(batch)
        if negative := [arm for arm, tally in tallies.items() if tally.total < 0]:
            raise ValueError(f"arm {negative[0]!r} has a negative total reward, which has no log ratio")
        if not tallies:
            return "no_exposures"
        exposures, _, total, _ = map(sum, zip(*tallies.values(), strict=True))
        if total < LEAST_TOTAL:
            return "no_conversions"
        # Deviations from the batch's mean, not the arm's, or a cell with one exposure would show none.
        mean, bessel = total / exposures, exposures / max(exposures - 1, 1)
        cells = {
            arm: (sum_, n, max(conversions, sum_ > 0), (deviations + n * (sum_ / n - mean) ** 2) * bessel)
            for arm, (n, conversions, sum_, deviations) in tallies.items()
        }
        if not self._sums[2].any() and sum(cell[3] for cell in cells.values()) <= 1e-24 * total * mean:
            return "no_variation"
        return self._unfit(cells) or cells

    def _likelihood(self, table: Array, importance: Array | float) -> Likelihood:
        totals, _, conversions, deviations = table.sum(axis=1)
        unit, memory = self._unit
        evidence = memory + conversions.sum()
        unit = (unit * memory + totals.sum()) / evidence
        self._unit = np.array([unit, min(evidence, UNIT_MEMORY)])
        weight = importance / self._dispersion(np.array([conversions, totals / unit, deviations / unit**2]))
        return QuasiPoisson(table[0] / unit * weight, table[1] * weight)

    def _trust(self, fitted: Fit) -> float:
        """One huge order in a thin arm looks like a jump, so no batch may prove one alone."""
        _, excess, expected = fitted
        surprise = float((np.maximum(excess, 0) / np.sqrt(expected + LEAST_TOTAL)).max())
        return (MOST_SURPRISE / max(surprise, MOST_SURPRISE)) ** 2

    def _dispersion(self, sums: Array) -> Array:
        """Add to the running sums, and give every arm's variance over its mean."""
        sums[:, : self._sums.shape[1]] += self._sums
        self._sums = sums * (DISPERSION_MEMORY / np.maximum(sums[0], DISPERSION_MEMORY))
        return pooled_dispersion(sums, LEAST_DISPERSION)

    def _forget(self, arm: str) -> None:
        super()._forget(arm)
        self._sums = np.delete(self._sums, self._index[arm], axis=1)

    def _save(self) -> dict[str, Any]:
        return super()._save() | {"unit": pack(self._unit), "sums": pack(self._sums)}

    def _load(self, state: Mapping[str, Any]) -> None:
        super()._load(state)
        self._unit = unpack(state["unit"], 2)
        self._sums = unpack(state["sums"], 3, len(self._index))


def pooled_dispersion(sums: Array, least: float) -> Array:
    """Every arm's variance over its mean, from rows of conversions, totals and squared deviations."""
    pooled = sums.sum(axis=1, keepdims=True)
    _, totals, deviations = sums + pooled * (POOLING / pooled[0])
    # Widened while it rests on few orders, as Student's t is.
    return np.asarray(np.maximum(deviations / totals, least) * (1 + 3 / pooled[0]))
