"""Plans the launches of a call's terms on the device. Nothing here reads a tensor's values on the host."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from layoutc.backends.call import Call
from layoutc.backends.portable.fitting import empty_indices, padding_marks
from layoutc.backends.portable.listing import Lister
from layoutc.backends.portable.picked import DeviceDraws
from layoutc.backends.portable.plans import Items, LaunchPlan, TermPlan
from layoutc.backends.portable.variants import term_bounds
from layoutc.backends.terms.operands import Operands, check_indices_fit
from layoutc.codegen.terms import Program, program_of
from layoutc.compiler.predicate import Side
from layoutc.kernels import terms
from layoutc.kernels.planning.features import Order, describe_slots
from layoutc.kernels.records import Tables
from layoutc.layout.reads import Picked
from layoutc.runtime.tables import DeviceTables, tables_for
from layoutc.runtime.target import Target, launch_named
from layoutc.schedule import routes
from layoutc.schedule.launches import Tiling
from layoutc.schedule.routes import Grid, Route, Way
from layoutc.schedule.settings import HopperSettings, Settings

_SIDES: tuple[Side, Side] = ("query", "key")


class TermPlanner:
    """For one direction of a call, whose launches share its orders and blocks."""

    def __init__(self, call: Call, target: Target) -> None:
        assert call.terms is not None
        self._call, self._terms, self._target = call, call.terms, target
        self.operands = Operands(call, DeviceDraws(call, target), target.make, target.derive)
        self._padding = padding_marks(call, target)
        # dK/dV can often use the features of dQ's last launch.
        self._described: tuple[Hashable, Tensor] | None = None

    def routes(self, owns_keys: bool, may_add: bool) -> list[Route]:
        operands, listed = self.operands, self._terms.by_keys if owns_keys else self._terms.by_queries
        return list(routes.routes_of(listed, owns_keys, operands.shape, operands.heads_of, operands.k_of, may_add))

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
        program, static = self._program(route, grid)
        slots = (route._replace(owns_keys=False, copies=1, walks=1), grid)
        if self._described is None or self._described[0] != slots:
            self._described = None  # Frees the last.
            self._described = slots, self._describe(route, grid, program, static, orders, ends)
        features = self._described[1]
        own, walked = _SIDES[:: -1 if route.owns_keys else 1]
        tables = Tables(own_orders=orders[own], walk_orders=orders[walked], features=features, padding=self._padding)
        added = [field for atom in program.blocks for field in self._block_fields(atom, static, program)]
        tables = terms.tables_type(len(program.blocks))(*tables, *added)
        rows = settings.consumers if isinstance(settings, HopperSettings) else 1
        tiling = Tiling(settings.height, settings.width, route.owns_keys, False, True, is_by_query, False, rows)
        if is_by_query:
            lists, most_splits = self._queries_as_items(route, features, settings.height), 0
        else:
            lister = Lister(self._target, self.operands, route, grid, tiling, settings, splits)
            tables, found = lister.list_steps(tables, program)
            lists, most_splits = lister.list_items(found, features, continues)
        term = TermPlan(route, program.allowed)
        return LaunchPlan(settings, tiling, tables, continues, route.walks, most_splits, lists, (), None, term=term)

    def _program(self, route: Route, grid: Grid) -> tuple[Program, Tensor]:
        driver, heads, fills_tiles = route.term.driver, self.operands.shape.heads, grid.is_filled_by(route.term.driver)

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
        call, operands, lists = self._call, self.operands, len(self._call.q) * route.lists
        heads, derive = operands.shape.heads, self._target.derive
        query_room, key_room = (
            count * slots + 2 * (1 + count) * slots // terms.SMALLEST_TILE.value
            for count, slots in zip(program.features, grid.slots, strict=True)
        )
        first_room = lists * terms.HEADER_FIELDS.value
        check_indices_fit(size := first_room + lists * (query_room + key_room), "the features of the tokens")
        features = self._target.allocate(empty_indices, call.q, size)
        inputs = [self._target.make(_by_head, operands.inputs[name]) for name in program.inputs]
        arguments = {
            "features": features,
            "constants": static,
            "inputs": derive(_inputs_record, heads, *inputs) if inputs else None,
            **{f"{side}_order": _order_record(order, heads) for side, order in orders.items()},
            **term_bounds(call, self._target, operands.q_offset),
            "ends": ends,
            "first_by_head": program.first_by_head,
            "first_recipe": program.first_by_head + 2 * heads,
            "first_room": first_room,
            "list_room": query_room + key_room,
            "query_room": query_room,
            **{f"{side}_slots": slots for side, slots in zip(_SIDES, grid.slots, strict=True)},
            **{f"{side}_features": count for side, count in zip(_SIDES, program.features, strict=True)},
            **{f"{side.upper()}_TILE": tile for side, tile in zip(_SIDES, grid.tile, strict=True)},
            "is_causal": int(self._terms.is_causal or call.given.has_row_offsets),
        }
        programs = lists * sum(grid.slots) // routes.SLOTS_AT_ONCE
        launch_named(self._target, describe_slots, programs, arguments, route._asdict(), warps=1)
        return features

    def _block_fields(self, atom: Picked | None, static: Tensor, program: Program) -> tuple[Any, ...]:
        if atom is None:
            return static, None, None, None, None, None, program.longest_static_row.bit_length()
        data = self.operands.picked(atom)
        *strides, column_stride = (self._target.derive(_stride, data, axis) for axis in range(4))
        heads_each, k = self.operands.shape.heads // data.shape[1], data.shape[3]
        return (
            data,
            *strides,
            *((column_stride, heads_each, None) if atom.is_mapped else (k, heads_each, k.bit_length())),
        )

    def _queries_as_items(self, route: Route, features: Tensor, height: int) -> tuple[Items, ...]:
        shape, driver = self.operands.shape, route.term.driver
        assert isinstance(driver, Picked)
        bundles = shape.heads // routes.bundle_of(route, shape.heads // shape.kv_heads, height)
        return (Items(features, self.operands.base_slots(driver) * bundles),)


def _order_record(order: Tensor | None, heads: int) -> Order:
    if order is None:
        return Order()
    choices, batch, head = (_stride(order, axis) for axis in range(3))
    return Order(order, choices, batch, head, heads // order.shape[2])


def _stride(tensor: Tensor, axis: int) -> int:
    """An axis of one broadcasts."""
    return tensor.stride(axis) * (tensor.shape[axis] > 1)


def _by_head(values: Tensor) -> Tensor:
    """[batch, heads, keys], and bytes for flags."""
    values = values.view(torch.uint8) if values.dtype == torch.bool else values
    return values[:, None] if values.ndim == 2 else values


def _inputs_record(heads: int, *inputs: Tensor) -> tuple[Any, ...]:
    fields: list[Any] = []
    for values in inputs:
        fields += values, _stride(values, 0), _stride(values, 1), values.stride(2), heads // values.shape[1]
    return tuple(fields)
