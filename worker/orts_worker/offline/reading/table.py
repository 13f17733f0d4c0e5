"""A file, and the table in it that every step of reading works on."""

import csv
import gzip
import io
import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from shlex import quote
from typing import IO, Any, Literal, NamedTuple, cast

import polars as pl

from orts_worker.messages.errors import InvalidInput
from orts_worker.messages.times import Dating
from orts_worker.offline.notes import ReadingNotes
from orts_worker.offline.reading.headers import candidates, named_positions
from orts_worker.offline.reading.options import NamedColumn, ReadOptions
from orts_worker.offline.reading.workbook_xml import shown_as_percentages

# Conversions beside counts of exposures are called orders, since they are counted and not joined.
Shape = Literal["counts", "outcomes", "log", "exposures", "conversions", "orders"]
# Holds whatever a line of CSV has after its last column.
OVERFLOW = "overflow"
# These begin the role of a further goal's outcome, as in "goal:refund", and that of a column which `where`
# or `segments` names, as in "field:context.device".
FURTHER, FIELD = "goal:", "field:"
_KINDS = {
    **dict.fromkeys((".csv", ".tsv", ".txt"), "csv"),
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "json"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    ".xlsx": "xlsx",
}
_CHUNK_ROWS = 250_000
_SAMPLE_ROWS = 2_000


@dataclass
class InputFile:
    """One file to read, on disk or in memory. Its text is UTF-8."""

    path: Path
    content: Path | bytes
    # Columns that only the folders' names hold, as in variant=green/part-0.parquet.
    partitions: dict[str, str] = field(default_factory=dict)
    # The folder of the table that it is a part of.
    part_of: Path | None = None

    def __post_init__(self) -> None:
        self.gzipped = self.path.suffix.lower() == ".gz"
        name = Path(self.path.stem) if self.gzipped else self.path
        # The stem is what the file is called as an arm, a goal or an experiment.
        self.stem, self.kind = name.stem, _KINDS.get(name.suffix.lower())

    def open(self) -> IO[bytes]:
        raw = self.content if isinstance(self.content, Path) else io.BytesIO(self.content)
        return cast(
            IO[bytes], gzip.open(raw) if self.gzipped else raw.open("rb") if isinstance(raw, Path) else raw
        )

    def read(self) -> bytes:
        with self.open() as stream:
            return stream.read()

    @cached_property
    def percentages(self) -> dict[str, Counter[float]]:
        """The numbers that each sheet shows with a % sign. All sheets share the styles, which may be many."""
        return shown_as_percentages(self.read()) if self.kind == "xlsx" else {}


@contextmanager
def explained(name: object, encoding: str = "UTF-8") -> Iterator[None]:
    """Turn the libraries' errors into one that names the file."""
    try:
        yield
    except (pl.exceptions.PolarsError, OSError, EOFError, zlib.error, csv.Error, UnicodeError) as error:
        cause = str(error).partition("\n")[0][:200]
        if isinstance(error, UnicodeError) or "utf-8" in cause:
            cause = (
                f"it is not {encoding} text; name its encoding, as in --encoding cp1252 or --encoding utf-16"
            )
        raise InvalidInput(f"cannot read {name}: {cause}") from error


class Names(NamedTuple):
    """The names on a row. An empty cell, or a column that is not there, is ""."""

    experiment: str = ""
    arm: str = ""
    type: str = ""
    goal: str = ""


