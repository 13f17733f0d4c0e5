"""What every policy can do."""

import math
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, ClassVar, Literal, Self, TypeAlias

from orts_worker.bandit.allocation import Ranking, Split
from orts_worker.bandit.inputs import Array, BatchInput, Decay, check_arms

SkipReason: TypeAlias = Literal[
    "no_exposures", "no_conversions", "all_conversions", "no_finite_fit", "no_variation"
]
STATE_FORMAT = 1


class Policy(ABC):
    """Learns from batches and ranks arms.

    A policy replaces its attributes and never changes them in place, so a copy can share them.
    """

    kind: ClassVar[str]
    last_skip: SkipReason | None = None
    _index: dict[str, int]
    _decay: Decay

    @property
    def arms(self) -> tuple[str, ...]:
        """The arms in memory, in the order they came."""
        return tuple(self._index)

    @property
    def decay(self) -> Decay:
        return self._decay

    @decay.setter
    def decay(self, decay: Decay) -> None:
        self._set_decay(decay)

    @property
    def inferred_drift(self) -> float | None:
        """The sd of an effect's movement per batch. Only `decay="auto"` infers one."""
        return None

    @property
    def moving(self) -> float:
        """The chance that the effects are drifting or have lately moved. Only `decay="auto"` infers one."""
        return 0.0

    def settled(self) -> Self:
        """This policy without the allowance that `auto` makes for a movement that has not shown yet."""
        return self

    def update(self, batch: BatchInput) -> bool:
        """Learn from one batch. False if it was skipped: `last_skip` says why, and nothing else changes."""
        self.last_skip = self._learn(batch)
        return self.last_skip is None

    def skip_reason(self, batch: BatchInput) -> SkipReason | None:
        """Why `update` would skip this batch, if it would."""
        return self.copy()._learn(batch)

    def update_all(self, batches: Sequence[BatchInput], runs: int | None = None) -> list[bool]:
        """`update` with each batch. With `runs`, a policy that can fits them jointly in that many steps."""
        return [self.update(batch) for batch in batches]

    def rank(self, arms: Sequence[str], lower: bool = False) -> Ranking:
        """Each arm's chance of being the best of those that can be compared, and its expected loss.

        With `lower`, the best arm is the one with the lowest effect.
        """
        check_arms(arms)
        p_best: dict[str, float | None] = dict.fromkeys(arms)
        losses = p_best.copy()
        # Sorted, so that the order of arms cannot change even the integration error.
        ranked = sorted(self.compared(arms))
        if len(ranked) < min(2, len(arms)):
            return Ranking(p_best, losses, None)
        chances, loss = self._integrate(ranked, -1 if lower else 1)
        p_best.update(zip(ranked, chances, strict=True))
        losses.update(zip(ranked, loss, strict=True))
        return Ranking(p_best, losses, ranked[chances.index(max(chances))])

    def allocate(
        self, arms: Sequence[str], aggressiveness: float = 1.0, floor: float = 0.0, held: Collection[str] = ()
    ) -> Split:
        """The shares of the live arms: `rank`, then `Ranking.allocate`."""
        return self.rank(arms).allocate(aggressiveness, floor, held)

    def compared(self, arms: Sequence[str]) -> list[str]:
        """The largest set of these arms that the data can rank against each other."""
        return [arm for arm in arms if arm in self._index]

    def contrasts(self, reference: str | None = None) -> dict[str, tuple[float, float]]:
        """The mean and sd of each effect less the reference's, for the arms compared with it.

        The reference defaults to the first arm in memory.
        """
        if reference is None:
            reference = next(iter(self._index), None)
        arms = [] if reference is None else self._peers(reference)
        if reference is None or reference not in arms:
            return {}
        mean, covariance = self.moments(arms)
        base, means, variances = arms.index(reference), mean.tolist(), covariance.diagonal().tolist()
        return {
            arm: (effect - means[base], math.sqrt(abs(variance - 2 * tie + variances[base])))
            for arm, effect, variance, tie in zip(
                arms, means, variances, covariance[base].tolist(), strict=True
            )
            if arm != reference
        }

    def belief(self, arms: Sequence[str]) -> tuple[Array, Array]:
        """The mean and covariance of the effects of arms in memory."""
        check_arms(arms)
        if unknown := [arm for arm in arms if arm not in self._index]:
            raise ValueError(f"the arm {unknown[0]!r} has not been observed")
        return self.moments(arms)

    @abstractmethod
    def moments(self, arms: Sequence[str]) -> tuple[Array, Array]:
        """The same, give or take a shift that is common to all. The arrays may be shared."""

    def drop(self, arm: str) -> None:
        """Forget an arm, and nothing about the others. If it comes back, it is new."""
        if arm in self._index:
            self._forget(arm)
            self._index = index_of(other for other in self._index if other != arm)

    def copy(self) -> Self:
        twin = object.__new__(type(self))
        twin.__dict__.update(self.__dict__)
        return twin

    def state(self) -> dict[str, Any]:
        """Everything learnt and every setting, as JSON's types. `restore` reads it back exactly."""
        common = {
            "format": STATE_FORMAT,
            "policy": self.kind,
            "arms": list(self._index),
            "decay": self._decay,
        }
        return common | self._save()

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> Self:
        """As `restore`, for a state that must be of this kind of policy."""
        try:
            if (state["policy"], state["format"]) != (cls.kind, STATE_FORMAT):
                raise ValueError(f"it is {state['policy']} in format {state['format']}")
            if state["arms"]:
                check_arms(state["arms"])
            policy = cls()
            policy.decay = state["decay"]
            policy._index = index_of(state["arms"])
            policy._load(state)
        except (KeyError, TypeError, ValueError) as error:
            cause = f"{error} is missing" if isinstance(error, KeyError) else error
            raise ValueError(
                f"cannot read the state as {cls.kind} in format {STATE_FORMAT}: {cause}"
            ) from None
        return policy

    def _set_decay(self, decay: Decay) -> None:
        if decay == "auto":
            raise ValueError(f'{self.kind} takes a fixed decay; only OR-TS can infer one with "auto"')
        if isinstance(decay, str) or not 0 <= decay < 1:
            raise ValueError(f"decay must be from 0 up to, but not, 1; it is {decay!r}")
        self._decay = float(decay)

    def _peers(self, arm: str) -> list[str]:
        """The arms that have a contrast with this one, itself included."""
        return self.compared(self.arms)

    def _places(self, arms: Iterable[str]) -> list[int]:
        return [self._index[arm] for arm in arms]

    def _index_with(self, arms: Iterable[str]) -> dict[str, int]:
        new = [arm for arm in arms if arm not in self._index]
        return index_of([*self._index, *new]) if new else self._index

    @abstractmethod
    def _learn(self, batch: BatchInput) -> SkipReason | None: ...

    @abstractmethod
    def _integrate(self, arms: Sequence[str], sign: int) -> tuple[list[float], list[float]]:
        """Each arm's chance of being best, and its expected loss, with the effects multiplied by `sign`."""

    @abstractmethod
    def _forget(self, arm: str) -> None: ...

    @abstractmethod
    def _save(self) -> dict[str, Any]: ...

    @abstractmethod
    def _load(self, state: Mapping[str, Any]) -> None:
        """The reverse of `_save`, on a new policy that already has its arms and its decay."""


def index_of(arms: Iterable[str]) -> dict[str, int]:
    return {arm: place for place, arm in enumerate(arms)}
