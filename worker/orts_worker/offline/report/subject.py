"""What a report is about."""

from collections.abc import Sequence
from dataclasses import dataclass

from orts_worker.messages.definitions import Definition
from orts_worker.messages.outputs import Allocation, ClosedBatch
from orts_worker.messages.times import DAY, from_datetime, to_datetime
from orts_worker.offline.periods import ORIGIN, Clock


@dataclass
class Subject:
    definition: Definition
    allocation: Allocation
    batches: Sequence[ClosedBatch]
    # False for a replay, whose shares nobody was served.
    live: bool
    clock: Clock = "dated"

    def __post_init__(self) -> None:
        # The audit log may repeat a batch after a crash.
        by_start = {batch.start: batch for batch in self.batches}
        self.batches = [by_start[start] for start in sorted(by_start)]

    @property
    def starts(self) -> list[int]:
        return [from_datetime(batch.start) for batch in self.batches]

    def when(self, time: int) -> str:
        if self.clock == "none":
            return "the one batch"
        if self.clock == "numbered":
            return f"period {(time - ORIGIN) / DAY:g}"
        moment = to_datetime(time)
        clock = "" if time % DAY == 0 else f" {moment:%H:%M:%S}".removesuffix(":00")
        return f"{moment.day} {moment:%b %Y}{clock}"

    def rate(self, rate: float | None) -> str:
        if rate is None:
            return "–"
        if self.definition.reward == "value":
            return f"{rate:,.4g}" if rate < 1000 else f"{rate:,.0f}"
        return f"{rate:.2%}" if rate >= 0.001 or rate == 0 else f"{rate:.4%}"


def chance(probability: float | None) -> str:
    """Rounding must not make a certainty."""
    if probability is None:
        return "–"
    return ">99.9%" if probability > 0.999 else "<0.1%" if probability < 0.001 else f"{probability:.1%}"


def signed(fraction: float) -> str:
    return f"{fraction:+,.{0 if abs(fraction) >= 1 else 1 if abs(fraction) >= 0.01 else 2}%}".replace(
        "-", "−"
    )
