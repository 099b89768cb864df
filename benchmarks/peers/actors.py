"""The objects that Ray, Dask and torch RPC keep on a worker.

Those systems call functions rather than run ops. Their quickest way through dependent work is an
actor that holds the state, so that no call waits for a scheduler or for the result of another.
"""

from __future__ import annotations

import copy
import threading
from typing import Any

from benchmarks import model


class Actor:
    """Takes the same step at every call, so the order in which calls arrive doesn't matter."""

    def __init__(self) -> None:
        self._lock = threading.Lock()

    def advance(self) -> None:
        with self._lock:
            self._step()

    def finish(self) -> Any:
        """Takes a last step, and returns the outcome."""
        raise NotImplementedError

    def _step(self) -> Any:
        raise NotImplementedError


class Adder(Actor):
    def __init__(self, x: Any) -> None:
        super().__init__()
        self._x = self._total = x

    def finish(self) -> Any:
        total, self._total = self._total + self._x, self._x
        return total

    def _step(self) -> None:
        self._total = self._total + self._x


class Trainer(Actor):
    def __init__(self, problem: model.Problem) -> None:
        super().__init__()
        self._problem = copy.deepcopy(problem)  # arrays may arrive read-only

    def finish(self) -> float:
        return float(self._step())

    def _step(self) -> Any:
        return model.numpy_step(*self._problem)
