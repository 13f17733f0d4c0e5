"""Records in Schema Registry framing: a zero byte, a schema's id in four bytes, then the content."""

import base64
import time
from collections.abc import Callable, Iterable
from http.client import HTTPException
from importlib.util import find_spec
from urllib.error import HTTPError
from urllib.parse import quote, unquote, urlsplit
from urllib.request import Request, urlopen

import msgspec

from orts_worker.messages.errors import Failure, InvalidInput, MissingExtra

_Reader = Callable[[bytes], object]

_FRAME = 5
# Decoding blocks its caller, so no call waits much longer than this.
_PATIENCE_SECONDS = 2.0
# How long the registry's "no such schema" is believed.
_UNKNOWN_SECONDS = 60.0
_SCHEMA_NOT_FOUND = 40403
_MAX_ANSWER_BYTES = 16 << 20


class RegistryUnavailable(Failure):
    """The records may be sound, so the same call is to be made again later."""


class _Reference(msgspec.Struct):
    subject: str
    version: int


class _Schema(msgspec.Struct, rename="camel"):
    schema: str
    schema_type: str | None = None
    references: list[_Reference] | None = None


class _Refusal(msgspec.Struct):
    error_code: int


class Registry:
    def __init__(self, url: str | None) -> None:
        self._client = _Client(url) if url else None
        if url and find_spec("fastavro") is None:
            raise MissingExtra("a schema registry", "avro")
        # A schema's reader, or why its records cannot be read.
        self._readers: dict[int, _Reader | str] = {}
        self._unknown: set[int] = set()
        self._unknown_since = time.monotonic()

    def look_up(self, values: Iterable[bytes]) -> None:
        """Fetch the schemas that these records name. What was fetched before a failure is kept."""
        if self._client is None:
            return
        began = time.monotonic()
        frames = {value[:_FRAME] for value in values if _is_framed(value)}
        numbers = set(map(_schema_id, frames)) - self._readers.keys()
        for number in numbers - self._unknown:
            if time.monotonic() - began > _PATIENCE_SECONDS:
                raise self._client.unavailable("is slow to answer for the many schemas that the records name")
            if schema := self._client.schema(number):
                self._readers[number] = _reader(number, schema, self._client)
            else:
                self._unknown.add(number)

    def forget_unknown(self) -> None:
        """Call only once a run is through, so that each retry of one with many unknown ids gets further."""
        if (now := time.monotonic()) - self._unknown_since > _UNKNOWN_SECONDS:
            self._unknown, self._unknown_since = set(), now

    def unframe(self, value: bytes) -> object:
        """JSON as bytes, or a decoded Avro value. A record with no frame is returned as it is."""
        if not _is_framed(value):
            return value
        content = value[_FRAME:]
        if self._client is None:
            if content.startswith(b"{"):
                return content
            raise InvalidInput("the record is not JSON; if it is Avro, set ORTS_SCHEMA_REGISTRY_URL")
        number = _schema_id(value)
        reader = self._readers.get(number) or f"the schema registry has no schema {number}"
        if isinstance(reader, str):
            raise InvalidInput(reader)
        return reader(content)


def _is_framed(value: bytes) -> bool:
    # An id is a signed integer and never negative.
    return len(value) >= _FRAME and value[0] == 0 and value[1] < 0x80


def _schema_id(value: bytes) -> int:
    return int.from_bytes(value[1:_FRAME])


def _reader(number: int, schema: _Schema, client: "_Client") -> _Reader | str:
    if schema.schema_type == "JSON":
        return bytes
    if schema.schema_type not in (None, "AVRO"):
        return f"schema {number} is {schema.schema_type!s:.20}; only Avro and JSON Schema are read"
    from orts_worker.messages.formats.avro import AvroReader

    try:
        return AvroReader(client.with_references(schema, set())).read
    except InvalidInput as error:
        return f"schema {number} cannot be used: {error}"


class _Client:
    """The registry's REST interface. The URL's credentials go into a header and nowhere else."""

    def __init__(self, url: str) -> None:
        try:
            parts = urlsplit(url.strip())
            # An unescaped `/`, `?` or `#` in a password would leave the rest of it outside the credentials.
            stray = "@" in parts.path or parts.query or parts.fragment
            valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and not stray
        except ValueError:
            valid = False
        if not valid:
            raise InvalidInput(
                "the schema registry's URL must look like https://user:password@host:8081, "
                "with any / ? # or @ in the password percent-encoded"
            )
        credentials, _, address = parts.netloc.rpartition("@")
        self._url = f"{parts.scheme}://{address}{parts.path.rstrip('/')}"
        self._credentials = base64.b64encode(unquote(credentials).encode()).decode()

    def schema(self, number: int) -> _Schema | None:
        return self._get(f"/schemas/ids/{number}")

    def with_references(self, schema: _Schema, seen: set[str]) -> list[str]:
        """The schema's text, after those of the schemas that it refers to."""
        texts = []
        for reference in schema.references or ():
            # A version that was deleted stays in use by the records written with it.
            path = f"/subjects/{quote(reference.subject, safe='')}/versions/{reference.version}?deleted=true"
            if path not in seen:
                seen.add(path)
                if referred := self._get(path):
                    texts += self.with_references(referred, seen)
        return [*texts, schema.schema]

    def unavailable(self, problem: str) -> RegistryUnavailable:
        return RegistryUnavailable(f"the schema registry at {self._url} {problem}")

    def _get(self, path: str) -> _Schema | None:
        status, body = self._request(path)
        try:
            if status == 200:
                return msgspec.json.decode(body, type=_Schema)
            # Any other 404 means that the URL is wrong, which says nothing about the record.
            if status == 404 and msgspec.json.decode(body, type=_Refusal).error_code == _SCHEMA_NOT_FOUND:
                return None
        except ValueError:
            pass
        if status in (401, 403):
            raise self.unavailable(f"refused the credentials (HTTP {status})")
        raise self.unavailable(f"gave no schema for {path} (HTTP {status})")

    def _request(self, path: str) -> tuple[int, bytes]:
        request = Request(self._url + path, headers={"Accept": "application/vnd.schemaregistry.v1+json"})
        if self._credentials:
            request.add_unredirected_header("Authorization", f"Basic {self._credentials}")
        try:
            try:
                response = urlopen(request, timeout=_PATIENCE_SECONDS)
            except HTTPError as refusal:
                response = refusal
            with response:
                return response.status, response.read(_MAX_ANSWER_BYTES)
        except (OSError, HTTPException, ValueError) as error:
            raise self.unavailable(f"cannot be reached: {getattr(error, 'reason', error)}") from None
