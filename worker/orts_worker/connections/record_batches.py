"""Turns the bytes of one partition's fetch into records, in place of aiokafka's own class for that."""

import struct
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any
from zlib import crc32

from aiokafka import TopicPartition
from aiokafka.consumer import fetcher
from aiokafka.record.default_records import DefaultRecordBatch, _DefaultRecordBatchPy
from aiokafka.record.legacy_records import LegacyRecordBatch
from aiokafka.record.util import decode_varint
from fastcrc.crc32 import iscsi as crc32c

from orts_worker.connections.errors import UnreadableBatch

# A batch begins with its first offset, the length of the rest, its leader epoch, its format, a checksum, its
# attributes, and how far its last offset is from its first.
_HEAD = struct.Struct(">qiiB4xhi")
_BEFORE_LENGTH, _FORMAT, _SHORTEST = 12, 16, 14
_TRANSACTIONAL = 0x10
# A checksum is of all that follows it. Formats from before Kafka 0.11 have another kind.
_CHECKSUM, _OLD_CHECKSUM = slice(17, 21), slice(12, 16)
# Given more, fastcrc lets go of the interpreter, and getting it back costs more than the checksum.
_CHECKED_AT_ONCE = 16_000
_FEW_RECORDS = 200
NO_EPOCH = -1


@dataclass
class Trail:
    """The unbroken stretch of a partition that a consumer has read, and what keeps it from reading on."""

    end: int
    # The offset from which each leader epoch was seen, oldest first.
    epochs: list[tuple[int, int]] = field(default_factory=list)
    # The epoch of the records at `end`, while it is not known that they follow on from those before.
    unverified: int | None = None
    unreadable: UnreadableBatch | None = None

    def epoch_before(self, offset: int) -> int:
        return next((epoch for start, epoch in reversed(self.epochs) if start < offset), NO_EPOCH)


# A batch's first offset, the offset after its last, and its bytes.
PackedBatch = tuple[int, int, memoryview]


@dataclass
class RecordBatches:
    """What one fetch brought of one partition, still packed.

    Checking and unpacking a batch only when it is needed keeps it in the processor's cache, and off the
    event loop. Where that fails, the records end, and `damage` says why.
    """

    partition: TopicPartition
    # Records outside these are left out.
    offsets: range
    batches: list[PackedBatch]
    damage: UnreadableBatch | None = None

    def unpack(self) -> Iterator[list[Any]]:
        """The records, a batch at a time, or several if they are small."""
        start, stop, records = self.offsets.start, self.offsets.stop, list[Any]()
        for place, (first, following, data) in enumerate(self.batches):
            if first >= stop:
                break
            try:
                own = _records_of(data)
            except MemoryError:
                raise
            except Exception as error:
                # Each codec has errors of its own. The next batch's offset is surer than a damaged count.
                if place + 1 < len(self.batches):
                    following = max(first + 1, self.batches[place + 1][0])
                self.damage = UnreadableBatch(self.partition, range(first, following), str(error))
                self.offsets = range(start, max(start, first))
                break
            if first <= start or following > stop:
                own = [record for record in own if start <= record.offset < stop]
            records += own
            if len(records) >= _FEW_RECORDS:
                yield records
                records = []
        if records:
            yield records

    def values_at(self, offsets: Iterable[int]) -> dict[int, bytes | None]:
        """The values of these records, and of their neighbours, by offset."""
        # What follows a damaged batch may be rubbish, whose offsets are in no order.
        unpacked = takewhile(lambda batch: batch[0] < self.offsets.stop, self.batches)
        ends = [following for _, following, _ in unpacked]
        holding = (self.batches[place] for place in {bisect_right(ends, offset) for offset in offsets})
        return {record.offset: record.value for *_, data in holding for record in _records_of(data)}


class FetchedBytes:
    """Stands in for aiokafka's `MemoryRecords`, which hides the bytes and with them the leader epochs."""

    def __init__(self, data: bytes | memoryview) -> None:
        self.data = memoryview(data)

    def size_in_bytes(self) -> int:
        return len(self.data)

    def has_next(self) -> bool:
        return next(self.batches(), None) is not None

    def batches(self) -> Iterator[tuple[tuple[int, ...], memoryview]]:
        """Each whole batch, after the fields of its head. A fetch may end in part of one."""
        data, start, size = self.data, 0, len(self.data)
        while start + _HEAD.size <= size:
            head = _HEAD.unpack_from(data, start)
            end = start + _BEFORE_LENGTH + (head[1] if head[1] > _SHORTEST else _SHORTEST)
            if end <= size:
                yield head, data[start:end]
            start = end


