"""Attention in stages: scores by sdd, weights by softmax, the output by dsd, and the way back.

Scores and the gradient of the weights are packed in at least float32, where they neither overflow nor cancel. The
weights, which alone are kept for the backward pass, and the gradient of the scores are packed in q's dtype. Every large
allocation of the kernels' path is made here, and is dropped as soon as it has served.
"""

from __future__ import annotations

import importlib
import math
from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType

import torch
from torch import Tensor

from layoutc.backends.availability import runs_kernels
from layoutc.backends.call import Arguments, Upstream, options_of
from layoutc.backends.dispatch import empty_gradients
from layoutc.backends.dtypes import accumulator_dtype, empty_lse, empty_out
from layoutc.backends.prepare import exact_layout, has_no_pairs, warn_if_wasteful
from layoutc.backends.staged import packing, torch_ops
from layoutc.layout.blocks import Blocks, attention_blocks

_SERVED = ("bias", "key_padding_mask", "q_offset")


def refuse_unserved(given: Arguments) -> None:
    if given.page_table is None and given.has_row_offsets:
        raise NotImplementedError("backend='staged' does not take a q_offset for each row. The other backends do.")
    for name in options_of(given):
        if name not in _SERVED:
            raise NotImplementedError(f"backend='staged' does not take {name}. The other backends do.")


def forward(given: Arguments) -> tuple[Tensor, Tensor, Tensor]:
    """The output, its natural-log normaliser, and the weights: flat, as a tracer may not know their blocks' size."""
    q = given.q
    if (blocks := blocks_for(given)) is None:
        return empty_out(q, given.v).zero_(), empty_lse(q).fill_(-math.inf), q.new_empty(len(q), 0)
    warn_if_wasteful(exact_layout(given), "staged", given)
    call = StagedCall(given, blocks)
    weights, lse = call.weights()
    return call.sum_over_keys(weights, given.v), lse, weights.flatten(1)


def backward(upstream: Upstream, given: Arguments) -> list[Tensor]:
    if (blocks := blocks_for(given)) is None:
        return [gradient.zero_() for gradient in empty_gradients(upstream, given)]
    call, weights = StagedCall(given, blocks), upstream.kept.unflatten(1, (-1, blocks.size, blocks.size))
    d_q, d_k, *d_bias = call.gradients(weights, lambda: call.pair_products(upstream.grad_out, given.v), upstream)
    return [d_q, d_k, call.sum_over_queries(weights, upstream.grad_out, given.v), *d_bias]


def blocks_for(given: Arguments) -> Blocks | None:
    """None if there is nothing to store."""
    blocks = None if has_no_pairs(given) else attention_blocks(exact_layout(given), given.q.shape[1])
    return blocks if blocks is not None and blocks.slots else None


def ops_for(backend: str, like: Tensor) -> ModuleType:
    """`torch_ops`, or `triton_ops`, which has the same functions."""
    has_kernels = runs_kernels(backend, like.device, like.dtype)
    return importlib.import_module("layoutc.backends.staged.triton_ops") if has_kernels else torch_ops


def empty_packed(blocks: Blocks, like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    return like.new_empty(like.shape[0], blocks.slots, blocks.size, blocks.size, dtype=dtype)


@dataclass(frozen=True)
class StagedCall:
    """Checked arguments, with at least one block to store. The blocks have q's heads."""

    given: Arguments
    blocks: Blocks

    @property
    def ops(self) -> ModuleType:
        return ops_for(self.given.backend, self.given.q)

    def weights(self) -> tuple[Tensor, Tensor]:
        """The packed weights, and the natural log of each query's normaliser."""
        given = self.given
        terms = [(term, False) for term in given.bias]
        if given.key_padding_mask is not None:
            terms.append((~given.key_padding_mask[:, None, None], True))
        scores = self.pair_products(given.q, given.k)
        weights, lse = empty_packed(self.blocks, given.q), empty_lse(given.q).fill_(-math.inf)
        self.ops.softmax(self.blocks, scores, terms, given.actual_scale, weights, lse)
        return weights, lse

    def gradients(self, weights: Tensor, make_d_weights: Callable[[], Tensor], upstream: Upstream) -> list[Tensor]:
        """Of q, k and the wanted terms of the bias. The weights' gradient is made here, so as to be dropped early."""
        given, d_lse = self.given, upstream.grad_lse
        if d_lse is not None:
            # What comes back for an empty row's -inf is often NaN.
            d_lse = d_lse.masked_fill(upstream.lse == -math.inf, 0)
        wanted = [term for nth, term in enumerate(given.bias) if upstream.wants(nth)]
        # A term's gradient may be a sum of many of these, so they are not scaled and rounded first.
        dtype, scale = (accumulator_dtype(weights), 1.0) if wanted else (weights.dtype, given.actual_scale)
        d_scores = empty_packed(self.blocks, weights, dtype)
        self.ops.softmax_backward(self.blocks, weights, make_d_weights(), scale, d_scores, d_lse)
        d_bias = [packing.unpack(self.blocks, d_scores, term.shape).to(term.dtype) for term in wanted]
        if wanted:
            d_scores = d_scores.mul_(given.actual_scale).to(weights.dtype)
        return [self.sum_over_keys(d_scores, given.k), self.sum_over_queries(d_scores, given.q, given.k), *d_bias]

    def pair_products(self, per_query: Tensor, per_key: Tensor) -> Tensor:
        """per_query @ per_key.mT, packed. Softmax ignores what a padded key gives here, both ways."""
        products = empty_packed(self.blocks, per_query, accumulator_dtype(per_query))
        self.ops.sampled_product(self.blocks, per_query, per_key[:, :, : self.blocks.keys_seen], products)
        return products

    def sum_over_keys(self, packed: Tensor, per_key: Tensor) -> Tensor:
        """packed @ per_key, laid out as q is."""
        if (padding := self.given.key_padding_mask) is not None:
            # A weight of zero does not cancel a NaN.
            per_key = per_key.masked_fill(padding[:, None, :, None], 0)
        out = empty_out(self.given.q, per_key)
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
