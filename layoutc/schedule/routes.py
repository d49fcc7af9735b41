"""Which launches compute the terms of a pattern with inputs, and bounds on the work that the device lists for them."""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from layoutc.compiler.predicate import Atom, Band, Chosen, Predicate, Side, atoms, conjoin
from layoutc.compiler.table import TILE
from layoutc.language import nodes
from layoutc.layout.reads import Picked
from layoutc.layout.terms import Term, by_choice
from layoutc.schedule import hopper, portable
from layoutc.schedule.settings import HopperSettings, Settings

# Sorting the queries by their blocks takes a launch for each of a query's blocks, which reads and writes its result.
# That beats reading the blocks for each query if they have this many keys for each head that shares them.
_KEYS_THAT_PAY_FOR_A_HEAD = 8
_MOST_RANKS = 32
# With fewer for each block, the sorted queries of one tile want too many different blocks.
_FEWEST_QUERIES_PER_BLOCK = 16
FEWEST_STEPS_PER_SPLIT = 16
# Every side has a multiple of this many slots.
SLOTS_AT_ONCE = 256
# Consumers share their steps if that saves one fetch in this many. Otherwise they take turns.
SHARING_THAT_PAYS = 7
# For each row of tiles and each head that runs it. A band has two partial tiles at each edge.
_BITMASKS_PER_ROW = 6
# With so many heads to fetch for each pair, a tile of single keys costs more than adding to them atomically.
_FEWEST_HEADS_TO_ADD = 4
_FEWEST_SHARES, _GROUPS_PER_SHARE = 4, 16


class Way(enum.Enum):
    # Each token has one slot, in the driver's order.
    TILES = enum.auto()
    # The rows of a tile are the heads of one query, which walks its own blocks of keys.
    BY_QUERY = enum.auto()
    # The queries are sorted by the block that comes `rank`th in their lists.
    BY_RANK = enum.auto()
    # A query has a slot for each of its blocks, and these are sorted by block.
    BY_CHOICE = enum.auto()


class Shape(NamedTuple):
    heads: int
    kv_heads: int
    queries: int
    keys: int


class Grid(NamedTuple):
    """Each is of the queries, and of the keys."""

    slots: tuple[int, int]
    tile: tuple[int, int]

    @property
    def tiles(self) -> tuple[int, int]:
        return self.slots[0] // self.tile[0], self.slots[1] // self.tile[1]

    def is_filled_by(self, driver: Atom | None) -> bool:
        """Whether each tile lies within one block of its map."""
        if not isinstance(driver, Picked) or not driver.is_mapped:
            return False
        return not (driver.block % self.tile[0] or driver.key_block % self.tile[1])


class Route(NamedTuple):
    """One launch. A batch row has `lists` of tiles, and list n is that of query head `first_head` + n * `head_step`."""

    term: Term
    way: Way
    owns_keys: bool
    lists: int
    head_step: int
    # So many owned heads share a list, and each of them visits so many heads.
    copies: int
    walks: int = 1
    first_head: int = 0
    rank: int = 0
    # dQ also adds its pairs' dK and dV, atomically.
    adds_to_keys: bool = False

    def predicates(self) -> tuple[Predicate, ...]:
        """For each head, or one for all."""
        driver, rests, _, is_whole = self.term
        if driver is None or is_whole or self.way is Way.BY_QUERY:
            return rests
        factor = by_choice(driver) if isinstance(driver, Picked) and self.way is not Way.TILES else driver
        return tuple(conjoin([factor, rest]) for rest in rests)


