"""Parses records' bytes into a layout's structs, and says why where it cannot."""

import re
from codecs import BOM_UTF8
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import msgspec

from orts_worker.messages.errors import InvalidInput
from orts_worker.messages.formats.columns import attempt
from orts_worker.messages.formats.layout import KeysInUse
from orts_worker.messages.formats.registry import Registry
from orts_worker.messages.limits import MAX_RECORD_BYTES

_ESCAPES = re.compile(rb"\\(?:ud[89ab]\w\w\\ud[c-f]\w\w|(?P<half>ud[89a-f]\w\w)|.)", re.IGNORECASE)
_STRING_OR_NON_FINITE = re.compile(rb'("[^"\\]*(?:\\.[^"\\]*)*"?)|NaN|Infinity')
# Python refuses to read a whole number of more than 4,300 digits. A tenth as many are as far out of range.
_ENDLESS_DIGITS = re.compile(rb"(?<!\d)(\d{400})\d+")


class Parsed:
    """One struct for each record, gathered a few records at a time so that their bytes can be dropped."""

    def __init__(self, layout: KeysInUse, parse: Callable[[bytes], Any], registry: Registry) -> None:
        self.structs: list[Any] = []
        # Of the records, in bytes.
        self.size = 0
        # The cause for each row whose struct is not to be used.
        self.causes: dict[int, str] = {}
        # The value of each row that `parse`, which reads only the usual records, has refused.
        self.unusual: dict[int, bytes | None] = {}
        self._layout, self._parse, self._registry = layout, parse, registry

    def add(self, values: Sequence[bytes | None]) -> None:
        start = len(self.structs)
        # A tombstone has no value.
        texts: Sequence[Any] = values if all(values) else [value or b"" for value in values]
        size = sum(map(len, texts))
        self.size += size
        if size > MAX_RECORD_BYTES:
            texts = [text if len(text) <= MAX_RECORD_BYTES else b"" for text in texts]

        def defer(place: int) -> Any:
            self.unusual[start + place] = values[place]
            return self._layout.empty

        self.structs += attempt(self._parse, texts, defer)

    def finish(self) -> None:
        """Parse the unusual records. They go together, since the registry's time limit is for one look-up."""
        self._registry.look_up(
            value for value in self.unusual.values() if value and len(value) <= MAX_RECORD_BYTES
        )
        for row, value in self.unusual.items():
            try:
                self.structs[row] = self._parse_unusual(value or b"")
            except InvalidInput as error:
                self.causes[row] = str(error)

    def _parse_unusual(self, value: bytes) -> Any:
        if len(value) > MAX_RECORD_BYTES:
            raise InvalidInput(f"the record has {len(value):,} bytes, and the limit is {MAX_RECORD_BYTES:,}")
        content = self._registry.unframe(value)
        layout = self._layout
        return parse_object(content, layout) if isinstance(content, bytes) else _convert(content, layout)


def parse_object(text: bytes, layout: KeysInUse) -> Any:
    """Parse JSON that may be faulty in the fields that are not needed."""
    with suppress(ValueError, RecursionError):
        return layout.parse(text)
    # JavaScript leaves half a character where it cuts a text short. msgspec refuses that even in a field that
    # it skips, whereas an invalid byte matters only in one that it reads.
    text = _ESCAPES.sub(lambda escape: b"\xff" if escape["half"] else escape[0], text.removeprefix(BOM_UTF8))
    if b"NaN" in text or b"Infinity" in text:
        # Python writes these, though JSON has no such numbers.
        text = _STRING_OR_NON_FINITE.sub(lambda token: token[1] or b"1e999", text)
    try:
        layout.essential.parse_any_number(text)
        return layout.parse_any_number(_ENDLESS_DIGITS.sub(rb"\1", text).decode(errors="replace"))
    except RecursionError:
        raise InvalidInput("the record is nested deeper than can be parsed") from None
    except ValueError as error:
        raise InvalidInput(_why_unreadable(text, error)) from None


def _convert(datum: object, layout: KeysInUse) -> Any:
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
    return f"the record is not JSON: {problem}"
