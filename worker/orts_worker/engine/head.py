"""What a shard keeps beside its experiments, the messages that it has ready, and the names of its parts."""

from collections.abc import Mapping
from urllib.parse import quote, unquote

import msgspec
from msgspec import Struct, field
from msgspec.structs import replace

from orts_worker.counting.parts import Parts, Stored
from orts_worker.counting.watermark import Watermark
from orts_worker.engine.amending import Audited
from orts_worker.engine.log.records import Command
from orts_worker.messages.outputs import Change, ClosedBatch, Rejected

HEAD, JOIN, INBOX, PIECES = "shard", "join", "inbox", "pieces"
EXPERIMENT, IMPORT = "experiment:", "import:"


class Reply(Struct):
    """A shard's answer to one command."""

    command: str
    text: str
    refused: bool = False


class Outbox(Struct):
    """The messages that a shard has ready to publish, other than allocations."""

    batches: list[ClosedBatch] = []
    rejected: list[Rejected] = []
    replies: list[Reply] = []
    # Entries for the history topic, each with its experiment.
    changes: list[tuple[str, Change]] = []

    def __bool__(self) -> bool:
        return bool(self.batches or self.rejected or self.replies or self.changes)


class Head(Struct):
    """The part of a shard's state that belongs to no one experiment."""

    watermark: Watermark = field(default_factory=Watermark, name="clock")
    # The latest timestamp of the shard log. The other times here are on this clock too.
    now: int = 0
    # Of the allocation that was published last.
    version: int = 0
    previewed_at: int = 0
    # Since this time the fastest partition has been past the end of a period that has not been previewed.
    outrun_at: int | None = None
    counted_at: int = 0
    # Rows that have come since the runs were last tidied.
    untidied: int = 0
    tidy_deferred: bool = False
    # Each experiment's last `Define.revision`. Removed ones stay, so that a late `Define` cannot revive one.
    revisions: dict[str, int] = {}
    # What removed experiments have left on the audit topic.
    audited: dict[str, Audited] = {}
    # Commands whose events have yet to come.
    waiting: list[Command] = []
    # Experiments whose latest allocation, or removal, has not been handed out.
    unannounced: set[str] = set()

    def parts(self) -> Parts:
        parts = {name: getattr(self, name) for name in _STORED_APART}
        parts["head"] = replace(self, **{name: {} for name in _STORED_APART})
        return {name: msgspec.msgpack.encode(part) for name, part in parts.items()}

    @classmethod
    def load(cls, stored: Stored) -> "Head":
        head = msgspec.msgpack.decode(stored["head"], type=cls) if stored else cls()
        for name in _STORED_APART.keys() & stored.keys():
            setattr(head, name, msgspec.msgpack.decode(stored[name], type=_STORED_APART[name]))
        return head


# These are most of the head, and seldom change.
_STORED_APART = {"revisions": dict[str, int], "audited": dict[str, Audited]}


def folder_of(name: str, kind: str = EXPERIMENT) -> str:
    return kind + quote(name, safe="")


def of_kind(kind: str, folders: Mapping[str, Stored]) -> dict[str, Stored]:
    """The folders whose names begin with `kind`, by the rest of the name."""
    return {unquote(name.removeprefix(kind)): own for name, own in folders.items() if name.startswith(kind)}
