"""A file of any kind, opened as headers and cells."""

import csv
import gzip
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import IO

import polars as pl

from orts_worker.messages.errors import InvalidInput, MissingExtra
from orts_worker.offline.reading.headers import candidates

# Holds whatever a line has after its last column.
OVERFLOW = "overflow"
CHUNK_ROWS = 250_000
JSON_LINES = (".jsonl", ".ndjson", ".json")
_HEAD_BYTES = 1 << 20
_TITLE_ROWS = 50
Named = Sequence[tuple[str, str]]


@dataclass
class Table:
    path: Path
    headers: list[str]
    # The columns are named "0", "1" and so on, beside the `line` that each row came from.
    cells: pl.LazyFrame
    # An estimate, for the progress bar.
    size: int
    # People and spreadsheets put spaces around cells. Programs do not, so theirs are kept as they are.
    padded: bool = False
    separator: str | None = None

    def chunks(self, columns: Sequence[str]) -> Iterator[pl.DataFrame]:
        extra = [OVERFLOW] if self.separator else []
        yield from self.cells.select("line", *columns, *extra).collect_batches(chunk_size=CHUNK_ROWS)


def check_paths(paths: Sequence[Path]) -> None:
    for path in paths:
        if not path.is_file():
            raise InvalidInput(f"{path} is not a file" if path.exists() else f"there is no file {path}")
    if len({path.resolve() for path in paths}) < len(paths):
        raise InvalidInput("a file is given twice, which would count its rows twice")


def kind_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def stem_of(path: Path) -> str:
    return Path(path.stem).stem if path.suffix.lower() == ".gz" else path.stem


def open_bytes(path: Path) -> IO[bytes] | gzip.GzipFile:
    return gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb")


@contextmanager
def explained(path: Path) -> Iterator[None]:
    """Turn the libraries' errors into one that names the file."""
    try:
        yield
    except (pl.exceptions.PolarsError, OSError, EOFError, zlib.error, csv.Error, UnicodeError) as error:
        cause = str(error).partition("\n")[0][:200]
        if isinstance(error, UnicodeError) or "utf-8" in cause:
            cause = "it is not UTF-8 text; save it as CSV UTF-8"
        elif "CSV malformed" in cause or 'could not parse `"' in cause:
            cause = _stray_quote(path)
        raise InvalidInput(f"cannot read {path}: {cause}") from error


def open_parquet(path: Path) -> Table:
    cells = pl.scan_parquet(path, glob=False)
    headers = cells.collect_schema().names()
    return Table(path, headers, _by_position(cells, headers), cells.select(pl.len()).collect().item())


def open_workbook(path: Path, named: Named) -> Table:
    """The sheet that looks most like data."""
    try:
        from fastexcel import FastExcelError
    except ImportError as error:
        raise MissingExtra("reading xlsx", "files") from error
    try:
        sheets = pl.read_excel(
            path.read_bytes(),
            sheet_id=0,
            has_header=False,
            infer_schema_length=0,
            drop_empty_rows=False,
            raise_if_empty=False,
            read_options={"skip_rows": 0},
        )
    except FastExcelError as error:
        raise InvalidInput(f"cannot read {path}: it is not an xlsx workbook") from error
    rows = [
        (name, number, [(cell or "").strip() for cell in row])
        for name, sheet in sheets.items()
        for number, row in enumerate(sheet.head(_TITLE_ROWS).rows(), 1)
    ]
    if not rows:
        raise InvalidInput(f"{path} is empty")
    name, number, headers = max(rows, key=lambda row: _likeness(row[2], named))
    if twins := [other for other, _, cells in rows if other != name and cells == headers]:
        raise InvalidInput(
            f"{path} has the same table on the sheets {name!r} and {twins[0]!r}; save them as two files"
        )
    sheet = sheets[name].slice(number)
    return Table(
        path, headers, _by_position(sheet.lazy(), sheet.columns, number + 1), len(sheet), padded=True
    )


def open_delimited(path: Path, named: Named) -> Table:
    with open_bytes(path) as file:
        head = file.read(_HEAD_BYTES)
    end = b"\n" if b"\n" in head else b"\r"
    lines = [line.decode("utf-8-sig") for line in islice(head.split(end), _TITLE_ROWS)]
    if not head.strip():
        raise InvalidInput(f"{path} is empty")
    rows = [
        (
            separator,
            number,
            [cell.strip() for cell in next(csv.reader([text], delimiter=separator, skipinitialspace=True))],
        )
        for separator in ",;\t|"
        for number, text in enumerate((line.replace("\r", "") for line in lines), 1)
    ]
    separator, number, headers = max(rows, key=lambda row: _likeness(row[2], named))
    cells = pl.scan_csv(
        path,
        has_header=False,
        separator=separator,
        eol_char=end.decode(),
        skip_lines=number,
        schema=dict.fromkeys([*map(str, range(len(headers))), OVERFLOW], pl.String),
        missing_columns="insert",
        extra_columns="ignore",
        truncate_ragged_lines=True,
        raise_if_empty=False,
        glob=False,
    ).with_row_index("line", number + 1)
    return Table(path, headers, cells, estimate_lines(path, head), padded=True, separator=separator)


def estimate_lines(path: Path, head: bytes) -> int:
    return max(head.count(b"\n"), path.stat().st_size * head.count(b"\n") // max(len(head), 1))


def _by_position(cells: pl.LazyFrame, names: Sequence[str], first_line: int = 1) -> pl.LazyFrame:
    return cells.select(pl.nth(at).alias(str(at)) for at in range(len(names))).with_row_index(
        "line", first_line
    )


def _likeness(cells: Sequence[str], named: Named) -> tuple[int, int]:
    """How much a row looks like the header, as against a title or the data."""
    return len(candidates(cells, named)), sum(map(bool, cells))


def _stray_quote(path: Path) -> str:
    with open_bytes(path) as file:
        number = next((number for number, line in enumerate(file, 1) if line.count(b'"') % 2), None)
    where = "a cell" if number is None else f"line {number}"
    return f'{where} has a stray quote; put the cell in quotes, and write each " in it as ""'
