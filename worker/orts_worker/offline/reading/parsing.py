"""Types a table's cells: names become a small label, ids a hash, and times and numbers what they say."""

import re
import unicodedata

import polars as pl

from orts_worker.messages.errors import InvalidInput
from orts_worker.messages.times import EARLIEST
from orts_worker.offline.reading.cells import NOTHING, quick_times, read_numbers, read_times
from orts_worker.offline.reading.fields import as_objects, is_compared
from orts_worker.offline.reading.headers import TOTAL, goal_word, plain, recognise
from orts_worker.offline.reading.table import FIELD, FURTHER, OVERFLOW, InputTable, Names, explained
from orts_worker.offline.recording import read_ahead

_MOST_LABELS = 200_000
_IDS = ("unit", "other", "id")
_TIMES = ("time", "converted_at")
_NUMBERS = ("exposures", "conversions", "value", "value_sum", "value_sum_squares")
# Spreadsheets write TRUE and pandas True for what a message calls true.
_BOOLEANS = {"TRUE": "true", "True": "true", "FALSE": "false", "False": "false"}


def parse(table: InputTable) -> bool:
    """Fill in the table's `rows`, `names` and `clock`, and say whether it has any rows.

    Names, ids and the usual times are typed a chunk at a time. Other cells need their whole column.
    """
    labels: dict[int, int] = {}
    positions = sorted({positions[0] for positions in table.columns.values()})
    with explained(table):
        chunks = [
            _parse_chunk(table, chunk, labels) for chunk in read_ahead(table.chunks(positions)) if len(chunk)
        ]
        if not any(map(len, chunks)):
            return False
        table.rows = pl.concat(chunks, how="diagonal", rechunk=False)
        if table.has("exposures"):
            totals = [
                bool(re.match(TOTAL, each.arm) or re.match(TOTAL, each.experiment)) for each in table.names
            ]
            table.leave_out(totals, "a row of totals")
        _parse_times(table)
        for role in filter(table.is_count, table.columns):
            _check_counts(table, role)
        for role in table.columns:
            if _is_number(role) or (table.padded and is_compared(role, table.options)):
                _parse_numbers(table, role)
        if table.has("converted_at"):
            _parse_conversion_times(table)
        if fields := [role for role in table.columns if role.startswith(FIELD)]:
            table.rows = table.rows.drop(fields).with_columns(fields=as_objects(table.rows.select(fields)))
    return True


def _is_number(role: str) -> bool:
    return role in _NUMBERS or role.startswith(FURTHER)


def _parse_chunk(table: InputTable, chunk: pl.DataFrame, labels: dict[int, int]) -> pl.DataFrame:
    if OVERFLOW in chunk and chunk[OVERFLOW].count():
        cause = "more cells than the header has (a separator inside a cell needs quotes around the cell)"
        chunk = table.notes.readable(chunk, chunk[OVERFLOW].str.contains(r"\S"), cause)
    cells = chunk.select("row", **{role: _cell(table, chunk, role) for role in table.columns})
    if "date" in cells:
        cells = cells.with_columns(time=_date_with_time()).drop("date")
    # A line of spaces has one cell. Looking into the cells is slow, so first see if there is any need.
    if table.padded and sum(not cells[role].has_nulls() for role in cells.columns[1:]) < 2:
        cells = cells.filter(pl.any_horizontal(pl.exclude("row").cast(pl.String).str.contains(r"\S")))
    # A spreadsheet saves a long id as 1.23457E+18, and then many units look like one.
    rounded = r"^\s*[0-9]([.,][0-9]+)?E\+[0-9]{2}\s*$"
    if "unit" in cells and cells["unit"].head(1000).str.contains(rounded).any():
        cause = "a spreadsheet has rounded the unit's id (export the column as text)"
        cells = table.notes.readable(cells, cells["unit"].str.contains(rounded), cause, cells["unit"])
    return _typed(table, cells, labels)


