"""Scans, runs and extremes that skip NaN, on any layout."""

import numpy as np
import pytest

import farhand as fh
from farhand._sharding.layouts import Layout
from tests.marks import slow
from tests.sharding.support import any_mesh, anyhow, check


@pytest.mark.filterwarnings("error::farhand.errors.GatherWarning", "ignore::RuntimeWarning")
@pytest.mark.parametrize("seed", [0, 1, 2, *map(slow, range(3, 8))])
def test_folds_give_numpys_values(session, seed):
    rng = np.random.default_rng(seed)
    mesh, axis = any_mesh(session, rng), seed % 2
    values = np.where(rng.random((11, 300)) < 0.3, np.nan, rng.normal(size=(11, 300)))
    values[:, 4] = values[2] = np.nan
    x = anyhow(mesh, values, rng)
    for fold in (
        lambda y: np.nanmax(y, axis),
        lambda y: np.nanmin(y, keepdims=True),
        lambda y: np.fmax.accumulate(y, axis),
        lambda y: np.minimum.accumulate(y, axis),
        lambda y: np.logical_xor.accumulate(y > 0, axis),
        lambda y: np.add.reduceat(y > 0, [1, 2, 7], axis),
        lambda y: np.maximum.reduceat(y, [0, 3, 4, 10], axis),
    ):
        check(fold(x), fold(values))


@pytest.mark.parametrize("dtype", ["int64", "float64"])
def test_a_covariance_of_many_tiles_is_cut_along_its_sum(session, mesh, dtype):
    values = np.random.default_rng(0).integers(9, size=(24, 50, 3)).astype(dtype)
    x = fh.Tensor(mesh._upload(values, Layout.along(values.shape, 0, range(25), [0, 1, 2] * 8)))
    axes = (1, 2), (1, 2)
    check(np.tensordot(x, x, axes), np.tensordot(values, values, axes))
    check(x[..., 0] @ x[:20, :, 1].T, values[..., 0] @ values[:20, :, 1].T)
    other = x + 1  # of the same form, for which the plan above would be wrong
    check(np.tensordot(x, other, axes), np.tensordot(values, values + 1, axes))


def test_rows_of_a_small_table_are_laid_out_as_a_new_tensor(mesh):
    table, months = np.arange(36.0).reshape(3, 12), np.arange(90) % 3
    rows = mesh.shard(table, None, "all")[months]
    check(rows, table[months])
    assert mesh.layout(rows) == ("all", None)
