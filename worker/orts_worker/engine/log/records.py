"""The records of the shard log: everything that can change a shard."""

from typing import Literal

import msgspec
import numpy as np
from msgspec import Struct, field
from xxhash import xxh3_64_intdigest

from orts_worker.counting.coverage import Ranges
from orts_worker.counting.watermark import IdleLimits, ProgressReport
from orts_worker.deciding.actions import Disable, Enable, Pause, Resume, UserAction
from orts_worker.engine.log.versions import decode_versioned, format_of, versioned
from orts_worker.messages.definitions import Definition
from orts_worker.messages.events import CONVERSION, EXPOSURE, LINK, UpstreamBatch
from orts_worker.messages.times import DAY

# Ingest accepts a removed arm for this much longer than a shard needs it, to allow for a backlog.
_RETIRED_MARGIN = 7 * DAY


class Declaration(Struct, frozen=True):
    """An experiment as `apply` last left it."""

    definition: Definition
    # When it was first declared. An experiment that is removed and declared again is another one.
    born: int
    # Removed arms whose stragglers still count, with the time of removal.
    retired: dict[str, int] = {}
    # The aliases that those arms had.
    retired_aliases: dict[str, str] = {}
    # Who applied it, and why.
    by: str | None = None
    reason: str | None = None

    def continues(self, earlier: "Declaration") -> bool:
        """Whether what was learnt under `earlier` still means the same. After half an import it may not."""
        return self.born == earlier.born and not self.definition.breaks_with(earlier.definition)

    def changed_to(self, new: Definition, now: int) -> "Declaration":
        old, declared = self.definition, set(new.arms)
        needed_since = now - 2 * old.longest_open_us - _RETIRED_MARGIN
        removed = self.retired | dict.fromkeys(old.arms, now)
        retired = {arm: time for arm, time in removed.items() if arm not in declared and time > needed_since}
        aliases = {
            alias: arm for alias, arm in (self.retired_aliases | old.aliases).items() if arm in retired
        }
        return Declaration(new, self.born, retired, aliases)


class Define(Struct, tag=True):
    """Declares, changes or removes an experiment.

    `revision` is the offset in the definitions topic. With no declaration, the experiment is removed.
    """

    experiment: str
    revision: int
    declaration: Declaration | None


class Load(Struct, array_like=True):
    """One topic's events for one shard. The bytes are the arrays of `Events`."""

    topic: str
    exposures: bytes = b""
    exposure_labels: list[tuple[str, ...]] = []
    conversions: bytes = b""
    conversion_labels: list[tuple[str, ...]] = []
    links: bytes = b""
    counts: list[UpstreamBatch] = []
    cells: list[tuple[str, ...]] = field(default_factory=lambda: [()])


class Chunk(Struct, tag=True):
    """What one worker's ingest read since its last chunk, at `time` by its own clock."""

    time: int
    limits: IdleLimits = field(name="patience")
    partitions: dict[str, int]
    reports: list[ProgressReport] = field(name="marks")
    loads: list[Load] = []


class ImportedRows(Struct, tag=True):
    """One of the large parts of an export. It waits for the `Import` that has the same `run`."""

    experiment: str
    run: str
    name: str
    data: bytes


class ExportEnd(Struct):
    """Where an export's events end, and so where the backfill after its import begins."""

    time: int = 0
    # Each partition's, for the event topics that are the very ones which the export had read.
    offsets: dict[str, list[int]] = {}


class Import(Struct, tag=True):
    """Put an exported experiment in place of any with its key."""

    revision: int
    born: int
    parts: dict[str, bytes]
    # Whether it closes nothing until a backfill has brought the events that this deployment has already read.
    awaits_backfill: bool = False
    run: str = ""
    sent_ahead: int = 0
    end: ExportEnd = field(default_factory=ExportEnd)
    # Kafka's ids of the export's other topics.
    other_ids: list[str] = []


class Backfill(Struct, tag=True):
    """Events of one experiment that were read again from the event topics. They may have been counted.

    `run` is a name that all the records of one reading share, and `read` is what it has read so far.
    """

    experiment: str
    run: str
    loads: list[Load]
    read: Ranges = {}


class Backfilled(Struct, tag=True):
    """A backfill has sent all that the event topics held from `since` on.

    Retention may have taken some of the records before `whole_from`.
    """

    since: int
    whole_from: int = 0


class Sync(Struct, tag=True):
    """An action that changes nothing.

    Its reply says that all before it is stored and published, with the named experiment's news.

    If that experiment is still being imported, this takes it a step further and the reply is `IMPORTING`.
    """


IMPORTING = "importing"


Action = UserAction | Import | Sync | Backfilled


class Command(Struct, tag=True):
    """Carries one action from a command to its shard.

    It waits until the shard has seen each (topic, partition) of `after` up to that offset.
    """

    id: str
    experiment: str
    action: Action
    after: list[tuple[str, int, int]] = []
    # When it entered the log, which the shard notes. Behind a backlog that is long before it is carried out.
    called: int = 0
    by: str | None = None
    reason: str | None = None


class Reposition(Struct, tag=True):
    """An operator has accepted a break in an event topic: these partitions go on from these offsets."""

    topic: str
    offsets: dict[int, int]
    # Whether the topic was created anew, so that none of its offsets means the record that it did.
    recreated: bool = False


class Piece(Struct, tag=True):
    """A share of a record that is too large for Kafka. The record takes effect when all have come."""

    whole: str
    index: int
    count: int
    data: bytes


Record = Define | Chunk | Backfill | ImportedRows | Command | Reposition | Piece


class _Switch(Struct, tag="Switch"):
    arm: str
    on: bool


class _Steer(Struct, tag="Steer"):
    verb: Literal["pause", "resume"]


class _Format1Command(Command, tag="Command"):
    """Format 1 had one action for `disable` and `enable`, and one for `pause` and `resume`."""

    action: Action | _Switch | _Steer  # type: ignore[assignment]

    def upgraded(self) -> Command:
        action = self.action
        if isinstance(action, _Switch):
            action = Enable(action.arm) if action.on else Disable(action.arm)
        elif isinstance(action, _Steer):
            action = Pause() if action.verb == "pause" else Resume()
        return Command(self.id, self.experiment, action, self.after, self.called)


_DECODER = msgspec.msgpack.Decoder(Record)
_FORMAT_1_DECODER = msgspec.msgpack.Decoder(Define | Chunk | _Format1Command | Reposition | Piece)


def shard_of(experiment: str, shards: int) -> int:
    return xxh3_64_intdigest(experiment.encode()) % shards


def encode_record(record: Record) -> bytes:
    return versioned(msgspec.msgpack.encode(record))


def decode_record(data: bytes) -> Record:
    old = format_of(data) == 1
    record: Record = decode_versioned(
        _FORMAT_1_DECODER if old else _DECODER, data, "a record of the shard log"
    )
    if isinstance(record, _Format1Command):
        return record.upgraded()
    if isinstance(record, Chunk) and old:
        for load in record.loads:
            load.exposures = _widened(load.exposures, EXPOSURE, "cell", "account")
            load.conversions = _widened(load.conversions, CONVERSION, "account")
            load.links = _widened(load.links, LINK, "login")
    return record


def _widened(data: bytes, dtype: np.dtype[np.void], *added: str) -> bytes:
    """Rows of format 1, with zeros in the columns that they lack."""
    names = [name for name in dtype.names or () if name not in added]
    old = np.frombuffer(data, [(name, dtype[name]) for name in names])
    rows = np.zeros(len(old), dtype)
    rows[names] = old
    return rows.tobytes()
