"""Curves over batches as one SVG file, on the report's geometry."""

import math
from collections.abc import Callable, Mapping
from importlib.resources import files

import jinja2
import numpy as np

from orts_worker.bandit.inputs import Array
from orts_worker.messages.times import DAY, EARLIEST
from orts_worker.offline.simulation.comparison import EVEN
from orts_worker.views.charts import COLOURS, REFERENCE_COLOUR
from orts_worker.views.plot import Plot

_WIDTH, _HEIGHT, _POINTS_ACROSS = 1000, 220, 120


def panel(curves: Mapping[str, Array], top: float, spell: Callable[[float], str], columns: int) -> Plot:
    """Each curve is (runs, batches), and is drawn as its mean within one standard error."""
    batches = next(iter(curves.values())).shape[1]
    shown = np.linspace(0, batches - 1, min(batches, _POINTS_ACROSS // columns)).astype(int)
    times = EARLIEST + (shown + 1.0) * DAY
    plot = Plot(_WIDTH // columns, _HEIGHT, (EARLIEST, times[-1]), (0, top), "numbered", spell)
    colours = iter(COLOURS)
    for name, runs in curves.items():
        colour = REFERENCE_COLOUR if name == EVEN else next(colours)
        mean, error = runs.mean(axis=0)[shown], runs.std(axis=0)[shown] / math.sqrt(max(1, len(runs) - 1))
        plot.area("band", colour, times, mean - error, mean + error)
        plot.line("curve", colour, times, np.where(mean <= top, mean, np.nan), name)
    return plot


def figure(title: str, panels: Mapping[str, Plot]) -> str:
    """The first panel's curves make the legend."""
    source = (files(__package__) / "figure.svg.jinja").read_text("utf-8")
    template = jinja2.Environment(autoescape=True, trim_blocks=True).from_string(source)
    first = next(iter(panels.values()))
    legend = [mark for mark in first.marks if mark.title]
    return template.render(
        title=title, panels=panels, legend=legend, columns=_WIDTH // first.width, size=first
    )
