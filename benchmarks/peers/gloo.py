"""torch.distributed's all-reduce, on its gloo backend, between two processes."""

from __future__ import annotations

import json
import subprocess
import sys

from benchmarks.harness import free_port, median_seconds


def all_reduce_seconds(nbytes: int, count: int) -> float:
    """Returns the time for `count` all-reduces of float32s, one after another."""
    arguments = [str(free_port()), str(nbytes), str(count)]
    ranks = [
        subprocess.Popen([sys.executable, "-m", __name__, rank, *arguments], stdout=subprocess.PIPE)
        for rank in "01"
    ]
    return float(max(json.loads(rank.communicate(timeout=600)[0]) for rank in ranks))


def _run_rank(rank: int, port: int, nbytes: int, count: int) -> None:
    import torch
    import torch.distributed as distributed

    torch.set_num_threads(1)  # as torchrun does, and as each of Farhand's workers has here
    address = f"tcp://127.0.0.1:{port}"
    distributed.init_process_group("gloo", init_method=address, rank=rank, world_size=2)
    x = torch.zeros(nbytes // 4)

    def work() -> None:
        for _ in range(count):
            distributed.all_reduce(x)

    print(json.dumps(median_seconds(work, 9)))
    distributed.destroy_process_group()


if __name__ == "__main__":
    _run_rank(*map(int, sys.argv[1:]))
