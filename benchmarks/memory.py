"""What a shard's state costs, in the process and in real Redis, and what its fold costs.

python -m benchmarks.memory [units] [features] [steady] [headlines] [turn]
"""

import argparse
import asyncio
import gc
import tempfile
import time
import tracemalloc
from contextlib import asynccontextmanager
from itertools import product
from pathlib import Path

import numpy as np

from orts_worker.engine.checkpoints import Checkpointer
from orts_worker.engine.runner import Runner
from orts_worker.messages.definitions import Definition
from orts_worker.messages.events import CONVERSION, EXPOSURE, LINK, Events
from orts_worker.messages.goals import Metric
from orts_worker.messages.times import DAY, HOUR, SECOND
from orts_worker.stream.clients.redis import open_redis
from orts_worker.stream.deployment.store import Store
from orts_worker.stream.settings import Settings
from tests.servers import LocalRedis

START = 20_000 * DAY
DAILY = 500_000
CHUNK = 50_000
SCATTER = np.uint64(0x9E3779B97F4A7C15)


def names(count, prefix=""):
    return tuple(f"{prefix}{number}" for number in range(count))


class Site:
    """A shard, fed decoded events. Units are numbered, and a unit's number decides its experiment and arm."""

    def __init__(self, experiments=1, arms=3, cells=((),), **fields):
        self.checkpointer = Checkpointer({})
        self.runner = Runner({}, steers=True, now=START)
        self.runner.shard = self.checkpointer.shard
        self.units, self.now = 0, START
        self._rng = np.random.default_rng(0)
        self._cells = cells
        self.declare(names(arms), experiments, **fields)
        self.runner.advance(START)

    def declare(self, arms, experiments=1, **fields):
        self._labels = [(key, arm) for key in names(experiments) for arm in arms]
        for key in names(experiments):
            self.runner.declare(key, Definition(arms=arms, goal="buy", **fields))

    def visit(self, exposures, duration, repeats=0.0, rate=0.0, linked=0.0):
        """Let `duration` pass with this many exposures, of which a share are repeats of any earlier unit."""
        chunks = -(-exposures // CHUNK)
        for _ in range(chunks):
            size = exposures // chunks
            new = round(size * (1 - repeats))
            first, self.units = self.units, self.units + new
            numbers = np.concatenate(
                [np.arange(first, self.units), self._rng.integers(self.units, size=size - new)]
            )
            rows = np.zeros(size, EXPOSURE)
            rows["row"], rows["label"] = np.arange(size), numbers % len(self._labels)
            rows["cell"] = numbers // len(self._labels) % len(self._cells)
            rows["unit"] = numbers.astype(np.uint64) * SCATTER
            rows["time"] = self.now + self._rng.integers(duration // chunks, size=size)
            buyers = rows[:new][self._rng.random(new) < rate]
            bought = np.zeros(len(buyers), CONVERSION)
            bought["unit"], bought["time"] = buyers["unit"], buyers["time"]
            bought["value"] = self._rng.integers(100, 10_000, len(bought)) / 100
            visitors = rows[:new][self._rng.random(new) < linked]
            links = np.zeros(len(visitors), LINK)
            links["unit"], links["other"], links["time"] = (
                visitors["unit"],
                ~visitors["unit"],
                visitors["time"],
            )
            self.runner.feed(Events(rows, self._labels, bought, [("buy", "")], links, cells=self._cells))
            self.wait(duration // chunks)

    def wait(self, duration):
        self.now += duration
        self.runner.advance(self.now)

    def changes(self):
        self.runner.batches.clear()
        self.checkpointer.shard.take_allocations()
        return self.checkpointer.take_changes(0)


class Stored:
    """A site that checkpoints to Redis through the worker's own store."""

    def __init__(self, redis, **fields):
        self.redis = redis
        self.store = Store(redis, "memory", 0)
        self.site = Site(**fields)
        self.written = 0

    async def checkpoint(self):
        changes = self.site.changes()
        self.written += sum(map(len, filter(None, changes.values())))
        await self.store.checkpoint(changes, {}, None)

    async def visit(self, exposures, duration, checkpoints, **options):
        for _ in range(checkpoints):
            self.site.visit(exposures // checkpoints, duration // checkpoints, **options)
            await self.checkpoint()

    async def weigh(self):
        """The bytes held in the process and in Redis."""
        await self.checkpoint()
        gc.collect()
        in_redis = await self.redis.memory_usage("memory:{0}:state", samples=0)
        return np.array([tracemalloc.get_traced_memory()[0], in_redis])


@asynccontextmanager
async def stored_site(url, **fields):
    async with open_redis(Settings(redis_url=url)) as redis:
        stored = Stored(redis, **fields)
        await stored.store.claim()
        tracemalloc.start()
        try:
            yield stored
        finally:
            tracemalloc.stop()
            await stored.store.erase()


def row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def heading(*cells):
    print()
    row(*cells)
    row(*["---"] * len(cells))


async def units(url):
    """The two sizes come from two weighings of one shard, which has both kinds of unit at the second."""
    heading("with the defaults", "bytes in the process", "bytes in Redis")

    async def live(days, **traffic):
        async with stored_site(url) as stored:
            for _ in range(days):
                await stored.visit(DAILY, DAY, 4, **traffic)
            return await stored.weigh()

    young, old = await live(8), await live(40)
    held = young / (8 * DAILY)
    costs = {
        "an open or amendable unit": held,
        "a remembered unit, beside those": (old - young) / (32 * DAILY),
        "a conversion": (await live(8, rate=0.5) - young) / (4 * DAILY),
        "a link": (await live(8, linked=0.5) - young) / (4 * DAILY),
    }
    for what, weights in costs.items():
        row(what, *(f"{weight:.1f}" for weight in weights))


async def features(_):
    heading("two days of a million visitors, 5% of whom buy", "CPU µs an exposure", "stored bytes a unit")
    metric = Metric(goal="buy", reward="value")
    cells = list(product(names(3), names(20), names(2)))
    for what, fields in {
        "a goal alone": {},
        "one more metric": {"metrics": {"0": metric}},
        "five more metrics": {"metrics": dict.fromkeys(names(5), metric)},
        "three attributes, 120 cells": {"segments": ["a", "b", "c"], "cells": cells},
    }.items():
        site, began = Site(**fields), time.process_time()
        for _ in range(48):
            site.visit(1_000_000 // 24, HOUR, rate=0.05)
            site.changes()
        spent = time.process_time() - began
        row(what, f"{spent / site.units * 1e6:.2f}", f"{site.checkpointer.size / site.units:.1f}")


async def steady(url):
    heading("days", "most MB, process", "most MB, Redis", "budget, MB", "bytes written a new unit")
    daily, weights = 240_000, []
    async with stored_site(url, remember="7d", lateness="3d") as stored:
        for day in range(1, 29):
            for _ in range(4):
                await stored.visit(daily // 4, 6 * HOUR, 6)
                weights.append(await stored.weigh())
            if day % 7 == 0:
                # A unit is remembered for `remember` from the start of the oldest batch that is not final.
                budget = daily * (32 * 98 / 24 + 16 * 7)
                most = (f"{weight / 1e6:.1f}" for weight in np.max(weights, axis=0))
                row(f"{day - 6} to {day}", *most, f"{budget / 1e6:.1f}", stored.written // (7 * daily))
                weights, stored.written = [], 0


async def headlines(_):
    heading("days", "most stored MB", "CPU ms a batch")
    site, sizes, began = Site(arms=1), [], time.process_time()
    for day in range(1, 366):
        site.declare(names(40, f"day{day}-"), window="1h", remember="7d")
        for _ in range(24):
            site.visit(2_000, HOUR, rate=0.05)
        site.changes()
        sizes.append(site.checkpointer.size)
        if day % 73 == 0:
            spent, began = time.process_time() - began, time.process_time()
            row(f"{day - 72} to {day}", f"{max(sizes[-73:]) / 1e6:.1f}", f"{spent / 73 / 24 * 1000:.1f}")


async def turn(_):
    heading("the end of a period: a close, a preview and a checkpoint", "median CPU ms")
    for what, daily, fields in [
        ("400,000 open units", 400_000, {}),
        ("4 million open units", 4_000_000, {}),
        ("2 million, with a 7d window over 5m batches", 280_000, {"batch": "5m", "window": "7d"}),
        ("1,000 experiments", 500_000, {"experiments": 1_000, "window": "1h", "grace": "0"}),
    ]:
        site, spent = Site(**fields), []
        definition = site.runner.shard.experiments["0"].definition
        period, life = definition.batch_us, definition.open_us // HOUR * HOUR + HOUR
        site.visit(daily * life // DAY, life, rate=0.05)
        site.wait(period - site.now % period)
        for _ in range(5):
            site.visit(daily * period // DAY, period - 3 * SECOND, rate=0.05)
            site.wait(2 * SECOND)
            site.changes()
            began = time.process_time()
            site.wait(period - site.now % period)
            site.changes()
            spent.append(time.process_time() - began)
        row(what, f"{np.median(spent) * 1000:.1f}")


def main():
    parts = {part.__name__: part for part in (units, features, steady, headlines, turn)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts), help=", ".join(parts))
    chosen = [parts[name] for name in parser.parse_args().parts]
    with tempfile.TemporaryDirectory() as folder, LocalRedis(Path(folder, "redis")) as redis:
        for part in chosen:
            asyncio.run(part(redis.url))


if __name__ == "__main__":
    main()
