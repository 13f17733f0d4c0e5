"""One scrape, read from the worker as it stands."""

import asyncio
import time
from collections.abc import Iterable
from typing import NamedTuple, get_args

from msgspec.structs import asdict, replace
from prometheus_client import CollectorRegistry, Histogram, ProcessCollector, disable_created_metrics
from prometheus_client.exposition import generate_latest

from orts_worker import __version__
from orts_worker.bandit import SkipReason
from orts_worker.counting.watermark import Watermark
from orts_worker.deciding.journal import EXCLUDED, FITTED
from orts_worker.engine.experiment_state import ExperimentProgress
from orts_worker.engine.log.records import Declaration
from orts_worker.messages.outputs import Allocation, EventCounts
from orts_worker.messages.times import SECOND
from orts_worker.stream import wall
from orts_worker.stream.folding.loaded import LoadedShard, ShardStatus
from orts_worker.stream.folding.owner import Owner
from orts_worker.stream.folding.shards import Shards
from orts_worker.stream.ingest.rounds import Ingest
from orts_worker.stream.metrics import catalogue as m
from orts_worker.stream.metrics.allocations import add_allocation
from orts_worker.stream.metrics.catalogue import Lines, label
from orts_worker.stream.vitals import Vitals

# The longest that a scrape keeps the event loop to itself.
_SLICE_SECONDS = 0.01
_LOOK_SECONDS = 2.0
_STEPS = {"checkpoint": "checkpoint", "publish": "publish", "write the shard log": "log_write"}
_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10, 30)
_NO_EVENTS: dict[str, float] = dict.fromkeys(("accepted", "rejected", "undeclared", "other"), 0)

_Rendered = dict[str, tuple[Allocation, dict[m.MetricFamily, str]]]
# A counter that first appeared at 1 would hide its first step from increase().
_NO_SKIPS = dict.fromkeys((*get_args(SkipReason), EXCLUDED), 0)
_MAY_FALL = ("repeated_exposures", "units_in_two_arms", "conversions_without_exposure")


class _Experiments(NamedTuple):
    """What one shard's experiments showed at one moment."""

    progress: dict[str, tuple[ExperimentProgress, Declaration]]
    allocations: dict[str, Allocation]
    front: int | None


class Metrics:
    """Renders the worker's series, and keeps the lines of each allocation for as long as it stands."""

    def __init__(self, ingest: Ingest, shards: Shards, vitals: Vitals) -> None:
        self._ingest = ingest
        self._shards = shards
        self._vitals = vitals
        self._rendered: _Rendered = {}
        self._peaks: dict[str, Peaks] = {}
        self._looks: dict[Owner, asyncio.Future[_Experiments]] = {}
        self._seen: dict[Owner, _Experiments] = {}
        self._slice_ends = 0.0
        self._registry = CollectorRegistry()
        ProcessCollector(namespace="orts", registry=self._registry)
        disable_created_metrics()  # type: ignore[no-untyped-call]
        step = m.STEP_DURATION
        durations = Histogram(step.name, step.meaning, step.labels, registry=self._registry, buckets=_BUCKETS)
        self._durations = {what: durations.labels(name) for what, name in _STEPS.items()}
        vitals.timed = self._observe

    async def scrape(self) -> list[bytes]:
        """The text format, in pieces."""
        lines = Lines()
        self._add_worker(lines)
        rendered: _Rendered = {}
        peaks: dict[str, Peaks] = {}
        for number, owner in list(self._shards.owners.items()):
            _add_shard(lines, number, owner.status)
        # Until a shard has caught up, its counters would be older than those that the last owner showed.
        for experiments in await self._look_at_experiments(self._shards.statuses):
            for key, (progress, declaration) in experiments.progress.items():
                peaks[key] = Peaks.of(progress, self._peaks.get(key))
                add_counters(lines, key, progress, peaks[key], declaration, experiments.front)
                await self._give_way()
            await self._add_allocations(lines, experiments.allocations, rendered)
        self._rendered, self._peaks = rendered, peaks
        pieces = [generate_latest(self._registry)]
        for metric in filter(lines.by_metric.get, m.METRICS):
            head = f"# HELP {metric.name} {metric.meaning}\n# TYPE {metric.name} {metric.kind}\n"
            pieces.append("".join([head, *lines.by_metric.pop(metric)]).encode())
            await self._give_way()
        return pieces

    def _observe(self, what: str, seconds: float) -> None:
        if what in self._durations:
            self._durations[what].observe(seconds)

    def _add_worker(self, lines: Lines) -> None:
        lines.add(m.BUILD, 1, label("version", __version__))
        lines.add(m.WAITING, bool(self._vitals.waiting))
        lines.add_each(m.EVENTS, _NO_EVENTS | dict(self._vitals.events))
        for partition, source in self._ingest.sources.items():
            lines.add(m.LAG, source.lag, _partition_labels(*partition))

    async def _look_at_experiments(self, numbers: Iterable[int]) -> list[_Experiments]:
        """A shard that is in a long step is shown as it was at the last look."""
        owners = [self._shards.owners[number] for number in numbers]
        waiting = {owner: look for owner, look in self._looks.items() if not look.done()}
        looks = self._looks = {o: waiting.get(o) or o.look(_progress_in) for o in owners}
        if looks:
            await asyncio.wait(looks.values(), timeout=_LOOK_SECONDS)
        self._seen = {owner: self._seen[owner] for owner in owners if owner in self._seen}
        self._seen |= {owner: look.result() for owner, look in looks.items() if look.done()}
        return list(self._seen.values())

    async def _add_allocations(
        self, lines: Lines, allocations: dict[str, Allocation], rendered: _Rendered
    ) -> None:
        for key, allocation in allocations.items():
            kept = self._rendered.get(key)
            if kept is None or kept[0] is not allocation:
                fresh = Lines()
                for _ in add_allocation(fresh, allocation):
                    await self._give_way()
                kept = allocation, fresh.joined()
            rendered[key] = kept
            lines.extend(kept[1])
            await self._give_way()

    async def _give_way(self) -> None:
        if time.monotonic() > self._slice_ends:
            await asyncio.sleep(0)
            self._slice_ends = time.monotonic() + _SLICE_SECONDS


