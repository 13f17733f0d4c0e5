"""What else happens in a deployment while an import is on its way, and the totals after it."""

import asyncio
import json
import shlex
import time
from unittest.mock import Mock

import pytest
from confluent_kafka import Producer

from orts_worker.connections import record_batches
from orts_worker.connections.errors import UnreadableBatch
from orts_worker.engine.log.records import Sync
from orts_worker.stream.deployment.control import open_control
from orts_worker.stream.deployment.transfer import import_experiment
from orts_worker.stream.ingest.backfill import backfill
from orts_worker.stream.settings import Settings
from tests.engine.rig import Rig, load_export, visitors
from tests.plain import HOUR, T0, conversion, counts, exposure, link
from tests.servers import wait_for
from tests.stream.deployment import Deployment

pytestmark = pytest.mark.real_servers


@pytest.fixture
def export():
    old = Rig()
    old.apply("shop")
    old.send(visitors("shop", T0, A=(30, 3), B=(20, 4)))
    return load_export(old.export("shop"), "the export")


@pytest.fixture
def settings(deployment, servers):
    deployment.event_topics(events=1)
    deployment.apply({"other": {"arms": ["A", "B"], "goal": "buy"}})
    return Settings(kafka_brokers=(servers.kafka,), redis_url=servers.redis_url, name=deployment.name)


def test_two_imports_of_a_new_key_at_once_leave_it_whole(deployment, settings, export):
    async def import_twice():
        async with open_control(settings) as one, open_control(settings) as other:
            await asyncio.gather(import_experiment(one, export), import_experiment(other, export))

    deployment.start_worker()
    asyncio.run(import_twice())
    assert deployment.status("shop")["events"]["exposures"] == 50


def test_links_from_other_topics_hold_for_the_imported_experiment_alone(deployment, tmp_path):
    old, now, file = Rig(), int(time.time() * 1000), tmp_path / "moved.orts"
    old.apply("moved")
    old.send([link("one", "two", now)])
    file.write_bytes(old.export("moved"))
    deployment.configure(shards=1)
    deployment.event_topics(events=1)
    deployment.apply({"other": {"arms": ["A", "B"], "goal": "buy"}})
    deployment.start_worker()
    deployment.send([exposure(key, "A", unit, now) for key in ("moved", "other") for unit in ("one", "two")])
    deployment.run("import", file, "--yes")
    wait_for(lambda: deployment.status("other")["events"]["exposures"] == 2, 60)
    assert [deployment.status(key)["open"]["A"]["exposures"] for key in ("moved", "other")] == [1, 2]


def test_an_import_awaits_a_backfill_if_a_worker_starts_while_it_is_sent(deployment, settings, export):
    async def import_():
        async with open_control(settings) as control:
            append = control.append

            async def start_a_worker_first(records):
                control.append = append
                await asyncio.to_thread(deployment.start_worker)
                return await append(records)

            control.append = start_a_worker_first
            return await import_experiment(control, export)

    assert asyncio.run(import_()).awaits_backfill
    assert deployment.status("shop")["awaits_backfill"]


def test_a_damaged_batch_that_stops_a_backfill_is_left_for_the_next(
    deployment, settings, export, monkeypatch
):
    async def import_and_backfill():
        async with open_control(settings) as control:
            await control.command("other", Sync(), await control.event_ends())
            await import_experiment(control, export)
        async with open_control(settings) as control:
            with monkeypatch.context() as patch, pytest.raises(UnreadableBatch):
                patch.setattr(record_batches, "_records_of", Mock(side_effect=ValueError))
                await backfill(control, "shop", 0, Mock())
            await backfill(control, "shop", 0, Mock())
            return (await control.allocations(["shop"]))["shop"].events

    deployment.send([exposure("shop", "A", "regular", T0 + HOUR)] * 10)
    deployment.start_worker()
    assert asyncio.run(import_and_backfill()).exposures == 60


