"""A worker of torch RPC, and the functions that the client calls on it."""

from __future__ import annotations

import sys
from typing import Any

import torch
from torch.distributed import rpc

from benchmarks import model
from benchmarks.peers import actors

_actor: actors.Actor


def join(rank: int, size: int, port: int) -> None:
    """Joins the group, in which rank 0 is the client, and waits for all the others."""
    torch.set_num_threads(1)  # as torchrun does
    options = rpc.TensorPipeRpcBackendOptions(init_method=f"tcp://127.0.0.1:{port}")
    rpc.init_rpc(f"rank{rank}", rank=rank, world_size=size, rpc_backend_options=options)


def parameter(array: Any) -> torch.Tensor:
    return torch.tensor(array, requires_grad=True)


class Trainer(actors.Trainer):
    def __init__(self, problem: model.Problem) -> None:
        x, y, arrays = problem
        weights = [parameter(array) for array in arrays]
        super().__init__(model.Problem(torch.tensor(x), torch.tensor(y), weights))
        self._optimizer = torch.optim.SGD(self._problem.weights, lr=model.RATE)

    def _step(self) -> Any:
        self._optimizer.zero_grad()
        loss = model.loss(torch, *self._problem)
        loss.backward()
        self._optimizer.step()
        return loss.detach()


def install(kind: type[actors.Actor], state: Any) -> None:
    global _actor
    _actor = kind(state)


def advance() -> None:
    _actor.advance()


def finish() -> Any:
    return _actor.finish()


def apply(function: Any, *references: rpc.RRef) -> Any:
    """Calls `function` on values that this worker owns."""
    return function(*(reference.local_value() for reference in references))


def keep(tensor: torch.Tensor) -> torch.Tensor:
    return tensor


def pull(reference: rpc.RRef) -> torch.Tensor:
    return reference.to_here()


def last(tensor: torch.Tensor) -> float:
    return float(tensor[-1])


if __name__ == "__main__":
    join(*map(int, sys.argv[1:]))
    sys.stdin.read()
