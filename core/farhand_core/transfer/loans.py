"""Copying an array straight out of the process that offers it, on the same Linux machine.

A socket copies each byte twice, and `process_vm_readv` once. The borrower picks a random seal,
which the lender keeps in its memory for exactly as long as it holds the array. Finding the seal
before a read shows that the process is the lender, and finding it afterwards that the bytes are
the array's. The system allows this only to processes that could debug the lender.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

from farhand_core.dtypes import Array
from farhand_protos.v1 import worker_pb2 as pb

IS_SUPPORTED = sys.platform == "linux"
SEAL_BYTES = 16

_MIN_RUN_BYTES = 2 << 10  # shorter rows cost more to look up than to copy twice
_MAX_RUNS = 1023  # with the seal, as many as one call takes

if IS_SUPPORTED:
    _read_from = ctypes.CDLL(None, use_errno=True).process_vm_readv
    _SPANS = ctypes.c_void_p, ctypes.c_ulong
    _read_from.argtypes = [ctypes.c_int, *_SPANS, *_SPANS, ctypes.c_ulong]
    _read_from.restype = ctypes.c_ssize_t


@contextlib.contextmanager
def lend(array: Array, seal: bytes) -> Iterator[pb.Loan | None]:
    """Yields where the array's bytes are, unless they are too scattered."""
    if (runs := _runs(array)) is None:
        yield None
        return
    kept = np.frombuffer(seal, np.uint8).copy()
    try:
        yield pb.Loan(
            pid=os.getpid(), seal=_address(kept), address=_address(array), run=runs[0], step=runs[1]
        )
    finally:
        kept[...] = ~kept


def is_open(loan: pb.Loan, seal: bytes) -> bool:
    """Tells whether this process can read the lender's memory."""
    return loan.pid != os.getpid() and loan.run > 0 and _read(loan, seal, [], memoryview(b""))


def read(loan: pb.Loan, seal: bytes, offset: int, target: memoryview) -> None:
    """Fills `target` with the array's bytes from `offset` on. Raises if the loan has ended."""
    address, run, step = loan.address, loan.run, loan.step
    while target:
        first, skipped = divmod(offset, run)
        nbytes = min(len(target), _MAX_RUNS * run - skipped)
        count = (skipped + nbytes - 1) // run + 1
        spans = np.full((count, 2), run, np.intp)
        spans[:, 0] = address + np.arange(first, first + count) * step
        spans[0] += skipped, -skipped
        spans[-1, 1] -= count * run - skipped - nbytes
        if not _read(loan, seal, spans, target[:nbytes]):
            raise ConnectionAbortedError("the lender has let go of the tensor")
        offset, target = offset + nbytes, target[nbytes:]


def _read(loan: pb.Loan, seal: bytes, spans: Any, target: memoryview) -> bool:
    """Reads `spans` into `target`, and then the seal, in one call."""
    found = np.empty(len(seal), np.uint8)
    here = np.array([[_address(np.asarray(target)), len(target)], [_address(found), len(seal)]])
    there = np.empty((len(spans) + 1, 2), np.intp)
    there[:-1], there[-1] = np.reshape(spans, (-1, 2)), (loan.seal, len(seal))
    count = _read_from(loan.pid, _address(here), 2, _address(there), len(there), 0)
    return bool(count == len(target) + len(seal) and found.tobytes() == seal)


def _runs(array: Array) -> tuple[int, int] | None:
    """Returns the length of the array's runs of bytes and the step between them, if it is even."""
    if not array.dtype.isnative:
        return None
    axes = [(size, step) for size, step in zip(array.shape, array.strides, strict=True) if size > 1]
    run = array.itemsize
    while axes and axes[-1][1] == run:
        run *= axes.pop()[0]
    if not axes:
        return run, run
    step = reach = axes[-1][1]
    while axes and axes[-1][1] == reach:
        reach *= axes.pop()[0]
    return None if axes or run < _MIN_RUN_BYTES else (run, step)


def _address(array: Array) -> int:
    address: int = array.ctypes.data
    return address
