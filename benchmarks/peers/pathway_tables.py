"""Pathway: the join runs in its Rust engine, and Python sees only the changed tallies."""

import time as clock

import pathway as pw

from benchmarks.peers.job import BATCH, GOAL, WINDOW, Experiments
from benchmarks.peers.settings import JOB, mark


class Event(pw.Schema):
    type: str
    unit: str
    time: int
    experiment: str = pw.column_definition(default_value="")
    arm: str = pw.column_definition(default_value="")
    goal: str = pw.column_definition(default_value="")


this = pw.this
events = pw.io.kafka.read(
    {"bootstrap.servers": JOB.kafka, "group.id": JOB.name, "auto.offset.reset": "earliest"},
    JOB.topic,
    schema=Event,
    format="json",
    with_metadata=True,
    autocommit_duration_ms=250,
)
goals = pw.debug.table_from_rows(pw.schema_from_types(experiment=str, goal=str), list(GOAL.items()))
firsts = (
    events.filter(this.type == "exposure")
    .groupby(this.experiment, this.unit)
    .reduce(this.experiment, this.unit, first=pw.reducers.min(pw.make_tuple(this.time, this.arm)))
    .select(this.experiment, this.unit, time=this.first[0], arm=this.first[1])
)
conversions = events.filter(this.type == "conversion").select(this.unit, this.goal, bought=this.time)
converted = (
    firsts.join(conversions, pw.left.unit == pw.right.unit)
    .select(*pw.left, pw.right.goal, pw.right.bought)
    .filter((this.time <= this.bought) & (this.bought <= this.time + WINDOW))
    .join(goals, pw.left.experiment == pw.right.experiment, pw.left.goal == pw.right.goal)
    .select(*pw.left)
    .groupby(this.experiment, this.unit, this.time, this.arm)
    .reduce(this.experiment, this.time, this.arm)
)
progress = (
    events.select(this.time, partition=pw.unwrap(this._metadata["partition"].as_int()))
    .groupby(this.partition)
    .reduce(this.partition, time=pw.reducers.max(this.time))
)


def per_batch(units, exposures, conversions):
    return (
        units.select(this.experiment, this.arm, start=this.time - this.time % BATCH)
        .groupby(this.experiment, this.start, this.arm)
        .reduce(this.experiment, this.start, this.arm, units=pw.reducers.count())
        .select(
            this.experiment,
            this.start,
            this.arm,
            partition=-1,
            exposures=this.units * exposures,
            conversions=this.units * conversions,
        )
    )


experiments = Experiments()
reached = {}


def on_change(key, row, time, is_addition):
    sign = 1 if is_addition else -1
    if row["partition"] < 0:
        counts = sign * row["exposures"], sign * row["conversions"]
        experiments.tally(row["experiment"], row["start"], row["arm"], *counts)
    elif is_addition:
        if not reached:
            # The engine's time is when it opened this first mini-batch.
            mark("start", time / 1000, cpu_before)
        reached[row["partition"]] = row["start"]


def on_time_end(time):
    for partition, latest in reached.items():
        experiments.advance(partition, latest)


# One subscription for tallies and progress, since separate ones are not kept in step.
changes = per_batch(firsts, 1, 0).concat_reindex(
    per_batch(converted, 0, 1),
    progress.select(this.partition, start=this.time, experiment="", arm="", exposures=0, conversions=0),
)
pw.io.subscribe(changes, on_change, on_time_end=on_time_end)
cpu_before = clock.process_time()
pw.run(monitoring_level=pw.MonitoringLevel.NONE)
