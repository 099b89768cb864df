"""Views, and reads and writes of small slices, whose bounds are all operands.

`getitem` and `assign` have a slice's length among their attributes, so that a shape rule can tell
it. In a loop over `x[i, :i]` that would cost more than the work. Devices run these ops in their
place where the client has worked the shape out already, and no tape or trace is looking.

A *form* has a letter for each entry of a key: "i" is an index, "s" a slice with a start and a stop,
"t" one with a step too, and "n" a new axis. "." marks that the key had an ellipsis.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any

from farhand_core.dtypes import Array
from farhand_core.errors import InvalidArgumentError, InvalidTypeError, OutOfRangeError
from farhand_core.ops.base.broadcasting import ElementwiseOp
from farhand_core.ops.base.labels import Unlabelled
from farhand_core.ops.base.operands import check_assignable, check_python_ints, check_tensor
from farhand_core.ops.base.registry import Namespace, OpDef, Specialized, define, lookup
from farhand_core.ops.views import Path, check_scalar_fits, spec_at, steps
from farhand_core.specs import TensorSpec

MAX_SIZE = 1 << 15
"""The elements of the largest slice that these ops copy or write. A view may have any size."""

_SPELLINGS = {"i": "{}, ", "s": "{}:{}, ", "t": "{}:{}:{}, ", "n": "None, ", ".": ""}
_BOUNDS = {letter: text.count("{}") for letter, text in _SPELLINGS.items()}
_UNLABELLED = Unlabelled("only a device that has the whole tensor runs it")

Kernel = Callable[..., Array]
Bounds = tuple[int, ...]


def key_of(form: str, bounds: Iterable[int]) -> tuple[Any, ...]:
    """Puts a form and its bounds back together."""
    key: tuple[Any, ...] = _slicer(form)(_Keys(), *bounds)
    return key[:-1]


class _Keys:
    def __getitem__(self, key: Any) -> Any:
        return key


@functools.lru_cache(maxsize=1024)
def _slicer(form: str) -> Callable[..., Any]:
    """Returns, for "is", `lambda x, b0, b1, b2: x[b0, b1:b2, ...]`.

    Building the key in a loop would take five times as long as NumPy does to use it. The source
    has nothing in it but `_SPELLINGS`.
    """
    names = [f"b{number}" for number in range(sum(map(_BOUNDS.__getitem__, form)))]
    key = "".join(map(_SPELLINGS.__getitem__, form)).format(*names)
    slicer: Callable[..., Any] = eval(f"lambda x, {', '.join(names)}: x[{key}...,]")
    return slicer


def _slice_infer(x: TensorSpec, *bounds: TensorSpec, form: str, copy: bool = False) -> TensorSpec:
    check_tensor(x)
    check_python_ints(*bounds)
    if not _BOUNDS.keys() >= set(form) or len(bounds) != sum(map(_BOUNDS.__getitem__, form)):
        raise InvalidArgumentError(f"{len(bounds)} bounds don't fit the form {form!r}")
    indexed = sum(letter in "ist" for letter in form)
    if indexed > x.ndim:
        raise OutOfRangeError(f"{indexed} indices are too many for the shape {x.shape}")
    sizes = [1 if letter == "n" else None for letter in form if letter in "stn"]
    return TensorSpec((*sizes, *x.shape[indexed:]), x.dtype)


def _choose_slice(xp: Namespace, *operands: TensorSpec, form: str, copy: bool) -> Kernel:
    part = _slicer(form)
    return (lambda *values: part(*values).copy()) if copy else part


SLICE = define(
    name="slice",
    infer=_slice_infer,
    axes=_UNLABELLED,
    kernel=Specialized(_choose_slice),
    aliases=True,
)


def _target(x: TensorSpec, bounds: Iterable[TensorSpec], path: Path, form: str) -> TensorSpec:
    return _slice_infer(spec_at(path, x, ()), *bounds, form=form)


def _reach(xp: Namespace, path: Path, form: str) -> Kernel:
    """Returns a function of an array and bounds, which slices what `path` leads to."""
    part = _slicer(form)
    if not path:
        return part
    views = [functools.partial(op.kernel, xp, **attrs) for op, _, attrs in steps(path, ())]

    def reach(x: Array, *bounds: int) -> Any:
        for view in views:
            x = view(x)
        return part(x, *bounds)

    return reach


def _write(name: str, infer: Callable[..., TensorSpec], choose: Callable[..., Kernel]) -> OpDef:
    """Registers an op `(x, value, *bounds)`, given how to `choose` its kernel in place."""

    def choose_copying(xp: Namespace, *operands: TensorSpec, **attrs: Any) -> Kernel:
        in_place = choose(xp, *operands, **attrs)
        return lambda x, *rest: in_place(x.copy(order="C"), *rest)

    return define(
        name=name,
        infer=infer,
        axes=_UNLABELLED,
        kernel=Specialized(choose_copying),
        in_place=Specialized(choose),
    )


def _assign_infer(
    x: TensorSpec, value: TensorSpec, *bounds: TensorSpec, path: Path, form: str
) -> TensorSpec:
    target = _target(x, bounds, path, form)
    check_assignable(value, target.shape, target.dtype)
    return x


def _choose_assign(
    xp: Namespace, x: TensorSpec, value: TensorSpec, *bounds: TensorSpec, path: Path, form: str
) -> Kernel:
    reach = _reach(xp, path, form)
    may_overflow = x.dtype.kind == "i" and value.dtype != x.dtype

    def assign(x: Array, value: Any, *bounds: int) -> Array:
        if may_overflow:
            check_scalar_fits(value, x)
        reach(x, *bounds)[...] = value
        return x

    return assign


def _update_infer(
    x: TensorSpec, value: TensorSpec, *bounds: TensorSpec, path: Path, form: str, op: str
) -> TensorSpec:
    target, update = _target(x, bounds, path, form), lookup(op)
    result: Any = update.infer(target, value) if isinstance(update, ElementwiseOp) else None
    if result is None or result.dtype != target.dtype:
        raise InvalidTypeError(f"{op} of {value.dtype} can't be done in place on {target.dtype}")
    return x


def _choose_update(
    xp: Namespace,
    x: TensorSpec,
    value: TensorSpec,
    *bounds: TensorSpec,
    path: Path,
    form: str,
    op: str,
) -> Kernel:
    reach, update = _reach(xp, path, form), lookup(op)
    assert isinstance(update, ElementwiseOp)
    loop = update.loop(xp, _target(x, bounds, path, form), value)

    def by_ufunc(x: Array, value: Any, *bounds: int) -> Array:
        part = reach(x, *bounds)
        loop(part, value, part)
        return x

    # Any other loop may read an operand after it has begun to write, or fail halfway.
    def by_copy(x: Array, value: Any, *bounds: int) -> Array:
        part = reach(x, *bounds)
        part[...] = loop(part, value)
        return x

    return by_ufunc if op in _TAKE_OUT and isinstance(loop, xp.ufunc) else by_copy


_TAKE_OUT = frozenset({"add", "subtract", "multiply", "divide"})

# Both slice what `path` leads to, which takes no positions. `update_slice` is `x[key] op= value`.
ASSIGN_SLICE = _write("assign_slice", _assign_infer, _choose_assign)
UPDATE_SLICE = _write("update_slice", _update_infer, _choose_update)
