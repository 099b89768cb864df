"""A variable that is yet to be read stays on the workers, as a tensor does."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import farhand as fh


@pytest.mark.parametrize(
    "operation",
    [
        lambda t: t.interp(lon=[0.5, 17.25]),
        lambda t: t.rolling(time=3).mean(),
        lambda t: t.groupby("time.month") - t.groupby("time.month").first(),
        lambda t: t.sel(lon=xr.DataArray([[3, 1]], dims=["a", "b"])),
    ],
)
def test_an_operation_brings_no_data(folder, place, session, monkeypatch, operation):
    coords = {"time": pd.date_range("2000", periods=60), "lon": np.arange(100)}
    t = xr.DataArray(np.random.default_rng(0).random((60, 100)), coords, name="t")
    t.to_netcdf(folder / "t.nc", engine="h5netcdf")
    monkeypatch.setattr(session, "fetch_policy", "explicit")
    found = operation(fh.io.open_dataset(f"{folder.name}/t.nc", device=place).t)
    assert isinstance(found.data, fh.Tensor)
    xr.testing.assert_allclose(found.as_numpy(), operation(t))


def test_a_variable_larger_than_a_message_is_read(folder, session):
    """Recovery tells the client what a file op gave, unless it can be read again."""
    t = xr.DataArray(np.broadcast_to(np.uint8(1), (70, 1 << 20)), dims=["y", "x"], name="t")
    t.to_zarr(folder / "t.zarr", consolidated=False)
    opened = fh.io.open_dataset(f"{folder.name}/t.zarr", device=session.devices()[0])
    assert opened.t.data.all()
