"""`ufunc`: an elementwise function with NumPy's options and methods."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from farhand._array.manipulation import broadcast_to, concat, expand_dims, moveaxis, repeat, stack
from farhand._array.searching import searchsorted
from farhand._array.searching import where as choose
from farhand._array.sorting import argsort
from farhand._runtime.checking import is_checking
from farhand._tensor.arguments import as_given, scalar_if_0d, to_axes
from farhand._tensor.indexing import parse
from farhand._tensor.outputs import dtype_of, stored
from farhand._tensor.tensor import Tensor, apply
from farhand._tensor.variable import Variable
from farhand.numpy._client import in_client
from farhand.numpy._operands import (
    axes_first,
    axis_in,
    cast,
    check_cast,
    counting,
    filled,
    integers,
    lined_up,
    moved,
    require,
    target,
    tensor,
    tensors,
)
from farhand.numpy._routing import ABSENT, LeftToNumPy, is_foreign
from farhand.numpy._scans import fold, scan, scan_groups
from farhand_core.dtypes import DType, NotNumbersError, as_dtype, bool_
from farhand_core.errors import InvalidTypeError, OutOfRangeError, translate
from farhand_core.ops.base.promotion import axes_of
from farhand_core.ops.base.registry import OpDef
from farhand_core.ops.folds import ACCUMULATE, ACCUMULATES, FOLD_RUNS
from farhand_core.ops.ufuncs import FOLD_GROUPS, GROUP_FOLDS
from farhand_core.specs import SCALAR_SPECS

UFUNCS: dict[np.ufunc, ufunc] = {}
"""Ours, for each of NumPy's."""

_PLAIN = frozenset({Tensor, *SCALAR_SPECS})

_REDUCTIONS: dict[str, Callable[..., Tensor]] = {
    "add": Tensor.sum,
    "multiply": Tensor.prod,
    "maximum": Tensor.max,
    "minimum": Tensor.min,
}
_TESTS: dict[str, Callable[..., Tensor]] = {"logical_and": Tensor.all, "logical_or": Tensor.any}
_RUNNING = {"add": Tensor.cumsum, "multiply": Tensor.cumprod}
_ASSOCIATIVE = {
    *_REDUCTIONS,
    *_TESTS,
    *("bitwise_and", "bitwise_or", "bitwise_xor", "logical_xor", "fmax", "fmin", "gcd", "lcm"),
    *("hypot", "logaddexp", "logaddexp2"),
}

# Whether Python scalars adapt to the other operand of `outer`, which depends on NumPy's version.
_OUTER_IS_WEAK = np.add.outer(np.int8(0), 0).dtype == np.int8


def _or_numpys(method: Callable[..., Any]) -> Callable[..., Any]:
    """Leaves to NumPy's method what is not numbers, and other libraries' arrays."""
    name = method.__name__.replace("_call", "__call__")

    @functools.wraps(method)
    def call(self: ufunc, /, *args: Any, **options: Any) -> Any:
        theirs = getattr(self._theirs, name)
        if not _PLAIN.issuperset(map(type, args)) and any(map(is_foreign, args)):
            return theirs(*args, **options)
        try:
            return method(self, *args, **options)
        except (LeftToNumPy, NotNumbersError):
            pass
        written = {"at": args[:1], "__call__": args[self.nin :]}.get(name, ())
        return in_client(theirs, args, options, [written, options.get("out")])

    return call


