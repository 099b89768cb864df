"""Views and writes, over handles that never change.

A tensor that owns its value is a *root*. A view is a root and a chain of view ops. Its value is
cached on the root until the next write, and a write through it becomes a new value for the root.
A root counts as C-contiguous, however its array happens to be laid out on its device.
"""

from __future__ import annotations

import functools
import operator
from typing import Any, Protocol

import numpy as np

from farhand._runtime.device import Device, Operand, TensorHandle
from farhand._runtime.dispatch import dispatch
from farhand._runtime.scope import current_scope
from farhand._runtime.tracing import current_trace
from farhand._tensor.indexing import compose, parse
from farhand._tensor.layouts import layout, offset
from farhand_core.errors import InvalidArgumentError, InvalidTypeError
from farhand_core.memory.ownership import is_exclusive
from farhand_core.mutexes import RLock
from farhand_core.ops import views as ops
from farhand_core.ops.base.operands import agreed
from farhand_core.ops.base.registry import Attrs, OpDef
from farhand_core.ops.copies import ASTYPE
from farhand_core.specs import SCALAR_SPECS, TensorSpec

_MAX_DEPTH = 6
_HANDLE = operator.attrgetter("_handle")

_making_lock = RLock()


class Root(Protocol):
    _handle: Any
    _view_values: Any  # a dict from steps to handles, once there has been a view
    _write_lock: RLock  # unset until the first write


def _writing(root: Root) -> RLock:
    """Returns the lock without which two writers would both start from the root's old value.

    Each root has its own, since a write waits while its worker is too far behind.
    """
    if not hasattr(root, "_write_lock"):
        with _making_lock:
            if not hasattr(root, "_write_lock"):
                root._write_lock = RLock()
    return root._write_lock


class Step:
    """One view op, applied to what `parent` gives, or else to the root."""

    __slots__ = ("attrs", "before_write", "depth", "device", "op", "parent", "positions", "spec")

    spec: TensorSpec
    device: Device

    def __init__(self, parent: Step | None, op: OpDef, positions: list[Any], attrs: Attrs) -> None:
        self.parent = parent
        self.op = op
        self.positions = positions
        self.attrs = attrs
        self.depth: int = parent.depth + 1 if parent else 1
        self.before_write: dict[Any, Any] | None = None  # see `_autodiff.views`

    def repeats(self, other: Step) -> bool:
        """Tells whether `other` takes the same part of the same parent."""
        mine, theirs = self.parent, other.parent
        return (
            (mine is theirs or bool(mine and theirs and mine.repeats(theirs)))
            and self.op is other.op
            and self.positions == other.positions
            and self.attrs == other.attrs
        )

    def path(self) -> tuple[ops.Path, list[Any]]:
        """Returns the whole chain from the root, as `assign` takes it."""
        chain = []
        step: Step | None = self
        while step is not None:
            chain.append(step)
            step = step.parent
        chain.reverse()
        path = tuple((s.op.name, tuple(s.attrs.items()), len(s.positions)) for s in chain)
        return path, [position for s in chain for position in s.positions]


def next_step(
    root: TensorSpec, last: Step | None, op: OpDef, positions: list[Any], attrs: Attrs
) -> Step:
    """Returns the step that follows `last`, or a shorter chain that leads to the same view.

    Without that, each write in a loop over `rest = rest[1:]` would take longer than the last.
    """
    step = _merged(root, last, op, positions, attrs)
    return step if step.depth <= _MAX_DEPTH else _flattened(root, step)


def _merged(
    root: TensorSpec, last: Step | None, op: OpDef, positions: list[Any], attrs: Attrs
) -> Step:
    if last is None or last.op is not op or not (last.spec.known and root.known):
        return Step(last, op, positions, attrs)
    before = last.parent
    if op is ops.RESHAPE:
        return Step(before, op, positions, attrs)
    if op is ops.PERMUTE_DIMS and len(attrs["axes"]) == last.spec.ndim:
        return Step(before, op, [], {"axes": tuple(last.attrs["axes"][i] for i in attrs["axes"])})
    if op is ops.GETITEM:
        shape = (before.spec if before else root).shape
        first = ops.numpy_key(last.attrs["pattern"], last.positions)
        key = compose(first, ops.numpy_key(attrs["pattern"], positions), shape)
        if key is not None:
            pattern, positions, _ = parse(key, shape)
            return Step(before, op, positions, {"pattern": pattern, "copy": False})
    return Step(last, op, positions, attrs)


