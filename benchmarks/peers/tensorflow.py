"""TensorFlow's remote eager mode: one `tf.distribute.Server` for each worker."""

from __future__ import annotations

import contextlib
import subprocess
import sys
from collections.abc import Iterator
from typing import Any

from benchmarks.harness import free_port

_SERVER = """
import sys
import tensorflow as tf
cluster = tf.train.ClusterSpec({"worker": sys.argv[2:]})
server = tf.distribute.Server(cluster, job_name="worker", task_index=int(sys.argv[1]))
sys.stdin.read()
"""


@contextlib.contextmanager
def cluster(workers: int = 2, *, synchronous: bool = False) -> Iterator[tuple[Any, list[int]]]:
    """Yields the `tensorflow` module, connected, and the workers' process ids.

    TensorFlow can't disconnect, so call this once in a process: see `harness.apart`.
    """
    addresses = [f"127.0.0.1:{free_port()}" for _ in range(workers)]
    servers = [
        subprocess.Popen([sys.executable, "-c", _SERVER, str(i), *addresses], stdin=subprocess.PIPE)
        for i in range(workers)
    ]
    try:
        import tensorflow as tf

        tf.config.experimental_connect_to_cluster(tf.train.ClusterSpec({"worker": addresses}))
        tf.config.experimental.set_synchronous_execution(synchronous)
        yield tf, [server.pid for server in servers]
    finally:
        for server in servers:
            server.kill()
            server.wait()
