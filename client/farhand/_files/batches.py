"""Loading chosen rows, as an op like any other: nobody waits for it, and a worker reads ahead."""

from __future__ import annotations

import weakref
from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np

from farhand._array.creation import asarray
from farhand._base.conversion import to_array
from farhand._files import jobs, sources
from farhand._remote.device import RemoteDevice
from farhand._runtime import composites
from farhand._runtime.device import Device, Operand
from farhand._runtime.examples import check_readable
from farhand._tensor.tensor import Tensor
from farhand_core.errors import InvalidArgumentError, InvalidTypeError, OutOfRangeError
from farhand_core.memory.caches import ENTRY_BYTES, Cache
from farhand_core.ops.base.registry import Attrs
from farhand_core.ops.files import LOAD_ROWS
from farhand_core.specs import TensorSpec
from farhand_core.transfer import wire
from farhand_protos.v1 import worker_pb2 as pb

_Keys: TypeAlias = tuple[str, ...] | None

_MAX_PREFETCHED_ROWS = 1 << 16  # since their numbers travel in a command

# Asking a worker what is in a file means waiting for its queue, so that is done once.
_headers: Cache[tuple[weakref.ref[Device], Mapping[str, TensorSpec]]] = Cache()


def remembered(path: str, keys: _Keys, host: Device) -> Mapping[str, TensorSpec] | None:
    asked, specs = _headers.get((path, keys, id(host))) or (None, None)
    return specs if asked and asked() is host else None


def remember(path: str, keys: _Keys, host: Device, specs: Mapping[str, TensorSpec]) -> None:
    if host._is_remote:
        entry = weakref.ref(host), specs
        _headers.add((path, keys, id(host)), entry, ENTRY_BYTES * (1 + len(specs)))


def forget(path: str) -> None:
    _headers.discard_where(lambda key: key[0] == path)


def as_numbers(rows: Any) -> Any:
    numbers = rows if isinstance(rows, Tensor) else np.asarray(rows)
    if not isinstance(rows, Tensor) and numbers.shape == (0,):
        return numbers.astype(np.int64)
    if numbers.dtype.kind not in "iu" or not numbers.ndim:
        given = f"an array of {numbers.dtype}" if numbers.ndim else f"a {type(rows).__name__}"
        raise InvalidTypeError(f"load: rows is a slice or an array of integers, not {given}")
    if numbers.ndim != 1:
        raise InvalidArgumentError(f"load: rows has one axis, not the shape {numbers.shape}")
    if not isinstance(numbers, Tensor):
        return to_array(numbers)
    check_readable(numbers.handle)
    return numbers


def load_rows(path: str, key: str, stored: TensorSpec, numbers: Any, target: Device) -> Tensor:
    """Has each worker of `target` read its own part of `stored[numbers]`."""
    if not stored.ndim:
        raise OutOfRangeError(f"load: {key or path!r} is a scalar, which has no rows")
    row = stored.shape[1:]
    box = tuple([(0, size) for size in row])
    attrs = {"path": path, "key": key, "row": row, "dtype": stored.dtype, "box": box}

    def started(device: Device) -> Tensor:
        operands: list[Operand] = [asarray(numbers, device=device).handle]
        if (host := device._hosts()[0]) is device:
            made = jobs.start(LOAD_ROWS, device, operands, attrs)
        else:
            made = device._execute(LOAD_ROWS, operands, attrs, False)
        for reader in device._hosts():
            sources.note([path], reader)
        if isinstance(host, RemoteDevice):  # it may fail because the file has changed
            host._link.failures.watch(made.id, lambda _: forget(path))
        if not isinstance(numbers, Tensor) and 0 < len(numbers) <= _MAX_PREFETCHED_ROWS:
            for ((start, stop), *lane), tile in dict(reversed(made._tiles())).items():
                _prefetch(tile, numbers[start:stop], attrs | {"box": tuple(lane)})
        return Tensor(made)

    rows: Tensor = composites.join(target, map(started, composites.leaves(target)))
    return rows._as_array()


def _prefetch(made: Any, numbers: Any, attrs: Attrs) -> None:
    """Tells the first owner of a tile what its queued load will read."""
    device = made.device
    if isinstance(device, RemoteDevice) and device is device._cpu:
        encoded = {name: wire.encode_attribute(value) for name, value in attrs.items()}
        prefetch = pb.Prefetch(id=made.id, attrs=encoded, numbers=wire.encode_array(numbers))
        device._link.submit(pb.Command(prefetch=prefetch), urgent=True, nbytes=prefetch.ByteSize())
