"""Getting tensors to a worker's CPU, back from it, and from one worker's to another's."""

from __future__ import annotations

import functools
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from farhand._base import background
from farhand._base.call_sites import call_site
from farhand._remote import exchange
from farhand._remote.handles import Claim, RemoteHandle
from farhand._remote.ids import new_id
from farhand._remote.link import Link
from farhand_core.dtypes import Array
from farhand_core.errors import CancelledError, OutOfMemoryError, WorkerLostError, to_proto
from farhand_core.memory.sizes import format_size
from farhand_core.net.transport import RETRY_PAUSE
from farhand_core.transfer import wire
from farhand_core.transfer.transfers import Transfer
from farhand_protos.v1 import worker_pb2 as pb

_REPLY_BYTES = 4 << 20
_TENSOR_OVERHEAD = 64
_ABANDONED = pb.Failure(error=to_proto(CancelledError("the transfer was abandoned")))


def upload(array: Array, target: RemoteHandle) -> None:
    """Returns once `array` is copied: into the batch if it is small, or else to the worker."""
    link = target.device._link
    if array.nbytes <= wire.INLINE_BYTES:
        tensor = wire.encode_array(array.astype(target.dtype, copy=False))
        put = pb.Put(id=target.id, tensor=tensor, site=call_site(0))
        link.submit(pb.Command(put=put), nbytes=array.nbytes + _TENSOR_OVERHEAD)
        link.attend()
    else:
        allocate = pb.Allocate(
            id=target.id, tensor=wire.encode_spec(target.spec), site=call_site(0)
        )
        link.submit(pb.Command(allocate=allocate), urgent=True)
        _Bulk(link, target.id, array, Transfer.write).wait()


def download(link: Link, handles: Sequence[RemoteHandle]) -> Callable[[], list[Array]]:
    """Asks for the values. Returns a function that waits for them."""
    if len(handles) == 1:
        return _download_group(link, handles)
    waits = [_download_group(link, group) for group in _groups(handles)]
    return lambda: [array for wait in waits for array in wait()]


def describe(link: Link, handles: Sequence[RemoteHandle]) -> Sequence[pb.TensorData]:
    """Waits for the values to be computed, and returns their shapes and dtypes."""
    return _ask(link, handles, describe_only=True)()


def copy(source: RemoteHandle, target: RemoteHandle) -> None:
    """Has the source's worker send it to the target's."""
    sender, receiver = source.device._link, target.device._link
    if sender.failure is not None:
        receiver.submit(pb.Command(fail=pb.Fail(id=target.id, failure=sender.cause())))
        receiver.attend()
        return
    exchange.introduce(sender, receiver)
    site = call_site(0)
    send = exchange.SEND, site, source.id, receiver.number, target.id
    receive = exchange.RECEIVE, site, sender.number, target.id
    exchange.submit((sender, receiver), (send, receive))


def _groups(handles: Sequence[RemoteHandle]) -> Iterator[list[RemoteHandle]]:
    """Splits `handles` into large ones, each alone, and runs of small ones that fit a reply."""
    group: list[RemoteHandle] = []
    room = 0
    for handle in handles:
        nbytes = handle.spec.nbytes
        cost = nbytes + _TENSOR_OVERHEAD if nbytes <= wire.INLINE_BYTES else _REPLY_BYTES
        if cost > room:
            if group:
                yield group
            group, room = [], _REPLY_BYTES
        group.append(handle)
        room -= cost
    if group:
        yield group


def _ask(
    link: Link, handles: Sequence[RemoteHandle], *, describe_only: bool = False
) -> Callable[[], Sequence[pb.TensorData]]:
    request = new_id()
    # Given as a dict, the inner message is made in place and not copied.
    fetch: Any = {
        "request": request,
        "ids": [h.id for h in handles],
        "describe_only": describe_only,
    }
    answer = link.request(request, pb.Command(fetch=fetch))

    def wait() -> Sequence[pb.TensorData]:
        result = answer()
        if result is None:
            raise link.error()
        if result.HasField("failure"):
            raise link.failures.read(result.failure)
        return result.tensors[:]

    return wait


def _download_group(link: Link, handles: Sequence[RemoteHandle]) -> Callable[[], list[Array]]:
    if handles[0].spec.nbytes > wire.INLINE_BYTES:
        return _read(link, handles[0])
    tensors = _ask(link, handles)
    return lambda: list(map(wire.decode_array, tensors()))


def _read(link: Link, handle: RemoteHandle) -> Callable[[], list[Array]]:
    try:
        array = np.empty(handle.shape, handle.dtype)
    except MemoryError:
        handle.wait()  # most likely the worker had no room either, and its error names the op
        raise OutOfMemoryError(
            f"this process has no room for {format_size(handle.spec.nbytes)} from {handle.device}"
        ) from None
    export = _export(link, handle)
    bulk = _Bulk(link, export.id, array, Transfer.read, pin=export)
    return lambda: [bulk.wait()]


def _export(link: Link, handle: RemoteHandle) -> Claim:
    export = Claim(link)
    link.submit(pb.Command(export=pb.Export(id=export.id, source=handle.id)), urgent=True)
    return export


def _ticket(link: Link, id: int) -> pb.Transfer:
    return pb.Transfer(incarnation=link.info.incarnation, session=link.session, id=id)


class _Bulk:
    """A transfer between this process and a worker. Dropping it unfinished abandons it."""

    def __init__(
        self,
        link: Link,
        id: int,
        array: Array,
        direction: Callable[[Transfer], pb.Failure | None],
        pin: object = None,
    ) -> None:
        self._link = link
        self._array = array
        self._pin = pin
        transfer = Transfer(link.route, _ticket(link, id), array)
        self._outcome = background.start(functools.partial(_run, link, transfer, direction))
        self._abandon = weakref.finalize(self, transfer.abort, _ABANDONED)
        self._abandon.atexit = False  # a forked child must not touch the call

    def wait(self) -> Array:
        try:
            failure = self._outcome()
        finally:
            self._abandon()
        if failure is not None:
            raise self._link.error() if self._link.failure else self._link.failures.read(failure)
        return self._array


def _run(
    link: Link, transfer: Transfer, direction: Callable[[Transfer], pb.Failure | None]
) -> pb.Failure | None:
    """Runs a transfer until it or the link ends, and again while this process is offline."""
    try:
        link.transfers.add(transfer)
        while failure := link.failure or direction(transfer):
            if link.failure or not _is_silence(failure) or not link.is_offline():
                return failure
            time.sleep(RETRY_PAUSE)
        return None
    except ValueError:  # the channel was closed under it
        if link.failure is None:
            raise
        return link.failure
    finally:
        link.transfers.discard(transfer)


def _is_silence(failure: pb.Failure) -> bool:
    """Tells whether a transfer gave up on its worker, as opposed to finding a failed tensor."""
    return failure.error.kind == WorkerLostError.__name__ and not failure.origin
