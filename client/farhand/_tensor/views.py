"""Views and writes, over handles that never change.

A tensor that owns its value is a *root*. A view is a root and a chain of view ops. Its value is
taken when it is first read, and cached on the root until the next write. A write through it becomes
a new value for the root.
A root counts as C-contiguous, however its array happens to be laid out on its device.
"""

from __future__ import annotations

import contextlib
import functools
import operator
from typing import Any, Protocol

import numpy as np

from farhand._runtime.device import Device, Operand, TensorHandle
from farhand._runtime.dispatch import dispatch
from farhand._runtime.examples import BatchedHandle
from farhand._runtime.recorder import recorders
from farhand._runtime.scope import current_scope, listeners
from farhand._runtime.tracing import current_trace
from farhand._tensor.indexing import Found, locate
from farhand._tensor.steps import Slice, Step, next_slice, next_step
from farhand_core.dtypes import DType
from farhand_core.errors import FarhandError, InvalidArgumentError, InvalidTypeError
from farhand_core.memory.ownership import is_exclusive
from farhand_core.mutexes import RLock
from farhand_core.ops import slices
from farhand_core.ops import views as ops
from farhand_core.ops.base.broadcasting import ElementwiseOp
from farhand_core.ops.base.operands import agreed
from farhand_core.ops.base.registry import Attrs, OpDef
from farhand_core.ops.copies import ASTYPE, COPY
from farhand_core.ops.elementwise import POW
from farhand_core.specs import SCALAR_SPECS, TensorSpec, spec_of

_DEFERRED = frozenset({ops.GETITEM, ops.PERMUTE_DIMS, ops.RESHAPE, ops.COMPLEX_PART})
_HANDLE = operator.attrgetter("_handle")

_making_lock = RLock()


class Root(Protocol):
    _handle: Any
    _view_values: Any  # once there has been a view, a dict from steps to handles or `None`
    _write_lock: RLock  # unset until the first write


def _writing(root: Root) -> RLock:
    """Returns the lock without which two writers would both start from the root's old value.

    Each root has its own, since a write waits while its worker is too far behind.
    """
    try:
        return root._write_lock
    except AttributeError:
        with _making_lock:
            if not hasattr(root, "_write_lock"):
                root._write_lock = RLock()
        return root._write_lock


def is_watched() -> bool:
    """Tells whether a tape or a trace has to see each op, and so none may be put off or merged."""
    return bool(listeners) or current_scope().interpreter is not None


def can_defer(device: Device) -> bool:
    """Tells whether a view of a value on `device` is there too, and needs no op until it's read."""
    scope = current_scope()
    return (
        device._defers_views
        and scope.interpreter is None
        and not listeners
        and (scope.name is None or scope.device is device)
    )


def find(whole: TensorHandle, key: Any) -> Found | None:
    """Reads a key of a root's value, if it is basic and the view could be put off."""
    spec = whole.spec
    return locate(key, spec) if spec.ndim and spec.known and can_defer(whole.device) else None


def slice_of(view: Any, key: Any) -> Slice | None:
    """Returns the step to a part of a view, on the same terms."""
    if type(view) is View and view.device is view.root._handle.device and can_defer(view.device):
        return next_slice(view.step, key)
    return None


class View:
    """Where a view's values come from, and where its writes go."""

    # `__del__` holds a C callable, since a Ctrl-C inside a Python finalizer would be swallowed.
    __slots__ = ("__del__", "device", "root", "spec", "step")

    def __init__(self, root: Root, step: Step, device: Device) -> None:
        self.root = root
        self.step = step
        self.spec = step.spec
        self.device = step.device = device
        values = root._view_values
        if values is None:
            values = root._view_values = {}
        self.__del__ = functools.partial(values.pop, step, None)
        values[step] = None

    def read(self) -> TensorHandle:
        root, step, device = self.root, self.step, self.device
        whole = root._handle
        value: TensorHandle | None = root._view_values.get(step)
        if value is not None and _is_usable(value, whole, step):
            return value
        if device is not whole.device or not (device._defers_views and step.is_plain):
            return _compute(root, step)
        if listeners or current_scope().interpreter is not None:
            return _compute(root, step)
        value = step.take(whole if step.parent is None else base_of(root, whole, step))
        _remember(root, whole, step, value)
        return value

    def copy(self) -> TensorHandle:
        """Returns the values in memory of their own."""
        whole, step = self.root._handle, self.step
        if type(step) is Slice and self.device is whole.device and not is_watched():
            return step.take(base_of(self.root, whole, step), True)
        copy: TensorHandle = dispatch(COPY, [self.read()], {}, self.device)
        return copy


