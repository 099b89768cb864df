"""Generates text with GPT-2, whose layers are split over two workers.

Each worker reads its own weights from the model's file, and keeps its layers' keys and values.
Only token numbers pass through this process.

    python examples/gpt2.py "The meaning of life is"    # needs huggingface_hub and tokenizers
    python examples/gpt2.py --tensor-parallel           # each worker has half of every layer
    python examples/gpt2.py --compare                   # needs transformers and torch too
"""

import argparse
import json
import os
import resource
import sys
import time
from pathlib import Path

import numpy as np

import farhand as fh
from farhand import nn

WEIGHTS = "model.safetensors"
WORKERS = ["/job:worker/task:0", "/job:worker/task:1"]

# On a mesh, a worker has some heads and hidden units. Each half of a layer then ends in one sum.
COLUMNS, ROWS = (None, "all"), ("all",)
LAYOUTS = {
    "attn.c_attn.weight": COLUMNS,
    "attn.c_attn.bias": ROWS,
    "attn.c_proj.weight": ROWS,
    "mlp.c_fc.weight": COLUMNS,
    "mlp.c_fc.bias": ROWS,
    "mlp.c_proj.weight": ROWS,
}


def load_weights(prefix, device):
    """Has `device` read the tensors under `prefix`, and returns them by the rest of their names."""
    names = {}
    for key in fh.io.describe(WEIGHTS, device=device):
        name = key.removeprefix("transformer.")
        if name.startswith(prefix) and not name.endswith(".attn.bias"):  # that is a stored mask
            names[key] = name.removeprefix(prefix)
    tensors = fh.io.load(WEIGHTS, keys=names, device=device)
    return {names[key]: tensor for key, tensor in tensors.items()}


def laid_out(x, layout):
    return x.device.shard(x, *layout) if isinstance(x.device, fh.Mesh) else x


