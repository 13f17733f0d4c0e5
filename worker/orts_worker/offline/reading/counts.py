"""Checks rows of counts, and sums or differences them into one row for each arm, goal and period.

Rows have `row`, `experiment`, `arm`, `time`, `goal`, `fields` and the sums. The goal is "" for the
experiment's own, and null where the row has only exposures, which serve every goal.
"""

from collections.abc import Sequence

import polars as pl

from orts_worker.messages.errors import InvalidInput
from orts_worker.messages.limits import MAX_COUNT
from orts_worker.messages.phrases import counted, listed
from orts_worker.messages.times import DAY
from orts_worker.offline.notes import ReadingNotes
from orts_worker.offline.reading.plausibility import check_not_percentages
from orts_worker.offline.reading.table import InputTable
from orts_worker.offline.reading.totals import PERIOD, without_double_counts, without_totals
from orts_worker.offline.recording import usual_batch

SUMS = ("exposures", "conversions", "value_sum", "value_sum_squares")
_SERIES = ("experiment", "arm", "goal", "fields")
_exposures, _conversions = pl.col("exposures"), pl.col("conversions")


def in_periods(counts: Sequence[InputTable], orders: Sequence[InputTable]) -> list[pl.DataFrame]:
    """The rows of tables of counts, and those of the orders beside them in the same periods."""
    if not counts:
        return []
    rows = pl.concat([table.rows for table in counts], how="diagonal")
    visits, bought = _per_period(counts, rows), []
    for table in orders:
        own = table.rows
        if not (table.has("unit") or table.has("id")) and (own["conversions"] > 1).any():
            check_not_percentages(table, pl.concat([rows, own], how="diagonal"))
            # These are counts too, and may have totals or be running totals. Those checks go by exposures.
            own = _per_period([table], own.with_columns(exposures=_conversions))
        bought.append(own.filter(_conversions > 0))
    if not bought or not len(visits):
        return [visits]
    return [visits, _in_periods_of(visits, pl.concat(bought, how="diagonal"), counts[0].notes)]


def of_actions(rows: pl.DataFrame, exposed: pl.Expr, batch: int | None) -> pl.DataFrame:
    """Count the rows of a log, each in the period that it falls in."""
    length = batch or usual_batch(rows["time"])
    counts = {"exposures": exposed.cast(pl.Float64), "conversions": (~exposed).cast(pl.Float64)}
    return summed(
        rows.with_columns(
            **counts, goal=pl.when(~exposed).then("goal"), time=pl.col("time") // length * length
        )
    )


def without_blanks(table: InputTable, rows: pl.DataFrame, outcome: str = "conversions") -> pl.DataFrame:
    """A row with counts and a blank is never dropped unasked, since that would favour some arm."""
    notes, counts = table.notes, [role for role in ("exposures", "conversions") if role in rows]
    idle = pl.all_horizontal(pl.col(counts).fill_null(0) == 0)
    rows = notes.leave_out(rows, idle & _exposures.is_null(), "a count is missing").filter(~idle)
    rows = without_totals(rows, notes)
    for role in ("arm", "time", *counts):
        blank = pl.col("arm") == "" if role == "arm" else pl.col(role).is_null()
        if not len(found := rows.filter(blank)):
            continue
        if table.options.blank == "skip":
            rows = notes.leave_out(rows, blank, f"the {role} cell is blank")
        elif table.options.blank == "zero" and role == "conversions":
            rows = rows.with_columns(_conversions.fill_null(0))
        else:
            raise blank_cells(table, outcome if role == "conversions" else role, found)
    return rows


def blank_cells(table: InputTable, role: str, rows: pl.DataFrame) -> InvalidInput:
    advice = (
        "Fill them in" if role in ("arm", "time", "exposures") else "Give --blank zero if that means none"
    )
    blanks = f"{table.header(role)!r} is blank in {counted(len(rows), 'row')}"
    return InvalidInput(
        f"{table.notes.place(rows['row'][0])}: {blanks}. "
        f"{advice}, or --blank skip if it is unknown and those rows are to be left out"
    )


def _per_period(tables: Sequence[InputTable], rows: pl.DataFrame) -> pl.DataFrame:
    notes = tables[0].notes
    rows = summed(without_impossible(without_double_counts(tables, rows), notes))
    if tables[0].options.cumulative:
        return _differenced(rows, notes)
    if tables[0].options.cumulative is None:
        _check_not_running_totals(tables[0], rows)
    return rows


