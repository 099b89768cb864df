"""`einsum` and `tensordot`: sums of products over labelled axes."""

from __future__ import annotations

import collections
import functools
import math
import string
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from farhand_core.errors import InvalidArgumentError, InvalidTypeError, LimitExceededError
from farhand_core.ops.base.calculus import conj, reshaped
from farhand_core.ops.base.labels import SUM, WHOLE, Labels, Specs
from farhand_core.ops.base.operands import common_dtype, differ
from farhand_core.ops.base.promotion import accumulator, axes_of, listed, require_count
from farhand_core.ops.base.registry import Namespace, Pullback, Specialized, define
from farhand_core.ops.base.scratch import casts
from farhand_core.ops.chain import define_twin
from farhand_core.ops.products import IN_PARTS, in_dtype, multilinear
from farhand_core.specs import TensorSpec

_DIRECT_PRODUCTS = 1 << 14
"""Up to this many multiplications, one plain loop beats a sequence of matrix products."""


class Equation(NamedTuple):
    """Subscripts with nothing left implicit: one letter for each axis, and one size to a letter."""

    inputs: tuple[str, ...]
    output: str
    sizes: dict[str, int]


def _spare_letters(used: Iterable[str]) -> Iterator[str]:
    yield from sorted(set(string.ascii_letters) - set(used))
    raise LimitExceededError(f"needs more than {len(string.ascii_letters)} distinct axes")


def _check_term(term: str) -> str:
    """Returns one operand's subscripts, or the result's, with a dot for the ellipsis."""
    letters = term.replace("...", "", 1)
    if not set(letters) <= set(string.ascii_letters):
        raise InvalidArgumentError(f"subscripts are letters and at most one '...', unlike {term!r}")
    return term.replace("...", ".")


@functools.lru_cache(maxsize=1024)
def _parse(subscripts: str, shapes: tuple[tuple[int, ...], ...]) -> Equation:
    left, arrow, right = subscripts.replace(" ", "").partition("->")
    terms = [_check_term(term) for term in left.split(",")]
    require_count(len(terms), len(shapes))

    unnamed = []
    for term, shape in zip(terms, shapes, strict=True):
        unnamed.append(len(shape) - len(term.replace(".", "")))
        if unnamed[-1] < 0 or (unnamed[-1] > 0 and "." not in term):
            raise InvalidArgumentError(
                f"{term.replace('.', '...')!r} doesn't fit the shape {shape}"
            )
    spare = _spare_letters(subscripts)
    ellipsis = "".join([next(spare) for _ in range(max(unnamed))])
    inputs = [
        term.replace(".", ellipsis[len(ellipsis) - count :])
        for term, count in zip(terms, unnamed, strict=True)
    ]

    counts = collections.Counter("".join(terms).replace(".", ""))
    output = _check_term(right) if arrow else "." + "".join(sorted(_singles(counts)))
    if ellipsis and "." not in output:
        raise InvalidArgumentError(f"the result of {subscripts!r} needs a '...' too")
    for letter in output.replace(".", ""):
        if letter not in counts or output.count(letter) > 1:
            raise InvalidArgumentError(
                f"{letter!r} must come once in the result of {subscripts!r}, and in an operand"
            )
    sizes = _sizes(subscripts, inputs, shapes)
    inputs = [_unshared(*pair, sizes, spare) for pair in zip(inputs, shapes, strict=True)]
    return Equation(tuple(inputs), output.replace(".", ellipsis), sizes)


def _singles(counts: collections.Counter[str]) -> list[str]:
    return [letter for letter, count in counts.items() if count == 1]


def _sizes(subscripts: str, inputs: list[str], shapes: Sequence[tuple[int, ...]]) -> dict[str, int]:
    sizes: dict[str, int] = {}
    for term, shape in zip(inputs, shapes, strict=True):
        for letter, size in zip(term, shape, strict=True):
            if letter not in sizes or (sizes[letter] in (1, None) and size != 1):
                sizes[letter] = size
            if (size != 1 and differ(size, sizes[letter])) or differ(
                size, shape[term.index(letter)]
            ):
                axes = f"the axes {letter!r}" if letter in subscripts else "the axes under '...'"
                raise InvalidArgumentError(f"{axes} of {subscripts!r} differ in {listed(shapes)}")
    return sizes