class ufunc:
    """One of NumPy's ufuncs, on the device. Given only numbers, it gives a scalar of NumPy's."""

    def __init__(self, name: str, compute: OpDef | Callable[..., Any]) -> None:
        self._theirs: np.ufunc = getattr(np, name)
        self._op = compute if isinstance(compute, OpDef) else None
        self._compute: Any = functools.partial(apply, self._op) if self._op else compute
        self._is_associative = name in _ASSOCIATIVE
        self.__name__, self.__doc__ = name, f"NumPy's `{name}`, on the device."
        self.nin, self.nout = self._theirs.nin, self._theirs.nout
        self.signature = self._theirs.signature
        UFUNCS[self._theirs] = self

    def __getattr__(self, name: str) -> Any:
        if name not in ("identity", "nargs", "ntypes", "resolve_dtypes", "types"):
            raise AttributeError(f"a ufunc has no attribute {name!r}")
        return getattr(self._theirs, name)

    def __repr__(self) -> str:
        return f"<ufunc {self.__name__!r} of farhand.numpy>"

    def __reduce__(self) -> str:
        return self.__name__

    def __call__(self, /, *args: Any, **options: Any) -> Any:
        if not options and len(args) == self.nin:
            kinds = set(map(type, args))
            if Tensor in kinds and kinds <= _PLAIN:
                return self._compute(*args)
            if all(kind in SCALAR_SPECS or issubclass(kind, np.generic) for kind in kinds):
                return self._theirs(*args)
        return self._call(*args, **options)

    @_or_numpys
    def _call(
        self,
        /,
        *args: Any,
        out: Any = None,
        where: Any = True,
        casting: Any = "same_kind",
        order: Any = "K",
        dtype: Any = None,
        subok: bool = True,
        signature: Any = None,
        **axes: Any,
    ) -> Any:
        name, inputs, outs = self.__name__, args[: self.nin], args[self.nin :]
        if len(inputs) < self.nin or len(outs) > self.nout or (outs and out is not None):
            raise InvalidTypeError(f"{name}: takes {self.nin} inputs, and `out` at most once")
        if axes and not self.signature:
            raise InvalidTypeError(f"{name}: takes no option {next(iter(axes))!r}")
        if out is not None and out is not ...:
            outs = out if isinstance(out, tuple) else (out,)
            require(len(outs) == self.nout, f"{name}: needs {self.nout} outputs, not {len(outs)}")
        if any(map(is_foreign, outs)):
            raise LeftToNumPy
        if not any(isinstance(x, Tensor) for x in inputs):
            inputs = tuple(x if type(x) in SCALAR_SPECS else tensor(x) for x in inputs)
        if dtype is not None or signature is not None or casting != "same_kind":
            inputs = self._in_loop_dtypes(inputs, dtype, signature, casting)
        elif outs and isinstance(v := outs[0], Variable) and v is inputs[0]:
            # This is NumPy's other spelling of `v += x`, so it has to be as atomic.
            is_update = where is True and self.nin == 2
            if is_update and self._op:
                return v._apply(self._op, [v._operand(inputs[1])], {})
        if where is not True and is_checking():
            inputs = tuple(_harmless(x, where) for x in inputs)
        results = self._compute(*inputs, **axes)
        if out is ... and self.nout == 1:
            return results._as_array()
        pairs = zip(results if self.nout > 1 else [results], (*outs, None, None), strict=False)
        results = tuple(self._stored(result, room, where, casting) for result, room in pairs)
        return results if self.nout > 1 else results[0]

    def _in_loop_dtypes(self, inputs: Any, dtype: Any, signature: Any, casting: Any) -> Any:
        """Casts the inputs to the dtypes in which NumPy would compute."""
        if dtype is not None:
            signature = (None,) * self.nin + (as_dtype(dtype),) * self.nout
        given = [
            type(x) if type(x) in (int, float, complex) else x.dtype
            for x in (x if type(x) in (int, float, complex) else as_given(x) for x in inputs)
        ]
        options = {} if signature is None else {"signature": signature}
        try:
            loop = self.resolve_dtypes((*given, *[None] * self.nout), casting=casting, **options)
        except TypeError as error:
            raise translate(error, self.__name__) from None
        typed = [
            np.array(x, kind) if type(x) in SCALAR_SPECS else x
            for x, kind in zip(inputs, loop, strict=False)
        ]
        return tuple(map(cast, tensors(*typed), loop))

    def _stored(self, result: Tensor, out: Any, where: Any, casting: Any) -> Any:
        name = self.__name__
        if out is not None:
            check_cast(name, result.dtype, dtype_of(name, out), casting)
        if where is not True:
            if getattr(where, "dtype", bool_) != bool_:
                raise InvalidTypeError(f"{name}: where is a mask of bools, not of {where.dtype}")
            if out is None:
                return scalar_if_0d(choose(where, result, False))
            result = choose(where, cast(result, out.dtype), out)
        return stored(name, result, out, broadcasts=not self.signature)

    def _total_dtype(self, method: str, x: Tensor, dtype: Any, out: Any) -> DType:
        """Returns the dtype in which NumPy would fold `x`, or raises what NumPy would."""
        room = None if out is None else np.zeros((), dtype_of(self.__name__, out))
        try:
            if self.nin != 2 or self.nout != 1 or self.signature:
                getattr(self._theirs, method)(*[[0]] * (2 if method == "reduceat" else 1))
            kinds = (None if room is None else room.dtype, x.dtype, None)
            wanted = (None if dtype is None else as_dtype(dtype), None, None)
            loop = self.resolve_dtypes(kinds, signature=wanted, casting="unsafe", reduction=True)
        except (TypeError, ValueError) as error:
            raise translate(error, self.__name__) from None
        return as_dtype(loop[0])

    @_or_numpys
    def reduce(
        self,
        array: Any,
        axis: Any = 0,
        dtype: Any = None,
        out: Any = None,
        keepdims: bool = False,
        initial: Any = ABSENT,
        where: Any = True,
    ) -> Any:
        """Combines the elements along `axis`."""
        name, x, out = self.__name__, tensor(array), _only(out)
        axis = None if x.ndim == 0 and axis in (0, -1) else axis
        start = None if initial is ABSENT else initial
        options = {"out": out, "keepdims": keepdims, "where": where}
        if name in ("add", "multiply"):
            return _REDUCTIONS[name](x, axis, dtype, initial=start, **options)
        if name in _REDUCTIONS:
            return _REDUCTIONS[name](cast(x, dtype), axis, initial=start, **options)
        if name in _TESTS and start is None and dtype is None:
            return _TESTS[name](x, axis, **options)
        is_single = len(axes_of(x.shape, to_axes(axis))) < 2
        x = cast(x, self._total_dtype("reduce", x, dtype, out))
        require(is_single or self._is_associative, f"{name}: can reduce only one axis at a time")
        if initial is ABSENT and self.identity is not None:
            start = np.array(self.identity).astype(x.dtype)
        rows, axes = axes_first(x, axis)
        if start is None:
            require(len(rows) and where is True, f"{name}: may reduce nothing, so needs an initial")
            result = fold(self._compute, rows, self._is_associative)
        else:
            result = filled(rows.shape[1:], start, x)
            if len(rows) and where is True and self._is_associative:
                result = self._compute(result, fold(self._compute, rows, True))
            elif len(rows):
                result = self._fold_from(result, rows, x, axes, where)
        result = expand_dims(result, axes) if keepdims else result
        return stored(name, scalar_if_0d(result), out)

    def _fold_from(self, total: Tensor, rows: Tensor, x: Tensor, axes: Any, where: Any) -> Tensor:
        """Combines with `total` the elements of `rows` that `where` picks in `x`."""
        picks = axes_first(broadcast_to(tensors(x, where)[1], x.shape), axes)[0]
        if self._is_associative:
            # An extreme has no identity, but it can meet its start any number of times.
            spare = total if self.identity is None else np.array(self.identity).astype(x.dtype)
            return self._compute(total, fold(self._compute, choose(picks, rows, spare), True))  # type: ignore[no-any-return]
        for row, pick in zip(rows, picks, strict=True):
            total = choose(pick, self._compute(total, row), total)
        return total

    @_or_numpys
    def accumulate(self, array: Any, axis: Any = 0, dtype: Any = None, out: Any = None) -> Any:
        """Returns the running results along `axis`."""
        name, x, out = self.__name__, tensor(array), _only(out)
        axis, dtype = _one_axis(x, axis), self._total_dtype("accumulate", x, dtype, out)
        if name in _RUNNING:
            return _RUNNING[name](x, axis, dtype, out)
        if dtype.kind in ACCUMULATES.get(name, ""):
            return stored(name, apply(ACCUMULATE, cast(x, dtype), axis=axis, ufunc=name), out)
        rows = moveaxis(cast(x, dtype), axis, 0)
        if name == "subtract" and dtype != bool_:
            running = concat([rows[:1], -rows[1:]]).cumsum(0, dtype)
        else:
            running = scan(self._compute, rows, self._is_associative)
        return stored(name, moved(running, 0, axis), out)

    @_or_numpys
    def reduceat(
        self, array: Any, indices: Any, axis: Any = 0, dtype: Any = None, out: Any = None
    ) -> Any:
        """Reduces each run from one of `indices` up to the next. Waits for their total length."""
        name, x, out = self.__name__, tensor(array), _only(out)
        dtype, axis = self._total_dtype("reduceat", x, dtype, out), _one_axis(x, axis)
        rows, starts = moveaxis(cast(x, dtype), axis, 0), integers(indices)
        require(starts.ndim == 1, f"{name}: the indices are a vector, not of shape {starts.shape}")
        if not ((starts >= 0) & (starts < len(rows))).all():
            raise OutOfRangeError(f"{name}: an index is out of bounds for the size {len(rows)}")
        if not len(starts):
            return stored(name, moved(rows[:0], 0, axis), out)
        rises = bool((starts[1:] > starts[:-1]).all())
        if rises and self._folds_groups(dtype):
            totals = apply(FOLD_RUNS, rows[int(starts[0]) :], starts - starts[0], ufunc=name)
            return stored(name, moved(totals, 0, axis), out)
        lengths = np.diff(starts, append=len(rows)).clip(1)
        if self._is_associative:
            groups = repeat(counting(len(starts), x), lengths)
            _, shifts, ends = tensors(x, starts - lengths.cumsum() + lengths, lengths.cumsum())
            if rises:
                members = rows[len(rows) - len(groups) :]
            else:
                members = rows[counting(len(groups), x) + shifts[groups]]
            if self._folds_groups(dtype):
                totals = apply(FOLD_GROUPS, members, groups, ufunc=name, length=len(starts))
            else:
                totals = scan_groups(self._compute, members, groups)[ends - 1]
        else:
            runs = zip(starts.tolist(), lengths.tolist(), strict=True)
            totals = stack(fold(self._compute, rows[at : at + n], False) for at, n in runs)
        return stored(name, moved(totals, 0, axis), out)

    def _folds_groups(self, dtype: DType) -> bool:
        return self.__name__ in GROUP_FOLDS and dtype.kind in "biuf"

    @_or_numpys
    def outer(self, A: Any, B: Any, /, **options: Any) -> Any:
        """Applies the function to each element of `A` with each of `B`."""
        require(self.nin == 2, f"{self.__name__}: outer needs a function of two operands")
        if self.signature:
            raise InvalidTypeError(f"{self.__name__}: outer needs an elementwise function")
        if _OUTER_IS_WEAK and (type(A) in SCALAR_SPECS or type(B) in SCALAR_SPECS):
            return self(A, B, **options)
        rows, columns = tensors(A, B)
        return self(rows[..., *(None,) * columns.ndim], columns, **options)

    @_or_numpys
    def at(self, a: Any, indices: Any, b: Any = None, /) -> None:
        """Applies the function in place at `indices`, once for each time that an index occurs."""
        name, x = self.__name__, target(a)
        require(self.nout == 1, f"{name}: at needs a function with one result")
        require((b is None) == (self.nin == 1), f"{name}: at needs {self.nin - 1} more operands")
        if self.signature:
            raise InvalidTypeError(f"{name}: at needs an elementwise function")
        values = [] if b is None else tensors(x, b)[1:]
        # Casting the values first would change what floats do to integers.
        casts = all(x.dtype.kind not in "biu" or v.dtype.kind in "biu" for v in values)
        if casts and (name == "add" or (name == "subtract" and x.dtype != bool_)):
            pattern, positions, _ = parse(indices, x.shape)
            terms = b if name == "add" else -cast(values[0], x.dtype)
            x._scatter(pattern, positions, terms, accumulate=True)
        else:
            is_associative = self._is_associative and all(
                np.can_cast(v.dtype, x.dtype) or x.dtype.kind == v.dtype.kind == "f" for v in values
            )
            if x.ndim == 0:
                x, indices = x[None], (0, *(indices if isinstance(indices, tuple) else (indices,)))
            places = _flat_places(x, indices)
            values = [broadcast_to(v, places.shape).reshape(-1) for v in values]
            places = places.reshape(-1)
            # A pass over all of `x` is quicker than a sort, unless the updates are far fewer.
            if is_associative and self._folds_groups(x.dtype) and x.size <= 16 * len(places):
                terms = cast(values[0], x.dtype)
                folds = apply(FOLD_GROUPS, terms, places, ufunc=name, length=x.size)
                x[...] = self._compute(x, folds.reshape(x.shape))
            else:
                _apply_at(self._compute, x, places, values, is_associative)


