"""Steps of the blocked factorisations that a mesh plans. No user calls them, and no trace has them.

They take single matrices, of floats or complex numbers in single or double precision.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from farhand_core.dtypes import Array, int64
from farhand_core.ops.base import tall
from farhand_core.ops.base.labels import Unlabelled
from farhand_core.ops.base.libraries import scipy_for
from farhand_core.ops.base.registry import Namespace
from farhand_core.ops.decompositions import QR
from farhand_core.ops.matrices import lapack
from farhand_core.specs import TensorSpec

_ONE_PANEL = Unlabelled("it mixes all the rows and columns of one panel")

QR_TRIANGLE = lapack(
    "qr_triangle",
    lambda a: TensorSpec((min(a.shape), a.shape[1]), a.dtype),
    lambda xp, a: tall.triangle(a) if xp is np else xp.linalg.qr(a, "r"),
    _ONE_PANEL,
    QR.scratch,
)
"""The R of `qr`, but for the signs of its rows, in half the time."""


def _lu_infer(a: TensorSpec) -> tuple[TensorSpec, ...]:
    return a, TensorSpec(a.shape[:1], int64), TensorSpec(a.shape[1:], a.dtype)


def _lu(xp: Namespace, a: Array) -> Any:
    linalg = scipy_for(xp, "linalg")
    # `lu_factor` would warn of a singular matrix, which has a determinant all the same.
    packed, swaps, *_ = (
        linalg.get_lapack_funcs("getrf", [a])(a) if xp is np else linalg.lu_factor(a)
    )
    order = np.arange(len(a))
    for row, other in enumerate(swaps.tolist()):
        order[row], order[other] = order[other], order[row]
    return packed, order, xp.where(swaps == xp.arange(len(swaps)), 1, -1) * packed.diagonal()


LU_PANEL = lapack("lu_panel", _lu_infer, _lu, _ONE_PANEL)
"""Factors a tall matrix, with pivoting. Gives L and U in one array, the order of the rows, and the
pivots, with signs that make their product the determinant."""


def _substitute(xp: Namespace, a: Array, b: Array, *, has_ones: bool) -> Any:
    solve = scipy_for(xp, "linalg").solve_triangular
    return solve(a, b, lower=True, unit_diagonal=has_ones, check_finite=False)


SUBSTITUTE = lapack("substitute", lambda a, b, *, has_ones: b, _substitute, _ONE_PANEL)
"""Solves with the lower triangle of `a`, whose diagonal may be taken as ones."""
