"""The settings that say where Kafka and Redis are and how to be let in, and which of them go together."""

import re
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Annotated, Any, NamedTuple
from urllib.parse import SplitResult, urlsplit

from orts_worker.connections.fields import (
    SECRET_URL,
    File,
    Name,
    Password,
    Secret,
    Spelling,
    Switch,
    one_of,
    setting,
    split_list,
    variable,
)
from orts_worker.messages.errors import InvalidInput

_PROTOCOLS = one_of("PLAINTEXT", "SSL", "SASL_PLAINTEXT", "SASL_SSL")
_MECHANISMS = one_of("PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512", "OAUTHBEARER", "AWS_MSK_IAM")
_SASL = "kafka_sasl_mechanism"
_ADDRESS = re.compile(r"(\[[0-9A-Fa-f:.]+\]|([\w-]{1,63}\.)*[\w-]{1,63}\.?)(:(?P<port>\d{1,5}))?")


def addresses(text: str) -> tuple[str, ...]:
    found = [_ADDRESS.fullmatch(address) for address in split_list(text)]
    if not found or not all(each and 0 < int(each["port"] or 1) <= 65535 for each in found):
        raise InvalidInput("give the servers as host:port, separated by commas")
    return split_list(text)


def _extensions(text: str) -> tuple[tuple[str, ...], ...]:
    # As RFC 7628 allows them.
    if not all(re.fullmatch(r"(?!auth=)[A-Za-z]+=[ -~]+", pair) for pair in split_list(text)):
        raise InvalidInput("give name=value, separated by commas")
    return tuple(tuple(pair.split("=", 1)) for pair in split_list(text))


_Addresses = Annotated[tuple[str, ...], Spelling("A,B", addresses, ",".join)]
_Extensions = Annotated[tuple[tuple[str, str], ...], Spelling("A=B", _extensions)]


class Tls(NamedTuple):
    """The settings that Kafka and Redis both have, without their prefix."""

    ca_file: Path | None
    cert_file: Path | None
    key_file: Path | None
    key_password: Secret | None
    check_hostname: bool


