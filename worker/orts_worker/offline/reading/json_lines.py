"""Reads JSON Lines and JSON arrays: flat objects, and the worker's own messages, whose counts are nested."""

import json
from codecs import BOM_UTF8
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import chain
from typing import Any, TypeVar

import msgspec
import numpy as np
import polars as pl

from orts_worker.counting.table import Mask
from orts_worker.messages.errors import InvalidInput
from orts_worker.offline.notes import ReadingNotes
from orts_worker.offline.reading.fields import prefixes, wanted_paths
from orts_worker.offline.reading.options import ReadOptions
from orts_worker.offline.reading.table import InputFile, InputTable, explained
from orts_worker.offline.recording import read_ahead

_Value = TypeVar("_Value")
_MESSAGE_TYPES = ("exposure", "conversion", "link", "counts")
_MESSAGE_KEYS = ("type", "experiment", "arm", "unit", "time", "goal", "value", "id", "other")
_BLOCK_BYTES = 1 << 23
_SAMPLE_BYTES = 1 << 18
_MOST_KEYS = 10_000
_OBJECT, _ARRAY = msgspec.json.Decoder(dict[str, Any]), msgspec.json.Decoder(list[msgspec.Raw])
_decode_keys = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode_lines
_encode_lines = msgspec.json.Encoder().encode_lines


def number_lines(file: InputFile, notes: ReadingNotes) -> int:
    """Return the row of the first line. A JSON array, or lines that end in CR, are first rewritten."""
    start = next(blocks(file, 1 << 10), b"").strip()
    if is_array := start.startswith(b"["):
        try:
            items = _decode(file.read().removeprefix(BOM_UTF8), _ARRAY)
        except (json.JSONDecodeError, RecursionError) as error:
            raise InvalidInput(f"{file.path} is neither JSON Lines nor one JSON array: {error}") from None
        # JSON has no raw NUL, and no line break inside a string.
        file.content, file.gzipped = b"\0".join(items).translate(bytes.maketrans(b"\n\0", b" \n")), False
    elif b"\r" in start and b"\n" not in start:
        file.content, file.gzipped = b"\n".join(file.read().splitlines()), False
    return notes.first_row(file.path.name, "item" if is_array else "line") + 1


def blocks(file: InputFile, size: int = _BLOCK_BYTES) -> Iterator[bytes]:
    """Runs of whole lines."""
    with file.open() as stream:
        while block := stream.read(size):
            yield (block + stream.readline()).removeprefix(BOM_UTF8)


