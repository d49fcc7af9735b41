"""Which launches compute the terms of a pattern with inputs, and bounds on the work that the device lists for them."""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from layoutc.compiler.predicate import Atom, Band, Chosen, Entries, Predicate, atoms, conjoin
from layoutc.compiler.table import TILE
from layoutc.layout.terms import Picked, Term, by_choice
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

    def predicates(self) -> tuple[Predicate, ...]:
        """For each head, or one for all."""
        driver, rests, _ = self.term
        if driver is None or self.way is Way.BY_QUERY:
            return rests
        factor = by_choice(driver) if isinstance(driver, Picked) and self.way is not Way.TILES else driver
        return tuple(conjoin([factor, rest]) for rest in rests)


def routes_of(
    terms: Sequence[Term], owns_keys: bool, shape: Shape, heads_of: Callable[[Atom], int], k_of: Callable[[Picked], int]
) -> Iterator[Route]:
    """`heads_of` gives the size of the heads axis of an atom's data, and `k_of` the length of its lists."""
    heads, kv_heads = shape.heads, shape.kv_heads
    for term in terms:
        driver, lists = term.driver, count_lists(term, heads, heads_of)
        is_listed = isinstance(driver, Picked) and not driver.is_mapped
        if owns_keys:
            way, group = Way.BY_CHOICE if is_listed else Way.TILES, heads // kv_heads
            if lists <= kv_heads:
                yield Route(term, way, True, lists, heads // lists, kv_heads // lists, walks=group)
            else:
                yield from (Route(term, way, True, kv_heads, group, 1, first_head=nth) for nth in range(group))
            continue
        route = Route(term, Way.TILES, False, lists, heads // lists, heads // lists)
        if not (is_listed and isinstance(driver, Picked)):
            yield route
        elif _pays_to_sort(driver, k_of(driver), bundle_of(route, heads // kv_heads), shape):
            yield from (route._replace(way=Way.BY_RANK, rank=rank) for rank in range(k_of(driver)))
        else:
            yield route._replace(way=Way.BY_QUERY)


def suits_hopper(route: Route) -> bool:
    """Its consumers have no registers for a search, and would wait for each other's tiles if they shared none."""
    driver = route.term.driver
    if (
        route.way is not Way.TILES
        and isinstance(driver, Picked)
        and (route.way is Way.BY_QUERY or driver.key_block <= TILE)
    ):
        return False
    read = {atom for predicate in route.predicates() for atom in atoms(predicate) if isinstance(atom, Entries)}
    return len(read) <= 1 and all(isinstance(atom, Picked) and atom.is_mapped for atom in read)


def for_route(usual: Settings, route: Route) -> Settings:
    """For the portable kernels. Two gradients leave no registers for the features of a wide tile."""
    return replace(usual, width=min(usual.width, TILE // 2)) if route.owns_keys else usual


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


def most_tiles(route: Route, k: int | None, grid: Grid) -> int:
    """Of one list, whatever the data."""
    (rows, columns), (slots, tile), driver = grid.tiles, grid, route.term.driver
    if not isinstance(driver, Picked) or k is None:
        return rows * columns
    down, across = touched(driver.block, tile[0]), touched(driver.key_block, tile[1])
    if route.way is Way.TILES:
        return min(-(-slots[0] // driver.block) * k * down * across, rows * columns)
    # Both sides are sorted by block, so the tiles form a staircase.
    return min(columns + rows * across, rows * columns)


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


def sorts(driver: Atom | None, side: str) -> bool:
    """Whether a driver of `Way.TILES` sorts that side by an input."""
    return isinstance(driver, Band) or (isinstance(driver, Chosen) and driver.side == side)
