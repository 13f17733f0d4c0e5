"""The sample-ratio check, the stall watch and the rules' streaks."""

import pytest

from benchmarks.calibration import first_mismatch, first_stall
from orts_worker.bandit import Tally
from orts_worker.bandit.checks.rules import Streaks
from orts_worker.bandit.checks.sample_ratio import SampleRatio
from orts_worker.bandit.checks.stall import StallWatch

EVEN = {"A": 0.5, "B": 0.5}


@pytest.mark.parametrize(
    ("exposures", "low", "high", "verdict"),
    [
        ({"A": 9, "B": 1}, EVEN, EVEN, "unknown"),
        ({"A": 5050, "B": 4950}, EVEN, EVEN, "ok"),
        ({"A": 504 * 10**9, "B": 496 * 10**9}, EVEN, EVEN, "ok"),
        ({"A": 5600, "B": 4400}, EVEN, EVEN, "mismatch"),
        ({"A": 200}, EVEN, EVEN, "mismatch"),
        ({"A": 7000, "B": 3000}, {"A": 0.5, "B": 0.1}, {"A": 0.9, "B": 0.5}, "ok"),
        ({"A": 9500, "B": 500}, {"A": 0.5, "B": 0.1}, {"A": 0.9, "B": 0.5}, "mismatch"),
        ({"A": 5000, "B": 5000, "disabled": 3}, EVEN, EVEN, "ok"),
        ({"A": 5000, "B": 5000, "disabled": 100}, EVEN, EVEN, "mismatch"),
        ({"A": 10**9}, {"A": 1.0}, {"A": 1.0}, "ok"),
    ],
)
def test_one_batch_against_the_shares_in_force(exposures, low, high, verdict):
    check = SampleRatio()
    check.update(exposures, low, high)
    assert check.verdict == verdict


def test_small_batches_add_up_to_a_mismatch_which_ends_after_the_fault():
    check = SampleRatio()
    for _ in range(200):
        check.update({"A": 7, "B": 3}, EVEN, EVEN)
    assert check.mismatched == ["A", "B"]
    check.update({"A": 1000, "B": 1000}, EVEN, EVEN)
    assert check.verdict == "ok"


@pytest.mark.parametrize("exposures", [30, 10**4, 10**9])
def test_changing_shares_are_no_mismatch(exposures):
    assert not any(first_mismatch(seed, exposures, lost=0) for seed in range(10))


def test_a_stall_is_found_within_hours_and_not_invented():
    assert not any(first_stall(seed, 10_000, (8, 4, 4)) for seed in range(10))
    assert all(1 <= first_stall(seed, 10_000, (4, 4, 4), broken_from=36) <= 4 for seed in range(10))


def watched(*conversions):
    watch = StallWatch()
    for a, b in conversions:
        watch.update({"A": Tally(5000, a), "B": Tally(5000, b)})
    return watch.stalled


def test_a_stall_lasts_until_the_arm_converts_again():
    broken = [(150, 150)] * 2 + [(150, 0)] * 500
    assert watched(*broken) == ["B"]
    assert watched(*broken, (150, 150)) == []


def test_a_poor_arm_that_takes_off_does_not_stall_the_other():
    assert watched(*[(150, 2)] * 100, (150, 400)) == []


def test_neither_a_poor_arm_nor_a_site_wide_outage_is_a_stall():
    assert watched(*[(150, 4), (150, 0), (150, 5)] * 20) == []
    assert watched(*[(150, 150)] * 5, *[(0, 0)] * 50) == []


def judged(streaks, p_best, loss=0.0):
    streaks.update(p_best, dict.fromkeys(p_best, loss), drop_below=0.01, stop_above=0.95, max_loss=0.01)
    return streaks.winner(hold=2), streaks.drop(hold=2)


def test_a_verdict_must_hold_without_a_break():
    streaks, ahead, behind = Streaks(), {"A": 0.999, "B": 0.001}, {"A": 0.001, "B": 0.999}
    for p_best in (ahead, EVEN, ahead, behind):
        assert judged(streaks, p_best) == (None, [])
    assert judged(streaks, behind) == ("B", ["A"])
    assert judged(streaks, behind, loss=0.02) == (None, ["A"])


def test_an_ordinary_arm_among_very_many_is_not_dropped():
    streaks, p_best = Streaks(), {str(arm): 1 / 200 for arm in range(200)} | {"poor": 1e-5}
    judged(streaks, p_best)
    assert judged(streaks, p_best) == (None, ["poor"])
