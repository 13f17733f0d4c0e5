"""The Faust app that hosts a worker. It starts the services, stops them, and ends them all when one fails."""

import asyncio
from contextlib import suppress

import faust
import faust.app

from orts_worker.client.compacted import follow_compacted
from orts_worker.stream.deployment.control import Control, open_control
from orts_worker.stream.deployment.preconditions import check_eviction
from orts_worker.stream.folding.published import Published
from orts_worker.stream.folding.shards import Shards
from orts_worker.stream.http import listening, read_only_routes, worker_routes
from orts_worker.stream.ingest.rounds import Ingest
from orts_worker.stream.metrics.scrape import Metrics
from orts_worker.stream.process import on_stop_signal, run_event_loop, tune_for_worker
from orts_worker.stream.service import Service
from orts_worker.stream.settings import Settings
from orts_worker.stream.threads import WorkThreads
from orts_worker.stream.vitals import Vitals

_SHUTDOWN_SECONDS = 8.0


class _App(faust.App):
    """Faust without its own Kafka clients, pages and data folder. docs/architecture.md gives the reasons."""

    class BootStrategy(faust.app.BootStrategy):
        enable_kafka = False
        enable_web = False
        enable_sensors = False

    async def on_first_start(self) -> None:
        pass

    async def on_started(self) -> None:
        pass


class _Worker(Service):
    """Serves HTTP and follows the allocations, around the two stages. Ingest stops before the shards."""

    def __init__(self, control: Control) -> None:
        super().__init__()
        self._settings = control.settings
        self._published, self._vitals = Published(), Vitals()
        threads = WorkThreads()
        self._shards = Shards(control, self._published, self._vitals, threads)
        self._ingest = Ingest(control, self._shards, self._vitals, threads)

    def on_init_dependencies(self) -> list[Service]:
        return [self._shards, self._ingest]

    async def on_start(self) -> None:
        metrics = Metrics(self._ingest, self._shards, self._vitals)
        routes = worker_routes(self._vitals, self._published, metrics)
        routes += read_only_routes(self._settings, self._published)
        await self.add_async_context(listening(self._settings, routes))
        await self._ingest.introduce()
        tune_for_worker()

    @Service.task
    async def _follow_allocations(self) -> None:
        settings = self._settings
        await follow_compacted(settings.allocations_topic, self._published, **settings.kafka_options())


def run_worker(settings: Settings) -> None:
    """Run until SIGTERM or SIGINT, then checkpoint and return. An error in any service is raised."""
    with suppress(asyncio.CancelledError):
        run_event_loop(lambda: _host(settings))


async def _host(settings: Settings) -> None:
    hosting = asyncio.current_task()
    assert hosting
    on_stop_signal(hosting.cancel)
    # The connections outlast the app, and an error that passes through them gains the server's name.
    async with open_control(settings, create=True) as control:
        await check_eviction(control.redis)
        # With `env={}`, variables such as BROKER_URL do not override us.
        app = _App(settings.name, env={}, loop=asyncio.get_running_loop())
        app.add_dependency(_Worker(control))
        try:
            await app.start()
            await app.wait_until_stopped()
            if app.crash_reason:
                raise app.crash_reason
        finally:
            # With a server away the last checkpoint cannot be made. The log still holds all that it would.
            await asyncio.wait([asyncio.ensure_future(app.stop())], timeout=_SHUTDOWN_SECONDS)
