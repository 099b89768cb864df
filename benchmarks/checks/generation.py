"""Tokens per second of `examples/gpt2.py`, beside `transformers`.

The model is as large as distilgpt2, with random weights, so that nothing is downloaded.
`python -m benchmarks.checks.generation` runs it alone.
"""

from __future__ import annotations

import importlib.util
import json
import runpy
import tempfile
from pathlib import Path

import numpy as np

import farhand as fh
from benchmarks.timing import FULL, Effort

EXAMPLE = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "gpt2.py"))
WORDS, POSITIONS, WIDTH, LAYERS, HEADS = 50257, 1024, 768, 6, 12
PROMPT, TOKENS = list(range(10)), 48


def _write_model(folder: Path, width: int) -> None:
    shapes = {"wte.weight": (WORDS, width), "wpe.weight": (POSITIONS, width)}
    layers: dict[str, tuple[int, ...]] = {"ln_1": (width,), "ln_2": (width,)}
    layers |= {"attn.c_attn": (width, 3 * width), "attn.c_proj": (width, width)}
    layers |= {"mlp.c_fc": (width, 4 * width), "mlp.c_proj": (4 * width, width)}
    parts = {f"h.{n}.{name}": shape for n in range(LAYERS) for name, shape in layers.items()}
    rng = np.random.default_rng(0)
    weights = {name: rng.random(shape, np.float32) for name, shape in shapes.items()}
    for name, shape in (parts | {"ln_f": (width,)}).items():
        weights[f"{name}.weight"] = rng.random(shape, np.float32)
        weights[f"{name}.bias"] = rng.random(shape[-1], np.float32)
    stored = {f"transformer.{name}": (x - 0.5) / 10 for name, x in weights.items()}
    fh.io.save(folder / EXAMPLE["WEIGHTS"], stored, device="/job:localhost")
    config = {"model_type": "gpt2", "n_layer": LAYERS, "n_head": HEADS, "n_embd": width}
    config |= {"n_positions": POSITIONS, "layer_norm_epsilon": 1e-5}
    (folder / "config.json").write_text(json.dumps(config))


def measure(effort: Effort) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as name:
        _write_model(folder := Path(name), HEADS * effort.sized(WIDTH // HEADS))
        count = max(effort.sized(TOKENS), 2)
        runs = {
            "by layers": EXAMPLE["run_farhand"](folder, PROMPT, count),
            "tensor-parallel": EXAMPLE["run_farhand"](folder, PROMPT, count, tensor_parallel=True),
        }
        if importlib.util.find_spec("transformers"):
            runs["transformers"] = EXAMPLE["run_transformers"](folder, PROMPT, count)
    return {name: count / seconds for name, (_, _, seconds) in runs.items()}


if __name__ == "__main__":
    print(measure(FULL))
