"""The chain by turns on two workers, of which one serves metrics and is scraped every second."""

from __future__ import annotations

import concurrent.futures
import contextlib
import os
import statistics
import subprocess
import threading
import urllib.request
from collections.abc import Iterator

import numpy as np

import farhand as fh
from benchmarks.network import free_port
from benchmarks.peers.farhand import Farhand
from benchmarks.peers.system import W0, W1
from benchmarks.timing import Effort, seconds
from benchmarks.workloads import SMALL
from farhand_core.net.auth import new_token

PAIRS = 7  # Two processes differ by a few percent for no reason, so one pair is too few.
TURNS = 5
LENGTH = 100_000


class _Pair(Farhand):
    """Two workers started from the command line, the second with metrics."""

    def start(self) -> None:
        self.token, self.page = new_token(), f"127.0.0.1:{free_port()}"
        addresses = [f"127.0.0.1:{free_port()}" for _ in range(2)]
        for task, flags in enumerate(([], ["--metrics", self.page])):
            self.launch(
                *("-m", "farhand", "worker", "--task", task, "--listen", addresses[task], *flags),
                env=os.environ | {"FARHAND_TOKEN": self.token},
                stderr=subprocess.DEVNULL,
            )
        self.cleanup.enter_context(fh.connect({"worker": addresses}, token=self.token))


def measure(effort: Effort) -> dict[str, float]:
    pairs = [_measure_pair(effort.sized(LENGTH)) for _ in range(effort.sized(PAIRS))]
    return sorted(pairs, key=lambda pair: pair["on"] / pair["off"])[len(pairs) // 2]


def _measure_pair(length: int) -> dict[str, float]:
    x = np.ones(SMALL, np.float32)
    off, on = [], []
    with _Pair() as pair:
        with fh.device(W0):
            plain = pair.adder(x)
        with fh.device(W1):
            scraped = pair.adder(x)
        for _ in range(TURNS):
            off.append(seconds(plain, length))
            with _scraping(pair.page, pair.token):
                on.append(seconds(scraped, length))
    return {"off": length / statistics.median(off), "on": length / statistics.median(on)}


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
