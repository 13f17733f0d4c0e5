"""Answers for `/` and `/e/KEY`, from the allocations that this process holds and the journals in Redis."""

import asyncio
import logging
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple, TypeVar
from urllib.parse import quote

import msgspec
from aiohttp import web
from xxhash import xxh3_64_hexdigest

from orts_worker.counting.parts import Stored
from orts_worker.messages.errors import Failure
from orts_worker.messages.outputs import Allocation
from orts_worker.stream.clients.redis import open_redis
from orts_worker.stream.folding.published import Published
from orts_worker.stream.page.journals import claimed_stores, past_of, read_journals, version_of
from orts_worker.stream.responses import Body, respond
from orts_worker.stream.settings import Settings
from orts_worker.views import html
from orts_worker.views.charts import colours_of
from orts_worker.views.overview import Listing, OverviewRow
from orts_worker.views.spreadsheet import batches_csv
from orts_worker.views.subject import Subject

log = logging.getLogger(__name__)

# About 200,000 counts: all that a journal keeps, unless it has hundreds of arms or segments.
_JOURNAL_BYTES = 16 << 20
_REDIS_SECONDS = 5.0
_RETRY_SECONDS = 10.0
_DRAWINGS_KEPT = 64
_HTML = "text/html; charset=utf-8"
_UNREAD = "Kafka cannot be reached, so these figures may be out of date."

_T = TypeVar("_T")


class _Drawn(NamedTuple):
    # A digest of the allocation's figures that change when its closed batches do.
    basis: str
    drawing: html.Drawing


class Page:
    """Answers for the list of experiments and for each one's page. It lives as long as its process.

    All that takes time runs on one thread, so readers wait for each other and the loop for none of them.
    """

    def __init__(self, settings: Settings, published: Published) -> None:
        self._settings, self._published = settings, published
        self._thread = ThreadPoolExecutor(1, "page")
        # Only that thread touches the summaries.
        self._summaries: dict[str, OverviewRow] = {}
        self._drawn: dict[str, _Drawn] = {}
        # One experiment's batches are in memory at a time.
        self._reading = asyncio.Lock()
        self._retry_at = 0.0

    def routes(self) -> list[web.RouteDef]:
        return [web.get("/", self._list), web.get("/e/{key:.*}", self._one)]

    async def _list(self, request: web.Request) -> web.Response:
        if not self._published.loaded.is_set():
            return await self._loading(request, "./")
        query, held, notice = request.query, self._published.latest.copy(), self._notice
        page = int(number) if (number := query.get("page", "")[:9]).isdecimal() else 1

        def render() -> bytes:
            known = self._summaries
            self._summaries = {
                key: known[key] if key in known and known[key].allocation is each else OverviewRow.of(each)
                for key, each in held.items()
            }
            listing = Listing.of(self._summaries.values(), query.get("q", ""), query.get("show", ""), page)
            return html.list_page(listing, self._settings.name, notice)

        return await self._answer(request, render)

    async def _one(self, request: web.Request) -> web.Response:
        key, name = request.match_info["key"] or request.query.get("key", ""), self._settings.name
        # Links are relative, so that the page also works under a proxy's prefix.
        root = "../" * (request.rel_url.raw_path.count("/") - 1)
        if not self._published.loaded.is_set():
            return await self._loading(request, root)
        if (allocation := self._published.latest.get(key)) is None:
            text = f"Nothing is published as “{key}”. It may have been removed, or no worker has taken it up."
            return await self._answer(
                request, partial(html.message_page, "No such experiment", text, name, root), 404
            )
        if request.query.get("format") == "csv":
            return await self._csv(request, key)
        drawing = await self._drawing(allocation)
        return await self._answer(
            request, partial(html.experiment_page, allocation, drawing, name, self._notice, root)
        )

    async def _csv(self, request: web.Request, key: str) -> web.Response:
        async with self._reading:
            if (stored := await self._journals(key)) is None:
                raise web.HTTPServiceUnavailable(text="the batches cannot be read from Redis just now\n")
            response = await self._answer(
                request, lambda: batches_csv(past_of(key, stored, with_metrics=True))
            )
        response.content_type = "text/csv"
        response.headers["Content-Disposition"] = f"attachment; filename*=UTF-8''{quote(key, safe='')}.csv"
        return response

    async def _drawing(self, allocation: Allocation) -> html.Drawing | None:
        """The last one while nothing has closed or changed, and while Redis is away."""
        key, basis = allocation.experiment, _basis(allocation)
        if (drawn := self._drawn.get(key)) and drawn.basis == basis:
            return drawn.drawing
        async with self._reading:
            drawn = self._drawn.pop(key, None)
            if not (drawn and drawn.basis == basis) and (stored := await self._journals(key)) is not None:
                drawing = await self._in_thread(
                    lambda: html.draw(Subject(allocation, past_of(key, stored, with_metrics=False)))
                )
                # An allocation is published just before its checkpoint, so this may need drawing again.
                drawn = _Drawn(basis if version_of(stored) >= allocation.version else "", drawing)
            if drawn is None:
                return None
            self._drawn[key] = drawn
            if len(self._drawn) > _DRAWINGS_KEPT:
                del self._drawn[next(iter(self._drawn))]
            return drawn.drawing

    async def _journals(self, key: str) -> Stored | None:
        if time.monotonic() < self._retry_at:
            return None
        try:
            async with asyncio.timeout(_REDIS_SECONDS), open_redis(self._settings) as redis:
                stores = await claimed_stores(redis, self._settings.name)
                return await read_journals(stores, key, _JOURNAL_BYTES)
        except (Failure, TimeoutError) as error:
            log.warning("the page cannot read batches: %s", str(error) or "Redis does not answer")
            self._retry_at = time.monotonic() + _RETRY_SECONDS
            return None

    async def _loading(self, request: web.Request, root: str) -> web.Response:
        text = "The experiments are being read from Kafka. They will appear here by themselves."
        return await self._answer(
            request, partial(html.message_page, "Starting", text, self._settings.name, root), 503
        )

    async def _answer(
        self, request: web.Request, render: Callable[[], bytes], status: int = 200
    ) -> web.Response:
        return await respond(request, lambda: Body(render()), _HTML, self._thread, status)

    async def _in_thread(self, work: Callable[[], _T]) -> _T:
        return await asyncio.get_running_loop().run_in_executor(self._thread, work)

    @property
    def _notice(self) -> str | None:
        return _UNREAD if self._published.problem else None


def _basis(allocation: Allocation) -> str:
    closed = allocation.batches, allocation.arms, allocation.history[-1:], colours_of(allocation)
    return xxh3_64_hexdigest(msgspec.msgpack.encode(closed))
