"""One file's rows, typed: names become a small label, ids a hash, and times and numbers what they say."""

from collections.abc import Callable
from dataclasses import dataclass

import polars as pl

from orts_worker.messages.errors import InvalidInput
from orts_worker.messages.phrases import listed
from orts_worker.offline.findings import Findings
from orts_worker.offline.periods import ORIGIN, Clock
from orts_worker.offline.reading.chunks import COUNTS, NUMBERS, ChunkReader, Names
from orts_worker.offline.reading.headers import candidates, plain
from orts_worker.offline.reading.moments import read_times
from orts_worker.offline.reading.numbers import read_numbers
from orts_worker.offline.reading.options import ReadOptions
from orts_worker.offline.reading.tables import Table


@dataclass
class Sheet:
    table: Table
    # The header of each role that a column plays.
    headers: dict[str, str]
    # `row`, `label` (an index into `names`), `time`, and the ids and numbers that the file has.
    rows: pl.DataFrame
    names: list[Names]
    clock: Clock

    def has(self, role: str) -> bool:
        return role in self.headers


def read_sheet(
    table: Table, first_row: int, options: ReadOptions, findings: Findings, advance: Callable[[int], None]
) -> Sheet | None:
    """None if the file has no flat rows."""
    columns = _choose_columns(table, options, findings)
    headers = {role: table.headers[int(column)] for role, column in columns.items()}
    reader = ChunkReader(table, columns, first_row, options.keep_ids, findings)
    chunks = []
    for chunk in table.chunks(list(dict.fromkeys(columns.values()))):
        chunks.append(reader.read(chunk))
        advance(len(chunk))
    if not any(map(len, chunks)):
        return None
    sheet = Sheet(table, headers, pl.concat(chunks, how="diagonal", rechunk=False), reader.names, "dated")
    for role in NUMBERS:
        if sheet.has(role):
            _finish_numbers(sheet, role, findings)
    _finish_times(sheet, options, findings)
    return sheet


def _choose_columns(table: Table, options: ReadOptions, findings: Findings) -> dict[str, str]:
    found = candidates(table.headers, options.columns)
    if not found:
        raise InvalidInput(
            f"{table.path} has no header that I know among {listed(table.headers, 30)}; "
            "name them like --column arm=HEADER"
        )
    if {"type", "unit"} <= set(table.headers):
        # Native messages. Their `id` is a conversion's own.
        found |= {key: [table.headers.index(key)] for key in ("id", "other") if key in table.headers}
        found |= {"unit": found["unit"][:1]} if "unit" in found else {}
    named = {role for role, header in options.columns if header}
    has_units = "unit" in found and ("unit" in named or plain(table.headers[found["unit"][0]]) != "id")
    if "exposures" in found and has_units and "exposures" not in named:
        # However many visits a unit made, it counts once.
        del found["exposures"]
    elif "exposures" in found:
        found = {role: at for role, at in found.items() if role not in ("unit", "type", "goal", "value")}
    if "date" in found and "time" not in found:
        found["time"] = found.pop("date")
    readings = []
    for role, positions in sorted(found.items(), key=lambda item: item[1][0]):
        best, *others = (table.headers[at] for at in positions)
        if best in others:
            raise InvalidInput(f"{table.path} has two columns called {best!r}")
        if others or plain(best) != plain(role):
            readings.append(f"{role} from {best!r}" + (f" (not {listed(others)})" if others else ""))
    if readings:
        findings.note(f"{table.path.name}: took {', '.join(readings)}.")
    return {role: str(positions[0]) for role, positions in found.items()}


def _finish_numbers(sheet: Sheet, role: str, findings: Findings) -> None:
    cells = sheet.rows[role]
    # Values in JSON, Parquet and workbooks were written by programs, with a decimal point.
    if sheet.table.separator is None and cells.dtype == pl.String and role not in COUNTS:
        as_written = cells.cast(pl.Float64, strict=False)
        cells = as_written if as_written.null_count() == cells.null_count() else cells
    numbers, fault = read_numbers(cells, whole=role in COUNTS, separator=sheet.table.separator)
    _replace(sheet, role, numbers, (~numbers.is_finite()).fill_null(False), cells, fault, findings)


def _finish_times(sheet: Sheet, options: ReadOptions, findings: Findings) -> None:
    rows = sheet.rows
    quick = len(rows) - rows["time"].null_count() if "time" in rows else 0
    if "time_text" in rows:
        text = rows["time_text"].set(~rows["time_text"].str.contains(r"\S").fill_null(False), None)
        sheet.rows = rows.drop("time_text")
        times, sheet.clock, fault = read_times(text, dates=quick > 0, day_first=options.day_first)
        unread = text.is_not_null() & times.is_null()
        _replace(sheet, "time", rows["time"].fill_null(times), unread, text, fault, findings)
    elif not quick:
        sheet.rows, sheet.clock = rows.with_columns(time=pl.lit(ORIGIN, pl.Int64)), "none"


def _replace(
    sheet: Sheet,
    role: str,
    values: pl.Series,
    unread: pl.Series,
    cells: pl.Series,
    fault: str,
    findings: Findings,
) -> None:
    sheet.rows = sheet.rows.with_columns(values.alias(role))
    if unread.any():
        rows = sheet.rows["row"].filter(unread).to_list()
        findings.unreadable(
            rows, f"the cell under {sheet.headers[role]!r} {fault}", str(cells.filter(unread)[0])
        )
        sheet.rows = sheet.rows.filter(~unread)
