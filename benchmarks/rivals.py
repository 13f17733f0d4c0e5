"""Runs one of the programs in peers/ as its own process."""

import json
import os
import subprocess
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from benchmarks.measure import Result, Vigil, Watched, check_counts, last_allocation_time
from benchmarks.records import CLOSING_EVENTS
from benchmarks.topics import Namespace
from tests.servers import tethered


class Peer(NamedTuple):
    title: str
    module: str
    # What it imports from the peers' environment. Without one it runs in the project's.
    framework: str | None = None
    durable: bool = False

    def installed(self, python):
        probe = f"import importlib.util as u; raise SystemExit(not u.find_spec({self.framework!r}))"
        return not self.framework or subprocess.run([python, "-c", probe]).returncode == 0


PEERS = {
    "faust": Peer("Faust agent, plain dict", "faust_agent"),
    "faust-table": Peer("Faust agent, its table", "faust_agent", durable=True),
    "quix-store": Peer("Quix Streams, its state store", "quix_app", "quixstreams", durable=True),
    "quix-dict": Peer("Quix Streams, plain dict", "quix_app", "quixstreams"),
    "bytewax": Peer("Bytewax, plain dict", "bytewax_flow", "bytewax"),
    "pathway": Peer("Pathway, its tables", "pathway_tables", "pathway"),
    "fetch": Peer("aiokafka, only fetching", "fetch_only"),
}


def run_peer(peer, python, servers, events):
    workload = events.workload
    with Namespace(servers) as namespace, tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        namespace.create("batches")
        namespace.create("allocations")
        namespace.stamp_on_arrival("allocations")
        job = {
            "kafka": servers.kafka,
            "name": namespace.name,
            "topic": events.name,
            "folder": name,
            "durable": peer.durable,
            "records": workload.events + workload.partitions * CLOSING_EVENTS,
            "experiments": workload.definitions,
            **{field: getattr(workload, field) for field in ("partitions", "batch", "window", "grace")},
        }
        (folder / "job.json").write_text(json.dumps(job))
        # Pathway reports home only when one of its variables gives it a licence key or a server.
        env = {key: value for key, value in os.environ.items() if not key.startswith("PATHWAY_")}
        env |= {"BENCH_JOB": str(folder / "job.json"), "PYTHONPATH": str(Path(__file__).parents[1])}
        # On matrices this small, idle BLAS threads would only add to the peer's CPU time.
        env["OPENBLAS_NUM_THREADS"] = "1"
        with tethered([python, "-m", f"benchmarks.peers.{peer.module}"], folder / "log", env) as process:
            watched = Watched(process, folder / "log")
            start, cpu_before = _await_mark(folder / "start", watched)
            if peer.module == "fetch_only":
                end, cpu_after = _await_mark(folder / "end", watched)
                return Result(end - start, cpu_after - cpu_before, watched.peak_bytes)
            end, cpu_after = last_allocation_time(namespace, workload, [watched]), watched.cpu_seconds()
            check_counts(namespace, workload, [watched])
            _, deciding = _await_mark(folder / "deciding", watched)
            return Result(end - start, cpu_after - cpu_before, watched.peak_bytes, deciding)


def _await_mark(file, watched):
    vigil = Vigil([watched])
    while not file.exists():
        vigil.check(f"its {file.name}")
        time.sleep(0.05)
    return json.loads(file.read_text())
