"""`GraphFunction`: a graph together with what it captured, ready to be called."""

from __future__ import annotations

import contextlib
import itertools
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from farhand._array import streams
from farhand._array.creation import asarray
from farhand._array.float_errors import as_one
from farhand._functions import extraction, saving
from farhand._functions.control import replayer
from farhand._functions.definition import Definition
from farhand._functions.launch import Launch
from farhand._functions.symbols import TracedHandle
from farhand._functions.tracer import Tracer
from farhand._runtime import placement, scope
from farhand._runtime.checking import is_checking
from farhand._runtime.device import Device, Operand, TensorHandle
from farhand._runtime.local import LOCAL
from farhand._runtime.recorder import recorders
from farhand._runtime.scope import current_scope, resolve
from farhand._runtime.tracing import current_trace
from farhand._tensor.tensor import Tensor, holds_tensors
from farhand._tensor.variable import Variable, variable_of
from farhand_core import errors
from farhand_core.dtypes import Array
from farhand_core.files.drafts import whole_file
from farhand_core.graphs import ir
from farhand_core.graphs.inference import covers
from farhand_core.graphs.ir import Graph, Value
from farhand_core.specs import TensorSpec

_MAX_LAUNCHES = 64

SUMS_GRADIENTS = (
    "takes a gradient for a value that is not on the parallel device of the call. That is a sum "
    "over the components, which a graph that runs on each alone can't make. Put the value on the "
    "parallel device, and all_reduce its gradient"
)

_SPLITS_A_TENSOR = (
    "differentiates for a tensor that reaches it twice, as an argument and as another argument or "
    "a capture, but its graph takes those for two. Pass a .copy()"
)

Argument: TypeAlias = TensorHandle | Array
"""An array is sent to a device only once it is known where the call runs."""


class _Ready(NamedTuple):
    launch: Launch
    extras: list[TensorHandle]  # what the graph for these shapes captured beyond the general one
    devices: list[Device]  # kept, since the key of the cache has only their ids


