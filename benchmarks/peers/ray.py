"""Ray on one node, with an actor for each worker.

Arrays travel through the node's shared memory and never through a socket. A move is thus one copy,
into the object store, and what arrives is a read-only view. A driver has to be on a node, so
with a delay the client is Ray Client, which is Ray's way in from afar.
"""

from __future__ import annotations

import os
import secrets
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import model
from benchmarks.network import free_port, is_isolated
from benchmarks.peers.actors import Adder, Trainer
from benchmarks.peers.system import System

_READY = "serving"


class Worker:
    """Holds one thing at a time: an array, or an `Actor`."""

    held: Any = None

    def pid(self) -> int:
        return os.getpid()

    def hold(self, array: Any) -> None:
        self.held = array

    def make(self, maker: Any, *arguments: Any) -> None:
        self.held = maker(*arguments)

    def advance(self) -> None:
        self.held.advance()

    def finish(self) -> Any:
        return self.held.finish()

    def read(self) -> Any:
        return self.held

    def release_last(self) -> float:
        array, self.held = self.held, None
        return float(array[-1])

    def join(self, rank: int, size: int) -> None:
        from ray.util import collective

        if not collective.is_group_initialized("default"):
            collective.init_collective_group(size, rank, backend="gloo")

    def all_reduce(self, count: int) -> float:
        from ray.util import collective

        for _ in range(count):
            collective.allreduce(self.held)
        return float(self.held[-1])


class Ray(System):
    def start(self) -> None:
        self._keep_at_home()
        import ray  # only now, since it reads those settings as it loads

        if self.delay:
            address = f"127.0.0.1:{free_port()}"
            node = self.launch("-m", __name__, address, stdout=subprocess.PIPE)
            assert node.stdout and f"{_READY}\n" in node.stdout
            ray.init(f"ray://{self.route(address)}")
        else:
            ray.init(address="local", include_dashboard=False, _node_ip_address="127.0.0.1")
        self.cleanup.callback(ray.shutdown)
        self._ray = ray
        worker = ray.remote(num_cpus=0)(Worker)  # so that they may outnumber the cores
        self._actors = [worker.remote() for _ in range(self.workers)]
        self._pids = ray.get([actor.pid.remote() for actor in self._actors])

    def _keep_at_home(self) -> None:
        """Keeps Ray from calling out, which it does by default, and out of the user's files."""
        if not is_isolated():
            raise RuntimeError("Ray runs only in a network that has nothing but loopback")
        home = self.cleanup.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
        # Without this file Ray asks the clouds' metadata servers where it is, statistics or not.
        Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        os.environ |= {
            "HOME": home,
            "RAY_TMPDIR": home,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system, this means "use 127.0.0.1"
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": os.environ.get("RAY_AUTH_TOKEN") or secrets.token_hex(),
            "GLOO_SOCKET_IFNAME": "lo",
        }

    def pids(self) -> list[int]:
        return self._pids

    def adder(self, x: Any) -> Callable[[int], Any]:
        return self._driver(Adder, x)

    def trainer(self, problem: model.Problem, traced: bool) -> Callable[[int], float]:
        return self._driver(Trainer, problem)

    # A handle is the actor that holds the array.

    def full(self, size: int, fill: float) -> Any:
        self._ray.get(self._actors[0].make.remote(np.full, size, fill, np.float32))
        return self._actors[0]

    def put(self, array: Any) -> Any:
        self._ray.get(self._actors[0].hold.remote(self._ray.put(array)))
        return self._actors[0]

    def get(self, handle: Any) -> Any:
        return self._ray.get(handle.read.remote())

    def across(self, handle: Any) -> Any:
        self._ray.get(self._actors[1].hold.remote(handle.read.remote()))
        return self._actors[1]

    def last(self, handle: Any) -> float:
        return self._ray.get(handle.release_last.remote())

    def all_reducer(self, size: int, fills: Sequence[float]) -> Callable[[int], Sequence[float]]:
        """Uses `ray.util.collective`, which is gloo underneath."""
        for rank, (actor, fill) in enumerate(zip(self._actors, fills, strict=True)):
            actor.join.remote(rank, len(fills))
            actor.make.remote(np.full, size, fill, np.float32)
        return lambda count: self._ray.get([a.all_reduce.remote(count) for a in self._actors])

    def _driver(self, kind: type, state: Any) -> Callable[[int], Any]:
        actor = self._actors[0]
        actor.make.remote(kind, state)

        def run(count: int) -> Any:
            # An actor takes one caller's calls in order. Their references are kept to the end,
            # since Ray Client waits for a round trip when one is dropped early.
            calls = [actor.advance.remote() for _ in range(count - 1)]
            calls.append(actor.finish.remote())
            return self._ray.get(calls[-1])

        return run


def _serve_clients(address: str) -> None:
    with Ray(workers=0):
        from ray.util.client.server.server import serve

        host, port = address.split(":")
        server = serve(host, int(port))
        print(_READY, flush=True)
        sys.stdin.read()
        server.stop(0)


if __name__ == "__main__":
    _serve_clients(sys.argv[1])
