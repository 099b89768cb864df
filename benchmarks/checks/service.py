"""The top-k example under 100 concurrent requests, beside the same service on Dask's client.

The service runs here. Its cluster and its callers have processes of their own.
"""

from __future__ import annotations

import asyncio
import contextlib
import importlib.util
import json
import subprocess
import sys
import time
from collections.abc import Iterator
from typing import Any

import numpy as np

import farhand as fh
from benchmarks.timing import Effort
from examples import top_k_service as example

CALLERS = 100
ROWS, COLUMNS, K = 20_000, 64, 10
WORKERS = 2

_QUERIES = 200
_TICK_SECONDS = 0.002


def measure(effort: Effort) -> dict[str, float]:
    rows, seconds = effort.sized(ROWS), 4 * effort.budget
    with fh.LocalCluster(WORKERS, threads=1) as cluster:
        with fh.connect(cluster) as publisher:
            example.open_matrix(publisher, lambda: example.make_matrix(rows, COLUMNS))
        with fh.connect(cluster) as session:
            search = example.searcher(session.open(example.NAME))
            figures = asyncio.run(_serve("farhand", search, rows, seconds))
    if importlib.util.find_spec("distributed"):
        with _dask_cluster() as address:
            figures |= asyncio.run(_on_dask(address, rows, seconds))
    return figures


async def _serve(name: str, search: example.Search, rows: int, seconds: float) -> dict[str, float]:
    """A stall is by how much the loop is late for a timer. `busy` is its own CPU time in one."""
    stall = busy = 0.0

    async def tick() -> None:
        nonlocal stall, busy
        while True:
            due, spent = time.perf_counter() + _TICK_SECONDS, time.thread_time()
            await asyncio.sleep(_TICK_SECONDS)
            stall = max(stall, time.perf_counter() - due)
            busy = max(busy, time.thread_time() - spent)

    await search(np.ones(COLUMNS, np.float32), K)
    async with await example.listen(search, COLUMNS, 0) as server:
        arguments = map(str, (server.sockets[0].getsockname()[1], rows, seconds))
        callers = await asyncio.create_subprocess_exec(
            sys.executable, "-m", __name__, *arguments, stdout=subprocess.PIPE
        )
        assert callers.stdout
        await callers.stdout.readline()
        ticker = asyncio.create_task(tick())
        rate, _ = await callers.communicate()
        ticker.cancel()
    assert callers.returncode == 0, f"{name} gave a wrong answer"
    return {f"{name} rate": float(rate), f"{name} stall": 1000 * stall, f"{name} busy": 1000 * busy}


async def _call(port: int, rows: int, seconds: float) -> float:
    """Returns the requests a second, and raises unless every answer was right."""
    queries = np.random.default_rng(1).standard_normal((_QUERIES, COLUMNS), np.float32)
    bodies = [json.dumps({"query": query.tolist(), "k": K}) for query in queries]
    requests = [f"POST / HTTP/1.1\r\nContent-Length: {len(x)}\r\n\r\n{x}".encode() for x in bodies]
    answers: list[tuple[int, bytes]] = []

    async def keep_asking(number: int) -> None:
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        with contextlib.closing(writer):
            while time.perf_counter() < start + seconds:
                writer.write(requests[number := (number + 1) % _QUERIES])
                answers.append((number, await example.read_body(reader)))

    print(flush=True)
    start = time.perf_counter()
    await asyncio.gather(*map(keep_asking, range(CALLERS)))
    rate = len(answers) / (time.perf_counter() - start)
    scores = queries @ example.make_matrix(rows, COLUMNS).T
    best = -np.sort(-scores)[:, :K]
    for number, body in set(answers):
        answer = json.loads(body)
        assert len(set(answer["rows"])) == K
        for found in answer["scores"], scores[number, answer["rows"]]:
            np.testing.assert_allclose(found, best[number], rtol=1e-4)
    return rate


# Dask


async def _on_dask(address: str, rows: int, seconds: float) -> dict[str, float]:
    """One task for each shard, which selects where Farhand sorts, and results read directly."""
    from distributed import Client

    def best_of(shard: Any, query: Any, k: int) -> tuple[Any, Any]:
        scores = shard @ query
        best = np.argpartition(scores, -k)[-k:]
        return best, scores[best]

    async with Client(address, asynchronous=True, direct_to_workers=True) as client:
        parts = np.array_split(example.make_matrix(rows, COLUMNS), WORKERS)
        starts = [0, *np.cumsum(list(map(len, parts)))]
        homes = zip(parts, await client.nthreads(), strict=True)
        scattered = [await client.scatter(part, workers=[worker]) for part, worker in homes]
        await client.publish_dataset(matrix=scattered)
        shards = await client.get_dataset("matrix")

        async def search(query: Any, k: int) -> tuple[Any, Any]:
            futures = client.map(best_of, shards, query=query, k=k, pure=False)
            return example.merged(await client.gather(futures), starts, k)

        return await _serve("dask", search, rows, seconds)


@contextlib.contextmanager
def _dask_cluster() -> Iterator[str]:
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-m", __name__], text=True, **pipes) as process:
        assert process.stdout
        yield process.stdout.readline().strip()


def _be_dask_cluster() -> None:
    from benchmarks.peers.dask import local_cluster

    with local_cluster(WORKERS) as cluster:
        print(cluster.scheduler_address, flush=True)
        sys.stdin.read()


if __name__ == "__main__":
    if sys.argv[1:]:
        print(asyncio.run(_call(int(sys.argv[1]), int(sys.argv[2]), float(sys.argv[3]))))
    else:
        _be_dask_cluster()
