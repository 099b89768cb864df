"""Between this process and all of a mesh's workers at once."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from farhand._remote import moves
from farhand._remote.handles import RemoteHandle
from farhand._sharding.handles import MeshHandle
from farhand._sharding.layouts import Box
from farhand._sharding.movement import waves
from farhand_core.dtypes import Array
from farhand_core.errors import OutOfMemoryError
from farhand_core.memory.sizes import format_size
from farhand_core.transfer.wire import INLINE_BYTES


def upload(array: Array, target: MeshHandle) -> None:
    """Fills each copy of each tile, and returns once the caller may change `array`."""
    tiles = enumerate(target.layout.tiles)
    jobs = [
        (w, (_part(array, box), target.tile(n, w))) for n, (box, owners) in tiles for w in owners
    ]
    for wave in waves(jobs):
        for wait in [moves.start_upload(*job) for job in wave]:
            wait()


def download(handles: Sequence[MeshHandle]) -> Callable[[], list[Array]]:
    """Starts reading one copy of each tile. Returns a function that waits for the whole arrays."""
    arrays = list(map(_room_for, handles))
    small: dict[int, list[tuple[Array, RemoteHandle]]] = {}
    large = []
    for handle, array in zip(handles, arrays, strict=True):
        for number, (box, (worker, *_)) in enumerate(handle.layout.tiles):
            job = _part(array, box), handle.tile(number, worker)
            if job[0].nbytes <= INLINE_BYTES:
                small.setdefault(worker, []).append(job)
            else:
                large.append((worker, job))
    asked = [
        (jobs, moves.download(jobs[0][1].device._link, [tile for _, tile in jobs]))
        for jobs in small.values()
    ]
    rest = waves(large)
    reading = [_start_read(*job) for job in next(rest, ())]

    def wait() -> list[Array]:
        for jobs, answer in asked:
            for (part, _), values in zip(jobs, answer(), strict=True):
                part[...] = values
        while reading:
            while reading:
                reading.pop(0)()
            reading.extend([_start_read(*job) for job in next(rest, ())])
        return arrays

    return wait


def _start_read(part: Array, tile: RemoteHandle) -> Callable[[], object]:
    if part.flags.c_contiguous:
        return moves.start_read(part, tile)
    wait = moves.download(tile.device._link, [tile])
    return lambda: np.copyto(part, wait()[0])


def _part(array: Array, box: Box) -> Array:
    key: Any = (*(slice(*span) for span in box), ...)
    part: Array = array[key]
    return part


def _room_for(handle: MeshHandle) -> Array:
    try:
        return np.empty(handle.shape, handle.dtype)
    except MemoryError:
        raise OutOfMemoryError(
            f"this process has no room for {format_size(handle.spec.nbytes)} from {handle.device}"
        ) from None
