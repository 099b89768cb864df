"""The op that prints. Like a file op it always runs, in its turn, and a client drives it."""

from __future__ import annotations

from typing import Any

from farhand_core.dtypes import bool_
from farhand_core.errors import InvalidArgumentError
from farhand_core.ops.base.labels import Unlabelled
from farhand_core.ops.base.registry import Effects, Namespace, define
from farhand_core.specs import TensorSpec


def _infer(*values: TensorSpec, texts: tuple[str, ...]) -> TensorSpec:
    if len(texts) != len(values) + 1 or not all(isinstance(text, str) for text in texts):
        raise InvalidArgumentError("needs a text before, between and after its operands")
    return TensorSpec((), bool_)


def _print(xp: Namespace, *values: Any, texts: tuple[str, ...]) -> Any:
    shown = [*map(str, values), ""]
    print("".join(map(str.__add__, texts, shown)), flush=True)
    return xp.asarray(True)


DEBUG_PRINT = define(
    name="debug_print",
    infer=_infer,
    axes=Unlabelled("it shows whole tensors"),
    kernel=_print,
    effects=Effects.FILE,
)
