"""A device of a worker, as one session sees it. Its `_execute` is the fast path."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from farhand._base.call_sites import call_site
from farhand._remote import groups, moves, probe
from farhand._remote.handles import Claim, LinkedDevice, RemoteHandle
from farhand._remote.link import Link
from farhand._runtime.device import Device, Operand, TensorHandle
from farhand._runtime.scope import DeviceSource
from farhand_core.dtypes import Array
from farhand_core.errors import FarhandError, LimitExceededError, translate
from farhand_core.limits import MAX_ATTRIBUTE_BYTES, MAX_OPERANDS
from farhand_core.memory.caches import ENTRY_BYTES, Cache
from farhand_core.memory.sizes import format_size
from farhand_core.names import DeviceName
from farhand_core.ops.base.cells import StatefulOp
from farhand_core.ops.base.registry import Attrs, OpDef
from farhand_core.ops.collectives import CollectiveOp, joining
from farhand_core.ops.variables import CREATE
from farhand_core.specs import SCALAR_SPECS, TensorSpec
from farhand_core.timeline import ISSUE, TRANSFER, WAIT, Stopwatch, timing
from farhand_core.transfer import wire
from farhand_core.transfer.wire import SCALAR_WRITERS
from farhand_protos.v1 import worker_pb2 as pb

_OWN_FRAMES = 4  # `_execute`, `execute`, `dispatch` and whoever called that


@dataclasses.dataclass(frozen=True, slots=True)
class _Call:
    """What an op's signature decides, and so needs working out only once."""

    template: Claim
    results: TensorSpec | tuple[TensorSpec, ...]
    only_result: TensorSpec | None  # set in the usual case: one result, of a known shape
    may_last: bool  # whether its effect may outlast the session


