import json
import math
from collections import Counter
from datetime import UTC, datetime

import pytest
from growthbook import GrowthBook, InMemoryStickyBucketService
from growthbook.core import chooseVariation, getBucketRanges
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace
from openfeature.contrib.tools.flagd.core import FlagdCore
from openfeature.evaluation_context import EvaluationContext

from orts_worker.messages.flags import FlagdFlags, GrowthBookFeatures
from orts_worker.messages.outputs import Allocation, ArmFigures
from orts_worker.messages.segments import SegmentShares
from tests.test_doc_examples import ROOT, fences

UNITS = [f"u-{n}" for n in range(4000)]


def allocation(shares, arms=None):
    figures = {arm: ArmFigures() for arm in arms or shares}
    time = datetime(2027, 1, 4, tzinfo=UTC)
    return Allocation(
        experiment="e", version=7, time=time, shares=shares, arms=figures, reference=next(iter(figures))
    )


def flagd_flags(allocations):
    return json.loads(FlagdFlags().encode(allocations))


def growthbook_features(allocations):
    return json.loads(GrowthBookFeatures().encode(allocations))


def flagd(published):
    core = FlagdCore()
    core.set_flags(json.dumps(flagd_flags([published])))
    return lambda unit, **more: core.resolve_string_value("e", "?", EvaluationContext(unit, more)).value


def growthbook(published, **options):
    features = growthbook_features([published])["features"]
    return lambda unit, **more: GrowthBook(
        attributes={"id": unit, **more}, features=features, **options
    ).get_feature_value("e", "?")


@pytest.mark.parametrize("document", [FlagdFlags, GrowthBookFeatures])
def test_a_document_that_is_kept_follows_every_change(document):
    first = allocation({"a": 0.5, "b": 0.5})
    changes = [
        {"version": 8},
        {"shares": {"a": 0.25, "b": 0.75}},
        {"reference": "b"},
        {"arms": dict(reversed(first.arms.items()))},
        {"segments": [SegmentShares({"device": "mobile"}, {"a": 0.1, "b": 0.9})]},
        {"experiment": "other"},
    ]
    kept = document()
    for changed in (replace(first, **change) for change in changes):
        for allocations in [first], [changed]:
            assert kept.encode(allocations) == document().encode(allocations)


vendors = pytest.mark.parametrize("vendor", [flagd, growthbook])


@vendors
def test_the_vendor_splits_as_the_shares_say(vendor):
    shares = {"007": 0.1063, "zero": 0.0, "on": 0.8526, 'é "x"': 0.0411}
    counts = Counter(map(vendor(allocation(shares, ["disabled", *shares])), UNITS))
    assert {arm: count / len(UNITS) for arm, count in counts.items()} == pytest.approx(
        {arm: share for arm, share in shares.items() if share}, abs=0.015
    )


@vendors
@pytest.mark.parametrize("shares", [{"b": 1.0}, {"a": 0.0, "b": 1.0}])
def test_a_lone_arm_gets_everyone_even_those_with_no_id(vendor, shares):
    assert set(map(vendor(allocation(shares)), [None, *UNITS[:200]])) == {"b"}


@vendors
def test_a_unit_with_no_id_gets_the_reference(vendor):
    assert vendor(allocation({"a": 0.1, "b": 0.9}))(None) == "a"


@vendors
def test_the_order_of_the_shares_moves_nobody(vendor):
    one = vendor(allocation({"b": 0.3, "a": 0.7}, "ba"))
    other = vendor(allocation({"a": 0.7, "b": 0.3}, "ba"))
    assert all(one(unit) == other(unit) for unit in UNITS[:200])


def segmented():
    """Each row gives everyone one arm, so the arm says which row was met."""
    rows = {
        "both": {"device": "mobile", "country": "DE"},
        "no device": {"device": "", "country": "DE"},
        "typed": {"member": "true", "tier": "3"},
        "padded": {"tier": "03"},
        "R&D": {"device": "R&D <1>"},
        "mobile": {"device": "mobile"},
    }
    published = allocation({"overall": 1.0}, ["overall", *rows])
    published.segments = [SegmentShares(when, {arm: 1.0}) for arm, when in rows.items()]
    return published


ROUTED = [
    ({"device": "mobile", "country": "DE"}, "both"),
    ({"device": "mobile", "country": "BR"}, "mobile"),
    ({"device": "mobile"}, "mobile"),
    ({"device": "mob", "country": "DE"}, "overall"),
    ({"country": "DE"}, "no device"),
    ({"device": None, "country": "DE"}, "no device"),
    ({"device": "", "country": "DE"}, "no device"),
    ({"member": True, "tier": 3}, "typed"),
    ({"member": "true", "tier": "3"}, "typed"),
    ({"member": False, "tier": 3}, "overall"),
    ({"device": 0, "country": "DE"}, "overall"),
    ({"tier": "03"}, "padded"),
    ({"device": "R&D <1>"}, "R&D"),
    ({}, "overall"),
]