def _unshared(
    term: str, shape: tuple[int, ...], sizes: dict[str, int], spare: Iterator[str]
) -> str:
    """Gives each axis that broadcasts a letter of its own. A sum over one element is harmless."""
    letters = [
        next(spare) if size == 1 != sizes[letter] else letter
        for letter, size in zip(term, shape, strict=True)
    ]
    sizes.update(dict.fromkeys(set(letters) - set(term), 1))
    return "".join(letters)


def _equation(subscripts: str, operands: Sequence[Any]) -> Equation:
    if not isinstance(subscripts, str):
        raise InvalidTypeError(f"subscripts are a string, not {subscripts!r}")
    return _parse(subscripts, tuple(getattr(x, "shape", ()) for x in operands))


def read_equation(subscripts: str, operands: Sequence[TensorSpec]) -> Equation:
    """Returns what `einsum` makes of its subscripts, or raises as it would."""
    EINSUM.result_specs(operands, {"subscripts": subscripts})
    return _equation(subscripts, operands)


def _einsum_infer(*operands: TensorSpec, subscripts: str) -> TensorSpec:
    _, output, sizes = _equation(subscripts, operands)
    return TensorSpec([sizes[letter] for letter in output], common_dtype(*operands))


def _einsum_axes(operands: Specs, results: Specs, *, subscripts: str) -> Labels:
    inputs, output, sizes = _equation(subscripts, operands)
    # An axis that broadcasts has a letter of its own, but is not there to be cut.
    terms = [[x if x in output or sizes[x] != 1 else WHOLE for x in term] for term in inputs]
    return Labels(terms, [output], SUM)


def _is_direct(inputs: Sequence[str], output: str, sizes: dict[str, Any]) -> bool:
    """Tells whether one plain loop is best, as it is for alike operands, but for one long sum."""
    is_aligned = len(inputs) == 1 or (len(set(inputs)) == 1 and bool(output))
    return is_aligned or math.prod(size or 0 for size in sizes.values()) <= _DIRECT_PRODUCTS


def _einsum(xp: Namespace, *operands: TensorSpec, subscripts: str) -> Callable[..., Any]:
    inputs, output, sizes = _equation(subscripts, operands)
    explicit = f"{','.join(inputs)}->{output}"
    path: Any = False
    if not _is_direct(inputs, output, sizes):
        stand_ins = [np.broadcast_to(0.0, x.shape) for x in operands]
        path = np.einsum_path(explicit, *stand_ins, optimize="greedy")[0]

    def product(*arrays: Any) -> Any:
        result = xp.einsum(explicit, *arrays, optimize=path)
        # With one operand and nothing to sum, that was a view.
        return result.copy() if len(inputs) == 1 and set(inputs[0]) == set(output) else result

    return in_dtype(xp, product, operands)


def _einsum_scratch(operands: Specs, results: Specs, *, subscripts: str) -> int:
    """Operands may be copied to be matrices, and a path keeps to results no larger than those."""
    if _is_direct(*_equation(subscripts, operands)):
        return casts(operands, results)
    sizes = [x.size for x in (*operands, *results)]
    copied = sum(sizes) if len(operands) == 2 else 4 * max(sizes)
    return casts(operands, results) + copied * accumulator(results[0].dtype).itemsize


def _gradient(xp: Namespace, g: Any, position: int, operands: Sequence[Any], eq: Equation) -> Any:
    """Contracts `g` with all the other operands, which leaves the axes of this one."""
    terms, factors = [eq.output], [g]
    for index, (term, x) in enumerate(zip(eq.inputs, operands, strict=True)):
        if index != position:
            terms.append(term)
            factors.append(conj(xp, x))
    # A repeated letter read a diagonal, so an identity matrix writes one.
    spare = _spare_letters(eq.sizes)
    wanted = ""
    for letter in eq.inputs[position]:
        wanted += next(spare) if letter in wanted else letter
        if wanted[-1] != letter:
            terms.append(letter + wanted[-1])
            factors.append(xp.eye(eq.sizes[letter], dtype=g.dtype, device=g.device))
    # The gradient is constant along an axis that was summed on its own.
    shape = operands[position].shape
    present = "".join(letter for letter in wanted if letter in "".join(terms))
    gradient = xp.apply_op("chain_einsum", *factors, subscripts=f"{','.join(terms)}->{present}")
    if present == wanted:
        return gradient
    kept = tuple(
        size if letter in present else 1 for letter, size in zip(wanted, shape, strict=True)
    )
    return xp.broadcast_to(reshaped(xp, gradient, kept), shape)


