"""Times and durations. Inside the worker both are whole microseconds, and times count from the Unix epoch."""

import re
from datetime import UTC, datetime, timedelta
from functools import lru_cache
from typing import Literal

from orts_worker.messages.errors import InvalidInput

MILLISECOND = 1_000
SECOND = 1_000 * MILLISECOND
MINUTE = 60 * SECOND
HOUR = 60 * MINUTE
DAY = 24 * HOUR

# No event is from before 2000. A file's numbered periods are laid out as days from then, and a file with no
# times is placed there.
EARLIEST = 946_684_800 * SECOND
# Nor is one from 3000 on. Databases write "never" as 9999-12-31, where no batch could end.
END_OF_TIME = 32_503_680_000 * SECOND
# How the rows of a file are placed in time.
Dating = Literal["dated", "numbered", "none"]

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MICROSECOND = timedelta(microseconds=1)
_UNITS = {"w": 7 * DAY, "d": DAY, "h": HOUR, "m": MINUTE, "s": SECOND, "ms": MILLISECOND}
_TERM = r"(\d{1,12}(?:\.\d{1,6})?) ?(ms|[smhdw]) ?"
_LONGEST = 36_500 * DAY


def to_datetime(time: int) -> datetime:
    return _EPOCH + timedelta(microseconds=time)


def from_datetime(moment: datetime) -> int:
    """Return a moment's time. A moment with no zone is in UTC."""
    return ((moment if moment.tzinfo else moment.replace(tzinfo=UTC)) - _EPOCH) // _MICROSECOND


def format_time(time: int) -> str:
    return to_datetime(time).isoformat().replace("+00:00", "Z")


# Thousands of experiments spell the same few durations, and each command reads them all.
@lru_cache(1024)
def parse_duration(text: str) -> int:
    """Read `90s`, `1.5h` or `1h30m`."""
    if text == "0":
        return 0
    # A capital M could be a month.
    spelled = text if "M" in text else text.lower()
    if not re.fullmatch(f"(?:{_TERM})+", spelled):
        raise InvalidInput(f"{text!r} is not a duration; write it like 30s, 5m, 1h or 7d")
    duration = sum(round(float(number) * _UNITS[unit]) for number, unit in re.findall(_TERM, spelled))
    if duration > _LONGEST:
        raise InvalidInput(f"{text!r} is longer than the limit of 100 years")
    return duration


def format_duration(duration: int) -> str:
    """Spell a duration in the largest unit that divides it."""
    if duration == 0:
        return "0s"
    for unit in ("d", "h", "m", "s"):
        if duration % _UNITS[unit] == 0:
            return f"{duration // _UNITS[unit]}{unit}"
    return f"{duration // MILLISECOND}ms"
