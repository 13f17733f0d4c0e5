"""How numbers, times and names are written. Rounding never makes a certainty, a zero or a minus zero."""

from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from heapq import nlargest

from orts_worker.counting.batch_tallies import MISSING_VALUE, POOLED_VALUE
from orts_worker.messages.intervals import Interval
from orts_worker.messages.phrases import counted
from orts_worker.messages.times import DAY, HOUR, MILLISECOND, MINUTE, SECOND, format_time

UNKNOWN = "–"

_MOST_NAMED = 6
_MOST_CAUSES = 3
_UNITS = (
    (30 * DAY, "month", 3),
    (7 * DAY, "week", 3),
    (DAY, "day", 2),
    (HOUR, "hour", 2),
    (MINUTE, "minute", 2),
    (SECOND, "second", 1),
)


def chance(probability: float | None) -> str:
    if probability is None:
        return UNKNOWN
    return ">99.9%" if probability > 0.999 else "<0.1%" if probability < 0.001 else f"{probability:.1%}"


def share(fraction: float) -> str:
    """Spell a share, which unlike a chance can be all or nothing."""
    return f"{fraction:.0%}" if fraction in (0, 1) else chance(fraction)


def rate(reward_per_exposure: float | None, reward: str) -> str:
    if reward_per_exposure is None:
        return UNKNOWN
    return _figures(reward_per_exposure) if reward == "value" else f"{_figures(100 * reward_per_exposure)}%"


def lift(change: float, digits: int = 1) -> str:
    if change >= 100:
        return ">+9,999%"
    return f"{change:+z,.{0 if abs(change) >= 1 else digits}%}"


def lift_range(interval: Interval) -> str:
    # Enough digits to tell the ends of a narrow interval apart.
    digits = 2 if interval.high - interval.low < 0.004 else 1
    return f"{lift(interval.low, digits)} to {lift(interval.high, digits)}"


def statistic(value: float | None) -> str:
    return UNKNOWN if value is None else f"{value:z.3g}"


def when(time: datetime) -> str:
    """Spell a time in UTC, for a sentence or a table."""
    time = time.astimezone(UTC) if time.tzinfo else time
    return f"{time.day} {time:%b %Y %H:%M:%S}".removesuffix(":00")


def moment(time: int) -> str:
    """Spell a time as a command takes it."""
    return format_time(time // SECOND * SECOND)


def about(duration: float) -> str:
    """A duration in microseconds, rounded to one unit."""
    for unit, name, least in _UNITS:
        if duration >= least * unit:
            return counted(round(duration / unit), name)
    return f"{duration / MILLISECOND:.0f} ms"


def quoted(name: str | None) -> str:
    return f"“{name}”"


def names(each: Sequence[str]) -> str:
    spelled = [quoted(name) for name in each[:_MOST_NAMED]]
    if len(each) > _MOST_NAMED:
        spelled.append(f"{len(each) - _MOST_NAMED:,} more")
    return " and ".join(filter(None, [", ".join(spelled[:-1]), *spelled[-1:]]))


def commonest(counts: Mapping[str, int]) -> str:
    more = f"; and {len(counts) - _MOST_CAUSES:,} more" if len(counts) > _MOST_CAUSES else ""
    most = nlargest(_MOST_CAUSES, counts, counts.__getitem__)
    return "; ".join(f"{what} ({counts[what]:,})" for what in most) + more


def segment_value(value: str) -> str:
    return {MISSING_VALUE: "(none)", POOLED_VALUE: "(other)"}.get(value, value)


def printable(text: str) -> str:
    """Names come from whoever can write to the event topics, and must not steer the terminal."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)


def _figures(number: float) -> str:
    """At least three significant figures, and no exponent."""
    exponent = int(f"{number:.2e}".partition("e")[2])
    return f"{number:,.{0 if exponent >= 3 or not number else max(2, 2 - exponent)}f}"
