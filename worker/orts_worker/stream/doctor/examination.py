"""The doctor's round: the servers, the workers, the event topics, and then each experiment."""

from collections.abc import AsyncIterator, Callable, Iterator
from dataclasses import replace
from itertools import groupby

from orts_worker.counting.watermark import Watermark
from orts_worker.engine.experiment import Experiment
from orts_worker.messages.errors import Failure, InvalidInput
from orts_worker.messages.outputs import Allocation
from orts_worker.messages.phrases import counted, listed
from orts_worker.messages.times import HOUR
from orts_worker.stream import wall
from orts_worker.stream.clients.kafka import open_consumer
from orts_worker.stream.deployment.control import open_control
from orts_worker.stream.deployment.intake import Subscription
from orts_worker.stream.deployment.reader import DeploymentReader
from orts_worker.stream.doctor.causes import Causes, latest_allocation
from orts_worker.stream.doctor.servers import examine_kafka, examine_redis
from orts_worker.stream.doctor.survey import Survey, survey_topics
from orts_worker.stream.settings import Settings
from orts_worker.views.findings import Finding, backfill_command
from orts_worker.views.formats import about, moment
from orts_worker.views.progress import next_close, why_these_shares
from orts_worker.views.tables import counted_conversions, counted_units

# A checkpoint may be some seconds old, which on a busy site is many records.
_BACKLOG = 1_000_000
_LONG_HELD = HOUR
_SAMPLED_RECORDS = 20_000
_MOST_IDS_NAMED = 10

# Takes a heading, what was found under it, and for an experiment its allocation.
ShowSection = Callable[[str, list[Finding], Allocation | None], None]
_SILENT_BATCHES = 3
_NOT_RUNNING = {
    "scheduled": "It has not started: exposures before `starts` do not count.",
    "paused": "It is paused, so its shares hold still. `orts-worker resume` lets them move.",
    "concluded": "It is concluded, so the winner gets all the traffic. `orts-worker resume` undoes that.",
    "ended": "It has ended: exposures after `ends` do not count.",
}


async def examine(settings: Settings, key: str | None, show: ShowSection) -> None:
    connected = True
    for heading, examination in (("Kafka", examine_kafka), ("Redis", examine_redis)):
        findings = await _gather(examination(settings))
        connected &= findings[0].level == "ok"
        show(heading, findings, None)
    if not connected:
        return
    async with open_control(settings) as reader:
        if key is not None:
            reader.declaration(key)
        watermark = await reader.stores[0].watermark() if reader.stores else Watermark()
        show("Workers", await _gather(_examine_workers(reader, watermark)), None)
        survey = await survey_topics(reader, _SAMPLED_RECORDS)
        for topic in (*survey.samples, *survey.failures):
            show(f"Topic {topic}", survey.findings(topic), None)
        await _explain_each(reader, list(reader.declared) if key is None else [key], survey, show)


async def _gather(examination: AsyncIterator[Finding]) -> list[Finding]:
    findings = []
    try:
        async for finding in examination:
            findings.append(finding)
    except InvalidInput:
        raise
    except Failure as failure:
        findings.append(Finding("problem", str(failure)))
    return findings


async def _examine_workers(reader: DeploymentReader, watermark: Watermark) -> AsyncIterator[Finding]:
    settings = reader.settings
    unowned = [str(number) for number, store in enumerate(reader.stores) if not await store.has_owner()]
    if wrong := await reader.wrong_redis():
        yield Finding("problem", f"No worker answers: {wrong}.")
    elif len(unowned) == len(reader.stores):
        yield Finding("problem", f"No worker of {settings.name} is running. Start one: orts-worker run")
    elif unowned:
        yield Finding(
            "problem", f"No worker owns the shards {', '.join(unowned)}. Look at the workers' logs."
        )
    else:
        yield Finding("ok", f"All {len(reader.stores)} shards have an owner.")
    if not reader.declared:
        yield Finding("note", "No experiment is declared: orts-worker apply FILE")
    if (theirs := await reader.subscription()) and len(unowned) < len(reader.stores):
        for finding in _differences(settings, theirs):
            yield finding
    if watermark.disputed:
        yield Finding(
            "problem",
            f"Only some workers read {', '.join(watermark.disputed)}, and batches wait for it. "
            "Give them all the same ORTS_EVENT_TOPICS.",
        )
    if partitions := reader.partitions_of(watermark.subscribed):
        async with open_consumer(settings) as consumer:
            ends = await consumer.end_offsets(partitions)
        backlog = sum(max(0, end - watermark.position(*partition)) for partition, end in ends.items())
        yield Finding(
            "warning" if backlog > _BACKLOG else "ok",
            f"The last checkpoint is {counted(backlog, 'record')} behind.",
        )
    if watermark.time is not None:
        yield Finding(
            "ok", f"Event time is {moment(watermark.time)}, {about(max(0, wall.now() - watermark.time))} ago."
        )
        if watermark.holder and (held := (watermark.front or 0) - watermark.time) > _LONG_HELD:
            topic, partition = watermark.holder
            yield Finding("warning", f"{topic} partition {partition} holds it back by {about(held)}.")


