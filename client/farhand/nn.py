"""The layers and losses of neural networks, as functions. All have derivatives in both modes.

Images are laid out as (batch, height, width, channels).
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

from farhand import random
from farhand._array import statistics, streams
from farhand._array.creation import asarray
from farhand._array.data_types import astype
from farhand._array.elementwise import isinf, maximum
from farhand._array.searching import where
from farhand._base.conversion import to_int, to_ints
from farhand._tensor.arguments import to_float
from farhand._tensor.tensor import Tensor, apply, meeting_place
from farhand._tensor.variable import Variable
from farhand_core import dtypes
from farhand_core.errors import InvalidArgumentError, InvalidTypeError
from farhand_core.ops import activations
from farhand_core.ops.base.promotion import accumulator, inexact, is_integral
from farhand_core.ops.base.windows import Padding, Pair
from farhand_core.ops.convolutions import CONV2D
from farhand_core.ops.gelu import GELU_TANH
from farhand_core.ops.pooling import MAX_POOL2D
from farhand_core.ops.rows import TAKE_ROWS

__all__ = [
    "conv2d",
    "cross_entropy",
    "dropout",
    "embedding",
    "gelu",
    "layer_norm",
    "log_softmax",
    "max_pool2d",
    "one_hot",
    "relu",
    "sigmoid",
    "softmax",
]

_Ints: TypeAlias = int | Sequence[int]
_PaddingLike: TypeAlias = Literal["valid", "same"] | int | Sequence[_Ints]


def relu(x: Tensor, /) -> Tensor:
    """Returns `max(x, 0)`. Its derivative at 0 is 0."""
    return apply(activations.RELU, x)


def sigmoid(x: Tensor, /) -> Tensor:
    """Returns `1 / (1 + exp(-x))`, without overflow."""
    return apply(activations.SIGMOID, x)


def gelu(x: Tensor, /, *, approximate: bool = False) -> Tensor:
    """Returns `x` times the standard normal distribution function of `x`.

    With `approximate`, that function is estimated by a tanh.
    """
    x = _value(x)
    if approximate:
        return apply(GELU_TANH, x)
    return x * apply(activations.NORMAL_CDF, x)


def softmax(x: Tensor, /, axis: _Ints = -1) -> Tensor:
    """Returns `exp(x)`, scaled to add up to 1 along `axis`, without overflow."""
    return apply(activations.SOFTMAX, x, axis=to_ints(axis, "an axis"))


def log_softmax(x: Tensor, /, axis: _Ints = -1) -> Tensor:
    """Returns `log(softmax(x))`, which stays finite where the softmax itself rounds to 0."""
    return apply(activations.LOG_SOFTMAX, x, axis=to_ints(axis, "an axis"))


def cross_entropy(
    logits: Tensor,
    labels: Tensor,
    /,
    *,
    reduction: Literal["mean", "sum", "none"] = "mean",
    ignore_index: int | None = None,
) -> Tensor:
    """Returns the cross-entropy between `labels` and `softmax(logits)`.

    Args:
        logits: Scores, with the classes along the last axis.
        labels: A class number for each row of scores, or floats in the shape of `logits` that
            give each class's probability.
        reduction: Whether to return the "mean" of the rows' losses, their "sum", or "none": each.
        ignore_index: A label, such as that of padding, whose rows cost nothing and don't count
            towards the mean. The mean of no rows is then 0.
    """
    if reduction not in ("mean", "sum", "none"):
        raise InvalidArgumentError(
            f"cross_entropy: reduction is 'mean', 'sum' or 'none', not {reduction!r}"
        )
    logits = _value(logits)
    labels = _value(labels, beside=logits)
    if ignore_index is not None:
        if not is_integral(labels.dtype):
            raise InvalidTypeError("cross_entropy: ignore_index needs class numbers as labels")
        counts = labels != to_int(ignore_index, "ignore_index")
        losses = where(counts, apply(activations.CROSS_ENTROPY, logits, labels * counts), 0)
        if reduction == "mean":
            wide = accumulator(losses.dtype)
            count = maximum(statistics.sum(counts, dtype=wide), 1)
            return astype(statistics.sum(losses, dtype=wide) / count, losses.dtype, copy=False)
    elif is_integral(labels.dtype):
        losses = apply(activations.CROSS_ENTROPY, logits, labels)
    elif labels._spec.shape == logits._spec.shape:
        logs = log_softmax(logits)
        # A class that is masked out with -inf, and that nobody wants, costs nothing.
        logs = where(isinf(logs) & (labels == 0), 0, logs)
        losses = -statistics.sum(labels * logs, axis=-1)
    else:
        raise InvalidArgumentError(
            f"cross_entropy: labels of {labels.dtype} are probabilities, and need the logits' "
            f"shape {logits.shape}, not {labels.shape}; class numbers must be integers"
        )
    if reduction == "none":
        return losses
    return statistics.mean(losses) if reduction == "mean" else statistics.sum(losses)


def one_hot(labels: Tensor, /, classes: int, *, dtype: Any = None) -> Tensor:
    """Returns a row of `classes` zeros for each label, with a 1 at that label if it is in range.

    The dtype is float64 by default.
    """
    dtype = dtypes.float64 if dtype is None else dtypes.as_dtype(dtype)
    return apply(activations.ONE_HOT, labels, classes=to_int(classes, "classes"), dtype=dtype)


def layer_norm(
    x: Tensor,
    /,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    axis: _Ints = -1,
    epsilon: float = 1e-5,
) -> Tensor:
    """Gives `x` the mean 0 and the variance 1 along `axis`, then applies `weight` and `bias`.

    `epsilon` is added to the variance. Half-precision input is normalised in float32.
    """
    x = _value(x)
    if x.dtype.kind == "c":
        raise InvalidTypeError(f"layer_norm: needs real numbers, not {x.dtype}")
    axes = to_ints(axis, "an axis")
    dtype = inexact(x.dtype)
    wide = astype(x, accumulator(dtype), copy=False)
    result = apply(activations.STANDARDIZE, wide, axis=axes, epsilon=to_float(epsilon, "epsilon"))
    result = astype(result, dtype, copy=False)
    if weight is not None:
        result = result * weight
    return result if bias is None else result + bias


def embedding(table: Tensor, ids: Tensor, /) -> Tensor:
    """Returns `table[ids]`: a row of the table for each id.

    A table that is a `Variable` is looked up where it lives, so only those rows travel, and its
    gradient is a `SparseGradient` of the same rows.
    """
    if isinstance(table, Variable):
        return table._read_rows(ids)
    return apply(TAKE_ROWS, table, ids)


def conv2d(
    x: Tensor,
    filters: Tensor,
    /,
    bias: Tensor | None = None,
    *,
    stride: _Ints = 1,
    padding: _PaddingLike = "valid",
    dilation: _Ints = 1,
    groups: int = 1,
) -> Tensor:
    """Slides filters over images, without flipping them.

    Args:
        x: Images of shape (batch, height, width, channels).
        filters: Of shape (height, width, channels / groups, channels out).
        bias: Added to each pixel of the result.
        stride: The step between windows: one int, or (down, across).
        padding: Zeros around the images. "valid" is none, and "same" keeps their size when the
            stride is 1. Otherwise one int, (rows, columns) or ((top, bottom), (left, right)).
        dilation: The step between a filter's taps.
        groups: Into how many independent groups the channels in and out are split.
    """
    x = _value(x)
    filters = _value(filters, beside=x)
    strides, dilations = _pair("stride", stride), _pair("dilation", dilation)
    spans = [(size - 1) * step + 1 for size, step in zip(filters.shape, dilations, strict=False)]
    result = apply(
        CONV2D,
        x,
        filters,
        stride=strides,
        padding=_margins(padding, x.shape, spans, strides),
        dilation=dilations,
        groups=to_int(groups, "groups"),
    )
    return result if bias is None else result + bias


def max_pool2d(
    x: Tensor, /, size: _Ints = 2, *, stride: _Ints | None = None, padding: _PaddingLike = "valid"
) -> Tensor:
    """Returns the largest pixel of each window, for each channel.

    `stride` is the window's `size` by default. The rest is as for `conv2d`, but padding never wins.
    """
    x = _value(x)
    sizes = _pair("size", size)
    strides = sizes if stride is None else _pair("stride", stride)
    margins = _margins(padding, x.shape, sizes, strides)
    return apply(MAX_POOL2D, x, size=sizes, stride=strides, padding=margins)


def dropout(
    x: Tensor,
    /,
    rate: float = 0.5,
    *,
    training: bool = True,
    seed: int | random.Generator | None = None,
) -> Tensor:
    """Zeroes each element with the chance `rate`, and scales the rest to keep the mean.

    Without `training`, it returns the values as they are. `seed` is as in `farhand.random`.
    """
    if not 0 <= rate <= 1:
        raise InvalidArgumentError(f"dropout: the rate must be from 0 to 1, not {rate}")
    x = _value(x)
    if not training or rate == 0:
        return Tensor(x.handle)  # as in training, a write to the result must not reach `x`
    kept = streams.uniform_like(x, dtypes.float32, seed) >= float(rate)
    return where(kept, x * (1 / (1 - float(rate)) if rate < 1 else 0.0), 0)


def _value(x: Any, beside: Tensor | None = None) -> Tensor:
    """Returns a tensor that is the same at each use, which a variable need not be."""
    if isinstance(x, Tensor):
        return x.read() if isinstance(x, Variable) else x
    return asarray(x, device=meeting_place(beside))


def _pair(name: str, value: Any) -> Pair:
    ints = to_ints(value, name)
    if len(ints) not in (1, 2):
        raise InvalidArgumentError(f"{name} is one int or two, not {value!r}")
    return ints[0], ints[-1]


def _margins(
    padding: _PaddingLike, shape: tuple[int, ...], spans: Sequence[int], strides: Pair
) -> Padding:
    if not isinstance(padding, str):
        both = padding if isinstance(padding, Sequence) else (padding, padding)
        if len(both) == 2:
            return _pair("padding", both[0]), _pair("padding", both[1])
    elif padding in ("same", "valid"):
        # The shape rule has better words for images, filters or strides that make no sense.
        if padding == "valid" or len(shape) != 4 or len(spans) != 2 or min(strides) < 1:
            return (0, 0), (0, 0)
        rows, columns = map(_same_margins, shape[1:3], spans, strides)
        return rows, columns
    raise InvalidArgumentError(
        "padding is 'valid', 'same', an int, (rows, columns) or ((top, bottom), (left, right)), "
        f"not {padding!r}"
    )


def _same_margins(length: int, span: int, stride: int) -> Pair:
    total = max(span - 1 - (length - 1) % stride, 0)
    return total // 2, total - total // 2
