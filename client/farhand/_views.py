"""Views and writes, over handles that never change.

A tensor that owns its value is a *root*. A view is a root and a chain of view ops. Its value is
cached on the root until the next write, and a write through it becomes a new value for the root.
A root counts as C-contiguous, however its array happens to be laid out on its device.
"""

from __future__ import annotations

import functools
import math
import sys
import threading
from typing import Any, Protocol

import numpy as np

from farhand._device import Device, Operand, TensorHandle
from farhand._dispatch import dispatch
from farhand._indexing import compose, parse
from farhand._scope import current_scope
from farhand._status import is_deferred
from farhand._tracing import current_trace
from farhand_core.dtypes import Array
from farhand_core.errors import FarhandError, InvalidArgumentError, InvalidTypeError
from farhand_core.ops.copies import ASTYPE
from farhand_core.ops.operands import agreed
from farhand_core.ops.registry import Attrs, OpDef
from farhand_core.ops.views import (
    ASSIGN,
    BROADCAST_TO,
    COMPLEX_PART,
    GETITEM,
    PERMUTE_DIMS,
    RESHAPE,
    WRITABLE,
    Path,
    numpy_key,
    steps,
)
from farhand_core.specs import SCALAR_SPECS, TensorSpec

_making_lock = threading.RLock()


class Root(Protocol):
    _handle: Any
    _view_values: Any  # a dict from steps to handles, once there has been a view
    _write_lock: threading.RLock  # unset until the first write


def _writing(root: Root) -> threading.RLock:
    """Returns the lock without which two writers would both start from the root's old value.

    Each root has its own, since a write waits while its worker is too far behind.
    """
    if not hasattr(root, "_write_lock"):
        with _making_lock:
            if not hasattr(root, "_write_lock"):
                root._write_lock = threading.RLock()
    return root._write_lock


class Step:
    """One view op, applied to what `parent` gives, or else to the root."""

    __slots__ = ("attrs", "before_write", "device", "op", "parent", "positions", "spec", "strides")

    spec: TensorSpec
    device: Device

    def __init__(self, parent: Step | None, op: OpDef, positions: list[Any], attrs: Attrs) -> None:
        self.parent = parent
        self.op = op
        self.positions = positions
        self.attrs = attrs
        self.strides: tuple[int, ...] | None = None  # worked out when a reshape first asks
        self.before_write: dict[Any, Any] | None = None  # see `_autodiff.views`

    def repeats(self, other: Step) -> bool:
        """Tells whether `other` takes the same part of the same parent."""
        return (
            self.parent is other.parent
            and self.op is other.op
            and self.positions == other.positions
            and self.attrs == other.attrs
        )

    def path(self) -> tuple[Path, list[Any]]:
        """Returns the whole chain from the root, as `assign` takes it."""
        chain = []
        step: Step | None = self
        while step is not None:
            chain.append(step)
            step = step.parent
        chain.reverse()
        path = tuple((s.op.name, tuple(s.attrs.items()), len(s.positions)) for s in chain)
        return path, [position for s in chain for position in s.positions]


def next_step(root: Root, last: Step | None, op: OpDef, positions: list[Any], attrs: Attrs) -> Step:
    """Returns the step that follows `last`, or one that does the work of both.

    Without merging, each write in a loop over `rest = rest[1:]` would take longer than the last.
    """
    if last is None or last.op is not op or not _all_known(root, last):
        return Step(last, op, positions, attrs)
    before = last.parent
    if op is RESHAPE:
        return Step(before, op, positions, attrs)
    if op is PERMUTE_DIMS and len(attrs["axes"]) == last.spec.ndim:
        return Step(before, op, [], {"axes": tuple(last.attrs["axes"][i] for i in attrs["axes"])})
    if op is GETITEM:
        shape = (before or root._handle).spec.shape
        first = numpy_key(last.attrs["pattern"], last.positions)
        key = compose(first, numpy_key(attrs["pattern"], positions), shape)
        if key is not None:
            pattern, positions, _ = parse(key, shape)
            return Step(before, op, positions, {"pattern": pattern, "copy": False})
    return Step(last, op, positions, attrs)


def _all_known(root: Root, step: Step) -> bool:
    return bool(step.spec.known and root._handle.spec.known)


