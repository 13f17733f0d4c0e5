import pytest

from tests.faults.harness import Faults, prove


@pytest.mark.long
@pytest.mark.real_servers
def test_each_fault_once_changes_nothing(tmp_path):
    run = prove(tmp_path, sorted(Faults.names(), key=lambda name: name == "scale"), seed=0)
    assert run.periods > len(Faults.names())
