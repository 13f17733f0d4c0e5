"""Allocations as the flag documents of flagd and GrowthBook. A flag is an experiment and its value an arm."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any
from urllib.parse import quote

import msgspec

from orts_worker.messages.outputs import Allocation

# flagd takes integers whose sum fits 31 bits. GrowthBook's hash version 2 has this many buckets.
_FLAGD_TOTAL = 1_000_000
_GROWTHBOOK_BUCKETS = 10_000

_ESCAPED_BY_GO = re.compile(r'[&<>"\\]')
# Only a number that is written back the same way: "007" and "1.10" are text.
_NUMBER = re.compile(r"0|-?[1-9][0-9]{0,14}|-?(0|[1-9][0-9]{0,8})\.[0-9]{0,5}[1-9]")

Document = dict[str, Any]


class FlagdFlags:
    """Writes the body that flagd expects from an HTTP source. It lives as long as its endpoint."""

    def __init__(self) -> None:
        self._flags = _FlagCache(_flagd_flag)

    def encode(self, allocations: Iterable[Allocation]) -> bytes:
        flags = {
            allocation.experiment: flag | {"metadata": {"version": allocation.version}}
            for allocation, flag in self._flags.of(allocations)
        }
        return msgspec.json.encode({"flags": flags})


class GrowthBookFeatures:
    """Writes the body that a GrowthBook SDK expects. It lives as long as its endpoint."""

    def __init__(self) -> None:
        self._flags = _FlagCache(_growthbook_feature)

    def encode(self, allocations: Iterable[Allocation]) -> bytes:
        features = {allocation.experiment: flag for allocation, flag in self._flags.of(allocations)}
        return msgspec.json.encode({"features": features})


class _FlagCache:
    """Keeps each flag, with its fields encoded, until its shares move. Most allocations only bring counts."""

    def __init__(self, flag_of: Callable[[Allocation], Document]) -> None:
        self._flag_of = flag_of
        self._kept: dict[str, tuple[Allocation, Document]] = {}

    def of(self, allocations: Iterable[Allocation]) -> Iterable[tuple[Allocation, Document]]:
        self._kept = {each.experiment: (each, self._flag(each)) for each in allocations}
        return self._kept.values()

    def _flag(self, allocation: Allocation) -> Document:
        if (kept := self._kept.get(allocation.experiment)) and _routing(kept[0]) == _routing(allocation):
            return kept[1]
        flag = self._flag_of(allocation)
        return {name: msgspec.Raw(msgspec.json.encode(value)) for name, value in flag.items()}


def _routing(allocation: Allocation) -> object:
    """All that a flag rests on."""
    return list(allocation.arms), allocation.reference, allocation.shares, allocation.segments


def _flagd_flag(allocation: Allocation) -> Document:
    shares = _ordered_shares(allocation)
    keys = _variant_keys(shares)

    def split(row: Mapping[str, float]) -> Document:
        weights = _apportion({arm: row.get(arm, 0.0) for arm in shares}, _FLAGD_TOTAL)
        return {"fractional": [[keys[arm], weight] for arm, weight in weights.items()]}

    first_arm = {"var": "first_arm"}
    served = [arm for arm, share in shares.items() if share]
    branches: list[object] = [{"in": [first_arm, [keys[arm] for arm in served]]}, first_arm]
    for arm in served:
        if keys[arm] != arm:
            branches += [{"===": [first_arm, arm]}, keys[arm]]
    for row in allocation.segments:
        branches += [{"and": [_equals(name, value) for name, value in row.when.items()]}, split(row.shares)]
    return {
        "state": "ENABLED",
        "variants": {key: arm for arm, key in keys.items()},
        "defaultVariant": keys[_default_arm(allocation, shares)],
        "targeting": {"if": [*branches, split(shares)]},
    }


def _equals(attribute: str, value: str) -> Document:
    # The Go evaluator's `in` would take any text for the number 0.
    tests = [{"===": [{"var": [attribute, ""]}, spelling]} for spelling in _spellings(value)]
    return {"or": tests} if len(tests) > 1 else tests[0]


def _variant_keys(arms: Collection[str]) -> dict[str, str]:
    """flagd's Go evaluator looks a variant up by its JSON text, so no key may hold what Go escapes."""
    keys, taken = {}, set(arms)
    for arm in arms:
        key = _ESCAPED_BY_GO.sub(lambda found: quote(found[0]), arm)
        while key != arm and key in taken:
            key += "_"
        keys[arm] = key
        taken.add(key)
    return keys


def _growthbook_feature(allocation: Allocation) -> Document:
    shares = _ordered_shares(allocation)
    # A sticky bucket finds its variation by key whatever the weight, so an arm at 0 must have none.
    meta = [{"key": arm, "name": arm} if share else {"name": arm} for arm, share in shares.items()]

    def split(row: Mapping[str, float]) -> Document:
        buckets = _apportion({arm: row.get(arm, 0.0) for arm in shares}, _GROWTHBOOK_BUCKETS)
        return {
            "key": allocation.experiment,
            "seed": allocation.experiment,
            "hashAttribute": "id",
            "hashVersion": 2,
            "coverage": 1,
            "variations": list(shares),
            "weights": [count / _GROWTHBOOK_BUCKETS for count in buckets.values()],
            "meta": meta,
        }

    rules = [split(row.shares) | {"condition": _condition(row.when)} for row in allocation.segments]
    return {"defaultValue": _default_arm(allocation, shares), "rules": [*rules, split(shares)]}


def _condition(when: Mapping[str, str]) -> Document:
    return {name: {"$in": _spellings(value)} for name, value in when.items()}


def _spellings(value: str) -> list[object]:
    """What an application may hand its SDK for an attribute that we count as this text."""
    if not value:
        return ["", None]
    if value in ("true", "false"):
        return [value, value == "true"]
    if _NUMBER.fullmatch(value):
        return [value, float(value) if "." in value else int(value)]
    return [value]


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