def _typed(table: InputTable, cells: pl.DataFrame, labels: dict[int, int]) -> pl.DataFrame:
    """One query does the work, so that the text is read once and never copied."""
    named, ids, times = (list(filter(cells.__contains__, roles)) for roles in (Names._fields, _IDS, _TIMES))
    hashes = (pl.col(role).hash(seed) * (2 * seed + 1) for seed, role in enumerate(named))
    hashed = pl.sum_horizontal(pl.lit(0, pl.UInt64), *hashes)
    rows = (
        cells.lazy()
        .with_columns(pl.col(role).str.strip_chars() for role in ids if table.padded)
        .with_columns(
            label=hashed.replace_strict(labels, default=None, return_dtype=pl.UInt32),
            **{role: pl.when(pl.col(role) != "").then(table.options.as_ids(pl.col(role))) for role in ids},
            **{role: quick_times(cells[role]) for role in times},
        )
        .drop(named)
        .collect()
    )
    if rows["label"].has_nulls():
        names = cells.lazy().with_columns(label=hashed).select("label", *named).collect()
        _learn_names(table, names.unique("label", maintain_order=True), labels)
        rows = rows.with_columns(names["label"].replace_strict(labels, return_dtype=pl.UInt32))
    for role in (role for role in times if rows[role].count() < cells[role].count()):
        unread = pl.when(pl.col(role).is_null()).then(cells[role].cast(pl.String))
        rows = rows.with_columns(unread.alias(f"{role}_text"))
    # polars copies a whole table whose columns are in different pieces.
    return rows.rechunk()


def _cell(table: InputTable, chunk: pl.DataFrame, role: str) -> pl.Expr:
    """The role's column as text, unless it has the type that the role needs."""
    column = chunk[str(table.columns[role][0])]
    cell, kind = pl.col(column.name), column.dtype
    if role.startswith(FIELD):
        return cell.cast(pl.String).str.strip_chars().replace(_BOOLEANS) if table.padded else cell
    if kind.is_nested():
        raise InvalidInput(
            f"{table}: the column {table.header(role)!r} is nested, so it cannot be the {role}"
        )
    if _is_number(role) or role in _TIMES:
        return cell if kind.is_numeric() or kind.is_temporal() else cell.cast(pl.String)
    if kind == pl.Binary:
        return cell.bin.encode("hex")
    # pandas turns whole ids into floats when one is missing.
    if kind.is_float():
        return cell.fill_nan(None).cast(pl.String).str.strip_suffix(".0")
    if role == "unit" and re.fullmatch(r"[0-9]+\.0", str(column.drop_nulls().first())):
        table.note("took ids such as 42.0 for 42.")
        return cell.cast(pl.String).str.replace(r"^([0-9]+)\.0$", "$1")
    return cell.cast(pl.String)


def _date_with_time() -> pl.Expr:
    """Of a date column and a time column, join the two, or take the one that tells the moment."""
    date, time = pl.col("date").cast(pl.String), pl.col("time").cast(pl.String)
    of_day = time.str.contains(r"^\s*\d{1,2}:\d\d")
    joined = date.str.strip_chars().str.strip_suffix(" 00:00:00") + " " + time.str.strip_chars()
    return pl.when(of_day).then(joined).when(time.str.len_bytes() >= 10).then(time).otherwise(date)


def _learn_names(table: InputTable, distinct: pl.DataFrame, labels: dict[int, int]) -> None:
    """Number each new combination of names, which `labels` then has by its hash."""
    for texts in distinct.iter_rows(named=True):
        if labels.setdefault(texts.pop("label"), len(table.names)) < len(table.names):
            continue
        if len(labels) > _MOST_LABELS:
            raise InvalidInput(
                f"{table} has over {_MOST_LABELS:,} combinations of {', '.join(texts)}; "
                "one of these columns must hold something else, so name the right ones with --column"
            )
        for role, text in texts.items():
            if text and table.file.kind == "json" and re.fullmatch(r'\{".*\}|\[["{].*\]', text):
                raise InvalidInput(
                    f"{table}: {table.header(role)!r} is nested, so it cannot be the {role}: {text[:80]!r}"
                )
            texts[role] = unicodedata.normalize("NFC", text.strip()) if text and table.padded else text or ""
        table.names.append(Names(**texts))


