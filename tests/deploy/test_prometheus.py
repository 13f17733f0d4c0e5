"""A real Prometheus scrapes two real workers."""

import json
import math
import re
from urllib.parse import urlencode
from urllib.request import urlopen

import numpy as np
import pytest
import yaml

from orts_worker.cli.embedded import wait_until_listening
from orts_worker.stream.metrics.catalogue import METRICS
from tests.deploy.files import RULES, alerts, dashboards, queries, tool
from tests.plain import HOUR, T0, conversion, counts, exposure
from tests.servers import free_port, need, tethered, wait_for
from tests.stream.deployment import Deployment

pytestmark = pytest.mark.real_servers

AWKWARD = "a\"b\\c {d} $__interval `é'"
BATCHES = 40


class Prometheus:
    def __init__(self, deployment):
        folder, self.port = deployment.folder, free_port()
        (folder / "alerts.yml").write_text(RULES.read_text().replace("interval: 1m", "interval: 1s"))
        targets = [{"targets": [worker.address for worker in deployment.workers]}]
        config = {
            "global": {"scrape_interval": "1s"},
            "rule_files": ["alerts.yml"],
            "scrape_configs": [{"job_name": "orts-worker", "static_configs": targets}],
        }
        (folder / "prometheus.yml").write_text(yaml.safe_dump(config))
        command = [
            need("prometheus"),
            f"--config.file={folder / 'prometheus.yml'}",
            f"--storage.tsdb.path={folder / 'tsdb'}",
            f"--web.listen-address=127.0.0.1:{self.port}",
        ]
        process = deployment.stack.enter_context(tethered(command, folder / "prometheus.log"))
        wait_until_listening(process, self.port, folder / "prometheus.log", 60)
        wait_for(lambda: "ready to receive" in (folder / "prometheus.log").read_text())

    def query(self, expression):
        with urlopen(
            f"http://127.0.0.1:{self.port}/api/v1/query", urlencode({"query": expression}).encode()
        ) as r:
            result = json.load(r)["data"]["result"]
        return [series["metric"] for series in result if not math.isnan(float(series["value"][1]))]

    def values(self, expression, label="experiment"):
        return sorted(series[label] for series in self.query(expression))


def world(key, effect, rng):
    """The level jumps in every batch."""
    for batch in range(BATCHES):
        level = rng.normal(-3, 0.5)
        rates = 1 / (1 + np.exp(-level - np.array([0, effect(batch)])))
        a, b = rng.binomial(50_000, rates).tolist()
        yield counts(key, T0 + batch * HOUR, a=(50_000, a), b=(50_000, b))


def site(rng):
    """So many small batches, mostly with no conversion, that a longer one is suggested."""
    for unit in range(400):
        yield exposure("site", "ab"[unit % 2], unit, time := T0 + unit * HOUR // 4)
        if rng.random() < 0.03:
            yield conversion("purchase", unit, time)


@pytest.fixture(scope="module")
def watched(real_servers, tmp_path_factory):
    need("prometheus")
    rng, declared = np.random.default_rng(1), {"arms": ["a", "b"], "input": "counts"}
    with Deployment(real_servers, tmp_path_factory.mktemp("watched"), shards=4) as deployment:
        deployment.event_topics(events=2)
        deployment.apply(
            {
                "jumping": declared,
                "drifting": declared,
                AWKWARD: declared | {"decay": "auto"},
                "site": {"arms": ["a", "b"], "goal": "purchase", "window": "1h"},
            }
        )
        workers = [deployment.start_worker(wait=False) for _ in range(2)]
        prometheus = Prometheus(deployment)
        wait_for(lambda: all(w.get("/metrics")[1].count("orts_shard_caught_up{") == 2 for w in workers), 90)
        deployment.send(world("jumping", lambda batch: 0.1, rng), partition=0)
        deployment.send(world("drifting", lambda batch: 0.02 * batch, rng), partition=0)
        deployment.send(world(AWKWARD, lambda batch: 0.02 * batch, rng), partition=0)
        deployment.send(site(rng))
        deployment.advance(T0 + 200 * HOUR)
        wait_for(lambda: len(prometheus.query(f"orts_batches_fitted_total == {BATCHES}")) == 3, 60)
        wait_for(lambda: prometheus.query("orts_suggested_batch_seconds"), 60)
        yield deployment, prometheus


def test_promtool_finds_no_fault_in_the_metrics(watched):
    for worker in watched[0].workers:
        tool("promtool", "check", "metrics", input=worker.get("/metrics")[1])


def test_each_series_has_one_owner_and_the_listed_labels(watched):
    _, prometheus = watched
    assert prometheus.values("orts_experiment_info") == sorted(["jumping", "drifting", AWKWARD, "site"])
    unserved = set()
    for metric in METRICS:
        series = prometheus.query(metric.name + "_count" * (metric.kind == "histogram"))
        assert all(s.keys() - {"__name__", "job", "instance"} == set(metric.labels) for s in series)
        if {"experiment", "shard", "topic"}.intersection(metric.labels):
            assert not prometheus.query(f"count without (instance) ({metric.name}) > 1")
        if not series:
            unserved.add(metric.name)
    # Nobody served our shares in the past, so the sample ratio is unknown.
    assert unserved <= {"orts_sample_ratio_mismatch", "orts_arm_mismatched"}


def test_drift_alerts_and_a_jumping_level_does_not(watched):
    _, prometheus = watched
    drifting = prometheus.values(alerts()["OrtsContrastsDrifting"])
    assert "drifting" in drifting
    assert "jumping" in prometheus.values("orts_level_excess_sd > 0.3 and orts_drifting == 0")
    assert "jumping" not in drifting


def test_every_dashboard_query_returns_data(watched):
    deployment, prometheus = watched
    escaped = {s["experiment"]: s["escaped"] for s in prometheus.query("orts_experiment_info")}
    # Visitors from now on, whose exposures can be set against the published shares.
    deployment.send(exposure("site", "ab"[n % 2], f"new-{n}", None) for n in range(400))
    deployment.run("close", "site", "--yes")

    def answers(query):
        query = (
            query.replace("$__rate_interval", "1m").replace("$job", "orts-worker").replace("${arm:raw}", "b")
        )
        about_events = re.search("orts_(exposures|conversions|sample_ratio)", query)
        return prometheus.query(
            query.replace("${experiment:raw}", escaped["site" if about_events else AWKWARD])
        )

    variables = [
        v["query"] for board in dashboards() for v in board["templating"]["list"] if v["type"] == "query"
    ]
    for query in queries():
        wait_for(lambda query=query: answers(query), what=query)
    for selector, label in (
        re.fullmatch(r"label_values\((.*), (\w+)\)", query).groups() for query in variables
    ):
        assert answers(selector)[0][label]


def test_series_follow_their_owner_and_go_with_the_experiment(watched):
    deployment, prometheus = watched
    [series] = prometheus.query('orts_batches_fitted_total{experiment="jumping"}')
    leaving, staying = sorted(deployment.workers, key=lambda worker: worker.address != series["instance"])
    assert leaving.stop() == 0
    assert wait_for(lambda: staying.metric('orts_batches_fitted_total{experiment="jumping"}'), 60) == BATCHES
    deployment.run("remove", "jumping", "--yes")
    wait_for(lambda: not prometheus.query('{__name__=~"orts_.*", experiment="jumping"}'))
