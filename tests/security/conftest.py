import logging
import os
import sys

import pytest
import yaml

from orts_worker.cli.main import main
from tests.security.support import EXPERIMENTS, MARK, Certificates, TokenEndpoint
from tests.servers import LocalRedis


@pytest.fixture(scope="session")
def certificates(tmp_path_factory):
    return Certificates(tmp_path_factory.mktemp("certificates"))


@pytest.fixture
def endpoint():
    with TokenEndpoint() as endpoint:
        yield endpoint


@pytest.fixture(scope="session")
def plain_redis(tmp_path_factory):
    with LocalRedis(tmp_path_factory.mktemp("redis")) as redis:
        yield redis


@pytest.fixture
def file(tmp_path):
    file = tmp_path / "declared.yaml"
    file.write_text(yaml.safe_dump({"experiments": EXPERIMENTS}))
    return file


@pytest.fixture
def command(monkeypatch, capfd, caplog):
    """Runs a command in this process, on a deployment with some settings changed. Gives its standard error.

    A failure must be one line, and no secret may be printed or logged at any level.
    """

    def run(deployment, *arguments, status=0, **settings):
        environment = deployment.environment | {f"ORTS_{k.upper()}": str(v) for k, v in settings.items()}
        capfd.readouterr()
        with monkeypatch.context() as patch, caplog.at_level(logging.DEBUG), pytest.raises(SystemExit) as end:
            patch.setattr(os, "environ", environment)
            patch.setattr(sys, "argv", ["orts-worker", *map(str, arguments)])
            main()
        out, err = capfd.readouterr()
        assert end.value.code == status, err
        assert MARK not in out + err + caplog.text
        assert not status or (err.startswith("error: ") and err.count("\n") == 1), err
        return err

    return run
