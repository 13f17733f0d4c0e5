"""The chance that each of several correlated normal effects is the highest, and each one's expected loss."""

import math
from functools import cache

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import lapack
from scipy.special import ndtri

from orts_worker.bandit.inputs import Array


def best_of_correlated(mean: Array, covariance: Array) -> tuple[list[float], list[float]]:
    values, vectors = np.linalg.eigh(covariance)
    draws = (mean - mean.max()) + np.random.default_rng(0).standard_normal((8192, len(mean))) @ (
        vectors * np.sqrt(np.abs(values))
    ).T
    return (np.bincount(draws.argmax(1), minlength=len(mean)) / 8192).tolist(), (
        draws.max(1)[:, None] - draws
    ).mean(0).tolist()
