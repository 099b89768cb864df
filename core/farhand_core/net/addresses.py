"""Network addresses, written `host:port` or `[ipv6]:port`."""

from __future__ import annotations

import ipaddress
import re
from typing import NamedTuple

from farhand_core.errors import InvalidArgumentError

_ADDRESS = re.compile(
    r"(?:\[(?P<ipv6>[0-9A-Fa-f:.]+)\]|(?P<host>[A-Za-z0-9_][A-Za-z0-9_.-]{0,252}))"
    r":(?P<port>[0-9]{1,5})"
)


class Address(NamedTuple):
    """A host and a port. `str(address)` is `host:port`."""

    host: str
    port: int

    @classmethod
    def parse(cls, text: str) -> Address:
        match = _ADDRESS.fullmatch(text.strip()) if isinstance(text, str) else None
        if match and int(match["port"]) <= 65535 and (match["host"] or _ip(match["ipv6"])):
            return cls(match["ipv6"] or match["host"], int(match["port"]))
        raise InvalidArgumentError(
            f"{text!r} is not an address; write 'host:port', or '[::1]:port' for IPv6"
        )

    @property
    def is_loopback(self) -> bool:
        ip = _ip(self.host)
        return ip.is_loopback if ip else self.host.lower() == "localhost"

    @property
    def is_wildcard(self) -> bool:
        """Tells whether this stands for every interface: good to listen on, but not to dial."""
        ip = _ip(self.host)
        return ip is not None and ip.is_unspecified

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def _ip(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        ip = ipaddress.ip_address(host)
    except ValueError:
        return None
    # A socket that takes both families shows an IPv4 caller as ::ffff:127.0.0.1.
    return getattr(ip, "ipv4_mapped", None) or ip