def view_of(root: Root, parent: View | None, op: OpDef, positions: list[Any], attrs: Attrs) -> View:
    """Applies a view op to `parent`, or else to the root."""
    whole = root._handle
    base = parent or whole
    step = next_step(whole.spec, parent.step if parent else None, op, positions, attrs)
    if op in _DEFERRED and base.spec.known and base.device is whole.device:  # noqa: SIM102
        if can_defer(whole.device):
            step.spec = _view_spec(op, base.spec, len(positions), tuple(attrs.items()))
            return View(root, step, whole.device)
    value = _loosened(root, dispatch(op, [parent.read() if parent else whole, *positions], attrs))
    step.spec = value.spec
    view = View(root, step, value.device)
    _remember(root, whole, step, value)
    return view


@functools.lru_cache(maxsize=4096)
def _view_spec(op: OpDef, x: TensorSpec, positions: int, attrs: tuple[Any, ...]) -> Any:
    return op.result_specs([x, *[SCALAR_SPECS[int]] * positions], dict(attrs))


def _compute(root: Root, step: Step) -> TensorHandle:
    """Takes a view's value afresh from its root, with ops that pass `dispatch`."""
    whole: TensorHandle = root._handle
    value = whole
    for op, positions, attrs in ops.steps(*step.path()):
        value = dispatch(op, [value, *positions], attrs, step.device)
    value = _loosened(root, value)
    # A view may outlive a trace that reads it, so it must not keep a traced value.
    if (trace := current_trace()) is None or trace.can_write(whole):
        _remember(root, whole, step, value)
    return value


def _loosened(root: Root, part: TensorHandle) -> TensorHandle:
    """Copies a small part of an array that is being written to, if a tape may keep that part.

    As a view, it would keep all of the old values, and have the next write copy them.
    """
    if not hasattr(root, "_write_lock") or current_scope().interpreter is None:
        return part
    if not 0 < 4 * part.spec.size <= root._handle.spec.size:
        return part
    copy: TensorHandle = dispatch(COPY, [part], {}, part.device)
    return copy


def _refresh(root: Root, step: Step) -> None:
    if root._view_values.get(step) is None:
        with contextlib.suppress(FarhandError):  # which a read of the view will raise
            _compute(root, step)


def base_of(root: Root, whole: TensorHandle, step: Step) -> TensorHandle:
    """Returns the value that a plain step applies to, on the device of `whole`."""
    parent, values = step.parent, root._view_values
    if parent is None:
        return whole
    base: TensorHandle | None = values.get(parent)
    if base is None or base.device is not whole.device or not _is_usable(base, whole, parent):
        base = parent.take(base_of(root, whole, parent))
        if parent in values and parent.device is whole.device:
            _remember(root, whole, parent, base)
    return base


def _is_usable(value: TensorHandle, whole: TensorHandle, step: Step) -> bool:
    """Tells whether a cached value will do. One that a tape watches must keep its identity."""
    device = value.device
    if device is whole.device and (device._mends_views or step.before_write):
        return True
    while isinstance(value, BatchedHandle):
        value = value.inner
    return device._is_sound(value)


def _remember(root: Root, whole: TensorHandle, step: Step, value: TensorHandle) -> None:
    """Caches a value that was taken from `whole`, unless another thread has written since."""
    root._view_values[step] = value
    if root._handle is not whole:
        root._view_values.pop(step, None)


def write(root: Root, step: Step, value: Operand) -> None:
    """Writes `value` over the part of `root` that `step` leads to."""
    path, positions = step.path()
    replace(root, ops.ASSIGN, [value, *positions], {"path": path})


def write_slice(root: Root, base: Step | None, found: Found, value: Any, op: OpDef | None) -> bool:
    """Writes or updates a small slice of `base`, with one op that has no size in it.

    No tape or trace may be looking. Tells if it could: a value that doesn't fit is left to the
    general path, which knows what to say.
    """
    device, (form, bounds, part) = root._handle.device, found
    if not device._runs_slices or part.size > slices.MAX_SIZE:
        return False
    if (spec := SCALAR_SPECS.get(type(value))) is None:
        spec = value.spec
        if value.device is not device or not (spec is part or _stretches(spec.shape, part.shape)):
            return False
    is_alike = op is None and spec.dtype is part.dtype
    if not is_alike and not _keeps_dtype(op, part.dtype, spec.dtype, spec.weak):
        return False
    path = () if base is None else base.fixed_path()
    if path is None:
        return False
    with _writing(root):
        donate = _give_up(root)
        try:
            root._handle = device._write_slice(root._handle, value, path, form, bounds, op, donate)
        except BaseException:
            root._handle._may_be_overwritten()
            raise
        if root._view_values:
            root._view_values.clear()
    return True


