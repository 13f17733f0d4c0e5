"""`decay="auto"`: beliefs in different sizes and movements of the effects, weighed by how well each predicts.

This is the interacting multiple model filter of Blom and Bar-Shalom (1988). Each scale of effect has a
belief for each of five regimes. One fit turns a batch into a Gaussian likelihood, which updates them all.
"""

from collections.abc import Sequence
from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np

from orts_worker.bandit.gaussian import centring, diagonals, filled, symmetric, times
from orts_worker.bandit.inputs import Array
from orts_worker.bandit.shrinkage import SCALE_WEIGHTS

# A jump draws the effects anew. They are then young: still, but more likely than usual to jump again.
# Effects that have come to rest are kept apart from still ones, so that the evidence of their move adds up.
STILL, DRIFTING, JUMPING, YOUNG, RESTING = range(5)
REGIMES = 5
_FIRST_WEIGHTS = np.array([0.9, 0.1, 0, 0, 0])
# The chance that a row's regime is followed by a column's. Tuned on simulated worlds: leaving stillness
# more readily buys little where effects move, and costs much where they do not.
_TRANSITIONS = np.array(
    [
        [0.9989, 0.0001, 0.001, 0, 0],
        [0, 0.997, 0.001, 0, 0.002],
        [0, 0, 0, 1, 0],
        [0, 0.005, 0.003, 0.942, 0.05],
        [0.002, 0.0001, 0.001, 0, 0.9969],
    ]
)
# The part of the effects' variance that a batch of drift renews.
_RENEWAL = 0.02
# The chance that the scale is drawn anew in any batch, and in a jump.
_RESCALE, _RESCALE_IN_A_JUMP = 3e-4, 0.1
# With more arms, each belief is so costly that one scale must do.
_MOST_ARMS_FOR_ALL_SCALES, _ONLY_SCALE = 32, 0.25
# No weight may reach 0, where its belief could not be blended with the others.
_LEAST_WEIGHT = 1e-200
# A step with more information than this is scaled down to it, since covariances would lose their digits.
_MOST_INFORMATION = 1e7
# An update that narrows a variance more times over than this loses too many digits in a plain solve.
_MOST_NARROWING = 5e7
# A longer step is an artefact of the Gaussian: no counts put two arms even half as far apart.
_FURTHEST = 200.0


class Evidence(NamedTuple):
    """The log likelihood of a run of batches near the effects `at`: its gradient and negated curvature."""

    at: Array
    gradient: Array
    information: Array
    batches: int

    @classmethod
    def of(cls, at: Array, gradient: Array, weights: Array) -> "Evidence":
        """From each cell's slopes, as (batches, arms), at the level that fits each batch."""
        all_arms = filled(len(at))
        information = (weights.T / (-1e-100 - weights.dot(all_arms))).dot(weights)
        diagonal = diagonals(information)
        diagonal.fill(0)
        diagonal -= information.dot(all_arms)
        pull = filled(len(gradient)).dot(gradient)
        # What rounding leaves in the sum would push all effects the same way.
        ground = diagonal.argmax()
        pull[ground] -= pull.dot(all_arms)
        if (most := diagonal.item(ground)) > _MOST_INFORMATION:
            pull, information = pull * (_MOST_INFORMATION / most), information * (_MOST_INFORMATION / most)
        return cls(at, pull, information, len(weights))


