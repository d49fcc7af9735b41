"""Attention in stages: scores by sdd, weights by softmax, the output by dsd, and the way back.

Scores and the gradient of the weights are packed in at least float32, where they neither overflow nor cancel. The
weights, which alone are kept for the backward pass, and the gradient of the scores are packed in q's dtype. Every large
allocation of the kernels' path is made here, and is dropped as soon as it has served.
"""

from __future__ import annotations

import importlib
import math
from collections.abc import Sequence
from dataclasses import dataclass
from types import ModuleType

import torch
from torch import Tensor

from layoutc.backends import packing, staged_torch
from layoutc.backends.call import accumulator_dtype, empty_lse
from layoutc.backends.choice import choose_backend
from layoutc.layout.blocks import Blocks


def ops_for(backend: str, like: Tensor) -> ModuleType:
    """`staged_torch`, or `staged_triton`, which has the same functions."""
    if choose_backend(backend, like.device, like.dtype) is choose_backend("torch", like.device, like.dtype):
        return staged_torch
    return importlib.import_module("layoutc.backends.staged_triton")


def empty_packed(blocks: Blocks, like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    return like.new_empty(like.shape[0], blocks.slots, blocks.size, blocks.size, dtype=dtype)


@dataclass(frozen=True)
class StagedCall:
    """Checked inputs, with at least one block to store. The blocks have q's heads, and the bias terms are 4-D."""

    q: Tensor
    k: Tensor
    key_padding_mask: Tensor | None
    bias: Sequence[Tensor]
    blocks: Blocks
    scale: float
    ops: ModuleType

    def weights(self) -> tuple[Tensor, Tensor]:
        """The packed weights, and the natural log of each query's normaliser."""
        terms = [(term, False) for term in self.bias]
        if self.key_padding_mask is not None:
            terms.append((~self.key_padding_mask[:, None, None], True))
        scores = self.pair_products(self.q, self.k)
        weights, lse = empty_packed(self.blocks, self.q), empty_lse(self.q).fill_(-math.inf)
        self.ops.softmax(self.blocks, scores, terms, self.scale, weights, lse)
        return weights, lse

    def score_gradients(
        self, weights: Tensor, d_weights: Tensor, d_lse: Tensor | None, wanted: Sequence[bool]
    ) -> tuple[Tensor, list[Tensor]]:
        """The packed gradient of q @ k.mT, and those of the `wanted` bias terms."""
        # A term's gradient may be a sum of many of these, so they are not scaled and rounded first.
        dtype, scale = (accumulator_dtype(weights), 1.0) if any(wanted) else (weights.dtype, self.scale)
        d_scores = empty_packed(self.blocks, weights, dtype)
        self.ops.softmax_backward(self.blocks, weights, d_weights, scale, d_scores, d_lse)
        del d_weights
        if not any(wanted):
            return d_scores, []
        d_bias = [
            packing.unpack(self.blocks, d_scores, term.shape).to(term.dtype)
            for term, is_wanted in zip(self.bias, wanted, strict=False)
            if is_wanted
        ]
        return d_scores.mul_(self.scale).to(weights.dtype), d_bias

    def pair_products(self, per_query: Tensor, per_key: Tensor) -> Tensor:
        """per_query @ per_key.mT, packed. Softmax ignores what a padded key gives here, both ways."""
        products = empty_packed(self.blocks, per_query, accumulator_dtype(per_query))
        self.ops.sampled_product(self.blocks, per_query, per_key[:, :, : self.blocks.keys_seen], products)
        return products

    def sum_over_keys(self, packed: Tensor, per_key: Tensor) -> Tensor:
        """packed @ per_key, laid out as q is."""
        if self.key_padding_mask is not None:
            # A weight of zero does not cancel a NaN.
            per_key = per_key.masked_fill(self.key_padding_mask[:, None, :, None], 0)
        out = torch.empty_like(self.q)
        self.ops.sparse_product(self.blocks, packed, per_key[:, :, : self.blocks.keys_seen], False, out)
        return out

    def sum_over_queries(self, packed: Tensor, per_query: Tensor, like: Tensor) -> Tensor:
        """packed.mT @ per_query, summed over the query heads of each KV head, and laid out as `like` is."""
        (batch, kv_heads, keys, dim), heads = like.shape, per_query.shape[1]
        out = torch.empty_like(like)
        if heads == kv_heads:
            self.ops.sparse_product(self.blocks, packed, per_query, True, out)
            return out
        per_head = like.new_empty(batch, heads, keys, dim, dtype=accumulator_dtype(like))
        self.ops.sparse_product(self.blocks, packed, per_query, True, per_head)
        return out.copy_(per_head.unflatten(1, (kv_heads, -1)).sum(2))
