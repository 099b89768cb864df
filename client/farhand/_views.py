"""Views and writes, over handles that never change.

A tensor that owns its value is a *root*. A view is a root and a chain of view ops. Its value is
cached on the root until the next write, and a write through it becomes a new value for the root.
A root counts as C-contiguous, however its array happens to be laid out on its device.
"""

from __future__ import annotations

import math
import sys
import threading
from typing import Any, Protocol

import numpy as np

from farhand._device import Device, Operand, TensorHandle
from farhand._dispatch import dispatch
from farhand._scope import current_scope
from farhand_core.errors import InvalidArgumentError, InvalidTypeError
from farhand_core.ops.copies import ASTYPE
from farhand_core.ops.registry import Attrs, OpDef
from farhand_core.ops.views import ASSIGN, Path, steps
from farhand_core.specs import TensorSpec

# Two threads that write to one tensor would otherwise both start from its old value.
_writing = threading.RLock()


class Root(Protocol):
    _handle: Any
    _view_values: dict[Step, TensorHandle] | None


class Step:
    """One view op, applied to what `parent` gives, or else to the root."""

    __slots__ = ("attrs", "device", "op", "parent", "positions", "spec")

    spec: TensorSpec
    device: Device

    def __init__(self, parent: Step | None, op: OpDef, positions: list[int], attrs: Attrs) -> None:
        self.parent = parent
        self.op = op
        self.positions = positions
        self.attrs = attrs

    def path(self) -> tuple[Path, list[int]]:
        """Returns the whole chain from the root, as `assign` takes it."""
        chain = []
        step: Step | None = self
        while step is not None:
            chain.append(step)
            step = step.parent
        chain.reverse()
        path = tuple((s.op.name, tuple(s.attrs.items()), len(s.positions)) for s in chain)
        return path, [position for s in chain for position in s.positions]


class View:
    """Where a view's values come from, and where its writes go."""

    __slots__ = ("root", "step")

    def __init__(
        self, root: Root, parent: View | None, op: OpDef, positions: list[int], attrs: Attrs
    ):
        self.root = root
        self.step = step = Step(parent.step if parent else None, op, positions, attrs)
        values = _values_of(root)
        value = dispatch(op, [parent.read() if parent else root._handle, *positions], attrs)
        step.spec, step.device = value.spec, value.device
        values[step] = value

    @property
    def spec(self) -> TensorSpec:
        return self.step.spec

    @property
    def device(self) -> Device:
        return self.step.device

    def read(self) -> TensorHandle:
        return _read(self.root, self.step)

    def __del__(self) -> None:
        if values := self.root._view_values:
            values.pop(self.step, None)


def _values_of(root: Root) -> dict[Step, TensorHandle]:
    """Returns the root's cache. Take it before the root's handle: a write then can't outdate it."""
    values = root._view_values
    if values is None:
        values = root._view_values = {}
    return values


def _read(root: Root, step: Step) -> TensorHandle:
    values = _values_of(root)
    value = values.get(step)
    if value is None:
        value = root._handle
        for op, positions, attrs in steps(*step.path()):
            value = dispatch(op, [value, *positions], attrs, step.device)
        values[step] = value
    return value


def write(root: Root, step: Step | None, value: Operand) -> None:
    """Writes `value` over the part of `root` that `step` leads to, or over all of it."""
    path, positions = step.path() if step else ((), [])
    update(root, ASSIGN, [value, *positions], {"path": path})


def update(root: Root, op: OpDef, operands: list[Operand], attrs: Attrs) -> None:
    """Points `root` at `op(root, *operands)`, computed where it lives and, if possible, in place."""
    with _writing:
        stale = list(root._view_values or ())
        root._view_values = None
        # The two references are the root's and the argument of `getrefcount`.
        donate = sys.getrefcount(root._handle) == 2
        old = root._handle
        if donate:
            old._copies = None
        result = dispatch(op, [old, *operands], attrs, old.device, donate)
        root._handle = fitted(op, result, old.spec)
        root._view_values = None
        # A tape may have ended by the time that a view is next read, so it sees the reads now.
        if current_scope().interpreter is not None:
            for step in stale:
                _read(root, step)


def fitted(op: OpDef, result: TensorHandle, target: TensorSpec) -> TensorHandle:
    """Casts the result of an in-place operator to its target's dtype, as far as NumPy would."""
    if result.spec is target:
        return result
    if result.shape != target.shape:
        raise InvalidArgumentError(
            f"{op.name}: a result of shape {result.shape} doesn't fit in place of {target.shape}"
        )
    if not np.can_cast(result.dtype, target.dtype, "same_kind"):
        raise InvalidTypeError(
            f"{op.name}: a result of {result.dtype} can't be stored in place of {target.dtype}"
        )
    cast: TensorHandle = dispatch(ASTYPE, [result], {"dtype": target.dtype}, result.device)
    return cast


def reshapes_in_place(view: View, shape: tuple[int, ...]) -> bool:
    """Tells whether NumPy could give `view` a new shape without copying it."""
    # Only the strides matter, so the probe has no memory behind it and is never read.
    sizes = view.root._handle.shape
    strides = [math.prod(sizes[axis + 1 :]) for axis in range(len(sizes))]
    probe = np.lib.stride_tricks.as_strided(np.empty(1, np.int8), sizes, strides)
    for op, positions, attrs in steps(*view.step.path()):
        probe = op.kernel(np, probe, *positions, **attrs)
    try:
        probe.reshape(shape, copy=False)
    except ValueError:
        return False
    return True
