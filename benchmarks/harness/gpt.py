"""A GPT-style model that takes its attention as a function. Where that sees both ways, it is an encoder."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from layoutc.bench.contender import Attend

NO_TARGET = -100


@dataclass(frozen=True)
class Shape:
    tokens: int
    layers: int
    heads: int
    head_dim: int
    vocabulary: int

    @property
    def width(self) -> int:
        return self.heads * self.head_dim


@dataclass(frozen=True)
class Batch:
    """Each is [rows, tokens]. Without `positions`, every row is one sequence of `Shape.tokens`."""

    text: Tensor
    targets: Tensor
    positions: Tensor | None = None


def split_heads(qkv: Tensor, heads: int) -> list[Tensor]:
    """Views of [rows, tokens, 3 * width] as q, k and v."""
    return [part.unflatten(2, (heads, -1)).transpose(1, 2) for part in qkv.chunk(3, 2)]


class Block(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        width, self.heads = shape.width, shape.heads
        self.norm, self.qkv, self.mix = nn.LayerNorm(width), nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor, attend: Attend) -> Tensor:
        q, k, v = split_heads(self.qkv(self.norm(x)), self.heads)
        x = x + self.mix(attend(q, k, v).transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Gpt(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.embedding = nn.Embedding(shape.vocabulary, shape.width)
        self.positions = nn.Parameter(torch.randn(shape.tokens, shape.width))
        self.blocks = nn.ModuleList(Block(shape) for _ in range(shape.layers))
        self.head = nn.Sequential(nn.LayerNorm(shape.width), nn.Linear(shape.width, shape.vocabulary, bias=False))

    def forward(self, batch: Batch, attend: Attend) -> Tensor:
        """The loss of predicting the batch's targets."""
        x = self.embedding(batch.text) + (
            self.positions if batch.positions is None else nn.functional.embedding(batch.positions, self.positions)
        )
        for block in self.blocks:
            x = block(x, attend)
        return nn.functional.cross_entropy(self.head(x).flatten(0, 1), batch.targets.flatten(), ignore_index=NO_TARGET)
