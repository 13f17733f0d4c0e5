"""Read a set of files as one recording."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import polars as pl
from rich.progress import Progress

from orts_worker.messages.errors import InvalidInput
from orts_worker.messages.phrases import listed
from orts_worker.offline.findings import LINE_BITS, Findings
from orts_worker.offline.periods import ORIGIN, Clock
from orts_worker.offline.reading import tables
from orts_worker.offline.reading.gather import Gatherer
from orts_worker.offline.reading.headers import find_header
from orts_worker.offline.reading.json_lines import JsonLines
from orts_worker.offline.reading.options import ReadOptions
from orts_worker.offline.reading.shapes import decide_shapes
from orts_worker.offline.reading.sheet import Sheet, read_sheet
from orts_worker.offline.recording import Recording


def read_files(
    paths: Sequence[Path], options: ReadOptions, findings: Findings, progress: Progress
) -> Recording:
    findings.paths, findings.skip_unreadable = paths, options.skip_unreadable
    tables.check_paths(paths)
    opened = [_open(path, at << LINE_BITS, options, findings) for at, path in enumerate(paths)]
    headers = list(dict.fromkeys(header for table in opened for header in table.headers))
    for role, header in options.columns:
        if header and find_header(headers, header) is None:
            raise InvalidInput(
                f"--column {role}={header}: there is no such header among {listed(headers, 30)}"
            )

    gatherer = Gatherer(options, options.experiment or tables.stem_of(paths[0]), findings)
    advance = partial(
        progress.advance, progress.add_task("Reading", total=sum(table.size for table in opened))
    )
    sheets, messages = [], []
    for at, table in enumerate(opened):
        with tables.explained(table.path):
            sheet = read_sheet(table, at << LINE_BITS, options, findings, advance)
        batches = table.batches if isinstance(table, JsonLines) else []
        messages += batches
        if sheet is not None:
            sheets.append(sheet)
        elif not batches:
            findings.note(f"{table.path.name} has no rows.")
    if messages:
        gatherer.add_messages(messages)
    clock = _common_clock(sheets, findings)
    if sheets:
        for sheet, shape in zip(sheets, decide_shapes(sheets, options.exposure, findings), strict=True):
            gatherer.add(sheet, shape)
    return gatherer.finish(clock)


def _open(path: Path, first_row: int, options: ReadOptions, findings: Findings) -> tables.Table:
    with tables.explained(path):
        match tables.kind_of(path):
            case ".parquet" | ".pq":
                return tables.open_parquet(path)
            case ".xlsx":
                return tables.open_workbook(path, options.columns)
            case kind if kind in tables.JSON_LINES:
                return JsonLines(path, options.columns, first_row, findings)
            case ".csv" | ".tsv" | ".txt":
                return tables.open_delimited(path, options.columns)
    raise InvalidInput(f"{path}: the name must end in .csv, .tsv, .jsonl, .parquet or .xlsx")


def _common_clock(sheets: Sequence[Sheet], findings: Findings) -> Clock:
    clocks = {sheet.clock: sheet.table.path.name for sheet in sheets}
    if "none" in clocks:
        if len(clocks) > 1 and any(sheet.has("exposures") for sheet in sheets):
            raise InvalidInput(
                f"{clocks['none']} has no times, but other files do; name them with --column time=HEADER"
            )
        findings.note(f"{clocks['none']} has no times, so everything is one batch.")
        for sheet in sheets:
            sheet.rows = sheet.rows.with_columns(time=pl.lit(ORIGIN, pl.Int64))
        return "none"
    if len(clocks) > 1:
        raise InvalidInput(f"{clocks['numbered']} numbers its periods, but {clocks['dated']} dates them")
    if "numbered" in clocks:
        findings.note("The periods are numbered. Each stands as a day, with period 0 on 2000-01-01.")
        return "numbered"
    return "dated"
