"""Running a large op in parts, which its axis rule says how to cut.

One mechanism thus gives a plain NumPy kernel all the threads, keeps its temporaries and casts as
small as a part, and has it work in the cache.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from farhand_core.dtypes import Array, float32, is_half
from farhand_core.memory import recycling
from farhand_core.ops.base import blas, threads
from farhand_core.ops.base.copying import cast, fastest_axis
from farhand_core.ops.base.labels import WHOLE, Labels, Specs, Term
from farhand_core.ops.base.operands import on_axis, resized
from farhand_core.ops.base.registry import Attrs, OpDef, bind
from farhand_core.ops.base.scratch import ALLOWANCE
from farhand_core.specs import TensorSpec

_MIN_PART = 1 << 18
"""Elements in a part that is cut for the sake of threads. To save memory, a quarter of that."""

_MIN_BLAS_PART = 1 << 21
"""The same for a product, once each thread has a part."""

_ENOUGH_PARTS = 32

_PART_BYTES = 1 << 20
"""What a part's temporaries and results should fit in, so that they stay in the cache."""

_MAX_SKINNY = 1024
"""BLAS shares out well a matrix whose sides are both longer than this."""

_Kernel = Callable[..., Any]


def best_kernel(
    op: OpDef, operands: Specs, results: Specs, attrs: Attrs, whole: _Kernel
) -> tuple[_Kernel, int]:
    """Returns the best way to run `op` on the host, and the bytes of its temporaries.

    `whole` is the kernel as it is bound to these operands.
    """
    scratch = scratch_of(op, operands, results, attrs)
    tensors = (*operands, *results)
    if not all(x.known for x in tensors):
        return whole, scratch
    if op.cut and op.cut.fills and results[0].nbytes >= recycling.LEAST_BYTES:
        whole = _into_recycled(whole, operands, results[0])
    if sum(x.size for x in tensors) < 2 * _MIN_PART:
        return whole, scratch
    lead = max(range(len(operands)), key=lambda position: operands[position].size)
    is_broad = operands[lead].ndim == 2 and min(operands[lead].shape) > _MAX_SKINNY
    if op.cut and op.cut.blas and is_broad and not scratch:
        return whole, 0
    labels = op.axis_labels(operands, attrs)
    assert labels
    options = [
        _Parts(op, operands, results, attrs, labels, label)
        for label in dict.fromkeys(x for term in (*labels.operands, *labels.results) for x in term)
        if label is not WHOLE
    ]
    # Specs don't tell the layout, so there is a choice for each that the largest operand can have.
    choices = []
    for fastest in labels.operands[lead] or [WHOLE]:
        cuts = [cut for parts in options if (cut := parts.cut(fastest, scratch))]
        choices.append(max(cuts, key=lambda cut: cut.merit, default=None))
    kernels = [choice.run if choice else whole for choice in choices]
    scratch = max(choice.scratch if choice else scratch for choice in choices)
    if len(kernels) == 1:
        return kernels[0], scratch
    return lambda *arrays: kernels[fastest_axis(arrays[lead])](*arrays), scratch


def _into_recycled(kernel: _Kernel, operands: Specs, result: TensorSpec) -> _Kernel:
    if is_half(result.dtype) or any(x.dtype != result.dtype for x in operands):
        return kernel  # which casts, and so makes its own result
    return lambda *arrays: kernel(*arrays, out=recycling.empty(result.shape, result.dtype))


def scratch_of(op: OpDef, operands: Specs, results: Specs, attrs: Attrs) -> int:
    """Returns the bytes of the kernel's temporaries, if they are enough to be counted."""
    scratch = op.scratch(operands, results, **attrs) if op.scratch else 0
    return scratch if scratch > ALLOWANCE else 0


