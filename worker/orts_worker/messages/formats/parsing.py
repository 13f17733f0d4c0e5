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
_ESCAPE = re.compile(rb"\\.")
_STEPS = np.zeros(256, np.int8)
_STEPS[list(b"[{")], _STEPS[list(b"]}")] = 1, -1


def parse_records(
    values: Sequence[bytes | None], layout: Layout, registry: Registry
) -> tuple[list[Any], dict[int, str]]:
    """One struct for each record, and the cause for each row whose struct is not to be used."""
    causes: dict[int, str] = {}
    texts: list[bytes] = [value or b"" for value in values] if None in values else list(values)  # type: ignore[arg-type]
    sizes = lengths(texts)
    for row in np.flatnonzero(sizes > MAX_RECORD_BYTES).tolist():
        causes[row] = f"the record has {sizes[row]:,} bytes, and the limit is {MAX_RECORD_BYTES:,}"
        texts[row], sizes[row] = b"{}", 2

    def recover(row: int) -> Any:
        try:
            content = registry.unframe(texts[row])
            if not isinstance(content, bytes):
                texts[row] = b""
                return _convert(content, layout)
            texts[row] = content
            return parse_object(content, layout)
        except InvalidInput as error:
            causes[row] = str(error)
            return layout.empty

    nested = _with_many_brackets(texts, sizes)
    structs = attempt(layout.parse, texts, recover)
    for row in nested:
        if row not in causes and _depth(texts[row]) > MAX_NESTING:
            causes[row] = _TOO_DEEP
    return structs, causes


def parse_object(text: bytes, layout: Layout) -> Any:
    try:
        return layout.parse_any_number(text.removeprefix(BOM_UTF8))
    except RecursionError:
        raise InvalidInput(_TOO_DEEP) from None
    except ValueError as error:
        raise InvalidInput(_why_unreadable(text, error)) from None


def _convert(datum: object, layout: Layout) -> Any:
    try:
        return msgspec.convert(datum, layout.struct)
    except msgspec.ValidationError:
        raise InvalidInput("the Avro value is not a record") from None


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
    rows = np.flatnonzero(sizes > 2 * MAX_NESTING)
    if len(rows) == 0:
        return []
    # `[` and `{` differ in one bit.
    openers = np.flatnonzero((np.frombuffer(b"".join(texts), np.uint8) | 0x20) == ord("{"))
    counts = np.diff(np.searchsorted(openers, np.cumsum(sizes)), prepend=0)
    return np.flatnonzero(counts > MAX_NESTING).tolist()


def _depth(text: bytes) -> int:
    outside_strings = b"".join(_ESCAPE.sub(b"", text).split(b'"')[::2])
    return int(_STEPS[np.frombuffer(outside_strings, np.uint8)].cumsum().max(initial=0))
