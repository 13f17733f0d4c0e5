"""How every Kafka client logs in: its TLS and SASL options, and its OAuth tokens."""

import asyncio
import base64
import logging
import re
import ssl
import threading
import time
from functools import cache, partial
from http.client import HTTPException
from typing import Any
from urllib.error import HTTPError
from urllib.parse import quote_plus, urlencode, urlsplit
from urllib.request import Request, urlopen

import msgspec
from aiokafka.abc import AbstractTokenProvider

from orts_worker.connections.access import Access
from orts_worker.connections.tls import tls_context
from orts_worker.messages.errors import InvalidInput

_TIMEOUT_SECONDS = 5
_MAX_ANSWER_BYTES = 1 << 20
# The part of a token's life after which another is fetched.
_RENEW_AFTER = 0.75
_TOKEN = re.compile(r"[\x21-\x7e]+")


@cache
def security_options(access: Access) -> dict[str, Any]:
    """Return aiokafka's options for TLS and SASL. They are made once, so all clients share a token."""
    options: dict[str, Any] = {"security_protocol": access.kafka_protocol}
    if access.kafka_protocol.endswith("SSL"):
        options["ssl_context"] = tls_context("kafka", access.tls("kafka"))
    if access.kafka_sasl_mechanism:
        options["sasl_mechanism"] = access.kafka_sasl_mechanism
        logging.getLogger("aiokafka.conn").addFilter(_is_no_login)
    if access.kafka_aws_region:
        options |= {
            "sasl_mechanism": "OAUTHBEARER",
            "sasl_oauth_token_provider": AwsTokens(access.kafka_aws_region),
        }
    elif access.kafka_sasl_mechanism == "OAUTHBEARER":
        options["sasl_oauth_token_provider"] = Tokens(access)
    elif access.kafka_sasl_mechanism:
        options |= {
            "sasl_plain_username": access.kafka_username,
            "sasl_plain_password": access.kafka_password,
        }
    return options


def _is_no_login(record: logging.LogRecord) -> bool:
    """At the debug level aiokafka logs each request, and that of a login holds the password."""
    return not any(type(each).__name__.startswith("SaslAuthenticate") for each in record.args or ())


class NoToken(ConnectionError):
    """No token could be had. As a connection error, it makes a running worker wait and try again."""


class AwsTokens(AbstractTokenProvider):  # type: ignore[misc]
    """Signs in to Amazon MSK with IAM, with whatever credentials the AWS SDK finds."""

    def __init__(self, region: str) -> None:
        try:
            from aws_msk_iam_sasl_signer.MSKAuthTokenProvider import generate_auth_token
        except ImportError:
            raise InvalidInput("AWS_MSK_IAM needs an extra: pip install 'orts-worker[aws]'") from None
        self._sign = partial(generate_auth_token, region)

    async def token(self) -> str:
        try:
            token, _ = await asyncio.to_thread(self._sign)
        except AttributeError:
            # How the signer fails when it has none.
            raise NoToken("the AWS SDK finds no credentials") from None
        except Exception as error:
            raise NoToken(f"the AWS SDK cannot sign one: {error}") from None
        return str(token)


class _Grant(msgspec.Struct):
    access_token: str
    expires_in: float = 60.0


class Tokens(AbstractTokenProvider):  # type: ignore[misc]
    """Gives Kafka an OAuth token, from a file or from a token endpoint."""

    def __init__(self, access: Access) -> None:
        self._access = access
        self._fetching = threading.Lock()
        self._token = ""
        self._renew_at = self._expires_at = float("-inf")

    async def token(self) -> str:
        return await asyncio.to_thread(self._read if self._access.kafka_oauth_token_file else self._current)

    def extensions(self) -> dict[str, str]:
        return dict(self._access.kafka_oauth_extensions)

    def _read(self) -> str:
        file = self._access.kafka_oauth_token_file
        assert file
        try:
            token = file.read_text(errors="replace").strip()
        except OSError as error:
            raise NoToken(f"cannot read {file}: {error.strerror}") from None
        if not _TOKEN.fullmatch(token):
            raise NoToken(f"{file} does not hold one token")
        return token

    def _current(self) -> str:
        with self._fetching:
            now = time.monotonic()
            if now >= self._renew_at:
                try:
                    grant = self._fetch()
                except NoToken:
                    if time.monotonic() >= self._expires_at:
                        raise
                else:
                    self._token = grant.access_token
                    self._renew_at = now + _RENEW_AFTER * grant.expires_in
                    self._expires_at = now + grant.expires_in
            return self._token

    def _fetch(self) -> _Grant:
        """The client credentials grant of RFC 6749, sections 4.4 and 2.3.1."""
        access = self._access
        assert access.kafka_oauth_url and access.kafka_oauth_client_id and access.kafka_oauth_secret
        endpoint = f"the token endpoint at {urlsplit(access.kafka_oauth_url).netloc}"
        form = {"grant_type": "client_credentials", "scope": access.kafka_oauth_scope}
        request = Request(access.kafka_oauth_url, urlencode({k: v for k, v in form.items() if v}).encode())
        login = ":".join(
            quote_plus(s.encode()) for s in (access.kafka_oauth_client_id, access.kafka_oauth_secret)
        )
        request.add_unredirected_header("Authorization", f"Basic {base64.b64encode(login.encode()).decode()}")
        request.add_header("Accept", "application/json")
        trust = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        trust.load_default_certs()
        try:
            if access.kafka_ca_file:
                trust.load_verify_locations(access.kafka_ca_file)
            with urlopen(request, timeout=_TIMEOUT_SECONDS, context=trust) as response:
                body = response.read(_MAX_ANSWER_BYTES)
        except HTTPError as refusal:
            # Its body is not shown, since some servers repeat the request in it.
            with refusal:
                what = (
                    "refused the client, its secret or the scope"
                    if refusal.code in (400, 401, 403)
                    else "failed"
                )
                raise NoToken(f"{endpoint} {what} (HTTP {refusal.code})") from None
        except (OSError, HTTPException) as error:
            raise NoToken(
                f"{endpoint} cannot be reached: {getattr(error, 'reason', type(error).__name__)}"
            ) from None
        try:
            # Some servers give expires_in as text.
            grant = msgspec.json.decode(body, type=_Grant, strict=False)
        except ValueError:
            grant = _Grant("")
        if not _TOKEN.fullmatch(grant.access_token):
            raise NoToken(f"{endpoint} answered without a token")
        return grant
