"""The newest allocation of each experiment, as read from the allocations topic."""

import logging
import math
import threading
from collections.abc import Mapping
from typing import Generic, Protocol, TypeVar

import msgspec

log = logging.getLogger(__name__)


class _AnyAllocation(Protocol):
    @property
    def experiment(self) -> str: ...
    @property
    def version(self) -> int: ...
    @property
    def shares(self) -> Mapping[str, float]: ...


_Message = TypeVar("_Message", bound=_AnyAllocation)


class NewestAllocations(Generic[_Message]):
    """Holds the newest allocation of each experiment.

    A listener for `follow_compacted` that decodes as `message_type`. Any thread may read `latest`.
    """

    def __init__(self, message_type: type[_Message], latest: Mapping[str, _Message] | None = None) -> None:
        self.latest = dict(latest or {})
        self.loaded = threading.Event()
        # Why `latest` may be out of date, or None while it is current.
        self.problem: str | None = "not connected yet"
        self._decode = msgspec.json.Decoder(message_type).decode
        self._next = self.latest
        self._topic_id: str | None = None
        self._latest_topic_id: str | None = None

    def found(self, topic_id: str | None) -> None:
        self._topic_id = topic_id

    def rewound(self) -> None:
        # Old records, an old tombstone above all, must not show while the topic is read again.
        self._next = {}

    def record(self, key: bytes | None, value: bytes | None) -> None:
        experiment = (key or b"").decode(errors="replace")
        if value is None:
            self._next.pop(experiment, None)
            return
        try:
            message = self._decode(value)
            _check(message, experiment)
        except (ValueError, RecursionError, msgspec.DecodeError) as error:
            log.warning("ignored an invalid allocation under the key %.200r: %.200s", experiment, error)
            return
        known = self._next.get(experiment)
        if known is None or message.version > known.version:
            self._next[experiment] = message

    def caught_up(self) -> None:
        if self._latest_topic_id in (None, self._topic_id):
            # Compaction keeps the last record, which may be stale. A new topic's versions start anew.
            for experiment, message in self._next.items():
                if (known := self.latest.get(experiment)) and known.version > message.version:
                    self._next[experiment] = known
        self.latest, self._latest_topic_id = self._next, self._topic_id
        self.problem = None
        self.loaded.set()

    def lost(self, cause: str) -> None:
        if cause != self.problem:
            log.warning("cannot read the allocations: %s", cause)
        self.problem = cause


def _check(message: _AnyAllocation, key: str) -> None:
    if message.experiment != key:
        raise ValueError("its key is not its experiment")
    shares = message.shares.values()
    if min(shares, default=0) < 0 or not math.isclose(sum(shares), 1, abs_tol=0.001):
        raise ValueError("its shares must be 0 or more and sum to 1")
