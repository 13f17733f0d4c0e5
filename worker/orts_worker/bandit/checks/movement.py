"""How far a level or a contrast moves beyond sampling noise (Kim 2026, Odds-Ratio Thompson Sampling, 4.2).

These figures are for display. The verdict that alerts rest on is in `drift`.
"""

import math
import struct
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from scipy.special import chdtrc

from orts_worker.bandit.inputs import Array

HISTORY = 256
# The sampling variance of a cell with about ten conversions.
_THIN = 0.1
# A cell with no estimate is as thin as one with half a conversion.
_EMPTY = 2.0
_ROW = struct.Struct("<3d")


class Movement(NamedTuple):
    """How much a series varies beyond its sampling noise."""

    excess_sd: float
    beyond_noise: bool
    autocorrelation: float | None


class Series(NamedTuple):
    """Estimates in time order. A batch that gave none has NaN."""

    times: Array
    estimates: Array
    variances: Array

    def thin(self) -> bool:
        """Whether the cells are too small, on the whole, for their sampling variances to be trusted."""
        return float(np.fmin(self.variances, _EMPTY).sum()) > _THIN * len(self.times)

    def beside(self, other: "Series") -> tuple["Series", "Series"]:
        """Both series, in the batches that they share."""
        if self.times.tobytes() == other.times.tobytes():
            return self, other
        _, mine, theirs = np.intersect1d(self.times, other.times, return_indices=True)
        return Series(*(column[mine] for column in self)), Series(*(column[theirs] for column in other))

    def minus(self, reference: "Series") -> "Series":
        """The contrast with a series of the same batches."""
        return Series(self.times, self.estimates - reference.estimates, self.variances + reference.variances)

    def movement(self) -> Movement | None:
        """None with fewer than two estimates."""
        usable = ~np.isnan(self.estimates)
        estimates = self.estimates[usable]
        count = len(estimates)
        if count < 2:
            return None
        deviations = estimates - estimates.sum() / count
        squares = float(deviations @ deviations)
        noise = float(self.variances[usable].sum()) / count
        return Movement(
            math.sqrt(max(0.0, squares / (count - 1) - noise)),
            bool(chdtrc(count - 1, squares / noise) < 0.001) if noise else squares > 0,
            float(deviations[1:] @ deviations[:-1]) / squares if count > 2 and squares else None,
        )


@dataclass
class History:
    """The last `HISTORY` estimates of one thing, packed so that storing them costs a copy."""

    rows: bytearray = field(default_factory=bytearray)

    def add(self, time: float, estimate: float, variance: float) -> None:
        del self.rows[: -(HISTORY - 1) * _ROW.size]
        self.rows += _ROW.pack(time, estimate, variance)

    def series(self) -> Series:
        rows = np.frombuffer(self.rows, dtype="<f8").reshape(-1, 3)
        return Series(*rows.take(rows[:, 0].argsort(kind="stable"), 0).T)


def level_contrast_ratio(level: Movement, contrast: Movement) -> float | None:
    """None where it is infinite, and where nothing moves, since it is then noise over noise."""
    if contrast.excess_sd == 0 or not (level.beyond_noise or contrast.beyond_noise):
        return None
    return level.excess_sd / contrast.excess_sd


def implied_decay(contrast: Movement, posterior_sd: float) -> float:
    """The decay that would widen the posterior by the contrast's excess variance."""
    excess = contrast.excess_sd**2
    return excess / (posterior_sd**2 + excess) if excess else 0.0
