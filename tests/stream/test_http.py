import gzip
import json
import urllib.error
import urllib.request
from urllib.parse import quote

import pytest
from growthbook import GrowthBook
from prometheus_client.parser import text_string_to_metric_families

from tests.plain import T0, conversion, counts, exposure
from tests.servers import wait_for

KEY, ARM = 'eu/{cart} "é"\\n', '<b>"\\'


def series(worker, name):
    families = text_string_to_metric_families(worker.get("/metrics")[1])
    samples = [s for family in families for s in family.samples if s.name == name]
    assert all(sample.labels.pop("experiment") == KEY for sample in samples)
    return {tuple(sample.labels.values()): sample.value for sample in samples}


def test_any_name_is_served_and_only_known_figures_have_series(deployment):
    deployment.apply({KEY: {"arms": ["a", ARM], "input": "counts"}})
    worker = deployment.start_worker()
    assert wait_for(lambda: series(worker, "orts_allocation_share")) == {("a",): 0.5, (ARM,): 0.5}
    assert series(worker, "orts_batches_skipped_total")[("no_conversions",)] == 0
    for unknown in ("orts_contrast", "orts_drifting", "orts_lift", "orts_level", "orts_gain"):
        assert not series(worker, unknown)

    path = f"/experiments/{quote(KEY, safe='')}"
    wait_for(lambda: worker.get(path)[0] == 200)
    assert json.loads(worker.get(path)[1])["experiment"] == KEY
    assert (worker.get("/experiments/other")[0], worker.get("/healthz")[0]) == (404, 200)

    sdk = GrowthBook(api_host=f"http://{worker.address}", client_key="any", attributes={"id": "u1"})
    sdk.load_features()
    assert sdk.get_feature_value(KEY, None) in ("a", ARM)

    deployment.send([counts(KEY, T0, **{"a": (30_000, 300), ARM: (30_000, 330)})])
    contrast = wait_for(lambda: series(worker, "orts_contrast"))
    assert round(contrast[(ARM,)], 3) == 0.096


def test_open_counts_show_and_no_counter_falls_when_an_exposure_follows_its_conversion(deployment):
    deployment.apply({KEY: {"arms": ["a", ARM], "goal": "buy"}})
    worker = deployment.start_worker()
    deployment.send([conversion("buy", "u1", T0 + 1)])
    wait_for(lambda: series(worker, "orts_experiment_events").get(("conversions_without_exposure",)) == 1)
    deployment.send([exposure(KEY, ARM, "u1", T0)])
    wait_for(lambda: series(worker, "orts_arm_open_conversions") == {("a",): 0, (ARM,): 1})
    assert series(worker, "orts_arm_open_exposures") == {("a",): 0, (ARM,): 1}
    assert series(worker, "orts_experiment_events")[("conversions_without_exposure",)] == 0
    assert series(worker, "orts_conversions_dropped_total")[("no_exposure",)] == 1


def test_a_document_is_sent_again_only_once_it_has_changed(deployment):
    def fetch(path, **headers):
        request = urllib.request.Request(f"http://{worker.address}{path}", headers=headers)
        with urllib.request.urlopen(request, timeout=20) as response:
            return response.headers, response.read()

    deployment.apply({key: {"arms": ["a", "b"], "input": "counts"} for key in ("x", "y")})
    worker = deployment.start_worker()
    wait_for(lambda: worker.get("/experiments/x")[0] == worker.get("/experiments/y")[0] == 200)
    assert [each["experiment"] for each in json.loads(fetch("/experiments")[1])] == ["x", "y"]
    tags = {}
    for path in "/experiments", "/flags/flagd", "/flags/growthbook":
        headers, body = fetch(path)
        assert headers["Content-Type"] == "application/json"
        assert gzip.decompress(fetch(path, **{"Accept-Encoding": "gzip"})[1]) == body
        assert fetch(path, **{"Accept-Encoding": "identity, gzip;q=0"})[1] == body
        tags[path] = {"If-None-Match": headers["ETag"]}
        with pytest.raises(urllib.error.HTTPError, match="304") as unchanged:
            fetch(path, **tags[path])
        unchanged.value.close()
    deployment.send([counts("x", T0, a=(30_000, 300), b=(30_000, 400))])
    wait_for(lambda: json.loads(worker.get("/experiments/x")[1])["leader"] == "b")
    for path, tag in tags.items():
        assert fetch(path, **tag)[0]["ETag"] != tag["If-None-Match"]
