"""A mesh as `execute` sees it. Its `_execute` is the fast path."""

from __future__ import annotations

import itertools
import math
import operator
import warnings
from collections.abc import Callable, Sequence
from threading import get_ident
from typing import Any

from farhand._base.call_sites import call_site, stack_level
from farhand._remote.handles import RemoteHandle
from farhand._runtime import scope
from farhand._runtime.device import Device, TensorHandle, Update
from farhand._sharding import algorithms, transfers  # noqa: F401
from farhand._sharding.builder import Argument, Builder, Sharded
from farhand._sharding.crew import Crew
from farhand._sharding.functions import Drive, Routine
from farhand._sharding.handles import Forms, MeshHandle
from farhand._sharding.layouts import Box, Layout, cuts_at, whole
from farhand._sharding.movement import joined, redistributed, reshard, scattered, take
from farhand._sharding.planning import planned
from farhand._sharding.programs import Program
from farhand._sharding.replicas import Replicas
from farhand._sharding.steps import Number
from farhand._sharding.stretches import Stretch, in_a_row
from farhand_core.dtypes import Array
from farhand_core.errors import GatherWarning, InvalidArgumentError
from farhand_core.graphs.program import FunctionOp
from farhand_core.memory.caches import ENTRY_BYTES, Cache
from farhand_core.memory.sizes import format_size
from farhand_core.names import LOCAL_TASK
from farhand_core.ops.base.registry import Attrs, Effects, OpDef
from farhand_core.ops.identities import AFTER
from farhand_core.ops.variables import DELETE
from farhand_core.specs import TensorSpec
from farhand_core.timeline import ISSUE, TRANSFER, Stopwatch, timing
from farhand_core.transfer.wire import SCALAR_WRITERS

GATHER_BYTES = 1 << 20
"""A smaller tensor is gathered without a warning."""

_RUN_BYTES = 1 << 16  # a write of less to a file is mostly its system call
_MAX_WEIGHT = 1 << 17  # of a plan in the cache, or two large ones would take turns to be made again
_OWN_FRAMES = 4  # `_execute`, `execute`, `dispatch` and whoever called that

_numbers = itertools.count()


