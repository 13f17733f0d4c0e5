"""What a command can ask of a running experiment. Each action has the name of its command.

What each does is in `carrying_out`, apart, so that a command need not load the statistics.
"""

from collections.abc import Sequence
from datetime import datetime

from msgspec import Struct

from orts_worker.messages.errors import InvalidInput
from orts_worker.messages.phrases import listed
from orts_worker.messages.times import format_time, from_datetime

_LAST_TIME = from_datetime(datetime.max)


class Close(Struct, tag=True):
    """Close the open batches now."""


class Reset(Struct, tag=True):
    """Forget what was learnt about one arm, or with none about the whole experiment."""

    arm: str | None = None


class Disable(Struct, tag=True):
    """Give an arm no traffic."""

    arm: str


class Enable(Struct, tag=True):
    """Let a disabled or dropped arm have traffic again."""

    arm: str


class Exclude(Struct, frozen=True, tag=True):
    """Refit without the batches that start from `start` up to `end`, or without one arm in them."""

    start: int
    end: int
    arm: str | None = None

    def __post_init__(self) -> None:
        if self.end <= self.start:
            raise InvalidInput("--to must come after --from")
        if self.start < 0 or self.end > _LAST_TIME:
            raise InvalidInput("--from and --to must lie in the years from 1970 to 9999")

    def __str__(self) -> str:
        what = "the batches" if self.arm is None else f"{self.arm} in the batches"
        return f"{what} from {format_time(self.start)} to {format_time(self.end)}"


class Include(Struct, tag=True):
    """Take an exclusion back."""

    exclusion: Exclude


class Pause(Struct, tag=True):
    """Hold the shares where they are."""


class Resume(Struct, tag=True):
    """Undo `Pause` or `Conclude`."""


class Conclude(Struct, tag=True):
    """Give all the traffic to one arm."""

    winner: str


SteeringAction = Reset | Disable | Enable | Exclude | Include | Pause | Resume | Conclude
# `Close` alone is a matter of counting.
UserAction = Close | SteeringAction


def check_arm(key: str, arm: str, arms: Sequence[str]) -> None:
    """Refuse an action on an arm that the experiment does not declare."""
    if arm not in arms:
        raise InvalidInput(f"{key} has no arm {arm!r}; it has {listed(arms, 20, str)}")
