"""Launches the kernels that list the work of one launch of a term: first its steps, and then its items.

Most of their instructions are the same for every thread, so programs of one warp are the quickest.
"""

from __future__ import annotations

from typing import Any

from torch import Tensor

from layoutc import limits
from layoutc.backends.portable.fitting import empty_indices
from layoutc.backends.portable.picked import marks_for
from layoutc.backends.portable.plans import Items
from layoutc.backends.terms.operands import Operands, check_indices_fit
from layoutc.codegen.terms import Program
from layoutc.compiler.table import TILE
from layoutc.kernels import terms
from layoutc.kernels.planning import items, steps
from layoutc.kernels.records import Tables, constants
from layoutc.language import nodes
from layoutc.layout.reads import Picked
from layoutc.runtime.target import Target, launch_named
from layoutc.schedule import hopper, portable, routes
from layoutc.schedule.fitting import LIST_FIELDS, Format
from layoutc.schedule.launches import Tiling
from layoutc.schedule.routes import Grid, Route, power_of_two
from layoutc.schedule.settings import HopperSettings, Settings

_BITMASK_PROGRAMS_PER_MULTIPROCESSOR = 16
_SHARE_OF_LIMIT_FOR_BITMASKS = 4


class Lister:
    def __init__(
        self,
        target: Target,
        operands: Operands,
        route: Route,
        grid: Grid,
        tiling: Tiling,
        settings: Settings | HopperSettings,
        splits: bool,
    ) -> None:
        self._target, self._operands, self._route, self._grid, self._tiling = target, operands, route, grid, tiling
        self._lists, driver = len(operands.call.q) * route.lists, route.term.driver
        is_listed = isinstance(driver, Picked) and not isinstance(driver.node, nodes.InputMatrix)
        k = operands.k_of(driver) if isinstance(driver, Picked) and is_listed else None
        programs = target.multiprocessors * routes.shares_per_multiprocessor(settings)
        busy = programs // (self._lists * route.copies) if splits else None
        self._settings = settings
        room = routes.room_for(route, k, grid, tiling.rows_per_item, busy)
        # Tiles past the room are evaluated, so bitmasks are no reason to refuse a call.
        affordable = limits.max_table_bytes() // _SHARE_OF_LIMIT_FOR_BITMASKS // (self._lists * TILE * TILE // 8)
        self._room = room._replace(bitmasks=min(room.bitmasks, max(affordable, 1)))
        rows, columns = grid.tiles[:: -1 if route.owns_keys else 1]
        self._sizes = route._asdict() | {"groups": self._room.groups, "rows": rows, "columns": columns}

    def _allocate(self, count: int) -> Tensor:
        check_indices_fit(count, "the lists of tiles")
        return self._target.allocate(empty_indices, self._operands.call.q, count)

    def _listing(self, **more: int) -> Any:
        rows = self._tiling.rows_per_item
        return constants(steps.Listing, owns_keys=self._route.owns_keys, rows=rows, lanes=power_of_two(rows), **more)

    def list_steps(self, tables: Tables, program: Program) -> tuple[Tables, Tensor]:
        """`tables` with the steps and their bitmasks, and what was found of each group."""
        lists, room, settings, multiprocessors = self._lists, self._room, self._settings, self._target.multiprocessors
        consumers, programs = (
            (settings.consumers, settings.programs) if isinstance(settings, HopperSettings) else (0, 0)
        )
        first_mask = terms.FIRST_MASK.value + multiprocessors * programs * consumers
        all_masks = first_mask + lists * room.bitmasks
        marks, (query_tiles, key_tiles) = marks_for(self._target, self._operands, self._route, self._grid)
        arguments = {
            # The Hopper kernels read one step ahead.
            "steps": (listed := self._allocate((lists * room.steps + 1) * (1 + consumers))),
            "requests": self._allocate(2 * all_masks) if consumers else None,
            "groups_found": (found := self._allocate(lists * room.groups * steps.GROUP_FIELDS.value)),
            "features": tables.features,
            "marks": marks,
            "steps_per_list": room.steps,
            "first_mask": first_mask,
            "masks_per_list": room.bitmasks,
            "JUDGE": program.judge,
            "L": self._listing(query_tiles_each=query_tiles, key_tiles_each=key_tiles),
        }
        launch_named(self._target, steps.list_steps, lists * room.groups, arguments, self._sizes, warps=1)
        if not consumers:
            return tables._replace(full_columns=listed, partial_columns=listed), found
        masks = self._allocate(all_masks * 2 * TILE)
        each = min(-(-multiprocessors * _BITMASK_PROGRAMS_PER_MULTIPROCESSOR // lists), room.bitmasks)
        tables = tables._replace(steps=listed, masks=masks)
        arguments |= {"tables": tables, "ALLOWED": program.allowed, "OWNS_KEYS": self._route.owns_keys}
        launch_named(self._target, steps.make_bitmasks, lists * each, arguments, programs_per_list=each)
        return tables, found

    def list_items(self, found: Tensor, features: Tensor, continues: bool) -> tuple[tuple[Items, ...], int]:
        """The lists, and the most splits of a batch row."""
        call, route, room, rows = self._operands.call, self._route, self._room, self._tiling.rows_per_item
        heads, splits = self._lists * route.copies, 2 * room.share * (room.share > 1)
        most = [heads * (room.groups + splits), heads * splits // 2 * rows]
        form = hopper.format_of(self._tiling) if rows > 1 else portable.FORMAT
        starts = 0, _fields_of(form, most[0], route.walks)
        arguments = {
            "listed": (listed := self._allocate(starts[1] + _fields_of(portable.COMBINE_FORMAT, most[1], 1))),
            "groups_found": found,
            "totals": self._allocate(self._lists * items.TOTAL_FIELDS.value),
            "features": features,
            "share": room.share,
            "continues": int(continues),
            "head_group": call.q.shape[1] // call.k.shape[1],
            "combines_start": starts[1],
            "L": self._listing(),
        }
        launch_named(self._target, items.place_groups, self._lists, arguments, self._sizes)
        launch_named(self._target, items.list_items, self._lists * room.groups, arguments, self._sizes, warps=1)
        made = tuple(Items(listed, count, 0, start, True) for count, start in zip(most, starts, strict=True) if count)
        return made, route.lists * route.copies * splits * rows


def _fields_of(form: Format, count: int, walks: int) -> int:
    return len(LIST_FIELDS) + count * form.fitted_fields(walks)
