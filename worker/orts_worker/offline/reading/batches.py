"""Builds whole batches, with their metrics and segments, from rows of counts and from saved messages.

Here a row has a `metric`, "" for the goal, and a `segment`: its `when` as JSON, or null for all units.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import msgspec
import numpy as np
import polars as pl

from orts_worker.messages.errors import InvalidInput
from orts_worker.messages.events import UpstreamBatch
from orts_worker.messages.formats import check_arm_counts, parse_time
from orts_worker.messages.formats.counts import read_arms, read_metrics, read_segments
from orts_worker.messages.goals import GOAL, Metric, Name
from orts_worker.messages.outputs import ArmCounts, SegmentCounts
from orts_worker.messages.phrases import listed
from orts_worker.messages.times import EARLIEST, END_OF_TIME
from orts_worker.offline.notes import ReadingNotes
from orts_worker.offline.reading.counts import SUMS, summed, without_impossible
from orts_worker.offline.reading.fields import attributes_in, meeting
from orts_worker.offline.reading.headers import same_word
from orts_worker.offline.reading.options import ReadOptions

_SERIES = ("experiment", "metric", "segment", "arm")
_KEYS = {"row": pl.Int64, "time": pl.Int64, **dict.fromkeys(_SERIES, pl.String)}


class _CountsMessage(msgspec.Struct):
    """A counts message, or one of the audit log, which calls its time `start`."""

    experiment: Name | int
    arms: dict[str, Any]
    time: str | int | float = ""
    start: str = ""
    revision: int = 0
    metrics: object = None
    segments: object = None


def as_messages(
    periods: Sequence[pl.DataFrame],
    saved: Mapping[int, dict[str, Any]],
    options: ReadOptions,
    notes: ReadingNotes,
) -> list[UpstreamBatch]:
    """The batches in time order, from rows as `counts` has them and from saved messages by their rows."""
    if not periods and not saved:
        return []
    frames = [_rows_of_messages(saved, notes).with_columns(_batch_start(options))]
    if periods:
        frames.append(_by_metric(pl.concat(periods, how="diagonal"), options, notes))
    batches = _as_batches(summed(pl.concat(frames, how="diagonal"), _SERIES), notes)
    if sum(len(batch.arms) == 1 for batch in batches) * 2 > len(batches) > 1:
        notes.add(
            "Most periods hold only one arm, which compares nothing. If the arms ran side by side, "
            "put them together with --batch."
        )
    return batches


def _batch_start(options: ReadOptions) -> pl.Expr:
    return pl.col("time") // (options.batch or 1) * (options.batch or 1)


def _by_metric(rows: pl.DataFrame, options: ReadOptions, notes: ReadingNotes) -> pl.DataFrame:
    """From rows by goal and fields, as `counts` has them, to rows by metric and segment."""
    aliases = [(key, *pair) for key, each in options.declared.items() for pair in each.aliases.items()]
    meant = pl.DataFrame(aliases, dict.fromkeys(("experiment", "arm", "meant"), pl.String), orient="row")
    rows = rows.join(meant, on=["experiment", "arm"], how="left").with_columns(
        arm=pl.coalesce("meant", "arm")
    )
    uses = [
        use
        for (key,), kinds in rows.select("experiment", "goal", "fields").unique().group_by("experiment")
        for use in _uses(key, kinds, options, notes)
    ]
    names = dict.fromkeys(("experiment", "goal", "fields", "metric", "segment"), pl.String)
    table = pl.DataFrame(uses, {**names, "met": pl.Boolean}, orient="row")
    rows = rows.join(table, on=["experiment", "goal", "fields"], nulls_equal=True)
    rows = rows.with_columns(pl.col(name) * pl.col("met") for name in SUMS[1:] if name in rows)
    rows = summed(rows.with_columns(_batch_start(options)), _SERIES)
    rows = without_impossible(rows, notes, " in the period that starts here")
    overall = rows.filter(pl.col("segment").is_not_null()).with_columns(segment=pl.lit(None, pl.String))
    return pl.concat([rows, overall])


def _uses(
    key: str, kinds: pl.DataFrame, options: ReadOptions, notes: ReadingNotes
) -> Iterator[tuple[Any, ...]]:
    """Which metrics each kind of row serves, in which segment, and whether it meets their `where`."""
    definition = options.declared.get(key)
    goals = sorted(kinds["goal"].drop_nulls().unique())
    metrics = dict(definition.measured) if definition else {GOAL: Metric()}
    own_goal = options.goal or metrics[GOAL].goal

    def among_goals(name: str | None) -> str | None:
        return name if name in goals else next((goal for goal in goals if same_word(goal, name or "")), None)

    further = {among_goals(name) for name in options.further_goals}
    rest = [goal for goal in goals if goal not in further]
    own = among_goals(own_goal) or ("" if "" in goals else None)
    if own is None and len(rest) == 1 and not options.goal:
        own = rest[0]
    if own is None and goals:
        lack = f", and not {own_goal!r}" if own_goal else ""
        raise InvalidInput(
            f"the counts of {key!r} are for the goals {listed(goals)}{lack}; choose with --goal"
        )
    for name, metric in metrics.items():
        by_name = among_goals(name)
        goal = by_name or (
            own if name == GOAL or metric.goal == own_goal is not None else among_goals(metric.goal)
        )
        if metric.subtract and not by_name:
            raise InvalidInput(
                f"{key!r}: {metric.subtract!r} is subtracted unit by unit, which counts cannot show; give "
                "events, or give the net sums as rows whose goal is the metric's name"
            )
        if goal is None and name != GOAL:
            notes.add(f"{key!r}: the counts have no column or goal for the metric {name!r}.")
            continue
        chosen = kinds.filter(pl.col("goal").is_null() | (pl.col("goal") == (goal or "")))
        objects = chosen["fields"].to_list()
        met = meeting(metric.where, objects) if metric.where and not by_name else np.ones(len(objects), bool)
        segments: list[str | None] = [None] * len(objects)
        if definition and (name == GOAL or definition.per_segment) and (attributes := definition.attributes):
            cells = attributes_in(list(attributes.values()), objects)
            segments = [_as_json(dict(zip(attributes, cell, strict=True))) for cell in cells]
        for kind, segment, meets in zip(chosen.iter_rows(), segments, met.tolist(), strict=True):
            yield *kind, name, segment, meets


def _rows_of_messages(messages: Mapping[int, dict[str, Any]], notes: ReadingNotes) -> pl.DataFrame:
    """A message's time is its identity: the highest revision stands, and a repeat is not added to it."""
    kept: dict[tuple[str, int], tuple[int, UpstreamBatch]] = {}
    for row, message in messages.items():
        try:
            saved = msgspec.convert(message, _CountsMessage)
            batch = _as_counts(row, saved)
        except (msgspec.ValidationError, InvalidInput) as error:
            notes.record([row], f"not a sound batch: {error}")
            continue
        revision, earlier = kept.setdefault((batch.experiment, batch.time), (saved.revision, batch))
        if saved.revision > revision:
            kept[batch.experiment, batch.time] = saved.revision, batch
        elif saved.revision == revision and earlier[1:] != batch[1:]:
            notes.record([row], "repeats an earlier batch with other counts")
    rows = [
        (batch.row, batch.time, batch.experiment, metric, segment, arm, *msgspec.structs.astuple(sums))
        for _, batch in kept.values()
        for metric, segment, arms in (
            (GOAL, None, batch.arms),
            *((name, None, arms) for name, arms in batch.metrics.items()),
            *(
                (name, _as_json(each.when), each.counts_of(name))
                for each in batch.segments
                for name in (GOAL, *each.metrics)
            ),
        )
        for arm, sums in arms.items()
    ]
    return pl.DataFrame(rows, schema={**_KEYS, **dict.fromkeys(SUMS, pl.Float64)}, orient="row")


