"""Stops where a column may not hold what its header says: percentages for counts, or orders for buyers.

A header with one meaning is believed unless the values belie it. One with two needs values that settle it.
"""

import re
from collections import Counter
from collections.abc import Sequence
from shlex import quote

import polars as pl

from orts_worker.messages.errors import InvalidInput
from orts_worker.messages.phrases import listed
from orts_worker.offline.reading.cells import read_numbers
from orts_worker.offline.reading.headers import RATE, goal_word, plain, recognise
from orts_worker.offline.reading.table import InputTable, as_text

# Headers that people put over a count and over a rate alike, unless that of the exposures is alike.
_COUNT_OR_RATE = re.compile(r"conver(t|ted|sion)|success|outcome|reward|clicked|purchased")
_SAME_FORM = ("exposure", "impression", "exposed", "sent")
# Percent as a unit, unlike that in "20% off" or "95 percent confidence".
_PERCENT = re.compile(r"(?i)(?<!\d)(?<!\d[\s-])(%|\b(per ?cent(ages?)?|pct)\b)(?!\s*\d)")
# From here on, a title speaks of another percentage. The last is an escape in a URL.
_OTHER_PERCENT = re.compile(
    r"(?i)((\band|&) rates?\b|\b((up)?lift|change|difference)s?\W+(in )?(%|per ?cent)"
    r"|(%|per ?cent(age)?)[\s-]*(off|discount|holdout|(up)?lift|change|difference|of traffic)\b"
    r"|%[0-9a-f]{2}).*"
)
# The other words of a title that gives the unit of a whole table.
_FILLER = re.compile(r"(?i)\b(all|the|figures|values|numbers|results|units?|are|shown|given|in|as)\b|\W")
# Bounds on the log of the odds that the values give for percentages.
_SURELY_COUNTS, _LIKELY_COUNTS, _HARDLY_COUNTS = -4, -1.5, 4.5
# By what share of itself a true rate differs among periods, and among arms or segments.
_DRIFT, _DIFFERENCE = 0.15, 0.4
# Hardly any site converts a lower percentage of its visitors.
_LOWEST_PERCENTAGE = 0.1
# Few convert a higher one, so larger numbers under a word for people, such as `converted`, are people.
_HIGH_PERCENTAGE = 15
_ORDER = r"(?i)order|transaction|invoice"
_NO_PERSON = re.compile(_ORDER + r"|product|item|sku|line|store|qty|quantity|price|total")
# The tiers of headers after this one name devices, sessions and the like.
_PEOPLE_TIER = 1
_MANY_IDS = 10
_exposures, _conversions = pl.col("exposures"), pl.col("conversions")


def check_not_percentages(table: InputTable, rows: pl.DataFrame, role: str = "conversions") -> None:
    """`rows` hold one of the table's columns as `conversions`, and the exposures of the same periods."""
    if "conversions" in table.named or table.has("value_sum"):
        return
    if sign := _sign_of_percentages(table, rows, role):
        raise InvalidInput(
            f"{table}: {table.header(role)!r} may be a percentage, since {sign}. Export the number of "
            f"conversions or name its column; if it is a count, give {table.flags('conversions')}"
        )


