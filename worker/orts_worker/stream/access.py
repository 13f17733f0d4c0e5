"""The settings that say how to be let in to Kafka and Redis, and which of them go together."""

from dataclasses import dataclass, fields
from pathlib import Path
from typing import NamedTuple
from urllib.parse import SplitResult, urlsplit

from orts_worker.messages.errors import InvalidInput
from orts_worker.messages.secret import Secret

PROTOCOLS = ("PLAINTEXT", "SSL", "SASL_PLAINTEXT", "SASL_SSL")
MECHANISMS = ("PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512", "OAUTHBEARER")

_OAUTH_CLIENT = ("kafka_oauth_url", "kafka_oauth_client_id", "kafka_oauth_secret")
_OAUTH = (*_OAUTH_CLIENT, "kafka_oauth_scope", "kafka_oauth_token_file", "kafka_oauth_extensions")
_LOGIN = ("kafka_username", "kafka_password")


def variable(setting: str) -> str:
    return f"ORTS_{setting.upper()}"


class Tls(NamedTuple):
    """The settings that Kafka and Redis both have, without their prefix."""

    ca_file: Path | None
    cert_file: Path | None
    key_file: Path | None
    key_password: Secret | None
    check_hostname: bool


@dataclass(frozen=True, kw_only=True, repr=False)
class Access:
    kafka_security_protocol: str | None = None
    kafka_ca_file: Path | None = None
    kafka_cert_file: Path | None = None
    kafka_key_file: Path | None = None
    kafka_key_password: Secret | None = None
    kafka_check_hostname: bool = True
    kafka_sasl_mechanism: str | None = None
    kafka_username: str | None = None
    kafka_password: Secret | None = None
    kafka_oauth_url: str | None = None
    kafka_oauth_client_id: str | None = None
    kafka_oauth_secret: Secret | None = None
    kafka_oauth_scope: str | None = None
    kafka_oauth_token_file: Path | None = None
    kafka_oauth_extensions: tuple[tuple[str, str], ...] = ()

    redis_url: str = "redis://localhost:6379/0"
    redis_username: str | None = None
    redis_password: Secret | None = None
    redis_ca_file: Path | None = None
    redis_cert_file: Path | None = None
    redis_key_file: Path | None = None
    redis_key_password: Secret | None = None
    redis_check_hostname: bool = True
    redis_sentinels: tuple[str, ...] = ()
    redis_sentinel_master: str | None = None
    redis_sentinel_username: str | None = None
    redis_sentinel_password: Secret | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "redis_url", Secret(self.redis_url[:]))
        self._check_kafka()
        self._check_redis()

    @property
    def kafka_protocol(self) -> str:
        """Unless a protocol is set, any security setting turns TLS on."""
        if self.kafka_security_protocol:
            return self.kafka_security_protocol
        if self.kafka_sasl_mechanism:
            return "SASL_SSL"
        return "SSL" if self._given(*_tls_settings("kafka")) else "PLAINTEXT"

    def tls(self, server: str) -> Tls:
        return Tls(*(getattr(self, setting) for setting in _tls_settings(server)))

    def _check_kafka(self) -> None:
        protocol, mechanism = self.kafka_protocol, self.kafka_sasl_mechanism
        chosen = f"{variable('kafka_security_protocol')}={protocol}"
        self._check_tls("kafka", None if protocol.endswith("SSL") else chosen)
        for setting in (*_LOGIN, *_OAUTH):
            self._needs(setting, "kafka_sasl_mechanism")
        if not protocol.startswith("SASL"):
            self._rule_out(chosen, "kafka_sasl_mechanism")
            return
        self._require(chosen, "kafka_sasl_mechanism")
        chosen = f"{variable('kafka_sasl_mechanism')}={mechanism}"
        if mechanism != "OAUTHBEARER":
            self._rule_out(chosen, *_OAUTH)
            self._require(chosen, *_LOGIN)
            return
        self._rule_out(chosen, *_LOGIN)
        if self.kafka_oauth_token_file:
            self._rule_out(variable("kafka_oauth_token_file"), *_OAUTH_CLIENT, "kafka_oauth_scope")
            return
        self._require(f"{chosen}, without {variable('kafka_oauth_token_file')},", *_OAUTH_CLIENT)
        url = _split(self.kafka_oauth_url or "")
        local = url.scheme == "http" and url.hostname in ("localhost", "127.0.0.1", "::1")
        if not (url.scheme == "https" or local) or not url.hostname or "@" in url.geturl():
            raise InvalidInput(
                f"give {variable('kafka_oauth_url')} like https://host/path, without credentials; "
                "http is for localhost only"
            )

    def _check_redis(self) -> None:
        url = _split(self.redis_url)
        if url.scheme == "unix":
            valid = url.path and (url.query or "db=0").removeprefix("db=").isdecimal()
        else:
            # Options in a query could turn verification off. A stray path is often the rest of a password.
            database = url.path.removeprefix("/") or "0"
            valid = url.scheme in ("redis", "rediss") and database.isdecimal() and not url.query
        if not valid or url.fragment:
            raise InvalidInput(
                f"give {variable('redis_url')} like redis://user:password@host:6379/0 (rediss:// for TLS), "
                "with no options, and with any / ? # or @ in the password percent-encoded"
            )
        chosen = f"a {url.scheme}:// URL"
        self._check_tls("redis", None if url.scheme == "rediss" else f"{chosen}; TLS is rediss://")
        if url.scheme == "unix":
            self._rule_out(chosen, "redis_sentinels")
        if url.username:
            self._rule_out("a user in the Redis URL", "redis_username")
        if url.password:
            self._rule_out("a password in the Redis URL", "redis_password")
        elif url.username or self.redis_username:
            self._require("a Redis user", "redis_password")
        self._needs("redis_sentinels", "redis_sentinel_master")
        self._needs("redis_sentinel_master", "redis_sentinels")
        self._needs("redis_sentinel_password", "redis_sentinels")
        self._needs("redis_sentinel_username", "redis_sentinel_password")

    def _check_tls(self, server: str, turned_off_by: str | None) -> None:
        ca, cert, key, password, check_hostname = settings = _tls_settings(server)
        if turned_off_by:
            self._rule_out(turned_off_by, *settings)
        self._needs(key, cert)
        self._needs(password, cert)
        if self._given(check_hostname):
            # Otherwise anyone with a certificate from a public authority would pass.
            self._require(f"{variable(check_hostname)}=false", ca)

    def _given(self, *settings: str) -> list[str]:
        return [f.name for f in fields(self) if f.name in settings and getattr(self, f.name) != f.default]

    def _needs(self, setting: str, other: str) -> None:
        if self._given(setting):
            self._require(variable(setting), other)

    def _require(self, cause: str, *settings: str) -> None:
        if missing := [variable(setting) for setting in settings if not self._given(setting)]:
            raise InvalidInput(f"{cause} needs {' and '.join(missing)}")

    def _rule_out(self, cause: str, *settings: str) -> None:
        if given := self._given(*settings):
            raise InvalidInput(f"{variable(given[0])} does not go with {cause}")


def _tls_settings(server: str) -> list[str]:
    return [f"{server}_{field}" for field in Tls._fields]


def _split(url: str) -> SplitResult:
    """A malformed URL has no parts. The library's complaint would quote it."""
    try:
        parts = urlsplit(url)
        return parts if parts.port != 0 else urlsplit("")
    except ValueError:
        return urlsplit("")
