"""Reads the spellings of an event's time into microseconds from the Unix epoch."""

import re
from array import array
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime
from numbers import Integral
from operator import index
from typing import Any

import numpy as np
from numpy.typing import NDArray

from orts_worker.messages.errors import InvalidInput
from orts_worker.messages.formats.columns import Integers, Mask, Values, all_null, by_type, lengths, objects
from orts_worker.messages.formats.wording import not_a_time
from orts_worker.messages.times import MILLISECOND, SECOND, from_datetime

UNREADABLE = -(2**63)

# Between 1973 and 5138 no number is a time in two units, so its size gives its unit.
_UNIT_BOUNDS = np.array([10**11, 10**14, 10**17])
_MULTIPLIERS = np.array([SECOND, MILLISECOND, 1, 1])
_DIVISORS = np.array([1, 1, 1, 1000])
_LARGEST = 9 * 10**18

_NUMBER = re.compile(r"-?\d{1,19}(\.\d{1,12})?", re.ASCII)
_LEAP_SECOND = re.compile(r"(?<=[T ]\d\d:\d\d:)60(\.\d+)?")
_MONTH_STARTS = np.arange("2000-01", "2100-02", dtype="M8[M]").astype("M8[D]").astype(np.int64)
_DIGITS = [0, 1, 2, 3, 5, 6, 8, 9, 11, 12, 14, 15, 17, 18]
_TO_SECONDS = len("2027-01-04T10:02:11")
_TO_NANOSECONDS = len("2027-01-04T10:02:11.123456789")
_OFFSET = len("+01:00")


def parse_time(value: str | float) -> int:
    time = int(parse_times([value])[0])
    if time == UNREADABLE:
        raise InvalidInput(not_a_time("time", value))
    return time


def parse_times(values: Sequence[object] | NDArray[Any]) -> Integers:
    """Read RFC 3339 and Unix times, in any mix. What is no time becomes `UNREADABLE`."""
    if isinstance(values, np.ndarray) and values.dtype.kind in "if":
        return _from_numbers(values.astype(np.float64 if values.dtype.kind == "f" else np.int64, copy=False))
    column: Values = values if isinstance(values, list) else list(values)
    if all_null(column):
        return np.full(len(column), UNREADABLE)
    # A column is nearly always of one type, and trying that costs less than checking it.
    with suppress(TypeError):
        return _from_texts(column) if isinstance(column[0], str) else _from_integers(column)
    each = objects(column)
    times = np.full(len(column), UNREADABLE)
    for kind, where in by_type(column):
        if issubclass(kind, str):
            times[where] = _from_texts(each[where].tolist())
        elif issubclass(kind, float):
            times[where] = _from_numbers(each[where].astype(np.float64))
        elif kind is not bool and issubclass(kind, Integral):
            times[where] = _from_integers(each[where].tolist())
    return times


def _from_integers(integers: list[int]) -> Integers:
    """Raises TypeError unless every one is an integer."""
    try:
        packed = array("q", integers)
    except OverflowError:
        packed = array("q", [min(max(integer, -1), _LARGEST) for integer in map(index, integers)])
    numbers = np.frombuffer(packed, np.int64)
    if numbers.min() <= 1 and bool in map(type, integers):
        raise TypeError("true and false are not times")
    return _from_numbers(numbers)


def _from_numbers(numbers: NDArray[Any]) -> Integers:
    readable = (numbers >= 0) & (numbers < _LARGEST)
    numbers = np.where(readable, numbers, 0)
    whole = numbers.astype(np.int64)
    unit = np.searchsorted(_UNIT_BOUNDS, whole, side="right")
    times = whole * _MULTIPLIERS[unit] // _DIVISORS[unit]
    if numbers.dtype.kind == "f":
        # Only what is left over is scaled as a float, so that no digit is lost.
        left_over = (numbers - whole) * _MULTIPLIERS[unit] + whole % _DIVISORS[unit] / _DIVISORS[unit]
        times += np.rint(left_over).astype(np.int64)
    return np.where(readable, times, UNREADABLE)