def _sign_of_percentages(table: InputTable, rows: pl.DataFrame, role: str) -> str | None:
    header, over = table.header(role), plain(table.header("exposures")) if table.has("exposures") else ""
    has_rate = any(re.search(r"(?i)conv|cvr", each) for each in filter(RATE.search, table.headers))
    either = _COUNT_OR_RATE.fullmatch(plain(header)) and "#" not in header and over not in _SAME_FORM
    if (rows["conversions"] > 100).any():
        grouped = not table.sample_of(role).str.contains(r"^[1-9]\d\d+(\.0)?$").any()
        doubtful = either and grouped and plain(header) == "conversion" and not has_rate
        return "its thousands separator could be a decimal mark" if doubtful else None
    stated = _stated_percentages(table, header, rows["conversions"], has_rate)
    periods = rows.group_by("experiment", "arm", "time").agg(_exposures.sum(), _conversions.sum())
    periods, rows = periods.filter(_exposures > 0), rows.filter(_exposures > 0)
    if not periods["conversions"].sum() or (periods["exposures"] == 100).all():
        return None
    if stated and "count" not in _witnesses(table, rows):
        return stated
    odds = _odds_of_percentages(periods, rows)
    if odds < _SURELY_COUNTS or "count" in (witnesses := _witnesses(table, rows)):
        return None
    if witnesses:
        return f"{witnesses['percentage']!r} agrees with that"
    if odds > _HARDLY_COUNTS and rows["exposures"].n_unique() > 1:
        return "it stays level while the exposures change"
    rate = periods.select(100 * _conversions.sum() / _exposures.sum()).item()
    too_few = rate < _LOWEST_PERCENTAGE and odds > _LIKELY_COUNTS and "impr" not in over
    if too_few and (either or plain(header) in ("conversions", "successes")):
        return f"as a count it would mean that only {rate:.2g}% convert"
    if plain(header).endswith("ed") and rows.select(_conversions.mean()).item() > _HIGH_PERCENTAGE:
        return None
    # No whole number of 40 visitors is 4% of them.
    nearest = 100 * (_conversions * _exposures / 100).round() / _exposures
    if either and not has_rate and rows.select(((nearest - _conversions).abs() <= 0.5).all()).item():
        return "that word often means the rate, and the values would fit both"
    return None


def _stated_percentages(table: InputTable, header: str, values: pl.Series, has_rate: bool) -> str | None:
    """Where the file itself says so, outside the header."""
    for title in table.titles:
        if not _PERCENT.search(_OTHER_PERCENT.sub("", title)):
            continue
        # Such a title may speak of another column.
        of_column = plain(header).removesuffix("s") in plain(title) and not has_rate
        of_table = not _FILLER.sub("", _PERCENT.sub("", title)) and not table.unused()
        if of_column or of_table:
            return f"{title[:80]!r} stands above the header"
    for sheet, shown in table.file.percentages.items():
        # A long column of other percentages has the same numbers, but not as often.
        if shown and table.sheet in (None, sheet) and Counter(filter(None, values)) <= shown:
            return "the sheet shows its numbers with a % sign"
    return None


def _odds_of_percentages(periods: pl.DataFrame, rows: pl.DataFrame) -> float:
    """The log of how much likelier the values are as percentages than as counts.

    A count grows with its exposures, and varies by about its square root. A percentage does neither.
    """

    def by_group(frame: pl.DataFrame, spread: float, *group: str) -> pl.Series:
        count, level = _exposures * _conversions.sum() / _exposures.sum(), _conversions.mean()
        # A percentage varies too: it is rounded, and comes from a count.
        readings = (count, count), (level, 1 / 12 + 100 * level / _exposures)
        misfits = []
        for mean, noise in readings:
            variance = noise + (spread * mean) ** 2
            # Fitting the mean has used up one row.
            misfits.append((_conversions - mean) ** 2 / variance + variance.log() * (1 - 1 / pl.len()))
        odds = pl.when(level > 0).then((misfits[0] - misfits[1]).sum() / 2).otherwise(0.0)
        return frame.group_by(group).agg(odds=odds)["odds"]

    # Of several periods, the busiest prove nothing alone: they may be days of bots.
    times = periods.group_by("time").agg(_exposures.mean()).sort("exposures", "time")
    quiet = times.head(-1).filter(_exposures <= 3 * _exposures.median())["time"]
    usual = periods.filter(pl.col("time").is_in(quiet.implode())) if len(times) > 3 else periods
    over_time = min(by_group(each, _DRIFT, "experiment", "arm").sum() for each in (periods, usual))
    # Arms and segments differ alike in every period, so that counts only once.
    within = by_group(rows, _DIFFERENCE, "experiment", "goal", "time")
    return float(over_time) + float(within.sum()) / len(within)