@vendors
def test_a_unit_gets_the_shares_of_the_first_segment_that_it_meets(vendor):
    arm_of = vendor(segmented())
    assert [arm_of("u", **attributes) for attributes, _ in ROUTED] == [arm for _, arm in ROUTED]


def test_a_growthbook_sticky_bucket_holds_when_its_unit_changes_segment():
    published = allocation({"a": 0.5, "b": 0.5})
    published.segments = [
        SegmentShares({"device": "mobile"}, {"a": 1 - 1e-9, "b": 1e-9}),
        SegmentShares({"device": "tv"}, {"a": 1e-9, "b": 1 - 1e-9}),
    ]
    arm_of = growthbook(published, sticky_bucket_service=InMemoryStickyBucketService())
    assert [arm_of("u", device="mobile"), arm_of("u", device="tv"), arm_of("v", device="tv")] == list("aab")


def test_flagd_keeps_a_first_arm_unless_it_has_no_share():
    arm_of = flagd(allocation({"a": 1e-9, "b": 1.0}, "abc"))
    assert [arm_of("u", first_arm=arm) for arm in ("a", "c", "unknown")] == ["a", "b", "b"]


def test_a_growthbook_sticky_bucket_holds_unless_its_arm_has_no_share():
    store = InMemoryStickyBucketService()
    steps = [{"a": 1.0, "b": 0.0}, {"a": 1e-9, "b": 1.0}, {"b": 1.0}]
    seen = [growthbook(allocation(shares, "ab"), sticky_bucket_service=store)("u") for shares in steps]
    assert seen == ["a", "a", "b"]


@given(st.lists(st.just(0.0) | st.floats(1e-12, 1), min_size=1, max_size=8).filter(any), st.integers(1, 125))
def test_rounding_keeps_the_total_and_the_zeros(weights, copies):
    shares = {f"arm{n}": weight / copies / sum(weights) for n, weight in enumerate(weights * copies)}
    published = allocation(shares)
    [rule] = growthbook_features([published])["features"]["e"]["rules"]
    whole = [
        weight for _, weight in flagd_flags([published])["flags"]["e"]["targeting"]["if"][2]["fractional"]
    ]
    assert math.isclose(sum(rule["weights"]), 1, abs_tol=1e-12)
    assert sum(whole) == 1_000_000
    for share, rounded, integer in zip(shares.values(), rule["weights"], whole, strict=True):
        assert abs(rounded - share) < 1e-4
        assert abs(integer - share * 1e6) < 1
        assert share or rounded == integer == 0


def test_growthbook_serves_each_of_a_thousand_arms_at_the_default_floor():
    shares = {f"arm{n}": 0.0002 for n in range(999)} | {"best": 0.8002}
    [rule] = growthbook_features([allocation(shares)])["features"]["e"]["rules"]
    ranges = getBucketRanges(1000, rule["coverage"], rule["weights"])
    buckets = Counter(chooseVariation(bucket / 10_000, ranges) for bucket in [*range(2000), 9999])
    assert set(buckets) == set(range(1000))
    assert max(buckets[index] for index in range(999)) <= 3


def from_the_manual(function):
    [source] = [f.content for f in fences(ROOT / "docs/allocations.md", "python") if function in f.content]
    defined = {}
    exec(source, defined)
    return defined[function]


def test_the_manual_steers_an_existing_flagd_flag_and_keeps_its_other_rules():
    flag = {
        "state": "ENABLED",
        "variants": {"green": "#0a0", "control": "#888"},
        "defaultVariant": "green",
        "targeting": {"if": [{"var": "staff"}, "green", {"fractional": [["green", 100], ["control", 0]]}]},
    }
    from_the_manual("steer_flag")(flag, "e", flagd_flags([allocation({"control": 1.0, "green": 0.0})]))
    core = FlagdCore()
    core.set_flags(json.dumps({"flags": {"e": flag}}))
    contexts = [EvaluationContext("u-17", {"staff": staff}) for staff in (False, True)]
    assert [core.resolve_string_value("e", "?", context).value for context in contexts] == ["#888", "#0a0"]


def test_the_manual_steers_an_existing_growthbook_rule_whatever_its_order():
    rule = {"hashVersion": 2, "variations": ["#0a0", "#888"], "meta": [{"key": "1"}, {"key": "0"}]}
    body = growthbook_features([allocation({"control": 1.0, "green": 0.0})])
    from_the_manual("steer_rule")(rule, "e", body, {"0": "control", "1": "green"})
    sdk = GrowthBook(attributes={"id": "u-17"}, features={"e": {"rules": [rule]}})
    assert sdk.get_feature_value("e", "?") == "#888"
