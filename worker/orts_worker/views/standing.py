"""How one arm stands, by its chance of being best and by the lifts, which may disagree."""

import re
from collections.abc import Iterator

from orts_worker.messages.intervals import Interval
from orts_worker.messages.outputs import Allocation
from orts_worker.views import formats
from orts_worker.views.formats import names, quoted
from orts_worker.views.tables import arms_of, is_live, tone

WELL_AHEAD = 0.95
_NO_LIFT = Interval(0.0, 0.0, 0.0)


def doubt_about(allocation: Allocation, arm: str) -> str | None:
    """What the lifts hold against an arm. They do not come from the policy, as its chance does."""
    if favoured := favoured_over(allocation, arm):
        return f"the lifts favour {quoted(favoured)}"
    if unbeaten := unbeaten_by(allocation, arm):
        return f"is not shown to be better than {names(unbeaten)}"
    return None


def _lifts_in_play(allocation: Allocation) -> dict[str, Interval]:
    """A stalled arm's lift is from before it stalled, so it is no rival."""
    return {
        arm: lift
        for arm, figures in allocation.arms.items()
        if (lift := _NO_LIFT if arm == allocation.reference else figures.lift)
        and is_live(allocation, arm)
        and arm not in allocation.checks.stalled_arms
    }


def favoured_over(allocation: Allocation, arm: str | None) -> str | None:
    """The arm with the best lift, if a reader can see that it is better than this arm's."""
    lifts = _lifts_in_play(allocation)
    if arm not in lifts:
        return None
    best = (min if allocation.better == "lower" else max)(lifts, key=lambda each: lifts[each].estimate)
    return None if formats.lift(lifts[best].estimate) == formats.lift(lifts[arm].estimate) else best


def unbeaten_by(allocation: Allocation, arm: str) -> list[str]:
    """The arms that a lift compares with this one, without showing that this one is better."""
    reference, better = allocation.reference, allocation.better
    if arm == reference:
        lifts = _lifts_in_play(allocation)
        return [other for other, lift in lifts.items() if other != arm and tone(lift, better) != "bad"]
    lift = allocation.arms[arm].lift if arm in allocation.arms else None
    if not (reference and lift) or arms_of(allocation)[reference].state == "disabled":
        return []
    return [] if tone(lift, better) == "good" else [reference]


def standing(allocation: Allocation, arm: str) -> Iterator[str]:
    figures, sentences = allocation.arms[arm], []
    if figures.p_best is not None:
        best = (
            "best single arm"
            if allocation.segmentation and allocation.segmentation.per_segment
            else "best arm"
        )
        sentences.append(f"The chance that {quoted(arm)} is the {best} is {formats.chance(figures.p_best)}.")
    if figures.lift and arm != allocation.reference:
        sentences.append(_against_reference(allocation, figures.lift))
        spans_zero = not tone(figures.lift, allocation.better)
    else:
        unclear = [
            other
            for other in unbeaten_by(allocation, arm)
            if not tone(allocation.arms[other].lift, allocation.better)
        ]
        if spans_zero := bool(unclear):
            sentences.append(f"The likely range of the lift includes 0 for {names(unclear)}.")
    if spans_zero and (figures.p_best or 0.0) > WELL_AHEAD:
        sentences.append("The range is the stricter test: unlike the chance, it allows for daily looks.")
    if sentences:
        yield " ".join(sentences)
    if favoured := favoured_over(allocation, arm):
        yield _best_lift(allocation, arm, favoured)


def _against_reference(allocation: Allocation, lift: Interval) -> str:
    what = "value per exposure" if allocation.reward == "value" else "conversion rate"
    size = formats.lift(lift.estimate)
    side = "below" if size.startswith("-") else "above"
    return (
        f"Its {what} is {re.sub('[+-]', '', size)} {side} that of {quoted(allocation.reference)} "
        f"(likely {formats.lift_range(lift)})"
        + (", and lower is better." if allocation.better == "lower" else ".")
        + ("" if tone(lift, allocation.better) else " That range includes 0, so it may be no better.")
    )


def _best_lift(allocation: Allocation, front: str, favoured: str) -> str:
    if favoured != allocation.reference and (lift := allocation.arms[favoured].lift):
        said = f"{quoted(front)} does not have the best lift: {quoted(favoured)} does. "
        said += _against_reference(allocation, lift)
    else:
        said = f"The lifts favour the reference, {quoted(favoured)}, over {quoted(front)}."
    if front != allocation.leader:
        return said
    # The rules set the two arms against each other, where a lift sets each against the reference.
    if front == allocation.advice.winner or favoured in allocation.advice.drop:
        return f"{said} But {quoted(front)} did better head to head, so the lifts may be out of date."
    if allocation.drift.verdict == "drifting":
        return f"{said} The differences have changed, so the lifts or the chance may be out of date."
    return f"{said} Where the lifts and the chance disagree, trust the lifts."
