"""Produce a recording to a deployment, as native messages."""

import asyncio
import heapq
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice, product
from operator import itemgetter
from typing import Any

import msgspec
import polars as pl
from msgspec import UNSET
from rich.progress import Progress

from orts_worker.counting.enrolment import Enrolment
from orts_worker.counting.schedule import GOAL_NUMBER
from orts_worker.messages import native
from orts_worker.messages.definitions import Definition
from orts_worker.messages.errors import Failure, InvalidInput
from orts_worker.messages.events import UpstreamBatch
from orts_worker.messages.formats import native_topics
from orts_worker.messages.phrases import counted, listed
from orts_worker.messages.times import HOUR, format_duration, format_time
from orts_worker.offline.inference import declared_among
from orts_worker.offline.notes import ReadingNotes
from orts_worker.offline.recording import Recording
from orts_worker.stream import wall
from orts_worker.stream.clients.kafka import Outgoing, open_bulk_sender
from orts_worker.stream.deployment.control import Control

_ROUND = 10_000
_READS_AT_ONCE = 16
_encode = msgspec.json.Encoder().encode
_Label = tuple[str, ...]


async def send_recording(
    control: Control, recording: Recording, goal: str | None, notes: ReadingNotes, progress: Progress
) -> str:
    """Send all of it, or refuse before sending any. Returns the topic."""
    topic = _native_topic(control)
    declared = {key: declaration.definition for key, declaration in control.declared.items()}
    if recording.dating == "none":
        recording.place_at(wall.now())
    recording.name_goals(declared, goal)
    _check_fit(recording, declared, notes)
    _check_span(recording, declared)
    await _check_open(control, recording, declared)

    task = progress.add_task("Sending", total=len(recording))
    messages, partitions = _events(recording), control.partitions[topic]
    async with open_bulk_sender(control.settings) as sender:
        control.note_change_sent()
        while values := list(islice(messages, _ROUND)):
            # Dealt to the partitions in turn, so each is in time order and none falls silent.
            await sender.send(topic, {number: values[number::partitions] for number in range(partitions)})
            progress.advance(task, len(values))
    for start in range(0, len(recording.counts), _ROUND):
        batches = recording.counts[start : start + _ROUND]
        await control.sender.send([_counts_record(batch, topic) for batch in batches])
        progress.advance(task, len(batches))
    return topic


def _native_topic(control: Control) -> str:
    settings = control.settings
    if not control.declared:
        raise InvalidInput(f"{settings.name} has no experiments; declare them first with `orts-worker apply`")
    topic = next(iter(native_topics(settings.event_format, settings.sources)), None)
    if topic is None:
        raise InvalidInput("send writes native messages, and none of the event topics has that format")
    if topic not in control.partitions:
        raise Failure(f"there is no topic {topic}")
    return topic


def _check_fit(recording: Recording, declared: Mapping[str, Definition], notes: ReadingNotes) -> None:
    if not len(recording):
        raise InvalidInput("the files hold no events")
    if recording.dating == "numbered" and not recording.counts:
        raise InvalidInput("events need real times, and these are numbered periods; use `orts-worker replay`")
    if recording.end > wall.now() + HOUR:
        raise InvalidInput(f"the files reach {format_time(recording.end)}, and the worker rejects the future")
    arms = recording.arms()
    as_counts = {batch.experiment for batch in recording.counts}
    for key in declared_among(arms, declared, notes) if arms else ():
        definition, given = declared[key], "counts" if key in as_counts else "events"
        if definition.input != given:
            raise InvalidInput(
                f"{key!r} is declared with `input: {definition.input}`, but the files hold {given}"
            )
        if unknown := sorted(arms[key].difference(definition.arms, definition.aliases)):
            raise InvalidInput(f"{key!r} has no arm {listed(unknown)}; declare it, or give an alias for it")
    goals = {goal for definition in declared.values() for goal in _goals_of(definition)}
    if unused := sorted({goal for goal, _ in recording.conversion_labels if goal not in goals}):
        notes.add(f"No experiment has the goal {listed(unused)}, so those conversions will not count.")


def _goals_of(definition: Definition) -> set[str | None]:
    return {goal for metric in definition.measured.values() for goal in (metric.goal, metric.subtract)}


def _check_span(recording: Recording, declared: Mapping[str, Definition]) -> None:
    """Exposures move event time on, and must not make their own batches final before the conversions come."""
    if not recording.only_exposures:
        return
    end, firsts = recording.end, _earliest(recording.exposures, _experiment_labels(recording))
    for key in sorted(recording.arms().keys() & declared.keys()):
        definition, first = declared[key], firsts[key,]
        reach = definition.open_us + definition.lateness_us
        if first // definition.batch_us * definition.batch_us + reach <= end:
            raise InvalidInput(
                f"the exposures of {key!r} span more than the {format_duration(reach)} for which a batch can "
                "be amended, so conversions sent later would be lost. Nothing was sent. Send the exposures "
                "and their conversions in one call"
            )


