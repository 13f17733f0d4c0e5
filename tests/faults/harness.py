"""Feeds a stream with late events through faults, and holds the outcome against a calm and punctual run's.

python -m tests.faults.harness --faults 200 --seed 1
"""

import argparse
import math
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter, defaultdict
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

from redis import Redis

from tests.faults.late import Stragglers, plain_counts
from tests.faults.saboteur import COMMAND_STEPS, DIED, WORKER_STEPS
from tests.plain import HOUR, MINUTE, T0, counts, untidy_stream
from tests.servers import LocalKafka, LocalRedis, wait_for
from tests.stream.deployment import Deployment

SABOTEUR = [sys.executable, "-m", "tests.faults.saboteur"]
PATIENCE = 180
ARMS = ["control", "green", "blue"]
TOPICS = {"left": 3, "right": 2}
BATCH, WINDOW = 10 * MINUTE, 20 * MINUTE
JOINED = {"arms": ARMS, "goal": "purchase", "batch": "10m", "window": "20m", "grace": "30m"}
COUNTED = {"arms": ["A", "B"], "input": "counts"}
EXPERIMENTS = {
    "checkout": JOINED,
    "search": JOINED | {"decay": "auto"},
    "basket": JOINED | {"reward": "value"},
    "banner": COUNTED,
}
EVENTS_PER_PERIOD = 300
SHARDS = 3


