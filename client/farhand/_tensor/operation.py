"""Ops by name: the explicit form of what the array functions do."""

from __future__ import annotations

import difflib
import functools
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from farhand._base.trees import fold, is_sequence
from farhand._runtime.dispatch import dispatch
from farhand._runtime.scope import DeviceLike, resolve
from farhand._tensor.tensor import Tensor, as_operand
from farhand_core.dtypes import as_dtype
from farhand_core.errors import InvalidTypeError, NotFoundError
from farhand_core.ops.base.registry import OPS, Attrs, OpDef

_PLAIN = {type(None), bool, int, float, str}


def apply_op(name: str, /, *inputs: Any, **attrs: Any) -> Any:
    """Runs the op registered as `name`. Returns a tensor, or a tuple if the op has several."""
    for key, value in attrs.items():
        if type(value) not in _PLAIN:
            attrs[key] = _frozen(key, value)
    return _run(OPS.get(name) or _find(name), inputs, attrs, None)


class Operation:
    """One op, put together step by step and reusable. Every setter returns the operation.

    >>> op = Operation("reshape").add_input([1, 2, 3, 4]).set_attr("shape", (2, 2))
    >>> op.execute().shape
    (2, 2)
    """

    _is_update = False  # whether the result is to take the first input's place

    def __init__(self, name: str) -> None:
        self._op = _find(name)
        self._inputs: list[Any] = []
        self._attrs: dict[str, Any] = {}
        self._device: DeviceLike | None = None

    @classmethod
    def _of(cls, op: OpDef, inputs: list[Any], attrs: Attrs) -> Self:
        operation = cls.__new__(cls)
        operation._op, operation._inputs, operation._attrs = op, inputs, dict(attrs)
        operation._device = None
        return operation

    @property
    def name(self) -> str:
        """The name that the op is registered under."""
        return self._op.name

    @property
    def inputs(self) -> tuple[Any, ...]:
        """The inputs so far, in order."""
        return tuple(self._inputs)

    @property
    def attrs(self) -> dict[str, Any]:
        """A copy of the attributes so far."""
        return dict(self._attrs)

    def add_input(self, value: Any) -> Self:
        """Appends a tensor, array or Python scalar. It is read at each `execute`."""
        self._inputs.append(value)
        return self

    def add_inputs(self, *values: Any) -> Self:
        """Appends several inputs."""
        self._inputs += values
        return self

    def set_attr(self, name: str, value: Any) -> Self:
        """Sets an attribute to None, a bool, a number, a string, a dtype or a tuple of those."""
        self._attrs[name] = _frozen(name, value)
        return self

    def set_device(self, device: DeviceLike | None) -> Self:
        """Pins the op to a device. With `None`, it is placed like any other."""
        self._device = None if device is None else resolve(device)
        return self

    def execute(self) -> Any:
        """Starts the op. Returns a tensor, or a tuple if the op has several results."""
        return _run(self._op, tuple(self._inputs), dict(self._attrs), self._device)

    def execute_on(self, device: DeviceLike, inputs: Sequence[Any]) -> Any:
        """Starts the same op with other inputs on another device, as a custom device does."""
        if self._is_update and isinstance(target := inputs[0], Tensor):
            start = functools.partial(_run, self._op, inputs, self.attrs, device)
            return Tensor(target.handle._updated(lambda: start().handle))
        return _run(self._op, inputs, self.attrs, device)

    def clear(self) -> Self:
        """Drops the inputs. The attributes and the device stay, ready for the next ones."""
        self._inputs.clear()
        return self

    def __repr__(self) -> str:
        return f"<Operation {self.name} with {len(self._inputs)} inputs, {self._attrs}>"


def _find(name: str) -> OpDef:
    if name not in OPS:
        close = difflib.get_close_matches(str(name), OPS)
        hint = f"; did you mean {' or '.join(map(repr, close))}?" if close else ""
        raise NotFoundError(f"no op named {name!r} is registered{hint}")
    return OPS[name]


def _run(op: OpDef, inputs: Sequence[Any], attrs: dict[str, Any], device: DeviceLike | None) -> Any:
    # Derivative rules come this way, so it is as direct as `apply`.
    operands = []
    for x in inputs:
        operands.append(x._handle if type(x) is Tensor and x._handle else as_operand(x))
    result = dispatch(op, operands, attrs, None if device is None else resolve(device))
    return tuple(map(Tensor, result)) if isinstance(result, tuple) else Tensor(result)


def _frozen(name: str, value: Any) -> Any:
    """Returns an attribute in the hashable form in which it is cached and sent."""
    if type(value) is tuple and _PLAIN.issuperset(map(type, value)):
        return value
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if is_sequence(value):
        return fold(lambda item: _frozen(name, item), lambda _, x: tuple(x), value, is_sequence)
    if isinstance(value, np.dtype | type):
        return as_dtype(value)
    raise InvalidTypeError(
        f"the attribute {name!r} is a {type(value).__name__}; attributes are None, bools, ints, "
        "floats, strings, dtypes and tuples of those"
    )
