"""Discounted Thompson sampling on real-valued rewards."""

import json
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from orts_worker.bandit.independent import best_of_normals
from orts_worker.bandit.inputs import Array, BatchInput, check_arms, read_rewards
from orts_worker.bandit.packing import pack, unpack
from orts_worker.bandit.policy import Policy, SkipReason, index_of

# The rows of the table, which has a column for each arm.
COUNT, EFFECTIVE, MEAN, DEVIATIONS = range(4)
# A spread this small next to the rewards themselves is rounding, not variance.
ROUNDING = 1e-13


class ArmStatistics(NamedTuple):
    """What is known of one arm's rewards.

    `n` counts every reward, `effective_n` discounts them, and `sd` is that of the belief about `mean`.
    """

    n: int
    effective_n: float
    mean: float | None
    sd: float | None


class DiscountedTS(Policy):
    """Thompson sampling on real-valued rewards that forgets old ones.

    Every step discounts every arm, so a neglected arm grows uncertain and is tried again.

    Its effects are mean rewards. `variance` is that of one reward; left out, it is pooled over the arms.
    """

    kind = "discounted-ts"

    def __init__(
        self, arms: Sequence[str] = (), discount: float = 0.99, variance: float | None = None
    ) -> None:
        if len(arms):
            check_arms(arms)
        self.discount = discount
        self._set_variance(variance)
        self._index = index_of(arms)
        self._table: Array = np.zeros((4, len(arms)))

    @property
    def discount(self) -> float:
        return self._discount

    @discount.setter
    def discount(self, discount: float) -> None:
        if not 0 < discount <= 1:
            raise ValueError(f"discount must be above 0 and at most 1, not {discount}")
        self.decay = min(1 - discount, math.nextafter(1, 0))
        self._discount = float(discount)

    @property
    def half_life(self) -> float:
        """The steps after which a reward counts half."""
        return math.inf if self._discount == 1 else math.log(0.5) / math.log(self._discount)

    def select(self, rng: np.random.Generator | None = None) -> str:
        """Draw one arm, with the chances that `allocate` gives as shares."""
        if not self._index:
            raise ValueError("there are no arms to select from")
        rng = np.random.default_rng(rng)
        ranked = self.compared(self.arms)
        arm = self.arms[rng.integers(len(self._index))]
        return ranked[rng.normal(*self._normals(ranked)).argmax()] if arm in ranked else arm

    def statistics(self) -> dict[str, ArmStatistics]:
        rows = zip(self._index, self._table.T.tolist(), self._normals(self.arms)[1].tolist(), strict=True)
        return {
            arm: ArmStatistics(int(n), effective, mean if n else None, sd if n and sd else None)
            for arm, (n, effective, mean, _), sd in rows
        }

    def reset(self, arm: str | None = None) -> None:
        """Forget the rewards of one arm, or of all. The arms stay."""
        if arm is not None and arm not in self._index:
            raise ValueError(f"there is no arm {arm!r}")
        self._table = self._table.copy()
        self._table[:, slice(None) if arm is None else self._index[arm]] = 0

    def save(self, path: str | Path) -> None:
        """Write the state as JSON. A crash midway leaves the old file whole."""
        draft = Path(f"{path}.partial")
        draft.write_text(json.dumps(self.state()))
        draft.replace(path)

    @classmethod
    def load(cls, path: str | Path) -> Self:
        return cls.from_state(json.loads(Path(path).read_text()))

    def compared(self, arms: Sequence[str]) -> list[str]:
        counts = self._table[COUNT]
        return (
            [arm for arm in super().compared(arms) if counts[self._index[arm]]] if self._reward_sd() else []
        )

    def _set_decay(self, decay: Any) -> None:
        super()._set_decay(decay)
        self._discount = 1 - float(decay)

    def _set_variance(self, variance: float | None) -> None:
        if variance is not None and not 0 < variance < math.inf:
            raise ValueError(f"variance must be positive and finite, not {variance}")
        self._variance = None if variance is None else float(variance)

    def _learn(self, batch: BatchInput) -> SkipReason | None:
        tallies = read_rewards(batch)
        if not tallies:
            return "no_exposures"
        self._index = self._index_with(tallies)
        table = np.zeros((4, len(self._index)))
        table[:, : self._table.shape[1]] = self._table
        table[[EFFECTIVE, DEVIATIONS]] *= self._discount
        places = self._places(tallies)
        n, _, total, deviations = np.array(list(tallies.values()), dtype=float).T
        count, effective, mean, old_deviations = table[:, places]
        gap, weight = total / n - mean, n / (effective + n)
        deviations += old_deviations + gap**2 * effective * weight
        table[:, places] = count + n, effective + n, mean + gap * weight, deviations
        self._table = table
        return None

    def _reward_sd(self) -> float:
        """Pooled within arms; between them too while no arm's own rewards have varied. 0 until any differ."""
        if self._variance is not None:
            return math.sqrt(self._variance)
        _, effective, mean, deviations = self._table[:, self._table[COUNT] > 0]
        if not len(mean):
            return 0.0
        freedom = np.maximum(effective - 1, effective / 2).sum()
        within = math.sqrt(deviations.sum() / freedom) if freedom else 0.0
        noise = ROUNDING * np.abs(mean).max()
        return next((sd for sd in (within, float(mean.std())) if sd > noise), 0.0)

    def _normals(self, arms: Sequence[str]) -> tuple[Array, Array]:
        _, effective, mean, _ = self._table[:, self._places(arms)]
        return mean, self._reward_sd() / np.sqrt(np.maximum(effective, 1))

    def moments(self, arms: Sequence[str]) -> tuple[Array, Array]:
        mean, sd = self._normals(arms)
        return mean, np.diag(sd**2)

    def _integrate(self, arms: Sequence[str], sign: int) -> tuple[list[float], list[float]]:
        mean, sd = self._normals(arms)
        p_best, loss = best_of_normals(sign * mean, sd)
        return p_best.tolist(), loss.tolist()

    def _forget(self, arm: str) -> None:
        self._table = np.delete(self._table, self._index[arm], axis=1)

    def _save(self) -> dict[str, Any]:
        return {"discount": self._discount, "variance": self._variance, "table": pack(self._table)}

    def _load(self, state: Mapping[str, Any]) -> None:
        self.discount = state["discount"]
        # Either is 1 less the other only to rounding.
        self._decay = float(state["decay"])
        self._set_variance(state["variance"])
        self._table = unpack(state["table"], 4, len(self._index))
