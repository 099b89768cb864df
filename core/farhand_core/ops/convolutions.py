"""Two-dimensional convolution, and its two transposes. Each one's derivatives are the other two."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator
from typing import Any

from farhand_core.dtypes import Array, DType
from farhand_core.errors import InvalidArgumentError
from farhand_core.ops.base.labels import SUM, Labels, Specs, subscripts
from farhand_core.ops.base.operands import common_dtype
from farhand_core.ops.base.promotion import accumulator, inexact, require_real
from farhand_core.ops.base.registry import Cut, Namespace, OpDef, Pullback, define
from farhand_core.ops.base.scratch import casts
from farhand_core.ops.base.windows import Padding, Pair, Shape, Window
from farhand_core.ops.chain import define_twin, without_zero_terms
from farhand_core.ops.products import multilinear
from farhand_core.specs import TensorSpec

# Unfolded images are many times their own size, so a batch goes through in parts of about this.
_PART_ELEMENTS = 1 << 20


class _Convolution:
    """The sizes of one convolution, and its arrays as a matrix for each group of channels."""

    def __init__(
        self,
        images: Shape,
        filters: Shape,
        *,
        stride: Pair,
        padding: Padding,
        dilation: Pair,
        groups: int,
    ) -> None:
        if len(filters) != 4:
            raise InvalidArgumentError(
                f"filters have the shape (height, width, channels in, channels out), not {filters}"
            )
        self.window = Window((filters[0], filters[1]), stride, padding, dilation)
        grid = self.window.grid(images)
        if operator.index(groups) < 1 or images[3] != filters[2] * groups or filters[3] % groups:
            raise InvalidArgumentError(
                f"filters of shape {filters} with groups={groups} don't fit the {images[3]} "
                f"channels of images of shape {images}"
            )
        self.result = (images[0], *grid, filters[3])
        self._groups = groups
        self._positions = math.prod(grid)
        self._places = filters[0] * filters[1]
        self._inputs = filters[2]
        self._outputs = filters[3] // groups

    def parts(self) -> Iterator[slice]:
        count = self._images_in_part
        return (slice(start, start + count) for start in range(0, self.result[0], count))

    def held_elements(self) -> int:
        """Returns the size of a part's windows and products, each in two layouts."""
        images = min(self._images_in_part, self.result[0])
        return 2 * images * self._positions * self._groups * (self._depth + self._outputs)

    @property
    def _images_in_part(self) -> int:
        return max(_PART_ELEMENTS // max(self._positions * self._depth * self._groups, 1), 1)

    def window_matrices(self, xp: Namespace, images: Array) -> Array:
        rows = len(images) * self._positions
        windows = self.window.unfold(xp, images)
        grouped = windows.reshape(rows, self._places, self._groups, self._inputs)
        return grouped.transpose(2, 0, 1, 3).reshape(self._groups, rows, self._depth)

    def windows_from(self, matrices: Array) -> Array:
        rows = matrices.shape[1]
        grouped = matrices.reshape(self._groups, rows, self._places, self._inputs)
        shape = (rows // self._positions, *self.result[1:3], self._places)
        return grouped.transpose(1, 2, 0, 3).reshape(*shape, self._groups * self._inputs)

    def matrices(self, array: Array) -> Array:
        """Takes filters or results, which both end in the output channels."""
        rows = math.prod(array.shape[:3])
        return array.reshape(rows, self._groups, self._outputs).transpose(1, 0, 2)

    @property
    def _depth(self) -> int:
        return self._places * self._inputs


def _dtype(first: TensorSpec, second: TensorSpec) -> DType:
    require_real(first, second)
    return inexact(common_dtype(first, second))


def _in_floats(kernel: Callable[..., Array]) -> Callable[..., Array]:
    def widened(xp: Namespace, first: Array, second: Array, **attrs: Any) -> Array:
        dtype = _dtype(TensorSpec((), first.dtype), TensorSpec((), second.dtype))
        wide = [x.astype(accumulator(dtype), copy=False) for x in (first, second)]
        return kernel(xp, *wide, **attrs).astype(dtype, copy=False)

    return widened


def _check_result(g: TensorSpec, convolution: _Convolution) -> None:
    if g.shape != convolution.result:
        raise InvalidArgumentError(f"the gradient's shape is {g.shape}, not {convolution.result}")


def _conv_infer(images: TensorSpec, filters: TensorSpec, **attrs: Any) -> TensorSpec:
    convolution = _Convolution(images.shape, filters.shape, **attrs)
    return TensorSpec(convolution.result, _dtype(images, filters))


def _conv(xp: Namespace, images: Array, filters: Array, **attrs: Any) -> Array:
    convolution = _Convolution(images.shape, filters.shape, **attrs)
    weights = convolution.matrices(filters)
    result: Array = xp.empty(convolution.result, images.dtype)
    for part in convolution.parts():
        products = convolution.window_matrices(xp, images[part]) @ weights
        result[part] = products.transpose(1, 0, 2).reshape(result[part].shape)
    return result


def _images_infer(g: TensorSpec, filters: TensorSpec, *, shape: Shape, **attrs: Any) -> TensorSpec:
    _check_result(g, _Convolution(shape, filters.shape, **attrs))
    return TensorSpec(shape, _dtype(g, filters))


def _images(xp: Namespace, g: Array, filters: Array, *, shape: Shape, **attrs: Any) -> Array:
    convolution = _Convolution(shape, filters.shape, **attrs)
    weights = convolution.matrices(filters).transpose(0, 2, 1)
    images: Array = xp.zeros(shape, g.dtype)
    for part in convolution.parts():
        windows = convolution.windows_from(convolution.matrices(g[part]) @ weights)
        convolution.window.fold(windows, images[part])
    return images


def _filters_infer(images: TensorSpec, g: TensorSpec, *, shape: Shape, **attrs: Any) -> TensorSpec:
    _check_result(g, _Convolution(images.shape, shape, **attrs))
    return TensorSpec(shape, _dtype(images, g))


def _filters(xp: Namespace, images: Array, g: Array, *, shape: Shape, **attrs: Any) -> Array:
    convolution = _Convolution(images.shape, shape, **attrs)
    filters: Array = xp.zeros(shape, g.dtype)
    sums = convolution.matrices(filters)
    for part in convolution.parts():
        windows = convolution.window_matrices(xp, images[part])
        sums += windows.transpose(0, 2, 1) @ convolution.matrices(g[part])
    return filters


# The three ops are the partial derivatives of one trilinear form, in images, filters and results.
# So the gradient for any of these is its op, applied to the other two.
_OPS = {"images": "conv2d_images", "filters": "conv2d_filters", "results": "chain_conv2d"}
_OPERANDS = {
    "results": ("images", "filters"),
    "images": ("results", "filters"),
    "filters": ("images", "results"),
}
_TERMS = {"images": "n__i", "filters": "__io", "results": "n__o"}


def _pullback(gives: str, position: int) -> Pullback:
    wanted = _OPERANDS[gives][position]

    def rule(xp: Namespace, g: Any, out: Any, *operands: Any, **attrs: Any) -> Any:
        known = dict(zip(_OPERANDS[gives], operands, strict=True)) | {gives: g}
        attrs.pop("shape", None)
        if wanted != "results":
            attrs["shape"] = known[wanted].shape
        return xp.apply_op(_OPS[wanted], *(known[role] for role in _OPERANDS[wanted]), **attrs)

    return Pullback(rule, reads=(1 - position,))


def _bilinear(gives: str, infer: Callable[..., TensorSpec], kernel: Callable[..., Array]) -> OpDef:
    def axes(operands: Specs, results: Specs, *, groups: int, **_: Any) -> Labels:
        equation = "{},{}->{}".format(*(_TERMS[role] for role in (*_OPERANDS[gives], gives)))
        if groups > 1:
            equation = equation.replace("i", "_").replace("o", "_")
        return subscripts(equation, SUM)(operands, results)

    def scratch(operands: Specs, results: Specs, *, shape: Any = None, **attrs: Any) -> int:
        if not all(x.known for x in operands):
            return 0
        roles = dict(zip((*_OPERANDS[gives], gives), (*operands, *results), strict=True))
        convolution = _Convolution(roles["images"].shape, roles["filters"].shape, **attrs)
        held = convolution.held_elements() + roles["filters"].size
        return casts(operands, results) + held * accumulator(results[0].dtype).itemsize

    is_transpose = gives != "results"
    return define(
        name=_OPS[gives] if is_transpose else "conv2d",
        infer=infer,
        axes=axes,
        kernel=without_zero_terms(_in_floats(kernel)) if is_transpose else _in_floats(kernel),
        scratch=scratch,
        cut=Cut(blas=True),
        vjp=[_pullback(gives, 0), _pullback(gives, 1)],
        jvp=multilinear(_OPS[gives]),
    )


CONV2D = _bilinear("results", _conv_infer, _conv)
define_twin(CONV2D)
CONV2D_IMAGES = _bilinear("images", _images_infer, _images)
CONV2D_FILTERS = _bilinear("filters", _filters_infer, _filters)