def test_the_totals_after_an_import_are_those_of_the_undisturbed_run(deployment, servers, tmp_path):
    def totals(either):
        # An export counts all that the shard has read, and publishes it.
        either.run("export", "shop", text=False)
        return either.status("shop")["events"]

    shop = {"arms": ["A", "B"], "goal": "buy", "window": "1h", "lateness": "3h"}
    now, backup = (int(time.time() * 1000) // HOUR - 2) * HOUR, tmp_path / "shop.orts"
    hour_ago, long_ago = now - HOUR, now - 10 * HOUR
    deployment.event_topics(events=2, orders=1)
    deployment.apply({"shop": shop})
    deployment.send(
        [exposure("shop", "A", "regular", long_ago), *visitors("shop", now, A=(30, 3), B=(20, 4))]
    )
    deployment.advance(now + HOUR)
    deployment.start_worker()
    wait_for(lambda: deployment.batches("shop"), 60)
    backup.write_bytes(deployment.run("export", "shop", text=False).stdout)

    # All are dated before the export, in Kafka too, and the last two are past `lateness`.
    since = [exposure("shop", "A", "slow", hour_ago)] * 2 + [conversion("buy", "slow", hour_ago)]
    producer = Producer({"bootstrap.servers": servers.kafka})
    for event in *since, exposure("shop", "B", "lost", long_ago), conversion("buy", "regular", long_ago):
        producer.produce(deployment.topic("orders"), json.dumps(event), timestamp=event["time"])
    assert producer.flush(60) == 0
    wait_for(lambda: (found := totals(deployment))["exposures"] == 54 and found["conversions"] == 9, 60)
    expected = totals(deployment)
    assert [expected[name] for name in ("repeated_exposures", "late_exposures", "late_conversions")] == [
        1,
        1,
        1,
    ]

    deployment.run("import", backup, "--yes")
    assert totals(deployment) == expected
    (tmp_path / "new").mkdir()
    topics = deployment.environment["ORTS_EVENT_TOPICS"]
    with Deployment(servers, tmp_path / "new", event_topics=topics) as new:
        new.apply({"other": shop})
        new.start_worker()
        for _ in range(2):
            new.run("import", backup, "--yes")
            assert totals(new) == expected

    # With no worker, the import leaves the backfill to the user.
    assert deployment.workers[0].stop() == 0
    advice = deployment.run("import", backup, "--yes").stderr
    deployment.start_worker()
    deployment.run(*shlex.split(advice.rpartition("orts-worker ")[2]))
    assert totals(deployment) == expected


def test_counts_stamped_before_the_export_survive_imports_that_had_no_backfill(deployment, servers, tmp_path):
    def produce(start):
        message = json.dumps(counts("banner", start, A=(100, 5), B=(100, 9)))
        producer.produce(deployment.topic("events"), message, timestamp=start)
        assert producer.flush(60) == 0

    def exposures():
        return deployment.status("banner")["arms"]["A"]["exposures"]

    producer, backup = Producer({"bootstrap.servers": servers.kafka}), tmp_path / "banner.orts"
    start = (int(time.time() * 1000) // HOUR - 5) * HOUR
    deployment.event_topics(events=1)
    deployment.apply({"banner": {"arms": ["A", "B"], "input": "counts"}})
    produce(start)
    worker = deployment.start_worker()
    wait_for(lambda: deployment.batches("banner"), 60)
    backup.write_bytes(deployment.run("export", "banner", text=False).stdout)
    produce(start - HOUR)
    wait_for(lambda: exposures() == 200, 60)
    assert worker.stop() == 0

    assert "orts-worker backfill" in deployment.run("import", backup, "--yes").stderr
    deployment.start_worker()
    backup.write_bytes(deployment.run("export", "banner", text=False).stdout)
    assert exposures() == 100
    deployment.run("import", backup, "--yes")
    assert exposures() == 200
