import json

import pytest
from aiokafka import TopicPartition
from aiokafka.record.default_records import DefaultRecordBatchBuilder

from orts_worker.connections.record_batches import RecordBatches
from orts_worker.engine.router import ShardRouter
from orts_worker.messages.formats import decoder_for
from orts_worker.stream.ingest.reading import Reading
from orts_worker.stream.ingest.rejections import RejectionWatch
from tests.plain import T0, exposure

NOW = T0 * 1000
PAGE = {"type": "page", "anonymousId": "a", "timestamp": T0}
VIEWED = PAGE | {
    "type": "track",
    "event": "Experiment Viewed",
    "properties": {"experiment_id": "shop", "variation_id": "A"},
}


def watched(preset, *rounds):
    decoder = decoder_for(preset)
    watch = RejectionWatch("events", decoder)
    for messages in rounds:
        builder, size = DefaultRecordBatchBuilder(2, 0, 0, -1, -1, -1, 1 << 24), len(messages)
        for offset, message in enumerate(messages):
            builder.append(offset, T0, None, json.dumps(message).encode(), [])
        partition, batch = TopicPartition("events", 0), (0, size, memoryview(builder.build()))
        fetched = [RecordBatches(partition, range(size), [batch])]
        watch.add(Reading("events", fetched, decoder, ShardRouter(1), NOW))
    return watch


@pytest.mark.parametrize("wrong", ["native", "amplitude"])
def test_the_wrong_format_gets_one_warning_that_names_the_right_one(caplog, wrong):
    watched(wrong, *[[PAGE, VIEWED]] * 30)
    [warning] = caplog.messages
    assert "ORTS_EVENT_FORMAT=events=segment" in warning


@pytest.mark.parametrize("preset", ["segment", "rudderstack"])
def test_a_site_of_mostly_page_views_gets_none(caplog, preset):
    assert watched(preset, [PAGE] * 50, [PAGE] * 50 + [VIEWED], [PAGE] * 500).intake is None
    assert not caplog.messages


def test_a_few_rejections_are_counted_by_cause_without_a_warning(caplog):
    good = exposure("shop", "A", "u1", T0)
    intake = watched("native", [good] * 20, [good | {"unit": None}] * 3, [good] * 20).intake
    assert (intake.records, intake.rejected, list(intake.causes.values()), intake.preset) == (
        23,
        3,
        [3],
        None,
    )
    assert not caplog.messages


def test_records_that_no_preset_reads_get_a_warning_with_their_cause(caplog):
    intake = watched("native", [[1, 2]] * 20).intake
    [warning] = caplog.messages
    assert next(iter(intake.causes)) in warning and "preset" not in warning
