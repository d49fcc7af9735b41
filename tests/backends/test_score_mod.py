"""A score function gives what dense attention gives with it, in every kind of call, with all gradients."""

import math
from functools import partial

import pytest
import torch

import layoutc as lc
import oracle
import reference
import with_inputs
from plans import forced_layout
from random_specs import Case, to_pattern
from score_functions import FUNCTIONS, HEADS, POSITIONS, TOKENS, Function
from sweeps import sweep
from targets import HOPPER_INTERPRETED, QUICK_OR_LONG, TARGETS, TRITON_CUDA, TRITON_INTERPRETED, USUAL, only_on
from test_attention_sequences import SINKS, all_options, check_packed, check_started, indices

EVERYWHERE = only_on(*QUICK_OR_LONG)
DISTANCES = FUNCTIONS["negative indices"]


def inputs(target, batch, queries, keys=None, seed=0):
    return target.inputs(batch, HEADS, queries, 16, keys=keys, kv_heads=1, seed=seed)


def on_draws(target, check, *sizes):
    reference.check_draws(lambda seed: check(*inputs(target, *sizes, seed=seed)), 8 if target.device == "cuda" else 1)


@only_on(*TARGETS, HOPPER_INTERPRETED)
def test_it_sees_every_position_and_its_tensors_get_gradients(target):
    q, k, v = inputs(target, 1 if target.is_interpreted else 2, target.tokens - 9, target.tokens)
    target.check(q, k, v, USUAL, q_offset=5, **POSITIONS.options(q.device))


@EVERYWHERE
@pytest.mark.parametrize("name", FUNCTIONS)
def test_each_function(target, name):
    on_draws(target, partial(target.check, spec=USUAL, **FUNCTIONS[name].options(target.device)), 2, target.tokens)


@EVERYWHERE
@pytest.mark.parametrize("dtype", sweep([torch.float16, torch.bfloat16, torch.float64]), ids=str)
def test_tensors_of_each_precision(target, dtype):
    q, k, v = inputs(target, 1, target.tokens)
    target.check(q, k, v, USUAL, **DISTANCES.options(q.device, dtype))


@EVERYWHERE
@pytest.mark.parametrize("head_dim", sweep([128, 256], quick=0))
@pytest.mark.parametrize("name", ["cap", "positions"])
def test_larger_heads(target, name, head_dim):
    q, k, v = target.inputs(1, HEADS, 2 * target.tokens, head_dim)
    target.check(q, k, v, USUAL, **FUNCTIONS[name].options(q.device))


@EVERYWHERE
def test_it_comes_after_the_cap_and_before_alibi_and_bias(target):
    q, k, v = inputs(target, 2, target.tokens)
    options = all_options(q, k) | {"bias": [reference.random_like(q.new_empty(k.shape[2]))]}
    target.check(q, k, v, USUAL, **options, **POSITIONS.options(q.device))


@EVERYWHERE
@pytest.mark.parametrize("function", [POSITIONS, DISTANCES], ids=["positions", "distances"])
@pytest.mark.parametrize(
    "spec",
    [{"stride": {"every": 2}}, {"any": [{"stride": {"every": 3}}, {"window": {"last": 9}}]}, {"columns": {"every": 5}}],
    ids=["evenly spaced", "two passes", "unlike spacings"],
)
def test_reordered_tokens_keep_their_positions(target, spec, function):
    q, k, v = inputs(target, 1, 150 if target.is_interpreted else 500)
    layout = forced_layout(Case(spec, q.shape[2], heads=HEADS), passes=2 if "any" in spec else 1)
    target.check(q, k, v, spec, layout=layout, **function.options(q.device))


@EVERYWHERE
@pytest.mark.parametrize("spec", [SINKS, {"any": [SINKS, {"global": {"at": [-2]}}]}], ids=["sinks", "negative at"])
def test_positions_count_from_the_start_of_each_sequence(target, spec):
    options = POSITIONS.options(target.device)
    check_packed(target, spec, [0, 3, 3, 80, 110], *inputs(target, 1, 120), **options)
    check_started(target, spec, [0, 37], *inputs(target, 2, 30, 100), **options)


@only_on(*TARGETS)
@pytest.mark.parametrize("starts", sweep([[5, 70], None], quick=1), ids=str)
def test_decoding(target, starts):
    q, k, v = inputs(target, 2, 2, 100)
    check_started(target, SINKS, starts, q, k, v, q_offset=indices(90, q), **POSITIONS.options(q.device))