def _check_not_running_totals(table: InputTable, rows: pl.DataFrame) -> None:
    def mostly_rise_by(least: pl.Expr | int) -> bool:
        rises = (_exposures.diff() > least) & (_conversions.diff() >= 0)
        steps = rows.select(rises.over(_SERIES)).to_series().drop_nulls()
        return len(steps) >= 4 and steps.sum() >= 0.9 * len(steps)

    # Traffic also rises for a while, so the fewer the periods, the steeper must each step be.
    if mostly_rise_by(pl.max_horizontal(2 * _exposures.first(), _exposures.shift()) / (pl.len() - 1) ** 2):
        raise InvalidInput(
            f"{table}: the counts keep rising, so they may be running totals. If they are, give "
            "--cumulative; if each row counts its own period, give --no-cumulative"
        )
    if mostly_rise_by(0):
        table.note(
            "the counts keep rising, but too gently for running totals. If they are, add --cumulative."
        )


def _in_periods_of(visits: pl.DataFrame, orders: pl.DataFrame, notes: ReadingNotes) -> pl.DataFrame:
    """Count orders in the visits' periods. A unit converts once a period, with all its orders' value."""
    known, named = set(visits["arm"]), set(orders["arm"])
    if named - known and known - named:
        raise InvalidInput(
            f"the exposures have the arms {listed(sorted(known))}, but the conversions have "
            f"{listed(sorted(named))}; spell them alike"
        )
    orders = notes.leave_out(orders, ~pl.col("arm").is_in(known), "its arm has no exposures")
    starts = visits["time"].unique().sort()
    length = min(starts.diff()[1:], default=usual_batch(starts))
    # Months differ in length.
    length = 31 * DAY if 28 * DAY <= length <= 31 * DAY else length
    periods = starts.to_frame().with_columns(start="time")
    orders = orders.sort("time").join_asof(periods, on="time", tolerance=length - 1)
    orders = notes.leave_out(orders, pl.col("start").is_null(), "no period of the exposures holds it")
    orders = orders.with_columns(time="start", exposures=0.0)
    if "unit" not in orders:
        return orders
    value = pl.col("value").sum() if "value" in orders else pl.lit(None, pl.Float64)
    return (
        orders.group_by(*PERIOD, "unit")
        .agg(pl.col("row").min(), pl.col("fields").first(), value_sum=value)
        .with_columns(exposures=0.0, conversions=1.0, value_sum_squares=pl.col("value_sum") ** 2)
    )


def without_impossible(rows: pl.DataFrame, notes: ReadingNotes, when: str = "") -> pl.DataFrame:
    for where, cause in (
        ((_exposures < 0) | (_conversions < 0), "a count is negative"),
        (_conversions > _exposures, "more conversions than exposures"),
        (_exposures > MAX_COUNT, f"a count is over the limit of {MAX_COUNT:,}"),
    ):
        rows = notes.leave_out(rows, where, f"impossible{when}: {cause}")
    return rows


def summed(rows: pl.DataFrame, series: Sequence[str] = _SERIES) -> pl.DataFrame:
    """A sum of values is unknown if that of any row with conversions is."""
    values = [name for name in SUMS[2:] if name in rows]
    sums = [
        pl.when(~(pl.col(name).is_null() & (_conversions > 0)).any()).then(pl.col(name).sum()).alias(name)
        for name in values
    ]
    totals = pl.col("row").min(), _exposures.sum(), _conversions.sum(), *sums
    return rows.group_by(*series, "time").agg(totals).sort(*series, "time")


def _differenced(rows: pl.DataFrame, notes: ReadingNotes) -> pl.DataFrame:
    period = pl.col("time").rank("dense").over("experiment").cast(pl.Int64)
    gaps = rows.with_columns(period=period).filter(pl.col("period").diff().over(_SERIES) > 1)
    if len(gaps):
        notes.add(
            f"In {counted(len(gaps), 'row')} an arm returns after a period without a total, so its counts "
            f"there cover the gap too (the first is {notes.place(gaps['row'][0])})."
        )
    sums = pl.col(name for name in SUMS if name in rows)
    rows = rows.with_columns((sums - sums.shift(1, fill_value=0)).over(_SERIES))
    return without_impossible(rows, notes, " once differenced")
