"""Turns the key of `x[key]` into the pattern and operands of an op."""

from __future__ import annotations

import operator
from typing import Any, TypeAlias

import numpy as np

from farhand._base import late
from farhand._base.conversion import refuse_masked, to_array
from farhand._base.trees import leaf_types
from farhand._runtime import sums
from farhand_core.dtypes import BUILTIN
from farhand_core.errors import FarhandError, InvalidTypeError, OutOfRangeError, translate
from farhand_core.ops.gathers import check_bounds, checked_position
from farhand_core.ops.slices import Bounds
from farhand_core.ops.views import Pattern
from farhand_core.specs import TensorSpec

Parsed: TypeAlias = tuple[Pattern, list[Any], bool]
"""A pattern, its operands, and whether the key is basic: ints, slices, `None` and `...` alone."""

Found: TypeAlias = tuple[str, Bounds, TensorSpec]
"""A basic key's form and bounds, as the ops of `slices` take them, and the spec of its part."""

PAST_THE_START = -(1 << 62)
"""The stop of a slice that runs backward through the first element."""

_BOUND_TYPES = frozenset({int, type(None)})
_BASIC_TYPES = frozenset({int, slice, type(None), type(...)})

# A NumPy mask up to this size travels as positions, so that the result's shape is known without
# asking the worker. Past it, the positions would take too many more bytes than the mask.
_SMALL_MASK = 1 << 20

_NUMPY_INTS = frozenset(dtype.type for dtype in BUILTIN.values() if dtype.kind in "iu")
_MAX_SPECS = 8192
_specs: dict[tuple[Any, ...], TensorSpec] = {}  # by dtype and sizes, which is the quickest way


def locate(key: Any, x: TensorSpec) -> Found | None:
    """Reads a basic key. Any other, or a wrong one, is left to `parse`. `x` has known sizes."""
    shape = x.shape
    entries = key if type(key) is tuple else (key,)
    sizes: tuple[Any, ...]
    axis = 0
    try:
        for entry in entries:  # most keys are plain positions, or start with some
            if type(entry) is not int or not 0 <= entry < shape[axis]:
                break
            axis += 1
        else:
            sizes = (x.dtype,) + shape[axis:]  # noqa: RUF005
            return "i" * axis, entries, _specs.get(sizes) or _new_spec(sizes)
        form, bounds, sizes = "i" * axis, entries[:axis], (x.dtype,)
        for entry in entries[axis:]:
            kind = type(entry)
            if kind is slice:
                start, stop, step = entry.indices(shape[axis])
                if step == 1 and start < stop:
                    form += "s"
                    bounds += (start, stop)
                    sizes += (stop - start,)
                elif (count := len(range(start, stop, step))) < 2:
                    form += "s"
                    bounds += (start, start + 1) if count else (0, 0)
                    sizes += (count,)
                else:
                    form += "t"
                    bounds += (start, stop if stop >= 0 else PAST_THE_START, step)
                    sizes += (count,)
                axis += 1
            elif kind is int or kind in _NUMPY_INTS:
                size = shape[axis]
                position = entry if kind is int else int(entry)
                if not -size <= position < size:
                    return None
                form += "i"
                bounds += (position % size,)
                axis += 1
            elif entry is None:
                form += "n"
                sizes += (1,)
            elif entry is ... and _BASIC_TYPES.issuperset(map(type, entries)):
                form += "."
                for size in shape[axis : axis + _spare_axes(entries, shape)]:
                    form += "s"
                    bounds += (0, size)
                    sizes += (size,)
                    axis += 1
            else:
                return None
    except FarhandError:  # a tensor among the bounds has failed, and may say so only once
        raise
    except (IndexError, TypeError, ValueError):
        return None
    sizes += shape[axis:]
    return form, bounds, _specs.get(sizes) or _new_spec(sizes)


