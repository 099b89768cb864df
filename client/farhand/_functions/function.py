"""`function`: tracing on demand, with the traces cached by signature."""

from __future__ import annotations

import collections
import copy
import functools
import inspect
import types
import warnings
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, overload

from farhand._array.creation import asarray
from farhand._array.float_errors import CheckedInTrace
from farhand._autodiff.values import matching_leaves
from farhand._base.call_sites import stack_level
from farhand._base.trees import leaves, with_leaves
from farhand._functions.graph_function import SUMS_GRADIENTS, Argument, GraphFunction, fitted
from farhand._functions.probes import Inquiry, Unanswerable, standing_alone
from farhand._functions.signatures import (
    identifier,
    map_traced,
    signature,
    traced_leaves,
    without_twins,
)
from farhand._functions.traces import Trace, Traces, make_trace
from farhand._runtime.checking import is_checking
from farhand._runtime.device import TensorHandle
from farhand._runtime.recorder import recorders
from farhand._runtime.scope import default_session
from farhand._runtime.tracing import Answer, current_trace
from farhand._tensor.tensor import Tensor
from farhand_core.errors import InvalidArgumentError, InvalidTypeError, UnsupportedError
from farhand_core.graphs.optimizer import check_pass_names
from farhand_core.mutexes import RLock
from farhand_core.specs import TensorSpec

_CALLS_WATCHED = 10
_TOO_MANY_TRACES = 5
_MAX_ANSWERS = 32  # each branch can double them, and tracing costs more than an eager call
_GENERAL = "general"  # the key of the trace for an input signature


