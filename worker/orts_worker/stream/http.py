"""The read-only HTTP endpoints."""

from collections.abc import AsyncIterator, Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from functools import partial
from typing import TYPE_CHECKING

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler
from prometheus_client.exposition import CONTENT_TYPE_PLAIN_0_0_4

from orts_worker.messages.errors import Failure
from orts_worker.messages.flags import FlagdFlags, GrowthBookFeatures
from orts_worker.messages.outputs import Allocation
from orts_worker.stream.folding.published import Published
from orts_worker.stream.page.routes import Page
from orts_worker.stream.responses import Body, respond
from orts_worker.stream.settings import Settings
from orts_worker.stream.vitals import Vitals

if TYPE_CHECKING:
    from orts_worker.stream.metrics.scrape import Metrics


def worker_routes(vitals: Vitals, published: Published, metrics: "Metrics") -> list[web.RouteDef]:
    """The metrics and the probes of a process that has shards."""

    async def scrape(request: web.Request) -> web.Response:
        pieces = await metrics.scrape()
        return await respond(request, lambda: Body(b"".join(pieces)), CONTENT_TYPE_PLAIN_0_0_4)

    async def healthy(_: web.Request) -> web.Response:
        return _probe_answer(vitals.faults())

    async def ready(_: web.Request) -> web.Response:
        unread = [f"cannot read the allocations: {published.problem}"] if published.problem else []
        return _probe_answer([*vitals.waiting.values(), *unread])

    return [web.get("/metrics", scrape), web.get("/healthz", healthy), web.get("/readyz", ready)]


def read_only_routes(settings: Settings, published: Published) -> list[web.RouteDef]:
    """What any process can answer from the allocations topic."""

    def every_experiment(encode: Callable[[list[Allocation]], bytes]) -> Handler:
        # With one thread, those who poll together share one rendering.
        thread = ThreadPoolExecutor(1, "documents")
        last: tuple[dict[str, Allocation], Body] | None = None

        def render(allocations: dict[str, Allocation]) -> Body:
            nonlocal last
            if last is None or last[0] != allocations:
                plain = encode([allocations[key] for key in sorted(allocations)])
                last = allocations, last[1] if last and last[1].plain == plain else Body(plain)
            return last[1]

        async def handle(request: web.Request) -> web.Response:
            return await respond(request, partial(render, held().copy()), "application/json", thread)

        return handle

    async def one_experiment(request: web.Request) -> web.Response:
        if (allocation := held().get(request.match_info["key"])) is None:
            raise web.HTTPNotFound(text="there is no such experiment\n")
        return web.json_response(body=msgspec.json.encode(allocation))

    def held() -> dict[str, Allocation]:
        # An empty answer would tell a flag service that every flag is gone.
        if not published.loaded.is_set():
            raise web.HTTPServiceUnavailable(text="the allocations are not loaded yet\n")
        return published.latest

    growthbook = every_experiment(GrowthBookFeatures().encode)
    return [
        *Page(settings, published).routes(),
        web.get("/experiments", every_experiment(_json_array)),
        web.get("/experiments/{key:.+}", one_experiment),
        web.get("/flags/flagd", every_experiment(FlagdFlags().encode)),
        web.get("/flags/growthbook", growthbook),
        # Where a stock GrowthBook SDK looks, whatever its client key.
        web.get("/api/features/{client_key}", growthbook),
    ]


@asynccontextmanager
async def listening(settings: Settings, routes: Iterable[web.RouteDef]) -> AsyncIterator[None]:
    app = web.Application()
    app.add_routes(routes)
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.2)
    await runner.setup()
    try:
        try:
            await web.TCPSite(runner, *settings.http_address).start()
        except OSError as error:
            raise Failure(
                f"cannot listen on {settings.http} ({error.strerror}); set another with --http"
            ) from None
        yield
    finally:
        await runner.cleanup()


def _json_array(allocations: list[Allocation]) -> bytes:
    # One call for them all would keep the interpreter from the event loop until it returned.
    return b"".join([b"[", b",".join([msgspec.json.encode(each) for each in allocations]), b"]"])


def _probe_answer(problems: Iterable[str]) -> web.Response:
    lines = "".join(f"{problem}\n" for problem in problems)
    return web.Response(status=503 if lines else 200, text=lines or "ok\n")
