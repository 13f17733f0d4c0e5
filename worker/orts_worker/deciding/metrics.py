"""The statistics of a metric other than the goal: its rates and lifts, and its guard."""

from collections.abc import Sequence
from functools import cached_property

from msgspec import Struct, msgpack

from orts_worker.deciding.batch import Batch
from orts_worker.deciding.guard import Guard, Hypothesis, Judgement
from orts_worker.deciding.lifts import Lifts
from orts_worker.deciding.segments.results import CellResults, SavedResults
from orts_worker.messages.definitions import Definition
from orts_worker.messages.outputs import Interval, MetricArm


class MetricLearner(Struct, dict=True):
    """Learns from one metric's closed batches, and lets its guard look at the open ones.

    It holds only running sums, since an experiment may have twenty of these.
    """

    name: str
    lifts: Lifts
    reference: str = ""
    arm_count: int = 0
    decay: float = 0.0
    guard: Guard | None = None
    # The guard's standing with the open batches, and the start of the newest.
    ahead: tuple[Judgement, int] | None = None
    batches: int = 0
    last: int | None = None
    attributes: list[str] = []
    # As of the last dump. Batches have cells only where shares differ by segment.
    cells: SavedResults | None = None

    @classmethod
    def new(cls, name: str, definition: Definition) -> "MetricLearner":
        learner = cls(name, Lifts(reward=definition.metrics[name].reward))
        learner.redefine(definition)
        return learner

    @classmethod
    def load(cls, data: bytes) -> "MetricLearner":
        return msgpack.decode(data, type=cls)

    def dump(self) -> bytes:
        self.cells = self._results.saved() if self._results else None
        return msgpack.encode(self)

    @cached_property
    def _results(self) -> CellResults | None:
        return CellResults.load(self.cells) if self.cells else None

    @property
    def standing(self) -> Judgement:
        if self.ahead:
            return self.ahead[0]
        return self.guard.standing(self.arm_count) if self.guard else Judgement()

    def redefine(self, definition: Definition) -> None:
        decay, terms = definition.effective_decay, Hypothesis.of(self.name, definition)
        self.reference, self.arm_count = definition.arms[0], len(definition.arms)
        self.decay = 0.0 if decay == "auto" else decay
        self.attributes = list(definition.attributes)
        if self._results:
            self._results.policy.decay = self.decay
        if terms != (self.guard and self.guard.terms):
            self.guard, self.ahead = Guard.new(terms) if terms else None, None

    def learn(self, batch: Batch) -> str | None:
        """Learn from one closed batch. Unlike the goal's learner it skips none, and so returns no reason."""
        self.lifts.learn(batch.arms, self.reference, self.decay)
        if batch.cells and not self._results:
            self._results = CellResults(self.attributes, self.decay, self.lifts.reward)
        if self._results:
            [table] = self._results.count([batch])
            self._results.learn(table, offered=())
        if self.guard:
            self.guard.learn([batch])
        if self.ahead and batch.start >= self.ahead[1]:
            self.ahead = None
        self.batches += 1
        self.last = max(batch.start, self.last or 0)
        return None

    def preview(self, open_batches: Sequence[Batch]) -> None:
        self.ahead = None
        if self.guard and open_batches:
            batches = sorted(open_batches, key=lambda batch: batch.start)
            self.ahead = self.guard.after(batches).standing(self.arm_count), batches[-1].start

    def forget(self, arm: str) -> None:
        self.lifts.forget(arm)
        if self._results:
            self._results.forget(arm)
        if self.guard:
            self.guard.forget(arm)
        self.ahead = None

    def pardon(self, arm: str, until: int) -> None:
        if self.guard:
            self.guard.pardon(arm, until)
        self.ahead = None

    def arm_figures(self, declared: Sequence[str]) -> dict[str, MetricArm]:
        arms = {arm: MetricArm() for arm in (*declared, *self.lifts.totals)}
        for arm, total in self.lifts.totals.items():
            arms[arm].exposures, arms[arm].conversions = total[:2]
        if self._results:
            for arm, overall in self._results.figures(self.reference).items():
                arms[arm].adjusted_rate, arms[arm].lift = overall.adjusted_rate, overall.lift
            return arms
        for arm, (rate, lift) in self.lifts.figures(self.reference).items():
            arms[arm].adjusted_rate, arms[arm].lift = rate, Interval(*lift) if lift else None
        return arms
