"""A batch as the statistics see it."""

from collections.abc import Container

from msgspec import Struct

from orts_worker.bandit.tally import Tally
from orts_worker.messages.outputs import ArmCounts


class Served(Struct, frozen=True, array_like=True):
    """The shares in force during a batch: their mean over time, and the range that routers may have held."""

    mean: dict[str, float]
    low: dict[str, float]
    high: dict[str, float]


class Batch(Struct, frozen=True, array_like=True, omit_defaults=True):
    """One batch, as the statistics see it.

    `arms` holds only arms with exposures. `served` is None where our shares were not in force.
    """

    start: int
    arms: dict[str, Tally]
    served: Served | None = None
    # The same tallies by segment: one value of each attribute.
    cells: dict[tuple[str, ...], dict[str, Tally]] = {}

    def without(self, arms: Container[str | None]) -> "Batch | None":
        """What is left of the batch, if anything. A part of it cannot be held against the shares."""
        kept = {arm: tally for arm, tally in self.arms.items() if arm not in arms}
        if len(kept) == len(self.arms):
            return self
        cells = {
            cell: left
            for cell, tallies in self.cells.items()
            if (left := {arm: tally for arm, tally in tallies.items() if arm in kept})
        }
        return Batch(self.start, kept, None, cells) if kept else None


def to_tally(counts: ArmCounts) -> Tally:
    total = counts.value_sum or 0.0
    deviations = (counts.value_sum_squares or 0.0) - total * total / max(1, counts.exposures)
    return Tally(counts.exposures, counts.conversions, total, max(0.0, deviations))


def to_counts(tally: Tally, with_values: bool) -> ArmCounts:
    if not with_values:
        return ArmCounts(tally.exposures, tally.conversions)
    squares = tally.squared_deviations + tally.total * tally.total / tally.exposures
    return ArmCounts(tally.exposures, tally.conversions, tally.total, squares)
