"""Races the worker against Kafka Streams over a shop's backlog on real Kafka, with default settings.

The worker's time runs from its first fetch to its last allocation, and the peer's from its first record to
its last. The counts of both must equal a plain join's.
"""

import argparse
import json
import tempfile
import time
from collections import defaultdict
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import get_args

import psutil

from benchmarks.deployment import run_ours
from benchmarks.measure import PATIENCE, Result, Watched
from benchmarks.records import CLOSING_EVENTS
from benchmarks.throughput import OURS, print_table, race
from benchmarks.topics import Namespace, real_servers
from benchmarks.workload import GOALS, Compression, Shop, arm_name, experiment_name, goal_name
from tests.servers import tethered
from tests.servers.jars import classpath
from tests.servers.support import need

PEER = Path(__file__).with_name("peers") / "kafka_streams"
STORES = {"memory": "Kafka Streams, in-memory store", "rocksdb": "Kafka Streams, RocksDB"}
WORKLOADS = {
    "shop": ("Segment messages of 1 KB, half of them page views", {}),
    "native": (
        "The same visitors in native events, with no page views or logins",
        {"encoding": "native", "page_views": 0},
    ),
}


def run_streams(store, servers, events):
    workload = events.workload
    with Namespace(servers) as namespace, tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        job = {
            "kafka": servers.kafka,
            "name": namespace.name,
            "topic": events.name,
            "folder": name,
            "rocksdb": store == "rocksdb",
            "records": workload.events + workload.partitions * CLOSING_EVENTS,
            "batch": workload.batch,
            "window": workload.window,
            "experiments": {experiment_name(n): n for n in range(workload.experiments)},
            "arms": {arm_name(n): n for n in range(workload.arms)},
            "goals": {goal_name(n): n for n in range(GOALS)},
            "goalOf": [n % GOALS for n in range(workload.experiments)],
        }
        (folder / "job.json").write_text(json.dumps(job))
        java = [
            need("java"),
            "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn",
            "-cp",
            classpath(PEER / "pom.xml"),
        ]
        command = [*java, PEER / "StreamsJoin.java", folder / "job.json", folder / "result.json"]
        with tethered(list(map(str, command)), folder / "log") as process:
            watched, deadline = Watched(process, folder / "log"), time.monotonic() + 10 * PATIENCE
            while process.poll() is None and time.monotonic() < deadline:
                with suppress(psutil.Error):
                    watched.peak_bytes = max(
                        watched.peak_bytes, psutil.Process(process.pid).memory_info().rss
                    )
                time.sleep(0.1)
            if process.poll() != 0:
                watched.fail("did not finish")
        result, counted = json.loads((folder / "result.json").read_text()), defaultdict(dict)
        for experiment, start, arm, exposures, conversions in result["tallies"]:
            if exposures:
                counted[experiment_name(experiment), start][arm_name(arm)] = [exposures, conversions]
        if counted != workload.plain_join:
            watched.fail("did not count what the plain join counts")
        return Result(result["seconds"], result["cpu_seconds"], watched.peak_bytes)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--events", type=int, default=3_000_000)
    parser.add_argument("--runs", type=int, default=3, help="report the medians of this many")
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--stores", nargs="*", choices=STORES, default=list(STORES), help="of the peer")
    parser.add_argument("--compression", choices=get_args(Compression), default="none", help="of the topic")
    options = parser.parse_args()
    contenders = {OURS: run_ours} | {STORES[store]: partial(run_streams, store) for store in options.stores}
    with real_servers() as servers:
        for title, changes in map(WORKLOADS.get, options.only):
            shop = Shop(options.events, compression=options.compression, **changes)
            medians = race(servers, shop, contenders, options.runs)
            print(f"\n{title}:")
            print_table([(name, options.events, result) for name, result in medians.items()])
    print(f"\nMedians of {options.runs}. Every batch of every run equalled the plain join's.")


if __name__ == "__main__":
    main()
