"""A device of a worker, as one session sees it. Its `_execute` is the fast path."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from farhand._base.call_sites import call_site
from farhand._remote import groups, moves, probe
from farhand._remote.handles import Claim, LinkedDevice, RemoteHandle, UnsizedHandle
from farhand._remote.link import WORTH_A_BATCH, Link
from farhand._remote.remembered import Remembered
from farhand._runtime.device import Device, Operand, TensorHandle, slice_write
from farhand._runtime.scope import DeviceSource, current_scope
from farhand_core.dtypes import Array, DType
from farhand_core.errors import FarhandError, LimitExceededError, translate
from farhand_core.limits import MAX_ATTRIBUTE_BYTES, MAX_OPERANDS
from farhand_core.memory.caches import ENTRY_BYTES, Cache
from farhand_core.memory.sizes import format_size
from farhand_core.names import DeviceName
from farhand_core.ops.base.cells import SMALL_BYTES, StatefulOp
from farhand_core.ops.base.registry import Attrs, OpDef
from farhand_core.ops.collectives import CollectiveOp, joining
from farhand_core.ops.outlines import goes_by_outline, leaves_sizes_open, outline
from farhand_core.ops.slices import MAX_SIZE, SLICE, Bounds
from farhand_core.ops.variables import CREATE
from farhand_core.ops.views import Path
from farhand_core.specs import SCALAR_SPECS, TensorSpec, spec_of
from farhand_core.timeline import ISSUE, TRANSFER, WAIT, Stopwatch, timing
from farhand_core.transfer import wire
from farhand_core.transfer.wire import COMMAND, SCALAR_WRITERS
from farhand_protos.v1 import worker_pb2 as pb

_OWN_FRAMES = 4  # `_execute`, `execute`, `dispatch` and whoever called that
_LONG_PRODUCT = 1 << 25  # terms, which take a worker about a millisecond


@dataclasses.dataclass(slots=True)
class _Call:
    """What an op's signature decides, and so needs working out only once."""

    template: Claim
    results: TensorSpec | tuple[TensorSpec, ...]
    only_result: TensorSpec | None  # set in the usual case: one result, of a known shape
    may_last: bool  # whether its effect may outlast the session
    is_open: bool = False  # whether sizes that values decide are left until someone asks
    room: int = 0  # for which remembered copies must give way
    effort: int = 0  # as `Link.note_effort` takes it


class _Family(NamedTuple):
    """What calls of one outline share. The result's shape is in the outline's numbers."""

    template: Claim
    shape: list[int]
    dtype: DType


