"""What an earlier run stored still opens and goes on. What is damaged, or too new, is refused."""

import asyncio
from collections import defaultdict
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import AsyncMock, Mock

import msgspec
import numpy as np
import pytest
from aiokafka import TopicPartition

from orts_worker.bandit import OddsRatioTS
from orts_worker.engine.checkpoints import FOOTER, Checkpointer
from orts_worker.engine.log.records import Backfill, Backfilled, Chunk, Define, Reposition, decode_record
from orts_worker.engine.log.versions import FORMAT
from orts_worker.engine.shard import Shard
from orts_worker.messages.errors import Failure, InvalidInput
from orts_worker.stream.deployment.definitions import Definitions
from tests.engine.rig import Rig, load_export
from tests.plain import HOUR, MINUTE, T0, conversion, counts, exposure

SAMPLES = Path(__file__).with_name("samples")
NEWEST = SAMPLES / f"format-{FORMAT}"


def sample(name, folder=NEWEST):
    return msgspec.msgpack.decode((folder / f"{name}.msgpack").read_bytes())


def read_definitions(records):
    partition, consumer = TopicPartition("definitions", 0), Mock()
    held = [SimpleNamespace(key=key, value=value, offset=n) for n, (key, value) in enumerate(records)]
    consumer.end_offsets = AsyncMock(return_value={partition: len(held)})
    consumer.position = AsyncMock(side_effect=[0, len(held)])
    consumer.getmany = AsyncMock(return_value={partition: held})
    definitions = Definitions(consumer, partition.topic)
    asyncio.run(definitions.catch_up())
    return definitions


def from_the_future(data):
    return data[:4] + bytes([FORMAT + 1]) + data[5:]


@pytest.mark.parametrize("folder", sorted(SAMPLES.glob("format-*")), ids=lambda folder: folder.name)
@pytest.mark.parametrize("source", ["checkpoint", "shard-log", "export"])
def test_a_sample_goes_on_to_known_values(folder, source, monkeypatch):
    monkeypatch.setattr("orts_worker.engine.format_1.LARGEST_RUN", 7)
    rig, now = Rig({"later": 1}, now=T0 + 3 * HOUR), T0 + 3 * HOUR
    definitions = read_definitions(sample("definitions", folder))
    assert (set(definitions.declared), definitions.deployment.shards) == ({"shop", "banner"}, 1)
    if source == "export":
        rig.import_((folder / "shop.orts").read_bytes())
    else:
        if source == "checkpoint":
            rig.checkpointer = Checkpointer(sample("checkpoint", folder))
        for data, time in sample("shard-log", folder)[rig.checkpointer.offset :]:
            rig.fold(data, time)
        rig.append(Reposition("events", {}))
        for key, declaration in definitions.declared.items():
            rig.declare(key, declaration)
        rig.send([counts("banner", T0, A=(100, 10), B=(100, 20)), counts("banner", now, B=(50, 5))])
        banner = rig.allocation("banner")
        assert (banner["shares"], banner["arms"]["B"]["exposures"]) == ({"A": 0, "B": 1}, 150)

    repeat, straggler = exposure("shop", "B", f"A{T0}-0", now), exposure("shop", "2", "straggler", now)
    rig.send([repeat, straggler, conversion("buy", "customer", now + 1)], T0 + 5 * HOUR)
    last = {"A": (1, 1), "B": (1, 1), "C": (1, 0)}
    assert rig.batches("shop")[now] == last
    bandit = OddsRatioTS(decay=0.1)
    for batch in (*({"A": (20, buyers), "B": (20, 8), "C": (5, 1)} for buyers in (3, 5)), last):
        bandit.update(batch)
    shop = rig.allocation("shop")
    assert shop["arms"]["B"]["contrast"] == pytest.approx(bandit.contrasts("A")["B"][0], rel=1e-4)
    assert (shop["status"], shop["shares"]) == ("paused", {"A": 0.5, "B": 0.5})


