"""A GPT's training step beside torch's: on one worker, and fully sharded on two.

The model is that of `examples/gpt.py`: 4 layers of width 128, 16 rows of 128 tokens, dropout and
Adam. Each step's loss is read. `python -m benchmarks.checks.training [whole] [sharded]` runs it
alone.
"""

from __future__ import annotations

import importlib.util
import runpy
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import farhand as fh
from benchmarks.network import free_port
from benchmarks.timing import FULL, Effort, median_seconds

GPT = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "gpt.py"))
WORDS, LENGTH, WIDTH, LAYERS, ROWS = 256, 128, 128, 4, 16
RANKS = 2


def _steps(effort: Effort, place: Callable[[Any], Any]) -> dict[str, float]:
    length = max(effort.sized(LENGTH), 2)
    weights = GPT["new_weights"](WORDS, length, WIDTH, LAYERS, place=place)
    tokens, optimizer = place(GPT["batch"](0, ROWS, length, WORDS)), fh.optim.Adam()

    def step(tokens: fh.Tensor) -> fh.Tensor:
        loss, gradients = fh.value_and_grad(GPT["loss"])(weights, tokens)
        optimizer.apply(gradients, weights)
        return loss  # type: ignore[no-any-return]

    def timed(step: Callable[[fh.Tensor], fh.Tensor]) -> float:
        float(step(tokens))
        return median_seconds(lambda: float(step(tokens)), 2 * effort.budget)

    return {"eager": timed(step), "traced": timed(fh.function(step))}


def _whole(effort: Effort) -> dict[str, float]:
    with (
        fh.LocalCluster(1) as cluster,
        fh.connect(cluster) as session,
        fh.device(session.devices()[0]),
    ):
        return _steps(effort, fh.asarray)


def _sharded(effort: Effort) -> dict[str, float]:
    with (
        fh.LocalCluster(RANKS, threads=1) as cluster,
        fh.connect(cluster) as session,
        fh.Mesh(session.devices()) as mesh,
    ):
        return _steps(effort, lambda x: mesh.shard(x, "all"))


def _on_torch(effort: Effort, ranks: int) -> float:
    """Runs in processes of its own, whose spinning threads are gone before Farhand's turn."""
    command = [sys.executable, "-m", "benchmarks.peers.torch_gpt"]
    sizes = [WORDS, max(effort.sized(LENGTH), 2), WIDTH, LAYERS, ROWS]
    arguments = [ranks, free_port(), 2 + round(8 * effort.budget), *sizes]
    processes = [
        subprocess.Popen([*command, *map(str, [rank, *arguments])], stdout=subprocess.PIPE)
        for rank in range(ranks)
    ]
    try:
        return max([float(process.communicate(timeout=120)[0]) for process in processes])
    finally:
        for process in processes:
            process.kill()


_SETTINGS = {"whole": (_whole, 1), "sharded": (_sharded, RANKS)}


def measure(effort: Effort, *names: str) -> dict[str, float]:
    figures = {}
    for name in names or _SETTINGS:
        ours, ranks = _SETTINGS[name]
        figures |= {f"{name} {way}": seconds for way, seconds in ours(effort).items()}
        if importlib.util.find_spec("torch"):
            figures[f"{name} torch"] = _on_torch(effort, ranks)
    return figures


if __name__ == "__main__":
    print(measure(FULL, *sys.argv[1:]))
