import pytest

from tests.stream.deployment import Deployment


@pytest.fixture
def deployment(servers, tmp_path):
    with Deployment(servers, tmp_path) as deployment:
        yield deployment
