"""What an allocation's checks and advice come to, in words."""

from collections.abc import Iterator
from datetime import datetime
from typing import NamedTuple

from orts_worker.messages.outputs import Allocation
from orts_worker.messages.phrases import listed

_WASTE_WORTH_A_WORD = 0.1
_MOSTLY = 0.5
_NAMES_SHOWN = 20
_LATE_WORTH_A_WORD = 0.01


class Remark(NamedTuple):
    text: str
    urgent: bool = True


def when(moment: datetime) -> str:
    return f"{moment:%Y-%m-%d %H:%M:%S}Z"


def some(names: list[str]) -> str:
    return listed(names, _NAMES_SHOWN, str)


def remarks(allocation: Allocation) -> Iterator[Remark]:
    yield from _findings(allocation)
    yield from _troubles(allocation)


def _findings(allocation: Allocation) -> Iterator[Remark]:
    if allocation.provisional:
        yield Remark("The shares also rest on open batches; the other figures on closed ones.", urgent=False)
    if gain := allocation.gain:
        what = "in value" if allocation.reward == "value" else "conversions"
        interval = f"{gain.low:+z,.0f} to {gain.high:+z,.0f}"
        yield Remark(f"Gain over an even split: {gain.estimate:+z,.0f} {what} ({interval}).", urgent=False)
    drift = allocation.drift
    inferred = "" if drift.inferred_sd is None else f" Inferred drift: sd {drift.inferred_sd:.2g} a batch."
    if drift.verdict == "drifting":
        yield Remark("Drift: the contrasts are moving." + (inferred or " Consider `decay: auto`."))
    elif drift.verdict == "steady":
        yield Remark(f"Drift: the contrasts are steady.{inferred}", urgent=False)
    if allocation.winner is None and allocation.advice.winner is not None:
        yield Remark(f"Advice: stop. {allocation.advice.winner} has won.")
    elif allocation.winner is None and allocation.advice.drop:
        yield Remark(f"Advice: drop {some(allocation.advice.drop)}.")


def _troubles(allocation: Allocation) -> Iterator[Remark]:
    checks, events = allocation.checks, allocation.events
    if checks.stalled_arms:
        yield Remark(f"Stopped converting: {some(checks.stalled_arms)}. See `disable` and `exclude`.")
    if checks.sample_ratio == "mismatch":
        yield Remark(f"The exposures of {some(checks.mismatched_arms)} do not follow the published shares.")
    if (checks.wasted_traffic or 0) >= _WASTE_WORTH_A_WORD:
        remedy = f" `batch: {checks.suggested_batch}` would not waste it." if checks.suggested_batch else ""
        yield Remark(
            f"{checks.wasted_traffic:.0%} of the traffic falls in batches that teach nothing.{remedy}"
        )
    if events.repeated_exposures > _MOSTLY * events.exposures:
        yield Remark(
            f"{events.repeated_exposures / events.exposures:.0%} of the exposures are dropped as repeats. "
            "If each view should count, make an impression id the unit.",
            urgent=False,
        )
    if events.late_exposures > _LATE_WORTH_A_WORD * events.exposures:
        yield Remark(f"{events.late_exposures:,} exposures came after their batch had closed. Raise `grace`.")
