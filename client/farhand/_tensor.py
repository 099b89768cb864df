"""`Tensor`: an array whose values may live on another machine."""

from __future__ import annotations

from typing import Any

from farhand import _views
from farhand._conversion import to_array
from farhand._device import Device, Operand, TensorHandle
from farhand._dispatch import dispatch
from farhand._indexing import parse_basic
from farhand._local import LOCAL
from farhand._scope import DeviceLike, resolve
from farhand._views import Step, View
from farhand_core.dtypes import Array, DType
from farhand_core.ops import elementwise
from farhand_core.ops.copies import COPY, TO_DEVICE
from farhand_core.ops.registry import OpDef
from farhand_core.ops.views import GETITEM
from farhand_core.specs import SCALAR_SPECS, TensorSpec


class Tensor:
    """An array on a device. Ops on it return at once; reading its values waits for them."""

    # A tensor either holds a handle, or has a source that supplies one: a `View`, or anything
    # else with `read()`, `spec` and `device`.
    __slots__ = ("__weakref__", "_handle", "_source", "_view_values")

    def __init__(self, handle: TensorHandle | None, _source: Any = None) -> None:
        self._handle = handle
        self._source = _source
        self._view_values: dict[Step, TensorHandle] | None = None

    @property
    def handle(self) -> TensorHandle:
        """The immutable value that this tensor points to now."""
        return self._handle or self._source.read()

    @property
    def _spec(self) -> TensorSpec:
        return (self._handle or self._source).spec

    @property
    def device(self) -> Device:
        return (self._handle or self._source).device

    @property
    def shape(self) -> tuple[int, ...]:
        return self._spec.shape

    @property
    def dtype(self) -> DType:
        return self._spec.dtype

    @property
    def ndim(self) -> int:
        return self._spec.ndim

    @property
    def size(self) -> int:
        return self._spec.size

    def numpy(self) -> Array:
        """Waits for the values and returns them as an array of the caller's own."""
        handle = self.handle
        return handle.device._download([handle])()[0]

    def to_device(self, device: DeviceLike, /, *, stream: None = None) -> Tensor:
        """Returns this tensor on `device`. Workers copy to each other directly."""
        target = resolve(device)
        if target is self.device:
            return self
        return Tensor(dispatch(TO_DEVICE, [self.handle], {}, target))

    def __getitem__(self, key: Any) -> Tensor:
        key = key if isinstance(key, tuple) else (key,)
        pattern, positions = parse_basic(key, self.shape)
        # As in NumPy, one element is a copy, so that `x[0], x[1] = x[1], x[0]` swaps.
        if len(key) == self.ndim == pattern.count("index"):
            return apply(GETITEM, self, *positions, pattern=pattern, copy=True)
        return self._view(GETITEM, *positions, pattern=pattern, copy=False)

    def __setitem__(self, key: Any, value: Any) -> None:
        pattern, positions = parse_basic(key if isinstance(key, tuple) else (key,), self.shape)
        parent = self._source.step if self._source else None
        step = Step(parent, GETITEM, positions, {"pattern": pattern, "copy": False})
        _views.write(self._root, step, self._detached(value))

    def __add__(self, other: Any) -> Tensor:
        return apply(elementwise.ADD, self, other)

    def __mul__(self, other: Any) -> Tensor:
        return apply(elementwise.MULTIPLY, self, other)

    def __iadd__(self, other: Any) -> Tensor:
        return self._update(elementwise.ADD, other)

    @property
    def _root(self) -> Tensor:
        return self._source.root if self._source else self

    def _view(self, op: OpDef, *positions: int, **attrs: Any) -> Tensor:
        """Applies a view op, so that the result and this tensor see each other's writes."""
        return Tensor(None, View(self._root, self._source, op, list(positions), attrs))

    def _update(self, op: OpDef, *others: Any, **attrs: Any) -> Tensor:
        """Replaces this tensor's values with `op(self, *others)`."""
        operands = [self._detached(other) for other in others]
        if self._source is None:
            _views.update(self, op, operands, attrs)
        else:
            result = dispatch(op, [self.handle, *operands], attrs, self._root.device)
            _views.write(self._root, self._source.step, _views.fitted(op, result, self._spec))
        return self

    def _detached(self, value: Any) -> Operand:
        """Returns `value` as an operand that leaves this tensor's memory free to be overwritten."""
        if isinstance(value, Tensor) and value._root is self._root:
            copy: TensorHandle = dispatch(COPY, [value.handle], {}, value.device)
            return copy
        return as_operand(value)


def as_operand(value: Any) -> Operand:
    """Returns a Python scalar as it is, and anything else as a handle."""
    if type(value) in SCALAR_SPECS:
        scalar: Operand = value
        return scalar
    if isinstance(value, Tensor):
        return value.handle
    return LOCAL._upload(to_array(value))


def apply(op: OpDef, /, *operands: Any, **attrs: Any) -> Tensor:
    """Runs an op that has one result."""
    handles = []
    for x in operands:
        handles.append(x._handle if type(x) is Tensor and x._handle else as_operand(x))
    return Tensor(dispatch(op, handles, attrs))


def apply_many(op: OpDef, /, *operands: Any, **attrs: Any) -> tuple[Tensor, ...]:
    """Runs an op that has a tuple of results."""
    return tuple(map(Tensor, dispatch(op, [as_operand(x) for x in operands], attrs)))
