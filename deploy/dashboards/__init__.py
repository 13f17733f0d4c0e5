"""The source of the Grafana dashboards. `python -m deploy.dashboards` writes them into the Helm chart."""

from pathlib import Path

from grafana_foundation_sdk.cog.encoder import JSONEncoder

from deploy.dashboards.experiment import experiment
from deploy.dashboards.fleet import fleet

FOLDER = Path(__file__).parents[1] / "helm/orts-worker/files/dashboards"


def files() -> dict[Path, str]:
    encode = JSONEncoder(indent=1, sort_keys=True).encode
    return {FOLDER / f"{make.__name__}.json": encode(make().build()) + "\n" for make in (fleet, experiment)}
