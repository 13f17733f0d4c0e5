"""Sets up the interpreter for each kind of process, and runs the event loop of `run` and `serve`.

Every command imports this, so it loads nothing slow until it must.
"""

import atexit
import gc
import os
import signal
import sys
from collections.abc import Awaitable, Callable

# How many new objects start a garbage collection. Imports and decoding make millions that hold no cycles,
# so collections are rare. Those of `serve` are small and frequent, and so hold up no answer for long.
_COMMAND_GC_THRESHOLD, _WORKER_GC_THRESHOLD, _SERVE_GC_THRESHOLD = 50_000, 200_000, 700
# How long a busy thread may keep the interpreter from the event loop.
_SWITCH_SECONDS = 0.002


def tune_for_command() -> None:
    """Call this first in every process, before numpy loads."""
    # Once glibc has freed a block this large, it reuses smaller ones instead of mapping new pages for each.
    bytes(24 << 20)
    gc.set_threshold(_COMMAND_GC_THRESHOLD)
    # An exit need collect nothing.
    atexit.register(gc.freeze)
    # The matrices are small, so more threads would only spin.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")


def tune_for_worker() -> None:
    """Call this once a worker has started. What exists by then is never collected."""
    gc.freeze()
    gc.set_threshold(_WORKER_GC_THRESHOLD)
    sys.setswitchinterval(_SWITCH_SECONDS)


def tune_for_serve() -> None:
    """Call this once `serve` has started. What exists by then is never collected."""
    gc.freeze()
    gc.set_threshold(_SERVE_GC_THRESHOLD)


def run_event_loop(main: Callable[[], Awaitable[None]]) -> None:
    """Run `main` on uvloop, and abandon the tasks that it leaves. The process must then exit."""
    import asyncio

    import uvloop

    # Not `faust.Worker` or `uvloop.run`, which wait at the end for tasks of aiokafka's that never finish.
    loop = uvloop.new_event_loop()
    asyncio.set_event_loop(loop)
    try:
        loop.run_until_complete(main())
    finally:
        # Those tasks would complain as they are destroyed.
        loop.set_exception_handler(lambda *_: None)
        sys.unraisablehook = lambda _: None


def on_stop_signal(stop: Callable[[], object]) -> None:
    """Have the running event loop call `stop` at SIGTERM or SIGINT."""
    import asyncio

    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop)
