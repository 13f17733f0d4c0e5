"""Watches a contender's processes and topics until its work is done, and checks the work."""

import time
from collections import Counter
from typing import NamedTuple

import psutil

from benchmarks.topics import Closed, Decision

PATIENCE = 120


class Result(NamedTuple):
    seconds: float
    cpu_seconds: float
    peak_bytes: int
    # The part of a peer's CPU time that went on `orts` rather than on its framework.
    deciding_seconds: float = 0.0


class Watched:
    """A running process, its log, and the most memory that it has been seen to hold."""

    def __init__(self, process, log):
        self.process = process
        self.log = log
        self.peak_bytes = 0
        self._usage = psutil.Process(process.pid)

    def cpu_seconds(self):
        return sum(self._usage.cpu_times()[:2])

    def sample(self):
        """Its memory now."""
        if self.process.poll() is not None:
            self.fail(f"exited with {self.process.returncode}")
        held = self._usage.memory_info().rss
        self.peak_bytes = max(self.peak_bytes, held)
        return held

    def fail(self, what):
        raise SystemExit(f"{self.process.args} {what}. Its log ends:\n{self.log.read_text()[-3000:]}")


class Vigil:
    """Gives up on processes that have neither published nor worked for a long time."""

    def __init__(self, processes):
        self._processes = processes
        self._cpu_seconds, self._deadline = 0.0, time.monotonic() + PATIENCE

    def check(self, missing):
        for process in self._processes:
            process.sample()
        if time.monotonic() > self._deadline:
            used = sum(process.cpu_seconds() for process in self._processes)
            if used - self._cpu_seconds < PATIENCE / 10:
                self._processes[0].fail(f"went quiet with {missing} still to come")
            self._cpu_seconds, self._deadline = used, time.monotonic() + PATIENCE


def last_allocation_time(namespace, workload, processes):
    """Waits until every experiment has an allocation that rests on all its batches."""
    awaited = Counter(experiment for experiment, _ in workload.plain_join)
    vigil, last = Vigil(processes), 0.0
    with namespace.reader("allocations", Decision) as read:
        while awaited:
            vigil.check(f"the last allocations of {len(awaited)} experiments")
            for when, decision in read():
                closed = decision.batches.fitted + decision.batches.skipped
                if decision.experiment in awaited and closed >= awaited[decision.experiment]:
                    del awaited[decision.experiment]
                    last = max(last, when)
    return last


def check_counts(namespace, workload, processes):
    """Every batch must equal the plain join's, and so also every other contender's."""
    awaited, vigil = set(workload.plain_join), Vigil(processes)
    with namespace.reader("batches", Closed) as read:
        while awaited:
            vigil.check(f"{len(awaited)} batches")
            for _, batch in read():
                key = batch.experiment, round(batch.start.timestamp() * 1000)
                counts = {arm: [c.exposures, c.conversions] for arm, c in batch.arms.items() if c.exposures}
                if counts != (right := dict(workload.plain_join.get(key, {}))):
                    processes[0].fail(f"counted {counts} in {key}, where the plain join counts {right}")
                awaited.discard(key)
