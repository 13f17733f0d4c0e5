"""Fetching without aiokafka's wrapper around each record, which costs more than decoding the event in it.

This leans on the inside of aiokafka 0.14, to which the project is pinned. aiokafka still checks each record batch
and skips aborted transactions; it is only shown each batch as if it were one record.
"""

from typing import Any, NamedTuple

from aiokafka.consumer import fetcher


def whole_batches(value: Any) -> Any:
    """Give this to a consumer as its `value_deserializer`. Each value is then a list of aiokafka's raw records."""
    return value


class _Bundle(NamedTuple):
    offset: int
    timestamp: int
    value: list[Any]
    timestamp_type: int = 0
    key: None = None
    checksum: None = None
    headers: tuple[()] = ()


class _Batch:
    def __init__(self, batch: Any, fetch_offset: int) -> None:
        self._batch = batch
        self._fetch_offset = fetch_offset

    def __getattr__(self, name: str) -> Any:
        return getattr(self._batch, name)

    def __next__(self) -> Any:
        return next(self._batch)

    def __iter__(self) -> Any:
        records = list(self._batch)
        if records and records[0].offset < self._fetch_offset:
            records = [record for record in records if record.offset >= self._fetch_offset]
        return iter([_Bundle(records[-1].offset, records[-1].timestamp, records)] if records else [])


class _Batches:
    def __init__(self, batches: Any, fetch_offset: int) -> None:
        self.has_next = batches.has_next
        self.next_batch = lambda: _Batch(batches.next_batch(), fetch_offset)


class _PartitionRecords(fetcher.PartitionRecords):  # type: ignore[misc]
    def _unpack_records(self) -> Any:
        if self._value_deserializer is whole_batches:
            self._records: Any = _Batches(self._records, self.next_fetch_offset)
        return super()._unpack_records()


fetcher.PartitionRecords = _PartitionRecords
