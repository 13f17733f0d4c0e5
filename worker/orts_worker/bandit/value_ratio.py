"""OR-TS for revenue: log ratios of mean reward, by quasi-likelihood (Wedderburn, 1974)."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from orts_worker.bandit.inputs import Array, Batch, Decay, read_rewards
from orts_worker.bandit.laplace import DEFAULT_PRIOR, Prior
from orts_worker.bandit.likelihoods import QuasiPoisson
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
LEAST_DISPERSION = 1e-6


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

    def _learn(self, batch: Batch) -> SkipReason | None:
        tallies = read_rewards(batch)
        if negative := [arm for arm, tally in tallies.items() if tally.total < 0]:
            raise ValueError(f"arm {negative[0]!r} has a negative total reward, which has no log ratio")
        if not tallies:
            return "no_exposures"
        exposures, conversions, totals, deviations = np.array(list(tallies.values()), dtype=float).T
        if not totals.any():
            return "no_conversions"
        conversions = np.maximum(conversions, totals > 0)
        unit, memory = self._unit
        evidence = memory + conversions.sum()
        unit = (unit * memory + totals.sum()) / evidence
        totals = totals / unit
        # Deviations from the batch's mean, not the arm's, or a cell with one exposure would show none.
        gaps = totals / exposures - totals.sum() / exposures.sum()
        deviations = (np.sqrt(deviations) / unit) ** 2 + exposures * gaps**2
        if not self._sums[2].any() and deviations.sum() <= 1e-24 * totals.sum():
            return "no_variation"
        cells = dict(zip(tallies, zip(totals.tolist(), exposures.tolist(), strict=True), strict=True))
        if reason := self._unfit(cells):
            return reason

        scaled_totals, scaled_exposures = self._lay_out(cells)
        self._unit = np.array([unit, min(evidence, UNIT_MEMORY)])
        deviations *= exposures.sum() / max(exposures.sum() - 1, 1)
        dispersion = self._dispersion(self._places(tallies), np.array([conversions, totals, deviations]))
        self._absorb(QuasiPoisson(scaled_totals / dispersion, scaled_exposures / dispersion), tallies)
        return None

    def _dispersion(self, places: list[int], observed: Array) -> Array:
        """Add a batch to the running sums, and give every arm's variance over its mean."""
        sums = np.zeros((3, len(self._index)))
        sums[:, : self._sums.shape[1]] = self._sums
        sums[:, places] += observed
        self._sums = sums * (DISPERSION_MEMORY / np.maximum(sums[0], DISPERSION_MEMORY))
        pooled = sums.sum(axis=1, keepdims=True)
        _, totals, deviations = sums + pooled * (POOLING / pooled[0])
        # Widened while it rests on few orders, as Student's t is.
        return np.asarray(np.maximum(deviations / totals, LEAST_DISPERSION) * (1 + 3 / pooled[0]))

    def _forget(self, arm: str) -> None:
        super()._forget(arm)
        self._sums = np.delete(self._sums, self._index[arm], axis=1)

    def _save(self) -> dict[str, Any]:
        return super()._save() | {"unit": pack(self._unit), "sums": pack(self._sums)}

    def _load(self, state: Mapping[str, Any]) -> None:
        super()._load(state)
        self._unit = unpack(state["unit"], 2)
        self._sums = unpack(state["sums"], 3, len(self._index))
