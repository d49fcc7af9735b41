"""The Hopper kernels' work lists, read as the kernels read them, on seeded layouts."""

import itertools
from collections import Counter, defaultdict

import numpy as np
import pytest

from layoutc.backends import crews, schedule
from layoutc.compiler.table import HOLE, TILE
from plans import candidate_layouts, forced_layout
from random_specs import Case, random_case
from sweeps import sweep

EACH_CREW = pytest.mark.parametrize("members", [2, 3, 4])
EACH_SIDE = pytest.mark.parametrize("transposed", [False, True], ids=["owning queries", "owning keys"])


def split(record, members):
    """An item's header, its members' shares and its walks."""
    header, shares, walks = np.split(record, np.cumsum([len(crews.HEADER_FIELDS), members * len(crews.MEMBER_FIELDS)]))
    return header, shares.reshape(members, -1).tolist(), walks.reshape(-1, len(crews.WALK_FIELDS)).tolist()


def tokens_of(orders, start, tile):
    slots = tile * TILE + np.arange(TILE)
    return slots if orders is None else orders[start + slots]


def pairs_of(masks, mask):
    """bool [own, walked]"""
    return np.concatenate([word[:, None] >> np.arange(32) & 1 for word in masks[mask]], 1).astype(bool)


def count_pairs(counts, work, items, transposed):
    """Adds the pairs that the items compute to `counts` [query heads, own, walked]. Returns how many tiles they are."""
    tiles = 0
    for record in items:
        (own_head, own_start), shares, walks = split(record, work.members)
        for walked_head, walked_start, _, begin, end in walks:
            for column, *masks in work.steps[begin:end].tolist():
                assert set(masks) != {crews.SKIPPED}, "a tile is fetched for nobody"
                walked = tokens_of(work.tables["walk_orders"], walked_start, column)
                for (row, _), mask in zip(shares, masks, strict=True):
                    if mask != crews.SKIPPED:
                        assert row != crews.NO_ROW
                        own = tokens_of(work.tables["own_orders"], own_start, row)
                        down, across = np.nonzero(pairs_of(work.tables["masks"], mask))
                        counts[walked_head if transposed else own_head, own[down], walked[across]] += 1
                        tiles += 1
    return tiles


def written_rows(balanced, members):
    """How often each head, order start and row is written, be it whole or by joining all its pieces."""
    written, pieces = Counter(), defaultdict(list)
    for record in balanced.items:
        header, shares, _ = split(record, members)
        for row, piece in shares:
            if row != crews.NO_ROW and piece == schedule.WHOLE:
                written[(*header, row)] += 1
            elif row != crews.NO_ROW:
                pieces[(*header, row)].append(piece)
    assert sorted(itertools.chain(*pieces.values())) == list(range(balanced.pieces))
    first_loop = len(schedule.HEADER_FIELDS) + len(schedule.WALK_HEADER_FIELDS)
    for merge in balanced.merges.tolist():
        assert sorted(pieces.pop(tuple(merge[:3]))) == list(range(*merge[first_loop : first_loop + 2]))
        written[tuple(merge[:3])] += 1
    assert not pieces, "nothing joins these"
    return written


def check_launches(layout, allowed, group, members, transposed, most_tiles):
    """Holds all the launches to `allowed` [heads, queries, keys], and returns their schedules."""
    allowed = allowed.swapaxes(1, 2) if transposed else allowed
    tiling = schedule.Tiling(TILE, TILE, transposed, has_padding=False, keeps_rows_in_order=False)
    launches = (schedule.key_launches if transposed else schedule.query_launches)(layout.contents, len(allowed), group)
    counts, schedules = np.zeros(allowed.shape, np.int8), []
    for nth, stints in enumerate(launches):
        work = crews.list_work(stints, layout.contents, tiling, members, continues=nth > 0)
        balanced = crews.balance(work, most_tiles, programs=5)
        assert count_pairs(counts, work, balanced.items, transposed) == work.tiles.sum()
        written = written_rows(balanced, members)
        assert set(written.values()) <= {1}
        if nth == 0:
            writes = np.zeros((len(stints), allowed.shape[1]), int)
            for head, start, row in written:
                tokens = tokens_of(work.tables["own_orders"], start, row)
                assert work.tables["own_orders"] is None or (tokens[tokens >= writes.shape[1]] == HOLE).all()
                writes[head, tokens[tokens < writes.shape[1]]] += 1
            assert (writes == 1).all(), "the first launch must write every token"
        schedules.append(balanced)
    assert np.array_equal(counts, allowed)
    return schedules