class View:
    """Where a view's values come from, and where its writes go."""

    # `__del__` holds a C callable, since a Ctrl-C inside a Python finalizer would be swallowed.
    __slots__ = ("__del__", "device", "root", "spec", "step")

    step: Step

    def __init__(
        self, root: Root, parent: View | None, op: OpDef, positions: list[Any], attrs: Attrs
    ) -> None:
        self.root = root
        self.step = step = next_step(root, parent.step if parent else None, op, positions, attrs)
        if root._view_values is None:
            root._view_values = {}
        self.__del__ = functools.partial(root._view_values.pop, step, None)
        whole = root._handle
        value = dispatch(op, [parent.read() if parent else whole, *positions], attrs)
        self.spec = step.spec = value.spec
        self.device = step.device = value.device
        _remember(root, whole, step, value)

    def read(self) -> TensorHandle:
        cached: TensorHandle | None = self.root._view_values.get(self.step)
        return cached or _compute(self.root, self.step)


def _compute(root: Root, step: Step) -> TensorHandle:
    whole: TensorHandle = root._handle
    value = whole
    for op, positions, attrs in steps(*step.path()):
        value = dispatch(op, [value, *positions], attrs, step.device)
    # A view may outlive a trace that reads it, so it must not keep a traced value.
    if (trace := current_trace()) is None or trace.can_write(whole):
        _remember(root, whole, step, value)
    return value


def _remember(root: Root, whole: TensorHandle, step: Step, value: TensorHandle) -> None:
    """Caches a value that was taken from `whole`, unless another thread has written since."""
    root._view_values[step] = value
    if root._handle is not whole:
        root._view_values.pop(step, None)


def write(root: Root, step: Step, value: Operand) -> None:
    """Writes `value` over the part of `root` that `step` leads to."""
    path, positions = step.path()
    update(root, ASSIGN, [value, *positions], {"path": path}, has_tensors(positions))


def has_tensors(positions: list[Any]) -> bool:
    """Tells whether only the device can know if `positions` are in range."""
    return not {int}.issuperset(map(type, positions))


def update(root: Root, op: OpDef, operands: list[Operand], attrs: Attrs, fallible: bool) -> None:
    """Points `root` at `op(root, *operands)`, computed where it lives and, if possible, in place.

    The result must fit in the root's place, which `check_update` checks. If the op is `fallible`,
    so that its values can make it fail, this waits to learn whether they did.
    """
    old, new = _replace(root, op, operands, attrs)
    if fallible:
        _confirm(root, old, new)


def _confirm(root: Root, old: TensorHandle, new: TensorHandle) -> None:
    """Takes back a write that failed. Kernels raise before they write, so `old` is intact."""
    if is_deferred(new.device):
        return
    try:
        new.wait()
    except FarhandError:
        with _writing(root):
            if root._handle is new:
                root._handle = old
                _refresh_views(root, _forget_views(root))
        raise


def _replace(
    root: Root, op: OpDef, operands: list[Operand], attrs: Attrs
) -> tuple[TensorHandle, TensorHandle]:
    """Starts an update. Returns the root's handles from before and after it."""
    if (trace := current_trace()) and not trace.can_write(root._handle):
        raise InvalidArgumentError(
            "a traced function can't write to its arguments, or to a tensor from outside it. "
            "Write to a .copy() and return that, or keep the state in a farhand.Variable"
        )
    with _writing(root):
        if root._view_values:
            _announce_write(root)
        stale = _forget_views(root)
        # The two references are the root's and the argument of `getrefcount`.
        donate = sys.getrefcount(root._handle) == 2
        old = root._handle
        if donate:
            old._copies = None
        else:
            old._writes = old._write_count() + 1  # a traced function may have captured it
        result = dispatch(op, [old, *operands], attrs, old.device, donate)
        root._handle = new = fitted(op, result, old.spec)
        _forget_views(root)
        _refresh_views(root, stale)
    return old, new


def _announce_write(root: Root) -> None:
    for step, value in list(root._view_values.items()):
        value._writes = value._write_count() + 1
        hooks, step.before_write = step.before_write or {}, None
        for hook in hooks.values():
            hook(step, value, root._handle)


def _refresh_views(root: Root, stale: list[Step]) -> None:
    """Has a tape see the reads of views now, since it may have ended by their next use."""
    if stale and current_scope().interpreter is not None:
        for step in stale:
            _compute(root, step)


