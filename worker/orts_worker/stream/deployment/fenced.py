"""Reading and writing Redis in pieces so small that nobody else waits long, with writes behind a fence."""

import asyncio
import secrets
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import groupby
from operator import itemgetter
from typing import Any, NamedTuple, TypeVar

FENCE = "fence"

# What one call to Redis may carry, unless a single field is larger.
_CALL_BYTES = 8 << 20
_CALL_FIELDS = 1_000

# The fence is a random token and a count of writes. So a write fails if another worker has claimed the shard,
# and also if Redis has lost the state or gone back to an older one. The next count is accepted too, since a
# write whose answer was lost is made again.
_WRITE = """
local fence = redis.call('HGET', KEYS[1], 'fence')
if fence ~= ARGV[1] and fence ~= ARGV[2] then return 0 end
local at = 4
while at <= #ARGV do
  local length = tonumber(ARGV[at])
  redis.call(ARGV[at + 1], KEYS[tonumber(ARGV[at + 2])], unpack(ARGV, at + 3, at + 2 + length))
  at = at + 3 + length
end
if ARGV[3] == '1' then redis.call('HSET', KEYS[1], 'fence', ARGV[2]) end
return 1
"""
_SIZES = """
local sizes = {}
for at, name in ipairs(ARGV) do sizes[at] = redis.call('HSTRLEN', KEYS[1], name) end
return sizes
"""

_T = TypeVar("_T")


class FenceLost(Exception):
    """Another worker has the shard, or Redis no longer holds what we last wrote."""


class Write(NamedTuple):
    """A command that is harmless to repeat. `size` is that of the data which it stores or frees."""

    command: str
    key: str
    arguments: Sequence[bytes | str | int] = ()
    size: int = 0


class FencedKeys:
    """The keys under one prefix, of which the hash `state` holds the fence. It lives for one claim."""

    def __init__(self, redis: Any, prefix: str) -> None:
        self._redis = redis
        self._write = redis.register_script(_WRITE)
        self._sizes = redis.register_script(_SIZES)
        self._prefix = prefix
        self._token = ""
        self._writes = 0
        self._writing = asyncio.Lock()

    async def claim(self, **beside: int) -> None:
        self._token, self._writes = secrets.token_hex(16), 0
        await self._redis.hset(self._prefix + "state", mapping={FENCE: f"{self._token}:0", **beside})

    def check(self, fence: bytes | None) -> None:
        """After a claim, what was read beside another's fence is not ours, or comes from a demoted server."""
        if self._token and not (fence or b"").startswith(self._token.encode()):
            raise FenceLost

    async def write(self, writes: Iterable[Write], *, counted: bool = True) -> None:
        """Make the writes in order. Only those that are `counted` are missed if Redis goes back in time."""
        for call in _calls(writes, lambda write: write.size):
            keys = {"state": 1}
            arguments: list[bytes | str | int] = []
            for command, key, values in _merged(call):
                arguments += [len(values), command, keys.setdefault(key, len(keys) + 1), *values]
            async with self._writing:
                fences = [f"{self._token}:{self._writes}", f"{self._token}:{self._writes + 1}", int(counted)]
                if not await self._write([self._prefix + key for key in keys], [*fences, *arguments]):
                    raise FenceLost
                self._writes += counted

    async def names(self, key: str) -> list[str]:
        return [name.decode() for name in await self._redis.hkeys(self._prefix + key)]

    async def sizes(self, key: str, names: Iterable[str]) -> list[tuple[str, int]]:
        sizes: list[tuple[str, int]] = []
        for call in _calls(names, lambda _: 0):
            sizes += zip(call, await self._sizes([self._prefix + key], call), strict=True)
        return sizes

    async def read(self, key: str, sizes: Iterable[tuple[str, int]]) -> dict[str, bytes]:
        """Those of a hash's fields that exist, given with their sizes."""
        found = {}
        for call in _calls(sizes, lambda field: field[1]):
            names = [name for name, _ in call]
            values = await self._redis.hmget(self._prefix + key, names)
            found.update({n: value for n, value in zip(names, values, strict=True) if value is not None})
        return found


def _merged(writes: list[Write]) -> Iterator[tuple[str, str, Sequence[bytes | str | int]]]:
    """Join neighbouring writes to one hash, since each argument has a cost here and in Redis."""
    for (command, key), run in groupby(writes, itemgetter(0, 1)):
        if command in ("HSET", "HDEL"):
            yield command, key, [value for write in run for value in write.arguments]
        else:
            yield from ((command, key, write.arguments) for write in run)


def _calls(items: Iterable[_T], size_of: Callable[[_T], int]) -> Iterator[list[_T]]:
    call: list[_T] = []
    size = 0
    for item in items:
        own = size_of(item)
        if call and (size + own > _CALL_BYTES or len(call) == _CALL_FIELDS):
            yield call
            call, size = [], 0
        call.append(item)
        size += own
    if call:
        yield call
