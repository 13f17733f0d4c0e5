"""The worker's engine, run over files."""

from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import polars as pl
from rich.progress import Progress

from orts_worker.counting.table import Column, narrowest, unit_order
from orts_worker.engine.runner import Runner
from orts_worker.messages.definitions import Definition
from orts_worker.messages.demand import Demand
from orts_worker.messages.errors import InvalidInput
from orts_worker.messages.events import CONVERSION, EXPOSURE, LINK, Events, Rows
from orts_worker.messages.outputs import Allocation, ClosedBatch
from orts_worker.messages.times import Dating, parse_duration
from orts_worker.offline.inference import Overrides, infer_experiments, select_experiments
from orts_worker.offline.notes import ReadingNotes
from orts_worker.offline.reading.fields import apply_demand
from orts_worker.offline.reading.files import read_files
from orts_worker.offline.reading.options import ReadOptions
from orts_worker.offline.recording import Recording, read_ahead
from orts_worker.offline.uncounted import note_distrusted, note_uncounted
from orts_worker.views.subject import Past, Subject

# A part has from half this many rows up. Smaller ones repeat more work for each batch, and larger ones
# outgrow the processor's cache.
_PART_ROWS = 1 << 18
_BLOCK_ROWS = 1 << 17
_THREADS = 2
_MOST_PART_BITS = 9
_PART_BATCHES = 250


@dataclass
class Replayed:
    """What the engine made of the files."""

    definitions: dict[str, Definition]
    allocations: dict[str, Allocation]
    batches: list[ClosedBatch]
    dating: Dating

    def subjects(self) -> list[Subject]:
        batches: dict[str, list[ClosedBatch]] = {key: [] for key in self.definitions}
        for batch in self.batches:
            batches[batch.experiment].append(batch)
        return [
            Subject(self.allocations[key], Past(definition, batches[key], live=False, dating=self.dating))
            for key, definition in self.definitions.items()
        ]


def replay_files(
    paths: Sequence[Path],
    declared: Mapping[str, Definition] | None,
    options: ReadOptions,
    overrides: Overrides,
    notes: ReadingNotes,
    progress: Progress,
) -> Replayed:
    options = _for_reading(options, declared or {}, overrides)
    reading = progress.add_task("Reading", total=None)
    recording = read_files(paths, options, notes)
    progress.remove_task(reading)
    if not recording.arms():
        lack = "hold no exposures" if len(recording) else "are empty, or have no rows that can be used"
        hint = "try --column arm=HEADER, or --format for a vendor's events"
        hint = f"see that they are in the format {options.format}" if options.format else hint
        raise InvalidInput(f"the files {lack}; if they should, {hint}")
    if overrides.window and recording.dating == "none" and len(recording.exposures):
        raise InvalidInput("--window needs times in every file; name them with --column time=HEADER")
    definitions = (
        infer_experiments(recording, overrides, notes)
        if declared is None
        else select_experiments(declared, recording, overrides, notes)
    )
    recording.name_goals(definitions, overrides.goal)
    if not options.format:
        apply_demand(recording, Demand.of(definitions))
    runner = Runner(definitions, now=recording.start)
    # Once it knows that nothing earlier will come, the engine drops repeated exposures at once.
    runner.advance(recording.start)
    _feed(runner, recording, notes, progress)
    runner.advance(recording.end)
    runner.finish()
    allocations = {key: runner.allocations[key] for key in definitions}
    for allocation in allocations.values():
        # Whatever the files' split earned was not our doing.
        allocation.gain = None
    note_uncounted(recording, definitions, allocations, notes)
    if runner.distrusted:
        note_distrusted(runner.distrusted, recording, paths, options, notes)
    latest = {(batch.experiment, batch.start): batch for batch in runner.batches}
    return Replayed(definitions, allocations, list(latest.values()), recording.dating)


