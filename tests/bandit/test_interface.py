"""What holds for every policy."""

import json
import math
import random
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from orts_worker.bandit import BetaTS, DiscountedTS, FullTS, OddsRatioTS, Tally, ValueRatioTS, restore
from tests.bandit.worlds import POLICIES, THREE_ARMS, assert_same_contrasts, conversions, names, taught

pytestmark = pytest.mark.filterwarnings("error")
every_policy = pytest.mark.parametrize("make", POLICIES.values(), ids=POLICIES)

counts = st.sampled_from([0, 1, 2, 10**12]) | st.integers(0, 12).flatmap(
    lambda power: st.integers(0, 10**power)
)
cells = st.tuples(counts, counts, st.booleans()).map(
    lambda c: (max(c[:2]), abs(c[0] - c[1]) if c[2] else min(c[:2]))
)
wild_batches = st.lists(st.dictionaries(st.sampled_from("ABCDEF"), cells), max_size=6)


def assert_sound(allocation, arms, floor):
    assert list(allocation.shares) == list(arms)
    assert math.fsum(allocation.shares.values()) == pytest.approx(1, abs=1e-12)
    assert all(floor <= share <= 1 for share in allocation.shares.values())
    assert all(0 <= loss < math.inf for loss in allocation.expected_loss.values() if loss is not None)


@every_policy
@settings(max_examples=40)
@given(wild_batches, st.integers(1, 6), st.sampled_from([0, 1e-9, 0.5, 1, 100, 1e15]), st.floats(0, 1))
def test_shares_are_sound_for_any_counts(make, batches, live, aggressiveness, floor):
    policy, arms = taught(make(), *batches), list("ABCDEF"[:live])
    assert_sound(policy.allocate(arms, aggressiveness, floor / live), arms, floor / live)
    assert all(math.isfinite(mean) and 0 < sd < math.inf for mean, sd in policy.contrasts().values())


