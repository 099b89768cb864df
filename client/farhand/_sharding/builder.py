"""What a distributed algorithm is written against.

An algorithm is ordinary Python that says which op runs where, and which values move. That makes a
plan, which is compiled once and then run for every call with the same signature. Steps that lead
to no result are dropped, and each temporary is released after its last use.
"""

from __future__ import annotations

import collections
import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self, TypeAlias

from farhand._remote import moves
from farhand._remote.device import RemoteDevice
from farhand._remote.handles import RemoteHandle
from farhand._runtime.device import Device
from farhand._sharding import steps
from farhand._sharding.handles import Form, Forms, MeshHandle
from farhand._sharding.layouts import Box, Layout, Shape, shape_of
from farhand._sharding.programs import Plain, Program
from farhand._sharding.steps import Agreed, Move, Number, Replace, Run, Step, Value
from farhand_core.dtypes import Array, DType, Scalar
from farhand_core.errors import InternalError
from farhand_core.ops.base.registry import Attrs, OpDef, lookup
from farhand_core.ops.copies import ASTYPE
from farhand_core.ops.identities import IDENTITY
from farhand_core.specs import TensorSpec, spec_of
from farhand_core.transfer import wire
from farhand_core.transfer.wire import INLINE_BYTES, KIN


class WouldWaitError(Exception):
    """An algorithm has to read a value, in a plan that may not wait."""


def _operator(name: str, *, is_reflected: bool = False) -> Callable[[Any, Any], Any]:
    def operate(self: _Planned, other: Any) -> Any:
        return self.plan.call(name, *((other, self) if is_reflected else (self, other)))

    return operate