def _harmless(x: Any, where: Any) -> Any:
    """Puts what causes no floating-point error in the places that `where` leaves out."""
    if not isinstance(x, Tensor):
        if type(x) in SCALAR_SPECS:
            return x
        x = tensor(x)
    return choose(where, x, True if x.dtype.kind in "biu" else np.nan)


def _only(out: Any) -> Any:
    return out[0] if isinstance(out, tuple) and len(out) == 1 else None if out is ... else out


def _one_axis(x: Tensor, axis: Any) -> int:
    if x.ndim == 0 and axis in (0, -1, None):
        raise InvalidTypeError("can't run along a tensor without axes")
    axes = axes_of(x.shape, to_axes(axis))
    require(len(axes) == 1, f"can run along only one axis, not {axes}")
    return axis_in(x, axes[0])


def _flat_places(x: Tensor, key: Any) -> Tensor:
    """Returns `arange(x.size).reshape(x.shape)[key]`, without making all of that."""
    lines = (lined_up(counting(size, x), axis, x.ndim) for axis, size in enumerate(x.shape))
    places, *others = (broadcast_to(line, x.shape)[key] for line in lines)
    for size, other in zip(x.shape[1:], others, strict=True):
        places = places * size + other
    return places


def _apply_at(
    function: Any, x: Tensor, places: Tensor, values: list[Tensor], associative: bool
) -> None:
    """Sorts the updates by their flat place in `x`, so that those of one can be combined."""
    order = argsort(places)
    places, *values = (v[order] for v in (places, *values))
    if associative:
        totals = scan_groups(function, cast(values[0], x.dtype), places)
        last = searchsorted(places, places, "right") - 1
        x.flat[places] = cast(function(x.flat[places], totals[last]), x.dtype)
    elif len(places):
        turns = counting(len(places), x) - searchsorted(places, places)
        for turn in range(int(turns.max()) + 1):
            (now,) = (turns == turn).nonzero()
            results = function(x.flat[places[now]], *(v[now] for v in values))
            x.flat[places[now]] = cast(results, x.dtype)


def call_ufunc(theirs: np.ufunc, method: str, inputs: Any, options: dict[str, Any]) -> Any:
    """Implements `Tensor.__array_ufunc__`."""
    outputs = options.get("out", ())
    given = (*inputs, *outputs)
    if theirs in UFUNCS and _PLAIN.issuperset(map(type, given)):
        return getattr(UFUNCS[theirs], method)(*inputs, **options)
    if any(hasattr(x, "__array_ufunc__") and not isinstance(x, Tensor | np.ndarray) for x in given):
        return NotImplemented
    if theirs not in UFUNCS:
        written = inputs[0] if method == "at" else outputs
        return in_client(getattr(theirs, method), inputs, options, written)
    # NumPy would hand a subclass of its arrays straight back.
    inputs = [as_given(x) if is_foreign(x) else x for x in inputs]
    return getattr(UFUNCS[theirs], method)(*inputs, **options)


ufunc.__module__ = "farhand.numpy"
