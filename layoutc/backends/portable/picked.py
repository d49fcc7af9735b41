"""Launches the kernels that work on the blocks which a call picks or draws."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from layoutc import limits
from layoutc.backends.call import Call
from layoutc.backends.portable.fitting import empty_indices
from layoutc.backends.portable.variants import alignment_of, term_bounds, term_record
from layoutc.backends.terms.operands import Operands, check_indices_fit
from layoutc.kernels.bounds import Vectors
from layoutc.kernels.planning import blocks, draws
from layoutc.kernels.planning.steps import Marks
from layoutc.kernels.records import constants, strided_of
from layoutc.language import nodes
from layoutc.layout.reads import Picked
from layoutc.runtime.target import Target, launch_named
from layoutc.schedule.routes import SLOTS_AT_ONCE, Grid, Route, power_of_two, slots_for, touched

_MARKS_PER_PROGRAM = 8192
_DRAWS_PER_PROGRAM = 2048
_MOST_ROWS_PER_PROGRAM = 256


class DeviceDraws:
    """An `operands.Draws`."""

    def __init__(self, call: Call, target: Target) -> None:
        self._call, self._target = call, target
        self._rows = len(call.q) if call.has_size_classes else 1

    def lists(self, node: nodes.Drawn, block: int, blocks: int, heads: int, k: int) -> Tensor:
        check_indices_fit(self._rows * heads * blocks * k, "the draws of a `random` node")
        rows = min(_DRAWS_PER_PROGRAM // (lanes := power_of_two(k)), _MOST_ROWS_PER_PROGRAM)
        seed_high, seed_low = map(_signed, divmod(node.random.seed, 1 << 32))
        listed = self._target.allocate(empty_indices, self._call.q, self._rows, heads, blocks, k)
        given = {"listed": listed, "seed_low": seed_low, "seed_high": seed_high, "ROWS": rows, "LANES": lanes}
        given |= {"heads": heads, "blocks": blocks, "block": block, "k": k}
        programs = self._rows * heads * -(-blocks // rows)
        launch_named(self._target, draws.draw_blocks, programs, term_bounds(self._call, self._target, 0), given)
        return listed

    def order(self, block: int, blocks: int, first: int | Tensor, count: int) -> Tensor:
        bounds, slots = term_bounds(self._call, self._target, first), slots_for(blocks * block)
        order = self._target.allocate(empty_indices, self._call.q, 1, self._rows, 1, 1, slots)
        given = {"order": order, "block": block, "slots": slots, "first": bounds["q_offset"], "count": count}
        launch_named(self._target, draws.align_blocks, self._rows * slots // SLOTS_AT_ONCE, bounds, given)
        return order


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
