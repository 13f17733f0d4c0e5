import json
import re
import subprocess

import pytest
import yaml

from orts_worker import __version__
from tests.deploy.files import CHART, dashboards, tool
from tests.servers import need

EXPERIMENTS = "experiments:\n  e: {arms: [on, off, 007, '{{ .Release.Name }}'], goal: g}\n"
EVERYTHING = {
    "experiments": EXPERIMENTS,
    "settings": {"ORTS_SHARDS": 16, "ORTS_KAFKA_USERNAME": "$(HOME)"},
    "secret": {"name": "mine", "files": {"ORTS_REDIS_URL_FILE": "url", "ORTS_SERVE_TOKEN_FILE": "token"}},
    "serve": {"replicas": 2},
    "mappings": {"orders.yaml": "rules: []\n"},
    "monitoring": {"serviceMonitor": True, "rules": True, "dashboards": True, "labels": {"release": "p"}},
}


def render(values):
    text = tool("helm", "template", "shop", CHART, "-n", "growth", "-f", "-", input=json.dumps(values))
    return {
        (d["kind"], d["metadata"]["name"].removeprefix("shop-orts-worker")): d
        for d in yaml.safe_load_all(text)
    }


@pytest.fixture(scope="module")
def objects():
    return render(EVERYTHING)


@pytest.mark.parametrize("values", [{}, EVERYTHING])
def test_it_lints(values, tmp_path):
    (tmp_path / "values.json").write_text(json.dumps(values))
    tool("helm", "lint", "--strict", CHART, "-f", tmp_path / "values.json")


def test_by_default_it_needs_no_operator():
    assert {kind for kind, _ in render({})} == {"Deployment", "Service", "ConfigMap", "PodDisruptionBudget"}


@pytest.mark.parametrize("owner", [("Deployment", ""), ("Deployment", "-serve"), ("Job", "-apply")])
def test_pods_are_unprivileged_and_get_their_settings(objects, owner):
    pod = objects[owner]["spec"]["template"]["spec"]
    [container] = pod["containers"]
    assert pod["securityContext"]["runAsNonRoot"]
    assert container["securityContext"]["readOnlyRootFilesystem"]
    assert {mount["name"] for mount in container["volumeMounts"]} == {v["name"] for v in pod["volumes"]}
    environment = {variable["name"]: variable["value"] for variable in container["env"]}
    assert environment == {
        "ORTS_HTTP": "0.0.0.0:9464",
        "ORTS_KAFKA_BROKERS": "kafka:9092",
        "ORTS_SHARDS": "16",
        "ORTS_KAFKA_USERNAME": "$$(HOME)",
        "ORTS_REDIS_URL_FILE": "/etc/orts/secret/url",
        "ORTS_SERVE_TOKEN_FILE": "/etc/orts/secret/token",
    }


@pytest.mark.parametrize("role", ["", "-serve"])
def test_selectors_find_their_own_pods_and_no_others(objects, role):
    pods = {
        key: made["spec"]["template"]["metadata"]["labels"]
        for key, made in objects.items()
        if key[0] in ("Deployment", "Job")
    }
    service = objects["Service", role]
    for selector in (
        service["spec"]["selector"],
        objects["PodDisruptionBudget", role]["spec"]["selector"]["matchLabels"],
    ):
        assert [key for key, labels in pods.items() if selector.items() <= labels.items()] == [
            ("Deployment", role)
        ]
    assert objects["ServiceMonitor", role]["spec"]["selector"]["matchLabels"] == service["metadata"]["labels"]


def test_a_worker_must_be_ready_once_and_then_stays_in_the_service_through_an_outage(objects):
    [worker] = objects["Deployment", ""]["spec"]["template"]["spec"]["containers"]
    assert worker["startupProbe"]["httpGet"]["path"] == "/readyz"
    assert worker["readinessProbe"]["httpGet"]["path"] == "/healthz"


def test_files_arrive_unchanged(objects):
    assert objects["ConfigMap", ""]["data"] == {"experiments.yaml": EXPERIMENTS, "orders.yaml": "rules: []\n"}
    assert list(map(json.loads, objects["ConfigMap", "-dashboards"]["data"].values())) == dashboards()


def test_the_rules_watch_this_release_alone(objects, tmp_path):
    rules = objects["PrometheusRule", ""]["spec"]
    monitors = [objects["ServiceMonitor", role] for role in ("", "-serve")]
    relabelings = [each for monitor in monitors for each in monitor["spec"]["endpoints"][0]["relabelings"]]
    expressions = " ".join(rule["expr"] for rule in rules["groups"][0]["rules"])
    jobs = {"growth/shop-orts-worker", "growth/shop-orts-worker-serve"}
    assert (
        set(re.findall(r'job="(.*?)"', expressions)) == {each["replacement"] for each in relabelings} == jobs
    )
    (tmp_path / "rules.yml").write_text(yaml.safe_dump(rules))
    tool("promtool", "check", "rules", tmp_path / "rules.yml")


@pytest.mark.parametrize(
    ("given", "used"),
    [
        ("", "http://shop-orts-worker.growth.svc:9464"),
        ("https://tools.example/orts/", "https://tools.example/orts"),
    ],
)
def test_alerts_link_to_this_releases_page(given, used):
    [group] = render({"monitoring": {"rules": True, "pageUrl": given}})["PrometheusRule", ""]["spec"][
        "groups"
    ]
    links = {rule.get("annotations", {}).get("page") for rule in group["rules"]} - {None}
    assert [link.partition("{{")[0] for link in links] == [f"{used}/e/"]


@pytest.mark.parametrize(
    "setting",
    [
        "replica=3",
        "monitoring.pageUrl=orts.example",
        "serve.replicas=1",
        "settings.KAFKA=x",
        "secret.files.ORTS_REDIS_URL_FILE=url",
    ],
)
def test_a_mistaken_value_is_refused(setting):
    assert subprocess.run([need("helm"), "template", CHART, "--set", setting], capture_output=True).returncode


def test_its_version_is_the_projects():
    chart = yaml.safe_load((CHART / "Chart.yaml").read_text())
    assert chart["version"] == chart["appVersion"] == __version__
