"""gRPC channels and servers, set up so that a dead peer is noticed and a busy one is not."""

from __future__ import annotations

import logging
import numbers
import os
import re
import socket
from dataclasses import dataclass, field, replace
from types import ModuleType
from typing import Any, Self

import grpc

from farhand_core.errors import (
    AuthenticationError,
    FarhandError,
    InvalidArgumentError,
    UnavailableError,
)
from farhand_core.limits import MAX_MESSAGE_BYTES
from farhand_core.net import auth, descriptors, forks, handshakes, ssh
from farhand_core.net.addresses import Address
from farhand_core.net.stream import Break
from farhand_core.net.tls import Credentials, Encryption

log = logging.getLogger("farhand")

DEFAULT_HEARTBEAT_TIMEOUT = 10.0

RETRY_PAUSE = 0.02

Options = list[tuple[str, int | str]]

_TRANSIENT = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED, grpc.StatusCode.INTERNAL)


@dataclass(frozen=True)
class Dialer:
    """How this process calls others: its credentials, and how long a peer may stay silent."""

    token: str | None = field(default=None, repr=False)
    tls: Encryption = None
    heartbeat_timeout: float = DEFAULT_HEARTBEAT_TIMEOUT
    tunnel: ssh.Tunnel | None = None

    def towards(self, address: Address) -> Self:
        """Settles the token, so that one which appears later can't go on a channel in clear."""
        return replace(self, token=auth.caller_token(address, self.token) or auth.NO_TOKEN)

    def credentials(self, address: Address) -> Credentials | None:
        return Credentials.of_caller(self.tls, auth.caller_token(address, self.token))

    def channel(self, address: Address) -> grpc.Channel:
        forks.check()
        credentials = self.credentials(address)
        path = self.tunnel.socket_for(address) if self.tunnel else None
        channel: grpc.Channel = open_channel(grpc, address, credentials, self.options(), path)
        return forks.guard(channel)

    def connect(self, address: Address, timeout: float) -> socket.socket:
        if self.tunnel:
            return self.tunnel.connect(address, timeout)
        return socket.create_connection(address, timeout)

    def metadata(self, address: Address) -> tuple[tuple[str, str], ...]:
        return auth.call_metadata(address, self.token)

    def tls_mismatch(self, error: grpc.RpcError, address: Address) -> AuthenticationError | None:
        """Returns the error for a first connection that failed over TLS, which no retry mends."""
        if classify(error) is not Break.CUT or "failed to connect" not in (error.details() or ""):
            return None
        problem = handshakes.diagnose(
            self.credentials(address), address, _reason(error), self.connect
        )
        return AuthenticationError(f"TLS with {address} failed: {problem}") if problem else None

    def options(self) -> Options:
        return [
            *_shared_options(self.heartbeat_timeout),
            ("grpc.enable_http_proxy", int(os.environ.get("FARHAND_USE_PROXY") == "1")),
            # Otherwise channels to one address share a connection, and its backoff.
            ("grpc.use_local_subchannel_pool", 1),
            ("grpc.enable_retries", 0),
            ("grpc.service_config_disable_resolution", 1),
            ("grpc.initial_reconnect_backoff_ms", 100),
            ("grpc.max_reconnect_backoff_ms", 500),
            ("grpc.dns_min_time_between_resolutions_ms", 500),
            # A name server that says nothing is otherwise waited for, for two minutes.
            ("grpc.dns_ares_query_timeout", _ms(self.heartbeat_timeout / 2)),
            # Despite its name, this is the time allowed for one connection attempt.
            ("grpc.min_reconnect_backoff_ms", _ms(self.heartbeat_timeout / 2)),
        ]


def open_channel(
    api: ModuleType,
    address: Address,
    credentials: Credentials | None,
    options: Options,
    path: str | None = None,
) -> Any:
    """Returns a channel of `api`, which is `grpc` or `grpc.aio`. `path` is a tunnel's socket."""
    # The scheme keeps a host that is named like one of gRPC's own, such as "unix", a host.
    target = f"unix:{path}" if path else f"dns:///{address}"
    if credentials is None:
        return api.insecure_channel(target, options)
    if name := credentials.server_name or (path and address.host):
        options = [*options, ("grpc.ssl_target_name_override", name)]
    return api.secure_channel(target, credentials.for_channel(), options)


def server_options(heartbeat_timeout: float) -> Options:
    return [
        *_shared_options(heartbeat_timeout),
        ("grpc.so_reuseport", 0),
        ("grpc.http2.min_ping_interval_without_data_ms", 10),
        ("grpc.http2.max_ping_strikes", 0),
    ]


