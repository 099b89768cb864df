"""`function`: tracing on demand, with the traces cached by signature."""

from __future__ import annotations

import collections
import functools
import inspect
import re
import threading
import types
import warnings
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, overload

import farhand
from farhand._autodiff.values import matching_leaves
from farhand._call_sites import stack_level
from farhand._device import TensorHandle
from farhand._functions.graph_function import SUMS_GRADIENTS, Argument, GraphFunction, fitted
from farhand._functions.signatures import Form, is_traced, signature
from farhand._functions.tracer import Tracer
from farhand._tensor import Tensor
from farhand._trees import leaves, map_leaves, with_leaves
from farhand_core.errors import InvalidArgumentError, InvalidTypeError
from farhand_core.graphs.optimizer import check_pass_names
from farhand_core.specs import TensorSpec

MAX_TRACES = 64
"""For each function. The one that was used longest ago makes room."""

_CALLS_WATCHED = 10
_TOO_MANY_TRACES = 5
_GENERAL = "general"  # the key of the trace for an input signature


class _Trace(NamedTuple):
    function: GraphFunction
    results: Form
    constants: list[Any]  # the arguments that were not traced, whose ids may be in its key
    captured: list[tuple[TensorHandle, int]]  # each tensor's handle, with its count of writes

    def is_current(self) -> bool:
        """Tells whether the tensors from outside still have the values that were captured."""
        return not self.captured or all(x._write_count() == count for x, count in self.captured)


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
        self._traces: collections.OrderedDict[Hashable, _Trace] = collections.OrderedDict()
        self._tracing = threading.RLock()
        self._unfinished: set[Hashable] = set()
        self._needs_sizes = False
        self._attribute: str | None = None
        self._calls = 0
        self._traced_at: collections.deque[int] = collections.deque(maxlen=_TOO_MANY_TRACES)
        self._has_warned = False

    @property
    def trace_count(self) -> int:
        """How many times the Python function has been traced."""
        return self._trace_count

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self._calls += 1
        arguments: list[Argument] = []
        if self._input_signature is None:
            key = signature((args, kwargs) if kwargs else args, arguments), bool(kwargs)
            if TensorSpec in map(type, arguments):
                raise InvalidTypeError(f"{self._name}: a TensorSpec has no values; see .trace()")
            trace = self._find(key, args, kwargs)
        else:
            arguments = self._fit(self._input_signature, args, kwargs)
            trace = self._find_for_signature(self._input_signature, arguments)
        if trace.function._sums_gradients(arguments):
            return self._call_eagerly(arguments, args, kwargs)
        return trace.results.filled(trace.function._call(arguments))

    def trace(self, *args: Any, **kwargs: Any) -> GraphFunction:
        """Returns the graph for these arguments, without running it. A `TensorSpec` can stand for
        a tensor, and with an input signature no arguments are needed.
        """
        if self._input_signature is not None and not args and not kwargs:
            return self._find(_GENERAL, self._input_signature, {}).function
        key = signature((args, kwargs) if kwargs else args, []), bool(kwargs)
        return self._find(key, args, kwargs).function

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
        warnings.warn(
            f"{self._name} runs eagerly, as it {SUMS_GRADIENTS}", stacklevel=stack_level()
        )
        tensors = (
            Tensor(x) if isinstance(x, TensorHandle) else farhand.asarray(x) for x in arguments
        )
        if self._input_signature is not None:
            return self._f(*with_leaves(self._input_signature, tensors))
        args, kwargs = map_leaves(lambda x: next(tensors) if is_traced(x) else x, (args, kwargs))
        return self._f(*args, **kwargs)

    def _fit(
        self, specs: tuple[Any, ...], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> list[Argument]:
        if kwargs:
            bound = self._python_signature.bind(*args, **kwargs)
            args, kwargs = bound.args, bound.kwargs
        if kwargs or len(args) != len(specs):
            raise InvalidTypeError(
                f"{self._name}: its input signature has {len(specs)} arguments, "
                f"but the call has {len(args) + len(kwargs)}"
            )
        pairs = zip(matching_leaves(self._name, specs, args), leaves(specs), strict=True)
        return [fitted(x, spec, f"{self._name}: argument {i}") for i, (x, spec) in enumerate(pairs)]

    def _find_for_signature(self, specs: tuple[Any, ...], arguments: list[Argument]) -> _Trace:
        obstacle = None
        if not self._needs_sizes:
            try:
                return self._find(_GENERAL, specs, {})
            except Exception as error:
                if all(spec.known for spec in leaves(specs)):
                    raise
                obstacle = f"{type(error).__name__}: {error}"
        exact = tuple([TensorSpec(x.shape, x.dtype) for x in arguments])
        trace = self._find(exact, with_leaves(specs, exact), {})
        if obstacle is not None:
            self._needs_sizes = True
            warnings.warn(
                f"{self._name} needs a size that its input signature leaves open, so it is traced "
                f"for each shape. Without that size it raised {obstacle}",
                stacklevel=stack_level(),
            )
        return trace

    def _find(self, key: Hashable, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Trace:
        try:
            self._traces.move_to_end(key)
            if (trace := self._traces[key]).is_current():
                return trace
        except KeyError:
            pass
        with self._tracing:
            if key in self._traces and self._traces[key].is_current():
                return self._traces[key]
            if key in self._unfinished:
                raise InvalidArgumentError(
                    f"{self._name} calls itself with the same signature, so its trace would never "
                    "end; write the recursion as a farhand.while_loop"
                )
            self._unfinished.add(key)
            try:
                trace = self._trace(args, kwargs)
            finally:
                self._unfinished.remove(key)
            # One that uses the values of a trace around it is of no use once that has ended.
            if not trace.function._is_inner:
                self._traces[key] = trace
                self._note_trace()
            if len(self._traces) > MAX_TRACES:
                self._traces.popitem(last=False)
            return trace

    def _trace(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Trace:
        self._trace_count += 1
        tracer = Tracer(self._name)
        constants = []

        def traced(name: str, leaf: Any) -> Any:
            if not is_traced(leaf):
                constants.append(leaf)
                return leaf
            spec = leaf._spec if isinstance(leaf, Tensor) else TensorSpec(leaf.shape, leaf.dtype)
            return Tensor(tracer.add_argument(spec, identifier(name)))._as_array()

        def stand_in(name: str, tree: Any) -> Any:
            return map_leaves(functools.partial(traced, name), tree)

        names = [*self._python_signature.parameters, *["x"] * len(args)]
        try:
            args = tuple(map(stand_in, names, args))
            kwargs = {name: stand_in(name, tree) for name, tree in kwargs.items()}
            outputs: list[TensorHandle] = []
            with tracer.active():
                results = Form(self._f(*args, **kwargs), outputs)
            traced_function = GraphFunction._traced(tracer, outputs, self._passes)
            tensors = [x for x, value in tracer.captures.items() if not value.is_variable]
            captured = [(handle, handle._write_count()) for handle in tensors]
            return _Trace(traced_function, results, constants, captured)
        except Exception as error:
            if tracer.has_unknown_sizes and re.search("NoneType|OpenSize", str(error)):
                error.add_note(
                    f"While {self._name} is traced, a size that depends on values, or that a "
                    "TensorSpec leaves open, is not a number."
                )
            raise
        finally:
            tracer.end()

    def _note_trace(self) -> None:
        self._traced_at.append(self._calls)
        is_constant = self._calls - self._traced_at[0] < _CALLS_WATCHED and self._traced_at[0] > 0
        if len(self._traced_at) == _TOO_MANY_TRACES and is_constant and not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"{self._name} was traced again in {_TOO_MANY_TRACES} of its last {_CALLS_WATCHED} "
                "calls. Each new shape, Python number or other object is a new trace, as is a "
                "write to a captured tensor: pass numbers that change as tensors, and give "
                "shapes that change an input_signature",
                stacklevel=stack_level(),
            )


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
            and the values of its other arguments.
        input_signature: A `TensorSpec`, or a nest of them, for each argument. One trace then
            serves all arguments that fit.
        passes: `False` for any optimiser pass to leave out, by its name in `graphs.PASSES`.
    """
    if f is None:
        return lambda f: Function(f, input_signature, passes=passes)
    return Function(f, input_signature, passes=passes)


def identifier(name: str) -> str:
    """Returns the nearest thing to `name` that a graph or a value can be called."""
    name = re.sub(r"[^A-Za-z0-9_]", "_", name.strip("<>"))[:128]
    return name if re.match(r"[A-Za-z_]", name) else f"_{name}"
