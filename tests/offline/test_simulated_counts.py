"""The regret benchmark plays on batch counts. Its shares are the engine's, and its rivals are faithful."""

import numpy as np
import pytest

from benchmarks import regret_rivals as rivals
from benchmarks.regret_play import Ours, definition_for, play
from orts_worker.bandit import BetaTS, FullTS
from orts_worker.messages.times import HOUR
from orts_worker.offline.simulation.site import Site
from orts_worker.offline.simulation.world import World


@pytest.mark.parametrize(
    ("changes", "settings"),
    [
        ({"switch": 10}, {"decay": "auto"}),
        ({"delays": (2,), "joins": (9,)}, {}),
        ({"delays": (6, 0.5), "rate": 0.2}, {"decay": "auto"}),
        ({"delays": (2,), "revenue": True}, {}),
        ({"delays": (2,)}, {"provisional": False}),
    ],
)
def test_counts_give_the_shares_that_events_give(changes, settings):
    world = World(batches=20, traffic=2000, longest_delay=6, **changes)
    definition = definition_for(world, **settings)
    [truth], [served] = play(world, [3], Ours(definition, 1))
    assert served.max() > 0.35
    assert np.array(list(Site(truth, definition, HOUR, 3).run())) == pytest.approx(served, abs=1e-6)


def counts_of(exposures, conversions):
    return rivals.Counts(*np.array([exposures, *[conversions] * 3], float)[:, :, None])


@pytest.mark.parametrize(
    ("rival", "policy"),
    [
        (rivals.BetaTS(), BetaTS()),
        (rivals.BetaTS(discount=0.8), BetaTS(decay=0.2)),
        (rivals.FullTS(), FullTS()),
    ],
)
def test_rivals_agree_with_the_exact_policies(rival, policy):
    rng = np.random.default_rng(0)
    exposures = np.tile([5000, 2000, 400, 100], (12, 1))
    conversions = rng.binomial(exposures, 0.03 * rng.lognormal(0, 0.3, (12, 1)))
    for cells in zip(exposures.tolist(), conversions.tolist(), strict=True):
        policy.update(dict(zip("abcd", zip(*cells, strict=True), strict=True)))
    exact = list(policy.allocate(list("abcd"), floor=rivals.FLOOR).shares.values())
    assert rival.shares(counts_of(exposures, conversions), 4)[0] == pytest.approx(exact, abs=0.015)


def test_periods_weigh_by_their_share_of_all_units():
    counts = counts_of([[500, 500], [2900, 100]], [[50, 100], [58, 4]])
    mean, variance = rivals.PeriodWeightedTS().belief(counts)
    assert mean[0] == pytest.approx([0.1 / 4 + 0.02 * 3 / 4, 0.2 / 4 + 0.04 * 3 / 4])
    assert variance[0, 1] == pytest.approx(0.2 * 0.8 / 499 / 16 + 0.04 * 0.96 / 99 * 9 / 16)


def test_a_waiting_rival_sees_no_open_batch():
    counts = counts_of([[500, 500]] * 3, [[10, 90]] * 3)
    assert rivals.BetaTS(wait=3).shares(counts, 2).tolist() == [[0.5, 0.5]]
    assert rivals.BetaTS(wait=2).shares(counts, 2)[0, 1] == pytest.approx(0.99)
