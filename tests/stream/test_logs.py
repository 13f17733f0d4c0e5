import json
import os
import pty
import re
import subprocess
import sys

import pytest

from tests.servers import free_port

PRELUDE = """
import logging
from orts_worker.stream.logs import configure_worker_logs
configure_worker_logs()
ours, kafka = logging.getLogger("orts_worker.stream.folding.shards"), logging.getLogger("aiokafka.conn")
"""


def entries(text):
    return [json.loads(line) for line in text.splitlines()]


def logged(program):
    return entries(subprocess.run([sys.executable, "-c", PRELUDE + program], capture_output=True).stderr)


def test_an_outage_is_told_once_in_a_while_and_as_a_warning():
    first, other, later = logged(
        "import time\n"
        "def fail(): kafka.error('Unable connect to node %s', 1)\n"
        "for _ in range(1001): fail()\n"
        "kafka.warning('Heartbeat failed for group %s because it is rebalancing', 'g')\n"
        "kafka.warning('Not authorized to read from topic %s.', 't')\n"
        "now = time.time(); time.time = lambda: now + 600; time.time_ns = lambda: int(time.time() * 1e9)\n"
        "fail()"
    )
    assert (first["level"], first["message"]) == ("warning", "Unable connect to node 1")
    assert "Not authorized" in other["message"]
    assert "1,000 more" in later["message"]


def test_our_own_warnings_are_held_back_only_when_they_repeat():
    said = logged("for step in ['read', 'publish'] * 50: ours.warning('waiting to %s', step)")
    assert [entry["message"] for entry in said] == ["waiting to read", "waiting to publish"]


def test_unexpected_errors_keep_their_tracebacks():
    inside, fatal = logged("try: {}['key']\nexcept KeyError: kafka.exception('Unexpected')\n1 / 0")
    assert (inside["level"], fatal["level"]) == ("error", "error")
    assert "KeyError" in inside["traceback"]
    assert re.match("(?s)Traceback.*ZeroDivisionError", fatal["traceback"])


def test_a_terminal_gets_one_plain_line():
    reader, terminal = pty.openpty()
    subprocess.run([sys.executable, "-c", PRELUDE + r"ours.info('%s', 'a\nb\x1b[2J')"], stderr=terminal)
    line = os.read(reader, 1000).decode()
    os.close(reader), os.close(terminal)
    assert re.fullmatch(r"[\d :-]{19} INFO +a\\x0ab\\x1b\[2J\r\n", line)


@pytest.mark.real_servers
def test_a_healthy_worker_says_next_to_nothing(deployment):
    worker = deployment.start_worker()
    assert worker.stop() == 0
    said = entries(worker.log)
    assert {entry["level"] for entry in said} == {"info"}
    assert "ready" in [entry["message"] for entry in said]
    assert len(said) <= 4


def test_a_workers_last_word_is_in_the_form_of_its_log(deployment):
    deployment.configure(redis_url=f"redis://127.0.0.1:{(port := free_port())}/0")
    [entry] = entries(deployment.run("run", status=1).stderr)
    assert entry["level"] == "error"
    assert f"127.0.0.1:{port}" in entry["message"]
