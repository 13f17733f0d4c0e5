"""A guard on one metric: which arms are worse than the reference by more than the margin, and which not."""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import reduce
from itertools import compress

import numpy as np
from msgspec import Struct

from orts_worker.bandit.checks import margin
from orts_worker.bandit.checks.spans import Comparisons, Spans
from orts_worker.bandit.inputs import Array
from orts_worker.deciding.batch import Batch
from orts_worker.messages.definitions import Definition
from orts_worker.messages.goals import GOAL

# The chance that a guard ever disables any of the arms that are within its margin.
_FALSE_BREACH = 0.01
# The chance that an arm beyond the margin is ever taken for safe.
_FALSE_SAFETY = 0.05
# The log evidence of harm at which an arm falls under suspicion, and under which it is free of it again.
SUSPICION, NO_SUSPICION = math.log(5), math.log(2)
# Where all units have nearly the same value, bets are sized as if values spread by a tenth of their mean.
_LEAST_SPREAD = 0.1
# Bets are sized as if values had summed to at least this, so that they cannot overflow.
_LEAST_TOTAL = 1e-30
# How many tallies are worked on at once, which bounds memory.
_TALLIES_AT_ONCE = 20_000

HARM_STAKE_COUNT = len(margin.HARM_STAKES)


class Hypothesis(Struct, frozen=True):
    """What a guard tests. Evidence gathered under other terms is of no use to it."""

    reference: str
    # At the margin, an arm's mean is this multiple of the reference's.
    ratio: float
    more_is_worse: bool
    values: bool

    @classmethod
    def of(cls, name: str, definition: Definition) -> "Hypothesis | None":
        metric = definition.metrics[name]
        if metric.guard is None:
            return None
        lower = metric.better == "lower"
        ratio = 1 + metric.guard if lower else 1 - metric.guard
        return cls(definition.arms[0], ratio, lower, metric.reward == "value")

    def payoffs(self, own: Array, reference: Array, ratio: Array | float, steps: Array) -> Array:
        """The log payoff of each stake on harm, and then on safety, along a new last axis."""
        stakes = margin.all_stakes(self.ratio, self.more_is_worse)
        if self.values:
            return margin.value_payoffs(own, reference, ratio, stakes, steps)
        return margin.conversion_payoffs(own, reference, ratio, stakes)


class Judgement(Struct, frozen=True):
    """The arms that are shown to be beyond the margin, and those that are shown to be within it."""

    beyond: list[str] = []
    within: list[str] = []
    # The arms that the evidence still favours, if by less than it takes to be `within`.
    favoured: list[str] = []
    # The log of the evidence that each arm is beyond the margin.
    harm: dict[str, float] = {}


class Clearance(Struct, frozen=True):
    """The arms that a guard has cleared. It takes more to lose a clearance than to fall short of one."""

    terms: Hypothesis
    arms: list[str] = []

    def after(self, terms: Hypothesis, standing: Judgement) -> "Clearance":
        kept = {*standing.within, *(self.arms if terms == self.terms else ())}
        return Clearance(terms, [arm for arm in standing.favoured if arm in kept])


class Bets(Struct, frozen=True, array_like=True):
    """One arm's log wealth for each stake on harm and on safety, after `looks` batches."""

    looks: int = 0
    harm: tuple[float, ...] = (-math.inf,) * HARM_STAKE_COUNT
    safety: tuple[float, ...] = (0.0,) * margin.SAFETY_STAKE_COUNT


