"""The messages that the worker publishes. What is unknown is null, never NaN and never 0."""

from datetime import datetime
from typing import Literal

from msgspec import Struct, field

from orts_worker.messages.goals import GOAL
from orts_worker.messages.intervals import Interval as Interval
from orts_worker.messages.segments import Breakdown, Segmentation, SegmentShares

Status = Literal["scheduled", "running", "paused", "ended", "concluded"]
DriftVerdict = Literal["unknown", "steady", "drifting"]


class Forecast(Struct, frozen=True, kw_only=True):
    """How much longer the stop rule should need at the present traffic, in seconds.

    Four waits in five lie between `low` and `high`. A wait beyond `horizon` is null, and
    `too_close` says that the median is: the arms are too close to expect a verdict.
    """

    low: int | None
    median: int | None
    high: int | None
    horizon: int
    too_close: bool


class Incident(Struct, frozen=True, kw_only=True):
    """An arm that used to convert did not, in the batches from `start` up to `end`.

    It stays listed after the arm recovers or is disabled, until `command` has excluded those batches.
    """

    arm: str
    start: datetime
    end: datetime
    recovered: bool
    command: str


class ArmCounts(Struct, frozen=True, omit_defaults=True):
    """One arm in one batch. With `reward: value`, the sums are over each exposed unit's reward."""

    exposures: int
    conversions: int
    value_sum: float | None = None
    value_sum_squares: float | None = None


class SegmentCounts(Struct, frozen=True, omit_defaults=True):
    """The arms' counts among the units with these attributes: for the goal, and for each metric."""

    when: dict[str, str]
    arms: dict[str, ArmCounts]
    metrics: dict[str, dict[str, ArmCounts]] = {}

    def counts_of(self, metric: str) -> dict[str, ArmCounts]:
        return self.arms if metric == GOAL else self.metrics.get(metric, {})


class ClosedBatch(Struct, kw_only=True):
    """One message of the audit topic, identified by `experiment` and `start`. Keep the highest `revision`."""

    schema: Literal[1] = 1
    experiment: str
    start: datetime
    revision: int = 0
    outcome: Literal["fitted", "skipped"]
    reason: str | None = None
    arms: dict[str, ArmCounts]
    shares: dict[str, float] | None = None
    metrics: dict[str, dict[str, ArmCounts]] = {}
    segments: list[SegmentCounts] = []


class Rejected(Struct, kw_only=True):
    """A record that could not be used, and why."""

    schema: Literal[1] = 1
    topic: str
    partition: int
    offset: int
    cause: str
    record: str


class ArmFigures(Struct, kw_only=True):
    """What the closed batches say about one arm. Contrasts and lifts are against the reference."""

    state: Literal["live", "disabled", "dropped", "removed"] = "live"
    exposures: int = 0
    conversions: int = 0
    contrast: float | None = None
    contrast_sd: float | None = None
    p_best: float | None = None
    expected_loss: float | None = None
    adjusted_rate: float | None = None
    lift: Interval | None = None
    batch_contrast: float | None = None
    batch_contrast_sd: float | None = None
    level_excess_sd: float | None = None
    contrast_excess_sd: float | None = None
    level_contrast_ratio: float | None = None
    autocorrelation: float | None = None
    implied_decay: float | None = None


class MetricArm(Struct, kw_only=True):
    """What the closed batches say about one arm, on a metric other than the goal."""

    exposures: int = 0
    conversions: int = 0
    adjusted_rate: float | None = None
    lift: Interval | None = None


class MetricFigures(Struct, kw_only=True):
    """One metric. `guard` is its margin, where 0.1 lets an arm be up to 10% worse than the reference."""

    reward: str = "conversion"
    better: str = "higher"
    window: str = "24h"
    guard: float | None = None
    # The arms that are shown to be beyond the margin. The guard has disabled them, unless they are `held`.
    breached: list[str] = []
    # The arms that get at most an even share: those under suspicion, or `breached` but converting more too.
    held: list[str] = []
    # The arms that are judged per conversion, since the reference's conversions have slumped.
    excused: list[str] = []
    # The live arms that are not yet known to be within the margin, and so cannot win.
    in_doubt: list[str] = []
    # How many of the metric's own batches have closed, and the start of the last.
    batches: int = 0
    last: datetime | None = None
    arms: dict[str, MetricArm] = {}

    @property
    def breached_outright(self) -> list[str]:
        """The breached arms that are not merely held. Each is disabled, unless it is the last enabled one."""
        return [arm for arm in self.breached if arm not in self.held]