def _einsum_vjp(position: int, count: int) -> Pullback:
    def rule(xp: Namespace, g: Any, out: Any, *operands: Any, subscripts: str) -> Any:
        return _gradient(xp, g, position, operands, _equation(subscripts, operands))

    return Pullback(rule, tuple(index for index in range(count) if index != position))


EINSUM = define(
    name="einsum",
    infer=_einsum_infer,
    axes=_einsum_axes,
    kernel=Specialized(_einsum),
    scratch=_einsum_scratch,
    cut=IN_PARTS,
    vjp=_einsum_vjp,
    jvp=multilinear("chain_einsum"),
)
define_twin(EINSUM)


def _tensordot_infer(
    a: TensorSpec, b: TensorSpec, *, left: tuple[int, ...], right: tuple[int, ...]
) -> TensorSpec:
    in_a, in_b = axes_of(a.shape, tuple(left)), axes_of(b.shape, tuple(right))
    pairs = [(a.shape[i], b.shape[j]) for i, j in zip(in_a, in_b, strict=False)]
    if len(in_a) != len(in_b) or any(differ(*pair) for pair in pairs):
        raise InvalidArgumentError(f"the axes {left} of {a.shape} and {right} of {b.shape} differ")
    rest_of_a = [size for axis, size in enumerate(a.shape) if axis not in in_a]
    rest_of_b = [size for axis, size in enumerate(b.shape) if axis not in in_b]
    return TensorSpec(rest_of_a + rest_of_b, common_dtype(a, b))


def _tensordot_terms(*operands: Any, left: Sequence[int], right: Sequence[int]) -> tuple[str, ...]:
    """Returns the subscripts of both operands and of the result, as `einsum` would take them."""
    spare = _spare_letters("")
    first, second = ([next(spare) for _ in getattr(x, "shape", ())] for x in operands)
    for in_first, in_second in zip(left, right, strict=True):
        second[in_second] = first[in_first]
    return "".join(first), "".join(second), "".join(_singles(collections.Counter(first + second)))


def _tensordot_axes(operands: Specs, results: Specs, **attrs: Any) -> Labels:
    first, second, output = _tensordot_terms(*operands, **attrs)
    return Labels([first, second], [output], SUM)


def _tensordot(
    xp: Namespace, a: TensorSpec, b: TensorSpec, *, left: tuple[int, ...], right: tuple[int, ...]
) -> Callable[..., Any]:
    return in_dtype(xp, lambda a, b: xp.tensordot(a, b, (left, right)), (a, b))


def _tensordot_scratch(operands: Specs, results: Specs, **attrs: Any) -> int:
    copied = sum(x.size for x in operands if x.ndim > 2 or len(attrs["left"]) != 1)
    return casts(operands, results) + copied * accumulator(results[0].dtype).itemsize


def _tensordot_vjp(position: int, count: int) -> Pullback:
    def rule(
        xp: Namespace, g: Any, out: Any, *operands: Any, left: Sequence[int], right: Sequence[int]
    ) -> Any:
        subscripts = "{},{}->{}".format(*_tensordot_terms(*operands, left=left, right=right))
        return _gradient(xp, g, position, operands, _equation(subscripts, operands))

    return Pullback(rule, (1 - position,))


TENSORDOT = define(
    name="tensordot",
    infer=_tensordot_infer,
    axes=_tensordot_axes,
    kernel=Specialized(_tensordot),
    scratch=_tensordot_scratch,
    cut=IN_PARTS,
    vjp=_tensordot_vjp,
    jvp=multilinear("chain_tensordot"),
)
define_twin(TENSORDOT)
