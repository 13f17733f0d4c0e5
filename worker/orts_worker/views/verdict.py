"""Where an experiment stands, what to do next, and the statistics behind that."""

from collections.abc import Iterator
from statistics import median_high
from typing import Literal, NamedTuple

from orts_worker.messages.definitions import Definition
from orts_worker.messages.intervals import Interval
from orts_worker.messages.outputs import Allocation
from orts_worker.messages.phrases import counted
from orts_worker.messages.shares import percent
from orts_worker.messages.times import SECOND
from orts_worker.views.findings import NextStep, command
from orts_worker.views.formats import about, names, quoted, statistic
from orts_worker.views.standing import WELL_AHEAD, doubt_about, favoured_over, standing, unbeaten_by
from orts_worker.views.tables import counted_units, is_live

Stage = Literal["waiting", "learning", "withheld", "won", "concluded"]

_LEADS = 0.75
_MOST_COMMANDS = 5


class Verdict(NamedTuple):
    """Where an experiment stands and what to do next, in sentences."""

    stage: Stage
    headline: str
    # The sentences that explain the headline, the most useful first.
    reasons: list[str]
    step: NextStep | None
    # The one of those reasons that says how much longer.
    time_left: str | None


def verdict(allocation: Allocation, *, live: bool = True) -> Verdict:
    """Say where an experiment stands. Without `live`, as in a replay, no command applies."""
    stage, headline = _headline(allocation)
    step = _step(allocation, stage)
    if step and not live:
        step = step._replace(commands=[])
    wait = _wait(allocation) if stage == "learning" and not _is_over(allocation) else None
    return Verdict(stage, headline, list(_reasons(allocation, stage, wait, live)), step, wait)


def _wait(allocation: Allocation) -> str | None:
    if (forecast := allocation.forecast) is None:
        drifting = allocation.drift.verdict == "drifting"
        return (
            "While the differences keep changing, there is no telling when a verdict will come."
            if drifting
            else None
        )
    horizon = about(forecast.horizon * SECOND)
    if forecast.median is None or forecast.low is None:
        return f"At this traffic the arms are too close to expect a verdict within {horizon}."
    low, median = about(forecast.low * SECOND), about(forecast.median * SECOND)
    high = f"more than {horizon}" if forecast.high is None else about(forecast.high * SECOND)
    spread = "" if low == high else f" (likely {low} to {high})"
    return f"At this traffic, expect a verdict in about {median}{spread}."


def _headline(allocation: Allocation) -> tuple[Stage, str]:
    advice, leader = allocation.advice, allocation.leader
    if allocation.winner:
        return "concluded", f"Concluded: {quoted(allocation.winner)} gets all the traffic."
    if allocation.checks.sample_ratio == "mismatch":
        return "withheld", "Check the traffic split before you act on these figures."
    if advice.winner:
        doubt = doubt_about(allocation, advice.winner)
        return "won", f"{quoted(advice.winner)} has won{f' by the stop rule, but {doubt}' if doubt else ''}."
    if advice.withheld:
        return "withheld", f"No verdict yet: {advice.withheld.rstrip('.')}."
    if not counted_units(allocation):
        scheduled = allocation.status == "scheduled"
        return "waiting", "It has not started yet." if scheduled else "Nothing has been counted yet."
    if not allocation.batches.fitted or leader not in allocation.arms:
        return "waiting", "It is too early to compare the arms."
    if sum(is_live(allocation, arm) for arm in allocation.shares) < 2:
        return "waiting", "Only one arm is live, so there is nothing to compare."
    if allocation.segments and _best_arms_differ(allocation):
        return "learning", "No one arm is best for everyone, so each segment gets its own."
    best = allocation.arms[leader].p_best or 0.0
    if best < _LEADS:
        return "learning", "No arm is clearly ahead."
    if doubt := doubt_about(allocation, leader):
        return "learning", f"{quoted(leader)} leads, but {doubt}."
    ahead = "is well ahead" if best > WELL_AHEAD else "leads"
    return "learning", f"{quoted(leader)} {ahead}, but has not won{'' if _is_over(allocation) else ' yet'}."


def _reasons(allocation: Allocation, stage: Stage, wait: str | None, live: bool) -> Iterator[str]:
    front = allocation.winner or allocation.advice.winner or allocation.leader
    if stage != "waiting" and front in allocation.arms and allocation.batches.fitted:
        yield from standing(allocation, front)
    if allocation.segmentation and allocation.segmentation.summary:
        yield allocation.segmentation.summary
    if wait:
        yield wait
    if stage == "waiting" and allocation.open and not allocation.batches.fitted:
        yield "Rates and lifts appear once a batch has closed, when its units have had their time to convert."
    if allocation.status == "paused":
        yield "It is paused: the shares hold still, and it goes on learning."
    if allocation.status == "ended":
        yield "It has ended: new exposures no longer count."
    if live and allocation.gain:
        yield _gain(allocation, allocation.gain, "Shifting the traffic", "an even split")
    if (routed := allocation.segmentation) and routed.per_segment and routed.gain and live:
        single = f"giving everyone {quoted(routed.best_single_arm)}"
        yield _gain(allocation, routed.gain, "Choosing by segment", single)


