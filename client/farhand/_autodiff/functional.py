"""Derivatives of functions, over nested lists, tuples, dicts and dataclasses."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

from farhand._autodiff.forward import ForwardAccumulator
from farhand._autodiff.rules import DIFFERENTIABLE
from farhand._autodiff.tape import GradientTape
from farhand._autodiff.values import as_tensor, renamed
from farhand._base.call_sites import stack_level
from farhand._base.trees import leaves, map_leaves
from farhand._tensor.tensor import Tensor
from farhand._tensor.variable import Variable
from farhand_core.errors import InvalidArgumentError, InvalidTypeError


def grad(
    f: Callable[..., Any], argnums: int | Sequence[int] = 0, *, has_aux: bool = False
) -> Callable[..., Any]:
    """Returns a function that computes the gradient of `f`, which must give a real scalar.

    >>> float(grad(lambda x: x * x)(3.0))
    6.0

    Args:
        f: Its arguments may be tensors, variables, arrays, floats or nests of those.
        argnums: The position of the argument to differentiate for. Several give a tuple.
        has_aux: Whether `f` returns `(scalar, anything)`. The result is `(gradient, anything)`.
    """
    both = value_and_grad(f, argnums, has_aux=has_aux)

    @functools.wraps(f)
    def gradient_of_f(*args: Any, **kwargs: Any) -> Any:
        value, gradient = both(*args, **kwargs)
        return (gradient, value[1]) if has_aux else gradient

    return gradient_of_f


def value_and_grad(
    f: Callable[..., Any], argnums: int | Sequence[int] = 0, *, has_aux: bool = False
) -> Callable[..., tuple[Any, Any]]:
    """Like `grad`, but the function returns `(f's result, gradient)`."""

    @functools.wraps(f)
    def value_and_gradient_of_f(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
        positions = positions_of("grad", argnums, len(args))
        primals = {position: _primals("grad", args[position]) for position in positions}
        arguments = [primals.get(position, x) for position, x in enumerate(args)]
        sources = tuple(map(primals.__getitem__, positions))
        with GradientTape(watch_accessed_variables=False) as tape:
            sources = _snapshot(sources)
            tape.watch(sources)
            result = f(*arguments, **kwargs)
            value = _scalar(_without_aux(result) if has_aux else result)
        gradients = tape.gradient(value, sources, unconnected_gradients="zero")
        return (
            (value, result[1]) if has_aux else value,
            gradients[0] if isinstance(argnums, int) else gradients,
        )

    return value_and_gradient_of_f


def vjp(f: Callable[..., Any], *primals: Any) -> tuple[Any, Callable[[Any], tuple[Any, ...]]]:
    """Returns `f(*primals)` and its pullback, which can be called any number of times.

    The pullback takes gradients in the form of the result, and returns one for each primal.
    """
    arguments = _primals("vjp", primals)
    sources = _snapshot(arguments)
    with GradientTape(persistent=True, watch_accessed_variables=False) as tape:
        tape.watch(sources)
        result = _outputs(f(*arguments))
    targets = _snapshot(result)

    def pullback(output_gradients: Any) -> tuple[Any, ...]:
        return tuple(
            tape.gradient(targets, sources, output_gradients, unconnected_gradients="zero")
        )

    return result, pullback


def jvp(f: Callable[..., Any], primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, Any]:
    """Returns `f(*primals)` and its derivative in the direction of `tangents`."""
    if not isinstance(primals, list | tuple) or not isinstance(tangents, list | tuple):
        raise InvalidTypeError(
            "jvp: primals and tangents are tuples with an entry for each argument, "
            "as in jvp(f, (x,), (dx,))"
        )
    arguments = _primals("jvp", primals)
    with ForwardAccumulator(arguments, tangents) as accumulator:
        result = _outputs(f(*arguments))
    return result, accumulator.jvp(result, unconnected_gradients="zero")


def positions_of(caller: str, argnums: int | Sequence[int], count: int) -> list[int]:
    """Returns `argnums`, counted from the first of `count` arguments."""
    positions = [argnums] if isinstance(argnums, int) else argnums
    if not all(-count <= position < count for position in positions):
        raise InvalidArgumentError(
            f"{caller}: argnums is {argnums}, but the call has {count} positional arguments"
        )
    return [position % count for position in positions]


def _primals(caller: str, tree: Any) -> Any:
    """Gives each leaf a handle of its own, apart from any other way that `f` has to its value."""

    def primal(leaf: Any) -> Tensor:
        tensor = as_tensor(leaf)
        if tensor.dtype not in DIFFERENTIABLE:
            raise InvalidTypeError(
                f"{caller}: only float and complex arguments have derivatives, not {tensor.dtype}"
            )
        return tensor if isinstance(tensor, Variable) else renamed(tensor)

    return map_leaves(primal, tree)


def _snapshot(tree: Any) -> Any:
    """Returns a nest that stays as it is, whatever is done to `tree` and its tensors."""
    return map_leaves(lambda x: x if isinstance(x, Variable) else x._alike(Tensor(x.handle)), tree)


def _outputs(result: Any) -> Any:
    """Returns what a function gave, with a tensor for each leaf."""
    outputs = map_leaves(lambda x: x.read() if isinstance(x, Variable) else as_tensor(x), result)
    found = leaves(result)
    if found and not any(isinstance(leaf, Tensor) for leaf in found):
        warnings.warn(
            f"the function returned a {type(found[0]).__name__} and no tensor, so its derivative "
            "is zero. Nothing flows through x.item() or x.numpy(); a constant that is "
            "meant can be returned as farhand.asarray(constant)",
            stacklevel=stack_level(),
        )
    return outputs


def _without_aux(result: Any) -> Any:
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise InvalidTypeError("grad: with has_aux, the function must return a pair")
    return result[0]


def _scalar(result: Any) -> Tensor:
    if result is None or isinstance(result, tuple | list | dict):
        raise InvalidTypeError(
            f"grad: the function must return a real scalar, not a {type(result).__name__}; "
            "use has_aux=True to return more beside it"
        )
    value: Tensor = _outputs(result)
    if value.shape != () or value.dtype not in DIFFERENTIABLE or value.dtype.kind == "c":
        raise InvalidTypeError(
            f"grad: the function must return a real scalar, not {value.dtype} of shape "
            f"{value.shape}; vjp and GradientTape.jacobian take other results"
        )
    return value
