"""Patterns from FlexAttention's mask functions and block masks."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from layoutc.errors import SpecError
from layoutc.expression.program import Builder
from layoutc.language import nodes
from layoutc.language.flex_advice import is_block_mask
from layoutc.language.nodes import Pattern
from layoutc.layout.build import compile
from layoutc.layout.masks import pairs_per_block
from layoutc.tracing.tensors import steps_of, trace

_USE_INPUTS = (
    "A batch shares one pattern. Name what differs as an input, as in lc.groups(input='ids') or "
    "lc.global_(input='flags'), and pass it in `inputs`."
)


def from_mask_mod(mask_mod: Callable[..., Any]) -> Pattern:
    """The pattern of FlexAttention's `mask_mod(b, h, q_idx, kv_idx)`, which must not use `b`.

    It is called once, on stand-ins. The tensors that it reads are copied, so later changes do not reach the pattern.
    """
    if not callable(mask_mod) or is_block_mask(mask_mod):
        fix = " For a BlockMask, use lc.from_flex." * is_block_mask(mask_mod)
        raise TypeError(f"expected a function of (b, h, q_idx, kv_idx), got {type(mask_mod).__name__}.{fix}")
    builder = Builder()
    return _pattern(builder, _traced(mask_mod, builder, builder.add("i")), mask_mod)


def from_flex(block_mask: Any) -> Pattern:
    """The pairs that compiled FlexAttention computes under a `BlockMask`, which its whole batch must share."""
    if not is_block_mask(block_mask):
        fix = " For a function, use lc.from_mask_mod." * callable(block_mask)
        raise TypeError(f"expected a BlockMask, got {type(block_mask).__name__}.{fix}")
    (queries, keys), builder = block_mask.seq_lengths, Builder()
    # Flex counts queries from 0, wherever a call places them among more keys.
    query = builder.add("i" if queries == keys else "row")
    allowed = _traced(block_mask.mask_mod, builder, query)
    shape = tuple(-(-tokens // size) for tokens, size in zip((queries, keys), block_mask.BLOCK_SIZE, strict=True))
    listed = _blocks(block_mask.kv_num_blocks, block_mask.kv_indices, shape)
    full = np.zeros_like(listed)
    if block_mask.full_kv_num_blocks is not None:
        full = _blocks(block_mask.full_kv_num_blocks, block_mask.full_kv_indices, shape)
    listed, full = np.broadcast_arrays(listed | full, full)

    def among(blocks: np.ndarray) -> int:
        sizes = map(builder.constant, map(int, block_mask.BLOCK_SIZE))
        indices = [builder.add("floordiv", *each) for each in zip((query, builder.add("j")), sizes, strict=True)]
        if len(blocks) == 1:
            return builder.add("table", *indices, value=builder.table(blocks[0]))
        return builder.add("table", builder.add("h"), *indices, value=builder.table(blocks))

    # Tables that were made from the function add nothing to it, and would hide its structure.
    pairs, areas = _pairs_in_blocks(_pattern(builder, allowed, block_mask.mask_mod), block_mask, len(listed))
    if full.any() and (pairs is None or (full & (pairs < areas)).any()):
        allowed = builder.add("or", allowed, among(full))
    if not listed.all() and (pairs is None or (~listed & (pairs > 0)).any()):
        allowed = builder.add("and", allowed, among(listed))
    return _pattern(builder, allowed, block_mask.mask_mod)


def _traced(mask_mod: Callable[..., Any], builder: Builder, query: int) -> int:
    # No other variable is free to stand for the batch row, which a mask function must not use.
    result = trace(mask_mod, builder, [builder.add("n"), builder.add("h"), query, builder.add("j")])
    if not isinstance(result, Tensor | bool) or (isinstance(result, Tensor) and result.numel() != 1):
        found = f"a tensor of shape {list(result.shape)}" if isinstance(result, Tensor) else type(result).__name__
        raise _error(mask_mod, f"it must return one boolean for each pair, got {found}")
    if isinstance(result, Tensor) and result.is_floating_point():
        fix = "Compare it: an additive mask allows a pair where it is 0."
        raise _error(mask_mod, f"it must return one boolean for each pair, got {result.dtype}", fix)
    steps = steps_of(builder, result)
    assert steps is not None
    return builder.truth(steps.item())


def _pattern(builder: Builder, result: int, mask_mod: Callable[..., Any]) -> Pattern:
    if (program := builder.finish(result)).reads("n"):
        raise _error(mask_mod, "it uses the batch index", _USE_INPUTS)
    return nodes.Where(program, origin=_origin(mask_mod))


def _origin(mask_mod: Callable[..., Any]) -> nodes.Origin | None:
    code = getattr(mask_mod, "__code__", None)
    return code and nodes.Origin(code.co_filename, code.co_firstlineno, code.co_name)


def _error(mask_mod: Callable[..., Any], problem: str, fix: str | None = None) -> SpecError:
    if (origin := _origin(mask_mod)) is None:
        return SpecError(problem, field="mask_mod", fix=fix)
    return SpecError(problem, field=origin.field, fix=fix, file=origin.file, line=origin.line)


def _blocks(counts: Tensor, indices: Tensor, shape: tuple[int, ...]) -> np.ndarray:
    """bool [heads, rows, columns]."""
    counts, indices = counts.cpu(), indices.cpu().long()
    is_listed = (
        (torch.arange(indices.shape[-1], device="cpu") < counts[..., None]) & (indices >= 0) & (indices < shape[1])
    )
    blocks = is_listed.new_zeros((*indices.shape[:-1], shape[1] + 1)).scatter_(
        -1, indices.where(is_listed, shape[1]), True
    )
    blocks = blocks.reshape(-1, *[1] * (3 - blocks.ndim), *blocks.shape[-3:])[..., : shape[0], : shape[1]]
    if (blocks != blocks[:1]).any():
        raise SpecError("its blocks differ between the rows of the batch", field="block_mask", fix=_USE_INPUTS)
    return blocks[0].numpy()


def _pairs_in_blocks(pattern: Pattern, block_mask: Any, heads: int) -> tuple[np.ndarray | None, np.ndarray]:
    """How many the pattern allows in each, and how many each has. None if there may be more heads than the tables'."""
    assert isinstance(pattern, nodes.Where)
    (queries, keys), (height, width) = block_mask.seq_lengths, block_mask.BLOCK_SIZE
    areas = np.outer(np.diff(np.r_[0:queries:height, queries]), np.diff(np.r_[0:keys:width, keys]))
    if heads == 1 and pattern.data.reads("h"):
        return None, areas
    contents, side = compile(pattern, queries, heads, keys, 0).contents, math.gcd(height, width)
    squares = np.stack([pairs_per_block(plan, queries, keys, side).toarray() for plan in contents.plans])
    rows = np.add.reduceat(squares, np.arange(0, squares.shape[1], height // side), 1)
    pairs = np.add.reduceat(rows, np.arange(0, squares.shape[2], width // side), 2)
    return pairs[list(contents.head_plans or [0])], areas
