"""`debug_print`."""

from __future__ import annotations

from typing import Any

from farhand._autodiff.custom import stop_gradient
from farhand._base.trees import map_leaves
from farhand._runtime.device import Operand
from farhand._runtime.dispatch import dispatch
from farhand._runtime.local import LOCAL
from farhand._tensor.tensor import Tensor
from farhand_core.ops.printing import DEBUG_PRINT


class _Gap:
    """Marks where a tensor's values go, with a character that no text is meant to have."""

    def __repr__(self) -> str:
        return "\ufdd0"


def debug_print(*values: Any) -> None:
    """Prints in this process, as `print` does, but also at each call of a traced function.

    It waits for the tensors, which may lie in nests. Inside `vmap` it shows all the examples.
    """
    operands: list[Operand] = []

    def emptied(leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            return leaf
        operands.append(stop_gradient(leaf).to_device(LOCAL).handle)
        return _Gap()

    line = " ".join(map(str, map_leaves(emptied, values)))
    dispatch(DEBUG_PRINT, operands, {"texts": tuple(line.split(repr(_Gap())))}, LOCAL)
