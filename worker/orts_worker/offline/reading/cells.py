"""Reads times and numbers as programs and people write them. Times are microseconds since the Unix epoch."""

import re
from contextlib import suppress
from datetime import datetime

import polars as pl

from orts_worker.messages.formats import parse_times
from orts_worker.messages.times import DAY, EARLIEST, HOUR, MINUTE, SECOND, Dating, from_datetime

_MAX_PERIOD = 100_000
_YEAR_10000 = from_datetime(datetime.max)
_SPREADSHEET_ORIGIN = from_datetime(datetime(1899, 12, 30))
_SPREADSHEET_DAYS = (36_526, 73_050)
_RFC_3339 = re.compile(r"\d{4}-\d\d-\d\d([T ])\d\d:\d\d:\d\d(?:\.\d+)?(Z| UTC|([+-]\d\d):?(\d\d)?|)")
_DATE_AND_CLOCK = (
    r"(?i)^(?<date>.+?)(?:[T ,]+(?<hour>[01]?[0-9]|2[0-3]):(?<minute>[0-5][0-9])"
    r"(?::(?<second>[0-5][0-9](?:[.,][0-9]+)?))? ?(?<half>[ap]m)? ?(?:Z|UTC|GMT)? ?"
    r"(?:(?<sign>[+-])(?<zone_hour>[01][0-9]):?(?<zone_minute>[0-5][0-9])?)?)?$"
)
_NUMERIC_DATE = re.compile(r"([0-9]{1,2})([./-])([0-9]{1,2})\2([0-9]{4}|[0-9]{2})")
_DATE_FORMATS = (
    "%Y %m %d",
    "%Y %m",
    "%d %b %Y",
    "%d %B %Y",
    "%b %d %Y",
    "%B %d %Y",
    "%d %b %y",
    "%b %Y",
    "%B %Y",
)
_MONTH = r"\b(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\b"
_PERIOD = r"(?i)^(?:(?:period|day|week|month|batch|hour|[pdw])[ _-]?)?([0-9]{1,8}(?:\.[0-9]+)?)$"
_YES_NO = dict.fromkeys(("true", "yes", "y", "t"), "1") | dict.fromkeys(("false", "no", "n", "f"), "0")
NOTHING = ("", "na", "n/a", "nan", "nat", "null", "none", "\\n", "-")
_DECORATION = r"[$€£¥]"
_SPACED_GROUPS = r"^-?[1-9][0-9]{0,2}([\s'’][0-9]{3})+([.,][0-9]+)?$"


def quick_times(cells: pl.Series) -> pl.Expr:
    """Read the cells that are written as a program wrote the first. The rest are null, for `read_times`."""
    cell = pl.col(cells.name)
    if isinstance(cells.dtype, pl.Datetime | pl.Date):
        return cell.dt.epoch("us")
    if cells.dtype.is_numeric():
        return _unix(cells)
    first = str(cells.drop_nulls().first())
    if first.isdigit():
        return _unix(cells.cast(pl.Int64, strict=False))
    if not (shape := _RFC_3339.fullmatch(first)):
        return pl.lit(None, pl.Int64)
    between, zone, hours, minutes = shape.groups()
    offset = int(hours) * HOUR + int(hours[0] + (minutes or "0")) * MINUTE if hours else 0
    # Many rows share a minute and polars parses each one once, which is three times faster than whole cells.
    minute = cell.str.head(17).str.to_datetime(f"%Y-%m-%d{between}%H:%M:", time_unit="us", strict=False)
    second = cell.str.slice(17).str.strip_suffix(zone).cast(pl.Float64, strict=False)
    sound = pl.field("second").is_between(0, 60, closed="left")
    time = pl.when(sound).then(pl.field("minute") + _micros(pl.field("second")) - offset)
    # As fields, the parts are parsed once however often they are used.
    parsed = (
        pl.struct(minute=minute.dt.epoch("us"), second=second).struct.with_fields(time=time).struct["time"]
    )
    return pl.when(cell.str.ends_with(zone)).then(parsed) if offset else parsed


