"""Policies that remember contrasts alone and give every batch a level of its own."""

from abc import abstractmethod
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from itertools import pairwise
from typing import Any, Self

import numpy as np

from orts_worker.bandit.auto_decay import REGIMES, Bank, Evidence, bank_scales
from orts_worker.bandit.best import best_of_correlated
from orts_worker.bandit.fit import Fit, Likelihood, fit
from orts_worker.bandit.gaussian import Gaussian, balanced, centring, filled, invert_about
from orts_worker.bandit.inputs import Array, BatchInput, Decay
from orts_worker.bandit.laplace import DEFAULT_PRIOR, ArmData, LaplacePolicy, Prior
from orts_worker.bandit.packing import pack, pack_symmetric, unpack, unpack_symmetric
from orts_worker.bandit.policy import SkipReason
from orts_worker.bandit.shrinkage import scales_under

# Once a movement is this likely, the posterior that assumes none is given up for the bank's.
MOVED = 0.9
# Further than this from where it was taken, a Gaussian no longer stands for the likelihood.
_NEAR = 0.3


class RatioPolicy(LaplacePolicy):
    """A policy that learns only the contrasts between arms.

    It holds one posterior, which `contrasts` and `belief` read.

    Under `decay="auto"` a bank of beliefs runs beside it and ranks the arms. The posterior is that of no
    decay until the bank sees the effects move, and follows the bank while they do.
    """

    def __init__(self, decay: Decay = 0.0, prior: Prior = DEFAULT_PRIOR) -> None:
        self._bank: Bank | None = None
        # Arms share a number once batches have compared them, directly or through other arms.
        self._groups: dict[str, int] = {}
        self._inverse: tuple[Gaussian, int, Array] | None = None
        super().__init__(decay, prior)

    @property
    def inferred_drift(self) -> float | None:
        return self._bank.drift if self._bank and self._groups else None

    @property
    def moving(self) -> float:
        return self._bank.moving if self._bank else 0.0

    def settled(self) -> Self:
        if self._bank is None:
            return self
        twin = self.copy()
        twin.decay = 0.0
        return twin

    def compared(self, arms: Sequence[str]) -> list[str]:
        groups = [self._groups.get(arm) for arm in arms]
        if len(set(groups)) == 1:
            return [] if groups[0] is None else list(arms)
        sizes = Counter(group for group in groups if group is not None)
        # Of two groups of one size, the later.
        largest = max(sizes, key=lambda group: (sizes[group], group), default=-1)
        return [arm for arm, group in zip(arms, groups, strict=True) if group == largest]

    def belief(self, arms: Sequence[str]) -> tuple[Array, Array]:
        """The mean and covariance of these arms' effects, each less the average of them all."""
        mean, covariance = super().belief(arms)
        evenly = filled(len(mean), 1 / len(mean))
        covariance = covariance - evenly.dot(covariance)
        return mean - evenly.dot(mean), covariance - covariance.dot(evenly)[:, None]

    def update_all(self, batches: Sequence[BatchInput], runs: int | None = None) -> list[bool]:
        # Under the flat prior, whether a batch has a fit depends on the batches before it.
        if runs is None or self.prior == "flat":
            return super().update_all(batches)
        if runs < 1:
            raise ValueError(f"runs must be 1 or more, not {runs}")
        fitted = []
        for start, end in pairwise(number * len(batches) // runs for number in range(runs + 1)):
            read = list(map(self._read, batches[start:end]))
            fitted += [not isinstance(cells, str) for cells in read]
            if run := [cells for cells in read if not isinstance(cells, str)]:
                self._absorb(run)
        return fitted

    @abstractmethod
    def _read(self, batch: BatchInput) -> ArmData | SkipReason: ...

    @abstractmethod
    def _likelihood(self, table: Array, importance: Array | float) -> Likelihood:
        """From cells laid out as a table. `importance` is what decay leaves of each batch."""

    def _learn(self, batch: BatchInput) -> SkipReason | None:
        cells = self._read(batch)
        if isinstance(cells, str):
            return cells
        self._absorb([cells])
        return None

    def _absorb(self, run: Sequence[ArmData]) -> None:
        if self._bank:
            self._absorb_inferring(run, self._bank)
        else:
            kept, table = 1 - float(self._decay), self._lay_out(run)
            likelihood = self._likelihood(table, kept ** np.arange(len(run), dtype=np.float64)[::-1, None])
            fitted = fit(*self._decayed(1 - kept ** len(run)), likelihood, fresh_levels=True)
            self._posterior = fitted.posterior
        for cells in run:
            self._link(cells)

    def _absorb_inferring(self, run: Sequence[ArmData], bank: Bank) -> None:
        likelihood, size = self._likelihood(self._lay_out(run), 1.0), len(self._index)
        if newcomers := size - bank.mean.shape[1]:
            same_scales = bank.scales == bank_scales(scales_under(self.prior), size)
            bank = bank.joined(newcomers) if same_scales else self._new_bank()
        fitted = fit(self._posterior, 0.0, likelihood, fresh_levels=True)
        trust = self._trust(fitted)
        self._posterior, self._bank = fitted.posterior, bank.after(_evidence(fitted), trust)
        if self._bank.moving < MOVED:
            return
        at = fitted.posterior.mean
        if np.ptp(self._bank.blend()[0] - at) > _NEAR:
            loose = Gaussian(at, centring(size) / DEFAULT_PRIOR**2)
            fitted = fit(loose, 0.0, likelihood, fresh_levels=True)
            self._bank = bank.after(_evidence(fitted), trust)
        if self._bank.moving >= MOVED:
            self._posterior = Gaussian.of_contrasts(*self._bank.blend())

    def _trust(self, fitted: Fit) -> float:
        """How far these batches may be believed about whether the effects have moved."""
        return 1.0

    def _new_bank(self) -> Bank:
        moments = self.moments(self.arms) if self._index else (np.zeros(0), np.zeros((0, 0)))
        return Bank.around(*moments, scales_under(self.prior))

    def _link(self, arms: Collection[str]) -> None:
        met = set(map(self._groups.get, arms))
        if len(arms) > 1 and (len(met) > 1 or None in met):
            merged = max(self._groups.values(), default=0) + 1
            members = [*arms, *(arm for arm, group in self._groups.items() if group in met)]
            self._groups = self._groups | dict.fromkeys(members, merged)

    def _peers(self, arm: str) -> list[str]:
        group = self._groups.get(arm, -1)
        return [other for other in self._index if self._groups.get(other) == group]

    def moments(self, arms: Sequence[str]) -> tuple[Array, Array]:
        places = self._places(arms)
        ground = self._posterior.best_known(places)
        # A decision asks several times, and with many arms the inversion is much of its cost.
        if self._inverse is None or self._inverse[0] is not self._posterior or self._inverse[1] != ground:
            self._inverse = self._posterior, ground, invert_about(self._posterior.precision, ground)
        return _among(places, self._posterior.mean, self._inverse[2])

    def _integrate(self, arms: Sequence[str], sign: int) -> tuple[list[float], list[float]]:
        if self._bank is None:
            return super()._integrate(arms, sign)
        mean, covariance = _among(self._places(arms), *self._bank.blend())
        return best_of_correlated(sign * mean, covariance)

    def _set_decay(self, decay: Decay) -> None:
        if decay == "auto":
            self._decay, self._bank = decay, self._bank or self._new_bank()
        else:
            super()._set_decay(decay)
            self._bank = None

    def _forget(self, arm: str) -> None:
        self._posterior = self._posterior.without(self._index[arm])
        if self._posterior.size:
            balanced(self._posterior.precision)
        if self._bank:
            self._bank = self._bank.without(self._index[arm])
        self._groups = {other: group for other, group in self._groups.items() if other != arm}

    def _save(self) -> dict[str, Any]:
        state = super()._save() | {"groups": [self._groups.get(arm) for arm in self._index]}
        if bank := self._bank:
            state["bank"] = {
                "scales": list(bank.scales),
                "weights": pack(bank.weights),
                "mean": pack(bank.mean),
                "covariance": pack_symmetric(bank.covariance),
            }
        return state

    def _load(self, state: Mapping[str, Any]) -> None:
        if self._decay == "auto" and "bank" not in state:
            self._load_without_bank(state)
        else:
            super()._load(state)
        if saved := state.get("bank"):
            count, size = REGIMES * len(saved["scales"]), len(self._index)
            self._bank = Bank(
                tuple(map(float, saved["scales"])),
                unpack(saved["weights"], count),
                unpack(saved["mean"], count, size),
                unpack_symmetric(saved["covariance"], count, size),
            )
        groups = zip(self._index, state["groups"], strict=True)
        self._groups = {arm: int(group) for arm, group in groups if group is not None}

    def _load_without_bank(self, state: Mapping[str, Any]) -> None:
        """Version 0.1 saved `auto` as five weighted beliefs, whose blend becomes the posterior."""
        self._set_prior(state["prior"])
        if self._index:
            beliefs = self._read_beliefs(state, 5)
            ground = beliefs[0].best_known(range(len(self._index)))
            means = np.array([each.mean - each.mean[ground] for each in beliefs])
            covariances = np.array([invert_about(each.precision, ground) for each in beliefs])
            bank = Bank((), unpack(state["weights"], 5), means, covariances)
            self._posterior = Gaussian.of_contrasts(*bank.blend())
        self._bank = self._new_bank()


def _evidence(fitted: Fit) -> list[Evidence]:
    """A run of batches comes in two halves, so that a change within it can show."""
    (at, _), gradient, weights = fitted
    if half := len(weights) // 2:
        return [Evidence.of(at, gradient[part], weights[part]) for part in (slice(half), slice(half, None))]
    return [Evidence.of(at, gradient, weights)]


def _among(places: list[int], mean: Array, covariance: Array) -> tuple[Array, Array]:
    if places == list(range(len(mean))):
        return mean, covariance
    return mean.take(places), covariance.take(places, axis=0).take(places, axis=1)
