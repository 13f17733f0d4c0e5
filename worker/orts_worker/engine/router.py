"""Sorting decoded events by shard, and refusing those that do not fit their experiment."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from orts_worker.engine.log.records import Declaration, Load, shard_of
from orts_worker.messages.demand import Demand
from orts_worker.messages.events import Events, Rejection, Rows, UpstreamBatch, as_bytes, in_use
from orts_worker.messages.goals import GOAL
from orts_worker.messages.outputs import ArmCounts, SegmentCounts

Label = tuple[str, ...]


@dataclass
class Routed:
    """Some decoded events, sorted by shard, with those that no shard takes."""

    loads: dict[int, Load] = field(default_factory=dict)
    rejections: list[Rejection] = field(default_factory=list)
    # Events of experiments and goals that nobody declared.
    undeclared: int = 0


@dataclass
class _Route:
    declaration: Declaration
    shard: int
    # Every spelling that an event may use, and the arm that it means.
    arms: dict[str, str]
    goals: set[str]


class ShardRouter:
    """Knows which shard needs each event. It lives as long as the reader whose events it sorts."""

    def __init__(self, shards: int) -> None:
        self._shards = shards
        self._routes: dict[str, _Route] = {}
        self._shards_by_goal: dict[str, Counter[int]] = {}
        self._demand: Demand | None = None

    @property
    def demand(self) -> Demand:
        if self._demand is None:
            self._demand = Demand.of({key: r.declaration.definition for key, r in self._routes.items()})
        return self._demand

    def declare(self, experiment: str, declaration: Declaration | None) -> None:
        self._demand = None
        if old := self._routes.pop(experiment, None):
            self._count_goals(old, -1)
        if declaration:
            definition = declaration.definition
            names = {arm: arm for arm in (*declaration.retired, *definition.arms)}
            arms = declaration.retired_aliases | names | definition.aliases
            metrics = definition.measured.values() if definition.input == "events" else ()
            goals = {goal for metric in metrics for goal in (metric.label, metric.subtract) if goal}
            self._routes[experiment] = _Route(declaration, shard_of(experiment, self._shards), arms, goals)
            self._count_goals(self._routes[experiment], 1)

    def route(self, topic: str, events: Events) -> Routed:
        routed = Routed()

        def load(shard: int) -> Load:
            return routed.loads.setdefault(shard, Load(topic))

        for shard, rows, labels in self._exposures(events, routed):
            # The caller's own rows must keep their numbers.
            whole = rows is events.exposures
            load(shard).cells = list(events.cells) if whole else in_use(rows, "cell", events.cells)
            load(shard).exposures, load(shard).exposure_labels = as_bytes(rows), labels
        for shard, rows, labels in self._conversions(events, routed):
            load(shard).conversions, load(shard).conversion_labels = as_bytes(rows), labels
        if len(events.links):
            links = as_bytes(events.links)
            for shard in set().union(*self._shards_by_goal.values()):
                load(shard).links = links
        for counts in events.counts:
            if (route := self._routes.get(counts.experiment)) is None:
                routed.undeclared += 1
            elif cause := _misfit_counts(counts, route):
                routed.rejections.append(Rejection(counts.row, cause))
            else:
                load(route.shard).counts.append(_without_aliases(counts, route))
        return routed

    def _count_goals(self, route: _Route, change: int) -> None:
        for goal in route.goals:
            shards = self._shards_by_goal.pop(goal, Counter())
            shards[route.shard] += change
            if +shards:
                self._shards_by_goal[goal] = +shards

    def _exposures(self, events: Events, routed: Routed) -> Iterator[tuple[int, Rows, list[Label]]]:
        rows = events.exposures
        labels = list(events.exposure_labels)
        wanted: dict[int, list[int]] = {}
        undeclared, causes = [], {}
        for index, (experiment, arm) in enumerate(labels):
            route = self._routes.get(experiment)
            if route is None:
                undeclared.append(index)
            elif arm in route.arms and route.declaration.definition.input == "events":
                labels[index] = experiment, route.arms[arm]
                wanted.setdefault(route.shard, []).append(index)
            elif cause := _misfit(experiment, route, "events", [arm]):
                causes[index] = cause
        routed.undeclared += _count(rows, undeclared)
        if causes:
            refused = rows[np.isin(rows["label"], list(causes))]
            routed.rejections += [
                Rejection(row, causes[label]) for row, label in refused[["row", "label"]].tolist()
            ]
        return _select(rows, labels, wanted)

    def _conversions(self, events: Events, routed: Routed) -> Iterator[tuple[int, Rows, list[Label]]]:
        wanted: dict[int, list[int]] = {}
        undeclared = []
        for index, (goal, experiment) in enumerate(events.conversion_labels):
            shards = list(self._shards_by_goal.get(goal, ()))
            if experiment and shards:
                route = self._routes.get(experiment)
                shards = [route.shard] if route and goal in route.goals else []
            if not shards:
                undeclared.append(index)
            for shard in shards:
                wanted.setdefault(shard, []).append(index)
        routed.undeclared += _count(events.conversions, undeclared)
        return _select(events.conversions, events.conversion_labels, wanted)


def _count(rows: Rows, labels: list[int]) -> int:
    return int(np.isin(rows["label"], labels).sum()) if labels else 0


def _select(
    rows: Rows, labels: Sequence[Label], wanted: dict[int, list[int]]
) -> Iterator[tuple[int, Rows, list[Label]]]:
    """Give each shard the rows with the labels that it wants, numbered afresh."""
    old_labels = rows["label"].astype(np.intp)
    for shard, indices in wanted.items():
        if len(indices) == len(labels):
            yield shard, rows, list(labels)
            continue
        renumbered = np.full(len(labels), -1, np.int32)
        renumbered[indices] = np.arange(len(indices))
        new_labels = renumbered[old_labels]
        chosen = (new_labels >= 0).nonzero()[0]
        selected = rows.take(chosen)
        selected["label"] = new_labels[chosen]
        yield shard, selected, [labels[index] for index in indices]


def _misfit(experiment: str, route: _Route, kind: str, arms: Sequence[str]) -> str | None:
    declared = route.declaration.definition.input
    if declared != kind:
        return f"the experiment {experiment!r} takes {declared}, not {kind}"
    for arm in arms:
        if arm not in route.arms:
            return f"unknown arm {arm!r} in the experiment {experiment!r}"
    return None


def _misfit_counts(counts: UpstreamBatch, route: _Route) -> str | None:
    if cause := _misfit(counts.experiment, route, "counts", list(counts.arms)):
        return cause
    if len({route.arms[arm] for arm in counts.arms}) < len(counts.arms):
        return "an arm is given twice, once by an alias"
    definition = route.declaration.definition
    measured = definition.measured
    split = [part for each in counts.segments for part in ((GOAL, each.arms), *each.metrics.items())]
    pooled = (counts.metrics.keys() & measured.keys()) - {metric for metric, _ in split}
    # Where shares differ by segment, a metric's pooled counts would compare unlike units.
    if definition.per_segment and split and pooled:
        return f"the metric {min(pooled)!r} is not in the segments' `metrics`, as `per_segment` needs"
    parts = [(GOAL, counts.arms), *counts.metrics.items(), *split]
    for metric, arms in parts:
        if metric not in measured or measured[metric].reward != "value":
            continue
        for arm, cell in arms.items():
            if cell.conversions and (cell.value_sum is None or cell.value_sum_squares is None):
                whose = f"the arm {arm!r}" + (f" of the metric {metric!r}" if metric else "")
                return f"{whose} lacks value_sum or value_sum_squares, which `reward: value` needs"
    return None


def _without_aliases(counts: UpstreamBatch, route: _Route) -> UpstreamBatch:
    def renamed(arms: dict[str, ArmCounts]) -> dict[str, ArmCounts]:
        return {route.arms[arm]: cell for arm, cell in arms.items()}

    def all_renamed(metrics: dict[str, dict[str, ArmCounts]]) -> dict[str, dict[str, ArmCounts]]:
        return {metric: renamed(arms) for metric, arms in metrics.items()}

    return counts._replace(
        arms=renamed(counts.arms),
        metrics=all_renamed(counts.metrics),
        segments=[SegmentCounts(s.when, renamed(s.arms), all_renamed(s.metrics)) for s in counts.segments],
    )