@EVERYWHERE
@pytest.mark.parametrize("function", [POSITIONS, DISTANCES], ids=["positions", "distances"])
@pytest.mark.parametrize("bounds", ["offset", "starts", "packed"])
@pytest.mark.parametrize("node", ["groups", "selected"])
def test_pairs_that_inputs_decide(target, node, bounds, function):
    batch, queries = (1, 100) if bounds == "packed" else (2, 20 if node == "selected" else 80)
    q, k, _ = inputs(target, batch, queries, 100)
    generator = torch.Generator().manual_seed(0)
    if node == "groups":
        spec, given = {"groups": {"input": "x"}}, torch.randint(3, (batch, 100), generator=generator)
    else:
        spec = {"selected": {"input": "x", "queries": 1, "keys": 4}}
        given = torch.randint(25, (batch, 1, queries, 6), generator=generator)
    spec, given = {"any": [spec, {"window": {"last": 3}}]}, {"x": given.numpy()}
    options, extents = {
        "offset": ({"q_offset": 11}, [(0, 0, 100), (1, 0, 100)]),
        "starts": ({"starts": indices([7, 41], q)}, [(0, 7, 100), (1, 41, 100)]),
        "packed": ({"cu_seqlens": indices([0, 30, 30, 100], q)}, with_inputs.documents([0, 30, 100])),
    }[bounds]
    mask = with_inputs.mask_of_sequences(spec, given, q, k, extents, options.get("q_offset", 100 - queries))
    options |= function.options(q.device)
    on_draws(target, lambda *qkv: with_inputs.check(target, spec, given, *qkv, mask, **options), batch, queries, 100)


@only_on(*TARGETS)
def test_it_need_have_no_value_where_the_pattern_forbids_a_pair(target):
    """There the table is too short, and the root is of a negative number."""
    function = Function(lambda table: lambda s, b, h, i, j: s * (i - j + 1).sqrt() / table[i - j].abs(), ((9,),))
    q, k, v = inputs(target, 1, 40)
    options = function.options(q.device)
    options["captured"] = [(options["captured"][0].detach().abs() + 2).requires_grad_()]
    target.check(q, k, v, {"window": {"last": 9}}, **options)


@EVERYWHERE
def test_what_lies_outside_a_tensor_is_zero_and_is_neither_read_nor_written(target):
    q, k, v = inputs(target, 1, 40)
    memory = torch.full((3, 3000), math.nan, device=q.device)
    memory[1, 1500:1505] = torch.arange(5)
    table, pattern = memory[1:2, 1500:1505], lc.full()

    def attend(q, k, v, table):
        return target.attention(q, k, v, pattern, score_mod=lambda s, b, h, i, j: s + table[h, (i - j) ** 9 + i - j])

    def within_bounds(table):
        def score_mod(s, b, h, i, j):
            index = (i - j) ** 9 + i - j
            return s + torch.where((h == 0) & (index >= -5) & (index < 5), table[0, index.clamp(-5, 4)], 0)

        return score_mod

    grad_out, captured = reference.random_like(q), [table.requires_grad_()]
    results = reference.differentiate(attend, q, k, v, grad_out, captured=captured)
    mask = oracle.allowed("full", 40)
    reference.assert_accurate(results, q, k, v, mask, grad_out, make_score_mod=within_bounds, captured=captured)


@only_on(*TARGETS)
def test_a_row_of_huge_negative_scores_stays_finite(target):
    q, k, v = inputs(target, 1, 20)

    def attend(*qkv):
        return target.attention(*qkv, lc.causal(), score_mod=lambda s, b, h, i, j: torch.where(i == 7, -1e9, s))

    assert all(result.isfinite().all() for result in reference.differentiate(attend, q, k, v, q).values())


@only_on(TRITON_INTERPRETED, TRITON_CUDA)
def test_only_a_learnt_tensor_is_refused_where_results_must_repeat(target):
    q, k, v = inputs(target, 1, 10)
    table = torch.zeros(TOKENS, device=q.device)

    def step():
        out = target.attention(q.requires_grad_(), k, v, lc.causal(), score_mod=lambda s, b, h, i, j: s + table[j])
        out.sum().backward()

    torch.use_deterministic_algorithms(True)
    try:
        step()
        table.requires_grad_()
        with pytest.raises(RuntimeError, match=r"layoutc's fused kernels .* no fixed order"):
            step()
        torch.use_deterministic_algorithms(True, warn_only=True)
        with pytest.warns(UserWarning, match="no fixed order"):
            step()
    finally:
        torch.use_deterministic_algorithms(False)


def test_the_backward_pass_of_a_learnt_table_keeps_no_tensor_of_pairs():
    q, k, v = reference.random_inputs(1, HEADS, TOKENS, 16)
    (table,), sizes = DISTANCES.options("cpu")["captured"], []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.numel()) or x, lambda x: x):
        out = lc.attention(q, k, v, to_pattern(USUAL), score_mod=DISTANCES.make(table))
    out.sum().backward()
    assert max(sizes) == q.numel() and table.grad.count_nonzero()
