"""The cost of an op: chain, trip, cold start and an idle worker, beside TensorFlow."""

from __future__ import annotations

import concurrent.futures
import contextlib
import os
import statistics
import subprocess
import sys
import threading
import time
import urllib.request
from collections.abc import Iterator
from typing import Any

import psutil

from benchmarks.harness import (
    W0,
    W1,
    Report,
    apart,
    free_port,
    in_turns,
    isolate,
    median_seconds,
    seconds,
)
from benchmarks.peers import bare_grpc, tensorflow

TRIPS = 2000
METRICS_PAIRS = 7  # two processes differ by a few percent for no reason, so one pair is too few
METRICS_ROUNDS = 7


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


def on_tensorflow(synchronous: bool, started: float) -> dict[str, float]:
    with tensorflow.cluster(synchronous=synchronous) as (tf, pids), tf.device(W0):
        x = tf.identity(tf.ones(16))
        chain(x, 1)
        figures = {"start": time.time() - started, "idle": resident_mb(pids[1])}
        return figures | measure(x, 5000)


def on_farhand(started: float) -> dict[str, float]:
    import farhand as fh

    with fh.LocalCluster(2) as cluster, fh.connect(cluster), fh.device(W0):
        x = fh.ones(16, dtype=fh.float32)
        chain(x, 1)
        figures = {"start": time.time() - started, "idle": resident_mb(cluster.pid(W1))}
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


def with_metrics() -> dict[str, float]:
    """Runs the chain by turns on two workers, of which one is scraped every second."""
    import farhand as fh

    token, page = "benchmark", f"127.0.0.1:{free_port()}"
    addresses = [f"127.0.0.1:{free_port()}" for _ in range(2)]
    with contextlib.ExitStack() as cleanup:
        for task, flags in enumerate(([], ["--metrics", page])):
            command = [sys.executable, "-m", "farhand", "worker", "--task", str(task), *flags]
            environment = os.environ | {"FARHAND_TOKEN": token, "FARHAND_LISTEN": addresses[task]}
            worker = cleanup.enter_context(
                subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True)
            )
            cleanup.callback(worker.terminate)
            assert worker.stderr and any("is listening" in line for line in worker.stderr)
        cleanup.enter_context(fh.connect({"worker": addresses}, token=token))
        plain, scraped = (fh.ones(16, dtype=fh.float32, device=task) for task in (W0, W1))
        off, on = [], []
        for _ in range(METRICS_ROUNDS):
            off.append(seconds(lambda: chain(plain, 100_000)))
            with _scraping(page, token):
                on.append(seconds(lambda: chain(scraped, 100_000)))
    return {"off": 100_000 / statistics.median(off), "on": 100_000 / statistics.median(on)}


@contextlib.contextmanager
def _scraping(address: str, token: str) -> Iterator[None]:
    """Scrapes at once and then every second, which is far more often than Prometheus would."""
    headers = {"Authorization": f"Bearer {token}"}
    request = urllib.request.Request(f"http://{address}/metrics", headers=headers)
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    done = threading.Event()

    def scrape() -> None:
        while True:
            with direct.open(request) as response:
                assert b"farhand_worker_ops_total" in response.read()
            if done.wait(1):
                return

    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        scraper = thread.submit(scrape)
        try:
            yield
        finally:
            done.set()
        scraper.result()


def main() -> None:
    isolate()
    ours, *modes = in_turns(
        lambda: apart(on_farhand, time.time()),
        lambda: apart(on_tensorflow, False, time.time()),
        lambda: apart(on_tensorflow, True, time.time()),
    )
    pairs = [apart(with_metrics) for _ in range(METRICS_PAIRS)]
    metered = sorted(pairs, key=lambda pair: pair["on"] / pair["off"])[METRICS_PAIRS // 2]
    bare_trip = 1e6 * apart(bare_grpc.trip_seconds, TRIPS)

    report = Report("Dispatch")
    best_chain, best_trip = max(m["chain"] for m in modes), min(m["trip"] for m in modes)
    report.add("chain (ops/s)", ours["chain"], best_chain, "TensorFlow", at_least=25)
    report.add("chain, metrics on (ops/s)", metered["on"], metered["off"], "off", at_least=0.97)
    report.add("trip (µs)", ours["trip"], best_trip, "TensorFlow", at_most=0.6)
    report.add("trip (µs)", ours["trip"], bare_trip, "bare grpcio")
    report.add("trip, busy worker (µs)", ours["busy trip"], ours["trip"], "quiet", at_most=5)
    report.add("across, busy worker (GB/s)", ours["busy across"], ours["across"], "quiet")
    report.add(
        "start (s)", ours["start"], min(m["start"] for m in modes), "TensorFlow", at_most=0.1
    )
    report.add("idle worker (MB)", ours["idle"], at_most=70)
    report.add("idle worker (MB)", ours["idle"], modes[0]["idle"], "TensorFlow")
    report.show()


if __name__ == "__main__":
    main()
