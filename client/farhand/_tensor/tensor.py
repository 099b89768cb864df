"""`Tensor`: an array whose values may live on another machine."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from farhand._base import late
from farhand._base.conversion import check_storable, to_array
from farhand._base.trees import leaf_types
from farhand._runtime.device import Device, Operand, TensorHandle
from farhand._runtime.dispatch import dispatch
from farhand._runtime.examples import check_readable
from farhand._runtime.local import LOCAL
from farhand._runtime.open_sizes import open_shape, open_size
from farhand._runtime.placement import place
from farhand._runtime.scope import DeviceLike, current_scope, resolve
from farhand._runtime.tracing import current_trace
from farhand._tensor import offsets, views
from farhand._tensor.indexing import are_scalars, parse, without_gaps
from farhand._tensor.methods import NumPyMethods
from farhand._tensor.operators import Operators
from farhand._tensor.protocols import Protocols
from farhand._tensor.shortcuts import REDUCTIONS, UFUNCS, UPDATES, python_scalar
from farhand._tensor.shuffling import Swap, row_to_write
from farhand._tensor.steps import Slice, Step, next_step
from farhand._tensor.views import View, find, slice_of
from farhand_core.dtypes import Array, DType
from farhand_core.errors import InvalidArgumentError, InvalidTypeError
from farhand_core.net.waits import limited
from farhand_core.ops import elementwise, products
from farhand_core.ops.base.registry import OpDef
from farhand_core.ops.copies import COPY, TO_DEVICE
from farhand_core.ops.gathers import GATHER, SCATTER
from farhand_core.ops.views import BROADCAST_TO, GETITEM, SELECT, Pattern
from farhand_core.specs import SCALAR_SPECS, TensorSpec


class Tensor(NumPyMethods, Operators, Protocols):
    """An array on a device. Ops on it return at once; reading its values waits for them.

    Make one with `asarray` or another creation function. `Tensor(handle)` points a new tensor at
    a value that exists.
    """

    # A tensor either holds a handle, or has a source that supplies one: a `View`, or anything
    # else with `read()`, `spec` and `device`.
    __slots__ = (
        "__weakref__",
        "_handle",
        "_is_array",
        "_source",
        "_swap",
        "_view_values",
        "_write_lock",
    )

    # These stay unset until they are needed, so that making a tensor costs no more.
    _swap: Swap | None
    _write_lock: Any

    __hash__ = None  # type: ignore[assignment]

    def __init__(self, handle: TensorHandle | None, _source: Any = None) -> None:
        self._handle = handle
        self._source = _source
        self._is_array = False
        self._view_values: dict[Step, TensorHandle | None] | None = None

    @property
    def handle(self) -> TensorHandle:
        """The immutable value that this tensor points to now."""
        return self._handle or self._source.read()

    @property
    def _spec(self) -> TensorSpec:
        return (self._handle or self._source).spec

    @property
    def device(self) -> Device:
        """Where the values live."""
        return (self._handle or self._source).device

    @property
    def shape(self) -> tuple[int, ...]:
        """The size of each axis."""
        spec = (self._handle or self._source).spec
        return spec.shape if spec.known else open_shape(self._handle or self._source)

    @property
    def dtype(self) -> DType:
        """The type of the elements, as a NumPy dtype."""
        handle = self._handle
        spec: TensorSpec = handle.outline if handle else self._source.spec
        return spec.dtype

    @property
    def ndim(self) -> int:
        """The number of axes."""
        handle = self._handle
        ndim = (handle.outline if handle else self._source.spec).ndim
        return open_size(self) if ndim is None else ndim

    @property
    def size(self) -> int:
        """The number of elements."""
        spec = (self._handle or self._source).spec
        return spec.size if spec.known else open_size(self)

    def numpy(self, *, timeout: float | None = None) -> Array:
        """Waits for the values and returns them as an array of the caller's own.

        After `timeout` seconds it raises `DeadlineExceededError`, and the work goes on.
        """
        if timeout is not None:
            with limited(timeout, "reading a tensor"):
                return self.numpy()
        handle = self.handle
        check_readable(handle)
        return handle.device._download([handle])()[0]

    def to_device(self, device: DeviceLike, /, *, stream: None = None) -> Tensor:
        """Returns this tensor on `device`. Workers copy to each other directly."""
        if stream is not None:
            raise InvalidArgumentError(f"to_device: devices have no streams, but got {stream!r}")
        target = resolve(device)
        if target is self.device:
            return self
        return self._alike(Tensor(dispatch(TO_DEVICE, [self.handle], {}, target)))

    def copy(self, order: str = "C") -> Tensor:
        """Returns the same values on the same device, out of reach of writes to this tensor."""
        handle = self.handle
        return self._alike(Tensor(dispatch(COPY, [handle], {}, handle.device)))

    def __len__(self) -> int:
        if self.ndim == 0:
            raise InvalidTypeError("a 0-d tensor has no len()")
        if self._spec.ndim is None or self._spec.shape[0] is None:
            raise InvalidTypeError(f"the length of a tensor of shape {self.shape} is not known")
        return self.shape[0]

    def __iter__(self) -> Iterator[Tensor]:
        if self.ndim == 0:
            raise InvalidTypeError("a 0-d tensor can't be iterated over")
        return map(self.__getitem__, range(len(self)))

    def __contains__(self, value: Any) -> bool:
        return _is_operand(value) and bool((self == value).any())

    def __getitem__(self, key: Any, /) -> Tensor:
        if type(key) is Tensor and _selects(key):
            return apply(GATHER, self, key, pattern=("index",))
        whole, is_plain = self._handle, type(self) is Tensor
        if is_plain and whole is None and (step := slice_of(self._source, key)):
            return _part(self._source.root, step)
        if is_plain and whole is not None and (found := find(whole, key)):
            form, bounds, spec = found
            device = whole.device
            if spec.ndim:
                return Tensor(None, View(self, Slice(None, whole.spec.shape, found, key), device))
            if device._runs_slices and spec.dtype.kind not in "iu" and "." not in form:
                return Tensor(device._read_slice(whole, form, bounds, spec, True))
            return _part(self, Slice(None, whole.spec.shape, found, key))
        shape = (self._handle or self._source).spec.shape
        pattern, operands, basic = parse(key, shape)
        # As in NumPy, one element is a copy, so that `x[0], x[1] = x[1], x[0]` swaps.
        entries = len(key) if isinstance(key, tuple) else 1
        is_element = pattern.count("index") == len(shape) == entries
        if basic and is_element:
            return apply(GETITEM, self, *operands, pattern=pattern, copy=True)
        if basic:
            return self._view(GETITEM, *operands, pattern=pattern, copy=False)
        if is_element or not are_scalars(operands):
            return apply(GATHER, self, *operands, pattern=pattern)
        return self._view(SELECT, *map(as_operand, operands), pattern=without_gaps(pattern))

    def __setitem__(self, key: Any, value: Any, /) -> None:
        if type(key) is Tensor and _selects(key):
            self._scatter(("index",), [key], value, accumulate=False)
            return
        root: Any = self._source.root if type(self._source) is View else self
        view: Any = value._source if isinstance(value, Tensor) else None
        is_own = type(view) is View and view.root is root
        # `x[i] += v` ends by assigning the view to the place that it has already written to.
        if is_own and root is self and view.step.was_taken_by(key):
            return
        is_plain = type(self) is Tensor
        step: Step | None = slice_of(self._source, key) if is_plain and root is not self else None
        if is_plain and self._handle is not None and (found := find(self._handle, key)):
            if not is_own:
                if not views.write_slice(self, None, found, value := self._storable(value), None):
                    views.write(self, Slice(None, self._handle.shape, found), value)
                return
            step = Slice(None, self._handle.shape, found)
        if step is None:
            pattern, operands, basic = parse(key, self._spec.shape)
            if basic:
                attrs = {"pattern": pattern, "copy": False}
                step = next_step(root._spec, self._step, GETITEM, operands, attrs)
            elif are_scalars(operands):
                positions = list(map(self._detached, operands))
                step = Step(self._step, SELECT, positions, {"pattern": without_gaps(pattern)})
            else:
                self._scatter(pattern, operands, value, accumulate=False)
                return
        if is_own:
            if step.repeats(view.step):
                return
            if type(key) is int:
                value = row_to_write(self, key, step, value, sys._getframe(1))
        value = self._storable(value)
        if not (
            type(step) is Slice and views.write_slice(root, step.parent, step.found, value, None)
        ):
            views.write(root, step, value)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        op = UFUNCS.get(ufunc) if method == "__call__" and type(self) is Tensor else None
        is_first = inputs[0] is self
        other = inputs[-1] if is_first else inputs[0]
        if op is not None and (type(other) in _PLAIN_OPERANDS or isinstance(other, np.number)):
            if not options:
                if len(inputs) == 1:
                    return self._unary(op)
                return self._operate(op, other) if is_first else self._reflect(op, other)
            is_update = is_first and len(options) == 1 and options.get("out", (None,))[0] is self
            if is_update and ufunc in UPDATES and other is not self and self.ndim:
                return self._in_place(op, other)
        return super().__array_ufunc__(ufunc, method, *inputs, **options)

    def __array_function__(
        self, function: Callable[..., Any], types: Any, args: Any, kwargs: dict[str, Any]
    ) -> Any:
        if type(self) is Tensor and not kwargs and args and args[0] is self:
            if len(args) == 1 and function in REDUCTIONS:
                op, attrs = REDUCTIONS[function]
                return Tensor(dispatch(op, [self._handle or self.handle], attrs))
            if len(args) == 2 and function is np.dot and type(other := args[1]) is Tensor:
                a, b = self._handle or self.handle, other._handle or other.handle
                if a.outline.ndim and b.outline.ndim in (1, 2):
                    return Tensor(dispatch(products.MATMUL, [a, b], {}))
        return super().__array_function__(function, types, args, kwargs)

    def __divmod__(self, other: Any, /) -> tuple[Tensor, Tensor]:
        return (self // other, self % other) if _is_operand(other) else NotImplemented

    def __rdivmod__(self, other: Any, /) -> tuple[Tensor, Tensor]:
        return (other // self, other % self) if _is_operand(other) else NotImplemented

    @property
    def _root(self) -> Tensor:
        return self._source.root if type(self._source) is View else self  # type: ignore[return-value]

    @property
    def _step(self) -> Step | None:
        """The last op on the way from the root, if this tensor is a view."""
        return self._source.step if type(self._source) is View else None

    @property
    def _lineage(self) -> tuple[TensorSpec, Step | None]:
        """What NumPy would have taken this tensor from, and how, which gives its layout."""
        return self._root._spec, self._step

    @property
    def _is_scalar(self) -> bool:
        """Whether this stands for one of NumPy's scalars, which neither `+=` nor a view changes.

        The 0-d result of an op does. Functions whose NumPy twins give an array call `_as_array`.
        """
        handle = self._handle
        is_0d = handle is not None and handle.outline.shape == ()
        return is_0d and type(self) is Tensor and not self._is_array

    def _as_array(self) -> Tensor:
        """Returns this tensor, or for a scalar, a new 0-d array of its value."""
        if not self._is_scalar:
            return self
        array = Tensor(self._handle)
        array._is_array = True
        return array

    def _alike(self, result: Tensor) -> Tensor:
        """Returns a new tensor as a scalar only if this tensor is one."""
        return result if self._is_scalar else result._as_array()

    def _view(self, op: OpDef, *positions: Any, **attrs: Any) -> Tensor:
        """Applies a view op, so that the result and this tensor see each other's writes."""
        if self._is_scalar:
            view = self._as_array()._view(op, *positions, **attrs)
            return view if view.ndim or op in (GETITEM, BROADCAST_TO) else Tensor(view.handle)
        source = self._source
        root = source.root if source else self
        return Tensor(None, views.view_of(root, source, op, list(positions), attrs))

    def _unary(self, op: OpDef) -> Tensor:
        return Tensor(dispatch(op, [self._handle or self.handle], {}))

    def _operate(self, op: OpDef, other: Any) -> Tensor:
        if isinstance(other, Tensor):
            other = other._handle or other.handle
        elif type(other) not in SCALAR_SPECS:
            if not _is_operand(other):
                return _unlike(self, op, other)  # type: ignore[no-any-return]
            other = _beside(self, other)
        return Tensor(dispatch(op, [self._handle or self.handle, other], {}))

    def _reflect(self, op: OpDef, other: Any) -> Tensor:
        if type(other) not in SCALAR_SPECS:
            if not _is_operand(other):
                return NotImplemented  # type: ignore[no-any-return]
            other = _beside(self, other)
        return Tensor(dispatch(op, [other, self._handle or self.handle], {}))

    def _in_place(self, op: OpDef, other: Any) -> Tensor:
        """Is behind `+=` and its kin."""
        if type(other) not in _PLAIN_OPERANDS:
            if not _is_operand(other):
                return NotImplemented  # type: ignore[no-any-return]
            if (number := python_scalar(other, self.dtype)) is not None:
                other = number
        if self._handle is not None and self._is_scalar:
            old = self._handle
            other = (type(other) is Tensor and other._handle) or as_operand(other, (self,))
            return Tensor(views.updated(old, op, [old, other], {}))
        if type(other) is int and op is not elementwise.DIVIDE:
            # The call can tell these, so they are not left to the kernel.
            check_storable(other, self.dtype)
            if op is elementwise.POW and other < 0 and self.dtype.kind in "iu":
                raise InvalidArgumentError(f"pow: integers can't be raised to the power {other}")
        return self._update(op, other)

    def _update(self, op: OpDef, *others: Any, **attrs: Any) -> Tensor:
        """Replaces this tensor's values with `op(self, *others)`."""
        operands = list(map(self._detached, others))
        if self._source is None:
            views.update(self, op, operands, attrs)
        else:
            views.update_view(self._source, op, operands, attrs)
        return self

    def _scatter(self, pattern: Pattern, indices: list[Any], value: Any, accumulate: bool) -> None:
        """Writes or adds `value` at integer arrays or masks."""
        value = self._storable(value)
        path, positions = self._step.path() if self._step else ((), [])
        operands = [value, *positions, *map(self._detached, indices)]
        attrs = {"path": path, "pattern": pattern, "accumulate": accumulate}
        views.replace(self._root, SCATTER, operands, attrs)

    def _storable(self, value: Any) -> Operand:
        """Returns `value` as an operand to be written into this tensor."""
        if type(value) is Tensor and value._handle and self._handle and value is not self:
            return value._handle
        if type(value) in SCALAR_SPECS:
            if (dtype := (self._handle.outline if self._handle else self).dtype).kind in "iu":
                check_storable(value, dtype)
            return value  # type: ignore[no-any-return]
        if not isinstance(value, Tensor) and not holds_tensors(value):
            if (number := python_scalar(value, self.dtype)) is not None:
                return number
            if isinstance(value, np.number) and self.dtype.kind == "i":
                check_storable(value.item(), self.dtype)
            value = to_array(value, self.dtype)
        return self._detached(value)

    def _detached(self, value: Any) -> Operand:
        """Returns `value` as an operand that leaves this tensor's memory free to be overwritten."""
        root: Any = self._source.root if type(self._source) is View else self
        if not isinstance(value, Tensor):
            return value if type(value) in SCALAR_SPECS else _sent(value, root.device)
        view = value._source
        if type(view) is View and view.root is root:
            return view.copy()
        if value is root:
            copy: TensorHandle = dispatch(COPY, [value.handle], {}, value.device)
            return copy
        return value._handle or value.handle


