"""What one goal's or metric's closed batches have shown, cell by cell."""

import math
from collections.abc import Collection, Iterable, Sequence
from copy import copy
from typing import Any, NamedTuple, Self

import numpy as np
from msgspec import Struct

from orts_worker.bandit import SegmentedTS, Tally
from orts_worker.bandit.checks.drift import bennett
from orts_worker.bandit.inputs import Array, Decay
from orts_worker.bandit.segments.evidence import CellCounts
from orts_worker.bandit.segments.memory import padded
from orts_worker.counting.batch_tallies import MISSING_VALUE
from orts_worker.deciding.batch import Batch
from orts_worker.deciding.segments.rates import REACH, CellRates, LogRates, Places
from orts_worker.messages.goals import Reward
from orts_worker.messages.intervals import Interval

# Log odds against chance, for one cell and arm, that the arm's share there is not its share elsewhere.
_UNEVEN = 12.0
_LEAST_DECAY = 1e-4
_LARGEST = 2**63 - 1

# The rows of the table of sums, each (cells, arms).
_TOTALS, _UNBANKED, _EVEN, _EXCESS, _EXCESS_VARIANCE, _ROWS = slice(0, 3), slice(3, 6), 6, 7, 8, 9


class Overall(NamedTuple):
    """One arm over all the cells, with each cell weighed by its traffic and not by the arm's."""

    exposures: int
    conversions: int
    adjusted_rate: float | None = None
    lift: Interval | None = None
    contrast: float | None = None
    contrast_sd: float | None = None


class SavedResults(Struct):
    """`CellResults` as they are stored, with their arrays as little-endian floats."""

    policy: dict[str, Any]
    sums: bytes
    banked: bytes
    uneven: bool


