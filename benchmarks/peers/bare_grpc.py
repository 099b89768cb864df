"""What grpcio itself can do: streams of raw bytes, with no protobuf, checks or bookkeeping."""

from __future__ import annotations

import concurrent.futures
import functools
import os
import queue
import subprocess
import sys
from collections.abc import Callable, Iterator
from typing import Any

import grpc
import numpy as np

from benchmarks.peers.system import System

_CHUNK = 1 << 20
_PEMS = "BARE_GRPC_KEY", "BARE_GRPC_CERT"


class BareGrpc(System):
    """Its server holds one array at a time, and a handle is that array's size."""

    def start(self) -> None:
        self._channel = self.cleanup.enter_context(grpc.insecure_channel(self._launch()))

    def _launch(self, *pems: str) -> str:
        """Starts the server, and returns its address."""
        environment = os.environ | dict(zip(_PEMS, pems, strict=False))
        server = self.launch("-m", __name__, stdout=subprocess.PIPE, env=environment)
        assert server.stdout
        return f"127.0.0.1:{int(server.stdout.readline())}"

    def adder(self, x: Any) -> Callable[[int], Any]:
        """Adds nothing: the server echoes a sum that the client has ready."""
        requests: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        replies = self._channel.stream_stream("/Bare/echo")(iter(requests.get, None))
        self.cleanup.callback(requests.put, None)
        total = functools.cache(lambda length: ((length + 1) * x).tobytes())

        def run(length: int) -> Any:
            requests.put(total(length))
            return np.frombuffer(next(replies), np.float32)

        return run

    def full(self, size: int, fill: float) -> int:
        self._channel.unary_unary("/Bare/full")(b"%d %d" % (size, fill))
        return size

    def put(self, array: Any) -> int:
        self._channel.stream_unary("/Bare/put")(_send(array), metadata=[("size", str(array.size))])
        return array.size

    def get(self, handle: int) -> Any:
        return _receive(self._channel.unary_stream("/Bare/get")(b""), handle)

    def last(self, handle: int) -> float:
        return float(self._channel.unary_unary("/Bare/last")(b""))


class BareGrpcWithTLS(BareGrpc):
    def start(self) -> None:
        from farhand_core.net import auth, certificates

        authority, cert, key = certificates.identity(auth.new_token())
        channel = grpc.secure_channel(
            self._launch(key, cert),
            grpc.ssl_channel_credentials(authority.encode()),
            [("grpc.ssl_target_name_override", certificates.SERVER_NAME)],
        )
        self._channel = self.cleanup.enter_context(channel)


def _send(array: Any) -> Iterator[bytes]:
    data = array.data.cast("B")
    return (bytes(data[start : start + _CHUNK]) for start in range(0, len(data), _CHUNK))


def _receive(chunks: Iterator[bytes], size: int) -> Any:
    array = np.empty(size, np.float32)
    data, offset = array.data.cast("B"), 0
    for chunk in chunks:
        data[offset : offset + len(chunk)] = chunk
        offset += len(chunk)
    return array


def _serve() -> None:
    held = []

    def hold(array: Any) -> bytes:
        held[:] = [array]
        return b""

    def put(chunks: Iterator[bytes], context: Any) -> bytes:
        return hold(_receive(chunks, int(dict(context.invocation_metadata())["size"])))

    unary = grpc.unary_unary_rpc_method_handler
    methods: dict[str, Any] = {
        "echo": grpc.stream_stream_rpc_method_handler(lambda requests, _: requests),
        "full": unary(lambda words, _: hold(np.full(*map(int, words.split()), np.float32))),
        "put": grpc.stream_unary_rpc_method_handler(put),
        "get": grpc.unary_stream_rpc_method_handler(lambda *_: _send(held[0])),
        "last": unary(lambda *_: b"%f" % held.pop()[-1]),
    }
    server = grpc.server(
        concurrent.futures.ThreadPoolExecutor(4),
        handlers=[grpc.method_handlers_generic_handler("Bare", methods)],
    )
    key, cert = (os.environ.get(name, "").encode() for name in _PEMS)
    if key:
        port = server.add_secure_port("127.0.0.1:0", grpc.ssl_server_credentials([(key, cert)]))
    else:
        port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    print(port, flush=True)
    sys.stdin.read()


if __name__ == "__main__":
    _serve()
