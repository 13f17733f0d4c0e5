"""Takes exposures at once, and produces them to Kafka in batches."""

import asyncio
import logging
import time
from itertools import count
from typing import Literal, NoReturn

from aiokafka.errors import KafkaError

from orts_worker.stream.clients.kafka import open_bulk_sender
from orts_worker.stream.settings import Settings

log = logging.getLogger(__name__)

Delivery = Literal["queued", "delayed", "lost"]

_MOST_BYTES = 64 << 20
_LINGER_SECONDS = 0.02
_DELAYED_SECONDS = 2.0
_RETRY_SECONDS = 1.0
# Packing a batch holds up the answers, so a backlog goes out in pieces.
_SEND_RECORDS = 1_000


class ExposureQueue:
    """Holds exposures in memory until Kafka has acknowledged them. `run` must be running.

    One that is sent twice does no harm, since a unit is enrolled once.
    """

    def __init__(self, settings: Settings, topic: str) -> None:
        self.produced = self.lost = 0
        self._settings, self._topic = settings, topic
        self._records: list[bytes] = []
        self._bytes = 0
        self._moved_at = 0.0
        self._filled = asyncio.Event()

    def __len__(self) -> int:
        return len(self._records)

    def add(self, record: bytes) -> Delivery:
        if self._bytes + len(record) > _MOST_BYTES:
            if not self.lost % 10_000:
                log.warning("exposures are being lost: %d MB of them wait for Kafka", _MOST_BYTES >> 20)
            self.lost += 1
            return "lost"
        if not self._records:
            self._moved_at = time.monotonic()
            self._filled.set()
        self._records.append(record)
        self._bytes += len(record)
        return "delayed" if self.is_delayed() else "queued"

    def is_delayed(self) -> bool:
        return bool(self._records) and time.monotonic() > self._moved_at + _DELAYED_SECONDS

    async def run(self) -> NoReturn:
        while True:
            await self._filled.wait()
            try:
                await self._produce()
            except (KafkaError, OSError) as error:
                log.warning("exposures wait for Kafka to take them in %s: %r", self._topic, error)
            await asyncio.sleep(_RETRY_SECONDS)

    async def drain(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while self._records and time.monotonic() < deadline:  # noqa: ASYNC110
            await asyncio.sleep(_LINGER_SECONDS)

    async def _produce(self) -> None:
        async with open_bulk_sender(self._settings) as sender:
            for turn in count():
                await self._filled.wait()
                if len(self._records) < _SEND_RECORDS:
                    await asyncio.sleep(_LINGER_SECONDS)
                records = self._records[:_SEND_RECORDS]
                partitions = await sender.partitions(self._topic)
                await sender.send(self._topic, {partitions[turn % len(partitions)]: records})
                del self._records[: len(records)]
                self._bytes -= sum(map(len, records))
                self.produced += len(records)
                self._moved_at = time.monotonic()
                if not self._records:
                    self._filled.clear()
