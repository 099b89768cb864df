"""Heat in a plate with a hot disc and an insulated wall, by explicit finite differences."""

import numpy as np

n, diffusivity = 32, 0.2
y, x = np.mgrid[0 : 1 : n * 1j, 0 : 1 : n * 1j]
u = np.where(np.hypot(x - 0.4, y - 0.5) < 0.2, 100.0, 20.0)
energy = []
for _ in range(12):
    ghost = np.pad(u, 1, mode="edge")
    u += diffusivity * (
        ghost[2:, 1:-1] + ghost[:-2, 1:-1] + ghost[1:-1, 2:] + ghost[1:-1, :-2] - 4 * u
    )
    u[:, -1] = 20
    energy.append(np.trapezoid(np.trapezoid(u, x[0]), y[:, 0]))

flux_y, flux_x = np.gradient(u, y[:, 0], x[0], edge_order=2)
results = u, np.array(energy), np.hypot(flux_x, flux_y), np.unravel_index(np.argmax(u), u.shape)
