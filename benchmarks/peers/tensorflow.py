"""TensorFlow's remote eager mode: one `tf.distribute.Server` for each worker.

It can't disconnect, so a process starts it only once.
"""

from __future__ import annotations

import itertools
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from benchmarks.network import free_port
from benchmarks.peers.eager import EagerSystem
from benchmarks.peers.system import W0, W1

_LEADER = "/job:worker/replica:0/task:0"
_SERVER = f"""
import sys
import tensorflow as tf
cluster = tf.train.ClusterSpec({{"worker": sys.argv[2:]}})
config = tf.compat.v1.ConfigProto(experimental={{"collective_group_leader": "{_LEADER}"}})
server = tf.distribute.Server(cluster, "worker", int(sys.argv[1]), config=config)
sys.stdin.read()
"""

_instance_keys = itertools.count(1)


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
        elif work in ("chain", "trip", "step", "traced"):
            modes = ["async", "sync"]
        else:
            modes = ["sync"]  # in which an op has finished when it returns
        for mode in modes:
            self._tf.config.experimental.set_synchronous_execution(mode == "sync")
            yield mode

    def ones(self, size: int) -> Any:
        return self._tf.fill([size], 1.0)

    def put(self, array: Any) -> Any:
        return self._tf.identity(array)

    def get(self, handle: Any) -> Any:
        return handle.numpy()

    def across(self, handle: Any) -> Any:
        with self._tf.device(W1):
            return self._tf.identity(handle)

    def last(self, handle: Any) -> float:
        with self._tf.device(handle.device):
            return float(handle[-1])

    def all_reducer(self, size: int, fills: Sequence[float]) -> Callable[[int], Sequence[float]]:
        """Calls the op that `tf.distribute`'s strategies use, in a function that spans both."""
        tf, tasks, key = self._tf, (W0, W1), next(_instance_keys)

        def each(function: Any, operands: Sequence[Any]) -> list[Any]:
            results = []
            for task, operand in zip(tasks, operands, strict=True):
                with tf.device(f"{task}/device:CPU:0"):
                    results.append(function(operand))
            return results

        def reduce(variable: Any) -> None:
            total = tf.raw_ops.CollectiveReduceV2(
                input=variable,
                group_size=len(tasks),
                group_key=1,
                instance_key=key,
                ordering_token=[],
                merge_op="Add",
                final_op="Id",
            )
            variable.assign(total)

        # Variables keep each result on its rank. A function's outputs would all go to one task.
        ranks = each(lambda fill: tf.Variable(tf.fill([size], fill)), fills)
        reduce_all = tf.function(lambda: each(reduce, ranks))

        def run(count: int) -> Sequence[float]:
            for _ in range(count):
                reduce_all()
            return each(lambda rank: float(rank.sparse_read(size - 1)), ranks)

        return run