class PartitionRecords(fetcher.PartitionRecords):  # type: ignore[misc]
    """Stops short of what it cannot vouch for, and leaves the reason in the partition's trail."""

    next_fetch_offset: int

    def __init__(self, trails: dict[Any, Trail], packed: bool, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._trails, self._packed = trails, packed

    def _unpack_records(self) -> Iterator[object]:
        start, trail = self.next_fetch_offset, self._trails.get(self._tp)
        if trail is None or trail.end != start:
            trail = self._trails[self._tp] = Trail(start)
        batches, end, unverified = self._follow(trail)
        fetched = RecordBatches(self._tp, range(start, end), batches)
        if not self._packed:
            for records in fetched.unpack():
                for record in records:
                    trail.end = self.next_fetch_offset = record.offset + 1
                    yield self._consumer_record(self._tp, record)
        trail.end = self.next_fetch_offset = fetched.offsets.stop
        trail.unverified, trail.unreadable = unverified, fetched.damage
        if self._packed and batches:
            yield fetched

    def _follow(self, trail: Trail) -> tuple[list[PackedBatch], int, int | None]:
        """The batches that hold records, the offset after them, and any new epoch that kept them back."""
        batches, end = list[PackedBatch](), trail.end
        last_epoch = trail.epochs[-1][1] if trail.epochs else NO_EPOCH
        for place, ((first, _, epoch, magic, attributes, last), data) in enumerate(self._records.batches()):
            if magic < 2:
                # The old formats give the last offset.
                first, following = end, first + 1
            else:
                if epoch != last_epoch:
                    if place == 0 and last_epoch != NO_EPOCH:
                        return batches, end, epoch
                    trail.epochs.append((end, last_epoch := epoch))
                following = first + 1 + (last if last > 0 else 0)
            transactional = magic >= 2 and attributes & _TRANSACTIONAL
            if not (transactional and _is_intact(data) and self._is_void(DefaultRecordBatch(data))):
                batches.append((first, following, data))
            if following > end:
                end = following
        return batches, end, None

    def _is_void(self, batch: Any) -> bool:
        """Whether a transaction's batch is its marker, or was aborted."""
        self._consume_aborted_up_to(batch.base_offset)
        if not batch.is_control_batch:
            return batch.producer_id in self._aborted_producers
        # Compaction can leave a marker's batch empty.
        if any(fetcher.ControlRecord.parse(marker.key) == fetcher.ABORT_MARKER for marker in batch):
            self._aborted_producers.discard(batch.producer_id)
        return True


def _is_intact(data: memoryview) -> bool:
    checksum, field = (crc32, _OLD_CHECKSUM) if data[_FORMAT] < 2 else (crc32c, _CHECKSUM)
    found, start = checksum(data[field.stop : _CHECKED_AT_ONCE]), _CHECKED_AT_ONCE
    while start < len(data):
        found = checksum(data[start : (start := start + _CHECKED_AT_ONCE)], found)
    return found == int.from_bytes(data[field])


def _records_of(data: memoryview) -> list[Any]:
    if not _is_intact(data):
        raise ValueError("the batch fails its checksum")
    try:
        magic = data[_FORMAT]
        return list(DefaultRecordBatch(data) if magic >= 2 else LegacyRecordBatch(data, magic))
    except UnicodeDecodeError:
        return _with_mended_header_names(bytes(data))


def _with_mended_header_names(data: bytes) -> list[Any]:
    """The batch's records, with `?` for each byte of a header's name that is not UTF-8."""
    batch = _DefaultRecordBatchPy(data)
    batch._maybe_uncompress()
    buffer, at = batch._buffer, batch._pos

    def number() -> int:
        nonlocal at
        value, at = decode_varint(buffer, at)
        return int(value)

    def text() -> slice:
        nonlocal at
        length = max(0, number())
        at += length
        return slice(at - length, at)

    for _ in range(batch._num_records):
        # Its length, attributes, timestamp and offset; then its key and value.
        for skip in (number, number, number, number, text, text):
            skip()
        for _ in range(number()):
            name, _value = text(), text()
            buffer[name] = buffer[name].decode(errors="surrogateescape").encode(errors="replace")
    return list(batch)
