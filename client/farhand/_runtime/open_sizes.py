"""What stands for a size that isn't one number: in a trace, or on a parallel device."""

from __future__ import annotations

from typing import Any, NoReturn, cast

from farhand._runtime.tracing import current_trace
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

    _REASON = (
        "this size is not known while the function is traced, since values decide it or a "
        "TensorSpec leaves it open. Compute with tensors instead, as in farhand.mean(x) or "
        "farhand.sum(mask)"
    )

    def __init__(self, owner: object, axis: int | None = None) -> None:
        self.owner = owner
        self.axis = axis

    def refuse(self, *_: Any) -> NoReturn:
        raise InvalidTypeError(self._REASON)

    __index__ = __bool__ = __hash__ = __iter__ = __len__ = __getitem__ = refuse
    __eq__ = __lt__ = __le__ = __gt__ = __ge__ = __neg__ = refuse
    __add__ = __sub__ = __mul__ = __truediv__ = __floordiv__ = __mod__ = __pow__ = refuse
    __radd__ = __rsub__ = __rmul__ = __rtruediv__ = __rfloordiv__ = __rmod__ = __rpow__ = refuse

    def __repr__(self) -> str:
        return "?"


class UnevenSize(OpenSize):
    """A size in which components differ. It equals `None`, so that shapes can be compared."""

    __slots__ = ()

    _REASON = (
        "this size differs between the components of a parallel tensor, so it is not one number. "
        "Unpack the tensor, or compute with tensors, as in farhand.mean(x)"
    )

    def __eq__(self, other: object) -> bool:  # type: ignore[override]
        return other is None or type(other) is UnevenSize or self.refuse()

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(None)


def open_size(owner: object, axis: int | None = None) -> int:
    """Outside a trace, only a parallel tensor's sizes can be unknown."""
    return cast(int, (OpenSize if current_trace() else UnevenSize)(owner, axis))


def open_shape(owner: Any) -> tuple[int, ...]:
    """Returns the shape of a handle or a view whose spec has unknown sizes."""
    spec: TensorSpec = owner.spec
    if spec.shape is None:
        return cast(tuple[int, ...], open_size(owner))
    return tuple(
        open_size(owner, axis) if size is None else size for axis, size in enumerate(spec.shape)
    )