def _witnesses(table: InputTable, rows: pl.DataFrame) -> dict[str, str]:
    """The headers that show the conversions to be a "count" or a "percentage", as one of failures does."""
    rows = rows.join(as_text(table.whole(table.unused())), on="row")
    exposures, conversions, found = rows["exposures"], rows["conversions"], {}
    for at in table.unused() if len(rows) else ():
        header, cells = table.headers[at], rows[str(at)].str.strip_suffix("%")
        other = read_numbers(cells, whole=False, separator=None)[0].fill_null(-1)
        if RATE.search(header):
            rate = 100 * conversions / exposures
            if _rounds_to(rate, other) or _rounds_to(rate, 100 * other):
                found["count"] = header
        elif (other + conversions == exposures).all():
            found["count"] = header
        elif conversions.min() and (other != conversions).any():
            percentage = 100 * other / exposures if goal_word(header) or recognise(header) else 100 - other
            if _rounds_to(percentage, conversions):
                found["percentage"] = header
    return found


def _rounds_to(exact: pl.Series, rounded: pl.Series) -> bool:
    return ((exact - rounded).abs() <= 0.5).all()


def check_not_totals(table: InputTable) -> None:
    """Any outcome above 0 is a conversion, so totals or rates would make every row convert."""
    outcomes = table.rows["conversions"]
    if (binary := outcomes.is_in([0.0, 1.0])).all():
        return
    if not table.has("unit"):
        row, outcome = table.rows.filter(~binary).select("row", "conversions").row(0)
        raise InvalidInput(
            f"{table.notes.place(row)}: one impression cannot have {outcome:g} conversions; "
            "name the column of exposures or of units, as in --column exposures=HEADER"
        )
    if len(outcomes) > 1 and "conversions" not in table.named and (not binary.any() or (outcomes <= 1).all()):
        raise InvalidInput(
            f"{table}: {table.header('conversions')!r} has totals or fractions, hardly one unit's "
            "outcome. If the rows are counts, name their exposures with --column exposures=HEADER; "
            "if it is an amount, name it with --column value=HEADER and give --reward value"
        )


def check_same_ids(tables: Sequence[InputTable]) -> None:
    """Files are never joined on a header that only looks like a unit's, such as `id` or `session_id`."""
    with_units = [table for table in tables if table.has("unit")]
    of_orders = list(filter(_seems_of_orders, with_units))
    if len(with_units) < 2 or not of_orders or not any(table.has("arm") for table in tables):
        return
    differ = len({plain(table.header("unit")) for table in with_units}) > 1
    for table in with_units:
        others, usual = [table.headers[at] for at in table.unused()], recognise(table.header("unit"))
        has_ids = any(re.search(r"(?i)id$|user|visitor|customer|buyer|member", each) for each in others)
        if plain(table.header("unit")) != "id":
            doubtful = differ and "unit" not in table.named and bool(usual and usual.tier > _PEOPLE_TIER)
        elif "unit" in table.named:
            # A flag that names no file may have been meant for another.
            singled_out = any(each.file and each.role == "unit" for each in table.given)
            doubtful = has_ids and table in of_orders and not singled_out
        else:
            doubtful = has_ids or (table in of_orders and bool(others or differ))
        if doubtful:
            rest = f" Otherwise name the one that is, among {listed(others, 30)}." * bool(others)
            raise InvalidInput(
                f"{table}: {table.header('unit')!r} may not be the same id as in the other files; in a file "
                "of orders, it is often the order's and not the buyer's. "
                f"If it is the same, give {_unit_flag(table)}.{rest}"
            )


def _seems_of_orders(table: InputTable) -> bool:
    return not table.has("arm") or bool(goal_word(table.stem) and not table.has("conversions"))


