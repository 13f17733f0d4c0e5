"""A Faust agent that takes one event at a time, on uvloop."""

import asyncio

import faust
import uvloop

from benchmarks.peers.job import Join
from benchmarks.peers.settings import JOB

# As a policy, so that Faust's consumer thread gets one too.
asyncio.set_event_loop_policy(uvloop.EventLoopPolicy())
asyncio.set_event_loop(asyncio.new_event_loop())
app = faust.App(
    JOB.name,
    broker=f"kafka://{JOB.kafka}",
    datadir=JOB.folder,
    topic_partitions=JOB.partitions,
    topic_disable_leader=True,
    web_enabled=False,
    env={},
)
units = app.Table("units") if JOB.durable else {}
join = Join()


@app.agent(app.topic(JOB.topic, key_type=str))
async def count(stream):
    async for event in stream.events():
        if unit := join.step(units.get(event.key), event.value, event.message.partition):
            units[event.key] = unit


faust.Worker(app, loglevel="warning", quiet=True).execute_from_commandline()
