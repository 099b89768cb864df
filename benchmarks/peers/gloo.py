"""`torch.distributed`'s all-reduce on its gloo backend. This process is the first of two ranks."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Sequence

import torch
from torch import distributed

from benchmarks.network import free_port
from benchmarks.peers.system import System


class Gloo(System):
    def start(self) -> None:
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        port = free_port()
        self._other = self.launch("-m", __name__, port)
        _join(0, port)

    def all_reducer(self, size: int, fills: Sequence[float]) -> Callable[[int], Sequence[float]]:
        x = torch.full([size], fills[0])
        self._tell("fill", size, fills[1])

        def run(count: int) -> Sequence[float]:
            self._tell("reduce", count)
            _all_reduce(x, count)
            return [float(x[-1])]

        return run

    def _tell(self, *order: object) -> None:
        print(*order, file=self._other.stdin, flush=True)


def _join(rank: int, port: int) -> None:
    torch.set_num_threads(1)  # as torchrun does
    address = f"tcp://127.0.0.1:{port}"
    distributed.init_process_group("gloo", init_method=address, rank=rank, world_size=2)


def _all_reduce(x: torch.Tensor, count: int) -> None:
    for _ in range(count):
        distributed.all_reduce(x)


def _follow_orders(port: int) -> None:
    _join(1, port)
    for line in sys.stdin:
        match line.split():
            case "fill", size, fill:
                x = torch.full([int(size)], float(fill))
            case "reduce", count:
                _all_reduce(x, int(count))


if __name__ == "__main__":
    _follow_orders(int(sys.argv[1]))