async def _check_open(control: Control, recording: Recording, declared: Mapping[str, Definition]) -> None:
    # Beside exposures, an early conversion is only a stray. Alone, it is meant for exposures sent before.
    exposed = bool(len(recording.exposures))
    rows = recording.exposures if exposed else recording.conversions
    labels = _experiment_labels(recording) if exposed else recording.conversion_labels
    firsts = _earliest(rows, labels)
    meant = {
        key: firsts.keys() & ({(key,)} if exposed else set(product(_goals_of(definition), ("", key))))
        for key, definition in declared.items()
        if definition.input == "events"
    }
    keys, ends = sorted(filter(meant.get, meant)), list[int]()
    for start in range(0, len(keys), _READS_AT_ONCE):
        together = keys[start : start + _READS_AT_ONCE]
        ends += await asyncio.gather(*(_final_until(control, key) for key in together))
    for key, end in zip(keys, ends, strict=True):
        if any(firsts[label] < end for label in meant[key]):
            numbers = [number for number, label in enumerate(labels) if label in meant[key]]
            late = rows.filter(pl.col("label").is_in(numbers), pl.col("time") < end)
            raise InvalidInput(
                f"the batches of {key!r} until {format_time(end)} are final, so "
                f"{counted(len(late), 'event')} would be late. Nothing was sent. "
                "To analyse past events, use `orts-worker replay`"
            )


def _experiment_labels(recording: Recording) -> Sequence[_Label]:
    """The exposures' labels without their arms."""
    return [label[:1] for label in recording.exposure_labels]


def _earliest(rows: pl.DataFrame, labels: Sequence[_Label]) -> dict[_Label, int]:
    """The time of each label's first row. Several numbers may stand for one label."""
    firsts = rows.group_by("label").agg(pl.min("time")).sort("time", descending=True)
    return {labels[number]: time for number, time in firsts.iter_rows()}


async def _final_until(control: Control, key: str) -> int:
    """The time before which no event can count any more."""
    if enrolment := await control.stored_part(key, "enrolment", Enrolment):
        return enrolment.schedule.final[GOAL_NUMBER]
    store = control.stores[control.shard_of(key)]
    # No worker has taken it up yet. It will start with the batches that event time has not made final.
    definition, event_time = control.declared[key].definition, (await store.watermark()).time or 0
    ripe = event_time - definition.window_us - definition.grace_us - definition.lateness_us
    return ripe // definition.batch_us * definition.batch_us


def _counts_record(batch: UpstreamBatch, topic: str) -> Outgoing:
    message = {"type": "counts", "experiment": batch.experiment, "time": batch.time, "arms": batch.arms}
    message |= {name: part for name in ("metrics", "segments") if (part := getattr(batch, name))}
    # One partition keeps an experiment's batches in order.
    return Outgoing(topic, batch.experiment.encode(), msgspec.json.encode(message))


def _events(recording: Recording) -> Iterator[bytes]:
    events = heapq.merge(_exposures(recording), _links(recording), _conversions(recording), key=itemgetter(0))
    return map(itemgetter(1), events)


def _exposures(recording: Recording) -> Iterator[tuple[int, bytes]]:
    for label, unit, time, fields in _rows(recording.exposures, "label", "unit", "time"):
        experiment, arm = recording.exposure_labels[label]
        yield time, _encoded(native.Exposure(experiment, arm, unit, time), fields)


def _links(recording: Recording) -> Iterator[tuple[int, bytes]]:
    for unit, other, time, _ in _rows(recording.links, "unit", "other", "time"):
        yield time, _encode(native.Link(unit, other, time))


def _conversions(recording: Recording) -> Iterator[tuple[int, bytes]]:
    columns = "row", "label", "unit", "time", "value", "id"
    for row, label, unit, time, value, known_as, fields in _rows(recording.conversions, *columns):
        goal, experiment = recording.conversion_labels[label]
        # With an id, a value counts once even if the file is sent again after a failure.
        own_id, only = known_as or f"{row}:{time}", experiment or UNSET
        yield time, _encoded(native.Conversion(goal, unit, time, value or 0.0, own_id, only), fields)


def _rows(frame: pl.DataFrame, *columns: str) -> Iterator[tuple[Any, ...]]:
    fields = "fields" if "fields" in frame else pl.lit(None)
    return frame.sort("time", maintain_order=True).select(*columns, fields).iter_rows()


def _encoded(message: native.Message, fields: str | None) -> bytes:
    """The columns that `where` and `segments` name go along, as further fields."""
    if not fields:
        return _encode(message)
    return _encode(msgspec.json.decode(fields) | msgspec.to_builtins(message))
