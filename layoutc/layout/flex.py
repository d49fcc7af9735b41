"""Exports a layout as a FlexAttention `BlockMask`."""

from __future__ import annotations

from collections.abc import Callable
from operator import invert
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask

from layoutc.compiler.axis import Axis, natural_order
from layoutc.compiler.predicate import Atom, Band, Chosen, Feature, Predicate, atoms, evaluate, is_arithmetic
from layoutc.compiler.table import TILE, empty_and_full_masks
from layoutc.compiler.tiling import build_table
from layoutc.layout.contents import Contents
from layoutc.layout.masks import pairs_per_block

MaskMod = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]
_MOST_ATOMS_AS_ARITHMETIC = 16


def to_block_mask(contents: Contents, device: Any, block: int) -> BlockMask:
    request = contents.request
    head_plans = list(contents.head_plans or [0])
    pairs = np.stack(
        [pairs_per_block(plan, request.seq_len, request.kv_len, block).toarray() for plan in contents.plans]
    )
    is_full = pairs == block * block

    def listed(kept: np.ndarray) -> tuple[Tensor, ...]:
        counts, kept_first = kept.sum(-1), np.argsort(~kept, axis=-1, kind="stable")
        return tuple(
            torch.from_numpy(table.astype(np.int32)[None, head_plans]).to(device) for table in (counts, kept_first)
        )

    mask_mod = formula_mask_mod(contents) or _lookup_mask_mod(contents, device)
    (counts, indices), (full_counts, full_indices) = listed((pairs > 0) & ~is_full), listed(is_full)
    return BlockMask.from_kv_blocks(
        counts,
        indices,
        full_counts,
        full_indices,
        BLOCK_SIZE=block,
        mask_mod=mask_mod,
        seq_lengths=(request.seq_len, request.kv_len),
    )


def formula_mask_mod(contents: Contents, negate: Callable[[Any], Any] = invert) -> MaskMod | None:
    """Operators on the two positions and nothing else, if all heads share one short formula."""
    first = contents.request.lower()[0][0]
    if len(contents.plans) == 1 and is_arithmetic(first) and len(list(atoms(first))) <= _MOST_ATOMS_AS_ARITHMETIC:
        return _arithmetic_mask_mod(first, contents.request.q_offset, negate)
    return None


def _arithmetic_mask_mod(predicate: Predicate, q_offset: int, negate: Callable[[Any], Any]) -> MaskMod:
    def feature_of(feature: Feature, position: Tensor) -> Tensor:
        value = position if feature.divisor == 1 else position // feature.divisor
        return value if feature.modulus is None else value % feature.modulus

    def mask_mod(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        def holds(atom: Atom) -> Tensor:
            if isinstance(atom, Band):
                value = feature_of(atom.query, query + q_offset) - feature_of(atom.key, key)
            else:
                assert isinstance(atom, Chosen)
                value = feature_of(atom.feature, query + q_offset if atom.side == "query" else key)
            return (value >= atom.low) & (value <= atom.high)

        return evaluate(predicate, holds, query + key >= 0, negate)

    return mask_mod


def lookup_tables(contents: Contents, device: Any) -> tuple[Tensor, Tensor, Tensor]:
    """int32: the grid of each head or of all, the mask of each grid's tiles, and each mask as two words a query.

    Flex works in natural order, so the pattern is tiled again in that order. The grid is as large as Flex's own.
    """
    request = contents.request
    predicates = request.lower()[0]
    queries, keys = Axis(natural_order(request.seq_len), request.q_offset), Axis(natural_order(request.kv_len))
    distinct = {predicate: index for index, predicate in enumerate(dict.fromkeys(predicates))}
    grid = np.zeros((len(distinct), queries.tiles, keys.tiles), np.int32)
    masks = [empty_and_full_masks(TILE, TILE)]
    for predicate, index in distinct.items():
        table = build_table(predicate, queries, keys)
        grid[index][table.full_tiles()] = 1
        grid[index, table.partials[:, 0], table.partials[:, 1]] = table.partials[:, 2] + sum(map(len, masks))
        masks.append(table.masks)
    mask_of_tile = torch.from_numpy(grid).to(device)
    words = torch.from_numpy(np.concatenate(masks).view(np.int32)).to(device)
    grid_of_head = torch.tensor([distinct[predicate] for predicate in predicates], dtype=torch.int32, device=device)
    return grid_of_head, mask_of_tile, words


def _lookup_mask_mod(contents: Contents, device: Any) -> MaskMod:
    grid_of_head, mask_of_tile, words = lookup_tables(contents, device)
    heads = len(grid_of_head)

    def mask_mod(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        mask = mask_of_tile[grid_of_head[head % heads], query // TILE, key // TILE]
        return (words[mask, query % TILE * 2 + key % TILE // 32] >> (key % 32)) & 1 != 0

    return mask_mod
