"""aiokafka fetching and doing nothing: the ceiling for any program built on it."""

import asyncio

import uvloop
from aiokafka import AIOKafkaConsumer

from benchmarks.peers.settings import JOB, calm_collector, mark


async def main():
    async with AIOKafkaConsumer(
        JOB.topic, bootstrap_servers=JOB.kafka, auto_offset_reset="earliest"
    ) as consumer:
        calm_collector()
        mark("start")
        left = JOB.records
        while left:
            left -= sum(map(len, (await consumer.getmany(timeout_ms=1000)).values()))
        mark("end")
        await asyncio.Event().wait()


uvloop.run(main())
