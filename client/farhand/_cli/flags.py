"""The flags that several commands share, and the rule that gives every flag its variable."""

from typing import Annotated, Any

import typer

from farhand._cluster import slurm
from farhand_core.daemon.console import LogFormat, LogLevel

COORDINATOR_PORT = 7470
COORDINATOR_ADDRESS = f"127.0.0.1:{COORDINATOR_PORT}"
WORKER_ADDRESS = "127.0.0.1:7471"


def flag(name: str, metavar: str | None, help: str, *short: str, **settings: Any) -> Any:
    """Declares `--some-name`, which falls back on the variable `FARHAND_SOME_NAME`."""
    variable = f"FARHAND_{name.upper().replace('-', '_')}"
    return typer.Option(
        f"--{name}", *short, metavar=metavar, help=help, envvar=variable, **settings
    )


Cluster = Annotated[
    str | None,
    typer.Argument(
        metavar="CLUSTER",
        help="A coordinator's HOST:PORT, or a cluster spec's file. "
        "By default --coordinator, then TF_CONFIG, then the Slurm job's, "
        f"then {COORDINATOR_ADDRESS}.",
    ),
]
Tasks = Annotated[list[str], typer.Argument(metavar="TASK...", help="Such as /job:worker/task:3.")]
Coordinator = Annotated[
    str | None,
    flag("coordinator", "HOST:PORT", "The coordinator, or several joined by commas."),
]
Token = Annotated[
    str | None,
    flag(
        "token",
        "TEXT",
        "The cluster's secret. Prefer --token-file, since other users can see flags. "
        "On loopback the default is your own, from ~/.config/farhand/token.",
    ),
]
TokenFile = Annotated[str | None, flag("token-file", "FILE", "A file that holds the token.")]
Ssh = Annotated[
    str | None, flag("ssh", "USER@HOST", "Reach the cluster through this host, with OpenSSH.")
]
Timeout = Annotated[float, flag("timeout", "SECONDS", "How long to wait for the coordinator.")]
NoAuth = Annotated[bool, flag("no-auth", None, "Let in anyone who can reach the port.")]
HeartbeatTimeout = Annotated[
    float, flag("heartbeat-timeout", "SECONDS", "How long a peer may be silent before it is lost.")
]
Level = Annotated[
    LogLevel, flag("log-level", None, "How much to log to standard error.", case_sensitive=False)
]
Format = Annotated[
    LogFormat, flag("log-format", None, "Lines of text, or of JSON.", case_sensitive=False)
]
Metrics = Annotated[
    str | None, flag("metrics", "HOST:PORT", "Serve Prometheus metrics there, at /metrics.")
]

MemoryLimit = Annotated[
    str | None,
    flag(
        "memory-limit",
        "SIZE",
        "The most that a worker's tensors may take, like 4GiB. "
        "By default, its share of 80% of the cgroup's or the machine's memory.",
    ),
]
SessionMemoryLimit = Annotated[
    str | None,
    flag(
        "session-memory-limit",
        "SIZE",
        "The most that one session's tensors may take on a worker, spilled ones included.",
    ),
]
MaxLease = Annotated[
    float | None,
    flag(
        "max-lease",
        "SECONDS",
        "The longest that a worker keeps the tensors of a client that is out of reach.",
    ),
]
SpillDir = Annotated[
    str | None,
    flag(
        "spill-dir",
        "FOLDER",
        "Where tensors go that don't fit in memory. By default, a temporary folder on a disk.",
    ),
]
SpillLimit = Annotated[
    str | None,
    flag(
        "spill-limit",
        "SIZE",
        "The most that a worker may spill. 0 turns spilling off. "
        "By default, until the disk is nearly full.",
    ),
]
Threads = Annotated[
    int | None,
    flag("threads", "N", "Threads for large kernels. By default, a worker's share of the cores."),
]
Plugins = Annotated[
    list[str] | None,
    flag("plugin", "MODULE", "A module that registers custom ops. Repeat it, or use commas."),
]
AllowCode = Annotated[
    bool,
    flag(
        "allow-code", None, "Run clients' Python functions. The token is then as good as a login."
    ),
]
DataRoot = Annotated[
    str | None,
    flag(
        "data-root",
        "FOLDER|URL",
        "Where workers may read and write files, such as /data or s3://bucket/folder. "
        "Without it they touch none.",
    ),
]

NoTls = Annotated[
    bool, flag("no-tls", None, "Send the token and all data in clear. Every process must agree.")
]
TlsCa = Annotated[
    str | None, flag("tls-ca", "FILE", "The authority that signed the peers' certificates.")
]
TlsCert = Annotated[str | None, flag("tls-cert", "FILE", "This process's certificate, in PEM.")]
TlsKey = Annotated[str | None, flag("tls-key", "FILE", "The private key of --tls-cert.")]
TlsMutual = Annotated[
    bool, flag("tls-mutual", None, "Require of callers a certificate signed by --tls-ca.")
]
TlsServerName = Annotated[
    str | None,
    flag("tls-server-name", "NAME", "The name to expect in certificates, if not the host dialled."),
]


def default_coordinator() -> str:
    job = slurm.current_job()
    return job.coordinator if job else COORDINATOR_ADDRESS
