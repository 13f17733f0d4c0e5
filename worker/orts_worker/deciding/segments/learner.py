"""The learner of an experiment that has segments."""

from collections.abc import Sequence
from functools import cached_property, partial
from typing import Self

import numpy as np
from msgspec import Struct, msgpack

from orts_worker.bandit import Ranking, SegmentedTS
from orts_worker.bandit.inputs import Array
from orts_worker.bandit.segments.evidence import CellCounts
from orts_worker.bandit.segments.ranking import rank_exactly
from orts_worker.bandit.segments.terms import Cell, Segment
from orts_worker.counting.batch_tallies import POOLED_VALUE
from orts_worker.deciding.batch import Batch
from orts_worker.deciding.figures import drift_remedy
from orts_worker.deciding.learner import Learner
from orts_worker.deciding.policies import among_all, working
from orts_worker.deciding.segments.breakdown import CLEAR, breakdown, summary
from orts_worker.deciding.segments.rates import stacked
from orts_worker.deciding.segments.results import CellResults, SavedResults
from orts_worker.deciding.segments.rows import counted_as, segments_to_publish
from orts_worker.messages.definitions import Definition
from orts_worker.messages.outputs import Advice, Allocation, ArmFigures
from orts_worker.messages.segments import Breakdown, Segmentation, SegmentShares


class _SavedSegmentedLearner(Struct):
    """A segmented learner as it is stored. `pooled` is the plain learner's dump."""

    pooled: bytes
    results: SavedResults
    ahead: SavedResults | None


