"""Farhand, on a `LocalCluster` with its default settings."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import farhand as fh
from benchmarks import model
from benchmarks.peers.eager import EagerSystem
from benchmarks.peers.system import W0, W1


class Farhand(EagerSystem):
    xp = fh

    def start(self) -> None:
        self.cluster = self.cleanup.enter_context(fh.LocalCluster(self.workers))
        target: Any = self.cluster
        if self.delay:
            addresses = map(str, self.cluster.spec.tasks.values())
            target = {"worker": [self.route(address) for address in addresses]}
        self.session = self.cleanup.enter_context(fh.connect(target, token=self.cluster.token))
        self.cleanup.enter_context(fh.device(W0))

    def pids(self) -> list[int]:
        return [self.cluster.pid(f"/job:worker/task:{task}") for task in range(self.workers)]

    def trainer(self, problem: model.Problem, traced: bool) -> Callable[[int], float]:
        self.descend = fh.optim.SGD(model.RATE).apply_gradients
        return super().trainer(problem, traced)

    def full(self, size: int, fill: float) -> fh.Tensor:
        return _finished(fh.full(size, fill, dtype=fh.float32))

    def put(self, array: Any) -> fh.Tensor:
        return fh.asarray(array)  # which waits for a large array to arrive

    def get(self, handle: fh.Tensor) -> Any:
        return handle.numpy()

    def across(self, handle: fh.Tensor) -> fh.Tensor:
        return _finished(handle.to_device(W1))

    def last(self, handle: fh.Tensor) -> float:
        with fh.device(None):
            return float(handle[-1])

    def all_reducer(self, size: int, fills: Sequence[float]) -> Callable[[int], Sequence[float]]:
        first = [
            fh.full(size, fill, dtype=fh.float32, device=task)
            for fill, task in zip(fills, (W0, W1), strict=True)
        ]

        def run(count: int) -> Sequence[float]:
            ranks = first
            for _ in range(count):
                ranks = fh.collectives.all_reduce(ranks)
            with fh.device(None):
                return fh.fetch([rank[-1] for rank in ranks])

        return run


def _finished(tensor: fh.Tensor) -> fh.Tensor:
    tensor.handle.wait()
    return tensor
