"""Which shares were in force when."""

from bisect import bisect_right
from itertools import pairwise
from operator import itemgetter

import msgspec
from msgspec import Struct

from orts_worker.counting.parts import Parts, Stored
from orts_worker.deciding.batch import Served

Shares = dict[str, float]

# A checkpoint rewrites only the first page and the last.
_PER_PAGE = 64

_decode_entries = msgspec.msgpack.Decoder(list[tuple[int, bytes]]).decode
_decode_shares = msgspec.msgpack.Decoder(Shares).decode
_time = itemgetter(0)


class Timeline:
    """The shares that were published, each with its time, for as long as a batch may ask about them."""

    def __init__(self, stored: Stored) -> None:
        # Shares stay encoded: a long window holds thousands, and few are read at a time.
        self._entries: list[tuple[int, bytes]] = []
        self._known_from = self._dropped = 0
        self._pages: dict[int, bytes] = {}
        if stored:
            self._known_from, self._dropped = msgspec.msgpack.decode(stored["state"], type=tuple[int, int])
            for number in sorted(int(name) for name in stored if name != "state"):
                self._entries += _decode_entries(stored[str(number)])

    def parts(self) -> Parts:
        pages = {}
        end = self._dropped + len(self._entries)
        for number in range(self._dropped // _PER_PAGE, -(-end // _PER_PAGE)):
            first, last = (page * _PER_PAGE - self._dropped for page in (number, number + 1))
            kept = self._pages.get(number)
            pages[number] = kept or msgspec.msgpack.encode(self._entries[max(first, 0) : last])
        self._pages = pages
        state = msgspec.msgpack.encode((self._known_from, self._dropped))
        return {"state": state, **{str(number): page for number, page in pages.items()}}

    def __bool__(self) -> bool:
        return bool(self._entries)

    def record(self, now: int, shares: Shares | Struct, keep_from: int, most: int) -> None:
        encoded = msgspec.msgpack.encode(shares)
        if not self._entries or self._entries[-1][1] != encoded:
            self._pages.pop((self._dropped + len(self._entries)) // _PER_PAGE, None)
            # An imported timeline may come from a clock that was ahead of ours.
            self._entries.append((max(now, self._entries[-1][0]) if self._entries else now, encoded))
        if (stale := max(self._in_force_at(keep_from), len(self._entries) - most)) > 0:
            del self._entries[:stale]
            self._dropped += stale
            self._pages.pop(self._dropped // _PER_PAGE, None)
            self._known_from = self._entries[0][0]

    @classmethod
    def from_format_1(cls, data: bytes) -> "Timeline":
        timeline = cls({})
        timeline._known_from, timeline._entries = msgspec.msgpack.decode(
            data, type=tuple[int, list[tuple[int, bytes]]]
        )
        return timeline

    def during(self, start: int, end: int, spread: int, doubt_until: int = 0) -> Served | None:
        """The shares that were in force for a batch, or None if they are not known.

        The range also covers the `spread` before the start, for slow routers, and all up to `doubt_until`.
        """
        if not self._entries or start < self._known_from or end <= self._entries[0][0]:
            return None
        entries = self.in_force(start - spread, max(end, doubt_until))
        served = [_decode_shares(shares) for _, shares in entries]
        edges = [min(max(time, start), end) for time, _ in entries] + [end]
        weights = [(later - earlier) / (end - edges[0]) for earlier, later in pairwise(edges)]
        by_arm = {
            arm: [shares.get(arm, 0.0) for shares in served] for arm in {a: 0 for s in served for a in s}
        }
        return Served(
            mean={
                arm: sum(w * s for w, s in zip(weights, shares, strict=True))
                for arm, shares in by_arm.items()
            },
            low={arm: min(shares) for arm, shares in by_arm.items()},
            high={arm: max(shares) for arm, shares in by_arm.items()},
        )

    def in_force(self, start: int, end: int) -> list[tuple[int, bytes]]:
        """The entries that were in force at some time between these two, still encoded."""
        return self._entries[self._in_force_at(start) : self._in_force_at(end - 1) + 1]

    def _in_force_at(self, time: int) -> int:
        return max(0, bisect_right(self._entries, time, key=_time) - 1)
