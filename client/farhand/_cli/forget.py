"""`farhand forget`."""

from typing import Annotated

import typer

from farhand._cli import flags
from farhand._cluster.login import dialing
from farhand_coordination.agent import Agent
from farhand_core.names import TaskName
from farhand_core.net.transport import check_seconds


def forget(
    tasks: Annotated[
        list[str], typer.Argument(metavar="TASK...", help="Such as /job:worker/task:3.")
    ],
    coordinator: flags.Coordinator = None,
    timeout: flags.Timeout = 3.0,
    ssh: flags.Ssh = None,
    token: flags.Token = None,
    token_file: flags.TokenFile = None,
    no_tls: flags.NoTls = False,
    tls_ca: flags.TlsCa = None,
    tls_cert: flags.TlsCert = None,
    tls_key: flags.TlsKey = None,
    tls_server_name: flags.TlsServerName = None,
) -> None:
    """Strike tasks that are gone for good off the coordinator's list.

    Nothing then shows them, or waits for them to return.

    \b
    Example:
      farhand forget /job:worker/task:3 --coordinator head:7470
    """
    names = [TaskName.parse(task) for task in tasks]
    where = coordinator or flags.default_coordinator()
    tls = flags.tls(tls_ca, tls_cert, tls_key, tls_server_name, no_tls=no_tls)
    with (
        dialing(where, flags.token(token, token_file), tls, ssh) as dialer,
        Agent(where, dialer) as agent,
    ):
        agent._start(check_seconds("--timeout", timeout))
        for name in names:
            agent._forget(name, timeout)
            print(f"{name} is forgotten")
