"""Rows held as numpy columns, and the few searches and sorts that counting is made of."""

from collections.abc import Sequence
from typing import Any, Self

import msgspec
import numpy as np
from numpy.typing import NDArray

Column = NDArray[Any]
Index = NDArray[np.intp]
Mask = NDArray[np.bool_]

_ALIGNMENT = 8
_ODD_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)

_decode_header = msgspec.msgpack.Decoder(tuple[int, dict[str, str]]).decode


class Table:
    """Named columns of one length, among them `unit`. A table is never changed once built.

    A column that is left out reads as zeros, so rows pay nothing for a feature that they do not use.
    """

    __slots__ = ("_columns", "_dumped")

    def __init__(self, **columns: Column) -> None:
        self._columns = columns
        self._dumped: bytes | None = None

    def __getitem__(self, name: str) -> Column:
        column = self._columns.get(name)
        return np.zeros(len(self), np.uint8) if column is None else column

    def __contains__(self, name: str) -> bool:
        return name in self._columns

    def __len__(self) -> int:
        return len(self._columns["unit"])

    def take(self, index: Index) -> "Table":
        return Table(**{name: column.take(index) for name, column in self._columns.items()})

    def span(self, start: int, end: int) -> "Table":
        """A copy, so that it does not keep the whole alive."""
        return Table(**{name: column[start:end].copy() for name, column in self._columns.items()})

    def where(self, keep: Mask) -> "Table":
        return self if np.count_nonzero(keep) == len(keep) else self.take(keep.nonzero()[0])

    def replace(self, **columns: Column) -> "Table":
        return Table(**(self._columns | columns))

    def with_sparse(self, **columns: Column) -> "Table":
        """Set these columns, but leave out any that is all zeros."""
        used = {name: column for name, column in columns.items() if np.count_nonzero(column)}
        return self.without(*columns).replace(**used)

    def without(self, *names: str) -> "Table":
        return Table(**{name: column for name, column in self._columns.items() if name not in names})

    def by_unit(self) -> "Table":
        unit = self["unit"]
        return self if (unit[1:] >= unit[:-1]).all() else self.take(hash_order(unit))

    @staticmethod
    def concatenate(tables: Sequence["Table"]) -> "Table":
        filled = [table for table in tables if len(table)] or [tables[0] if tables else NO_ROWS]
        if len(filled) == 1:
            return filled[0]
        names = dict.fromkeys(name for table in filled for name in table._columns)
        return Table(**{name: np.concatenate([table[name] for table in filled]) for name in names})

    def dump(self) -> bytes:
        """A header and then the columns, each padded so that `load` can use it where it lies."""
        if self._dumped is not None:
            return self._dumped
        header = msgspec.msgpack.encode((len(self), {name: c.dtype.str for name, c in self._columns.items()}))
        blocks = [
            np.ascontiguousarray(column).data.cast("B") for column in self._columns.values() if len(self)
        ]
        blocks.insert(0, memoryview(len(header).to_bytes(_ALIGNMENT, "little") + header))
        return b"".join(piece for block in blocks for piece in (block, bytes(-len(block) % _ALIGNMENT)))

    @classmethod
    def load(cls, data: bytes) -> Self:
        offset = _ALIGNMENT + int.from_bytes(data[:_ALIGNMENT], "little")
        rows, dtypes = _decode_header(data[_ALIGNMENT:offset])
        table = cls()
        for name, dtype in dtypes.items():
            offset += -offset % _ALIGNMENT
            table._columns[name] = np.frombuffer(data, dtype, rows, offset)
            offset += table._columns[name].nbytes
        table._dumped = data
        return table


NO_ROWS = Table(unit=np.empty(0, np.uint64), time=np.empty(0, np.int64))


def narrowest(numbers: Sequence[int] | Column) -> Column:
    """Whole numbers from 0 up, in as few bytes as the largest needs."""
    column = np.asarray(numbers, np.int64)
    return column.astype(np.min_scalar_type(int(column.max(initial=0))))


