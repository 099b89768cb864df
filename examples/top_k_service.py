"""A web service that finds the rows of a sharded matrix which best match a query.

The matrix is published, so the service can be restarted, or run twice, without loading it again.

    farhand up --workers 2 &
    python examples/top_k_service.py 127.0.0.1:7470 --port 8080
    curl -d '{"query": [1, 0, 2, 1], "k": 3}' 127.0.0.1:8080    # with --columns 4
"""

import argparse
import asyncio
import contextlib
import itertools
import json
from collections.abc import Awaitable, Callable
from http import HTTPStatus
from typing import Any

import numpy as np

import farhand as fh

NAME = "top-k/matrix"
MAX_K = 1000
MAX_BODY_BYTES = 1 << 20
PATIENCE_SECONDS = 10

Search = Callable[[Any, int], Awaitable[tuple[Any, Any]]]
"""Takes a query and a count. Gives that many rows' numbers and their scores, the best first."""


def make_matrix(rows: int, columns: int) -> Any:
    """Stands in for a slow load, such as that of a model's embeddings."""
    return np.random.default_rng(0).standard_normal((rows, columns), np.float32)


def open_matrix(session: fh.Session, load: Callable[[], Any]) -> fh.Tensor:
    try:
        matrix: fh.Tensor = session.open(NAME)
        print("Opened the published matrix", flush=True)
    except (fh.errors.NotFoundError, fh.errors.WorkerLostError):
        matrix = fh.Mesh("/job:worker").shard(load(), "all")
        session.publish(NAME, matrix, overwrite=True)
        print("Loaded the matrix, and published it", flush=True)
    return matrix


def searcher(matrix: fh.Tensor) -> Search:
    """Each worker picks its own best rows, so only those travel."""
    assert isinstance(matrix.device, fh.Mesh)
    shards = matrix.device.shards(matrix)
    starts = list(itertools.accumulate(map(len, shards), initial=0))

    async def search(query: Any, k: int) -> tuple[Any, Any]:
        candidates = []
        for shard in shards:
            scores = shard @ query
            best = fh.argsort(scores, stable=False)[-k:]
            candidates.append((best, scores[best]))
        return merged(await fh.fetch_async(candidates, timeout=PATIENCE_SECONDS), starts, k)

    return search


def merged(candidates: list[tuple[Any, Any]], starts: list[int], k: int) -> tuple[Any, Any]:
    rows = np.concatenate([best + at for (best, _), at in zip(candidates, starts, strict=False)])
    scores = np.concatenate([scores for _, scores in candidates])
    order = np.argsort(-scores)[:k]
    return rows[order], scores[order]


async def answer(search: Search, columns: int, body: bytes) -> tuple[HTTPStatus, dict[str, Any]]:
    try:
        request = json.loads(body)
        query, k = np.array(request["query"], np.float32), request.get("k", 10)
        is_sound = query.shape == (columns,) and np.isfinite(query).all() and type(k) is int
    except (ValueError, TypeError, KeyError, OverflowError, RecursionError):
        is_sound = False
    if not is_sound or not 0 < k <= MAX_K:
        usage = f'send {{"query": [{columns} numbers], "k": 1 to {MAX_K}}}'
        return HTTPStatus.BAD_REQUEST, {"error": usage}
    try:
        rows, scores = await search(query, k)
    except fh.errors.FarhandError as error:
        return HTTPStatus.SERVICE_UNAVAILABLE, {"error": str(error)}
    return HTTPStatus.OK, {"rows": rows.tolist(), "scores": scores.tolist()}


async def read_body(reader: asyncio.StreamReader) -> bytes:
    """Reads an HTTP message. A real service would leave this to aiohttp or FastAPI."""
    head = await reader.readuntil(b"\r\n\r\n")
    length = int(head.lower().partition(b"\r\ncontent-length:")[2].partition(b"\r")[0] or 0)
    if length > MAX_BODY_BYTES:
        raise ValueError("the body is too long")
    return await reader.readexactly(length)


async def listen(search: Search, columns: int, port: int) -> asyncio.Server:
    turns = asyncio.Lock()

    async def converse(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        endings = EOFError, ConnectionError, ValueError, asyncio.LimitOverrunError
        with contextlib.closing(writer), contextlib.suppress(*endings):
            while True:
                request = await read_body(reader)
                async with turns:  # so that a burst starts over many turns of the loop
                    await asyncio.sleep(0)
                status, result = await answer(search, columns, request)
                body = json.dumps(result)
                writer.write(
                    f"HTTP/1.1 {status.value} {status.phrase}\r\nContent-Length: {len(body)}\r\n"
                    f"Content-Type: application/json\r\n\r\n{body}".encode()
                )
                await writer.drain()

    return await asyncio.start_server(converse, "127.0.0.1", port, backlog=1024)


async def serve(matrix: fh.Tensor, port: int) -> None:
    async with await listen(searcher(matrix), matrix.shape[1], port) as server:
        print(f"Serving http://127.0.0.1:{server.sockets[0].getsockname()[1]}", flush=True)
        await server.serve_forever()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("coordinator", nargs="?", help="by default, FARHAND_COORDINATOR")
    parser.add_argument("--port", type=int, default=8080, help="0 takes a free one")
    parser.add_argument("--rows", type=int, default=20_000)
    parser.add_argument("--columns", type=int, default=64)
    options = parser.parse_args()
    with contextlib.suppress(KeyboardInterrupt), fh.connect(options.coordinator) as session:
        matrix = open_matrix(session, lambda: make_matrix(options.rows, options.columns))
        asyncio.run(serve(matrix, options.port))


if __name__ == "__main__":
    main()
