"""TLS for Kafka and Redis alike."""

import os
import re
import ssl
from contextlib import suppress
from functools import cache
from typing import Any

from orts_worker.connections.access import Tls
from orts_worker.connections.fields import variable
from orts_worker.messages.errors import InvalidInput

# From OpenSSL's x509_vfy.h.
_WRONG_NAME = (62, 64)
_UNKNOWN_ISSUER = (2, 18, 19, 20, 21)


class _Renewing(ssl.SSLContext):
    """Gives each new connection the files as they are now, since a worker can outlive its certificate."""

    def follow(self, server: str, tls: Tls) -> None:
        self._server, self._tls = server, tls
        self._loaded = _load(server, tls), self._changed_at()

    def wrap_bio(self, *arguments: Any, **options: Any) -> ssl.SSLObject:
        if self._changed_at() != self._loaded[1]:
            # Halfway through a renewal, the key does not fit the certificate.
            with suppress(InvalidInput):
                self.follow(self._server, self._tls)
        return self._loaded[0].wrap_bio(*arguments, **options)

    def _changed_at(self) -> list[int]:
        files = (self._tls.ca_file, self._tls.cert_file, self._tls.key_file)
        return [file.stat().st_mtime_ns for file in files if file and file.exists()]


@cache
def tls_context(server: str, tls: Tls) -> ssl.SSLContext:
    """Return the TLS context for a server. `server` is the prefix of its settings: kafka or redis."""
    context = _Renewing(ssl.PROTOCOL_TLS_CLIENT)
    context.follow(server, tls)
    return context


def _load(server: str, tls: Tls) -> ssl.SSLContext:
    # Not create_default_context, whose strictness about extensions differs between versions of Python.
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = tls.check_hostname
    try:
        if tls.ca_file:
            context.load_verify_locations(tls.ca_file)
        else:
            context.load_default_certs()
    except OSError:
        raise InvalidInput(
            f"{variable(f'{server}_ca_file')}: {tls.ca_file} holds no PEM certificate"
        ) from None
    try:
        if tls.cert_file:
            # Given no password, OpenSSL would ask at the terminal.
            context.load_cert_chain(tls.cert_file, tls.key_file, tls.key_password or "")
    except OSError:
        raise InvalidInput(
            f"{variable(f'{server}_cert_file')}: cannot use {tls.cert_file} with the key in "
            f"{tls.key_file or 'it'}; both must be PEM and belong together, "
            f"and an encrypted key needs the right {variable(f'{server}_key_password')}"
        ) from None
    return context


def connection_trouble(server: str, error: BaseException | None) -> str | None:
    """What the network or TLS gave as the reason for an error, if it gave one, as said of the server."""
    while error:
        if isinstance(error, ssl.SSLCertVerificationError):
            if error.verify_code in _WRONG_NAME:
                return "has a certificate for another host name"
            if error.verify_code in _UNKNOWN_ISSUER:
                return f"has a certificate from an untrusted authority; check {variable(f'{server}_ca_file')}"
            return f"has a bad certificate: {error.verify_message}"
        if isinstance(error, ssl.SSLError) and re.search("ALERT.*(CERTIFICATE|_CA)", str(error)):
            return f"wants a client certificate that it trusts; check {variable(f'{server}_cert_file')}"
        if isinstance(error, OSError) and not isinstance(error, ssl.SSLError | ConnectionResetError):
            if error.errno:
                return f"cannot be reached: {os.strerror(error.errno) if error.errno > 0 else error.strerror}"
            if str(error).startswith("Multiple exceptions"):
                # How asyncio says that each of a name's addresses failed.
                return "cannot be reached at any of its addresses"
        error = error.__cause__ or error.__context__
    return None