def _parse_numbers(table: InputTable, role: str) -> None:
    cells = table.rows[role]
    whole = table.is_count(role) or role == "conversions"
    # Values in JSON, Parquet and workbooks were written by programs, with a decimal point.
    if table.separator is None and cells.dtype == pl.String and not whole:
        as_written = cells.cast(pl.Float64, strict=False).fill_nan(None)
        cells = as_written if as_written.null_count() == cells.null_count() else cells
    numbers, fault = read_numbers(cells, whole=whole, separator=table.separator)
    unread = (~numbers.is_finite()).fill_null(False)
    if table.is_count(role) and not unread.any():
        unread = numbers != numbers.round()
        fault = "is not a whole number, so the column may hold rates or percentages and not counts"
    elif table.is_count(role) and cells.filter(unread).cast(pl.String).str.contains(r"\d\s*%").all():
        fault = "is a percentage, where a count is needed"
    is_outcome = table.has("arm") and not any(map(table.has, ("conversions", "converted_at", "type", "goal")))
    if role == "value" and not (table.options.valued or is_outcome):
        # A fault in what no experiment needs must not lose the row.
        table.assign(value=numbers.set(unread, None))
    else:
        table.assign(**{role: numbers})
        _drop_unread(table, role, unread, cells, fault)


def _check_counts(table: InputTable, role: str) -> None:
    header, text = table.header(role), pl.col(role).cast(pl.String)
    if re.search(r"(?i)cumul|running|(?<![a-z])cum(?![a-z])", header) and table.options.cumulative is None:
        raise InvalidInput(f"{table}: {header!r} holds running totals, so give --cumulative")
    # To skip this row alone would add the rows below it to those above.
    for row, cell in table.rows.filter(text.str.contains(r"\p{L}")).select("row", text).iter_rows():
        if plain(cell) != plain(header) and (recognise(cell) or goal_word(cell)):
            raise InvalidInput(
                f"{table.notes.place(row)}: another table begins here, with {cell!r} under {header!r}; "
                "give each table a file of its own"
            )


def _parse_times(table: InputTable) -> None:
    text = pl.col("time_text")
    if "time_text" in table.rows:
        table.leave_out(text.str.contains(TOTAL + r"|\b(sub)?total\b"), "a row of totals")
    dates = "time" in table.rows and table.rows["time"].count() > 0
    if not (_parse_other_times(table, "time", text.str.contains(r"\S"), dates) or dates):
        table.rows, table.dating = table.rows.with_columns(time=pl.lit(EARLIEST, pl.Int64)), "none"


def _parse_conversion_times(table: InputTable) -> None:
    text = pl.col("converted_at_text").str.strip_chars().str.to_lowercase()
    # MySQL writes a date of zeros for none.
    _parse_other_times(
        table, "converted_at", ~text.is_in(NOTHING) & ~text.str.starts_with("0000-00-00"), True
    )
    table.assign(conversions=pl.col("converted_at").is_not_null().cast(pl.Float64))
    table.columns["conversions"] = table.columns["converted_at"]


def _parse_other_times(table: InputTable, role: str, filled: pl.Expr, dates: bool) -> bool:
    """Read the `filled` cells that `quick_times` left, and say whether there were any."""
    if f"{role}_text" not in table.rows:
        return False
    text = table.rows.select(pl.when(filled).then(f"{role}_text")).to_series()
    table.rows = table.rows.drop(f"{role}_text")
    if not text.count():
        return False
    times, dating, fault = read_times(text, dates=dates, day_first=table.options.day_first)
    table.dating = dating if role == "time" else table.dating
    # Without times, a window cannot be applied nor running totals differenced.
    dispensable = table.has("conversions") and not table.options.cumulative and "--" not in fault
    advice = "take all rows as one batch with --column time=" * dispensable
    table.assign(**{role: pl.col(role).fill_null(times)})
    _drop_unread(table, role, text.is_not_null() & times.is_null(), text, fault, advice)
    return True


def _drop_unread(
    table: InputTable, role: str, unread: pl.Series, cells: pl.Series, fault: str, advice: str = ""
) -> None:
    cause = f"the cell under {table.header(role)!r} {fault}"
    table.rows = table.notes.readable(table.rows, unread, cause, cells, advice)