def routes_of(
    terms: Sequence[Term],
    owns_keys: bool,
    shape: Shape,
    heads_of: Callable[[Atom], int],
    k_of: Callable[[Picked], int],
    may_add: bool,
) -> Iterator[Route]:
    """`heads_of` gives the size of the heads axis of an atom's data, and `k_of` the length of its lists."""
    heads, kv_heads = shape.heads, shape.kv_heads
    for term in terms:
        driver, lists = term.driver, count_lists(term, heads, heads_of)
        is_listed = isinstance(driver, Picked) and not driver.is_mapped
        route = Route(term, Way.TILES, False, lists, heads // lists, heads // lists)
        if may_add and _selects_single_keys(driver) and bundle_of(route, heads // kv_heads) >= _FEWEST_HEADS_TO_ADD:
            yield from () if owns_keys else (route._replace(way=Way.BY_QUERY, adds_to_keys=True),)
        elif owns_keys:
            way, group = Way.BY_CHOICE if is_listed else Way.TILES, heads // kv_heads
            if lists <= kv_heads:
                yield Route(term, way, True, lists, heads // lists, kv_heads // lists, walks=group)
            else:
                yield from (Route(term, way, True, kv_heads, group, 1, first_head=nth) for nth in range(group))
        elif not (is_listed and isinstance(driver, Picked)):
            yield route
        elif _pays_to_sort(driver, k_of(driver), bundle_of(route, heads // kv_heads), shape):
            yield from (route._replace(way=Way.BY_RANK, rank=rank) for rank in range(k_of(driver)))
        else:
            yield route._replace(way=Way.BY_QUERY)


def _selects_single_keys(driver: Atom | None) -> bool:
    return isinstance(driver, Picked) and isinstance(driver.node, nodes.Selection) and driver.key_block == 1


def for_route(usual: Settings, route: Route) -> Settings:
    """For the portable kernels. Two gradients leave no registers for the features of a wide tile."""
    if not route.owns_keys or usual.width <= TILE // 2:
        return usual
    return replace(usual, width=TILE // 2, buffers=usual.buffers + 1)


def shares_per_multiprocessor(settings: Settings | HopperSettings) -> int:
    """A row is split once it has more steps than one of these, as in a layout's own lists."""
    if isinstance(settings, HopperSettings):
        return round(settings.programs / hopper.LARGEST_SHARE)
    return portable.PROGRAMS_PER_MULTIPROCESSOR


def power_of_two(count: int) -> int:
    return 1 << (count - 1).bit_length()


def slots_for(tokens: int) -> int:
    return -(-tokens // SLOTS_AT_ONCE) * SLOTS_AT_ONCE


def count_lists(term: Term, heads: int, heads_of: Callable[[Atom], int]) -> int:
    """How many heads of a batch row differ in their pairs."""
    read = [*atoms(term.rests[0]), *([] if term.driver is None else [term.driver])]
    return heads if len(term.rests) > 1 else max(map(heads_of, read), default=1)


def bundle_of(route: Route, group: int, most: int = TILE) -> int:
    """The heads of one query that share a tile, if `group` of them share a KV head."""
    sharing = min(route.head_step, group)
    return next(size for size in range(min(sharing, most), 0, -1) if not sharing % size)


def _pays_to_sort(driver: Picked, k: int, bundle: int, shape: Shape) -> bool:
    fills_tiles = shape.queries * driver.key_block >= _FEWEST_QUERIES_PER_BLOCK * shape.keys
    return k <= _MOST_RANKS and fills_tiles and driver.key_block >= _KEYS_THAT_PAY_FOR_A_HEAD * bundle


def _most_tiles(route: Route, k: int | None, grid: Grid) -> int:
    (rows, columns), (slots, tile), driver = grid.tiles, grid, route.term.driver
    if not isinstance(driver, Picked) or k is None or route.term.is_whole:
        return rows * columns
    down, across = touched(driver.block, tile[0]), touched(driver.key_block, tile[1])
    if route.way is Way.TILES:
        return min(-(-slots[0] // driver.block) * k * down * across, rows * columns)
    # Both sides are sorted by block, so the tiles form a staircase.
    return min(columns + rows * across, rows * columns)


class Room(NamedTuple):
    """Of one list, whatever the data. A group is the rows of one item, and a head has up to 2 x `share` splits."""

    groups: int
    steps: int
    bitmasks: int
    share: int


def room_for(route: Route, k: int | None, grid: Grid, rows_per_item: int, busy: int | None) -> Room:
    """Long rows are split so that each head keeps `busy` programs so, unless that is None."""
    (rows, columns), tiles = grid.tiles[:: -1 if route.owns_keys else 1], _most_tiles(route, k, grid)
    groups = -(-rows // rows_per_item)
    steps = min(tiles, groups * (columns + columns // SHARING_THAT_PAYS * (rows_per_item > 1)))
    bitmasks = min(tiles, rows * route.copies * route.walks * _BITMASKS_PER_ROW)
    if busy is None or columns <= FEWEST_STEPS_PER_SPLIT:
        return Room(groups, steps, bitmasks, 1)
    share = max(min(busy, steps // FEWEST_STEPS_PER_SPLIT), min(groups // _GROUPS_PER_SHARE, _FEWEST_SHARES), 1)
    return Room(groups, steps, bitmasks, share)


def touched(size: int, unit: int) -> int:
    """The most units that one of a row of pieces of this size overlaps."""
    return 1 if not unit % size else size // unit if not size % unit else size // unit + 2


def most_roundings(routes: Sequence[Route]) -> int:
    """How many of these launches can add to one token's result."""
    for nth, route in enumerate(routes):
        driver = route.term.driver
        if isinstance(driver, Chosen) and (driver.side == "key") == route.owns_keys and len(route.term.rests) == 1:
            # The later terms leave out the tokens that this one has flagged.
            own = sum(other.term is route.term for other in routes)
            return nth + max(own, len(routes) - nth - own)
    return len(routes)


def sorts(term: Term, side: Side) -> bool:
    """Whether a term of `Way.TILES` sorts that side by an input."""
    if isinstance(driver := term.driver, Chosen):
        is_flagged = term.is_whole and any(replace(driver, side=side) in atoms(rest) for rest in term.rests)
        return driver.side == side or is_flagged
    return isinstance(driver, Band)