def _flattened(root: TensorSpec, last: Step) -> Step:
    """Puts one `strided` step in place of a chain, as far back as its positions are known."""
    base: Step | None = last
    while base and base.op in ops.WRITABLE and base.op is not ops.SELECT:
        base = base.parent
    if base is last:
        return last
    if base and not ((start := layout(root, *base.path())) is not None and start.flags.contiguous):
        return last
    spec = base.spec if base else root
    path, positions = last.path()
    earlier, taken = base.path() if base else ((), [])
    # Taking a complex part changes the size of the elements, but may as well come last.
    parts = [attrs for name, attrs, _ in path[len(earlier) :] if name == ops.COMPLEX_PART.name]
    path = tuple(entry for entry in path[len(earlier) :] if entry[0] != ops.COMPLEX_PART.name)
    view = layout(spec, path, positions[len(taken) :])
    if view is None or not path:
        return last
    strides = tuple(stride // view.itemsize for stride in view.strides)
    first = offset(view) // view.itemsize if view.size else 0
    step = Step(base, ops.STRIDED, [first], {"shape": view.shape, "strides": strides})
    step.spec = TensorSpec(view.shape, spec.dtype)
    return Step(step, ops.COMPLEX_PART, [], dict(parts[0])) if parts else step


class View:
    """Where a view's values come from, and where its writes go."""

    # `__del__` holds a C callable, since a Ctrl-C inside a Python finalizer would be swallowed.
    __slots__ = ("__del__", "device", "root", "spec", "step")

    step: Step

    def __init__(
        self, root: Root, parent: View | None, op: OpDef, positions: list[Any], attrs: Attrs
    ) -> None:
        self.root = root
        last = parent.step if parent else None
        self.step = step = next_step(root._handle.spec, last, op, positions, attrs)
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
        if cached and (
            cached.device is self.root._handle.device or cached.device._is_sound(cached)
        ):
            return cached
        return _compute(self.root, self.step)


def _compute(root: Root, step: Step) -> TensorHandle:
    whole: TensorHandle = root._handle
    value = whole
    for op, positions, attrs in ops.steps(*step.path()):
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
    replace(root, ops.ASSIGN, [value, *positions], {"path": path})


def update(root: Root, op: OpDef, operands: list[Operand], attrs: Attrs) -> None:
    """Points `root` at `op(root, *operands)`, cast to its dtype as far as NumPy would."""
    if check_update(op, root._handle.spec, operands, attrs).dtype == root._handle.dtype:
        replace(root, op, operands, attrs)
        return
    with _writing(root):
        whole = root._handle
        value = fitted(op, dispatch(op, [whole, *operands], attrs, whole.device), whole.spec)
        del whole
        replace(root, ops.ASSIGN, [value], {"path": ()})


def replace(root: Root, op: OpDef, operands: list[Operand], attrs: Attrs) -> None:
    """Points `root` at `op(root, *operands)`, computed where it lives and, if possible, in place.

    It doesn't wait. Kernels fail before they write, so the device can take back a failed update.
    """
    if (trace := current_trace()) and not trace.can_write(root._handle):
        raise InvalidArgumentError(
            "a traced function can't write to its arguments, or to a tensor from outside it. "
            "Write to a .copy() and return that, or keep the state in a farhand.Variable"
        )
    with _writing(root):
        if root._view_values:
            _announce_write(root)
        stale = _forget_views(root)
        donate = is_exclusive(_HANDLE, root)
        old = root._handle
        if donate:
            old._copies = None
        else:
            old._writes = old._write_count() + 1  # a traced function may have captured it
        root._handle = updated(old, op, [old, *operands], attrs, old.device, donate)
        _forget_views(root)
        _refresh_views(root, stale)


def updated(old: TensorHandle, *call: Any) -> TensorHandle:
    """Returns `dispatch(*call)`, as the value that takes the place of `old`."""
    new = old._updated(functools.partial(dispatch, *call))
    for listener in current_scope().listeners or ():
        listener._note_update(new)
    return new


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


def update_view(view: View, op: OpDef, operands: list[Operand], attrs: Attrs) -> None:
    """Writes `op(view, *operands)` over the part of its root that `view` shows."""
    check_update(op, view.spec, operands, attrs)
    with _writing(view.root):
        result = dispatch(op, [view.read(), *operands], attrs, view.root._handle.device)
        write(view.root, view.step, fitted(op, result, view.spec))


def check_update(
    op: OpDef, target: TensorSpec, operands: list[Operand], attrs: Attrs
) -> TensorSpec:
    """Returns the spec of `op(target, *operands)`, or raises if that can't take `target`'s place.

    This comes before the op runs, because by then the target's memory has been given up.
    """
    specs = [x.spec if isinstance(x, TensorHandle) else SCALAR_SPECS[type(x)] for x in operands]
    return _check_update(op, (target, *specs), tuple(attrs.items()))


@functools.lru_cache(maxsize=4096)
def _check_update(
    op: OpDef, specs: tuple[TensorSpec, ...], attrs: tuple[tuple[str, Any], ...]
) -> TensorSpec:
    result = op.result_specs(specs, dict(attrs))
    assert isinstance(result, TensorSpec)
    _check_fit(op, result, specs[0])
    return result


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