@dataclass(frozen=True, kw_only=True, repr=False)
class Access:
    """All that a client needs in order to connect. Settings that contradict each other raise InvalidInput."""

    name: Annotated[str, Spelling("NAME")] = setting("The prefix of topics, groups and Redis keys.", "orts")

    kafka_brokers: _Addresses = setting("Kafka's bootstrap servers.", ("localhost:9092",))
    kafka_security_protocol: Annotated[str | None, _PROTOCOLS] = setting("By default, as the others imply.")
    kafka_ca_file: File = setting("The authorities to trust.")
    kafka_cert_file: File = setting("A client certificate.")
    kafka_key_file: File = setting("Its private key.", needs="kafka_cert_file")
    kafka_key_password: Password = setting("The key's password.", needs="kafka_cert_file")
    # With no authority of one's own, anyone with a certificate from a public one would then pass.
    kafka_check_hostname: Switch = setting("Verify host names.", True, needs="kafka_ca_file")
    kafka_sasl_mechanism: Annotated[str | None, _MECHANISMS] = setting("How to log in.")
    kafka_username: Name = setting("For PLAIN and SCRAM.", needs=_SASL)
    kafka_password: Password = setting("The user's password.", needs=_SASL)
    kafka_oauth_url: Annotated[str | None, Spelling("URL")] = setting("The token endpoint.", needs=_SASL)
    kafka_oauth_client_id: Name = setting("The OAuth client.", needs=_SASL)
    kafka_oauth_secret: Password = setting("The client's secret.", needs=_SASL)
    kafka_oauth_scope: Name = setting("The scope to ask for.", needs=_SASL)
    kafka_oauth_token_file: File = setting("A token, in place of a client.", needs=_SASL)
    kafka_oauth_extensions: _Extensions = setting("Sent with the token.", (), needs=_SASL)
    kafka_aws_region: Name = setting("The cluster's region, for AWS_MSK_IAM.", needs=_SASL)

    redis_url: Annotated[str, SECRET_URL] = setting("Where the state is kept.", "redis://localhost:6379/0")
    redis_username: Name = setting("The ACL user.")
    redis_password: Password = setting("The user's password.")
    redis_ca_file: File = setting("The authorities to trust.")
    redis_cert_file: File = setting("A client certificate.")
    redis_key_file: File = setting("Its private key.", needs="redis_cert_file")
    redis_key_password: Password = setting("The key's password.", needs="redis_cert_file")
    redis_check_hostname: Switch = setting("Verify host names.", True, needs="redis_ca_file")
    redis_sentinels: _Addresses = setting("The sentinels' addresses.", (), needs="redis_sentinel_master")
    redis_sentinel_master: Name = setting("Their name for the master.", needs="redis_sentinels")
    redis_sentinel_username: Name = setting("The user at the sentinels.", needs="redis_sentinel_password")
    redis_sentinel_password: Password = setting("That user's password.", needs="redis_sentinels")

    def __post_init__(self) -> None:
        object.__setattr__(self, "redis_url", Secret(self.redis_url[:]))
        self._check_kafka()
        self._check_redis()
        for field in fields(self):
            if field.metadata["needs"] and self._given(field.name):
                self._require(variable(field.name), field.metadata["needs"])

    @property
    def allocations_topic(self) -> str:
        return f"{self.name}.allocations"

    @property
    def kafka_protocol(self) -> str:
        """The protocol in force. Unless one is set, any security setting turns TLS on."""
        if self.kafka_security_protocol:
            return self.kafka_security_protocol
        if self.kafka_sasl_mechanism:
            return "SASL_SSL"
        return "SSL" if self._given(*_tls_settings("kafka")) else "PLAINTEXT"

    def tls(self, server: str) -> Tls:
        return Tls(*(getattr(self, name) for name in _tls_settings(server)))

    def kafka_options(self) -> dict[str, Any]:
        """What every Kafka client is made with."""
        # Imported here, to keep --help quick.
        from orts_worker.connections.security import security_options

        where = {"bootstrap_servers": list(self.kafka_brokers), "client_id": f"{self.name}-worker"}
        return where | security_options(self)

    def _check_kafka(self) -> None:
        protocol = f"{variable('kafka_security_protocol')}={self.kafka_protocol}"
        if not self.kafka_protocol.endswith("SSL"):
            self._rule_out(protocol, *_tls_settings("kafka"))
        if self.kafka_protocol.startswith("SASL"):
            self._require(protocol, _SASL)
            self._check_login()
        else:
            self._rule_out(protocol, _SASL)

    def _check_login(self) -> None:
        """Each way to log in needs some of the settings, may have others, and rules out the rest."""
        way, optional = f"{variable(_SASL)}={self.kafka_sasl_mechanism}", []
        if self.kafka_sasl_mechanism == "AWS_MSK_IAM":
            needed = ["kafka_aws_region"]
        elif self.kafka_sasl_mechanism != "OAUTHBEARER":
            needed = ["kafka_username", "kafka_password"]
        elif self.kafka_oauth_token_file:
            needed, optional = ["kafka_oauth_token_file"], ["kafka_oauth_extensions"]
            way = variable("kafka_oauth_token_file")
        else:
            needed = ["kafka_oauth_url", "kafka_oauth_client_id", "kafka_oauth_secret"]
            optional = ["kafka_oauth_scope", "kafka_oauth_extensions"]
        of_logins = {field.name for field in fields(self) if field.metadata["needs"] == _SASL}
        self._rule_out(way, *of_logins.difference(needed, optional))
        self._require(way, *needed)
        if not self.kafka_oauth_url:
            return
        url = _split(self.kafka_oauth_url)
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
        if url.scheme != "rediss":
            self._rule_out(f"a {url.scheme}:// URL; TLS is rediss://", *_tls_settings("redis"))
        if url.scheme == "unix":
            self._rule_out("a unix:// URL", "redis_sentinels")
        if url.username:
            self._rule_out("a user in the Redis URL", "redis_username")
        if url.password:
            self._rule_out("a password in the Redis URL", "redis_password")
        elif url.username or self.redis_username:
            self._require("a Redis user", "redis_password")

    def _given(self, *settings: str) -> list[str]:
        return [f.name for f in fields(self) if f.name in settings and getattr(self, f.name) != f.default]

    def _require(self, cause: str, *settings: str) -> None:
        if missing := [variable(name) for name in settings if not self._given(name)]:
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
