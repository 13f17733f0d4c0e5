"""What a report or an experiment's page is about."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from orts_worker.deciding.actions import Exclude
from orts_worker.messages.definitions import Definition
from orts_worker.messages.outputs import Allocation, ClosedBatch
from orts_worker.messages.times import DAY, EARLIEST, Dating, from_datetime, to_datetime
from orts_worker.views import formats


@dataclass
class Past:
    """An experiment's closed batches. Of each it keeps the highest revision, unless that is empty."""

    definition: Definition
    batches: Sequence[ClosedBatch]
    exclusions: Sequence[Exclude] = ()
    # False where older batches exist and are left out.
    whole: bool = True
    # False for a replay, whose shares nobody was served.
    live: bool = True
    dating: Dating = "dated"
    starts: list[int] = field(init=False)

    def __post_init__(self) -> None:
        latest = {batch.start: batch for batch in sorted(self.batches, key=lambda batch: batch.revision)}
        self.batches = [latest[start] for start in sorted(latest) if latest[start].arms]
        self.starts = [from_datetime(batch.start) for batch in self.batches]

    def excluded(self, start: int) -> set[str | None]:
        """The arms that are left out of a batch. None stands for them all."""
        return {each.arm for each in self.exclusions if each.start <= start < each.end}

    def when(self, time: int) -> str:
        if self.dating == "none":
            return "the one batch"
        if self.dating == "numbered":
            return f"period {(time - EARLIEST) / DAY:g}"
        spelled = formats.when(to_datetime(time))
        return spelled if self.definition.batch_us % DAY else spelled.removesuffix(" 00:00")


@dataclass
class Subject:
    """An experiment's latest allocation, with its closed batches."""

    allocation: Allocation
    past: Past