@pytest.mark.parametrize("kind", [OddsRatioTS, ValueRatioTS])
@pytest.mark.parametrize("prior", [0.001, 1.4, 30, 1000])
def test_auto_stays_within_reach_of_the_most_extreme_counts(kind, prior):
    rng, arms = random.Random(0), list("ABCD")
    for _ in range(10):
        policy = kind("auto", prior)
        for _ in range(6):
            sizes = {arm: rng.choice([1, 50, 10**4, 10**9, 10**15]) for arm in arms}
            policy.update({arm: (n, rng.choice([0, 1, n * 3 // 5, n])) for arm, n in sizes.items()})
            allocation = policy.allocate(arms)
            assert_sound(allocation, arms, 0)
            assert all((loss or 0) < 10_000 for loss in allocation.expected_loss.values())


@pytest.mark.parametrize("name", ["or-ts", "value", "beta-ts", "discounted-ts"])
def test_a_thousand_arms_of_every_size(name):
    rng = np.random.default_rng(0)
    batch = conversions(rng, rng.normal(0, 0.1, 1000), 10 ** rng.integers(0, 13, 1000))
    assert_sound(taught(POLICIES[name](), batch).allocate(names(1000), 2, 0.0002), names(1000), 0.0002)


@every_policy
@pytest.mark.parametrize("count", [3, 6, 14])
def test_the_order_of_arms_changes_no_share(make, count):
    rng = np.random.default_rng(count)
    batches = [conversions(rng, np.zeros(count), rng.integers(500, 5000, count)) for _ in range(3)]
    backwards = taught(make(), *(dict(reversed(batch.items())) for batch in batches))
    shares = taught(make(), *batches).allocate(names(count)).shares
    assert backwards.allocate(names(count)[::-1]).shares == pytest.approx(shares, abs=1e-3)
    assert taught(make(), *batches).allocate(names(count)).shares == shares


@every_policy
def test_a_restored_policy_goes_on_bit_for_bit(make):
    rng = np.random.default_rng(1)
    policy = make()
    for count in (2, 5, 3, 12, 12):
        twin = restore(json.loads(json.dumps(policy.state(), allow_nan=False)))
        batch = conversions(rng, np.zeros(count), 2000)
        for each in (policy, twin):
            each.update(batch)
            each.drop("arm-2")
        assert twin.state() == policy.state()
        assert twin.allocate(names(count)) == policy.allocate(names(count))


@every_policy
def test_copies_leave_the_original_alone(make):
    policy = taught(make(), THREE_ARMS)
    before, batch = policy.state(), {"A": (500, 9), "D": (500, 30)}
    copy = taught(policy.copy(), batch)
    assert copy.state() != before
    assert policy.skip_reason(batch) is None
    copy = policy.copy()
    copy.drop("B")
    copy.decay = 0.5
    assert policy.state() == before


@every_policy
def test_dropping_an_arm_or_changing_the_reference_loses_nothing(make):
    policy = taught(make(), THREE_ARMS, {"A": (9000, 100), "B": (500, 4), "C": (70_000, 800)})
    before = policy.contrasts("B")
    assert policy.contrasts("C")["B"] == pytest.approx((-before["C"][0], before["C"][1]))
    policy.drop("A")
    # Discounted TS pools its variance over the arms that are left.
    assert_same_contrasts(policy.contrasts("B"), {"C": before["C"]}, 0.02 if make is DiscountedTS else 1e-9)
    policy.drop("B")
    policy.drop("C")
    assert policy.arms == ()
    assert taught(policy, THREE_ARMS).allocate(list(THREE_ARMS)).leader == "B"


@every_policy
def test_belief_agrees_with_contrasts(make):
    policy = taught(make(), THREE_ARMS)
    mean, covariance = policy.belief(["C", "A"])
    difference = np.array([1, -1])
    assert policy.contrasts()["C"] == pytest.approx(
        (difference @ mean, (difference @ covariance @ difference) ** 0.5)
    )
    with pytest.raises(ValueError, match="'Z' has not been observed"):
        policy.belief(["A", "Z"])


@every_policy
@pytest.mark.parametrize(
    ("cell", "cause"),
    [
        ((5, 6), "more conversions"),
        ((-1, 0), "negative"),
        ((5, math.nan), "not finite"),
        ((10**400, 1), "over 1e18"),
        (Tally(5, -1), "negative"),
        (("5", "1"), "two numbers"),
        ((1, 2, 3), "two numbers"),
        (None, "needs"),
    ],
)
def test_bad_input_names_its_cause_and_changes_nothing(make, cell, cause):
    policy = taught(make(), THREE_ARMS)
    before = policy.state()
    with pytest.raises(ValueError, match=f"'B'.*{cause}"):
        policy.update({"new": (10, 1), "B": cell})
    assert not policy.update({"new": (0, 0)})
    assert policy.last_skip == "no_exposures"
    assert policy.state() == before


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: OddsRatioTS(decay=1), "decay"),
        (lambda: OddsRatioTS(decay=math.nan), "decay"),
        (lambda: OddsRatioTS(decay="fast"), "decay"),
        (lambda: OddsRatioTS(prior=0), "prior"),
        (lambda: OddsRatioTS(warm_start={"A": (0, 5)}), "warm start of 'A'"),
        (lambda: OddsRatioTS().update({1: (5, 1)}), "must be a string"),
        (lambda: BetaTS(decay="auto"), "fixed decay"),
        (lambda: FullTS(decay="auto"), "fixed decay"),
        (lambda: DiscountedTS(discount=0), "discount"),
        (lambda: DiscountedTS(variance=0), "variance"),
        (lambda: OddsRatioTS().allocate([]), "at least one"),
        (lambda: OddsRatioTS().allocate(["A", "B", "B"]), "'B' is listed twice"),
        (lambda: restore({"policy": "other"}), "not a saved policy"),
        (lambda: restore(OddsRatioTS().state() | {"format": 2}), "in format 2"),
        (lambda: restore(OddsRatioTS().state() | {"arms": ["A"]}), "cannot read"),
        (lambda: restore({"policy": "beta-ts", "format": 1}), "'arms' is missing"),
    ],
)
def test_bad_settings_are_refused(call, cause):
    with pytest.raises(ValueError, match=cause):
        call()


def test_importing_the_policies_leaves_scipy_stats_out():
    code = "import sys, orts_worker.bandit; sys.exit('scipy.stats' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
