"""Launches the kernels of `kernels.planning.blocks`, which work on the blocks that a call picks."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from layoutc import limits
from layoutc.backends.portable.fitting import empty_indices
from layoutc.backends.portable.variants import alignment_of, term_record
from layoutc.backends.terms.operands import Operands, check_indices_fit
from layoutc.kernels.bounds import Vectors
from layoutc.kernels.planning import blocks
from layoutc.kernels.records import constants, strided_of
from layoutc.language import nodes
from layoutc.layout.terms import Picked
from layoutc.runtime.target import Target, launch_named
from layoutc.schedule.routes import Grid, Route, power_of_two, touched

_MARKS_PER_PROGRAM = 8192
_DRAWS_PER_PROGRAM = 2048
_MOST_ROWS_PER_PROGRAM = 256


def draw(target: Target, keys: int, node: nodes.Drawn, aligned_blocks: Tensor, block: int, heads: int) -> Tensor:
    """An `operands.Draw`, once given the first two."""
    (_, batch, count), k = aligned_blocks.shape, min(node.random.per_row, -(-keys // block))
    check_indices_fit(batch * heads * count * k, "the draws of a `random` node")
    lanes = power_of_two(k)
    rows = min(_DRAWS_PER_PROGRAM // lanes, _MOST_ROWS_PER_PROGRAM)
    seed_high, seed_low = map(_signed, divmod(node.random.seed, 1 << 32))
    listed = target.allocate(empty_indices, aligned_blocks, batch, heads, count, k)
    given = {"listed": listed, "aligned_blocks": aligned_blocks, "seed_low": seed_low, "seed_high": seed_high}
    sizes = {"batches": batch, "heads": heads, "blocks": count, "block": block, "k": k, "ROWS": rows, "LANES": lanes}
    launch_named(target, blocks.draw_blocks, batch * heads * -(-count // rows), given, sizes)
    return listed


def pooled_arguments(target: Target, operands: Operands, route: Route, grid: Grid) -> dict[str, Any]:
    """What the driver's blocks leave of each tile, as [maps, owned, walked], and how to find a list's map."""
    if not isinstance(driver := route.term.driver, Picked) or not driver.is_mapped:
        return {"pooled": None, "pooled_batch_stride": 0, "pooled_heads_each": 1}
    marks, (query_tiles, key_tiles), (query_tile, key_tile) = operands.picked(driver), grid.tiles, grid.tile
    batch, heads, rows, columns = marks.shape
    limits.check_table_bytes(size := batch * heads * query_tiles * key_tiles, "the map of tiles")
    down, across = power_of_two(touched(query_tile, driver.block)), power_of_two(touched(key_tile, driver.key_block))
    tiles = min(_MARKS_PER_PROGRAM // (down * across), _MOST_ROWS_PER_PROGRAM)
    arguments = {
        "marks": term_record(marks),
        "pooled": (pooled := target.allocate(_empty_bytes, marks, size)),
        "heads": heads,
        "rows": rows,
        "columns": columns,
        "query_tiles": query_tiles,
        "key_tiles": key_tiles,
        "query_stride": 1 if route.owns_keys else key_tiles,
        "key_stride": query_tiles if route.owns_keys else 1,
        "QUERY_BLOCK": driver.block,
        "KEY_BLOCK": driver.key_block,
        "QUERY_TILE": query_tile,
        "KEY_TILE": key_tile,
        "DOWN": down,
        "ACROSS": across,
        "TILES": tiles,
    }
    launch_named(target, blocks.pool_blocks, batch * heads * query_tiles * -(-key_tiles // tiles), arguments)
    heads_each = operands.shape.heads // heads
    return {"pooled": pooled, "pooled_batch_stride": heads * (batch > 1), "pooled_heads_each": heads_each}


def spoil_bad_rows(target: Target, operands: Operands, out: Tensor, lse: Tensor) -> None:
    call, (heads, _, queries, keys), dim = operands.call, operands.shape, out.shape[3]
    assert call.terms is not None
    alignment = alignment_of([strided_of(out)], call.q.element_size())
    vectors = constants(Vectors, head_dim=dim, slice_dim=power_of_two(dim), alignment=alignment)
    for use in call.terms.uses:
        if isinstance(use.node, nodes.Selection) and (listed := operands.inputs[use.node.name]).numel():
            given = {"listed": term_record(listed), "out": strided_of(out), "lse": lse, "V": vectors}
            sizes = {"lists": listed.shape[1], "k": listed.shape[3], "heads": heads, "queries": queries}
            sizes |= {"block": use.query_block, "blocks": -(-keys // use.key_block)}
            programs = len(out) * listed.shape[1] * -(-queries // blocks.QUERIES_PER_PROGRAM.value)
            launch_named(target, blocks.spoil_bad_rows, programs, given, sizes)


def _signed(word: int) -> int:
    """So that Triton takes every seed's halves as int32."""
    return word - (word >> 31 << 32)


def _empty_bytes(like: Tensor, count: int) -> Tensor:
    return like.new_empty(count, dtype=torch.int8)