@dataclass(eq=False)
class InputTable:
    """One file or sheet on its way through reading. Later steps fill in the fields from `columns` on."""

    file: InputFile
    options: ReadOptions
    notes: ReadingNotes
    headers: list[str]
    # The columns are named "0", "1" and so on, beside the `row` by which the notes know each line.
    cells: pl.LazyFrame
    sheet: str | None = None
    separator: str | None = None
    # The text of each row above the header.
    titles: list[str] = field(default_factory=list)
    # The positions of the columns that could play each role. The first is the one that does.
    columns: dict[str, list[int]] = field(default_factory=dict)
    # `row`, `label` (an index into `names`), `time`, and the ids, numbers and `fields` that the table has.
    rows: pl.DataFrame = field(default_factory=pl.DataFrame)
    names: list[Names] = field(default_factory=list)
    dating: Dating = "dated"
    shape: Shape = "counts"

    def __str__(self) -> str:
        return f"sheet {self.sheet!r} of {self.file.path.name}" if self.sheet else self.file.path.name

    @property
    def stem(self) -> str:
        return self.sheet or self.file.stem

    @property
    def padded(self) -> bool:
        """People and spreadsheets put spaces around cells. Programs do not, so theirs are kept."""
        return self.file.kind in ("csv", "xlsx")

    @property
    def given(self) -> list[NamedColumn]:
        """The `--column` options that speak of this table."""
        aliases = "", str(self.file.path), self.file.path.name, self.file.stem, self.sheet
        return [column for column in self.options.columns if column.file in aliases]

    @cached_property
    def named(self) -> dict[str, list[int]]:
        return named_positions(self.headers, self.given)

    def candidates(self) -> dict[str, list[int]]:
        return candidates(self.headers, self.given)

    def has(self, role: str) -> bool:
        # The arm may have come from the table's name.
        return role in self.columns or (role == "arm" and any(names.arm for names in self.names))

    def is_count(self, role: str) -> bool:
        return self.has("exposures") and (role in ("exposures", "conversions") or role.startswith(FURTHER))

    def header(self, role: str) -> str:
        return self.headers[self.columns[role][0]]

    def unused(self) -> list[int]:
        taken = {positions[0] for positions in self.columns.values()}
        return [at for at, header in enumerate(self.headers) if header and at not in taken]

    def flags(self, role: str, positions: Sequence[int] = ()) -> str:
        """The options that would give a role to one of these columns, or to the one that has it."""
        headers = [self.headers[at] for at in positions[:6]] or [self.header(role)]
        return " or ".join(f"--column {quote(f'{role}={header}')}" for header in headers)

    @cached_property
    def sample(self) -> pl.DataFrame:
        """The first rows as text, by position, for when a header alone does not say what a column is."""
        return as_text(next(self.chunks(range(len(self.headers)), _SAMPLE_ROWS))).drop("row")

    def sample_of(self, role: str) -> pl.Series:
        return self.sample[:, self.columns[role][0]]

    def chunks(self, positions: Sequence[int], most: int | None = None) -> Iterator[pl.DataFrame]:
        """All rows, or the first `most`, in at least one chunk."""
        cells = self.cells.select(*map(str, positions), "row", f"^{OVERFLOW}$")
        with explained(self):
            try:
                yield from (
                    [cells.head(most).collect()] if most else cells.collect_batches(chunk_size=_CHUNK_ROWS)
                )
                yield cells.clear().collect()
            except pl.exceptions.PolarsError as error:
                if self.separator and ("CSV malformed" in str(error) or 'could not parse `"' in str(error)):
                    raise self._stray_quote() from error
                raise

    def whole(self, positions: Sequence[int]) -> pl.DataFrame:
        return pl.concat(self.chunks(positions))

    def note(self, text: str) -> None:
        self.notes.add(f"{self}: {text}")

    def where(self, chosen: Sequence[bool] | pl.Series) -> pl.Expr:
        """Whether a row has one of the chosen `names`."""
        return pl.lit(pl.Series(chosen, dtype=pl.Boolean)).gather(pl.col("label"))

    def assign(self, **columns: Any) -> None:
        self.rows = self.rows.lazy().with_columns(**columns).collect()

    def only(self, where: pl.Expr, without: Sequence[str] = ()) -> "InputTable":
        part = copy(self)
        part.rows = self.rows.lazy().drop(without, strict=False).filter(where).collect()
        return part

    def leave_out(self, where: pl.Expr | list[bool], cause: str) -> None:
        """Drop the rows that meet a condition or have the chosen `names`, and put them on record."""
        if isinstance(where, pl.Expr):
            self.rows = self.notes.leave_out(self.rows, where, cause)
        elif any(where):
            self.leave_out(self.where(where), cause)

    def _stray_quote(self) -> InvalidInput:
        with self.file.open() as stream:
            place = next(
                (f"line {at}" for at, line in enumerate(stream, 1) if line.count(b'"') % 2), "a cell"
            )
        return InvalidInput(
            f"cannot read {self.file.path}: {place} has a stray quote; "
            'put the cell in quotes, and write each " in it as ""'
        )


def as_text(cells: pl.DataFrame) -> pl.DataFrame:
    """Trimmed text, with null for a blank cell and for what has no text, such as a list."""
    return cells.with_columns(
        pl.lit(None, pl.String).alias(name)
        if kind.is_nested() or kind in (pl.Binary, pl.Duration)
        else pl.col(name).cast(pl.String).str.strip_chars().replace("", None)
        for name, kind in cells.schema.items()
        if name != "row"
    )
