"""Cleans a speckled picture, finds its edges and equalises it."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

rows, columns = np.ogrid[-1:1:30j, -1:1:40j]
picture = np.uint8(127 + 120 * np.sinc(3 * np.sqrt(rows**2 + 1.3 * columns**2)))
picture.flat[::37] = 255

patches = sliding_window_view(np.pad(picture, 1, mode="reflect"), (3, 3))
clean = np.median(patches, axis=(-2, -1))
sobel = np.outer([1, 2, 1], [-1, 0, 1])
patches = sliding_window_view(clean, sobel.shape)
edges = np.hypot(np.tensordot(patches, sobel), np.tensordot(patches, np.rot90(sobel)))

levels = np.clip(np.rint(clean), 0, 255).astype(np.uint8)
shares = np.bincount(levels.ravel(), minlength=256).cumsum() / levels.size
equalised = np.take(shares, levels)
results = (
    edges,
    equalised,
    np.packbits(edges > 40.5, axis=1),
    np.dstack([levels, np.flipud(levels)]),
)
