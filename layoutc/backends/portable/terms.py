"""Plans the launches of a call's terms on the device. Nothing here reads a tensor's values on the host."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from layoutc import limits
from layoutc.backends.call import Call
from layoutc.backends.portable.fitting import empty_indices, padding_marks
from layoutc.backends.portable.plans import Items, LaunchPlan, TermPlan
from layoutc.backends.portable.variants import alignment_of, term_record
from layoutc.backends.terms.operands import Operands, check_indices_fit
from layoutc.codegen.terms import Program, program_of
from layoutc.compiler.predicate import Side
from layoutc.kernels import terms
from layoutc.kernels.bounds import Vectors
from layoutc.kernels.planning import blocks, listing
from layoutc.kernels.planning.features import Order, describe_slots
from layoutc.kernels.records import Bounds, Tables, constants, strided_of
from layoutc.language import nodes
from layoutc.layout.terms import Picked
from layoutc.runtime.launching import check_programs
from layoutc.runtime.tables import DeviceTables, tables_for
from layoutc.runtime.target import Target
from layoutc.schedule import hopper, portable, routes
from layoutc.schedule.fitting import LIST_FIELDS, SEQUENCE_FIELDS, UNCUT_FIELDS, Format
from layoutc.schedule.launches import Tiling
from layoutc.schedule.routes import Route, Way
from layoutc.schedule.settings import HopperSettings, Settings

_SIDES: tuple[Side, Side] = ("query", "key")
_ELEMENTS_PER_PROGRAM = 8192
_MOST_ROWS_PER_PROGRAM = 256


class _Grid(NamedTuple):
    """Of the queries, and of the keys."""

    slots: tuple[int, int]
    tile: tuple[int, int]

    @property
    def tiles(self) -> tuple[int, int]:
        return self.slots[0] // self.tile[0], self.slots[1] // self.tile[1]


@dataclass
class _Draws:
    target: Target
    keys: int

    def __call__(self, node: nodes.Drawn, aligned_blocks: Tensor, block: int, heads: int) -> Tensor:
        (_, batch, count), k = aligned_blocks.shape, min(node.random.per_row, -(-self.keys // block))
        check_indices_fit(batch * heads * count * k, "the draws of a `random` node")
        listed, lanes = self.target.allocate(empty_indices, aligned_blocks, batch, heads, count, k), _power_of_two(k)
        rows = min(max(_ELEMENTS_PER_PROGRAM // 4 // lanes, 2), _MOST_ROWS_PER_PROGRAM)
        low, high = ((half ^ 1 << 31) - (1 << 31) for half in divmod(node.random.seed, 1 << 32)[::-1])
        sizes = {"batches": batch, "heads": heads, "blocks": count, "block": block, "k": k}
        given = {"listed": listed, "aligned_blocks": aligned_blocks, "seed_low": low, "seed_high": high}
        _launch(
            self.target, blocks.draw_blocks, batch * heads * -(-count // rows), given, sizes, ROWS=rows, LANES=lanes
        )
        return listed


class TermPlanner:
    """For one direction of a call, whose launches share its orders and blocks."""

    def __init__(self, call: Call, target: Target) -> None:
        assert call.terms is not None
        self._call, self._terms, self._target = call, call.terms, target
        self._operands = Operands(call, target.make, _Draws(target, call.k.shape[2]))
        self._padding = padding_marks(call, target)

    def routes(self, owns_keys: bool) -> list[Route]:
        operands, listed = self._operands, self._terms.by_keys if owns_keys else self._terms.by_queries
        return list(routes.routes_of(listed, owns_keys, operands.shape, operands.heads_of, operands.k_of))

    def plan(
        self,
        route: Route,
        settings: Settings | HopperSettings,
        continues: bool,
        ends: Tensor | None,
        splits: bool = True,
    ) -> LaunchPlan:
        """Launches what lists its work. `ends` is what `clear_slack` found."""
        shape, is_by_query = self._operands.shape, route.way is Way.BY_QUERY
        orders = {side: self._operands.order(route, side) for side in _SIDES}
        query_slots, key_slots = (
            routes.slots_for(count) if order is None else order.shape[-1]
            for order, count in zip(orders.values(), (shape.queries, shape.keys), strict=True)
        )
        tile = (settings.width, settings.height) if route.owns_keys else (settings.height, settings.width)
        grid = _Grid((query_slots, key_slots), tile)
        program, static = self._program(route, tile)
        features = self._describe(route, grid, program, static, orders, ends)
        own, walked = _SIDES[:: -1 if route.owns_keys else 1]
        tables = Tables(own_orders=orders[own], walk_orders=orders[walked], features=features, padding=self._padding)
        rows = settings.consumers if isinstance(settings, HopperSettings) else 1
        tiling = Tiling(settings.height, settings.width, route.owns_keys, False, True, is_by_query, False, rows)
        if is_by_query:
            lists, most_splits = self._queries_as_items(route, features, settings.height), 0
        else:
            programs = (
                settings.programs * 2 if isinstance(settings, HopperSettings) else portable.PROGRAMS_PER_MULTIPROCESSOR
            )
            busy = self._target.multiprocessors * programs if splits else 0
            steps, lists, most_splits = self._list(route, grid, tiling, program, features, continues, busy)
            tables = tables._replace(
                **dict.fromkeys(("steps",) if rows > 1 else ("full_columns", "partial_columns"), steps)
            )
        added = [field for atom in program.blocks for field in self._block_fields(atom, static, program)]
        tables = terms.tables_type(len(program.blocks))(*tables, *added)
        term = TermPlan(route, program.allowed)
        return LaunchPlan(settings, tiling, tables, continues, route.walks, most_splits, lists, (), None, term=term)

    def _program(self, route: Route, tile: tuple[int, int]) -> tuple[Program, Tensor]:
        driver, heads = route.term.driver, self._operands.shape.heads
        is_mapped = isinstance(driver, Picked) and driver.is_mapped
        fills_tiles = (
            is_mapped and isinstance(driver, Picked) and not (driver.block % tile[0] or driver.key_block % tile[1])
        )

        def build(owner: DeviceTables) -> tuple[Program, Tensor]:
            program = program_of(route.predicates(), heads, driver, fills_tiles)
            return program, owner.upload(program.constants)

        key = ("term", route.term, route.way, heads, fills_tiles)
        return tables_for(self._call.layout, key, self._call.q.device, build)

    def _describe(
        self,
        route: Route,
        grid: _Grid,
        program: Program,
        static: Tensor,
        orders: dict[Side, Tensor | None],
        ends: Tensor | None,
    ) -> Tensor:
        call, (heads, _, queries, keys), lists = self._call, self._operands.shape, len(self._call.q) * route.lists
        query_room, key_room = (
            count * slots + 2 * (1 + count) * slots // terms.SMALLEST_TILE.value
            for count, slots in zip(program.features, grid.slots, strict=True)
        )
        first_room = lists * terms.HEADER_FIELDS.value
        check_indices_fit(size := first_room + lists * (query_room + key_room), "the features of the tokens")
        features, cu_seqlens = self._target.allocate(empty_indices, call.q, size), call.given.cu_seqlens
        is_on_device, cuts = isinstance(call.q_offset, Tensor), 0 if cu_seqlens is None else cu_seqlens.shape[-1]
        arguments = {
            "features": features,
            "constants": static,
            "inputs": tuple(field for name in program.inputs for field in self._input_fields(name)) or None,
            **{f"{side}_order": _order_record(order, heads) for side, order in orders.items()},
            "bounds": Bounds(cu_seqlens, call.given.starts, call.q_offset if is_on_device else None),
            "ends": ends,
            "first_by_head": program.first_by_head,
            "first_recipe": program.first_by_head + 2 * heads,
            "first_room": first_room,
            "list_room": query_room + key_room,
            "query_room": query_room,
            **{f"{side}_slots": slots for side, slots in zip(_SIDES, grid.slots, strict=True)},
            **{f"{side}_features": count for side, count in zip(_SIDES, program.features, strict=True)},
            **{f"{side.upper()}_TILE": tile for side, tile in zip(_SIDES, grid.tile, strict=True)},
            "cut_count": cuts,
            "cut_halvings": cuts.bit_length(),
            "q_offset": 0 if is_on_device else call.q_offset,
            "is_causal": int(self._terms.is_causal),
        }
        programs = lists * sum(grid.slots) // routes.SLOTS_AT_ONCE
        _launch(self._target, describe_slots, programs, arguments, route._asdict(), queries=queries, keys=keys)
        return features

    def _input_fields(self, name: str) -> tuple[Any, ...]:
        values = self._target.make(_by_head, self._operands.inputs[name])
        return *term_record(values)[:3], values.stride(2), self._operands.shape.heads // values.shape[1]

    def _block_fields(self, atom: Picked | None, static: Tensor, program: Program) -> tuple[Any, ...]:
        if atom is None:
            return static, None, None, None, None, None, program.longest_static_row.bit_length()
        data = self._operands.picked(atom)
        *strides, column_stride = term_record(data)
        heads_each, k = self._operands.shape.heads // data.shape[1], data.shape[3]
        return *strides, *((column_stride, heads_each, None) if atom.is_mapped else (k, heads_each, k.bit_length()))

    def _queries_as_items(self, route: Route, features: Tensor, height: int) -> tuple[Items, ...]:
        shape, driver = self._operands.shape, route.term.driver
        assert isinstance(driver, Picked)
        bundles = shape.heads // routes.bundle_of(route, shape.heads // shape.kv_heads, height)
        return (Items(features, self._operands.base_slots(driver) * bundles),)

    def _pooled(self, route: Route, grid: _Grid) -> dict[str, Any]:
        """What the driver's blocks leave of each tile, as [maps, owned, walked]."""
        if not isinstance(driver := route.term.driver, Picked) or not driver.is_mapped:
            return {"pooled": None, "pooled_batch_stride": 0, "pooled_heads_each": 1}
        marks, (query_tiles, key_tiles) = self._operands.picked(driver), grid.tiles
        batch, heads, rows, columns = marks.shape
        limits.check_table_bytes(size := batch * heads * query_tiles * key_tiles, "the map of tiles")
        pooled = self._target.allocate(_empty_bytes, marks, size)
        down, across = map(_power_of_two, map(routes.touched, grid.tile, (driver.block, driver.key_block)))
        down, across = min(down, grid.tile[0]), min(across, grid.tile[1])
        tiles = min(_ELEMENTS_PER_PROGRAM // (down * across), _MOST_ROWS_PER_PROGRAM)
        strides = (1, query_tiles) if route.owns_keys else (key_tiles, 1)
        arguments = {"marks": term_record(marks), "pooled": pooled, "heads": heads, "rows": rows, "columns": columns}
        for side, *values in zip(_SIDES, grid.tiles, strides, (driver.block, driver.key_block), grid.tile, strict=True):
            names = f"{side}_tiles", f"{side}_stride", f"{side.upper()}_BLOCK", f"{side.upper()}_TILE"
            arguments |= dict(zip(names, values, strict=True))
        programs = batch * heads * query_tiles * -(-key_tiles // tiles)
        _launch(self._target, blocks.pool_blocks, programs, arguments, DOWN=down, ACROSS=across, TILES=tiles)
        heads_each = self._operands.shape.heads // heads
        return {"pooled": pooled, "pooled_batch_stride": heads * (batch > 1), "pooled_heads_each": heads_each}

    def _list(
        self, route: Route, grid: _Grid, tiling: Tiling, program: Program, features: Tensor, continues: bool, busy: int
    ) -> tuple[Tensor, tuple[Items, ...], int]:
        """The steps, the lists, and the most splits of a batch row. Long rows are split to keep `busy` programs so."""
        call, allocate, driver, per_item = self._call, self._target.allocate, route.term.driver, tiling.rows_per_item
        lists, (rows, columns) = len(call.q) * route.lists, grid.tiles[:: -1 if route.owns_keys else 1]
        is_listed = isinstance(driver, Picked) and not isinstance(driver.node, nodes.InputMatrix)
        k = self._operands.k_of(driver) if is_listed and isinstance(driver, Picked) else None
        groups, most_steps, heads = -(-rows // per_item), routes.most_tiles(route, k, *grid), lists * route.copies
        share = max(min(busy // heads, most_steps // routes.FEWEST_STEPS_PER_SPLIT), 1)
        share = share if columns > routes.FEWEST_STEPS_PER_SPLIT else 1
        form = hopper.format_of(tiling) if per_item > 1 else portable.FORMAT
        most = [heads * (groups + share * (share > 1)), heads * share * per_item * (share > 1)]
        rooms = _room(form, most[0], route.walks), _room(portable.COMBINE_FORMAT, most[1], 1)
        # The Hopper kernels read one step ahead.
        step_fields = (lists * most_steps + 1) * (1 + per_item * (per_item > 1))
        check_indices_fit(step_fields + sum(rooms), "the lists of tiles")
        arguments = {
            "listed": (listed := allocate(empty_indices, call.q, sum(rooms))),
            "steps": (steps := allocate(empty_indices, call.q, step_fields)),
            "counts": allocate(empty_indices, call.q, lists * groups * listing.GROUP_FIELDS.value),
            "totals": allocate(empty_indices, call.q, lists * listing.TOTAL_FIELDS.value),
            "features": features,
            **self._pooled(route, grid),
            "groups": groups,
            "rows": rows,
            "columns": columns,
            "share": share,
            "steps_per_list": most_steps,
            "continues": int(continues),
            "head_group": call.q.shape[1] // call.k.shape[1],
            "combines_start": rooms[0],
            "JUDGE": program.judge,
            "L": constants(listing.Listing, owns_keys=route.owns_keys, rows=per_item, lanes=_power_of_two(per_item)),
        }
        for kernel, each in ((listing.count_steps, groups), (listing.place_groups, 1), (listing.list_items, groups)):
            _launch(self._target, kernel, lists * each, arguments, route._asdict())
        made = tuple(
            Items(listed, count, 0, start, True) for count, start in zip(most, (0, rooms[0]), strict=True) if count
        )
        return steps, made, route.lists * route.copies * 2 * share * per_item * (share > 1)

    def spoil_bad_rows(self, out: Tensor, lse: Tensor) -> None:
        (heads, _, queries, keys), dim = self._operands.shape, out.shape[3]
        alignment = alignment_of([strided_of(out)], self._call.q.element_size())
        vectors = constants(Vectors, head_dim=dim, slice_dim=_power_of_two(dim), alignment=alignment)
        for use in self._terms.uses:
            if isinstance(use.node, nodes.Selection) and (listed := self._operands.inputs[use.node.name]).numel():
                tensors = {"listed": term_record(listed), "out": strided_of(out), "lse": lse}
                sizes = {"lists": listed.shape[1], "k": listed.shape[3], "heads": heads, "queries": queries}
                sizes |= {"block": use.query_block, "blocks": -(-keys // use.key_block)}
                programs = len(out) * listed.shape[1] * -(-queries // blocks.QUERIES_PER_PROGRAM.value)
                _launch(self._target, blocks.spoil_bad_rows, programs, tensors, sizes, V=vectors)


def _launch(target: Target, kernel: Any, programs: int, *arguments: dict[str, Any], **more: Any) -> None:
    """With those of the arguments that the kernel names."""
    check_programs(programs)
    known = {name: value for each in (*arguments, more) for name, value in each.items()}
    target.launch(kernel, programs, {name: known[name] for name in kernel.arg_names})


def _room(form: Format, items: int, walks: int) -> int:
    fields = len(SEQUENCE_FIELDS) + form.header_fields + walks * (form.walk_fields + len(UNCUT_FIELDS))
    return len(LIST_FIELDS) + items * fields


def _order_record(order: Tensor | None, heads: int) -> Order:
    if order is None:
        return Order()
    choices, batch, head = (order.stride(axis) * (order.shape[axis] > 1) for axis in range(3))
    return Order(order, choices, batch, head, heads // order.shape[2])


def _by_head(values: Tensor) -> Tensor:
    """[batch, heads, keys, 1], and bytes for flags."""
    values = values.view(torch.uint8) if values.dtype == torch.bool else values
    return values[:, None, :, None] if values.ndim == 2 else values[..., None]


def _empty_bytes(like: Tensor, count: int) -> Tensor:
    return like.new_empty(count, dtype=torch.int8)


def _power_of_two(count: int) -> int:
    return 1 << (count - 1).bit_length()
