"""Collectives: ops in which every rank of a group gives a tensor and gets one.

Each function takes one of three things.

- A list with a tensor for each rank. It returns a list, each result on its rank's device.
  Workers exchange the data directly, and the call returns at once.
- One tensor. On a `ParallelDevice`, its components are the ranks. After `enable_collective_ops`,
  it is this process's part. Otherwise it is a group of one.
- A dict or named tuple of such tensors, such as a model's gradients, with any lists, tuples and
  dicts inside it. Each tensor takes part in a collective of its own, and `None` stays as it is.
  Processes match entries by name, and must have the same names and the same `None`s.

`group` and `key` are for multi-client mode. `group` lists the ranks that take part, in order, and
is by default all of them. Calls match by their order within a group and a key, so threads that run
collectives at the same time each need a `key` of their own.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeAlias, TypeVar, overload

from farhand._base.conversion import to_int, to_ints, to_optional_int
from farhand._base.trees import fold, with_leaves
from farhand._runtime.dispatch import dispatch
from farhand._tensor import nests
from farhand._tensor.tensor import Tensor, as_tensor
from farhand_core.errors import InvalidArgumentError, InvalidTypeError
from farhand_core.ops import collectives as ops

__all__ = ["all_gather", "all_reduce", "all_to_all", "broadcast", "reduce_scatter"]

_Reduction: TypeAlias = Literal["sum", "mean", "min", "max", "product"]
_Ranks: TypeAlias = list[Tensor] | tuple[Tensor, ...]
_One = TypeVar("_One", Tensor, dict[Any, Any])
_Group: TypeAlias = Sequence[int] | None
_Key: TypeAlias = str | int | None


@overload
def all_reduce(
    x: _One, /, op: _Reduction = ..., *, group: _Group = ..., key: _Key = ...
) -> _One: ...
@overload
def all_reduce(x: _Ranks, /, op: _Reduction = ...) -> list[Tensor]: ...
def all_reduce(x: Any, /, op: _Reduction = "sum", *, group: _Group = None, key: _Key = None) -> Any:
    """Gives every rank the elementwise reduction of all their tensors, the same to the last bit.

    >>> [float(total) for total in all_reduce([farhand.asarray(1.0), farhand.asarray(2.0)])]
    [3.0, 3.0]

    The dtype stays, except that the mean of integers is float64.
    """
    return _run(ops.ALL_REDUCE, x, group, key, op=_reduction(op))


@overload
def all_gather(
    x: _One, /, *, axis: int = ..., size: int | None = ..., group: _Group = ..., key: _Key = ...
) -> _One: ...
@overload
def all_gather(x: _Ranks, /, *, axis: int = ..., size: int | None = ...) -> list[Tensor]: ...
def all_gather(
    x: Any, /, *, axis: int = 0, size: int | None = None, group: _Group = None, key: _Key = None
) -> Any:
    """Gives every rank all their tensors, joined along `axis`. To stack them, pass `x[None]`.

    The tensors have one shape, unless they are the uneven shares that `reduce_scatter` makes of
    an axis. Then `size` is the length that the axis had.
    """
    axis, size = to_int(axis, "axis"), to_optional_int(size, "size")
    return _run(ops.ALL_GATHER, x, group, key, axis=axis, size=size)


@overload
def reduce_scatter(
    x: _One, /, op: _Reduction = ..., *, axis: int = ..., group: _Group = ..., key: _Key = ...
) -> _One: ...
@overload
def reduce_scatter(x: _Ranks, /, op: _Reduction = ..., *, axis: int = ...) -> list[Tensor]: ...
def reduce_scatter(
    x: Any, /, op: _Reduction = "sum", *, axis: int = 0, group: _Group = None, key: _Key = None
) -> Any:
    """Reduces as `all_reduce` does, and gives each rank its share along `axis`.

    If the length doesn't divide, the first ranks get one more, as in `numpy.array_split`.
    """
    return _run(ops.REDUCE_SCATTER, x, group, key, op=_reduction(op), axis=to_int(axis, "axis"))


@overload
def broadcast(x: _One, /, root: int = ..., *, group: _Group = ..., key: _Key = ...) -> _One: ...
@overload
def broadcast(x: _Ranks, /, root: int = ...) -> list[Tensor]: ...
def broadcast(x: Any, /, root: int = 0, *, group: _Group = None, key: _Key = None) -> Any:
    """Gives every rank the tensor of the rank at place `root` in the group.

    The others' tensors must have its shape and dtype. Their values don't matter.
    """
    return _run(ops.BROADCAST, x, group, key, root=to_int(root, "root"))


@overload
def all_to_all(
    x: _One,
    /,
    *,
    split_axis: int = ...,
    concat_axis: int = ...,
    size: int | None = ...,
    group: _Group = ...,
    key: _Key = ...,
) -> _One: ...
@overload
def all_to_all(
    x: _Ranks, /, *, split_axis: int = ..., concat_axis: int = ..., size: int | None = ...
) -> list[Tensor]: ...
def all_to_all(
    x: Any,
    /,
    *,
    split_axis: int = 0,
    concat_axis: int = 0,
    size: int | None = None,
    group: _Group = None,
    key: _Key = None,
) -> Any:
    """Cuts each tensor into shares along `split_axis`, and joins each rank's along `concat_axis`.

    Shares are as in `reduce_scatter`. To undo a call whose shares were uneven, swap the axes and
    give the length that was split as `size`.
    """
    return _run(
        ops.ALL_TO_ALL,
        x,
        group,
        key,
        split_axis=to_int(split_axis, "split_axis"),
        concat_axis=to_int(concat_axis, "concat_axis"),
        size=to_optional_int(size, "size"),
    )


def _run(
    forms: tuple[ops.CollectiveOp, ops.GroupOp], x: Any, group: _Group, key: _Key, **attrs: Any
) -> Any:
    for_one, for_all = forms
    if not isinstance(key, str | int | None):
        raise InvalidTypeError(f"{for_one.name}: a key is a string or an integer, not {key!r}")
    if nests.is_record(x):
        # Without other processes, a named tuple on several devices may as well be the ranks.
        _check_one_rank(for_one.name, x if isinstance(x, dict) or ops.joining.observer else list(x))
        return _each(x, group, key, lambda leaf, key: _run(forms, leaf, group, key, **attrs))
    if isinstance(x, list | tuple):
        if group is not None or not x or not all(isinstance(part, Tensor) for part in x):
            raise InvalidArgumentError(
                f"{for_one.name}: a list is the whole group, so it needs a tensor for each rank "
                "and no group=. For one rank's values, pass farhand.asarray(values), or a dict "
                "that holds its tensors"
            )
        return list(map(Tensor, dispatch(for_all, [part.handle for part in x], attrs)))
    if group is not None:
        attrs["group"] = to_ints(group, "a rank of the group")
    if key is not None:
        attrs["key"] = str(key)
    return Tensor(dispatch(for_one, [as_tensor(x).handle], attrs))


def _each(tree: Any, group: _Group, key: _Key, run: Callable[[Any, str], Tensor]) -> Any:
    """Runs a collective for each leaf, in an order on which separate processes agree.

    Each call says which entry of what nest it is for. So ranks whose nests differ all fail at
    the first, and a backward pass can't pair one entry's gradient with another's.
    """
    entries = nests.named_leaves(tree)
    outline = nests.outline(entries)
    present = {path: leaf for path, leaf in entries if leaf is not None}
    if not present and ops.joining.observer:  # the other ranks may have some, and wait
        all_reduce(as_tensor(0), group=group, key=ops.labelled(key, outline))
    results = {
        path: run(present[path], ops.labelled(key, f"{path} of {outline}"))
        for path in sorted(present)
    }
    return with_leaves(tree, [results.get(path) for path, _ in entries])


def _check_one_rank(name: str, tree: Any) -> None:
    def check(container: Any, devices: list[Any]) -> None:
        if len(set(devices) - {None}) > 1 and not nests.is_record(container):
            raise InvalidArgumentError(
                f"{name}: a dict or named tuple holds one rank's tensors, but a list or tuple here "
                "spans several devices. If those are the ranks, pass a list of them by itself"
            )

    fold(lambda leaf: leaf.device if isinstance(leaf, Tensor) else None, check, tree)


def _reduction(op: str) -> str:
    if not isinstance(op, str):
        raise InvalidTypeError(f"op is one of {', '.join(ops.UFUNCS)}, not {op!r}")
    return "product" if op == "prod" else op
