"""The latest records of an event topic, read as a worker would read them."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Set
from typing import Any

import msgspec
import numpy as np

from orts_worker.counting.table import Column
from orts_worker.counting.watermark import PartitionProgress, Watermark
from orts_worker.engine.log.records import Declaration
from orts_worker.engine.router import ShardRouter
from orts_worker.messages.events import Events, hash_ids
from orts_worker.messages.formats import Decoder, preset_that_reads
from orts_worker.messages.formats.mapping import PRESETS
from orts_worker.messages.phrases import counted
from orts_worker.messages.times import HOUR, MILLISECOND, MINUTE, format_duration
from orts_worker.stream import wall
from orts_worker.views.findings import Finding, format_advice, rejection_level
from orts_worker.views.formats import about, commonest

_STEP = 50
_WORTH_A_WARNING = 0.01


class Sample:
    """What one topic's latest records hold: events, rejections and doubtful ids."""

    def __init__(self, declared: Mapping[str, Declaration], format_name: str) -> None:
        self.size = 0
        self.experiments: Counter[str] = Counter()
        self.goals: Counter[str] = Counter()
        self._causes: Counter[str] = Counter()
        self._placeholders: Counter[str] = Counter()
        self._declared = declared
        self.format = format_name
        self._router = ShardRouter(1)
        for key, declaration in declared.items():
            self._router.declare(key, declaration)
        self._partitions: list[tuple[list[Any], Events]] = []
        # For each experiment, the records that fit it.
        self._usable: dict[str, list[Any]] = defaultdict(list)
        self._newest = 0
        self._delays: list[Column] = []
        self._disorder: list[Column] = []

    @property
    def has_events(self) -> bool:
        return bool(
            self.experiments or self.goals or any(len(events.links) for _, events in self._partitions)
        )

    def add(self, records: list[Any], decoder: Decoder) -> None:
        """Take one partition's records, in order."""
        now, stamps = wall.now(), np.array([record.timestamp for record in records], np.int64)
        values, headers = [record.value for record in records], [record.headers for record in records]
        events = decoder.decode(values, stamps, now, headers, self._router.demand)
        causes = dict([*events.rejections, *self._router.route(records[0].topic, events).rejections])
        self.size += len(records)
        self._partitions.append((records, events))
        self._causes.update(causes.values())
        self._placeholders += events.placeholders
        exposures = events.exposures[["row", "label", "time"]].tolist()
        named = [(row, events.exposure_labels[label][0], time) for row, label, time in exposures]
        for row, key, time in named + [(each.row, each.experiment, each.time) for each in events.counts]:
            self.experiments[key] += 1
            if key in self._declared and row not in causes:
                starts, ends = self._declared[key].definition.enrolment_us
                self._usable[key] += [records[row]] * (starts <= time < ends)
        # A record has a row for each `where` that it meets, under a label of its own.
        goals = {label: goal for goal, labels in self._router.demand.narrowed.items() for label in labels}
        conversions = events.conversions[["row", "label"]].tolist()
        labelled = [(row, events.conversion_labels[label][0]) for row, label in conversions]
        self.goals.update(goal for _, goal in {(row, goals.get(label, label)) for row, label in labelled})
        stamps = np.where(stamps < 0, now, stamps * MILLISECOND)
        self._newest = max(self._newest, int(stamps.max()))
        self._time(events, stamps, now)

    def usable(self, key: str, read_by: Watermark | None) -> int:
        records = self._usable.get(key, ())
        return sum(not read_by or r.offset < read_by.position(r.topic, r.partition) for r in records)

    def name_ids(self, hashes: Set[int]) -> dict[int, str]:
        """Find what these hashes stand for, among the ids in the sample."""
        names, wanted = {}, np.array(list(hashes), np.uint64)
        for records, events in self._partitions:
            for rows in (events.exposures, events.conversions, events.links):
                for column in {"unit", "account", "other"}.intersection(rows.dtype.names or ()):
                    for row, id_ in rows[np.isin(rows[column], wanted)][["row", column]].tolist():
                        if id_ not in names:
                            names[id_] = _name_id(id_, records[row])
        return names

    def findings(self, others_deliver: bool) -> Iterator[Finding]:
        if not self.size:
            yield Finding("note", "It holds no records.")
            return
        exposures, conversions = self.experiments.total(), self.goals.total()
        rejected, age = self._causes.total(), about(max(0, wall.now() - self._newest))
        level = rejection_level(rejected, self.size)
        # A topic of page views may have no event for long, while the experiments go on.
        yield Finding(
            "ok" if self.has_events else "warning" if others_deliver else "problem",
            f"In its last {counted(self.size, 'record')}, read as {self.format}: "
            f"{counted(exposures, 'exposure or counts message', 'exposures or counts messages')} and "
            f"{counted(conversions, 'conversion')}. The newest is {age} old."
            + (self._better_format() if level == "problem" or not exposures else ""),
        )
        if rejected:
            yield Finding(level, f"The worker rejects {rejected:,} of them: {commonest(self._causes)}.")
        if strangers := {repr(k): n for k, n in self.experiments.items() if k not in self._declared}:
            yield Finding("note", f"Experiments that nobody has declared: {commonest(strangers)}.")
        if placeholders := {repr(id_): count for id_, count in self._placeholders.items()}:
            yield Finding(
                "warning", f"These ids are placeholders, and are ignored: {commonest(placeholders)}."
            )
        if self._delays:
            yield from self._lateness(np.concatenate(self._delays), np.concatenate(self._disorder))

    def _better_format(self) -> str:
        latest = max((records for records, _ in self._partitions), key=len)[::-1]
        preset = preset_that_reads([r.value for r in latest], wall.now(), [r.headers for r in latest])
        if preset and preset != self.format and (not self.has_events or self.format in PRESETS):
            return f" {format_advice(preset)}"
        return "" if self.has_events else " Is ORTS_EVENT_FORMAT right?"

    def _time(self, events: Events, stamps: Column, now: int) -> None:
        times: Column = np.zeros(len(stamps), np.int64)
        for kind in (events.conversions, events.exposures):
            times[kind["row"]] = kind["time"]
        stamps, times = stamps[times > 0], times[times > 0]
        progress, reached = PartitionProgress(), 0
        for start in range(0, len(times), _STEP):
            step = slice(start, start + _STEP)
            self._delays.append(np.maximum(0, stamps[step] - times[step]))
            self._disorder.append(np.maximum(0, reached - times[step]))
            progress.add(times[step], stamps[step], now)
            reached = max(reached, progress.time(drained=True) or 0)

    def _lateness(self, delays: Column, disorder: Column) -> Iterator[Finding]:
        """A delay that all events share is harmless, since event time is delayed with them."""
        usual, slow = np.quantile(delays, [0.5, 0.99])
        behind, furthest = np.quantile(disorder, [0.99, 0.999], method="higher")
        yield Finding(
            "ok",
            f"Half of the events reach Kafka within {about(usual)}, and 99% within {about(slow)}. "
            f"99% are at most {about(behind)} behind their partition's event time.",
        )
        definitions = {key: declaration.definition for key, declaration in self._declared.items()}
        graces = [
            (definition.grace_us, key)
            for key, definition in definitions.items()
            if definition.input == "events" and (key in self.experiments or definition.goal in self.goals)
        ]
        if graces and (part := float(np.mean(disorder > min(graces)[0]))) > _WORTH_A_WARNING:
            grace, key = min(graces)
            step = HOUR if furthest > 2 * HOUR else MINUTE
            enough = format_duration(-(-int(furthest) // step) * step)
            yield Finding(
                "warning",
                f"{part:.0%} of the events are further behind than the grace of {key} "
                f"({format_duration(grace)}), so they amend batches. `grace: {enough}` covers 99.9%.",
            )


def _name_id(id_: int, record: Any) -> str:
    """The text in the record that has this hash, or else where to find the record."""
    try:
        texts = list(_scalars(msgspec.json.decode(record.value)))
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        texts = []
    names = dict(zip(hash_ids(texts).tolist(), map(repr, texts), strict=True))
    return names.get(id_, f"one in {record.topic} partition {record.partition} at offset {record.offset}")


def _scalars(tree: object) -> Iterator[str]:
    if isinstance(tree, dict | list):
        for branch in tree.values() if isinstance(tree, dict) else tree:
            yield from _scalars(branch)
    else:
        yield str(tree)
