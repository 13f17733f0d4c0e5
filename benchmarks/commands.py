"""Each command and each public Python call, on a small input and on one ten times as large.

    OPENBLAS_NUM_THREADS=1 python -m benchmarks.commands [--runs 3] [--scale 1] [--only files python]

A command is a whole process, timed from start to exit. Its CPU time includes what the worker spent meanwhile.
Growth is the large input's CPU time over the small one's, so more than 10 is worse than linear.
"""

import argparse
import json
import resource
import subprocess
import tempfile
import time
from collections import defaultdict
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np
import polars as pl

from benchmarks.deployment import COMMAND, deployed
from benchmarks.records import keyed_records
from benchmarks.topics import EventTopic, Namespace, real_servers
from benchmarks.workload import HOUR, Workload, arm_name, experiment_name
from orts_worker.bandit import BetaTS, DiscountedTS, FullTS, OddsRatioTS, ValueRatioTS, restore
from orts_worker.client import Subscriber, assign, exposure

MULTIPLE = 10
KEY, ARM = experiment_name(0), arm_name(1)
LEAST_SECONDS = 0.1
POLICIES = {
    "OddsRatioTS": OddsRatioTS,
    'OddsRatioTS("auto")': partial(OddsRatioTS, "auto"),
    "ValueRatioTS": ValueRatioTS,
    "FullTS": FullTS,
    "BetaTS": BetaTS,
    "DiscountedTS": DiscountedTS,
}


class Timings:
    def __init__(self):
        self.large = False
        # What was timed -> its small input, and the (wall, CPU) seconds of each small and each large run.
        self._inputs = {}
        self._seconds = defaultdict(lambda: ([], []))

    def command(self, name, given, *arguments, deployment=None):
        def cpu_seconds():
            workers = deployment.cpu_seconds() if deployment else []
            return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) + sum(workers)

        began, used = time.perf_counter(), cpu_seconds()
        if deployment:
            deployment.command(*arguments)
        elif (done := subprocess.run([COMMAND, *arguments], capture_output=True, text=True)).returncode:
            raise SystemExit(f"{name} failed: {done.stderr}")
        self._add(name, given, time.perf_counter() - began, cpu_seconds() - used)

    def call(self, name, given, function):
        """Quick calls are repeated, in rounds that double so that reading the clock costs nothing."""
        function()
        began, used, calls = time.perf_counter(), time.process_time(), 0
        while time.perf_counter() - began < LEAST_SECONDS:
            for _ in range(calls + 1):
                function()
            calls += calls + 1
        self._add(name, given, (time.perf_counter() - began) / calls, (time.process_time() - used) / calls)

    def table(self):
        yield f"| | small input | wall | CPU | {MULTIPLE}x: wall | CPU | growth |"
        yield "|---|---|--:|--:|--:|--:|--:|"
        for name, sizes in self._seconds.items():
            small, large = ([median(column) for column in zip(*runs, strict=True)] for runs in sizes)
            cells = [f"`{name}`", self._inputs[name], *map(spelled, small + large)]
            yield f"| {' | '.join(cells)} | {large[1] / small[1]:.1f} |"

    def _add(self, name, given, *seconds):
        self._inputs.setdefault(name, given)
        self._seconds[name][self.large].append(seconds)


def spelled(seconds):
    if seconds >= 0.1:
        return f"{seconds:.2f} s"
    return f"{seconds * 1e3:.3g} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.3g} µs"


def written(workload, path):
    path.write_bytes(b"".join(value + b"\n" for _, value in keyed_records(workload)))
    return path


@contextmanager
def running(servers, workload):
    with Namespace(servers) as namespace:
        events = EventTopic(namespace, workload)
        with deployed(servers, events) as deployment:
            yield deployment, events


