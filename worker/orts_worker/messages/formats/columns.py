"""Passes over a column of JSON values that stay inside C, however many of the values are odd."""

from collections.abc import Callable, Collection, Iterable, Iterator
from decimal import Decimal
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

Column = list[Any]
Objects = NDArray[np.object_]
Mask = NDArray[np.bool_]
Integers = NDArray[np.int64]

T = TypeVar("T")

# Past this a float no longer names one whole number.
_EXACT = 2**53


def objects(values: Collection[object]) -> Objects:
    """Unlike `np.array`, this leaves a value that is a list as one value."""
    return np.fromiter(values, object, len(values))


def lengths(values: Collection[Any]) -> Integers:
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
        except (ValueError, OverflowError, RecursionError):
            results.append(recover(len(results)))


def by_type(column: Column) -> Iterator[tuple[type, Mask]]:
    types = list(map(type, column))
    distinct = set(types)
    each = objects(types) if len(distinct) > 1 else None
    for kind in distinct:
        yield kind, np.ones(len(column), bool) if each is None else each == objects([kind])


def all_text(column: Column) -> bool:
    try:
        "".join(column)
    except TypeError:
        return False
    return True


def all_null(column: Column) -> bool:
    return not column or (column[0] is None and column.count(None) == len(column))


def is_blank(column: Objects) -> Mask:
    """Absent, null or empty text. Zero and false are values."""
    blank = ~column.astype(bool)
    false = column[blank]
    if not all_null(false.tolist()):
        blank[blank] = (false == objects([None])) | (false == "")
    return blank


def as_text(column: Column, booleans: bool = False) -> list[str]:
    """Spell whole numbers as text. Any other value that is not text becomes empty."""
    if all_text(column):
        return column
    if all_null(column):
        return [""] * len(column)
    texts = objects(column)
    for kind, where in by_type(column):
        if kind is int:
            texts[where] = objects(list(map(str, texts[where].tolist())))
        elif kind in (float, Decimal):
            whole = [str(int(x)) if abs(x) < _EXACT and x == int(x) else "" for x in texts[where].tolist()]
            texts[where] = objects(whole)
        elif kind is bool and booleans:
            texts[where] = objects(["false", "true"])[texts[where].astype(int)]
        elif kind is not str:
            texts[where] = ""
    spelled: list[str] = texts.tolist()
    return spelled
