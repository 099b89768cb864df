"""A worker's settings. Each is also a flag of `farhand worker`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from farhand_core.files import cache
from farhand_core.limits import MAX_SESSIONS
from farhand_core.net.tls import Encryption
from farhand_core.net.transport import DEFAULT_HEARTBEAT_TIMEOUT

GRACE_SECONDS = 25.0
"""Kubernetes and Slurm kill a process 30 s after SIGTERM, unless they are told otherwise."""


@dataclass(frozen=True, kw_only=True)
class WorkerConfig:
    """How to run one worker.

    Attributes:
        any_task: Whether it takes the coordinator's first free number, from `task` on.
        advertise: The address at which peers reach it, if that isn't `listen`.
        advertise_external: A second address, for clients outside the peers' network.
        lane_port: Where the bulk lane listens, on the host of `listen`. By default, a free port.
        advertise_lane_port: The lane's port on the host of `advertise`, if it is mapped.
        advertise_external_lane_port: Likewise for `advertise_external`.
        coordinator: One address, or several joined by commas.
        memory_limit: Bytes, or text like "4GiB". By default, most of the cgroup's or the machine's.
        session_memory_limit: The most that one session's tensors may take, spilled ones included.
        max_lease: The longest that it keeps the session of a client that is out of reach.
        spill_dir: Where tensors go that don't fit. By default, a temporary folder on a disk.
        spill_limit: The most that may go there. 0 turns spilling off.
        threads: For large kernels. By default, one for each core that the process may use.
        workers_per_host: Among how many the default memory limit and threads are divided.
        plugins: Modules to import, which register custom ops.
        allow_code: Whether it runs the Python functions that clients send with `map_blocks`.
        data_root: The folder or URL under which it may read and write files.
        cache_size: For blocks of the files at a URL, beside `memory_limit`. 0 turns the cache off.
            By default, an eighth of that limit, up to 256 MiB.
        cache_staleness: For how many seconds a cached block is used. 0 is without limit.
        heartbeat_timeout: How long a client may stay silent before its lease starts to run.
        grace: For how many seconds it may hand over what it holds, once it is asked to stop.
        metrics: The `host:port` at which to serve Prometheus metrics.
    """

    job: str = "worker"
    task: int = 0
    any_task: bool = False
    replica: int = 0
    listen: str = "127.0.0.1:0"
    advertise: str | None = None
    advertise_external: str | None = None
    lane_port: int = 0
    advertise_lane_port: int | None = None
    advertise_external_lane_port: int | None = None
    coordinator: str | None = None
    token: str | None = field(default=None, repr=False)
    no_auth: bool = False
    tls: Encryption = None
    memory_limit: int | str | None = None
    session_memory_limit: int | str | None = None
    max_lease: float | None = None
    spill_dir: str | None = None
    spill_limit: int | str | None = None
    threads: int | None = None
    workers_per_host: int = 1
    plugins: Sequence[str] = ()
    allow_code: bool = False
    data_root: str | None = field(default=None, repr=False)
    cache_size: int | str | None = None
    cache_block_size: int | str = cache.DEFAULT_BLOCK_SIZE
    cache_staleness: float = cache.DEFAULT_MAX_STALENESS
    heartbeat_timeout: float = DEFAULT_HEARTBEAT_TIMEOUT
    max_sessions: int = MAX_SESSIONS
    grace: float = GRACE_SECONDS
    metrics: str | None = None
