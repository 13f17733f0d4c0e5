import json
from types import SimpleNamespace

from aiokafka import TopicPartition
from aiokafka.record.default_records import DefaultRecordBatchBuilder

from orts_worker.connections.record_batches import RecordBatches
from orts_worker.engine.inbox import as_events
from orts_worker.engine.log.records import Declaration, Define, decode_record
from orts_worker.messages.definitions import Definition
from orts_worker.messages.formats import decoder_for
from orts_worker.stream.ingest.forwarder import Forwarder
from orts_worker.stream.ingest.pace import Pace
from orts_worker.stream.ingest.partitions import PartitionReader
from orts_worker.stream.ingest.rejections import RejectionWatch
from orts_worker.stream.settings import Settings
from orts_worker.stream.threads import WorkThreads
from orts_worker.stream.vitals import Vitals
from tests.plain import T0

PARTITION = TopicPartition("events", 0)


async def test_a_definition_that_comes_with_a_fetch_goes_first_and_gets_its_goals_values():
    declaration = Declaration(Definition(arms=("A", "B"), goal="buy", reward="value"), 0)
    define, sent, vitals, decoder = Define("shop", 0, declaration), [], Vitals(), decoder_for("segment")

    async def catch_up():
        return [define]

    async def send(records):
        sent.extend(decode_record(record.value) for record in records)
        return [0] * len(records)

    forwarder = Forwarder(
        SimpleNamespace(settings=Settings(), redis=None, stores=[None]),
        SimpleNamespace(catch_up=catch_up, declared={"shop": declaration}),
        {"events": decoder},
        {"events": RejectionWatch("events", decoder)},
        Pace(1),
        SimpleNamespace(send=send, broker_lead=0),
        vitals,
        WorkThreads(),
    )
    bought = {"type": "track", "event": "buy", "anonymousId": "a", "properties": {"revenue": 12}}
    builder = DefaultRecordBatchBuilder(2, 0, 0, -1, -1, -1, 1 << 20)
    builder.append(0, T0, None, json.dumps(bought).encode(), [])
    fetched = RecordBatches(PARTITION, range(1), [(0, 1, memoryview(builder.build()))])
    reader = PartitionReader(PARTITION, 0, 1)
    await forwarder.take({PARTITION: [fetched]}, {PARTITION: reader})
    await forwarder.send([reader.take_report()], {"events": 1}, lambda: None)

    first, chunk = sent
    assert (first, as_events(chunk.loads).conversions["value"].tolist()) == (define, [12])
    assert +vitals.events == {"accepted": 1}