def one_experiment(timings, size, folder, servers):
    """A long experiment, half of whose batches are still open."""
    batches = 50 * size
    workload = Workload(events=50_000 * size, experiments=1, span=batches * HOUR, window=batches // 2 * HOUR)
    events, backup = written(workload, folder / "events.jsonl"), folder / "backup.orts"
    first = int(workload.columns[0].min())
    period = "--from", str(first), "--to", str(first + workload.span // 4)
    with running(servers, workload) as (deployment, _):
        given = f"{workload.events:,} events in {batches:,} batches"
        timed = partial(timings.command, deployment=deployment)
        deployment.apply()
        timed("send", given, "send", events)
        # An export waits until all has been counted.
        deployment.command("export", KEY, "-o", backup)
        timed("export", given, "export", KEY, "-o", backup)
        timed("close", given, "close", KEY, "--yes")
        timed("exclude", given, "exclude", KEY, *period)
        timed("report", given, "report", KEY, "-o", folder / "report.html")
        timed("reset --arm", given, "reset", KEY, "--arm", ARM, "--yes")
        timed("reset", given, "reset", KEY, "--yes")
        timed("import", given, "import", backup, "--yes")
        timed("remove", given, "remove", KEY, "--yes")


def many_experiments(timings, size, folder, servers):
    workload = Workload(events=10_000 * size, experiments=100 * size, span=HOUR)
    declarations = folder / "experiments.yaml"
    declarations.write_text(json.dumps({"experiments": workload.definitions}))
    with running(servers, workload) as (deployment, events):
        given = f"{workload.experiments:,} experiments"
        timed = partial(timings.command, deployment=deployment)
        timed("apply", given, "apply", declarations)
        timed("apply, unchanged", given, "apply", declarations)
        events.send_events()
        events.send_closing_events()
        deployment.command("export", KEY, "-o", folder / "backup.orts")
        deployment.settle()
        timed("status", given, "status")
        timed("status KEY", given, "status", KEY)
        timed("doctor", given, "doctor")
        timed("recover", given, "recover")
        for command, *options in ("disable", "--arm", ARM), ("enable", "--arm", ARM), ("pause",), ("resume",):
            timed(command, given, command, KEY, *options)
        timed("conclude", given, "conclude", KEY, "--winner", ARM)

        def subscribed():
            with Subscriber(servers.kafka, name=deployment.namespace.name) as subscriber:
                if not subscriber.wait(60):
                    raise SystemExit(f"The subscriber did not catch up: {subscriber.problem}")
            return subscriber

        timings.call("Subscriber(), wait, close", given, subscribed)
        timings.call("Subscriber.assign", given, partial(subscribed().assign, KEY, "u-17", fallback=ARM))


def files(timings, size, folder, _):
    def replay(name, given, *arguments):
        timings.command(name, given, "replay", *arguments)

    long = Workload(events=100_000 * size, experiments=3)
    lines = written(long, folder / "long.jsonl")
    pl.read_ndjson(lines, infer_schema_length=None).write_csv(table := folder / "long.csv")
    replay("replay FILE.csv", f"{long.events:,} events", table)
    replay("replay FILE.jsonl", f"{long.events:,} events", lines)
    vendor = Workload(events=10_000 * size, experiments=3, encoding="segment")
    lines = written(vendor, folder / "segment.jsonl")
    replay("replay --format segment", f"{vendor.events:,} events", lines, "--format", "segment")
    wide = Workload(events=10_000 * size, experiments=10 * size)
    lines = written(wide, folder / "wide.jsonl")
    replay("replay --report", f"{wide.experiments:,} experiments", lines, "--report", folder / "report.html")
    timings.command("simulate", f"{24 * size} batches", "simulate", "--runs", "1", "--duration", f"{size}d")


def python(timings, size, *_):
    rng = np.random.default_rng(0)

    def batches(arms, count):
        rates = rng.uniform(0.029, 0.031, len(arms))
        drawn = rng.binomial(2_000, rates, (count, len(arms))).tolist()
        return [{arm: (2_000, hits) for arm, hits in zip(arms, row, strict=True)} for row in drawn]

    arms = [arm_name(arm) for arm in range(10 * size)]
    given, history = f"{len(arms):,} arms", batches(arms, 10)

    def updated(policy):
        """A policy keeps what it has worked out until the next update, so each call starts with one."""
        policy = policy.copy()
        policy.update(history[0])
        return policy

    for name, make in POLICIES.items():
        policy = make()
        policy.update_all(history)
        timings.call(f"{name}: update, allocate", given, lambda policy=policy: updated(policy).allocate(arms))
    policy = OddsRatioTS()
    policy.update_all(history)
    timings.call("OddsRatioTS: update, contrasts", given, lambda: updated(policy).contrasts())
    timings.call("OddsRatioTS.state", given, policy.state)
    timings.call("restore", given, partial(restore, policy.state()))
    many = batches(arms[:3], 100 * size)
    timings.call("OddsRatioTS.update_all", f"{len(many):,} batches", lambda: OddsRatioTS().update_all(many))
    timings.call("assign", given, partial(assign, KEY, "u-17", dict.fromkeys(arms, 1 / len(arms))))
    unit = "u" * 10 * size
    timings.call("exposure", f"an id of {len(unit):,} characters", partial(exposure, KEY, unit, ARM))


ON_SERVERS = {"one-experiment": one_experiment, "many-experiments": many_experiments}
GROUPS = ON_SERVERS | {"files": files, "python": python}


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--runs", type=int, default=3, help="each figure is the median of this many")
    parser.add_argument("--scale", type=int, default=1, help="multiplies both inputs")
    parser.add_argument("--only", nargs="+", choices=GROUPS, default=list(GROUPS))
    options = parser.parse_args()
    timings = Timings()
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        servers = stack.enter_context(real_servers()) if ON_SERVERS.keys() & options.only else None
        for group in options.only:
            for timings.large in [False, True] * options.runs:
                GROUPS[group](timings, options.scale * (MULTIPLE if timings.large else 1), folder, servers)
    print(*timings.table(), sep="\n")


if __name__ == "__main__":
    main()
