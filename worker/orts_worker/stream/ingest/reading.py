"""From one topic's fetched batches to each shard's load."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import msgspec
import numpy as np
from aiokafka import TopicPartition

from orts_worker.connections.record_batches import RecordBatches
from orts_worker.counting.coverage import OFFSET_BITS
from orts_worker.counting.table import Column
from orts_worker.engine.inbox import source_of
from orts_worker.engine.log.records import Load
from orts_worker.engine.router import ShardRouter
from orts_worker.messages.events import Events
from orts_worker.messages.formats import Decoder, RecordColumns
from orts_worker.messages.outputs import Rejected
from orts_worker.messages.times import MILLISECOND

# Enough to see what is wrong. The topic, partition and offset lead to the rest.
_REJECTED_BYTES = 2_000
SAMPLE_RECORDS = 100


class Reading:
    """What one fetch of one topic holds for the shards. `fetched` has the partitions in order.

    Making one changes nothing else, so it can be dropped and made again.
    """

    def __init__(
        self, topic: str, fetched: Sequence[RecordBatches], decoder: Decoder, router: ShardRouter, now: int
    ) -> None:
        self.topic, self.now, self._fetched = topic, now, fetched
        # The first few records.
        self.sample: list[Any] = []
        # Offsets have gaps, but few. These are the first place and the length of each stretch between them.
        self._stretches: list[tuple[int, int]] = []
        self._stamps: list[Column] = [np.empty(0, np.int64)]
        events = decoder.decode_pieces(self._pieces(decoder), now, router.demand)
        firsts, lengths = np.array(self._stretches, np.int64).reshape(-1, 2).T
        # Each record's partition and offset, as one number.
        self._places = np.repeat(firsts - lengths.cumsum() + lengths, lengths) + np.arange(lengths.sum())

        routed = router.route(topic, events.placed(self._places.take))
        misfits = self._places.searchsorted([place for place, _ in routed.rejections]).tolist()
        causes = dict(events.rejections) | dict(zip(misfits, (c for _, c in routed.rejections), strict=True))
        self.loads: dict[int, Load] = routed.loads
        # The messages for the rejected topic.
        self.rejected = list(self._rejected(causes))
        # Each partition's event times, and their records' timestamps.
        self.times = dict(self._times(events, list(causes)))
        usable = sum(len(times) for times, _ in self.times.values())
        usable += sum(counts.row not in causes for counts in events.counts)
        self.outcomes = Counter(
            accepted=usable - routed.undeclared,
            undeclared=routed.undeclared,
            rejected=len(causes),
            other=len(self._places) - usable - len(causes),
        )

    def _pieces(self, decoder: Decoder) -> Iterator[RecordColumns]:
        needs_headers = decoder.needs_headers
        for fetched in self._fetched:
            partition = fetched.partition.partition << OFFSET_BITS
            for batch in fetched.unpack():
                if batch[-1].offset - batch[0].offset < len(batch):
                    self._stretches.append((partition | batch[0].offset, len(batch)))
                else:
                    self._stretches += [(partition | record.offset, 1) for record in batch]
                self.sample += batch[: SAMPLE_RECORDS - len(self.sample)]
                stamps = np.fromiter([record.timestamp or -1 for record in batch], np.int64, len(batch))
                self._stamps.append(stamps)
                headers = [record.headers for record in batch] if needs_headers else None
                yield RecordColumns([record.value for record in batch], stamps, headers)

    def _times(
        self, events: Events, rejected: list[int]
    ) -> Iterator[tuple[TopicPartition, tuple[Column, Column]]]:
        times: Column = np.zeros(len(self._places), np.int64)
        for kind in (events.links, events.conversions, events.exposures):
            times[kind["row"]] = kind["time"]
        times[rejected] = 0
        stamps = np.concatenate(self._stamps)
        stamps = np.where(stamps < 0, self.now, stamps * MILLISECOND)
        firsts = [fetched.partition.partition << OFFSET_BITS for fetched in self._fetched]
        starts = [*self._places.searchsorted(firsts).tolist(), len(times)]
        for fetched, start, end in zip(self._fetched, starts, starts[1:], strict=False):
            timed = times[start:end].nonzero()[0] + start
            yield fetched.partition, (times[timed], stamps[timed])

    def _rejected(self, causes: Mapping[int, str]) -> Iterator[bytes]:
        by_partition: defaultdict[int, dict[int, str]] = defaultdict(dict)
        for row in sorted(causes):
            partition, offset = source_of(int(self._places[row]))
            by_partition[partition][offset] = causes[row]
        for fetched in self._fetched:
            topic, partition = fetched.partition
            values = fetched.values_at(own := by_partition[partition])
            for offset, cause in own.items():
                record = (values[offset] or b"")[:_REJECTED_BYTES].decode(errors="backslashreplace")
                yield msgspec.json.encode(
                    Rejected(topic=topic, partition=partition, offset=offset, cause=cause, record=record)
                )
