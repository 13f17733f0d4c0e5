"""Why events are not counted. `status` and `doctor` both say this, and it needs no shard's state."""

from collections.abc import Collection, Iterator, Mapping
from typing import TYPE_CHECKING

from orts_worker.counting.watermark import Watermark
from orts_worker.engine.log.records import Command, Sync
from orts_worker.messages.definitions import Definition
from orts_worker.messages.outputs import Allocation, EventCounts
from orts_worker.messages.phrases import counted, suggestion
from orts_worker.messages.times import from_datetime
from orts_worker.stream.deployment.intake import Intake, stored_intakes
from orts_worker.stream.deployment.reader import DeploymentReader
from orts_worker.stream.doctor.survey import Survey, survey_topics
from orts_worker.views.findings import Finding, backfill_command, format_advice, rejection_level
from orts_worker.views.formats import commonest, moment
from orts_worker.views.tables import counted_conversions, counted_units

if TYPE_CHECKING:
    from orts_worker.engine.shard import Shard

# Fewer exposures than this may well have had no conversion yet.
_SHOULD_HAVE_CONVERTED = 1_000
_GLANCE_RECORDS = 2_000
# About a second's worth. Thousands of silent experiments against as many strange names would take minutes.
_MOST_COMPARISONS = 20_000


class Causes:
    """Sets a survey of the topics against what an experiment has counted."""

    def __init__(self, reader: DeploymentReader, survey: Survey) -> None:
        self._declared, self._survey = reader.declared, survey
        definitions = [declaration.definition for declaration in reader.declared.values()]
        goals = {metric.goal for definition in definitions for metric in definition.measured.values()}
        self._experiments, self._goals = survey.experiments, survey.goals
        self._strange_experiments = self._experiments.keys() - reader.declared.keys()
        self._strange_goals = [goal for goal in self._goals if goal not in goals]
        self._comparisons = 0

    def of_silence(self, allocation: Allocation, watermark: Watermark) -> Iterator[Finding]:
        """Explain a lack of exposures or of conversions."""
        definition = self._declared[allocation.experiment].definition
        if not counted_units(allocation):
            yield self._no_exposures(allocation, definition, watermark)
        elif definition.input == "events" and not counted_conversions(allocation):
            yield self._no_conversions(allocation, definition.goal or "")

    def of_shortfall(self, allocation: Allocation, watermark: Watermark) -> Iterator[Finding]:
        """Notice exposures that the workers read and passed over. Both must come from one checkpoint."""
        key, received = allocation.experiment, allocation.events.exposures
        # After these the counter may be lower than the number read, with nothing amiss.
        recounted = _last_change(allocation, "backfilled", "reset", "imported")
        if not received or recounted > _last_change(allocation, "added"):
            return
        if (read := self._survey.usable(key, watermark)) > received:
            yield Finding("warning", self._passed_over(key, counted(read - received, "exposure")))

    def _no_exposures(self, allocation: Allocation, definition: Definition, watermark: Watermark) -> Finding:
        key, events = allocation.experiment, allocation.events
        what = "exposure" if definition.input == "events" else "counts message"
        if events.late_exposures:
            return Finding(
                "warning",
                f"No exposure has counted: {events.late_exposures:,} came after their batch was final. "
                "For events older than `lateness` use `orts-worker replay`.",
            )
        if events.unenrolled_exposures:
            return Finding("warning", "No exposure has counted: their times are outside `starts` and `ends`.")
        if events.exposures or allocation.batches.last:
            return Finding("note", f"Every {what} so far is excluded, or a repeat.")
        if _last_change(allocation, "reset"):
            return Finding("note", f"No {what} has counted since its reset.")
        if read := self._survey.usable(key, watermark):
            return Finding("problem", self._passed_over(key, counted(read, what)))
        if waiting := self._survey.usable(key):
            return Finding("note", f"The workers have yet to read at least {counted(waiting, what)} for it.")
        if self._experiments[key]:
            return Finding("warning", f"Each sampled {what} is rejected, or outside `starts` and `ends`.")
        if hint := self._suggestion(key, self._strange_experiments):
            return Finding("warning", f"No usable {what} has come, but some name another experiment{hint}")
        return Finding("note", f"No usable {what} has come yet.")

    def _no_conversions(self, allocation: Allocation, goal: str) -> Finding:
        key, units, hint = allocation.experiment, counted_units(allocation), ""
        # Another experiment's goal may just be a similar name, so it is offered only after a long silence.
        candidates = self._goals if units >= _SHOULD_HAVE_CONVERTED else self._strange_goals
        if allocation.events.conversions:
            cause = f"Conversions of {goal!r} do come, but {why_none_counted(allocation.events)}"
        elif self._goals[goal]:
            cause = (
                f"Conversions of {goal!r} are on their way, and can take some seconds to show. "
                "If they never do, they fail its `where`, name another experiment, "
                "or were read before it was declared."
            )
        elif hint := self._suggestion(goal, candidates):
            cause = (
                f"No conversion of {goal!r} has come{hint} If so, `remove` the experiment, `apply` it with "
                f"that goal, and run: {self._backfill(key)}"
            )
        else:
            cause = f"No conversion of {goal!r} has come."
        return Finding(
            "warning" if hint or units >= _SHOULD_HAVE_CONVERTED else "note",
            f"It has {counted(units, 'unit')} and no conversion. {cause}",
        )

    def _suggestion(self, name: str, candidates: Collection[str]) -> str:
        if self._comparisons > _MOST_COMPARISONS:
            return ""
        self._comparisons += len(candidates)
        return suggestion(name, candidates)

    def _passed_over(self, key: str, how_many: str) -> str:
        return (
            f"It lacks at least {how_many} that the topics hold. The workers read them before the experiment "
            f"or the arm was declared, or in another format. To count them: {self._backfill(key)}"
        )

    def _backfill(self, key: str) -> str:
        return backfill_command(key, self._survey.oldest)


