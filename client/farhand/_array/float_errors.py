"""Finds the op that divides by zero, overflows or makes a NaN, and reports it as NumPy would.

It goes by values, not by the processor's flags, so it needs nothing of a device but ops.
"""

from __future__ import annotations

import cmath
import contextvars
import functools
import operator
import sys
import warnings
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar

import numpy as np

from farhand._array.elementwise import isfinite, isinf, isnan
from farhand._base import call_sites
from farhand._base.trees import leaves
from farhand._runtime.checking import Checker, checker
from farhand._runtime.device import Device, Operand, TensorHandle
from farhand._runtime.examples import BatchedHandle
from farhand._runtime.recorder import running_on
from farhand._runtime.scope import Interpreter
from farhand._runtime.tracing import current_trace
from farhand._tensor.tensor import Tensor, apply
from farhand_core.errors import UnsupportedError
from farhand_core.ops import copies, gathers, variables, views
from farhand_core.ops.base.broadcasting import ElementwiseOp
from farhand_core.ops.base.cells import StatefulOp
from farhand_core.ops.base.promotion import is_integral
from farhand_core.ops.base.registry import Attrs, Effects, OpDef

_Result = TypeVar("_Result")

KINDS = {"divide": "divide by zero", "over": "overflow", "invalid": "invalid value"}
"""NumPy's names and words, in the order in which it reports them."""

_FLAGS = {"divide": 1, "over": 2, "invalid": 8}
_MOVES = {copies.COPY, copies.TO_DEVICE, gathers.GATHER, views.ASSIGN, views.GETITEM}
_QUOTIENTS = {"divide", "floor_divide", "remainder", "fmod"}
_POLES = {"log", "log2", "log10", "log1p", "atanh"}  # whose only infinities are exact
_POLES_AT_ZERO = {"divide": 1, "floor_divide": 1, "reciprocal": 0, "pow": 0, "float_power": 0}


class CheckedInTrace(UnsupportedError):
    """A graph can't wait for each of its ops, so a function that raises this runs eagerly."""


class _Fault(NamedTuple):
    kind: str
    name: str
    site: int


@dataclass(frozen=True)
class _Watch:
    """Called for each op.

    Attributes:
        held: Where faults wait, within `as_one`.
    """

    kinds: frozenset[str]
    held: list[_Fault] | None = None

    def __call__(
        self,
        run: Interpreter,
        op: OpDef,
        operands: list[Operand],
        attrs: Attrs,
        device: Device | None,
        donate: bool,
    ) -> Any:
        is_mapped = any(isinstance(x, BatchedHandle) for x in operands)  # the batch's op comes next
        if not _computes(op, attrs) or current_trace() or is_mapped:
            return run(op, operands, attrs, device, donate)
        cell = operands[0] if isinstance(op, StatefulOp) else None
        given = operands if cell is None else [_unchecked(_read, cell), *operands[1:]]
        result = run(op, operands, attrs, device, False)
        made = result if cell is None else _unchecked(_read, cell)
        for handle in made if isinstance(made, tuple) else (made,):
            for kind in _unchecked(_faults, handle, op, given, attrs):
                self.note(_Fault(kind, op.label, _site()))
        return result

    def note(self, fault: _Fault) -> None:
        if fault.kind in self.kinds and _mode(fault.kind) != "ignore":
            (_report if self.held is None else self.held.append)(fault)


site_in_graph = contextvars.ContextVar("farhand_site_in_graph", default=0)
"""The line that an op was traced at, while it is replayed."""


def watched() -> frozenset[str]:
    """Returns the kinds of error that are looked for, in this thread or coroutine."""
    return frozenset() if (watch := _current()) is None else watch.kinds


def watch_for(kinds: Collection[str]) -> None:
    """Sets those. NumPy's own settings say what happens when one is found."""
    watch = _current() or _Watch(frozenset())
    checker.set(Checker(replace(watch, kinds=frozenset(kinds))) if kinds else None)


def as_one(work: Callable[[], _Result], given: Any, name: str = "", site: int = 0) -> _Result:
    """Runs several ops, which may well make a NaN only to mask it.

    Their first fault is reported, under `name` and `site` if there are those, only if their results
    have a NaN or an infinity and what they were `given` has none.
    """
    watch = _current()
    if watch is None or current_trace():
        return work()
    held: list[_Fault] = []
    token = checker.set(Checker(replace(watch, held=held)))
    try:
        result = work()
    finally:
        checker.reset(token)
    if held and any(_has(test, result) and not _has(test, given) for test in (isnan, isinf)):
        watch.note(_Fault(held[0].kind, name or held[0].name, site or held[0].site))
    return result


