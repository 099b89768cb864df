"""Branches and loops over handles: one node in a trace, and plain Python outside one."""

from __future__ import annotations

import collections
import functools
import itertools
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import closing
from typing import Any, TypeAlias

from farhand._array import manipulation
from farhand._array.creation import asarray
from farhand._autodiff.contingent import anywhere
from farhand._autodiff.detours import note_writes
from farhand._autodiff.graph import SparingBackward
from farhand._autodiff.tape import GradientTape
from farhand._functions import masking
from farhand._functions.control_gradients import Derivatives
from farhand._functions.definition import state_key
from farhand._functions.replay import Handles, Replay
from farhand._functions.symbols import NestedOp
from farhand._functions.tracer import Tracer
from farhand._runtime import composites, scope
from farhand._runtime.device import Device, Operand, TensorHandle
from farhand._runtime.dispatch import dispatch
from farhand._runtime.examples import differs
from farhand._runtime.recorder import recorders
from farhand._runtime.tracing import current_trace
from farhand._tensor.tensor import Tensor
from farhand._tensor.variable import Variable, variable_of
from farhand_core.errors import CancelledError, InvalidArgumentError
from farhand_core.graphs import checks, ir
from farhand_core.graphs.inference import join
from farhand_core.graphs.ir import Graph, Node, Value
from farhand_core.ops.base.registry import Attrs, Pullback
from farhand_core.ops.rows import TAKE_ROWS
from farhand_core.ops.variables import READ, READ_ROWS
from farhand_core.specs import TensorSpec

Condition: TypeAlias = Callable[[Operand, Handles], TensorHandle]
Step: TypeAlias = Callable[[Operand, Handles], Handles]
"""Like a `Condition`, it takes the number of the iteration and the carried values."""


def branch(
    predicate: Operand, if_true: Callable[[], Handles], if_false: Callable[[], Handles]
) -> Handles:
    tracer = current_trace()
    if not isinstance(predicate, TensorHandle):
        return if_true() if predicate else if_false()
    if differs(predicate):
        return masking.either(predicate, if_true, if_false)
    if not isinstance(tracer, Tracer):
        return if_true() if is_true("cond", Tensor(predicate)) else if_false()
    with closing(Tracer("if_true", tracer)) as first, closing(Tracer("if_false", tracer)) as second:
        with first.active():
            if_so = if_true()
        with second.active():
            if_not = if_false()
        bodies, captures = _bodies([first, second], [if_so, if_not])
    try:
        specs = checks.branch_specs(*bodies)
    except InvalidArgumentError as error:
        raise InvalidArgumentError(f"cond: {error}") from None
    return emit(tracer, ir.COND, [predicate, *captures], specs, bodies, {})


def loop(
    condition: Condition,
    step: Step,
    carried: Handles,
    *,
    history: bool = False,
    unkept: tuple[int, ...] = (),
) -> Handles:
    """Returns the last carried values, or with `history` what the node of that form gives."""
    tracer = current_trace()
    if not isinstance(tracer, Tracer):
        return _drive(condition, step, carried, history, unkept)
    specs = [handle.spec for handle in carried]
    while True:
        bodies, captures = _trace_loop(tracer, condition, step, carried, specs)
        stepped = [value.spec for value in bodies[1].outputs]
        if not all(map(checks.is_alike, specs, stepped)):
            raise InvalidArgumentError(
                "while_loop: the body must keep each value's dtype and number of axes, but it "
                f"takes {specs} and gives {stepped}"
            )
        # A size that the body changes is unknown in all iterations, so it is traced again as that.
        widened = list(map(join, specs, stepped))
        if widened == specs:
            break
        specs = widened
    results = checks.history_specs(specs) if history else specs
    attrs = {name: value for name, value in [("history", history), ("unkept", unkept)] if value}
    return emit(tracer, ir.WHILE_LOOP, [*carried, *captures], results, bodies, attrs)


def replayer(devices: Mapping[str, Device]) -> Replay:
    return Replay(devices, branch, loop)


def emit(
    tracer: Tracer,
    name: str,
    operands: Sequence[TensorHandle],
    specs: Sequence[TensorSpec],
    bodies: Sequence[Graph],
    attrs: Attrs,
) -> Handles:
    """Dispatches a node with bodies, and gives the tapes that see it its derivatives."""
    derivatives = Derivatives(name, bodies, operands, attrs, replayer(tracer.devices))
    op = NestedOp(
        name=name,
        infer=lambda: tuple(specs),
        kernel=_only_traced,
        bodies=tuple(bodies),
        vjp=[Pullback(_only_traced)] * len(operands),
        # Caches of rules outlive the op, and must not keep its operands alive.
        jvp=weakref.proxy(derivatives),
    )
    results: Handles = dispatch(op, list(operands), attrs)
    note_writes(operands)
    # One backward branch or loop serves all operands, where a rule for each would repeat it.
    for recorder in recorders():
        if isinstance(recorder, GradientTape):
            recorder._record_call(name, operands, results, SparingBackward(derivatives.backward))
    return results


def is_true(name: str, predicate: Tensor) -> bool:
    """Reads a condition. If it has several shares, they must agree."""
    answers = [bool(part) for part in composites.split(predicate)]
    if len(set(answers)) > 1:
        raise InvalidArgumentError(
            f"{name}: the components of {predicate.device} disagree on the condition: {answers}. "
            "They can go different ways only inside a function, with no collective or plain "
            "variable in the body and no tape around the call"
        )
    return answers[0]


def _only_traced(*arguments: Any, **attrs: Any) -> None:
    raise NotImplementedError


