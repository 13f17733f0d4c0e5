"""Made-up traffic of a chosen shape, and what a plain join counts in it. Times are in milliseconds."""

import time
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np

SECOND, MINUTE, HOUR, DAY = 1000, 60_000, 3_600_000, 86_400_000
# These stand in the place of an arm.
CONVERSION, PAGE_VIEW = -1, -2
GOALS = 5
DISORDER = 30 * SECOND

Compression = Literal["none", "gzip", "snappy", "lz4", "zstd"]


def experiment_name(index):
    return f"experiment-{index}"


def arm_name(index):
    """Sorts in the declared order."""
    return f"arm-{index:03}"


def goal_name(experiment):
    return f"goal-{experiment % GOALS}"


def attributes_of(unit):
    """One of 120 cells."""
    device, country, visitor = ("phone", "desktop", "tablet")[unit % 3], unit // 3 % 20, unit // 60 % 2
    return {"device": device, "country": f"C{country}", "visitor": ("new", "returning")[visitor]}


@dataclass(frozen=True)
class Workload:
    events: int = 1_000_000
    experiments: int = 50
    arms: int = 3
    # The share of exposures that repeat an earlier one, and of events that are conversions.
    repeats: float = 0.3
    conversions: float = 0.1
    # The share of traffic that goes to the first experiment before the rest is split evenly.
    hot: float = 0.0
    span: int = 6 * HOUR
    batch: int = HOUR
    window: int = HOUR
    grace: int = 5 * MINUTE
    partitions: int = 8
    encoding: Literal["native", "rfc3339", "segment", "shop", "untimed"] = "native"
    compression: Compression = "none"
    # Whether events carry three attributes, and whether the experiments take those for their `segments`.
    attributes: Literal["none", "unused", "segments"] = "none"

    @cached_property
    def definitions(self):
        """The `experiments` of an experiments file."""
        shared = {"arms": [arm_name(arm) for arm in range(self.arms)]}
        shared |= {name: f"{getattr(self, name) // SECOND}s" for name in ("batch", "window", "grace")}
        if self.attributes == "segments":
            inside = "context." if self.encoding == "shop" else ""
            shared["segments"] = {name: inside + name for name in attributes_of(0)}
        return {experiment_name(i): {**shared, "goal": goal_name(i)} for i in range(self.experiments)}

    @cached_property
    def closing_time(self):
        """An event time in the past that closes every batch."""
        return (int(time.time() * SECOND) - DAY) // DAY * DAY

    @cached_property
    def columns(self):
        """Time, unit, experiment and arm, in order of arrival. A conversion is of its experiment's goal."""
        rng = np.random.default_rng(0)
        conversions = round(self.events * self.conversions)
        repeats = round((self.events - conversions) * self.repeats)
        firsts = self.events - conversions - repeats

        # Units take part in several experiments, and later arms convert a little better.
        unit = rng.integers(max(1, firsts * 2 // 3) if self.experiments > 1 else 1 << 40, size=firsts)
        experiment = np.where(rng.random(firsts) < self.hot, 0, rng.integers(self.experiments, size=firsts))
        arm = rng.integers(self.arms, size=firsts)
        when = rng.integers(self.span, size=firsts)
        appeal = 1 + 0.2 * arm / self.arms

        again = rng.integers(firsts, size=repeats)
        again_when = when[again] + (rng.random(repeats) ** 4 * (self.span - when[again])).astype(int)
        again_arm = np.where(rng.random(repeats) < 0.01, rng.integers(self.arms, size=repeats), arm[again])

        # Some conversions come before their exposure, and some after its window.
        buyer = rng.choice(firsts, size=conversions, p=appeal / appeal.sum())
        bought = when[buyer] + (rng.uniform(-0.1, 1.1, conversions) * self.window).astype(int)

        start = self.closing_time - self.span - 2 * (self.window + self.batch) - self.grace
        times = start // self.batch * self.batch + np.concatenate([when, again_when, bought])
        source = np.concatenate([np.arange(firsts), again, buyer])
        arms = np.concatenate([arm, again_arm, np.full(conversions, CONVERSION)])
        order = np.argsort(times + rng.random(self.events) * min(DISORDER, self.grace), kind="stable")
        return times[order], unit[source][order], experiment[source][order], arms[order]

    def rows(self):
        for at in range(0, self.events, 100_000):
            yield from zip(*(column[at : at + 100_000].tolist() for column in self.columns), strict=True)

    @cached_property
    def plain_join(self):
        """{(experiment, batch start): {arm: [exposures, conversions]}}"""
        first, bought = {}, defaultdict(list)
        for when, unit, experiment, arm in self.rows():
            if arm == CONVERSION:
                bought[experiment % GOALS, unit].append(when)
            elif arm != PAGE_VIEW:
                first[experiment, unit] = min(first.get((experiment, unit), (when, arm)), (when, arm))
        batches = defaultdict(lambda: defaultdict(lambda: [0, 0]))
        for (experiment, unit), (when, arm) in first.items():
            counts = batches[experiment_name(experiment), when - when % self.batch][arm_name(arm)]
            counts[0] += 1
            counts[1] += any(
                when <= t <= when + self.window for t in bought.get((experiment % GOALS, unit), ())
            )
        return batches


@dataclass(frozen=True)
class Shop(Workload):
    """Two days of visits, with default settings. Each visitor meets three experiments, some of them again."""

    experiments: int = 30
    conversions: float = 0.03
    # A share of all events. The other shares are of the rest.
    page_views: float = 0.5
    span: int = 2 * DAY
    window: int = DAY
    grace: int = HOUR
    encoding: Literal["native", "shop"] = "shop"

    @cached_property
    def columns(self):
        rng = np.random.default_rng(0)
        views = round(self.events * self.page_views)
        conversions = round((self.events - views) * self.conversions)
        visitors = round((self.events - views - conversions) * (1 - self.repeats) / 3)
        repeats = self.events - views - conversions - 3 * visitors

        unit = np.arange(visitors).repeat(3)
        apart = np.tile(np.arange(3), visitors) * (self.experiments // 3)
        experiment = (rng.integers(self.experiments, size=visitors)[unit] + apart) % self.experiments
        arm = rng.integers(self.arms, size=len(unit))
        when = rng.integers(self.span, size=visitors)[unit] + rng.integers(5 * MINUTE, size=len(unit))

        # Every other event follows a first exposure: mostly in the same visit, and at times after the window.
        appeal = 1 + 0.2 * arm / self.arms
        buyer = rng.choice(len(unit), size=conversions, p=appeal / appeal.sum())
        again, viewer = rng.integers(len(unit), size=repeats), rng.integers(len(unit), size=views)
        later = np.concatenate([again, buyer, viewer])
        delays = (rng.random(len(later)) ** 8 * 1.1 * self.window).astype(int)

        start = (self.closing_time - self.span - 3 * self.window - self.grace) // self.batch * self.batch
        times = start + np.concatenate([when, when[later] + delays])
        source = np.concatenate([np.arange(len(unit)), later])
        arms = np.concatenate([arm, arm[again], np.full(conversions, CONVERSION), np.full(views, PAGE_VIEW)])
        order = np.argsort(times + rng.random(self.events) * DISORDER, kind="stable")
        return times[order], unit[source][order], experiment[source][order], arms[order]


# Each differs from the standard workload in one respect. `scale` multiplies the number of events.
SHAPES = {
    "standard": {},
    "1-experiment": {"experiments": 1},
    "5000-experiments": {"experiments": 5000},
    "2-arms": {"arms": 2},
    "200-arms": {"arms": 200},
    "hot-experiment": {"hot": 0.99},
    "segment-1kb": {"encoding": "segment"},
    "rfc3339-times": {"encoding": "rfc3339"},
    "95%-repeats": {"repeats": 0.95},
    "30%-conversions": {"conversions": 0.3},
    "7d-window-5m-batches": {"window": 7 * DAY, "batch": 5 * MINUTE, "span": 8 * DAY},
    "3-attributes": {"attributes": "segments"},
    # With few batches, these two differ in what an event costs, and not in what a batch does.
    "1-experiment-3-unused-attributes": {"experiments": 1, "attributes": "unused"},
    "1-experiment-3-attributes": {"experiments": 1, "attributes": "segments"},
    "64-partitions": {"partitions": 64},
    "10x-input": {"scale": 10},
    "10x-input-over-a-week": {"scale": 10, "span": 7 * DAY},
}


def shaped(shape, events):
    changes = dict(SHAPES[shape])
    return Workload(events=events * changes.pop("scale", 1), **changes)
