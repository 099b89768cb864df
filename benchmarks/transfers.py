"""Moving 256 MiB: put, get and across, with the peak memory at each end."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Callable
from pathlib import Path

import numpy as np

from benchmarks.harness import W0, W1, Report, apart, isolate, median_seconds, seconds
from benchmarks.peers import bare_grpc, tensorflow

NBYTES = 256 << 20


def _peak_growth(work: Callable[[], object], pids: list[int]) -> list[float]:
    """Returns how far each process's resident memory rose during `work`, in tensors."""

    def status(pid: int, field: str) -> int:
        match = re.search(rf"{field}:\s+(\d+) kB", Path(f"/proc/{pid}/status").read_text())
        assert match
        return 1024 * int(match[1])

    for pid in pids:
        Path(f"/proc/{pid}/clear_refs").write_text("5")  # resets the high-water mark
    before = [status(pid, "VmRSS") for pid in pids]
    work()
    return [(status(pid, "VmHWM") - rss) / NBYTES for pid, rss in zip(pids, before, strict=True)]


def on_farhand() -> dict[str, dict[str, float]]:
    import farhand as fh

    source = np.ones(NBYTES // 4, np.float32)
    with fh.LocalCluster(2) as cluster, fh.connect(cluster) as session:
        x = fh.asarray(source, device=W0)
        client, first, second = os.getpid(), cluster.pid(W0), cluster.pid(W1)
        works: dict[str, tuple[Callable[[], object], list[int]]] = {
            "put": (lambda: fh.asarray(source, device=W0), [client, first]),
            "get": (x.numpy, [first, client]),
            "across": (lambda: x.to_device(W1).handle.wait(), [first, second]),
        }
        figures = {}
        for name, (work, ends) in works.items():
            session.sync()
            sender, receiver = _peak_growth(work, ends)
            # The sender held the tensor already.
            figures[name] = {"seconds": median_seconds(work), "peak": max(1 + sender, receiver)}
        return figures


def on_tensorflow() -> dict[str, float]:
    source = np.ones(NBYTES // 4, np.float32)
    with tensorflow.cluster(synchronous=True) as (tf, _):

        def moved(value: object, task: str) -> object:
            with tf.device(task):
                return tf.identity(value)

        def fresh(work: Callable[..., object]) -> float:
            """TensorFlow remembers a tensor's copies, so each run gets a new one."""
            times = []
            for _ in range(3):
                with tf.device(W0):
                    x = tf.random.uniform([NBYTES // 4])
                times.append(seconds(functools.partial(work, x)))
            return sorted(times)[1]

        return {
            "put": median_seconds(lambda: moved(source, W0), 3),
            "get": fresh(lambda x: x.numpy()),
            "across": fresh(lambda x: moved(x, W1)),
        }


def main() -> None:
    isolate()
    ours, theirs = apart(on_farhand), apart(on_tensorflow)
    bare = apart(bare_grpc.transfer_seconds, NBYTES)
    bare["across"] = bare["get"]
    report = Report("Transfers of 256 MiB")
    for name, figures in ours.items():
        work, speed = f"{name} (GB/s)", NBYTES / 1e9 / figures["seconds"]
        report.add(work, speed, NBYTES / 1e9 / bare[name], "bare grpcio", at_least=0.8)
        report.add(work, speed, NBYTES / 1e9 / theirs[name], "TensorFlow")
        report.add(f"{name}, peak memory (tensors)", figures["peak"], at_most=1.2)
    report.show()


if __name__ == "__main__":
    main()
