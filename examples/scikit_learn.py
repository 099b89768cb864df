"""scikit-learn and SciPy, unchanged, on digits that live in a worker's memory.

Each model is fitted twice, on NumPy arrays and on remote tensors, and the answers are compared.
It starts a cluster on this machine, unless FARHAND_COORDINATOR names one.
"""

import contextlib
import os

os.environ["SCIPY_ARRAY_API"] = "1"  # SciPy reads this when it is first imported

import numpy as np
import sklearn
from scipy.special import softmax
from scipy.stats import zscore
from sklearn.datasets import load_digits
from sklearn.decomposition import PCA
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.mixture import GaussianMixture

import farhand as fh

WORKER = "/job:worker/task:0"


def analyse(images, labels):
    """Yields results by name. Nothing here knows what kind of array it was given."""
    yield "PCA", PCA(10, svd_solver="full").fit(images).components_
    yield "Ridge", Ridge(solver="svd").fit(images, labels).coef_
    yield "LinearDiscriminantAnalysis", LinearDiscriminantAnalysis().fit(images, labels).coef_
    yield "LogisticRegression", LogisticRegression(C=0.01).fit(images, labels).coef_
    mixture = GaussianMixture(10, init_params="random", reg_covar=1.0, random_state=0)
    yield "GaussianMixture", mixture.fit(images * 16).means_
    yield "softmax", softmax(images, axis=1)
    yield "zscore", zscore(images, axis=1)


def main():
    pixels, labels = load_digits(return_X_y=True)
    images = pixels / 16
    expected = dict(analyse(images, labels))

    address = os.environ.get("FARHAND_COORDINATOR")
    cluster = contextlib.nullcontext(address) if address else fh.LocalCluster(1)
    with cluster as target, fh.connect(target), sklearn.config_context(array_api_dispatch=True):
        remote = fh.asarray(images, device=WORKER), fh.asarray(labels, device=WORKER)
        for name, result in analyse(*remote):
            error = np.abs(result.numpy() - expected[name]).max()
            print(f"{name:27} {result.shape!s:11} on {result.device}, {error:.0e} from NumPy's")


if __name__ == "__main__":
    main()
