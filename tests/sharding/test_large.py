"""Matrices that no worker has room for, many workers, and scikit-learn's estimators."""

import math
import multiprocessing
import os
import warnings
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest

import farhand as fh
from tests.sharding.support import traffic
from tests.test_ecosystem import results

pytestmark = pytest.mark.filterwarnings("error::farhand.errors.GatherWarning")

MIB = 1 << 20


def standardised(x):
    return (x - x.mean(axis=0)) / x.std(axis=0)


def fitted_on_both(name, address, token):
    os.environ["SCIPY_ARRAY_API"] = "1"
    import sklearn

    rng = np.random.default_rng(0)
    y = rng.integers(3, size=40_000)
    x = rng.standard_normal((len(y), 16)) * np.arange(1, 17) + rng.standard_normal((3, 16))[y]
    expected = results(name, x, y)
    warnings.simplefilter("error", fh.errors.GatherWarning)
    with fh.connect(address, token=token) as session:
        mesh = fh.Mesh(session.devices())
        with sklearn.config_context(array_api_dispatch=True), traffic(session) as sent:
            found = results(name, fh.asarray(x, device=mesh), fh.asarray(y, device=mesh))
        return expected, fh.fetch(found), sent.bytes.max() / x.nbytes, sent.to_client / x.nbytes


@pytest.fixture(scope="module")
def fresh_process():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        pool.submit(int).result()
        yield pool


@pytest.mark.parametrize(
    "name", ["PCA", "PCA by covariance", "Ridge", "LinearDiscriminantAnalysis"]
)
@pytest.mark.slow
def test_scikit_learn_fits_a_sharded_matrix(_four_workers, fresh_process, name):
    work = fresh_process.submit(fitted_on_both, name, _four_workers.address, _four_workers.token)
    expected, found, to_peers, to_client = work.result()
    assert found.keys() == expected.keys()
    for key, value in found.items():
        np.testing.assert_allclose(value, expected[key], rtol=1e-6, atol=1e-8, err_msg=key)
    assert to_peers < 0.5 and to_client < 0.01


@pytest.mark.slow
def test_twice_a_workers_limit_is_standardised_transposed_sorted_and_decomposed():
    limit, columns = 64 * MIB, 32
    rows = 2 * limit // (8 * columns)
    with (
        fh.LocalCluster(8, threads=1, memory_limit=limit, spill_limit=0) as cluster,
        fh.connect(cluster) as session,
    ):
        mesh = fh.Mesh(session.devices())
        given = np.random.default_rng(0).standard_normal((rows, columns)) * 3 + 5
        expected = np.sort(standardised(given), axis=0)
        x = standardised(fh.asarray(given, device=mesh))
        x = mesh.shard(x.T, "all")
        x = mesh.shard(x, None, "all")  # so that the sort is along the split axis
        x = fh.sort(x, axis=1)
        np.testing.assert_allclose(x[:, ::997].numpy(), expected[::997].T, atol=1e-9)
        u, s, vh = fh.linalg.svd(x, full_matrices=False)
        np.testing.assert_allclose(s.numpy(), np.linalg.svdvals(expected), rtol=1e-6)
        np.testing.assert_allclose(((u * s) @ vh[:, ::997]).numpy(), expected[::997].T, atol=1e-9)


@pytest.mark.slow
def test_a_vector_of_twice_a_workers_limit_is_ranked_and_made_unique():
    limit = 32 * MIB
    given = np.random.default_rng(0).permutation(2 * limit // 8)
    with (
        fh.LocalCluster(8, threads=1, memory_limit=limit, spill_limit=0) as cluster,
        fh.connect(cluster) as session,
    ):
        x = fh.asarray(given, device=fh.Mesh(session.devices()))
        np.testing.assert_array_equal(given[fh.argsort(x).numpy()], np.arange(len(given)))
        np.testing.assert_array_equal(fh.unique_values(x).numpy(), np.arange(len(given)))


@pytest.mark.slow
@pytest.mark.parametrize("is_wide", [False, True])
def test_four_times_the_clusters_limit_is_multiplied_by_its_transpose(is_wide):
    limit, columns = 32 * MIB, 128
    rows = 4 * 2 * limit // (8 * columns)
    with (
        fh.LocalCluster(2, threads=1, memory_limit=limit) as cluster,
        fh.connect(cluster) as session,
        fh.Mesh(session.devices()),
    ):
        if is_wide:
            x = fh.asarray(np.random.default_rng(0).random((columns, rows))).T
        else:
            x = fh.random.default_rng(0).random((rows, columns))
        x = standardised(x)
        correlations = (x.T @ x).numpy() / rows
    np.testing.assert_allclose(np.diag(correlations), 1)
    assert abs(np.triu(correlations, 1)).max() < 6 / math.sqrt(rows)


@pytest.mark.slow
def test_square_matrices_of_a_workers_whole_limit_are_multiplied_factored_and_solved():
    limit = 32 * MIB
    size = math.isqrt(limit // 8)
    a = np.random.default_rng(0).standard_normal((size, size))
    with (
        fh.LocalCluster(8, threads=1, memory_limit=limit, spill_limit=0) as cluster,
        fh.connect(cluster) as session,
        fh.Mesh(session.devices()),
    ):
        x = fh.asarray(a)
        factor = fh.linalg.cholesky(x @ x.T + fh.eye(size))
        solution = fh.linalg.solve(factor.T, fh.linalg.solve(factor, fh.ones(size))).numpy()
    np.testing.assert_allclose(a @ (a.T @ solution) + solution, 1)


@pytest.mark.slow
def test_what_a_worker_sends_grows_as_the_logarithm_of_their_number():
    with fh.LocalCluster(32, threads=1) as cluster, fh.connect(cluster) as session:
        for count in (4, 8, 32):
            with fh.Mesh(session.devices()[:count]):
                x = fh.random.default_rng(0).random((count * 5000, 8))
                rounds, square = math.log2(count), 8 * 8 * 8
                with traffic(session) as sent:
                    (x.T @ x).handle.wait()
                assert (sent.bytes.max(), sent.messages.max()) == (rounds * square, rounds)
                with traffic(session) as sent:
                    fh.linalg.qr(x).Q.handle.wait()
                assert sent.bytes.max() <= 2 * rounds * square and sent.messages.max() <= 2 * rounds