def is_constant(key: Any) -> bool:
    """Tells whether a key is basic, and holds nothing that could change, as a 0-d array could."""
    for entry in key if type(key) is tuple else (key,):
        if type(entry) is slice:
            if not (
                type(entry.start) in _BOUND_TYPES
                and type(entry.stop) in _BOUND_TYPES
                and type(entry.step) in _BOUND_TYPES
            ):
                return False
        elif type(entry) not in _BASIC_TYPES:
            return False
    return True


def _new_spec(sizes: tuple[Any, ...]) -> TensorSpec:
    if len(_specs) >= _MAX_SPECS:
        _specs.clear()
    spec = _specs[sizes] = TensorSpec(sizes[1:], sizes[0])
    return spec


def parse(key: Any, shape: tuple[Any, ...] | None) -> Parsed:
    """Reads a key, and checks all of it that this process can see against `shape`."""
    if type(key) is int and shape:
        return ("index",), [checked_position(key, 0, shape[0])], True
    if shape is None:
        raise InvalidTypeError(
            "can't index a tensor with no one number of axes: a TensorSpec leaves it open, or "
            "the components of a parallel tensor differ in it"
        )
    entries = key if isinstance(key, tuple) else (key,)
    basic = _BASIC_TYPES.issuperset(map(type, entries))
    if not basic:
        entries = tuple(map(_converted, entries))
        basic = _BASIC_TYPES.issuperset(map(type, entries))
    spare = _spare_axes(entries, shape)
    pattern: list[Any] = []
    operands: list[Any] = []
    axis = 0
    for entry in entries:
        if entry is None:
            pattern.append(None)
        elif entry is ...:
            pattern += ["all"] * spare if spare or basic else ["gap"]
            axis += spare
        elif type(entry) is slice and shape[axis] is None:
            pattern.append(_open_slice(entry))
            axis += 1
        elif type(entry) is slice and (window := _window(entry, shape[axis])):
            pattern.append((window[1], 1))
            operands.append(window[0])
            basic = False
            axis += 1
        elif type(entry) is slice:
            taken = _slice_range(entry, shape[axis])
            if taken == range(shape[axis]):
                pattern.append("all")
            else:
                pattern.append((len(taken), taken.step if len(taken) > 1 else 1))
                operands.append(taken.start if taken else 0)
            axis += 1
        else:
            indices = _checked(entry, axis, shape)
            pattern += ["index"] * len(indices)
            operands += indices
            axis += _axes_covered(entry)
    return tuple(pattern), operands, basic


def are_scalars(indices: list[Any]) -> bool:
    """Tells whether each index is an int or a 0-d integer tensor, which stands for one."""
    return all(
        type(x) is int or (isinstance(x, late.xp.Tensor) and x.ndim == 0 and x.dtype.kind != "b")
        for x in indices
    )


def without_gaps(pattern: Pattern) -> Pattern:
    return tuple(entry for entry in pattern if entry != "gap")


def _converted(entry: Any) -> Any:
    """Returns a key's entry as a basic one, a tensor or a NumPy array."""
    if type(entry) in _BASIC_TYPES or isinstance(entry, late.xp.Tensor):
        return entry
    if hasattr(entry, "__index__") and not isinstance(entry, bool | np.bool_ | np.ndarray):
        return operator.index(entry)
    if any(issubclass(kind, late.xp.Tensor) for kind in leaf_types(entry)):
        return late.xp.asarray(entry)
    refuse_masked(entry)
    try:
        array = to_array(entry)
    except InvalidTypeError as error:
        raise OutOfRangeError(f"a {type(entry).__name__} is not a valid index: {error}") from None
    if array.size == 0 and not isinstance(entry, np.ndarray):
        return array.astype(np.int64)
    return array


def _spare_axes(entries: tuple[Any, ...], shape: tuple[int, ...]) -> int:
    """Returns how many axes no entry covers."""
    indexed = ellipses = 0
    for entry in entries:
        if entry is ...:
            ellipses += 1
        elif entry is not None:
            indexed += _axes_covered(entry)
    if ellipses > 1:
        raise OutOfRangeError("an index can have only one ellipsis ('...')")
    if indexed > len(shape):
        raise OutOfRangeError(f"{indexed} indices are too many for the shape {shape}")
    return len(shape) - indexed


