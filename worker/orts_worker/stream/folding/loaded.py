"""A shard in memory, with the messages that it has yet to publish. It is used only on a fold thread."""

import time
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import msgspec
from msgspec import Struct

from orts_worker.connections.errors import Broken
from orts_worker.counting.watermark import Gap, Watermark
from orts_worker.engine.checkpoints import Checkpointer
from orts_worker.engine.head import Outbox, Reply
from orts_worker.engine.log.records import decode_record
from orts_worker.engine.log.versions import open_versioned, versioned
from orts_worker.messages.errors import Failure
from orts_worker.messages.outputs import Allocation
from orts_worker.messages.times import MILLISECOND
from orts_worker.stream.clients.kafka import Outgoing
from orts_worker.stream.settings import Settings

# After this long, results go out and other shards get their turn.
_SLICE_SECONDS = 0.1
_SLICE_BYTES = 16 << 20

_encode = msgspec.json.Encoder().encode
_decode_watermark = msgspec.msgpack.Decoder(Watermark).decode
_decode_allocation = msgspec.json.Decoder(Allocation).decode


class Unpublished(Struct):
    """The outbox that is stored with each checkpoint: what must wait until the shard has caught up.

    Only format 1 stored batches, changes and rejected records in it.
    """

    batches: list[tuple[str, bytes]] = []
    changes: list[tuple[str, bytes]] = []
    rejected: list[bytes] = []
    allocations: set[str] = set()
    replies: list[Reply] = []

    def dump(self) -> bytes:
        return versioned(msgspec.msgpack.encode(self))


class ShardStatus(NamedTuple):
    """How a shard stood after a step. Any thread may read it."""

    offset: int
    # Until then the shard may be going over old ground, and its allocations would be old ones.
    caught_up: bool
    watermark: Watermark
    # Whether a command waits for events that have not reached the shard.
    awaits_events: bool
    nears_a_deadline: bool
    stored_bytes: int
    unsaved_experiments: int
    # Whether a checkpoint would store anything.
    changed: bool
    # Whether there is something to publish at once, and whether a command is waiting for a checkpoint.
    has_result: bool
    has_replies: bool


class Publication(NamedTuple):
    """The allocations to store, the messages to send next, and what goes with the checkpoint after that."""

    allocations: dict[str, bytes | None]
    messages: list[Outgoing]
    replies: dict[str, bytes]
    outbox: bytes


