"""Parses records' bytes into a layout's structs, and says why where it cannot."""

import re
from codecs import BOM_UTF8
from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np

from orts_worker.messages.errors import InvalidInput
from orts_worker.messages.formats.columns import Integers, attempt, lengths
from orts_worker.messages.formats.layout import Layout
from orts_worker.messages.formats.registry import Registry
from orts_worker.messages.limits import MAX_NESTING, MAX_RECORD_BYTES

_TOO_DEEP = f"the record is nested deeper than the limit of {MAX_NESTING}"
_ESCAPES = re.compile(rb"\\(?:ud[89ab]\w\w\\ud[c-f]\w\w|(?P<half>ud[89a-f]\w\w)|.)", re.IGNORECASE)
_STEPS = np.zeros(256, np.int8)
_STEPS[list(b"[{")], _STEPS[list(b"]}")] = 1, -1


def parse_records(
    values: Sequence[bytes | None], layout: Layout, registry: Registry
) -> tuple[list[Any], dict[int, str]]:
    """One struct for each record, and the cause for each row whose struct is not to be used."""
    causes: dict[int, str] = {}
    texts = list(filter(None, values))
    if len(texts) < len(values):
        texts = [value or b"" for value in values]
    sizes = lengths(texts)
    for row in np.flatnonzero(sizes > MAX_RECORD_BYTES).tolist():
        causes[row] = f"the record has {sizes[row]:,} bytes, and the limit is {MAX_RECORD_BYTES:,}"
        texts[row], sizes[row] = b"{}", 2

    nested = _with_many_brackets(texts, sizes)
    failed: list[int] = []

    def defer(row: int) -> Any:
        failed.append(row)
        return layout.empty

    structs = attempt(layout.parse, texts, defer)
    registry.look_up(texts[row] for row in failed)
    for row in failed:
        try:
            content = registry.unframe(texts[row])
            if isinstance(content, bytes):
                texts[row], structs[row] = content, parse_object(content, layout)
            else:
                texts[row], structs[row] = b"", _convert(content, layout)
        except InvalidInput as error:
            causes[row] = str(error)
    for row in nested:
        if row not in causes and _depth(texts[row]) > MAX_NESTING:
            causes[row] = _TOO_DEEP
    return structs, causes


def parse_object(text: bytes, layout: Layout) -> Any:
    # JavaScript leaves half a character where it cuts a text short. msgspec refuses that even in a field that
    # it skips, whereas an invalid byte matters only in one that it reads.
    text = _ESCAPES.sub(lambda escape: b"\xff" if escape["half"] else escape[0], text.removeprefix(BOM_UTF8))
    try:
        return layout.parse_any_number(text)
    except RecursionError:
        raise InvalidInput(_TOO_DEEP) from None
    except ValueError as error:
        raise InvalidInput(_why_unreadable(text, error)) from None


def _convert(datum: object, layout: Layout) -> Any:
    try:
        return msgspec.convert(datum, layout.struct)
    except msgspec.ValidationError:
        raise InvalidInput("the Avro value is not a record of the shape that the format reads") from None


def _why_unreadable(text: bytes, error: ValueError) -> str:
    if not text.strip():
        return "the record is empty"
    try:
        text.decode()
    except UnicodeDecodeError as invalid:
        return f"the record is not valid UTF-8 (byte {invalid.start})"
    problem = str(error).removeprefix("JSON is malformed: ")
    if problem.startswith("Expected `object`"):
        return "the record is not a JSON object"
    if isinstance(error, msgspec.ValidationError):
        return "the record holds a number that is too large to read"
    if (place := re.search(r"\(byte (\d+)\)", problem)) and text.startswith((b"NaN", b"Inf"), int(place[1])):
        problem = "NaN and Infinity are not finite numbers"
    return f"the record is not JSON: {problem}"


def _with_many_brackets(texts: list[bytes], sizes: Integers) -> list[int]:
    """The few rows that could be too deep. Valid JSON needs two brackets for each level."""
    if sizes.max(initial=0) <= 2 * MAX_NESTING:
        return []
    characters = np.frombuffer(bytearray().join(texts), np.uint8)
    # `[` and `{` differ in one bit.
    characters |= 0x20
    openers = np.equal(characters, ord("{"), out=characters.view(bool)).nonzero()[0]
    before = np.searchsorted(openers, np.cumsum(sizes))
    rows: list[int] = (np.diff(before, prepend=0) > MAX_NESTING).nonzero()[0].tolist()
    return rows


def _depth(text: bytes) -> int:
    outside_strings = b"".join(_ESCAPES.sub(b"", text).split(b'"')[::2])
    return int(_STEPS[np.frombuffer(outside_strings, np.uint8)].cumsum().max(initial=0))
