"""The cost of an op: chain, trip, cold start and an idle worker, beside TensorFlow."""

from __future__ import annotations

import contextlib
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from typing import Any

import psutil

from benchmarks.harness import W0, W1, Report, apart, isolate, median_seconds
from benchmarks.peers import bare_grpc, tensorflow

TRIPS = 2000


def chain(x: Any, length: int) -> None:
    """Dependent adds of 16 floats, with one read at the end."""
    y = x
    for _ in range(length):
        y = y + x
    assert y.numpy()[0] == length + 1


def measure(x: Any, chain_length: int) -> dict[str, float]:
    return {
        "chain": chain_length / median_seconds(lambda: chain(x, chain_length)),
        "trip": 1e6 * median_seconds(lambda: chain(x, 1), TRIPS),
    }


def resident_mb(pid: int) -> float:
    return psutil.Process(pid).memory_info().rss / 1e6


def on_tensorflow(synchronous: bool, started: float, first_only: bool) -> dict[str, float]:
    with tensorflow.cluster(synchronous=synchronous) as (tf, pids), tf.device(W0):
        x = tf.identity(tf.ones(16))
        chain(x, 1)
        figures = {"start": time.time() - started, "idle": resident_mb(pids[1])}
        return figures if first_only else figures | measure(x, 5000)


def on_farhand(started: float, first_only: bool) -> dict[str, float]:
    import farhand as fh

    with fh.LocalCluster(2) as cluster, fh.connect(cluster), fh.device(W0):
        x = fh.ones(16, dtype=fh.float32)
        chain(x, 1)
        figures = {"start": time.time() - started, "idle": resident_mb(cluster.pid(W1))}
        if first_only:
            return figures
        figures |= measure(x, 100_000)
        large = fh.ones(256 << 20, dtype=fh.uint8)

        def across() -> float:
            return large.size / 1e9 / median_seconds(lambda: large.to_device(W1).handle.wait())

        figures["across"] = across()
        with _busy_neighbour(cluster):
            figures["busy trip"] = 1e6 * median_seconds(lambda: chain(x, 1), TRIPS)
            figures["busy across"] = across()
        return figures


_NEIGHBOUR = f"""
import sys
import farhand as fh
from benchmarks.dispatch import chain
with fh.connect(sys.argv[1], token=input()), fh.device("{W0}"):
    x = fh.ones(16)
    print(flush=True)
    while True:
        chain(x, 100_000)
"""


@contextlib.contextmanager
def _busy_neighbour(cluster: Any) -> Iterator[None]:
    """Has another session run the chain on the first worker."""
    command = [sys.executable, "-c", _NEIGHBOUR, cluster.address]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as other:
        assert other.stdin and other.stdout
        try:
            print(cluster.token, file=other.stdin, flush=True)
            other.stdout.readline()
            yield
            assert other.poll() is None
        finally:
            other.kill()


def main() -> None:
    isolate()
    ours = apart(on_farhand, time.time(), False)
    modes = [apart(on_tensorflow, mode, time.time(), False) for mode in (False, True)]
    bare_trip = 1e6 * apart(bare_grpc.trip_seconds, TRIPS)
    our_start = statistics.median(apart(on_farhand, time.time(), True)["start"] for _ in range(3))
    starts = [mode["start"] for mode in (*modes, apart(on_tensorflow, False, time.time(), True))]

    report = Report("Dispatch")
    best_chain, best_trip = max(m["chain"] for m in modes), min(m["trip"] for m in modes)
    report.add("chain (ops/s)", ours["chain"], best_chain, "TensorFlow", at_least=25)
    report.add("trip (µs)", ours["trip"], best_trip, "TensorFlow", at_most=0.6)
    report.add("trip (µs)", ours["trip"], bare_trip, "bare grpcio")
    report.add("trip, busy worker (µs)", ours["busy trip"], ours["trip"], "quiet", at_most=5)
    report.add("across, busy worker (GB/s)", ours["busy across"], ours["across"], "quiet")
    report.add("start (s)", our_start, statistics.median(starts), "TensorFlow", at_most=0.1)
    report.add("idle worker (MB)", ours["idle"], at_most=70)
    report.add("idle worker (MB)", ours["idle"], modes[0]["idle"], "TensorFlow")
    report.show()


if __name__ == "__main__":
    main()
