"""The levels of a particle in a double well, and a wave packet by split steps."""

import numpy as np

x, dx = np.linspace(-5, 5, 64, endpoint=False, retstep=True)
potential = np.piecewise(x, [np.abs(x) < 1], [lambda x: 2 - x**2, lambda x: (abs(x) - 2) ** 2])
hamiltonian = -(np.eye(64, k=1) + np.eye(64, k=-1)) / (2 * dx**2)
hamiltonian[np.diag_indices_from(hamiltonian)] += 1 / dx**2 + potential
levels, states = np.linalg.eigh(hamiltonian)

psi = np.exp(-((x + 2) ** 2) + 1j * x).astype(np.complex128)
psi /= np.sqrt(np.vdot(psi, psi).real)
k = 2 * np.pi * np.fft.fftfreq(64, dx)
for _ in range(8):
    psi = np.fft.ifft(np.exp(-0.025j * k**2) * np.fft.fft(np.exp(-0.05j * potential) * psi))

results = levels[:4], np.abs(states[:, :4].T @ psi) ** 2, np.real(np.conj(psi) @ (x * psi))
