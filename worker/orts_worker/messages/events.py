"""Decoded events, in columns. Every format and every file reader yields these."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import compress
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_digest

from orts_worker.messages.outputs import ArmCounts, SegmentCounts

# `row` is the event's place among the records that were decoded together. `label` and `cell` index lists.
# `unit`, `account`, `other` and `id` are hashes, and 0 means none. An event has an `account` if it names a
# signed-in user beside its `unit`, which is then a device or another anonymous id.
_WHO_AND_WHEN = ("unit", "<u8"), ("time", "<i8"), ("account", "<u8")
EXPOSURE = np.dtype([("row", "<i8"), ("label", "<u4"), ("cell", "<u4"), *_WHO_AND_WHEN])
CONVERSION = np.dtype([("row", "<i8"), ("label", "<u4"), *_WHO_AND_WHEN, ("value", "<f8"), ("id", "<u8")])
# In a `login`, `other` is an account that signed in on the device `unit`. Other links have no direction.
LINK = np.dtype([("row", "<i8"), ("unit", "<u8"), ("other", "<u8"), ("time", "<i8"), ("login", "?")])

Rows = NDArray[np.void]
_Name = TypeVar("_Name")


class UpstreamBatch(NamedTuple):
    """One whole batch, counted upstream."""

    row: int
    experiment: str
    time: int
    arms: dict[str, ArmCounts]
    # The same for each further metric, and for each segment, by its attributes' values.
    metrics: dict[str, dict[str, ArmCounts]] = {}  # noqa: RUF012
    segments: list[SegmentCounts] = []  # noqa: RUF012


class Rejection(NamedTuple):
    """A record that cannot be used, and why."""

    row: int
    cause: str


@dataclass
class Events:
    """What a run of records held, each kind in row order. Other traffic appears nowhere."""

    exposures: Rows = field(default_factory=lambda: np.empty(0, EXPOSURE))
    # The experiment and the arm.
    exposure_labels: Sequence[tuple[str, ...]] = ()
    conversions: Rows = field(default_factory=lambda: np.empty(0, CONVERSION))
    # (`Metric.label`, the one experiment that it names or ""). One record may give a row for each label.
    conversion_labels: Sequence[tuple[str, str]] = ()
    links: Rows = field(default_factory=lambda: np.empty(0, LINK))
    counts: list[UpstreamBatch] = field(default_factory=list)
    rejections: list[Rejection] = field(default_factory=list)
    # How often each placeholder id, such as "null", was met and ignored.
    placeholders: Counter[str] = field(default_factory=Counter)
    # The value of each of an experiment's attributes, or "". An experiment with none has the empty cell.
    cells: Sequence[tuple[str, ...]] = ((),)

    def placed(self, place: Callable[[NDArray[np.int64]], NDArray[np.int64]]) -> "Events":
        """A copy whose usable events have other row numbers."""
        exposures, conversions, links = (
            _raw(rows).copy().view(rows.dtype) for rows in (self.exposures, self.conversions, self.links)
        )
        for rows in (exposures, conversions, links):
            rows["row"] = place(rows["row"])
        counts_rows = place(np.array([counts.row for counts in self.counts], np.int64)).tolist()
        counts = [counts._replace(row=row) for counts, row in zip(self.counts, counts_rows, strict=True)]
        return replace(self, exposures=exposures, conversions=conversions, links=links, counts=counts)


def as_bytes(rows: Rows) -> bytes:
    return _raw(rows).tobytes()


def _raw(rows: Rows) -> NDArray[np.uint8]:
    """numpy copies rows field by field, and plain bytes several times faster."""
    return np.ascontiguousarray(rows).view(np.uint8)


def in_use(rows: Rows, column: str, names: Sequence[_Name]) -> list[_Name]:
    """The names that a column of numbers stands for, less those that no row has. It is numbered afresh."""
    if len(names) == 1:
        return list(names[: len(rows)])
    used = np.bincount(rows[column], minlength=len(names)) > 0
    if not used.all():
        rows[column] = (used.cumsum() - 1).take(rows[column])
    return list(compress(names, used.tolist()))


def hash_ids(ids: Sequence[str]) -> NDArray[np.uint64]:
    """Stored state rests on these hashes, so the function can never change."""
    return np.frombuffer(b"".join(map(xxh3_64_digest, map(str.encode, ids))), ">u8").astype(np.uint64)
