"""Loading and saving files on the device that has the tensors.

The formats are `.npy`, `.npz`, `.safetensors`, Zarr, HDF5, NetCDF and Parquet.

On a worker, a path is relative to its `--data-root`, and no data passes through this process.
On the local device it is any path or URL, as it would be for NumPy.
"""

from farhand._files.tensors import (
    describe,
    describe_async,
    load,
    load_async,
    open_dataset,
    save,
    save_async,
)

__all__ = ["describe", "describe_async", "load", "load_async", "open_dataset", "save", "save_async"]
