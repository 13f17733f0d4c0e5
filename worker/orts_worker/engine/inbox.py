"""Events wait here until there are enough of them to be worth counting together."""

from collections.abc import Iterator, Sequence

import msgspec
import numpy as np

from orts_worker.counting.coverage import OFFSET_BITS
from orts_worker.counting.parts import Parts, Stored
from orts_worker.counting.table import Column
from orts_worker.counting.watermark import Watermark
from orts_worker.engine.log.records import Chunk, Load
from orts_worker.engine.router import Label
from orts_worker.messages.events import CONVERSION, EXPOSURE, LINK, Events, Rows, UpstreamBatch, hash_ids

_OFFSET_MASK = (1 << OFFSET_BITS) - 1
_ODD_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)

_decode = msgspec.msgpack.Decoder(list[Load]).decode


class Inbox:
    """The loads that have not been counted. They are stored as they are, so a checkpoint changes nothing."""

    def __init__(self, stored: Stored) -> None:
        self._loads = _decode(stored["loads"]) if stored else []
        self.rows = sum(map(rows_in, self._loads))

    def parts(self) -> Parts:
        return {"loads": msgspec.msgpack.encode(self._loads)} if self._loads else {}

    def add(self, chunk: Chunk, watermark: Watermark) -> list[tuple[str, UpstreamBatch]]:
        """Take the events that the shard has not seen. Return the new counts, with their topics."""
        counts = []
        for load in chunk.loads:
            if (seen := _seen_before(load.topic, chunk, watermark)) is not None:
                load = _unseen(load, seen)
            counts += [(load.topic, message) for message in load.counts]
            if rows := rows_in(load):
                self._loads.append(msgspec.structs.replace(load, counts=[]))
                self.rows += rows
        return counts

    def take(self) -> list[Load]:
        loads, self._loads, self.rows = self._loads, [], 0
        return loads


def rows_in(load: Load) -> int:
    sizes = (load.exposures, EXPOSURE), (load.conversions, CONVERSION), (load.links, LINK)
    return sum(len(data) // dtype.itemsize for data, dtype in sizes)


def as_events(loads: Sequence[Load]) -> Events:
    """Many loads as one. Most are too small to be worth a call to numpy each."""
    exposed, converted = (
        [each for each in loads if each.exposures],
        [each for each in loads if each.conversions],
    )
    exposures, sizes = _joined([each.exposures for each in exposed], EXPOSURE)
    arms = _in_one_list(exposures, "label", sizes, [each.exposure_labels for each in exposed])
    cells = _in_one_list(exposures, "cell", sizes, [each.cells for each in exposed])
    conversions, sizes = _joined([each.conversions for each in converted], CONVERSION)
    goals = [[(*label, each.topic) for label in each.conversion_labels] for each in converted]
    labels = _in_one_list(conversions, "label", sizes, goals)
    # One with no id is known by its record, so it counts once even if a backfill brings it again.
    record = conversions["row"].astype(np.uint64) * _ODD_MULTIPLIER + conversions["time"].astype(np.uint64)
    record ^= hash_ids([topic for *_, topic in labels]).take(conversions["label"])
    conversions["id"] = np.where(conversions["id"], conversions["id"], record)
    links = np.frombuffer(b"".join(each.links for each in loads), LINK)
    return Events(exposures, arms, conversions, [(goal, key) for goal, key, _ in labels], links, cells=cells)


def by_topic(loads: Sequence[Load]) -> Iterator[tuple[str, Events]]:
    for topic in dict.fromkeys(load.topic for load in loads):
        yield topic, as_events([load for load in loads if load.topic == topic])


def source_of(row: int) -> tuple[int, int]:
    """The partition and the offset of an event in a chunk."""
    return row >> OFFSET_BITS, row & _OFFSET_MASK


def _joined(pieces: list[bytes], dtype: np.dtype[np.void]) -> tuple[Rows, list[int]]:
    """The pieces' rows, and how many each has."""
    return np.frombuffer(bytearray().join(pieces), dtype), [len(piece) // dtype.itemsize for piece in pieces]


def _in_one_list(rows: Rows, column: str, sizes: list[int], lists: list[list[Label]]) -> list[Label]:
    """Merge the lists that each piece's rows index, and number the column by the result."""
    known: dict[Label, int] = {}
    numbers = [known.setdefault(label, len(known)) for labels in lists for label in labels]
    merged = list(known)
    if any(labels != merged for labels in lists):
        firsts = np.cumsum([0, *map(len, lists[:-1])])
        rows[column] = np.take(numbers, firsts.repeat(sizes) + rows[column])
    return merged


def _seen_before(topic: str, chunk: Chunk, watermark: Watermark) -> Column | None:
    """Each partition's high-water mark, if the chunk repeats anything: after a crash, rows come again."""
    own = (report for report in chunk.reports if report.topic == topic)
    if all(report.start >= watermark.position(topic, report.partition) for report in own):
        return None
    return np.array([watermark.position(topic, partition) for partition in range(chunk.partitions[topic])])


def _unseen(load: Load, seen: Column) -> Load:
    def is_new(rows: Column | int) -> Column:
        new: Column = rows & _OFFSET_MASK >= seen[rows >> OFFSET_BITS]
        return new

    def new_rows(data: bytes, dtype: np.dtype[np.void]) -> bytes:
        rows = np.frombuffer(data, dtype)
        return rows.compress(is_new(rows["row"])).tobytes()

    return msgspec.structs.replace(
        load,
        exposures=new_rows(load.exposures, EXPOSURE),
        conversions=new_rows(load.conversions, CONVERSION),
        links=new_rows(load.links, LINK),
        counts=[message for message in load.counts if is_new(message.row)],
    )
