"""Keeps each unit in its first arm, in a Redis that all routers share."""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Sequence
from contextlib import AsyncExitStack
from hashlib import sha256
from typing import Any, NamedTuple, NoReturn

from orts_worker.client.routing import Routing
from orts_worker.connections.access import Access

log = logging.getLogger(__name__)

# A value is 1 or 0, for whether the unit has seen its arm, and then the arm. The window starts anew when it
# first sees it. A full Redis still answers for the units that it has, and with '' for the others.
_KEEP = """
local arms = {}
for n, key in ipairs(KEYS) do
  local wanted, window, withdrawn = unpack(ARGV, 3 * n - 2, 3 * n)
  local held, value = redis.call('GET', key), nil
  if not held or held:sub(2) == withdrawn then
    held, value = '', wanted
  elseif held:sub(1, 1) < wanted:sub(1, 1) then
    value = '1' .. held:sub(2)
  end
  if value then
    local reply = redis.pcall('SET', key, value, 'PX', window)
    if not reply.err then held = value elseif not reply.err:find('OOM') then return reply end
  end
  arms[n] = held:sub(2)
end
return arms
"""
_ANSWER_SECONDS = 1.0
_RETRY_SECONDS = 0.25
_CALL_UNITS = 500
# During an outage, so many assignments are held to be written afterwards.
_MOST_WAITING = 100_000
# For a window of 0s, and so that no window ends before the worker's does.
_MARGIN_MS = 1_000


class _Question(NamedTuple):
    key: str
    arguments: tuple[str, int, str]
    answer: asyncio.Future[str]


class StickyArms:
    """The shared memory of who has which arm. It belongs to one event loop, on which `run` must be running.

    Concurrent requests share one call to Redis. Nothing raises: while Redis is away, `problem` says why.
    """

    def __init__(self, access: Access) -> None:
        self.problem: str | None = None
        self._access = access
        self._waiting: list[_Question] = []
        self._wanted = asyncio.Event()
        self._away = False

    async def keep(self, routing: Routing, unit: str, arm: str, *, seen: bool = True) -> str | None:
        """The unit's arm: the one it has, if that is still served, or else `arm`. None if it is not kept."""
        digest = sha256(f"{routing.experiment}\n{unit}".encode()).hexdigest()
        # The tag spreads the keys over 16 of a cluster's slots, so that few calls reach them all.
        key = f"{self._access.name}:{{arm-{digest[0]}}}{digest[1:25]}"
        wanted, window = f"{seen:d}{arm}", routing.window_ms + _MARGIN_MS
        held = await self._ask(key, (wanted, window, ""))
        if held and held != arm and not routing.serves(held):
            held = await self._ask(key, (wanted, window, held))
        return held or None

    async def run(self) -> NoReturn:
        while True:
            try:
                async with AsyncExitStack() as stack:
                    await self._answer_requests(stack)
            except Exception as error:
                # Whatever went wrong, callers must have their answer, and a later attempt may do better.
                self._away = True
                self._set_problem(str(error) or f"no answer within {_ANSWER_SECONDS:g} s")
                _answer(self._waiting, [b""] * len(self._waiting))
            await asyncio.sleep(_RETRY_SECONDS)

    def _ask(self, key: str, arguments: tuple[str, int, str]) -> asyncio.Future[str]:
        answer: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        if self._away:
            answer.set_result("")
        if not self._away or len(self._waiting) < _MOST_WAITING:
            self._waiting.append(_Question(key, arguments, answer))
            self._wanted.set()
        return answer

    async def _answer_requests(self, stack: AsyncExitStack) -> NoReturn:
        # Imported here, since most routers never need Redis's client.
        from orts_worker.connections.redis_client import REDIS_AWAY, server_client, widen_to_cluster

        server = server_client(self._access, stack)
        async with asyncio.timeout(2 * _ANSWER_SECONDS):
            redis = await widen_to_cluster(server, self._access, stack)
        script = redis.register_script(_KEEP)
        send = _call if redis is server else _call_by_slot
        while True:
            requests = self._waiting[:_CALL_UNITS]
            async with asyncio.timeout(_ANSWER_SECONDS):
                try:
                    arms = await send(script, requests) if requests else []
                except REDIS_AWAY:
                    # After a failover, a new connection may succeed at once.
                    arms = await send(script, requests)
            del self._waiting[: len(requests)]
            _answer(requests, arms)
            if len(self._waiting) < _CALL_UNITS:
                self._away = False
                self._set_problem(None if all(arms) else "it is full")
            if not self._waiting:
                self._wanted.clear()
                await self._wanted.wait()

    def _set_problem(self, trouble: str | None) -> None:
        problem = trouble and f"units are not kept in their arms, since Redis fails: {trouble}"
        if problem and not self.problem:
            log.warning("%s", problem)
        self.problem = problem


async def _call(script: Any, requests: Sequence[_Question]) -> list[bytes]:
    arguments = [argument for request in requests for argument in request.arguments]
    arms: list[bytes] = await script([request.key for request in requests], arguments)
    return arms


async def _call_by_slot(script: Any, requests: Sequence[_Question]) -> list[bytes]:
    slots: dict[str, list[_Question]] = defaultdict(list)
    tags = [request.key.partition("}")[0] for request in requests]
    for tag, request in zip(tags, requests, strict=True):
        slots[tag].append(request)
    answers = await asyncio.gather(*(_call(script, own) for own in slots.values()))
    arms = dict(zip(slots, map(iter, answers), strict=True))
    return [next(arms[tag]) for tag in tags]


def _answer(requests: Sequence[_Question], arms: Sequence[bytes]) -> None:
    for request, arm in zip(requests, arms, strict=True):
        if not request.answer.done():
            request.answer.set_result(arm.decode())
