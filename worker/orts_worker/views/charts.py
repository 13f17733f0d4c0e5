"""An experiment's charts: shares, rates and contrasts over time, and each arm's lift."""

import math
from collections.abc import Callable, Mapping, Sequence
from statistics import median_low
from typing import NamedTuple

import numpy as np

from orts_worker.bandit.inputs import Array
from orts_worker.bandit.tally import Tally
from orts_worker.counting.batch_tallies import MISSING_VALUE, BatchTallies
from orts_worker.deciding.batch import Batch, to_tally
from orts_worker.deciding.decider import Decider
from orts_worker.deciding.policies import scale_of
from orts_worker.messages.goals import GOAL
from orts_worker.messages.outputs import Allocation, ArmCounts, Interval
from orts_worker.messages.phrases import counted
from orts_worker.views import formats
from orts_worker.views.plot import Plot
from orts_worker.views.subject import Subject
from orts_worker.views.tables import arms_of

# Okabe and Ito's colours, which colour-blind readers can tell apart. The reference is slate.
COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#d55e00", "#56b4e9")
REFERENCE_COLOUR, REST_COLOUR = "#64748b", "#b6c2d2"
_MOST_STEPS = 200
_MOST_POINTS, _FEWEST_POINTS = 90, 10
_CONVERSIONS_PER_POINT = 25
_NO_TALLY = Tally(0, 0)


def colours_of(allocation: Allocation) -> dict[str, str]:
    """The arms that charts draw: the reference, and then those with the most traffic in their own order."""
    reference, *others = arms_of(allocation)
    foremost = sorted(others, key=lambda arm: (arm != allocation.leader, -allocation.shares.get(arm, 0)))
    shown = [arm for arm in others if arm in foremost[: len(COLOURS)]]
    return {reference: REFERENCE_COLOUR, **dict(zip(shown, COLOURS, strict=False))}


