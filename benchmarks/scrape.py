"""What a scrape of many experiments, or of one huge one, costs a worker, beside prometheus_client."""

import asyncio
import gc
import time
from types import SimpleNamespace

import numpy as np
from prometheus_client import generate_latest
from prometheus_client.parser import text_string_to_metric_families

from orts_worker.engine.runner import Runner
from orts_worker.messages.definitions import Definition
from orts_worker.messages.events import Events, UpstreamBatch
from orts_worker.messages.goals import Metric
from orts_worker.messages.outputs import ArmCounts
from orts_worker.messages.times import HOUR
from orts_worker.stream.metrics.scrape import Metrics
from orts_worker.stream.vitals import Vitals

BATCHES = 5
# Experiments, arms, and guarded metrics. The second is the most that one experiment may have.
SIZES = (1_000, 4, 0), (1, 1_000, 20)


class IdleOwner:
    """Stands in for a shard's owner, between two steps."""

    def __init__(self, runner):
        self.status = SimpleNamespace(caught_up=True, stored_bytes=0, watermark=runner.shard.head.watermark)
        self._runner = runner

    def look(self, read):
        return asyncio.ensure_future(asyncio.to_thread(read, self._runner))


def busy_worker(experiments, arms, guarded):
    keys, rng = [f"experiment-{n}" for n in range(experiments)], np.random.default_rng(0)
    arms = tuple(f"arm-{n}" for n in range(arms))
    metrics = {f"metric-{n}": Metric(guard=0.1) for n in range(guarded)}
    runner = Runner(dict.fromkeys(keys, Definition(arms=arms, input="counts", metrics=metrics)))

    def drawn():
        hits = rng.binomial(10_000, rng.uniform(0.02, 0.04), len(arms)).tolist()
        return {arm: ArmCounts(10_000, hit) for arm, hit in zip(arms, hits, strict=True)}

    counts = []
    for start in range(500_000 * HOUR, (500_000 + BATCHES) * HOUR, HOUR):
        for key in keys:
            counts.append(
                UpstreamBatch(len(counts), key, start, drawn(), metrics={name: drawn() for name in metrics})
            )
    runner.feed(Events(counts=counts))
    assert len(runner.allocations) == experiments
    owner = IdleOwner(runner)
    shards = SimpleNamespace(owners={0: owner}, statuses={0: owner.status})
    return Metrics(SimpleNamespace(sources={}), shards, Vitals())


async def timed(metrics):
    """The body, its CPU time, and the most of that during which no other task could run."""
    scrape, turns = asyncio.ensure_future(metrics.scrape()), [time.process_time()]
    while not scrape.done():
        await asyncio.sleep(0)
        turns.append(time.process_time())
    body = b"".join(scrape.result())
    turns.append(time.process_time())
    return body, turns[-1] - turns[0], np.diff(turns).max()


def measure(metrics):
    print("| | CPU ms | longest stall, ms |\n|---|---|---|")
    for name in ("every allocation new", "none new"):
        body, total, stall = asyncio.run(timed(metrics))
        print(f"| {name} | {total * 1e3:.0f} | {stall * 1e3:.0f} |")
    families = list(text_string_to_metric_families(body.decode()))
    began = time.process_time()
    generate_latest(SimpleNamespace(collect=lambda: families))
    peer = (time.process_time() - began) * 1e3
    print(f"| prometheus_client, given the samples ready made | {peer:.0f} | {peer:.0f} |")
    print(f"\n{sum(len(family.samples) for family in families):,} series, {len(body) / 1e6:.1f} MB\n")


def main():
    # The worker's own setting.
    gc.set_threshold(200_000)
    for size in SIZES:
        print("Experiments: {:,}. Arms: {:,}. Guarded metrics: {}.\n".format(*size))
        measure(busy_worker(*size))


if __name__ == "__main__":
    main()