class SegmentedLearner(Learner):
    """Keeps each cell's results beside the pooled ones, and takes over from those once they would mislead.

    They would with `per_segment`, or when the arms turn out to have had different mixes of segments. The
    ranking, lifts, gain and drift verdict then come from the cells. The checks that compare arms within a
    batch go on as before, on pooled tallies that are standardised to one mix.
    """

    def __init__(self, definition: Definition) -> None:
        super().__init__(definition)
        self.results = CellResults(list(definition.attributes), definition.effective_decay, definition.reward)
        # A copy that has also learnt from the open batches.
        self._results_ahead: CellResults | None = None
        self._rows: list[SegmentShares] = []

    @property
    def drifting(self) -> bool:
        return self.results.policy.drift == "drifting" if self._by_cells else super().drifting

    @property
    def advice(self) -> Advice:
        advice = super().advice
        # An arm that may be the best for some segment stays.
        advice.drop = [arm for arm in advice.drop if self._chances(arm).max(initial=0) < 1 - CLEAR]
        if advice.winner is not None and (why := self._against(advice.winner)):
            advice.winner, advice.withheld = None, why
        return advice

    def redefine(self, definition: Definition) -> None:
        super().redefine(definition)
        for results in filter(None, (self.results, self._results_ahead)):
            results.policy.decay = definition.effective_decay

    def set_live(self, arms: Sequence[str]) -> None:
        super().set_live(arms)
        self._clear_caches()

    def forget(self, arm: str) -> None:
        super().forget(arm)
        for results in filter(None, (self.results, self._results_ahead)):
            results.forget(arm)

    def learn(self, batch: Batch) -> str | None:
        results, findings = self.results, self._findings
        [table] = results.count([batch])
        pooled = results.standardised(batch, table) if self._by_cells else batch
        stalls = findings.stalls.copy()
        if self._definition.better == "higher":
            stalls.update(pooled.arms)
        # Lifts come from these effects, so a broken arm's hours are kept out of them under any decay.
        sound = {arm: 1.0 for arm in results.policy.arms if arm not in stalls.set_aside}
        offered = batch.served.mean if batch.served else batch.arms
        results.learn(_scaled(table, results.policy, sound), sound.keys() & offered)
        if batch.served and not pooled.served:
            counts = {arm: tally.exposures for arm, tally in batch.arms.items()}
            findings.sample_ratio.update(counts, batch.served.low, batch.served.high)
        skip = super().learn(pooled)
        if not self.provisional:
            self._results_ahead = None
        return skip

    def preview(self, open_batches: Sequence[Batch]) -> None:
        before, self._results_ahead = self._results_ahead, None
        if not open_batches or not self._by_cells:
            super().preview([Batch(batch.start, batch.arms) for batch in open_batches])
            return
        batches, ahead = sorted(open_batches, key=lambda batch: batch.start), self.results.copy()
        standard, tables = ahead, ahead.count(batches)
        measured = tables
        if before and self._findings.progress.batches < len(batches):
            # The closed batches know less of the segments than the shares that these batches were given did.
            standard, measured = before, before.count(batches)
        pooled = list(map(standard.standardised, batches, measured))
        super().preview(pooled)
        if self.provisional and self._definition.per_segment:
            # Each arm's cells are cut as its pooled tally was, for lagging behind or for being broken.
            parts = [
                {arm: tally.exposures / whole.arms[arm].exposures for arm, tally in cut.arms.items()}
                for whole, cut in zip(pooled, self._preview.lessons, strict=True)
            ]
            ahead.look_ahead([_scaled(t, ahead.policy, part) for t, part in zip(tables, parts, strict=True)])
            self._results_ahead = ahead

    def shares(self) -> dict[str, float]:
        if self._shares is None:
            self._rows = []
            policy = ((self.provisional and self._results_ahead) or self.results).policy
            if self._definition.per_segment and self._live and policy.compared(self._live):
                self._shares, self._rows = self._routed(policy)
        return super().shares()

    def segment_shares(self) -> list[SegmentShares]:
        self.shares()
        return self._rows

    def arm_figures(self) -> dict[str, ArmFigures]:
        figures = super().arm_figures()
        if self._by_cells:
            for arm, overall in self.results.figures(self._definition.arms[0]).items():
                for name, figure in overall._asdict().items():
                    setattr(figures.setdefault(arm, ArmFigures()), name, figure)
            # Standardised contrasts move as the cells' rates are learnt, which these would take for drift.
            for each in figures.values():
                each.contrast_excess_sd = each.level_contrast_ratio = None
                each.autocorrelation = each.implied_decay = None
        return figures

    def describe(self, allocation: Allocation) -> None:
        super().describe(allocation)
        definition, results, policy = self._definition, self.results, self.results.belief
        allocation.breakdown, omitted = self._breakdown
        units = results.totals[0].sum(axis=1)
        busiest = {
            policy.cells[n]: self._cell_rankings[n] for n in np.argsort(-units, kind="stable").tolist()
        }
        differs_by = policy.differs_by
        allocation.segmentation = segmentation = Segmentation(
            per_segment=definition.per_segment,
            differs_by=differs_by,
            summary=summary(differs_by, allocation.breakdown, busiest),
            cells=len(units),
            pooled_exposures=round(units @ [POOLED_VALUE in cell for cell in policy.cells]),
            omitted_values=omitted,
        )
        if differs_by and allocation.leader and self._against(allocation.leader):
            allocation.forecast = None
        if not self._by_cells:
            return
        allocation.drift.verdict, allocation.drift.inferred_sd = policy.drift, None
        allocation.drift.remedy = drift_remedy(definition) if self.drifting else None
        gains = results.gains(self._lower) if policy.arms and policy.compared(policy.arms) else {}
        allocation.gain = gains.get(None)
        if allocation.leader is not None:
            segmentation.best_single_arm, segmentation.gain = allocation.leader, gains.get(allocation.leader)

    def dump(self) -> bytes:
        ahead = self._results_ahead.saved() if self._results_ahead else None
        return msgpack.encode(_SavedSegmentedLearner(super().dump(), self.results.saved(), ahead))

    @classmethod
    def load(cls, data: bytes) -> Self:
        saved = msgpack.decode(data, type=_SavedSegmentedLearner)
        learner = super().load(saved.pooled)
        learner.results = CellResults.load(saved.results)
        learner._results_ahead = CellResults.load(saved.ahead) if saved.ahead else None
        return learner

    @property
    def _by_cells(self) -> bool:
        return self._definition.per_segment or self.results.uneven

    @property
    def _lower(self) -> bool:
        return self._definition.better == "lower"

    @property
    def _contenders(self) -> Sequence[str]:
        """The live arms that the closed batches do not show to be broken."""
        return working(self._live, self._definition, self._findings.outages.ongoing)

    @cached_property
    def _cell_rankings(self) -> list[Ranking]:
        return self.results.belief.rank_segments(self._contenders, lower=self._lower)

    @cached_property
    def _breakdown(self) -> tuple[Breakdown, dict[str, int]]:
        return breakdown(self.results, self._definition.arms[0], self._contenders, self._lower)

    def _clear_caches(self) -> None:
        super()._clear_caches()
        for name in ("_cell_rankings", "_breakdown"):
            vars(self).pop(name, None)

    def _ranking_now(self) -> Ranking:
        if self._ranking is None and self._by_cells and self._live and self._definition.policy == "or-ts":
            policy = self.results.policy
            found = Ranking(dict.fromkeys(self._contenders), dict.fromkeys(self._contenders), None)
            if ranked := policy.compared(self._contenders):
                beliefs = stacked([self.results.overall()]).among(policy.places(ranked), self._lower)
                found = rank_exactly(self._contenders, ranked, beliefs)
            self._ranking = among_all(found, self._live)
        return super()._ranking_now()

    def _chances(self, arm: str) -> Array:
        return np.array([each.p_best.get(arm) or 0.0 for each in self._cell_rankings])

    def _against(self, winner: str) -> str | None:
        """Why one arm should not be given to every segment, if there is a reason."""
        policy = self.results.belief
        if not policy.compared(self._contenders):
            return None
        values = (each for attribute in self._breakdown[0].values() for each in attribute.values())
        chances = [
            *self._chances(winner),
            *(v.arms[winner].p_best or 0.0 for v in values if winner in v.arms),
        ]
        if policy.differs_by and min(chances) < 1 - CLEAR:
            return f"{winner} is the best arm overall, but not in every segment"
        losses = [each.expected_loss.get(winner) or 0.0 for each in self._cell_rankings]
        if policy.traffic @ losses >= self._definition.rules.max_loss:
            return f"{winner} is the best arm overall, but another may yet be better in some segments"
        return None

    def _routed(self, policy: SegmentedTS) -> tuple[dict[str, float], list[SegmentShares]]:
        """The overall split and the rows. Each segment's shares are set as an experiment's are."""
        definition = self._definition

        def rank(segments: Sequence[Segment], arms: Sequence[str]) -> list[Ranking]:
            rankings = policy.rank_segments(working(arms, definition, self._broken), segments, self._lower)
            return [among_all(each, arms) for each in rankings]

        def rank_one(segment: Segment, arms: Sequence[str]) -> Ranking:
            return rank([segment], arms)[0]

        published = segments_to_publish(policy, definition.arms)
        cells: Sequence[Cell] = policy.cells
        sources = counted_as(published, cells)
        segments = list(dict.fromkeys([*cells, *sources]))
        shares = {
            segment: self._shares_of(each.past_limits(definition.share_limits, partial(rank_one, segment)))
            for segment, each in zip(segments, rank(segments, self._live), strict=True)
        }
        rows = [
            SegmentShares(
                {a: v for a, v in zip(policy.attributes, each, strict=True) if v is not None}, shares[source]
            )
            for each, source in zip(published, sources, strict=True)
        ]
        return policy.mixed([shares[cell] for cell in cells]), rows


def _scaled(table: CellCounts, policy: SegmentedTS, parts: dict[str, float]) -> CellCounts:
    """The same rewards from a part of each arm's exposures. An arm that is given no part is left out."""
    part = np.array([parts.get(arm, 0.0) for arm in policy.arms])
    if (part == 1).all():
        return table
    conversions, rewards, deviations = (column * (part > 0) for column in table[2:])
    exposures = np.maximum(table.exposures * part, conversions)
    zeros_removed = rewards**2 * (1 / np.maximum(exposures, 1) - 1 / np.maximum(table.exposures, 1))
    scaled = CellCounts(
        table.cells, exposures, conversions, rewards, np.maximum(deviations - zeros_removed, 0)
    )
    return scaled.where(exposures.any(axis=1))
