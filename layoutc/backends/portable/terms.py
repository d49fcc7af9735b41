"""Plans the launches of a call's terms on the device. Nothing here reads a tensor's values on the host."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor

from layoutc.backends.call import Call
from layoutc.backends.portable.fitting import empty_indices, padding_marks
from layoutc.backends.portable.picked import draw, pooled_arguments
from layoutc.backends.portable.plans import Items, LaunchPlan, TermPlan
from layoutc.backends.portable.variants import term_record
from layoutc.backends.terms.operands import Operands, check_indices_fit
from layoutc.codegen.terms import Program, program_of
from layoutc.compiler.predicate import Side
from layoutc.kernels import terms
from layoutc.kernels.planning import listing
from layoutc.kernels.planning.features import Order, describe_slots
from layoutc.kernels.records import Bounds, Tables, constants
from layoutc.language import nodes
from layoutc.layout.terms import Picked
from layoutc.runtime.tables import DeviceTables, tables_for
from layoutc.runtime.target import Target, launch_named
from layoutc.schedule import hopper, portable, routes
from layoutc.schedule.fitting import LIST_FIELDS, Format
from layoutc.schedule.launches import Tiling
from layoutc.schedule.routes import Grid, Route, Way, power_of_two
from layoutc.schedule.settings import HopperSettings, Settings

_SIDES: tuple[Side, Side] = ("query", "key")


class TermPlanner:
    """For one direction of a call, whose launches share its orders and blocks."""

    def __init__(self, call: Call, target: Target) -> None:
        assert call.terms is not None
        self._call, self._terms, self._target = call, call.terms, target
        self.operands = Operands(call, target.make, partial(draw, target, call.k.shape[2]))
        self._padding = padding_marks(call, target)

    def routes(self, owns_keys: bool) -> list[Route]:
        operands, listed = self.operands, self._terms.by_keys if owns_keys else self._terms.by_queries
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
        shape, is_by_query = self.operands.shape, route.way is Way.BY_QUERY
        orders = {side: self.operands.order(route, side) for side in _SIDES}
        query_slots, key_slots = (
            routes.slots_for(count) if order is None else order.shape[-1]
            for order, count in zip(orders.values(), (shape.queries, shape.keys), strict=True)
        )
        tile = (settings.width, settings.height) if route.owns_keys else (settings.height, settings.width)
        grid = Grid((query_slots, key_slots), tile)
        program, static = self._program(route, tile)
        features = self._describe(route, grid, program, static, orders, ends)
        own, walked = _SIDES[:: -1 if route.owns_keys else 1]
        tables = Tables(own_orders=orders[own], walk_orders=orders[walked], features=features, padding=self._padding)
        rows = settings.consumers if isinstance(settings, HopperSettings) else 1
        tiling = Tiling(settings.height, settings.width, route.owns_keys, False, True, is_by_query, False, rows)
        if is_by_query:
            lists, most_splits = self._queries_as_items(route, features, settings.height), 0
        else:
            busy = self._target.multiprocessors * routes.shares_per_multiprocessor(settings) if splits else 0
            steps, lists, most_splits = self._list(route, grid, tiling, program, features, continues, busy)
            tables = (
                tables._replace(steps=steps) if rows > 1 else tables._replace(full_columns=steps, partial_columns=steps)
            )
        added = [field for atom in program.blocks for field in self._block_fields(atom, static, program)]
        tables = terms.tables_type(len(program.blocks))(*tables, *added)
        term = TermPlan(route, program.allowed)
        return LaunchPlan(settings, tiling, tables, continues, route.walks, most_splits, lists, (), None, term=term)

    def _program(self, route: Route, tile: tuple[int, int]) -> tuple[Program, Tensor]:
        driver, heads = route.term.driver, self.operands.shape.heads
        fills_tiles = False
        if isinstance(driver, Picked) and driver.is_mapped:
            fills_tiles = not (driver.block % tile[0] or driver.key_block % tile[1])

        def build(owner: DeviceTables) -> tuple[Program, Tensor]:
            program = program_of(route.predicates(), heads, driver, fills_tiles)
            return program, owner.upload(program.constants)

        key = ("term", route.term, route.way, heads, fills_tiles)
        return tables_for(self._call.layout, key, self._call.q.device, build)

    def _describe(
        self,
        route: Route,
        grid: Grid,
        program: Program,
        static: Tensor,
        orders: dict[Side, Tensor | None],
        ends: Tensor | None,
    ) -> Tensor:
        call, (heads, _, queries, keys), lists = self._call, self.operands.shape, len(self._call.q) * route.lists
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
        launch_named(self._target, describe_slots, programs, arguments, route._asdict(), queries=queries, keys=keys)
        return features

    def _input_fields(self, name: str) -> tuple[Any, ...]:
        values = self._target.make(_by_head, self.operands.inputs[name])
        return *term_record(values)[:3], values.stride(2), self.operands.shape.heads // values.shape[1]

    def _block_fields(self, atom: Picked | None, static: Tensor, program: Program) -> tuple[Any, ...]:
        if atom is None:
            return static, None, None, None, None, None, program.longest_static_row.bit_length()
        data = self.operands.picked(atom)
        *strides, column_stride = term_record(data)
        heads_each, k = self.operands.shape.heads // data.shape[1], data.shape[3]
        return *strides, *((column_stride, heads_each, None) if atom.is_mapped else (k, heads_each, k.bit_length()))

    def _queries_as_items(self, route: Route, features: Tensor, height: int) -> tuple[Items, ...]:
        shape, driver = self.operands.shape, route.term.driver
        assert isinstance(driver, Picked)
        bundles = shape.heads // routes.bundle_of(route, shape.heads // shape.kv_heads, height)
        return (Items(features, self.operands.base_slots(driver) * bundles),)

    def _list(
        self, route: Route, grid: Grid, tiling: Tiling, program: Program, features: Tensor, continues: bool, busy: int
    ) -> tuple[Tensor, tuple[Items, ...], int]:
        """The steps, the lists, and the most splits of a batch row. Long rows are split to keep `busy` programs so."""
        call, allocate, driver, per_item = self._call, self._target.allocate, route.term.driver, tiling.rows_per_item
        lists, (rows, columns) = len(call.q) * route.lists, grid.tiles[:: -1 if route.owns_keys else 1]
        k = None
        if isinstance(driver, Picked) and not isinstance(driver.node, nodes.InputMatrix):
            k = self.operands.k_of(driver)
        groups, most_steps, heads = -(-rows // per_item), routes.most_tiles(route, k, grid), lists * route.copies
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
            **pooled_arguments(self._target, self.operands, route, grid),
            "groups": groups,
            "rows": rows,
            "columns": columns,
            "share": share,
            "steps_per_list": most_steps,
            "continues": int(continues),
            "head_group": call.q.shape[1] // call.k.shape[1],
            "combines_start": rooms[0],
            "JUDGE": program.judge,
            "L": constants(listing.Listing, owns_keys=route.owns_keys, rows=per_item, lanes=power_of_two(per_item)),
        }
        for kernel, each in ((listing.count_steps, groups), (listing.place_groups, 1), (listing.list_items, groups)):
            launch_named(self._target, kernel, lists * each, arguments, route._asdict())
        made = tuple(
            Items(listed, count, 0, start, True) for count, start in zip(most, (0, rooms[0]), strict=True) if count
        )
        return steps, made, route.lists * route.copies * 2 * share * per_item * (share > 1)


def _room(form: Format, items: int, walks: int) -> int:
    return len(LIST_FIELDS) + items * form.fitted_fields(walks)


def _order_record(order: Tensor | None, heads: int) -> Order:
    if order is None:
        return Order()
    choices, batch, head = (order.stride(axis) * (order.shape[axis] > 1) for axis in range(3))
    return Order(order, choices, batch, head, heads // order.shape[2])


def _by_head(values: Tensor) -> Tensor:
    """[batch, heads, keys, 1], and bytes for flags."""
    values = values.view(torch.uint8) if values.dtype == torch.bool else values
    return values[:, None, :, None] if values.ndim == 2 else values[..., None]