class RemoteDevice(LinkedDevice):
    """Belongs to one link, so to one process. A task that restarts gets new device objects."""

    _is_remote = True
    _attraction = 1

    def __init__(
        self,
        name: DeviceName,
        owner: DeviceSource,
        link: Link,
        siblings: list[RemoteDevice],
    ) -> None:
        """Adds itself to `siblings`, the worker's devices in the worker's order."""
        super().__init__(name, owner)
        self._source = owner
        self._link = link
        self._number = len(siblings)
        siblings.append(self)
        self._cpu = siblings[0]
        self._has_shared_variables = False
        self._code = link.batches.code
        self._enqueue = self._code.append
        self._calls: Cache[_Call] = Cache()
        self._templates: Cache[Claim] = Cache()  # one is released once no call has it either

    def _execute(self, op: OpDef, operands: list[Any], attrs: Attrs, donate: bool) -> Any:
        watch = Stopwatch(ISSUE, op.name) if timing.observer else None
        signature = [op, donate, *attrs.items()] if attrs else [op, donate]
        words = [0, call_site(_OWN_FRAMES)]
        for x in operands:
            if type(x) is RemoteHandle:
                signature.append(x.spec)
                words.append(x.id)
            else:
                signature.append(SCALAR_SPECS[type(x)])
                words += SCALAR_WRITERS[type(x)](x)
        key = tuple(signature)
        call = self._calls.get(key) or self._prepare(key, op, operands, attrs, donate)
        words[0] = call.template.id
        if call.only_result is not None:
            result = RemoteHandle(self, call.only_result)
            words.append(result.id)
            code = self._code
            code += words
            if len(code) > self._link.mark:
                self._link.attend()
        elif type(op) is CollectiveOp and (join := joining.observer):
            result = self._join_ranks(join, op, operands[0], attrs)
        else:
            result = self._execute_general(call, words)
        if watch:
            watch.stop(result)
        return result

    def _join_ranks(
        self, join: Callable[..., Array], op: OpDef, handle: RemoteHandle, attrs: Attrs
    ) -> RemoteHandle:
        """Does this process's part of a multi-client collective, and puts the result here."""
        operand: Array | Exception
        try:
            operand = self._download([handle])()[0]
        except FarhandError as error:
            operand = error
        try:
            result = join(op.name, operand, attrs)
        except FarhandError as error:
            raise translate(error, op.name) from None
        return self._upload(result)

    def _execute_general(self, call: _Call, words: list[int]) -> Any:
        """Finishes `_execute` for several results, shapes that values decide, or an effect."""
        specs = call.results if isinstance(call.results, tuple) else (call.results,)
        results = tuple([RemoteHandle(self, spec) for spec in specs])
        self._code.extend(words + [result.id for result in results])
        if call.may_last:
            self._link.effects = self._link.batches.milestone()
        if not call.may_last or len(self._code) > self._link.mark:
            self._link.attend()
        if not all(spec.known for spec in specs):
            for result, spec in zip(results, self._describe(results), strict=True):
                result.spec = spec
        return results if isinstance(call.results, tuple) else results[0]

    def _prepare(
        self, key: tuple[Any, ...], op: OpDef, operands: list[Operand], attrs: Attrs, donate: bool
    ) -> _Call:
        """Infers the results of a new signature, and defines its template if that is new too."""
        specs = key[len(key) - len(operands) :]
        results = op.result_specs(specs, attrs)
        if type(op) is CollectiveOp:  # on a worker it is a group of one, so its shape is known
            results = TensorSpec(specs[0].shape, results.dtype)  # type: ignore[union-attr]
        count = len(results) if isinstance(results, tuple) else 1
        if max(count, len(specs)) > MAX_OPERANDS:
            raise LimitExceededError(
                f"{op.name}: an op has at most {MAX_OPERANDS} operands or results"
            )
        kinds = tuple([wire.OPERAND_KINDS[spec.weak] for spec in specs])
        template_key = op, donate, tuple(attrs.items()), kinds, count
        # A function is costly to define again, and is forgotten when it dies.
        weight = ENTRY_BYTES if op.definition else None
        template = self._templates.get(template_key)
        if template is None:
            template = Claim(self._link)
            define = pb.Define(
                id=template.id,
                op=op.name,
                attrs={name: wire.encode_attribute(value) for name, value in attrs.items()},
                operands=kinds,
                results=count,
                device=self._number,
                donate=donate,
                function=op.definition,
                targets=() if getattr(op, "is_awaited", False) else _targets(op, len(specs)),
            )
            if (nbytes := define.ByteSize()) - len(op.definition) > MAX_ATTRIBUTE_BYTES:
                raise LimitExceededError(
                    f"{op.name}: an op's attributes take at most {MAX_ATTRIBUTE_BYTES} bytes, "
                    f"not {nbytes}. Pass large data as a tensor"
                )
            self._link.submit(pb.Command(define=define), nbytes=nbytes)
            self._templates.add(template_key, template, weight)
        usual = results if isinstance(results, TensorSpec) and results.known else None
        if type(op) is CollectiveOp:  # at each call, multi-client mode may be on or off
            usual = None
        if op is CREATE and attrs["shared_name"] and not self._has_shared_variables:
            self._has_shared_variables = True
            self._calls = Cache()
        may_last = self._has_shared_variables and bool(_targets(op, len(specs)))
        call = _Call(template, results, None if may_last else usual, may_last)
        return self._calls.add(key, call, weight)

    def _forget(self, op: OpDef) -> None:
        for cache in (self._calls, self._templates):
            cache.discard_where(lambda key: key[0].kernel is op.kernel)  # its awaited twin too

    def _describe(self, handles: Sequence[RemoteHandle]) -> list[TensorSpec]:
        with Stopwatch(WAIT, "result"):
            return list(map(wire.decode_spec, moves.describe(self._link, handles)))

    def _upload(self, array: Array) -> RemoteHandle:
        if not timing.observer:
            return self._put(array)
        with Stopwatch(TRANSFER, "upload", f"{format_size(array.nbytes)} to {self}"):
            return self._put(array)

    def _put(self, array: Array) -> RemoteHandle:
        handle = RemoteHandle(self._cpu, TensorSpec(array.shape, array.dtype))
        moves.upload(array, handle)
        return self._move_in(handle)

    def _download(self, handles: Sequence[RemoteHandle]) -> Callable[[], list[Array]]:
        wait = moves.download(self._link, list(map(self._cpu._move_in, handles)))
        if not timing.observer:
            return wait
        return _timed_read(wait, f"{format_size(sum(x.spec.nbytes for x in handles))} from {self}")

    def _execute_group(
        self, op: OpDef, ranks: list[Any], attrs: Attrs, results: list[TensorSpec]
    ) -> Any:
        """Workers exchange data between their CPUs. A rank that is anywhere else comes here."""
        staged: list[Any] = []
        for x in ranks:
            is_peer = isinstance(x, RemoteHandle) and x.device._owner is self._owner
            staged.append((x.device if is_peer else self)._cpu._take(x))
        if all(x.device is staged[0].device for x in staged):
            return staged[0].device._execute(op, staged, attrs, False)
        return groups.submit(op, staged, tuple(attrs.items()), results)

    def _copy_in(self, handle: Any) -> TensorHandle:
        if not isinstance(source := handle.device, RemoteDevice):
            return super()._copy_in(handle)
        watch = Stopwatch(ISSUE, "to_device")
        if source._owner is not self._owner:
            copy = super()._copy_in(handle)
        elif source._link is self._link:
            copy = self._move_in(handle)
        else:
            received = RemoteHandle(self._cpu, handle.spec)
            moves.copy(source._cpu._move_in(handle), received)
            copy = self._move_in(received)
        watch.stop(copy)
        return copy

    def _is_sound(self, copy: TensorHandle) -> bool:
        return isinstance(copy, RemoteHandle) and copy.id > self._link.doubt

    def _move_in(self, handle: RemoteHandle) -> RemoteHandle:
        """Returns a value of this worker's on this device. Only the CPU's leave the worker."""
        if handle.device is self:
            return handle
        moved = RemoteHandle(self, handle.spec)
        move = pb.Move(id=moved.id, source=handle.id, site=call_site(0), device=self._number)
        self._link.submit(pb.Command(move=move))
        self._link.attend()
        return moved

    def _successor(self) -> Device:
        return self._source._resolve(self._name)

    def _file_progress(self) -> dict[int, int]:
        """Returns the bytes that each running file op has moved, without queueing behind them."""
        route = self._link.route
        return dict(probe.probe(route.address, route.dialer).files.progress)

    def _settle(self) -> None:
        """Waits for the work queued here. If the worker is lost, counts that as read."""
        if self._link.sync()() is None:
            self._link.error()

    def _forget_loss(self, task: str) -> None:
        self._link.failures.forget_loss(task)


def _timed_read(wait: Callable[[], list[Array]], detail: str) -> Callable[[], list[Array]]:
    def timed() -> list[Array]:
        with Stopwatch(WAIT, "read", detail):
            return wait()

    return timed


def _targets(op: OpDef, count: int) -> Sequence[int]:
    return op.targets(count) if isinstance(op, StatefulOp) else ()
