"""Systems in which two processes of one thread run the same program. This one is the first."""

from __future__ import annotations

import os
import pkgutil
import sys
from collections.abc import Callable

from threadpoolctl import threadpool_limits

from benchmarks.arrays.programs import PROGRAMS
from benchmarks.arrays.system import ArraySystem, Program
from benchmarks.network import free_port


class Ranks(ArraySystem):
    def join(self, rank: int, port: int) -> None:
        raise NotImplementedError

    def barrier(self) -> None:
        raise NotImplementedError

    def start(self) -> None:
        os.environ.update(GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")
        port = free_port()
        self._other = self.launch("-m", __name__, f"{self.__module__}:{type(self).__name__}", port)
        self.join(0, port)
        threadpool_limits(1)

    def runner(self, program: Program, shrink: int) -> Callable[[], float]:
        self._tell("place", program.make.__name__, shrink)
        return super().runner(program, shrink)

    def settle(self) -> None:
        self._tell("run")
        self.barrier()

    def _tell(self, *order: object) -> None:
        print(*order, file=self._other.stdin, flush=True)


def _follow_orders(system: Ranks, port: int) -> None:
    system.join(1, port)
    for line in sys.stdin:
        match line.split():
            case "place", name, shrink:
                run = ArraySystem.runner(system, PROGRAMS[name], int(shrink))
            case ["run"]:
                system.barrier()
                run()


if __name__ == "__main__":
    _follow_orders(pkgutil.resolve_name(sys.argv[1])(), int(sys.argv[2]))
