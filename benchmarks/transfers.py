"""Moving 256 MiB: put, get and across, over the bulk lane and over gRPC alone."""

from __future__ import annotations

import functools
import os
import re
import statistics
import time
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


def on_farhand(bulk: str) -> dict[str, dict[str, float]]:
    os.environ["FARHAND_BULK"] = bulk
    import farhand as fh
    from farhand_server.spares import KEEP_SECONDS

    source = np.ones(NBYTES // 4, np.float32)
    with fh.LocalCluster(2) as cluster, fh.connect(cluster) as session:
        x = fh.asarray(source, device=W0)
        client, first, second = os.getpid(), cluster.pid(W0), cluster.pid(W1)
        works: dict[str, tuple[Callable[[], object], list[int]]] = {
            "put": (lambda: fh.asarray(source, device=W0), [client, first]),
            "get": (x.numpy, [first, client]),
            "across": (lambda: x.to_device(W1).handle.wait(), [first, second]),
        }

        def fresh(work: Callable[[], object]) -> float:
            session.sync()
            time.sleep(1.1 * KEEP_SECONDS)  # until the workers have let go of their spare buffers
            return seconds(work)

        figures = {}
        for name, (work, ends) in works.items():
            fresh(lambda: None)
            sender, receiver = _peak_growth(work, ends)
            # The sender held the tensor already.
            figures[name] = {"peak": max(1 + sender, receiver)}
            if name == "get":  # its result is the caller's own array, so always new memory
                figures[name]["fresh"] = median_seconds(work)
            else:
                figures[name]["fresh"] = statistics.median(fresh(work) for _ in range(3))
                figures[name]["reused"] = median_seconds(work)
        return figures


def on_dask() -> dict[str, float]:
    from distributed import Client, LocalCluster, wait

    source = np.ones(NBYTES // 4, np.float32)
    cluster = LocalCluster(n_workers=2, threads_per_worker=1, dashboard_address=None)
    with cluster, Client(cluster) as client:
        first, second = client.scheduler_info()["workers"]

        def put() -> object:
            # Hashing the data, or sending it through the scheduler, would only slow Dask down.
            return client.scatter(source, workers=[first], hash=False, direct=True)

        def across() -> float:
            """Dask keeps the copies that it makes, so each run gets a new array."""
            x = put()
            return seconds(lambda: wait(client.submit(len, x, workers=[second], pure=False)))

        x = put()
        return {
            "put": median_seconds(put),
            "get": median_seconds(lambda: client.gather(x, direct=True)),
            "across": statistics.median([across() for _ in range(6)][1:]),
        }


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


def _speed(seconds: float) -> float:
    return NBYTES / 1e9 / seconds


def main() -> None:
    isolate()
    lane, dask = apart(on_farhand, "lane"), apart(on_dask)
    report = Report("Transfers of 256 MiB over the bulk lane")
    for name, figures in lane.items():
        peak, target = figures.pop("peak"), 1 if name == "put" else 1.25
        for buffers, took in figures.items():
            work = f"{name}, {buffers} buffers (GB/s)"
            report.add(work, _speed(took), _speed(dask[name]), "Dask", at_least=target)
        report.add(f"{name}, peak memory (tensors)", peak, at_most=1.2)
    report.show()

    ours, theirs = apart(on_farhand, "grpc"), apart(on_tensorflow)
    bare = apart(bare_grpc.transfer_seconds, NBYTES)
    bare["across"] = bare["get"]
    report = Report("Transfers of 256 MiB over gRPC alone, into fresh buffers")
    for name, figures in ours.items():
        work, speed = f"{name} (GB/s)", _speed(figures["fresh"])
        report.add(work, speed, _speed(bare[name]), "bare grpcio", at_least=0.8)
        report.add(work, speed, _speed(theirs[name]), "TensorFlow")
        report.add(f"{name}, peak memory (tensors)", figures["peak"], at_most=1.2)
    report.show()


if __name__ == "__main__":
    main()