def read_times(cells: pl.Series, *, dates: bool, day_first: bool | None) -> tuple[pl.Series, Dating, str]:
    """The times, with null for an unreadable cell; their kind; and what is wrong with the unreadable.

    `dates` says that the column is known to hold dates, so that a small number is not a period.
    """
    distinct = cells.unique()
    cell = pl.col("cell")
    text = distinct.str.strip_chars().to_frame("cell")
    numbers = text.select(cell.str.extract(_PERIOD).cast(pl.Float64)).to_series()
    periods = numbers <= _MAX_PERIOD
    serials = numbers.drop_nulls().is_between(*_SPREADSHEET_DAYS).all()
    mostly_periods = cells.is_in(distinct.filter(periods).implode()).sum() * 2 > cells.count()
    if mostly_periods and not dates and not serials:
        times = (numbers.set(~periods.fill_null(False), None) * DAY).round().cast(pl.Int64) + EARLIEST
        return cells.replace_strict(distinct, times), "numbered", "is not a numbered period like the others"

    parts = text.with_columns(cell.str.extract_groups(_DATE_AND_CLOCK).struct.unnest())
    days, fault = _read_dates(parts["date"].drop_nulls().unique().to_list(), day_first)
    number = cell.cast(pl.Float64, strict=False)
    serial = (number * 86_400).round().cast(pl.Int64, strict=False) * SECOND + _SPREADSHEET_ORIGIN
    times = parts.select(
        pl.coalesce(
            pl.col("date").replace_strict(days, default=None, return_dtype=pl.Int64) + _clock(),
            pl.when(number.is_between(*_SPREADSHEET_DAYS)).then(serial),
            _unix(text["cell"].cast(pl.Int64, strict=False)),
            _unix(text["cell"].cast(pl.Float64, strict=False)),
        )
    ).to_series()
    return cells.replace_strict(distinct, times), "dated", fault


def are_times(cells: pl.Series, *, numbers: bool = False, yearless: bool = False) -> bool:
    """Whether a sample of a column's text looks like dates. With `numbers`, Unix times pass too."""
    looks = [r"^\d{4}[-/]\d\d?[-/]\d", r"^\d\d?[./-]\d\d?[./-]\d\d", rf"(?i){_MONTH}.*\b\d{{4}}\b"]
    looks += [rf"(?i){_MONTH}", r"^\d\d?[/:]\d\d?"] * yearless
    looks += [r"^1\d{9}(\d{3}){0,3}(\.\d+)?$"] * numbers
    filled = cells.filter(cells.str.contains("[0-9]"))
    return len(filled) > 0 and filled.str.contains("|".join(f"(?:{look})" for look in looks)).all()


def _micros(seconds: pl.Expr) -> pl.Expr:
    # Finer digits are cut, as the worker cuts them. The nudge undoes binary rounding.
    return (seconds * SECOND + 1e-4).cast(pl.Int64, strict=False)


def _unix(numbers: pl.Series) -> pl.Expr:
    """A number too small to be a Unix time from 2000 on is something else."""
    kind = pl.Float64 if numbers.dtype.is_float() else pl.Int64
    times = pl.lit(pl.Series(parse_times(numbers.cast(kind, strict=False).fill_null(-1).to_numpy())))
    return pl.when(times.is_between(EARLIEST, _YEAR_10000)).then(times)


def _clock() -> pl.Expr:
    def part(name: str) -> pl.Expr:
        return pl.col(name).cast(pl.Int64).fill_null(0)

    half = pl.col("half").str.to_lowercase()
    hour = pl.when(half.is_null()).then(part("hour")).otherwise(part("hour") % 12 + 12 * (half == "pm"))
    second = _micros(pl.col("second").str.replace(",", ".").cast(pl.Float64)).fill_null(0)
    zone = part("zone_hour") * HOUR + part("zone_minute") * MINUTE
    return (
        hour * HOUR
        + part("minute") * MINUTE
        + second
        + pl.when(pl.col("sign") == "-").then(zone).otherwise(-zone)
    )


def _read_dates(texts: list[str], day_first: bool | None) -> tuple[dict[str, int], str]:
    numeric = {text: found for text in texts if (found := _NUMERIC_DATE.fullmatch(text))}
    days = {text: day for text in texts if text not in numeric and (day := _spelled_date(text)) is not None}
    if day_first is None:
        day_first = _day_comes_first(list(numeric.values()))
    if day_first is None:
        return days, "could have the day or the month first (say which with --day-first or --month-first)"
    for text, found in numeric.items():
        first, second, year = int(found[1]), int(found[3]), int(found[4])
        day, month = (first, second) if day_first else (second, first)
        with suppress(ValueError):
            days[text] = from_datetime(datetime(year if year > 99 else 2000 + year, month, day))
    return days, "is not a time like 2027-01-04T10:02:11Z"


