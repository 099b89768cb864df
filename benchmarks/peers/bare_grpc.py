"""What grpcio itself can do: streams of raw bytes, with no protobuf, checks or bookkeeping."""

from __future__ import annotations

import concurrent.futures
import contextlib
import queue
import subprocess
import sys
from collections.abc import Iterator
from typing import Any

import grpc
import numpy as np

from benchmarks.harness import median_seconds

CHUNK = 1 << 20


def _send(array: Any) -> Iterator[bytes]:
    data = array.data
    return (bytes(data[start : start + CHUNK]) for start in range(0, len(data), CHUNK))


def _receive(chunks: Iterator[bytes], nbytes: int) -> Any:
    array = np.empty(nbytes, np.uint8)
    data, offset = array.data, 0
    for chunk in chunks:
        data[offset : offset + len(chunk)] = chunk
        offset += len(chunk)
    return array


def _serve(nbytes: int) -> None:
    stored = np.ones(nbytes, np.uint8)
    methods: dict[str, Any] = {
        "Echo": grpc.stream_stream_rpc_method_handler(lambda requests, _: requests),
        "Put": grpc.stream_unary_rpc_method_handler(
            lambda chunks, _: bytes(_receive(chunks, nbytes)[:1])
        ),
        "Get": grpc.unary_stream_rpc_method_handler(lambda request, _: _send(stored)),
    }
    server = grpc.server(
        concurrent.futures.ThreadPoolExecutor(4),
        handlers=[grpc.method_handlers_generic_handler("Bare", methods)],
    )
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    print(port, flush=True)
    sys.stdin.read()


@contextlib.contextmanager
def _channel(nbytes: int) -> Iterator[Any]:
    command = [sys.executable, "-m", __name__, str(nbytes)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server:
        assert server.stdout
        try:
            with grpc.insecure_channel(f"127.0.0.1:{int(server.stdout.readline())}") as channel:
                yield channel
        finally:
            server.kill()


def trip_seconds(repeats: int) -> float:
    with _channel(0) as channel:
        requests: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        replies = channel.stream_stream("/Bare/Echo")(iter(requests.get, None))

        def trip() -> None:
            requests.put(bytes(64))
            next(replies)

        result = median_seconds(trip, repeats)
        requests.put(None)
        return result


def transfer_seconds(nbytes: int) -> dict[str, float]:
    source = np.ones(nbytes, np.uint8)
    with _channel(nbytes) as channel:
        put, get = channel.stream_unary("/Bare/Put"), channel.unary_stream("/Bare/Get")
        return {
            "put": median_seconds(lambda: put(_send(source))),
            "get": median_seconds(lambda: _receive(get(b""), nbytes)),
        }


if __name__ == "__main__":
    _serve(int(sys.argv[1]))