class RemoteDevice(LinkedDevice):
    """Belongs to one link, so to one process. A task that restarts gets new device objects."""

    _is_remote = True
    _attraction = 1
    _defers_views = _runs_slices = True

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
        self._families: Cache[_Family] = Cache()
        self._slicings: Cache[Claim] = Cache()
        info = link.info.devices[self._number]
        self._memory_limit = info.memory_limit
        ask_room = None if info.spill_limit else functools.partial(_room, link, self._number)
        self._remembered = Remembered(id(self), info.memory_limit, info.spill_limit, ask_room)
        if 0 < (ration := info.session_memory_limit) < info.memory_limit + info.spill_limit:
            self._remembered = Remembered(id(self), min(ration, info.memory_limit), 0)

    def _execute(self, op: OpDef, operands: list[Any], attrs: Attrs, donate: bool) -> Any:
        watch = Stopwatch(ISSUE, op.name) if timing.observer else None
        signature = [op, donate, *attrs.items()] if attrs else [op, donate]
        words = [0, current_scope().site or call_site(_OWN_FRAMES)]
        for x in operands:
            if type(x) is RemoteHandle:
                signature.append(x.spec)
                words.append(x.id)
            elif isinstance(x, RemoteHandle):
                signature.append(x.outline if leaves_sizes_open(op) else x.spec)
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

    def _read_slice(
        self, x: RemoteHandle, form: str, bounds: Bounds, spec: TensorSpec, copy: bool
    ) -> TensorHandle:
        watch = Stopwatch(ISSUE, SLICE.name) if timing.observer else None
        template = self._slicings.get(key := (form, copy)) or self._define_slicing(
            key, SLICE, [x, *bounds], {"form": form, "copy": copy}, False
        )
        part = RemoteHandle(self, spec)
        code = self._code
        # A view can't fail, but a worker knows a statement that it has fused by its first site.
        site = call_site(2) if copy or watch or spec.size > MAX_SIZE else 0
        code += (template.id, site, x.id, *bounds, part.id)
        if len(code) > self._link.mark:
            self._link.attend()
        if watch:
            watch.stop(part)
        return part

    def _write_slice(
        self,
        x: RemoteHandle,
        value: Any,
        path: Path,
        form: str,
        bounds: Bounds,
        op: OpDef | None,
        donate: bool,
    ) -> TensorHandle:
        watch = Stopwatch(ISSUE, slice_write(path, form, op)[0].name) if timing.observer else None
        kind = type(value)
        template = self._slicings.get(key := (form, path, op, donate, kind))
        if template is None:
            write, attrs = slice_write(path, form, op)
            template = self._define_slicing(key, write, [x, value, *bounds], attrs, donate)
        given = (value.id,) if kind is RemoteHandle else SCALAR_WRITERS[kind](value)
        new = RemoteHandle(self, x.spec)
        code, old, id = self._code, x.id, new.id
        site = call_site(6 if op else 3)
        code += (template.id, site, old, *given, *bounds, id, COMMAND, -id, old)
        if len(code) > self._link.mark:
            self._link.attend()
        if watch:
            watch.stop(new)
        return new

    def _define_slicing(
        self, key: tuple[Any, ...], op: OpDef, operands: list[Any], attrs: Attrs, donate: bool
    ) -> Claim:
        specs = list(map(spec_of, operands))
        return self._slicings.add(key, self._template(op, specs, attrs, donate, 1))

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
        if call.room:
            self._remembered.make_room(call.room)
        self._code.extend(words + [result.id for result in results])
        if call.may_last:
            self._link.effects = self._link.batches.milestone()
        if not (call.may_last or call.is_open) or len(self._code) > self._link.mark:
            self._link.attend()
        if call.effort:
            self._link.note_effort(call.effort)
        if call.is_open:
            for result in results:
                result.__class__ = UnsizedHandle
        elif not all(spec.known for spec in specs):
            for result, spec in zip(results, self._describe(results), strict=True):
                result.spec = spec
        return results if isinstance(call.results, tuple) else results[0]

    def _prepare(
        self, key: tuple[Any, ...], op: OpDef, operands: list[Operand], attrs: Attrs, donate: bool
    ) -> _Call:
        """Works out a new signature. One that differs from an earlier in sizes alone is quick."""
        specs = key[len(key) - len(operands) :]
        if not goes_by_outline(op, attrs) or not all(spec.known for spec in specs):
            call = self._weighed(self._infer(op, specs, attrs, donate), op, specs, donate)
            return self._calls.add(key, call, _weight(op))
        numbers, sizes = outline([spec.shape for spec in specs])
        kinds = [(spec.dtype, spec.weak) for spec in specs]
        family_key = (*key[: -len(specs)], numbers, *kinds)
        if family := self._families.get(family_key):
            result = TensorSpec([sizes[number] for number in family.shape], family.dtype)
            call = _Call(family.template, result, result, False)
        else:
            call = self._infer(op, specs, attrs, donate)
            if (only := call.only_result) is not None:
                shape = list(map(sizes.index, only.shape))
                self._families.add(family_key, _Family(call.template, shape, only.dtype))
        return self._calls.add(key, self._weighed(call, op, specs, donate), ENTRY_BYTES)

    def _weighed(self, call: _Call, op: OpDef, specs: Sequence[TensorSpec], donate: bool) -> _Call:
        """Takes a call off the fast path if it is long, or if copies may be in its results' way."""
        results = call.results if isinstance(call.results, tuple) else (call.results,)
        effort, room = int(bool(op.definition)), 0
        # An elementwise op may be long too, but a batch that ended there would break up its chain.
        if (
            op.cut
            and op.cut.blas
            and math.prod(x.size for x in (*specs, *results)) >= _LONG_PRODUCT**2
        ):
            effort = WORTH_A_BATCH
        if self._remembered.is_in_use and not donate and (op.definition or not op.aliases):
            room = sum(spec.nbytes for spec in results if spec.known)
        room = room if room > SMALL_BYTES else 0
        if effort or room:
            return dataclasses.replace(call, only_result=None, room=room, effort=effort)
        return call

    def _infer(self, op: OpDef, specs: Sequence[TensorSpec], attrs: Attrs, donate: bool) -> _Call:
        """Runs the shape rule, and defines the template if that is new too."""
        results = op.result_specs(specs, attrs)
        if type(op) is CollectiveOp:  # on a worker it is a group of one, so its shape is known
            results = TensorSpec(specs[0].shape, results.dtype)  # type: ignore[union-attr]
        count = len(results) if isinstance(results, tuple) else 1
        if max(count, len(specs)) > MAX_OPERANDS:
            raise LimitExceededError(
                f"{op.name}: an op has at most {MAX_OPERANDS} operands or results"
            )
        template = self._template(op, specs, attrs, donate, count)
        usual = results if isinstance(results, TensorSpec) and results.known else None
        if type(op) is CollectiveOp:  # at each call, multi-client mode may be on or off
            usual = None
        if op is CREATE and attrs["shared_name"]:
            self._share_variables()
        may_last = self._has_shared_variables and bool(_targets(op, len(specs)))
        is_open = usual is None and leaves_sizes_open(op)
        return _Call(template, results, None if may_last else usual, may_last, is_open)

    def _share_variables(self) -> None:
        """Notes that from now on, an update here may outlast the session."""
        if not self._has_shared_variables:
            self._has_shared_variables = True
            self._calls = Cache()

    def _template(
        self, op: OpDef, specs: Sequence[TensorSpec], attrs: Attrs, donate: bool, count: int
    ) -> Claim:
        """Returns the template of an op with `count` results, which it defines if it is new."""
        kinds = tuple([wire.OPERAND_KINDS[spec.weak] for spec in specs])
        template_key = op, donate, tuple(attrs.items()), kinds, count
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
            self._templates.add(template_key, template, _weight(op))
        return template

    def _forget(self, op: OpDef) -> None:
        for cache in (self._calls, self._templates):
            cache.discard_where(lambda key: key[0].kernel is op.kernel)  # its awaited twin too

    def _describe(self, handles: Sequence[RemoteHandle]) -> list[TensorSpec]:
        with Stopwatch(WAIT, "result"):
            return list(map(wire.decode_spec, moves.ask(self._link, handles, describe_only=True)()))

    def _upload(self, array: Array) -> RemoteHandle:
        if not timing.observer:
            return self._put(array)
        with Stopwatch(TRANSFER, "upload", f"{format_size(array.nbytes)} to {self}"):
            return self._put(array)

    def _put(self, array: Array) -> RemoteHandle:
        self._remembered.make_room(array.nbytes)
        handle = RemoteHandle(self._cpu, TensorSpec(array.shape, array.dtype))
        moves.start_upload(array, handle)()
        return self._move_in(handle)

    def _download(self, handles: Sequence[RemoteHandle]) -> Callable[[], list[Array]]:
        wait = moves.download(self._link, list(map(self._cpu._move_in, handles)))
        return self._timed(wait, handles)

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

    def _bring(self, op: OpDef, handle: TensorHandle) -> TensorHandle:
        copy = super()._bring(op, handle)
        if copy is not handle:
            was_in_use = self._remembered.is_in_use
            self._remembered.use(handle)
            if self._remembered.is_in_use and not was_in_use:
                self._calls = Cache()
        return copy

    def _copy_in(self, handle: Any) -> TensorHandle:
        if not isinstance(source := handle.device, RemoteDevice):
            return super()._copy_in(handle)
        watch = Stopwatch(ISSUE, "to_device")
        if source._owner is not self._owner:
            copy = super()._copy_in(handle)
        else:
            self._remembered.make_room(handle.spec.nbytes)
            if source._link is not self._link:
                received = RemoteHandle(self._cpu, handle.spec)
                moves.copy(source._cpu._move_in(handle), received)
                handle = received
            copy = self._move_in(handle)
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


def _weight(op: OpDef) -> int | None:
    """A function is costly to define again, and is forgotten when it dies."""
    return ENTRY_BYTES if op.definition else None


def _targets(op: OpDef, count: int) -> Sequence[int]:
    return op.targets(count) if isinstance(op, StatefulOp) else ()


def _room(link: Link, number: int) -> int:
    """Returns the bytes that a device has free, once it has run what is queued."""
    if (result := link.sync()()) is None:
        return 0
    memory = result.info.devices[number]
    return memory.memory_limit - memory.live_bytes
