"""`connect`: from a description of a cluster to a session."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
import threading
from typing import Any

from farhand._base import background
from farhand._cluster import launch, slurm
from farhand._cluster.login import dialing
from farhand._cluster.managed_cluster import ManagedCluster
from farhand._cluster.manager import CONNECT_TIMEOUT, SpecLike, as_spec
from farhand._cluster.session import Session
from farhand._runtime.scope import CopyPolicy
from farhand_coordination.agent import Agent
from farhand_coordination.claims import Claim
from farhand_coordination.members import Member
from farhand_core.cluster.spec import ClusterSpec
from farhand_core.errors import InvalidArgumentError
from farhand_core.names import TaskName
from farhand_core.net import forks
from farhand_core.net import tls as tls_settings
from farhand_core.net.tls import Encryption, check_tls
from farhand_core.net.transport import Dialer, check_seconds
from farhand_core.net.waits import awaited, is_awaited

_SPEC_SUFFIXES = (".json", ".toml", ".yaml", ".yml")


def connect(
    target: ManagedCluster[Any] | SpecLike | None = None,
    *,
    ssh: str | None = None,
    token: str | None = None,
    tls: Encryption = None,
    timeout: float = CONNECT_TIMEOUT,
    keep_alive_secs: float = 3600.0,
    heartbeat_timeout: float | None = None,
    task: str | None = None,
    copy_policy: CopyPolicy = "silent",
    fetch_policy: CopyPolicy = "warn",
    synchronous: bool | None = None,
    recover: bool | None = None,
) -> Session:
    """Opens a session, which is this thread's or coroutine's default until it is closed.

    Args:
        target: A cluster like `LocalCluster`, a coordinator's "host:port", or a `ClusterSpec`,
            its dict or its file. By default, `FARHAND_COORDINATOR`, or else `TF_CONFIG`, or else
            the Slurm job's coordinator.
        ssh: A host to reach the whole cluster through, such as "user@login". Addresses are then as
            that host sees them. By default `FARHAND_SSH`.
        token: By default `FARHAND_TOKEN` or what is in `FARHAND_TOKEN_FILE`, or for loopback
            addresses the user's own.
        tls: Certificates of your own, or `False` for daemons that were started with `--no-tls`.
            By default what `FARHAND_TLS_*` and `FARHAND_NO_TLS` say, or else TLS from the token.
        timeout: How long to wait for the coordinator, or for a spec's workers, to come up.
        keep_alive_secs: The lease: how long an outage may last. Workers keep this session's
            tensors meanwhile, and the session waits.
        heartbeat_timeout: How long a worker may be silent before it is lost. By default the
            coordinator's setting, or else 10 seconds.
        task: A name under which this process joins the cluster, for barriers and the like.
            With no `target`, `FARHAND_RANK=n`, or rank n of an `srun`, is "/job:client/task:n".
        copy_policy: See `Session.copy_policy`.
        fetch_policy: See `Session.fetch_policy`.
        synchronous: Whether each op waits and raises at its own line, for debugging.
            By default, whether `FARHAND_SYNCHRONOUS` is 1.
        recover: Whether the tensors of a worker that is lost are rebuilt. Without, no log or copies
            are kept, and a loss is final at once. By default, unless `FARHAND_RECOVER` is 0.
    """
    forks.check()
    check_seconds("timeout", timeout)
    check_seconds("keep_alive_secs", keep_alive_secs)
    check_tls(tls)
    cluster = None
    if isinstance(target, ManagedCluster):
        cluster = target
        target._check_open()
        token, tls = token or target.token, target._tls if tls is None else tls
        ssh, target = ssh or target._ssh, target.address
    else:
        ssh = (os.environ.get("FARHAND_SSH") or None) if ssh is None else ssh
        tls = tls_settings.from_environment() if tls is None else tls
    token = token or None
    where = locate(target)
    name, claim = None, Claim()
    if target is None:
        name, claim = launch.own_name(task, heed_slurm=isinstance(where, str))
    elif task is not None:
        name = TaskName.parse(task)
    if heartbeat_timeout is not None:
        heartbeat_timeout = check_seconds("heartbeat_timeout", heartbeat_timeout)
    if synchronous is None:
        synchronous = os.environ.get("FARHAND_SYNCHRONOUS") == "1"
    if recover is None:
        recover = os.environ.get("FARHAND_RECOVER") != "0"

    with contextlib.ExitStack() as on_failure:
        way_in = on_failure.enter_context(contextlib.ExitStack())
        login = dialing(where, token, tls, ssh)
        if ssh and is_awaited():
            dialer = _enter_elsewhere(way_in, login)
        else:
            dialer = way_in.enter_context(login)
        if heartbeat_timeout is not None:
            dialer = dataclasses.replace(dialer, heartbeat_timeout=heartbeat_timeout)
        agent = None
        if isinstance(where, str):
            member = None if name is None else Member(name)
            agent = on_failure.enter_context(Agent(where, dialer, member=member, claim=claim))
            background.start(functools.partial(agent._start, timeout))()
            if heartbeat_timeout is None:
                dialer = dataclasses.replace(dialer, heartbeat_timeout=agent.heartbeat_timeout)
        elif name is not None:
            raise InvalidArgumentError("task= joins through a coordinator, and a spec has none")
        session = Session(
            agent,
            dialer,
            keep_alive_secs=keep_alive_secs,
            copy_policy=copy_policy,
            fetch_policy=fetch_policy,
            synchronous=synchronous,
            recover=recover,
        )
        session._last_of_all.push(way_in.pop_all())
        on_failure.push(session)
        if isinstance(where, ClusterSpec):
            session.manager.set_or_update_server_def(where, timeout=timeout)
        on_failure.pop_all()
    if cluster is not None:
        cluster._users.add(session)
    return session


@functools.wraps(connect, assigned=())
async def connect_async(*args: Any, **options: Any) -> Session:
    """Does what `connect` does, without blocking the event loop.

    It also connects to every worker that is up, so that naming a device won't have to wait.
    """

    def connected() -> Session:
        with contextlib.ExitStack() as on_failure:
            session = on_failure.enter_context(connect(*args, **options))
            session.devices()
            on_failure.pop_all()
        return session

    return await awaited(connected)


def _enter_elsewhere(
    stack: contextlib.ExitStack, login: contextlib.AbstractContextManager[Dialer]
) -> Dialer:
    """Logs in on a thread. If the wait is cancelled, another logs out once that is done."""
    own, is_over = contextlib.ExitStack(), threading.Event()

    def log_in() -> Dialer:
        try:
            return own.enter_context(login)
        finally:
            is_over.set()

    def log_out() -> None:
        is_over.wait()
        own.close()

    try:
        dialer = background.start(log_in)()
    except BaseException:
        background.spawn(log_out, "farhand-ssh")
        raise
    stack.push(own)
    return dialer


def locate(target: SpecLike | None) -> str | ClusterSpec:
    """Returns a coordinator's address, or a spec."""
    if target is None:
        found = os.environ.get("FARHAND_COORDINATOR") or ClusterSpec.from_environment()
        if found is None and (job := slurm.current_job()):
            return job.coordinator
        if found is None:
            raise InvalidArgumentError(
                "connect() needs a cluster: pass a LocalCluster, a coordinator's 'host:port' or "
                "a spec, or set FARHAND_COORDINATOR or TF_CONFIG"
            )
        return found
    if isinstance(target, str) and not target.lower().endswith(_SPEC_SUFFIXES):
        return as_spec(target) if os.path.isfile(os.path.expanduser(target)) else target
    return as_spec(target)
