"""scikit-learn and SciPy on remote digits.

SciPy settles at import whether it takes other arrays, so the work runs in a process of its own.
"""

import multiprocessing
import os
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import farhand as fh
from tests.support import W0

EXAMPLE = Path(__file__).parent.parent / "examples" / "scikit_learn.py"

NAMES = [
    "PCA",
    "PCA by covariance",
    "Ridge",
    "LinearDiscriminantAnalysis",
    "LogisticRegression",
    pytest.param("GaussianMixture", marks=pytest.mark.slow),
    "softmax",
    "zscore",
]


def results(name, x, y):
    """Returns every array that fitting left on the estimator, and what it then computes."""
    from scipy import special, stats
    from sklearn import decomposition, discriminant_analysis, linear_model, mixture

    if name == "softmax":
        return {"rows": special.softmax(x, axis=1), "all": special.softmax(x)}
    if name == "zscore":
        return {"rows": stats.zscore(x, axis=1), "columns": stats.zscore(x[:, 1:8], ddof=1)}
    estimator = {
        "PCA": decomposition.PCA(10, svd_solver="full"),
        "PCA by covariance": decomposition.PCA(10, svd_solver="covariance_eigh"),
        "Ridge": linear_model.Ridge(solver="svd"),
        "LinearDiscriminantAnalysis": discriminant_analysis.LinearDiscriminantAnalysis(),
        "LogisticRegression": linear_model.LogisticRegression(C=0.01),
        "GaussianMixture": mixture.GaussianMixture(
            4, init_params="random", reg_covar=1.0, random_state=0
        ),
    }[name].fit(x, y)
    found = {key: value for key, value in vars(estimator).items() if getattr(value, "ndim", 0)}
    for method in ("predict", "predict_proba", "transform"):
        if hasattr(estimator, method):
            found[method] = getattr(estimator, method)(x)
    return found


def on_both(name, address, token):
    """Returns NumPy's results, and the worker's with the device of each."""
    os.environ["SCIPY_ARRAY_API"] = "1"
    import sklearn.datasets

    x, y = sklearn.datasets.load_digits(return_X_y=True)
    x = x if name == "GaussianMixture" else x / 16
    expected = results(name, x, y)
    with fh.connect(address, token=token), sklearn.config_context(array_api_dispatch=True):
        remote = results(name, fh.asarray(x, device=W0), fh.asarray(y, device=W0))
        devices = {key: str(value.device) for key, value in remote.items()}
        return expected, fh.fetch(remote), devices


@pytest.fixture(scope="module")
def fresh_process():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        pool.submit(int).result()
        yield pool


@pytest.mark.parametrize("name", NAMES)
def test_answers_match_numpys_and_stay_on_the_worker(cluster, fresh_process, name):
    work = fresh_process.submit(on_both, name, cluster.address, cluster.token)
    expected, actual, devices = work.result()
    assert actual.keys() == expected.keys()
    for key, device in devices.items():
        np.testing.assert_allclose(actual[key], expected[key], rtol=1e-6, atol=1e-8, err_msg=key)
        # scikit-learn makes this count with NumPy, whatever it is given.
        if key != "n_iter_":
            assert device == "/job:worker/replica:0/task:0/device:CPU:0", key


@pytest.mark.slow
def test_the_example_runs():
    done = subprocess.run([sys.executable, EXAMPLE], capture_output=True, text=True, check=True)
    lines = done.stdout.splitlines()
    assert len(lines) == 7
    for line in lines:
        assert "/job:worker" in line
        assert float(line.split()[-3]) < 1e-8
