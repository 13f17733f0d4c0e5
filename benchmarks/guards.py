"""How often a guard fires wrongly, how soon it finds harm, and what metrics cost: python -m benchmarks.guards

Name sections to run only those: false, harm, steered, slumps, cost, engine. All take about 20 CPU-minutes.
"""

import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from statistics import median

import numpy as np

from benchmarks.guarded_shop import ARMS, MARGIN, SEED, Shop, Story, batch, slumps, steered
from orts_worker.counting.parts import dump
from orts_worker.deciding.guard import Guard, Hypothesis
from orts_worker.engine.runner import Runner
from orts_worker.messages.definitions import Definition
from orts_worker.messages.events import CONVERSION, EXPOSURE, Events
from orts_worker.messages.goals import Metric
from orts_worker.messages.times import HOUR

LOOKS = 200
START = 500_000 * HOUR
# Each metric's guard.
CASES = {
    "no metric": [],
    "one": [None],
    "five": [None] * 5,
    "one, guarded": [MARGIN],
    "five, guarded": [MARGIN] * 5,
}


@dataclass(frozen=True)
class World:
    """Both other arms are exactly at the margin. `spread` is the sd of a value's log, if there are values."""

    rate: float
    lower: bool = True
    spread: float | None = None
    # Whether arms differ in the size of their values, and not in how often they have one.
    sizes_differ: bool = False
    moving: bool = True
    traffic: int = 10_000
    open_hours: int = 0
    margin: float = MARGIN

    @property
    def ratio(self) -> float:
        return 1 + self.margin if self.lower else 1 - self.margin

    def guard(self) -> Guard:
        return Guard(Hypothesis(ARMS[0], self.ratio, self.lower, self.spread is not None))

    def tallies(self, rng: np.random.Generator) -> np.ndarray:
        """By hour, arm and field of a tally."""
        level, shares = np.ones(LOOKS), np.full((LOOKS, 3), 1 / 3)
        if self.moving:
            level = np.exp(0.3 * np.sin(np.arange(LOOKS) / 24 * 2 * np.pi) + rng.normal(0, 0.3, LOOKS))
            # Shares follow the level, which is the worst case for pooled counts.
            pulls = np.exp(
                rng.normal(0, 0.4, (LOOKS, 3)).cumsum(axis=0) / 2 + np.outer(np.log(level), [0, 3, 0])
            )
            shares = np.array([0.05, 0.01, 0.01]) + 0.93 * pulls / pulls.sum(axis=1, keepdims=True)
        ratios = np.array([1, self.ratio, self.ratio])
        odds = self.rate / (1 - self.rate) * level
        rates = np.minimum(odds / (1 + odds), 1 / ratios.max())[:, None] * (
            1 if self.sizes_differ else ratios
        )
        units = rng.multinomial(self.traffic, shares)
        hits = rng.binomial(units, np.minimum(rates, 1))
        totals = squares = np.zeros(hits.shape)
        if self.spread is not None:
            cell = np.repeat(np.arange(hits.size), hits.ravel())
            values = rng.lognormal(3, self.spread, len(cell)) * (ratios[cell % 3] if self.sizes_differ else 1)
            totals, squares = (
                np.bincount(cell, v, hits.size).reshape(hits.shape) for v in (values, values**2)
            )
        return np.stack([units, hits, totals, squares - totals**2 / np.maximum(units, 1)], axis=-1)

    def fires(self, rng: np.random.Generator) -> bool:
        guard, table = self.guard(), self.tallies(rng)
        # Each of a batch's events comes in one of the hours for which it is open.
        stages = rng.multinomial(
            table[..., 1].astype(int), np.full(self.open_hours + 1, 1 / (self.open_hours + 1))
        )
        arrived = stages.cumsum(axis=-1)
        for hour in range(LOOKS):
            if (closing := hour - self.open_hours) >= 0:
                guard.learn([batch(closing, table[closing])])
            still_open = [
                batch(start, np.column_stack([table[start, :, 0], arrived[start, :, hour - start]]))
                for start in range(max(0, closing + 1), hour + 1)
            ]
            if guard.after(still_open).standing(len(ARMS)).beyond:
                return True
        return False


WORLDS = {
    "rare (1%), level and shares still": World(0.01, moving=False),
    "rare (1%)": World(0.01),
    "very rare (0.02%)": World(0.0002),
    "rare (1%), read while open for 6 hours": World(0.01, open_hours=6),
    "common (30%), higher is better": World(0.3, lower=False),
    "common (50%), 40 exposures an hour": World(0.5, traffic=40),
    "nearly all (97%), higher is better, 1% margin": World(0.97, lower=False, margin=0.01),
    "values (sd of log 1), higher is better": World(0.03, lower=False, spread=1),
    "values (sd of log 2), higher is better, sizes differ": World(0.03, False, 2, sizes_differ=True),
    "values (sd of log 2), lower is better, sizes differ": World(0.03, True, 2, sizes_differ=True),
    "values that all have (sd of log 0.3), 300 an hour": World(0.999, True, 0.3, True, traffic=300),
}


