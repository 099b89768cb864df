"""Functions that rearrange tensors. They give a view wherever NumPy does."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterable
from typing import Any, Literal, TypeAlias

import numpy as np

from farhand._base.conversion import Ints, check_storable, to_array, to_int, to_ints
from farhand._runtime.open_sizes import OpenSize
from farhand._tensor.arguments import as_tensors
from farhand._tensor.layouts import can_reshape
from farhand._tensor.tensor import Tensor, apply, as_tensor
from farhand_core.errors import InvalidArgumentError, InvalidTypeError
from farhand_core.ops.base.operands import axis_index, axis_indices, broadcast, common_dtype
from farhand_core.ops.manipulation import CONCAT, PAD, REPEAT, ROLL, STACK, TILE
from farhand_core.ops.views import BROADCAST_TO, GETITEM, PERMUTE_DIMS, RESHAPE
from farhand_core.specs import SCALAR_SPECS

PadMode: TypeAlias = Literal["constant", "edge", "reflect", "symmetric", "wrap"]


def _axes(axes: Ints, ndim: int) -> tuple[int, ...]:
    return axis_indices(to_ints(axes, "an axis"), ndim)


def reshape(x: Any, /, shape: Ints, *, copy: bool | None = None) -> Tensor:
    """Returns the values in a new shape, where one size may be -1.

    The result is a view unless `copy` is true, or `x` is a view whose layout rules that out.
    In that case `copy=False` is a `ValueError`.
    """
    tensor = as_tensor(x)
    sizes = to_ints(shape, "a size") if tensor._spec.known else _sizes_in_trace(shape, tensor)
    step = tensor._step
    if not copy and (step is None or can_reshape(tensor._root._spec, *step.path(), sizes)):
        return tensor._view(RESHAPE, shape=sizes)
    result = apply(RESHAPE, tensor, shape=sizes)
    if copy is False:
        raise InvalidArgumentError(
            f"reshape: this view of shape {x.shape} needs a copy for {sizes}"
        )
    # A reshape alone may share its operand's memory, and so keep all of a view's root alive.
    return tensor._alike(result.copy() if copy and tensor._source else result)


def _sizes_in_trace(shape: Any, x: Tensor) -> tuple[Any, ...]:
    """Lets an unknown size through, as `None`, where it is that of the same axis of `x`."""
    sizes = shape if isinstance(shape, tuple | list) else (shape,)
    owner = x._handle or x._source
    unknown = {axis for axis, size in enumerate(x._spec.shape or ()) if size is None}

    def is_own(size: Any, axis: int) -> bool:
        if isinstance(size, OpenSize):
            return size.owner is owner and size.axis == axis
        return size is None and axis in unknown

    return tuple(
        None if is_own(size, axis) else to_int(size, "a size") for axis, size in enumerate(sizes)
    )


def permute_dims(x: Any, /, axes: Ints) -> Tensor:
    """Returns a view with the axes in the given order."""
    tensor = as_tensor(x)
    return tensor._view(PERMUTE_DIMS, axes=_axes(axes, tensor.ndim))


def transpose(x: Any, /, axes: Ints | None = None) -> Tensor:
    """Returns a view with the axes in the given order, or else reversed."""
    return as_tensor(x).T if axes is None else permute_dims(x, axes)


def moveaxis(x: Any, /, source: Ints, destination: Ints) -> Tensor:
    """Returns a view with some axes moved, and the others in their old order."""
    tensor = as_tensor(x)
    moved, places = _axes(source, tensor.ndim), _axes(destination, tensor.ndim)
    if len(moved) != len(places):
        raise InvalidArgumentError(f"moveaxis: can't move the axes {source} to {destination}")
    order = [axis for axis in range(tensor.ndim) if axis not in moved]
    for place, axis in sorted(zip(places, moved, strict=True)):
        order.insert(place, axis)
    return tensor._view(PERMUTE_DIMS, axes=tuple(order))


def expand_dims(x: Any, /, axis: Ints = 0) -> Tensor:
    """Returns a view with axes of size 1 at the given positions of the result."""
    tensor, given = as_tensor(x), to_ints(axis, "an axis")
    ndim = tensor.ndim + len(given)
    added = axis_indices(given, ndim)
    pattern = tuple([None if position in added else "all" for position in range(ndim)])
    return tensor._view(GETITEM, pattern=pattern, copy=False)


def squeeze(x: Any, /, axis: Ints | None = None) -> Tensor:
    """Returns a view without the given axes of size 1, or else without any."""
    tensor = as_tensor(x)
    named = range(tensor.ndim) if axis is None else _axes(axis, tensor.ndim)
    dropped = [position for position in named if tensor.shape[position] == 1]
    if axis is not None and len(dropped) < len(named):
        raise InvalidArgumentError(f"squeeze: axis {axis} of {tensor.shape} is not of size 1")
    if tensor._is_scalar:
        return tensor
    return tensor[*(0 if axis in dropped else slice(None) for axis in range(tensor.ndim)), ...]


def flip(x: Any, /, axis: Ints | None = None) -> Tensor:
    """Returns a view that runs backward along `axis`, or else along all axes."""
    tensor = as_tensor(x)
    axes = range(tensor.ndim)
    flipped = axes if axis is None else _axes(axis, tensor.ndim)
    return tensor[tuple(slice(None, None, -1 if axis in flipped else 1) for axis in axes)]


def unstack(x: Any, /, *, axis: int = 0) -> tuple[Tensor, ...]:
    """Returns a view of each slice along `axis`."""
    tensor = as_tensor(x)
    axis = axis_index(to_int(axis, "an axis"), tensor.ndim)
    before = (slice(None),) * axis
    return tuple(tensor[*before, position] for position in range(tensor.shape[axis]))


def array_split(x: Any, /, indices_or_sections: Ints, axis: int = 0) -> list[Tensor]:
    """Cuts `x` into views: at the given positions, or into that many of nearly equal size."""
    tensor = as_tensor(x)
    axis = axis_index(to_int(axis, "an axis"), tensor.ndim)
    if np.ndim(indices_or_sections):  # type: ignore[arg-type]
        cuts = to_ints(indices_or_sections, "an index")
    elif (count := to_int(indices_or_sections, "the number of sections")) > 0:
        length, longer = divmod(operator.index(tensor.shape[axis]), count)
        cuts = tuple(part * length + min(part, longer) for part in range(1, count))
    else:
        raise InvalidArgumentError(f"split: needs at least one section, not {count}")
    before = (slice(None),) * axis
    return [tensor[*before, start:stop] for start, stop in itertools.pairwise((None, *cuts, None))]


def split(x: Any, /, indices_or_sections: Ints, axis: int = 0) -> list[Tensor]:
    """Cuts `x` into views: at the given positions, or into that many of exactly equal size."""
    parts = array_split(x, indices_or_sections, axis)
    is_count = np.ndim(indices_or_sections) == 0  # type: ignore[arg-type]
    if is_count and parts[0].shape[axis] != parts[-1].shape[axis]:
        raise InvalidArgumentError(
            f"split: axis {axis} of the shape {np.shape(x)} has no {len(parts)} equal sections; "
            "array_split lets them differ"
        )
    return parts


def broadcast_shapes(*shapes: tuple[int | None, ...]) -> tuple[int | None, ...]:
    """Returns the shape that `shapes` broadcast to. `None` is a size that isn't known."""
    given = [shape if isinstance(shape, tuple | list) else (shape,) for shape in shapes]
    if any(size is not None and to_int(size, "a size") < 0 for shape in given for size in shape):
        raise InvalidArgumentError(f"broadcast_shapes: {shapes} has a negative size")
    return broadcast(*given)


