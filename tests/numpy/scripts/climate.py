"""Monthly anomalies of a field with missing cells, and their leading modes."""

import numpy as np

months = np.arange(48)
latitude, longitude = np.meshgrid(np.linspace(-60, 60, 6), np.arange(0, 360, 45), indexing="ij")
season = np.cos(2 * np.pi * months / 12)[:, None, None] * np.sin(np.deg2rad(latitude))
wave = np.sin(np.add.outer(0.37 * months, np.radians(longitude))) * np.cos(np.radians(latitude))
field = 15 + 10 * season + wave + 0.01 * months[:, None, None]
field[::5, 2, 3] = np.nan

climatology = np.nanmean(field.reshape(4, 12, 6, 8), axis=0)
anomaly = field - np.tile(climatology, (4, 1, 1))
extremes = np.nanpercentile(anomaly, [10, 90], axis=0)
weighted = np.nan_to_num(anomaly) * np.sqrt(np.cos(np.radians(latitude)))
u, s, vt = np.linalg.svd(weighted.reshape(len(months), -1), full_matrices=False)
seasons = np.add.reduceat(np.nanstd(anomaly, axis=(1, 2)), np.arange(0, 48, 3)) / 3
results = extremes, s[:3] ** 2 / np.sum(s**2), np.abs(vt[0]), seasons, np.corrcoef(anomaly[:, 0].T)
