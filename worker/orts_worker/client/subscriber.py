"""Keeps the newest allocations in memory, on a thread of its own, for sync and async programs alike."""

import asyncio
import atexit
import inspect
import os
import selectors
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, Literal, Self

from aiokafka import AIOKafkaConsumer
from msgspec import Struct

from orts_worker.client.assignment import Unit, assign
from orts_worker.client.compacted import follow_compacted
from orts_worker.client.newest import NewestAllocations
from orts_worker.messages.errors import InvalidInput

_CLOSE_SECONDS = 5.0
_GLANCE_SECONDS = 0.01


class Routing(Struct, frozen=True, kw_only=True):
    """The part of an allocation that a router needs. The rest is not decoded, so it is free to change."""

    schema: Literal[1] = 1
    experiment: str
    version: int
    status: str = "running"
    shares: dict[str, float]
    winner: str | None = None


class Subscriber:
    """Starts reading when it is made. Every answer comes from memory and never waits for Kafka.

    `brokers` and `name` default to ORTS_KAFKA_BROKERS and ORTS_NAME. Further options, such as
    `security_protocol` and `ssl_context`, go to AIOKafkaConsumer.
    """

    def __init__(self, brokers: str | None = None, *, name: str | None = None, **kafka_options: Any) -> None:
        inspect.signature(AIOKafkaConsumer).bind(**kafka_options)
        brokers = brokers or os.environ.get("ORTS_KAFKA_BROKERS") or "localhost:9092"
        self._topic = f"{name or os.environ.get('ORTS_NAME') or 'orts'}.allocations"
        self._options = {"bootstrap_servers": [part.strip() for part in brokers.split(",")], **kafka_options}
        self._newest = NewestAllocations(Routing)
        self._reader = _Reader(self._topic, self._newest, self._options)
        _open.add(self)

    def assign(
        self, experiment: str, unit: Unit, *, fallback: str | Mapping[str, float], keep: str | None = None
    ) -> str:
        """The unit's arm. `fallback`, an arm or shares, answers while the experiment has no allocation.

        `keep` is the arm that the unit saw before. It stays there unless that arm's share is now 0.
        """
        if routing := self._newest.held.get(experiment):
            return keep if keep and routing.shares.get(keep) else assign(experiment, unit, routing.shares)
        return keep or (fallback if isinstance(fallback, str) else assign(experiment, unit, fallback))

    def allocation(self, experiment: str) -> Routing | None:
        return self._newest.held.get(experiment)

    def allocations(self) -> dict[str, Routing]:
        return self._newest.held.copy()

    @property
    def problem(self) -> str | None:
        """Why the allocations may be out of date, or None while they are current."""
        return self._newest.problem

    def wait(self, timeout: float) -> bool:
        """Wait until the topic has been read to its end once. False if the seconds ran out first."""
        deadline = time.monotonic() + timeout
        while not self._loaded() and time.monotonic() < deadline:
            self._newest.loaded.wait(_GLANCE_SECONDS)
        return self._loaded()

    async def wait_async(self, timeout: float) -> bool:  # noqa: ASYNC109
        """`wait`, without blocking the event loop."""
        deadline = time.monotonic() + timeout
        while not self._loaded() and time.monotonic() < deadline:  # noqa: ASYNC110
            await asyncio.sleep(_GLANCE_SECONDS)
        return self._loaded()

    def close(self) -> None:
        """Stop reading. What is held goes on answering."""
        _open.discard(self)
        self._reader.stop()
        self._newest.problem = "closed"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await asyncio.to_thread(self.close)

    def _loaded(self) -> bool:
        if self._reader.error:
            raise InvalidInput(self.problem) from self._reader.error
        return self._newest.loaded.is_set()

    def _restart_in_child(self) -> None:
        # The parent's connections stay referenced, so that nothing here tries to close them.
        _inherited.append(self._reader)
        before, self._newest = self._newest, NewestAllocations(Routing, self._newest.held)
        if before.loaded.is_set():
            self._newest.loaded.set()
        self._reader = _Reader(self._topic, self._newest, self._options)


class _Reader:
    """The thread and its event loop."""

    def __init__(self, topic: str, newest: NewestAllocations[Routing], options: dict[str, Any]) -> None:
        self.error: BaseException | None = None
        self._newest = newest
        # A forked child would share an epoll or kqueue set with its parent. Poll keeps nothing in the kernel.
        self._loop = asyncio.SelectorEventLoop(selectors.PollSelector())
        self._task = self._loop.create_task(follow_compacted(topic, newest, **options))
        self._thread = threading.Thread(target=self._run, name="orts-subscriber", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        with suppress(RuntimeError):  # The loop is closed already.
            self._loop.call_soon_threadsafe(self._task.cancel)
        self._thread.join(_CLOSE_SECONDS)

    def _run(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(asyncio.wait([self._task]))
        if not self._task.cancelled():
            self._newest.lost(f"invalid Kafka options: {self._task.exception()}")
            self.error = self._task.exception()


_open: set[Subscriber] = set()
_inherited: list[_Reader] = []


def _restart_all() -> None:
    for subscriber in _open:
        subscriber._restart_in_child()


@atexit.register
def _close_all() -> None:
    for subscriber in _open.copy():
        subscriber.close()


os.register_at_fork(after_in_child=_restart_all)
