"""The geometry of a chart over time. The template turns it into SVG."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from orts_worker.bandit.inputs import Array
from orts_worker.messages.times import DAY, EARLIEST, HOUR, MINUTE, SECOND, Dating, to_datetime

# A point between two gaps is drawn as a short dash, and its band as a bar.
_DOT = "m-2 0h4"
_TIME_STEPS = (
    *(count * unit for unit in (SECOND, MINUTE) for count in (1, 5, 15, 30)),
    *(count * HOUR for count in (1, 3, 6, 12)),
    *(count * DAY for count in (1, 2, 3, 7, 14, 28, 56, 91, 182, 365, 1826)),
)


class Trace(NamedTuple):
    """One line, band or area of a chart."""

    # A class of the style sheet.
    kind: str
    colour: str
    path: str
    title: str = ""


class Readings(NamedTuple):
    """The values that a chart shows under the pointer."""

    # Each series' name and colour.
    series: list[tuple[str, str]]
    # For each point: its place across the chart in percent, its time in words, and each series' value.
    points: list[tuple[float, str, list[str]]]


def round_ticks(low: float, high: float, most: int) -> list[float]:
    least = (high - low) / most
    power = 10 ** math.floor(math.log10(least))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= least)
    return [step * count for count in range(math.ceil(low / step), math.floor(high / step + 1e-9) + 1)]


@dataclass
class Plot:
    """One chart over time: its scales and its traces."""

    width: int
    height: int
    times: tuple[float, float]
    values: tuple[float, float]
    dating: Dating
    spell: Callable[[float], str]
    marks: list[Trace] = field(default_factory=list)
    readings: Readings | None = None
    left = 52
    top = 8

    @property
    def right(self) -> int:
        return self.width - 22

    @property
    def bottom(self) -> int:
        return self.height - 24

    def across(self, x: float) -> float:
        """Give a place in percent of the plotted area, since a page stretches that but not the labels."""
        return round(100 * (x - self.left) / (self.right - self.left), 2)

    def down(self, y: float) -> float:
        return round(100 * (y - self.top) / (self.bottom - self.top), 2)

    def read(
        self, series: list[tuple[str, str]], times: Array, texts: Iterable[tuple[str, list[str]]]
    ) -> None:
        places = map(self.across, self._x(times).tolist())
        self.readings = Readings(series, [(at, *text) for at, text in zip(places, texts, strict=True)])

    def area(self, kind: str, colour: str, times: Array, low: Array, high: Array, title: str = "") -> None:
        shapes = []
        for run in _runs(low + high):
            start, lone = run.start, run.stop - run.start == 1
            edge = np.array([-1, 1]) * (self.times[1] - self.times[0]) / 150
            at, rows = (times[start] + edge, [start, start]) if lone else (times[run], run)
            shapes.append(f"M{self._points(at, high[rows])} {self._points(at[::-1], low[rows][::-1])}Z")
        self.marks.append(Trace(kind, colour, "".join(shapes), title))

    def line(self, kind: str, colour: str, times: Array, values: Array, title: str = "") -> None:
        shapes = (
            f"M{self._points(times[run], values[run])}{_DOT * int(run.stop - run.start == 1)}"
            for run in _runs(values)
        )
        self.marks.append(Trace(kind, colour, "".join(shapes), title))

    def value_ticks(self) -> list[tuple[float, str]]:
        ticks = round_ticks(*self.values, 6)
        return list(zip(self._y(np.array(ticks)).tolist(), map(self.spell, ticks), strict=True))

    def time_ticks(self, most: int | None = None) -> list[tuple[float, str]]:
        (first, last), most = self.times, most or self.width // 90
        if self.dating == "none":
            return []
        if self.dating == "numbered":
            periods = round_ticks((first - EARLIEST) / DAY, (last - EARLIEST) / DAY, most)
            ticks = {EARLIEST + period * DAY: f"{period:g}" for period in periods if period == int(period)}
        else:
            step = next(
                (step for step in _TIME_STEPS if step * most >= last - first), int(last - first) // most
            )
            times = range(math.ceil(first / step) * step, int(last) + 1, step)
            ticks = {time: _spell_time(time, step) for time in times}
        return list(zip(self._x(np.array(list(ticks))).tolist(), ticks.values(), strict=True))

    def _points(self, times: Array, values: Array) -> str:
        return " ".join(f"{x:g},{y:g}" for x, y in zip(self._x(times), self._y(values), strict=True))

    def _x(self, times: Array) -> Array:
        return np.interp(times, self.times, (self.left, self.right)).round(1)

    def _y(self, values: Array) -> Array:
        return np.interp(values, self.values, (self.bottom, self.top)).round(1)


def _runs(values: Array) -> Iterable[slice]:
    """The stretches between gaps."""
    edges = np.flatnonzero(np.diff(np.isfinite(values), prepend=False, append=False))
    return map(slice, edges[::2], edges[1::2])


def _spell_time(time: int, step: int) -> str:
    moment = to_datetime(time)
    if time % DAY:
        return f"{moment:%H:%M:%S}" if step < MINUTE else f"{moment:%H:%M}"
    return f"{moment:%b %Y}" if step > 56 * DAY else f"{moment.day} {moment:%b}"
