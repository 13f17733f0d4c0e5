"""JSON Lines: flat objects, and the worker's own messages, whose counts are nested."""

from codecs import BOM_UTF8
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import msgspec
import polars as pl

from orts_worker.messages.errors import InvalidInput
from orts_worker.offline.findings import Findings
from orts_worker.offline.reading.tables import CHUNK_ROWS, Named, Table, estimate_lines, open_bytes

_MESSAGE_TYPES = ("exposure", "conversion", "link", "counts")
_MESSAGE_KEYS = ("type", "experiment", "arm", "unit", "time", "goal", "value", "id", "other")
_SAMPLE_LINES = 10_000
_PIECE_LINES = 10_000
_decode_object = msgspec.json.Decoder(dict[str, Any]).decode


class JsonLines(Table):
    """As it is read, the lines that hold a whole batch are gathered in `batches`, with their rows."""

    def __init__(self, path: Path, named: Named, first_row: int, findings: Findings) -> None:
        with open_bytes(path) as file:
            head = list(islice(file, _SAMPLE_LINES))
        sample = [message for line in head if (message := _as_object(line.decode("utf-8-sig")))]
        if not sample or head[0].lstrip().startswith(b"["):
            raise InvalidInput(f"{path} is not JSON Lines: one object on each line, as `jq -c` writes them")
        self.native = any(message.get("type") in _MESSAGE_TYPES or _is_batch(message) for message in sample)
        keys = [key for message in sample for key in message]
        if self.native:
            # A kind of message that first appears after the sample must not lose its fields.
            keys = [*_MESSAGE_KEYS, *(header for _, header in named if header in keys)]
        lines = pl.scan_lines(path, name="text", glob=False).with_row_index("line", 1)
        if head[0].startswith(BOM_UTF8):
            lines = lines.with_columns(pl.col("text").str.strip_prefix("\ufeff"))
        lines = lines.filter(pl.col("text").str.contains(r"\S"))
        super().__init__(path, list(dict.fromkeys(keys)), lines, estimate_lines(path, b"".join(head)))
        self.batches: list[tuple[int, str]] = []
        self._first_row = first_row
        self._findings = findings

    def chunks(self, columns: Sequence[str]) -> Iterator[pl.DataFrame]:
        keys = {column: self.headers[int(column)] for column in columns}
        fields = pl.col("text").str.json_decode(pl.Struct(dict.fromkeys(keys.values(), pl.String)))
        cells = [pl.col("fields").struct.field(key).alias(column) for column, key in keys.items()]

        def decode(lines: pl.DataFrame) -> pl.DataFrame:
            # Pieces that fit the processor's cache are decoded nearly twice as fast.
            pieces = [piece.lazy() for piece in lines.iter_slices(_PIECE_LINES)] or [lines.lazy()]
            decoded = [piece.with_columns(fields=fields).select("line", *cells) for piece in pieces]
            return pl.concat(pl.collect_all(decoded, engine="in-memory"))

        for lines in self.cells.collect_batches(chunk_size=CHUNK_ROWS):
            flat = self._without_batches(lines) if self.native else lines
            try:
                yield decode(flat)
            except pl.exceptions.PolarsError:
                yield decode(self._without_broken(flat, list(keys.values())))

    def _without_batches(self, lines: pl.DataFrame) -> pl.DataFrame:
        likely = lines.filter(pl.col("text").str.contains('"arms"', literal=True)).rows()
        found = {line: text for line, text in likely if _is_batch(_as_object(text) or {})}
        self.batches += [(self._first_row + line, text) for line, text in found.items()]
        return lines.filter(~pl.col("line").is_in(list(found))) if found else lines

    def _without_broken(self, lines: pl.DataFrame, keys: list[str]) -> pl.DataFrame:
        sound = []
        for line, text in lines.iter_rows():
            message = _as_object(text)
            nested = [key for key in keys if message and isinstance(message.get(key), dict | list)]
            sound.append(message is not None and not nested)
            if not sound[-1]:
                cause = f"{nested[0]!r} is not text or a number" if nested else "not a JSON object"
                self._findings.unreadable([self._first_row + line], cause, text)
        return lines.filter(pl.Series(sound))


def _is_batch(message: dict[str, Any]) -> bool:
    """A counts message, or one of the audit log, which has no type."""
    return "arms" in message and message.get("type", "counts") == "counts"


def _as_object(text: str) -> dict[str, Any] | None:
    try:
        return _decode_object(text)
    except (msgspec.DecodeError, RecursionError):
        return None