class LoadedShard:
    """A shard in memory, with the messages that it has yet to publish.

    Opens what `Store.read` gave, and raises Broken unless the log's `span` goes on from there.
    """

    def __init__(
        self, number: int, stored: tuple[dict[str, bytes], dict[str, bytes], bytes | None], span: range
    ) -> None:
        state, allocations, outbox = stored
        try:
            self._checkpointer = Checkpointer(state)
        except Failure as failure:
            raise Broken(f"shard {number}: {failure}") from None
        # An upgrade leaves all the old fields unused. Freed at once, they would hold up the event loop.
        while state:
            state.popitem()
        self.number, self.shard, self.offset = number, self._checkpointer.shard, self._checkpointer.offset
        if not span.start <= self.offset <= span.stop:
            has = f"its checkpoint is at offset {self.offset}" if self.offset else "Redis has no state for it"
            raise Broken(
                f"shard {number} cannot go on: {has}, "
                f"and the shard log holds only {span.start} to {span.stop}"
            )
        self.allocations = {key: _decode_allocation(message) for key, message in allocations.items()}
        self.shard.head.unannounced |= self.shard.experiments.keys() - self.allocations.keys()
        self._unpublished = Unpublished()
        if outbox:
            self._unpublished = msgspec.msgpack.decode(open_versioned(outbox, "the outbox"), type=Unpublished)
        self._log_end = span.stop
        self._misstated: set[tuple[str, int | None]] = set()

    @property
    def _caught_up(self) -> bool:
        return self.offset >= self._log_end

    def status(self) -> ShardStatus:
        head, outbox = self.shard.head, self.shard.outbox
        pending, caught_up = self._unpublished, self._caught_up
        messages = bool(outbox or pending.batches or pending.changes or pending.rejected)
        news = messages or (caught_up and bool(head.unannounced))
        return ShardStatus(
            self.offset,
            caught_up,
            _decode_watermark(msgspec.msgpack.encode(head.watermark)),
            awaits_events=bool(head.waiting),
            nears_a_deadline=self.shard.nears_a_deadline,
            stored_bytes=self._checkpointer.size,
            unsaved_experiments=self.shard.unsaved_experiments,
            changed=news or self.offset > self._checkpointer.offset,
            # In a catch-up a result is out of date at once, so it waits for the next checkpoint.
            has_result=caught_up and (bool(pending.allocations) or (news and not head.watermark.catching_up)),
            has_replies=caught_up and bool(outbox.replies or pending.replies),
        )

    def fold(self, records: deque[Any]) -> int:
        """Fold from the front of the queue for a short while. Return how many bytes were taken from it."""
        until, size = time.monotonic() + _SLICE_SECONDS, 0
        while records and time.monotonic() < until:
            record = records.popleft()
            try:
                self.shard.fold(decode_record(record.value or b""), record.timestamp * MILLISECOND)
            except Gap as gap:
                raise Broken(f"shard {self.number}: {gap}") from None
            except Failure as failure:
                raise Failure(
                    f"shard {self.number}, at offset {record.offset} of its log: {failure}"
                ) from None
            self.offset, size = record.offset + 1, size + len(record.value)
        return size

    def correct_topic(self, versions_on_topic: Mapping[str, int | None]) -> None:
        """Publish over what a woken worker left. A second look tells that from a message on its way."""
        if not self._caught_up:
            return
        latest = {
            key: a.version if (a := self.allocations.get(key)) else None for key in self.shard.head.revisions
        }
        misstated = {
            (key, version) for key, version in latest.items() if versions_on_topic.get(key) != version
        }
        self._unpublished.allocations.update(key for key, _ in misstated & self._misstated)
        self._misstated = misstated - self._misstated

    def take_publication(self, settings: Settings) -> Publication:
        """Empty the shard's outbox. Allocations and replies stay in ours until the shard has caught up."""
        allocations = self._take_allocations() if self._caught_up else {}
        pending, outbox = self._unpublished, self.shard.outbox
        self.shard.outbox = Outbox()
        pending.batches += [(batch.experiment, _encode(batch)) for batch in outbox.batches]
        pending.changes += [(key, _encode(change)) for key, change in outbox.changes]
        pending.rejected += map(_encode, outbox.rejected)
        pending.replies += outbox.replies
        pending.allocations.update(allocations)

        messages = [Outgoing(settings.batches_topic, key.encode(), batch) for key, batch in pending.batches]
        messages += [Outgoing(settings.history_topic, key.encode(), text) for key, text in pending.changes]
        messages += [Outgoing(settings.rejected_topic, None, message) for message in pending.rejected]
        self._unpublished = kept = Unpublished(allocations=pending.allocations, replies=pending.replies)
        replies = {}
        if self._caught_up:
            messages += [
                Outgoing(settings.allocations_topic, key.encode(), allocations.get(key) or self._encoded(key))
                for key in sorted(pending.allocations)
            ]
            replies = {reply.command: _encode((reply.refused, reply.text)) for reply in pending.replies}
            # The replies are written after the checkpoint, so it keeps them in case of a crash in between.
            self._unpublished, kept = Unpublished(), Unpublished(replies=pending.replies)
        return Publication(allocations, messages, replies, kept.dump())

    def changes(self) -> Iterator[dict[str, bytes | None]]:
        """The fields of a checkpoint, a few megabytes at a time. The last lot has the footer."""
        fields: dict[str, bytes | None] = {}
        size = 0
        for name, data in self._checkpointer.changes(self.offset):
            if size >= _SLICE_BYTES:
                yield fields
                fields, size = {}, 0
            fields[name] = data
            size += len(data or b"")
        yield fields

    def _take_allocations(self) -> dict[str, bytes | None]:
        changed = self.shard.take_allocations()
        for key, allocation in changed.items():
            if allocation:
                self.allocations[key] = allocation
            else:
                self.allocations.pop(key, None)
        return {key: self._encoded(key) for key in changed}

    def _encoded(self, key: str) -> bytes | None:
        return _encode(self.allocations[key]) if key in self.allocations else None
