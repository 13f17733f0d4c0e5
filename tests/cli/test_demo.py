import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.servers import wait_for
from tests.stream.deployment import COMMAND


@pytest.mark.parametrize("redis", ["redis-server", "fakeredis"])
def test_traffic_moves_to_the_best_arm_and_ctrl_c_leaves_nothing(tmp_path, redis):
    output, environment = tmp_path / "output", dict(os.environ)
    if redis == "fakeredis":
        (tmp_path / "sh").symlink_to("/bin/sh")
        environment["PATH"] = os.pathsep.join([str(tmp_path), str(Path(sys.executable).parent)])
    with output.open("w") as file:
        demo = subprocess.Popen(
            [*COMMAND, "demo", "--seconds", "150"], stdout=file, stderr=file, env=environment
        )
    try:
        wait_for(lambda: re.search(r"green +[89]\d%", output.read_text()) or demo.poll() is not None, 160)
        children = psutil.Process(demo.pid).children(recursive=True)
    finally:
        demo.send_signal(signal.SIGINT)
    assert demo.wait(30) == 0, output.read_text()
    assert re.search(r"green +[89]\d%", output.read_text())
    assert "Traceback" not in output.read_text()
    assert children
    wait_for(lambda: not any(map(is_running, children)))


def is_running(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
