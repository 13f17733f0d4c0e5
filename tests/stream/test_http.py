import json
from urllib.parse import quote

from prometheus_client.parser import text_string_to_metric_families

from tests.plain import T0, counts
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

    deployment.send([counts(KEY, T0, **{"a": (30_000, 300), ARM: (30_000, 330)})])
    contrast = wait_for(lambda: series(worker, "orts_contrast"))
    assert round(contrast[(ARM,)], 3) == 0.096
