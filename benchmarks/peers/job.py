"""The job itself: first exposure, window join, batches, and a decision with `orts`."""

import json
from collections import Counter, defaultdict
from datetime import UTC, datetime
from time import process_time

from confluent_kafka import Producer
from orts import LogisticBandit

from benchmarks.peers.settings import JOB, calm_collector, mark

GOAL = {key: definition["goal"] for key, definition in JOB.experiments.items()}
BATCH, WINDOW = JOB.batch, JOB.window
OPEN_FOR = JOB.batch + JOB.window + JOB.grace


class Experiments:
    """Open batches and posteriors. A batch closes when the slowest partition has passed it."""

    def __init__(self):
        # start -> experiment -> arm -> [exposures, conversions]
        self.open = defaultdict(lambda: defaultdict(lambda: defaultdict(lambda: [0, 0])))
        self._next_closing = [0] * JOB.partitions
        self._bandits = defaultdict(LogisticBandit)
        self._outcomes = defaultdict(Counter)
        self._producer = Producer({"bootstrap.servers": JOB.kafka})
        self._deciding = 0.0
        calm_collector()

    def tally(self, experiment, time, arm, exposures, conversions):
        counts = self.open[time - time % BATCH][experiment][arm]
        counts[0] += exposures
        counts[1] += conversions

    def advance(self, partition, time):
        if time <= self._next_closing[partition]:
            return
        self._next_closing[partition] = time + (OPEN_FOR - time) % BATCH
        if due := sorted(start for start in self.open if start + OPEN_FOR < min(self._next_closing)):
            before = process_time()
            self._decide(due)
            self._deciding += process_time() - before
            mark("deciding", cpu_seconds=self._deciding)

    def _decide(self, due):
        changed = set()
        for start in due:
            for experiment, arms in self.open.pop(start).items():
                if seen := {arm: counts for arm, counts in arms.items() if counts[0]}:
                    self._close(experiment, start, seen)
                    changed.add(experiment)
        for experiment in changed:
            shares = (
                self._bandits[experiment].allocate(JOB.experiments[experiment]["arms"], floor=0.01).shares
            )
            self._publish("allocations", experiment, shares=shares, batches=self._outcomes[experiment])

    def _close(self, experiment, start, arms):
        outcome = "fitted" if self._bandits[experiment].update(arms) else "skipped"
        self._outcomes[experiment][outcome] += 1
        counts = {arm: {"exposures": n, "conversions": k} for arm, (n, k) in arms.items()}
        when = datetime.fromtimestamp(start / 1000, UTC).isoformat()
        self._publish("batches", experiment, start=when, outcome=outcome, arms=counts)

    def _publish(self, kind, experiment, **fields):
        self._producer.produce(
            f"{JOB.name}.{kind}", json.dumps({"experiment": experiment, **fields}), experiment
        )


class Join(Experiments):
    """One event at a time, in any order. A unit's state is plain data that a store can hold:

    [{experiment: [time, arm, converted]}, [[goal, time], ...]]
    """

    started = False

    def step(self, unit, event, partition):
        """Returns the unit's new state, or None if it did not change."""
        if not self.started:
            self.started = True
            mark("start")
        unit = unit or [{}, []]
        time = event["time"]
        if event["type"] == "exposure":
            changed = self._expose(unit, event["experiment"], event["arm"], time)
        else:
            changed = self._convert(unit, event["goal"], time)
        self.advance(partition, time)
        return unit if changed else None

    def _expose(self, unit, experiment, arm, time):
        firsts, conversions = unit
        if first := firsts.get(experiment):
            if [time, arm] >= first[:2]:
                return False
            self.tally(experiment, first[0], first[1], -1, -first[2])
        converted = bool(conversions) and any(
            goal == GOAL[experiment] and time <= when <= time + WINDOW for goal, when in conversions
        )
        firsts[experiment] = [time, arm, converted]
        self.tally(experiment, time, arm, 1, converted)
        return True

    def _convert(self, unit, goal, time):
        firsts, conversions = unit
        conversions.append([goal, time])
        for experiment, first in firsts.items():
            if not first[2] and GOAL[experiment] == goal and first[0] <= time <= first[0] + WINDOW:
                first[2] = True
                self.tally(experiment, first[0], first[1], 0, 1)
        return True