class Guard(Struct):
    """Tests whether each arm is within a metric's margin of the reference.

    Gathers evidence from closed batches, and adds that of the open ones afresh at every look.
    """

    terms: Hypothesis
    bets: dict[str, Bets] = {}
    # For an arm that was enabled again, the time up to which batches no longer count against it.
    pardoned: dict[str, int] = {}
    # The units, the sum and the squared deviations of all values so far, by which bets are sized.
    moments: tuple[float, float, float] = (0.0, 0.0, 0.0)
    # The closed batches, for a review. Only a metric of which more is worse can have one.
    spans: Spans | None = None

    @classmethod
    def new(cls, terms: Hypothesis) -> "Guard":
        return cls(terms, spans=Spans(terms.values) if terms.more_is_worse else None)

    def learn(self, batches: Sequence[Batch]) -> None:
        """Take batches in time order."""
        for comparisons in compared(batches, self.terms.reference, self.pardoned):
            self._bet(comparisons)
            self.spans = self.spans and self.spans.plus(comparisons)

    def after(self, open_batches: Sequence[Batch]) -> "Guard":
        """A copy that has also learnt from these."""
        ahead = Guard(self.terms, dict(self.bets), self.pardoned, self.moments)
        ahead.learn(open_batches)
        return ahead

    def pardon(self, arm: str, until: int) -> None:
        """Judge the arm anew, on batches that start after `until`."""
        self._drop_evidence(arm)
        self.pardoned[arm] = until

    def forget(self, arm: str) -> None:
        self._drop_evidence(arm)
        self.pardoned.pop(arm, None)
        if arm == self.terms.reference:
            self.bets, self.spans = {}, self.new(self.terms).spans

    def standing(self, arm_count: int) -> Judgement:
        return judge(self.bets, arm_count)

    def _drop_evidence(self, arm: str) -> None:
        self.bets.pop(arm, None)
        self.spans = self.spans and self.spans.without(arm)

    def _bet(self, batches: Comparisons) -> None:
        steps = np.ones(1)
        if self.terms.values:
            tallies = batches.own.sum(axis=2) + batches.reference.sum(axis=2)
            moments = np.add.reduceat(tallies[[0, 2, 3]], batches.firsts, axis=1).cumsum(axis=1)
            moments += np.array(self.moments)[:, None]
            self.moments = tuple(moments[:, -1].tolist())
            steps = np.repeat(step_of(moments), batches.sizes)
        payoffs = self.terms.payoffs(batches.own, batches.reference, self.terms.ratio, steps[:, None])
        payoffs = np.add.reduceat(np.where(batches.counted[..., None], payoffs, 0.0), batches.firsts)
        before = [self.bets.get(arm, Bets()) for arm in batches.arms]
        after = zip(batches.arms, grown(before, payoffs, batches.looks), strict=True)
        self.bets |= {arm: bets for arm, bets in after if bets.looks}


def is_reviewed(name: str, definition: Definition) -> bool:
    """Whether a metric has a guard that could mistake more conversions for harm, and so gets a `Review`."""
    metric, goal = definition.measured[name], definition.measured[GOAL]
    # The goal's own conversions would explain any rise in themselves.
    is_the_goal = metric.goal is not None and metric.measures_as(goal)
    return (
        metric.guard is not None and (metric.better, goal.better) == ("lower", "higher") and not is_the_goal
    )


def compared(batches: Sequence[Batch], reference: str, pardoned: Mapping[str, int]) -> Iterator[Comparisons]:
    """The batches as tables of bounded size. Shares may differ by segment, so each is compared in itself."""
    arms = sorted({arm for batch in batches for arm in batch.arms} - {reference})
    if not arms:
        return
    size = max(1, _TALLIES_AT_ONCE // (max(len(batch.cells) or 1 for batch in batches) * (len(arms) + 1)))
    for first in range(0, len(batches), size):
        some = batches[first : first + size]
        cells = [list(batch.cells.values()) or [batch.arms] for batch in some]
        table = Comparisons.of([batch.start for batch in some], cells, reference, arms)
        if pardoned:
            starts = np.repeat(table.starts, table.sizes)[:, None]
            table.counted[starts <= np.array([pardoned.get(arm, -1) for arm in arms])] = False
        yield table


def recorded(spans: Spans, batches: Sequence[Batch], reference: str, pardoned: Mapping[str, int]) -> Spans:
    return reduce(Spans.plus, compared(batches, reference, pardoned), spans)


def grown(before: Sequence[Bets], payoffs: Array, present: Array) -> list[Bets]:
    """Each arm's bets after more payoffs, which are by batch, arm and stake."""
    looks = np.array([bets.looks for bets in before], float)
    harm = np.array([bets.harm for bets in before])
    harm = margin.grow_harm(harm, looks, payoffs[..., :HARM_STAKE_COUNT], present)
    safety = np.array([bets.safety for bets in before]) + payoffs[..., HARM_STAKE_COUNT:].sum(axis=0)
    rows = zip((looks + present.sum(axis=0)).tolist(), harm.tolist(), safety.tolist(), strict=True)
    return [Bets(int(seen), tuple(bad), tuple(good)) for seen, bad, good in rows]


def judge(bets: Mapping[str, Bets], arm_count: int) -> Judgement:
    if not bets:
        return Judgement()
    harm = margin.harm_evidence(np.array([each.harm for each in bets.values()]))
    safety = margin.safety_evidence(np.array([each.safety for each in bets.values()]))
    beyond = harm >= math.log(max(1, arm_count - 1) / _FALSE_BREACH)
    within = (safety >= -math.log(_FALSE_SAFETY)) & (harm < NO_SUSPICION)
    favoured = (safety > 0) & (harm < SUSPICION)
    bad, good, likely = (list(compress(bets, mask)) for mask in (beyond, within, favoured))
    return Judgement(bad, good, likely, dict(zip(bets, harm.tolist(), strict=True)))


def step_of(moments: Array) -> Array:
    """The variance of values over their mean, from their number, their sum and their squared deviations."""
    units, total, deviations = moments
    total = np.maximum(total, _LEAST_TOTAL)
    return np.asarray(np.maximum(deviations / total, _LEAST_SPREAD**2 * total / np.maximum(units, 1)))
