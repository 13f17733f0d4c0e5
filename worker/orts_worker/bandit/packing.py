"""Arrays in a saved state: exact, and a third of the size of decimal text."""

import base64

import numpy as np

from orts_worker.bandit.inputs import Array


def pack(array: Array) -> str:
    return base64.b64encode(array.astype("<f8").tobytes()).decode()


def unpack(text: str, *shape: int) -> Array:
    array = np.frombuffer(base64.b64decode(text, validate=True), "<f8").reshape(shape).astype(float)
    if not np.isfinite(array).all():
        raise ValueError("it holds a number that is not finite")
    return array
