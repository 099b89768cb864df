"""A coordinator's settings. Each is also a flag of `farhand coordinator`."""

from __future__ import annotations

from dataclasses import dataclass, field

from farhand_core.net import transport
from farhand_core.net.tls import TLS, Encryption


@dataclass(frozen=True)
class CoordinatorConfig:
    """How to run a coordinator. With neither `state_dir` nor `store`, state ends with it.

    Attributes:
        listen: The `host:port` to serve on. Port 0 takes a free one.
        token: What callers must present. On loopback, by default, the user's own.
        no_auth: Whether to let anyone in.
        tls: Certificates in place of the token's, or `False` to serve in clear.
        heartbeat_timeout: For how many seconds a task may be silent before it is lost.
        state_dir: A folder in which to keep state, in SQLite.
        store: `etcd://host:port[,host:port...][/prefix]`, to keep state in etcd. Coordinators
            with the same store elect a leader. `etcds://` is the same over TLS. `memory` keeps
            nothing.
        store_tls: The authority and client certificate for `etcds://`, if not those of `tls`.
        cluster_spec: The file of a cluster spec, whose tasks `wait_for_all_tasks` waits for.
        dashboard: The `host:port` at which to serve the dashboard.
        metrics: The `host:port` at which to serve Prometheus metrics.
    """

    listen: str
    token: str | None = field(default=None, repr=False)
    no_auth: bool = False
    tls: Encryption = None
    heartbeat_timeout: float = transport.DEFAULT_HEARTBEAT_TIMEOUT
    state_dir: str | None = None
    store: str | None = None
    store_tls: TLS | None = None
    cluster_spec: str | None = None
    dashboard: str | None = None
    metrics: str | None = None