def false_alarms(runs: int = 400) -> Iterator[str]:
    yield f"Runs of {LOOKS} looks in which a guard fired, of {runs}, with every arm at the margin"
    for name, world in WORLDS.items():
        rng = np.random.default_rng(SEED)
        yield f"  {name}: {sum(world.fires(rng) for _ in range(runs)) / runs:.2%}"


def hours_until(rng: np.random.Generator, reference_share: float, harm_from: int | None) -> float:
    """Hours from the harm to the breach or, with no harm, until the leader is shown to be safe."""
    guard = World(0.01).guard()
    others = reference_share if reference_share > 0.3 else 0.01
    shares = [reference_share, 1 - reference_share - others, others]
    for hour in range(1_000):
        units = rng.multinomial(10_000, shares)
        harmful = harm_from is not None and hour >= harm_from
        hits = rng.binomial(units, [0.01, 0.015 if harmful else 0.01, 0.01])
        guard.learn([batch(hour, np.column_stack([units, hits]))])
        if hour >= (harm_from or 0):
            standing = guard.standing(len(ARMS))
            if "leader" in (standing.within if harm_from is None else standing.beyond):
                return hour + 1 - (harm_from or 0)
    return np.inf


def harm(runs: int = 200) -> Iterator[str]:
    yield f"Median hours at 10,000 exposures an hour, over {runs} runs: to find 1% -> 1.5% in the leader"
    yield "from the start, and from hour 100; and to show that a harmless leader is within the margin"
    for share in 0.05, 0.1, 1 / 3:
        rng = np.random.default_rng(SEED)
        hours = [median(hours_until(rng, share, start) for _ in range(runs)) for start in (0, 100, None)]
        yield f"  reference at {share:.0%}: " + ", ".join(f"{each:g}" for each in hours)


def cost(hours: int = 600) -> Iterator[str]:
    yield f"CPU time of a period's decision, message and checkpoint, and bytes stored after {hours} periods"
    for name, guards in CASES.items():
        shop = Shop(Story(), np.random.default_rng(SEED), guards)
        spent = 0.0
        for hour in range(hours):
            shop.count(hour)
            began = time.process_time()
            shop.decide(hour)
            shop.decider.allocation()
            parts = shop.decider.parts()
            spent += time.process_time() - began
        yield f"  {name}: {spent / hours * 1e3:.2f} ms, {sum(len(dump(part)) for part in parts.values()):,}"


def whole_engine(hours: int = 240, traffic: int = 10_000) -> Iterator[str]:
    yield f"CPU time of the engine, and bytes stored, for {hours} hours of {traffic:,} new units; best of 3"
    yield "(4% order, and each metric has a goal of its own, which 1% reach)"
    rng, goals = np.random.default_rng(SEED), ["order", *(f"m{n}" for n in range(5))]
    periods = [hour_of_events(rng, hour, traffic, goals) for hour in range(hours)]
    for name, guards in CASES.items():
        metrics = {
            goal: Metric(goal=goal, better="lower", guard=g)
            for goal, g in zip(goals[1:], guards, strict=False)
        }
        times = []
        for _ in range(3):
            runner = Runner(
                {"shop": Definition(arms=ARMS, goal="order", metrics=metrics)}, steers=True, now=START
            )
            began = time.process_time()
            for hour, events in enumerate(periods):
                runner.feed(events)
                runner.advance(START + (hour + 1) * HOUR)
                runner.shard.take_allocations()
            times.append(time.process_time() - began)
        stored = sum(
            len(dump(part)) for parts in runner.shard.take_changes().values() for part in parts.values()
        )
        yield f"  {name}: {min(times):.2f} s, {stored / 1e6:.1f} MB"


def hour_of_events(rng: np.random.Generator, hour: int, traffic: int, goals: list[str]) -> Events:
    exposures = np.zeros(traffic, EXPOSURE)
    exposures["unit"] = rng.integers(1, 2**63, traffic)
    exposures["time"] = START + hour * HOUR + rng.integers(0, HOUR // 2, traffic)
    exposures["label"] = rng.integers(0, len(ARMS), traffic)
    label, who = (
        rng.random((len(goals), traffic)) < np.array([0.04] + [0.01] * (len(goals) - 1))[:, None]
    ).nonzero()
    conversions = np.zeros(len(who), CONVERSION)
    conversions["label"], conversions["unit"] = label, exposures["unit"][who]
    conversions["time"] = exposures["time"][who] + HOUR // 4
    exposures["row"], conversions["row"] = np.arange(traffic), traffic + np.arange(len(who))
    return Events(exposures, [("shop", arm) for arm in ARMS], conversions, [(goal, "") for goal in goals])


def main() -> None:
    sections = {
        "false": false_alarms,
        "harm": harm,
        "steered": steered,
        "slumps": slumps,
        "cost": cost,
        "engine": whole_engine,
    }
    for name in sys.argv[1:] or sections:
        for line in sections[name]():
            print(line, flush=True)


if __name__ == "__main__":
    main()