class Charts:
    """Draws the batches. Excluded ones show in the shares, which were served, and not in the rates."""

    def __init__(self, subject: Subject) -> None:
        self._allocation, self._past = subject.allocation, subject.past
        self._definition = self._past.definition
        self._scale = scale_of(self._definition)
        self._batches = []
        for start, batch in zip(self._past.starts, self._past.batches, strict=True):
            excluded = self._past.excluded(start)
            kept = {arm: counts for arm, counts in batch.arms.items() if excluded.isdisjoint((arm, None))}
            self._batches.append(Batch(start, _tallies(kept)))
        self.colours = colours_of(self._allocation)
        self.reference = next(iter(self.colours))
        # Neighbouring batches are drawn as one point where there are too many, or each is too thin.
        conversions = [
            sum(batch.arms.get(arm, _NO_TALLY).conversions for batch in self._batches) for arm in self.colours
        ]
        # Every contrast is as noisy as the reference, which a bandit often starves.
        thin = min(conversions[0], median_low(conversions))
        points = min(_MOST_POINTS, max(_FEWEST_POINTS, thin // _CONVERSIONS_PER_POINT))
        self.pooled = max(1, math.ceil(len(self._batches) / points))
        self._points = [
            _pool(self._batches[at : at + self.pooled]) for at in range(0, len(self._batches), self.pooled)
        ]

    def shares(self) -> Plot | None:
        history = self._served() if self._past.live else self._recommended()
        if not history:
            return None
        starts = np.array(list(history), np.float64)
        end = starts[-1] + (np.diff(starts).min() if len(starts) > 1 else self._definition.batch_us)
        stride, every = math.ceil(len(starts) / _MOST_STEPS), list(history.values())
        table = np.array([[shares.get(arm, 0.0) for arm in self.colours] for shares in every])
        table = np.array([table[at : at + stride].mean(axis=0) for at in range(0, len(table), stride)])
        series = list(self.colours.items())
        if (rest := 1 - table.sum(axis=1)).max() > 1e-6:
            table = np.column_stack([table, rest.round(6).clip(0)])
            series.append(("other arms", REST_COLOUR))
        edges = np.append(starts[::stride], end)
        plot = Plot(1000, 210, (starts[0], end), (0, 1), self._past.dating, "{:.0%}".format)
        times, low = edges.repeat(2)[1:-1], np.zeros(2 * len(table))
        for (name, colour), column in zip(series, table.T, strict=True):
            plot.area("share", colour, times, low, low := low + column.repeat(2), name)
        texts = [list(map(formats.share, row)) for row in table.tolist()]
        whens = [self._when(int(start), stride) for start in starts[::stride]]
        plot.read(series, (edges[:-1] + edges[1:]) / 2, zip(whens, texts, strict=True))
        return plot

    def rates(self) -> Plot | None:
        curves, reward = {}, self._definition.reward
        for arm in self.colours:
            tallies = [point.arms.get(arm) for point in self._points]
            observed = [self._scale.reward(each) / each.exposures if each else np.nan for each in tallies]
            _, low, high = map(self._rates, _Curve.around(*self._estimates(arm)))
            curves[arm] = _Curve(np.array(observed), low, high)
        level = self._rates(self._levels()) if self._definition.policy == "or-ts" else None
        tick = "{:,.6g}".format if reward == "value" else lambda rate: f"{rate * 100:.6g}%"
        return self._banded(curves, tick, lambda rate: formats.rate(rate, reward), level=level, floor=0)

    def contrasts(self) -> Plot | None:
        level, noise = self._estimates(self.reference)
        curves = {}
        for arm in list(self.colours)[1:]:
            estimate, variance = self._estimates(arm)
            curves[arm] = _Curve.around(estimate - level, variance + noise)
        # On no finer a scale than the level moves on, so that the two charts can be compared.
        known = level[np.isfinite(level)]
        reach = float(np.ptp(known)) / 2 if len(known) else 0.0
        plot = self._banded(curves, _spell_contrast, "{:+z.3f}".format, shown=(-reach, reach))
        if plot:
            plot.line("zero", REFERENCE_COLOUR, np.array(plot.times), np.zeros(2), self.reference)
        return plot

    def _served(self) -> dict[int, dict[str, float]]:
        """Where none of our shares were in force, as before a backfill, the split that the batch had."""
        history = {}
        for start, batch in zip(self._past.starts, self._past.batches, strict=True):
            if total := sum(counts.exposures for counts in batch.arms.values()):
                history[start] = batch.shares or {arm: c.exposures / total for arm, c in batch.arms.items()}
        return history

    def _recommended(self) -> dict[int, dict[str, float]]:
        """Decide again batch by batch, since a replay keeps only its last allocation."""
        definition, history = self._definition, {}
        decider = Decider(self._allocation.experiment, definition, {}, steers=False)
        for start, batch in zip(self._past.starts, self._past.batches, strict=True):
            end = start + definition.batch_us
            rows = {
                tuple(each.when.get(name, MISSING_VALUE) for name in definition.attributes): each
                for each in batch.segments
            }
            tallies = [
                BatchTallies(
                    metric=name,
                    start=start,
                    end=end,
                    arms=_tallies(arms),
                    cells={cell: _tallies(own) for cell, row in rows.items() if (own := row.counts_of(name))},
                )
                for name, arms in {GOAL: batch.arms, **batch.metrics}.items()
            ]
            decider.learn(tallies, end, upstream=definition.input == "counts")
            decider.decide(0, end)
            history[start] = decider.state.shares
        return history

    def _when(self, start: int, batches: int) -> str:
        spelled = self._past.when(start)
        return spelled if batches == 1 else f"{counted(batches, 'batch', 'batches')} from {spelled}"

    def _estimates(self, arm: str) -> tuple[Array, Array]:
        cells = [self._scale.estimate(point.arms.get(arm, _NO_TALLY)) for point in self._points]
        estimates, variances = np.array(cells).reshape(-1, 2).T
        return estimates, variances

    def _levels(self) -> Array:
        """The reference as all arms together tell it, which stays sharp when the reference is starved."""
        contrasts = {arm: figures.contrast or 0.0 for arm, figures in self._allocation.arms.items()}
        effects = {arm: 0.0 for point in self._points for arm in point.arms} | contrasts
        fits = (self._scale.fit(point.arms, effects) if point.arms else None for point in self._points)
        return np.array([fit.level if fit else np.nan for fit in fits])

    def _rates(self, positions: Array) -> Array:
        return np.array([math.nan if math.isnan(at) else self._scale.rate(at)[0] for at in positions])

    def _banded(
        self,
        curves: Mapping[str, "_Curve"],
        spell_tick: Callable[[float], str],
        spell_value: Callable[[float], str],
        *,
        level: Array | None = None,
        floor: float = -math.inf,
        shown: Sequence[float] = (),
    ) -> Plot | None:
        every = np.hstack([np.empty((3, 0)), *(np.array(curve) for curve in curves.values())])
        middles, edges = (values[np.isfinite(values)] for values in (every[0], every[1:]))
        if not len(middles):
            return None
        # A starved arm's widest bands would flatten everything else, so they run off the chart.
        span = [*middles, *shown, *(np.quantile(edges, (0.05, 0.95), method="nearest") if len(edges) else ())]
        margin = (max(span) - min(span)) * 0.05 or 0.01
        starts = times = np.array([point.start for point in self._points], np.float64)
        # A single point is drawn across its batch.
        if (repeats := 1 if len(times) > 1 else 2) > 1:
            times = times + np.array([0, self._definition.batch_us])
        values = max(floor, min(span) - margin), max(span) + margin
        plot = Plot(490, 230, (times[0], times[-1]), values, self._past.dating, spell_tick)
        for arm, curve in curves.items():
            plot.area("band", self.colours[arm], times, curve.low.repeat(repeats), curve.high.repeat(repeats))
        for arm, curve in curves.items():
            plot.line("curve", self.colours[arm], times, curve.middle.repeat(repeats), arm)
        series, columns = [(arm, self.colours[arm]) for arm in curves], [c.middle for c in curves.values()]
        if level is not None:
            plot.line("level", "currentColor", times, level.repeat(repeats))
            series, columns = [*series, ("shared level", "currentColor")], [*columns, level]
        texts = [
            [spell_value(value) if math.isfinite(value) else formats.UNKNOWN for value in row]
            for row in np.array(columns).T.tolist()
        ]
        sizes = [
            min(self.pooled, len(self._batches) - at) for at in range(0, len(self._batches), self.pooled)
        ]
        whens = [self._when(point.start, size) for point, size in zip(self._points, sizes, strict=True)]
        plot.read(series, starts, zip(whens, texts, strict=True))
        return plot


class _Curve(NamedTuple):
    middle: Array
    low: Array
    high: Array

    @classmethod
    def around(cls, estimates: Array, variances: Array) -> "_Curve":
        reach = 2 * np.sqrt(variances)
        return cls(estimates, estimates - reach, estimates + reach)


class LiftAxis:
    """Places lifts on one scale, in percent of its width. Halving mirrors doubling."""

    def __init__(self, lifts: Sequence[Interval], also: float = 0.0) -> None:
        ends = [_log_ratio(also), *(_log_ratio(end) for lift in lifts for end in (lift.low, lift.high))]
        self._span = min([-1e-6, *ends]), max([1e-6, *ends])

    def place(self, lift: float) -> str:
        return f"{np.interp(_log_ratio(lift), self._span, (3, 97)):.1f}%"


def _spell_contrast(contrast: float) -> str:
    return f"{contrast:+.6g}" if contrast else "0"


def _log_ratio(lift: float) -> float:
    return math.log1p(max(lift, -0.999))


def _tallies(arms: Mapping[str, ArmCounts]) -> dict[str, Tally]:
    return {arm: to_tally(counts) for arm, counts in arms.items() if counts.exposures}


def _pool(batches: Sequence[Batch]) -> Batch:
    cells: dict[str, list[Tally]] = {}
    for batch in batches:
        for arm, tally in batch.arms.items():
            cells.setdefault(arm, []).append(tally)
    return Batch(batches[0].start, {arm: _sum(tallies) for arm, tallies in cells.items()})


def _sum(tallies: Sequence[Tally]) -> Tally:
    exposures, conversions, total, within = map(sum, zip(*tallies, strict=True))
    between = sum(each.exposures * (each.total / each.exposures - total / exposures) ** 2 for each in tallies)
    return Tally(exposures, conversions, total, within + between)
