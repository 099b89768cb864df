"""`farhand drain`."""

import contextlib
import time
from typing import Annotated

import typer

from farhand._base import background
from farhand._cli import flags
from farhand._cli.flags import flag
from farhand._cli.groups import Connection
from farhand._cli.survey import call
from farhand._remote.probe import choose_address, probe
from farhand_coordination.members import Member
from farhand_core.daemon.console import printable, report
from farhand_core.errors import FarhandError, NotFoundError
from farhand_core.names import TaskName
from farhand_core.net import transport
from farhand_protos.v1 import worker_pb2 as pb

_EXIT_SECONDS = 5.0


def drain(
    tasks: flags.Tasks,
    grace: Annotated[
        float, flag("grace", "SECONDS", "How long each may take to hand over what it holds.")
    ] = 600.0,
    *,
    connection: Connection,
) -> None:
    """Stop workers, one after another, without losing what they hold.

    Their sessions, shared variables and published data move to other workers. It returns once
    they have stopped, with status 1 if anything was lost.

    \b
    Example:
      farhand drain /job:worker/task:3 --coordinator head:7470
    """
    names = list(dict.fromkeys(map(TaskName.parse, tasks)))
    transport.check_seconds("--grace", grace)
    with connection.attach() as (agent, dialer):
        members = agent.task_states(timeout=connection.timeout)
        for name in names:
            if not (name in members and members[name].alive and members[name].address):
                raise NotFoundError(f"{name} is not a running worker, so none was stopped")
        for name in names:
            handover = _stop(members[name], dialer, grace)
            for line in (*handover.news, f"{name} has stopped"):
                print(printable(line))
            for loss in handover.losses:
                report(printable(loss))
            if handover.losses:
                raise typer.Exit(1)


def _stop(member: Member, dialer: transport.Dialer, grace: float) -> pb.Handover:
    """Returns once another process could take its place."""
    address = choose_address(member, dialer)
    request = pb.DrainRequest(incarnation=member.incarnation, grace=grace)
    handover: pb.Handover = background.start(lambda: call(member, dialer, "Drain", request, None))()
    deadline = time.monotonic() + _EXIT_SECONDS
    with contextlib.suppress(FarhandError):
        while probe(address, dialer).incarnation == member.incarnation:
            if time.monotonic() > deadline:
                break
            time.sleep(transport.RETRY_PAUSE)
    return handover
