"""Records in Schema Registry framing: a zero byte, a schema's id in four bytes, then the content."""

from orts_worker.messages.errors import Failure


class RegistryUnavailable(Failure):
    """The records may be sound, so the same call is to be made again later."""


class Registry:
    def __init__(self, url: str | None) -> None:
        self._url = url

    def unframe(self, value: bytes) -> object:
        return value
