import asyncio
import logging
import ssl
import time

import pytest
from aiokafka.protocol.admin import SaslAuthenticateRequest_v1

from orts_worker.stream.settings import Settings
from tests.security.support import MARK, TokenEndpoint, secret_file


def provider(**settings):
    return Settings(**settings).kafka_options()["sasl_oauth_token_provider"]


async def test_a_token_is_shared_then_renewed_and_serves_while_the_endpoint_is_down(endpoint, monkeypatch):
    real, skipped = time.monotonic, 0
    monkeypatch.setattr(time, "monotonic", lambda: real() + skipped)
    settings = endpoint.settings | {"kafka_oauth_scope": "read write"}
    [first] = set(await asyncio.gather(*(provider(**settings).token() for _ in range(5))))
    assert endpoint.forms == [{"grant_type": ["client_credentials"], "scope": ["read write"]}]

    skipped += 0.8 * endpoint.life
    second = await provider(**settings).token()
    assert second != first
    endpoint.answer = 503, ""
    skipped += 0.8 * endpoint.life
    assert await provider(**settings).token() == second
    skipped += 0.3 * endpoint.life
    with pytest.raises(ConnectionError, match="HTTP 503"):
        await provider(**settings).token()


@pytest.mark.parametrize("body", ["<html>", "{}", f'{{"access_token": "{MARK}\\u0001"}}'])
async def test_an_answer_without_a_token_is_not_shown(endpoint, body):
    endpoint.answer = 200, body
    with pytest.raises(ConnectionError, match=r"answered without a token$"):
        await provider(**endpoint.settings).token()


async def test_the_endpoint_s_certificate_is_verified(certificates):
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificates.server)
    with TokenEndpoint(tls) as endpoint:
        with pytest.raises(ConnectionError, match="certificate verify failed"):
            await provider(**endpoint.settings).token()
        assert await provider(**endpoint.settings, kafka_ca_file=certificates.ca).token()


async def test_a_token_file_is_read_anew(tmp_path):
    file = secret_file(tmp_path, "first")
    tokens = provider(kafka_sasl_mechanism="OAUTHBEARER", kafka_oauth_token_file=file)
    assert await tokens.token() == "first"
    file.write_text("second")
    assert await tokens.token() == "second"


def test_only_logins_are_kept_out_of_aiokafka_s_debug_log(caplog):
    Settings(kafka_sasl_mechanism="PLAIN", kafka_username="u", kafka_password=MARK).kafka_options()
    with caplog.at_level(logging.DEBUG):
        for request in SaslAuthenticateRequest_v1(MARK.encode()), "another client's request":
            logging.getLogger("aiokafka.conn").debug("Request to %s: %s", "broker", request)
    assert caplog.messages == ["Request to broker: another client's request"]