def _drive(
    condition: Condition, step: Step, carried: Handles, history: bool, unkept: tuple[int, ...]
) -> Handles:
    """Runs a loop from this process, which reads the condition before each iteration."""
    sessions = [scope.default_session(), *(handle.device._owner for handle in carried)]
    cancellations = _cancellations(sessions)
    rows = []
    length: Any = 0
    for number in itertools.count():
        running = condition(number, carried)
        if not is_true("while_loop", anywhere(running)):
            break
        if _cancellations(sessions) > cancellations:
            raise CancelledError("the loop was cancelled while it ran")
        if history:
            rows.append([None if i in unkept else x for i, x in enumerate(carried)])
            length += Tensor(running).astype(int) if differs(running) else 1
        if differs(running):
            carried = masking.advanced(running, functools.partial(step, number), carried)
        else:
            carried = step(number, carried)
    if not history:
        return carried
    columns = zip(*rows, carried, strict=True)
    stacks = [manipulation.stack([Tensor(x) for x in column if x]) for column in columns]
    return [asarray(length).handle, *(stack[:-1].handle for stack in stacks)]


def _cancellations(sessions: Sequence[object]) -> int:
    return sum(getattr(session, "_cancellations", 0) for session in sessions)


def _trace_loop(
    tracer: Tracer, condition: Condition, step: Step, initial: Handles, specs: Sequence[TensorSpec]
) -> tuple[list[Graph], list[TensorHandle]]:
    def arguments(inner: Tracer) -> tuple[Operand, Handles]:
        inner.iteration = inner.add_argument(ir.INTEGER, "iteration")
        carried = [inner.add_argument(spec, "carried", writable=True) for spec in specs]
        for handle, first in zip(carried, initial, strict=True):
            handle._origins = tracer.origins([first])
        return inner.iteration, carried

    testing, stepping = Tracer("condition", tracer), Tracer("step", tracer)
    with closing(testing), closing(stepping):
        with testing.active():
            predicate = condition(*arguments(testing))
        with stepping.active():
            stepped = step(*arguments(stepping))
        return _bodies([testing, stepping], [[predicate], stepped])


def _bodies(
    tracers: Sequence[Tracer], outputs: Sequence[Handles]
) -> tuple[list[Graph], list[TensorHandle]]:
    """Returns graphs that all take the same captures, and the handles to pass for those."""
    for tracer, handles in zip(tracers, outputs, strict=True):
        for handle in handles:
            tracer.capture(handle)
    captures = list({handle: None for tracer in tracers for handle in tracer.captures})
    bodies = [t.graph(handles, captures) for t, handles in zip(tracers, outputs, strict=True)]
    watchers = [recorder for recorder in recorders() if not isinstance(recorder, Tracer)]
    uses: dict[Hashable, set[str]] = collections.defaultdict(set)
    for body in bodies:
        pairs = zip(reversed(body.parameters), reversed(captures), strict=False)
        keys = {value: state_key(handle) for value, handle in pairs}
        for node in body.nodes:
            for value in node.values:
                if value.is_variable:
                    uses[keys[value]].update(_uses(node, value))
    for index, handle in enumerate(captures):
        if (variable := variable_of(handle)) is None:
            continue
        position = index - len(captures)
        if _is_read_once(variable, uses[state_key(handle)], is_watched=bool(watchers)):
            bodies = [_taking_value(body, body.parameters[position]) for body in bodies]
            captures[index] = variable.handle
        elif any(node.op == READ.name for body in bodies for node in ir.walk(body.nodes)):
            for recorder in watchers:  # so that asking for its gradient is an error, and not None
                recorder._note_variable(variable)
    return bodies, captures


def _uses(node: Node, cell: Value) -> set[str]:
    """Returns the ops that take a cell: that of the node, or else those within its bodies."""
    if node.op not in (ir.COND, ir.WHILE_LOOP):
        return {node.op}
    found: set[str] = set()
    for body in node.bodies:
        for inner in _parameters_for(cell, node, body):
            found.update(*(_uses(each, inner) for each in body.nodes if inner in each.values))
    return found


def _parameters_for(cell: Value, node: Node, body: Graph) -> list[Value]:
    pairs = zip(reversed(body.parameters), reversed(node.inputs), strict=False)
    return [parameter for parameter, given in pairs if given is cell]


def _is_read_once(variable: Variable, uses: set[str], *, is_watched: bool) -> bool:
    """Tells whether to read a variable before the node, and pass the bodies only its value.

    They can then run on another device than it, and be differentiated. But another session may
    write to a shared variable at any time, and a table is better read a few rows at a time.
    """
    if is_watched:
        return uses <= {READ.name, READ_ROWS.name}
    return uses == {READ.name} and variable.shared_name is None


def _taking_value(body: Graph, cell: Value) -> Graph:
    value = Value(cell.name, cell.spec)

    def rewritten(node: Node) -> Node:
        if cell not in node.values:
            return node
        if node.bodies:
            bodies = [
                functools.reduce(_taking_value, _parameters_for(cell, node, inner), inner)
                for inner in node.bodies
            ]
            return node.substitute({cell: value}).replace(bodies=tuple(bodies))
        if node.op == READ.name:
            return node.substitute({cell: value}).replace(op="identity", attrs={})
        return node.substitute({cell: value}).replace(op=TAKE_ROWS.name, attrs={"sparse": True})

    parameters = tuple(value if parameter is cell else parameter for parameter in body.parameters)
    return body.with_nodes(map(rewritten, body.nodes)).replace(parameters=parameters)
