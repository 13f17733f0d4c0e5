import json
from dataclasses import dataclass

import pytest
import typer
from typer.testing import CliRunner

from orts_worker.cli import files


@dataclass
class Replayed:
    allocations: dict
    told: str

    @property
    def only(self):
        (allocation,) = self.allocations.values()
        return allocation

    @property
    def counts(self):
        return {arm: (each["exposures"], each["conversions"]) for arm, each in self.only["arms"].items()}


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Write a file in the working folder: text, bytes, or a list of JSON messages."""
    monkeypatch.chdir(tmp_path)

    def write(name, content):
        if isinstance(content, list):
            content = "".join(json.dumps(message) + "\n" for message in content)
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return name

    return write


@pytest.fixture(scope="session")
def replay():
    """Run the command. A refusal is raised as the error that the command line would print."""
    app = typer.Typer()
    app.command()(files.replay)

    def replay(*arguments):
        result = CliRunner().invoke(app, [*map(str, arguments), "--json"], catch_exceptions=False)
        assert result.exit_code == 0, result.output
        messages = map(json.loads, result.stdout.splitlines())
        return Replayed({message["experiment"]: message for message in messages}, result.stderr)

    return replay
