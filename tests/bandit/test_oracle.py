"""Agreement with the reference implementation, `orts` 2.5.0, where that is right."""

import numpy as np
import orts
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from orts_worker.bandit import FullTS, OddsRatioTS
from tests.bandit.worlds import assert_same_contrasts

EFFECTS = {"A": 1.0, "B": 1.1, "C": 0.9, "D": 1.03, "E": 1.2}
others = st.lists(st.sampled_from("BCDE"), min_size=1, unique=True)
steps = st.lists(
    st.tuples(others, st.booleans(), st.none() | st.sampled_from("BCDE")), min_size=1, max_size=6
)


def pair(policy, prior, decay, warm):
    if warm:
        start = {"A": (500, 9_500), "B": (640, 11_000), "C": (410, 9_000)}
        if decay:
            # We decay towards the prior and the oracle towards flat, which shows in an arm with little data.
            start = {arm: (10 * hits, 10 * misses) for arm, (hits, misses) in start.items()}
        return policy(decay, warm_start=start), orts.LogisticBandit.from_beta_posteriors(start, reference="A")
    if prior == "flat":
        return policy(decay, prior), orts.LogisticBandit(contrast_prior="flat")
    return policy(decay, prior), orts.LogisticBandit(arm_effect_prior_sd=prior)


@settings(max_examples=120)
@example(policy=OddsRatioTS, prior=1.0, decay=0.3, warm=True, steps=[(["B", "E"], False, None)] * 6, seed=0)
@given(
    policy=st.sampled_from([OddsRatioTS, FullTS]),
    prior=st.sampled_from([2**0.5, 1.0, 3.0, "flat"]),
    decay=st.sampled_from([0.0, 0.05, 0.3]),
    warm=st.booleans(),
    steps=steps,
    seed=st.integers(0, 1000),
)
def test_contrasts_agree_as_arms_join_leave_and_are_dropped(policy, prior, decay, warm, steps, seed):
    rng = np.random.default_rng(seed)
    ours, theirs = pair(policy, prior, decay, warm)
    for arms, reference_absent, dropped in steps:
        # The oracle refuses to join groups, and loses Full-TS's level with the reference.
        bridged = len(arms) > 1 and set(arms) & set(ours.arms)
        present = arms if reference_absent and bridged and policy is OddsRatioTS else ["A", *arms]
        level = rng.uniform(0.04, 0.2) if policy is OddsRatioTS else 0.05
        sizes = rng.integers(20_000, 90_000, len(present)).tolist()
        batch = {
            arm: (n, int(rng.binomial(n, level * EFFECTS[arm])))
            for arm, n in zip(present, sizes, strict=True)
        }
        assert ours.update(batch)
        theirs.update(batch, odds_ratios_only=policy is OddsRatioTS, decay=decay)
        if dropped and len(ours.arms) > 2:
            ours.drop(dropped)
            theirs.drop([dropped])
        assert_same_contrasts(ours.contrasts("A"), theirs.contrasts(), within=0.01)
    reference = ours.arms[-1]
    theirs.set_reference(reference)
    assert_same_contrasts(ours.contrasts(reference), theirs.contrasts(), within=0.01)


def test_a_new_arm_with_little_data_rests_on_the_same_prior():
    ours, theirs = OddsRatioTS(prior=0.3), orts.LogisticBandit(arm_effect_prior_sd=0.3)
    for batch in ({"A": (900, 90), "B": (900, 200)}, {"A": (900, 80), "C": (30, 9), "D": (20, 2)}):
        ours.update(batch)
        theirs.update(batch)
    assert_same_contrasts(ours.contrasts(), theirs.contrasts(), within=0.01)


def test_shares_agree_under_aggressiveness_and_a_floor():
    batch = {arm: (4_000, round(200 * effect)) for arm, effect in EFFECTS.items()}
    ours, theirs = OddsRatioTS(), orts.LogisticBandit()
    ours.update(batch)
    theirs.update(batch)
    expected = theirs.allocate(list(batch), aggressive=0.7, floor=0.05, rng=np.random.default_rng(0))
    allocation = ours.allocate(list(batch), aggressiveness=0.7, floor=0.05)
    assert allocation.shares == pytest.approx(expected.shares, abs=0.005)
    assert allocation.expected_loss == pytest.approx(expected.expected_loss, abs=0.002)