class GraphFunction:
    """A graph that can be called. It takes tensors and variables, and returns a tuple of tensors.

    It comes from `Function.trace`, `FunctionBuilder.finalize` or `load`.
    """

    def __init__(self) -> None:
        raise errors.InvalidTypeError(
            "a GraphFunction comes from Function.trace, FunctionBuilder.finalize or graphs.load"
        )

    @classmethod
    def _of(cls, definition: Definition) -> GraphFunction:
        function = cls.__new__(cls)
        function._hold(definition)
        return function

    def _hold(self, definition: Definition) -> None:
        graph, captures = definition.graph, list(definition.captures.values())
        self._definition = definition
        self._arguments = definition.arguments
        self._captures = captures
        self._settings = list(definition.settings.values())
        self._streams = [draw.stream for draw in definition.draws]
        positions = {value: position for position, value in enumerate(graph.parameters)}
        self._sources = [[positions[value] for value in source] for source in definition.sources]
        self._watched = [positions[value] for value in definition.watched]
        self._variables = list(map(variable_of, captures))  # kept alive
        labels = {node.device for node in ir.walk(graph.nodes)} - {""}
        self._named = {label: definition.devices.get(label, label) for label in sorted(labels)}
        self._is_general = not all(value.spec.known for value in self._arguments)
        self._is_inner = any(isinstance(handle, TracedHandle) for handle in captures)
        self._has_variable_arguments = any(value.is_variable for value in self._arguments)
        # Data that was captured from this process goes wherever it is needed.
        anchors = [h for h in captures if h.device is not LOCAL or variable_of(h) is not None]
        self._captured_on = {id(h.device) for h in anchors if _is_resident(h)}
        self._anchor = placement.leader(anchors) if anchors else None
        self._ready: dict[tuple[Any, ...], _Ready] = {}

    @property
    def graph(self) -> Graph:
        """The ops as they were traced.

        Its parameters are the arguments, what was captured, the settings of optimisers, and then
        a key and a number for each random draw.
        """
        return self._definition.graph

    @property
    def name(self) -> str:
        """The name that it is printed and registered under."""
        return self.graph.name

    @property
    def input_specs(self) -> tuple[TensorSpec, ...]:
        """What each argument must fit."""
        return tuple(value.spec for value in self._arguments)

    @property
    def output_specs(self) -> tuple[TensorSpec, ...]:
        """What is known of each result before a call."""
        return tuple(value.spec for value in self.graph.outputs)

    def __call__(self, *arguments: Any) -> tuple[Tensor, ...]:
        checked = self._checked(arguments)
        if objection := self._objection(checked):
            raise errors.UnsupportedError(f"{self.name} {objection}")
        if self._definition.hides_ops and recorders():
            raise errors.UnsupportedError(
                f"{self.name} stops a tape in a branch or loop, so it can't be called under "
                "another tape or in a trace. Use farhand.stop_gradient there"
            )
        return tuple(map(Tensor, self._call(checked, [])))

    def parts(self, *arguments: Any) -> list[tuple[Device, Graph]]:
        """Returns what a call with these arguments would run, in order: the optimised graphs."""
        checked = self._checked(arguments)
        here = self._place(checked)
        return self._prepare(here, uploaded(checked, here)).launch.parts()

    def extract(
        self, inputs: Sequence[str], outputs: Sequence[str], *, name: str | None = None
    ) -> GraphFunction:
        """Returns the part of this function that computes the values `outputs` from `inputs`.

        Values go by the names that printing shows. What was captured stays so. Of the updates of
        variables, only those that the outputs depend on are kept.
        """
        return self._of(extraction.extract(self._definition, inputs, outputs, name or self.name))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the function to a file, with the values of the tensors that it captured.

        A variable that it captured becomes an argument, after the others. The file appears whole
        or not at all.
        """
        data = saving.to_bytes(self._definition)
        with whole_file(Path(path).expanduser()) as file:
            file.write(data)

    def __deepcopy__(self, memo: object) -> GraphFunction:
        return self  # like a Python function, it shares what it captured

    def __str__(self) -> str:
        return str(self.graph)

    def __repr__(self) -> str:
        return f"<GraphFunction {self.name} with {len(self.graph.nodes)} nodes>"

    def _checked(self, arguments: Sequence[Any]) -> list[Argument]:
        if len(arguments) != len(self._arguments):
            raise errors.InvalidTypeError(
                f"{self.name} takes {len(self._arguments)} arguments, not {len(arguments)}"
            )
        pairs = zip(arguments, self._arguments, strict=True)
        return [self._fitted(argument, parameter) for argument, parameter in pairs]

    def _fitted(self, argument: Any, parameter: Value) -> Argument:
        if not parameter.is_variable:
            return fitted(argument, parameter.spec, f"{self.name}: {parameter.name}")
        if not isinstance(argument, Variable) or argument._spec is not parameter.spec:
            raise errors.InvalidTypeError(
                f"{self.name}: {parameter.name} must be a variable of {parameter.spec}"
            )
        return argument._cell

    def _objection(self, arguments: Sequence[Argument]) -> str | None:
        """Says why the graph would not do for these arguments what its ops would do eagerly."""
        if self._watched:
            ids = list(map(id, (*arguments, *self._captures)))
            if len(set(ids)) < len(ids) and any(ids.count(ids[i]) > 1 for i in self._watched):
                return _SPLITS_A_TENSOR
        return SUMS_GRADIENTS if self._sums_gradients(arguments) else None

    def _sums_gradients(self, arguments: Sequence[Argument]) -> bool:
        """Tells whether a call on a parallel device would take a gradient for a plain value.

        That is a sum over the components, but the graph runs on each of them alone.
        """
        if not self._sources or current_trace():
            return False
        here = self._place(arguments)
        if here._reaches(LOCAL):
            return False
        is_scoped = current_scope().name is not None  # so that an array would go there eagerly too
        given = (*arguments, *self._captures)
        is_packed = [x.device is here if isinstance(x, TensorHandle) else is_scoped for x in given]
        return not all(any(is_packed[i] for i in source) for source in self._sources)

    def _call(self, arguments: Sequence[Argument], drawn: list[Operand]) -> list[TensorHandle]:
        """Runs the function on arguments that fit it. Its first draws may be `drawn` already."""
        if is_checking():  # a graph has lost which of its ops only mask each other's NaNs
            return as_one(lambda: self._replay(arguments), arguments)
        if recorders():
            return self._replay(arguments)
        here = self._place(arguments)
        handles = uploaded(arguments, here)
        launch, extras, _ = self._prepare(here, handles)
        return launch.run([*handles, *self._captures, *self._numbers(here, drawn), *extras])

    def _replay(self, arguments: Sequence[Argument]) -> list[TensorHandle]:
        """Issues the ops one by one, for a tape or a trace that has to see them."""
        trace = current_trace()
        here = current_scope().resolve() if trace else self._place(arguments)
        with scope.device(here):
            handles = [x if isinstance(x, TensorHandle) else asarray(x).handle for x in arguments]
        given = [*handles, *self._captures]
        if trace:
            for source in self._sources:
                trace.note_source(given[position] for position in source)
        operands = [*given, *self._numbers(here, [])]
        with scope.device(None if not trace and self._is_spread(handles) else here):
            return replayer(self._devices())(self.graph, operands)

    def _numbers(self, here: Device | None, drawn: list[Operand]) -> list[Operand]:
        """Returns this call's settings, and the positions of its draws, which join `drawn`."""
        trace = current_trace() if self._settings else None
        numbers = list(itertools.starmap(trace.setting if trace else getattr, self._settings))
        for stream in self._streams[len(drawn) // 2 :]:
            drawn += streams.advance(stream, here)
        return numbers + drawn[: 2 * len(self._streams)]

    def _devices(self) -> dict[str, Device]:
        devices = {}
        for label, device in self._named.items():
            if isinstance(device, Device) and not device._retired:
                devices[label] = device
            else:  # a name outlives a worker's restart, and a session
                with scope.device(None):
                    devices[label] = resolve(label)
        return devices

    def _place(self, arguments: Sequence[Argument]) -> Device:
        """A call is placed as one op would be, with the captures among its operands."""
        if device := current_scope().resolve():
            return device
        handles = [x for x in (*arguments, self._anchor) if isinstance(x, TensorHandle)]
        for handle in handles:
            if isinstance(handle, TracedHandle):
                raise handle._misuse()
        return placement.place(handles)

    def _is_spread(self, arguments: Sequence[TensorHandle]) -> bool:
        """Tells whether ops are to follow their operands, which lie on several workers' devices."""
        if current_scope().name is not None:
            return False
        devices = self._captured_on | {id(x.device) for x in arguments if _is_resident(x)}
        return len(devices) > 1 and self._place(arguments)._is_remote

    def _prepare(self, here: Device, arguments: list[TensorHandle]) -> _Ready:
        named = self._devices() if self._named else {}
        devices = [here, *named.values()]
        is_spread = self._is_spread(arguments)
        if is_spread or self._has_variable_arguments:
            devices += [argument.device for argument in arguments]
        key: tuple[Any, ...] = (is_spread, *map(id, devices))
        if self._is_general:
            key += tuple([argument.spec for argument in arguments])
        ready = self._ready.get(key)
        if ready is None:
            graph, extras = self.graph, list[TensorHandle]()
            operands = [*arguments, *self._captures]
            if self._is_general:
                graph, extras = self._specialize(operands, named)
            pairs = list(zip(graph.parameters, operands, strict=False))
            homes = {value: operand.device for value, operand in pairs if value.is_variable}
            residents = {value: x.device for value, x in pairs if is_spread and _is_resident(x)}
            if len(self._ready) >= _MAX_LAUNCHES:
                self._ready.clear()
            launch = Launch(graph, here, named, homes, residents, self._definition.passes)
            ready = self._ready[key] = _Ready(launch, extras, devices)
        return ready

    def _specialize(
        self, operands: list[TensorHandle], named: dict[str, Device]
    ) -> tuple[Graph, list[TensorHandle]]:
        """Returns the graph for the shapes of `operands`, and whatever more that one takes."""
        with contextlib.closing(Tracer(self.name)) as tracer:
            inputs: list[TensorHandle] = []
            for value, x in itertools.zip_longest(self.graph.parameters, operands):
                if value.is_variable:
                    inputs.append(x)
                    tracer.add_variable(x, value.name)
                else:  # the settings and draws have no operands yet
                    spec = value.spec if x is None else x.spec
                    inputs.append(tracer.add_argument(spec, value.name))
            with tracer.active():
                outputs = list(map(tracer.capture, replayer(named)(self.graph, inputs)))
            extras = {h: value for h, value in tracer.captures.items() if not value.is_variable}
            parameters = (*tracer.arguments, *extras.values())
            return Graph(self.name, parameters, tuple(tracer.nodes), tuple(outputs)), list(extras)


def load(path: str | os.PathLike[str]) -> GraphFunction:
    """Reads a function that `GraphFunction.save` wrote. The file holds data, and no code."""
    data = Path(path).expanduser().read_bytes()
    try:
        return GraphFunction._of(saving.from_bytes(data))
    except Exception as error:
        raise errors.translate(error, os.fspath(path)) from None


def fitted(argument: Any, spec: TensorSpec, role: str) -> Argument:
    """Returns an argument that has `spec`. Python numbers and lists take its dtype."""
    if holds_tensors(argument):
        argument = asarray(argument)
    if isinstance(argument, Tensor):
        given = argument._spec
    else:
        argument = _as_array(argument, spec, role)
        given = TensorSpec(argument.shape, argument.dtype)
    if not covers(spec, given):
        kind = errors.InvalidArgumentError if spec.dtype == given.dtype else errors.InvalidTypeError
        raise kind(f"{role} must fit {spec}, but is {given}")
    return argument.handle if isinstance(argument, Tensor) else argument


def _as_array(argument: Any, spec: TensorSpec, role: str) -> Array:
    try:
        array = np.asarray(argument)
        if isinstance(argument, np.ndarray | np.generic):
            return array
        if array.size and np.result_type(spec.dtype, array.flat[0].item()) != spec.dtype:
            raise errors.InvalidTypeError(f"values of {array.dtype} don't fit {spec}")
        return np.asarray(argument, spec.dtype)
    except (AttributeError, TypeError, ValueError, OverflowError) as error:
        raise errors.InvalidTypeError(f"{role} must fit {spec}: {error}") from None


def uploaded(arguments: Sequence[Argument], device: Device) -> list[TensorHandle]:
    return [x if isinstance(x, TensorHandle) else device._upload(x) for x in arguments]


def _is_resident(handle: TensorHandle) -> bool:
    return handle.device._is_remote and not handle._is_snapshot
