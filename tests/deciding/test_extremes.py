"""Settings and counts at the ends of what is accepted still give finite shares and figures."""

import math

import msgspec
import pytest

from orts_worker.bandit import Tally
from orts_worker.messages.definitions import Rules
from tests.deciding.desk import Desk, tallies

pytestmark = pytest.mark.filterwarnings("error")

MOST = 10**15
ALMOST_ONE = 1 - 2**-53


def numbers_in(message):
    if isinstance(message, float):
        yield message
    elif isinstance(message, dict | list | tuple):
        for part in message.values() if isinstance(message, dict) else message:
            yield from numbers_in(part)


def assert_finite_throughout(batches, **settings):
    desk = Desk(arms=tuple(batches[0]), warmup=0, **settings)
    closed = [tallies(hour, **arms) for hour, arms in enumerate(batches)]
    amended = tallies(0, amended=True, **batches[-1])
    for step, batch in [*((s, b) for b in closed for s in (desk.preview, desk.learn)), (desk.learn, amended)]:
        step(batch)
        assert all(map(math.isfinite, numbers_in(msgspec.to_builtins(desk.allocation))))
        assert math.fsum(desk.allocation.shares.values()) == pytest.approx(1)
        assert all(abs(arm.contrast or 0) < 2000 for arm in desk.allocation.arms.values())


@pytest.mark.parametrize("prior", [math.sqrt(2), 30, 1000])
def test_huge_counts_that_contradict_each_other(prior):
    batches = [
        {"A": (10**4, 300), "B": (50, 30), "C": (MOST, MOST), "D": (10**4, 10**4)},
        {"A": (1, 0), "B": (1, 1), "C": (MOST, 6 * 10**14), "D": (MOST, 6 * 10**14)},
        {"A": (MOST, 6 * 10**14), "B": (MOST, MOST), "C": (50, 0), "D": (50, 2)},
    ]
    assert_finite_throughout(batches, prior=prior)


def test_a_residual_with_no_curvature_under_a_wide_prior():
    batches = [{"A": (2, 1), "B": (10**4, 2)}, {"A": (1, 1), "B": (10**12, 1)}]
    assert_finite_throughout(batches, prior=1000)


def test_a_record_that_decays_to_almost_nothing():
    first, later = {"A": (10**4, 1), "B": (10**4, 5000)}, {"A": (10**6, 0), "B": (10**6, 500_000)}
    assert_finite_throughout([first, *[later] * 22], decay=ALMOST_ONE)


@pytest.mark.parametrize("chance", [5e-324, ALMOST_ONE])
def test_rules_at_the_ends_of_their_range(chance):
    rules = Rules(drop_below=chance, stop_above=chance)
    assert_finite_throughout([{"A": (1000, 30), "B": (1000, 60)}], rules=rules)


def test_a_value_that_is_tiny_beside_its_rounded_squares():
    batch = {"A": Tally(50, 2, 60.0, 1728.0), "B": Tally(50, 1, 1e-160, 1e-3)}
    assert_finite_throughout([batch], reward="value")


def test_a_forecast_from_values_that_do_not_vary():
    batches = [
        {"A": Tally(MOST, 6 * 10**14, 6e14, 3.6e29), "B": Tally(10**6, 600_000, 6e5, 3.6e11)},
        {"A": Tally(1, 0), "B": Tally(MOST, MOST, 1e15, 0.0)},
    ]
    assert_finite_throughout(batches, reward="value", prior=1000)
