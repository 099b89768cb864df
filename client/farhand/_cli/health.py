"""`farhand health`."""

from typing import Annotated

import grpc
import typer
from grpc_health.v1 import health_pb2, health_pb2_grpc

from farhand._cli import flags
from farhand._cli.flags import flag
from farhand_core import transport
from farhand_core.addresses import Address
from farhand_core.errors import UnavailableError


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
    tls_ca: flags.TlsCa = None,
    tls_cert: flags.TlsCert = None,
    tls_key: flags.TlsKey = None,
    tls_server_name: flags.TlsServerName = None,
) -> None:
    """Exit with 0 if a daemon is healthy, and with 1 if not.

    It needs no token. A worker is healthy once it has joined its coordinator, and stays so
    however long a kernel keeps it busy.

    \b
    Example:
      farhand health 127.0.0.1:7471
    """
    daemon = Address.parse(address)
    if daemon.is_wildcard:
        daemon = daemon._replace(host="127.0.0.1")  # gRPC's "[::]" takes IPv4 too
    tls = flags.tls(tls_ca, tls_cert, tls_key, tls_server_name)
    dialer = transport.Dialer(None, tls, transport.check_seconds("--timeout", timeout))
    print(f"{daemon} is {_check(daemon, dialer, timeout)}")


def _check(daemon: Address, dialer: transport.Dialer, timeout: float) -> str:
    with dialer.channel(daemon) as channel:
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
            f"{daemon} is not serving: it is waiting for its coordinator, or stopping"
        )
    return "serving"