class Block:
    """One transformer layer, with the keys and values of the tokens that it has seen."""

    def __init__(self, config, number, device):
        self.device = device
        self.heads = config["n_head"]
        weights = load_weights(f"h.{number}.", device)
        for name in ("attn.c_attn.weight", "attn.c_attn.bias"):  # put each head's columns together
            x = weights[name]
            weights[name] = (
                x.reshape(*x.shape[:-1], 3, self.heads, -1).swapaxes(-3, -2).reshape(x.shape)
            )
        self.weights = {name: laid_out(x, LAYOUTS.get(name, ())) for name, x in weights.items()}
        self.epsilon = config["layer_norm_epsilon"]
        shape = (self.heads, config["n_positions"], config["n_embd"] // self.heads)
        self.keys = laid_out(fh.zeros(shape, dtype=fh.float32, device=device), ROWS)
        self.values = laid_out(fh.zeros(shape, dtype=fh.float32, device=device), ROWS)

    def __call__(self, x, start):
        """Takes a row for each of the tokens from the position `start` on."""
        with fh.device(self.device):
            x = x + self.linear("attn.c_proj", self.attend(self.norm("ln_1", x), start))
            hidden = nn.gelu(self.linear("mlp.c_fc", self.norm("ln_2", x)), approximate=True)
            return x + self.linear("mlp.c_proj", hidden)

    def attend(self, x, start):
        count, width = x.shape
        end = start + count
        projected = self.linear("attn.c_attn", x).reshape(count, self.heads, 3, -1)
        queries, keys, values = projected.transpose(2, 1, 0, 3)
        self.keys[:, start:end] = keys
        self.values[:, start:end] = values
        scores = queries @ self.keys[:, :end].mT / (width // self.heads) ** 0.5
        if count > 1:
            is_visible = fh.arange(end) <= fh.arange(start, end)[:, None]
            scores = fh.where(is_visible, scores, -np.inf)
        mixed = nn.softmax(scores) @ self.values[:, :end]
        return mixed.swapaxes(0, 1).reshape(count, width)

    def linear(self, name, x):
        return x @ self.weights[f"{name}.weight"] + self.weights[f"{name}.bias"]

    def norm(self, name, x):
        weight, bias = self.weights[f"{name}.weight"], self.weights[f"{name}.bias"]
        return nn.layer_norm(x, weight, bias, epsilon=self.epsilon)


class GPT2:
    """The first device also has the embeddings, which turn tokens into rows and back again."""

    def __init__(self, config, devices):
        self.config = config
        self.first = devices[0]
        self.words = laid_out(load_weights("wte.", self.first)["weight"], ROWS)
        self.positions = laid_out(load_weights("wpe.", self.first)["weight"], ())
        self.final_norm = load_weights("ln_f.", self.first)
        count = config["n_layer"]
        self.blocks = [Block(config, i, devices[i * len(devices) // count]) for i in range(count)]

    def __call__(self, tokens, start):
        """Returns the logits of the token that follows `tokens`."""
        x = nn.embedding(self.words, tokens) + self.positions[start : start + len(tokens)]
        for block in self.blocks:
            x = block(x, start)
        with fh.device(self.first):
            epsilon = self.config["layer_norm_epsilon"]
            return self.words @ nn.layer_norm(x[-1], **self.final_norm, epsilon=epsilon)

    def generate(self, prompt, count):
        """Yields each likeliest next token with its logits, as tensors. It waits for nothing."""
        if not 0 < len(prompt) <= self.config["n_positions"] - count:
            raise ValueError(
                f"the model takes 1 to {self.config['n_positions']} tokens in all, "
                f"not {len(prompt)} and {count} more"
            )
        tokens, start = fh.asarray(prompt, device=self.first), 0
        for _ in range(count):
            logits = self(tokens, start)
            start += len(tokens)
            tokens = fh.argmax(logits, keepdims=True)
            yield tokens[0], logits


def run_farhand(folder, prompt, count, tensor_parallel=False):
    """Returns the new tokens, their logits, and how many seconds generating them took."""
    config = json.loads((folder / "config.json").read_text())
    # Workers that take turns may each use every core.
    threads = max(os.cpu_count() // 2, 1) if tensor_parallel else os.cpu_count()
    cluster = fh.LocalCluster(2, data_root=folder, threads=threads)
    with cluster, fh.connect(cluster):
        model = GPT2(config, [fh.Mesh(WORKERS)] if tensor_parallel else WORKERS)
        fh.fetch(list(model.generate(prompt, 1)))  # to warm up
        began = time.perf_counter()
        tokens, logits = zip(*model.generate(prompt, count), strict=True)
        tokens = [int(token) for token in fh.fetch(tokens)]
        seconds = time.perf_counter() - began
        return tokens, np.stack(fh.fetch(logits)), seconds


def run_transformers(folder, prompt, count):
    """Does the same as `run_farhand`, in this process."""
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(folder)
    model.generation_config.eos_token_id = None
    inputs = torch.tensor([prompt])
    options = {"attention_mask": torch.ones_like(inputs), "do_sample": False}
    model.generate(inputs, max_new_tokens=1, **options)
    began = time.perf_counter()
    result = model.generate(
        inputs, max_new_tokens=count, output_logits=True, return_dict_in_generate=True, **options
    )
    seconds = time.perf_counter() - began
    return result.sequences[0, len(prompt) :].tolist(), torch.cat(result.logits).numpy(), seconds


def model_folder(name):
    if Path(name).is_dir():
        return Path(name)
    from huggingface_hub import snapshot_download

    # The hub's own cache is made of links that lead out of a model's folder, the data root.
    cache = Path(os.environ.get("XDG_CACHE_HOME", "~/.cache")).expanduser()
    files = ["config.json", "tokenizer.json", WEIGHTS]
    return Path(snapshot_download(name, allow_patterns=files, local_dir=cache / "farhand" / name))


def peak_megabytes():
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e6


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("prompt", nargs="?", default="In the middle of the night, the old man")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a folder, or on the hub")
    parser.add_argument("--tokens", type=int, default=48, help="how many to generate")
    parser.add_argument("--tensor-parallel", action="store_true", help="split every layer")
    parser.add_argument("--compare", action="store_true", help="run transformers too")
    arguments = parser.parse_args()

    from tokenizers import Tokenizer

    folder = model_folder(arguments.model)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    prompt = list(tokenizer.encode(arguments.prompt).ids)
    tokens, logits, seconds = run_farhand(
        folder, prompt, arguments.tokens, arguments.tensor_parallel
    )
    print(tokenizer.decode(prompt + tokens), end="\n\n")
    print(f"farhand: {len(tokens) / seconds:.1f} tokens/s")
    print(f"peak memory of this process: {peak_megabytes():.0f} MB")
    if arguments.compare:
        their_tokens, their_logits, seconds = run_transformers(folder, prompt, arguments.tokens)
        print(f"transformers: {len(their_tokens) / seconds:.1f} tokens/s")
        print(f"same tokens: {tokens == their_tokens}")
        print(f"largest difference in logits: {abs(logits - their_logits).max():.1e}")


if __name__ == "__main__":
    main()
