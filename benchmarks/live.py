"""Live traffic at a steady rate, encoded beforehand to leave the cores to the worker and the broker."""

import asyncio
import time
from itertools import islice

from aiokafka import AIOKafkaProducer
from xxhash import xxh3_64_intdigest

from benchmarks.records import keyed_records

# As a producer's `linger.ms`.
TICK = 0.01


def send_at_rate(kafka, topic, workload, rate):
    """Returns the rate that was reached. The topic must stamp its records on arrival."""
    return asyncio.run(_send(kafka, topic, workload, rate))


async def _send(kafka, topic, workload, rate):
    async with AIOKafkaProducer(bootstrap_servers=kafka, max_batch_size=1 << 20) as producer:
        records, size, ticks = keyed_records(workload), max(1, round(rate * TICK)), []
        while some := list(islice(records, size)):
            ticks.append(_by_partition(producer, some, workload.partitions))
        start = time.monotonic()
        for number, batches in enumerate(ticks):
            await asyncio.sleep(start + number * size / rate - time.monotonic())
            sent = [await producer.send_batch(batch, topic, partition=p) for p, batch in batches.items()]
            await asyncio.gather(*sent)
        return workload.events / (time.monotonic() - start)


def _by_partition(producer, records, partitions):
    batches = {}
    for key, value in records:
        partition = xxh3_64_intdigest(key) % partitions
        if partition not in batches:
            batches[partition] = producer.create_batch()
        assert batches[partition].append(key=key, value=value, timestamp=None)
    return batches
