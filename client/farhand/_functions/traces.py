"""One trace of a Python function, and the cache of those that a function has."""

from __future__ import annotations

import collections
import functools
import re
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from farhand._functions.graph_function import GraphFunction
from farhand._functions.guards import ATOMS, Guards, Place
from farhand._functions.probes import Inquiry, probe_of, turn_of
from farhand._functions.signatures import Form, constants_of, identifier, map_traced
from farhand._functions.tracer import Tracer
from farhand._functions.watch import Watch, rely_on
from farhand._runtime import scope
from farhand._runtime.device import TensorHandle
from farhand._runtime.recorder import recorders
from farhand._runtime.tracing import Answer
from farhand._tensor.tensor import Tensor
from farhand_core.errors import FailedPreconditionError, InvalidArgumentError
from farhand_core.mutexes import RLock
from farhand_core.ops.base.registry import OpDef
from farhand_core.specs import TensorSpec

MAX_TRACES = 64
"""Signatures of each function. The one that was used longest ago makes room."""

_MAX_VARIANTS = 4  # of one signature, for flags that go back and forth


class _Number(Tensor):
    """Stands for a 0-d argument. One trace serves scalars and arrays, which `+=` tells apart."""

    is_taken_for_scalar = False

    def _in_place(self, op: OpDef, other: Any) -> Tensor:
        self.is_taken_for_scalar = True
        return Tensor(self.handle)._in_place(op, other)


class Trace(NamedTuple):
    """What one run of the Python function left.

    Attributes:
        probes: For each answer that it holds for, what computes that, if anything can.
        turn: What a call holds from its probes to its launch, if those read a variable.
        has_stand_ins: Whether a tape around it would follow zeros that eager code doesn't have.
        constants: The arguments that were not traced, whose ids may be in the signature.
        captured: Each captured tensor's handle, with its count of writes.
        obstacle: Why the trace is good for only the call that made it, if that is so.
        scalars: The positions, among the traced arguments, of those that get `+=` or its kin.
        session: The default one at the time, if the function names a device of it.
    """

    function: GraphFunction
    probes: list[GraphFunction | None]
    turn: RLock | None
    has_stand_ins: bool
    results: Form
    guards: Guards
    constants: list[Any]
    captured: list[tuple[TensorHandle, int]]
    obstacle: str | None
    scalars: list[int]
    session: object

    def is_foreign(self) -> bool:
        """Tells whether its device names lead into an open session that is not the caller's."""
        return self.session in scope.sessions and self.session is not scope.default_session()

    def has_stale_captures(self) -> bool:
        return any(handle._write_count() != count for handle, count in self.captured)

    def check_scalars(self, given: Sequence[Any]) -> None:
        """Raises if `+=` would write to one of these arguments, and not just rebind its name."""
        for x in map(given.__getitem__, self.scalars):
            if isinstance(x, _Number):  # the call of the trace around this one will tell
                x.is_taken_for_scalar = True
            elif isinstance(x, np.ndarray) or (isinstance(x, Tensor) and not x._is_scalar):
                raise InvalidArgumentError(
                    "a traced function can't write to its arguments, as `+=` does to a 0-d array. "
                    "Write `x = x + y`, or keep the state in a farhand.Variable"
                )


class Traces:
    """The traces of a function, by signature.

    Attributes:
        last_miss: What had changed when a signature's traces last were of no use.
    """

    def __init__(self) -> None:
        self.last_miss: str | None = None
        self._variants: collections.OrderedDict[Hashable, list[Trace]] = collections.OrderedDict()

    def __len__(self) -> int:
        return sum(map(len, list(self._variants.values())))

    def find(self, key: Hashable) -> Trace | None:
        """Returns a trace that does what the Python function would do now."""
        try:
            self._variants.move_to_end(key)
            variants = self._variants[key]
        except KeyError:
            self.last_miss = None
            return None
        for trace in variants:
            if trace.guards.broken() or (trace.captured and trace.has_stale_captures()):
                continue
            if recorders():
                if trace.function._definition.hides_ops:
                    continue
                rely_on(trace.guards)
            return trace
        broken = variants[0].guards.broken()
        self.last_miss = f"{broken.label if broken else 'a tensor that it captured'} has changed"
        return None

    def add(self, key: Hashable, trace: Trace) -> None:
        older = filter(_may_return, self._variants.get(key, ()))
        self._variants[key] = [trace, *older][:_MAX_VARIANTS]
        if len(self._variants) > MAX_TRACES:
            self._variants.popitem(last=False)


