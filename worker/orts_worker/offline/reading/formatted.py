"""Files of events as they lay on a topic, one a line, read by the worker's own decoder."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import polars as pl

from orts_worker.messages.demand import Demand
from orts_worker.messages.errors import InvalidInput
from orts_worker.messages.events import Rows, UpstreamBatch
from orts_worker.messages.formats import decoder_for
from orts_worker.offline.notes import ReadingNotes
from orts_worker.offline.reading.inputs import explained, find_files
from orts_worker.offline.reading.json_lines import blocks, number_lines
from orts_worker.offline.reading.options import ReadOptions
from orts_worker.offline.recording import Recording, RecordingBuilder
from orts_worker.stream import wall


def read_formatted(paths: Sequence[Path], options: ReadOptions, notes: ReadingNotes) -> Recording:
    """A line that the worker would reject is left out, with the same cause."""
    decoder, demand = decoder_for(options.format or ""), _demand(options)
    builder, counts = RecordingBuilder(), list[UpstreamBatch]()
    for rows, lines in lines_of(paths, options, notes):
        events = decoder.decode(lines, np.full(len(lines), -1), wall.now(), demand=demand)
        for place, cause in events.rejections:
            notes.record([rows[place]], cause)
        notes.placeholders += events.placeholders
        events = events.placed(np.array(rows).take)
        builder.add_exposures(_frame(events.exposures), events.exposure_labels, events.cells)
        builder.add_conversions(_frame(events.conversions), events.conversion_labels)
        builder.add_links(_frame(events.links))
        counts += events.counts
    return builder.build(sorted(counts, key=lambda batch: batch.time))


def lines_of(
    paths: Sequence[Path], options: ReadOptions, notes: ReadingNotes
) -> Iterator[tuple[Sequence[int], Sequence[bytes]]]:
    """Runs of the lines that are not blank, and their rows."""
    for file in find_files(paths, options.encoding, notes):
        if file.kind != "json":
            raise InvalidInput(
                f"--format is for JSON Lines, and the name of {file.path} does not end in .jsonl"
            )
        with explained(file.path):
            first = number_lines(file, notes)
            for block in blocks(file):
                lines = block.removesuffix(b"\n").split(b"\n")
                if filled := [at for at, line in enumerate(lines) if line and not line.isspace()]:
                    yield [first + at for at in filled], [lines[at] for at in filled]
                first += len(lines)


class _Every(set[str]):
    """Stands for all goals, before it is known which ones the files have."""

    def __contains__(self, goal: object) -> bool:
        return True


def _demand(options: ReadOptions) -> Demand:
    if options.declared:
        return options.demand
    goals = {options.goal} if options.goal else _Every()
    return Demand(goals, valued=goals) if options.by_value else Demand(goals, counted=goals)


def _frame(rows: Rows) -> pl.DataFrame:
    return pl.DataFrame({name: np.ascontiguousarray(rows[name]) for name in rows.dtype.names or ()})
