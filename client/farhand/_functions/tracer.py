"""The interpreter that turns ops into the nodes of a graph."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, cast

from farhand._array.streams import Masks, Restart, Source, Stream
from farhand._autodiff.detours import Differentiator
from farhand._autodiff.forward import ForwardAccumulator
from farhand._autodiff.rules import DIFFERENTIABLE
from farhand._autodiff.tape import GradientTape
from farhand._base.call_sites import call_site
from farhand._functions.definition import Definition, Draw, Setting
from farhand._functions.guards import is_same
from farhand._functions.late_gradients import defer_gradient
from farhand._functions.symbols import HERE, NestedOp, TracedDevice, TracedHandle
from farhand._runtime import sums
from farhand._runtime.device import Device, Operand, TensorHandle
from farhand._runtime.dispatch import execute
from farhand._runtime.examples import BatchedHandle
from farhand._runtime.local import LOCAL, LocalHandle
from farhand._runtime.placement import leader
from farhand._runtime.recorder import Backward, Recorder, recorders
from farhand._runtime.scope import Scope, entered
from farhand._runtime.tracing import Answer, Trace, Tunable
from farhand._tensor.tensor import Tensor
from farhand._tensor.variable import variable_of
from farhand_core.dtypes import Array
from farhand_core.errors import FailedPreconditionError, InvalidArgumentError, UnsupportedError
from farhand_core.graphs import checks, ir
from farhand_core.graphs.inference import as_tuple, infer
from farhand_core.graphs.ir import Graph, Input, Names, Node, Value
from farhand_core.limits import MAX_GRAPH_DEPTH
from farhand_core.ops import variables
from farhand_core.ops.base.registry import OPS, Attrs, OpDef
from farhand_core.ops.collectives import GroupOp
from farhand_core.ops.copies import TO_DEVICE
from farhand_core.ops.identities import STOP_GRADIENT
from farhand_core.ops.keys import DERIVE_KEY
from farhand_core.specs import SCALAR_SPECS, TensorSpec, spec_of

# Their tangents are right whatever the sizes turn out to be.
_SIZE_BLIND = frozenset({ir.WHILE_LOOP, "identity", "after", "to_device", "take_rows", "select"})


class Tracer(Recorder, Trace):
    """Builds one graph. The tapes around it see nothing; those inside it pass their ops on to it.

    Args:
        parent: The tracer of the function that this is a branch or a loop body of.

    Attributes:
        captures: The parameter for each handle from outside that the traced code has used.
        devices: The devices that nodes name.
        handles: Kept alive, so that a tape remembers every op until the trace ends.
        site: Stands in for the calling line, while another graph's nodes are copied in.
        iteration: In a loop's body, the number of the iteration.
        has_stand_ins: Whether zeros stand in for gradients that eager code may not have.
        oracle: Does what `decide` promises, for the function and all its branches and loops.
    """

    def __init__(self, name: str, parent: Tracer | None = None) -> None:
        super().__init__()
        self.name = name
        self.parent = parent
        self.depth: int = parent.depth + 1 if parent else 0
        if self.depth > MAX_GRAPH_DEPTH:
            raise checks.too_deep()
        self.nodes: list[Node] = []
        self.arguments: list[Value] = []
        self.captures: dict[TensorHandle, Value] = {}
        self.devices: dict[str, Device] = parent.devices if parent else {}
        self.handles: dict[Value, TracedHandle] = {}
        self.site = 0
        self.iteration: TracedHandle | None = None
        self.oracle: Callable[[TensorHandle | None], Answer] = _no_answer
        self.has_ended = False
        self.has_stand_ins = False
        self.has_unknown_sizes = False
        self._recording = True
        self._root: Tracer = parent._root if parent else self
        self._draws: list[Draw] = []
        self._generators: set[Stream] = set()
        self._settings: dict[tuple[Setting, float], TracedHandle] = {}  # with the value it had
        self._around: list[Recorder] = []  # those that will see the finished graph
        self._between: list[Recorder] = []  # those between it and its parent
        self._watched: set[TensorHandle] = set()
        self._hides_ops = False
        self._names = Names()
        self._read_only: set[Value] = set()
        self._stand_ins: dict[int, TracedDevice] = parent._stand_ins if parent else {}
        self._variables: list[Any] = parent._variables if parent else []
        self._bits: dict[TensorHandle, int] = parent._bits if parent else {}
        self._sources: set[int] = parent._sources if parent else set()

    def active(self) -> contextlib.AbstractContextManager[None]:
        """Traces the ops of a `with` block."""
        self.take_over(scope := Scope(None, None, None))
        return entered(scope)

    def take_over(self, scope: Scope) -> None:
        """Makes a scope that is being entered this tracer's."""
        self._between = recorders()
        for recorder in self._between:
            self._around += recorder._listening() if isinstance(recorder, Tracer) else [recorder]
        scope.name, scope.device, scope.interpreter = HERE._name, HERE, self._interpret

    def add_argument(self, spec: TensorSpec, name: str, *, writable: bool = False) -> TracedHandle:
        handle = self._new(name, spec, HERE)
        self.arguments.append(handle._value)
        if self.parent is None:
            handle._origins = self._bit(handle)
        if not writable:
            self._read_only.add(handle._value)
        return handle

    def add_variable(self, cell: TensorHandle, name: str) -> None:
        """Makes a variable the next argument, where it would otherwise be captured."""
        self.arguments.append(Value(self._names.new(name), cell.spec, is_variable=True))
        self.captures.setdefault(cell, self.arguments[-1])

    def value_of(self, operand: Operand) -> Input:
        """Returns what stands for `operand` in the graph, and captures it if need be."""
        return self.capture(operand) if isinstance(operand, TensorHandle) else operand

    def capture(self, handle: TensorHandle) -> Value:
        if isinstance(handle, TracedHandle):
            if handle._tracer.has_ended:
                raise handle._misuse()
            if handle._tracer is self:
                return handle._value
        if handle not in self.captures:
            variable = variable_of(handle)
            if variable is not None:
                self._variables.append(variable)  # a cell is known as one only while this lives
            name = self._names.new("captured" if variable is None else "variable")
            self.captures[handle] = Value(name, handle.spec, variable is not None)
            self.has_unknown_sizes |= not handle.spec.known
        return self.captures[handle]

    def graph(
        self, outputs: Iterable[TensorHandle], captures: Iterable[TensorHandle] | None = None
    ) -> Graph:
        """Returns the graph so far, which takes the arguments and then the captures."""
        for recorder in self._around:
            if any(map(recorder._follows, self.handles.values())):
                raise UnsupportedError(
                    f"a {type(recorder).__name__} from outside {self.name} can't watch, or "
                    "differentiate, a tensor that is traced in it. Open a tape in there"
                )
        values = tuple(map(self.capture, outputs))
        captured = [self.capture(x) for x in (self.captures if captures is None else captures)]
        return Graph(self.name, (*self.arguments, *captured), tuple(self.nodes), values)

    def definition(
        self,
        outputs: Iterable[TensorHandle],
        passes: Mapping[str, bool],
        is_free: Callable[[Tunable, str], bool] = lambda owner, name: True,
    ) -> Definition:
        """Returns the whole function. A setting that it touched itself keeps the value it had."""
        graph = self.graph(outputs)
        settings, fixed = {}, {}
        for (setting, number), handle in self._settings.items():
            if is_free(*setting) and is_same(getattr(*setting), number):
                settings[handle._value] = setting
            else:
                fixed[handle._value] = number
        drawn = [value for draw in self._draws for value in (draw.key, draw.number)]
        graph = graph.with_nodes(node.substitute(fixed) for node in graph.nodes)
        graph = graph.replace(parameters=(*graph.parameters, *settings, *drawn))
        checks.check_size(graph)
        given = {self.handles[value]: value for value in self.arguments} | self.captures
        bits = {value: self._bits.get(handle, 0) for handle, value in given.items()}
        return Definition(
            graph,
            {value: handle for handle, value in self.captures.items()},
            settings,
            list(self._draws),
            self.devices,
            passes,
            [[value for value in bits if bits[value] & source] for source in self._sources],
            [value for h, value in given.items() if h in self._watched and not value.is_variable],
            self._hides_ops,
        )

    def close(self) -> None:
        """Lets go of all that was traced, which a handle that has leaked would otherwise keep."""
        self.has_ended, self._between, self.oracle = True, [], _no_answer
        self.handles, self.captures, self.nodes, self._variables = {}, {}, [], []
        self.devices, self._stand_ins, self._bits, self.iteration = {}, {}, {}, None
        self._draws, self._settings, self._around, self._watched = [], {}, [], set()

    def origins(self, operands: Iterable[Operand]) -> int:
        """Returns a bit for each of the function's parameters that `operands` come from."""
        found = 0
        for x in operands:
            if isinstance(x, TracedHandle) and x._tracer._bits is self._bits:
                found |= x._origins
            elif isinstance(x, TensorHandle):
                found |= self._bit(x)
        return found

    def note_source(self, handles: Iterable[TensorHandle]) -> None:
        self._sources.add(self.origins(handles))

    def upload(self, array: Array, device: Device | None) -> TensorHandle:
        local, where = cast(LocalHandle, LOCAL._upload(array)), self._stand_in(device or HERE)
        if local.spec.nbytes > ir.MAX_CONSTANT_BYTES:
            return self.emit(TO_DEVICE.name, [local], [local.spec], where)[0]
        return self.emit(ir.CONSTANT, [], [local.spec], where, constant=local.array)[0]

    def emit(
        self,
        op: str,
        operands: Sequence[Operand],
        specs: Sequence[TensorSpec],
        device: TracedDevice,
        **fields: Any,
    ) -> list[TensorHandle]:
        """Appends a node, and returns its results."""
        checks.check_node_count(len(self.nodes) + 1)
        inputs = tuple(map(self.value_of, operands))
        results = [self._new(op, spec, device) for spec in specs]
        # An op on a variable goes wherever that lives, which is for each call to say.
        follows_variable = op in OPS and any(isinstance(x, Value) and x.is_variable for x in inputs)
        node = Node(
            op,
            inputs,
            tuple(result._value for result in results),
            device="" if follows_variable else self._label(device),
            site=self.site or call_site(0),
            **fields,
        )
        self.nodes.append(node)
        origins = self.origins(operands)
        for result in results:
            result._node, result._origins = node, origins
        return list(results)

    def can_write(self, handle: TensorHandle) -> bool:
        while isinstance(handle, BatchedHandle):
            handle = handle.inner
        is_own = isinstance(handle, TracedHandle) and handle._tracer is self
        return is_own and self.capture(handle) not in self._read_only

    def note_generator(self, generator: Stream) -> None:
        self._generators.add(generator)

    def draw(self, stream: Source) -> list[Operand]:
        generator = stream.stream if isinstance(stream, Masks) else stream
        if isinstance(generator, Stream) and generator in self._generators:
            return generator._next_draw()
        if self.parent is None:
            key, number = (self._new(name, ir.INTEGER, HERE) for name in ("key", "draw"))
            self._draws.append(Draw(stream, key._value, number._value))
            return [key, number]
        if isinstance(stream, Restart):
            raise UnsupportedError(
                "random.seed can't be called in a traced branch or loop. Call it before, or "
                "draw from a Generator that is made there"
            )
        position = self.parent.draw(stream)
        for recorder in reversed(self._between):
            position[0] = recorder._vary(position[0])
        if self.iteration is not None:
            operands = [position[0], self.iteration]
            position[0] = self._interpret(DERIVE_KEY, operands, {}, None, False)
        return position

    def setting(self, owner: Tunable, name: str) -> Operand:
        root, key = self._root, (Setting(owner, name), getattr(owner, name))
        if key not in root._settings:
            root._settings[key] = root._new(name, SCALAR_SPECS[float], HERE)
        return root._settings[key]

    def real_device(self, device: Device | None) -> Device | None:
        return device._target if isinstance(device, TracedDevice) else device

    def decide(self, conditions: TensorHandle | None) -> Answer:
        return self._root.oracle(None if self.parent else conditions)

    def _note_stand_ins(self) -> None:
        self._root.has_stand_ins = True

    def defer_gradient(
        self, tape: GradientTape, targets: list[Tensor], sources: list[Tensor], seeds: list[Any]
    ) -> list[Tensor | None] | None:
        self._root._watched.update(x._handle for x in sources if x._handle is not None)
        if not self.has_unknown_sizes:
            return None
        return defer_gradient(self, tape, targets, sources, seeds)

    def _interpret(
        self, op: OpDef, operands: list[Operand], attrs: Attrs, device: Device | None, donate: bool
    ) -> Any:
        if self.has_ended:
            raise FailedPreconditionError(f"the trace of {self.name} has ended")
        if op is variables.CREATE:
            raise InvalidArgumentError(
                f"a variable can't be created while {self.name} is traced, since the body runs "
                "only once. Create it outside, and use it or pass it in"
            )
        if op is variables.SLOT:  # an optimiser's state, which is made once and then captured
            return execute(op, operands, attrs, device, False)
        if op is TO_DEVICE and variable_of(operands[0]) is not None:
            return operands[0]  # forward mode gathers all operands of a loop, but a variable stays
        specs = [spec_of(self.value_of(x)) for x in operands]
        results = op.infer() if isinstance(op, NestedOp) else infer(op, specs, attrs)
        if self.has_unknown_sizes and op.name not in _SIZE_BLIND:
            _check_tangents(op, operands, as_tuple(results))
        bodies = op.bodies if isinstance(op, NestedOp) else ()
        where = self._place(op, operands, device)
        handles = self.emit(op.name, operands, as_tuple(results), where, attrs=attrs, bodies=bodies)
        if isinstance(op, GroupOp):
            for handle, rank in zip(handles, operands, strict=True):
                handle.device = self._stand_in(cast(TensorHandle, rank).device)
        self._note_watched(operands)
        sums.note(op, operands, handles[0] if handles else None)
        if not all(recorder._recording for recorder in self._around):
            handles = list(map(self._hidden, handles))
        return tuple(handles) if isinstance(results, tuple) else handles[0]

    def _listening(self) -> list[Recorder]:
        return [recorder for recorder in self._around if recorder._recording]

    def _note_watched(self, operands: Iterable[Operand]) -> None:
        """Notes the function's own parameters among `operands` that a recorder in it follows."""
        handles = [x for x in operands if isinstance(x, TensorHandle)]
        given = [x for x in handles if x in self._bits or not isinstance(x, TracedHandle)]
        for recorder in recorders() if given else ():
            self._root._watched.update(filter(recorder._follows, given))

    def _hidden(self, result: TensorHandle) -> TensorHandle:
        """Makes a constant of what is computed while a tape around this graph is stopped."""
        if result.dtype not in DIFFERENTIABLE or result.spec.weak:
            return result
        if any(isinstance(recorder, Differentiator) for recorder in self._listening()):
            raise UnsupportedError(
                f"stop_recording in {self.name}, which is traced, can't hide ops from one tape and "
                "show them to another around it. Use farhand.stop_gradient"
            )
        self._root._hides_ops = True
        device = cast(TracedDevice, result.device)
        return self.emit(STOP_GRADIENT.name, [result], [result.spec], device)[0]

    def _bit(self, parameter: TensorHandle) -> int:
        return self._bits.setdefault(parameter, 1 << len(self._bits))

    def _place(self, op: OpDef, operands: list[Operand], device: Device | None) -> TracedDevice:
        """An op that names no device follows the operands that did, as it would eagerly."""
        requested = self._stand_in(device or HERE)
        if requested is not HERE or op is TO_DEVICE:
            return requested
        traced = [x for x in operands if isinstance(x, TracedHandle)]
        placed = [x for x in traced if x.device is not HERE and not x._is_snapshot]
        return leader(placed).device if placed else HERE

    def _stand_in(self, device: Device) -> TracedDevice:
        target = self.real_device(device)
        if target is None:
            return HERE
        if id(target) not in self._stand_ins:
            self._stand_ins[id(target)] = TracedDevice(target)
        return self._stand_ins[id(target)]

    def _label(self, device: TracedDevice) -> str:
        if device._target is None:
            return ""
        self.devices[str(device._target)] = device._target
        return str(device._target)

    def _new(self, name: str, spec: TensorSpec, device: TracedDevice) -> TracedHandle:
        value = Value(self._names.new(name), spec)
        self.has_unknown_sizes |= not spec.known
        self.handles[value] = TracedHandle(self, value, device)
        return self.handles[value]

    def _record_call(
        self,
        name: str,
        operands: Sequence[TensorHandle],
        results: Sequence[TensorHandle],
        backward: Backward,
    ) -> None:
        """Traces a custom gradient's backward function too, for a tape around a later call."""
        # The operands that can have a gradient come first, and only `backward` knows how many.
        objection = ""
        for count in range(len(operands), -1, -1):
            inner = Tracer("backward", self)
            try:
                with inner.active():
                    seeds = [Tensor(inner.add_argument(y.spec, "gradient")) for y in results]
                    gradients = backward(seeds, range(count)) if count else []
                    found = {i: g.handle for i, g in enumerate(gradients) if g is not None}
                body, captures = inner.graph(found.values()), list(inner.captures)
                break
            except Exception as error:  # it is one only if that gradient is ever asked for
                objection = str(error)
            finally:
                inner.close()
        attrs = {
            "name": name,
            "operands": len(operands),
            "results": len(results),
            "positions": tuple(found),
            "differentiable": count,
            "objection": objection,
        }
        inputs = [*operands, *results, *captures]
        self.emit(ir.CUSTOM_GRADIENT, inputs, [], HERE, attrs=attrs, bodies=(body,))


def _no_answer(conditions: TensorHandle | None) -> Answer:
    return ()


def _check_tangents(op: OpDef, operands: list[Operand], results: Sequence[TensorSpec]) -> None:
    handles = [x for x in operands if isinstance(x, TensorHandle)]
    if all(spec.known for spec in (*results, *(handle.spec for handle in handles))):
        return
    for recorder in recorders():
        if isinstance(recorder, ForwardAccumulator) and any(map(recorder._follows, handles)):
            raise UnsupportedError(
                f"{op.name}: forward mode inside a function needs to know every size. "
                "Put it around the call instead"
            )
