"""Dask's `LocalCluster`: actors for small calls, futures for data, and no scheduler in between."""

from __future__ import annotations

import logging
import operator
import os
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from distributed import Client, LocalCluster, wait

from benchmarks import model
from benchmarks.network import free_port
from benchmarks.peers.actors import Adder, Trainer
from benchmarks.peers.system import System

# Each pending call of an actor takes a connection of its own, and Dask's pool has 512.
_MOST_PENDING = 64


def local_cluster(workers: int, memory_limit: int | str | None = None, **options: Any) -> Any:
    """Returns workers of one thread. With no memory limit, they neither spill to disk nor pause."""
    return LocalCluster(
        n_workers=workers,
        threads_per_worker=1,
        memory_limit=memory_limit,
        host="127.0.0.1",
        dashboard_address=None,
        silence_logs=logging.CRITICAL,
        **options,
    )


class Dask(System):
    security: bool | None = None

    def start(self) -> None:
        workers, options = self.workers, {}
        if self.delay:  # One address can be given, so there is one worker.
            port = free_port()
            relayed = f"tcp://{self.route(f'127.0.0.1:{port}')}"
            workers, options = 1, {"worker_port": port, "contact_address": relayed}
        cluster = local_cluster(workers, security=self.security, **options)
        self.cleanup.enter_context(cluster)
        self._client = self.cleanup.enter_context(Client(cluster, direct_to_workers=True))
        self._addresses = list(self._client.nthreads())

    def pids(self) -> list[int]:
        pids = self._client.run(os.getpid)
        return [pids[address] for address in self._addresses]

    def adder(self, x: Any) -> Callable[[int], Any]:
        return self._driver(Adder, x)

    def trainer(self, problem: model.Problem, traced: bool) -> Callable[[int], float]:
        return self._driver(Trainer, problem)

    def full(self, size: int, fill: float) -> Any:
        return _finished(self._submit(0, np.full, size, fill, np.float32))

    def put(self, array: Any) -> Any:
        # Hashing the data would only slow Dask down.
        return self._client.scatter(array, workers=self._addresses[:1], hash=False)

    def get(self, handle: Any) -> Any:
        return handle.result()

    def across(self, handle: Any) -> Any:
        return _finished(self._submit(1, np.asarray, handle))

    def last(self, handle: Any) -> float:
        return float(self._client.submit(operator.getitem, handle, -1).result())

    def all_reducer(self, size: int, fills: Sequence[float]) -> Callable[[int], Sequence[float]]:
        """Dask has no collectives, so each worker adds the other's array to its own."""

        def run(count: int) -> Sequence[float]:
            nonlocal ranks  # not the first again, whose copies the workers have kept
            for _ in range(count):
                ranks = [self._submit(rank, np.add, *ranks) for rank in range(len(ranks))]
            ends = [self._submit(rank, operator.getitem, x, -1) for rank, x in enumerate(ranks)]
            return self._client.gather(ends)

        ranks = [
            self._submit(rank, np.full, size, fill, np.float32) for rank, fill in enumerate(fills)
        ]
        return run

    def _submit(self, worker: int, function: Any, *arguments: Any, **options: Any) -> Any:
        where = [self._addresses[worker]]
        return self._client.submit(function, *arguments, workers=where, pure=False, **options)

    def _driver(self, kind: type, state: Any) -> Callable[[int], Any]:
        actor = self._submit(0, kind, state, actor=True).result()

        def run(count: int) -> Any:
            for done in range(1, count, _MOST_PENDING):
                for call in [actor.advance() for _ in range(min(_MOST_PENDING, count - done))]:
                    call.result()
            return actor.finish().result()

        return run


class DaskWithTLS(Dask):
    security = True  # for certificates that it makes itself


def _finished(future: Any) -> Any:
    wait(future)
    return future
