"""Decoded events, in columns. Every format and every file reader yields these."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from orts_worker.messages.outputs import ArmCounts

# `row` is the event's place among the records that were decoded together. `label` indexes a list of names.
# `unit`, `other` and `id` are hashes; an `id` of 0 means none.
EXPOSURE = np.dtype([("row", "<i8"), ("label", "<u4"), ("unit", "<u8"), ("time", "<i8")])
CONVERSION = np.dtype([*EXPOSURE.descr, ("value", "<f8"), ("id", "<u8")])
LINK = np.dtype([("row", "<i8"), ("unit", "<u8"), ("other", "<u8"), ("time", "<i8")])

Rows = NDArray[np.void]


class Counts(NamedTuple):
    """One whole batch, counted upstream."""

    row: int
    experiment: str
    time: int
    arms: dict[str, ArmCounts]


class Rejection(NamedTuple):
    row: int
    cause: str


@dataclass
class Events:
    """What a run of records held, each kind in row order. Other traffic appears nowhere."""

    exposures: Rows = field(default_factory=lambda: np.empty(0, EXPOSURE))
    # (experiment, arm)
    exposure_labels: Sequence[tuple[str, str]] = ()
    conversions: Rows = field(default_factory=lambda: np.empty(0, CONVERSION))
    # (goal, the one experiment that it names or "")
    conversion_labels: Sequence[tuple[str, str]] = ()
    links: Rows = field(default_factory=lambda: np.empty(0, LINK))
    counts: list[Counts] = field(default_factory=list)
    rejections: list[Rejection] = field(default_factory=list)


def hash_ids(ids: Sequence[str]) -> NDArray[np.uint64]:
    """Stored state rests on these hashes, so the function can never change."""
    return np.fromiter(map(xxh3_64_intdigest, map(str.encode, ids)), np.uint64, len(ids))
