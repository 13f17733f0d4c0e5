"""What an allocation's guards and checks come to, in words, with the commands to run."""

import shlex
from collections.abc import Iterator
from typing import Literal, NamedTuple

from orts_worker.messages.outputs import Allocation, Change, MetricFigures
from orts_worker.messages.phrases import counted
from orts_worker.messages.shares import percent
from orts_worker.views.formats import moment, names, quoted, share, when
from orts_worker.views.tables import counted_units, is_live

Level = Literal["ok", "note", "warning", "problem"]

_WASTE_WORTH_A_WORD = 0.1
_MOSTLY = 0.5
_LATE_WORTH_A_WORD = 0.01
_TWO_ARMS_WORTH_A_WORD = 0.05
_FEW_UNITS = 20
# Past this many arms with the same trouble, the rest are only named.
_MOST_IN_FULL = 5
_SKIP_REASONS = {
    "no_exposures": "nobody was exposed",
    "no_conversions": "nobody converted",
    "all_conversions": "everybody converted",
    "no_finite_fit": "the counts were too thin for a flat prior",
    "no_variation": "every unit had the same value",
    "excluded": "someone excluded it",
}
_REJECTIONS_WORTH_A_WARNING = 0.01


class NextStep(NamedTuple):
    """Something that a person is advised to do, and the commands that do it."""

    text: str
    commands: list[str]


class Finding(NamedTuple):
    """One thing that a person should know, perhaps with a step to take.

    A `note` explains, a `warning` costs something, and a `problem` keeps the deployment from working.
    """

    level: Level
    text: str
    step: NextStep | None = None


def findings(allocation: Allocation, *, live: bool = True, with_open: bool = True) -> list[Finding]:
    """The most urgent come first. Without `live`, as for a replay, no command applies."""
    urgent = [*_guards(allocation), *_broken_arms(allocation), *_sample_ratio(allocation, live)]
    rest = [*_drift(allocation), *_skipped(allocation), *_events(allocation), *_pooled(allocation)]
    rest += _open(allocation) if with_open else ()
    if allocation.winner:
        # These bear on a choice that has been made.
        rest = [each._replace(level="note") if each.level == "warning" else each for each in rest]
    if allocation.awaits_backfill:
        text = "Its import is unfinished, so no batch closes until `orts-worker backfill` has run."
        urgent.insert(0, Finding("warning", text))
    found = [each if live else each._replace(step=None) for each in (*urgent, *rest)]
    return sorted(found, key=lambda each: each.level != "warning")


def command(verb: str, key: str, *options: str) -> str:
    """Spell a command, ready to paste into a POSIX shell."""
    # A key that starts with a dash would be read as an option.
    words = [*options, "--", key] if key.startswith("-") else [key, *options]
    return shlex.join(["orts-worker", verb, *words])


def backfill_command(key: str, since: int) -> str:
    return command("backfill", key, "--since", moment(since))


def skip_reason(reason: str | None) -> str:
    return _SKIP_REASONS.get(reason or "", (reason or "").replace("_", " "))


def described(change: Change) -> str:
    who, why = f", by {change.by}" if change.by else "", f": {change.reason}" if change.reason else ""
    return f"{change.what}{who}{why}"


def metric_terms(metric: MetricFigures) -> str:
    """What a metric is, for a line under its name."""
    terms = [f"{metric.better} is better"]
    if metric.guard is not None:
        terms.append(f"guarded: at most {percent(metric.guard)} worse than the reference")
    return "; ".join(terms)


def metric_wait(metric: MetricFigures) -> str:
    guard = " Its guard already watches the open batches." if metric.guard is not None else ""
    return f"Its figures appear when its first batch has closed, after a window of {metric.window}.{guard}"


def segments_sentence(allocation: Allocation) -> str:
    if allocation.segmentation and allocation.segmentation.summary:
        return allocation.segmentation.summary
    if not allocation.batches.fitted:
        return "The results by segment appear when the first batch has closed."
    return "So far the arms do not differ by segment any more than chance explains."


