"""A shard as flat fields of bytes, and the least that must be written to bring them up to date."""

from collections.abc import Iterator, Mapping

import msgspec
from msgspec import Struct
from xxhash import xxh3_64_intdigest

from orts_worker.counting.parts import Part, Stored, dump
from orts_worker.engine.log.versions import decode_versioned, versioned
from orts_worker.engine.shard import Shard
from orts_worker.messages.errors import Failure
from orts_worker.turns import give_way

FOOTER = "seal"
# Larger bytes are compared by their digest alone, so that we keep none alive that the shard has let go.
_KEPT_BYTES = 1 << 16


class Footer(Struct):
    """The last field of a checkpoint, which says where it is in the log and that it is whole."""

    # The next record of the shard log to fold.
    offset: int
    # The XOR of every other field's digest, so that a missing field shows as well as a damaged one.
    checksum: int


def read_footer(data: bytes) -> Footer:
    return decode_versioned(msgspec.msgpack.Decoder(Footer), data, "the stored state")


class Checkpointer:
    """Turns a shard into the fields of a checkpoint, and back.

    It lives as long as `shard`, which it opens from `fields`, or empty if there are none. Fields that are
    damaged or incomplete raise `Failure`.
    """

    def __init__(self, fields: Mapping[str, bytes]) -> None:
        self.offset = self._checksum = self.size = 0
        self._written: dict[str, dict[str, tuple[Part | None, int, int]]] = {}
        folders: dict[str, dict[str, bytes]] = {}
        for field, data in fields.items():
            if field != FOOTER:
                folder, _, name = field.partition("/")
                folders.setdefault(folder, {})[name] = data
                self._record(folder, name, None, data)
                give_way()
        if fields:
            footer = read_footer(fields[FOOTER]) if FOOTER in fields else None
            if footer is None or footer.checksum != self._checksum:
                raise Failure("the stored state is damaged or incomplete")
            self.offset = footer.offset
        self.shard = Shard(dict[str, Stored](folders))

    def take_changes(self, offset: int) -> dict[str, bytes | None]:
        """The fields to write, or with None to delete, now that the log is folded up to `offset`."""
        return dict(self.changes(offset))

    def changes(self, offset: int) -> Iterator[tuple[str, bytes | None]]:
        """The same, encoded one at a time and ending with the footer. Read all before folding any more."""
        for folder, parts in self.shard.take_changes().items():
            written = self._written.setdefault(folder, {})
            for name in written.keys() - parts.keys():
                self._forget(folder, name)
                yield f"{folder}/{name}", None
            for name, part in parts.items():
                old, old_digest, _ = written.get(name, (None, None, 0))
                if part is not old and self._record(folder, name, part, data := dump(part)) != old_digest:
                    yield f"{folder}/{name}", data
            if not parts:
                del self._written[folder]
        self.offset = offset
        yield FOOTER, versioned(msgspec.msgpack.encode(Footer(offset, self._checksum)))

    def _record(self, folder: str, name: str, part: Part | None, data: bytes) -> int:
        self._forget(folder, name)
        digest = xxh3_64_intdigest(data, seed=xxh3_64_intdigest(f"{folder}/{name}".encode()))
        kept = None if isinstance(part, bytes) and len(part) > _KEPT_BYTES else part
        self._written.setdefault(folder, {})[name] = kept, digest, len(data)
        self._checksum ^= digest
        self.size += len(data)
        return digest

    def _forget(self, folder: str, name: str) -> None:
        _, digest, size = self._written.get(folder, {}).pop(name, (None, 0, 0))
        self._checksum ^= digest
        self.size -= size