def _forget_views(root: Root) -> list[Step]:
    """Drops the cached values of the root's views, and returns which there were."""
    if not root._view_values:
        return []
    cached = list(root._view_values)
    root._view_values.clear()
    return cached


def update_view(
    view: View, op: OpDef, operands: list[Operand], attrs: Attrs, fallible: bool
) -> None:
    """Writes `op(view, *operands)` over the part of its root that `view` shows."""
    root, (path, positions) = view.root, view.step.path()
    with _writing(root):
        result = dispatch(op, [view.read(), *operands], attrs, root._handle.device)
        value = fitted(op, result, view.spec)
        old, new = _replace(root, ASSIGN, [value, *positions], {"path": path})
    if fallible or has_tensors(positions):
        _confirm(root, old, new)


def check_update(op: OpDef, target: TensorSpec, operands: list[Operand], attrs: Attrs) -> None:
    """Raises unless `op(target, *operands)` can take the place of `target`.

    This comes before the op runs, because by then the target's memory has been given up.
    """
    specs = [x.spec if isinstance(x, TensorHandle) else SCALAR_SPECS[type(x)] for x in operands]
    _check_update(op, (target, *specs), tuple(attrs.items()))


@functools.lru_cache(maxsize=4096)
def _check_update(
    op: OpDef, specs: tuple[TensorSpec, ...], attrs: tuple[tuple[str, Any], ...]
) -> None:
    result = op.result_specs(specs, dict(attrs))
    assert isinstance(result, TensorSpec)
    _check_fit(op, result, specs[0])


def _check_fit(op: OpDef, result: TensorSpec, target: TensorSpec) -> None:
    if agreed(result.shape, target.shape) is None:
        raise InvalidArgumentError(
            f"{op.name}: a result of shape {result.shape} doesn't fit in place of {target.shape}"
        )
    floats = result.dtype.kind in "fV" and target.dtype.kind in "fV"  # bfloat16 is of kind "V"
    if not floats and not np.can_cast(result.dtype, target.dtype, "same_kind"):
        raise InvalidTypeError(
            f"{op.name}: a result of {result.dtype} can't be stored in place of {target.dtype}"
        )


def fitted(op: OpDef, result: TensorHandle, target: TensorSpec) -> TensorHandle:
    """Casts the result of an in-place operator to its target's dtype, as far as NumPy would."""
    if result.spec is target:
        return result
    _check_fit(op, result.spec, target)
    if result.dtype == target.dtype:
        return result
    cast: TensorHandle = dispatch(ASTYPE, [result], {"dtype": target.dtype}, result.device)
    return cast


def reshapes_in_place(view: View, shape: tuple[int, ...]) -> bool:
    """Tells whether NumPy could give `view` a new shape without copying it."""
    if not _all_known(view.root, view.step):
        return False
    strides = _strides(view.root._handle.shape, view.step)
    return strides is not None and _can_reshape(view.spec.shape, strides, shape)


def _strides(root_shape: tuple[int, ...], last: Step) -> tuple[int, ...] | None:
    """Returns the strides, in elements, that NumPy's view would have, if they can be told."""
    pending = []
    step: Step | None = last
    while step is not None and step.strides is None:
        if step.op not in WRITABLE and step.op is not BROADCAST_TO:
            return None
        pending.append(step)
        step = step.parent
    for step in reversed(pending):
        if step.parent is None:
            dense = [math.prod(root_shape[axis + 1 :]) for axis in range(len(root_shape))]
            probe = _probe(root_shape, tuple(dense))
        else:
            probe = _probe(step.parent.spec.shape, step.parent.strides)
        if step.op is not COMPLEX_PART:
            positions = [x if type(x) is int else 0 for x in step.positions]
            probe = step.op.kernel(np, probe, *positions, **step.attrs)
        step.strides = probe.strides
    return last.strides


@functools.lru_cache(maxsize=4096)
def _can_reshape(old: tuple[int, ...], strides: tuple[int, ...], new: tuple[int, ...]) -> bool:
    try:
        _probe(old, strides).reshape(new, copy=False)
    except ValueError:
        return False
    return True


def _probe(shape: tuple[int, ...], strides: tuple[int, ...] | None) -> Array:
    """Returns an array with a layout but no memory behind it. It must never be read."""
    return np.lib.stride_tricks.as_strided(np.empty(1, np.int8), shape, strides)
