"""Follows a compacted topic from its start, through outages, without ever creating it."""

import asyncio
import logging
import re
from typing import Any, NoReturn, Protocol

from aiokafka import AIOKafkaConsumer, TopicPartition

from orts_worker.connections.clients import stop
from orts_worker.connections.consumer import Consumer
from orts_worker.connections.errors import UnreadableBatch
from orts_worker.connections.kafka_requests import topic_ids
from orts_worker.messages.errors import Failure

log = logging.getLogger(__name__)

_POLL_MS = 500
_TIMEOUT_SECONDS = 10
_PROBE_SECONDS = 2.0
_FIRST_RETRY_SECONDS = 0.25
_LAST_RETRY_SECONDS = 5.0
_DEFAULTS = {
    "client_id": "orts-subscriber",
    "request_timeout_ms": _TIMEOUT_SECONDS * 1000,
    "retry_backoff_ms": 250,
}


class Listener(Protocol):
    """Receives a compacted topic. Each connection calls `found` and `rewound`, then `record` for all that
    the topic holds, then `caught_up`, then `record` for whatever follows, and `lost` when it ends."""

    def found(self, topic_id: str | None) -> None: ...

    def rewound(self) -> None: ...

    def record(self, key: bytes | None, value: bytes | None) -> None: ...

    def caught_up(self) -> None: ...

    def lost(self, cause: str) -> None: ...


async def follow_compacted(topic: str, listener: Listener, **kafka_options: Any) -> NoReturn:
    """Run until cancelled. The options are AIOKafkaConsumer's; only invalid ones raise."""
    loop = asyncio.get_running_loop()
    delay = _FIRST_RETRY_SECONDS
    while True:
        consumer = Consumer(
            **_DEFAULTS | kafka_options, group_id=None, enable_auto_commit=False, auto_offset_reset="earliest"
        )
        began = loop.time()
        try:
            await _read(consumer, topic, listener)
        except Exception as error:
            # Whatever went wrong, a reader that gave up would serve stale shares for ever.
            listener.lost(str(error) or type(error).__name__)
            log.debug("reading %s failed", topic, exc_info=True)
        finally:
            await stop(consumer)
        if loop.time() - began > 2 * _LAST_RETRY_SECONDS:
            delay = _FIRST_RETRY_SECONDS
        await asyncio.sleep(delay)
        delay = min(2 * delay, _LAST_RETRY_SECONDS)


async def _read(consumer: AIOKafkaConsumer, topic: str, listener: Listener) -> NoReturn:
    # Asking for a topic by name makes a broker create it, uncompacted. A pattern only lists what exists.
    consumer.subscribe(pattern=f"{re.escape(topic)}$")
    await consumer.start()
    partitions = consumer.assignment()
    if not partitions:
        raise Failure("the topic does not exist yet, or this client may not read it")
    topic_id = (await topic_ids(consumer, [topic])).get(topic)
    listener.found(topic_id)
    listener.rewound()
    ends = await consumer.end_offsets(list(partitions))
    loop = asyncio.get_running_loop()
    probed = loop.time()
    catching_up = True
    while True:
        if catching_up and not await _any_before(consumer, ends):
            catching_up = False
            listener.caught_up()
        try:
            fetched = await consumer.getmany(timeout_ms=_POLL_MS, max_records=1_000)
        except UnreadableBatch as damage:
            # Stopping here would freeze every experiment's shares, to spare the few in this batch.
            log.warning("%s, and are skipped", damage.cause)
            consumer.seek(damage.partition, damage.offsets.stop)
            continue
        if consumer.assignment() != partitions:
            raise Failure("the topic was deleted, or its partitions changed")
        for records in fetched.values():
            for record in records:
                listener.record(record.key, record.value)
        await asyncio.sleep(0)
        if loop.time() > probed + _PROBE_SECONDS:
            # A fetch retries its known brokers silently for ever. This raises, so we bootstrap again.
            await consumer.end_offsets(list(partitions))
            if (await topic_ids(consumer, [topic])).get(topic, topic_id) != topic_id:
                raise Failure("the topic was recreated")
            probed = loop.time()


async def _any_before(consumer: AIOKafkaConsumer, ends: dict[TopicPartition, int]) -> bool:
    async with asyncio.timeout(_TIMEOUT_SECONDS):
        return any([await consumer.position(partition) < end for partition, end in ends.items()])
