import re
import subprocess
import sys

import pytest
from typer.main import get_command
from typer.testing import CliRunner

from orts_worker import __version__
from orts_worker.cli.main import app

COMMANDS = get_command(app).commands


@pytest.mark.parametrize("name", COMMANDS)
def test_each_command_has_an_example_that_uses_its_own_flags(name):
    examples = re.findall(rf"orts-worker {name}\b(.*)", COMMANDS[name].help)
    flags = {
        flag for parameter in COMMANDS[name].params for flag in (*parameter.opts, *parameter.secondary_opts)
    }
    assert examples
    assert set(re.findall(r"--[a-z-]+", " ".join(examples))) <= flags


def test_version():
    assert CliRunner().invoke(app, ["--version"]).output == f"orts-worker {__version__}\n"


def test_help_loads_nothing_heavy():
    trace = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "orts_worker", "--help"], capture_output=True, text=True
    )
    assert "Usage" in trace.stdout
    assert not re.findall(r"\| +(numpy|scipy|faust|aiokafka|redis|polars)$", trace.stderr, re.MULTILINE)
