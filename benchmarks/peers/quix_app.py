"""Quix Streams, with its RocksDB state store and changelog, or with a plain dict."""

from quixstreams import Application, message_context

from benchmarks.peers.job import Join
from benchmarks.peers.settings import JOB

app = Application(
    JOB.kafka, consumer_group=JOB.name, auto_offset_reset="earliest", state_dir=JOB.folder, loglevel="WARNING"
)
events = app.dataframe(app.topic(JOB.topic))
join = Join()
units = {}


def count_in_store(event, state):
    if unit := join.step(state.get("unit"), event, message_context().partition):
        state.set("unit", unit)


def count_in_dict(event):
    if unit := join.step(units.get(event["unit"]), event, message_context().partition):
        units[event["unit"]] = unit


events.update(count_in_store if JOB.durable else count_in_dict, stateful=JOB.durable)
app.run()
