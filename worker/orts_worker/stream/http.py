"""The read-only HTTP endpoints."""

from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import asynccontextmanager

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler
from prometheus_client.exposition import CONTENT_TYPE_PLAIN_0_0_4

from orts_worker.messages.errors import Failure
from orts_worker.messages.flags import flagd_flags, growthbook_features
from orts_worker.messages.outputs import Allocation
from orts_worker.stream.folding.published import Published
from orts_worker.stream.metrics.scrape import Metrics
from orts_worker.stream.settings import Settings
from orts_worker.stream.vitals import Vitals


@asynccontextmanager
async def serve_http(
    settings: Settings, vitals: Vitals, published: Published, metrics: Metrics
) -> AsyncIterator[None]:
    async def scrape(_: web.Request) -> web.Response:
        body = b"".join(await metrics.scrape())
        return web.Response(body=body, headers={"Content-Type": CONTENT_TYPE_PLAIN_0_0_4})

    async def healthy(_: web.Request) -> web.Response:
        return _verdict(f"the {loop} loop has stopped moving" for loop in vitals.stuck_loops())

    async def ready(_: web.Request) -> web.Response:
        unread = [f"cannot read the allocations: {published.problem}"] if published.problem else []
        return _verdict([*vitals.waiting.values(), *unread])

    def every_experiment(render: Callable[[list[Allocation]], object]) -> Handler:
        async def handle(_: web.Request) -> web.Response:
            return _json(render([allocation for _, allocation in sorted(held().items())]))

        return handle

    async def one_experiment(request: web.Request) -> web.Response:
        if (allocation := held().get(request.match_info["key"])) is None:
            raise web.HTTPNotFound(text="there is no such experiment\n")
        return _json(allocation)

    def held() -> dict[str, Allocation]:
        # An empty answer would tell a flag service that every flag is gone.
        if not published.loaded.is_set():
            raise web.HTTPServiceUnavailable(text="the allocations are not loaded yet\n")
        return published.held

    app = web.Application()
    app.add_routes(
        [
            web.get("/metrics", scrape),
            web.get("/healthz", healthy),
            web.get("/readyz", ready),
            web.get("/experiments", every_experiment(list)),
            web.get("/experiments/{key:.+}", one_experiment),
            web.get("/flags/flagd", every_experiment(flagd_flags)),
            web.get("/flags/growthbook", every_experiment(growthbook_features)),
        ]
    )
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


def _verdict(problems: Iterable[str]) -> web.Response:
    lines = "".join(f"{problem}\n" for problem in problems)
    return web.Response(status=503 if lines else 200, text=lines or "ok\n")


def _json(document: object) -> web.Response:
    return web.Response(body=msgspec.json.encode(document), content_type="application/json")
