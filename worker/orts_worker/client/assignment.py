"""Weighted rendezvous hashing, as specified in schemas/assign.md.

Every arm draws an exponential waiting time for the unit, at a rate equal to its share, and the shortest wins.
The draws never change, so a unit moves only to an arm that has gained on its own.
"""

from collections.abc import Mapping, Sequence
from hashlib import sha256
from math import inf, isfinite, log
from numbers import Integral
from struct import Struct
from uuid import UUID

from orts_worker.messages.errors import InvalidInput
from orts_worker.messages.limits import CONTROL_CHARACTER, MAX_NAME_LENGTH
from orts_worker.messages.segments import SegmentShares

Unit = str | int | UUID
Attributes = Mapping[str, object]

_first_word = Struct(">I").unpack_from


def assign(experiment: str, unit: Unit, shares: Mapping[str, float]) -> str:
    """The unit's arm. The shares need not sum to 1, and their order does not matter."""
    if type(unit) is not str or not unit:
        unit = unit_text(unit)
    chosen = None
    best = -inf
    for arm, share in shares.items():
        if share > 0.0:
            (word,) = _first_word(sha256(f"{experiment}\n{unit}\n{arm}".encode()).digest())
            score = log((word + 0.5) / 4294967296.0) / share
            if chosen is None or score > best or (score == best and arm < chosen):
                chosen, best = arm, score
        elif share != 0:
            raise InvalidInput(f"the share of {arm!r} is {share}; it must be 0 or more")
    if chosen is None:
        raise InvalidInput(f"no arm of {experiment!r} has a share above 0")
    return chosen


def unit_text(unit: Unit) -> str:
    """Spell a unit's id. A missing one is refused, or all who lack an id would be the unit "None"."""
    if isinstance(unit, bool) or not isinstance(unit, str | int | UUID | Integral) or unit == "":
        raise InvalidInput(f"a unit is a non-empty string, an integer or a UUID, not {unit!r}")
    return str(unit)


class SegmentIndex:
    """Finds the first of an allocation's `segments` that a unit meets, without a scan of them all."""

    def __init__(self, segments: Sequence[SegmentShares]) -> None:
        self._segments = segments
        # For each set of attributes that a row asks about, the first row with each set of values.
        self._places: dict[tuple[str, ...], dict[tuple[str, ...], int]] = {}
        for place, row in enumerate(segments):
            self._places.setdefault(tuple(row.when), {}).setdefault(tuple(row.when.values()), place)
        self._names = {name for names in self._places for name in names}

    def get(self, attributes: Attributes | None) -> dict[str, float] | None:
        """Return that row's shares. With no attributes at all, the router is not routing by segment."""
        if attributes is None or not self._segments:
            return None
        text = {name: attribute_text(attributes.get(name)) for name in self._names}.__getitem__
        first = none = len(self._segments)
        for names, places in self._places.items():
            first = min(first, places.get(tuple(map(text, names)), none))
        return None if first == none else self._segments[first].shares


def shares_for(
    shares: Mapping[str, float], segments: Sequence[SegmentShares], attributes: Attributes | None
) -> Mapping[str, float]:
    """The shares by which to assign a unit with these attributes."""
    return SegmentIndex(segments).get(attributes) or shares


def attribute_text(value: object) -> str:
    """An attribute's value as the worker spells it when it reads the same value from an event."""
    match value:
        case None | list() | tuple() | dict():
            return ""
        case bool():
            return "true" if value else "false"
        case str():
            # A member of an enum of strings is written to JSON as its value, whatever `str` makes of it.
            return CONTROL_CHARACTER.sub(" ", str.__str__(value)[:MAX_NAME_LENGTH])
        case float() if value.is_integer():
            return str(int(value))
        case float() if not isfinite(value):
            return ""
    return str(value)
