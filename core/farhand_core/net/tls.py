"""TLS for both ends of every link: from the token, or from the user's own certificates."""

from __future__ import annotations

import contextlib
import os
import socket
import ssl
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, TypeAlias

import grpc

from farhand_core.errors import InvalidArgumentError, InvalidTypeError
from farhand_core.net import certificates

_HANDSHAKE = b"\x16"  # how every TLS connection begins


@dataclass(frozen=True, kw_only=True)
class TLS:
    """The PEM files with which a process proves who it is and checks its peers.

    They take the place of the certificates that the token stands for.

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


Encryption: TypeAlias = TLS | Literal[False] | None
"""The user's own certificates, `None` for the token's, or `False` to go in clear."""


def check_tls(tls: object) -> None:
    if not (tls is False or isinstance(tls, TLS | None)):
        raise InvalidTypeError(
            f"tls is a farhand.TLS, such as TLS(ca='ca.pem'), or False, not {tls!r}"
        )


def choose(own: TLS, *, no_tls: bool) -> Encryption:
    """Any one setting replaces the token's certificates, so half a setup is an error."""
    if own == TLS():
        return False if no_tls else None
    if no_tls:
        raise InvalidArgumentError("give certificates or --no-tls (FARHAND_NO_TLS), not both")
    return own


def from_environment() -> Encryption:
    """Returns a client's settings, from `FARHAND_NO_TLS` and the `FARHAND_TLS_*` variables."""
    ca, cert, key, server_name = (
        os.environ.get(f"FARHAND_TLS_{name}") or None
        for name in ("CA", "CERT", "KEY", "SERVER_NAME")
    )
    own = TLS(ca=ca, cert=cert, key=key, server_name=server_name)
    # Daemons read the same variable, through the flag parser, which takes these for yes.
    switch = os.environ.get("FARHAND_NO_TLS", "").strip().lower()
    return choose(own, no_tls=switch in ("1", "true", "t", "yes", "y", "on"))


@dataclass(frozen=True)
class Credentials:
    """What one end of an encrypted link presents and trusts, in PEM format.

    Its own settings alone decide whether an end has any, and never what the other end says.
    """

    ca: bytes | None
    cert: bytes | None = None
    key: bytes | None = field(default=None, repr=False)
    server_name: str | None = None
    mutual: bool = False
    is_from_token: bool = False

    @classmethod
    def of_caller(cls, tls: Encryption, token: str | None) -> Credentials | None:
        if tls:
            return cls(_read(tls.ca), _read(tls.cert), _read(tls.key), tls.server_name)
        if tls is False or token is None:
            return None
        authority = certificates.authority(token).encode()
        return cls(authority, server_name=certificates.SERVER_NAME, is_from_token=True)

    @classmethod
    def of_server(cls, tls: Encryption, token: str | None) -> Credentials | None:
        if tls:
            if tls.cert is None:
                raise InvalidArgumentError(
                    "a daemon with certificates of its own needs --tls-cert and --tls-key"
                )
            ca = _read(tls.ca) if tls.mutual else None
            return cls(ca, _read(tls.cert), _read(tls.key), mutual=tls.mutual)
        if tls is False or token is None:
            return None
        _, cert, key = certificates.identity(token)
        return cls(None, cert.encode(), key.encode(), is_from_token=True)

    def for_channel(self) -> grpc.ChannelCredentials:
        return grpc.ssl_channel_credentials(self.ca, self.key, self.cert)

    def for_server(self) -> grpc.ServerCredentials:
        assert self.key and self.cert
        return grpc.ssl_server_credentials([(self.key, self.cert)], self.ca, self.mutual)

    def context(self, *, server_side: bool) -> ssl.SSLContext:
        """Returns the same for a socket."""
        protocol = ssl.PROTOCOL_TLS_SERVER if server_side else ssl.PROTOCOL_TLS_CLIENT
        context = ssl.SSLContext(protocol)
        if self.mutual:
            context.verify_mode = ssl.CERT_REQUIRED
        if self.ca:
            context.load_verify_locations(cadata=self.ca.decode("ascii", "ignore"))
        elif not server_side:
            context.load_default_certs()
        if self.cert and self.key:
            with _as_file(self.cert + b"\n" + self.key) as path:
                context.load_cert_chain(path, password="")
        return context


def is_offered(sock: socket.socket) -> bool:
    """Waits for a caller's first byte, and tells whether it begins a handshake."""
    return sock.recv(1, socket.MSG_PEEK) == _HANDSHAKE


@contextlib.contextmanager
def _as_file(pem: bytes) -> Iterator[str]:
    """`ssl` takes keys only from files. On Linux this one needs no disk, or writable folder."""
    if hasattr(os, "memfd_create"):
        with open(os.memfd_create("farhand-key"), "wb", buffering=0) as file:
            file.write(pem)
            yield f"/proc/self/fd/{file.fileno()}"
    else:
        with tempfile.TemporaryDirectory(prefix="farhand-") as private:
            path = Path(private, "key.pem")
            path.write_bytes(pem)
            yield str(path)


def _read(path: str | os.PathLike[str] | None) -> bytes | None:
    if path is None:
        return None
    try:
        pem = Path(os.path.expanduser(path)).read_bytes()
    except OSError as error:
        raise InvalidArgumentError(f"can't read the TLS file {path}: {error.strerror}") from None
    if b"-----BEGIN " not in pem:
        raise InvalidArgumentError(f"the TLS file {path} is not in PEM format")
    return pem
