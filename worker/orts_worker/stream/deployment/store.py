"""A shard's checkpoint in Redis. Anyone can read it, and only the worker that claimed it last can write."""

import secrets
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import msgspec

from orts_worker.counting.watermark import Watermark
from orts_worker.stream.deployment.fenced import FENCE, FencedKeys, Write
from orts_worker.stream.deployment.layout import (
    VERSIONED,
    Entries,
    Entry,
    KeyLayout,
    all_slices,
    decode_entries,
    encode_entries,
    folder_of,
)

ALIVE_SECONDS = 10
_REPLY_SECONDS = 600

_INDEX, _CLAIMS, _FOOTER, _HEAD = "index", "claims", "seal", "shard/head"
# These fields of a checkpoint are written in place, with the index, so that one command reads them.
_IN_PLACE = (_FOOTER, _HEAD)
_RESERVED = {FENCE, _INDEX, _CLAIMS, *_IN_PLACE}
_OUTBOX = "outbox/messages"
# A guess at the size of a field that an interrupted checkpoint left behind.
_LEFTOVER_BYTES = 1 << 20
_NOTHING = Write("EXISTS", "state")


class _Head(msgspec.Struct):
    watermark: Watermark = msgspec.field(name="clock")


class _Root(NamedTuple):
    """What each checkpoint replaces at one instant."""

    listing: bytes | None
    in_place: dict[str, bytes]


