"""What an experiment stores of its own, and how far it has come."""

from collections.abc import Sequence
from typing import NamedTuple

from msgspec import Struct, field

from orts_worker.counting.schedule import NEVER
from orts_worker.counting.watermark import Periods
from orts_worker.engine.amending import Gathering
from orts_worker.engine.log.records import Declaration, ExportEnd
from orts_worker.messages.outputs import ArmCounts, EventCounts


class PublishedCounts(Struct):
    """What the latest allocation says beside the decider's part. Open counts get versions of their own."""

    version: int = 0
    time: int = 0
    open: dict[str, ArmCounts] = {}
    events: EventCounts = field(default_factory=EventCounts)


class State(Struct):
    """What an experiment stores beside its counting and its deciding."""

    declaration: Declaration
    previewed: Periods = field(default_factory=Periods)
    published: PublishedCounts = field(default_factory=PublishedCounts)
    # The log's time at which changed counts are to be published, and the earliest at which they may be.
    refresh_at: int = NEVER
    quiet_until: int = 0
    gathering: Gathering = field(default_factory=Gathering)
    # How many times one of the goal's batches has been amended.
    amendments: int = 0
    backfill: str = ""
    # Until this time of the log a backfill is under way, so nothing is amended or made final.
    held_until: int | None = None
    awaits_backfill: bool = False
    # From an import until its backfill ends, whoever runs that.
    missing_from: ExportEnd | None = None
    # Whether some rows of an import have yet to be counted. Until they are, the tallies are not read.
    importing: bool = False

    @property
    def incomplete(self) -> bool:
        """Whether events are known to be missing, so that no batch may close."""
        return self.awaits_backfill or self.importing

    @property
    def amendments_paused(self) -> bool:
        """Whether batches may be neither amended nor made final."""
        return self.incomplete or self.held_until is not None

    @property
    def amendments_due(self) -> int:
        """The log's time at which amendments are to be published, or a hold on them ends."""
        if self.amendments_paused:
            return self.held_until or NEVER
        return self.gathering.due_at(self.declaration.definition.batch_us)


class ExperimentProgress(NamedTuple):
    """How far an experiment has come, for Prometheus and `doctor`. Times are None with `input: counts`."""

    events: EventCounts
    outcomes: dict[str, int]
    last_start: int
    latest_exposure: int | None = None
    closed_until: int | None = None
    final_until: int | None = None
    # The event time at which the goal's oldest open batch with units closes.
    next_due: int | None = None
    awaits_backfill: bool = False
    amendments: int = 0
    pooled_attributes: Sequence[str] = ()
