import os
from unittest.mock import patch

import pytest
from hypothesis import HealthCheck, settings
from hypothesis.internal.conjecture import providers

from tests.servers import Missing
from tests.servers.host import Host, ask_host
from tests.servers.support import in_ci

settings.register_profile(
    "seeded", derandomize=True, deadline=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("seeded")
# Hypothesis also draws the constants of our modules that are loaded, which depends on what ran before.
patch.object(providers, "is_local_module_file", lambda _: False).start()

# Tests run side by side, and thread pools that spin would only take each other's cores.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

HOST = pytest.StashKey[Host]()


def pytest_configure(config):
    config.addinivalue_line("markers", "real_servers: skipped on the embedded Kafka and Redis")
    config.addinivalue_line("markers", "long: started first, so that the other tests run beside it")
    if not hasattr(config, "workerinput"):
        config.stash[HOST] = Host()
        config.add_cleanup(config.stash[HOST].close)


@pytest.hookimpl(optionalhook=True)
def pytest_configure_node(node):
    node.workerinput["host_port"] = node.config.stash[HOST].port


def pytest_terminal_summary(terminalreporter, config):
    if HOST in config.stash and (used := config.stash[HOST].servers):
        terminalreporter.write_line(f"servers: {used.description}")


@pytest.fixture(scope="session")
def servers(pytestconfig):
    """Kafka and Redis, started when the first test asks: `.kafka`, `.redis_url` and `.real`."""
    if HOST in pytestconfig.stash:
        return ask_host(pytestconfig.stash[HOST].port)
    return ask_host(pytestconfig.workerinput["host_port"])


@pytest.fixture(scope="session")
def real_servers(servers):
    if not servers.real:
        raise Missing("the embedded servers cannot do this")
    return servers


def pytest_itemcollected(item):
    # First in line, so that no other fixture is built on servers that the test will refuse.
    if item.get_closest_marker("real_servers"):
        item.fixturenames.insert(0, "real_servers")


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: not item.get_closest_marker("long"))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    try:
        return (yield)
    except Missing as lack:
        if in_ci():
            raise
        pytest.skip(str(lack))


pytest_runtest_setup = pytest_runtest_call
