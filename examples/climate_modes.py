"""Finds the leading modes of forty years of sea temperature with xarray, and draws them.

The dataset is made up, and larger than either worker's memory. The workers read it from a Zarr
store, and only what is drawn comes to this process.

    python examples/climate_modes.py modes.png
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import xarray as xr
from matplotlib.figure import Figure

import farhand as fh

WORKERS = 2
MEMORY_LIMIT = 384 << 20
MONTHS, LATITUDES = 480, 360  # with twice as many longitudes, 498 MB
BAND = 12  # latitudes in a chunk


def planted(time, lat, lon):
    """Returns the two modes that are hidden in the data, each as a series and a map."""
    years = xr.DataArray(np.arange(time.size) / 12, {"time": time})
    tongue = np.exp(-((lat / 15) ** 2) - ((lon - 220) / 50) ** 2)
    seesaw = np.exp(-(((lat - 45) / 15) ** 2)) * np.sin(np.deg2rad(2 * lon))
    return [(3 * np.sin(2 * np.pi * years / 4.3), tongue), (np.sin(2 * np.pi * years / 11), seesaw)]


def write_dataset(path, latitudes=LATITUDES):
    """Writes the store a band at a time, so that this process never holds it."""
    time = pd.date_range("1985-01-01", periods=MONTHS, freq="MS")
    lon = np.linspace(0, 360, 2 * latitudes, endpoint=False)
    rng = np.random.default_rng(0)
    for number, lat in enumerate(np.linspace(-89, 89, latitudes).reshape(-1, BAND)):
        noise = rng.random((MONTHS, BAND, lon.size), np.float32)
        sst = xr.DataArray(noise, {"time": time, "lat": lat, "lon": lon}, name="sst")
        seasons = np.sin(np.deg2rad(30 * sst.time.dt.month)) * sst.lat / 15
        sst += (seasons + 28 * np.cos(np.deg2rad(sst.lat))).astype("float32")
        for series, pattern in planted(time, sst.lat, sst.lon):
            sst += series.astype("float32") * pattern.astype("float32")
        first = {"encoding": {"sst": {"chunks": (24, BAND, lon.size), "compressors": None}}}
        sst.to_zarr(path, consolidated=False, **({"append_dim": "lat"} if number else first))


def anomalies(sst):
    months = sst.groupby("time.month")
    return (months - months.mean()).drop_vars("month")


def leading_modes(anomaly, count=2):
    """Returns each mode's map, series and share of the variance."""
    weighted = (anomaly * np.sqrt(np.cos(np.deg2rad(anomaly.lat))).astype(anomaly.dtype)).data
    covariance = xr.DataArray(np.tensordot(weighted, weighted, ((1, 2), (1, 2)))).to_numpy()
    variances, vectors = np.linalg.eigh(covariance)  # of only months by months
    leading = vectors[:, : -count - 1 : -1] * len(vectors) ** 0.5
    series = xr.DataArray(leading, {"time": anomaly.time, "mode": np.arange(1, count + 1)})
    maps = xr.dot(series, anomaly, dim="time") / anomaly.sizes["time"]
    return maps, series, variances[::-1][:count] / variances.sum()


def draw(maps, series, shares, path):
    figure = Figure((11, 3 * len(shares)), layout="constrained")
    rows = figure.subplots(len(shares), 2)
    for (left, right), mode, share in zip(rows, maps.mode.values, shares, strict=True):
        maps.sel(mode=mode).plot.imshow(ax=left, center=0)
        series.sel(mode=mode).plot(ax=right)
        left.set_title(f"mode {mode}: {share:.0%} of the variance")
    figure.savefig(path)


def main(picture="modes.png", latitudes=LATITUDES):
    with tempfile.TemporaryDirectory(dir=Path(picture).parent) as root:
        write_dataset(Path(root, "sst.zarr"), latitudes)
        with (
            fh.LocalCluster(WORKERS, memory_limit=MEMORY_LIMIT, data_root=root) as cluster,
            fh.connect(cluster, fetch_policy="explicit") as session,
            fh.Mesh(session.devices()),
        ):
            sst = fh.io.open_dataset("sst.zarr").sst
            maps, series, shares = leading_modes(anomalies(sst))
            draw(maps, series, shares, picture)
    print("shares of the variance:", *(f"{share:.3f}" for share in shares))


if __name__ == "__main__":
    main(*sys.argv[1:2])
