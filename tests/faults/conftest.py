from tests.stream.conftest import deployment  # noqa: F401
