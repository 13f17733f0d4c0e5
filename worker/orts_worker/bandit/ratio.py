"""Policies that remember contrasts alone and give every batch a level of its own."""

from abc import abstractmethod
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from orts_worker.bandit import auto_decay
from orts_worker.bandit.fit import fit
from orts_worker.bandit.gaussian import Gaussians, balanced, invert_about
from orts_worker.bandit.inputs import Array, Batch, Decay
from orts_worker.bandit.laplace import DEFAULT_PRIOR, Cells, LaplacePolicy, Prior
from orts_worker.bandit.likelihoods import Likelihood
from orts_worker.bandit.packing import pack, unpack
from orts_worker.bandit.policy import SkipReason


class RatioPolicy(LaplacePolicy):
    def __init__(self, decay: Decay = 0.0, prior: Prior = DEFAULT_PRIOR) -> None:
        self._weights: Array = np.ones(1)
        # Arms share a number once batches have compared them, directly or through other arms.
        self._groups: dict[str, int] = {}
        self._blend: tuple[Gaussians, int, tuple[Array, Array]] | None = None
        super().__init__(decay, prior)

    @property
    def inferred_drift(self) -> float | None:
        if self._decay != "auto" or not self._groups:
            return None
        return float(self._weights @ auto_decay.DRIFTS)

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
        total, size = np.add.reduce, len(mean)
        covariance = covariance - total(covariance) / size
        return mean - total(mean) / size, covariance - total(covariance, axis=1, keepdims=True) / size

    def update_all(self, batches: Sequence[Batch], runs: int | None = None) -> list[bool]:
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
    def _read(self, batch: Batch) -> Cells | SkipReason: ...

    @abstractmethod
    def _likelihood(self, table: Array, importance: Array | float) -> Likelihood:
        """From cells laid out as a table. `importance` is what decay leaves of each batch."""

    def _learn(self, batch: Batch) -> SkipReason | None:
        cells = self._read(batch)
        if isinstance(cells, str):
            return cells
        self._absorb([cells])
        return None

    def _absorb(self, run: Sequence[Cells]) -> None:
        table = self._lay_out(run)
        if self._decay == "auto":
            likelihood = self._likelihood(table, 1.0)
            prior, weights = auto_decay.drifted(self._beliefs, self._weights, len(run))
            fitted = fit(prior, 0.0, likelihood, fresh_levels=True)
            self._weights = auto_decay.reweighted(weights, prior, fitted, likelihood)
        else:
            kept = 1 - self._decay
            likelihood = self._likelihood(table, kept ** np.arange(len(run), dtype=np.float64)[::-1, None])
            fitted = fit(*self._decayed(1 - kept ** len(run)), likelihood, fresh_levels=True)
        self._beliefs = fitted.posterior
        for cells in run:
            self._link(cells)

    def _link(self, arms: Collection[str]) -> None:
        met = {self._groups.get(arm) for arm in arms}
        if len(arms) > 1 and (len(met) > 1 or None in met):
            merged = max(self._groups.values(), default=0) + 1
            members = [*arms, *(arm for arm, group in self._groups.items() if group in met)]
            self._groups = self._groups | dict.fromkeys(members, merged)

    def _peers(self, arm: str) -> list[str]:
        group = self._groups.get(arm, -1)
        return [other for other in self._index if self._groups.get(other) == group]

    def _moments(self, arms: Sequence[str]) -> tuple[Array, Array]:
        places = self._places(arms)
        mean, covariance = self._blended(self._beliefs.best_known(places))
        return mean[0].take(places), covariance[0].take(places, axis=0).take(places, axis=1)

    def _blended(self, ground: int) -> tuple[Array, Array]:
        # A decision asks several times, and with many arms the inversion is much of its cost.
        if self._blend is None or self._blend[0] is not self._beliefs or self._blend[1] != ground:
            moments = self._beliefs.mean, invert_about(self._beliefs.precision, ground)
            if len(self._weights) > 1:
                moments = auto_decay.blend(*moments, self._weights[None], ground)
            self._blend = self._beliefs, ground, moments
        return self._blend[2]

    def _set_decay(self, decay: Decay) -> None:
        if decay == "auto":
            self._decay = decay
        else:
            super()._set_decay(decay)
        weights = auto_decay.PRIOR_WEIGHTS if decay == "auto" else np.ones(1)
        if len(weights) == len(self._weights):
            return
        mean, precision = self._beliefs
        if len(self._weights) > 1 and self._index:
            ground = self._beliefs.best_known(self._index.values())
            mean, precision = auto_decay.from_covariance(*self._blended(ground), ground)
        self._beliefs = Gaussians(mean[:1].repeat(len(weights), 0), precision[:1].repeat(len(weights), 0))
        self._weights = weights

    def _forget(self, arm: str) -> None:
        self._beliefs = self._beliefs.without(self._index[arm])
        if self._beliefs.size:
            balanced(self._beliefs.precision)
        self._groups = {other: group for other, group in self._groups.items() if other != arm}

    def _save(self) -> dict[str, Any]:
        groups = [self._groups.get(arm) for arm in self._index]
        return super()._save() | {"weights": pack(self._weights), "groups": groups}

    def _load(self, state: Mapping[str, Any]) -> None:
        super()._load(state)
        self._weights = unpack(state["weights"], len(self._weights))
        groups = zip(self._index, state["groups"], strict=True)
        self._groups = {arm: int(group) for arm, group in groups if group is not None}
