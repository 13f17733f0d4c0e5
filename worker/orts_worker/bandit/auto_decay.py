"""`decay="auto"`: beliefs that assume different amounts of drift, weighed by how well each predicts.

This is the interacting multiple model filter of Blom and Bar-Shalom (1988), with Laplace evidence.
"""

import numpy as np

from orts_worker.bandit.fit import Fit
from orts_worker.bandit.gaussian import Gaussians, balanced, grounded, invert_about, symmetric, times
from orts_worker.bandit.inputs import Array
from orts_worker.bandit.likelihoods import Likelihood

# The sd of each effect's step per batch: still, three speeds of drift, and a sudden jump.
DRIFTS = np.array([0, 0.005, 0.018, 0.06, 0.15])
PRIOR_WEIGHTS = np.array([0.953, 0.015, 0.03, 0.002, 0])
# The chance that a row's state is followed by a column's. Tuned on simulated worlds: leaving stillness
# more readily buys little where effects move, and costs much where they do not.
TRANSITIONS = np.array(
    [
        [0.9999, 0.00002, 0.00003, 0.00001, 0.00004],
        [0.002, 0.9969, 0.001, 0, 0.0001],
        [0.002, 0.001, 0.9945, 0.0005, 0.002],
        [0.002, 0.001, 0.005, 0.987, 0.005],
        [0.65, 0.1, 0.2, 0.04, 0.01],
    ]
)
DWELL = 1 / (1 - TRANSITIONS.diagonal())
# No belief's weight may reach 0, where it could not be blended with the others.
LEAST_WEIGHT = 1e-200


def drifted(beliefs: Gaussians, weights: Array, batches: int) -> tuple[Gaussians, Array]:
    """The beliefs and their weights so many batches later, before those batches' data."""
    ground = beliefs.best_known(range(beliefs.size))
    flows = np.linalg.matrix_power(TRANSITIONS, batches).T * (weights + LEAST_WEIGHT)
    weights = flows.sum(axis=1)
    covariance = invert_about(beliefs.precision, ground)
    mean, covariance = blend(beliefs.mean, covariance, flows / weights[:, None], ground)
    covariance += (DRIFTS**2 * np.minimum(batches, DWELL))[:, None, None] * (np.eye(beliefs.size) + 1)
    return from_covariance(mean, covariance, ground), weights


def reweighted(weights: Array, prior: Gaussians, fit: Fit, batches: Likelihood) -> Array:
    """Bayes' rule, with each belief's Laplace approximation to the chance of the batches."""
    ground = fit.posterior.best_known(range(prior.size))
    moved = fit.posterior.mean - prior.mean
    moved -= moved[:, ground, None]
    before = np.linalg.slogdet(grounded(prior.precision, ground, 1))[1]
    after = np.linalg.slogdet(grounded(fit.posterior.precision, ground, 1))[1]
    levels = np.log(fit.weights.sum(axis=2) + LEAST_WEIGHT).sum(axis=1)
    surprise = (moved * times(prior.precision, moved)).sum(axis=1)
    evidence = batches.log(fit.scores) + (before - after - levels - surprise) / 2
    if not np.isfinite(evidence).all():
        return weights
    weights = weights * np.exp(evidence - evidence.max())
    return np.asarray(weights / weights.sum())


def blend(mean: Array, covariance: Array, weights: Array, ground: int) -> tuple[Array, Array]:
    """The moments of the contrasts with one arm, under the mixture in each row of `weights`."""
    mean = mean - mean[:, ground, None]
    blended = weights @ mean
    gaps = mean - blended[:, None]
    between = (gaps.transpose(0, 2, 1) * weights[:, None]) @ gaps
    within = weights @ covariance.reshape(len(mean), -1)
    return blended, within.reshape(between.shape) + between


def from_covariance(mean: Array, covariance: Array, ground: int) -> Gaussians:
    """Beliefs from the moments of the contrasts with one arm."""
    precision = symmetric(invert_about(covariance, ground))
    precision[:, ground] = precision[:, :, ground] = -precision.sum(axis=2)
    return Gaussians(mean, balanced(precision))