def _differences(settings: Settings, theirs: Subscription) -> Iterator[Finding]:
    """Between how the workers read and how this shell's settings would."""
    if unread := sorted(set(settings.event_topics).difference(theirs.formats)):
        yield Finding(
            "warning", f"The workers read {', '.join(theirs.formats)}, and not {', '.join(unread)}."
        )
    if settings.event_format != Settings.event_format:
        ours = Subscription.of(replace(settings, event_topics=settings.event_topics or tuple(theirs.formats)))
        for topic, format_ in theirs.formats.items():
            if (own := ours.formats.get(topic, format_)) != format_:
                was = (
                    f"an older {own.name}" if own.name == format_.name else f"{format_.name}, not {own.name}"
                )
                yield Finding("warning", f"The workers read {topic} as {was}. Restart them to change that.")
    if theirs.uses_registry and not settings.schema_registry_url:
        yield Finding("note", "To have the topics sampled, set ORTS_SCHEMA_REGISTRY_URL as the workers do.")


async def _explain_each(reader: DeploymentReader, keys: list[str], survey: Survey, show: ShowSection) -> None:
    causes, distrusted, running = Causes(reader, survey), set[int](), []
    # A shard at a time, since each may be large.
    for number, own in groupby(sorted(sorted(keys), key=reader.shard_of), reader.shard_of):
        shard = await reader.stored_shard(number)
        distrusted.update(shard.distrusted)
        for key in own:
            findings = [Finding("note", "It is declared, but no worker has taken it up yet.")]
            if allocation := latest_allocation(shard, key):
                findings = list(explain(shard.experiments[key], allocation, shard.head.watermark, causes))
                if allocation.status == "running":
                    running.append(counted_units(allocation))
            show(f"Experiment {key}", findings, allocation)
    if distrusted:
        show("Ids", [_distrusted(distrusted, survey)], None)
    if running and not any(running):
        show("Overall", [Finding("problem", "Nothing is being counted, for the reasons above.")], None)


def _distrusted(hashes: set[int], survey: Survey) -> Finding:
    names = {id_: name for sample in survey.samples.values() for id_, name in sample.name_ids(hashes).items()}
    named = listed(sorted(names.values()), _MOST_IDS_NAMED, str) or "none of them"
    return Finding(
        "warning",
        f"The workers distrust {counted(len(hashes), 'id')} with more links than one person can have, "
        f"and follow none of those links. The sample has {named}. Look for a default or shared id.",
    )


def explain(
    experiment: Experiment, allocation: Allocation, watermark: Watermark, causes: Causes
) -> Iterator[Finding]:
    progress = experiment.progress()
    if progress.awaits_backfill:
        remedy = backfill_command(allocation.experiment, progress.final_until or 0)
        yield Finding("problem", f"To finish its import: {remedy}")
    if allocation.status in _NOT_RUNNING:
        yield Finding("note", _NOT_RUNNING[allocation.status])
        return
    yield from causes.of_silence(allocation, watermark)
    if not counted_units(allocation):
        return
    yield from causes.of_shortfall(allocation, watermark)
    if progress.pooled_attributes:
        yield Finding(
            "warning",
            f"The attribute {listed(progress.pooled_attributes)} is past the limit of values or cells, "
            "so its further values count as one. Is it an id? `segments` is for few values.",
        )
    latest = max(progress.latest_exposure or 0, progress.last_start)
    if wall.now() - latest > _SILENT_BATCHES * experiment.definition.batch_us:
        yield Finding("note", f"Its latest exposure is dated {moment(latest)}.")
    waiting = sum(counts.exposures for counts in allocation.open.values())
    if progress.next_due is not None and waiting:
        yield next_close(progress.next_due, waiting, watermark)
    if counted_conversions(allocation):
        yield from why_these_shares(experiment.definition, allocation)
