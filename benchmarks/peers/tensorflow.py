"""TensorFlow's remote eager mode: one `tf.distribute.Server` for each worker.

It can't disconnect, so a process starts it only once.
"""

from __future__ import annotations

import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from benchmarks import model
from benchmarks.network import free_port
from benchmarks.peers.eager import EagerSystem
from benchmarks.peers.system import W0, W1

_SERVER = """
import sys
import tensorflow as tf
cluster = tf.train.ClusterSpec({"worker": sys.argv[2:]})
server = tf.distribute.Server(cluster, "worker", int(sys.argv[1]))
sys.stdin.read()
"""


class TensorFlow(EagerSystem):
    def start(self) -> None:
        addresses = [f"127.0.0.1:{free_port()}" for _ in range(self.workers)]
        self._servers = [
            self.launch("-c", _SERVER, task, *addresses) for task in range(self.workers)
        ]
        import tensorflow as tf  # only now, so that the servers load it meanwhile

        routes = [self.route(address) for address in addresses]
        tf.config.experimental_connect_to_cluster(tf.train.ClusterSpec({"worker": routes}))
        self.cleanup.enter_context(tf.device(W0))
        self._tf = tf
        alike = ("GradientTape", "Variable", "abs", "function", "sqrt", "square", "tanh")
        self.xp = types.SimpleNamespace(
            mean=tf.reduce_mean, sum=tf.reduce_sum, **{name: getattr(tf, name) for name in alike}
        )

    def pids(self) -> list[int]:
        return [server.pid for server in self._servers]

    def modes(self, work: str) -> Iterator[str]:
        if self.delay:
            modes = ["async"]  # or else each op pays the delay
        elif work in ("chain", "trip", "step", "traced", "reduce-small"):
            modes = ["async", "sync"]
        else:
            modes = ["sync"]
        for mode in modes:
            self._tf.config.experimental.set_synchronous_execution(mode == "sync")
            yield mode

    def trainer(self, problem: model.Problem, traced: bool) -> Callable[[int], float]:
        """Updates each variable with one op, as TensorFlow's own gradient descent does."""
        apply = self._tf.raw_ops.ResourceApplyGradientDescent
        rate = self._tf.identity(model.RATE)
        self.descend = lambda pairs: [apply(var=v.handle, alpha=rate, delta=g) for g, v in pairs]
        return super().trainer(problem, traced)

    def full(self, size: int, fill: float) -> Any:
        return self._finished(self._tf.fill([size], fill))

    def put(self, array: Any) -> Any:
        return self._finished(self._tf.identity(array))

    def get(self, handle: Any) -> Any:
        return handle.numpy()

    def across(self, handle: Any) -> Any:
        with self._tf.device(W1):
            return self._finished(self._tf.identity(handle))

    def last(self, handle: Any) -> float:
        with self._tf.device(handle.device):
            return float(handle[-1])

    def all_reducer(self, size: int, fills: Sequence[float]) -> Callable[[int], Sequence[float]]:
        """Each worker adds the other's array to its own.

        The collective ops are meant for a client on every worker, and hung when one drove them all.
        """
        tf = self._tf

        def on_each(function: Any, operands: Sequence[Any]) -> list[Any]:
            results = []
            for task, operand in zip((W0, W1), operands, strict=True):
                with tf.device(task):
                    results.append(function(operand))
            return results

        def run(count: int) -> Sequence[float]:
            nonlocal ranks  # not the first again, whose copies the workers have kept
            for _ in range(count):
                ranks = on_each(tf.add_n, [ranks, ranks])
            return [self.last(rank) for rank in ranks]

        ranks = on_each(lambda fill: tf.fill([size], fill), fills)
        return run

    def _finished(self, tensor: Any) -> Any:
        """Reads one element, since even a synchronous op may return before its copy is done."""
        with self._tf.device(tensor.device):
            float(tensor[(-1,) * tensor.ndim])
        return tensor