def _gain(allocation: Allocation, gain: Interval, doing: str, instead: str) -> str:
    """A gain is positive where it is good, which with `better: lower` means fewer."""
    valued, good = allocation.reward == "value", gain.estimate > 0
    if round(gain.low) <= 0 <= round(gain.high):
        return f"{doing} has made no clear difference so far, compared with {instead}."
    more = good != (allocation.better == "lower")
    amount = (
        ("more" if more else "less") + " in value"
        if valued
        else ("more" if more else "fewer") + " conversions"
    )
    least, most = sorted((abs(gain.low), abs(gain.high)))
    return (
        f"{doing} has brought about {abs(gain.estimate):,.0f} {amount} than {instead} would have "
        f"(likely {least:,.0f} to {most:,.0f})."
    )


def _step(allocation: Allocation, stage: Stage) -> NextStep | None:
    key, advice = allocation.experiment, allocation.advice
    favoured = favoured_over(allocation, advice.winner or allocation.leader)
    if stage == "won" and advice.winner:
        stop = f"stop, and give {quoted(advice.winner)} all the traffic"
        if favoured:
            text = f"Find out why the lifts favour {quoted(favoured)}. Then you can {stop}."
        elif unbeaten_by(allocation, advice.winner):
            text = f"If you need no proof that it is better, you can {stop}."
        else:
            text = f"You can {stop}."
        return NextStep(text, [command("conclude", key, "--winner", advice.winner)])
    if allocation.winner or allocation.checks.sample_ratio == "mismatch" or _is_over(allocation):
        return None
    if stage == "withheld" and _could_choose_by_segment(allocation):
        return NextStep("To give each segment its own best arm, set `per_segment: true` and apply it.", [])
    # An arm that is promised a least share is there for a purpose.
    promised = {arm for arm, limit in allocation.limits.items() if limit.min}
    if beaten := [
        arm for arm in advice.drop if is_live(allocation, arm) and arm not in {*promised, favoured}
    ]:
        text = f"You can drop {names(beaten)}, which {'has' if len(beaten) == 1 else 'have'} "
        text += "next to no chance of being the best."
        if len(beaten) > _MOST_COMMANDS:
            return NextStep(f"{text} With `act: true` in its `rules`, the worker drops such arms itself.", [])
        return NextStep(text, [command("disable", key, "--arm", arm) for arm in beaten])
    return None


def _could_choose_by_segment(allocation: Allocation) -> bool:
    found = allocation.segmentation
    if not found or found.per_segment or allocation.policy != "or-ts":
        return False
    return _best_arms_differ(allocation)


def _best_arms_differ(allocation: Allocation) -> bool:
    attributes = allocation.segmentation.differs_by if allocation.segmentation else ()
    values = (allocation.breakdown.get(attribute, {}).values() for attribute in attributes)
    return any(len({each.leader for each in own} - {None}) > 1 for own in values)


def _is_over(allocation: Allocation) -> bool:
    return allocation.status == "ended" and not allocation.open


def method(allocation: Allocation, definition: Definition | None = None) -> Iterator[str]:
    batches, drift = allocation.batches, allocation.drift
    decay = f", `decay: {definition.effective_decay}`" if definition else ""
    yield (
        f"It runs with `policy: {allocation.policy}`{decay} and `aim: {allocation.aim}`, "
        f"and has fitted {counted(batches.fitted, 'batch', 'batches')}."
    )
    if definition:
        rules = definition.rules
        yield (
            f"An arm wins once its chance of being best is above {percent(rules.stop_above)}, "
            f"with an expected loss under {rules.max_loss:g}, "
            f"for {counted(rules.hold, 'batch', 'batches')} in a row. "
            f"It can be dropped once that chance has been under {percent(rules.drop_below)} for as long."
        )
    scale = "ratios of mean value" if allocation.reward == "value" else "odds ratios"
    yield (
        f"The differences between arms are contrasts: log {scale} against the reference. "
        "A likely range is a 95% interval, or for the time to a verdict an 80% one."
    )
    if ratios := [ratio for arm in allocation.arms.values() if (ratio := arm.level_contrast_ratio)]:
        yield f"The level moves {median_high(ratios):,.1f} times as much as a typical contrast."
    if drift.inferred_sd is not None:
        yield f"The inferred drift of the contrasts has an sd of {statistic(drift.inferred_sd)} a batch."
