"""Policies and made-up batches for the tests."""

import numpy as np
from scipy.special import expit, logit

from orts_worker.bandit import BetaTS, DiscountedTS, FullTS, OddsRatioTS, Tally, ValueRatioTS

RATIO_POLICIES = {
    "or-ts": OddsRatioTS,
    "or-ts, decay": lambda: OddsRatioTS(decay=0.3),
    "or-ts, auto": lambda: OddsRatioTS(decay="auto"),
    "or-ts, flat": lambda: OddsRatioTS(prior="flat"),
    "value": ValueRatioTS,
    "value, decay": lambda: ValueRatioTS(decay=0.3),
    "value, auto": lambda: ValueRatioTS(decay="auto"),
}
POLICIES = RATIO_POLICIES | {
    "full-ts": FullTS,
    "full-ts, decay": lambda: FullTS(decay=0.3),
    "beta-ts": BetaTS,
    "beta-ts, decay": lambda: BetaTS(decay=0.3),
    "discounted-ts": DiscountedTS,
}
THREE_ARMS = {"A": (30_000, 300), "B": (30_000, 330), "C": (30_000, 290)}


def taught(policy, *batches):
    for batch in batches:
        policy.update(batch)
    return policy


def names(count):
    return [f"arm-{number}" for number in range(count)]


def conversions(rng, effects, exposures):
    """A batch at a rate near 3%, with a shock to its level."""
    rates = expit(logit(0.03) + rng.normal(0, 0.3) + np.asarray(effects))
    exposures = np.broadcast_to(exposures, rates.shape)
    cells = zip(exposures.tolist(), rng.binomial(exposures, rates).tolist(), strict=True)
    return dict(zip(names(len(rates)), cells, strict=True))


def orders(rng, exposures, rate, typical, skew):
    """The tally of mostly zero rewards whose orders are lognormal, with mean `typical`."""
    values = typical * rng.lognormal(-(skew**2) / 2, skew, rng.binomial(exposures, rate))
    mean = values.sum() / exposures
    deviations = ((values - mean) ** 2).sum() + (exposures - len(values)) * mean**2
    return Tally(exposures, len(values), values.sum(), deviations)


def assert_same_contrasts(ours, theirs, within):
    """`within` is in sd."""
    assert ours.keys() == theirs.keys()
    for arm, (mean, sd) in theirs.items():
        assert abs(ours[arm][0] - mean) <= within * sd, (arm, ours[arm], mean, sd)
        assert abs(ours[arm][1] - sd) <= within * sd, (arm, ours[arm], mean, sd)
