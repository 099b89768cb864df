"""Leapfrog steps of stars on a spiral, and what they conserve."""

import numpy as np

count, dt = 24, 0.01
turn = np.linspace(0, 6 * np.pi, count)
radius = np.geomspace(0.5, 3, count)
position = np.c_[radius * np.cos(turn), radius * np.sin(turn), 0.1 * np.sin(5 * turn)]
velocity = np.cross([0, 0, 1.0], position) / radius[:, np.newaxis]
mass = np.full(count, 1 / count)


def acceleration(position):
    offset = position[None] - position[:, None]
    distance = np.linalg.norm(offset, axis=-1)
    np.fill_diagonal(distance, np.inf)
    return np.einsum("ijk,ij,j->ik", offset, distance**-3, mass)


for _ in range(5):
    velocity += dt / 2 * acceleration(position)
    position += dt * velocity
    velocity += dt / 2 * acceleration(position)

first, second = np.triu_indices(count, 1)
gaps = np.linalg.norm(position[first] - position[second], axis=1)
energy = np.sum(mass * np.vecdot(velocity, velocity)) / 2 - np.sum(
    mass[first] * mass[second] / gaps
)
spin = np.average(np.cross(position, velocity), axis=0, weights=mass)
results = position, energy, spin