_PLAIN_OPERANDS = frozenset({Tensor, *SCALAR_SPECS})


def _part(root: Any, step: Slice) -> Tensor:
    """Returns a view, or as in NumPy, a copy of one element."""
    whole = root._handle
    if step.spec.ndim or "." in step.form:
        return Tensor(None, View(root, step, whole.device))
    whole = views.base_of(root, whole, step)
    element = step.take(whole, True)
    if step.spec.dtype.kind in "iu":
        offsets.note(element, whole, step.bounds)
    return Tensor(element)


def _selects(key: Tensor) -> bool:
    """Tells whether a tensor as the whole key is a mask or an array of positions."""
    spec = key._handle.outline if key._handle else key._source.spec
    return bool(spec.ndim) and spec.dtype.kind in "biu"


def as_operand(value: Any, operands: tuple[Any, ...] = ()) -> Operand:
    """Returns a Python scalar as it is, and anything else as a handle.

    Given all the op's `operands`, data from this process goes straight to where it will run.
    """
    if type(value) in SCALAR_SPECS:
        scalar: Operand = value
        return scalar
    if isinstance(value, Tensor):
        return value.handle
    if not operands:
        return _sent(value, LOCAL)
    return _sent(value, meeting_place(*operands) or LOCAL)


def meeting_place(*operands: Any) -> Device | None:
    """Returns where an op on `operands` would run, if the scope or a tensor among them decides."""
    tensors = [x._handle or x._source for x in operands if isinstance(x, Tensor)]
    return current_scope().resolve() or (place(tensors) if tensors else None)