class _Planned:
    """A value that a plan will compute. Its operators add steps to that plan."""

    plan: Builder
    spec: TensorSpec

    __add__, __radd__ = _operator("add"), _operator("add", is_reflected=True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", is_reflected=True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", is_reflected=True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", is_reflected=True)
    __pow__, __matmul__ = _operator("pow"), _operator("matmul")
    __and__, __or__ = _operator("bitwise_and"), _operator("bitwise_or")
    __lt__, __le__ = _operator("less"), _operator("less_equal")
    __gt__, __ge__ = _operator("greater"), _operator("greater_equal")

    @property
    def shape(self) -> Shape:
        return self.spec.shape

    @property
    def ndim(self) -> int:
        return self.spec.ndim

    @property
    def dtype(self) -> DType:
        return self.spec.dtype

    def astype(self, dtype: DType) -> Self:
        return self if dtype == self.dtype else self.plan.call(ASTYPE, self, dtype=dtype)


class Piece(_Planned):
    """An array on one worker."""

    def __init__(self, plan: Builder, value: Value) -> None:
        self.plan = plan
        self.value = value
        self.worker = value.worker
        self.spec = value.spec
        plan._pieces.append(weakref.ref(self))


class Sharded(_Planned):
    """A whole tensor.

    Attributes:
        copies: For each tile of `layout`, its piece on each owner.
    """

    def __init__(self, layout: Layout, copies: Sequence[dict[int, Piece]]) -> None:
        first = copies[0][layout.owners[0][0]]
        self.plan = first.plan
        self.spec = TensorSpec(layout.shape, first.dtype)
        self.layout = layout
        self.copies = copies
        for box, piece in self:
            if piece.shape != shape_of(box) or piece.dtype != self.dtype:
                raise InternalError(f"a {piece.spec} is not the tile {box} of a {self.spec}")

    @staticmethod
    def of(layout: Layout, make: Callable[[Box, int], Piece]) -> Sharded:
        """Calls `make(box, worker)` for each copy of each tile."""
        return Sharded(layout, [{w: make(box, w) for w in owners} for box, owners in layout.tiles])

    def __iter__(self) -> Iterator[tuple[Box, Piece]]:
        """Yields each copy of each tile."""
        for tile, copies in zip(self.layout.tiles, self.copies, strict=True):
            for piece in copies.values():
                yield tile.box, piece

    @property
    def is_small_replica(self) -> bool:
        """Whether its copies are updated without waiting for each other. See `replicas`."""
        owners, *others = self.layout.owners
        return not others and len(owners) > 1 and self.spec.nbytes <= INLINE_BYTES

    def tiles(self) -> list[tuple[Box, Piece]]:
        """Returns one copy of each tile, in C order."""
        pairs = zip(self.layout.tiles, self.copies, strict=True)
        return [(tile.box, copies[tile.owners[0]]) for tile, copies in pairs]

    def map(self, make: Callable[[Box, Piece], Piece]) -> Sharded:
        """Returns a tensor of the same layout, with `make(box, piece)` for each piece."""
        pairs = zip(self.layout.tiles, self.copies, strict=True)
        made = [{w: make(tile.box, x) for w, x in copies.items()} for tile, copies in pairs]
        return Sharded(self.layout, made)


Argument: TypeAlias = Sharded | Number | Scalar
Planner: TypeAlias = Callable[["Builder", OpDef, Sequence[Argument], Attrs], Any]


class Builder:
    """Collects the steps of one op on a mesh.

    Attributes:
        given: This run's call site, and the ids and numbers among its operands.
        target: The operand that the result is to take the place of, if the op is an update.
        written: That of the target's handle.
        gathered: The bytes of the largest sharded tensor that some worker gets whole.
        is_reusable: Whether the plan follows from the signature alone, with no value read.
        may_wait: Whether it may run in stages, to read values.
        known: The values that it can read without that.
    """

    def __init__(self, mesh: Device, forms: Forms, site: int, planner: Planner) -> None:
        self.crew = forms.crew
        self.given = [site]
        self.target: Sharded | None = None
        self.written: tuple[int, ...] = ()
        self.gathered = 0
        self.is_reusable = True
        self.may_wait = True
        self.known: dict[Value, Array] = {}
        self._mesh = mesh
        self._forms = forms
        self._planner = planner
        self._devices = list(self.crew.devices)
        self._steps: list[Step] = []
        self._read: set[Value] = set()
        # A `WeakSet` runs bytecode as a piece dies, in which a Ctrl-C would be swallowed.
        self._pieces: list[weakref.ref[Piece]] = []

    def run(self, op: OpDef | str, /, *operands: Any, on: int | None = None, **attrs: Any) -> Any:
        """Runs an op where its pieces are, or `on` a worker. Returns a piece or a tuple of them."""
        op = lookup(op) if isinstance(op, str) else op
        workers = {x.worker for x in operands if type(x) is Piece} | ({on} - {None})
        if len(workers) != 1 or (worker := workers.pop()) is None:
            raise InternalError(f"{op.name} needs its pieces on one worker")
        specs = op.result_specs(list(map(spec_of, operands)), attrs)
        results = [Value(worker, spec) for spec in (specs if isinstance(specs, tuple) else [specs])]
        inputs = [x.value if type(x) is Piece else x for x in operands]
        self._steps.append(Run(worker, op, inputs, attrs, results))
        pieces = tuple([Piece(self, value) for value in results])
        return pieces if isinstance(specs, tuple) else pieces[0]

    def apply(self, op: OpDef | str, /, *operands: Argument, **attrs: Any) -> Any:
        """Runs an op on whole tensors, by its own algorithm. Returns one, or a tuple of them."""
        return self._planner(self, lookup(op) if isinstance(op, str) else op, operands, attrs)

    def call(self, op: OpDef | str, /, *operands: Any, **attrs: Any) -> Any:
        """Is `run` for pieces, and `apply` for whole tensors."""
        is_local = any(type(x) is Piece for x in operands)
        return (self.run if is_local else self.apply)(op, *operands, **attrs)

    @property
    def xp(self) -> Any:
        """A namespace in which `xp.name(...)` is `call("name", ...)`."""
        return _Namespace(self)

    def move(self, piece: Piece, worker: int) -> Piece:
        """Returns a piece on `worker`, sending it there unless it is there."""
        if piece.worker == worker:
            return piece
        result = Value(worker, piece.spec)
        self._steps.append(Move([piece.value], [result]))
        return Piece(self, result)

    def read(self, *pieces: Piece) -> list[Array]:
        """Runs the plan so far, and waits for the values of small pieces. Raises their failure."""
        if pieces and all(x.value in self.known for x in pieces):
            return [self.known[x.value] for x in pieces]
        self._end_stage()
        waits = [self._devices[x.worker]._download([self._handle(x)]) for x in pieces]
        return [wait()[0] for wait in waits]

    def measure(self, *pieces: Piece) -> None:
        """Runs the plan so far, and waits to learn the sizes that values decide."""
        self._end_stage()
        handles = list(map(self._handle, pieces))
        waits = [moves.ask(x.device._link, [x], describe_only=True) for x in handles]
        for piece, wait in zip(pieces, waits, strict=True):
            piece.spec = piece.value.spec = wire.decode_spec(wait()[0])

    def commit(self, pieces: Sequence[Piece], target: Sharded) -> None:
        """Puts last the writes to `target` that gave `pieces`, so that all happen or none."""
        values = {piece.value for piece in pieces}
        runs = [x for x in self._steps if type(x) is Run and x.results[0] in values]
        moved = set[Step](runs)
        self._steps = [step for step in self._steps if step not in moved]
        is_agreed = len(runs) > 1 and not target.is_small_replica
        self._steps += [Agreed(runs)] if is_agreed else runs

    # What is outside the plan

    def operand(self, x: MeshHandle | Scalar) -> Sharded | Number:
        if isinstance(x, MeshHandle):
            return self.tensor(x)
        first = len(self.given)
        self.given += wire.SCALAR_WRITERS[type(x)](x)
        return Number(x, [(i, 0) for i in range(first, len(self.given))])

    def tensor(self, x: MeshHandle) -> Sharded:
        """Returns a tensor of this mesh, or of another in its session."""
        x.form.crew.tails.release()
        source = len(self.given)
        self.given.append(x.id)
        is_own = x.form.crew is self.crew
        workers = self.crew.workers if is_own else list(map(self.worker_of, x.form.crew.devices))
        copies = []
        for tile, slots in zip(x.layout.tiles, x.layout.slots, strict=True):
            spec = TensorSpec(shape_of(tile.box), x.dtype)
            values = [Value(workers[w], spec, (source, slot * KIN)) for w, slot in slots.items()]
            copies.append({value.worker: Piece(self, value) for value in values})
        owners = tuple([tuple(sorted(each)) for each in copies])
        return Sharded(x.layout if is_own else Layout(x.layout.cuts, owners), copies)

    def are_one(self, first: Sharded, second: Sharded) -> bool:
        """Tells whether two operands are one tensor. A plan that builds on that is not kept."""
        ids = [[piece.value.id for _, piece in x] for x in (first, second)]
        if first.layout != second.layout or None in ids[0] or None in ids[1]:
            return False
        words: Any = [[(self.given[source], slot) for source, slot in each] for each in ids]  # type: ignore[misc]
        self.is_reusable = self.is_reusable and words[0] != words[1]
        return bool(words[0] == words[1])

    def adopt(self, handle: RemoteHandle) -> Piece:
        """Returns a plain tensor as a piece. The caller keeps the handle until the plan has run."""
        self.given.append(handle.id)
        value = Value(self.worker_of(handle.device), handle.spec, (len(self.given) - 1, 0))
        return Piece(self, value)

    def worker_of(self, device: Any) -> int:
        """Returns the number of a device, which may be one of the session's outside the mesh."""
        if not any(device is known for known in self._devices):
            self._devices.append(device)
        return next(number for number, known in enumerate(self._devices) if known is device)

    def replace(self, new: Sharded, *, donate: bool) -> tuple[Sharded, tuple[int, ...]]:
        """Returns `new`, which has the layout of `target`, as an update of it, and its `written`.

        A tile of the last update takes part in this one, so that it is skipped if that has failed.
        """
        assert self.target is not None
        self._steps = steps.needed(self._steps, [piece.value for _, piece in new])
        makers = {step.results[0]: step for step in self._steps if type(step) is Run}
        uses = collections.Counter(value for step in self._steps for value in step.reads)
        uses.update(piece.value for _, piece in new)
        olds = [piece.value for _, piece in self.target]
        written = [n for n, (_, piece) in enumerate(new) if piece.value is not olds[n]]
        if self.written and set(written).isdisjoint(self.written):
            written += self.written[:1]
        remaining = iter(olds)
        notes: list[Step] = []

        def last_step(box: Box, piece: Piece) -> Piece:
            old, maker = next(remaining), makers.get(piece.value)
            if maker is None or uses[piece.value] > 1:
                piece = self.run(IDENTITY, piece)
            elif donate and maker.operands[:1] == [old] and maker.reads.count(old) == 1:
                maker.donate = True
            notes.append(Replace([piece.value, old]))
            return piece

        new = new.map(last_step)
        pieces = [piece for _, piece in new]
        self.commit([pieces[n] for n in written], self.target)
        self._steps += notes
        return new, tuple(written) if len(written) < len(olds) else ()

    def overwrite(self, new: Piece, old: Piece, *, donate: bool) -> None:
        """Makes the last step, which gave `new`, an update of `old` on that worker alone."""
        last = self._steps[-1]
        assert type(last) is Run and last.results == [new.value]
        last.donate = donate and last.reads.count(old.value) == 1
        self._steps.append(Replace([new.value, old.value]))

    def take_steps(self) -> list[Step]:
        """Hands over the steps so far, for a caller that will put them in order itself."""
        taken, self._steps = self._steps, []
        return taken

    def take_gathered(self, tensors: Sequence[Argument], least: int) -> int:
        """Returns `gathered` if the user would notice it beside an op's tensors, and resets it."""
        gathered, self.gathered, count = self.gathered, 0, len(self.crew.workers)
        share = max([spec_of(x).nbytes for x in tensors], default=0) / count
        return gathered if count > 1 and gathered >= max(least, share / 8) else 0

    def finish(
        self, result: Sharded | Piece | Sequence[Sharded | Piece], first: Sequence[Step] = ()
    ) -> Program:
        """Compiles the plan. A piece among the results becomes a plain tensor on its worker.

        Args:
            first: Steps that were taken, to run as they are before any others.
        """
        is_single = isinstance(result, _Planned)
        results: list[Any] = [result] if is_single else list(result)  # type: ignore[arg-type]
        outputs: list[Form | Plain] = []
        named: list[Value] = []
        for source, x in enumerate(results, len(self.given)):
            if isinstance(x, Piece):
                outputs.append(Plain(self._devices[x.worker], x.spec))
                named.append(self._named(x, (source, 0)))
                continue
            outputs.append(self._forms.of(x.spec, x.layout))
            for copies, slots in zip(x.copies, x.layout.slots, strict=True):
                named += [self._named(copies[w], (source, slots[w] * KIN)) for w in slots]
        program = self._compile(outputs, named, (), first)
        program.is_single = is_single
        return program

    def overlooks(self, x: Argument) -> bool:
        """Tells, after `finish`, whether an operand has a tile whose failure would go unnoticed."""
        if not isinstance(x, Sharded) or not x.layout.cut_axes:
            return False
        return any(self._read.isdisjoint([p.value for p in own.values()]) for own in x.copies)

    def _named(self, piece: Piece, id: steps.Word) -> Value:
        if piece.value.id is not None:
            piece = self.run(IDENTITY, piece)
        piece.value.id = id
        return piece.value

    def _compile(
        self,
        outputs: list[Form | Plain],
        named: list[Value],
        kept: Sequence[Value],
        ordered: Sequence[Step] = (),
    ) -> Program:
        order = steps.with_early_moves(steps.needed(self._steps, named), self.crew.tile_bytes)
        order, self._steps = [*ordered, *order], []
        self._read.update(x for step in order for x in step.reads)
        last, source = outputs[-1], len(self.given) + len(outputs) - 1
        first_free = source, (max(last.offsets) if type(last) is Form else 0) + KIN
        spent = {x for step in order for x in step.reads if x.holder}.difference(kept)
        late = order if steps.only_rearrange(order) else steps.tail(order)
        nbytes = collections.Counter[int]()
        for x in {x for step in late for x in step.reads}:
            nbytes[x.worker] += x.spec.nbytes
        if len(outputs) > 1 or max(nbytes.values(), default=0) > self.crew.tile_bytes:
            late = ()
        return Program(self._devices, order, outputs, first_free, spent, len(late))

    def _end_stage(self) -> None:
        """Runs the steps so far. Each piece that the algorithm still has gets a handle."""
        if not self.may_wait:
            raise WouldWaitError
        self.is_reusable = False
        kept = [piece.value for reference in self._pieces if (piece := reference())]
        if not (made := [value for value in kept if value.id is None]):
            return
        for source, value in enumerate(made, len(self.given)):
            value.id = source, 0
        program = self._compile([Plain(self._devices[x.worker], x.spec) for x in made], made, kept)
        program.is_single = False
        for value, handle in zip(made, program.run(self._mesh, self.given), strict=True):
            value.holder = handle

    def _handle(self, piece: Piece) -> RemoteHandle:
        assert piece.value.id is not None
        source, offset = piece.value.id
        device: RemoteDevice = self._devices[piece.worker]
        return RemoteHandle.borrowed(device, piece.spec, self.given[source] + offset, piece.value)


class _Namespace:
    def __init__(self, plan: Builder) -> None:
        self._plan = plan

    def __getattr__(self, name: str) -> Callable[..., Any]:
        return functools.partial(self._plan.call, name)
