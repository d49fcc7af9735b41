"""A GPT-style decoder that takes its attention as a function."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from layoutc.bench.contender import Attend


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


class Block(nn.Module):
    def __init__(self, shape: Shape, attend: Attend) -> None:
        super().__init__()
        width, self.heads, self.attend = shape.width, shape.heads, attend
        self.norm, self.qkv, self.mix = nn.LayerNorm(width), nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = (part.unflatten(2, (self.heads, -1)).transpose(1, 2) for part in self.qkv(self.norm(x)).chunk(3, 2))
        x = x + self.mix(self.attend(q, k, v).transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Gpt(nn.Module):
    def __init__(self, shape: Shape, attend: Attend) -> None:
        super().__init__()
        self.embedding = nn.Embedding(shape.vocabulary, shape.width)
        self.positions = nn.Parameter(torch.randn(shape.tokens, shape.width))
        self.blocks = nn.Sequential(*(Block(shape, attend) for _ in range(shape.layers)))
        self.head = nn.Sequential(nn.LayerNorm(shape.width), nn.Linear(shape.width, shape.vocabulary, bias=False))

    def forward(self, text: Tensor) -> Tensor:
        """The loss of predicting each token of `text`, which is [batch, tokens + 1], from those before it."""
        logits = self.head(self.blocks(self.embedding(text[:, :-1]) + self.positions))
        return nn.functional.cross_entropy(logits.flatten(0, 1), text[:, 1:].flatten())
