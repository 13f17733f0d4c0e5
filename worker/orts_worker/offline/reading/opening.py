"""Finds the files behind the paths that a user gave, and opens each as tables of untyped cells."""

import csv
import io
import re
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import unquote
from zipfile import BadZipFile, ZipFile

import polars as pl

from orts_worker.messages.errors import InvalidInput, MissingExtra
from orts_worker.messages.phrases import listed
from orts_worker.offline.notes import ReadingNotes
from orts_worker.offline.reading.headers import candidates, recognise
from orts_worker.offline.reading.json_lines import JsonTable
from orts_worker.offline.reading.options import ReadOptions
from orts_worker.offline.reading.table import OVERFLOW, InputFile, InputTable, explained
from orts_worker.offline.reading.workbook_xml import stray_cells

# As Spark, Hive, DuckDB, BigQuery and pyarrow name the parts of one table.
_PART = re.compile(r"(part|data)[-_.]?[0-9].*|[0-9][0-9_]*|[0-9a-f-]{32,}.*")
_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"
_HEAD_CHARACTERS = 1 << 20
_TITLE_ROWS = 50


def open_tables(paths: Sequence[Path], options: ReadOptions, notes: ReadingNotes) -> list[InputTable]:
    groups: dict[object, list[InputFile]] = {}
    for file in find_files(paths, options.encoding, notes):
        groups.setdefault((file.kind == "parquet" and file.part_of) or file.path, []).append(file)
    tables: list[InputTable] = []
    for file, *more in groups.values():
        with explained(file.path):
            if file.kind == "xlsx":
                tables += _open_workbook(file, options, notes)
            elif file.kind == "json":
                tables.append(JsonTable(file, options, notes))
            elif file.kind == "csv":
                tables.append(_open_delimited(file, options, notes))
            else:
                tables.append(_open_parquet([file, *more], options, notes))
    return tables


def find_files(paths: Sequence[Path], encoding: str | None, notes: ReadingNotes) -> list[InputFile]:
    files = []
    for path in paths:
        if not path.is_dir() and not path.is_file():
            raise InvalidInput(f"{path} is not a file" if path.exists() else f"there is no file {path}")
        if path.is_dir() or path.suffix.lower() == ".zip":
            files += _members(path, notes)
        elif (file := InputFile(path, path)).kind:
            files.append(file)
        else:
            raise InvalidInput(
                f"{path}: the name must end in .csv, .tsv, .jsonl, .json, .parquet, .xlsx or .zip"
            )
    if len({file.path.resolve() for file in files}) < len(files):
        raise InvalidInput("a file is given twice, which would count its rows twice")
    for file in files:
        if encoding and file.kind in ("csv", "json"):
            with explained(file.path, encoding):
                file.content, file.gzipped = file.read().decode(encoding).encode(), False
    return files


def _members(container: Path, notes: ReadingNotes) -> list[InputFile]:
    contents: dict[Path, Path | bytes]
    if (container / "_delta_log").exists():
        raise InvalidInput(f"{container} is a Delta table, which keeps deleted rows too; export it first")
    if container.is_dir():
        contents = {path.relative_to(container): path for path in container.rglob("*") if path.is_file()}
    else:
        try:
            with explained(container), ZipFile(container) as archive:
                members = [each for each in archive.infolist() if not each.is_dir()]
                contents = {Path(each.filename.lstrip("/")): archive.read(each) for each in members}
        except (BadZipFile, RuntimeError) as error:
            raise InvalidInput(f"cannot read {container}: {error}") from error
    files = []
    for inner in sorted(contents):
        # Markers, checksums and the lock files of open workbooks.
        if any(part.startswith((".", "_", "~$")) and "=" not in part for part in inner.parts):
            continue
        file = InputFile(container / inner, contents[inner])
        if not file.kind or file.stem.lower() in ("readme", "license", "licence"):
            notes.add(f"Left out {file.path}: it is not a kind of file that can be read.")
            continue
        pairs = [part.split("=", 1) for part in inner.parent.parts if "=" in part]
        file.partitions = {key: "" if value == _HIVE_NULL else unquote(value) for key, value in pairs}
        if pairs or _PART.fullmatch(file.stem):
            file.part_of = container.joinpath(*(part for part in inner.parent.parts if "=" not in part))
            file.stem = file.part_of.resolve().stem
        files.append(file)
    if not files:
        raise InvalidInput(f"{container} holds no CSV, JSON, Parquet or xlsx file")
    return files


def _open_parquet(parts: Sequence[InputFile], options: ReadOptions, notes: ReadingNotes) -> InputTable:
    """The parts of one table, each of which may lack some columns."""
    frames = []
    for part in parts:
        with explained(part.path):
            frame = pl.scan_parquet(part.content, glob=False, hive_partitioning=False)
            absent = sorted(part.partitions.keys() - frame.collect_schema().names())
        first = notes.first_row(str(part.path) if len(parts) > 1 else part.path.name, "row")
        # No file has a column with this name, as it may have one called "row".
        frame = frame.with_row_index("\0", 1).with_columns(pl.col("\0").cast(pl.Int64) + first)
        frames.append(frame.with_columns(pl.lit(part.partitions[key]).alias(key) for key in absent))
    cells = pl.concat(frames, how="diagonal_relaxed")
    headers = [name for name in cells.collect_schema() if name != "\0"]
    cells = cells.rename({"\0": "row", **{name: str(at) for at, name in enumerate(headers)}})
    return InputTable(parts[0], options, notes, headers, cells)