def check_log_units(table: InputTable) -> None:
    """In a log of exposures and conversions, some unit has both, unless its id is really the row's."""
    if _is_vague(table) and not table.has("other") and table.rows["unit"].is_unique().all():
        raise InvalidInput(
            f"{table}: {table.header('unit')!r} may be the row's id and not the unit's, since no two rows "
            f"share one. Name the unit with --column unit=HEADER, or if this is it, give {_unit_flag(table)}"
        )


def check_buyers(table: InputTable, exposed: pl.Series) -> None:
    """See that the unit of a table of conversions is the one that was `exposed`, and not the order."""
    if "unit" in table.named or not len(exposed) or not len(rows := table.rows):
        return
    # An order has one time for each goal, however many lines it has.
    vague = _is_vague(table) and rows.n_unique(["unit", "label", "time"]) == rows.n_unique(["unit", "label"])
    strangers = not exposed.is_in(rows["unit"].implode()).any()
    if not (vague or strangers):
        return

    def matches(cells: pl.Series) -> int:
        ids = table.options.as_ids(cells.drop_nulls().cast(pl.String))
        return exposed.filter(exposed.is_in(ids.implode())).n_unique()

    def doubt(sign: str, advice: str = "Export the buyer too") -> InvalidInput:
        return InvalidInput(
            f"{table}: {table.header('unit')!r} may be the order's id and not the buyer's, since {sign}. "
            f"{advice}, or if it is the buyer's, give {_unit_flag(table)}"
        )

    own, has_order_id = table.sample_of("unit"), False
    least = max(1, matches(own) // 2)
    for at in (at for at in table.unused() if not table.sample[:, at].equals(own)):
        other, cells = table.headers[at], table.sample[:, at]
        has_order_id |= bool(re.search(_ORDER, other) and re.search(r"(?i)id$|n(o|r|um)|#", other))
        if not _NO_PERSON.search(other) and matches(cells) >= max(least, cells.n_unique() // 10):
            raise doubt(f"{other!r} has ids of exposed units", f"Give {_unit_flag(table, other)}")
    if strangers and (vague or rows["unit"].n_unique() >= _MANY_IDS):
        raise doubt("no exposed unit has any of its ids", "Export the buyer, spelled alike (0042 is not 42)")
    if strangers or has_order_id:
        return
    # Only numbers can be those of exposed units by chance.
    at = table.columns["unit"][0]
    ids = as_text(table.whole([at])).select("row", id=pl.col(str(at)).cast(pl.Float64, strict=False))
    orders = rows.select("row", "time").join(ids, on="row", maintain_order="left").drop_nulls()
    orders = orders.cast({"id": pl.Int64}, strict=False).drop_nulls().unique("id", maintain_order=True)
    if not len(numbers := orders["id"].head(1_000)):
        return
    span = orders.select(pl.max("id") - pl.min("id")).item()
    if _MANY_IDS <= len(orders) > 0.8 * span and not 0.8 * exposed.n_unique() < len(orders):
        raise doubt("it runs through consecutive numbers")
    # Where the numbers next to them match a tenth as often, it shows nothing that they match themselves.
    nearby = (matches(numbers + step) + matches(numbers - step) for step in range(1, 6))
    if _rise_in_turn(orders) and sum(nearby) >= matches(numbers):
        raise doubt("its numbers rise in turn, as those of orders do, and would match some units by chance")


def _rise_in_turn(orders: pl.DataFrame) -> bool:
    """Whether hardly any `id` is below that of an earlier `time`, or with one time, the rows are in order."""
    ids = orders["id"]
    if orders["time"].n_unique() == 1:
        return ids.is_sorted() or ids.is_sorted(descending=True)
    ends = orders.group_by("time").agg(low=pl.min("id"), high=pl.max("id")).sort("time")
    return (ends["low"] < ends["high"].shift()).sum() * 20 < len(ends)


def _is_vague(table: InputTable) -> bool:
    return "unit" not in table.named and plain(table.header("unit")) in ("uid", "id")


def _unit_flag(table: InputTable, header: str = "") -> str:
    return "--column " + quote(f"{table.stem}:unit={header or table.header('unit')}")
