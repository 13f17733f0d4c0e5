"""Weighted rendezvous hashing, as specified in schemas/assign.md.

Every arm draws an exponential waiting time for the unit, at a rate equal to its share, and the shortest wins.
The draws never change, so a unit moves only to an arm that has gained on its own.
"""

from collections.abc import Mapping
from hashlib import sha256
from math import inf, log
from numbers import Integral
from struct import Struct
from uuid import UUID

from orts_worker.messages.errors import InvalidInput

Unit = str | int | UUID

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
    """A missing id is refused: as the text "None" it would make one unit of all who lack an id."""
    if isinstance(unit, bool) or not isinstance(unit, str | int | UUID | Integral) or unit == "":
        raise InvalidInput(f"a unit is a non-empty string, an integer or a UUID, not {unit!r}")
    return str(unit)
