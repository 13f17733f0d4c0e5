"""A Gaussian over the arms' effects, held by its precision.

Most matrices here have a few rows, so what they cost is the number of calls to numpy. `dot` is the cheapest
of those, and LAPACK is called directly, since numpy's wrappers cost several times more than it does.
"""

from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack

from orts_worker.bandit.inputs import Array

# Keeps a matrix invertible when rounding swallows a weak link between two very well known sets of arms.
STIFFEN = 1 + 2e-14
# A precision that holds an effect where it is.
_PINNED = 1e100


class Gaussian(NamedTuple):
    """A belief about the arms. Where only contrasts are remembered, the rows of `precision` sum to zero."""

    mean: Array
    precision: Array

    @classmethod
    def of_contrasts(cls, mean: Array, covariance: Array) -> "Gaussian":
        """The belief that remembers only the contrasts of effects with these moments."""
        ground = int(covariance.diagonal().argmin())
        ties = covariance[ground]
        precision = symmetric(invert_about(covariance - ties - ties[:, None] + ties[ground], ground))
        precision[ground] = precision[:, ground] = -precision.sum(axis=1)
        return cls(mean, balanced(precision))

    @property
    def size(self) -> int:
        return len(self.mean)

    def joined(self, newcomers: int, strength: float) -> "Gaussian":
        """New arms come from the incumbents' population, which leaves the incumbents' contrasts alone."""
        old, size = self.size, self.size + newcomers
        mean, precision = np.zeros(size), strength * centring(size)
        if old:
            mean[:old], mean[old:] = self.mean, self.mean.mean()
            precision[:old, :old] += self.precision - strength * centring(old)
        return Gaussian(mean, precision)

    def without(self, place: int) -> "Gaussian":
        """Marginalise one arm out."""
        rest = np.delete(self.precision, place, axis=0)
        ties, rest = rest[:, place], np.delete(rest, place, axis=1)
        if self.size > 1:
            rest = rest - ties[:, None] * ties / self.precision[place, place]
        return Gaussian(np.delete(self.mean, place), np.ascontiguousarray(rest))

    def best_known(self, places: Iterable[int]) -> int:
        """Measuring the others from this arm loses the fewest digits."""
        return max(places, key=self.precision.diagonal().tolist().__getitem__)


@lru_cache(256)
def filled(size: int, value: float = 1.0) -> Array:
    """A shared, read-only vector. A product with it is the quickest way to a small sum."""
    vector = np.full(size, value)
    vector.flags.writeable = False
    return vector


@lru_cache(8)
def centring(size: int) -> Array:
    """The shared matrix that subtracts a vector's mean: the precision of contrasts between unit normals."""
    matrix = np.eye(size) - 1 / max(size, 1)
    matrix.flags.writeable = False
    return matrix


def symmetric(matrices: Array) -> Array:
    """Exactly so, which lets a saved state hold one triangle."""
    return np.ascontiguousarray((matrices + matrices.swapaxes(-1, -2)) * 0.5)


def diagonals(matrices: Array) -> Array:
    """A writable view of the diagonal of a contiguous matrix, or of each in a stack."""
    if matrices.ndim == 2:
        return matrices.ravel()[:: len(matrices) + 1]
    return matrices.reshape(len(matrices), -1)[:, :: matrices.shape[1] + 1]


def balanced(precision: Array) -> Array:
    """Set the diagonals, in place, so that rows sum to zero. Subtraction would leave rounding behind."""
    diagonal = diagonals(precision)
    diagonal.fill(0)
    diagonal -= np.add.reduce(precision, axis=-1)
    return precision


def invert_about(matrix: Array, ground: int) -> Array:
    """Precision to covariance, or back, of the contrasts with one arm, whose row and column are 0."""
    matrix = matrix.copy()
    matrix[ground] = matrix[:, ground] = 0
    matrix[ground, ground] = 1
    inverse = invert(matrix)
    inverse[ground, ground] = 0
    return inverse


def invert(matrix: Array) -> Array:
    """Overwrites its argument's diagonal."""
    diagonal = diagonals(matrix)
    diagonal *= STIFFEN
    factors, pivots, _ = lapack.dgetrf(matrix)
    return np.ascontiguousarray(lapack.dgetri(factors, pivots)[0])


def solve(precision: Array, force: Array) -> Array:
    """How far a force moves the effects. Overwrites the diagonal."""
    diagonal = diagonals(precision)
    diagonal *= STIFFEN
    return np.asarray(lapack.dgesv(precision, force)[2])


def solve_contrasts(precision: Array, force: Array) -> Array:
    """The same where only contrasts are known, so the best known arm stays. The diagonal is not read."""
    diagonal = diagonals(precision)
    diagonal.fill(0)
    own = precision.dot(filled(len(force), -STIFFEN))
    ground = own.argmax()
    own[ground] = _PINNED
    diagonal[:] = own
    step: Array = lapack.dgesv(precision, force)[2]
    step[ground] = 0
    return step


def times(matrices: Array, vectors: Array) -> Array:
    return (matrices @ vectors[:, :, None])[:, :, 0]
