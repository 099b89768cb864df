"""The op that gives each iteration of a traced loop random numbers of its own."""

from __future__ import annotations

import hashlib
from typing import Any

from farhand_core.dtypes import int64
from farhand_core.ops.base.labels import Unlabelled
from farhand_core.ops.base.operands import check_single_integers
from farhand_core.ops.base.registry import Namespace, define
from farhand_core.specs import TensorSpec


def _infer(key: TensorSpec, number: TensorSpec) -> TensorSpec:
    check_single_integers(key, number)
    return TensorSpec((), int64)


def _derive(xp: Namespace, key: Any, number: Any) -> Any:
    digest = hashlib.sha256(f"{int(key)}/{int(number)}".encode()).digest()
    return xp.asarray(int.from_bytes(digest[:8]) >> 1, int64)


DERIVE_KEY = define(
    name="derive_key",
    infer=_infer,
    axes=Unlabelled("it takes and gives single numbers"),
    kernel=_derive,
    vjp=[None, None],
)
