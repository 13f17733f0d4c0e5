"""Certificates, a token endpoint, and the least rights as docs/settings.md gives them."""

import base64
import json
import re
import threading
import time
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, unquote_plus

import trustme
from cryptography.hazmat.primitives import serialization as pem

from tests.plain import HOUR, T0, conversion, exposure
from tests.servers import wait_for

PAGE = (Path(__file__).parents[2] / "docs/settings.md").read_text(encoding="utf-8")
KAFKA_ACLS = [
    (kind, suffix, operation)
    for kind, suffix, operations in re.findall(r"(?m)^\| (topic|group) \| `orts\.(\S+)` \| (.+) \|$", PAGE)
    for operation in operations.split(", ")
]
REDIS_ACL, SENTINEL_ACL = re.findall(r"(?m)^ACL SETUSER orts on >PASSWORD (.+)$", PAGE)

# Every secret in these tests, right or wrong, has this in it.
MARK = "hunter2"
PASSWORD = f"{MARK}/p@ss:%+é"
WRONG = f"{MARK}-wrong"


class Certificates:
    """`ca` signs all but `stranger`. Each is a file with both key and certificate."""

    def __init__(self, folder):
        self._folder = folder
        ca, other = trustme.CA(), trustme.CA()
        self.ca = self._write("ca", ca.cert_pem.bytes())
        self.other_ca = self._write("other-ca", other.cert_pem.bytes())
        self.server = self._whole("server", ca.issue_cert("127.0.0.1"))
        self.misnamed = self._whole("misnamed", ca.issue_cert("elsewhere.test"))
        self.expired = self._whole(
            "expired", ca.issue_cert("127.0.0.1", not_after=datetime(2001, 1, 1, tzinfo=UTC))
        )
        self.stranger = self._whole("stranger", other.issue_cert("orts.test", common_name="orts"))
        client = ca.issue_cert("orts.test", common_name="orts")
        self.client = self._whole("client", client)
        self.client_alone = self._write("client-alone", client.cert_chain_pems[0].bytes())
        self.locked_key = self._write(
            "locked-key", _key(client, pem.BestAvailableEncryption(PASSWORD.encode()))
        )

    def _whole(self, name, leaf):
        return self._write(name, _key(leaf, pem.NoEncryption()) + leaf.cert_chain_pems[0].bytes())

    def _write(self, name, content):
        file = self._folder / f"{name}.pem"
        file.write_bytes(content)
        return file


def _key(leaf, encryption):
    key = pem.load_pem_private_key(leaf.private_key_pem.bytes(), None)
    return key.private_bytes(pem.Encoding.PEM, pem.PrivateFormat.PKCS8, encryption)


def unsigned_token(seconds):
    now = time.time()
    parts = ({"alg": "none"}, {"sub": "orts", "iat": now - 100, "exp": now + seconds})
    return "".join(base64.urlsafe_b64encode(json.dumps(p).encode()).decode().rstrip("=") + "." for p in parts)


class TokenEndpoint(ThreadingHTTPServer):
    """Knows the client `orts`. `answer`, when set, is a status and a body to give instead."""

    def __init__(self, tls=None):
        super().__init__(("127.0.0.1", 0), _Grant)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_port}/token"
        self.forms, self.life, self.answer = [], 600, None
        self.settings = {
            "kafka_sasl_mechanism": "OAUTHBEARER",
            "kafka_oauth_url": self.url,
            "kafka_oauth_client_id": "orts",
            "kafka_oauth_secret": PASSWORD,
        }
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Grant(BaseHTTPRequestHandler):
    def do_POST(self):
        server = self.server
        server.forms.append(parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode()))
        login = base64.b64decode(self.headers["Authorization"].removeprefix("Basic ")).decode()
        if list(map(unquote_plus, login.split(":"))) == ["orts", PASSWORD]:
            answer = 200, json.dumps({"access_token": unsigned_token(server.life), "expires_in": server.life})
        else:
            answer = 401, json.dumps({"error": "invalid_client", "error_description": login})
        status, body = server.answer or answer
        self.send_response(status)
        self.end_headers()
        self.wfile.write(body.encode())

    def log_message(self, *_):
        pass


def secret_file(folder, text):
    file = folder / f"secret-{len(list(folder.iterdir()))}"
    file.write_text(f"{text}\n", encoding="utf-8")
    return file


EXPERIMENTS = {"checkout": {"arms": ["A", "B"], "goal": "purchase", "window": "1h"}}


def assert_counts_a_batch(deployment, time=T0):
    events = [exposure("checkout", "AB"[n % 2], f"{time}-{n}", time) for n in range(10)]
    deployment.send([*events, conversion("purchase", f"{time}-1", time + 1), b"{not JSON"])
    deployment.advance(time + 4 * HOUR)
    assert wait_for(lambda: deployment.batches("checkout").get(time), 60) == {"A": (5, 0), "B": (5, 1)}


def assert_nothing_leaked(worker):
    pages = ["/metrics", "/healthz", "/readyz", "/experiments", "/flags/flagd", "/flags/growthbook"]
    assert MARK not in worker.log + "".join(worker.get(page)[1] for page in pages)
