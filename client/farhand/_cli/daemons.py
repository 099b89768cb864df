"""`farhand worker` and `farhand coordinator`."""

from functools import partial
from typing import Annotated

from farhand._cli import flags, states
from farhand._cli.flags import flag
from farhand._cli.groups import Certificates, Guard, Resources
from farhand._cluster.slurm import core_share, current_job, interface_for, memory_share
from farhand_core.daemon.console import LogFormat, LogLevel, run_daemon
from farhand_core.files import cache
from farhand_core.limits import MAX_SESSIONS
from farhand_core.memory.sizes import format_size
from farhand_core.net.transport import DEFAULT_HEARTBEAT_TIMEOUT
from farhand_server import foreground
from farhand_server.config import GRACE_SECONDS, WorkerConfig


def worker(
    *,
    job: Annotated[str, flag("job", "NAME", "The job that this task is in.")] = "worker",
    task: Annotated[
        int | None,
        flag(
            "task",
            "N",
            "Its number within the job. By default the first free one, from 0 or its srun rank.",
            min=0,
        ),
    ] = None,
    replica: Annotated[int, flag("replica", "N", "Its replica number.", min=0)] = 0,
    listen: Annotated[
        str | None,
        flag(
            "listen",
            "HOST:PORT",
            f"Where to serve. By default {flags.WORKER_ADDRESS}, "
            "or with a coordinator a free loopback port.",
        ),
    ] = None,
    advertise: Annotated[
        str | None,
        flag("advertise", "HOST:PORT", "The address that peers dial, if it isn't --listen."),
    ] = None,
    advertise_external: Annotated[
        str | None,
        flag(
            "advertise-external",
            "HOST:PORT",
            "A second address for clients outside the peers' network, such as a published port.",
        ),
    ] = None,
    lane_port: Annotated[
        int, flag("lane-port", "PORT", "For large transfers, beside gRPC. 0 takes a free one.")
    ] = 0,
    advertise_lane_port: Annotated[
        int | None,
        flag("advertise-lane-port", "PORT", "The lane's port at --advertise, if it is mapped."),
    ] = None,
    advertise_external_lane_port: Annotated[
        int | None,
        flag("advertise-external-lane-port", "PORT", "The lane's port at --advertise-external."),
    ] = None,
    coordinator: flags.Coordinator = None,
    resources: Resources,
    workers_per_host: Annotated[
        int,
        flag(
            "workers-per-host", "N", "Divide the default memory limit and threads by this.", min=1
        ),
    ] = 1,
    cache_size: Annotated[
        str | None,
        flag(
            "cache-size",
            "SIZE",
            "Memory for blocks of the files at a URL. 0 turns that off. "
            "By default, an eighth of --memory-limit, up to 256 MiB.",
        ),
    ] = None,
    cache_block_size: Annotated[
        str, flag("cache-block-size", "SIZE", "The least that one request fetches of a file.")
    ] = format_size(cache.DEFAULT_BLOCK_SIZE),
    cache_staleness: Annotated[
        float,
        flag("cache-staleness", "SECONDS", "How long a block is used. 0 is without limit.", min=0),
    ] = cache.DEFAULT_MAX_STALENESS,
    max_sessions: Annotated[
        int, flag("max-sessions", "N", "How many clients it serves at once.")
    ] = MAX_SESSIONS,
    grace: Annotated[
        float, flag("grace", "SECONDS", "How long it may take to hand over its work at SIGTERM.")
    ] = GRACE_SECONDS,
    heartbeat_timeout: flags.HeartbeatTimeout = DEFAULT_HEARTBEAT_TIMEOUT,
    guard: Guard,
    metrics: flags.Metrics = None,
    log_level: flags.Level = LogLevel.INFO,
    log_format: flags.Format = LogFormat.TEXT,
) -> None:
    """Run a worker, which holds tensors and runs ops.

    \b
    Example:
      export FARHAND_TOKEN=...
      farhand worker --task 0 --listen 0.0.0.0:7471 --coordinator head:7470
    """
    is_numbered = task is not None
    if slurm := current_job():
        task = slurm.rank if task is None else task
        coordinator = coordinator or slurm.coordinator
        listen = listen or f"{interface_for(coordinator)}:0"
        resources.threads = core_share() if resources.threads is None else resources.threads
        resources.memory_limit = resources.memory_limit or str(memory_share())
    config = WorkerConfig(
        job=job,
        task=task or 0,
        any_task=bool(coordinator) and not is_numbered,
        replica=replica,
        listen=listen or ("127.0.0.1:0" if coordinator else flags.WORKER_ADDRESS),
        advertise=advertise,
        advertise_external=advertise_external,
        lane_port=lane_port,
        advertise_lane_port=advertise_lane_port,
        advertise_external_lane_port=advertise_external_lane_port,
        coordinator=coordinator,
        **guard.settings(),
        **resources.settings(),
        workers_per_host=workers_per_host,
        cache_size=cache_size,
        cache_block_size=cache_block_size,
        cache_staleness=cache_staleness,
        heartbeat_timeout=heartbeat_timeout,
        max_sessions=max_sessions,
        grace=grace,
        metrics=metrics,
    )
    foreground.become_worker(config, log_level, log_format)


