"""Runs `serve`. It needs neither server in order to start, and waits out any outage."""

import asyncio
import logging
from collections.abc import Iterator

import msgspec
from aiohttp import web
from prometheus_client import CollectorRegistry, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.exposition import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from prometheus_client.registry import Collector

from orts_worker.client.compacted import follow_compacted
from orts_worker.client.newest import NewestAllocations
from orts_worker.client.sticky import StickyArms
from orts_worker.messages.errors import Failure, InvalidInput
from orts_worker.messages.outputs import Allocation
from orts_worker.stream.clients.redis import open_redis
from orts_worker.stream.deployment.store import Store
from orts_worker.stream.folding.published import Published
from orts_worker.stream.http import listening, read_only_routes
from orts_worker.stream.process import on_stop_signal, run_event_loop, tune_for_serve
from orts_worker.stream.serving.evaluator import Evaluator
from orts_worker.stream.serving.exposure_format import exposure_topic
from orts_worker.stream.serving.exposure_queue import ExposureQueue
from orts_worker.stream.serving.ofrep import Ofrep, is_loopback
from orts_worker.stream.settings import MOST_SHARDS, Settings

log = logging.getLogger(__name__)

_DRAIN_SECONDS = 10.0
_WAIT_SECONDS = 3.0


class Server(Collector):
    """The parts of one `serve` process, and what its probes and metrics say of them."""

    def __init__(self, settings: Settings) -> None:
        if not settings.serve_token and not is_loopback(settings.http_address[0]):
            raise InvalidInput(
                f"anyone who can reach {settings.http} could add exposures; "
                "set ORTS_SERVE_TOKEN, or listen on 127.0.0.1"
            )
        self._settings = settings
        self._topic, format_ = exposure_topic(settings)
        self._published = Published()
        self._sticky = StickyArms(settings)
        self._exposures = ExposureQueue(settings, self._topic)
        self._evaluator = Evaluator(self._sticky, format_, self._exposures)
        self._registry = CollectorRegistry()
        self._registry.register(self)
        ProcessCollector("orts", registry=self._registry)

    async def run(self) -> None:
        """Answer until SIGTERM or SIGINT, and then hand the last exposures to Kafka."""
        settings, signalled = self._settings, asyncio.Event()
        on_stop_signal(signalled.set)
        following = follow_compacted(settings.allocations_topic, self._published, **settings.kafka_options())
        loops = (signalled.wait(), following, self._sticky.run(), self._exposures.run())
        tasks = [asyncio.ensure_future(loop) for loop in loops]
        loading = asyncio.ensure_future(load_from_redis(settings, self._published))
        async with listening(settings, self._routes()):
            tune_for_serve()
            log.info("serving on %s, with exposures to %s", settings.http, self._topic)
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        loading.cancel()
        await self._exposures.drain(_DRAIN_SECONDS)
        done.pop().result()
        if unsent := len(self._exposures):
            raise Failure(f"{unsent:,} exposures are lost, since Kafka did not take them before the end")

    def collect(self) -> Iterator[Metric]:
        evaluations = CounterMetricFamily(
            "orts_serve_evaluations",
            "Arms given, by whether each was kept and what became of its exposure.",
            labels=["sticky", "exposure"],
        )
        for sticky in (True, False):
            for delivery in ("queued", "delayed", "lost", None):
                evaluations.add_metric(
                    [str(sticky).lower(), delivery or "none"], self._evaluator.counts[sticky, delivery]
                )
        yield evaluations
        yield CounterMetricFamily(
            "orts_serve_exposures_produced", "Exposures that Kafka has.", self._exposures.produced
        )
        yield GaugeMetricFamily(
            "orts_serve_exposures_waiting", "Exposures held in memory.", len(self._exposures)
        )
        yield GaugeMetricFamily(
            "orts_serve_degraded", "1 while /readyz names a problem.", bool(self._problems())
        )

    def _routes(self) -> list[web.RouteDef]:
        async def healthy(_: web.Request) -> web.Response:
            return web.Response(text="ok\n")

        async def ready(_: web.Request) -> web.Response:
            # It can answer through an outage, so it stays in its load balancer.
            status = 200 if self._published.loaded.is_set() else 503
            return web.Response(status=status, text="\n".join(self._problems() or ["ok"]) + "\n")

        async def scrape(_: web.Request) -> web.Response:
            return web.Response(
                body=generate_latest(self._registry), headers={"Content-Type": CONTENT_TYPE_PLAIN_0_0_4}
            )

        return [
            *Ofrep(self._published, self._evaluator, self._settings.serve_token).routes(),
            *read_only_routes(self._settings, self._published),
            web.get("/healthz", healthy),
            web.get("/readyz", ready),
            web.get("/metrics", scrape),
        ]

    def _problems(self) -> list[str]:
        unread, waiting = self._published.problem, len(self._exposures)
        problems = [
            unread and f"cannot read the allocations: {unread}",
            self._sticky.problem,
            f"{waiting:,} exposures wait for Kafka" if self._exposures.is_delayed() else None,
        ]
        return [problem for problem in problems if problem]


def run_server(settings: Settings) -> None:
    run_event_loop(lambda: Server(settings).run())


async def load_from_redis(settings: Settings, allocations: NewestAllocations[Allocation]) -> None:
    """Return once the allocations are loaded, from either server. Kafka gets a head start."""
    while True:
        await asyncio.sleep(_WAIT_SECONDS)
        if allocations.loaded.is_set():
            return
        stored: dict[str, bytes] = {}
        try:
            async with open_redis(settings) as redis:
                # Only Kafka knows how many shards there are.
                for shard in range(MOST_SHARDS):
                    stored |= await Store(redis, settings.name, shard).allocations()
            held = {key: msgspec.json.decode(value, type=Allocation) for key, value in stored.items()}
        except (Failure, msgspec.DecodeError) as error:
            log.warning("cannot read the allocations from Redis either: %s", error)
            continue
        if held and not allocations.loaded.is_set():
            log.warning("answering by the allocations in Redis until Kafka can be read")
            allocations.latest = held
            allocations.loaded.set()