def _day_comes_first(dates: list[re.Match[str]]) -> bool | None:
    first, second = (any(int(date[at]) > 12 for date in dates) for at in (1, 3))
    if first != second:
        return first
    # Nobody puts the month first between dots.
    return True if all(date[2] == "." or int(date[1]) == int(date[3]) for date in dates) else None


def _spelled_date(text: str) -> int | None:
    if text.isdigit() and len(text) != 8:
        return None
    with suppress(ValueError):
        return from_datetime(datetime.fromisoformat(text))
    words = re.sub(r"[-/., ]+", " ", re.sub(r"^[A-Za-z]+, ", "", text))
    for spelling in _DATE_FORMATS:
        with suppress(ValueError):
            return from_datetime(datetime.strptime(words, spelling))
    return None


def _grammar(decimal: str, thousands: str) -> str:
    fraction = f"([{decimal}][0-9]*)?"
    grouped = f"[1-9][0-9]{{0,2}}([{thousands}][0-9]{{3}})+{fraction}"
    # Nobody groups thousands before an exponent, so 1.207e3 is clear.
    return f"^[+-]?({grouped}|([0-9]+{fraction}|[{decimal}][0-9]+)(e[+-]?[0-9]+)?)$"


def read_numbers(cells: pl.Series, *, whole: bool, separator: str | None) -> tuple[pl.Series, str]:
    """The numbers, null where empty and NaN where unreadable, and what is wrong with the unreadable.

    One column has one decimal mark, so its clear cells decide the others.
    """
    if cells.dtype != pl.String:
        return cells.cast(pl.Float64).fill_nan(None), "is not a number"
    distinct = cells.drop_nulls().unique()
    if distinct.is_empty():
        return cells.cast(pl.Float64), ""
    text = _bare(distinct)
    marks = _decimal_mark(text, whole, separator)
    if marks is None:
        clear = ~text.str.contains("[.,]")
        numbers = text.cast(pl.Float64, strict=False).set(~clear, None)
        fault = "could have a thousands separator or a decimal mark (write it without separators)"
    else:
        digits = text.str.replace_all(marks[1], "", literal=True).str.replace(",", ".", literal=True)
        numbers = digits.cast(pl.Float64, strict=False).set(~text.str.contains(_grammar(*marks)), None)
        fault = "is not a number"
    numbers = numbers.fill_null(float("nan")).set(text.is_in(NOTHING), None)
    return cells.replace_strict(distinct, numbers, default=None, return_dtype=pl.Float64), fault


def _bare(cells: pl.Series) -> pl.Series:
    text = cells.str.replace_all(_DECORATION, "").str.strip_chars().str.to_lowercase().replace(_YES_NO)
    return text.str.replace_all(r"[\s'’]", "").zip_with(text.str.contains(_SPACED_GROUPS), text)


def _decimal_mark(text: pl.Series, whole: bool, separator: str | None) -> tuple[str, str] | None:
    """The decimal mark and the thousands separator, or None if the column could be read either way."""
    point, comma = (".", ","), (",", ".")
    by_point, by_comma = text.str.contains(_grammar(*point)), text.str.contains(_grammar(*comma))
    only_point, only_comma = (by_point & ~by_comma).sum(), (by_comma & ~by_point).sum()
    doubtful = text.filter(by_point & by_comma & text.str.contains("[.,]"))
    if only_point or only_comma or doubtful.is_empty():
        return comma if only_comma > only_point else point
    dotted = doubtful.str.contains(".", literal=True)
    if dotted.any() and not dotted.all():
        return None
    if not whole:
        # Semicolons part the cells where the comma is the decimal mark.
        return None if separator == ";" else point
    if not dotted.any():
        return point
    # A count has no fraction, so 1.234 is thousands, in the kind of file that writes them so.
    usual = separator in (";", "\t") and not text.str.contains("^[0-9]{4,}$").any()
    return comma if usual else None
