"""The systems that are measured: Farhand, its peers, and what NumPy and grpcio alone can do.

Each has a module with one subclass of `System`, used as its own documentation advises. Nothing is
imported from them here, since a system's import is part of its start.
"""

from __future__ import annotations

import dataclasses
import pkgutil
from collections.abc import Set
from typing import Any

from benchmarks.arrays import IN_PLACE, LARGE, name_of

_START = {"start", "idle"}
_OPS = {"chain", "trip", "traced"}
_MOVES = {"put", "get", "across"}
_REDUCTIONS = {"reduce", "reduce-small"}
_KERNELS = {"sum", "elementwise", "matmul", "unfused"}
_ALL_BUT_TAPE = _START | _OPS | _MOVES | _REDUCTIONS
_ARRAYS = set(map(name_of, [*LARGE, "small"]))
_ALL_ARRAYS = _ARRAYS | set(map(name_of, IN_PLACE))


@dataclasses.dataclass(frozen=True)
class Peer:
    title: str
    package: str  # whose version is recorded
    system: str  # "module:class", in this package unless it starts with "arrays."
    works: Set[str]
    relayed: bool = False  # whether its client can be made to dial a relay
    needs_isolation: bool = True

    def load(self) -> Any:
        package = "benchmarks" if self.system.startswith("arrays.") else __name__
        return pkgutil.resolve_name(f"{package}.{self.system}")


# They take turns in this order, which keeps Farhand next to its closest references.
PEERS = {
    "numpy": Peer(
        "Local NumPy", "numpy", "local:LocalNumPy", _KERNELS | {"traced"}, needs_isolation=False
    ),
    "grpcio": Peer(
        "Bare grpcio", "grpcio", "bare_grpc:BareGrpc", {"trip", "put", "get"}, needs_isolation=False
    ),
    "farhand": Peer(
        "Farhand",
        "farhand",
        "farhand:Farhand",
        _ALL_BUT_TAPE | _KERNELS | {"step", "fused", "get-writable"},
        relayed=True,
        needs_isolation=False,
    ),
    "tensorflow": Peer(
        "TensorFlow",
        "tensorflow-cpu",
        "tensorflow:TensorFlow",
        _ALL_BUT_TAPE | _KERNELS | {"step", "fused"},
        relayed=True,
    ),
    "gloo": Peer("gloo", "torch", "gloo:Gloo", _REDUCTIONS),
    "dask": Peer("Dask", "distributed", "dask:Dask", _ALL_BUT_TAPE, relayed=True),
    "torch": Peer("torch RPC", "torch", "torch_rpc:TorchRpc", _START | _OPS | _MOVES | {"step"}),
    "ray": Peer("Ray", "ray", "ray:Ray", _ALL_BUT_TAPE | {"get-writable"}, relayed=True),
    "local": Peer(
        "NumPy", "numpy", "arrays.system:LocalArrays", _ALL_ARRAYS, needs_isolation=False
    ),
    "worker": Peer(
        "One worker", "farhand", "arrays.farhand:OneWorker", _ALL_ARRAYS, needs_isolation=False
    ),
    "mesh": Peer(
        "Mesh of two", "farhand", "arrays.farhand:TwoWorkers", _ARRAYS, needs_isolation=False
    ),
    "dask-array": Peer("Dask", "distributed", "arrays.dask:DaskArrays", _ARRAYS),
    "dtensor": Peer("DTensor", "torch", "arrays.dtensor:DTensor", _ARRAYS),
    "jax": Peer("JAX, eager", "jax", "arrays.jax:Jax", _ARRAYS),
}