def _sent(data: Any, device: Device) -> TensorHandle:
    """Uploads an array or a list. That spares it a local copy, and the session's copy policy."""
    if holds_tensors(data):
        return late.xp.asarray(data).handle
    if trace := current_trace():
        return trace.upload(to_array(data), None)
    return (device if device._is_remote and not device._retired else LOCAL)._upload(to_array(data))


def as_tensor(value: Any) -> Tensor:
    """Returns an argument as a tensor. Data from this process stays here until an op needs it."""
    return value if isinstance(value, Tensor) else Tensor(_sent(value, LOCAL))


def holds_tensors(value: Any) -> bool:
    """Tells whether `value` is a list or tuple with a tensor somewhere in it."""
    return isinstance(value, list | tuple) and any(
        issubclass(kind, Tensor) for kind in leaf_types(value)
    )


def apply(op: OpDef, /, *operands: Any, **attrs: Any) -> Tensor:
    """Runs an op that has one result."""
    handles = []
    for x in operands:
        handles.append(x._handle if type(x) is Tensor and x._handle else as_operand(x, operands))
    return Tensor(dispatch(op, handles, attrs))


def apply_many(op: OpDef, /, *operands: Any, **attrs: Any) -> tuple[Tensor, ...]:
    """Runs an op that has a tuple of results."""
    return tuple(map(Tensor, dispatch(op, [as_operand(x, operands) for x in operands], attrs)))


def _is_operand(value: Any) -> bool:
    """Tells whether an operator should take `value`, or else give its type a turn."""
    if isinstance(value, Tensor | int | float | complex | list | tuple | range):
        return True
    return isinstance(value, np.ndarray | np.generic) and not isinstance(value, str | bytes)


def _unlike(x: Tensor, op: OpDef, other: Any) -> Any:
    """No element equals `None` or a text. Any other type gets its turn."""
    is_comparison = op is elementwise.EQUAL or op is elementwise.NOT_EQUAL
    if is_comparison and x.ndim and isinstance(other, str | bytes | None):
        return late.xp.full_like(x, op is elementwise.NOT_EQUAL, dtype=bool)
    return NotImplemented


def _beside(tensor: Tensor, other: Any) -> Operand:
    number = python_scalar(other, tensor.dtype)
    return as_operand(other, (tensor,)) if number is None else number
