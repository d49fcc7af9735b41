"""The Hopper kernels' work lists, read as the kernels read them, on seeded layouts."""

import itertools
from collections import Counter, defaultdict
from unittest import mock

import numpy as np
import pytest

import layoutc as lc
from layoutc.compiler.table import HOLE, TILE
from layoutc.schedule import hopper, launches, portable
from layoutc.schedule.settings import HopperSettings
from plans import candidate_layouts, forced_layout
from random_specs import Case, random_case
from sweeps import sweep

EACH_CTA = pytest.mark.parametrize("consumers", [2, 3, 4])
EACH_SIDE = pytest.mark.parametrize("transposed", [False, True], ids=["owning queries", "owning keys"])


def fields_of(record, consumers):
    """An item's header, its consumers' shares and its walks."""
    header, shares, walks = np.split(
        record, np.cumsum([len(hopper.HEADER_FIELDS), consumers * len(hopper.CONSUMER_FIELDS)])
    )
    return header, shares.reshape(consumers, -1).tolist(), walks.reshape(-1, len(hopper.WALK_FIELDS)).tolist()


def tokens_of(orders, start, tile):
    slots = tile * TILE + np.arange(TILE)
    return slots if orders is None else orders[start + slots]


def pairs_of(masks, mask):
    """bool [own, walked]"""
    return np.concatenate([word[:, None] >> np.arange(32) & 1 for word in masks[mask]], 1).astype(bool)


def tiles_of(steps):
    for column, *masks in steps.tolist():
        if masks[0] < hopper.SKIPPED:
            assert len(set(masks)) == 1
            yield from ((column + nth, [hopper.FULL] * len(masks), True) for nth in range(-masks[0]))
        else:
            yield column, masks, False


def count_pairs(counts, work, items, transposed):
    """Adds the pairs that the items compute to `counts` [query heads, own, walked]. Returns how many tiles they are."""
    tiles = 0
    for record in items:
        (own_head, own_start), shares, walks = fields_of(record, work.tables["steps"].shape[1] - 1)
        for walked_head, walked_start, _, begin, end in walks:
            for column, masks, is_in_run in tiles_of(work.tables["steps"][begin:end]):
                assert set(masks) != {hopper.SKIPPED}, "a tile is fetched for nobody"
                walked = tokens_of(work.tables["walk_orders"], walked_start, column)
                for (row, _), mask in zip(shares, masks, strict=True):
                    if mask != hopper.SKIPPED and not (is_in_run and row == hopper.NO_ROW):
                        assert row != hopper.NO_ROW
                        own = tokens_of(work.tables["own_orders"], own_start, row)
                        down, across = np.nonzero(pairs_of(work.tables["masks"], mask))
                        counts[walked_head if transposed else own_head, own[down], walked[across]] += 1
                        tiles += 1
    return tiles


def written_rows(balanced, consumers):
    """How often each head, order start and row is written, be it whole or by joining all its splits."""
    written, splits = Counter(), defaultdict(list)
    for record in balanced.items:
        header, shares, _ = fields_of(record, consumers)
        for row, split in shares:
            if row != hopper.NO_ROW and split == portable.WHOLE:
                written[(*header, row)] += 1
            elif row != hopper.NO_ROW:
                splits[(*header, row)].append(split)
    assert sorted(itertools.chain(*splits.values())) == list(range(balanced.splits))
    first_loop = len(portable.HEADER_FIELDS) + len(portable.WALK_HEADER_FIELDS)
    for combine in balanced.combines.tolist():
        assert sorted(splits.pop(tuple(combine[:3]))) == list(range(*combine[first_loop : first_loop + 2]))
        written[tuple(combine[:3])] += 1
    assert not splits, "nothing joins these"
    return written


def check_launches(layout, allowed, group, consumers, transposed, most_tiles, has_runs=False):
    """Holds all the launches to `allowed` [heads, queries, keys], and returns their schedules."""
    allowed = allowed.swapaxes(1, 2) if transposed else allowed
    tiling = launches.Tiling(TILE, TILE, transposed, False, False, inline_runs=has_runs, rows_per_item=consumers)
    plans = list(map(layout.contents.plan_of, range(len(allowed))))
    counts, schedules = np.zeros(allowed.shape, np.int8), []
    for nth, owned_heads in enumerate(launches.launches_of(plans, group, transposed)):
        work = hopper.list_work(owned_heads, layout.contents, tiling, continues=nth > 0)
        with mock.patch.object(hopper, "_longest_item", lambda *_: most_tiles):
            balanced = hopper.balance(work, HopperSettings(consumers, 1, 1), launches.Load(1, 5))
        assert count_pairs(counts, work, balanced.items, transposed) == work.tiles.sum()
        written = written_rows(balanced, consumers)
        assert set(written.values()) <= {1}
        if nth == 0:
            writes = np.zeros((len(owned_heads), allowed.shape[1]), int)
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
    monkeypatch.setattr(hopper, "FEWEST_TILES_PER_SPLIT", 0)
    monkeypatch.setattr(launches, "HEAVY", 1.1)
    case, rng = random_case(seed, tmp_path), np.random.default_rng(seed)
    allowed, layouts = case.mask(), candidate_layouts(case)
    for consumers, transposed in itertools.product([2, 3, 4], [False, True]):
        group = rng.choice([size for size in range(1, case.heads + 1) if case.heads % size == 0])
        layout, most_tiles = layouts[rng.integers(len(layouts))], rng.integers(1, 12)
        check_launches(layout, allowed, group, consumers, transposed, most_tiles, has_runs=rng.random() < 0.5)


