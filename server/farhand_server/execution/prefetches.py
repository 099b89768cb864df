"""Rows that are read from files while the ops that ask for them are still in the queue."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from farhand_core.dtypes import Array
from farhand_core.ops.base.registry import OPS, Effects
from farhand_core.ops.files import LOAD_ROWS
from farhand_core.specs import TensorSpec
from farhand_core.transfer import wire
from farhand_protos.v1 import worker_pb2 as pb
from farhand_server.hardware.buffers import Account
from farhand_server.hardware.memory import Memory, charge_to

_SHARE_OF_MEMORY = 1 / 16
_MAX_READS = 256


class Prefetches:
    """One thread reads them, in order. If it fails or lacks room, the op reads in its turn.

    It does so too while a user's own code is in the queue, since that may write the file.

    Attributes:
        finished_batch: The number of the latest batch that has run.
    """

    def __init__(self, memory: Memory, account: Account, on_finish: Callable[[], None]) -> None:
        self._on_finish = on_finish
        self._memory = memory
        self._reader = ThreadPoolExecutor(1, "farhand-prefetch", charge_to, (account,))
        self._lock = threading.Lock()
        self._reads: dict[int, Future[Array | None]] = {}  # by the id of the op's result
        self._latest = 0  # the highest id that has had its turn
        self._is_closed = False
        self._foreign: set[int] = set()  # the templates that run such code
        self._fence = self.finished_batch = 0

    def expect(self, batch: pb.Batch, commands: Iterable[pb.Command]) -> None:
        """Hears of a batch as it arrives. A number that only looks like an id does no harm."""
        for command in commands:
            if command.HasField("define") and _is_foreign(command.define):
                self._foreign.add(command.define.id)
        if self._foreign and not self._foreign.isdisjoint(batch.code):
            self._fence = batch.number

    def begin(self, prefetch: pb.Prefetch) -> None:
        with self._lock:
            is_due = prefetch.id % wire.KIN > self._latest and prefetch.id not in self._reads
            is_due &= self._fence <= self.finished_batch
            if is_due and len(self._reads) < _MAX_READS and not self._is_closed:
                self._reads[prefetch.id] = self._reader.submit(self._read, prefetch)
                self._reader.submit(self._on_finish)

    def finished(self, id: int) -> Array | None:
        """Returns the rows that an op is going to give, if they are here."""
        with self._lock:
            read = self._reads.get(id)
            return _rows(read) if read and read.done() else None

    def take(self, id: int) -> Array | None:
        """Returns an op's rows in its turn, and waits for them if they are being read."""
        with self._lock:
            self._latest = max(self._latest, id % wire.KIN)
            read = self._reads.pop(id, None)
        return None if read is None or read.cancel() else _rows(read)

    def drop(self, id: int) -> None:
        with self._lock:
            if read := self._reads.pop(id, None):
                read.cancel()

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            self._reads.clear()
        self._reader.shutdown(wait=False, cancel_futures=True)

    def _read(self, prefetch: pb.Prefetch) -> Array | None:
        numbers = wire.decode_array(prefetch.numbers)
        attrs = {name: wire.decode_attribute(value) for name, value in prefetch.attrs.items()}
        spec = LOAD_ROWS.result_specs([TensorSpec(numbers.shape, numbers.dtype)], attrs)
        assert isinstance(spec, TensorSpec)
        held = sum(x.nbytes for x in map(self.finished, list(self._reads)) if x is not None)
        memory = self._memory
        free = memory.limit - memory.used
        if held + spec.nbytes > min(free, memory.ration or free) * _SHARE_OF_MEMORY:
            return None
        return memory.track(LOAD_ROWS.kernel(np, numbers, **attrs))


def _is_foreign(define: pb.Define) -> bool:
    """A function is not decoded yet, but its bytes spell the name of each of its ops."""
    if not (graph := define.function):
        return define.op in OPS and Effects.CUSTOM in OPS[define.op].effects
    return any(Effects.CUSTOM in op.effects and name.encode() in graph for name, op in OPS.items())


def _rows(read: Future[Array | None]) -> Array | None:
    return None if read.exception() else read.result()
