"""Ops that slide a window along a split axis. Each tile borrows the edges of its neighbours."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from typing import Any, NamedTuple

from farhand._sharding.algorithms.slabs import in_turn, is_slight, slabs, summed
from farhand._sharding.builder import Builder, Piece, Sharded
from farhand._sharding.layouts import Box, shape_of, volume, whole, with_span, within
from farhand._sharding.movement import Want, cut, joined
from farhand._sharding.planning import algorithm
from farhand_core.ops import convolutions, pooling, sliding
from farhand_core.ops.base.promotion import accumulator
from farhand_core.ops.base.registry import Attrs, OpDef, lookup

# What each operand is shaped like, and last, the result.
_ROLES = {
    convolutions.CONV2D: ("images", "filters", "grid"),
    lookup("chain_conv2d"): ("images", "filters", "grid"),
    convolutions.CONV2D_IMAGES: ("grid", "filters", "images"),
    convolutions.CONV2D_FILTERS: ("images", "grid", "filters"),
    pooling.MAX_POOL2D: ("images", "grid"),
    pooling.MAX_POOL2D_PICK: ("images", "images", "grid"),
    pooling.MAX_POOL2D_SPREAD: ("grid", "images", "images"),
}


class _Slide(NamedTuple):
    """So many `windows` of `extent` pixels along an axis of `length`, the first at `-margin`."""

    length: int
    windows: int
    extent: int
    stride: int
    margin: int

    def window_at(self, edge: int) -> int:
        """Returns the first window whose middle is past an edge between pixels."""
        if edge in (0, self.length):
            return self.windows if edge else 0
        return _clipped(-((self.extent // 2 - self.margin - edge) // self.stride), self.windows)

    def pixel_at(self, edge: int) -> int:
        """Is the inverse of `window_at`."""
        if edge in (0, self.windows):
            return self.length if edge else 0
        return _clipped(edge * self.stride - self.margin + self.extent // 2, self.length)

    def over(self, start: int, stop: int) -> tuple[int, int]:
        """Returns windows among which are all that touch some pixels, and none starts past them."""
        before = (start + self.margin - max(self.extent - self.stride, 0)) // self.stride
        last = (stop - 1 + self.margin) // self.stride
        return _clipped(before, self.windows - 1), _clipped(last, self.windows - 1) + 1

    def under(self, first: int, last: int, reach: int) -> tuple[tuple[int, int], tuple[int, int]]:
        """Returns the pixels under some windows and on up to `reach`, and the padding they need."""
        start = first * self.stride - self.margin
        size = (last - 1 - first) * self.stride + self.extent
        low, high = _clipped(start, self.length), max(_clipped(start + size, self.length), reach)
        before = _clipped(low - start, size)
        return (low, high), (before, max(size - before - (high - low), 0))


def _clipped(number: int, most: int) -> int:
    return max(min(number, most), 0)


@algorithm(*_ROLES)
def over_images(plan: Builder, op: OpDef, *operands: Sharded, **attrs: Any) -> Any:
    *roles, gives = _ROLES[op]
    spec: Any = op.result_specs([x.spec for x in operands], attrs)
    shapes = {role: x.shape for role, x in zip(_ROLES[op], (*operands, spec), strict=True)}
    split = [
        (x, role)
        for x, role in zip(operands, roles, strict=True)
        if role != "filters" and {1, 2} & set(x.layout.cut_axes)
    ]
    if not all(map(all, shapes.values())):
        return NotImplemented
    if split:
        leader, leads = max(split, key=lambda pair: pair[0].spec.size)
        layout = leader.layout
    elif shapes["images"][0] < len(plan.crew.workers) and not operands[0].layout.cut_axes:
        layout, leads = slabs(operands[0], 1), roles[0]  # few images, and a result to be split
    else:
        return NotImplemented
    size, dilation = attrs.get("size") or shapes["filters"], attrs.get("dilation", (1, 1))
    slides = [
        _Slide(
            shapes["images"][1 + n],
            shapes["grid"][1 + n],
            (size[n] - 1) * dilation[n] + 1,
            attrs["stride"][n],
            attrs["padding"][n][0],
        )
        for n in range(2)
    ]

    # A worker takes the windows that lie over its tile, or for a gradient, the pixels in it.
    shares = "images" if gives == "images" else "grid"
    convert = _Slide.pixel_at if shares == "images" else _Slide.window_at
    jobs, calls = [], []
    for (batch, *spans, (channel, _)), (worker, *_) in layout.tiles:
        if leads != shares:
            spans = [
                (convert(s, a), convert(s, b)) for s, (a, b) in zip(slides, spans, strict=True)
            ]
        if channel or not volume(tuple(spans)):
            continue
        windows, reaches = spans, [0, 0]
        if shares == "images":
            windows = [slide.over(*span) for slide, span in zip(slides, spans, strict=True)]
            reaches = [stop for _, stop in spans]
        pixels, padding = zip(
            *map(_Slide.under, slides, *zip(*windows, strict=True), reaches), strict=True
        )
        boxes = {role: whole(shape) for role, shape in shapes.items()}
        boxes["images"] = batch, *pixels, boxes["images"][3]
        boxes["grid"] = batch, *windows, boxes["grid"][3]
        jobs.append([Want(x, boxes[role], worker) for x, role in zip(operands, roles, strict=True)])
        calls.append(((batch, *spans, boxes[gives][3]), boxes[gives], padding))

    made = []
    for number, pieces in in_turn(jobs):
        own, box, padding = calls[number]
        local: Attrs = (
            attrs | {"padding": padding} | ({"shape": shape_of(box)} if "shape" in attrs else {})
        )
        if gives == "filters":
            made.append((box, plan.run(op, *_widened(pieces, spec), **local)))
        else:
            made.append((own, cut(plan.run(op, *pieces, **local), within(own, box))))
    return summed([piece for _, piece in made], spec) if gives == "filters" else joined(made)


def _widened(pieces: Iterable[Piece], spec: Any) -> list[Piece]:
    return [piece.astype(accumulator(spec.dtype)) for piece in pieces]


@algorithm(sliding.WINDOWS)
def windows(plan: Builder, op: OpDef, x: Sharded, *, axis: int, size: int, step: int) -> Any:
    """Windows inside a tile are a view of it. Those that cross an edge make a thin tile."""
    spec: Any = op.infer(x.spec, axis=axis, size=size, step=step)
    axis, reach = axis % x.ndim, (size - 1) * step
    if not spec.size or (x.layout.cut_axes and axis not in x.layout.cut_axes):
        return NotImplemented
    layout = x.layout if x.layout.cut_axes else slabs(x, axis)
    layout = layout.refined(axis, [edge - reach for edge in layout.cuts[axis]])
    cells = [
        (box, worker)
        for box, owners in layout.tiles
        for worker in owners
        if box[axis][0] < spec.shape[axis]
    ]
    jobs = [[Want(x, _grown(box, axis, reach), worker)] for box, worker in cells]
    return joined(
        ((*cells[n][0], (0, size)), plan.run(op, piece, axis=axis, size=size, step=step))
        for n, (piece,) in in_turn(jobs)
    )


def _grown(box: Box, axis: int, reach: int) -> Box:
    return with_span(box, axis, box[axis][0], box[axis][1] + reach)


@algorithm(sliding.CORRELATE, lookup("chain_correlate"))
def correlate(plan: Builder, op: OpDef, x: Sharded, taps: Sharded) -> Any:
    """Shares out the sums, or their terms if those are more, as in the gradient by the taps."""
    spec: Any = op.infer(x.spec, taps.spec)
    last, sums, terms = x.ndim - 1, spec.shape[-1], taps.shape[-1]
    if not spec.size or all(y.ndim - 1 not in y.layout.cut_axes for y in (x, taps)):
        return NotImplemented

    def part(y: Sharded, start: int, stop: int, worker: int) -> Want:
        return Want(y, with_span(whole(y.shape), y.ndim - 1, start, stop), worker)

    def cell(start: int, stop: int, first: int, end: int, worker: int) -> list[Want]:
        return [part(x, start + first, stop + end - 1, worker), part(taps, first, end, worker)]

    # A tile takes the sums, or the terms, whose samples have their middle in it.
    by_terms = terms > sums * len(plan.crew.workers)
    count, other = (terms, sums) if by_terms else (sums, terms)
    shares = [
        (*[_clipped(edge - (other - 1) // 2, count) for edge in box[last]], worker)
        for box, (worker,) in slabs(x, last).tiles
    ]
    shares = [(start, stop, worker) for start, stop, worker in shares if start < stop]
    if by_terms:
        jobs = in_turn(cell(0, sums, *share) for share in shares)
        return summed((plan.run(op, *_widened(pair, spec)) for _, pair in jobs), spec)
    spans = [(0, terms)] if is_slight(taps, x.spec) else [*itertools.pairwise(taps.layout.cuts[-1])]
    totals: dict[int, Piece] = {}
    for number, pair in in_turn(cell(a, b, *span, w) for a, b, w in shares for span in spans):
        share, term = number // len(spans), plan.run(op, *_widened(pair, spec))
        totals[share] = totals[share] + term if share in totals else term
    rows = whole(spec.shape[:-1])
    return joined(
        ((*rows, (shares[n][0], shares[n][1])), x.astype(spec.dtype)) for n, x in totals.items()
    )
