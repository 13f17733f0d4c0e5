"""All that an experiment has learnt from closed batches: a journal for its goal, and one for each metric."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from urllib.parse import quote

from orts_worker.bandit.checks.spans import Spans
from orts_worker.bandit.tally import Tally
from orts_worker.counting.parts import Parts, Stored, under, within
from orts_worker.deciding.actions import Exclude
from orts_worker.deciding.batch import Batch, to_counts
from orts_worker.deciding.guard import Hypothesis, recorded
from orts_worker.deciding.journal import FITTED, Journal
from orts_worker.deciding.learner import Learner
from orts_worker.deciding.metrics import MetricLearner
from orts_worker.deciding.segments.learner import SegmentedLearner
from orts_worker.deciding.steps import Forget, Learn, Pardon, Redefine, SetLive
from orts_worker.messages.definitions import Definition
from orts_worker.messages.goals import GOAL
from orts_worker.messages.outputs import ArmCounts, ClosedBatch, SegmentCounts
from orts_worker.messages.times import END_OF_TIME, to_datetime

# Why a batch is skipped once late events have moved all its units to others.
EMPTIED = "no_exposures"


class Ledger:
    """Holds one journal for the goal and one for each metric.

    A journal wraps a learner and keeps what it was taught, so that it can be fitted again. The ledger keeps
    them in step, so that exclusions, resets and removed arms apply to every metric.
    """

    def __init__(self, definition: Definition, stored: Stored) -> None:
        self.definition = definition
        self.goal, self.metrics = self._open_all(stored)

    @property
    def guarded(self) -> dict[str, MetricLearner]:
        return {name: journal.model for name, journal in self.metrics.items() if journal.model.guard}

    @property
    def learner(self) -> Learner:
        return self.goal.model

    @property
    def goal_lags(self) -> bool:
        """Whether a metric has closed batches that the goal has not."""
        return any(journal.closed_until > self.goal.closed_until for journal in self.metrics.values())

    def journal(self, metric: str) -> Journal[Learner] | Journal[MetricLearner]:
        return self.goal if metric == GOAL else self.metrics[metric]

    def parts(self) -> Parts:
        parts = under("goal", self.goal.parts())
        for name, journal in self.metrics.items():
            parts |= under(_folder(name), journal.parts())
        return parts

    def clear(self, keep_time: bool) -> None:
        """Forget all batches. With `keep_time`, those that have closed stay closed."""
        before = list(self._journals())
        self.goal, self.metrics = self._open_all({})
        for old, new in zip(before, self._journals(), strict=True):
            new.mark_closed(old.closed_until if keep_time else 0)

    def redefine(self, new: Definition) -> None:
        """A metric that now measures something else starts afresh."""
        old, self.definition = self.definition, new
        self.metrics = {
            name: self.metrics[name]
            if name in old.metrics and new.metrics[name].measures_as(old.metrics[name])
            else self._added(name)
            for name in new.metrics
        }
        for name, own in self.metrics.items():
            # A new margin or reference is judged on the batches so far as well.
            if (terms := Hypothesis.of(name, new)) and terms != (own.model.guard and own.model.guard.terms):
                own.restate(new)
        for journal in self._journals():
            journal.reach = self._reach
            journal.take(Redefine(new))

    def set_live(self, arms: list[str]) -> None:
        self.goal.take(SetLive(arms))

    def forget(self, arm: str, mute_until: int = -1) -> None:
        for journal in self._journals():
            journal.mute(arm, mute_until)
            journal.take(Forget(arm))

    def pardon(self, arm: str, until: int) -> None:
        for journal in self.metrics.values():
            journal.take(Pardon(arm, until))

    def amend(self, metric: str, amended: Mapping[int, Learn], outcomes: Counter[str]) -> list[int]:
        """Refit once. Returns the starts of the batches whose audit message has changed."""
        before = self._models()
        changed = self.journal(metric).amend(amended, outcomes if metric == GOAL else Counter())
        self._carry_on_from(before)
        return [*amended, *changed] if metric == GOAL else list(amended)

    def set_excluded(self, exclusion: Exclude, excluded: bool) -> None:
        before = self._models()
        for journal in self._journals():
            journal.set_excluded(exclusion, excluded)
        self._carry_on_from(before)

    def follow_outages(self, *, release: bool) -> bool:
        """Keep the metrics from comparing arms with a broken reference, and say whether anything changed.

        One that sells nothing has no refunds either, so every healthy arm would breach a guard on those.
        With `release`, the batches that are no longer taken for an outage count again.
        """
        if not self.metrics:
            return False
        definition, before, changed = self.definition, self._models(), False
        wanted = self.goal.exclusions + [
            Exclude(first, last + 1 if recovered else END_OF_TIME, arm)
            for arm, first, last, recovered in self.learner.outages.all()
            if arm == definition.arms[0]
        ]
        for journal in self.metrics.values():
            missing = [each for each in wanted if each not in journal.exclusions]
            spent = [each for each in journal.exclusions if release and each not in wanted]
            for exclusion in (*missing, *spent):
                journal.set_excluded(exclusion, exclusion in wanted)
                changed = True
        self._carry_on_from(before)
        return changed

    def goal_spans(self, since: int, open_batches: Sequence[Batch]) -> Spans:
        """The goal's conversions, from `since` at the latest and with these open batches."""
        spans = self.learner.spans
        # The learner keeps none from before the present reference, or from before there was a guard.
        steps = self.goal.between(since, END_OF_TIME if spans.since is None else spans.since)
        batches = [step.batch for step in steps] + list(open_batches)
        return recorded(spans, self.screened(GOAL, batches), self.definition.arms[0], {})

    def audit(self, key: str, step: Learn) -> ClosedBatch:
        """The audit message for a batch of the goal, with the metrics that have closed for it."""
        definition, batch = self.definition, step.batch
        outcome = (step.outcome or FITTED) if batch.arms else EMPTIED
        found = {name: journal.find(batch.start) for name, journal in self.metrics.items()}
        return ClosedBatch(
            experiment=key,
            start=to_datetime(batch.start),
            outcome="fitted" if outcome == FITTED else "skipped",
            reason=None if outcome == FITTED else outcome,
            arms=self._counts(GOAL, batch.arms),
            shares=batch.served.mean if batch.served else None,
            metrics={name: self._counts(name, own.batch.arms) for name, own in found.items() if own},
            segments=[
                SegmentCounts(
                    dict(zip(definition.attributes, cell, strict=True)),
                    self._counts(GOAL, arms),
                    {
                        name: self._counts(name, own.batch.cells[cell])
                        for name, own in found.items()
                        if own and cell in own.batch.cells
                    },
                )
                for cell, arms in sorted(batch.cells.items())
            ],
        )

    def screened(self, metric: str, batches: Sequence[Batch]) -> list[Batch]:
        return list(filter(None, map(self.journal(metric).screen, batches)))

    @property
    def _reach(self) -> int:
        """A batch is needed until its longest metric has closed and can no longer be amended."""
        definition = self.definition
        windows = [metric.window_us for metric in definition.measured.values()]
        return max(windows) - min(windows) + definition.lateness_us + 2 * definition.batch_us

    def _journals(self) -> Iterator[Journal[Learner] | Journal[MetricLearner]]:
        yield self.goal
        yield from self.metrics.values()

    def _open_all(self, stored: Stored) -> tuple[Journal[Learner], dict[str, Journal[MetricLearner]]]:
        kind = SegmentedLearner if self.definition.attributes else Learner
        goal = Journal(partial(kind, self.definition), kind.load, within("goal", stored), self._reach)
        return goal, {
            name: self._open(name, within(_folder(name), stored)) for name in self.definition.metrics
        }

    def _open(self, name: str, stored: Stored) -> Journal[MetricLearner]:
        return Journal(
            partial(MetricLearner.new, name, self.definition), MetricLearner.load, stored, self._reach
        )

    def _added(self, name: str) -> Journal[MetricLearner]:
        journal = self._open(name, {})
        journal.screen_as(self.goal)
        return journal

    def _models(self) -> tuple[Learner, list[MetricLearner]]:
        return self.learner, [journal.model for journal in self.metrics.values()]

    def _carry_on_from(self, before: tuple[Learner, list[MetricLearner]]) -> None:
        """After a refit, drop the preview that a snapshot held, but keep what previews have taught."""
        if self.learner is not before[0]:
            self.learner.carry_previews_from(before[0])
        for old, journal in zip(before[1], self.metrics.values(), strict=True):
            if journal.model is not old:
                journal.preview([])

    def _counts(self, metric: str, arms: Mapping[str, Tally]) -> dict[str, ArmCounts]:
        with_values = self.definition.measured[metric].reward == "value"
        ordered = {arm: arms[arm] for arm in self.definition.arms if arm in arms} | dict(arms)
        return {arm: to_counts(tally, with_values) for arm, tally in ordered.items()}


def _folder(metric: str) -> str:
    return f"metric:{quote(metric, safe='')}"
