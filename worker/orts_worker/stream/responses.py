"""Answers that a client need not fetch twice, and that are compressed if it asks."""

import asyncio
import gzip
import re
from collections.abc import Callable
from concurrent.futures import Executor
from functools import cached_property

from aiohttp import web
from xxhash import xxh3_64_hexdigest

_HEADERS = {"Cache-Control": "no-cache", "X-Content-Type-Options": "nosniff", "Vary": "Accept-Encoding"}
# A weight of 0 refuses the coding.
_ACCEPTS_GZIP = re.compile(r"gzip(?!\s*;\s*q=0\.?0*\s*(,|$))", re.IGNORECASE)


class Body:
    """The bytes of an answer, with their digest. It is compressed at most once, however often it is sent."""

    def __init__(self, plain: bytes) -> None:
        self.plain, self.digest = plain, xxh3_64_hexdigest(plain)

    @cached_property
    def zipped(self) -> bytes:
        return gzip.compress(self.plain, 1)


async def respond(
    request: web.Request,
    render: Callable[[], Body],
    content_type: str,
    thread: Executor | None = None,
    status: int = 200,
) -> web.Response:
    """Answer with what `render` gives, off the event loop, or with 304 if the client has that already."""
    zipped = bool(_ACCEPTS_GZIP.search(request.headers.get("Accept-Encoding", "")))
    known = {tag.value for tag in request.if_none_match or ()} if status == 200 else set()

    def encode() -> tuple[str, bytes | None]:
        body = render()
        return body.digest, None if body.digest in known else body.zipped if zipped else body.plain

    digest, data = await asyncio.get_running_loop().run_in_executor(thread, encode)
    headers = _HEADERS | {"ETag": f'W/"{digest}"'}
    if data is None:
        return web.Response(status=304, headers=headers)
    headers |= {"Content-Type": content_type} | ({"Content-Encoding": "gzip"} if zipped else {})
    return web.Response(status=status, body=data, headers=headers)