def broadcast_to(x: Any, /, shape: Ints) -> Tensor:
    """Returns a read-only view that repeats `x` to fill `shape`, and takes no memory."""
    return as_tensor(x)._view(BROADCAST_TO, shape=to_ints(shape, "a size"))


def broadcast_arrays(*arrays: Any) -> tuple[Tensor, ...]:
    """Returns the tensors broadcast to one shape. Those that had to grow are read-only views."""
    tensors = [as_tensor(x)._as_array() for x in arrays]
    shape: Any = broadcast(*(x.shape for x in tensors))
    return tuple(x if x.shape == shape else broadcast_to(x, shape) for x in tensors)


def concat(arrays: Iterable[Any], /, axis: int | None = 0) -> Tensor:
    """Joins tensors along an axis that they have, or with `axis=None`, end to end when flat."""
    if axis is None:
        return apply(CONCAT, *(x.reshape(-1) for x in _promoted(list(arrays))), axis=0)
    return apply(CONCAT, *arrays, axis=to_int(axis, "an axis"))


def _promoted(values: list[Any]) -> list[Tensor]:
    """Returns `as_tensors`, but Python scalars adapt to the others' dtype."""
    tensors = as_tensors(*values)
    specs = [
        SCALAR_SPECS.get(type(value)) or x._spec for value, x in zip(values, tensors, strict=True)
    ]
    for position, spec in enumerate(specs):
        if spec.weak:
            dtype = common_dtype(*specs)
            check_storable(values[position], dtype)
            tensors[position] = tensors[position].astype(dtype)
    return tensors


def concatenate(arrays: Iterable[Any], /, axis: int | None = 0) -> Tensor:
    """NumPy's name for `concat`."""
    return concat(arrays, axis)


