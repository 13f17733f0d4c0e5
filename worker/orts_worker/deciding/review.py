"""A second look at an arm that seems to be beyond a guard's margin, since the reference may be broken.

A reference that loses sales loses their refunds too. So the guard's bets are placed again, on its whole
record, with an allowance for the arm's lead in conversions.
"""

from collections.abc import Collection, Sequence

import numpy as np
from msgspec import Struct

from orts_worker.bandit.checks.gaps import Gaps, find_gaps
from orts_worker.bandit.checks.spans import LOOKS, Spans, as_tallies, span_starts
from orts_worker.bandit.inputs import Array
from orts_worker.deciding.guard import (
    HARM_STAKE_COUNT,
    NO_SUSPICION,
    SUSPICION,
    Bets,
    Hypothesis,
    Judgement,
    grown,
    judge,
    step_of,
)

# The two ratios that an arm is tested against: the margin with what a slump excuses, and with all in doubt.
_TOLERATED, _EXPLAINED = "tolerated", "explained"


class Review(Struct):
    """What stands for these `arms` in place of the guard's own judgement."""

    terms: Hypothesis
    arms: list[str] = []
    beyond: list[str] = []
    within: list[str] = []
    favoured: list[str] = []
    # The arms under suspicion, which get no more than an even share. That is safe whether the arm does harm
    # or the reference is broken, and the traffic that it gives the reference settles the matter sooner.
    held: list[str] = []
    # Those of them that are shown to be beyond the margin, but by no more than their conversions may explain.
    shown: list[str] = []
    # The arms that are judged per conversion, since the reference is in a slump.
    excused: list[str] = []

    def due(self, standing: Judgement, enabled: Collection[str]) -> list[str]:
        """An arm is reviewed while under suspicion, and after a slump until the running bets favour it."""
        suspects = {arm for arm, harm in standing.harm.items() if harm >= SUSPICION}
        arms = suspects | set(self.held) | set(self.arms).difference(standing.favoured)
        return sorted(arms.intersection(enabled))

    def excuse_held(self) -> None:
        """A reference that has stopped converting must not be given traffic, even if it never began."""
        self.held, self.shown, self.excused = [], [], sorted(self.excused + self.held)

    def over(self, standing: Judgement) -> Judgement:
        """The judgement to act on. A breach counts only once it has been reviewed."""
        return Judgement(
            self.beyond,
            [arm for arm in standing.within if arm not in self.arms] + self.within,
            [arm for arm in standing.favoured if arm not in self.arms] + self.favoured,
        )

    def renewed(
        self, arms: Sequence[str], standing: Judgement, metric: Spans, goal: Spans, arm_count: int, until: int
    ) -> "Review":
        """Review these arms on the spans before `until`. `standing` is the guard's on all of `metric`."""
        new, spans = Review(self.terms), span_starts(metric.starts + goal.starts, metric.since, goal.since)
        for arm in arms:
            sums = metric.of_arm(arm, spans)
            compared = sums[:, LOOKS] > 0
            if (used := compared & (spans < until)).any():
                gaps = find_gaps(goal.of_arm(arm, spans)).within(used)
                finer = standing if (used == compared).all() else None
                new._add(arm, sums[used], gaps, finer, arm_count, self)
        return new

    def _add(
        self, arm: str, sums: Array, gaps: Gaps, finer: Judgement | None, arm_count: int, last: "Review"
    ) -> None:
        """The guard's running bets are `finer` than spans, so they stand wherever nothing is allowed for."""
        ratio = self.terms.ratio
        tolerated = ratio * gaps.excuse
        explained = np.max([tolerated, ratio * gaps.doubt, gaps.lead], axis=0)
        again = judge(self._bets(sums, tolerated, explained), arm_count)
        found, name = (finer, arm) if finer and tolerated.max() == ratio else (again, _TOLERATED)
        if name in found.beyond and (_EXPLAINED in again.beyond or (explained == tolerated).all()):
            self.beyond.append(arm)
        elif gaps.slumping:
            self.excused.append(arm)
        elif found.harm[name] >= (NO_SUSPICION if arm in last.held else SUSPICION):
            self.held.append(arm)
            if name in found.beyond or arm in last.shown:
                self.shown.append(arm)
        elif found is finer:
            return
        elif name in found.favoured:
            self.favoured.append(arm)
            if name in found.within:
                self.within.append(arm)
        self.arms.append(arm)

    def _bets(self, sums: Array, tolerated: Array, explained: Array) -> dict[str, Bets]:
        """One arm's bets against each of the two ratios, which are by span."""
        own, reference = (side[..., None] for side in as_tallies(sums))
        step = step_of((own + reference)[[0, 2, 3]].sum(axis=1))
        payoffs = self.terms.payoffs(own, reference, np.column_stack([tolerated, explained])[..., None], step)
        # The reference may have lost none of this metric, so an allowance must not help to clear an arm.
        payoffs[tolerated > self.terms.ratio, :, HARM_STAKE_COUNT:] = 0
        bets = grown([Bets(), Bets()], payoffs, sums[:, [LOOKS, LOOKS]])
        return dict(zip((_TOLERATED, _EXPLAINED), bets, strict=True))
