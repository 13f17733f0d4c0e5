"""What the closed batches have shown, apart from the posterior."""

import math
from collections.abc import Iterable

from msgspec import Struct, field
from msgspec.structs import replace

from orts_worker.bandit.checks.drift import DriftTest
from orts_worker.bandit.checks.effects import Effects
from orts_worker.bandit.checks.gain import Gain
from orts_worker.bandit.checks.movement import History
from orts_worker.bandit.checks.outages import Outages
from orts_worker.bandit.checks.rules import Streaks
from orts_worker.bandit.checks.sample_ratio import SampleRatio
from orts_worker.bandit.checks.scales import Scale
from orts_worker.bandit.checks.spans import Spans
from orts_worker.bandit.checks.stall import StallWatch
from orts_worker.bandit.checks.waste import Waste
from orts_worker.bandit.tally import Tally
from orts_worker.deciding.batch import Batch
from orts_worker.deciding.guard import is_reviewed, recorded
from orts_worker.deciding.lifts import add_to_totals
from orts_worker.deciding.policies import scale_of
from orts_worker.messages.definitions import Definition

# The traffic that a forecast assumes is that of about so many of the last batches: a week of hours.
_PACE_MEMORY = 168


class SampleSize(Struct):
    """How much a policy rests on: what the warmup and the ramp count."""

    batches: int = 0
    exposures: dict[str, float] = {}
    conversions: float = 0.0

    def add(self, batch: Batch, informs: bool) -> None:
        self.batches += 1
        if informs:
            for arm, tally in batch.arms.items():
                self.exposures[arm] = self.exposures.get(arm, 0.0) + tally.exposures
                self.conversions += tally.conversions

    def copy(self) -> "SampleSize":
        return SampleSize(self.batches, dict(self.exposures), self.conversions)

    def cold(self, arms: Iterable[str], warmup: int) -> set[str]:
        return {arm for arm in arms if self.exposures.get(arm, 0.0) < warmup}


class InformationRate(Struct, array_like=True):
    """How much information on the effects the recent batches held, and the time that they took."""

    information: float = 0.0
    elapsed: float = 0.0
    last: int | None = None

    def add(self, start: int, length: int, information: float) -> None:
        kept = 1 - 1 / _PACE_MEMORY
        # Batches that were empty or skipped took their time too.
        self.elapsed = kept * self.elapsed + (length if self.last is None else max(0, start - self.last))
        self.information = kept * self.information + information
        self.last = max(start, self.last or start)


class Findings(Struct):
    """Holds the state of every check, and the running totals, as of the last closed batch."""

    progress: SampleSize = field(default_factory=SampleSize)
    skipped: dict[str, int] = {}
    last: int | None = None
    totals: dict[str, Tally] = {}
    # Each arm's own estimate in each batch, with no model behind it.
    estimates: dict[str, History] = field(default_factory=dict, name="cells")
    levels: History = field(default_factory=History)
    level: float | None = None
    drift: DriftTest = field(default_factory=DriftTest)
    gain: Gain = field(default_factory=Gain)
    sample_ratio: SampleRatio = field(default_factory=SampleRatio)
    stalls: StallWatch = field(default_factory=StallWatch)
    waste: Waste = field(default_factory=Waste)
    streaks: Streaks = field(default_factory=Streaks)
    outages: Outages = field(default_factory=Outages)
    pace: InformationRate = field(default_factory=InformationRate)
    spans: Spans = field(default_factory=Spans)

    def watch(self, batch: Batch, definition: Definition) -> None:
        """Look for broken arms, before the batch can teach anything."""
        if definition.better == "higher":
            self.stalls.update(batch.arms)
            self.outages.update(batch.start, batch.arms, self.stalls)

    def compare(self, batch: Batch, definition: Definition) -> None:
        """Record each arm's conversions beside the reference's, while a guard's review may need them."""
        needed = any(is_reviewed(name, definition) for name in definition.metrics)
        self.spans = recorded(self.spans, [batch], definition.arms[0], {}) if needed else Spans()

    def for_watching(self) -> "Findings":
        """A copy whose `watch` leaves this one alone."""
        return replace(self, stalls=self.stalls.copy(), outages=self.outages.copy())

    def count(self, batch: Batch, skip: str | None, scale: Scale) -> None:
        """All that needs no posterior, for fitted and skipped batches alike."""
        if skip:
            self.skipped[skip] = self.skipped.get(skip, 0) + 1
        self.last = batch.start if self.last is None else max(self.last, batch.start)
        add_to_totals(self.totals, batch.arms)
        for arm, tally in batch.arms.items():
            if arm not in self.estimates:
                self.estimates[arm] = History()
            self.estimates[arm].add(batch.start, *scale.estimate(tally))
        if batch.served:
            counts = {arm: tally.exposures for arm, tally in batch.arms.items()}
            self.sample_ratio.update(counts, batch.served.low, batch.served.high)

    def measure(self, batch: Batch, after: Effects, definition: Definition) -> None:
        """All that sets a fitted batch against the posterior that has learnt from it."""
        scale = scale_of(definition)
        known = {arm: tally for arm, tally in batch.arms.items() if arm in after.mean}
        fit = scale.fit(known, after.mean)
        if fit is None:
            return
        if (noise := sum(fit.noise.values())) > 0:
            self.pace.add(batch.start, definition.batch_us, sum(fit.slopes.values()) ** 2 / noise)
        self.gain.update(batch.arms, fit, batch.served.mean if batch.served else batch.arms, after, scale)
        level, variance = fit.level_of(definition.arms[0], after)
        self.levels.add(batch.start, level, variance)
        if batch.start == self.last:
            self.level = level if math.isfinite(level) else None

    def rebase(self) -> None:
        """Levels and spans are the reference's, so a new reference starts them anew."""
        self.levels, self.level, self.spans = History(), None, Spans()

    def forget(self, arm: str) -> None:
        for figures in (self.progress.exposures, self.totals, self.estimates):
            figures.pop(arm, None)
        for check in (self.drift, self.sample_ratio, self.stalls, self.outages):
            check.forget(arm)
        self.spans = self.spans.without(arm)
