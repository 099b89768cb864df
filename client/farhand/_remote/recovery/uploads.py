"""This process's own copy of a large upload, which it keeps until the next cut."""

from __future__ import annotations

import mmap
import tempfile

import numpy as np

from farhand._remote.recovery.log import Upload
from farhand_core.dtypes import Array
from farhand_core.transfer import chunks

_IN_MEMORY_BYTES = 16 << 20


class Kept(Upload):
    """The bytes that the tensor `id` is to have. They are there once `fill` has returned."""

    def __init__(self, id: int, nbytes: int) -> None:
        self.id = id
        self.array: Array = np.empty(0, np.uint8)
        if nbytes <= _IN_MEMORY_BYTES:
            self.nbytes = nbytes
        else:
            self.spooled = nbytes

    def fill(self, array: Array) -> None:
        try:
            self.array = _spooled(array) if self.spooled else array.copy()
        except OSError:  # the disk is full
            self.array = array.copy()


def _spooled(array: Array) -> Array:
    """Returns the bytes in a file with no name. The system keeps them in memory while it can."""
    with tempfile.TemporaryFile(prefix="farhand-upload-") as file:
        file.writelines(chunks.views(array, 0, array.nbytes))
        file.flush()
        return np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)