class Store:
    """The keys of one shard, which share a hash tag for Redis Cluster.

    To write, `claim` the shard. A write that raises FenceLost ends that claim, and after any other error the
    same call can be made again.
    """

    def __init__(self, redis: Any, name: str, shard: int) -> None:
        self._redis = redis
        self._prefix = f"{name}:{{{shard}}}:"
        self._keys = FencedKeys(redis, self._prefix)
        self._layout = KeyLayout()
        self._staged: dict[str, Entry | None] = {}
        self._in_place: dict[str, bytes] = {}
        self._version = ""

    async def claim(self) -> int:
        """Fence out every other worker. Return how many claims before this one came to no checkpoint."""
        fruitless = int(await self._redis.hget(self._prefix + "state", _CLAIMS) or 0)
        await self._keys.claim(claims=fruitless + 1)
        self._begin(await self._read_layout(await self._root(), {}) or KeyLayout())
        return fruitless

    async def sweep(self) -> None:
        """Delete what interrupted checkpoints left behind. Call it only once the state has been opened."""
        known = self._layout.names_in_use() | _RESERVED
        left = [(name, _LEFTOVER_BYTES) for name in await self._keys.names("state") if name not in known]
        await self._keys.write(_deletions(left))

    async def read(self) -> tuple[dict[str, bytes], dict[str, bytes], bytes | None]:
        """The state and the outbox of one checkpoint, and allocations that are at least as new.

        Where fields are missing, the state lacks some that its footer covers.
        """
        held: dict[str, bytes] = {}
        root = await self._root()
        while True:
            layout = await self._read_layout(root, held)
            state = None if layout is None else await self._read_entries(layout.entries(), held)
            read, root = root, await self._root()
            if root == read or (read.listing and state is not None):
                break
            # The owner has moved on, and deleted some fields. The rest still hold, except in format 1.
            if not read.listing:
                held.clear()
        if state is None:
            return {_FOOTER: read.in_place.get(_FOOTER, b"")}, {}, None
        outbox = state.pop(_OUTBOX, None) if read.listing else await self._redis.get(self._prefix + "outbox")
        return state | read.in_place, await self.allocations(), outbox

    async def read_folder(
        self, folder: str, choose: Callable[[dict[str, int]], Iterable[str]]
    ) -> dict[str, bytes] | None:
        """The fields of one folder that `choose` picks by name and size, all from one checkpoint.

        None if there is no such folder, or the checkpoint is still of format 1.
        """
        held: dict[str, bytes] = {}
        listing, earlier = (await self._root()).listing, None
        while listing and listing != earlier and (entry := decode_entries(listing).get(folder)):
            if manifest := await self._read_entries({folder: entry}, held):
                entries = decode_entries(manifest[folder])
                names = choose({name: each.size for name, each in entries.items()})
                if (fields := await self._read_entries({n: entries[n] for n in names}, held)) is not None:
                    return fields
            # The owner has moved on, and deleted some fields.
            listing, earlier = (await self._root()).listing, listing
        return None

    async def is_of_format_1(self) -> bool:
        """Whether there is a checkpoint, and no worker has converted it yet."""
        root = await self._root()
        return root.listing is None and _FOOTER in root.in_place

    async def stage(self, state: Mapping[str, bytes | None]) -> None:
        """Write some of the next checkpoint's changed fields, to no effect yet. None deletes a field."""
        await self._keys.write(self._staging(state))

    async def store_allocations(self, allocations: Mapping[str, bytes | None]) -> None:
        """Write these ahead of their checkpoint, and test the fence even if there are none.

        They follow from the log, so a crash before the checkpoint changes none.
        """
        await self._keys.write([*_hash_writes("allocations", allocations.items())] or [_NOTHING])

    async def checkpoint(
        self, state: Mapping[str, bytes | None], replies: Mapping[str, bytes], outbox: bytes | None
    ) -> None:
        """Put these fields, those that were staged and the outbox into effect, all or nothing. Then reply."""
        answers = [
            Write("SET", f"reply:{id_}", [text, "EX", _REPLY_SECONDS]) for id_, text in replies.items()
        ]
        await self._commit(self._staging({**state, _OUTBOX: outbox} if outbox else state), answers)

    async def show_alive(self) -> None:
        await self._keys.write([Write("SET", "alive", [1, "EX", ALIVE_SECONDS])], counted=False)

    async def release(self) -> None:
        await self._keys.write([Write("DEL", "alive")], counted=False)

    async def erase(self) -> None:
        await self._redis.unlink(*(self._prefix + key for key in ("state", "allocations", "outbox")))

    async def has_owner(self) -> bool:
        return bool(await self._redis.exists(self._prefix + "alive"))

    async def reply_to(self, command: str) -> bytes | None:
        reply: bytes | None = await self._redis.get(f"{self._prefix}reply:{command}")
        return reply

    async def allocations(self, keys: Iterable[str] | None = None) -> dict[str, bytes]:
        """The latest allocation of each of these experiments that has one, or of all."""
        wanted = await self._keys.names("allocations") if keys is None else keys
        return await self._keys.read("allocations", await self._keys.sizes("allocations", wanted))

    async def watermark(self) -> Watermark:
        """Event time and the positions in the event topics, as of the last checkpoint."""
        head = await self._redis.hget(self._prefix + "state", _HEAD)
        return msgspec.msgpack.decode(head, type=_Head).watermark if head else Watermark()

    def _begin(self, layout: KeyLayout) -> None:
        self._layout, self._staged, self._in_place, self._version = layout, {}, {}, secrets.token_urlsafe(9)

    def _staging(self, state: Mapping[str, bytes | None]) -> Iterator[Write]:
        for name, data in state.items():
            if data is None:
                self._staged[name] = None
            elif name in _IN_PLACE:
                self._in_place[name] = data
            else:
                entry = self._staged[name] = Entry(self._version, len(data))
                yield from _hash_writes("state", entry.cut(name, data))

    async def _commit(self, first: Iterable[Write], after: Iterable[Write]) -> None:
        layout = self._layout

        def writes() -> Iterator[Write]:
            nonlocal layout
            yield from first
            revision = self._layout.changed(self._staged, self._version)
            layout = revision.layout
            yield from _hash_writes("state", revision.manifests)
            root = {_INDEX: encode_entries(layout.index), _CLAIMS: b"0", **self._in_place}
            pairs = [each for name, value in root.items() for each in (name.encode(), value)]
            yield Write("HSET", "state", pairs, sum(map(len, pairs)))
            yield from after
            yield from _deletions(revision.unused)
            if not self._layout.index:
                # Format 1 kept it there.
                yield Write("UNLINK", "outbox")

        await self._keys.write(writes())
        self._begin(layout)

    async def _root(self) -> _Root:
        fence, index, *values = await self._redis.hmget(self._prefix + "state", [FENCE, _INDEX, *_IN_PLACE])
        self._keys.check(fence)
        return _Root(index, {name: v for name, v in zip(_IN_PLACE, values, strict=True) if v is not None})

    async def _read_layout(self, root: _Root, held: dict[str, bytes]) -> KeyLayout | None:
        """None if part of it is missing or cannot be read."""
        if root.listing is None:
            return await self._layout_of_format_1()
        with suppress(msgspec.DecodeError, UnicodeError):
            index = decode_entries(root.listing)
            if (manifests := await self._read_entries(index, held)) is not None:
                return KeyLayout({folder: decode_entries(data) for folder, data in manifests.items()}, index)
        return None

    async def _layout_of_format_1(self) -> KeyLayout:
        names = [n for n in await self._keys.names("state") if n not in _RESERVED and n[:1] != VERSIONED]
        layout = KeyLayout()
        for name, size in await self._keys.sizes("state", names):
            layout.folders.setdefault(folder_of(name), {})[name] = Entry("", size)
        return layout

    async def _read_entries(self, entries: Entries, held: dict[str, bytes]) -> dict[str, bytes] | None:
        """Their values, or None if any is missing. `held` keeps what was read, for another attempt."""
        wanted = [piece for piece in all_slices(entries.items()) if piece[0] not in held]
        held |= await self._keys.read("state", wanted)
        if any(name not in held for name, _ in wanted):
            return None
        return {name: b"".join(held[n] for n, _ in entry.slices(name)) for name, entry in entries.items()}


async def least_position(stores: Sequence[Store], topic: str, partition: int) -> int:
    """How far the checkpoint that is furthest behind has read an event partition."""
    return min([(await store.watermark()).position(topic, partition) for store in stores])


def _hash_writes(key: str, fields: Iterable[tuple[str, bytes | None]]) -> Iterator[Write]:
    for name, value in fields:
        yield Write("HDEL", key, [name]) if value is None else Write("HSET", key, [name, value], len(value))


def _deletions(fields: Iterable[tuple[str, int]]) -> Iterator[Write]:
    # Freeing memory takes far less time than filling it.
    return (Write("HDEL", "state", [name], size // 16) for name, size in fields)