def _progress_in(loaded: LoadedShard) -> _Experiments:
    progress = {key: (e.progress(), e.declaration) for key, e in loaded.shard.experiments.items()}
    # The shard goes on changing its own count of outcomes.
    frozen = {key: (s._replace(outcomes=dict(s.outcomes)), d) for key, (s, d) in progress.items()}
    return _Experiments(frozen, dict(loaded.allocations), loaded.shard.head.watermark.front)


def _add_shard(lines: Lines, number: int, status: ShardStatus | None) -> None:
    own = label("shard", number)
    lines.add(m.CAUGHT_UP, bool(status and status.caught_up), own)
    if status is None:
        return
    lines.add(m.STATE_SIZE, status.stored_bytes, own)
    if status.watermark.time is not None:
        lines.add(m.EVENT_TIME_LAG, max(0, wall.now() - status.watermark.time) / SECOND, own)
    # Every shard hears of every partition, so the first speaks for all.
    if number == 0 and status.caught_up:
        _add_topics(lines, status.watermark)


def _add_topics(lines: Lines, watermark: Watermark) -> None:
    if watermark.holder and watermark.time is not None and watermark.front is not None:
        lines.add(m.HELD, (watermark.front - watermark.time) / SECOND, _partition_labels(*watermark.holder))
    for name in dict.fromkeys([*watermark.subscribed, *watermark.disputed]):
        topic, own = watermark.topics[name], label("topic", name)
        lines.add(m.TOPIC_DISPUTED, name in watermark.disputed, own)
        lines.add(m.TOPIC_RECORDS, sum(source.position or 0 for source in topic.sources), own)
        # Time does not wait for a topic that has never had an event.
        if topic.delivered_at:
            lines.add(m.TOPIC_SILENCE, topic.silence / SECOND, own)


def _partition_labels(topic: str, partition: int) -> str:
    return f"{label('topic', topic)},{label('partition', partition)}"


class Peaks(NamedTuple):
    """The highest counts so far. A late event can lower some, which Prometheus would take for a restart."""

    events: EventCounts
    outcomes: dict[str, int]
    last_start: int

    @classmethod
    def of(cls, progress: ExperimentProgress, earlier: "Peaks | None") -> "Peaks":
        events, outcomes = progress.events, progress.outcomes
        # No late event takes these two back, so if they fall the experiment has begun again.
        if earlier and events.exposures >= earlier.events.exposures:
            highest = {name: max(getattr(events, name), getattr(earlier.events, name)) for name in _MAY_FALL}
            events = replace(events, **highest)
        if earlier and progress.last_start >= earlier.last_start:
            outcomes = outcomes | {
                name: n for name, n in earlier.outcomes.items() if n > outcomes.get(name, 0)
            }
        return cls(events, outcomes, progress.last_start)


def add_counters(
    lines: Lines,
    key: str,
    progress: ExperimentProgress,
    peaks: Peaks,
    declaration: Declaration,
    front: int | None,
) -> None:
    """Add one experiment's counts. `front` is the event time of the fastest partition."""
    own, outcomes = label("experiment", key), _NO_SKIPS | peaks.outcomes
    lines.add(m.FITTED, outcomes.pop(FITTED, 0), own)
    lines.add_each(m.SKIPPED, outcomes, own)
    if declaration.definition.input != "events":
        return
    lines.add(m.AMENDED, progress.amendments, own)
    events = peaks.events
    exposures = {
        "repeated": events.repeated_exposures,
        "late": events.late_exposures,
        "unenrolled": events.unenrolled_exposures,
    }
    conversions = {
        "late": events.late_conversions,
        "no_exposure": events.conversions_without_exposure,
    }
    lines.add(m.EXPOSURES, events.exposures, own)
    lines.add_each(m.DROPPED_EXPOSURES, exposures, own)
    lines.add_each(m.DROPPED_CONVERSIONS, conversions, own)
    lines.add(m.TWO_ARMS, events.units_in_two_arms, own)
    lines.add_each(m.EVENT_COUNTS, asdict(progress.events), own)
    # Measured by the newest events and not by the wall, so that a site with no visitors is never overdue.
    overdue = 0 if front is None or progress.next_due is None else max(0, front - progress.next_due)
    lines.add(m.OVERDUE, overdue / SECOND, own)
