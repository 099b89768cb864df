"""Functions that pick elements, write to them, and make indices."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from farhand._array import creation, manipulation, searching
from farhand._array.data_types import result_type
from farhand._array.manipulation import with_axes
from farhand._base.conversion import to_ints
from farhand._tensor.arguments import as_given, scalar_if_0d
from farhand._tensor.outputs import stored
from farhand._tensor.tensor import Tensor, meeting_place
from farhand.numpy._creation import tri
from farhand.numpy._operands import (
    cast,
    check_cast,
    checked,
    counting,
    flat_or_along,
    integers,
    lined_up,
    placed,
    require,
    target,
    tensor,
    tensors,
)
from farhand.numpy._routing import ABSENT, LeftToNumPy, implements, numpys
from farhand.numpy._shapes import resize
from farhand_core.dtypes import bool_, int64
from farhand_core.errors import InvalidTypeError, OutOfRangeError
from farhand_core.specs import SCALAR_SPECS


def _in_range(indices: Any, size: int, mode: Any) -> Any:
    """Wraps or clips indices. With "raise", they stay for the lookup to check."""
    require(mode in ("raise", "wrap", "clip"), f"the mode is raise, wrap or clip, not {mode!r}")
    if mode == "raise" or not size:
        return indices
    return indices % size if mode == "wrap" else indices.clip(0, size - 1)


def _operands(*values: Any) -> list[Any]:
    """Like `tensors`, but Python scalars stay, so that they adapt to the others' dtype."""
    found = iter(tensors(*(x for x in values if type(x) not in SCALAR_SPECS)))
    return [x if type(x) in SCALAR_SPECS else next(found) for x in values]


@numpys
def take(
    a: Any, indices: Any, axis: int | None = None, out: Any = None, mode: Any = "raise"
) -> Tensor:
    x, axis = flat_or_along(placed(a, indices), axis)
    places = _in_range(integers(indices), x.shape[axis], mode)
    return stored("take", searching.take(x, places, axis), out)


@numpys
def take_along_axis(arr: Any, indices: Any, axis: int | None = -1) -> Tensor:
    return searching.take_along_axis(tensor(arr), indices, axis)


@numpys
def compress(condition: Any, a: Any, axis: int | None = None, out: Any = None) -> Tensor:
    picks = as_given(condition)
    require(picks.ndim == 1, f"compress: the condition is a vector, not of shape {picks.shape}")
    return take(a, picks.nonzero()[0], axis, out)


@numpys
def extract(condition: Any, arr: Any) -> Tensor:
    return compress(as_given(condition).reshape(-1), arr)