def guard_standing(allocation: Allocation, metric: MetricFigures, arm: str) -> str:
    if arm in metric.breached:
        return "breached"
    if metric.guard is None or arm == allocation.reference or not is_live(allocation, arm):
        return ""
    return "in doubt" if arm in metric.in_doubt else "passed"


def _guards(allocation: Allocation) -> Iterator[Finding]:
    for name, metric in allocation.metrics.items():
        if metric.guard is None:
            continue
        side, reference = "above" if metric.better == "lower" else "below", quoted(allocation.reference)
        margin = f"{percent(metric.guard)} {side} {reference}"
        guard = f"The guard on {quoted(name)}"
        disabled = metric.breached_outright
        for arm in disabled[:_MOST_IN_FULL]:
            if is_live(allocation, arm):
                text = f"{guard} finds {quoted(arm)} more than {margin}, but no other arm is enabled."
                yield Finding("warning", text)
            else:
                enable = command("enable", allocation.experiment, "--arm", arm)
                text = f"{guard} disabled {quoted(arm)}: it is more than {margin}."
                yield Finding("warning", text, NextStep("Once that is mended, enable it again.", [enable]))
        if more := disabled[_MOST_IN_FULL:]:
            yield Finding("warning", f"{guard} also disabled {names(more)}.")
        held = [arm for arm in metric.held if arm in metric.breached]
        for arm in held[:_MOST_IN_FULL]:
            does = "would hold back the winner" if arm == allocation.winner else "holds back"
            text = (
                f"{guard} {does} {quoted(arm)}: it is more than {margin}, but converts more too. "
                f"Either more conversions bring more of that, or {reference} is partly broken."
            )
            disable = command("disable", allocation.experiment, "--arm", arm)
            advice = f"If {reference} is sound, widen the margin or disable the arm."
            yield Finding("warning", text, NextStep(advice, [disable]))
        if more := held[_MOST_IN_FULL:]:
            yield Finding("warning", f"{guard} also holds back {names(more)}, for the same reason.")
        if suspects := [arm for arm in metric.held if arm not in metric.breached]:
            does = "suspects" if allocation.winner else "holds back"
            yield Finding("note", f"{guard} {does} {names(suspects)}, which may be more than {margin}.")
        if metric.excused:
            text = f"{guard} judges {names(metric.excused)} per conversion, since {reference} has slumped."
            yield Finding("warning", f"{text} It may be partly broken.")
        if metric.in_doubt and not allocation.winner:
            text = f"{guard} needs more data on {names(metric.in_doubt)}."
            yield Finding("note", f"{text} No arm wins while it may be more than {margin}.")
        elif not metric.breached and not metric.in_doubt:
            yield Finding("ok", f"{guard} holds: no live arm is more than {margin}.")


def _broken_arms(allocation: Allocation) -> Iterator[Finding]:
    checks = allocation.checks
    stalled = [arm for arm in checks.stalled_arms if is_live(allocation, arm)]
    for arm in stalled[:_MOST_IN_FULL]:
        text = f"{quoted(arm)} has stopped converting while the others go on."
        disable = command("disable", allocation.experiment, "--arm", arm)
        yield Finding("warning", text, NextStep("If it is broken, disable it.", [disable]))
    if more := stalled[_MOST_IN_FULL:]:
        yield Finding("warning", f"{names(more)} stopped converting too.")
    for incident in checks.incidents[-_MOST_IN_FULL:]:
        text = f"{quoted(incident.arm)} did not convert as it used to from {when(incident.start)} "
        text += f"to {when(incident.end)} UTC{', and has since recovered' if incident.recovered else ''}."
        step = NextStep("If that was a fault, leave those batches out.", [incident.command])
        yield Finding("note" if allocation.winner else "warning", text, step)
    if earlier := checks.incidents[:-_MOST_IN_FULL]:
        text = f"`orts-worker status --json` lists {counted(len(earlier), 'more such incident')}."
        yield Finding("note", text)


