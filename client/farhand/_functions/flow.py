"""`cond` and `while_loop`."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

from farhand._array.creation import asarray
from farhand._array.data_types import astype, result_type
from farhand._array.manipulation import reshape
from farhand._autodiff.values import matching_leaves
from farhand._base.trees import is_builtin, is_container, leaves, map_leaves, with_present
from farhand._functions import control
from farhand._functions.function import Function
from farhand._functions.replay import Handles
from farhand._functions.watch import Watch
from farhand._runtime.device import Operand, TensorHandle
from farhand._runtime.examples import differs
from farhand._runtime.tracing import current_trace
from farhand._tensor.tensor import Tensor
from farhand_core.dtypes import bool_
from farhand_core.errors import InvalidArgumentError, InvalidTypeError, UnsupportedError


def cond(
    pred: Any, true_fn: Callable[..., Any], false_fn: Callable[..., Any], *operands: Any
) -> Any:
    """Returns `true_fn(*operands)` if `pred` is true, and else `false_fn(*operands)`.

    In a traced function both are traced, and each call runs only the one that `pred` picks. They
    must return nests of the same form, dtypes and numbers of axes. Elsewhere this reads `pred`.
    """
    _check_callable("cond", true_fn, false_fn)
    if isinstance(pred, Tensor) and current_trace() is None and not differs(pred.handle):
        pred = control.is_true("cond", pred)
    if not isinstance(pred, Tensor):
        return (true_fn if pred else false_fn)(*operands)
    forms: list[Any] = []
    bodies = _Bodies("cond")

    def run(f: Callable[..., Any]) -> Handles:
        result = bodies.run(f, operands)
        forms.append(map_leaves(lambda leaf: None if leaf is None else ..., result))
        return _handles("cond: the branches must return the same form", forms[0], result)

    predicate = _predicate("cond", pred)
    handles = bodies.trace(control.branch, predicate, lambda: run(true_fn), lambda: run(false_fn))
    return with_present(forms[0], map(Tensor, handles))


def while_loop(cond_fn: Callable[..., Any], body_fn: Callable[..., Any], loop_vars: Any) -> Any:
    """Repeats `loop_vars = body_fn(*loop_vars)` for as long as `cond_fn(*loop_vars)` is true.

    >>> i, x = while_loop(lambda i, x: i < 10, lambda i, x: (i + 1, x * 2), (0, 1.0))
    >>> float(x)
    1024.0

    Both functions are traced, even outside `function`, and the whole loop runs on the device.
    The body must keep each value's dtype and number of axes.

    Args:
        loop_vars: A tuple or list of arguments, or else the only one. Each is a tensor, an array,
            a number or a nest of those. The result has the same form.
    """
    _check_callable("while_loop", cond_fn, body_fn)
    if current_trace() is None:

        def whole_loop(state: Any) -> Any:
            return _loop(cond_fn, body_fn, state)

        return Function(whole_loop)(loop_vars)
    return _loop(cond_fn, body_fn, loop_vars)


def _loop(cond_fn: Callable[..., Any], body_fn: Callable[..., Any], loop_vars: Any) -> Any:
    is_spread = isinstance(loop_vars, list | tuple)
    form = map_leaves(lambda leaf: None if leaf is None else ..., loop_vars)
    initial = _handles("while_loop", form, loop_vars)

    bodies = _Bodies("while_loop")

    def call(f: Callable[..., Any], carried: Handles) -> Any:
        state = with_present(form, map(Tensor, carried))
        return bodies.run(f, state if is_spread else [state])

    def step(_: Operand, carried: Handles) -> Handles:
        result = call(body_fn, carried)
        if is_spread and len(form) == 1 and not isinstance(result, list | tuple):
            result = [result]
        return _handles("while_loop: the body must return what it takes", form, result, carried)

    handles = bodies.trace(
        control.loop,
        lambda _, carried: _predicate("while_loop", call(cond_fn, carried)),
        step,
        initial,
    )
    return with_present(form, map(Tensor, handles))


class _Unsettled(BaseException):
    """Abandons the tracing of a branch or loop, which is then begun again."""


class _Bodies:
    """Refuses Python state that a branch or loop changes, as it would change just once."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._forgiven: set[int] = set()

    def trace(self, construct: Callable[..., Handles], *args: Any) -> Handles:
        while True:
            with contextlib.suppress(_Unsettled):
                return construct(*args)

    def run(self, f: Callable[..., Any], args: Sequence[Any]) -> Any:
        if current_trace() is None:  # this process drives the loop
            return f(*args)
        watch = Watch(f, [("an operand", x) for x in leaves(args, is_builtin)])
        result = watch.run(*args)
        # A branch runs at most once for each draw, as the function is then traced at each call.
        label = watch.change() or (watch.draw() if self._name == "while_loop" else None)
        if label is None:
            return result
        if id(f) not in self._forgiven:  # it may only have filled a cache
            self._forgiven.add(id(f))
            raise _Unsettled
        raise UnsupportedError(
            f"{self._name}: {getattr(f, '__name__', 'a body')} changes {label}, but its Python "
            "code runs only while it is traced, however often the device runs it. Keep the state "
            "in a farhand.Variable or a carried value, and draw from farhand.random"
        )


def _check_callable(name: str, *functions: object) -> None:
    for f in functions:
        if not callable(f):
            raise InvalidTypeError(f"{name}: needs functions to call, not a {type(f).__name__}")


def _predicate(name: str, value: Any) -> TensorHandle:
    tensor = asarray(value)
    shape = tensor._spec.shape
    if shape not in ((), None):
        if any(size not in (1, None) for size in shape):
            raise InvalidArgumentError(
                f"{name}: the truth of a tensor of shape {shape} is ambiguous; use .any() or .all()"
            )
        tensor = reshape(tensor, ())
    return astype(tensor, bool_, copy=False).handle


def _handles(role: str, form: Any, tree: Any, like: Handles = ()) -> list[TensorHandle]:
    """Returns the tensors of a nest of the given form. A Python number takes after `like`."""
    handles: list[TensorHandle] = []
    for place, leaf in zip(leaves(form), matching_leaves(role, form, tree), strict=True):
        if (place is None) != (leaf is None) or is_container(leaf):
            raise InvalidArgumentError(f"{role}: the nests differ")
        if leaf is not None:
            dtype = None
            if like and type(leaf) in (bool, int, float, complex):
                dtype = result_type(like[len(handles)].dtype, leaf)
            handles.append(asarray(leaf, dtype=dtype).handle)
    return handles
