"""What the benchmark tells a peer, and how the peer says when it began. Times are in milliseconds."""

import gc
import json
import os
import time
from pathlib import Path
from types import SimpleNamespace

JOB = SimpleNamespace(**json.loads(Path(os.environ["BENCH_JOB"]).read_text()))


def calm_collector():
    gc.freeze()
    gc.set_threshold(100_000)


def mark(name, seconds=None, cpu_seconds=None):
    draft = Path(JOB.folder, "mark")
    draft.write_text(json.dumps([seconds or time.time(), cpu_seconds or time.process_time()]))
    draft.rename(draft.with_name(name))
