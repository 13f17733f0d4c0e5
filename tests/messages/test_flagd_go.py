"""Our flags in the Go library that the flagd server itself evaluates with."""

import json
import subprocess
from collections import Counter
from pathlib import Path

import pytest

from tests.messages.test_flags import ROUTED, UNITS, allocation, flagd_flags, segmented
from tests.servers import need

AWKWARD = ["a&b", "a%26b", "<new>", 'say "hi"', "c:\\d", "10% off", "é 😀", "null"]


@pytest.fixture(scope="module")
def evaluate(tmp_path_factory):
    program = tmp_path_factory.mktemp("flagd") / "evaluate"
    subprocess.run([need("go"), "build", "-o", program], cwd=Path(__file__).parent / "flagd_go", check=True)

    def run(published, contexts):
        body = json.dumps({"flags": flagd_flags([published]), "contexts": contexts})
        return json.loads(subprocess.check_output([program], input=body.encode()))

    return run


def test_every_arm_is_served_whatever_its_name(evaluate):
    published = allocation(dict.fromkeys(AWKWARD, 1 / len(AWKWARD)))
    counts = Counter(evaluate(published, [{"targetingKey": unit} for unit in UNITS[:2000]]))
    assert counts == pytest.approx(dict.fromkeys(AWKWARD, 250), abs=50)
    assert evaluate(published, [{"targetingKey": "u", "first_arm": arm} for arm in AWKWARD]) == AWKWARD
    assert evaluate(published, [{}]) == ["a&b"]


def test_a_unit_gets_the_shares_of_its_segment(evaluate):
    contexts = [attributes | {"targetingKey": "u"} for attributes, _ in ROUTED]
    assert evaluate(segmented(), contexts) == [arm for _, arm in ROUTED]
