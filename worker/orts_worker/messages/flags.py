"""Allocations as the flag documents of flagd and GrowthBook. A flag is an experiment and its value an arm."""

from collections.abc import Iterable
from typing import Any

from orts_worker.messages.outputs import Allocation

# flagd takes integers whose sum fits 31 bits. GrowthBook's hash version 2 has this many buckets.
_FLAGD_TOTAL = 1_000_000
_GROWTHBOOK_BUCKETS = 10_000

Document = dict[str, Any]


def flagd_flags(allocations: Iterable[Allocation]) -> Document:
    return {"flags": {allocation.experiment: _flagd_flag(allocation) for allocation in allocations}}


def growthbook_features(allocations: Iterable[Allocation]) -> Document:
    """The body that a GrowthBook SDK expects from its features endpoint."""
    return {
        "features": {allocation.experiment: _growthbook_feature(allocation) for allocation in allocations}
    }


def _flagd_flag(allocation: Allocation) -> Document:
    shares = _ordered_shares(allocation)
    weights = _apportion(shares, _FLAGD_TOTAL)
    first_arm = {"var": "first_arm"}
    still_served = {"in": [first_arm, [arm for arm, share in shares.items() if share]]}
    split = {"fractional": [[arm, weight] for arm, weight in weights.items()]}
    return {
        "state": "ENABLED",
        "variants": {arm: arm for arm in shares},
        "defaultVariant": _default_arm(allocation, shares),
        "targeting": {"if": [still_served, first_arm, split]},
        "metadata": {"version": allocation.version},
    }


def _growthbook_feature(allocation: Allocation) -> Document:
    shares = _ordered_shares(allocation)
    buckets = _apportion(shares, _GROWTHBOOK_BUCKETS)
    rule = {
        "key": allocation.experiment,
        "seed": allocation.experiment,
        "hashAttribute": "id",
        "hashVersion": 2,
        "coverage": 1,
        "variations": list(shares),
        "weights": [count / _GROWTHBOOK_BUCKETS for count in buckets.values()],
        # A sticky bucket finds its variation by key whatever the weight, so an arm at 0 must have none.
        "meta": [{"key": arm, "name": arm} if share else {"name": arm} for arm, share in shares.items()],
    }
    return {"defaultValue": _default_arm(allocation, shares), "rules": [rule]}


def _ordered_shares(allocation: Allocation) -> dict[str, float]:
    """Both vendors lay the arms along a line, so an arm keeps its place even when it has no share."""
    arms = [*allocation.arms, *sorted(allocation.shares.keys() - allocation.arms.keys())]
    return {arm: allocation.shares.get(arm, 0.0) for arm in arms}


def _default_arm(allocation: Allocation, shares: dict[str, float]) -> str:
    """What a unit with no id gets: the reference, unless that is out of service."""
    if allocation.reference and shares.get(allocation.reference):
        return allocation.reference
    return max(shares, key=shares.__getitem__)


def _apportion(shares: dict[str, float], total: int) -> dict[str, int]:
    """Whole numbers that sum to `total`, each less than 1 from its due: the largest remainders round up."""
    scale = total / sum(shares.values())
    parts = {arm: int(share * scale) for arm, share in shares.items()}
    by_remainder = sorted(shares, key=lambda arm: parts[arm] - shares[arm] * scale)
    for arm in by_remainder[: total - sum(parts.values())]:
        parts[arm] += 1
    return parts
