"""The benchmark's figures mean something only while its check of the counts holds, and can fail."""

import sys

import pytest

from benchmarks.deployment import run_ours
from benchmarks.rivals import PEERS, run_peer
from benchmarks.throughput import backlog
from benchmarks.workload import Workload

pytestmark = pytest.mark.real_servers


@pytest.fixture
def events(servers):
    with backlog(servers, Workload(events=5000, experiments=3)) as events:
        yield events


def test_the_worker_and_a_faust_agent_both_match_the_plain_join(servers, events):
    assert run_ours(servers, events).seconds > 0
    assert run_peer(PEERS["faust"], sys.executable, servers, events).seconds > 0


def test_one_wrong_count_stops_the_benchmark(servers, events):
    batch = next(iter(events.workload.plain_join.values()))
    batch["arm-000"][1] += 1
    with pytest.raises(SystemExit, match="where the plain join counts"):
        run_peer(PEERS["faust"], sys.executable, servers, events)
