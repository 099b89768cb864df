"""`farhand health`."""

from typing import Annotated

import grpc
import typer
from grpc_health.v1 import health_pb2, health_pb2_grpc

from farhand._cli.flags import flag
from farhand._cli.groups import Certificates
from farhand_core.errors import UnavailableError
from farhand_core.net import handshakes, transport
from farhand_core.net.addresses import Address
from farhand_core.net.certificates import SERVER_NAME
from farhand_core.net.tls import Credentials


def health(
    address: Annotated[
        str,
        typer.Argument(
            metavar="HOST:PORT",
            envvar="FARHAND_LISTEN",
            help="The daemon to check. A wildcard, such as 0.0.0.0, stands for loopback.",
        ),
    ],
    # With less than a second, a slow refusal could pass for a busy daemon.
    timeout: Annotated[
        float, flag("timeout", "SECONDS", "How long to wait for an answer.", min=1)
    ] = 4.0,
    *,
    certificates: Certificates,
) -> None:
    """Exit with 0 if a daemon is healthy, and with 1 if not.

    It needs no token. A worker is healthy once it has joined its coordinator, and stays so
    however long a kernel keeps it busy, unless the coordinator turns it away.

    \b
    Example:
      farhand health 127.0.0.1:7471
    """
    daemon = Address.parse(address)
    if daemon.is_wildcard:
        daemon = daemon._replace(host="127.0.0.1")  # gRPC's "[::]" takes IPv4 too
    transport.check_seconds("--timeout", timeout)
    tls = certificates.choose()
    credentials = (
        _as_presented(daemon, timeout) if tls is None else Credentials.of_caller(tls, None)
    )
    print(f"{daemon} is {_check(daemon, credentials, timeout)}")


def _as_presented(daemon: Address, timeout: float) -> Credentials | None:
    """Takes the daemon as it is, with or without TLS. The check has no secret to give away."""
    try:
        cert = handshakes.certificate_at(daemon, timeout / 2)
    except OSError as error:
        raise UnavailableError(f"can't reach {daemon}: {error.strerror or 'timed out'}") from None
    return Credentials(cert, server_name=SERVER_NAME) if cert else None


def _check(daemon: Address, credentials: Credentials | None, timeout: float) -> str:
    options = transport.Dialer(heartbeat_timeout=timeout).options()
    with transport.open_channel(grpc, daemon, credentials, options) as channel:
        try:
            answer = health_pb2_grpc.HealthStub(channel).Check(
                health_pb2.HealthCheckRequest(), timeout=timeout
            )
        except grpc.RpcError as error:
            # The dialer gives up on a silent peer within the timeout. So a call that lasts
            # to the end has reached a live process, in which a kernel holds the GIL.
            if error.code() is grpc.StatusCode.DEADLINE_EXCEEDED:
                return "busy"
            raise transport.explain(error, daemon) from None
    if answer.status != health_pb2.HealthCheckResponse.SERVING:
        raise UnavailableError(
            f"{daemon} is not serving: it is waiting for its coordinator, is refused by it, or is "
            "stopping. Its log says which"
        )
    return "serving"
