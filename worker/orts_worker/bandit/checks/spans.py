"""Each arm beside the reference through time, in sums that stay small however many batches there are.

Batches are summed in spans, the longest far from both ends. Within a span, both sides of a comparison
weigh each batch alike, as Mantel and Haenszel do, so neither a moving level nor moving shares can bias it.
"""

from collections.abc import Mapping, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from orts_worker.bandit.inputs import Array
from orts_worker.bandit.tally import Tally

# A span is at least this many times as old as it is long.
_AGE_IN_LENGTHS = 4
_MERGED_EVERY = 16
_NOTHING = Tally(0, 0)
_TINY = 1e-100
# The columns of a span's sums. The last three are weighted, and hold the arm's and then the reference's
# 1/units, mean and, for values only, mean square.
LOOKS, WEIGHT, _INVERSES, _MEANS, _SQUARES = 0, 1, slice(2, 4), slice(4, 6), slice(6, 8)


class Comparisons(NamedTuple):
    """The tallies of some batches, by field of a tally, cell and arm. A batch has one cell or more."""

    arms: list[str]
    own: Array
    reference: Array
    # By cell and arm, whether both sides have units.
    counted: NDArray[np.bool_]
    # By batch: its start, its first cell and its number of cells.
    starts: list[int]
    firsts: NDArray[np.intp]
    sizes: NDArray[np.intp]

    @classmethod
    def of(
        cls,
        starts: list[int],
        cells: Sequence[Sequence[Mapping[str, Tally]]],
        reference: str,
        arms: list[str],
    ) -> "Comparisons":
        names = [reference, *arms]
        tallies = [cell.get(arm, _NOTHING) for cell in chain.from_iterable(cells) for arm in names]
        table = np.fromiter(chain.from_iterable(tallies), float).reshape(-1, len(names), 4).transpose(2, 0, 1)
        own, base, sizes = table[:, :, 1:], table[:, :, :1], np.array([len(each) for each in cells])
        return cls(arms, own, base, (own[0] > 0) & (base[0] > 0), starts, sizes.cumsum() - sizes, sizes)

    @property
    def looks(self) -> Array:
        """By batch and arm, 1 where the two were compared."""
        return np.logical_or.reduceat(self.counted, self.firsts).astype(float)


class Spans(Struct, array_like=True):
    """Holds a packed table of sums by span, arm and column, of conversions or of `values`."""

    values: bool = False
    arms: list[str] = []
    starts: list[int] = []
    sums: bytes = b""
    # The start of the first batch.
    since: int | None = None

    def plus(self, batches: Comparisons) -> "Spans":
        sides = np.empty((*batches.own.shape, 2))
        sides[..., 0], sides[..., 1] = batches.own, batches.reference
        units, hits, total, deviations = sides
        inverse = 1 / np.maximum(units, _TINY)
        weight = batches.counted[..., None] / inverse.sum(axis=-1, keepdims=True)
        moments = [total, deviations + total * total * inverse] if self.values else [hits]
        columns = np.concatenate([weight, *(weight * inverse * each for each in (weight, *moments))], axis=-1)
        rows = np.concatenate([batches.looks[..., None], np.add.reduceat(columns, batches.firsts)], axis=-1)

        arms, starts, table = self.arms, self.starts + batches.starts, self._table()
        if batches.arms == arms:
            table = np.concatenate([table, rows])
        else:
            arms = sorted({*arms, *batches.arms})
            old, table = table, np.zeros((len(starts), len(arms), rows.shape[-1]))
            table[: len(old), np.searchsorted(arms, self.arms)] = old
            table[len(old) :, np.searchsorted(arms, batches.arms)] = rows
        since = batches.starts[0] if self.since is None else self.since
        if len(starts) % _MERGED_EVERY == 0:
            merged = span_starts(starts, since)
            starts, table = merged.tolist(), _summed(table, starts, merged)
        return Spans(self.values, arms, starts, table.astype("<f8", copy=False).tobytes(), since)

    def without(self, arm: str) -> "Spans":
        kept = [other != arm for other in self.arms]
        arms = [other for other in self.arms if other != arm]
        return Spans(self.values, arms, self.starts, self._table()[:, kept].tobytes(), self.since)

    def of_arm(self, arm: str, spans: NDArray[np.int64]) -> Array:
        """An arm's sums in the spans that have these starts, by span and column."""
        table = self._table()
        own = table[:, self.arms.index(arm)] if arm in self.arms else np.zeros(table.shape[::2])
        return _summed(own, self.starts, spans)

    def _table(self) -> Array:
        return np.frombuffer(self.sums, "<f8").reshape(
            len(self.starts), len(self.arms), 8 if self.values else 6
        )


def span_starts(starts: Sequence[int], *firsts: int | None) -> NDArray[np.int64]:
    """The spans that these times lie in, for records that began at `firsts`. Spans only ever merge."""
    times, bits = np.array(starts, np.int64), np.arange(1, 63)
    places = times[:, None] >> bits
    is_old = (max(starts, default=0) >> bits) - places > _AGE_IN_LENGTHS
    # The first batches stay apart, since they may be all that shows the reference before it broke.
    is_late = np.any([abs(places - ((first or 0) >> bits)) > 1 for first in firsts], axis=0)
    length = (is_old & is_late).sum(axis=1)
    return np.unique(times >> length << length)


def sizes_and_means(sums: Array) -> tuple[Array, Array]:
    """The units and the means of one batch that would say as much as these sums do.

    The first axis of each is the arm and the reference, and the others are those of `sums` in reverse.
    """
    weight = np.maximum(sums.T[WEIGHT], _TINY)
    return weight * weight / np.maximum(sums.T[_INVERSES], _TINY), sums.T[_MEANS] / weight


def as_tallies(sums: Array) -> tuple[Array, Array]:
    """The arm's and the reference's tallies in such a batch for each span, by field and span."""
    units, means = sizes_and_means(sums)
    variances = np.zeros_like(means)
    if len(squares := sums.T[_SQUARES]):
        variances = np.maximum(squares / sums.T[WEIGHT] - means * means, 0)
    own, reference = np.stack([units, units * means, units * means, units * variances], axis=1)
    return own, reference


def _summed(table: Array, starts: list[int], spans: NDArray[np.int64]) -> Array:
    sums = np.zeros((len(spans), *table.shape[1:]))
    np.add.at(sums, np.searchsorted(spans, starts, "right") - 1, table)
    return sums
