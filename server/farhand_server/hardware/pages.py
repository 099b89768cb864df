"""A range of this process's memory, and the system calls that change what is behind it."""

from __future__ import annotations

import ctypes
import errno
import mmap
import os
import sys
from typing import NamedTuple

_MAP_FIXED = 0x10
_POPULATE_READ = 22  # Linux 5.14
_HUGE_ABOVE = 4 << 20  # as NumPy has it
_FAILED = ctypes.c_void_p(-1).value

_libc = ctypes.CDLL(None, use_errno=True)
_libc.madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
_libc.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64)
_libc.mmap.restype = ctypes.c_void_p


class Pages(NamedTuple):
    """Whole pages. Whoever uses them must keep alive the array that they are part of."""

    address: int
    nbytes: int

    @classmethod
    def within(cls, address: int, nbytes: int) -> Pages:
        skipped = -address % mmap.PAGESIZE
        return cls(address + skipped, (nbytes - skipped) // mmap.PAGESIZE * mmap.PAGESIZE)

    def part(self, offset: int, nbytes: int) -> Pages:
        return Pages(self.address + offset, min(nbytes, self.nbytes - offset))

    def data(self) -> memoryview:
        return memoryview(_AnyBytes.from_address(self.address))[: self.nbytes]

    def map_file(self, descriptor: int) -> None:
        """Puts a file's bytes here, at one stroke for any reader. Writes won't reach the file."""
        self._map(0, descriptor)

    def map_zeros(self) -> None:
        """Makes this ordinary memory again, and lets go of the file."""
        self._map(mmap.MAP_ANONYMOUS, -1)
        if self.nbytes >= _HUGE_ABOVE and sys.platform == "linux":
            _libc.madvise(*self, mmap.MADV_HUGEPAGE)

    def read_ahead(self) -> None:
        _libc.madvise(*self, mmap.MADV_WILLNEED)

    def read_in(self) -> bool:
        """Tells whether the file could be read. To find that out by touching it is fatal."""
        return (
            sys.platform != "linux"
            or _libc.madvise(*self, _POPULATE_READ) == 0
            or ctypes.get_errno() == errno.EINVAL
        )

    def release(self) -> None:
        """Gives back the memory of a mapped file, and with it whatever has been written here."""
        _libc.madvise(*self, mmap.MADV_DONTNEED)

    def _map(self, flags: int, descriptor: int) -> None:
        access = mmap.PROT_READ | mmap.PROT_WRITE
        if (
            _libc.mmap(*self, access, flags | mmap.MAP_PRIVATE | _MAP_FIXED, descriptor, 0)
            == _FAILED
        ):
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


_AnyBytes = ctypes.c_ubyte * (1 << 47)  # ctypes would keep a new type for every length