def _axes_covered(entry: Any) -> int:
    return 1 if type(entry) in _BASIC_TYPES or entry.dtype.kind != "b" else int(entry.ndim)


def _slice_range(entry: slice, size: int) -> range:
    try:
        return range(size)[entry]
    except (TypeError, ValueError) as error:
        raise translate(error) from None


def _window(entry: slice, size: int) -> tuple[Any, int] | None:
    """Returns the start and length of a slice whose bounds are traced, or differ by example."""
    if type(entry.start) in _BOUND_TYPES and type(entry.stop) in _BOUND_TYPES:
        return None
    xp = late.xp
    bounds = [x.handle if isinstance(x, xp.Tensor) else x for x in (entry.start, entry.stop)]
    if not any(map(sums.is_unknown, bounds)):
        return None
    are_integers = all(getattr(x, "shape", None) == () and x.dtype.kind in "iu" for x in bounds)
    count = sums.distance(*bounds) if are_integers and entry.step in (None, 1) else None
    if count is None or count < 0:
        raise InvalidTypeError(
            "a bound of this slice has no value yet, as it is traced or differs by example. So the "
            "slice needs a length that is plain to see and no step, as in x[i : i + 4] or "
            "x[4 * i : 4 * (i + 1)], where i is one integer tensor"
        )
    start = xp.astype(xp.Tensor(bounds[0]), xp.int64, copy=False)
    first, end = xp.where(start < 0, start + size, start), xp.where(start < 0, size - 1, size)
    message = f"a slice of length {count} doesn't fit an axis of size {size} at this start"
    return xp.apply_op(
        "checked", first, (first >= 0) & (first + count <= end), message=message
    ), count


def _open_slice(entry: slice) -> Any:
    """Returns the pattern entry that slices an axis of unknown size."""
    _slice_range(entry, 0)
    bounds = (entry.start, entry.stop, entry.step)
    if bounds == (None, None, None):
        return "all"
    return tuple(None if bound is None else operator.index(bound) for bound in bounds)


def _checked(entry: Any, axis: int, shape: tuple[int, ...]) -> list[Any]:
    """Returns the operands for an int, an array or a tensor that indexes from `axis` on."""
    if type(entry) is int:
        return [checked_position(entry, axis, shape[axis])]
    if entry.dtype.kind not in "biu":
        raise OutOfRangeError(f"indices must be integers or booleans, not {entry.dtype}")
    if not isinstance(entry, np.ndarray):
        return [entry]
    if entry.dtype.kind != "b":
        check_bounds(entry, axis, shape[axis])
    elif entry.ndim and entry.size <= _SMALL_MASK and entry.shape == shape[axis:][: entry.ndim]:
        return list(entry.nonzero())
    return [entry]


def compose(
    first: tuple[Any, ...], second: tuple[Any, ...], shape: tuple[int, ...]
) -> tuple[Any, ...] | None:
    """Returns one key for `x[first][second]`, if any. Keys hold ints, slices and `None`."""
    whole = slice(None)
    sizes, later = iter(shape), iter(second)
    key: list[Any] = []
    for entry in (*first, *[whole] * _spare_axes(first, shape)):
        size = 1 if entry is None else next(sizes)
        if type(entry) is int:
            key.append(entry)
            continue
        while (then := next(later, whole)) is None:
            key.append(None)
        taken = range(size)[entry or whole][then]
        if entry is not None:
            key.append(taken if type(then) is int else _as_slice(taken))
        elif type(then) is slice:
            if not taken:
                return None  # no key adds an axis of size 0
            key.append(None)
    return (*key, *later)


def _as_slice(taken: range) -> slice:
    if not taken:
        return slice(0)
    return slice(taken.start, taken.stop if taken.stop >= 0 else None, taken.step)
