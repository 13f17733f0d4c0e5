"""What a person can tell a running experiment to do."""

from typing import Literal

from msgspec import Struct


class Close(Struct, tag=True):
    pass


class Reset(Struct, tag=True):
    arm: str | None = None


class Switch(Struct, tag=True):
    arm: str
    on: bool


class Exclude(Struct, frozen=True, tag=True):
    start: int
    end: int
    arm: str | None = None


class Include(Struct, tag=True):
    """Take an exclusion back."""

    exclusion: Exclude


class Steer(Struct, tag=True):
    verb: Literal["pause", "resume"]


class Conclude(Struct, tag=True):
    winner: str


Order = Close | Reset | Switch | Exclude | Include | Steer | Conclude
