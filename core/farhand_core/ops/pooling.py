"""Max pooling. Its derivatives follow the first largest pixel of each window."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from farhand_core.dtypes import Array, is_bfloat16
from farhand_core.errors import InvalidArgumentError
from farhand_core.ops.base.labels import subscripts
from farhand_core.ops.base.promotion import accumulator, require_real
from farhand_core.ops.base.registry import Cut, Namespace, Pullback, define
from farhand_core.ops.base.scratch import copies
from farhand_core.ops.base.windows import Padding, Pair, Window
from farhand_core.specs import TensorSpec


def _pool_infer(images: TensorSpec, *, size: Pair, stride: Pair, padding: Padding) -> TensorSpec:
    require_real(images)
    grid = Window(size, stride, padding).grid(images.shape)
    if 0 in images.shape[1:3] or any(max(padding[axis]) >= size[axis] for axis in range(2)):
        raise InvalidArgumentError(
            f"with padding {padding}, a window of {size} over {images.shape[1:3]} holds no pixel"
        )
    return TensorSpec((images.shape[0], *grid, images.shape[3]), images.dtype)


def _pool(xp: Namespace, images: Array, **attrs: Any) -> Array:
    window = Window(**attrs)
    if images.dtype.kind == "f" or is_bfloat16(images.dtype):
        lowest = -xp.inf
    else:
        lowest = False if images.dtype.kind == "b" else xp.iinfo(images.dtype).min
    shape = (len(images), *window.grid(images.shape), images.shape[3])
    largest: Array = xp.full(shape, lowest, images.dtype)
    for _, inside, pixels in window.taps(images.shape):
        xp.maximum(largest[inside], images[pixels], out=largest[inside])
    return largest


def _winners(xp: Namespace, images: Array, **attrs: Any) -> Iterator[tuple[Any, Any, Array]]:
    """Yields the keys of each place in the window, and a mask of the windows that it wins."""
    largest = _pool(xp, images, **attrs)
    undecided = xp.ones(largest.shape, bool)
    for _, inside, pixels in Window(**attrs).taps(images.shape):
        values = images[pixels]
        wins = ((values == largest[inside]) | (values != values)) & undecided[inside]
        undecided[inside] ^= wins
        yield inside, pixels, wins


def _spread_infer(g: TensorSpec, images: TensorSpec, **attrs: Any) -> TensorSpec:
    if g.shape != (pooled := _pool_infer(images, **attrs).shape):
        raise InvalidArgumentError(f"the gradient's shape is {g.shape}, not {pooled}")
    return TensorSpec(images.shape, g.dtype)


def _spread(xp: Namespace, g: Array, images: Array, **attrs: Any) -> Array:
    spread: Array = xp.zeros(images.shape, accumulator(g.dtype))
    for inside, pixels, wins in _winners(xp, images, **attrs):
        spread[pixels] += xp.where(wins, g[inside], g.dtype.type(0))
    return spread.astype(g.dtype, copy=False)


def _pick_infer(values: TensorSpec, images: TensorSpec, **attrs: Any) -> TensorSpec:
    if values.shape != images.shape:
        raise InvalidArgumentError(f"the tangent's shape is {values.shape}, not {images.shape}")
    return TensorSpec(_pool_infer(images, **attrs).shape, values.dtype)


def _pick(xp: Namespace, values: Array, images: Array, **attrs: Any) -> Array:
    grid = Window(**attrs).grid(images.shape)
    picked: Array = xp.zeros((len(images), *grid, images.shape[3]), values.dtype)
    for inside, pixels, wins in _winners(xp, images, **attrs):
        xp.copyto(picked[inside], values[pixels], where=wins)
    return picked


def _rule(name: str) -> Any:
    """Returns the rule that applies `name` to a gradient and the images, which come last."""
    return lambda xp, g, out, *operands, **attrs: xp.apply_op(name, g, operands[-1], **attrs)


MAX_POOL2D = define(
    name="max_pool2d",
    infer=_pool_infer,
    axes=subscripts("n__c->n__c"),
    kernel=_pool,
    cut=Cut(),
    vjp=[Pullback(_rule("max_pool2d_spread"), reads=(0,))],
    jvp=lambda xp, tangents, out, x, **attrs: xp.apply_op(
        "max_pool2d_pick", tangents[0], x, **attrs
    ),
)

MAX_POOL2D_SPREAD = define(
    name="max_pool2d_spread",
    infer=_spread_infer,
    axes=subscripts("n__c,n__c->n__c"),
    kernel=_spread,
    scratch=copies(4),
    cut=Cut(),
    vjp=[Pullback(_rule("max_pool2d_pick"), reads=(1,)), None],
    linear=True,
)

MAX_POOL2D_PICK = define(
    name="max_pool2d_pick",
    infer=_pick_infer,
    axes=subscripts("n__c,n__c->n__c"),
    kernel=_pick,
    scratch=copies(4),
    cut=Cut(),
    vjp=[Pullback(_rule("max_pool2d_spread"), reads=(1,)), None],
    linear=True,
)