class Run:
    """One deployment and its stream, which comes in periods of one batch each."""

    def __init__(self, servers, folder, seed):
        folder.mkdir()
        self.deployment = Deployment(servers, folder, shards=SHARDS, idle="60s", session_timeout="4s")
        self.trap = folder / "trap"
        self.seed, self.periods, self.events, self.counted = seed, 0, [], []
        self._stragglers = Stragglers(random.Random(seed))

    def begin(self):
        self.deployment.event_topics(**TOPICS)
        self.deployment.apply(EXPERIMENTS)
        self.start_worker()

    @property
    def workers(self):
        return [worker for worker in self.deployment.workers if worker.process.poll() is None]

    def start_worker(self):
        return self.deployment.start_worker(wait=False, command=SABOTEUR, SABOTAGE=str(self.trap))

    def feed(self):
        rng, start = random.Random(f"{self.seed}/{self.periods}"), T0 + self.periods * BATCH
        events = untidy_stream(
            EVENTS_PER_PERIOD, list(EXPERIMENTS)[:3], ARMS, "purchase", 1, HOUR, rng.random()
        )
        for event in events:
            event["time"] = start + (event["time"] - T0) % BATCH
            event["unit"] = f"{self.periods - rng.choice([0, 0, 0, 1, 5])}-{event['unit']}"
            if event["type"] == "conversion":
                event["value"] = rng.randrange(1, 100)
        cells = {arm: (1000, rng.randrange(20, 40)) for arm in COUNTED["arms"]}
        # Their batches closed some periods ago.
        self.send(self._stragglers.hold_back(events, delays=range(10, 16)), counts("banner", start, **cells))

    def send(self, events, counted):
        self.events += events
        self.counted.append(counted)
        self.periods += 1
        self.deployment.send([*events[::2], b"not JSON"], "left")
        self.deployment.send(events[1::2], "right")
        self.deployment.send([counted], "left", partition=0)

    def repeat_punctually(self, other):
        """Send what the other run was sent, each event in the period of its own time."""
        periods = defaultdict(list)
        for event in other.events:
            periods[(event["time"] - T0) // BATCH].append(event)
        for period, counted in enumerate(other.counted):
            self.send(periods[period], counted)

    def wait_until_current(self):
        """Until every worker is ready, and every shard has taken all that was sent."""
        wait_for(lambda: self.check_workers() and all(worker.ready() for worker in self.workers), PATIENCE)
        due = self.periods - 8
        for key in EXPERIMENTS:
            wait_for(
                lambda key=key: self.check_workers() and len(self.deployment.batches(key)) >= due, PATIENCE
            )

    def check_workers(self):
        for worker in self.deployment.workers:
            assert worker.process.poll() in (None, 0, DIED, -signal.SIGKILL), worker.log
            worker.may_fail = worker.process.poll() == DIED
        return True

    def outcome(self):
        deployment = self.deployment
        self.wait_until_current()
        deployment.advance(T0 + self.periods * BATCH + 2 * HOUR, TOPICS)
        outcome = {}
        for key in EXPERIMENTS:
            wait_for(
                lambda key=key: (
                    sum(map(deployment.status(key)["batches"].get, ("fitted", "skipped"))) >= self.periods
                ),
                PATIENCE,
            )
            if key != "banner":
                right = plain_counts(self.events, key, ARMS, "purchase", BATCH, WINDOW)
                wait_for(lambda key=key, right=right: deployment.batches(key) == right, PATIENCE)
            messages = sorted(self.audit(key), key=lambda batch: batch["revision"])
            audit = {batch["start"]: (batch["outcome"], batch["arms"]) for batch in messages}
            outcome[key] = deployment.batches(key), audit, deployment.status(key)["arms"]
        outcome["rejected"] = {(m["partition"], m["offset"]) for _, m in deployment.read("rejected")}
        return outcome

    def audit(self, key):
        return [batch for name, batch in self.deployment.read("batches") if name == key]

    def amendments(self):
        return sum(batch["revision"] > 0 for key in EXPERIMENTS for batch in self.audit(key))

    def check_allocations(self):
        def last_is_highest(key):
            messages = [message for message in self.deployment.allocations(key) if message]
            return messages[-1]["version"] == max(message["version"] for message in messages)

        for key in EXPERIMENTS:
            wait_for(lambda key=key: last_is_highest(key), PATIENCE)
        by_version = {}
        for key, message in self.deployment.read("allocations"):
            if message:
                shares = message["shares"]
                assert math.isclose(sum(shares.values()), 1) and min(shares.values()) >= 0.01, message
                assert by_version.setdefault((key, message["version"]), message) == message


class Faults:
    """Each public method is one fault. It leaves at least one worker running, and both servers."""

    def __init__(self, run, kafka, redis, rng):
        self._run, self._deployment, self._kafka, self._redis, self._rng = (
            run,
            run.deployment,
            kafka,
            redis,
            rng,
        )
        self._made = 0
        self._steps = []

    @classmethod
    def names(cls):
        return [name for name in vars(cls) if not name.startswith("_") and name != "names"]

    def kill(self):
        self._run.feed()
        # The moment is the fault: anywhere in the handling of what was just sent.
        time.sleep(self._rng.random() * 0.2)
        self._any_worker().kill()
        self._run.start_worker()

    def terminate(self):
        self._run.feed()
        assert self._any_worker().stop() == 0
        self._run.start_worker()

    def crash_between_steps(self):
        if not self._steps:
            self._steps = [f"{when}:{step}" for when in ("before", "after") for step in WORKER_STEPS]
            self._rng.shuffle(self._steps)
        workers = len(self._run.workers)
        self._spring(self._steps.pop())
        wait_for(lambda: len(self._run.workers) < workers, PATIENCE)
        self._run.start_worker()

    def failed_send(self):
        self._spring(f"refuse:{self._rng.choice(['shard-log', 'batches', 'allocations'])}")

    def scale(self):
        wanted = {1: 3, 3: 2, 2: SHARDS + 1}.get(len(self._run.workers), 1)
        while len(self._run.workers) > wanted:
            assert self._any_worker().stop() == 0
        while len(self._run.workers) < wanted:
            self._run.start_worker()

    def freeze(self):
        """It wakes with an allocation to publish, of an experiment that has since been removed."""
        key = self._new_key()
        self._deployment.apply({key: COUNTED})
        frozen = self._run.workers
        self._deployment.send([counts(key, T0, A=(100, 1), B=(100, 9))], "left", partition=0)
        self._run.feed()
        time.sleep(self._rng.random() * 0.1)
        for worker in frozen:
            worker.process.send_signal(signal.SIGSTOP)
        successor = self._run.start_worker()
        wait_for(successor.ready, PATIENCE)
        self._deployment.run("remove", key, "--yes")
        self._run.feed()
        for worker in frozen:
            worker.process.send_signal(signal.SIGCONT)
        self._run.wait_until_current()
        wait_for(lambda: self._deployment.allocations(key)[-1] is None, PATIENCE)
        assert successor.stop() == 0

    def kafka_restart(self):
        self._run.feed()
        self._rng.choice([self._kafka.stop, self._kafka.kill])()
        wait_for(lambda: not any(worker.ready() for worker in self._run.workers), PATIENCE)
        self._kafka.start()
        self._deployment.forget_readers()

    def redis_restart(self):
        self._run.feed()
        self._redis_command("SAVE")
        self._redis.kill()
        self._run.feed()
        wait_for(lambda: not all(worker.ready() for worker in self._run.workers), PATIENCE)
        self._redis.start()

    def redis_older_snapshot(self):
        self._redis_command("SAVE")
        for _ in range(3):
            self._run.feed()
        self._run.wait_until_current()
        self._redis.kill()
        self._redis.start()

    def redis_emptied(self):
        self._run.feed()
        self._redis_command("FLUSHALL")

    def crash_in_apply(self):
        key = self._new_key()
        self._deployment.apply({key: COUNTED}, "--dry-run")
        self._crash_and_repeat("apply", self._deployment.folder / "experiments.yaml")
        self._deployment.send([counts(key, T0, A=(100, 1), B=(100, 9))], "left")
        wait_for(lambda: self._deployment.batches(key) == {T0: {"A": (100, 1), "B": (100, 9)}}, PATIENCE)

    def crash_in_import(self):
        key, file = self._new_key(), self._deployment.folder / "export"
        self._deployment.apply({key: COUNTED})
        self._deployment.send([counts(key, T0, A=(100, 1), B=(100, 9))], "left")
        self._deployment.run("close", key, "--yes")
        before = self._deployment.status(key)
        self._deployment.run("export", key, "--output", file)
        self._deployment.run("remove", key, "--yes")
        self._crash_and_repeat("import", file, "--yes")
        after = self._deployment.status(key)
        assert after["arms"] == before["arms"] and after["version"] > before["version"]

    def crash_in_restore(self):
        """An export, with open batches, comes back in place of an experiment that has gone on since."""
        key, file = self._rng.choice(list(EXPERIMENTS)[:3]), self._deployment.folder / "export"
        self._deployment.run("export", key, "--output", file)
        self._run.feed()
        self._crash_and_repeat("import", file, "--yes", steps=[*COMMAND_STEPS, "backfill"])

    def backfill(self):
        self._run.feed()
        self._deployment.run(*self._any_backfill())

    def crash_in_backfill(self):
        self._run.feed()
        self._crash_and_repeat(*self._any_backfill(), steps=["backfill"])

    def _any_backfill(self):
        return "backfill", self._rng.choice(list(EXPERIMENTS)), "--since", self._rng.choice(["1m", "1d"])

    def _crash_and_repeat(self, *arguments, steps=COMMAND_STEPS):
        trap = self._deployment.folder / "command-trap"
        trap.write_text(f"{self._rng.choice(['before', 'after'])}:{self._rng.choice(steps)}")
        environment = self._deployment.environment | {"SABOTAGE": str(trap)}
        assert subprocess.run([*SABOTEUR, *arguments], env=environment, timeout=PATIENCE).returncode == DIED
        self._deployment.run(*arguments)

    def _spring(self, order):
        draft = self._run.trap.with_suffix(".draft")
        draft.write_text(order)
        draft.rename(self._run.trap)
        while self._run.trap.exists():
            self._run.feed()
            sent = self._run.periods
            wait_for(
                lambda sent=sent: (
                    not self._run.trap.exists() or len(self._deployment.batches("banner")) == sent
                ),
                PATIENCE,
            )

    def _any_worker(self):
        return self._rng.choice(self._run.workers)

    def _new_key(self):
        self._made += 1
        return f"extra-{self._made}"

    def _redis_command(self, command):
        with Redis.from_url(self._redis.url) as client:
            client.execute_command(command)


@contextmanager
def private_servers(folder):
    with LocalKafka(folder / "kafka") as kafka, LocalRedis(folder / "redis") as redis:
        yield kafka, redis, SimpleNamespace(kafka=kafka.address, redis_url=redis.url, real=True)


def prove(folder, faults, seed):
    rng = random.Random(seed)
    with private_servers(folder) as (kafka, redis, servers):
        disturbed = Run(servers, folder / "disturbed", seed)
        with disturbed.deployment:
            disturbed.begin()
            injector = Faults(disturbed, kafka, redis, rng)
            for number, fault in enumerate(faults, 1):
                disturbed.feed()
                disturbed.wait_until_current()
                print(
                    f"{time.strftime('%T')} {number}/{len(faults)} {fault}, {len(disturbed.workers)} workers",
                    flush=True,
                )
                getattr(injector, fault)()
            outcome = disturbed.outcome()
            disturbed.check_allocations()
            assert disturbed.amendments() > 0

        calm = Run(servers, folder / "calm", seed)
        with calm.deployment:
            calm.begin()
            calm.repeat_punctually(disturbed)
            expected = calm.outcome()
            assert calm.amendments() == 0
    assert len(outcome.pop("rejected")) == len(expected.pop("rejected")) == calm.periods
    assert outcome == expected
    return calm


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    rng, faults = random.Random(options.seed), []
    while len(faults) < options.faults:
        deck = [*Faults.names(), *["crash_between_steps"] * 4, "kill", "failed_send"]
        faults += rng.sample(deck, len(deck))
    faults = faults[: options.faults]
    folder = Path(tempfile.mkdtemp(prefix="orts-faults-"))
    print(f"the servers' and workers' logs are in {folder}")
    run = prove(folder, faults, options.seed)
    print(f"{len(faults)} faults, {len(run.events):,} events, {run.periods} periods: all equal")
    print(", ".join(f"{name} {count}" for name, count in sorted(Counter(faults).items())))


if __name__ == "__main__":
    main()