def coordinator(
    *,
    listen: Annotated[
        str | None,
        flag(
            "listen",
            "HOST:PORT",
            f"Where to serve. By default {flags.COORDINATOR_ADDRESS}, "
            "or under Slurm where the job's tasks look.",
        ),
    ] = None,
    state_dir: Annotated[
        str | None,
        flag(
            "state-dir",
            "FOLDER",
            "Keep state across restarts there, in SQLite. By default in ~/.local/state/farhand.",
        ),
    ] = None,
    store: Annotated[
        str | None,
        flag(
            "store",
            "URL",
            "Keep state in etcd://HOST:PORT[,HOST:PORT...][/PREFIX], or etcds:// for TLS. "
            "Coordinators with the same store elect a leader. With 'memory', state ends with the "
            "process.",
        ),
    ] = None,
    cluster_spec: Annotated[
        str | None,
        flag("cluster-spec", "FILE", "The tasks that wait_for_all_tasks waits for."),
    ] = None,
    heartbeat_timeout: flags.HeartbeatTimeout = DEFAULT_HEARTBEAT_TIMEOUT,
    guard: Guard,
    store_tls_ca: Annotated[
        str | None, flag("store-tls-ca", "FILE", "For etcds://, in place of --tls-ca.")
    ] = None,
    store_tls_cert: Annotated[
        str | None, flag("store-tls-cert", "FILE", "For etcds://, in place of --tls-cert.")
    ] = None,
    store_tls_key: Annotated[
        str | None, flag("store-tls-key", "FILE", "For etcds://, in place of --tls-key.")
    ] = None,
    store_tls_server_name: Annotated[
        str | None,
        flag("store-tls-server-name", "NAME", "For etcds://, in place of --tls-server-name."),
    ] = None,
    dashboard: Annotated[
        str | None, flag("dashboard", "HOST:PORT", "Serve a page there that shows the cluster.")
    ] = None,
    metrics: flags.Metrics = None,
    log_level: flags.Level = LogLevel.INFO,
    log_format: flags.Format = LogFormat.TEXT,
) -> None:
    """Run a coordinator, which knows the cluster's members.

    It also serves shared keys and barriers. No tensor passes through it.

    \b
    Example:
      export FARHAND_TOKEN=...
      farhand coordinator --listen 0.0.0.0:7470 --state-dir /var/lib/farhand
    """
    from farhand_coordination.config import CoordinatorConfig
    from farhand_coordination.daemon import serve

    slurm = current_job()
    listen = listen or (slurm.coordinator_listen() if slurm else flags.COORDINATOR_ADDRESS)
    if not (state_dir or store):
        state_dir = states.default_folder(listen, slurm)
    store_tls = Certificates(
        tls_ca=store_tls_ca,
        tls_cert=store_tls_cert,
        tls_key=store_tls_key,
        tls_server_name=store_tls_server_name,
    ).choose()
    config = CoordinatorConfig(
        listen=listen,
        **guard.settings(),
        heartbeat_timeout=heartbeat_timeout,
        state_dir=state_dir,
        store=store,
        store_tls=store_tls or None,
        cluster_spec=cluster_spec,
        dashboard=dashboard,
        metrics=metrics,
    )
    run_daemon(
        lambda: "the coordinator",
        partial(serve, config),
        log_level,
        log_format,
        no_auth=config.no_auth,
        tls=config.tls,
    )
