"""Attention under reordered plans, several passes and grouped heads."""

from dataclasses import replace

import pytest
import torch

import plans
import reference
from random_specs import Case, random_case
from sweeps import sweep
from targets import HOPPER_CUDA, TORCH_CPU, TORCH_CUDA, TRITON_CUDA, USUAL, only_on

pytestmark = pytest.mark.usefixtures("poisoned_memory")

NEAR = {"window": {"before": 5, "after": 2}}
TWO_PARTS = Case({"any": [NEAR, {"stride": {"every": 3}}]}, 190)
FORCED = {
    "keys gathered": (Case({"columns": {"every": 5, "offset": 2}}, 70, 140), 1),
    "queries gathered": (Case({"rows": {"every": 5, "offset": 2}}, 140, 70), 1),
    "holes within the orders": (Case({"neighborhood": {"grid": [11, 13], "size": [3, 3]}}, 143), 1),
    "two passes": (TWO_PARTS, 2),
    "two passes, offset": (replace(TWO_PARTS, queries=140, keys=250, q_offset=29), 2),
    "rows that either pass leaves empty": (
        Case(
            {
                "all": [TWO_PARTS.spec, {"not": {"rows": {"at": [0, 100]}}}],
            },
            190,
        ),
        2,
    ),
    "three passes": (Case({"any": [NEAR, {"stride": {"every": 4}}, {"stride": {"every": 5}}]}, 250), 3),
}


def inputs_for(target, case, *, batch=1, dim=64, dtype=None, **sizes):
    """The kernels' float16 tiles are the larger, which keeps these lengths within the interpreter's reach."""
    dtype = dtype or (torch.float16 if target.is_interpreted else None)
    return target.inputs(batch, case.heads, case.queries, dim, keys=case.keys, dtype=dtype, **sizes)


@pytest.mark.parametrize(("case", "passes"), FORCED.values(), ids=FORCED)
def test_reordered_plans(target, case, passes):
    layout = plans.forced_layout(case, passes=passes)
    target.check(*inputs_for(target, case), case.spec, layout=layout, return_lse=True)


def test_two_passes_in_bfloat16(target):
    layout = plans.forced_layout(TWO_PARTS, passes=2)
    target.check(*inputs_for(target, TWO_PARTS, dtype=torch.bfloat16), TWO_PARTS.spec, layout=layout)


def test_padding_follows_its_keys_through_each_pass_s_order(target):
    q, k, v = inputs_for(target, TWO_PARTS, batch=2)
    padding = torch.stack([torch.arange(190) % 3 == 1, torch.arange(190) >= 50]).to(target.device)
    k, v = (x.masked_fill(padding[:, None, :, None], torch.nan) for x in (k, v))
    target.check(q, k, v, TWO_PARTS.spec, layout=plans.forced_layout(TWO_PARTS, passes=2), key_padding_mask=padding)


@pytest.mark.long
@only_on(TORCH_CPU)
@pytest.mark.parametrize("seed", sweep(range(700, 730)))
def test_results_do_not_depend_on_the_plan(target, seed, tmp_path):
    case = random_case(seed, tmp_path, longest=300)
    q, k, v = inputs_for(target, case, dim=8, dtype=torch.float64)
    upstream, mask = reference.random_like(q), torch.from_numpy(case.mask())[None]
    expected = reference.differentiate(lambda *x: reference.dense_attention(*x, mask, 8**-0.5), q, k, v, upstream)
    for layout in plans.candidate_layouts(case):
        results = reference.differentiate(
            lambda *x, layout=layout: target.attention(*x, layout, return_lse=True), q, k, v, upstream
        )
        torch.testing.assert_close(results, expected, rtol=0, atol=1e-12)


@pytest.mark.long
@pytest.mark.parametrize("kv_heads", [2, 1], ids=["grouped", "one for all"])
def test_grouped_heads_with_patterns_of_their_own(target, kv_heads):
    spec = {"heads": [USUAL, {"all": [USUAL, "causal"]}, {"not": USUAL}]}
    target.check(*target.inputs(1, 4, target.tokens, 64, kv_heads=kv_heads), spec)


def test_grouped_heads_with_key_orders_of_their_own(target):
    """The first KV head serves three key orders, and the second only one."""
    columns = [{"columns": {"every": 5, "offset": offset}} for offset in (1, 2, 3, 1, 1, 1)]
    case = Case({"heads": columns}, 40, 140, heads=6)
    layout = plans.forced_layout(case, passes=1)
    assert len({plan[0].key_order.tobytes() for plan in layout.contents.plans}) == 3
    target.check(*inputs_for(target, case, kv_heads=2), case.spec, layout=layout)


def test_grouped_heads_with_unequal_numbers_of_passes(target):
    case = Case({"heads": [NEAR, TWO_PARTS.spec]}, 190, heads=2)
    layout = plans.candidate_layouts(case)[-1]
    assert [len(plan) for plan in layout.contents.plans] == [1, 2]
    target.check(*inputs_for(target, case, kv_heads=1), case.spec, layout=layout)


@only_on(TORCH_CPU, TORCH_CUDA, TRITON_CUDA, HOPPER_CUDA)
def test_global_tokens_whose_rows_are_split(target):
    spec = {"any": [USUAL, {"global": {"first": 2}}]}
    target.check(*target.inputs(1, 1, 2500, 64), spec, return_lse=True)


@only_on(TORCH_CPU, TORCH_CUDA, TRITON_CUDA, HOPPER_CUDA)
def test_gradients_are_the_same_bits_on_every_run(target):
    """Many programs add to each key here. The interpreter runs them in turn, so it could show no race."""
    torch.use_deterministic_algorithms(False)
    case = Case({"any": [TWO_PARTS.spec, {"global": {"first": 2}}]}, 600 if target.device == "cpu" else 2500, heads=4)
    layout = plans.forced_layout(case, passes=2)
    q, k, v = inputs_for(target, case, batch=2, kv_heads=1)
    upstream = reference.random_like(q)
    first, *others = (
        reference.differentiate(lambda *x: target.attention(*x, layout), q, k, v, upstream) for _ in range(5)
    )
    for results in others:
        reference.assert_same_bits(results, first)
