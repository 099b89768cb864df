"""Fits a trend to measurements with gaps and outliers, and a decay by Gauss-Newton steps."""

import numpy as np

t = np.linspace(0, 5, 60)
measured = 3 * np.exp(-0.7 * t) + 0.02 * np.sin(37 * t)
measured[[7, 31]] = np.nan
measured[18] += 2

gaps = np.isnan(measured)
measured[gaps] = np.interp(t[gaps], t[~gaps], measured[~gaps])
residual = measured - np.polyval(np.polyfit(t, measured, 4), t)
outliers = np.flatnonzero(np.abs(residual) > 10 * np.median(np.abs(residual)))
t, measured = np.delete(t, outliers), np.delete(measured, outliers)
trend, covariance = np.polyfit(t, measured, 3, cov=True)

guess = np.array([2.0, 0.5])
for _ in range(4):
    decay = np.exp(-guess[1] * t)
    jacobian = np.column_stack([decay, -guess[0] * t * decay])
    guess += np.linalg.lstsq(jacobian, measured - guess[0] * decay, rcond=None)[0]

turning = np.sort_complex(np.roots(np.polyder(trend)))
results = outliers, trend, np.sqrt(np.diag(covariance)), guess, turning
