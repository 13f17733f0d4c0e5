"""Keeps one dead or frozen broker from holding up a Kafka client while the rest of the cluster works.

aiokafka asks one broker at random, connects to one at a time, and waits 40 seconds for each answer.
It has no hook for any of these, so this changes its inside, for one client at a time.
"""

import asyncio
import random
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager, nullcontext, suppress
from typing import Any, TypeVar

from aiokafka.client import AIOKafkaClient, ConnectionGroup
from aiokafka.errors import KafkaError, NodeNotReadyError
from aiokafka.protocol.metadata import MetadataRequest

# Longer than a fetch waits for records, since a question may be queued behind one.
_ASK_ANOTHER_SECONDS = 0.75
# While a broker is silent, we ask this often whether the cluster still has it.
_SILENCE_SECONDS = 2.0

_Place = TypeVar("_Place")
_T = TypeVar("_T")


class _AnyBroker(int):
    """The id of a broker that was chosen at random, so that any other may answer in its place."""


class _Dropped(Exception):
    """The cluster has dropped the broker that we were waiting for."""


class Failover:
    """Stands in for the methods of one client that wait for a broker. It lives as long as the client."""

    def __init__(self, client: AIOKafkaClient) -> None:
        self._client = client
        self._bootstrap, client.bootstrap = client.bootstrap, self.bootstrap
        self._connect, client._get_conn = client._get_conn, self.connect
        self._send, client.send = client.send, self.send
        self._update_metadata, client._metadata_update = client._metadata_update, self.update_metadata
        client.get_random_node = self.any_broker
        # One lock for each connection, in place of aiokafka's one for all.
        client._get_conn_lock_value = nullcontext()
        self._connecting: defaultdict[tuple[object, int], asyncio.Lock] = defaultdict(asyncio.Lock)

    async def bootstrap(self) -> None:
        """Learn of the cluster from the first address that answers."""
        given = self._client._bootstrap_servers
        addresses = given.strip().split(",") if isinstance(given, str) else list(given)

        async def bootstrap_from(some: list[str]) -> None:
            self._client._bootstrap_servers = some
            await self._bootstrap()

        random.shuffle(addresses)
        try:
            await _first_answer(bootstrap_from, [[address] for address in addresses] or [[]])
        finally:
            self._client._bootstrap_servers = given

    def any_broker(self) -> int | None:
        return _AnyBroker(random.choice(brokers)) if (brokers := self._brokers()) else None

    async def connect(self, node: int, *, group: int = ConnectionGroup.DEFAULT, **options: Any) -> Any:
        """Return a connection that is open, or None."""
        with suppress(_Dropped):
            async with self._while_in_cluster(node), self._connecting[node, group]:
                for _ in range(2):
                    # uvloop answers a write to a lost connection with this, where aiokafka expects an
                    # OSError. It would end the task that refreshes the metadata, unseen.
                    with suppress(RuntimeError):
                        connection = await self._connect(node, group=group, **options)
                        if connection is None or (connection._writer and not connection._writer.is_closing()):
                            return connection
                        connection.close()
        return None

    async def send(self, node: int, request: Any, *, group: int = ConnectionGroup.DEFAULT) -> Any:
        if isinstance(node, _AnyBroker):
            brokers = [int(node), *(other for other in self._brokers() if other != node)]
            return await _first_answer(lambda broker: self.send(broker, request, group=group), brokers)
        try:
            async with self._while_in_cluster(node):
                return await self._send(node, request, group=group)
        except _Dropped:
            if connection := self._client._conns.get((node, group)):
                connection.close()
            raise NodeNotReadyError(f"broker {node} has left the cluster") from None

    async def update_metadata(self, cluster: Any, topics: set[str] | None) -> bool:
        if len(self._brokers()) < 2:
            return bool(await self._update_metadata(cluster, topics))
        request = MetadataRequest(list(topics) if topics else None)
        try:
            metadata = await self._client.send(self.any_broker(), request)
        except KafkaError:
            cluster.failed_update(None)
            return False
        cluster.update_metadata(metadata)
        return bool(metadata.brokers)

    def _brokers(self) -> list[int]:
        return [broker.nodeId for broker in self._client.cluster.brokers()]

    @asynccontextmanager
    async def _while_in_cluster(self, node: int) -> AsyncIterator[None]:
        """End the block with `_Dropped` if it lasts until the cluster has dropped the broker."""
        loop = asyncio.get_running_loop()
        timer: asyncio.TimerHandle

        def look() -> None:
            nonlocal timer
            if (brokers := self._brokers()) and node not in brokers:
                limit.reschedule(loop.time())
            else:
                self._client.force_metadata_update()
                timer = loop.call_later(_SILENCE_SECONDS, look)

        timer = loop.call_later(_SILENCE_SECONDS, look)
        try:
            async with asyncio.timeout(None) as limit:
                yield
        except TimeoutError:
            if limit.expired():
                raise _Dropped from None
            raise
        finally:
            timer.cancel()


async def _first_answer(ask: Callable[[_Place], Awaitable[_T]], places: Sequence[_Place]) -> _T:
    """Ask each place in turn, going on to the next as soon as one fails or is slow. The last error raises."""
    if len(places) == 1:
        return await ask(places[0])
    unasked, waiting = list(places), set[asyncio.Future[_T]]()
    try:
        while True:
            if unasked:
                waiting.add(asyncio.ensure_future(ask(unasked.pop(0))))
            done, waiting = await asyncio.wait(
                waiting, timeout=_ASK_ANOTHER_SECONDS if unasked else None, return_when="FIRST_COMPLETED"
            )
            for attempt in sorted(done, key=lambda each: each.exception() is not None):
                if not (isinstance(attempt.exception(), KafkaError) and (unasked or waiting)):
                    return attempt.result()
    finally:
        for attempt in waiting:
            attempt.cancel()
        # Or an error that came with the cancellation would be logged as never seen.
        asyncio.gather(*waiting, return_exceptions=True)
