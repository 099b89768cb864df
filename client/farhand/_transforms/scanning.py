"""`scan`."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

from farhand._array.creation import asarray, zeros
from farhand._array.manipulation import stack
from farhand._autodiff.values import as_tensor
from farhand._base.trees import map_leaves, parts_like, with_present
from farhand._functions.flow import while_loop
from farhand._functions.tracer import Tracer
from farhand._runtime.tracing import current_trace
from farhand._tensor.tensor import Tensor
from farhand._training.nests import tree_leaves
from farhand_core.errors import InvalidArgumentError, InvalidTypeError
from farhand_core.specs import TensorSpec


def scan(f: Callable[[Any, Any], tuple[Any, Any]], init: Any, xs: Any) -> tuple[Any, Any]:
    """Runs `carry, y = f(carry, x)` for each row `x` of `xs`. Returns the last carry and all `y`.

    >>> total, sums = scan(lambda total, x: (total + x, total), 0, farhand.arange(4))
    >>> int(total), sums.tolist()
    (6, [0, 0, 1, 3])

    In a traced function it is one loop on the device, however long. Elsewhere it issues each step's
    ops, and waits for nothing.

    Args:
        init: The first carry, a nest in which `f` must keep each shape and dtype.
        xs: A tensor, or a nest of tensors with as many rows each. `y` may be a nest too, or `None`.
    """
    if not callable(f):
        raise InvalidTypeError(f"scan: needs a function to call, not a {type(f).__name__}")
    steps = _Steps(f, init, xs)
    carried = [_own(x) for x in tree_leaves(steps.init)]
    if isinstance(current_trace(), Tracer):
        last, ys = steps.as_loop(carried)
    elif steps.length:
        last, ys = steps.one_by_one(carried)
    else:
        last, ys = carried, steps.blank_columns(carried)
    return with_present(init, last), with_present(steps.form, ys)


class _Steps:
    """Calls the user's function on flat lists of tensors.

    Attributes:
        form: The nest that it gives at each step, once it has been called.
    """

    def __init__(self, f: Callable[..., Any], init: Any, xs: Any) -> None:
        self._f = f
        self._xs = xs
        self._columns = [Tensor(as_tensor(x).handle) for x in tree_leaves(xs)]
        lengths = {len(x) if x.ndim else None for x in self._columns}
        if len(lengths) != 1 or None in lengths:
            shapes = [x.shape for x in self._columns]
            raise InvalidArgumentError(f"scan: xs needs tensors with as many rows, not {shapes}")
        self.length = len(self._columns[0])
        self.init = init
        self.form: Any = ...

    def one_by_one(self, carried: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        rows = []
        for number in range(self.length):
            carried, row = self._step(carried, [x[number] for x in self._columns])
            rows.append(row)
        return carried, [stack(column) for column in zip(*rows, strict=True)]

    def as_loop(self, carried: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        def body(number: Tensor, carried: list[Tensor], ys: list[Tensor]) -> Any:
            carried, row = self._step(carried, [x[number] for x in self._columns])
            for column, y in zip(ys, row, strict=True):
                column[number] = y
            return number + 1, carried, ys

        ys = self.blank_columns(carried)
        _, last, ys = while_loop(lambda number, *_: number < self.length, body, (0, carried, ys))
        return last, ys

    def blank_columns(self, carried: list[Tensor]) -> list[Tensor]:
        """Traces one step for the shapes of its results, and throws that away."""
        outer = current_trace()
        assert isinstance(outer, Tracer | None)
        with contextlib.closing(Tracer("step", outer)) as tracer, tracer.active():
            carried = [
                Tensor(tracer.add_argument(x._spec, "carried", writable=True)) for x in carried
            ]
            specs = [TensorSpec(x._spec.shape[1:], x.dtype) for x in self._columns]
            _, row = self._step(carried, [Tensor(tracer.add_argument(x, "x")) for x in specs])
        device = None if outer else self._columns[0].device
        return [zeros((self.length, *y._spec.shape), dtype=y.dtype, device=device) for y in row]

    def _step(self, carried: list[Tensor], row: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        result = self._f(with_present(self.init, carried), with_present(self._xs, row))
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise InvalidTypeError("scan: the function must return a pair, (carry, y)")
        if self.form is ...:
            self.form = map_leaves(lambda y: None if y is None else True, result[1])
        given = tree_leaves(parts_like("scan: the carry must keep its form", self.init, result[0]))
        after = list(map(_own, given))
        if (specs := [x._spec for x in after]) != (before := [x._spec for x in carried]):
            raise InvalidArgumentError(
                f"scan: the carry must keep its shapes and dtypes, but {before} became {specs}"
            )
        ys = tree_leaves(parts_like("scan: each y must have one form", self.form, result[1]))
        return after, list(map(_own, ys))


def _own(value: Any) -> Tensor:
    """Returns a tensor that no later write to `value` reaches."""
    return Tensor((value if isinstance(value, Tensor) else asarray(value)).handle)
