"""The GPT of `examples/gpt.py` in torch, with its fused attention and Adam. Prints a step's time.

As one of several ranks it is fully sharded by FSDP, a block at a time, on gloo.
"""

from __future__ import annotations

import os
import statistics
import sys
from typing import Any

import torch
from torch import distributed, nn
from torch.nn import functional

from benchmarks.timing import seconds

HEADS = 4
DROPOUT = 0.1


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.first, self.second = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width, bias=False)
        self.mix = nn.Linear(width, width, bias=False)
        self.up = nn.Linear(width, 4 * width, bias=False)
        self.down = nn.Linear(4 * width, width, bias=False)

    def forward(self, x: Any) -> Any:
        projected = self.qkv(self.first(x)).reshape(*x.shape[:2], HEADS, 3, -1)
        queries, keys, values = projected.permute(3, 0, 2, 1, 4)
        mixed = functional.scaled_dot_product_attention(queries, keys, values, is_causal=True)
        x = x + functional.dropout(self.mix(mixed.transpose(1, 2).reshape(x.shape)), DROPOUT)
        hidden = functional.gelu(self.up(self.second(x)), approximate="tanh")
        return x + functional.dropout(self.down(hidden), DROPOUT)


class GPT(nn.Module):
    def __init__(self, words: int, length: int, width: int, layers: int) -> None:
        super().__init__()
        self.words = nn.Embedding(words, width)
        self.positions = nn.Parameter(torch.randn(length, width) * 0.02)
        self.blocks = nn.Sequential(*[Block(width) for _ in range(layers)])
        self.norm, self.out = nn.LayerNorm(width), nn.Linear(width, words, bias=False)

    def forward(self, tokens: Any) -> Any:
        logits = self.out(self.norm(self.blocks(self.words(tokens[:, :-1]) + self.positions)))
        return functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())


def _shard(model: GPT, rank: int, ranks: int, port: int) -> None:
    from torch.distributed.fsdp import fully_shard  # slow to import

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    address = f"tcp://127.0.0.1:{port}"
    distributed.init_process_group("gloo", init_method=address, rank=rank, world_size=ranks)
    mesh = distributed.init_device_mesh("cpu", (ranks,))
    for part in (*model.blocks, model):
        fully_shard(part, mesh=mesh)


def main(rank: int, ranks: int, port: int, steps: int, *sizes: int) -> None:
    words, length, width, layers, rows = sizes
    model = GPT(words, length, width, layers)
    if ranks > 1:
        _shard(model, rank, ranks, port)
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    tokens = torch.randint(words, (rows // ranks, length + 1))

    def step() -> float:
        loss = model(tokens)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return float(loss.detach())

    print(statistics.median([seconds(step) for _ in range(2 + steps)][2:]))
    if ranks > 1:
        distributed.destroy_process_group()


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
