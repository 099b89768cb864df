"""NumPy in the client's own process, with no cluster at all."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks import model
from benchmarks.peers.eager import EagerSystem


class LocalNumPy(EagerSystem):
    xp = np

    def put(self, array: Any) -> Any:
        return array

    def trainer(self, problem: model.Problem, traced: bool) -> Callable[[int], float]:
        def run(steps: int) -> float:
            for _ in range(steps):
                loss = model.numpy_step(*problem)
            return float(loss)

        return run
