"""The Faust app: an agent that folds the shard log, beside the loops that feed it."""

import asyncio
import gc
import signal
import sys
from collections.abc import AsyncIterable
from typing import Any

import faust
import faust.app
import uvloop

from orts_worker.client.compacted import follow_compacted
from orts_worker.stream.deployment.control import open_control
from orts_worker.stream.deployment.preconditions import check_eviction
from orts_worker.stream.folding.published import Published
from orts_worker.stream.folding.shards import Delivery, Shards
from orts_worker.stream.http import serve_http
from orts_worker.stream.ingest.rounds import Ingest
from orts_worker.stream.metrics.scrape import Metrics
from orts_worker.stream.settings import Settings
from orts_worker.stream.vitals import Vitals

_SHUTDOWN_SECONDS = 3.0
# Ingest makes and drops millions of objects that hold no cycles.
_GC_THRESHOLD = 200_000
_REUSED_BLOCK = 24 << 20


class _App(faust.App):
    """Faust without its own Kafka clients, pages and data folder. docs/architecture.md gives the reasons."""

    class BootStrategy(faust.app.BootStrategy):
        enable_kafka = False
        enable_web = False
        enable_sensors = False

    async def on_first_start(self) -> None:
        self.flow_control.resume()

    async def on_started(self) -> None:
        pass


def run_worker(settings: Settings) -> None:
    """Run until SIGTERM or SIGINT, then checkpoint and return. An error in any loop is raised."""
    # Not `uvloop.run`, which waits at the end for every task. Some of Faust's and aiokafka's never finish.
    loop = uvloop.new_event_loop()
    asyncio.set_event_loop(loop)
    try:
        loop.run_until_complete(_until_signalled(settings))
    finally:
        loop.set_exception_handler(lambda *_: None)
        sys.unraisablehook = lambda _: None


async def _until_signalled(settings: Settings) -> None:
    loop = asyncio.get_running_loop()
    working = asyncio.ensure_future(_work(settings))
    signalled = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, signalled.set)
    await asyncio.wait(
        [working, asyncio.ensure_future(signalled.wait())], return_when=asyncio.FIRST_COMPLETED
    )
    working.cancel()
    # With a server away the last checkpoint cannot be made. Nothing is lost: the log still holds it all.
    await asyncio.wait([working], timeout=_SHUTDOWN_SECONDS)
    if working.done() and not working.cancelled():
        working.result()


async def _work(settings: Settings) -> None:
    async with open_control(settings, create=True) as control:
        await check_eviction(control.redis)
        vitals, published = Vitals(), Published()
        shards = Shards(control, published, vitals)
        ingest = Ingest(control, shards, vitals)
        crashed: asyncio.Future[None] = asyncio.Future()

        # With `env={}`, variables such as BROKER_URL do not override us.
        app = _App(settings.name, env={}, loop=asyncio.get_running_loop())
        deliveries = app.channel()

        @app.agent(deliveries)
        async def fold(stream: AsyncIterable[Delivery]) -> None:
            async for delivery in stream:
                try:
                    if not crashed.done():
                        await shards.take(delivery)
                except Exception as error:
                    # Faust would go on to the next delivery, and this one would be lost.
                    crashed.set_exception(error)
                delivery.done.set()

        async def deliver(delivery: Delivery) -> None:
            await deliveries.send(value=delivery)

        async with serve_http(settings, vitals, published, Metrics(ingest, shards, vitals)):
            await app.start()
            _tune_memory()
            following = follow_compacted(settings.allocations_topic, published, **settings.kafka_options())
            await _first_error(
                [crashed, *map(asyncio.ensure_future, (ingest.run(), shards.run(deliver), following))]
            )


def _tune_memory() -> None:
    gc.freeze()
    gc.set_threshold(_GC_THRESHOLD)
    # Once glibc has freed a block this large, it reuses smaller ones instead of mapping new pages for each.
    bytes(_REUSED_BLOCK)


async def _first_error(loops: list[asyncio.Future[Any]]) -> None:
    try:
        done, _ = await asyncio.wait(loops, return_when=asyncio.FIRST_COMPLETED)
        done.pop().result()
    finally:
        for loop in loops[1:]:
            loop.cancel()
        await asyncio.wait(loops[1:], timeout=_SHUTDOWN_SECONDS)