class _Parts:
    """An op's call, seen along one label."""

    def __init__(
        self,
        op: OpDef,
        operands: Specs,
        results: Specs,
        attrs: Attrs,
        labels: Labels,
        label: Hashable,
    ) -> None:
        self.op, self.results, self.combine = op, results, labels.combine
        self._operands, self._attrs, self._label = operands, attrs, label
        self.in_operands = [_position(label, term) for term in labels.operands]
        self.in_results = [_position(label, term) for term in labels.results]
        self._innermost = [term[-1] for term in labels.results if term]
        self.vanishes = None in self.in_results
        pairs = zip((*operands, *results), (*self.in_operands, *self.in_results), strict=True)
        self._tensors = [(x, axis) for x, axis in pairs if axis is not None]
        self.length: int = next(x.shape[axis] for x, axis in self._tensors)

    def cut(self, fastest: Hashable, scratch: int) -> _Cut | None:
        """Returns how to cut along this label, unless the whole, with its `scratch`, is better."""
        policy = self.op.cut
        assert policy
        inside = sum(x.size for x, _ in self._tensors)
        outside = 4 * sum(x.size for x in self.results) if self.vanishes else 0
        if policy.rereads:
            pairs = zip(self._operands, self.in_operands, strict=True)
            outside += sum(x.size for x, axis in pairs if axis is None)
        is_inner = self._label == fastest or self._label in self._innermost
        made = 0 if self.vanishes else sum(x.nbytes for x in self.results)
        count = min(
            max(min(inside // _MIN_PART, _ENOUGH_PARTS), (scratch + made) // _PART_BYTES),
            inside // max(_MIN_PART // 4, 1),
            self.length // (policy.run if is_inner else 1),
            inside // max(2 * outside, 1),
        )
        merit = count
        if policy.blas and not scratch:  # it works in the cache by itself, and each call costs
            count = min(count, max(inside // _MIN_BLAS_PART, 2 * -(-threads.count() // 2)))
        count -= count % 2  # or of two threads, one would do the last part while the other waits
        if count < 2:
            return None
        # With too few parts to go round, BLAS makes better use of the threads.
        is_shared = threads.count() > 1 and not (policy.blas and count < threads.count())
        # Other sums are cut even for one thread, so that they round alike with any number.
        if not (is_shared or scratch or (self.vanishes and not policy.blas)):
            return None
        cut = _Cut(self, count, is_shared, (merit, self._label != fastest, -outside))
        return cut if cut.scratch <= scratch else None

    def signature(self, length: int) -> tuple[list[TensorSpec], list[TensorSpec], Attrs]:
        """Returns the operands, results and attributes of a part. Partial sums are not halves."""

        def part(x: TensorSpec, axis: int | None) -> TensorSpec:
            shape = x.shape if axis is None else resized(x.shape, axis, length)
            widens = self.vanishes and is_half(x.dtype) and is_half(self.results[0].dtype)
            return x if x.weak else TensorSpec(shape, float32 if widens else x.dtype)

        operands = list(map(part, self._operands, self.in_operands))
        results = list(map(part, self.results, self.in_results))
        own_shape = {"shape": results[0].shape} if "shape" in self._attrs else {}
        return operands, results, {**self._attrs, **own_shape}

    def kernel(self, is_shared: bool, length: int) -> _Kernel:
        operands, results, attrs = self.signature(length)
        run = bind(self.op.kernel, np, operands, attrs)
        run = run if is_shared else blas.with_threads(run, (*operands, *results))
        if self.widened_bytes(operands):
            return lambda *pieces: run(*map(_as_spec, pieces, operands))
        return run

    def widened_bytes(self, operands: Specs) -> int:
        pairs = zip(operands, self._operands, strict=True)
        return sum(part.nbytes for part, x in pairs if part.dtype != x.dtype)


class _Cut:
    """A call that is cut into `count` parts."""

    def __init__(self, parts: _Parts, count: int, is_shared: bool, merit: tuple[int, ...]) -> None:
        self._parts, self._count, self._is_shared, self.merit = parts, count, is_shared, merit
        operands, results, attrs = parts.signature(-(-parts.length // count))
        made = sum(x.nbytes for x in results)
        each = made + parts.widened_bytes(operands)
        each += parts.op.scratch(operands, results, **attrs) if parts.op.scratch else 0
        at_once = min(threads.count(), count) if is_shared else 1
        total = each * at_once + (made * (count + 2) if parts.vanishes else 0)
        self.scratch = total if total > ALLOWANCE * at_once else 0
        self._fills = is_shared and not parts.vanishes and parts.op.cut and parts.op.cut.fills

    @functools.cached_property
    def _calls(self) -> list[_Call]:
        """Is worked out once, since Python is slow when a kernel has just emptied the cache."""
        parts = self._parts
        kernel_for = functools.cache(functools.partial(parts.kernel, self._is_shared))
        return [
            _Call(
                kernel_for(block.stop - block.start),
                [_key(axis, block) for axis in parts.in_operands],
                [_key(axis, block) for axis in parts.in_results],
                block.start / block.stop,
            )
            for block in threads.even_blocks(parts.length, self._count)
        ]

    def run(self, *operands: Any) -> Any:
        parts, calls = self._parts, self._calls
        outs = [] if parts.vanishes else [recycling.empty(x.shape, x.dtype) for x in parts.results]

        def run_part(call: _Call) -> Any:
            kernel, keys, places, _ = call
            given = [x if key is None else x[key] for x, key in zip(operands, keys, strict=True)]
            place = outs[0][places[0]] if self._fills else None
            if place is None or not place.flags.c_contiguous:
                found = kernel(*given)
            elif (found := kernel(*given, out=place)) is place:
                return None
            if parts.vanishes:
                return found
            values = found if isinstance(found, tuple | list) else [found]
            for out, key, value in zip(outs, places, values, strict=True):
                out[key] = value
            return None

        found = threads.share_out(run_part, calls) if self._is_shared else [*map(run_part, calls)]
        if parts.vanishes:
            return self._merged(found)
        return outs if len(outs) > 1 else outs[0]

    def _merged(self, found: Sequence[Array]) -> Any:
        combine, total = self._parts.combine, found[0]
        assert combine
        for partial, call in zip(found[1:], self._calls[1:], strict=True):
            total = combine.merge(np, total, partial, call.share)
        return np.asarray(total, self._parts.results[0].dtype)


class _Call(NamedTuple):
    """One part, with the keys of its operands and results, and the weight of earlier parts."""

    kernel: _Kernel
    keys: list[Any]
    places: list[Any]
    share: float


def _position(label: Hashable, term: Term) -> int | None:
    return term.index(label) if label in term else None


def _key(axis: int | None, block: slice) -> tuple[slice, ...] | None:
    return None if axis is None else on_axis(axis, block)


def _as_spec(x: Any, spec: TensorSpec) -> Any:
    return x if spec.weak else cast(np, x, spec.dtype)
