"""Keeps rows of counts from being counted twice: totals, subtotals, and repeats of one arm and period."""

import re
from collections.abc import Sequence
from shlex import quote

import polars as pl

from orts_worker.messages.errors import InvalidInput
from orts_worker.messages.phrases import listed
from orts_worker.offline.notes import ReadingNotes
from orts_worker.offline.reading.cells import are_times
from orts_worker.offline.reading.headers import TOTAL, goal_word
from orts_worker.offline.reading.table import FIELD, InputTable, as_text

PERIOD = ("experiment", "arm", "goal", "time")
# Headers of what parts the units, so that the rows which differ in it add up.
_SEGMENT = re.compile(
    r"(?i)segment|device|platform|browser|country|region|city|market|lang|locale|channel|source|medium"
    r"|campaign|audience|gender|store|site|(?<![a-z])(os|ad|age|geo|page)(?![a-z])"
)
# Headers of what parts the goals or the experiments, whose rows never add up.
_NO_SEGMENT = re.compile(
    r"(?i)(?<![a-z])(step|stage|funnel|event|action|objective|measure|test|exp)(?![a-z])"
)
_exposures, _conversions = pl.col("exposures"), pl.col("conversions")


def without_totals(rows: pl.DataFrame, notes: ReadingNotes) -> pl.DataFrame:
    """Leave out the arms that are worked out from the others, as both their names and their counts show."""
    rows = notes.leave_out(rows, pl.col("arm").str.contains(TOTAL) | _is_total(), "a row of totals")
    if "conversions" not in rows:
        return rows
    suspect = pl.col("arm").str.contains(r"(?i)^(average|avg|mean|diff|difference|delta|(up)?lift|change)$")
    others = [(count, count.filter(~suspect)) for count in (_exposures, _conversions)]
    mean = pl.all_horizontal((count - rest.mean()).abs() < 1 for count, rest in others)
    difference = pl.all_horizontal(count.abs() == rest.max() - rest.min() for count, rest in others)
    derived = suspect & ((mean | difference) & ((~suspect).sum() > 1)).over("experiment", "goal", "time")
    return notes.leave_out(rows, derived, "the mean or the difference of the other arms")


def _is_total() -> pl.Expr:
    """An arm that is blank, or is called something like "all" or "green total", and has the sum of others."""
    suspect = pl.col("arm").str.contains(r"(?i)^$|^(all|both)\b|total|^(combined|pooled|summary)$")
    parts = _exposures.filter(~suspect).sum()
    # Beside one other arm, an equal count is just an even split.
    several = pl.col("arm").filter(~suspect).n_unique() > 1
    arm = pl.col("arm").str.replace(r"(?i)^(sub)?total\W+|\W+(sub)?total$", "")
    groups = (pl.lit(0),), ("time",), ("experiment",), ("experiment", "time"), ("experiment", arm)
    return suspect & pl.any_horizontal(
        (_exposures == parts.over(group)) & (several.over(group) | (arm != pl.col("arm")) | (arm == ""))
        for group in groups
    )


def without_double_counts(tables: Sequence[InputTable], rows: pl.DataFrame) -> pl.DataFrame:
    """Several rows for one arm and period add up only if they count different units."""
    options, notes, several = tables[0].options, tables[0].notes, pl.len().over(PERIOD) > 1
    rows = without_totals(rows, notes)
    if options.add_up or not len(shared := rows.filter(several)):
        return rows
    shared = shared.join(pl.concat(map(_other_columns, tables), how="diagonal"), on="row", how="left")
    varying = [name for name in shared.columns if name.startswith(" ") and _varies(shared, name)]
    subtotal = pl.col("row").is_in(_subtotals(shared, varying, notes).implode())
    if len(shared := shared.filter(~subtotal).filter(several)):
        _check_different_units(shared, varying, notes)
        if options.cumulative and not (_varies(shared, "fields") or any(map(_SEGMENT.search, varying))):
            raise InvalidInput(
                f"{notes.place(shared['row'][0])}: its arm and period have several running totals. If they "
                "were taken at different times, name those with --column time=HEADER; if they are of "
                "different units, give --sum"
            )
        differences = f" They differ in {listed([name[1:] for name in varying])}." * bool(varying)
        notes.add(f"Summed the rows that share an arm and a period.{differences}")
    return notes.leave_out(rows, subtotal, "a row of totals")


def _other_columns(table: InputTable) -> pl.DataFrame:
    """Each row's file, and its text that has no role. A space before each header keeps it apart from ours."""
    taken = {each[0] for role, each in table.columns.items() if role != "type" and not role.startswith(FIELD)}
    others = {f" {header}": at for at, header in enumerate(table.headers) if at not in taken}
    cells = as_text(table.whole(list(others.values()))).unique("row")
    file = pl.lit(str(table.file.part_of or table.file.path))
    return cells.select("row", file=file, **{name: str(at) for name, at in others.items()})


def _varies(rows: pl.DataFrame, column: str) -> bool:
    return len(rows.filter(pl.col(column).n_unique().over(PERIOD) > 1)) > 0


def _subtotals(rows: pl.DataFrame, varying: Sequence[str], notes: ReadingNotes) -> pl.Series:
    """The rows that sum the others of their arm and period, as "All devices" does."""
    total = pl.any_horizontal(False, *(pl.col(name).str.contains(TOTAL + "|^all\\b") for name in varying))
    total &= (_exposures == _exposures.max()).over(PERIOD)
    # SQL's ROLLUP leaves a blank in place of the word.
    half = (pl.len() > 2) & pl.all_horizontal(
        count * 2 == count.sum() for count in (_exposures, _conversions)
    )
    for blank in (pl.col(name).is_null() for name in varying):
        total |= blank & (half.over(PERIOD) | ~blank).all()
    rows = rows.with_columns(total=total.fill_null(False)).filter(~pl.col("total").all().over(PERIOD))
    parts, whole = _exposures.filter(~pl.col("total")).sum(), _exposures.filter("total").max()
    if len(odd := rows.filter("total", (parts != whole).over(PERIOD))):
        raise InvalidInput(
            f"{notes.place(odd['row'][0])} looks like a total, but the other rows of its arm and period "
            "do not add up to it; keep either the totals or the parts"
        )
    return rows.filter("total")["row"]


def _check_different_units(rows: pl.DataFrame, varying: Sequence[str], notes: ReadingNotes) -> None:
    segments = any(_SEGMENT.search(name) or are_times(rows[name], yearless=True) for name in varying)
    # Two exports often both hold the day on which the first was made.
    repeats = _varies(rows, "file") or not _varies(rows, "exposures")
    goals = [
        name
        for name in varying
        if (_NO_SEGMENT.search(name) and not _SEGMENT.search(name) and not are_times(rows[name]))
        or len(set(map(goal_word, rows[name].drop_nulls().unique())) - {""}) > 1
    ]
    if not (goals or (repeats and not segments and not _varies(rows, "fields"))):
        return
    header = next((name[1:] for name in goals or varying if rows[name].str.contains(r"\p{L}{2}").any()), "")
    advice = f"If they are goals, give --column {quote(f'goal={header}')} and --goal NAME. " * bool(header)
    if re.search(r"(?i)test|exp", header):
        advice = f"If they are experiments, give --column {quote(f'experiment={header}')}. "
    raise InvalidInput(
        f"{notes.place(rows['row'][0])}: its arm and period have several rows, "
        f"which may count the same units again. {advice}If they are different units, give --sum"
    )