class MeshDevice(Device):
    _is_remote = True
    _attraction = 2
    _defers_views = True
    _mends_views = False
    # Workers fuse their own queues, and merged values would live longer than in eager code.
    _unwanted_passes = ("common_subexpressions", "fusion", "buffer_reuse")

    def __init__(self, crew: Crew) -> None:
        super().__init__(LOCAL_TASK.device("MESH", next(_numbers)), crew.devices[0]._owner)
        self._crew = crew
        self._forms = Forms(crew)
        self._replicas = Replicas(crew)
        self._writers = crew.writers
        self._backward_pass = self._tails = crew.tails
        # By signature: a program, or the places of the numbers that the signature must go on with.
        self._programs: Cache[Program | tuple[int, ...]] = Cache()
        self._routines: dict[OpDef, Routine] = {}
        scope.own_devices[self._name] = self

    def _execute(self, op: OpDef, operands: list[Any], attrs: Attrs, donate: bool) -> Any:
        watch = Stopwatch(ISSUE, op.name) if timing.observer else None
        if (replicas := self._replicas).link.doubt != replicas.doubt:
            replicas.equalize(self._run_as_is)
        written = self._takes_update(operands) if self._writers else None
        signature: list[Any]
        signature = [op, donate, written, *attrs.items()] if attrs else [op, donate, written]
        given = [call_site(_OWN_FRAMES)]
        for x in operands:
            if type(x) is MeshHandle:
                signature.append(x.form)
                given.append(x.id)
            else:
                given += SCALAR_WRITERS[type(x)](x)
                signature += type(x), len(given)
        program = self._programs.get(key := tuple(signature))
        if type(program) is tuple:
            program = self._programs.get((key, program, *map(given.__getitem__, program)))
        if type(program) is not Program:
            if routine := self._routines.get(op):
                return routine(operands)
            program, given = self._plan(key, given[0], op, operands, attrs)
        if program.gathered:
            _warn_of_gather(program.gatherer, program.gathered)
        way = self._tails.way_for(program.tail, operands) if self._tails.threads else None
        result = program.run(self, given, operands[0] if program.overwrites else None, way)
        if program.written:
            result.written = program.written
        if program.may_drift:
            replicas.add(result, is_cell=written is None)
        if watch:
            watch.stop(result)
        for place in program.overlooked:
            result = self._unless_failed(operands[place], result)
        return result

    def _unless_failed(self, x: MeshHandle, result: Any) -> Any:
        """Has a result fail if any tile of `x` has. The workers compare notes once for each `x`."""
        if isinstance(result, tuple):
            return tuple([self._unless_failed(x, each) for each in result])
        if not (hasattr(x, "witness") and self._is_sound(x.witness)):
            x.witness = self._execute(AFTER, [False, x], {}, False)
        return self._execute(AFTER, [result, x.witness], {}, False)

    def _execute_together(self, updates: Sequence[Update]) -> bool:
        operands = [x for _, own, _ in updates for x in own]
        if any(isinstance(x, TensorHandle) and x.device is not self for x in operands):
            return False
        calls = tuple([(op, len(own), *attrs.items()) for op, own, attrs in updates])
        self._execute(in_a_row(calls), operands, {}, False)  # type: ignore[arg-type]
        return True

    def _expect(self, op: FunctionOp, drive: Drive) -> None:
        self._routines[op] = Routine(self, op.graph, drive)

    def _forget(self, op: OpDef) -> None:
        self._routines.pop(op, None)

    def _takes_update(self, operands: list[Any]) -> tuple[int, ...] | None:
        """Returns, once, `written` of the operand whose place this op's result takes, if any."""
        if operands and self._writers.get(get_ident()) is operands[0]:
            return getattr(self._writers.pop(get_ident()), "written", ())
        return None

    def _plan(
        self,
        key: tuple[Any, ...],
        site: int,
        op: OpDef | Stretch,
        operands: list[Any],
        attrs: Attrs,
    ) -> tuple[Program, list[int]]:
        _, donate, written, *_ = key
        is_update = written is not None
        plan = Builder(self, self._forms, site, planned)
        arguments = list(map(plan.operand, operands))
        if isinstance(op, Stretch):
            program = op.compile(plan, arguments, GATHER_BYTES)
        else:
            if is_update and isinstance(arguments[0], Sharded):
                plan.target, plan.written = arguments[0], written
            program = _compiled(plan, op, arguments, attrs, donate)
        if not (is_update or isinstance(op, Stretch) or op.effects & ~Effects.RANDOM):
            program.overlooked = [n for n, x in enumerate(arguments) if plan.overlooks(x)]
        if op is DELETE:
            self._replicas.discard(operands[0])
        elif plan.is_reusable:
            read = [x for x in arguments if isinstance(x, Number) and x.is_read]
            known = self._programs.get(key)
            places = {place for x in read for place, _ in x.words}
            if places := places.union(known if isinstance(known, tuple) else ()):
                self._programs.add(key, order := tuple(places))
                key = key, order, *map(plan.given.__getitem__, order)
            self._programs.add(key, program, ENTRY_BYTES + min(program.size, _MAX_WEIGHT))
        return program, plan.given

    def _run(self, describe: Callable[[Builder], Any]) -> Any:
        """Runs a plan that is for no op. `describe` returns what `Builder.finish` takes."""
        if self._replicas.link.doubt != self._replicas.doubt:
            self._replicas.equalize(self._run_as_is)
        return self._run_as_is(describe)

    def _run_as_is(self, describe: Callable[[Builder], Any]) -> Any:
        plan = Builder(self, self._forms, call_site(0), planned)
        return plan.finish(describe(plan)).run(self, plan.given)

    def _check_rivals(self, op: OpDef, rivals: Sequence[TensorHandle]) -> None:
        if len(meshes := {x.device for x in rivals}) > 1 and scope.current_scope().name is None:
            names = " and ".join(sorted(map(str, meshes)))
            raise InvalidArgumentError(
                f"{op.name} has operands on several meshes: {names}. "
                "Move one with .to_device(), or run it in the `with` block of one"
            )

    def _upload(self, array: Array, layout: Layout | None = None) -> MeshHandle:
        spec = TensorSpec(array.shape, array.dtype)
        handle = MeshHandle(self, self._forms.of(spec, layout or self._crew.layout_for(spec)))
        with Stopwatch(TRANSFER, "upload", f"{format_size(array.nbytes)} to {self}"):
            transfers.upload(array, handle)
        return handle

    def _download(self, handles: Sequence[MeshHandle]) -> Callable[[], list[Array]]:
        return self._timed(transfers.download(handles), handles)

    def _copy_in(self, handle: TensorHandle) -> TensorHandle:
        copy: TensorHandle
        if handle.device._owner is not self._owner:
            copy = super()._copy_in(handle)
        elif isinstance(handle, MeshHandle):
            layout = self._crew.layout_for(handle.spec)
            copy = self._run(lambda plan: redistributed(plan.tensor(handle), layout))
        else:
            plain = self._on_cpu(handle)
            copy = self._run(lambda plan: scattered(plan.adopt(plain)))
        return copy

    def _copy_out(self, handle: MeshHandle, target: Device) -> TensorHandle:
        if target._owner is not self._owner:
            return super()._copy_out(handle, target)
        cpu, box = target._cpu, whole(handle.shape)  # type: ignore[attr-defined]
        return target._take(
            self._run(lambda plan: take(plan.tensor(handle), box, plan.worker_of(cpu)))
        )

    def _hosts(self) -> Sequence[Device]:
        return self._crew.devices

    def _storage(self) -> Device:
        return self._crew.devices[0]

    def _tiling(self, spec: TensorSpec) -> list[tuple[Box, Device]]:
        tiles = self._crew.layout_for(spec).tiles
        return [(box, self._crew.devices[worker]) for box, owners in tiles for worker in owners]

    def _from_tiles(self, tiles: Sequence[tuple[Box, Any]]) -> TensorHandle:
        made: MeshHandle = self._run(lambda plan: joined((b, plan.adopt(x)) for b, x in tiles))
        return made

    def _in_runs(self, handle: Any) -> TensorHandle:
        axis, shape = max(handle.layout.cut_axes, default=0), handle.shape
        if not axis or handle.spec.nbytes >= _RUN_BYTES * math.prod(shape[:axis]) * len(
            handle.layout.cuts[axis]
        ):
            return handle  # type: ignore[no-any-return]
        layout = self._crew.split(handle.spec, self._crew.long_axis(handle.spec, range(axis + 1)))
        bands: MeshHandle = self._run(lambda plan: reshard(plan.tensor(handle), layout))
        return bands

    def _in_chunks(self, handle: Any, chunk: Sequence[int]) -> TensorHandle:
        old = handle.layout
        if not old.cut_axes:
            return handle  # type: ignore[no-any-return]
        cuts = [
            cuts_at([min(round(edge / step) * step, size) for edge in edges], size)
            for edges, step, size in zip(old.cuts, chunk, handle.shape, strict=True)
        ]
        layout = Layout.of(cuts, lambda box: old.owners_at([sum(ends) // 2 for ends in box])[:1])
        moved: MeshHandle = self._run(lambda plan: reshard(plan.tensor(handle), layout))
        return moved

    def _on_cpu(self, handle: Any) -> RemoteHandle:
        """Returns a value of this session's where workers can exchange it."""
        moved: RemoteHandle = handle.device._cpu._take(handle)
        return moved

    def _lends(self, op: OpDef, handle: Any) -> bool:
        if handle.layout.cut_axes and handle.spec.nbytes >= GATHER_BYTES:
            _warn_of_gather(op.label, handle.spec.nbytes)
        return not handle.layout.cut_axes

    def _is_sound(self, copy: Any) -> bool:
        return copy.id > max(map(_DOUBT, self._crew.devices))  # type: ignore[no-any-return]

    def __eq__(self, other: object) -> bool:
        return super().__eq__(other) if isinstance(other, str) else self is other

    __hash__ = object.__hash__


_DOUBT = operator.attrgetter("_link.doubt")


def _compiled(
    plan: Builder, op: OpDef, arguments: Sequence[Argument], attrs: Attrs, donate: bool
) -> Program:
    result = planned(plan, op, arguments, attrs)
    results = result if isinstance(result, tuple) else [result]
    gathered = plan.take_gathered([*arguments, *results], GATHER_BYTES)
    overwrites = False
    written: tuple[int, ...] = ()
    if (target := plan.target) and getattr(result, "spec", None) is target.spec:
        result, written = plan.replace(reshard(result, target.layout), donate=donate)
        overwrites = donate and not target.is_small_replica
    program, plan.target = plan.finish(result), None
    program.overwrites, program.written = overwrites, written
    if target or getattr(op, "makes_cell", False):
        program.may_drift = getattr(result, "is_small_replica", False)
    program.gathered, program.gatherer = gathered, op.label
    return program


def _warn_of_gather(label: str, nbytes: int) -> None:
    warnings.warn(
        f"{label} can't run on these shards, so a worker will hold a whole tensor of "
        f"{format_size(nbytes)}",
        GatherWarning,
        stacklevel=stack_level(),
    )
