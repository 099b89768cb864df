"""`open_dataset` against xarray's own reading, and saved datasets against what was saved."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import farhand as fh

pytestmark = pytest.mark.filterwarnings("ignore:Consolidated", "ignore:.*multiple fill")

ENCODING = {
    "packed": {"dtype": "i2", "scale_factor": 0.01, "add_offset": 3.0, "_FillValue": -999},
    "narrow": {"dtype": "i2", "scale_factor": np.float32(0.1), "_FillValue": -1},
}
WRITERS = {
    "4.nc": lambda data, path: data.to_netcdf(path, engine="netcdf4", unlimited_dims="time"),
    "3.nc": lambda data, path: data.to_netcdf(path, format="NETCDF3_64BIT", unlimited_dims="time"),
    "2.zarr": lambda data, path: data.to_zarr(path, zarr_format=2),
    "3.zarr": lambda data, path: data.to_zarr(path, zarr_format=3),
}


def weather(days=40):
    rng = np.random.default_rng(0)
    field = rng.normal(size=(days, 11, 13))
    field[rng.random(field.shape) < 0.1] = np.nan
    axes = "time", "lat", "lon"
    variables = {
        "plain": (axes, field.astype("f4"), {"units": "K", "range": [1.5, 2.5]}),
        "packed": (axes, field),
        "narrow": (axes, abs(field)),
        "land": (axes[1:], rng.random((11, 13)) < 0.5),
        "count": ("time", np.arange(days, dtype="i4")),
        "crs": ((), np.int32(7)),
    }
    coords = {
        "time": pd.date_range("2001-01-01", periods=days),
        "lat": np.linspace(60, -60, 11),
        "lon": np.arange(13.0),
        "city": ("lon", [f"é{n}" for n in range(13)]),
    }
    data = xr.Dataset(variables, coords, {"title": "weather"})
    for name, encoding in ENCODING.items():
        data[name].encoding = dict(encoding)
    return data


def check(ours, theirs):
    fetched = ours.copy()
    for name, x in ours.data_vars.items():
        assert isinstance(x.data, fh.Tensor)
        assert x.dtype == theirs[name].dtype
        fetched[name] = x.copy(data=x.data.numpy())
    xr.testing.assert_identical(fetched, theirs.load())


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.sampled
def test_a_dataset_is_what_xarray_reads(folder, place, name):
    WRITERS[name](weather(), folder / name)
    path, theirs = f"{folder.name}/{name}", xr.open_dataset(folder / name)
    ours = fh.io.open_dataset(path, device=place)
    some = {"time": slice(30, 2, -3), "lat": 4, "lon": [5, 1]}
    check(ours[["packed"]].isel(some), theirs[["packed"]].isel(some))
    check(ours, theirs)
    assert ours.plain.data.device is place
    raw = fh.io.open_dataset(path, device=place, mask_and_scale=False)
    check(raw[["packed"]], xr.open_dataset(folder / name, mask_and_scale=False)[["packed"]])


def test_unsigned_bytes_and_several_missing_values(folder, place):
    values = np.arange(-128, 128, dtype="i1")
    variables = {
        "a": ("x", values, {"_Unsigned": "true", "_FillValue": np.int8(-1), "scale_factor": 0.5}),
        "b": ("x", values.astype("i4"), {"missing_value": np.array([3, 4], "i4")}),
        "c": ("x", values, {"_Unsigned": "true"}),
    }
    xr.Dataset(variables).to_netcdf(folder / "a.nc")
    check(fh.io.open_dataset(f"{folder.name}/a.nc", device=place), xr.open_dataset(folder / "a.nc"))


def test_a_pattern_is_joined_by_its_coordinates(folder, place):
    data = weather()
    data.packed.encoding = {}
    for name, days in {"c": slice(9), "a": slice(9, 10), "b": slice(10, None)}.items():
        data.isel(time=days).drop_vars("count").to_netcdf(folder / f"{name}.nc")
    data[["count"]].to_netcdf(folder / "other.nc")
    data.to_netcdf(folder / "whole.cdf")
    theirs = xr.open_dataset(folder / "whole.cdf")
    ours = fh.io.open_dataset(f"{folder.name}/*.nc", device=place)
    check(ours.isel(time=slice(None, None, -4)), theirs.isel(time=slice(None, None, -4)))
    check(ours, theirs)
    with pytest.raises(fh.errors.MissingFileError, match="no file fits"):
        fh.io.open_dataset(f"{folder.name}/*.zarr", device=place)
    with pytest.raises(ValueError, match="overlap"):
        fh.io.open_dataset([f"{folder.name}/{x}.nc" for x in "bcb"], device=place)


def test_only_what_is_used_is_read(folder, session):
    days = {"time": np.arange(64)}
    xr.Dataset({x: (("time", "x"), np.ones((64, 8192))) for x in "ab"}, days).to_netcdf(
        folder / "a.nc"
    )
    device = session.devices()[0]
    before = session.stats(str(device.task)).file_bytes_read
    data = fh.io.open_dataset(f"{folder.name}/a.nc", device=device)
    assert "a " in repr(data)
    assert data.a.sel(time=slice(0, 7)).sum().item() == 8 * 8192
    assert session.stats(str(device.task)).file_bytes_read - before < 1 << 20
    fh.io.save(f"{folder.name}/a.nc", data.isel(time=[0, 1]) * 2, device=device)
    data = fh.io.open_dataset(f"{folder.name}/a.nc", device=device)
    fh.io.save(f"{folder.name}/a.nc", data[["a", "b"]].assign(b=data.a), device=device)
    with pytest.raises(fh.errors.FileError, match="changed since it was opened"):
        data.b.load()


@pytest.mark.parametrize(("name", "version"), [("a.nc", 3), ("a.zarr", 2), ("a.zarr", 3)])
@pytest.mark.sampled
def test_a_saved_dataset_opens_in_xarray(folder, place, name, version):
    data = weather()
    ours = data.copy(data={k: fh.asarray(x.values, device=place) for k, x in data.items()})
    fh.io.save(f"{folder.name}/{name}", ours, zarr_format=version)
    xr.testing.assert_identical(xr.open_dataset(folder / name).load(), data)
    assert [path.name for path in folder.iterdir()] == [name]