@pytest.mark.parametrize("seed", sweep(range(900, 912)))
def test_each_allowed_pair_is_computed_once_and_each_row_written_once(seed, tmp_path, monkeypatch):
    """With low thresholds, so that even these short rows are dealt out and cut."""
    monkeypatch.setattr(crews, "FEWEST_TILES_PER_PIECE", 0)
    monkeypatch.setattr(crews, "HEAVY", 1.1)
    case, rng = random_case(seed, tmp_path), np.random.default_rng(seed)
    allowed, layouts = case.mask(), candidate_layouts(case)
    for members, transposed in itertools.product([2, 3, 4], [False, True]):
        group = rng.choice([size for size in range(1, case.heads + 1) if case.heads % size == 0])
        check_launches(layouts[rng.integers(len(layouts))], allowed, group, members, transposed, rng.integers(1, 12))


@EACH_CREW
@EACH_SIDE
def test_grouped_heads_with_plans_of_their_own(members, transposed):
    near, strided = {"window": {"before": 5, "after": 2}}, {"stride": {"every": 3}}
    case = Case({"heads": [near, {"any": [near, strided]}, {"columns": {"every": 5}}, near]}, 330, heads=4)
    layout = candidate_layouts(case)[-1]
    assert {len(plan) for plan in layout.contents.plans} == {1, 2}
    check_launches(layout, case.mask(), 2, members, transposed, most_tiles=100)


@EACH_CREW
@EACH_SIDE
def test_long_rows_are_teamed_or_dealt_out_and_then_cut(members, transposed, monkeypatch):
    """One row more than a crew's is long. The rest are empty but for the columns of those."""
    monkeypatch.setattr(crews, "FEWEST_TILES_PER_PIECE", 1)
    spec = {"columns" if transposed else "rows": {"at": [70 * nth for nth in range(members + 1)]}}
    case = Case(spec, *((500, 1500) if transposed else (1500, 500)), q_offset=0)
    layout, allowed = forced_layout(case, passes=1, reordered=False), case.mask()
    (whole,), (cut,) = (check_launches(layout, allowed, 1, members, transposed, most) for most in (100, 3))
    assert (len(whole.merges), whole.pieces) == (1, members)
    assert len(cut.merges) == members + 1 and cut.pieces > 2 * len(cut.merges)


@EACH_CREW
@EACH_SIDE
def test_for_sequences_rows_and_columns_ascend(members, transposed):
    """A kernel finds a sequence's crews by their place, and its steps by bisection."""
    case = Case({"any": [{"window": {"last": 70}}, {"global": {"first": 2}}]}, 700)
    contents = forced_layout(case, passes=1, reordered=False).contents
    (stints,) = (schedule.key_launches if transposed else schedule.query_launches)(contents, 1, 1)
    tiling = schedule.Tiling(TILE, TILE, transposed, has_padding=False, keeps_rows_in_order=True)
    work = crews.list_work(stints, contents, tiling, members, continues=False)
    _, shares, walks = zip(*(split(record, members) for record in work.items), strict=True)
    assert [row for crew in shares for row, _ in crew] == [*range(11), crews.NO_ROW]
    assert all((np.diff(work.steps[begin:end, 0]) > 0).all() for ((*_, begin, end),) in walks)
    counts = np.zeros((1, 700, 700), np.int8)
    count_pairs(counts, work, work.items, transposed)
    assert np.array_equal(counts.swapaxes(1, 2) if transposed else counts, case.mask())
