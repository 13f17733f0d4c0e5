"""What each of our aiokafka clients needs to outlast a broker's restart, and to stop in good time."""

import asyncio
from contextlib import suppress
from typing import Any

import aiokafka
from aiokafka import AIOKafkaConsumer, AIOKafkaProducer
from aiokafka.client import AIOKafkaClient

from orts_worker.messages.errors import Failure

_KNOWN_AIOKAFKA = "0.14."
_STOP_SECONDS = 1.0


def check_aiokafka() -> None:
    """Refuse any version but the one whose inside we know."""
    if not aiokafka.__version__.startswith(_KNOWN_AIOKAFKA):
        raise Failure(f"orts-worker needs aiokafka {_KNOWN_AIOKAFKA}x, and this is {aiokafka.__version__}")


def replace_lost_connections(client: AIOKafkaClient) -> None:
    """Keep one client from writing to a connection that has just been lost.

    uvloop answers that with a RuntimeError, where aiokafka expects an OSError. It would end the task that
    refreshes the metadata, unseen, and the client would then wait for it for ever.
    """
    connect = client._get_conn

    async def connect_anew(node: object, **options: Any) -> Any:
        for _ in range(2):
            # The greeting of a new connection can meet the same error.
            with suppress(RuntimeError):
                connection = await connect(node, **options)
                if connection is None or (connection._writer and not connection._writer.is_closing()):
                    return connection
                connection.close()
        return None

    client._get_conn = connect_anew


async def stop(client: AIOKafkaConsumer | AIOKafkaProducer) -> None:
    """Stop a client, giving up where it would wait long for a broker that is away, or for TLS to close."""
    # As a task of its own, since aiokafka's stop can raise a CancelledError that is not ours.
    stopping = asyncio.gather(client.stop(), return_exceptions=True)
    await asyncio.wait([stopping], timeout=_STOP_SECONDS)
    if not stopping.done() and isinstance(client, AIOKafkaProducer):
        # It would go on retrying, and deliver old records long after their successors.
        client._sender.sender_task.cancel()
