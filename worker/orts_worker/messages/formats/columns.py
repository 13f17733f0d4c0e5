"""Passes over a column of JSON values that stay inside C, however many of the values are odd."""

import math
from collections.abc import Callable, Collection, Iterable, Iterator
from decimal import Decimal
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

Values = list[Any]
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


def by_type(column: Values) -> Iterator[tuple[type, Mask]]:
    types = list(map(type, column))
    distinct = set(types)
    each = objects(types) if len(distinct) > 1 else None
    for kind in distinct:
        yield kind, np.ones(len(column), bool) if each is None else each == objects([kind])


def all_text(column: Values) -> bool:
    try:
        "".join(column)
    except TypeError:
        return False
    return True


def all_null(column: Values) -> bool:
    return not column or (column[0] is None and column.count(None) == len(column))


def is_blank(column: Objects) -> Mask:
    """Absent, null or empty text. Zero and false are values."""
    blank = ~column.astype(bool)
    false = column[blank]
    if not all_null(false.tolist()):
        blank[blank] = (false == objects([None])) | (false == "")
    return blank


def as_text(column: Values, booleans: bool = False) -> list[str]:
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
    written: list[str] = texts.tolist()
    return written


def spelled(column: Values, nested: str = "") -> list[str]:
    """Spell every number and boolean as text. A list or an object that is not empty becomes `nested`."""
    if all_text(column):
        return column
    return [
        value if type(value) is str else "" if value is None else _spell(value, nested) for value in column
    ]


def _spell(value: object, nested: str) -> str:
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, int):
        return str(value)
    if isinstance(value, float | Decimal):
        number = float(value)
        if not math.isfinite(number):
            return ""
        return str(int(number)) if number.is_integer() and abs(number) < _EXACT else repr(number)
    return nested if value else ""


def as_numbers(column: Values, quoted: bool = True) -> NDArray[np.float64]:
    """Each value as a number, or NaN if it is none. With `quoted`, text may spell one."""
    each = objects(column)
    numbers = np.full(len(column), np.nan)
    for kind, where in by_type(column):
        if kind is float:
            numbers[where] = each[where]
        elif kind in (int, Decimal):
            numbers[where] = attempt(float, each[where].tolist(), lambda _: np.inf)
        elif kind is str and quoted:
            numbers[where] = attempt(float, each[where].tolist(), lambda _: np.nan)
    return numbers