class Bank(NamedTuple):
    """Holds the beliefs of `auto`, each with its weight.

    They are listed by scale and then by regime. Only the contrasts of a mean or a covariance have meaning.
    """

    scales: tuple[float, ...]
    weights: Array
    mean: Array
    covariance: Array

    @classmethod
    def around(cls, mean: Array, covariance: Array, scales: tuple[float, ...]) -> "Bank":
        """The beliefs that the data behind one posterior would have given, had the effects held still."""
        chosen = bank_scales(scales, len(mean))
        [weights], [axes], [centres], [variances] = under_scales(
            mean[None], covariance[None], chosen, scales[-1]
        )
        means, covariances = centres.dot(axes), symmetric((axes.T * variances[:, None]) @ axes)
        weights = np.outer(weights, _FIRST_WEIGHTS).ravel()
        return cls(chosen, weights, means.repeat(REGIMES, axis=0), covariances.repeat(REGIMES, axis=0))

    @property
    def moving(self) -> float:
        """The chance that the effects are drifting, or have lately moved."""
        return 1 - sum(self.weights.tolist()[STILL::REGIMES])

    @property
    def drift(self) -> float:
        """The expected sd of an effect's movement in a batch."""
        return float(self.weights.dot(_step_sds(self.scales)))

    def blend(self) -> tuple[Array, Array]:
        """The mean and covariance of the effects, over all beliefs."""
        mean = self.weights.dot(self.mean)
        gaps = self.mean - mean
        within = self.weights.dot(self.covariance.reshape(len(gaps), -1))
        return mean, within.reshape(len(mean), -1) + (gaps.T * self.weights).dot(gaps)

    def after(self, steps: Sequence[Evidence], trust: float = 1.0) -> "Bank":
        """The bank once it has learnt from these steps. `trust` scales their say in the weights."""
        weights, mean, covariance = self[1:]
        for step in steps:
            weights, mean, covariance = _predicted(self.scales, weights, mean, covariance, step.batches)
            evidence, mean, covariance = _updated(mean - step.at, covariance, step.gradient, step.information)
            mean += step.at
            weights = _reweighted(weights, trust * evidence)
        return Bank(self.scales, weights, mean, symmetric(covariance))

    def joined(self, newcomers: int) -> "Bank":
        """New arms come from the incumbents' population, whose centre is known only through them."""
        old = self.mean.shape[1]
        if not old:
            priors = _variances(self.scales)[:, None, None] * np.eye(newcomers)
            return Bank(self.scales, self.weights, np.zeros(priors.shape[:2]), priors)
        spread = np.eye(old + newcomers, old)
        spread[old:] = 1 / old
        covariance = spread @ self.covariance @ spread.T
        own = np.eye(newcomers) + 1 / old
        covariance[:, old:, old:] += _variances(self.scales)[:, None, None] * own
        return self._replace(mean=self.mean @ spread.T, covariance=symmetric(covariance))

    def without(self, place: int) -> "Bank":
        covariance = np.delete(np.delete(self.covariance, place, axis=1), place, axis=2)
        mean = np.ascontiguousarray(np.delete(self.mean, place, axis=1))
        return self._replace(mean=mean, covariance=np.ascontiguousarray(covariance))


def bank_scales(scales: tuple[float, ...], arms: int) -> tuple[float, ...]:
    return scales if arms <= _MOST_ARMS_FOR_ALL_SCALES else (min(_ONLY_SCALE, scales[-1]),)


class Narrowed(NamedTuple):
    """For each posterior, a belief for each scale. Their moments lie along the rows of its `axes`."""

    weights: Array
    axes: Array
    means: Array
    variances: Array


def under_scales(mean: Array, covariance: Array, scales: tuple[float, ...], prior: float) -> Narrowed:
    """A stack of posteriors under a prior of sd `prior`, as each is under each narrower scale."""
    (count, size), weights = mean.shape, _scale_weights(len(scales))
    if not size:
        nothing = np.zeros((count, len(scales), 0))
        return Narrowed(weights[None].repeat(count, axis=0), covariance, nothing, nothing)
    centred, (narrowing, log_sds) = centring(size), _narrowing(scales, prior)
    variances, axes = np.linalg.eigh(centred @ covariance @ centred)
    along, variances = mean[:, None] @ centred @ axes, np.abs(variances)[:, None]
    gain = 1 + narrowing * variances
    means = along / gain
    evidence = (narrowing * along * means + np.log(gain)).sum(axis=2) / -2 - (size - 1) * log_sds
    weights = weights * np.exp(evidence - evidence.max(axis=1, keepdims=True))
    return Narrowed(weights / weights.sum(axis=1, keepdims=True), axes.mT, means, variances / gain)


def _predicted(
    scales: tuple[float, ...], weights: Array, mean: Array, covariance: Array, batches: int
) -> tuple[Array, Array, Array]:
    """The beliefs so many batches later, before those batches' data."""
    chances, unbroken, kept, kept_of_mean = _dynamics(scales, batches)
    weights = weights + _LEAST_WEIGHT
    ahead = chances.dot(weights)
    flows = unbroken * weights / ahead[:, None]
    squares = (covariance + mean[:, :, None] * mean[:, None]).reshape(len(mean), -1)
    mean = flows.dot(mean) * kept_of_mean
    flows *= kept
    covariance = flows.dot(squares).reshape(covariance.shape) - mean[:, :, None] * mean[:, None]
    # Whatever does not flow in, through a jump or through drift, is drawn from the prior.
    diagonal = diagonals(covariance)
    diagonal += (_variances(scales) * (1 + 1e-9 - flows.dot(filled(len(flows)))))[:, None]
    return ahead, mean, covariance


