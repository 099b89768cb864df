"""A client's reads. One of finished values goes ahead of the work that was queued before it."""

from __future__ import annotations

import itertools
import operator
import threading
from collections.abc import Callable, Sequence
from typing import Any

from numpy import ndarray

from farhand_core.errors import LimitExceededError
from farhand_core.limits import MAX_MESSAGE_BYTES
from farhand_core.net import traffic
from farhand_core.transfer import wire
from farhand_protos.v1 import worker_pb2 as pb
from farhand_server.execution.arrivals import Arrivals
from farhand_server.hardware.devices import Device
from farhand_server.transfer.rendezvous import Rendezvous, exportable
from farhand_server.values import Failed, unwrap

_LOOKED_AT = 64  # of the waiting reads, before each large op
_NBYTES = operator.attrgetter("nbytes")


class Reads:
    """A value never changes under its id, so it reads the same at any time.

    A read is tried as it arrives, again before each large op and after each prefetch, and at last
    in its turn.

    Args:
        finished: Gives the array of an id, or `None` if it is not yet sure to have one.
    """

    def __init__(
        self,
        finished: Callable[[int], Any],
        arrivals: Arrivals,
        exports: Rendezvous,
        cpu: Device,
        send: Callable[[pb.Reply], None],
    ) -> None:
        self._finished = finished
        self._arrivals = arrivals
        self._exports = exports
        self._cpu = cpu
        self._send = send
        self._waiting: dict[int, pb.Fetch | pb.Export] = {}  # by request, or by id
        self._lock = threading.Lock()  # so that only one thread answers each

    def expect(self, key: int, read: pb.Fetch | pb.Export, *, is_busy: bool) -> None:
        """An idle executor is about to get there, and then needs one reply less."""
        with self._lock:
            self._waiting[key] = read
        if is_busy:
            self._hurry(key, read)

    def hurry(self) -> None:
        """Any thread may call this."""
        with self._lock:
            waiting = list(itertools.islice(self._waiting.items(), _LOOKED_AT))
        for key, read in waiting:
            self._hurry(key, read)

    def skip(self, key: int) -> bool:
        """Tells whether the read was still to be answered."""
        with self._lock:
            return self._waiting.pop(key, None) is not None

    def fetch(self, fetch: pb.Fetch, reply: pb.Reply) -> None:
        if self.skip(fetch.request):
            self._answer(fetch, list(map(self._arrivals.value, fetch.ids[:])), reply)

    def export(self, export: pb.Export) -> None:
        self.skip(export.id)
        value = self._arrivals.value(export.source)
        self._exports.offer(export.id, exportable(value, self._cpu))

    def _hurry(self, key: int, read: pb.Fetch | pb.Export) -> None:
        arrays = []
        for id in read.ids[:] if isinstance(read, pb.Fetch) else [read.source]:
            if type(array := self._finished(id)) is not ndarray:
                return
            arrays.append(array)
        if isinstance(read, pb.Export):
            with self._lock:  # or it could be offered after its turn and its release
                if self._waiting.pop(key, None) is not None:
                    self._exports.offer(read.id, arrays[0])
            return
        # Making room for what is spilled may take long.
        is_ready = read.describe_only or all(map(self._cpu.memory.is_present, arrays))
        if is_ready and self.skip(key):
            self._answer(read, arrays, reply := pb.Reply())
            self._send(reply)

    def _answer(self, fetch: pb.Fetch, values: Sequence[Any], reply: pb.Reply) -> None:
        result = reply.results.add(request=fetch.request)
        try:
            arrays = list(map(unwrap, values))
            if fetch.describe_only:
                result.tensors.extend(map(wire.encode_spec, arrays))
            elif sum(map(_NBYTES, arrays)) > MAX_MESSAGE_BYTES // 2:
                raise LimitExceededError("the tensors are too large for a reply; export them")
            else:
                for array in arrays:
                    if self._cpu.memory.spilled:
                        self._cpu.memory.load(array)
                    wire.encode_array(array, result.tensors.add)
                    traffic.to_clients += array.nbytes
        except Exception as error:
            result.failure.CopyFrom(Failed.because(error).failure)
