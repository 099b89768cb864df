"""No download is silent, and pandas and SciPy get right answers from tensors."""

import io
import subprocess
import sys
import warnings

import numpy
import pandas as pd
import pytest
import xarray as xr
from matplotlib.figure import Figure
from scipy import ndimage

import farhand as fh
import farhand.numpy as np
from farhand.errors import FetchWarning
from tests.support import W0

IMPLICIT = {
    "numpy.asarray": numpy.asarray,
    "from_dlpack": numpy.from_dlpack,
    "NumPy's apply_along_axis": lambda x: np.apply_along_axis(len, 0, x),
    "NumPy's savez": lambda x: np.savez(io.BytesIO(), x=x),
    "scipy.ndimage._measurements.minimum, through": ndimage.minimum,
    "xarray.core.dataarray.DataArray.to_pandas, through": lambda x: xr.DataArray(x).to_pandas(),
}


@pytest.fixture(params=["worker", "mesh"])
def place(request, session):
    return W0 if request.param == "worker" else fh.Mesh(session.devices()[:2], min_shard_bytes=0)


@pytest.fixture
def explicit(session, monkeypatch):
    monkeypatch.setattr(session, "fetch_policy", "explicit")


def test_a_large_download_warns_once_for_a_line_of_the_users(session):
    x = fh.zeros(17 << 20, fh.uint8, device=W0)
    with warnings.catch_warnings(record=True, action="always") as caught:
        numpy.asarray(x[: 16 << 20])
        x.numpy(), x.to_numpy(), fh.fetch([x]), xr.DataArray(x).to_numpy()
        first = sys._getframe().f_lineno + 2
        for size in len(x), len(x) - 1:
            numpy.asarray(x[:size])
        ndimage.minimum(x)
    assert [(w.category, w.filename, w.lineno) for w in caught] == [
        (FetchWarning, __file__, first),
        (FetchWarning, __file__, first + 1),
    ]
    assert str(caught[0].message).startswith("numpy.asarray needs 17")
    assert str(caught[1].message).startswith("scipy.ndimage")


def test_a_silent_session_and_a_local_tensor_never_warn(session, monkeypatch):
    with warnings.catch_warnings(action="error"):
        assert numpy.asarray(fh.zeros(17 << 20, fh.uint8)).size
        monkeypatch.setattr(session, "fetch_policy", "silent")
        assert numpy.asarray(fh.zeros(17 << 20, fh.uint8, device=W0)).size


@pytest.mark.parametrize("name", IMPLICIT)
def test_an_explicit_session_refuses_and_names_the_function(place, explicit, name):
    with pytest.raises(fh.errors.InvalidArgumentError, match=f"{name}.* 32 B.*'explicit'"):
        IMPLICIT[name](fh.ones(4, device=place))


def test_an_explicit_session_allows_what_is_asked_for(place, explicit):
    x = fh.arange(3.0, device=place)
    assert x.numpy().tolist() == fh.fetch(x).tolist() == x.tolist() == [0, 1, 2]
    assert float(xr.DataArray(x).sum()) == numpy.asarray(x.sum()) == 3
    assert "[0., 1., 2.]" in repr(x) + repr(xr.DataArray(x))
    np.testing.assert_allclose(x, [0, 1, 2])


def test_a_download_that_cannot_fit_raises_before_it_starts(session, monkeypatch):
    monkeypatch.setattr(session, "fetch_policy", "silent")
    with pytest.raises(MemoryError, match=r"needs 8(\.0)? TiB .* has room for"):
        numpy.asarray(fh.broadcast_to(fh.ones((), device=W0), (1 << 20, 1 << 20)))


def test_a_policy_that_there_is_not_is_refused(cluster):
    with pytest.raises(fh.errors.InvalidArgumentError, match="fetch_policy is one of"):
        fh.connect(cluster, fetch_policy="never")


def test_a_plot_fetches_only_what_it_draws(session, explicit):
    t = xr.DataArray(fh.random.default_rng(0).random((500, 20, 30)).to_device(W0), dims=[*"tyx"])
    before = session.stats(W0).bytes_to_clients
    axes = Figure().subplots(2)
    image = t.isel(t=7).plot(ax=axes[0])
    (line,) = t.mean(["y", "x"]).plot(ax=axes[1])
    repr(t), t._repr_html_()
    assert session.stats(W0).bytes_to_clients - before < t.nbytes / 50
    numpy.testing.assert_array_equal(image.get_array(), t.data[7].numpy())
    numpy.testing.assert_allclose(line.get_ydata(), t.data.numpy().mean((1, 2)))


@pytest.mark.parametrize(
    "use",
    [
        lambda df, x: df[x > 1],
        lambda df, x: df.loc[x > 1, ["a"]],
        lambda df, x: df.a[x > 1].to_frame(),
        lambda df, x: df[(x > 0) & (df.a > 1)],
        lambda df, x: df.groupby(x).sum(),
        lambda df, x: df.groupby([x > 1, "b"]).mean(),
        lambda df, x: df.a.groupby(x).cumsum().to_frame(),
        lambda df, x: df.assign(c=x, d=x > 1),
        lambda df, x: df.iloc[x],
    ],
)
def test_pandas_takes_a_tensor_as_it_would_an_array(place, use):
    df = pd.DataFrame({"a": [1.0, 2, 3, 4], "b": [5, 5, 6, 6]}, index=[3, 2, 1, 7])
    x = numpy.array([2, 0, 2, 1])
    pd.testing.assert_frame_equal(use(df, fh.asarray(x, device=place)), use(df, x))


@pytest.mark.slow
@pytest.mark.parametrize("order", ["farhand as fh, pandas as pd", "pandas as pd, farhand as fh"])
def test_either_may_be_imported_first(order):
    program = f"import {order}; print(*pd.Series([1, 2, 3]).groupby(fh.asarray([0, 1, 0])).sum())"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "4 2\n"