def _sample_ratio(allocation: Allocation, live: bool) -> Iterator[Finding]:
    checks = allocation.checks
    if not live:
        yield Finding(
            "note", "The traffic split is not checked, since these units were not served our shares."
        )
    elif checks.sample_ratio == "ok":
        yield Finding("ok", "Each arm got the share of the traffic that was published for it.")
    elif checks.sample_ratio == "mismatch":
        yield Finding(
            "warning",
            f"The traffic to {names(checks.mismatched_arms)} does not follow the published shares. "
            "Check that the router uses them, and that every arm's exposures are sent.",
        )


def _drift(allocation: Allocation) -> Iterator[Finding]:
    if allocation.drift.verdict == "steady":
        yield Finding("ok", "The differences between the arms hold steady over time.")
    elif allocation.drift.verdict == "drifting":
        text = f"The differences between the arms are drifting over time. {allocation.drift.remedy or ''}"
        yield Finding("warning", text.rstrip())


def _skipped(allocation: Allocation) -> Iterator[Finding]:
    batches, checks = allocation.batches, allocation.checks
    if batches.skipped:
        total = counted(batches.fitted + batches.skipped, "batch", "batches")
        why = "; ".join(f"{n:,} because {skip_reason(r)}" for r, n in batches.skipped_by_reason.items())
        yield Finding("note", f"It skipped {batches.skipped:,} of {total}: {why}.")
    if (wasted := checks.wasted_traffic or 0) >= _WASTE_WORTH_A_WORD:
        remedy = f" `batch: {checks.suggested_batch}` would not waste it." if checks.suggested_batch else ""
        yield Finding(
            "warning", f"{share(wasted)} of the traffic falls in batches that teach nothing.{remedy}"
        )


def _events(allocation: Allocation) -> Iterator[Finding]:
    events = allocation.events
    if events.repeated_exposures > _MOSTLY * events.exposures > 0:
        yield Finding(
            "note",
            f"{share(events.repeated_exposures / events.exposures)} of the exposures are dropped as repeats. "
            "If each view should count, make an impression id the unit.",
        )
    if events.units_in_two_arms >= max(_FEW_UNITS, _TWO_ARMS_WORTH_A_WORD * counted_units(allocation)):
        yield Finding(
            "warning",
            f"{events.units_in_two_arms:,} units have met two arms. Each counts for its first, which shrinks "
            "the lifts. Have the router keep a unit in its arm.",
        )
    if events.late_exposures > _LATE_WORTH_A_WORD * events.exposures:
        late = counted(events.late_exposures, "exposure")
        yield Finding("warning", f"{late} came too late to count. Raise `lateness`.")


def _pooled(allocation: Allocation) -> Iterator[Finding]:
    if allocation.segmentation and (pooled := allocation.segmentation.pooled_exposures):
        text = f"The segment (other) pools {counted(pooled, 'exposure')} past the limit of values."
        yield Finding("note", text)


def _open(allocation: Allocation) -> Iterator[Finding]:
    if exposures := sum(counts.exposures for counts in allocation.open.values()):
        conversions = sum(counts.conversions for counts in allocation.open.values())
        steer = ", though the shares already use them" if allocation.provisional else ""
        yield Finding(
            "note",
            f"The counts include open batches: {counted(exposures, 'exposure')} and "
            f"{counted(conversions, 'conversion')} so far. Rates and lifts wait for them to close{steer}.",
        )


def rejection_level(rejected: int, records: int) -> Level:
    if rejected > _MOSTLY * records:
        return "problem"
    return "warning" if rejected > _REJECTIONS_WORTH_A_WARNING * records else "note"


def format_advice(preset: str) -> str:
    return f"The preset {preset} would read them: give it to this topic in the workers' ORTS_EVENT_FORMAT."
