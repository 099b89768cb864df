"""A light session beside one that floods a worker with products, and the cost of a session."""

from __future__ import annotations

import asyncio
import math
import time

import farhand as fh
from benchmarks.peers.system import W0
from benchmarks.timing import Effort, median_seconds, seconds
from farhand._cli.tenants import Workers
from farhand_core.net.transport import Dialer
from farhand_protos.v1.sharing_pb2 import Removal

ELEMENTS = 4_000_000
PRODUCTS = 500


def measure(effort: Effort) -> dict[str, float]:
    """All figures are in milliseconds."""
    side = math.isqrt(effort.sized(ELEMENTS))
    with fh.LocalCluster(1) as cluster, fh.connect(cluster) as light:
        small = fh.ones(4, device=W0)
        figures = {"session": median_seconds(lambda: asyncio.run(_request(cluster)), effort.budget)}
        operator = Workers(cluster.address, Dialer(cluster.token), timeout=10)
        try:
            with fh.connect(cluster):
                x, finished = fh.eye(side, device=W0), fh.ones(4, device=W0)
                figures["product"] = median_seconds(lambda: (x @ x).handle.wait(), effort.budget)
                for _ in range(PRODUCTS):
                    x = x @ x
                end, trips = time.monotonic() + 2 * effort.budget, []
                while time.monotonic() < end:
                    trips.append(seconds(lambda: (small + 1).numpy()))
                figures["trip"], figures["finished"] = max(trips), seconds(finished.numpy)
                hog = operator.holdings().sessions[0]
                start = time.perf_counter()
                operator.remove(Removal(session=hog.id))
                while light.stats(W0).live_bytes > small.nbytes:
                    time.sleep(0.002)
                figures["freed"] = time.perf_counter() - start
        except fh.errors.AbortedError:
            if "freed" not in figures:
                raise
    return {name: 1000 * figure for name, figure in figures.items()}


async def _request(cluster: fh.LocalCluster) -> None:
    async with await fh.connect_async(cluster):
        await (fh.ones(4, device=W0) + 1)
