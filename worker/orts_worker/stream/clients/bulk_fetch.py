"""Fetching in columns. aiokafka's wrapper around each record costs as much as decoding the event in it.

This leans on the inside of aiokafka 0.14, to which the project is pinned.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from aiokafka.consumer import fetcher
from aiokafka.errors import CorruptRecordException


@dataclass(frozen=True)
class InBulk:
    """Give this to a `read_committed` consumer as its `value_deserializer`. It then fetches `Columns`."""

    with_headers: bool


@dataclass
class Columns:
    """All the records of one partition that one fetch brought."""

    values: list[bytes | None] = field(default_factory=list)
    # In milliseconds, with -1 for none.
    timestamps: list[int] = field(default_factory=list)
    headers: list[Any] = field(default_factory=list)
    # Offsets have gaps, but few: these are the stretches between them.
    offsets: list[range] = field(default_factory=list)

    def add(self, records: list[Any], with_headers: bool) -> None:
        self.values += [record.value for record in records]
        self.timestamps += [record.timestamp or -1 for record in records]
        if with_headers:
            self.headers += [record.headers for record in records]
        start, stop = records[0].offset, records[-1].offset + 1
        if stop - start > len(records):
            self.offsets += [range(record.offset, record.offset + 1) for record in records]
        elif self.offsets and self.offsets[-1].stop == start:
            self.offsets[-1] = range(self.offsets[-1].start, stop)
        else:
            self.offsets.append(range(start, stop))


class _PartitionRecords(fetcher.PartitionRecords):  # type: ignore[misc]
    next_fetch_offset: int

    def _unpack_records(self) -> Any:
        return self._in_bulk() if isinstance(self._value_deserializer, InBulk) else super()._unpack_records()

    def _in_bulk(self) -> Iterator[Columns]:
        columns = Columns()
        while self._records.has_next():
            batch = self._records.next_batch()
            if not batch.validate_crc():
                raise CorruptRecordException(f"a record batch of {self._tp} fails its checksum")
            if not (batch.is_transactional and self._is_void(batch)):
                records = list(batch)
                if records and records[0].offset < self.next_fetch_offset:
                    records = [record for record in records if record.offset >= self.next_fetch_offset]
                if records:
                    columns.add(records, self._value_deserializer.with_headers)
            self.next_fetch_offset = batch.next_offset
        if columns.values:
            yield columns

    def _is_void(self, batch: Any) -> bool:
        """Whether a transaction's batch is its marker, or was aborted."""
        self._consume_aborted_up_to(batch.base_offset)
        if not batch.is_control_batch:
            return batch.producer_id in self._aborted_producers
        # Compaction can leave a marker's batch empty.
        if any(fetcher.ControlRecord.parse(marker.key) == fetcher.ABORT_MARKER for marker in batch):
            self._aborted_producers.discard(batch.producer_id)
        return True


fetcher.PartitionRecords = _PartitionRecords
