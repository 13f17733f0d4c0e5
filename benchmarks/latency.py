"""How soon the worker answers on real Kafka, what it costs when idle, and what a second worker takes over."""

import argparse
import time
from collections import defaultdict

import numpy as np

from benchmarks.deployment import deployed, work_off_backlog
from benchmarks.measure import check_counts, last_allocation_time
from benchmarks.records import keyed_records
from benchmarks.throughput import backlog
from benchmarks.topics import Closed, Decision, EventTopic, Namespace, real_servers
from benchmarks.workload import HOUR, SECOND, Workload, arm_name, experiment_name
from tests.servers import wait_for

TICK = 0.005


def closing_delay(servers, options):
    """From the instant when a batch is due to its allocation, under live traffic stamped as it is sent.

    That includes the wait for enough later events on every partition, which is long only in a trickle.
    """
    workload = Workload(
        options.rate * options.seconds, batch=SECOND, window=SECOND, grace=0, encoding="untimed"
    )
    records = list(keyed_records(workload))
    with Namespace(servers) as namespace:
        events = EventTopic(namespace, workload)
        with deployed(servers, events) as deployment:
            deployment.apply()
            deployment.settle()
            start = time.time()
            _send_at_rate(events, records, options.rate)
            rate = len(records) / (time.time() - start)
            deployment.settle()
            delays = _closing_delays(deployment.namespace, workload)
    median, p99 = np.percentile(delays, [50, 99]) * 1000
    what = f"from a batch falling due to its allocation, at {rate:,.0f} events/s"
    return what, f"median {median:.0f} ms, p99 {p99:.0f} ms, over {len(delays):,} batches"


def _send_at_rate(events, records, rate):
    start, sent = time.monotonic(), 0
    while sent < len(records):
        time.sleep(TICK)
        due = int((time.monotonic() - start) * rate)
        events.send(records[sent:due])
        sent = due
    events.flush()


def _closing_delays(namespace, workload):
    """Each closed batch is answered by the first allocation that rests on it."""
    decisions = defaultdict(list)
    for when, decision in namespace.published("allocations", Decision):
        if decision.batches.last:
            decisions[decision.experiment].append((when, decision.batches.last))
    open_for = (workload.batch + workload.window + workload.grace) / SECOND
    return [
        min(when for when, last in decisions[batch.experiment] if last >= batch.start)
        - (batch.start.timestamp() + open_for)
        for _, batch in namespace.published("batches", Closed)
    ]


def closing_together(servers, _):
    workload = Workload(200_000, experiments=1000, span=HOUR, window=2 * HOUR, grace=2 * HOUR)
    assert len(workload.plain_join) == workload.experiments
    with Namespace(servers) as namespace:
        events = EventTopic(namespace, workload)
        with deployed(servers, events) as deployment:
            deployment.apply()
            events.send_events()
            deployment.settle()
            [before], start = deployment.cpu_seconds(), time.time()
            events.send_closing_events()
            end = last_allocation_time(deployment.namespace, workload, deployment.workers)
            [after] = deployment.cpu_seconds()
            check_counts(deployment.namespace, workload, deployment.workers)
    return (
        "1,000 experiments closing at once",
        f"published in {end - start:.2f} s ({after - before:.2f} CPU seconds)",
    )


def idle(servers, options):
    with Namespace(servers) as namespace:
        events = EventTopic(namespace, Workload(10_000))
        with deployed(servers, events) as deployment:
            deployment.apply()
            events.send_events()
            deployment.settle()
            busy, held = deployment.busy_share(options.seconds), deployment.workers[0].sample()
    return "an idle worker with 50 experiments", f"{busy:.1%} of a core, {held / 1e6:.0f} MB"


def second_worker(servers, options):
    workload = Workload(options.events)
    with backlog(servers, workload) as events, deployed(servers, events, workers=2) as deployment:
        deployment.settle()
        _, (first, second) = work_off_backlog(deployment, workload)
    what = f"a second worker's share of {workload.events:,} events"
    return what, f"{second / (first + second):.0%} ({second:.2f} of {first + second:.2f} CPU seconds)"


def kill_switch(servers, options):
    workload = Workload(2 * options.events)
    key, arm = experiment_name(0), arm_name(1)
    with backlog(servers, workload) as events, deployed(servers, events) as deployment:
        deployment.apply()
        start = time.time()
        deployment.command("disable", key, "--arm", arm)
        end = last_allocation_time(deployment.namespace, workload, deployment.workers)
        allocations = deployment.namespace.published("allocations", Decision)
        off = min(
            when for when, decision in allocations if decision.experiment == key and not decision.shares[arm]
        )
    what = f"from typing `disable` to its allocation, behind {workload.events:,} events"
    return what, f"{off - start:.2f} s, with {end - off:.1f} s of the backlog still to go"


def stopping(servers, options):
    with backlog(servers, Workload(options.events)) as events, deployed(servers, events) as deployment:
        deployment.apply()
        wait_for(lambda: deployment.namespace.published("batches", Closed))
        process, start = deployment.workers[0].process, time.monotonic()
        process.terminate()
        status = process.wait()
        return "from SIGTERM to exit, in a catch-up", f"{time.monotonic() - start:.2f} s, status {status}"


MEASURES = {
    "switch": kill_switch,
    "stopping": stopping,
    "closing": closing_delay,
    "together": closing_together,
    "idle": idle,
    "second": second_worker,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=MEASURES, default=list(MEASURES))
    parser.add_argument("--rate", type=int, default=100_000, help="of live traffic, in events per second")
    parser.add_argument("--seconds", type=int, default=20, help="of live traffic, and of idling")
    parser.add_argument("--events", type=int, default=1_000_000, help="shared by two workers")
    options = parser.parse_args()
    with real_servers() as servers:
        print("\n| | measured |\n|---|---|")
        for name in options.only:
            print("|", " | ".join(MEASURES[name](servers, options)), "|", flush=True)


if __name__ == "__main__":
    main()