@EACH_CTA
@EACH_SIDE
def test_runs_beside_gaps_long_rows_and_idle_consumers(consumers, transposed, monkeypatch):
    monkeypatch.setattr(hopper, "FEWEST_TILES_PER_SPLIT", 1)
    monkeypatch.setattr(launches, "HEAVY", 1.9)
    gapped = {"all": ["causal", {"not": {"block": 64, "columns": {"at": [3, 14]}}}]}
    case = Case({"any": [gapped, {"global": {"first": 1}}]}, 1450)
    layout = forced_layout(case, passes=1, reordered=False)
    check_launches(layout, case.mask(), 1, consumers, transposed, most_tiles=20, has_runs=True)


@EACH_SIDE
@pytest.mark.parametrize("is_fitted", [False, True])
def test_a_long_causal_list_grows_with_the_rows_and_not_with_the_tiles(transposed, is_fitted):
    def count_steps(tokens):
        contents = lc.compile(lc.causal(), tokens).contents
        (owned,) = launches.launches_of(contents.plans, 1, transposed)
        has_runs = hopper.wants_runs(launches.distinct_passes(owned), HopperSettings(2, 1, 1), transposed, is_fitted)
        tiling = launches.Tiling(TILE, TILE, transposed, False, is_fitted, inline_runs=has_runs, rows_per_item=2)
        return len(hopper.list_work(owned, contents, tiling, continues=False).tables["steps"])

    assert count_steps(1 << 14) > 256 * 256 / 4
    assert count_steps(1 << 17) < 2048 * 6 and count_steps(1 << 20) < 16384 * 6


@EACH_CTA
@EACH_SIDE
def test_grouped_heads_with_plans_of_their_own(consumers, transposed):
    near, strided = {"window": {"before": 5, "after": 2}}, {"stride": {"every": 3}}
    case = Case({"heads": [near, {"any": [near, strided]}, {"columns": {"every": 5}}, near]}, 330, heads=4)
    layout = candidate_layouts(case)[-1]
    assert {len(plan) for plan in layout.contents.plans} == {1, 2}
    check_launches(layout, case.mask(), 2, consumers, transposed, most_tiles=100)


@EACH_CTA
@EACH_SIDE
def test_long_rows_are_teamed_or_dealt_out_and_then_cut(consumers, transposed, monkeypatch):
    """One row more than a CTA's is long. The rest are empty but for the columns of those."""
    monkeypatch.setattr(hopper, "FEWEST_TILES_PER_SPLIT", 1)
    spec = {"columns" if transposed else "rows": {"at": [70 * nth for nth in range(consumers + 1)]}}
    case = Case(spec, *((500, 1500) if transposed else (1500, 500)), q_offset=0)
    layout, allowed = forced_layout(case, passes=1, reordered=False), case.mask()
    (whole,), (cut,) = (check_launches(layout, allowed, 1, consumers, transposed, most) for most in (100, 3))
    assert (len(whole.combines), whole.splits) == (1, consumers)
    assert len(cut.combines) == consumers + 1 and cut.splits > 2 * len(cut.combines)


@pytest.mark.parametrize("batch", [1, 4, 16])
def test_no_item_outlasts_the_last_batch_row_by_much(batch):
    contents = lc.compile(lc.window(before=128, after=128) | lc.global_(first=128), 16384, heads=16).contents
    (owned,) = launches.launches_of([contents.plan_of(head) for head in range(16)], 1, False)
    work = hopper.list_work(owned, contents, launches.Tiling(TILE, TILE, False, False, False, False, False, 2), False)
    items = hopper.balance(work, HopperSettings(2, 2, 5), launches.Load(batch, 132)).items
    longest = max(end - begin for record in items for *_, begin, end in fields_of(record, 2)[2])
    steps_of_a_batch_row = work.tiles.sum() / 2 / 132
    assert longest - steps_of_a_batch_row <= 0.04 * batch * steps_of_a_batch_row
