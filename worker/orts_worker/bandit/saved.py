"""Reading a saved policy back."""

from collections.abc import Mapping
from typing import Any

from orts_worker.bandit.beta import BetaTS
from orts_worker.bandit.discounted import DiscountedTS
from orts_worker.bandit.full import FullTS
from orts_worker.bandit.odds_ratio import OddsRatioTS
from orts_worker.bandit.policy import Policy
from orts_worker.bandit.value_ratio import ValueRatioTS

POLICIES: tuple[type[Policy], ...] = (OddsRatioTS, ValueRatioTS, FullTS, BetaTS, DiscountedTS)


def restore(state: Mapping[str, Any]) -> Policy:
    """The policy whose `state()` this is."""
    kind = state.get("policy") if isinstance(state, Mapping) else None
    for policy in POLICIES:
        if policy.kind == kind:
            return policy.from_state(state)
    raise ValueError(f"this is not a saved policy: its kind is {kind!r}")
