"""What each of our aiokafka clients needs to outlast a broker's failure, and to stop in good time."""

import asyncio

import aiokafka
from aiokafka import AIOKafkaConsumer, AIOKafkaProducer
from aiokafka.client import AIOKafkaClient

from orts_worker.connections.failover import Failover
from orts_worker.messages.errors import Failure

_KNOWN_AIOKAFKA = "0.14."
_STOP_SECONDS = 1.0


def check_aiokafka() -> None:
    """Refuse any version but the one whose inside we know."""
    if not aiokafka.__version__.startswith(_KNOWN_AIOKAFKA):
        raise Failure(f"orts-worker needs aiokafka {_KNOWN_AIOKAFKA}x, and this is {aiokafka.__version__}")


def add_failover(client: AIOKafkaClient) -> None:
    """Have one client replace its lost connections, and work around a broker that is dead or frozen."""
    check_aiokafka()
    Failover(client)


async def stop(client: AIOKafkaConsumer | AIOKafkaProducer) -> None:
    """Stop a client, giving up where it would wait long for a broker that is away, or for TLS to close."""
    # As a task of its own, since aiokafka's stop can raise a CancelledError that is not ours.
    stopping = asyncio.gather(client.stop(), return_exceptions=True)
    await asyncio.wait([stopping], timeout=_STOP_SECONDS)
    if not stopping.done() and isinstance(client, AIOKafkaProducer):
        # It would go on retrying, and deliver old records long after their successors.
        client._sender.sender_task.cancel()
