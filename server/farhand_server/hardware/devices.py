"""A worker's devices: its CPU, and each card that CuPy can use."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from farhand_core.dtypes import Array
from farhand_core.memory.recycling import RECYCLER, Kind, zero_pages
from farhand_core.names import DeviceName, TaskName
from farhand_core.ops.base.registry import Namespace
from farhand_core.specs import TensorSpec
from farhand_server.hardware import cards
from farhand_server.hardware.disk import Disk
from farhand_server.hardware.memory import Memory
from farhand_server.hardware.rations import RationedMemory

_RECYCLED_BYTES = 4 << 20  # below which the C library keeps freed memory itself


class Device:
    """The host's CPU. Kernels get `xp` as their array module."""

    def __init__(self, name: DeviceName, memory: Memory, xp: Namespace = np) -> None:
        self.name = name
        self.memory = memory
        self.xp = xp

    def activate(self) -> None:
        """Makes this the device on which the calling thread's kernels run."""

    def allocate(self, spec: TensorSpec, owner: object) -> Array:
        """Returns an array for a transfer to fill. `owner` stands for the session.

        It holds zeros, or old bytes of the same `owner`'s, and stays in memory until
        `Memory.filled` is told of it.
        """
        recycler, kind = self.memory.recycler, Kind(spec.nbytes, owner)
        buffer = recycler.take(kind)  # first, or making room might free it
        with self.memory.reserved(spec.nbytes):
            if spec.nbytes >= _RECYCLED_BYTES and self.xp is np:
                array = recycler.lend(
                    kind, buffer or zero_pages(spec.nbytes), spec.shape, spec.dtype
                )
            else:
                array = self.xp.zeros(spec.shape, spec.dtype)
        return self.memory.filling(self.memory.track(array))

    def copy_in(self, array: Any) -> Array:
        """Returns a copy on this device of an array on another."""
        with self.memory.reserved(array.nbytes, [array]):
            copy = self._copy(array)
        return self.memory.track(copy)

    def _copy(self, array: Any) -> Any:
        return array.copy() if isinstance(array, np.ndarray) else array.get()


class Card(Device):
    def activate(self) -> None:
        import cupyx

        self.xp.cuda.Device(self.name.index).use()
        cupyx.seterr(linalg="raise")  # or a singular matrix would silently give garbage

    def _copy(self, array: Any) -> Any:
        return self.xp.array(array, order="C")  # only contiguous memory passes between cards


def discover(
    task: TaskName, memory_limit: int, disk: Disk | None = None, ration: int | None = None
) -> list[Device]:
    """Returns the CPU, which spills to `disk` if there is one, and then the cards."""
    make: Callable[..., Memory] = functools.partial(RationedMemory, ration) if ration else Memory
    found = [Device(task.device(), make(memory_limit, disk=disk))]
    found[0].memory.recycler = RECYCLER
    for index, (xp, limit) in enumerate(cards.discover()):
        memory = make(limit, "use more cards, or raise CUPY_GPU_MEMORY_LIMIT if it is set")
        found.append(Card(task.device("GPU", index), memory, xp))
    return found
