"""The file that holds one experiment's whole state."""

import gzip
import zlib

import msgspec
from msgspec import Struct

from orts_worker.engine.log.records import Command, Declaration, Import
from orts_worker.engine.log.versions import open_versioned, versioned
from orts_worker.engine.shard import Shard
from orts_worker.messages.errors import Failure, InvalidInput


class Export(Struct):
    experiment: str
    declaration: Declaration
    parts: dict[str, bytes]


def dump_export(export: Export) -> bytes:
    # Hashes do not compress. Gzip is here for its checksum.
    return versioned(gzip.compress(msgspec.msgpack.encode(export), compresslevel=0, mtime=0))


def load_export(data: bytes, name: str) -> Export:
    try:
        export = msgspec.msgpack.decode(gzip.decompress(open_versioned(data, name)), type=Export)
        # What goes into the shard log stays there, so it is tried on a shard of our own first.
        trial = Shard()
        trial.fold(Command("", export.experiment, Import(0, 0, export.parts)), 0)
        trial.take_allocations()
    except Failure as failure:
        raise InvalidInput(str(failure)) from None
    except (OSError, EOFError, zlib.error, ValueError, KeyError, TypeError) as error:
        raise InvalidInput(f"{name} is damaged or cut short ({error})") from None
    return export
