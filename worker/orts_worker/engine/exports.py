"""The file that holds one experiment's whole state: a header, the parts, and a checksum of them."""

import gzip
import struct
import zlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import chain
from typing import BinaryIO, Generic, TypeVar

import msgspec
from msgspec import Struct
from xxhash import xxh3_64

from orts_worker.counting.parts import Part, dump
from orts_worker.counting.transfer import UNNAMED
from orts_worker.engine import format_1
from orts_worker.engine.log.records import Command, Declaration, ExportEnd, Import
from orts_worker.engine.log.versions import format_of, open_versioned, versioned
from orts_worker.engine.shard import Shard
from orts_worker.messages.errors import Failure, InvalidInput

# No part of an experiment has such a name.
_HEADER, _CHECKSUM = "\0header", "\0checksum"
# The lengths of a part's name and of its data.
_FRAME = struct.Struct("<HI")

_P = TypeVar("_P", bound=Part)


class SourceTopic(Struct):
    """An event topic, with Kafka's id of it and the offset up to which each partition had been read."""

    name: str
    id: str
    offsets: list[int]


@dataclass
class Export(Generic[_P]):
    """One experiment, with all its events up to `time`. Those from then on may be missing."""

    experiment: str
    declaration: Declaration
    parts: Mapping[str, _P]
    time: int = 0
    sources: list[SourceTopic] = field(default_factory=list)

    def compared_with(self, topic_ids: Mapping[str, str]) -> tuple[ExportEnd, list[str]]:
        """Where it ends in those of a deployment's event topics that it had read, and the others' ids."""
        same = {topic.name: topic.offsets for topic in self.sources if topic_ids.get(topic.name) == topic.id}
        others = [topic.id for topic in self.sources if topic.name not in same]
        return ExportEnd(self.time, same), others if self.sources else [UNNAMED]


class _ExportHeader(Struct):
    experiment: str
    declaration: Declaration
    time: int = 0
    sources: list[SourceTopic] = []
    # Only in format 1, where this is the whole file.
    parts: dict[str, bytes] = {}


def export_blocks(export: Export[_P]) -> Iterator[bytes]:
    """The file's content, with one part encoded at a time."""
    header = msgspec.msgpack.encode(
        _ExportHeader(export.experiment, export.declaration, export.time, export.sources)
    )
    checksum = xxh3_64()
    yield versioned(b"")
    for block in _framed(chain([(_HEADER, header)], ((name, dump(p)) for name, p in export.parts.items()))):
        checksum.update(block)
        yield block
    yield from _framed([(_CHECKSUM, checksum.digest())])


def read_export(file: BinaryIO, name: str) -> Export[bytes]:
    """Read a file of any format, and refuse one that a shard could not take."""
    try:
        open_versioned(start := file.read(len(versioned(b""))), name)
        header = _read_format_1(file) if format_of(start) == 1 else _read_parts(file)
        # What goes into the shard log stays there, so it is tried on a shard of our own first.
        trial = Shard()
        trial.fold(Command("", header.experiment, Import(0, 0, dict(header.parts))), 0)
        trial.take_allocations()
    except Failure as failure:
        raise InvalidInput(str(failure)) from None
    except (OSError, EOFError, zlib.error, ValueError, KeyError, TypeError) as error:
        raise InvalidInput(f"{name} is damaged or cut short ({error})") from None
    # Format 1 noted no time, but its closed batches are final.
    time = header.time or trial.experiments[header.experiment].progress().closed_until or 0
    return Export(header.experiment, header.declaration, header.parts, time, header.sources)


def _read_format_1(file: BinaryIO) -> _ExportHeader:
    header = msgspec.msgpack.decode(gzip.decompress(file.read()), type=_ExportHeader)
    header.parts = dict(format_1.upgrade_export(header.experiment, header.parts))
    return header


def _read_parts(file: BinaryIO) -> _ExportHeader:
    parts, checksum = dict(_unframed(file)), xxh3_64()
    expected = parts.pop(_CHECKSUM, None)
    for block in _framed(parts.items()):
        checksum.update(block)
    if checksum.digest() != expected:
        raise ValueError("it fails its checksum")
    header = msgspec.msgpack.decode(parts.pop(_HEADER), type=_ExportHeader)
    header.parts = parts
    return header


def _framed(parts: Iterable[tuple[str, bytes]]) -> Iterator[bytes]:
    for name, data in parts:
        yield _FRAME.pack(len(name.encode()), len(data)) + name.encode()
        yield data


def _unframed(file: BinaryIO) -> Iterator[tuple[str, bytes]]:
    def exactly(size: int, begun: bytes = b"") -> bytes:
        if len(data := begun or file.read(size)) < size:
            raise EOFError("it ends within a part")
        return data

    while frame := file.read(_FRAME.size):
        name_size, size = _FRAME.unpack(exactly(_FRAME.size, frame))
        yield exactly(name_size).decode(), exactly(size)
