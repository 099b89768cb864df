"""What traced code gets in place of a size that its trace doesn't know."""

from __future__ import annotations

from typing import Any, NoReturn, cast

from farhand._tracing import current_trace
from farhand_core.errors import InvalidTypeError
from farhand_core.specs import TensorSpec


class OpenSize:
    """Refuses every use. `None` would pass for a slice's bound, an axis, a shape or a falsehood.

    Code that copes with unknown sizes reads the tensor's spec, which has `None` for them.

    Attributes:
        owner: What holds the spec: a handle or a view.
        axis: The axis that this is the size of, unless it is a whole shape, `ndim` or `size`.
    """

    __slots__ = ("axis", "owner")

    def __init__(self, owner: object, axis: int | None = None) -> None:
        self.owner = owner
        self.axis = axis

    def refuse(self, *_: Any) -> NoReturn:
        raise InvalidTypeError(
            "this size is not known while the function is traced, since values decide it or a "
            "TensorSpec leaves it open. Compute with tensors instead, as in farhand.mean(x) or "
            "farhand.sum(mask)"
        )

    __index__ = __bool__ = __hash__ = __iter__ = __len__ = __getitem__ = refuse
    __eq__ = __lt__ = __le__ = __gt__ = __ge__ = __neg__ = refuse
    __add__ = __sub__ = __mul__ = __truediv__ = __floordiv__ = __mod__ = __pow__ = refuse
    __radd__ = __rsub__ = __rmul__ = __rtruediv__ = __rfloordiv__ = __rmod__ = __rpow__ = refuse

    def __repr__(self) -> str:
        return "?"


def open_size(owner: object, axis: int | None = None) -> int:
    """Outside a trace, only a parallel tensor's sizes can be unknown, and those are `None`."""
    return cast(int, OpenSize(owner, axis) if current_trace() else None)


def open_shape(owner: Any) -> tuple[int, ...]:
    """Returns the shape of a handle or a view whose spec has unknown sizes."""
    spec: TensorSpec = owner.spec
    if spec.shape is None:
        return cast(tuple[int, ...], open_size(owner))
    return tuple(
        open_size(owner, axis) if size is None else size for axis, size in enumerate(spec.shape)
    )