def _stretches(shape: tuple[int, ...], target: tuple[int, ...]) -> bool:
    """Tells whether `shape` broadcasts to `target`."""
    if not shape or shape == target:
        return True
    pairs = zip(reversed(shape), reversed(target), strict=False)
    return len(shape) <= len(target) and all(size in (1, wanted) for size, wanted in pairs)


@functools.lru_cache(maxsize=1024)
def _keeps_dtype(op: OpDef | None, target: DType, value: DType, weak: type | None) -> bool:
    """Tells whether writing a value, or applying `op` with it, is sure to suit the target."""
    if op is None:
        return value.kind != "c" or target.kind == "c"
    if not isinstance(op, ElementwiseOp) or (op is POW and target.kind in "iu"):  # that can fail
        return False
    old = TensorSpec((), target)
    try:
        return op.result_specs([old, SCALAR_SPECS.get(weak) or TensorSpec((), value)], {}) is old  # type: ignore[arg-type]
    except FarhandError:
        return False


def update(root: Root, op: OpDef, operands: list[Operand], attrs: Attrs) -> None:
    """Points `root` at `op(root, *operands)`, cast to its dtype as far as NumPy would."""
    target = root._handle.outline
    result = check_update(op, target, operands, attrs)
    # An operand may stretch a size that is not known yet, which only `assign` would notice.
    may_grow = root._handle._is_unsized and any(_outline(x).ndim for x in operands)
    if result.dtype == target.dtype and not may_grow:
        replace(root, op, operands, attrs)
        return
    with _writing(root):
        whole = root._handle
        value = fitted(op, dispatch(op, [whole, *operands], attrs, whole.device), target)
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
    around = recorders() if current_scope().interpreter else ()
    for recorder in around:
        recorder._note_overwrite(root)
    with _writing(root):
        stale = list(root._view_values) if around and root._view_values else ()
        donate = _give_up(root)
        old = root._handle
        try:
            root._handle = updated(old, op, [old, *operands], attrs, old.device, donate)
        except BaseException:
            old._may_be_overwritten()
            raise
        if root._view_values:
            root._view_values.clear()
        # A tape has to see these views taken afresh, though it may have ended by their next use.
        for recorder in around if stale else ():
            for step in stale:
                recorder._put_off(step, functools.partial(_refresh, root))


def _give_up(root: Root) -> bool:
    """Readies the root for a write. Tells whether its value may be overwritten."""
    if values := root._view_values:
        if any(values.values()):
            _announce_write(root)
        values.clear()
    if is_exclusive(_HANDLE, root):
        root._handle._copies = None
        return True
    root._handle._writes = root._handle._write_count() + 1  # a traced function may have captured it
    return False


def updated(old: TensorHandle, *call: Any) -> TensorHandle:
    """Returns `dispatch(*call)`, as the value that takes the place of `old`."""
    new = old._updated(functools.partial(dispatch, *call))
    for listener in current_scope().listeners or ():
        listener._note_update(new)
    return new


def _announce_write(root: Root) -> None:
    for step, value in root._view_values.copy().items():
        if value is not None:
            value._writes = value._write_count() + 1
            hooks, step.before_write = step.before_write or {}, None
            for hook in hooks.values():
                hook(step, value, root._handle)


def update_view(view: View, op: OpDef, operands: list[Operand], attrs: Attrs) -> None:
    """Writes `op(view, *operands)` over the part of its root that `view` shows."""
    step = view.step
    is_simple = type(step) is Slice and len(operands) == 1 and not attrs and not is_watched()
    if is_simple and write_slice(view.root, step.parent, step.found, operands[0], op):  # type: ignore[attr-defined]
        return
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
    specs = map(spec_of if target.known else _outline, operands)
    return _check_update(op, (target, *specs), tuple(attrs.items()))


def _outline(x: Operand) -> TensorSpec:
    return x.outline if isinstance(x, TensorHandle) else SCALAR_SPECS[type(x)]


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
    if result.outline is target:
        return result
    _check_fit(op, result.outline, target)
    if result.dtype == target.dtype:
        return result
    cast: TensorHandle = dispatch(ASTYPE, [result], {"dtype": target.dtype}, result.device)
    return cast