def _from_texts(texts: list[str]) -> Integers:
    """Raises TypeError unless every one is text."""
    times, usual = _from_rfc3339(texts)
    if usual.all():
        return times
    numbers = {}
    for place in np.flatnonzero(~usual).tolist():
        text = texts[place].strip()
        if number := _NUMBER.fullmatch(text):
            numbers[place] = float(text) if number[1] else int(text)
        else:
            times[place] = _from_iso8601(text)
    times[list(numbers)] = parse_times(list(numbers.values()))
    return times


def _from_iso8601(text: str) -> int:
    spelled = _LEAP_SECOND.sub("59.999999", text.upper().removesuffix(" UTC"))
    try:
        return from_datetime(datetime.fromisoformat(spelled))
    except ValueError:
        return UNREADABLE


def _from_rfc3339(texts: list[str]) -> tuple[Integers, Mask]:
    """Read this century's usual spellings by position, several times faster than through `datetime`.

    The mask says which texts were read.
    """
    characters = b" " * _OFFSET + "".join(texts).encode("ascii", "replace") + b" " * _TO_NANOSECONDS
    sizes = lengths(texts)
    ends = np.cumsum(sizes)
    head = _across(characters, ends - sizes + _OFFSET, _TO_NANOSECONDS)
    zone_size, offset = _zones(_across(characters, ends, _OFFSET))
    size = sizes - zone_size

    digits = head[_DIGITS] - ord("0")
    century, year, month, day, hour, minute, second = (digits[::2] * 10 + digits[1::2]).astype(np.int32)
    places = np.arange(_TO_SECONDS + 1, _TO_NANOSECONDS)[:, None]
    fraction = (head[_TO_SECONDS + 1 :] - ord("0")) * (places < size)
    months = (year * 12 + month - 1).clip(0, len(_MONTH_STARTS) - 2)
    days = _MONTH_STARTS[months] + day - 1

    usual = (digits.max(axis=0) <= 9) & (fraction.max(axis=0) <= 9)
    usual &= (head[4] == ord("-")) & (head[7] == ord("-")) & (head[13] == ord(":")) & (head[16] == ord(":"))
    usual &= (head[10] == ord("T")) | (head[10] == ord(" "))
    usual &= (size == _TO_SECONDS) | (
        (head[_TO_SECONDS] == ord(".")) & (size > _TO_SECONDS + 1) & (size <= _TO_NANOSECONDS)
    )
    usual &= (century == 20) & (month >= 1) & (month <= 12) & (day >= 1) & (days < _MONTH_STARTS[months + 1])
    usual &= (hour < 24) & (minute < 60) & (second < 60)

    pairs = (fraction[0:6:2] * 10 + fraction[1:6:2]).astype(np.int32)
    seconds = days * 86_400 + ((hour * 60 + minute - offset) * 60 + second)
    return seconds * SECOND + ((pairs[0] * 100 + pairs[1]) * 100 + pairs[2]), usual


def _across(characters: bytes, starts: Integers, width: int) -> NDArray[np.uint8]:
    """Row i holds the i-th character after each start."""
    windows = np.ndarray(len(characters) - width + 1, f"V{width}", characters, strides=1)
    return windows[starts].view(np.uint8).reshape(-1, width).T.copy()


def _zones(tail: NDArray[np.uint8]) -> tuple[Integers, Integers]:
    """How many of the last six characters are a zone, and its offset in minutes."""
    colon = tail[3] == ord(":")
    lead = np.where(colon, tail[:3], tail[1:4])
    digits = np.concatenate([lead[1:], tail[4:]]) - ord("0")
    hours, minutes = (digits[::2] * 10 + digits[1::2]).astype(np.int32)
    sign = (lead[0] == ord("+")).astype(np.int32) - (lead[0] == ord("-"))
    sign *= (digits.max(axis=0) <= 9) & (hours < 24) & (minutes < 60)
    return abs(sign) * (len("+0100") + colon) + (tail[5] == ord("Z")), sign * (hours * 60 + minutes)
