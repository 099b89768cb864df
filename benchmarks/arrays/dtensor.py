"""torch's DTensor on gloo."""

from __future__ import annotations

import os
from typing import Any

from benchmarks.arrays.ranks import Ranks
from benchmarks.arrays.system import with_names

os.environ["THP_MEM_ALLOC_ENABLE"] = "1"  # huge pages for large tensors, as NumPy asks for

import torch
from torch import distributed
from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh


class DTensor(Ranks):
    xp = with_names(torch, astype=lambda x, dtype: x.to(dtype), sort=lambda x: torch.sort(x).values)

    def join(self, rank: int, port: int) -> None:
        torch.set_num_threads(1)
        address = f"tcp://127.0.0.1:{port}"
        distributed.init_process_group("gloo", init_method=address, rank=rank, world_size=2)
        self._mesh = init_device_mesh("cpu", (2,))

    def barrier(self) -> None:
        distributed.barrier()

    def place(self, array: Any, *, is_large: bool) -> Any:
        layout = [Shard(0) if is_large else Replicate()]
        return distribute_tensor(torch.from_numpy(array), self._mesh, layout, src_data_rank=None)

    def read(self, scalar: Any) -> float:
        return float(scalar.full_tensor())
