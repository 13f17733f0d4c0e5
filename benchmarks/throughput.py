"""Races the worker against its peers over one backlog on real Kafka, or runs it alone on other shapes.

Time runs from the first fetch to the last allocation. Every contender's batches must equal a plain join's.
"""

import argparse
import os
import sys
from collections import deque
from contextlib import contextmanager
from functools import partial
from statistics import median

from benchmarks.deployment import run_ours
from benchmarks.measure import Result
from benchmarks.rivals import PEERS, run_peer
from benchmarks.topics import EventTopic, Namespace, real_servers
from benchmarks.workload import SHAPES, shaped

OURS = "orts-worker"
# Faust with its table takes several minutes a run, and the plain dict is the harder test.
USUAL_PEERS = [name for name in PEERS if name != "faust-table"]


@contextmanager
def backlog(servers, workload):
    with Namespace(servers) as namespace:
        events = EventTopic(namespace, workload)
        events.send_events()
        events.send_closing_events()
        # Also computes the join now, before any clock runs.
        print(f"{workload.events:,} events in {len(workload.plain_join):,} batches", file=sys.stderr)
        yield events


def race(servers, workload, contenders, runs):
    """Each contender's medians. They take turns, so that a slow spell of the machine falls on all alike."""
    results = {title: [] for title in contenders}
    with backlog(servers, workload) as events:
        # Or the first to run would share the cores with the disk's writing, and warm the broker for the rest.
        os.sync()
        deque(events.namespace.read_through("events"), maxlen=0)
        for _ in range(runs):
            for title, run in contenders.items():
                results[title].append(result := run(servers, events))
                print(f"  {title}: {result.seconds:.2f} s, {result.cpu_seconds:.2f} CPU s", file=sys.stderr)
    return {title: Result(*map(median, zip(*each, strict=True))) for title, each in results.items()}


def print_table(rows):
    """`rows` holds (title, events, result). Ratios are of time per event, against the first row."""
    _, base_events, base = rows[0]
    table = []
    for title, events, (seconds, cpu_seconds, peak_bytes, deciding) in rows:
        scale = base_events / events
        cells = {
            "": title,
            "events/s": f"{events / seconds:,.0f}",
            "seconds": f"{seconds:.2f}",
            "CPU seconds": f"{cpu_seconds:.2f}",
            "peak MB": f"{peak_bytes / 1e6:,.0f}",
            "time ratio": f"{scale * seconds / base.seconds:.2f}x",
            "CPU ratio": f"{scale * cpu_seconds / base.cpu_seconds:.2f}x",
        }
        if any(result.deciding_seconds for *_, result in rows):
            cells["CPU ratio if `orts` were free"] = f"{(cpu_seconds - deciding) / base.cpu_seconds:.2f}x"
        table.append(cells)
    print("\n|", " | ".join(table[0]), "|\n|---|" + "--:|" * (len(table[0]) - 1))
    for cells in table:
        print("|", " | ".join(cells.values()), "|")


def against_peers(servers, options):
    contenders = {OURS: run_ours}
    for peer in map(PEERS.get, options.peers):
        python = options.peers_python if peer.framework else sys.executable
        if peer.installed(python):
            contenders[peer.title] = partial(run_peer, peer, python)
        else:
            print(f"Left out, since {peer.framework} is not installed: {peer.title}.")
    medians = race(servers, shaped("standard", options.events), contenders, options.runs)
    print_table([(title, options.events, result) for title, result in medians.items()])


def across_shapes(servers, options):
    rows = []
    for shape in dict.fromkeys(["standard", *(options.shape or SHAPES)]):
        workload = shaped(shape, options.events)
        rows.append((shape, workload.events, race(servers, workload, {shape: run_ours}, options.runs)[shape]))
    print_table(rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--events", type=int, default=1_000_000)
    parser.add_argument("--runs", type=int, default=3, help="report the medians of this many")
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=USUAL_PEERS)
    parser.add_argument(
        "--peers-python", default=sys.executable, help="one with the `bench` dependency group"
    )
    parser.add_argument("--shape", nargs="*", choices=SHAPES, help="the worker alone, on these or on all")
    options = parser.parse_args()
    with real_servers() as servers:
        (against_peers if options.shape is None else across_shapes)(servers, options)
    print(f"\nMedians of {options.runs}. Every batch of every run equalled the plain join's.")


if __name__ == "__main__":
    main()