def _shared_options(heartbeat_timeout: float) -> Options:
    # gRPC's own threads answer pings, so a kernel that holds the GIL doesn't look dead.
    # An unanswered ping takes half of the heartbeat timeout; reconnecting gets the rest.
    return [
        ("grpc.keepalive_time_ms", _ms(min(1.0, heartbeat_timeout / 4))),
        ("grpc.keepalive_timeout_ms", _ms(heartbeat_timeout / 2)),
        ("grpc.http2.ping_timeout_ms", _ms(heartbeat_timeout / 2)),
        ("grpc.keepalive_permit_without_calls", 1),
        ("grpc.http2.max_pings_without_data", 0),
        ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ]


def listen(
    server: grpc.Server | grpc.aio.Server, address: Address, credentials: Credentials | None
) -> Address:
    """Binds `server` to `address` and returns it, with a port of 0 filled in."""
    try:
        interface = _try_binding(address)
        if credentials is None:
            port = server.add_insecure_port(str(address))
        else:
            port = server.add_secure_port(str(address), credentials.for_server())
    except OSError as error:
        raise UnavailableError(f"can't listen on {address}: {error.strerror}") from None
    except RuntimeError:
        hint = "; check that the TLS key matches the certificate" if credentials else ""
        raise UnavailableError(f"can't listen on {address}{hint}") from None
    if interface.is_loopback and not address.is_loopback:
        log.warning(
            "%s is %s here, which only this machine can reach; to serve others, listen on 0.0.0.0",
            address.host,
            interface.host,
        )
    return address._replace(port=port)


def _try_binding(address: Address) -> Address:
    """Returns what `address` stands for here.

    It raises the system's reason where gRPC would give none, or settle for one address family.
    """
    family, kind, _, _, where = socket.getaddrinfo(*address, type=socket.SOCK_STREAM)[0]
    with socket.socket(family, kind) as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        probe.bind(where)
        return Address(*probe.getsockname()[:2])


def check_seconds(name: str, seconds: float) -> float:
    """Returns `seconds` if it is a positive duration that gRPC and locks can both take."""
    if not isinstance(seconds, numbers.Real) or not 0 < float(seconds) <= 1e6:
        raise InvalidArgumentError(
            f"{name} is a number of seconds above 0 and up to a million, not {seconds!r}"
        )
    return float(seconds)


def explain(error: grpc.RpcError, address: Address) -> FarhandError:
    """Returns the error to show for a call to `address` that ended in a gRPC status."""
    if error.code() is grpc.StatusCode.UNAUTHENTICATED:
        return auth.refused(address)
    if _is_untrusted(error):
        return AuthenticationError(
            f"{address} has another token, or a certificate that this process doesn't trust"
        )
    if error.code() is grpc.StatusCode.UNIMPLEMENTED:
        return UnavailableError(
            f"{address} answers, but is not the kind of daemon expected. Give a coordinator's "
            "address alone, as 'host:port', and workers' in a spec, as {'worker': ['host:port']}"
        )
    return UnavailableError(f"can't reach {address}: {_reason(error)}")


def classify(error: grpc.RpcError) -> Break:
    """Tells how a connection ended. gRPC gives one code for all three, so this reads its text."""
    reason = _reason(error).lower()
    if "connection refused" in reason:
        return Break.REFUSED
    return Break.SILENT if re.search(r"time(d )?out", reason) else Break.CUT


def _is_untrusted(error: grpc.RpcError) -> bool:
    """Tells whether a daemon answers, but can't prove that it is one of this cluster's."""
    return bool(handshakes.UNTRUSTED.search(_reason(error)))


def is_transient(error: grpc.RpcError) -> bool:
    """Tells whether the same call might succeed on a new connection."""
    if _is_untrusted(error):
        return False
    # Some releases of gRPC give a call whose connection broke the code UNKNOWN.
    return error.code() in _TRANSIENT or (
        error.code() is grpc.StatusCode.UNKNOWN and _reason(error).startswith("Stream removed")
    )


def _reason(error: grpc.RpcError) -> str:
    if error.code() is grpc.StatusCode.DEADLINE_EXCEEDED:
        return "no answer in time"
    if "DNS query cancelled" in (error.details() or ""):
        return "looking up its name timed out"
    if re.search("failed to connect.*Endpoint closing", error.details() or ""):  # this end gave up
        return "the TLS handshake timed out"
    if through_tunnel := ssh.interpret(error.details() or ""):
        return through_tunnel
    reason = (error.details() or "the connection broke").rpartition("last error: ")[2]
    if descriptors.is_shortage(reason):  # which gRPC follows with the raw bytes of an address
        return descriptors.shortage()
    return re.sub(r"^[A-Z_]+: ((ipv[46]|unix):\S+: )?|[\0-\x1f].*", "", reason, flags=re.DOTALL)


def _ms(seconds: float) -> int:
    return max(1, int(seconds * 1000))