@numpys
def diagonal(a: Any, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Tensor:
    return tensor(a).diagonal(offset, axis1, axis2)


@numpys
def where(condition: Any, x: Any = ABSENT, y: Any = ABSENT, /) -> Any:
    if x is None or y is None:  # for NumPy, that is a value to choose
        raise LeftToNumPy
    if x is ABSENT:
        return searching.nonzero(tensor(condition))
    if not isinstance(condition, Tensor):
        condition, x, y = _operands(condition, x, y)
    return searching.where(condition, x, None if y is ABSENT else y)


@numpys
def select(condlist: Any, choicelist: Any, default: Any = 0) -> Tensor:
    count = len(condlist)
    require(count == len(choicelist) > 0, "select: needs a choice for each of its conditions")
    given = _operands(*map(as_given, condlist), *choicelist, default)
    if any(condition.dtype != bool_ for condition in given[:count]):
        raise InvalidTypeError("select: the conditions must be bools")
    dtype = result_type(*given[count:])
    result = creation.asarray(given[-1], dtype, device=meeting_place(*given))
    for condition, choice in reversed([*zip(given[:count], given[count:], strict=False)]):
        result = searching.where(condition, choice, result)
    return result


@numpys
def choose(a: Any, choices: Any, out: Any = None, mode: Any = "raise") -> Tensor:
    require(len(choices), "choose: there is nothing to choose from")
    given = _in_range(integers(a), len(choices), mode)
    places, *options = _operands(given, *choices)
    result = select([places == number for number in range(len(options))], options, False)
    if mode == "raise":
        result = checked(result, (given >= 0) & (given < len(options)), "choose: no such choice")
    return stored("choose", scalar_if_0d(result), out)


@numpys
def piecewise(x: Any, condlist: Any, funclist: Any, *args: Any, **kw: Any) -> Tensor:
    """NumPy's `piecewise`. Each function is given a tensor of the elements that it is for."""
    x = tensor(x)._as_array()
    conditions = creation.asarray(condlist, bool_, device=meeting_place(x))
    if conditions.ndim == 0 or (conditions.ndim == 1 and x.ndim):
        conditions = conditions[None]
    masks = list(conditions)
    if len(funclist) == len(masks) + 1:
        masks.append(~conditions.any(0))
    require(
        len(masks) == len(funclist), "piecewise: needs a function for each condition, or one more"
    )
    result = creation.zeros_like(x)
    for mask, function in zip(masks, funclist, strict=True):
        if not callable(function):
            result[mask] = function
        elif (values := x[mask]).size:
            result[mask] = function(values, *args, **kw)
    return result


@numpys
def nonzero(a: Any) -> tuple[Tensor, ...]:
    return searching.nonzero(tensor(a))


@numpys
def flatnonzero(a: Any) -> Tensor:
    return searching.nonzero(tensor(a).reshape(-1))[0]


@numpys
def argwhere(a: Any) -> Tensor:
    x = tensor(a)
    return manipulation.stack(searching.nonzero(with_axes(x, 1)), 1)[:, : x.ndim]


@numpys
def copyto(dst: Any, src: Any, casting: Any = "same_kind", where: Any = True) -> None:
    x = target(dst)
    _, source = _operands(x, src)
    adapted = type(src) in SCALAR_SPECS and result_type(x, src) == x.dtype
    check_cast("copyto", x.dtype if adapted else result_type(source), x.dtype, casting)
    if where is True:
        x[...] = source
        return
    if getattr(where, "dtype", bool_) != bool_:
        raise InvalidTypeError(f"copyto: where is a mask of bools, not of {where.dtype}")
    x[...] = searching.where(where, creation.asarray(source, x.dtype, device=meeting_place(x)), x)


def _values_for(x: Tensor, values: Any) -> Tensor:
    return creation.asarray(values, x.dtype, device=meeting_place(x)).reshape(-1)


@numpys
def put(a: Any, ind: Any, v: Any, mode: Any = "raise") -> None:
    x = target(a)
    x.flat[_in_range(integers(ind).reshape(-1), x.size, mode)] = v


def _mask_for(name: str, x: Tensor, mask: Any) -> Tensor:
    picks = cast(tensors(x, mask)[1], bool_)
    require(picks.size == x.size, f"{name}: a mask of {picks.shape} doesn't match {x.shape}")
    return picks.reshape(x.shape)


@numpys
def putmask(a: Any, /, mask: Any, values: Any) -> None:
    x = target(a)
    picks, values = _mask_for("putmask", x, mask), _values_for(x, values)
    if values.size:
        x[...] = searching.where(
            picks, values[0] if values.size == 1 else resize(values, x.shape), x
        )


@numpys
def place(arr: Any, mask: Any, vals: Any) -> None:
    x = target(arr)
    picks, values = _mask_for("place", x, mask), _values_for(x, vals)
    require(values.size or not picks.any(), "place: there are no values to place")
    if values.size:
        turns = (picks.cumsum() - 1).reshape(x.shape)
        x[...] = searching.where(picks, values[turns % values.size], x)


@numpys
def put_along_axis(arr: Any, indices: Any, values: Any, axis: int | None) -> None:
    x, places = target(arr), as_given(indices)
    if places.dtype.kind not in "iu":
        raise OutOfRangeError(f"put_along_axis: indices must be integers, not {places.dtype}")
    ndim = 1 if axis is None else x.ndim
    require(places.ndim == ndim, f"put_along_axis: indices need {ndim} axes, not {places.ndim}")
    if axis is None:
        x.flat[places] = values
        return
    key: list[Any] = [lined_up(counting(size, x), one, ndim) for one, size in enumerate(x.shape)]
    key[flat_or_along(x, axis)[1]] = places
    x[*key] = values


@numpys
def fill_diagonal(a: Any, val: Any, wrap: bool = False) -> None:
    x = target(a)
    if x.ndim != 2:
        key: tuple[Tensor, ...] = diag_indices_from(x)
    elif wrap:
        flat = counting(-(-x.size // (x.shape[1] + 1)), x) * (x.shape[1] + 1)
        key = divmod(flat, max(x.shape[1], 1))
    else:
        key = (counting(min(x.shape), x),) * 2
    if (values := _values_for(x, val)).size:
        x[key] = resize(values, len(key[0]))


@numpys
def ix_(*args: Any) -> tuple[Tensor, ...]:
    lines = []
    for axis, (given, x) in enumerate(zip(args, tensors(*args), strict=True)):
        require(x.ndim == 1, f"ix_: needs vectors, not the shape {x.shape}")
        if x.dtype == bool_:
            (x,) = x.nonzero()
        elif not x.size and not hasattr(given, "dtype"):
            x = cast(x, int64)
        lines.append(with_axes(lined_up(x, axis, len(args)), len(args)))
    return tuple(lines)


@numpys
def diag_indices(n: int, ndim: int = 2) -> tuple[Tensor, ...]:
    return (creation.arange(n),) * ndim


@numpys
def diag_indices_from(arr: Any) -> tuple[Tensor, ...]:
    shape = np.shape(arr)
    require(len(shape) > 1 and len(set(shape)) == 1, f"the shape {shape} has no main diagonal")
    return (counting(shape[0], arr),) * len(shape)


def _triangle(name: str, mask: Callable[..., Tensor]) -> tuple[Any, Any]:
    """Returns the functions that give a triangle's indices, for a size and for an array."""

    def for_size(n: int, k: int = 0, m: int | None = None) -> tuple[Tensor, ...]:
        return mask(n, m, k, None).nonzero()

    def for_array(arr: Any, k: int = 0) -> tuple[Tensor, ...]:
        require(np.ndim(arr) == 2, f"{name}_from: needs a matrix, not the shape {np.shape(arr)}")
        return mask(*np.shape(arr), k, arr).nonzero()

    return implements(name=name)(for_size), implements(name=f"{name}_from")(for_array)


tril_indices, tril_indices_from = _triangle(
    "tril_indices", lambda n, m, k, like: tri(n, m, k, bool, like=like)
)
triu_indices, triu_indices_from = _triangle(
    "triu_indices", lambda n, m, k, like: ~tri(n, m, k - 1, bool, like=like)
)


@numpys
def mask_indices(n: int, mask_func: Any, k: int = 0) -> tuple[Tensor, ...]:
    return nonzero(mask_func(creation.ones((n, n), int64), k))


def _slowest_first(order: str, count: int) -> range:
    require(order in ("C", "F"), f"the order is 'C' or 'F', not {order!r}")
    return range(count)[:: 1 if order == "C" else -1]


@numpys
def ravel_multi_index(multi_index: Any, dims: Any, mode: Any = "raise", order: str = "C") -> Tensor:
    sizes = to_ints(dims, "a size")
    modes = [mode] * len(sizes) if isinstance(mode, str) else mode
    require(len(multi_index) == len(modes) == len(sizes), f"needs an index for each of {sizes}")
    require(math.prod(sizes) >> 63 == 0, f"the shape {sizes} has too many elements")
    given = [*map(_in_range, map(integers, multi_index), sizes, modes)]
    places = tensors(0, *given)
    flat, is_inside = places[0], True
    for axis in _slowest_first(order, len(sizes)):
        flat = flat * sizes[axis] + places[axis + 1]
        is_inside = (given[axis] >= 0) & (given[axis] < sizes[axis]) & is_inside
    return checked(scalar_if_0d(flat), is_inside, f"an index is outside the shape {sizes}")


@numpys
def unravel_index(indices: Any, shape: Any, order: str = "C") -> tuple[Tensor, ...]:
    sizes, given = to_ints(shape, "a size"), integers(indices)
    require(sizes or not given.ndim, "a shape without axes has only one index")
    require(math.prod(sizes) >> 63 == 0, f"the shape {sizes} has too many elements")
    is_inside = (given >= 0) & (given < math.prod(sizes))
    rest = checked(tensor(given), is_inside, f"an index is outside the shape {sizes}")
    places = {}
    for axis in reversed(_slowest_first(order, len(sizes))):
        rest, places[axis] = divmod(rest, max(sizes[axis], 1))
    return tuple(places[axis] for axis in range(len(sizes)))