def _for_reading(
    options: ReadOptions, declared: Mapping[str, Definition], overrides: Overrides
) -> ReadOptions:
    general = ReadOptions(
        format=options.format, skip_unreadable=options.skip_unreadable, encoding=options.encoding
    )
    if options.format and options != general:
        raise InvalidInput("--format says where every field lies, so give no other option about reading")
    return replace(
        options.among({key: overrides.apply(each) for key, each in declared.items()}),
        batch=parse_duration(overrides.batch) if overrides.batch else None,
        goal=overrides.goal,
        by_value=overrides.reward == "value",
    )


def _feed(runner: Runner, recording: Recording, notes: ReadingNotes, progress: Progress) -> None:
    """Count everything before time moves on, so that nothing is late and no unit has to be aged."""
    task = progress.add_task("Replaying", total=len(recording))
    rows = [frame["row"] for frame in recording.frames]
    rows.append(pl.Series([batch.row for batch in recording.counts], dtype=pl.Int64))
    for part in read_ahead(_parts(recording)):
        if rejections := runner.feed(part):
            places, causes = zip(*rejections, strict=True)
            for row, cause in zip(pl.concat(rows, rechunk=False).gather(list(places)), causes, strict=True):
                notes.record([row], cause)
        progress.advance(
            task, len(part.exposures) + len(part.conversions) + len(part.links) + len(part.counts)
        )


def _parts(recording: Recording) -> Iterator[Events]:
    """Any order will do for the engine. Fed by ranges of units, it meets each unit once and looks none up.

    Its rows are places in a stream, so ours are numbered afresh, kind after kind.
    """
    *firsts, events = np.cumsum([0, *map(len, recording.frames)]).tolist()
    bits = min((events // _PART_ROWS).bit_length(), _MOST_PART_BITS)
    kinds = zip(recording.frames, (EXPOSURE, CONVERSION, LINK), firsts, strict=True)
    for exposures, conversions, links in zip(*(_by_unit(*kind, bits) for kind in kinds), strict=True):
        arms, goals = recording.exposure_labels, recording.conversion_labels
        yield Events(exposures, arms, conversions, goals, links, cells=recording.cells)
    counts = [batch._replace(row=row) for row, batch in enumerate(recording.counts, events)]
    for start in range(0, len(counts), _PART_BATCHES):
        yield Events(counts=counts[start : start + _PART_BATCHES])


def _by_unit(frame: pl.DataFrame, kind: np.dtype[np.void], first_row: int, bits: int) -> Iterator[Rows]:
    """The rows of each range of units, by the top `bits` of their hashes, sorted as the engine needs them.

    Parting a block at a time stays in the cache, and takes a third as long as sorting all at once.
    """
    names = [name for name in frame.columns if name not in ("row", "fields")]

    def parted(start: int) -> tuple[dict[str, Column], list[int]]:
        block = frame.slice(start, _BLOCK_ROWS)
        columns = {name: block[name].fill_null(0).to_numpy() for name in names}
        ranges = (_filed_under(columns) >> np.uint64(64 - bits)).astype(np.min_scalar_type(1 << bits))
        order = ranges.argsort(kind="stable")
        columns = {name: column.take(order) for name, column in columns.items()}
        ends = ranges.take(order).searchsorted(np.arange((1 << bits) + 1))
        return columns | {"row": narrowest(order + first_row + start)}, ends.tolist()

    with ThreadPoolExecutor(_THREADS) as threads:
        blocks = list(threads.map(parted, range(0, max(len(frame), 1), _BLOCK_ROWS)))
    for part in range(1 << bits):
        columns = {
            name: np.concatenate([own[name][ends[part] : ends[part + 1]] for own, ends in blocks])
            for name in (*names, "row")
        }
        order = unit_order(_filed_under(columns))
        rows = np.zeros(len(order), kind)
        for name, column in columns.items():
            rows[name] = column.take(order)
        yield rows


def _filed_under(columns: Mapping[str, Column]) -> Column:
    """A signed-in event is filed under its account."""
    unit = columns["unit"]
    return np.where(columns["account"], columns["account"], unit) if "account" in columns else unit
