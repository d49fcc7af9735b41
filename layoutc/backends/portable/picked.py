"""Launches the kernels of `kernels.planning.blocks`, which work on the blocks that a call picks."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from layoutc import limits
from layoutc.backends.portable.fitting import empty_indices
from layoutc.backends.portable.variants import alignment_of, term_record
from layoutc.backends.terms.operands import Operands, check_indices_fit
from layoutc.kernels.bounds import Vectors
from layoutc.kernels.planning import blocks
from layoutc.kernels.planning.steps import Marks
from layoutc.kernels.records import constants, strided_of
from layoutc.language import nodes
from layoutc.layout.reads import Picked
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


def marks_for(target: Target, operands: Operands, route: Route, grid: Grid) -> tuple[Marks | None, tuple[int, int]]:
    """And how many tiles of the queries and of the keys lie in one of its entries."""
    if not isinstance(driver := route.term.driver, Picked) or not driver.is_mapped:
        return None, (1, 1)
    marks, (query_tile, key_tile), heads = operands.picked(driver), grid.tile, operands.shape.heads
    if grid.is_filled_by(driver):
        return target.derive(_marks_record, marks, heads), (driver.block // query_tile, driver.key_block // key_tile)
    return _marks_record(_pooled(target, marks, driver, grid, route.owns_keys), heads), (1, 1)


def _marks_record(marks: Tensor, heads: int) -> Marks:
    return Marks(*term_record(marks), heads // marks.shape[1])


def _pooled(target: Target, marks: Tensor, driver: Picked, grid: Grid, by_keys: bool) -> Tensor:
    """[batch, heads, query tiles, key tiles], with the walked tiles consecutive in memory."""
    (query_tiles, key_tiles), (query_tile, key_tile) = grid.tiles, grid.tile
    shape = (*marks.shape[:2], query_tiles, key_tiles)
    limits.check_table_bytes(math.prod(shape), "the map of tiles")
    down, across = power_of_two(touched(query_tile, driver.block)), power_of_two(touched(key_tile, driver.key_block))
    tiles = min(_MARKS_PER_PROGRAM // (down * across), _MOST_ROWS_PER_PROGRAM)
    arguments = {
        "marks": target.derive(term_record, marks),
        "pooled": (pooled := target.allocate(_empty_map, marks, shape, by_keys)),
        "heads": shape[1],
        "rows": target.derive(Tensor.size, marks, 2),
        "columns": target.derive(Tensor.size, marks, 3),
        "query_tiles": query_tiles,
        "key_tiles": key_tiles,
        "query_stride": pooled.stride(2),
        "key_stride": pooled.stride(3),
        "QUERY_BLOCK": driver.block,
        "KEY_BLOCK": driver.key_block,
        "QUERY_TILE": query_tile,
        "KEY_TILE": key_tile,
        "DOWN": down,
        "ACROSS": across,
        "TILES": tiles,
    }
    launch_named(target, blocks.pool_blocks, math.prod(shape[:3]) * -(-key_tiles // tiles), arguments)
    return pooled


def spoil_bad_rows(target: Target, operands: Operands, out: Tensor, lse: Tensor) -> None:
    call, (heads, _, room, _), dim = operands.call, operands.shape, out.shape[3]
    assert call.terms is not None
    alignment = alignment_of([strided_of(out)], call.q.element_size())
    vectors = constants(Vectors, head_dim=dim, slice_dim=power_of_two(dim), alignment=alignment)
    for use in call.terms.uses:
        if isinstance(use.node, nodes.Selection) and (listed := operands.inputs[use.node.name]).numel():
            given = {"listed": target.derive(term_record, listed), "out": target.derive(strided_of, out), "lse": lse}
            sizes = {"lists": listed.shape[1], "all_lists": len(out) * listed.shape[1], "k": listed.shape[3]}
            sizes |= {"queries": operands.queries, "keys": operands.keys, "heads": heads}
            sizes |= {"block": use.query_block, "key_block": use.key_block}
            programs = sizes["all_lists"] * -(-room // blocks.QUERIES_PER_PROGRAM.value)
            launch_named(target, blocks.spoil_bad_rows, programs, given, sizes, V=vectors)


def _signed(word: int) -> int:
    """So that Triton takes every seed's halves as int32."""
    return word - (word >> 31 << 32)


def _empty_map(like: Tensor, shape: tuple[int, int, int, int], by_keys: bool) -> Tensor:
    batch, heads, rows, columns = shape
    memory = like.new_empty((batch, heads, *((columns, rows) if by_keys else (rows, columns))), dtype=torch.uint8)
    return memory.mT if by_keys else memory
