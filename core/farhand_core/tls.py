"""TLS settings, for both ends of every link."""

from __future__ import annotations

import os
import re
import socket
from dataclasses import dataclass
from pathlib import Path

import grpc

from farhand_core.addresses import Address
from farhand_core.errors import InvalidArgumentError, InvalidTypeError

_DIAGNOSIS_SECONDS = 1.0

# What gRPC says of a handshake that this end gave up, and what to tell the user.
_HANDSHAKE_FAILURES = {
    "WRONG_VERSION_NUMBER": "it doesn't use TLS, and this process does",
    "Hostname Verification|Peer name": (
        "its certificate is for another name. Dial a name that it lists, or set server_name"
    ),
    "certificate has expired|not yet valid": "its certificate is out of date, or a clock is wrong",
    "CERTIFICATE_VERIFY_FAILED|signature failure": (
        "its certificate isn't signed by an authority that this process trusts. Check the CA"
    ),
    "create security handshaker": "this process's key doesn't match its certificate",
}


@dataclass(frozen=True, kw_only=True)
class TLS:
    """The PEM files with which a process proves who it is and checks its peers.

    Attributes:
        ca: The authority that signed the peers' certificates. By default, the public ones.
        cert: This process's certificate. Daemons need one; clients only under mutual TLS.
        key: The private key of `cert`.
        mutual: For a daemon, whether callers must present a certificate signed by `ca`.
        server_name: The name to expect in certificates, if not the host that is dialled.
    """

    ca: str | os.PathLike[str] | None = None
    cert: str | os.PathLike[str] | None = None
    key: str | os.PathLike[str] | None = None
    mutual: bool = False
    server_name: str | None = None

    def __post_init__(self) -> None:
        if (self.cert is None) != (self.key is None):
            raise InvalidArgumentError("TLS needs a certificate and its key together")
        if self.mutual and self.ca is None:
            raise InvalidArgumentError(
                "mutual TLS needs the authority that signs callers: give a CA"
            )


def check_tls(tls: object) -> None:
    if not isinstance(tls, TLS | None):
        raise InvalidTypeError(f"tls is a farhand.TLS, such as TLS(ca='ca.pem'), not {tls!r}")


def from_environment() -> TLS | None:
    """Returns the client settings in `FARHAND_TLS_CA`, `_CERT`, `_KEY` and `_SERVER_NAME`."""
    ca, cert, key, server_name = (
        os.environ.get(f"FARHAND_TLS_{name}") or None
        for name in ("CA", "CERT", "KEY", "SERVER_NAME")
    )
    return TLS(ca=ca, cert=cert, key=key, server_name=server_name) if ca or cert or key else None


def channel_credentials(tls: TLS) -> grpc.ChannelCredentials:
    return grpc.ssl_channel_credentials(_read(tls.ca), _read(tls.key), _read(tls.cert))


def server_credentials(tls: TLS) -> grpc.ServerCredentials:
    key, cert = _read(tls.key), _read(tls.cert)
    if key is None or cert is None:
        raise InvalidArgumentError("a daemon that serves TLS needs --tls-cert and --tls-key")
    return grpc.ssl_server_credentials(
        [(key, cert)], _read(tls.ca) if tls.mutual else None, require_client_auth=tls.mutual
    )


def diagnose(tls: TLS | None, address: Address, reason: str) -> str | None:
    """Tells what is wrong with TLS, if anything, given gRPC's reason for a failed connection."""
    for pattern, problem in _HANDSHAKE_FAILURES.items():
        if re.search(pattern, reason):
            return problem
    if not _turns_away(tls, address):
        return None
    if tls is None:
        return "it uses TLS, and this process doesn't. Pass tls=, or set FARHAND_TLS_CA"
    if tls.cert is None:
        return "it requires a client certificate. Give this process a certificate and its key"
    return "it refused this process's certificate, which its own CA must have signed"


def _turns_away(tls: TLS | None, address: Address) -> bool:
    """Tells whether `address` speaks TLS, and refuses a caller with these settings.

    Such a server just hangs up, and gRPC can't tell that from a cut. This shakes hands to find out.
    It sends no token and no data, so it has no need to check who answers.
    """
    import ssl

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    context.set_alpn_protocols(["h2"])
    shook_hands = False
    try:
        if tls and tls.cert:
            context.load_cert_chain(tls.cert, tls.key, password="")
        with (
            socket.create_connection(address, _DIAGNOSIS_SECONDS) as plain,
            context.wrap_socket(plain) as secure,
        ):
            shook_hands = True
            # Under TLS 1.3 the verdict comes later: HTTP/2's first frame, or the end.
            return tls is None or not secure.recv(1)
    except TimeoutError:
        return False
    except OSError:
        return shook_hands


def _read(path: str | os.PathLike[str] | None) -> bytes | None:
    if path is None:
        return None
    try:
        pem = Path(path).read_bytes()
    except OSError as error:
        raise InvalidArgumentError(f"can't read the TLS file {path}: {error.strerror}") from None
    if b"-----BEGIN " not in pem:
        raise InvalidArgumentError(f"the TLS file {path} is not in PEM format")
    return pem
