"""The caller's side of a derivative rule: finding it, and fitting its operands and its result."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from farhand._array import creation
from farhand._array.data_types import astype
from farhand._array.elementwise import real
from farhand._array.manipulation import broadcast_to, reshape
from farhand._runtime.device import Device, TensorHandle
from farhand._runtime.dispatch import dispatch
from farhand._runtime.scope import current_scope
from farhand._tensor.sparse import SparseGradient
from farhand._tensor.tensor import Tensor
from farhand_core import dtypes
from farhand_core.errors import InvalidArgumentError, UnsupportedError
from farhand_core.memory.caches import ENTRY_BYTES, Cache
from farhand_core.ops.base.registry import OpDef, Pullback
from farhand_core.ops.copies import TO_DEVICE
from farhand_core.ops.reductions import SUM
from farhand_core.specs import TensorSpec

DIFFERENTIABLE = dtypes.FLOATING


def _no_rule(*arguments: Any, **attrs: Any) -> None:
    raise NotImplementedError


MISSING = Pullback(_no_rule)
"""Stands for each pullback of an op without `vjp`. It is an error only once it is needed."""


_pullbacks: Cache[Sequence[Pullback | None]] = Cache()


def pullbacks(op: OpDef, count: int) -> Sequence[Pullback | None]:
    """Returns the pullback for each of `count` operands."""
    key = op, count
    return _pullbacks.get(key) or _pullbacks.add(key, _listed(*key), ENTRY_BYTES * (1 + count))


def _listed(op: OpDef, count: int) -> Sequence[Pullback | None]:
    if op.vjp is None:
        return [MISSING] * count
    if callable(op.vjp):
        return [op.vjp(position, count) for position in range(count)]
    return [*op.vjp, *[MISSING] * (count - len(op.vjp))]


def no_rule_error(name: str) -> UnsupportedError:
    return UnsupportedError(
        f"{name} has no derivative rule. Give it one with custom_gradient, or pass its operands "
        "through stop_gradient to hold them constant"
    )


def moved(tensor: Tensor, device: Device) -> Tensor:
    """Returns `tensor` on `device`. The copy is explicit, so no copy policy objects to it."""
    if tensor.device is device:
        return tensor
    if isinstance(tensor, SparseGradient):
        indices, values = moved(tensor.indices, device), moved(tensor.values, device)
        return SparseGradient(indices, values, tensor.shape)
    handle = tensor.handle
    # The forward op may have left a copy there, but only a recorded one has derivatives itself.
    copy = handle._copies.get(id(device)) if handle._copies else None
    if copy is not None and current_scope().interpreter is None and device._is_sound(copy):
        return Tensor(copy)
    return Tensor(dispatch(TO_DEVICE, [handle], {}, device))


def moved_back(gradient: Tensor, device: Device) -> Tensor:
    """Returns a gradient on the device of its value. Its own device decides how it leaves."""
    if gradient.device is device:
        return gradient
    return moved(gradient.device._release_gradient(gradient, device), device)


def zeros(spec: TensorSpec, device: Device | None = None) -> Tensor:
    return creation.zeros(spec.shape, dtype=spec.dtype, device=device)


def as_gradient(name: str, g: Tensor, spec: TensorSpec) -> Tensor:
    """Sums away the axes of `g` that broadcasting gave an operand, and casts to its dtype."""
    if (shape := g.shape) != spec.shape:
        if axes := _broadcast_axes(name, shape, spec.shape):
            total = dispatch(SUM, [g._handle or g.handle], {"axis": axes})
            g = Tensor(total)
            if total.spec is spec:  # as for any bias
                return g
        if g.shape != spec.shape:
            g = reshape(g, spec.shape)
    return _cast(g, spec)


def as_tangent(name: str, tangent: Tensor, spec: TensorSpec) -> TensorHandle:
    """Broadcasts and casts what a forward rule gave to the result that it belongs to."""
    tangent = _cast(tangent, spec)
    if tangent._spec.shape != spec.shape:
        try:
            tangent = broadcast_to(tangent, spec.shape)
        except ValueError:
            raise InvalidArgumentError(
                f"{name}: a tangent of shape {tangent.shape} doesn't fit a result of {spec.shape}"
            ) from None
    return tangent.handle


def _cast(x: Tensor, spec: TensorSpec) -> Tensor:
    if x.dtype.kind == "c" and spec.dtype.kind != "c":
        x = real(x)
    return x if x.dtype == spec.dtype else astype(x, spec.dtype)


@functools.lru_cache(maxsize=1024)
def _broadcast_axes(name: str, wide: tuple[int, ...], narrow: tuple[int, ...]) -> tuple[int, ...]:
    # A value that is assigned may have more axes than its target, all of size 1.
    surplus = narrow[: max(len(narrow) - len(wide), 0)]
    padded = (1,) * (len(wide) - len(narrow)) + narrow[len(surplus) :]
    axes = tuple(axis for axis, size in enumerate(padded) if size != wide[axis])
    if any(size != 1 for size in (*surplus, *(padded[axis] for axis in axes))):
        raise InvalidArgumentError(
            f"{name}: a gradient of shape {wide} doesn't fit an operand of shape {narrow}"
        )
    return axes
