"""From the chance that each arm is best to its share of traffic."""

import math
from collections.abc import Collection
from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Ranking:
    """Every arm that was asked about. One that cannot be ranked yet has None for both figures."""

    p_best: dict[str, float | None]
    expected_loss: dict[str, float | None]
    leader: str | None

    def allocate(
        self, aggressiveness: float = 1.0, floor: float = 0.0, held: Collection[str] = ()
    ) -> "Allocation":
        """Unranked and `held` arms get the uniform share, and the others split the rest."""
        count = len(self.p_best)
        if not 0 <= aggressiveness < math.inf:
            raise ValueError(f"aggressiveness must be a finite number from 0 up, not {aggressiveness}")
        if not 0 <= floor * count <= 1 + 1e-12:
            raise ValueError(f"the floor for {count} arms must be from 0 to 1/{count}, not {floor}")
        shares = dict.fromkeys(self.p_best, 1 / count)
        held = set(held)
        chances = {arm: p for arm, p in self.p_best.items() if p is not None and arm not in held}
        # Powers of ratios to the largest chance cannot all underflow.
        if aggressiveness and (top := max(chances.values(), default=0.0)):
            weights = {arm: (p / top) ** aggressiveness for arm, p in chances.items()}
            shares.update(_split(len(weights) / count, weights, floor))
        return Allocation(self.p_best, self.expected_loss, self.leader, shares)


@dataclass(frozen=True, slots=True)
class Allocation(Ranking):
    """A ranking and its shares, which sum to 1."""

    shares: dict[str, float]


def ramped(aggressiveness: float, batches: int, ramp: int) -> float:
    """The aggressiveness after `batches` batches, rising evenly from 0 over the first `ramp`."""
    if batches < 0 or ramp < 0:
        raise ValueError(f"batches and ramp cannot be negative, but are {batches} and {ramp}")
    return aggressiveness if batches >= ramp else aggressiveness * batches / ramp


def _split(traffic: float, weights: dict[str, float], floor: float) -> dict[str, float]:
    """Split traffic in proportion to the weights, except that nobody gets less than the floor."""
    rising = sorted(weights.values())
    rest = math.fsum(rising)
    for weight in rising[:-1]:
        if weight * traffic >= floor * rest:
            break
        traffic -= floor
        rest -= weight
    return {arm: min(1.0, max(floor, weight * traffic / rest)) for arm, weight in weights.items()}
