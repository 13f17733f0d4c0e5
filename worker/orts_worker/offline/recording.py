"""All that a set of files held, in one form."""

from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import TypeVar, cast

import numpy as np
import polars as pl

from orts_worker.messages.definitions import Definition
from orts_worker.messages.errors import InvalidInput
from orts_worker.messages.events import UpstreamBatch
from orts_worker.messages.phrases import listed
from orts_worker.messages.times import DAY, HOUR, Dating
from orts_worker.offline.reading.options import UNNAMED_GOAL


@dataclass
class Recording:
    """The events and batches of a set of files.

    Each frame has its kind's columns in `Events`, and rows in any order. Ids are hashes, or text if kept.
    """

    exposures: pl.DataFrame
    # (experiment, arm)
    exposure_labels: list[tuple[str, ...]]
    conversions: pl.DataFrame
    # (goal or "" for whatever the experiment's goal is, experiment or "" for all)
    conversion_labels: list[tuple[str, str]]
    links: pl.DataFrame
    counts: list[UpstreamBatch] = field(default_factory=list)
    dating: Dating = "dated"
    cells: list[tuple[str, ...]] = field(default_factory=lambda: [()])

    def __len__(self) -> int:
        return sum(map(len, self.frames)) + len(self.counts)

    @property
    def frames(self) -> tuple[pl.DataFrame, ...]:
        return self.exposures, self.conversions, self.links

    @property
    def start(self) -> int:
        return min(self._ends(), default=0)

    @property
    def end(self) -> int:
        return max(self._ends(), default=0)

    @property
    def only_exposures(self) -> bool:
        return not len(self.conversions) and not self.counts

    def _ends(self) -> list[int]:
        columns = [frame["time"] for frame in self.frames if len(frame)]
        times = [cast(int, end) for column in columns for end in (column.min(), column.max())]
        return times + [batch.time for batch in self.counts[:1] + self.counts[-1:]]

    def place_at(self, time: int) -> None:
        self.exposures, self.conversions, self.links = (
            frame.with_columns(time=pl.lit(time, pl.Int64)) for frame in self.frames
        )
        self.counts = [batch._replace(time=time) for batch in self.counts]

    def arms(self) -> dict[str, set[str]]:
        """Every experiment that has exposures, with the arms that have them."""
        arms: dict[str, set[str]] = {}
        for experiment, arm in self.exposure_labels:
            arms.setdefault(experiment, set()).add(arm)
        for batch in self.counts:
            arms.setdefault(batch.experiment, set()).update(batch.arms)
        return arms

    def name_goals(self, definitions: Mapping[str, Definition], given: str | None) -> None:
        """A conversion that names no goal has the given one, or that of the experiments it is meant for."""
        goals = {key: definition.goal for key, definition in definitions.items() if definition.goal}
        exposed = {key for key, _ in self.exposure_labels}
        for label, (goal, experiment) in enumerate(self.conversion_labels):
            if goal:
                continue
            keys = {experiment} if experiment else exposed or goals.keys()
            meant = sorted({given or goals[key] for key in keys if key in goals})
            if len(meant) > 1:
                raise InvalidInput(f"some conversions name no goal; choose among {listed(meant)} with --goal")
            self.conversion_labels[label] = (meant[0] if meant else UNNAMED_GOAL), experiment


class RecordingBuilder:
    """Gathers the events of tables that each number their own labels. It lives for one reading."""

    def __init__(self, keep_ids: bool = False) -> None:
        unit = pl.String if keep_ids else pl.UInt64
        event = pl.Schema({"row": pl.Int64, "unit": unit, "time": pl.Int64})
        self._exposures = [pl.DataFrame(schema={**event, "label": pl.UInt32})]
        self._conversions = [
            pl.DataFrame(schema={**event, "label": pl.UInt32, "value": pl.Float64, "id": unit})
        ]
        self._links = [pl.DataFrame(schema={**event, "other": unit})]
        self._exposure_labels: dict[tuple[str, ...], int] = {}
        self._conversion_labels: dict[tuple[str, str], int] = {}
        self._cells: dict[tuple[str, ...], int] = {(): 0}

    def add_exposures(
        self, rows: pl.DataFrame, labels: Sequence[tuple[str, ...]], cells: Sequence[tuple[str, ...]] = ()
    ) -> None:
        rows = relabelled(rows, cells, self._cells, "cell") if cells else rows
        _append(self._exposures, relabelled(rows, labels, self._exposure_labels), "account", "fields", "cell")

    def add_conversions(self, rows: pl.DataFrame, labels: Sequence[tuple[str, str]]) -> None:
        _append(self._conversions, relabelled(rows, labels, self._conversion_labels), "account", "fields")

    def add_links(self, rows: pl.DataFrame) -> None:
        _append(self._links, rows, "login")

    def build(self, counts: Sequence[UpstreamBatch] = (), dating: Dating = "dated") -> Recording:
        exposures, conversions, links = (
            pl.concat(frames, how="diagonal", rechunk=False)
            for frames in (self._exposures, self._conversions, self._links)
        )
        labels = list(self._exposure_labels), list(self._conversion_labels)
        return Recording(
            exposures, labels[0], conversions, labels[1], links, list(counts), dating, list(self._cells)
        )


def _append(frames: list[pl.DataFrame], rows: pl.DataFrame, *optional: str) -> None:
    frames.append(pl.DataFrame([rows[name] for name in (*frames[0].columns, *optional) if name in rows]))


_Part = TypeVar("_Part")
_Label = TypeVar("_Label", bound=tuple[str, ...])


def relabelled(
    rows: pl.DataFrame, labels: Sequence[_Label], known: dict[_Label, int], column: str = "label"
) -> pl.DataFrame:
    """Move from the file's labels to the recording's, which gains only those that are in use."""
    new = np.zeros(len(labels), np.uint32)
    for used in rows[column].unique().sort():
        new[used] = known.setdefault(labels[used], len(known))
    return rows.lazy().with_columns(pl.lit(pl.Series(column, new)).gather(pl.col(column))).collect()


def read_ahead(parts: Iterator[_Part]) -> Iterator[_Part]:
    """Make the next part on another core while this one is used."""
    with ThreadPoolExecutor(1) as thread:
        coming = thread.submit(lambda: next(parts, None))
        while (part := coming.result()) is not None:
            coming = thread.submit(lambda: next(parts, None))
            yield part


def usual_batch(times: pl.Series) -> int:
    """A day if every time is a date, and otherwise an hour."""
    return DAY if (times.head(1000) % DAY == 0).all() and (times % DAY == 0).all() else HOUR