def _has(test: Callable[[Tensor], Tensor], tree: Any) -> bool:
    values = (_unmapped(x.handle if isinstance(x, Tensor) else x) for x in leaves(tree))
    handles = [x for x in values if isinstance(x, TensorHandle) and not is_integral(x.dtype)]
    return any(_unchecked(lambda x: _holds_somewhere(test(x)), handle) for handle in handles)


def _unmapped(value: Any) -> Any:
    return _unmapped(value.inner) if isinstance(value, BatchedHandle) else value


def _current() -> _Watch | None:
    check = getattr(checker.get(), "check", None)
    return check if isinstance(check, _Watch) else None


def _site() -> int:
    return site_in_graph.get() or call_sites.call_site(0)


def _computes(op: OpDef, attrs: Attrs) -> bool:
    if isinstance(op, StatefulOp):
        return op.updates and op.name not in (variables.ASSIGN.name, variables.DELETE.name)
    if op is gathers.SCATTER:
        return bool(attrs["accumulate"])
    is_move = op in _MOVES or op.aliases is True
    return not is_move and not op.effects & (Effects.RANDOM | Effects.FILE)


def _unchecked(look: Callable[..., _Result], handle: Any, *details: Any) -> _Result:
    """Calls `look` out of sight of tapes, scopes and this module."""
    token = checker.set(None)
    try:
        with running_on(handle.device, None):
            return look(Tensor(handle), *details)
    finally:
        checker.reset(token)


def _read(cell: Tensor) -> TensorHandle:
    return apply(variables.READ, cell).handle


def _holds_somewhere(mask: Any) -> bool:
    if not isinstance(mask, Tensor):
        return bool(mask)
    found = mask.any()
    shares = found.device._split(found)
    return bool(found) if shares[0] is found else any(map(_holds_somewhere, shares))


def _faults(result: Tensor, op: OpDef, operands: Sequence[Operand], attrs: Attrs) -> list[str]:
    given = [Tensor(x) if isinstance(x, TensorHandle) else x for x in operands]
    if is_integral(result.dtype):
        masks = _of_integers(result, op, given)
    elif not _holds_somewhere(~isfinite(result).all()):
        return []
    else:
        masks = _of_floats(result, op, [*given, *filter(_is_float, attrs.values())])
    return [kind for kind, mask in masks if _holds_somewhere(mask)]


def _of_integers(result: Tensor, op: OpDef, given: list[Any]) -> Iterator[tuple[str, Any]]:
    if op.name in _QUOTIENTS:
        yield "divide", given[1] == 0
    elif op.name == "astype" and result.dtype.kind != "b" and not is_integral(given[0].dtype):
        yield "invalid", ~isfinite(given[0])


def _of_floats(result: Tensor, op: OpDef, given: list[Any]) -> Iterator[tuple[str, Any]]:
    """An op that mixes elements is at fault only if none of them was."""

    def each(of_tensor: Callable[[Tensor], Tensor], of_number: Callable[[Any], bool]) -> Any:
        tests = [of_tensor(x) if isinstance(x, Tensor) else of_number(x) for x in given]
        if not isinstance(op, ElementwiseOp):
            tests = [x.all() if isinstance(x, Tensor) else x for x in tests]
        return functools.reduce(operator.and_, tests, True)

    infinite = isinf(result) & each(isfinite, cmath.isfinite)
    is_exact = op.name in _POLES
    if op.name in _POLES_AT_ZERO:
        is_exact = given[_POLES_AT_ZERO[op.name]] == 0
    yield "divide", infinite & is_exact
    yield "over", infinite & (is_exact ^ True)
    yield "invalid", isnan(result) & each(lambda x: x == x, lambda x: x == x)


def _is_float(value: object) -> bool:
    return isinstance(value, float | complex)


def _mode(kind: str) -> object:
    return dict(np.geterr())[kind]


def _report(fault: _Fault) -> None:
    mode, words = _mode(fault.kind), KINDS[fault.kind]
    text = f"{words} encountered in {fault.name}"
    line = call_sites.describe(fault.site)
    # A warning is shown at the running line anyway.
    if line and (mode != "warn" or line != call_sites.describe(call_sites.call_site(0))):
        text += f", called at {line}"
    handler: Any = np.geterrcall()
    match mode:
        case "raise":
            raise FloatingPointError(text)
        case "warn":
            warnings.warn(text, RuntimeWarning, stacklevel=call_sites.stack_level())
        case "call":
            handler(words, _FLAGS[fault.kind])
        case _:
            (handler if mode == "log" else sys.stderr).write(f"Warning: {text}\n")
