"""`torch.distributed.rpc`, on its default backend.

Between processes of one machine, that backend may copy memory directly rather than use a socket.
"""

from __future__ import annotations

import operator
import os
import types
from collections.abc import Callable
from typing import Any

from benchmarks import model
from benchmarks.network import free_port
from benchmarks.peers.actors import Actor, Adder
from benchmarks.peers.system import System

_FIRST, _SECOND = 1, 2  # ranks


class TorchRpc(System):
    def start(self) -> None:
        os.environ |= {"TP_SOCKET_IFNAME": "lo", "GLOO_SOCKET_IFNAME": "lo"}
        size, port = self.workers + 1, free_port()
        self._processes = [
            self.launch("-m", "benchmarks.peers.torch_worker", rank, size, port)
            for rank in range(1, size)
        ]
        # Only now, so that the workers load torch meanwhile.
        import torch

        from benchmarks.peers import torch_worker

        self._torch, self._rpc, self._worker = torch, torch.distributed.rpc, torch_worker
        torch_worker.join(0, size, port)

    def pids(self) -> list[int]:
        return [process.pid for process in self._processes]

    def adder(self, x: Any) -> Callable[[int], Any]:
        return self._driver(Adder, self._torch.from_numpy(x))

    def trainer(self, problem: model.Problem, traced: bool) -> Callable[[int], float]:
        if traced:
            return self._driver(self._worker.Trainer, problem)
        return self._op_by_op(problem)

    def full(self, size: int, fill: float) -> Any:
        return self._made(_FIRST, self._torch.full, [size], fill)

    def put(self, array: Any) -> Any:
        return self._made(_FIRST, self._worker.keep, self._torch.from_numpy(array))

    def get(self, handle: Any) -> Any:
        return handle.to_here().numpy()

    def across(self, handle: Any) -> Any:
        return self._made(_SECOND, self._worker.pull, handle)

    def last(self, handle: Any) -> float:
        return self._rpc.rpc_sync(handle.owner(), self._worker.apply, (self._worker.last, handle))

    def _made(self, rank: int, function: Any, *arguments: Any) -> Any:
        """Returns a reference to the result of a call, once it is there."""
        reference = self._rpc.remote(rank, function, arguments)
        self._rpc.rpc_sync(rank, self._worker.apply, (id, reference))
        return reference

    def _driver(self, kind: type[Actor], state: Any) -> Callable[[int], Any]:
        rpc, worker = self._rpc, self._worker
        # A reference in every call would cost messages of its own, for its counts.
        rpc.rpc_sync(_FIRST, worker.install, (kind, state))

        def run(count: int) -> Any:
            # A worker runs calls on many threads, so the last has to wait for the others.
            for call in [rpc.rpc_async(_FIRST, worker.advance) for _ in range(count - 1)]:
                call.wait()
            return rpc.rpc_sync(_FIRST, worker.finish)

        return run

    def _op_by_op(self, problem: model.Problem) -> Callable[[int], float]:
        """Trains with distributed autograd and the distributed optimiser."""
        from torch.distributed import autograd, optim

        torch, rpc, worker = self._torch, self._rpc, self._worker

        def remotely(function: Any) -> Any:
            def issue(*operands: Remote) -> Remote:
                references = (operand.reference for operand in operands)
                return Remote(rpc.remote(_FIRST, worker.apply, (function, *references)))

            return issue

        class Remote:
            def __init__(self, reference: Any) -> None:
                self.reference = reference

            __add__ = remotely(operator.add)
            __sub__ = remotely(operator.sub)
            __matmul__ = remotely(operator.matmul)

        functions = {name: remotely(getattr(torch, name)) for name in ("tanh", "square", "mean")}
        xp = types.SimpleNamespace(**functions)
        x, y = Remote(self.put(problem.x)), Remote(self.put(problem.y))
        weights = [self._made(_FIRST, worker.parameter, array) for array in problem.weights]
        optimizer = optim.DistributedOptimizer(torch.optim.SGD, weights, lr=model.RATE)

        def run(steps: int) -> float:
            for _ in range(steps):
                with autograd.context() as context:
                    loss = model.loss(xp, x, y, list(map(Remote, weights))).reference.to_here()
                    autograd.backward(context, [loss])
                    optimizer.step(context)
            return loss.item()

        return run