def _open_workbook(file: InputFile, options: ReadOptions, notes: ReadingNotes) -> list[InputTable]:
    """Every sheet that has rows, or those that the user chose."""
    try:
        from fastexcel import FastExcelError
    except ImportError as error:
        raise MissingExtra("reading xlsx", "files") from error
    if stray := next(stray_cells(workbook := file.read()), None):
        sheet, column, row = stray
        raise InvalidInput(
            f"{file.path}: the sheet {sheet!r} reaches to column {column} and row {row:,}, but is nearly "
            "all empty. Clear the stray cells, or save it as CSV"
        )
    try:
        sheets = pl.read_excel(
            workbook,
            sheet_id=0,
            has_header=False,
            infer_schema_length=0,
            drop_empty_rows=False,
            raise_if_empty=False,
            read_options={"skip_rows": 0},
        )
    except FastExcelError as error:
        raise InvalidInput(f"cannot read {file.path}: it is not an xlsx workbook") from error
    if not (filled := [name for name, cells in sheets.items() if len(cells)]):
        raise InvalidInput(f"{file.path} is empty")
    if not (chosen := [name for name in filled if name in options.sheets or not options.sheets]):
        raise InvalidInput(f"--sheet: {file.path} has only {listed(filled, 30)}")
    tables = []
    for name in chosen:
        cells = sheets[name].rename({column: str(at) for at, column in enumerate(sheets[name].columns)})
        table = InputTable(
            file, options, notes, [], cells.lazy(), name if filled[1:] or options.sheets else None
        )
        top = [[(cell or "").strip() for cell in row] for row in cells.head(_TITLE_ROWS).rows()]
        _, number, table.headers = _find_header(top, table)
        tables.append(_with_cells(table, table.cells.slice(number), top[: number - 1], "row"))
    return tables


def _open_delimited(file: InputFile, options: ReadOptions, notes: ReadingNotes) -> InputTable:
    with io.TextIOWrapper(file.open(), "utf-8-sig", newline="") as text:
        head = text.read(_HEAD_CHARACTERS)
    if not head.strip():
        raise InvalidInput(f"{file.path} is empty")
    end = "\n" if "\n" in head else "\r"
    lines = [line.replace("\r", "") for line in head.split(end, _TITLE_ROWS)[:_TITLE_ROWS]]
    table = InputTable(file, options, notes, [], pl.LazyFrame())
    readings = {each: _find_header([_split(line, each) for line in lines], table) for each in ",;\t|"}
    table.separator = max(readings, key=lambda separator: readings[separator][0])
    _, number, table.headers = readings[table.separator]
    cells = pl.scan_csv(
        file.content,
        has_header=False,
        separator=table.separator,
        eol_char=end,
        skip_lines=number,
        schema=dict.fromkeys([*map(str, range(len(table.headers))), OVERFLOW], pl.String),
        missing_columns="insert",
        extra_columns="ignore",
        truncate_ragged_lines=True,
        raise_if_empty=False,
        glob=False,
    )
    for key in (key for key in file.partitions if key not in table.headers):
        cells = cells.with_columns(pl.lit(file.partitions[key]).alias(str(len(table.headers))))
        table.headers.append(key)
    return _with_cells(table, cells, [_split(line, table.separator) for line in lines[: number - 1]], "line")


def _split(line: str, separator: str) -> list[str]:
    return [cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True))]


def _with_cells(table: InputTable, cells: pl.LazyFrame, above: Sequence[list[str]], word: str) -> InputTable:
    header_line, table.titles = len(above) + 1, [" ".join(filter(None, row)) for row in above]
    if above:
        table.note(f"took {word} {header_line} as the header, and nothing above it as data.")
    row = pl.col("row").cast(pl.Int64) + table.notes.first_row(str(table), word)
    table.cells = cells.with_row_index("row", header_line + 1).with_columns(row)
    return table


def _find_header(rows: Sequence[list[str]], table: InputTable) -> tuple[tuple[int, ...], int, list[str]]:
    """The row that looks most like a header, as against a title or the data: its score, number and cells."""

    def score(cells: list[str]) -> tuple[int, ...]:
        numbers = any(re.fullmatch(r"[-+$€£]?[0-9][0-9.,]* ?%?", cell) for cell in cells)
        return max(len(candidates(cells, table.given)) - numbers, 0), not numbers, sum(map(bool, cells))

    at = max(range(len(rows)), key=lambda at: score(rows[at]))
    headers = list(rows[at])
    repeated = [cell for cell in headers if headers.count(cell) > 1 and recognise(cell)]
    if at and repeated and sum(map(bool, rows[at - 1])) > 1:
        # The row above names the arms, each over the first of its columns.
        for place, cell in enumerate(rows[at]):
            arm = ["", *filter(None, rows[at - 1][: place + 1])][-1]
            headers[place] = f"{arm} {cell}" if cell in repeated else cell
    return score(rows[at]), at + 1, headers