def test_a_checkpoint_with_any_field_damaged_or_missing_is_refused():
    fields = sample("checkpoint")
    for name, data in fields.items():
        without = {other: fields[other] for other in fields if other != name}
        for broken in (
            without,
            without | {name: data[:-1]},
            without | {name: data[:-1] + b"%c" % (data[-1] ^ 1)},
        ):
            with pytest.raises(Failure, match="damaged"):
                Checkpointer(broken)


def test_a_damaged_export_is_refused():
    data = (NEWEST / "shop.orts").read_bytes()
    flipped = [data[:at] + b"%c" % (data[at] ^ 1) + data[at + 1 :] for at in range(20, len(data), 211)]
    for broken in (*flipped, *(data[:end] for end in (5, 30, len(data) // 2, -1))):
        with pytest.raises(InvalidInput, match=r"shop\.orts is damaged or cut short"):
            load_export(broken, "shop.orts")
    with pytest.raises(InvalidInput, match="not written by orts-worker"):
        load_export(b"experiments: {}", "shop.yaml")


def test_a_damaged_record_of_the_shard_log_is_refused():
    for data, _ in sample("shard-log"):
        with pytest.raises(Failure, match="damaged"):
            decode_record(data[:-1])


def test_newer_formats_are_refused():
    fields = sample("checkpoint")
    for opening in (
        lambda: Checkpointer(fields | {FOOTER: from_the_future(fields[FOOTER])}),
        lambda: decode_record(from_the_future(sample("shard-log")[0][0])),
        lambda: load_export(from_the_future((NEWEST / "shop.orts").read_bytes()), "shop.orts"),
        lambda: read_definitions([(b"shop", from_the_future(sample("definitions")[1][1]))]),
    ):
        with pytest.raises(Failure, match="upgrade orts-worker"):
            opening()


def test_a_backfill_after_an_upgrade_from_format_1_changes_no_total():
    folder, rig = SAMPLES / "format-1", Rig(now=T0 + 3 * HOUR)
    rig.checkpointer = Checkpointer(sample("checkpoint", folder))
    log = sample("shard-log", folder)
    for data, time in log[rig.checkpointer.offset :]:
        rig.fold(data, time)
    before = rig.events("shop")
    for record in (decode_record(data) for data, _ in log):
        if isinstance(record, Chunk):
            rig.append(Backfill("shop", "run", record.loads))
    rig.command("shop", Backfilled(0))
    assert rig.events("shop") == before


def test_a_fast_clock_in_format_1_keeps_no_later_conversion_out_of_a_backfills_totals():
    rig, later, folders = Rig(now=T0 + 4 * HOUR), Rig(), defaultdict(dict)
    for field, data in sample("checkpoint", SAMPLES / "format-1").items():
        folder, _, name = field.partition("/")
        folders[folder][name] = data
    fast = {"unit": np.uint64(1), "time": np.int64(1000 * (rig.now + 30 * MINUTE)), "id": np.uint64(1)}
    columns = {name: (value.dtype.str, value.tobytes()) for name, value in fast.items()}
    folders["goal:buy"]["fast"] = msgspec.msgpack.encode(columns)
    rig.checkpointer.shard = Shard(folders)
    before = rig.events("shop").conversions
    later.apply("shop")
    later.send([conversion("buy", "u", rig.now)])
    rig.append(Backfill("shop", "run", decode_record(later.log[-1][0]).loads))
    assert rig.events("shop").conversions == before + 1


@pytest.mark.parametrize("recovered", [False, True])
def test_format_1s_history_is_published_once_even_if_the_experiment_is_removed_at_once(recovered):
    folder, rig = SAMPLES / "format-1", Rig(now=T0 + 3 * HOUR)
    rig.stored = sample("checkpoint", folder)
    if recovered:
        # `recover` stores the upgraded shard, and publishes nothing.
        changed = rig.stored | Checkpointer(rig.stored).take_changes(0)
        rig.stored = {name: data for name, data in changed.items() if data is not None}
    rig.crash()
    rig.append(Define("banner", 1_000, None))
    changes = [(key, change.what) for key, change in rig.shard.outbox.changes]
    assert {("shop", "declared"), ("banner", "declared")} <= set(changes)
    rig.restart()
    assert not rig.shard.outbox.changes
