"""What the fitting kernel relies on: sorted steps, and bounds that no sequence exceeds."""

import numpy as np
import pytest

from layoutc.compiler.table import HOLE, TILE
from layoutc.schedule import fitting, hopper, launches, portable
from layoutc.schedule.settings import HopperSettings, Settings
from layoutc.schedule.templates import Template
from plans import candidate_layouts
from random_specs import Case

CAPACITIES = [64, 128, 256, 512]
SPEC = {"any": [{"window": {"last": 9}}, {"stride": {"every": 6}}, {"global": {"at": [70]}}]}
FAMILIES = {
    "portable": (portable, Settings(32, 16, 4, 2), 1),
    "hopper": (hopper, HopperSettings(3, 1, 1), 3),
}


@pytest.fixture(scope="module", params=[(name, side) for name in FAMILIES for side in (False, True)], ids=str)
def listed(request):
    """A last launch, of the plans with the most passes."""
    (family, settings, rows), transposed = FAMILIES[request.param[0]], request.param[1]
    layouts = [candidate_layouts(Case(SPEC, size))[-1] for size in CAPACITIES]
    owned = [
        launches.launches_of(layout.contents.plans, 1, transposed, size_class=nth)[-1][0]
        for nth, layout in enumerate(layouts)
    ]
    tiling = launches.Tiling(settings.height, settings.width, transposed, False, True, rows_per_item=rows)
    work = family.list_work(owned, layouts[-1].contents, tiling, continues=False)
    assert work.tables["own_orders"] is not None and work.tables["walk_orders"] is not None
    by_class = [work.of_class(nth).items for nth in range(len(layouts))]
    form = family.format_of(tiling)
    return work, form, tiling, Template(CAPACITIES, by_class, [0] * len(layouts), form, work, tiling)


def test_steps_ascend_by_their_lowest_position_and_know_the_highest_so_far(listed):
    work, form, tiling, _ = listed
    steps = work.tables.get("steps")
    lists = [work.tables["full_columns"], work.tables["partial_columns"]] if steps is None else [steps[:, 0]]
    for (walk,) in form.walks(work.items):
        tiles = work.tables["walk_orders"][walk[fitting.ORDER_START] :].reshape(-1, tiling.width)
        for nth, (columns, reaches) in enumerate(zip(lists, work.reaches, strict=True)):
            loop = slice(*walk[fitting.FIRST_LOOP + nth * form.loop_fields :][:2])
            positions = tiles[columns[loop]]
            highest = np.where(positions == HOLE, -1, positions).max(1)
            assert reaches[loop, 0].tolist() == positions.min(1).tolist() == sorted(positions.min(1))
            assert reaches[loop, 1].tolist() == np.maximum.accumulate(highest).tolist()


def count_kept(template, size_class, begin, end):
    _, _, hulls, first_items, *_ = template.arrays
    hulls = hulls[first_items[size_class] : first_items[size_class + 1]]
    return int(((hulls[:, 0] < end) & (hulls[:, 1] >= begin)).sum())


@pytest.mark.parametrize("tokens", [1, 9, 64, 200, 512])
def test_the_bound_for_a_row_is_what_its_worst_place_keeps(listed, tokens):
    template = listed[-1]
    kept = [
        count_kept(template, nth, begin, begin + tokens)
        for nth, size in enumerate(CAPACITIES)
        for begin in range(-tokens, size)
    ]
    assert template.most_in_a_row(tokens) == max(kept)


def test_every_document_has_room_for_its_candidates_and_its_items(listed):
    template = listed[-1]
    for length in range(1, CAPACITIES[-1] + 1):
        size_class = int(np.searchsorted(CAPACITIES, length))
        assert count_kept(template, size_class, 0, length) <= template.most_when_packed(length, 1)
        units = length // fitting.UNIT + 1
        assert units * TILE >= CAPACITIES[size_class]
        assert count_kept(template, size_class, 0, HOLE + 1) <= units * template.directory.per_unit


def test_sizes_round_up_by_at_most_an_eighth_and_never_past_their_class():
    for count in range(1, 5000):
        assert count <= fitting.rounded_up(count) <= min(count * 9 / 8, 1 << (count - 1).bit_length())
