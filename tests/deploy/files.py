import json
import subprocess
from pathlib import Path

import yaml

from tests.servers import need

ROOT = Path(__file__).parents[2]
CHART = ROOT / "deploy/helm/orts-worker"
RULES = CHART / "files/alerts.yml"


def tool(program, *arguments, **options):
    done = subprocess.run([need(program), *map(str, arguments)], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def rules():
    return [rule for group in yaml.safe_load(RULES.read_text())["groups"] for rule in group["rules"]]


def alerts():
    return {rule["alert"]: rule["expr"] for rule in rules() if "alert" in rule}


def dashboards():
    return [json.loads(path.read_text()) for path in sorted(CHART.glob("files/dashboards/*.json"))]


def panels():
    return [panel for board in dashboards() for panel in board["panels"] if panel["type"] != "row"]


def queries():
    return [target["expr"] for panel in panels() for target in panel["targets"]]
