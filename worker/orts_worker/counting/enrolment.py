"""What counting keeps about one experiment, apart from the rows of its units."""

from collections.abc import Iterable
from functools import cached_property
from itertools import pairwise

import numpy as np
from msgspec import Struct, field

from orts_worker.counting.cells import Cells
from orts_worker.counting.coverage import Coverage
from orts_worker.counting.schedule import GOAL_NUMBER, NEVER, Schedule
from orts_worker.counting.table import Mask, Table
from orts_worker.messages.definitions import Definition
from orts_worker.messages.goals import GOAL
from orts_worker.messages.times import parse_duration

METRIC_NUMBERS = 1 << 16


class Measure(Struct, frozen=True, array_like=True):
    """How a metric's reward is worked out. A metric whose measure changes is counted afresh."""

    goal: str
    valued: bool
    cap: float | None
    subtract: str | None
    own_window: str | None


class Enrolment(Struct, dict=True):
    """One experiment's schedule, and the numbers by which rows know its arms, cells and metrics.

    It lives from the experiment's declaration to its removal or reset.
    """

    # The ids of the topics, other than this deployment's, from which imports have brought its rows.
    origin: str = ""
    # The `owner` of the experiment's rows.
    number: int = 0
    # Its totals hold its own copies of conversions from the first generation on, and shared ones from
    # the second. They differ after an import, which takes only copies until it has caught up.
    generation: int = 0
    shares_from: int = 0
    # While an import's rows are being counted, the generation of the conversions that come meanwhile.
    importing_from: int = NEVER
    coverage: Coverage = field(default_factory=Coverage)
    schedule: Schedule = field(default_factory=Schedule)
    remember: int = 0
    # Earlier values of that, each with the time until which it holds, oldest first.
    earlier_remembers: list[tuple[int, int]] = []
    # Exposures enrol from the first time up to the second.
    period: tuple[int, int] = (0, NEVER)
    # Arms are numbered in the order in which they were declared, and no number is used twice.
    arms: dict[int, str] = {}
    arms_declared: int = 0
    # Arms that were purged. Each counts only in the batches before a time.
    retired: dict[int, int] = {}
    cells: Cells = field(default_factory=Cells)
    metrics: dict[str, tuple[int, Measure]] = {}
    metrics_declared: int = 0
    # The closed batches that late events have changed and that deciding has not had again, by metric.
    amended: dict[int, set[int]] = {}
    # This grows whenever one is changed.
    late_changes: int = 0

    def define(self, definition: Definition, latest_exposure: int) -> None:
        self.remember = definition.remember_us
        self.period = max(0, definition.enrolment_us[0]), min(NEVER, definition.enrolment_us[1])
        self.cells.attributes = len(definition.attributes)
        self.cells.for_all_metrics |= definition.per_segment
        self.add_arms(definition.arms)
        known, self.metrics, windows = self.metrics, {}, {}
        for name, metric in definition.measured.items():
            own_window = None if name == GOAL else definition.metrics[name].window
            measure = Measure(metric.label, metric.reward == "value", metric.cap, metric.subtract, own_window)
            number, old = known.get(name, (GOAL_NUMBER, None))
            if name != GOAL and measure != old:
                number = self.metrics_declared = self.metrics_declared % (METRIC_NUMBERS - 1) + 1
            self.metrics[name] = number, measure
            windows[number] = parse_duration(metric.window or definition.window)
        self.amended = {metric: starts for metric, starts in self.amended.items() if metric in windows}
        self.schedule.grace, self.schedule.lateness = definition.grace_us, definition.lateness_us
        self.schedule.change(definition.batch_us, windows, after=latest_exposure)

    def keep_earlier_remember(self, remember: int, until: int) -> None:
        """Let it hold for the times before `until`. Another would need repeats that have been dropped."""
        # Nor may a unit count again within a window of the earlier settings.
        for era, following in pairwise(self.schedule.eras):
            if era.batch + (window := max(era.windows.values())) > self.remember:
                until = max(until, following.start + window)
        if not self.earlier_remembers or until > self.earlier_remembers[-1][1]:
            self.earlier_remembers.append((remember, until))

    def goals(self) -> list[str]:
        """The labels of all the conversions that it needs."""
        named = (goal for _, measure in self.metrics.values() for goal in (measure.goal, measure.subtract))
        return list(dict.fromkeys(filter(None, named)))

    def counts(self, conversions: Table) -> Mask:
        """Which of these, all of its goal and meant for it, are in its totals."""
        since = np.where(conversions["copy"], self.generation, self.shares_from)
        counted: Mask = conversions["generation"] >= since
        return counted

    def came_from(self, topic_ids: Iterable[str]) -> None:
        self.origin = "+".join(sorted({*self.origin.split("+"), *topic_ids} - {""}))

    def add_arms(self, arms: Iterable[str]) -> None:
        for arm in arms:
            if not self.has_arm(arm):
                self.arms[self.arms_declared] = arm
                self._arm_numbers[arm] = self.arms_declared
                self.arms_declared += 1

    def has_arm(self, arm: str) -> bool:
        """Whether it is declared, or removed and not yet purged."""
        return arm in self._arm_numbers and self._arm_numbers[arm] not in self.retired

    def retire(self, arms: Iterable[str]) -> None:
        for arm in filter(self.has_arm, arms):
            self.retired[self._arm_numbers[arm]] = self.schedule.closed[GOAL_NUMBER]

    def forget_retired(self) -> None:
        """Drop the names of the arms that no batch can show again."""
        horizon = self.schedule.horizon
        for number in [number for number, until in self.retired.items() if until <= horizon]:
            del self.retired[number]
            if self._arm_numbers.get(arm := self.arms.pop(number)) == number:
                del self._arm_numbers[arm]

    def admit(self, arm: str) -> tuple[int, int, int, int]:
        """The numbers of the experiment and the arm, and the times between which they enrol."""
        if (number := self._arm_numbers.get(arm)) is None:
            return self.number, 0, 0, 0
        starts, ends = self.period
        return self.number, number, starts, min(ends, self.retired.get(number, NEVER))

    def note_change(self, metric: int | None, start: int) -> None:
        """Mark a batch as amended if it has closed. A change of exposures, with no metric, touches all."""
        schedule = self.schedule
        for each, closed in schedule.closed.items():
            if metric in (None, each) and schedule.final[each] <= start < closed:
                self.amended.setdefault(each, set()).add(start)
                self.late_changes += 1

    @cached_property
    def _arm_numbers(self) -> dict[str, int]:
        return {arm: number for number, arm in self.arms.items()}
