"""`decay="auto"`: beliefs that assume different amounts of drift, weighed by how well each predicts.

This is the interacting multiple model filter of Blom and Bar-Shalom (1988), with Laplace evidence.
"""

import numpy as np

from orts_worker.bandit.fit import Fit
from orts_worker.bandit.gaussian import Gaussians, balanced, grounded, invert_about, times
from orts_worker.bandit.inputs import Array
from orts_worker.bandit.likelihoods import Likelihood

# The sd of each effect's step per batch, the weight it starts with, and how fast weights return there.
DRIFTS = np.array([0, 0.005, 0.015, 0.045])
PRIOR_WEIGHTS = np.array([0.85, 0.05, 0.05, 0.05])
MIXING = 0.002
TRANSITIONS = (1 - MIXING) * np.eye(len(DRIFTS)) + MIXING * PRIOR_WEIGHTS


def drifted(beliefs: Gaussians, weights: Array) -> tuple[Gaussians, Array]:
    """The beliefs and their weights one batch later, before its data."""
    ground = beliefs.best_known(list(range(beliefs.size)))
    flows = TRANSITIONS.T * weights
    weights = flows.sum(axis=1)
    mean, covariance = blend(
        beliefs.mean, invert_about(beliefs.precision, ground), flows / weights[:, None], ground
    )
    covariance += DRIFTS[:, None, None] ** 2 * (np.eye(beliefs.size) + 1)
    return from_covariance(mean, covariance, ground), weights


def reweighted(weights: Array, prior: Gaussians, posterior: Gaussians, fit: Fit, batch: Likelihood) -> Array:
    """Bayes' rule, with each belief's Laplace approximation to the chance of the batch."""
    ground = posterior.best_known(list(range(posterior.size)))
    moved = fit.scores - prior.mean
    moved -= moved[:, ground, None]
    before, after = (
        np.linalg.slogdet(grounded(belief.precision, ground, 1))[1] for belief in (prior, posterior)
    )
    surprise = (moved * times(prior.precision, moved)).sum(axis=1)
    evidence = batch.log(fit.scores) + (before - after - np.log(fit.weights.sum(axis=1)) - surprise) / 2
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
    precision = invert_about(covariance, ground)
    precision = (precision + precision.transpose(0, 2, 1)) / 2
    precision[:, ground] = precision[:, :, ground] = -precision.sum(axis=2)
    return Gaussians(mean, balanced(precision))
