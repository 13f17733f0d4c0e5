"""Record batches that a test's broker cannot be made to hold: old formats, and gaps from compaction."""

import json
import struct

import pytest
from aiokafka import TopicPartition
from aiokafka.record.default_records import DefaultRecordBatchBuilder
from aiokafka.record.legacy_records import LegacyRecordBatchBuilder

from orts_worker.connections.record_batches import FetchedBytes, PartitionRecords, RecordBatches
from orts_worker.engine.router import ShardRouter
from orts_worker.messages.formats import decoder_for
from orts_worker.stream.ingest.reading import Reading

PARTITION = TopicPartition("events", 0)


def batch(magic, offsets, codec=0):
    """Each record's value is its offset."""
    new = magic == 2
    builder = (
        DefaultRecordBatchBuilder(2, codec, 0, -1, -1, -1, 1 << 20)
        if new
        else LegacyRecordBatchBuilder(magic, codec, 1 << 20)
    )
    for offset in offsets:
        headers = {"headers": []} if new else {}
        builder.append(
            offset - offsets[0] * (new or codec), timestamp=1, key=None, value=b"%d" % offset, **headers
        )
    data = builder.build()
    if new or codec:
        struct.pack_into(">q", data, 0, offsets[0] if new else offsets[-1])
    return bytes(data)


def fetch(data, start, packed):
    trails = {}
    fetched = PartitionRecords(trails, packed, PARTITION, FetchedBytes(data), [], start, None, None, True, 1)
    records = list(fetched)
    position, damage = fetched.next_fetch_offset, trails[PARTITION].unreadable
    if packed:
        [own] = records
        records = [each for some in own.unpack() for each in some]
        position, damage = own.offsets.stop, own.damage
    assert all(record.value == b"%d" % record.offset for record in records)
    return [record.offset for record in records], position, damage


@pytest.mark.parametrize("packed", [False, True])
def test_every_format_is_read_from_the_offset_that_was_asked_for_up_to_the_last_whole_batch(packed):
    data = batch(0, [3, 4]) + batch(1, [5, 6, 7], codec=1) + batch(2, [8, 11]) + batch(2, [20, 21], codec=1)
    assert fetch(data + batch(2, [22])[:-1], 4, packed) == ([4, 5, 6, 7, 8, 11, 20, 21], 22, None)


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("magic", [1, 2])
def test_reading_stops_before_a_damaged_batch(magic, packed):
    damaged = batch(magic, [2]).replace(b"2", b"9")
    offsets, position, damage = fetch(batch(magic, [0, 1]) + damaged + batch(2, [3]), 0, packed)
    assert (offsets, position, damage.offsets) == ([0, 1], 2, range(2, 3))


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize(("byte", "value"), [(22, 0x30), (24, 0x7F), (26, 0)])
def test_a_damaged_head_neither_hides_its_batch_nor_costs_the_next(byte, value, packed):
    damaged = bytearray(batch(2, [2, 3]))
    damaged[byte] = value
    offsets, position, damage = fetch(batch(2, [0, 1]) + damaged + batch(2, [4]), 0, packed)
    assert (offsets, position, damage.offsets) == ([0, 1], 2, range(2, 4))


def test_damage_beyond_the_wanted_offsets_is_not_met():
    batches = [(0, 2, memoryview(batch(2, [0, 1]))), (2, 3, memoryview(batch(2, [2], codec=1)[:-4]))]
    for stop, damaged in (2, False), (3, True):
        fetched = RecordBatches(PARTITION, range(stop), batches)
        assert [record.offset for some in fetched.unpack() for record in some] == [0, 1]
        assert bool(fetched.damage) == damaged


def test_rejections_keep_their_offsets_across_gaps_and_beside_a_partition_with_nothing_wanted():
    data, fetched = batch(2, [3, 7]) + batch(2, [8, 9], codec=1) + batch(2, [30]), []
    for number, offsets in enumerate([range(4, 31), range(0), range(9)]):
        partition = TopicPartition("events", number)
        [own] = PartitionRecords({}, True, partition, FetchedBytes(data), [], 0, None, None, True, 1)
        own.offsets = offsets
        fetched.append(own)
    rejected = Reading("events", fetched, decoder_for("native"), ShardRouter(1), 0).rejected
    found = [(each["partition"], each["offset"], each["record"]) for each in map(json.loads, rejected)]
    assert found == [(0, n, str(n)) for n in (7, 8, 9, 30)] + [(2, n, str(n)) for n in (3, 7, 8)]


@pytest.mark.parametrize("filler", [b"\0", b"\x82", b"\xff"])
def test_a_page_of_rubbish_costs_no_rejection_before_it(filler):
    data = batch(2, [0, 1]) + batch(2, [2, 3]) + batch(2, [4, 5])[:-9] + filler * 4096
    [fetched] = PartitionRecords({}, True, PARTITION, FetchedBytes(data), [], 0, None, None, True, 1)
    # A fetch is read a second time if a definition came with it.
    for _ in range(2):
        rejected = Reading("events", [fetched], decoder_for("native"), ShardRouter(1), 0).rejected
        assert [json.loads(each)["record"] for each in rejected] == ["0", "1", "2", "3"]
        assert (fetched.offsets, fetched.damage.offsets.start) == (range(4), 4)


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("magic", [0, 1, 3, 0x82])
def test_a_damaged_format_number_gives_no_record_that_the_next_fetch_would_repeat(magic, packed):
    damaged = bytearray(batch(2, [2, 3, 4]))
    damaged[16] = magic
    offsets, position, _ = fetch(batch(2, [0, 1]) + damaged, 0, packed)
    assert offsets == list(range(position)) and position in (2, 5)