class JsonTable(InputTable):
    """A table whose headers are its lines' keys. Lines that hold a whole batch go to `batches` as it is read.

    Native messages are read for their own keys and for those that an option or an experiment names.
    """

    def __init__(self, file: InputFile, options: ReadOptions, notes: ReadingNotes) -> None:
        self._first_row = number_lines(file, notes)
        self.batches: dict[int, dict[str, Any]] = {}
        if not (head := _objects(next(blocks(file, _SAMPLE_BYTES), b""))):
            raise InvalidInput(
                f"{file.path} is neither JSON Lines, with one object on each line, nor an array of objects"
            )
        self._head = _encode_lines(head)
        self._unmet = {*_MESSAGE_KEYS, "arms"}.difference(*head)
        if any(("unit" in each and each.get("type") in _MESSAGE_TYPES) or _is_batch(each) for each in head):
            wanted = [{column.header} for column in options.columns if column.header]
            wanted += [{*prefixes(path), name or path} for path, name in wanted_paths(options).items()]
            # A large file need not be searched if its first lines have them all.
            found = list(dict.fromkeys(chain(_MESSAGE_KEYS, *head)))
            found = found if all(names.intersection(found) for names in wanted) else _all_keys(file)
            keys = [*_MESSAGE_KEYS, *filter(set().union(*wanted).__contains__, found)]
        else:
            keys = _all_keys(file)
        super().__init__(file, options, notes, list(dict.fromkeys([*keys, *file.partitions])), pl.LazyFrame())

    def chunks(self, positions: Sequence[int], most: int | None = None) -> Iterator[pl.DataFrame]:
        first = self._first_row
        with explained(self):
            # Reading and counting take one core, so they go on beside the parsing, which takes all.
            texts = [self._head] if most else blocks(self.file)
            for block, lines in read_ahead((text, np.count_nonzero(_ends(text)) + 1) for text in texts):
                cells, rows = None, np.arange(lines)
                with suppress(pl.exceptions.PolarsError):
                    cells = self._columns_of(block, positions)
                if cells is not None and len(cells) < lines:
                    # polars passes over blank lines. The shortest object takes three bytes with its line end.
                    ends = np.flatnonzero(_ends(block))
                    rows = np.flatnonzero(np.diff(ends, prepend=-1, append=len(block)) > 2)
                if cells is None or (not most and (len(cells) != len(rows) or cells["arms"].count())):
                    flat = self._flat_objects(block, first)
                    rows = np.array(list(flat), np.int64) - first
                    cells = self._columns_of(_encode_lines(flat.values()), positions)
                yield cells.with_columns(row=first + rows).drop("arms")
                first += int(lines)

    def _columns_of(self, lines: bytes, positions: Sequence[int]) -> pl.DataFrame:
        """An object or a list in a cell comes as its JSON."""
        keys = {str(at): self.headers[at] for at in positions} | {"arms": "arms"}
        # A key that no line has is far cheaper to read as null, and a value under it is then an error.
        schema = {key: pl.Null if key in self._unmet else pl.String for key in keys.values()}
        try:
            cells = pl.read_ndjson(lines, schema=schema) if lines else pl.DataFrame(schema=schema)
        except pl.exceptions.PolarsError:
            if not self._unmet:
                raise
            self._unmet = set()
            return self._columns_of(lines, positions)
        texts = {key: cells[key].cast(pl.String) for key in schema}
        for key in self.file.partitions.keys() & schema.keys():
            texts[key] = texts[key].fill_null(self.file.partitions[key])
        return pl.DataFrame({column: texts[key] for column, key in keys.items()})

    def _flat_objects(self, block: bytes, first_row: int) -> dict[int, dict[str, Any]]:
        """Sort out a block that has blank lines, broken ones or batches, and return the rest by row."""
        flat = {}
        for row, line in enumerate(block.decode().split("\n"), first_row):
            if (message := _as_object(line)) is None:
                self.notes.unreadable([row] if line.strip() else [], "not a JSON object", line)
            elif _is_batch(message):
                self.batches[row] = message
            else:
                if "NaN" in line or "Infinity" in line:
                    self.note("JSON has no NaN or Infinity, so they were taken as blank.")
                flat[row] = message
        return flat


def _ends(block: bytes) -> Mask:
    """Which bytes end a line that another follows."""
    ends: Mask = np.frombuffer(block, np.uint8)[:-1] == ord("\n")
    return ends


def _all_keys(file: InputFile) -> list[str]:
    """The keys of every line, since one that a file first has near its end may be the outcome."""
    keys: dict[str, None] = {}
    for block in blocks(file, _SAMPLE_BYTES):
        try:
            messages = _decode_keys(block)
        except (msgspec.DecodeError, RecursionError):
            messages = _objects(block)
        if not keys.keys() >= set().union(*messages):
            keys |= dict.fromkeys(chain.from_iterable(messages))
        if len(keys) > _MOST_KEYS:
            raise InvalidInput(f"{file.path} has over {_MOST_KEYS:,} keys, so its lines are not rows")
    return list(keys)


def _is_batch(message: dict[str, Any]) -> bool:
    """A counts message, or one of the audit log, which has no type."""
    return isinstance(message.get("arms"), dict) and message.get("type", "counts") == "counts"


def _objects(block: bytes) -> list[dict[str, Any]]:
    return list(filter(None, map(_as_object, block.decode().split("\n"))))


def _as_object(text: str) -> dict[str, Any] | None:
    with suppress(ValueError, RecursionError):
        return _decode(text, _OBJECT)
    return None


def _decode(text: str | bytes, decoder: "msgspec.json.Decoder[_Value]") -> _Value:
    with suppress(msgspec.DecodeError):
        return decoder.decode(text)
    # Python's own encoder writes NaN for a missing number.
    return decoder.decode(msgspec.json.encode(json.loads(text)))