def vstack(arrays: Iterable[Any], /) -> Tensor:
    """Joins tensors along their first axis. A vector counts as one row."""
    return concat(with_axes(x, 2) for x in as_tensors(*arrays))


def hstack(arrays: Iterable[Any], /) -> Tensor:
    """Joins tensors along their second axis, or vectors end to end."""
    parts = [with_axes(x, 1) for x in as_tensors(*arrays)]
    return concat(parts, axis=1 if parts and parts[0].ndim > 1 else 0)


def with_axes(x: Tensor, count: int) -> Tensor:
    """Returns `x` with at least `count` axes. New ones go in front."""
    return x if x.ndim >= count else x[(None,) * (count - x.ndim)]


def stack(arrays: Iterable[Any], /, axis: int = 0) -> Tensor:
    """Joins tensors of one shape along a new axis."""
    return apply(STACK, *arrays, axis=to_int(axis, "an axis"))


def roll(x: Any, /, shift: Ints, axis: Ints | None = None) -> Tensor:
    """Shifts elements along `axis`, or else through the flat tensor, wrapping around the end."""
    tensor, shifts = as_tensor(x), to_ints(shift, "a shift")
    if axis is None:
        return apply(ROLL, tensor, sum(shifts), axes=None)._as_array()
    axes = to_ints(axis, "an axis")
    if len(shifts) == 1:
        shifts *= len(axes)
    elif len(axes) == 1:
        axes *= len(shifts)
    return apply(ROLL, tensor, *shifts, axes=axes)


def tile(x: Any, /, reps: Ints) -> Tensor:
    """Repeats the whole of `x` along each axis, counted from the last."""
    tensor, counts = as_tensor(x), to_ints(reps, "a count")
    return apply(TILE, tensor, repetitions=(1,) * (tensor.ndim - len(counts)) + counts)


def repeat(x: Any, /, repeats: Any, axis: int | None = None) -> Tensor:
    """Repeats each slice along `axis`, or else each element of the flat tensor.

    `repeats` is one count for all, or a count for each. If it is a tensor, the call waits for it.
    """
    tensor = as_tensor(x).reshape(-1) if axis is None else as_tensor(x)
    axis = axis_index(0 if axis is None else to_int(axis, "an axis"), tensor.ndim)
    counts = repeats if isinstance(repeats, Tensor) else to_array(repeats)
    if counts.size == 0:
        return apply(REPEAT, tensor, counts.astype(np.int64), axis=axis, total=0)
    if counts.dtype.kind not in "iu":
        raise InvalidTypeError(f"repeat: the counts must be integers, not {counts.dtype}")
    total, least = counts.sum(dtype=np.float64), counts.min()  # floats can't wrap around
    if least < 0:
        raise InvalidArgumentError(f"repeat: the count {least} is negative")
    if counts.size == 1 and counts.ndim <= 1:
        return apply(REPEAT, tensor, int(total), axis=axis, total=int(total) * tensor.shape[axis])
    return apply(REPEAT, tensor, counts, axis=axis, total=int(total))


def pad(
    x: Any, /, pad_width: Any, mode: PadMode = "constant", *, constant_values: Any = 0
) -> Tensor:
    """Extends each axis at both ends, as NumPy's `pad` does.

    `pad_width` and `constant_values` are one number, one `(before, after)` pair, or a pair for
    each axis. The modes other than "constant" take the new values from `x`: its edge, its mirror
    image without or with the edge, or its other end.
    """
    tensor = as_tensor(x)
    widths = tuple(to_ints(pair, "a width") for pair in _pairs(pad_width, tensor.ndim))
    if isinstance(constant_values, Tensor) or np.ndim(constant_values) == 0:
        if mode != "constant" and (isinstance(constant_values, Tensor) or constant_values != 0):
            raise InvalidArgumentError(f"pad: the mode {mode!r} takes no constant_values")
        check_storable(constant_values, tensor.dtype)
        return apply(PAD, tensor, constant_values, widths=widths, mode=mode)._as_array()
    for axis, fills in enumerate(_pairs(constant_values, tensor.ndim)):
        before, after = widths[axis]
        for pair, fill in zip(((before, 0), (0, after)), fills, strict=True):
            one_side = [pair if other == axis else (0, 0) for other in range(tensor.ndim)]
            tensor = pad(tensor, one_side, mode, constant_values=fill)
    return tensor


def _pairs(values: Any, ndim: int) -> list[list[Any]]:
    array = to_array(values)
    if array.size == 0 == ndim:
        return []
    try:
        pairs: list[list[Any]] = np.broadcast_to(array, (ndim, 2)).tolist()
    except ValueError:
        raise InvalidArgumentError(f"pad: {values} is not a pair for each of {ndim} axes") from None
    return pairs
