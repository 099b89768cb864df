"""Calling a cluster from outside its network, through a host that the user can log in to."""

from __future__ import annotations

import contextlib
import shlex
from collections.abc import Iterator

from farhand_core.cluster.spec import ClusterSpec
from farhand_core.net import auth
from farhand_core.net.addresses import Address
from farhand_core.net.ssh import Tunnel
from farhand_core.net.tls import Encryption
from farhand_core.net.transport import Dialer

# A login script may print too, so the token gets a line of its own, with a label.
_LABEL = "farhand-token="
_SHOW_TOKEN = f'echo; echo "{_LABEL}$(cat "${{XDG_CONFIG_HOME:-$HOME/.config}}/farhand/token")"'


@contextlib.contextmanager
def dialing(
    where: str | ClusterSpec, token: str | None, tls: Encryption, ssh: str | None
) -> Iterator[Dialer]:
    """Yields the dialer for a cluster, which with `ssh` is good until the block ends."""
    if ssh is None:
        yield Dialer(token, tls)
        return
    addresses = (
        [Address.parse(each) for each in where.split(",")]
        if isinstance(where, str)
        else where.tasks.values()
    )
    token = token or auth.from_environment()
    with contextlib.closing(Tunnel(ssh)) as tunnel:
        # Loopback is now that host's, and so is the token that goes with it.
        if token is None and all(address.is_loopback for address in addresses):
            _, label, rest = tunnel.output(f"sh -c {shlex.quote(_SHOW_TOKEN)}").rpartition(_LABEL)
            token = label and rest.partition("\n")[0].strip()
        yield Dialer(token or auth.NO_TOKEN, tls, tunnel=tunnel)
