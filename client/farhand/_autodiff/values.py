"""Checks and conversions for the nests of values that users pass to derivative functions."""

from __future__ import annotations

import itertools
from typing import Any

from farhand._array.creation import asarray
from farhand._array.data_types import astype
from farhand._autodiff.rules import moved
from farhand._base.trees import SEQUENCES, leaves, parts_like
from farhand._runtime import scope
from farhand._runtime.device import Device, TensorHandle
from farhand._runtime.dispatch import dispatch
from farhand._runtime.tracing import current_trace
from farhand._tensor.tensor import Tensor
from farhand._tensor.variable import Variable
from farhand_core.errors import InvalidArgumentError, InvalidTypeError
from farhand_core.ops.base.registry import OpDef
from farhand_core.ops.identities import AFTER, IDENTITY
from farhand_core.specs import TensorSpec

_serials = itertools.count()


def followed_handle(tensor: Tensor) -> TensorHandle:
    """Returns the handle that stands for `tensor`: for a variable, the one behind all its reads."""
    return tensor._cell if isinstance(tensor, Variable) else tensor.handle


def as_tensor(value: Any) -> Tensor:
    return value if isinstance(value, Tensor) else asarray(value)


def renamed(tensor: Tensor, op: OpDef = IDENTITY) -> Tensor:
    """Returns the same value under a new handle, where it already is."""
    handle = tensor.handle
    result = dispatch(op, [handle], {}, handle.device)
    result._is_snapshot = handle._is_snapshot
    return Tensor(result)


def set_apart(handle: TensorHandle) -> TensorHandle:
    """Like `renamed`, but no graph pass sees through it. So what follows is computed again."""
    if current_trace() is None:
        return renamed(Tensor(handle)).handle
    result: TensorHandle = dispatch(AFTER, [handle, next(_serials)], {}, handle.device)
    result._is_snapshot = handle._is_snapshot
    return result


def tensor_leaves(caller: str, tree: Any) -> list[Tensor]:
    found = leaves(tree)
    for leaf in found:
        if not isinstance(leaf, Tensor):
            raise InvalidTypeError(
                f"{caller}: expected tensors or variables, but got a {type(leaf).__name__}"
            )
    return found


def matching_leaves(role: str, form: Any, tree: Any) -> list[Any]:
    """Returns the parts of `tree` at the leaves of `form`. A list of one tensor is that tensor."""
    return [
        x[0] if isinstance(x, SEQUENCES) and len(x) == 1 and isinstance(x[0], Tensor) else x
        for x in parts_like(role, form, tree)
    ]


def seed_for(role: str, value: Any, spec: TensorSpec, device: Device) -> Tensor:
    """Returns a tangent or an output gradient with the dtype and device of what it belongs to."""
    tensor = Tensor(value.handle) if isinstance(value, Tensor) else asarray(value, device=device)
    if tensor._spec.shape != spec.shape:
        raise InvalidArgumentError(
            f"the {role} has the shape {tensor.shape}, but its tensor has the shape {spec.shape}"
        )
    if tensor.dtype.kind == "c" and spec.dtype.kind != "c":
        raise InvalidTypeError(f"the {role} is complex, but its tensor is {spec.dtype}")
    tensor = moved(tensor, device)
    if tensor.dtype == spec.dtype:
        return tensor
    with scope.device(device):
        return astype(tensor, spec.dtype)
