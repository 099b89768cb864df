"""The work that reads the same in every library whose arrays have operators."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from benchmarks import model
from benchmarks.peers.system import System


class EagerSystem(System):
    xp: Any  # the library, under Farhand's names
    descend: Any = staticmethod(model.subtract_gradients)

    def adder(self, x: Any) -> Callable[[int], Any]:
        x = self.put(x)

        def run(length: int) -> Any:
            y = x
            for _ in range(length):
                y = y + x
            return y.numpy()

        return run

    def trainer(self, problem: model.Problem, traced: bool) -> Callable[[int], float]:
        x, y = self.put(problem.x), self.put(problem.y)
        weights = [self.xp.Variable(array) for array in problem.weights]

        def step(x: Any, y: Any) -> Any:
            return model.taped_step(self.xp, x, y, weights, self.descend)

        issue = self.xp.function(step) if traced else step

        def run(steps: int) -> float:
            for _ in range(steps):
                loss = issue(x, y)
            return float(loss)

        return run

    def evaluator(self, formula: Any, arrays: list[Any], traced: bool) -> Callable[[], float]:
        operands = [self.put(array) for array in arrays]
        compute = functools.partial(formula, self.xp)
        if traced:
            compute = self.xp.function(lambda *operands: formula(self.xp, *operands))

        def run() -> float:
            result = compute(*operands)
            return float(result[(0,) * result.ndim] if result.ndim else result)

        return run
