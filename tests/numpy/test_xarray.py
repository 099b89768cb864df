"""Everyday xarray gives what it does on NumPy's arrays, with no download and no gather."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import farhand as fh
from tests.marks import slow
from tests.support import W0

rng = np.random.default_rng(0)
VALUES = rng.normal(15, 5, (96, 6, 8))
GAPPY = np.where(rng.random(VALUES.shape) < 0.1, np.nan, VALUES)
COORDS = {
    "time": pd.date_range("2000-01-01", periods=96, freq="10D"),
    "lat": np.linspace(75, -75, 6),
    "lon": np.arange(0.0, 360, 45),
}
STATIONS = {
    "lat": xr.DataArray([10.0, -33.0, 80.0, 45.0], dims="station"),
    "lon": xr.DataArray([20.0, 151.0, 3.0, 90.0], dims="station"),
}


def weights(t):
    return np.cos(np.deg2rad(t.lat))


def assigned(t):
    t = t.copy()
    t.loc[{"lon": 45.0}] = 0
    t[3] += 1
    t[{"time": [1, 5], "lon": [2, 7]}] = -1
    t.loc[
        {"lat": xr.DataArray([75, 15.0], dims="at"), "lon": xr.DataArray([0, 90.0], dims="at")}
    ] = 9
    return t


# `t` has gaps, and `u` has none.
OPERATIONS = """
t.mean("time")
t.mean()
t.sum(["lat", "lon"], min_count=44)
t.std("time", ddof=1)
t.var("lon")
u.std("time", ddof=1, skipna=False)
t.max("time") - t.min("time")
t.median("time")
t.quantile([0.1, 0.9], "time")
u.quantile(0.3, "lon", method="nearest", skipna=False)
t.prod("lat")
t.count("time")
t.argmax("time")
t.idxmin("lon")
(t > 20).any("time") & t.notnull().all("lon")
t.cumsum("time")
t.cumulative("lon").max()
t.diff("time")
t.shift(time=2)
t.roll(lon=3, roll_coords=True)
t.differentiate("lat")
t.differentiate("time", datetime_unit="D")
u.integrate("lon")
u.cumulative_integrate("lon")
t.groupby("time.month").mean()
t.groupby("time.season").max()
t.groupby("time.year").std()
t.groupby("time.month") - t.groupby("time.month").mean()
t.groupby("time.year").map(lambda year: year / year.max("time"))
t.groupby("time.year").first()
t.groupby("time.year").quantile(0.5)
t.groupby_bins("lat", [-90, 0, 90]).mean()
t.resample(time="QS").mean()
t.resample(time="YS").last()
t.resample(time="5D").ffill()
u.resample(time="5D").interpolate("linear")
t.rolling(time=5, center=True, min_periods=2).mean()
t.rolling(time=4).sum()
t.rolling(time=3, lon=2).max()
t.rolling(time=6, min_periods=3).std()
t.rolling(time=3).construct("window")
t.coarsen(lat=2, lon=2).mean()
t.coarsen(time=7, boundary="pad").max()
t.weighted(weights(t)).mean(["lat", "lon"])
t.weighted(weights(t)).std("lat")
t.where(t > 15)
t.where(t.lat > 0, drop=True)
xr.where(t > 15, t, -u)
t.fillna(t.mean("time"))
t.clip(10, 20).round(1)
t.isin([VALUES[0, 0, 0]])
t.astype("float32")
np.log(abs(t)) ** 2 + t.lat
t.sel(time="2001")
t.sel(lat=slice(50, -20))
t.sel(STATIONS, method="nearest")
t.sel(time=t.time.dt.month.isin([6, 7]))
t.isel(time=[5, 90, 2], lon=[1, 0])
t.drop_vars("time").isel(time=u.argmax("time"))
t.drop_sel(lon=[0.0, 90.0])
t.sortby("lat")
t.reindex(lon=[0.0, 1.0, 45.0])
t.isel(time=slice(50)) - u.isel(time=slice(20, None))
t.isel(time=slice(50)).combine_first(u)
xr.concat([t[:40], u[60:]], "time")
xr.concat([t, u], "member").mean("member")
xr.merge([t.rename("t"), u.rename("u")]).mean("lon").to_dataarray()
xr.Dataset({"t": t, "u": u}).groupby("time.season").mean().u
t.interp(lat=[-80, -15.0, 3, 60])
t.interp(lat=12.5, lon=np.arange(0, 300, 20))
t.interp(STATIONS)
t.interp(STATIONS, method="nearest")
t.interp(time=pd.date_range("2000-02-03", periods=30, freq="17D"))
t.interp(lon=[-10, 400], kwargs={"fill_value": "extrapolate"})
t.interp(lon=[-10, 10, np.nan], kwargs={"fill_value": 0})
t.interp(lat=t.lon / 10)
u.interp(lon=[10, 100, 400], method="cubic")
u.astype(int).interp_like(t.coarsen(lon=2).mean(), method="nearest")
t.transpose("lon", "time", "lat")
t.stack(point=["lat", "lon"])
t.stack(point=["lat", "lon"]).unstack()
t.expand_dims(member=2)
t.mean("time").broadcast_like(t)
t.pad(lon=1, mode="wrap")
t.pad(time=(1, 2))
xr.dot(u, u.mean("time"), dim=["lat", "lon"])
xr.corr(t, u.shift(time=1), "time")
xr.cov(t, u, "time")
u.polyfit("lon", 1, skipna=False).polyfit_coefficients
xr.full_like(t, 2) + xr.zeros_like(t)
xr.apply_ufunc(np.hypot, t, u)
t.compute().load().copy(deep=True)
assigned(t)
""".strip().splitlines()


def arrays(convert):
    return {
        name: xr.DataArray(convert(values), COORDS, attrs={"units": "K"})
        for name, values in (("t", GAPPY), ("u", VALUES))
    }


@pytest.fixture(params=[slow("worker"), "mesh"])
def given(request, session, monkeypatch):
    monkeypatch.setattr(session, "fetch_policy", "explicit")
    monkeypatch.setattr("farhand._sharding.device.GATHER_BYTES", VALUES.nbytes // 2)
    place = W0 if request.param == "worker" else fh.Mesh(session.devices()[:2], min_shard_bytes=512)
    return lambda: arrays(lambda values: fh.asarray(values, device=place))


def fetched(result):
    assert isinstance(result.data, fh.Tensor)
    assert result.data.device._owner is not None
    return result.copy(data=result.data.numpy())


@pytest.mark.filterwarnings("error::farhand.errors.GatherWarning", "ignore::RuntimeWarning")
@pytest.mark.parametrize("operation", OPERATIONS)
def test_an_operation_keeps_its_data_on_the_workers(given, operation):
    found = fetched(eval(operation, globals() | given()))
    expected = eval(operation, globals() | arrays(np.copy))
    xr.testing.assert_allclose(found, expected, rtol=1e-9)
    assert (found.dtype, found.attrs) == (expected.dtype, expected.attrs)


def test_gaps_are_filled_without_bottleneck(given):
    t, table = given()["t"], pd.DataFrame(GAPPY.reshape(96, -1))
    for found, expected in (
        (t.ffill("time"), table.ffill()),
        (t.bfill("time", 1), table.bfill(limit=1)),
    ):
        np.testing.assert_array_equal(fetched(found).data.reshape(96, -1), expected)


@pytest.mark.parametrize(
    "operation",
    [
        't.idxmax("time")',
        't.isel(time=u.argmax("time"))',
        't.where(t.mean(["lat", "lon"]) > 15, drop=True)',
        't.dropna("time", thresh=44)',
        't.groupby((u.mean(["lat", "lon"]) > 15).rename("warm")).mean()',
    ],
)
def test_labels_that_values_pick_are_fetched_but_not_the_data(session, operation):
    tensors = arrays(lambda values: fh.asarray(values, device=W0))
    before = session.stats(W0).bytes_to_clients
    found = eval(operation, tensors)
    assert session.stats(W0).bytes_to_clients - before < VALUES.nbytes / 8
    xr.testing.assert_allclose(found.as_numpy(), eval(operation, arrays(np.copy)))