class ShareRange(Struct, frozen=True):
    """The least and the most that an arm may get. They are equal if it is pinned."""

    min: float
    max: float


class Batches(Struct, kw_only=True):
    """How many batches have closed, and the start of the last."""

    fitted: int = 0
    skipped: int = 0
    last: datetime | None = None
    skipped_by_reason: dict[str, int] = {}


class Drift(Struct, kw_only=True):
    """Whether the contrasts hold still. `level` is the one fitted to the last batch."""

    verdict: DriftVerdict = "unknown"
    level: float | None = None
    level_excess_sd: float | None = None
    inferred_sd: float | None = None
    # What to do about a drift, in a sentence that fits the settings.
    remedy: str | None = None


class Advice(Struct, kw_only=True):
    """What the drop and stop rules say."""

    drop: list[str] = []
    winner: str | None = None
    # Why there is no winner yet, although the stop rule is met.
    withheld: str | None = None


class Checks(Struct, kw_only=True):
    """Signs that the platform or the set-up needs a look."""

    sample_ratio: Literal["unknown", "ok", "mismatch"] = "unknown"
    mismatched_arms: list[str] = []
    stalled_arms: list[str] = []
    incidents: list[Incident] = []
    wasted_traffic: float | None = None
    suggested_batch: str | None = None


class EventCounts(Struct, kw_only=True):
    """What became of the experiment's events."""

    exposures: int = 0
    repeated_exposures: int = 0
    late_exposures: int = 0
    unenrolled_exposures: int = 0
    units_in_two_arms: int = 0
    late_conversions: int = 0
    # The goal's conversions. Those that did not count are also in one of the next three, or are late.
    conversions: int = 0
    conversions_without_exposure: int = 0
    conversions_before_exposure: int = 0
    conversions_after_window: int = 0


class Change(Struct, frozen=True):
    """One entry of the history: what was done, by whom and why."""

    time: datetime
    what: str
    by: str | None = None
    reason: str | None = None


class Allocation(Struct, kw_only=True):
    """One message of the allocations topic. Keep the highest `version`; a router needs only `shares`."""

    schema: Literal[1] = 1
    experiment: str
    version: int
    time: datetime
    status: Status = "running"
    shares: dict[str, float]
    provisional: bool = False
    # An import is unfinished: no batch closes until `backfill` has run.
    awaits_backfill: bool = False
    leader: str | None = None
    winner: str | None = None
    reference: str | None = None
    policy: str = "or-ts"
    aim: str = "balanced"
    reward: str = "conversion"
    better: str = "higher"
    input: str = "events"
    # The longest window of the goal and the metrics: how long a router should keep a unit in its arm.
    window: str = "24h"
    # Each attribute of the segments, with the paths at which an exposure may carry it.
    attributes: dict[str, list[str]] = {}
    description: str = ""
    owner: str = ""
    batches: Batches = field(default_factory=Batches)
    arms: dict[str, ArmFigures] = {}
    # The goal's counts in the batches that are still open.
    open: dict[str, ArmCounts] = {}
    metrics: dict[str, MetricFigures] = {}
    # The arms whose shares are limited, by `shares` in the definition or by a guard.
    limits: dict[str, ShareRange] = {}
    breakdown: Breakdown = {}
    # A router takes the first of these whose `when` its unit meets, and otherwise `shares`.
    segments: list[SegmentShares] = []
    segmentation: Segmentation | None = None
    drift: Drift = field(default_factory=Drift)
    advice: Advice = field(default_factory=Advice)
    forecast: Forecast | None = None
    gain: Interval | None = None
    checks: Checks = field(default_factory=Checks)
    events: EventCounts = field(default_factory=EventCounts)
    history: list[Change] = []