def _may_return(trace: Trace) -> bool:
    """Tells whether only a plain value keeps a trace from use. Others could hold much memory."""
    broken = trace.guards.broken()
    is_plain = isinstance(broken, Place) and isinstance(broken.value, ATOMS)
    return is_plain and not trace.has_stale_captures()


def make_trace(
    name: str,
    f: Callable[..., Any],
    args: Sequence[tuple[str, Any]],
    kwargs: Mapping[str, Any],
    twins: Sequence[int],
    passes: Mapping[str, bool],
    inquiry: Inquiry,
) -> Trace:
    """Runs `f` on stand-ins for its tensors. Each of `args` comes with its parameter's name.

    `twins`, unless it is empty, has for each tensor the position of the first that is the same.
    """
    tracer = Tracer(name)
    constants = [(label, x) for label, tree in (*args, *kwargs.items()) for x in constants_of(tree)]
    stand_ins: list[Tensor] = []
    probes: list[GraphFunction | None] = []
    callers_scope = scope.current_scope()

    def traced(label: str, leaf: Any) -> Any:
        if twins and (first := twins[len(stand_ins)]) < len(stand_ins):
            stand_ins.append(stand_ins[first])
        else:
            spec = leaf._spec if isinstance(leaf, Tensor) else TensorSpec(leaf.shape, leaf.dtype)
            kind = _Number if spec.shape == () else Tensor
            stand_ins.append(kind(tracer.add_argument(spec, identifier(label))))
        return stand_ins[-1]

    def stand_in(label: str, tree: Any) -> Any:
        return map_traced(functools.partial(traced, label), tree)

    def decide(conditions: TensorHandle | None) -> Answer:
        probe = None
        if conditions is not None:
            probe = probe_of(tracer.definition([conditions], passes, watch.leaves_alone))
        if isinstance(probe, tuple):
            return probe
        if len(probes) == len(inquiry.answers):
            with scope.entered(callers_scope):
                inquiry.ask(probe, may_abandon=watch.obstacle() is None)
        probes.append(probe)
        return inquiry.answers[len(probes) - 1]

    tracer.oracle = decide
    try:
        positional = [stand_in(label, tree) for label, tree in args]
        named = {label: stand_in(label, tree) for label, tree in kwargs.items()}
        watch = Watch(f, constants)
        outputs: list[TensorHandle] = []
        with tracer.active():
            results = Form(watch.run(*positional, **named), outputs, watch.outside.known)
        if inquiry.unanswered:
            raise FailedPreconditionError(f"{name} can't be traced past an exception of its tape")
        function = GraphFunction._of(tracer.definition(outputs, passes, watch.leaves_alone))
    except Exception as error:
        if tracer.has_unknown_sizes and re.search("NoneType|OpenSize", str(error)):
            error.add_note(
                f"While {name} is traced, a size that depends on values, or that a "
                "TensorSpec leaves open, is not a number."
            )
        raise
    finally:
        tracer.close()
    tensors = [x for value, x in function._definition.captures.items() if not value.is_variable]
    captured = [(handle, handle._write_count()) for handle in tensors]
    numbers = {i: x for i, x in enumerate(stand_ins) if isinstance(x, _Number)}
    scalars = [i for i, x in numbers.items() if x.is_taken_for_scalar]
    owners = [device._owner for device in function._definition.devices.values()]
    session = own if (own := scope.default_session()) in owners else None
    return Trace(
        function,
        probes,
        turn_of(function, probes),
        tracer.has_stand_ins,
        results,
        watch.guards(),
        constants,
        captured,
        watch.obstacle(),
        scalars,
        session,
    )
