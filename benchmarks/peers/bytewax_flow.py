"""Bytewax in its fastest form: whole batches of records, and a plain dict."""

import bytewax.operators as op
import orjson
from bytewax.connectors.kafka import KafkaSource
from bytewax.connectors.stdio import StdOutSink
from bytewax.dataflow import Dataflow
from bytewax.run import cli_main

from benchmarks.peers.job import Join
from benchmarks.peers.settings import JOB

join = Join()
units = {}


def count(records):
    for record in records:
        if unit := join.step(units.get(record.key), orjson.loads(record.value), record.partition):
            units[record.key] = unit
    return []


flow = Dataflow("experiments")
records = op.input("events", flow, KafkaSource([JOB.kafka], [JOB.topic]))
op.output("nothing", op.flat_map_batch("count", records, count), StdOutSink())
cli_main(flow)