def _as_batches(rows: pl.DataFrame, notes: ReadingNotes) -> list[UpstreamBatch]:
    for name in SUMS[2:]:
        # A sum over no conversions is 0 only where the other periods have values.
        valued = (pl.col(name).is_not_null() & (pl.col("conversions") > 0)).any().over(_SERIES[:2])
        rows = rows.with_columns(pl.when(valued).then(name))
    batches: dict[tuple[int, str], UpstreamBatch] = {}
    segments: dict[tuple[int, str, str], SegmentCounts] = {}
    # An arm's own counts sort before those of its segments and metrics.
    for row in rows.filter(pl.col("exposures") > 0).sort("time", *_SERIES).iter_rows(named=True):
        arm, metric, segment = row["arm"], row["metric"], row["segment"]
        key = row["time"], row["experiment"]
        sums = ArmCounts(int(row["exposures"]), int(row["conversions"]), *map(row.get, SUMS[2:]))
        try:
            check_arm_counts(sums)
        except InvalidInput as error:
            notes.record([row["row"]], f"impossible: {error}")
            continue
        if metric == GOAL and segment is None:
            batches.setdefault(key, UpstreamBatch(row["row"], key[1], key[0], {}, {}, [])).arms[arm] = sums
        elif key not in batches or arm not in batches[key].arms:
            notes.record([row["row"]], "the goal has no counts for its arm and period")
        elif segment is None:
            batches[key].metrics.setdefault(metric, {})[arm] = sums
        else:
            if (own := segments.get((*key, segment))) is None:
                own = segments[*key, segment] = SegmentCounts(msgspec.json.decode(segment), {})
                batches[key].segments.append(own)
            (own.arms if metric == GOAL else own.metrics.setdefault(metric, {}))[arm] = sums
    return list(batches.values())


def _as_counts(row: int, saved: _CountsMessage) -> UpstreamBatch:
    time = parse_time(saved.time or saved.start)
    if not EARLIEST <= time < END_OF_TIME:
        raise InvalidInput(f"the time is {'before 2000' if time < EARLIEST else 'after 2999'}")
    if saved.revision and not saved.arms:
        # Late events have moved all its units to other batches.
        return UpstreamBatch(row, str(saved.experiment), time, {})
    arms = read_arms(saved.arms)
    metrics = saved.metrics
    if isinstance(metrics, dict):
        metrics = {name: counts for name, counts in metrics.items() if counts}
    by_metric = read_metrics(metrics, arms)
    return UpstreamBatch(
        row, str(saved.experiment), time, arms, by_metric, read_segments(saved.segments, arms, by_metric)
    )


def _as_json(when: Mapping[str, str]) -> str:
    return msgspec.json.encode(when).decode()