async def first_look(
    reader: DeploymentReader, keys: list[str], allocations: Mapping[str, Allocation]
) -> list[tuple[str, Finding]]:
    """Recent rejections, and why any of the experiments `keys` counts nothing, each after its subject.

    The topics are sampled only if something is amiss.
    """
    intakes = await stored_intakes(reader.redis, reader.settings.name, await reader.event_topics())
    backfilled = min((_last_change(each, "backfilled") for each in allocations.values()), default=0)
    intakes = [intake for intake in intakes if intake.time > backfilled]
    silent = [key for key in keys if key in allocations and _is_silent(allocations[key])]
    if not silent and all(rejection_level(each.rejected, each.records) == "note" for each in intakes):
        return [(intake.topic, _rejections(intake)) for intake in intakes]
    survey = await survey_topics(reader, _GLANCE_RECORDS)
    remedy = backfill_command(keys[0] if len(keys) == 1 else "KEY", survey.oldest)
    formats = {topic: sample.format for topic, sample in survey.samples.items()}
    found = [(intake.topic, _rejections(intake, remedy, formats.get(intake.topic))) for intake in intakes]
    for topic in sorted({*survey.samples, *survey.failures} - {intake.topic for intake in intakes}):
        found += [(topic, finding) for finding in survey.findings(topic) if finding.level == "problem"]
    causes = Causes(reader, survey)
    for key in silent:
        allocation, watermark = allocations[key], Watermark()
        # Only the shard's state tells events that it passed over from those that it has yet to publish.
        if survey.usable(key) and not counted_units(allocation):
            shard = await reader.stored_shard(reader.shard_of(key))
            allocation, watermark = latest_allocation(shard, key) or allocation, shard.head.watermark
        found += [(key, finding) for finding in causes.of_silence(allocation, watermark)]
    return found


def why_none_counted(events: EventCounts) -> str:
    """Any conversion that met an exposure shows that the ids match."""
    early, overdue = events.conversions_before_exposure, events.conversions_after_window
    clocks = "the same clock and time zone?"
    if events.late_conversions > max(early, overdue):
        return "after their batch is final. Raise `lateness`."
    if overdue > early:
        return f"after their unit's window. Is `window` long enough, and do both kinds of event use {clocks}"
    if early:
        return f"they are dated before their unit's exposure. Do both kinds of event use {clocks}"
    return (
        "none matches an exposure. Either the two kinds of event do not use the same id, or the conversions "
        "are dated over a `window` before their exposures, as by a wrong clock or time zone."
    )


def latest_allocation(shard: "Shard", key: str) -> Allocation | None:
    """Work out the allocation with every event that the shard has. It changes the shard, so pass a copy."""
    if key not in shard.experiments:
        return None
    shard.fold(Command("", key, Sync()), shard.head.now)
    return shard.experiments[key].allocation()


def _is_silent(allocation: Allocation) -> bool:
    return allocation.status == "running" and not counted_conversions(allocation)


def _rejections(intake: Intake, remedy: str = "", read_as: str | None = None) -> Finding:
    level = rejection_level(intake.rejected, intake.records)
    text = (
        f"{intake.rejected:,} of {counted(intake.records, 'recent record')} were rejected, "
        f"the last at {moment(intake.time)}: {commonest(intake.causes)}."
    )
    if intake.preset and intake.preset == read_as:
        return Finding("warning", f"{text} The topic is now read as {read_as}. To count them: {remedy}")
    if intake.preset:
        text += f" {format_advice(intake.preset)}"
    return Finding(level, text if level == "note" else f"{text} Once that is mended: {remedy}")


def _last_change(allocation: Allocation, *verbs: str) -> int:
    """When one of these was last done to the experiment, or 0."""
    return max((from_datetime(c.time) for c in allocation.history if c.what.startswith(verbs)), default=0)
