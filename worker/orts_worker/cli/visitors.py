"""A made-up site whose visitors follow the published shares, while its overall rate jumps about."""

import heapq
import math
import random
import secrets
from collections.abc import Mapping

import msgspec

from orts_worker.client import assign, exposure
from orts_worker.messages.definitions import Definition
from orts_worker.messages.times import format_duration, parse_duration, to_datetime

EXPERIMENT = "demo"
# Each arm's true effect, in log odds.
EFFECTS = {"control": 0.0, "blue": -0.1, "green": 0.3, "orange": 0.08}

_GOAL = "demo-purchase"
_USUAL_LEVEL = -3.0
_LEVEL_SD = 0.5
_BATCHES_PER_LEVEL = 3
_BATCHES_PER_WINDOW = 2


def demo_definition(batch: str) -> Definition:
    length = parse_duration(batch)
    batch, window = format_duration(length), format_duration(_BATCHES_PER_WINDOW * length)
    return Definition(
        arms=tuple(EFFECTS),
        goal=_GOAL,
        batch=batch,
        window=window,
        grace=batch,
        remember="1d",
        spread=batch,
        ramp=8,
    )


class Site:
    def __init__(self, definition: Definition) -> None:
        self._definition = definition
        self._random = random.Random()
        self._run = secrets.token_hex(4)
        self._visitors = 0
        self._spell = 0
        self._level = _USUAL_LEVEL
        self._purchases: list[tuple[int, str]] = []

    @property
    def base_rate(self) -> float:
        return _rate(self._level)

    def events(self, visitors: int, shares: Mapping[str, float], now: int) -> list[tuple[str, bytes]]:
        """The units and messages of new visitors, and of earlier ones who buy about now."""
        definition = self._definition
        if (spell := now // (_BATCHES_PER_LEVEL * definition.batch_us)) != self._spell:
            self._spell, self._level = spell, self._random.gauss(_USUAL_LEVEL, _LEVEL_SD)
        events, moment = [], to_datetime(now)
        for self._visitors in range(self._visitors + 1, self._visitors + visitors + 1):  # noqa: B020
            unit = f"{self._run}-{self._visitors}"
            arm = assign(EXPERIMENT, unit, shares)
            events.append((unit, exposure(EXPERIMENT, unit, arm, time=moment)))
            if self._random.random() < _rate(self._level + EFFECTS.get(arm, 0.0)):
                heapq.heappush(self._purchases, (now + self._random.randrange(definition.batch_us), unit))
        while self._purchases and self._purchases[0][0] <= now:
            time, unit = heapq.heappop(self._purchases)
            events.append(
                (unit, msgspec.json.encode({"type": "conversion", "goal": _GOAL, "unit": unit, "time": time}))
            )
        return events


def _rate(log_odds: float) -> float:
    return 1 / (1 + math.exp(-log_odds))
