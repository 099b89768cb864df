"""TLS settings, for both ends of every link."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path

import grpc

from farhand_core.errors import InvalidArgumentError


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
