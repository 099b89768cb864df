"""Flags that go together. A command takes a group as one parameter, and `spread` declares it."""

import contextlib
import dataclasses
import inspect
import os
from collections.abc import Callable, Iterator
from typing import Any

from farhand._cli import flags
from farhand._cluster.connect import locate
from farhand._cluster.login import dialing
from farhand_coordination.agent import Agent
from farhand_core.cluster.spec import ClusterSpec
from farhand_core.errors import InvalidArgumentError
from farhand_core.net import auth
from farhand_core.net.tls import TLS, Encryption, choose
from farhand_core.net.transport import Dialer, check_seconds


def spread(command: Callable[..., None]) -> Callable[..., None]:
    """Returns `command` with the flags of its groups in their place, for Typer to read."""

    def declared(function: Any) -> Iterator[inspect.Parameter]:
        for each in inspect.signature(function).parameters.values():
            is_group = dataclasses.is_dataclass(each.annotation)
            yield from declared(each.annotation) if is_group else [each]

    def call(function: Any, /, **given: Any) -> Any:
        own = inspect.signature(function).parameters
        return function(
            **{x: given[x] if x in given else call(own[x].annotation, **given) for x in own}
        )

    def flat(**given: Any) -> None:
        call(command, **given)

    parameters = [each.replace(kind=each.KEYWORD_ONLY) for each in declared(command)]
    flat.__name__, flat.__doc__ = command.__name__, command.__doc__
    flat.__annotations__ = {each.name: each.annotation for each in parameters}
    flat.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return flat


@dataclasses.dataclass(kw_only=True, repr=False)
class Secret:
    token: flags.Token = None
    token_file: flags.TokenFile = None

    def read(self) -> str | None:
        """Either flag wins over the other's variable."""
        text, file = self.token, self.token_file
        if not file or (text and file == os.environ.get("FARHAND_TOKEN_FILE")):
            return text or None
        if text and text != os.environ.get("FARHAND_TOKEN"):
            raise InvalidArgumentError("give --token or --token-file, not both")
        return auth.from_file(file)


@dataclasses.dataclass(kw_only=True, repr=False)
class Certificates:
    no_tls: flags.NoTls = False
    tls_ca: flags.TlsCa = None
    tls_cert: flags.TlsCert = None
    tls_key: flags.TlsKey = None
    tls_server_name: flags.TlsServerName = None

    def choose(self, *, mutual: bool = False) -> Encryption:
        ca, cert, key, name = self.tls_ca, self.tls_cert, self.tls_key, self.tls_server_name
        own = TLS(ca=ca, cert=cert, key=key, server_name=name, mutual=mutual)
        return choose(own, no_tls=self.no_tls)


@dataclasses.dataclass(kw_only=True, repr=False)
class Connection:
    """How a command reaches a cluster."""

    coordinator: flags.Coordinator = None
    timeout: flags.Timeout = 3.0
    ssh: flags.Ssh = None
    secret: Secret
    certificates: Certificates

    def __post_init__(self) -> None:
        check_seconds("--timeout", self.timeout)

    def locate(self, cluster: str | None) -> str | ClusterSpec:
        if cluster is not None:
            return locate(cluster)
        return self.coordinator or ClusterSpec.from_environment() or flags.default_coordinator()

    def dial(self, where: str | ClusterSpec) -> contextlib.AbstractContextManager[Dialer]:
        return dialing(where, self.secret.read(), self.certificates.choose(), self.ssh)

    @contextlib.contextmanager
    def attach(self) -> Iterator[tuple[Agent, Dialer]]:
        where = self.coordinator or flags.default_coordinator()
        with self.dial(where) as dialer, Agent(where, dialer) as agent:
            agent._start(self.timeout)
            yield agent, dialer


@dataclasses.dataclass(kw_only=True, repr=False)
class Guard:
    """Whom a daemon lets in."""

    secret: Secret
    no_auth: flags.NoAuth = False
    certificates: Certificates
    tls_mutual: flags.TlsMutual = False

    def settings(self) -> dict[str, Any]:
        token, tls = self.secret.read(), self.certificates.choose(mutual=self.tls_mutual)
        return {"token": token, "no_auth": self.no_auth, "tls": tls}


@dataclasses.dataclass(kw_only=True, repr=False)
class Resources:
    """What a worker may use and run."""

    memory_limit: flags.MemoryLimit = None
    session_memory_limit: flags.SessionMemoryLimit = None
    max_lease: flags.MaxLease = None
    spill_dir: flags.SpillDir = None
    spill_limit: flags.SpillLimit = None
    threads: flags.Threads = None
    plugins: flags.Plugins = None
    allow_code: flags.AllowCode = False
    data_root: flags.DataRoot = None

    def settings(self) -> dict[str, Any]:
        return vars(self) | {"plugins": " ".join(self.plugins or ()).replace(",", " ").split()}
