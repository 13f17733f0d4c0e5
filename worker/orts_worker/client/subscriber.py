"""Keeps the newest allocations in memory, on a thread of its own, for sync and async programs alike."""

import asyncio
import atexit
import inspect
import os
import selectors
import threading
import time
from collections.abc import Mapping
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from typing import Any, Self

from aiokafka import AIOKafkaConsumer

from orts_worker.client.assignment import Attributes, Unit, assign, unit_text
from orts_worker.client.compacted import follow_compacted
from orts_worker.client.newest import NewestAllocations
from orts_worker.client.routing import Routing
from orts_worker.client.sticky import StickyArms
from orts_worker.connections.access import Access, addresses
from orts_worker.connections.fields import read_values
from orts_worker.messages.errors import Failure, InvalidInput

_GLANCE_SECONDS = 0.01
_CLOSE_SECONDS = 5.0


class _Background:
    """The thread and its event loop, on which Kafka is read and Redis is asked."""

    def __init__(
        self,
        topic: str,
        newest: NewestAllocations[Routing],
        options: dict[str, Any],
        sticky: StickyArms | None,
    ) -> None:
        self.error: BaseException | None = None
        self.sticky = sticky
        self._newest = newest
        self._asking: set[Future[str | None]] = set()
        # A forked child would share an epoll or kqueue set with its parent. Poll keeps nothing in the kernel.
        self._loop = asyncio.SelectorEventLoop(selectors.PollSelector())
        self._task = self._loop.create_task(follow_compacted(topic, newest, **options))
        self._keeping = self._loop.create_task(sticky.run()) if sticky else None
        self._thread = threading.Thread(target=self._run, name="orts-subscriber", daemon=True)
        self._thread.start()

    def keep(self, routing: Routing, unit: str, arm: str) -> Future[str | None]:
        """Ask the sticky store from any thread. The answer always comes, even if the loop ends first."""
        answer: Future[str | None] = Future()

        async def ask() -> None:
            assert self.sticky
            kept = None
            try:
                kept = await self.sticky.keep(routing, unit, arm)
            finally:
                _resolve(answer, kept)

        self._asking.add(answer)
        answer.add_done_callback(self._asking.discard)
        try:
            self._loop.call_soon_threadsafe(lambda: self._loop.create_task(ask()))
        except RuntimeError:  # The loop is closed.
            _resolve(answer, None)
        return answer

    def stop(self) -> None:
        with suppress(RuntimeError):  # The loop is closed already.
            self._loop.call_soon_threadsafe(self._task.cancel)
        self._thread.join(_CLOSE_SECONDS)

    def _run(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(asyncio.wait([self._task]))
        for answer in self._asking.copy():
            _resolve(answer, None)
        if not self._task.cancelled():
            error = self._task.exception()
            self._newest.lost(str(error) if isinstance(error, Failure) else f"invalid Kafka options: {error}")
            self.error = error


def _resolve(answer: Future[str | None], arm: str | None) -> None:
    with suppress(InvalidStateError):  # Its caller has given up.
        answer.set_result(arm)


def _from_environment(*prefixes: str) -> dict[str, Any]:
    """The settings that ORTS_ variables give, of those whose name starts with one of `prefixes`."""
    given = {name[5:].lower(): text for name, text in os.environ.items() if name.startswith("ORTS_")}
    return read_values(Access, {name: text for name, text in given.items() if name.startswith(prefixes)})


class Subscriber:
    """Gives units their arms by the newest allocations. It starts at once, and never waits for Kafka.

    `brokers`, `name` and Kafka's security default to the worker's ORTS_ variables. Further options go to
    AIOKafkaConsumer, and a `security_protocol` among them sets those of security aside.

    `sticky` is the URL of a Redis that keeps each unit in its first arm, or True for the worker's own Redis.
    """

    def __init__(
        self,
        brokers: str | None = None,
        *,
        name: str | None = None,
        sticky: str | bool | None = None,
        **kafka_options: Any,
    ) -> None:
        inspect.signature(AIOKafkaConsumer).bind(**kafka_options)
        values = _from_environment(
            "name", "kafka_brokers" if "security_protocol" in kafka_options else "kafka_"
        )
        if brokers:
            values["kafka_brokers"] = addresses(brokers)
        if name:
            values["name"] = name
        if sticky is True or (sticky and sticky == os.environ.get("ORTS_REDIS_URL")):
            values |= _from_environment("redis_")
        elif sticky:
            # The worker's password is not for another server.
            values["redis_url"] = sticky
        self._access, self._sticky = Access(**values), bool(sticky)
        self._options = self._access.kafka_options() | {"client_id": "orts-subscriber"} | kafka_options
        self._newest = NewestAllocations(Routing)
        self._background = self._start()
        _open.add(self)

    def assign(
        self,
        experiment: str,
        unit: Unit,
        *,
        fallback: str | Mapping[str, float],
        keep: str | None = None,
        attributes: Attributes | None = None,
    ) -> str:
        """The unit's arm. `fallback`, an arm or shares, answers while the experiment has no allocation.

        `keep` is the arm that the unit saw before. It stays there unless that arm's share is now 0.
        `attributes` choose the segment's shares. With `sticky`, this waits for one answer from Redis.
        """
        arm, kept = self._assign(experiment, unit, fallback, keep, attributes)
        return (kept and kept.result()) or arm

    async def assign_async(
        self,
        experiment: str,
        unit: Unit,
        *,
        fallback: str | Mapping[str, float],
        keep: str | None = None,
        attributes: Attributes | None = None,
    ) -> str:
        """`assign`, without blocking the event loop while Redis answers."""
        arm, kept = self._assign(experiment, unit, fallback, keep, attributes)
        return (kept and await asyncio.wrap_future(kept)) or arm

    def allocation(self, experiment: str) -> Routing | None:
        return self._newest.latest.get(experiment)

    def allocations(self) -> dict[str, Routing]:
        return self._newest.latest.copy()

    @property
    def problem(self) -> str | None:
        """Why the allocations may be out of date or units are not kept in their arms, or else None."""
        sticky = self._background.sticky
        return self._newest.problem or (sticky.problem if sticky else None)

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
        self._background.stop()
        self._newest.problem = "closed"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await asyncio.to_thread(self.close)

    def _assign(
        self,
        experiment: str,
        unit: Unit,
        fallback: str | Mapping[str, float],
        keep: str | None,
        attributes: Attributes | None,
    ) -> tuple[str, Future[str | None] | None]:
        """The arm by what is in memory, and the question to Redis that may overrule it."""
        routing = self._newest.latest.get(experiment)
        if routing is None:
            return keep or (
                fallback if isinstance(fallback, str) else assign(experiment, unit, fallback)
            ), None
        if keep and routing.serves(keep):
            return keep, None
        arm = routing.assign(unit, attributes)
        return arm, self._background.keep(routing, unit_text(unit), arm) if self._sticky else None

    def _start(self) -> _Background:
        sticky = StickyArms(self._access) if self._sticky else None
        return _Background(self._access.allocations_topic, self._newest, self._options, sticky)

    def _loaded(self) -> bool:
        if self._background.error:
            raise InvalidInput(self.problem) from self._background.error
        return self._newest.loaded.is_set()

    def _restart_in_child(self) -> None:
        # The parent's connections stay referenced, so that nothing here tries to close them.
        _inherited.append(self._background)
        before, self._newest = self._newest, NewestAllocations(Routing, self._newest.latest)
        if before.loaded.is_set():
            self._newest.loaded.set()
        self._background = self._start()


_open: set[Subscriber] = set()
_inherited: list[_Background] = []


def _restart_all() -> None:
    for subscriber in _open:
        subscriber._restart_in_child()


@atexit.register
def _close_all() -> None:
    for subscriber in _open.copy():
        subscriber.close()


os.register_at_fork(after_in_child=_restart_all)
