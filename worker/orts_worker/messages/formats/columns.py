"""Passes over a column of Python objects that stay inside C, however many of its values are odd."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from itertools import count
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

Objects = NDArray[np.object_]
Mask = NDArray[np.bool_]
Integers = NDArray[np.int64]

T = TypeVar("T")
K = TypeVar("K", bound=Hashable)


def objects(values: Iterable[object], length: int) -> Objects:
    """Unlike `np.array`, this leaves a value that is a list as one value."""
    return np.fromiter(values, object, length)


def lengths(values: Sequence[Any]) -> Integers:
    return np.fromiter(map(len, values), np.int64, len(values))


def attempt(function: Callable[[Any], T], values: Iterable[Any], recover: Callable[[int], T]) -> list[T]:
    """Map `function` over `values`. Where it fails, the result is `recover(position)`."""
    results: list[T] = []
    calls = map(function, values)
    while True:
        try:
            # `extend` keeps what came before a failure, and `calls` resumes after it.
            results.extend(calls)
            return results
        except (ValueError, TypeError, AttributeError, RecursionError):
            results.append(recover(len(results)))


def by_type(column: Objects) -> Iterator[tuple[type, Mask]]:
    types = list(map(type, column.tolist()))
    distinct = set(types)
    if len(distinct) == 1:
        yield types[0], np.ones(len(column), bool)
        return
    each = objects(types, len(types))
    for kind in distinct:
        yield kind, each == objects([kind], 1)


def all_text(values: list[Any]) -> bool:
    try:
        "".join(values)
    except TypeError:
        return False
    return True


def is_null(column: Objects) -> Mask:
    return _among_false(column, lambda false: false == objects([None], 1))


def is_blank(column: Objects) -> Mask:
    """Absent, null or empty text. Zero and false are values."""
    return _among_false(column, lambda false: (false == objects([None], 1)) | (false == ""))


def _among_false(column: Objects, test: Callable[[Objects], Mask]) -> Mask:
    found = ~column.astype(bool)
    if found.any():
        found[found] = test(column[found])
    return found


def factorize(values: Iterable[K], length: int) -> tuple[Integers, list[K]]:
    """The distinct values in order of appearance, and each value's place among them."""
    places: defaultdict[K, int] = defaultdict(count().__next__)
    return np.fromiter(map(places.__getitem__, values), np.int64, length), list(places)