class CellResults:
    """The cells' effects and counts. A batch is first given to `count`, and what is to be trusted to `learn`.

    Gains are worked out from today's effects. As decay forgets the past, that part of them is banked.
    """

    def __init__(self, attributes: Sequence[str], decay: Decay, reward: Reward) -> None:
        self.policy = SegmentedTS(attributes, decay, reward)
        # Whether the arms have had different mixes of segments, so that pooled counts mislead.
        self.uneven = False
        self._sums: Array = np.zeros((_ROWS, 0, 0))
        # The estimates and sds of the banked gains: over an even split, and then over each single arm.
        self._banked: Array = np.zeros((2, 1))
        self._rates: CellRates | None = None
        self._belief: SegmentedTS | None = None

    @property
    def totals(self) -> Array:
        """(3, cells, arms): exposures, conversions and rewards."""
        return self._sums[_TOTALS]

    @property
    def belief(self) -> SegmentedTS:
        """The policy that figures are taken from, which is not the one that steers."""
        if self._belief is None:
            self._belief = self.policy.settled()
        return self._belief

    @property
    def rates(self) -> CellRates:
        if self._rates is None:
            self._rates = CellRates(self.belief.posterior, self.policy.reward, self.totals)
        return self._rates

    def count(self, batches: Sequence[Batch]) -> list[CellCounts]:
        unknown = (MISSING_VALUE,) * len(self.policy.attributes)
        # Sorted, so that the order in which cells were counted cannot change even the rounding.
        tables = self.policy.tabulate([dict(sorted((b.cells or {unknown: b.arms}).items())) for b in batches])
        arms = len(self.policy.arms)
        shape, sums = self._sums.shape, padded(self._sums, _ROWS, len(self.policy.cells), arms)
        for table in tables:
            sums[_TOTALS, table.cells] += table[1:4]
            units, shares = table.exposures.sum(axis=1, keepdims=True), table.exposures.sum(axis=0)
            shares /= max(units.sum(), 1)
            sums[_EXCESS, table.cells] += table.exposures - units * shares
            sums[_EXCESS_VARIANCE, table.cells] += units * shares * (1 - shares)
        self._sums, self._banked, self._rates = sums, padded(self._banked, 2, 1 + arms), None
        if sums.shape != shape:
            self._belief = None
        if not self.uneven and sums.size:
            evidence = bennett(sums[_EXCESS], sums[_EXCESS_VARIANCE])
            self.uneven = bool(evidence.max() > _UNEVEN + np.log(evidence.size))
        return tables

    def learn(self, table: CellCounts, offered: Collection[str]) -> None:
        """`offered` are the arms that an even split would have gone to. With none, no gains are kept."""
        before = self.belief.copy()
        [skip] = self.policy.learn([table])
        if offered and not skip and self.policy.last_decay > _LEAST_DECAY:
            self._bank(before, self.policy.last_decay)
        even = np.array([arm in offered for arm in self.policy.arms], float)
        if even.any():
            self._sums = sums = self._sums.copy()
            sums[_UNBANKED, table.cells] += table[1:4]
            sums[_EVEN, table.cells] += table.exposures.sum(axis=1, keepdims=True) * even / even.sum()
        self._rates = self._belief = None

    def look_ahead(self, tables: Sequence[CellCounts]) -> None:
        """Learn from open batches, in a copy that is only to steer by."""
        self.policy.learn(tables)
        self._rates = self._belief = None

    def standardised(self, batch: Batch, table: CellCounts) -> Batch:
        """The batch's pooled tallies, as if every arm had met the same mix of segments.

        An arm keeps its conversions, and gets the exposures that they would have taken in the common mix.
        """
        if len(self.policy.arms) < 2:
            return Batch(batch.start, batch.arms)
        rates, units = self.rates.rates[table.cells], table.exposures.sum(axis=1)
        worth = (table.exposures * rates).sum(axis=0) / (units @ rates / units.sum())
        exposures = dict(zip(self.policy.arms, worth.tolist(), strict=True))
        return Batch(
            batch.start, {arm: _over(t, exposures.get(arm, t.exposures)) for arm, t in batch.arms.items()}
        )

    def overall(self) -> LogRates:
        return self.rates.over(np.arange(len(self.policy.cells)))

    def within(self, groups: Iterable[Places]) -> list[LogRates]:
        """The rates in each group of cells, with no leaning towards the belief that segments agree."""
        rates = CellRates(self.belief.posterior.impartial, self.policy.reward, self.totals)
        return [rates.over(cells) for cells in groups]

    def counts(self, cells: Places | slice) -> dict[str, tuple[int, int]]:
        """Each arm's exposures and conversions in these cells."""
        sums = zip(self.policy.arms, *self.totals[:2, cells].sum(axis=1).tolist(), strict=True)
        return {arm: (min(round(units), _LARGEST), min(round(hits), _LARGEST)) for arm, units, hits in sums}

    def figures(self, reference: str) -> dict[str, Overall]:
        figures = {arm: Overall(*counts) for arm, counts in self.counts(slice(None)).items()}
        arms = self.policy.arms
        if not arms or not (known := self.policy.compared(arms)):
            return figures
        belief = self.overall()
        rates = dict(zip(arms, np.exp(belief.mean).tolist(), strict=True))
        for arm in known:
            figures[arm] = figures[arm]._replace(adjusted_rate=rates[arm])
            if reference in known and arm != reference:
                places = arms.index(arm), arms.index(reference)
                contrast, sd = belief.ratio(*places)
                if self.policy.reward == "conversion":
                    rest, base_rest = (max(1 - rates[each], 1e-12) for each in (arm, reference))
                    contrast, sd = contrast + math.log(base_rest / rest), sd / math.sqrt(rest * base_rest)
                figures[arm] = figures[arm]._replace(
                    lift=belief.lift(*places), contrast=contrast, contrast_sd=sd
                )
        return figures

    def gains(self, lower: bool) -> dict[str | None, Interval]:
        """The reward gained over giving everybody each arm, and under None over an even split."""
        estimates, sds = self._banked + self._unbanked_gains(self.belief)
        figures = zip((-estimates if lower else estimates).tolist(), (REACH * sds).tolist(), strict=True)
        intervals = [Interval(gain, gain - reach, gain + reach) for gain, reach in figures]
        return dict(zip([None, *self.policy.arms], intervals, strict=True))

    def forget(self, arm: str) -> None:
        if arm in self.policy.arms:
            place = self.policy.arms.index(arm)
            self._bank(self.belief, 1.0)
            self._sums = np.delete(self._sums, place, axis=2)
            self._banked, self._rates = np.delete(self._banked, 1 + place, axis=1), None
            self.policy.drop(arm)
            self._belief = None

    def copy(self) -> Self:
        twin = copy(self)
        twin.policy = self.policy.copy()
        if self._belief is self.policy:
            twin._belief = twin.policy
        return twin

    def saved(self) -> SavedResults:
        sums, banked = (array.astype("<f8").tobytes() for array in (self._sums, self._banked))
        return SavedResults(self.policy.state(), sums, banked, self.uneven)

    @classmethod
    def load(cls, saved: SavedResults) -> Self:
        policy = SegmentedTS.from_state(saved.policy)
        results = cls(policy.attributes, policy.decay, policy.reward)
        results.policy, results.uneven = policy, saved.uneven
        results._sums = np.frombuffer(saved.sums, "<f8").reshape(_ROWS, len(policy.cells), len(policy.arms))
        results._banked = np.frombuffer(saved.banked, "<f8").reshape(2, -1)
        return results

    def _unbanked_gains(self, policy: SegmentedTS) -> Array:
        arms = len(policy.arms)
        if arms < 2:
            return np.zeros((2, 1 + arms))
        counts = self._sums[_UNBANKED]
        rates = CellRates(policy.posterior, policy.reward, counts)
        others = np.concatenate(
            [self._sums[_EVEN, :, None], rates.units[:, None, None] * np.eye(arms)], axis=1
        )
        gains, covariance = rates.rewards(counts[0, :, None] - others, np.arange(len(others)))
        return np.array([gains, np.sqrt(np.abs(covariance.diagonal()))])

    def _bank(self, policy: SegmentedTS, part: float) -> None:
        # The model errs the same way from one batch to the next, so its sds add, and not its variances.
        self._banked = self._banked + part * self._unbanked_gains(policy)
        self._sums = self._sums.copy()
        self._sums[_UNBANKED.start : _EVEN + 1] *= 1 - part


def _over(tally: Tally, exposures: float) -> Tally:
    """The same conversions and rewards, from another number of exposures."""
    whole = max(1, tally.conversions, round(exposures))
    zeros_removed = tally.total**2 * (1 / whole - 1 / tally.exposures)
    return Tally(whole, tally.conversions, tally.total, max(0.0, tally.squared_deviations - zeros_removed))
