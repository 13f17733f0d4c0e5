"""How the worker is doing, for the probes and the metrics."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from typing import TypeVar

from aiokafka import errors

from orts_worker.connections.redis_client import REDIS_AWAY
from orts_worker.messages.formats import RegistryUnavailable

log = logging.getLogger(__name__)

STUCK_SECONDS = 120.0
_FIRST_RETRY_SECONDS = 0.1
_LAST_RETRY_SECONDS = 2.0

_T = TypeVar("_T")


# aiokafka calls few errors retriable, though a restarting broker raises many more. Only these last.
_KAFKA_REFUSALS = (
    errors.TopicAuthorizationFailedError,
    errors.GroupAuthorizationFailedError,
    errors.ClusterAuthorizationFailedError,
    errors.MessageSizeTooLargeError,
    errors.RecordTooLargeError,
    errors.RecordListTooLargeError,
    errors.CorruptRecordException,
    errors.UnsupportedCodecError,
    errors.IncompatibleBrokerVersion,
    errors.InvalidSessionTimeoutError,
)
_OUTAGES: dict[str, tuple[type[Exception], ...]] = {
    "Redis": REDIS_AWAY,
    "the schema registry": (RegistryUnavailable,),
    # redis-py has errors of its own for the last two.
    "Kafka": (errors.KafkaError, TimeoutError, ConnectionError),
}


def server_away(error: Exception) -> str | None:
    """The server to wait for, if waiting can cure the error."""
    if isinstance(error, _KAFKA_REFUSALS):
        return None
    return next((server for server, kinds in _OUTAGES.items() if isinstance(error, kinds)), None)


class Vitals:
    """Knows what the worker waits for and whether its loops move, and retries while a server is away."""

    def __init__(self) -> None:
        # What each part of the worker is waiting for. It is ready when nothing is.
        self.waiting: dict[str, str] = {}
        self.events: Counter[str] = Counter()
        # Told how many seconds each successful attempt took, such as a "checkpoint" or a "publish".
        self.timed: Callable[[str, float], None] = lambda step, seconds: None
        # For each shard that keeps being claimed and never checkpoints, how many claims came to nothing.
        self.livelocks: dict[int, int] = {}
        self._moved_at: dict[tuple[str, int | None], float] = {}

    def moved(self, loop: str, shard: int | None = None) -> None:
        self._moved_at[loop, shard] = time.monotonic()

    def is_stuck(self, loop: str, shard: int | None = None) -> bool:
        return time.monotonic() - self._moved_at[loop, shard] > STUCK_SECONDS

    def forget_shard(self, shard: int) -> None:
        self._moved_at.pop(("shards", shard), None)
        self.waiting.pop(f"shard {shard}", None)

    def resume(self, *parts: str) -> None:
        """Note that these wait no longer."""
        was_waiting = bool(self.waiting)
        for part in parts:
            self.waiting.pop(part, None)
        if was_waiting and not self.waiting:
            log.info("ready")

    def faults(self) -> list[str]:
        """What is wrong that waiting will not cure. The worker is healthy when nothing is."""
        stuck = sorted({loop for loop, shard in self._moved_at if self.is_stuck(loop, shard)})
        return [f"the {loop} loop has stopped moving" for loop in stuck] + [
            f"shard {shard} was claimed {claims} times without a checkpoint"
            for shard, claims in sorted(self.livelocks.items())
        ]

    async def retrying(self, what: str, attempt: Callable[[], Awaitable[_T]]) -> _T:
        """Repeat an attempt for as long as a server is away."""
        delay = _FIRST_RETRY_SECONDS
        try:
            while True:
                began = time.monotonic()
                try:
                    result = await attempt()
                except Exception as error:
                    if not (server := server_away(error)):
                        raise
                    if self.waiting.get(what) != (waiting := f"waiting for {server}, to {what}"):
                        log.warning("%s: %s", waiting, str(error) or type(error).__name__)
                    self.waiting[what] = waiting
                else:
                    self.timed(what, time.monotonic() - began)
                    self.resume(what)
                    return result
                # A restart would not help a worker that waits out an outage, so it counts as healthy.
                for loop in self._moved_at:
                    self.moved(*loop)
                await asyncio.sleep(delay)
                delay = min(2 * delay, _LAST_RETRY_SECONDS)
        finally:
            self.waiting.pop(what, None)
