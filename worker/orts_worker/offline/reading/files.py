"""Reads a set of files as one recording: as tables, or with `--format` as events that lay on a topic."""

from collections.abc import Iterator, Sequence
from itertools import compress, count
from pathlib import Path

import numpy as np
import polars as pl

from orts_worker.messages.demand import Demand
from orts_worker.messages.errors import InvalidInput
from orts_worker.messages.events import Rows, UpstreamBatch
from orts_worker.messages.formats import decoder_for
from orts_worker.messages.phrases import listed
from orts_worker.messages.times import EARLIEST, Dating
from orts_worker.offline.notes import ReadingNotes
from orts_worker.offline.reading import fields
from orts_worker.offline.reading.collect import collect
from orts_worker.offline.reading.columns import choose_columns
from orts_worker.offline.reading.headers import find_header
from orts_worker.offline.reading.json_lines import JsonTable, blocks, number_lines
from orts_worker.offline.reading.opening import find_files, open_tables
from orts_worker.offline.reading.options import ReadOptions
from orts_worker.offline.reading.parsing import parse
from orts_worker.offline.reading.reshape import reshaped
from orts_worker.offline.reading.shapes import decide_shapes
from orts_worker.offline.reading.table import InputTable, explained
from orts_worker.offline.recording import Recording, RecordingBuilder, read_ahead
from orts_worker.stream import wall


def read_files(paths: Sequence[Path], options: ReadOptions, notes: ReadingNotes) -> Recording:
    return (_read_formatted if options.format else _read_tables)(paths, options, notes)


def _read_tables(paths: Sequence[Path], options: ReadOptions, notes: ReadingNotes) -> Recording:
    notes.skip_unreadable = options.skip_unreadable
    opened = open_tables(paths, options, notes)
    tables = _without_cover_sheets(list(map(reshaped, opened)))
    _check_flags(opened + tables, options)
    try:
        choose_columns(tables)
        filled = [table for table in tables if parse(table)]
        dating = _common_dating(filled, options, notes)
        decide_shapes(filled, options)
        recording = collect(tables, dating, options, notes)
        fields.check_present(filled, recording, options, notes)
    except InvalidInput as error:
        hint, sheets = "", [table.sheet for table in tables if table.sheet]
        if len(sheets) > 1 and "--sheet" not in str(error):
            hint = f". To read only some of {listed(sheets, 30)}, give --sheet NAME"
        elif all(isinstance(table, JsonTable) and "arm" not in table.candidates() for table in tables):
            hint = ". No line has an arm, so they may need --format for a vendor's events"
        raise InvalidInput(f"{error}{hint}") from error
    return recording


def _without_cover_sheets(tables: list[InputTable]) -> list[InputTable]:
    known = [table for table in tables if len(table.candidates()) > 1]
    # A sheet as wide as one of data may be more of it, under other headers or none.
    widths = {len(table.headers) for table in known} - {1, 2}
    for table in list(tables) if known else ():
        if table.sheet and not (table.options.sheets or table in known or len(table.headers) in widths):
            table.notes.add(f"Left out {table}: I know too few of its headers, {listed(table.headers)}.")
            tables.remove(table)
    return tables


def _check_flags(tables: Sequence[InputTable], options: ReadOptions) -> None:
    for column in options.columns:
        role, header, file = column
        headers = list({each: None for table in tables if column in table.given for each in table.headers})
        if not headers:
            raise InvalidInput(f"--column {file}:{role}={header}: there is no file or sheet {file!r}")
        if header and find_header(headers, header) is None:
            raise InvalidInput(
                f"--column {role}={header}: there is no such header among {listed(headers, 30)}"
            )
    if absent := sorted(set(options.sheets) - {table.sheet for table in tables}):
        raise InvalidInput(f"--sheet: no workbook has rows on a sheet called {listed(absent)}")


def _common_dating(tables: Sequence[InputTable], options: ReadOptions, notes: ReadingNotes) -> Dating:
    datings = {table.dating: table for table in tables}
    if untimed := datings.get("none"):
        if len(datings) > 1 and (counts := [table for table in tables if table.has("exposures")]):
            only_visits = all(table.dating == "none" and not table.has("conversions") for table in counts)
            raise InvalidInput(
                f"{untimed} has no times, but other files do; name them with --column time=HEADER"
                + ", or give --column time= if all the files cover the same time" * only_visits
            )
        outcome = "sent as of now" if options.partial else "simultaneous and no window applies between them"
        notes.add(f"{untimed} has no times, so all rows are {outcome}.")
        for table in tables:
            table.rows = table.rows.drop("converted_at", strict=False).with_columns(
                time=pl.lit(EARLIEST, pl.Int64)
            )
        return "none"
    if len(datings) > 1:
        raise InvalidInput(f"{datings['numbered']} numbers its periods, but {datings['dated']} dates them")
    if "numbered" in datings:
        notes.add("The periods are numbered. Each stands as a day, with period 0 on 2000-01-01.")
    return next(iter(datings), "dated")


def _read_formatted(paths: Sequence[Path], options: ReadOptions, notes: ReadingNotes) -> Recording:
    """The worker's own decoder reads the lines. One that it rejects is left out, with the same cause."""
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
            for block in read_ahead(blocks(file)):
                lines = list(map(bytes.strip, block.removesuffix(b"\n").split(b"\n")))
                if rows := list(compress(count(first), lines)):
                    yield rows, list(filter(None, lines))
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
