"""Axis rules: what an op's axes mean, told by labels as `einsum` tells it.

Axes with one label run together. Cut them all at the same places, and the op can be run on each
part by itself, taking whole any operand that lacks the label. The parts' results are then joined
along the label, or, where the results lack it, merged by the rule's `Combine`. An attribute named
`shape` is always the result's shape, so each part is given its own.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

from farhand_core.specs import TensorSpec

Specs: TypeAlias = Sequence[TensorSpec]

Term: TypeAlias = Sequence[Hashable]
"""A label for each axis of one tensor."""

WHOLE = None
"""In place of a label, an axis that can't be cut."""


class Combine(NamedTuple):
    """How the results of two parts become one, where the label that was cut vanishes.

    Attributes:
        merge: `merge(xp, first, second, share)`, where `share` is the first part's fraction of the
            two. `xp` may be NumPy, CuPy or `farhand`.
    """

    merge: Callable[[Any, Any, Any, float], Any]


SUM = Combine(lambda xp, a, b, share: a + b)
PROD = Combine(lambda xp, a, b, share: a * b)
ANY = Combine(lambda xp, a, b, share: a | b)
ALL = Combine(lambda xp, a, b, share: a & b)
MAX = Combine(lambda xp, a, b, share: xp.maximum(a, b))
MIN = Combine(lambda xp, a, b, share: xp.minimum(a, b))
MEAN = Combine(lambda xp, a, b, share: a * share + b * (1 - share))


class Labels(NamedTuple):
    """What an axis rule gives: a term for each operand, and for each result."""

    operands: Sequence[Term]
    results: Sequence[Term]
    combine: Combine | None = None

    def settled(self, operands: Specs, results: Specs) -> Labels:
        """Returns these labels, with `WHOLE` for each axis that turns out not to be cut.

        That is an axis of size 1 which broadcasts, and every axis of a label that comes twice in
        one term, or vanishes with nothing to combine it. Operands left without a term are whole.
        """
        unlabelled = [(WHOLE,) * x.ndim for x in operands[len(self.operands) :]]
        terms = [tuple(term) for term in (*self.operands, *unlabelled, *self.results)]
        tensors = [
            list(zip(term, x.shape, strict=True))
            for term, x in zip(terms, (*operands, *results), strict=True)
        ]
        longer = {label for axes in tensors for label, size in axes if size != 1}
        whole = {label for term in terms for label in term if term.count(label) > 1}
        if self.combine is None:
            whole |= set().union(*self.operands).difference(*self.results)

        def settle(label: Hashable, size: int) -> Hashable:
            return WHOLE if label in whole or (size == 1 and label in longer) else label

        terms = [tuple(settle(*axis) for axis in axes) for axes in tensors]
        return Labels(terms[: len(operands)], terms[len(operands) :], self.combine)


AxisRule: TypeAlias = Callable[..., Labels]
"""`rule(operands, results, **attrs)` labels the specs of a call that the shape rule has taken."""


class Unlabelled(NamedTuple):
    """In place of an axis rule, why labels can't describe the op."""

    reason: str


def from_the_end(ndim: int) -> range:
    """Returns labels for axes that broadcast: each one's position, counted from the end."""
    return range(-ndim, 0)


def aligned(operands: Specs, results: Specs, whole: Iterable[int] = ()) -> Labels:
    """Labels tensors that broadcast together. `whole` has the axes of the result that are mixed."""
    ndim = results[0].ndim
    mixed = {axis % ndim - ndim for axis in whole}

    def term(x: TensorSpec) -> Term:
        return [WHOLE if axis in mixed else axis for axis in from_the_end(x.ndim)]

    return Labels(list(map(term, operands)), list(map(term, results)))


def pointwise(operands: Specs, results: Specs, /, **attrs: Any) -> Labels:
    """The rule of an op that maps elements to elements, with broadcasting."""
    return aligned(operands, results)


def along(name: str) -> AxisRule:
    """Returns the rule of an op that mixes elements only along the axes in the attribute `name`."""

    def rule(operands: Specs, results: Specs, /, **attrs: Any) -> Labels:
        return aligned(operands, results, _listed(attrs[name], results[0].ndim))

    return rule


def reduced(x: TensorSpec, result: TensorSpec, axes: Any, combine: Combine | None) -> Labels:
    """Labels a reduction of `x` over `axes`, which `result` has dropped or keeps with size 1."""
    gone = {axis % x.ndim for axis in _listed(axes, x.ndim)}
    kept = [WHOLE if axis in gone else axis for axis in range(x.ndim)]
    if result.ndim < x.ndim:
        kept = [label for label in kept if label is not WHOLE]
    return Labels([range(x.ndim)], [kept], combine)


def subscripts(equation: str, combine: Combine | None = None) -> AxisRule:
    """Returns the rule that `equation` spells, as in `einsum`, with `_` for an axis kept whole."""
    left, right = (side.split(",") for side in equation.split("->"))

    def term(letters: str, x: TensorSpec) -> Term:
        named = [WHOLE if letter == "_" else letter for letter in letters.removeprefix("...")]
        return [*from_the_end(x.ndim - len(named)), *named]

    def rule(operands: Specs, results: Specs, /, **attrs: Any) -> Labels:
        return Labels(list(map(term, left, operands)), list(map(term, right, results)), combine)

    return rule


def _listed(axes: int | Iterable[int] | None, ndim: int) -> Iterable[int]:
    return range(ndim) if axes is None else axes if isinstance(axes, Iterable) else [axes]
