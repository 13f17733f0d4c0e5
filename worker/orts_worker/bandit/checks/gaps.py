"""How much more an arm converts than the reference, through time, and whether the reference has slumped.

A reference that sells half as much has half the refunds too. Time is cut into stretches in which the gap
between the two is steady (circular binary segmentation; Olshen and others, 2004). This is done afresh at each
look, so a gap counts only for as long as the data show it.
"""

from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import xlogy

from orts_worker.bandit.checks.spans import LOOKS, WEIGHT, sizes_and_means
from orts_worker.bandit.inputs import Array

# In standard deviations: the least gap, change of gap and slump that count. A guard needs about four for a
# harm from the start, and five for a later one, from fewer events. So it cannot outrun the first two.
_GAP, _CHANGE, _SLUMP = 2.0, 3.5, 4.5
# An arm is taken to convert less than the reference as a rule only by what is beyond so many more.
_ERRORS = 3.0
# A steady gap earns an arm no margin on top of itself once it is shown to be under this.
_WIDE = 1.3


class Gaps(NamedTuple):
    """The arm's conversion rate over the reference's in each span, or 1 where nothing is allowed for."""

    # Wherever it is shown, since a reference that was broken from the start looks just like a better arm.
    lead: Array
    # Where the gap is new or wide, so that the reference may well be broken.
    doubt: Array
    # Where it says nothing of the arm as it is: in a slump, or a wider gap that is over.
    excuse: Array
    slumping: bool

    def within(self, spans: NDArray[np.bool_]) -> "Gaps":
        return Gaps(self.lead[spans], self.doubt[spans], self.excuse[spans], self.slumping)


def find_gaps(sums: Array) -> Gaps:
    """Read an arm's sums of conversions, by span and column."""
    (lead, doubt, excuse), slumping = np.ones((3, len(sums))), False
    compared = np.flatnonzero(sums[:, WEIGHT])
    if not len(compared):
        return Gaps(lead, doubt, excuse, slumping)
    if len(compared) > 1:
        earlier, later = sums[compared[:-1]].cumsum(axis=0), sums[compared[:0:-1]].cumsum(axis=0)[::-1]
        changes = _change(earlier, later) * (_ratio(later) > _ratio(earlier))
        if changes[best := changes.argmax()] > _GAP**2:
            doubt[compared[best + 1 :]] = _shown(later[best])
    cuts = _cuts(sums[compared])
    stretches = np.add.reduceat(sums[compared], cuts[:-1])
    # The longest stretch so far that was no slump.
    usual = stretches[0]
    for stretch, (first, end) in zip(stretches, pairwise(cuts), strict=True):
        spans, ratio = compared[first:end], float(_ratio(stretch))
        lead[spans] = _shown(stretch)
        if ratio >= _WIDE or _deviance(stretch, _WIDE) < _GAP**2:
            doubt[spans] = np.maximum(doubt[spans], lead[spans])
        (_, rates), (units, usual_rates) = sizes_and_means(stretch), sizes_and_means(usual)
        # The level moves too, so the reference has slumped only if it fell by more than the arm rose.
        if slumping := bool(rates.prod() < usual_rates.prod()) and _is_wider(stretch, usual):
            error = np.sqrt((1 / (units * usual_rates + 1)).sum())
            excuse[spans] = max(ratio / min(float(_ratio(usual) * np.exp(_ERRORS * error)), 1.0), 1.0)
            continue
        if _is_wider(stretch, stretches[-1]):
            excuse[spans] = lead[spans]
        usual = max(usual, stretch, key=lambda each: each[LOOKS])
    return Gaps(lead, doubt, excuse, slumping)


def _shown(sums: Array) -> float:
    ratio = float(_ratio(sums))
    return ratio if ratio > 1 and _deviance(sums, 1.0) > _GAP**2 else 1.0


def _is_wider(these: Array, those: Array) -> bool:
    return bool(_ratio(these) > _ratio(those) and _change(these, those) > _SLUMP**2)


def _cuts(sums: Array) -> list[int]:
    """The first span of each stretch, and then the number of spans."""
    count = len(sums)
    if count > 1:
        running = np.concatenate([0 * sums[:1], sums.cumsum(axis=0)])
        firsts, ends = np.array(np.triu_indices(count, 1)) + 1
        changes = _change(running[ends] - running[firsts], running[firsts] + (running[-1] - running[ends]))
        if changes[best := changes.argmax()] > _CHANGE**2:
            cuts = sorted({0, int(firsts[best]), int(ends[best]), count})
            # A few spans at either end may have been cut off only because they happen to resemble the other.
            pieces = np.add.reduceat(sums, cuts[:-1])
            if len(pieces) == 3 and (steps := _change(pieces[:-1], pieces[1:])).min() < _CHANGE**2:
                del cuts[1 + steps.argmin()]
            return [a + cut for a, b in pairwise(cuts) for cut in _cuts(sums[a:b])[:-1]] + [count]
    return [0, count]


def _ratio(sums: Array) -> Array:
    """The arm's rate over the reference's. One conversion is shared between them, so that it is finite."""
    units, rates = sizes_and_means(sums)
    own, base = rates + 1 / (units[0] + units[1])
    return np.asarray(own / base)


def _change(these: Array, those: Array) -> Array:
    """The square of how many standard deviations apart two gaps are."""
    common = _ratio(these + those)
    return _deviance(these, common) + _deviance(those, common)


def _deviance(sums: Array, ratio: Array | float) -> Array:
    """The square of how many standard deviations a gap is from this ratio."""
    units, rates = sizes_and_means(sums)
    hits = units * rates
    both = np.maximum(hits[0] + hits[1], 1e-100)
    base_rate = both / (units[0] * ratio + units[1])
    deviance = xlogy(hits[0], rates[0] / (base_rate * ratio)) + xlogy(hits[1], rates[1] / base_rate)
    # Common conversions vary less than Poisson counts do.
    return np.asarray(2 * deviance / np.maximum(1 - both / (units[0] + units[1]), 0.05))
