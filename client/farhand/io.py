"""Loading and saving `.npy`, `.npz` and `.safetensors` files on the device that has the tensors.

On a worker, a path is relative to its `--data-root`, and no data passes through this process.
On the local device it is any path or URL, as it would be for NumPy.
"""

from farhand._files.tensors import describe, load, save

__all__ = ["describe", "load", "save"]
