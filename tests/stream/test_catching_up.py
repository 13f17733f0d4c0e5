"""A catch-up reads on while a report is on its way. Whatever cuts that short, each event counts once."""

import sys

import pytest
from confluent_kafka import Producer

from tests.plain import HOUR, T0, conversion, exposure
from tests.servers import wait_for
from tests.stream.deployment import Deployment

pytestmark = [pytest.mark.real_servers, pytest.mark.long]

EXPERIMENTS = {"shop": {"arms": ["A", "B"], "goal": "buy", "reward": "value", "batch": "1h", "window": "1h"}}
UNITS = 30_000

# A worker with small fetches and slow reports. Every third report reaches only one shard at first,
# and the one numbered REFUSED never does better.
FLAKY = """
import asyncio, itertools, os
from aiokafka import errors
from orts_worker.cli.main import main
from orts_worker.connections import consumer
from orts_worker.stream.clients.kafka import Sender
from orts_worker.stream.ingest import partitions, pace

numbers = itertools.count(1)

async def send(self, records, send=Sender.send):
    if len(records) > 1 and records[0].topic.endswith(".shard-log"):
        print("report", number := next(numbers), flush=True)
        await asyncio.sleep(0.3)
        if number == int(os.environ["REFUSED"]):
            await send(self, records[:1])
            raise errors.TopicAuthorizationFailedError(records[0].topic)
        if number % 3 == 0:
            await send(self, records[:1])
            raise errors.RequestTimedOutError
    return await send(self, records)

Sender.send, partitions._BEHIND, pace._BACKLOG_ROUND = send, 0, 0
consumer._MOST_FETCH_BYTES = consumer._LEAST_PARTITION_BYTES = 50_000
main()
"""


def test_a_refused_report_a_rebalance_and_a_stop_lose_and_repeat_nothing(servers, tmp_path):
    with Deployment(servers, tmp_path) as deployment:

        def start(refused=0):
            return deployment.start_worker(
                wait=False, command=[sys.executable, "-c", FLAKY], REFUSED=str(refused)
            )

        deployment.event_topics(events=2)
        deployment.apply(EXPERIMENTS)
        # A fetch holds at least one whole batch.
        deployment._producer = Producer(deployment._kafka | {"batch.num.messages": 200})
        deployment.send(exposure("shop", "A", f"u{number}", T0) for number in range(UNITS))
        deployment.send(conversion("buy", f"u{number}", T0 + 1, value=1) for number in range(UNITS))

        refused = start(refused=5)
        refused.may_fail = True
        assert refused.process.wait(60) == 1
        assert "report 6" not in refused.log

        first = start()
        wait_for(lambda: "report 2" in first.log, 60)
        second = start()
        wait_for(lambda: "report 4" in second.log, 60)
        assert first.metric('orts_events_total{outcome="accepted"}') < 2 * UNITS
        assert (first.stop(), second.stop()) == (0, 0)

        deployment.start_worker()
        deployment.advance(T0 + 4 * HOUR)
        assert wait_for(lambda: deployment.batches("shop").get(T0), 60)["A"] == (UNITS, UNITS)
        assert deployment.status("shop")["events"]["repeated_exposures"] == 0
