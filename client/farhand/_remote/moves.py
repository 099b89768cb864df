"""Getting tensors to a worker's CPU, back from it, and from one worker's to another's."""

from __future__ import annotations

import operator
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from farhand._base import background
from farhand._base.call_sites import call_site
from farhand._remote import exchange
from farhand._remote.attachment import Attachment, is_silence
from farhand._remote.handles import Claim, RemoteHandle
from farhand._remote.ids import new_id
from farhand._remote.link import Link
from farhand_core.dtypes import Array
from farhand_core.errors import CancelledError, OutOfMemoryError, to_proto
from farhand_core.memory.sizes import format_size
from farhand_core.transfer import wire
from farhand_core.transfer.transfers import Transfer
from farhand_protos.v1 import worker_pb2 as pb

_REPLY_BYTES = 4 << 20
_TENSOR_OVERHEAD = 64
_ID = operator.attrgetter("id")
_ABANDONED = pb.Failure(error=to_proto(CancelledError("the transfer was abandoned")))


def start_upload(array: Array, target: RemoteHandle) -> Callable[[], object]:
    """Copies a small array into the batch, and a large one to the worker.

    Returns a function that waits for that. Until then, nothing may use either end.
    """
    link = target.device._link
    if array.nbytes <= wire.INLINE_BYTES:
        tensor = wire.encode_array(array.astype(target.dtype, copy=False))
        put = pb.Put(id=target.id, tensor=tensor, site=call_site(0))
        link.submit(pb.Command(put=put), nbytes=array.nbytes + _TENSOR_OVERHEAD)
        link.attend()
        return bool
    link._check_process()
    allocate = pb.Allocate(id=target.id, tensor=wire.encode_spec(target.spec), site=call_site(0))
    errand = _Errand(link, target, array, Transfer.write)
    return _Bulk(errand, lambda: link.upload(allocate, array, errand.run)).wait


def start_read(array: Array, handle: RemoteHandle) -> Callable[[], Array]:
    """Reads a large value into a C-contiguous array. Returns a function that waits for that."""
    link = handle.device._link
    errand = _Errand(link, _export(link, handle), array, Transfer.read)
    return _Bulk(errand, errand.run).wait


def download(link: Link, handles: Sequence[RemoteHandle]) -> Callable[[], list[Array]]:
    """Asks for the values. Returns a function that waits for them."""
    if link.is_unsettled:  # so this read must not go ahead of the queue
        link.sync()()
        link.is_unsettled = False
    if len(handles) == 1:
        return _download_group(link, handles)
    waits = [_download_group(link, group) for group in _groups(handles)]
    return lambda: [array for wait in waits for array in wait()]


def wait_for_all(handles: Iterable[RemoteHandle]) -> None:
    """Asks each of their workers at once. Raises if a value has failed."""
    by_link: dict[Link, list[RemoteHandle]] = {}
    for handle in handles:
        by_link.setdefault(handle.device._link, []).append(handle)
    for wait in [ask(link, own, describe_only=True) for link, own in by_link.items()]:
        wait()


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
    exchange.Queues((sender, receiver)).submit((send, receive))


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


def ask(
    link: Link, handles: Sequence[RemoteHandle], *, describe_only: bool = False
) -> Callable[[], Sequence[pb.TensorData]]:
    request = new_id()
    # Given as a dict, the inner message is made in place and not copied.
    fetch: Any = {
        "request": request,
        "ids": list(map(_ID, handles)),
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
        return _read(handles[0])
    tensors = ask(link, handles)
    return lambda: list(map(wire.decode_array, tensors()))


def _read(handle: RemoteHandle) -> Callable[[], list[Array]]:
    try:
        array = np.empty(handle.shape, handle.dtype)
    except MemoryError:
        handle.wait()  # most likely the worker had no room either, and its error names the op
        raise OutOfMemoryError(
            f"this process has no room for {format_size(handle.spec.nbytes)} from {handle.device}"
        ) from None
    wait = start_read(array, handle)
    return lambda: [wait()]


def _export(link: Link, handle: RemoteHandle) -> Claim:
    export = Claim(link)
    link.submit(pb.Command(export=pb.Export(id=export.id, source=handle.id)), urgent=True)
    return export


class _Errand:
    """Moves the bytes of the id that `claim` holds, in whichever session the link has."""

    def __init__(
        self,
        link: Link,
        claim: Claim | RemoteHandle,
        array: Array,
        direction: Callable[[Transfer], pb.Failure | None],
    ) -> None:
        self.link = link
        self.array = array
        self._claim: Claim | RemoteHandle | None = claim
        self._direction = direction
        self._transfer: Transfer | None = None
        self._is_abandoned = False

    def run(self, is_enough: Callable[[Attachment], bool] = bool) -> pb.Failure | None:
        link, claim = self.link, self._claim
        assert claim is not None
        try:
            while True:
                link.changes.wait_until(self._can_go)
                if link.failure or self._is_abandoned:
                    return link.failure or _ABANDONED
                if not (attachment := link.attachment).has_answered:
                    continue
                failure = attachment.move(claim.id, self.array, self._direction, self._watch)
                if failure is None:
                    if is_enough(attachment):
                        return None
                elif not (is_silence(failure) and link.outlives(attachment)):
                    return failure
        finally:
            self._claim = self._transfer = None

    def abandon(self) -> None:
        self._is_abandoned = True
        if transfer := self._transfer:
            transfer.abort(_ABANDONED)
        self.link.changes.announce()

    def _can_go(self) -> object:
        attachment = self.link.attachment
        is_there = attachment.has_answered and not attachment.error
        return is_there or self.link.failure or self._is_abandoned

    def _watch(self, transfer: Transfer) -> None:
        self._transfer = transfer
        if self._is_abandoned:
            transfer.abort(_ABANDONED)


class _Bulk:
    """A transfer between this process and a worker. Dropping it unfinished abandons it."""

    def __init__(self, errand: _Errand, work: Callable[[], pb.Failure | None]) -> None:
        self._errand = errand
        self._abandon = weakref.finalize(self, errand.abandon)
        self._abandon.atexit = False  # a forked child must not touch the call
        self._outcome = background.start(work)

    def wait(self) -> Array:
        try:
            failure = self._outcome()
        finally:
            self._abandon()
        if failure is not None:
            link = self._errand.link
            raise link.error() if link.failure else link.failures.read(failure)
        return self._errand.array
