"""What the workloads ask of a system."""

from __future__ import annotations

import contextlib
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

from benchmarks.model import Problem
from benchmarks.relay import relay

W0 = "/job:worker/task:0"
W1 = "/job:worker/task:1"


class System:
    """A client in this process and a cluster, which lasts as long as the `with` block.

    A system has only the methods for the works that `PEERS` lists for it. Work goes to the first
    worker, in float32, and every method waits until it is done. A handle is whatever stands for
    an array on a worker, and dropping it frees the array.
    """

    def __init__(self, workers: int = 2, delay: float = 0) -> None:
        self.workers = workers
        self.delay = delay
        self.cleanup = contextlib.ExitStack()

    def __enter__(self) -> Self:
        with self.cleanup:
            self.start()
            self.cleanup = self.cleanup.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        self.cleanup.close()

    def start(self) -> None:
        """Starts the cluster, and waits for all of its workers."""

    def pids(self) -> list[int]:
        """Returns the workers' process ids."""
        raise NotImplementedError

    def modes(self, work: str) -> Iterator[str]:
        """Switches to each way of doing `work` in turn, and yields its name. The best counts."""
        yield "default"

    def adder(self, x: Any) -> Callable[[int], Any]:
        """Returns a function that adds `x` to `x` so many times, one op each, and reads the sum."""
        raise NotImplementedError

    def trainer(self, problem: Problem, traced: bool) -> Callable[[int], float]:
        """Returns a function that takes so many steps, and reads the last loss.

        The client issues a traced step as one call, and any other op by op.
        """
        raise NotImplementedError

    def full(self, size: int, fill: float) -> Any:
        """Returns a handle to a new array that is all `fill`, made by the worker."""
        raise NotImplementedError

    def put(self, array: Any) -> Any:
        raise NotImplementedError

    def get(self, handle: Any) -> Any:
        raise NotImplementedError

    def across(self, handle: Any) -> Any:
        """Returns a handle to a copy on the second worker."""
        raise NotImplementedError

    def last(self, handle: Any) -> float:
        """Reads an array's last element."""
        raise NotImplementedError

    def all_reducer(self, size: int, fills: Sequence[float]) -> Callable[[int], Sequence[float]]:
        """Returns a function that all-reduces so many times, each time the results of the last.

        The ranks start as `size` copies of their fill. The function reads their last elements.
        """
        raise NotImplementedError

    def evaluator(self, formula: Any, arrays: list[Any], traced: bool) -> Callable[[], float]:
        """Returns a function that computes `formula(xp, *arrays)`, and reads its first element."""
        raise NotImplementedError

    def route(self, address: str) -> str:
        """Returns what the client should dial to reach `address`, with the delay."""
        return self.cleanup.enter_context(relay(address, self.delay)) if self.delay else address

    def launch(self, *arguments: object, **options: Any) -> subprocess.Popen[str]:
        """Starts Python with `arguments`. The process is killed along with the cluster."""
        command = [sys.executable, *map(str, arguments)]
        process = subprocess.Popen(command, stdin=subprocess.PIPE, text=True, **options)
        self.cleanup.enter_context(process)
        self.cleanup.callback(process.kill)
        return process
