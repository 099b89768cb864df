"""`vmap`, and the derivatives that are made of it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from farhand._array.creation import eye, zeros_like
from farhand._array.manipulation import moveaxis, reshape
from farhand._autodiff.functional import positions_of, vjp
from farhand._autodiff.rules import DIFFERENTIABLE
from farhand._autodiff.values import as_tensor
from farhand._base.conversion import to_int
from farhand._base.trees import leaves, map_leaves, parts_like, with_leaves
from farhand._runtime.examples import Batch, BatchedHandle
from farhand._tensor.tensor import Tensor
from farhand._transforms.batching import Batcher
from farhand._transforms.rules import stacked
from farhand_core.errors import InvalidArgumentError, InvalidTypeError
from farhand_core.numpy_errors import AxisError


def vmap(f: Callable[..., Any], in_axes: Any = 0, out_axes: Any = 0) -> Callable[..., Any]:
    """Returns a function that applies `f` to each slice of its arguments, and stacks the results.

    >>> vmap(lambda row: row @ row)(farhand.eye(2) * 3).tolist()
    [9.0, 9.0]

    `f` runs once, and each of its ops works on all the examples together.

    Args:
        in_axes: The axis to map over, or `None` for an argument that all examples share. A tuple
            has an entry for each positional argument, and an entry may be a nest like its argument.
            Keyword arguments are shared.
        out_axes: Where the examples go in each result, likewise. `None` is for a shared result.
    """
    if not callable(f):
        raise InvalidTypeError(f"vmap: needs something to call, not a {type(f).__name__}")

    @functools.wraps(f)
    def mapped(*args: Any, **kwargs: Any) -> Any:
        return _mapped(functools.partial(f, **kwargs), args, in_axes, out_axes)

    return mapped


def _mapped(f: Callable[..., Any], args: Any, in_axes: Any, out_axes: Any) -> Any:
    given = leaves(args)
    wholes = {
        place: _moved("in_axes", as_tensor(given[place]), axis, 0)
        for place, axis in enumerate(_axes("in_axes", in_axes, args))
        if axis is not None and given[place] is not None
    }
    sizes = {len(x) for x in wholes.values()}
    if len(sizes) != 1:
        raise InvalidArgumentError(
            f"vmap: the mapped axes must have one size, but have {sorted(sizes)}"
            if sizes
            else "vmap: in_axes maps none of the positional arguments"
        )
    batch = Batch(sizes.pop())
    for place, whole in wholes.items():
        given[place] = Tensor(BatchedHandle(batch, whole.handle))
    with Batcher(batch):
        result = f(*with_leaves(args, given))
        found, axes = leaves(result), _axes("out_axes", out_axes, result)
        handles = [
            as_tensor(y).handle
            if isinstance(y, Tensor) or not (y is None or axis is None)
            else None
            for y, axis in zip(found, axes, strict=True)
        ]
    for place, (handle, axis) in enumerate(zip(handles, axes, strict=True)):
        if handle is None:
            continue
        if axis is not None:
            whole = _moved("out_axes", stacked(batch, handle), 0, axis)
            found[place] = Tensor(whole.handle)
        elif batch.owns(handle):
            raise InvalidArgumentError("vmap: out_axes has None for a result that is not shared")
    return with_leaves(result, found)


def _axes(role: str, axes: Any, tree: Any) -> list[int | None]:
    """Returns an axis for each leaf of `tree`. One entry of `axes` may stand for a whole branch."""
    pairs = zip(leaves(axes), parts_like(f"vmap: {role}", axes, tree), strict=True)
    return [
        None if axis is None else to_int(axis, f"an entry of {role}")
        for axis, branch in pairs
        for _ in leaves(branch)
    ]


def _moved(role: str, x: Tensor, source: int, target: int) -> Tensor:
    if not -x.ndim <= (axis := source or target) < x.ndim:
        raise AxisError(f"vmap: {role} has the axis {axis} for a tensor of shape {x.shape}")
    return moveaxis(x, source, target) if axis else x


def jacobian(f: Callable[..., Any], argnums: int | Sequence[int] = 0) -> Callable[..., Any]:
    """Returns a function that gives the derivatives of each element of `f`'s real results.

    For a result `y` and an argument `x`, they have the shape `y.shape + x.shape`. With nests, each
    leaf of the result becomes a nest like the argument. `argnums` is as in `grad`.
    """

    @functools.wraps(f)
    def jacobian_of_f(*args: Any, **kwargs: Any) -> Any:
        positions = positions_of("jacobian", argnums, len(args))
        form: list[Any] = []

        def flat_results(*primals: Any) -> list[Any]:
            arguments = list(args)
            for position, primal in zip(positions, primals, strict=True):
                arguments[position] = primal
            form.append(f(*arguments, **kwargs))
            return leaves(form[0])

        results, pullback = vjp(flat_results, *(args[position] for position in positions))
        blocks = [_derivatives(pullback, results, place) for place in range(len(results))]
        return with_leaves(form[0], [x[0] if isinstance(argnums, int) else x for x in blocks])

    return jacobian_of_f


def _derivatives(pullback: Callable[..., Any], results: list[Tensor], place: int) -> Any:
    """Runs one backward pass for all the elements of one result together."""
    y = results[place]
    if y.dtype not in DIFFERENTIABLE or y.dtype.kind == "c":
        raise InvalidTypeError(f"jacobian: the function must return real floats, not {y.dtype}")

    def row(seed: Tensor) -> Any:
        return pullback([seed if i == place else zeros_like(x) for i, x in enumerate(results)])

    basis = reshape(eye(y.size, dtype=y.dtype, device=y.device), (y.size, *y.shape))
    return map_leaves(lambda x: reshape(x, y.shape + x.shape[1:]), vmap(row)(basis))


def hessian(f: Callable[..., Any], argnums: int | Sequence[int] = 0) -> Callable[..., Any]:
    """Returns a function that gives the second derivatives of `f`: the Jacobian of its Jacobian."""
    return jacobian(jacobian(f, argnums), argnums)
