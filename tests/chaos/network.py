"""Where the workers of a chaos run live, and how the wire to each is harmed."""

import concurrent.futures
import contextlib
import ctypes
import os
import shutil
import subprocess
import sys

from farhand.testing._relay import Relay

_NETWORK = 0x40000000  # CLONE_NEWNET

# Set aside for tests of networks. It exists only in namespaces that have no way out.
_SUBNET = "198.18.0"

_RULES = """
flush ruleset
table inet chaos {{
    chain in {{ type filter hook input priority 0; {rule}; }}
    chain out {{ type filter hook output priority 0; {rule}; }}
}}
"""


class Loopback:
    """Each worker is behind a relay. This needs no privilege."""

    hub = "127.0.0.1"
    description = "relays on loopback"

    def add_host(self):
        return RelayedHost()


class RelayedHost:
    address = "127.0.0.1"

    def __init__(self):
        self.relay = Relay()
        self.cut, self.partition, self.heal = self.relay.cut, self.relay.partition, self.relay.heal

    def entered(self):
        return contextlib.nullcontext()


class Namespaces:
    """Moves this thread, and all that it starts, to a new network with a bridge on it.

    Each worker gets a namespace of its own. None has a name, so they vanish with their processes.
    """

    hub = f"{_SUBNET}.1"
    description = "network namespaces and nftables"

    def __init__(self):
        if sys.platform != "linux" or not all(map(shutil.which, ("ip", "nft"))):
            raise OSError("this needs Linux, with ip and nft")
        _call("unshare", _NETWORK)
        _ip("link set lo up", "link add hub type bridge", "link set hub up")
        _ip(f"address add {self.hub}/24 dev hub")
        self._hosts = 0

    def add_host(self):
        self._hosts += 1
        host, port = NamespacedHost(f"{_SUBNET}.{self._hosts + 1}"), f"port{self._hosts}"
        inside = f"/proc/{os.getpid()}/fd/{host.namespace}"
        _ip(f"link add {port} type veth peer name wire netns {inside}")
        _ip(f"link set {port} master hub up")
        with host.entered():
            _ip("link set lo up", "link set wire up", f"address add {host.address}/24 dev wire")
        return host


class NamespacedHost:
    relay = None

    def __init__(self, address):
        def create():
            _call("unshare", _NETWORK)
            return _current_namespace()

        self.address = address
        with concurrent.futures.ThreadPoolExecutor(1) as elsewhere:
            self.namespace = elsewhere.submit(create).result()

    @contextlib.contextmanager
    def entered(self):
        """Has this thread start its processes on the host."""
        home = _current_namespace()
        _call("setns", self.namespace, _NETWORK)
        try:
            yield
        finally:
            _call("setns", home, _NETWORK)
            os.close(home)

    def cut(self):
        """Until `heal`, resets each connection that speaks. A refused one would mean death."""
        self.filter("tcp flags & (syn | rst) == 0 reject with tcp reset")

    def partition(self):
        self.filter("drop")

    def heal(self):
        self.filter("accept")

    def filter(self, rule):
        with self.entered():
            subprocess.run(
                ["nft", "-f", "-"], input=_RULES.format(rule=rule), text=True, check=True
            )


def _current_namespace():
    return os.open("/proc/thread-self/ns/net", os.O_RDONLY)


def _call(name, *arguments):
    if getattr(ctypes.CDLL(None, use_errno=True), name)(*arguments):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def _ip(*commands):
    subprocess.run(["ip", "-batch", "-"], input="\n".join(commands) + "\n", text=True, check=True)