class Function:
    """What `function` returns. Call it as you would the Python function."""

    def __init__(
        self,
        f: Callable[..., Any],
        input_signature: Sequence[Any] | None = None,
        *,
        passes: Mapping[str, bool] | None = None,
    ) -> None:
        if not callable(f):
            raise InvalidTypeError(f"function: needs something to call, not a {type(f).__name__}")
        if input_signature is not None and not (
            isinstance(input_signature, list | tuple)
            and all(isinstance(leaf, TensorSpec) for leaf in leaves(input_signature))
        ):
            raise InvalidTypeError(
                "input_signature is a list with a TensorSpec, or a nest of them, for each argument"
            )
        check_pass_names(passes or {})
        functools.update_wrapper(self, f, updated=())
        self._trace_count = 0
        self._f = f
        self._name = identifier(getattr(f, "__name__", type(f).__name__))
        self._input_signature = None if input_signature is None else tuple(input_signature)
        self._passes = dict(passes or {})
        self._traces = Traces()
        self._tracing = RLock()
        self._unfinished: set[Hashable] = set()
        self._needs_sizes = False
        self._is_eager = False
        self._is_inlined = False  # under a tape, `vmap` or another trace
        self._answers: set[tuple[Answer, ...]] = set()
        self._attribute: str | None = None
        self._calls = 0
        self._traced_at: collections.deque[int] = collections.deque(maxlen=_TOO_MANY_TRACES)
        self._has_warned = False

    @property
    def trace_count(self) -> int:
        """How many times the Python function has been traced."""
        return self._trace_count

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        is_eager = (self._is_eager or is_checking()) and not current_trace()
        if not is_eager and not (self._is_inlined and recorders()):
            self._calls += 1
            try:
                return self._call(args, kwargs)
            except CheckedInTrace:  # it turns `errstate` on, so each op has to be waited for
                if current_trace():
                    raise
                self._is_eager = True
            except Unanswerable:
                self._stop_asking()
        arguments: list[Argument] = []
        if self._input_signature is None:
            signature((args, kwargs) if kwargs else args, arguments)
        else:
            given = self._leaves(self._input_signature, args, kwargs)
            arguments = self._fitted(self._input_signature, given)
        return self._call_eagerly(arguments, args, kwargs)

    def _stop_asking(self) -> None:
        if recorders():
            self._is_inlined = True
            return
        self._is_eager = True
        warnings.warn(
            f"{self._name} runs eagerly, as its branches or loops decide which gradients are None. "
            "To have it traced, pass unconnected_gradients='zero' to the tape",
            stacklevel=stack_level(),
        )

    def _fitted(self, specs: tuple[Any, ...], given: list[Any]) -> list[Argument]:
        pairs = enumerate(zip(given, leaves(specs), strict=True))
        return [fitted(x, spec, f"{self._name}: argument {i}") for i, (x, spec) in pairs]

    def _call(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], inquiry: Inquiry | None = None
    ) -> Any:
        arguments: list[Argument] = []
        if self._input_signature is None:
            key = signature((args, kwargs) if kwargs else args, arguments), bool(kwargs)
            if TensorSpec in map(type, arguments):
                raise InvalidTypeError(f"{self._name}: a TensorSpec has no values; see .trace()")
            distinct, twins = without_twins(arguments)
            trace = self._find(key, args, kwargs, twins, inquiry := inquiry or Inquiry(distinct))
            if trace.scalars:
                trace.check_scalars(traced_leaves((args, kwargs)))
        else:
            given = self._leaves(self._input_signature, args, kwargs)
            arguments = self._fitted(self._input_signature, given)
            distinct, twins = without_twins(arguments)
            inquiry = inquiry or Inquiry(distinct)
            trace = self._find_for_signature(self._input_signature, arguments, twins, inquiry)
            trace.check_scalars(given)
        if trace.turn and trace.obstacle is None and inquiry.has_to_wait():
            inquiry.answers, inquiry.has_turn = (), True
            with trace.turn:
                return self._call(args, kwargs, inquiry)
        if trace.has_stand_ins and trace.obstacle is None and recorders():
            raise Unanswerable
        if trace.probes and (inquiry.has_guessed or len(self._answers) > _MAX_ANSWERS):
            self._stop_asking()
        function = trace.function
        if (objection := function._objection(distinct)) is None:
            handles = function._call(inquiry.arguments or distinct, inquiry.drawn)
            return trace.results.filled(handles)
        if obstacle := trace.obstacle or (inquiry.drawn and "it has drawn random numbers"):
            raise UnsupportedError(
                f"{self._name} {objection}. Nor can it run again eagerly, as {obstacle}"
            )
        if objection is SUMS_GRADIENTS:
            warnings.warn(f"{self._name} runs eagerly, as it {objection}", stacklevel=stack_level())
        return self._call_eagerly(arguments, args, kwargs)

    def trace(self, *args: Any, **kwargs: Any) -> GraphFunction:
        """Returns the graph for these arguments, without running it. A `TensorSpec` can stand for
        a tensor, and with an input signature no arguments are needed.
        """
        if self._input_signature is not None and not args and not kwargs:
            trace = self._find(_GENERAL, self._input_signature, {}, (), Inquiry(None))
        else:
            key = signature((args, kwargs) if kwargs else args, []), bool(kwargs)
            trace = self._find(key, args, kwargs, (), Inquiry(None))
        return standing_alone(trace.function)

    def __set_name__(self, owner: type, name: str) -> None:
        self._attribute = name

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        """Gives each instance traces of its own, which go when it does."""
        if instance is None:
            return self
        if self._attribute is None or not hasattr(instance, "__dict__"):
            return types.MethodType(self, instance)
        # Not under the method's own name, where it would hide an override that calls `super()`.
        bound = vars(instance).setdefault("_farhand_functions", _Bound())
        if self not in bound or bound[self]._f.__self__ is not instance:
            if self in bound:  # the instance is a shallow copy of another
                bound = vars(instance)["_farhand_functions"] = _Bound()
            method = types.MethodType(self._f, instance)
            bound[self] = Function(method, self._input_signature, passes=self._passes)
        return bound[self]

    def __deepcopy__(self, memo: dict[int, Any]) -> Function:
        """The copy starts without traces. If the function is a method, its object is copied."""
        twin = Function(copy.deepcopy(self._f, memo), self._input_signature, passes=self._passes)
        twin._attribute = self._attribute
        return twin

    def __repr__(self) -> str:
        return f"<Function {self._name} with {len(self._traces)} traces>"

    @functools.cached_property
    def _python_signature(self) -> inspect.Signature:
        try:
            return inspect.signature(self._f)
        except ValueError:
            return inspect.signature(lambda *x: None)

    def _call_eagerly(
        self, arguments: list[Argument], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        if self._input_signature is not None:
            tensors = (Tensor(x) if isinstance(x, TensorHandle) else asarray(x) for x in arguments)
            return self._f(*with_leaves(self._input_signature, tensors))
        given = map_traced(lambda x: x if isinstance(x, Tensor) else asarray(x), (args, kwargs))
        return self._f(*given[0], **given[1])

    def _leaves(
        self, specs: tuple[Any, ...], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> list[Any]:
        if kwargs:
            bound = self._python_signature.bind(*args, **kwargs)
            args, kwargs = bound.args, bound.kwargs
        if kwargs or len(args) != len(specs):
            raise InvalidTypeError(
                f"{self._name}: its input signature has {len(specs)} arguments, "
                f"but the call has {len(args) + len(kwargs)}"
            )
        return list(matching_leaves(self._name, specs, args))

    def _find_for_signature(
        self,
        specs: tuple[Any, ...],
        arguments: list[Argument],
        twins: tuple[int, ...],
        inquiry: Inquiry,
    ) -> Trace:
        obstacle = None
        if not self._needs_sizes:
            try:
                return self._find(_GENERAL, specs, {}, twins, inquiry)
            except Exception as error:
                if inquiry.unanswered or all(spec.known for spec in leaves(specs)):
                    raise
                obstacle = f"{type(error).__name__}: {error}"
                inquiry.answers = ()
        exact = tuple([TensorSpec(x.shape, x.dtype) for x in arguments])
        trace = self._find(exact, with_leaves(specs, exact), {}, twins, inquiry)
        if obstacle is not None:
            self._needs_sizes = True
            warnings.warn(
                f"{self._name} needs a size that its input signature leaves open, so it is traced "
                f"for each shape. Without that size it raised {obstacle}",
                stacklevel=stack_level(),
            )
        return trace

    def _find(
        self,
        key: Hashable,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        twins: tuple[int, ...],
        inquiry: Inquiry,
    ) -> Trace:
        """Any trace for the answers so far has the next question, and tracing asks all the rest."""
        if twins:
            key = key, twins, None
        while True:
            trace = self._traces.find(_with_answers(key, inquiry.answers))
            trace = trace or self._make(key, args, kwargs, twins, inquiry)
            if trace.session is not None and trace.is_foreign():
                key = key, id(default_session())  # which the trace keeps alive
            elif trace.turn and inquiry.has_to_wait():
                return trace
            elif len(inquiry.answers) < len(trace.probes):
                inquiry.ask(trace.probes[len(inquiry.answers)])
            else:
                return trace

    def _make(
        self,
        key: Hashable,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        twins: tuple[int, ...],
        inquiry: Inquiry,
    ) -> Trace:
        with self._tracing:
            if trace := self._traces.find(_with_answers(key, inquiry.answers)):
                return trace
            if key in self._unfinished:
                raise InvalidArgumentError(
                    f"{self._name} calls itself with the same signature, so its trace would never "
                    "end; write the recursion as a farhand.while_loop"
                )
            self._trace_count += 1
            names = [*self._python_signature.parameters, *["x"] * len(args)]
            named = list(zip(names, args, strict=False))
            try:
                self._unfinished.add(key)
                trace = make_trace(self._name, self._f, named, kwargs, twins, self._passes, inquiry)
            finally:
                self._unfinished.discard(key)
            # One that uses the values of a trace around it is of no use once that has ended.
            if not trace.function._is_inner:
                known = len(self._answers)
                stages = [inquiry.answers[:n] for n in range(len(inquiry.answers) + 1)]
                self._answers.update(stages[1:])
                for answers in stages if trace.obstacle is None else ():
                    self._traces.add(_with_answers(key, answers), trace)
                if not known or len(self._answers) == known:
                    self._warn_if_slow(trace)
            return trace

    def _warn_if_slow(self, trace: Trace) -> None:
        self._traced_at.append(self._calls)
        is_constant = self._calls - self._traced_at[0] < _CALLS_WATCHED and self._traced_at[0] > 0
        if self._has_warned:
            return
        if len(self._traced_at) == _TOO_MANY_TRACES and is_constant:
            why = trace.obstacle or self._traces.last_miss
            message = (
                f"was traced again in {_TOO_MANY_TRACES} of its last {_CALLS_WATCHED} calls"
                + (f", since {why}. " if why else ". ")
                + "Each new shape, Python number or other object is a new trace: pass numbers "
                "that change as tensors, keep state in a farhand.Variable, and give shapes that "
                "change an input_signature"
            )
        elif large := [guard.label for guard in trace.guards.arrays if guard.is_slow]:
            message = (
                f"reads through the large array {large[0]} at each call, to see if it has "
                "changed. Make it a tensor, or set its flags.writeable to False"
            )
        else:
            return
        self._has_warned = True
        warnings.warn(f"{self._name} {message}", stacklevel=stack_level())


def _with_answers(key: Hashable, answers: tuple[Answer, ...]) -> Hashable:
    return (key, answers, ...) if answers else key


class _Bound(dict[Function, Function]):
    """An instance's methods. A copy or a pickle of the instance starts without them."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _Bound, ()


@overload
def function(
    f: Callable[..., Any],
    input_signature: Sequence[Any] | None = None,
    *,
    passes: Mapping[str, bool] | None = None,
) -> Function: ...


@overload
def function(
    f: None = None,
    input_signature: Sequence[Any] | None = None,
    *,
    passes: Mapping[str, bool] | None = None,
) -> Callable[[Callable[..., Any]], Function]: ...


def function(
    f: Callable[..., Any] | None = None,
    input_signature: Sequence[Any] | None = None,
    *,
    passes: Mapping[str, bool] | None = None,
) -> Any:
    """Traces `f` into a graph at its first call, and from then on runs that as one op.

    >>> @function
    ... def norm(x):
    ...     return (x * x).sum() ** 0.5
    >>> float(norm(farhand.asarray([3.0, 4.0])))
    5.0

    Args:
        f: It is traced once for each signature: the shapes and dtypes of its tensors and arrays,
            and the values of its other arguments. It is traced again when a name, attribute, item
            or array that it read from outside has changed.
        input_signature: A `TensorSpec`, or a nest of them, for each argument. One trace then
            serves all arguments that fit.
        passes: `False` for any optimiser pass to leave out, by its name in `graphs.PASSES`.
    """
    if f is None:
        return lambda f: Function(f, input_signature, passes=passes)
    return Function(f, input_signature, passes=passes)