def _updated(
    mean: Array, covariance: Array, gradient: Array, information: Array
) -> tuple[Array, Array, Array]:
    """Kalman's update of each belief by a likelihood that is given around 0: log evidence and moments.

    Overwrites `mean`.
    """
    widening, pull = covariance @ information, gradient - mean.dot(information)
    if widening.item(widening.argmax()) > _MOST_NARROWING:
        covariance, step, log_narrowing = _updated_by_roots(covariance, pull, information)
    else:
        diagonal = diagonals(widening)
        diagonal += 1
        covariance = np.asarray(np.linalg.solve(widening, covariance))
        step, log_narrowing = (covariance @ pull[:, :, None])[:, :, 0], np.linalg.slogdet(widening)[1]
    fit = ((gradient + pull) * mean + pull * step).dot(filled(mean.shape[1]))
    mean += step
    if np.vdot(step, step) > _FURTHEST**2:
        # Far from the data the likelihood has a slope and no curvature, so a wide belief would run away.
        mean = np.clip(mean - mean[:, information.diagonal().argmax(), None], -_FURTHEST, _FURTHEST)
    return (fit - log_narrowing) / 2, mean, covariance


def _updated_by_roots(covariance: Array, pull: Array, information: Array) -> tuple[Array, Array, Array]:
    """Each new covariance, step and log determinant, by square roots: slower, but no variance is negative."""
    variances, axes = np.linalg.eigh(covariance)
    root = axes * np.sqrt(np.abs(variances))[:, None]
    gains, axes = np.linalg.eigh(root.mT @ information @ root)
    gains = 1 + np.abs(gains)
    root = root @ axes / np.sqrt(gains)[:, None]
    return root @ root.mT, times(root, times(root.mT, pull)), np.log(gains).sum(axis=1)


def _reweighted(weights: Array, evidence: Array) -> Array:
    weights = weights * np.exp(evidence - evidence[evidence.argmax()])
    return np.asarray(weights / weights.dot(filled(len(weights))))


@cache
def _scale_weights(count: int) -> Array:
    return np.array(SCALE_WEIGHTS) if count > 1 else np.ones(1)


@lru_cache(256)
def _variances(scales: tuple[float, ...]) -> Array:
    """The prior's variance under each belief."""
    return np.asarray(np.repeat(scales, REGIMES) ** 2)


@lru_cache(256)
def _step_sds(scales: tuple[float, ...]) -> Array:
    """The sd of an effect's movement in a batch, under each belief."""
    return np.outer(scales, [0, _RENEWAL**0.5, 2**0.5, 0, 0]).ravel()


@lru_cache(256)
def _narrowing(scales: tuple[float, ...], prior: float) -> tuple[Array, Array]:
    """The precision that each scale adds to the prior's, and the scales' logs."""
    sds = np.array(scales)
    return np.maximum(sds**-2 - prior**-2, 0)[:, None], np.log(sds)


@lru_cache(256)
def _dynamics(scales: tuple[float, ...], batches: int) -> tuple[Array, Array, Array, Array]:
    """Over so many batches, with a row for each belief that they may end in.

    These are the chance of coming from each belief, the same without a jump on the way, and the parts of
    the variance and of the mean that drift leaves.
    """
    count = len(scales)
    jumps = _TRANSITIONS * (np.arange(REGIMES) == JUMPING)
    calm, jump = (
        np.kron((1 - chance) * np.eye(count) + chance * _scale_weights(count), moves).T
        for chance, moves in ((_RESCALE, _TRANSITIONS - jumps), (_RESCALE_IN_A_JUMP, jumps))
    )
    kept = np.tile(np.where(np.arange(REGIMES) == DRIFTING, (1 - _RENEWAL) ** batches, 1.0), count)
    power = np.linalg.matrix_power
    return power(calm + jump, batches), power(calm, batches), kept[:, None], np.sqrt(kept)[:, None]
