"""Why a TLS handshake failed, in words that lead to the fix."""

from __future__ import annotations

import re
import socket
import ssl
from collections.abc import Callable

from farhand_core.net import auth
from farhand_core.net.addresses import Address
from farhand_core.net.tls import Credentials

UNTRUSTED = re.compile("CERTIFICATE_VERIFY_FAILED|signature failure")
"""What gRPC says of a certificate that another authority has signed."""

Connect = Callable[[Address, float], socket.socket]

_DIAGNOSIS_SECONDS = 1.0

# What gRPC says of a handshake that this end gave up, and what to tell the user.
_FAILURES = {
    "WRONG_VERSION_NUMBER": (
        "it doesn't use TLS, and this process does. If it was started with --no-tls or --no-auth, "
        "pass tls=False, or set FARHAND_NO_TLS=1. If it is from before TLS was the default, "
        "upgrade it"
    ),
    "Hostname Verification|Peer name": (
        "its certificate is for another name. Dial a name that it lists, or set server_name"
    ),
    "certificate has expired|not yet valid": "its certificate is out of date, or a clock is wrong",
    UNTRUSTED.pattern: (
        "its certificate isn't signed by an authority that this process trusts. Check the CA"
    ),
    "create security handshaker": "this process's key doesn't match its certificate",
}
_OR_OWN_CERTIFICATES = "If it has certificates of its own, pass tls=, or set FARHAND_TLS_CA"


def diagnose(
    credentials: Credentials | None, address: Address, reason: str, connect: Connect
) -> str | None:
    """Tells what is wrong with TLS, if anything, given gRPC's reason for a failed connection."""
    is_from_token = credentials is not None and credentials.is_from_token
    if is_from_token and UNTRUSTED.search(reason):
        return f"{auth.REFUSAL}. {auth.ADVICE}. {_OR_OWN_CERTIFICATES}"
    for pattern, problem in _FAILURES.items():
        if re.search(pattern, reason):
            return problem
    if is_from_token or not _turns_away(credentials, address, connect):
        return None
    if credentials is None:
        return (
            f"{auth.REFUSAL}, or only this process has TLS turned off. {auth.ADVICE}. "
            f"{_OR_OWN_CERTIFICATES}"
        )
    if credentials.cert is None:
        return "it requires a client certificate. Give this process a certificate and its key"
    return "it refused this process's certificate, which its own CA must have signed"


def certificate_at(address: Address, timeout: float) -> bytes | None:
    """Returns the certificate that `address` presents, unchecked, or `None` if it has none."""
    try:
        with _shake_hands(None, socket.create_connection(address, timeout)) as secure:
            return ssl.DER_cert_to_PEM_cert(secure.getpeercert(binary_form=True) or b"").encode()
    except (ssl.SSLError, ConnectionResetError):
        return None


def _turns_away(credentials: Credentials | None, address: Address, connect: Connect) -> bool:
    """Tells whether `address` speaks TLS, and refuses a caller with these credentials.

    Such a server just hangs up, and gRPC can't tell that from a cut. This shakes hands to find out.
    """
    shook_hands = False
    try:
        with _shake_hands(credentials, connect(address, _DIAGNOSIS_SECONDS)) as secure:
            shook_hands = True
            # Under TLS 1.3 the verdict comes later: HTTP/2's first frame, or the end.
            return credentials is None or not secure.recv(1)
    except TimeoutError:
        return False
    except OSError:
        return shook_hands


def _shake_hands(own: Credentials | None, plain: socket.socket) -> ssl.SSLSocket:
    """No token and no data will follow, so this has no need to check who answers."""
    context = own.context(server_side=False) if own else ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    context.set_alpn_protocols(["h2"])
    with plain:
        return context.wrap_socket(plain)