def fingerprint(*columns: Column) -> NDArray[np.uint64]:
    """One 64-bit hash of several columns of whole numbers, to group rows by them all with one sort."""
    mixed = np.zeros(len(columns[0]), np.uint64)
    for column in columns:
        mixed ^= column.astype(np.uint64, copy=False)
        mixed *= _ODD_MULTIPLIER
        mixed ^= mixed >> np.uint64(32)
        mixed *= _ODD_MULTIPLIER
    return mixed


def first_of_each(*keys: Column) -> Mask:
    """Mark where each stretch of equal keys begins."""
    first = np.empty(len(keys[0]), np.bool_)
    first[:1] = True
    np.not_equal(keys[0][1:], keys[0][:-1], out=first[1:])
    for key in keys[1:]:
        first[1:] |= key[1:] != key[:-1]
    return first


def distinct(values: Column) -> Column:
    """The values in order, each once. Several times faster than `np.unique`."""
    ordered = np.sort(values)
    return ordered.compress(first_of_each(ordered))


def shared_places(numbers: Index) -> Index:
    """The places of the numbers that occur more than once. They are from 0 up, and none is large."""
    return (np.bincount(numbers) > 1).take(numbers).nonzero()[0]


def is_among(values: Column, ordered: Column) -> Mask:
    if not len(ordered):
        return np.zeros(len(values), np.bool_)
    among: Mask = ordered.take(ordered.searchsorted(values), mode="clip") == values
    return among


def grouping_order(keys: Column) -> Index:
    """A stable order by the keys' low bits. Their top bits are lost to the rows' places.

    A plain sort of key and place together is several times faster than an argsort.
    """
    bits = np.uint64(len(keys).bit_length())
    packed = keys.astype(np.uint64, copy=False) << bits
    packed |= np.arange(len(keys), dtype=np.uint64)
    packed.sort()
    packed &= (np.uint64(1) << bits) - np.uint64(1)
    return packed.view(np.int64)


def unit_order(units: Column) -> Index:
    """A stable order by all but the hashes' lowest bits."""
    return grouping_order(units >> np.uint64(len(units).bit_length()))


def hash_order(hashes: Column) -> Index:
    """A stable argsort, and a quick one for values that differ in their top bits."""
    ordered = hashes.take(order := unit_order(hashes))
    return hashes.argsort(kind="stable") if (ordered[1:] < ordered[:-1]).any() else order


def places_among(hashes: Column, ordered: Column) -> Index:
    """As `ordered.searchsorted`, which takes several times longer for hashes that are in no order."""
    order, places = hash_order(hashes), np.empty(len(hashes), np.intp)
    places[order] = ordered.searchsorted(hashes.take(order))
    return places


def places_in_union(columns: Sequence[Column]) -> tuple[Column, list[Index]]:
    """The distinct values of some sorted columns, and for each column its values' places among them."""
    values = np.concatenate(columns)
    order = values.argsort(kind="stable")
    values = values.take(order)
    first, places = first_of_each(values), np.empty(len(values), np.intp)
    places[order] = first.cumsum() - 1
    return values.compress(first), np.split(places, np.cumsum([len(column) for column in columns[:-1]]))


def matching(keys: Column, ordered: Column) -> tuple[Index, Index]:
    """Every (i, j) with keys[i] == ordered[j], in the order of i. It is faster if the keys are sorted too."""
    if not len(ordered):
        return np.empty(0, np.intp), np.empty(0, np.intp)
    low = ordered.searchsorted(keys)
    i = (ordered.take(low, mode="clip") == keys).nonzero()[0]
    j = low.take(i)
    if not len(i):
        return i, j
    found = ordered.take(j)
    # Past the end is the start again, which at worst costs the search below.
    if not np.count_nonzero(ordered.take(j + 1, mode="wrap") == found):
        return i, j
    matches = ordered.searchsorted(found, "right") - j
    shift = (j - matches.cumsum() + matches).repeat(matches)
    return i.repeat(matches), shift + np.arange(len(shift))


def equal_pairs(left: Column, right: Column) -> tuple[Index, Index]:
    """Every (i, j) with left[i] == right[j], for two sorted columns."""
    if len(left) <= len(right):
        return matching(left, right)
    j, i = matching(right, left)
    return i, j
