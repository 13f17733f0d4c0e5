"""What the doctor says."""

from typing import Literal, NamedTuple

from orts_worker.messages.times import DAY, HOUR, MILLISECOND, MINUTE, SECOND, format_time


class Finding(NamedTuple):
    """A `note` explains, a `warning` costs something, and a `problem` keeps the deployment from working."""

    level: Literal["ok", "note", "warning", "problem"]
    text: str


def about(duration: float) -> str:
    for unit, name in ((DAY, "d"), (HOUR, "h"), (MINUTE, "m"), (SECOND, "s")):
        if duration >= (unit if unit == SECOND else 2 * unit):
            return f"{duration / unit:.0f}{name}"
    return f"{duration / MILLISECOND:.0f}ms"


def moment(time: int) -> str:
    return format_time(time // SECOND * SECOND)
