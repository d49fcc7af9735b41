"""What the launcher asks of a GPU, checked without one: how many kernels, how many programs, how evenly loaded."""

import numpy as np
import pytest
import torch

import layoutc as lc
from compiler_process import run_compiling
from layoutc.schedule import portable

pytest.importorskip("triton")

from ahead_of_time import record_launches

KERNELS_FOR_LENGTHS = """
    import json, torch
    import layoutc as lc
    from ahead_of_time import record_launches
    pattern, seen = {pattern}, set()
    for length in {lengths}:
        q = torch.empty(2, 4, length, 64, dtype=torch.float16)
        seen |= {{launch.identity() for launch in record_launches(q, q, q, lc.compile(pattern, length, 4), 90)}}
    print(json.dumps(sorted(name for name, *_ in seen)))
"""


@pytest.mark.long
@pytest.mark.parametrize(
    ("pattern", "most_per_kernel"),
    [("lc.causal()", 1), ("lc.load('streaming')", 2), ("lc.load('bigbird')", 3), ("lc.load('strided')", 6)],
)
def test_fifty_lengths_compile_a_few_kernels(pattern, most_per_kernel):
    lengths = [1, 15, 16, 17, 64, 128, 1024, 4096, *range(100, 100 + 42 * 197, 197)]
    source = KERNELS_FOR_LENGTHS.format(pattern=pattern, lengths=lengths)
    names = run_compiling(source)
    assert len(set(lengths)) == 50
    assert 1 <= max(map(names.count, names)) <= most_per_kernel, names


def steps_of(launch):
    return portable.count_steps(launch.arguments["tables"].items.numpy())


def launches_of(pattern, batch, heads, tokens, kv_heads=None):
    q, k = (torch.empty(batch, n, tokens, 16, dtype=torch.float16) for n in (heads, kv_heads or heads))
    launches = record_launches(q, k, k, lc.compile(pattern, tokens, heads), 90)
    return [launch for launch in launches if launch.kernel.__name__.startswith("attention")]


def test_a_batch_past_the_limit_of_a_grid_s_second_axis_goes_on_its_first():
    assert [launch.programs for launch in launches_of(lc.causal(), 70_000, 1, 16)] == [70_000] * 3


def test_global_rows_and_columns_do_not_set_the_time_at_batch_one():
    for launch in launches_of(lc.load("longformer", radius=256, globals=16), 1, 2, 16384):
        steps = steps_of(launch)
        assert launch.arguments["splits"] > 0
        assert steps.max() <= 2 * np.median(steps)


def test_long_rows_start_first_and_stay_whole_where_other_work_hides_them():
    for launch in launches_of(lc.load("longformer", radius=256, globals=16), 16, 8, 8192):
        steps, heavy = steps_of(launch), launch.arguments["heavy_items"]
        assert (heavy, launch.arguments["splits"]) == (8, 0)
        assert steps[:heavy].min() > 4 * steps[heavy:].max()


def test_query_heads_that_share_a_key_order_share_one_launch_of_dk_dv():
    names = [launch.kernel.__name__ for launch in launches_of(lc.load("bigbird"), 1, 8, 2048, kv_heads=2)]
    assert names.count("attention_backward_kv") == 1
