"""Eager JAX on gloo, whose compiler chooses every layout but those of the inputs."""

from __future__ import annotations

import os
from typing import Any

import jax
from jax.experimental.multihost_utils import sync_global_devices
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from benchmarks.arrays.ranks import Ranks


class Jax(Ranks):
    xp = jax.numpy

    def join(self, rank: int, port: int) -> None:
        cores = sorted(os.sched_getaffinity(0))
        os.sched_setaffinity(0, {cores[rank % len(cores)]})  # by which XLA sizes its thread pool
        jax.config.update("jax_platforms", "cpu")
        jax.config.update("jax_enable_x64", True)
        jax.config.update("jax_cpu_collectives_implementation", "gloo")
        address = f"127.0.0.1:{port}"
        jax.distributed.initialize(address, 2, rank, coordinator_bind_address=address)
        self._mesh = Mesh(jax.devices(), ("rows",), axis_types=(AxisType.Auto,))

    def barrier(self) -> None:
        sync_global_devices("settle")

    def place(self, array: Any, *, is_large: bool) -> Any:
        sharding = NamedSharding(self._mesh, PartitionSpec("rows") if is_large else PartitionSpec())
        placed = jax.make_array_from_callback(array.shape, sharding, array.__getitem__)
        return placed.block_until_ready()
