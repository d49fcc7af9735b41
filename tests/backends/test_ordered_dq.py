"""The Hopper backward pass in five products, whose adds to dQ come in a fixed order."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch

import layoutc as lc
import reference
from random_specs import to_pattern
from targets import HOPPER_CUDA, HOPPER_INTERPRETED, only_on

pytest.importorskip("triton")

from layoutc.backends import dispatch
from layoutc.backends.call import Arguments, Call
from layoutc.backends.hopper import plans
from layoutc.estimator import launches
from layoutc.estimator.census import Census
from layoutc.estimator.workload import Workload
from layoutc.runtime.target import Target, target_of
from layoutc.schedule.settings import recorded_hopper_settings

pytestmark = pytest.mark.usefixtures("poisoned_memory", "cache_folder")
EVERYWHERE = only_on(HOPPER_INTERPRETED, HOPPER_CUDA)
BAND = {"window": {"before": 150, "after": 70}}


def from_steps(fewest):
    return lambda *asked: replace(recorded_hopper_settings(*asked), fewest_steps=fewest)


@pytest.fixture
def card(target, request, monkeypatch):
    """It takes five products wherever they can serve, and must have done so by the test's end."""
    if target.is_interpreted:
        import gluon_interpreter

        gluon_interpreter.schedule.seed(request.node.name)
    names, changes = set(), {"hopper_settings": from_steps(0)}

    def changed(device):
        def launch(kernel, programs, arguments):
            names.add(kernel.__name__)
            return target_of(device).launch(kernel, programs, arguments)

        return replace(target_of(device), launch=launch, **changes)

    monkeypatch.setattr(dispatch, "target_of", changed)
    yield changes
    assert "finish_dq_totals" in names and not names & {"hopper_backward_q", "attention_backward_q"}


def check(target, spec, q, k, v, q_offset=None, **options):
    layout = lc.compile(to_pattern(spec), q.shape[2], q.shape[1], k.shape[2], q_offset)
    return target.check(q, k, v, spec, layout=layout, **options)


@EVERYWHERE
@pytest.mark.parametrize("dim", [128, 64])
def test_a_causal_call_with_an_odd_number_of_key_tiles(target, card, dim):
    check(target, "causal", *target.inputs(1, 1, 300, dim, dtype=torch.bfloat16), return_lse=True)


@pytest.mark.long
@EVERYWHERE
def test_grouped_heads_with_their_own_patterns_in_a_batch_of_views(target, card):
    q, k, v = (x.transpose(1, 2).contiguous().transpose(1, 2) for x in target.inputs(2, 4, 330, 64, kv_heads=2))
    check(target, {"heads": [BAND, "causal", "causal"]}, q, k, v)


@pytest.mark.long
@EVERYWHERE
def test_empty_rows_unseen_keys_and_narrower_values(target, card):
    spec = {"causal": True, "pattern": {"all": [BAND, {"not": {"rows": {"at": list(range(94, 158))}}}]}}
    q, k, v = target.inputs(1, 1, 200, 128, keys=500, value_dim=64)
    k[:, :, 230:] = v[:, :, 230:] = math.nan
    check(target, spec, q, k, v, q_offset=30)


@EVERYWHERE
@pytest.mark.parametrize("first", [0, 64], ids=["the first consumer's", "the second's"])
def test_a_tile_of_keys_that_no_query_sees_may_hold_nan(target, card, first):
    q, k, v = target.inputs(1, 1, 100, 64, keys=192)
    k[:, :, first : first + 64] = v[:, :, first : first + 64] = math.nan
    check(target, {"not": {"columns": {"at": list(range(first, first + 64))}}}, q, k, v)


@pytest.mark.long
@EVERYWHERE
@pytest.mark.parametrize("dim", [64, 128])
def test_a_key_bias_and_a_negative_scale(target, card, dim):
    q, k, v = target.inputs(1, 2, 260, dim)
    check(target, BAND, q, k, v, scale=-0.1, bias=[reference.random_like(q[:, :, None, :, 0])])


@pytest.mark.long
@EVERYWHERE
@pytest.mark.parametrize("dim", [64, 128])
def test_items_without_a_step_between_others_and_queries_that_tma_cannot_fetch(target, card, dim):
    card["multiprocessors"] = 1
    card["hopper_settings"] = lambda *asked: replace(from_steps(0)(*asked), descriptors=False)
    spec = {"heads": [{"all": [BAND, {"not": {"columns": {"at": list(range(128, 384))}}}]}, BAND]}
    check(target, spec, *target.inputs(2, 2, 520, dim))


@only_on(HOPPER_CUDA)
@pytest.mark.parametrize("dim", [64, 128])
@pytest.mark.parametrize("multiprocessors", [5, 132, 400], ids=["few", "all", "more than are resident"])
def test_two_streams_give_the_same_bits_a_thousand_times(target, card, dim, multiprocessors):
    card["multiprocessors"] = multiprocessors
    q, k, v = target.inputs(1, 4, 4096, dim, kv_heads=2)
    expected, layout, gradient = (
        check(target, "causal", q, k, v),
        lc.compile(lc.causal(), 4096),
        reference.random_like(q),
    )
    streams = [torch.cuda.Stream() for _ in range(2)]
    differing = [torch.zeros((), dtype=torch.int64, device=q.device) for _ in streams]
    torch.cuda.synchronize()
    for _ in range(500):
        for stream, count in zip(streams, differing, strict=True):
            with torch.cuda.stream(stream):
                results = reference.differentiate(lambda *qkv: target.attention(*qkv, layout), q, k, v, gradient)
                count += (results["dq"] != expected["dq"]).sum()
    torch.cuda.synchronize()
    assert [int(count) for count in differing] == [0, 0]


H100 = Target(90, 132)


def call_of(pattern, tokens=4096, batch=64, heads=1, kv_heads=None, dim=128, **options):
    shapes = ((batch, each, tokens, dim) for each in (heads, kv_heads or heads))
    q, k = (torch.empty(dim, dtype=torch.float16).expand(shape) for shape in shapes)
    return Call(Arguments(q, k, k, **options), lc.compile(pattern, tokens, heads))


LONG = {"tokens": 16384, "batch": 32}
FIVE_PRODUCTS = {
    "causal": (lc.causal(), {}),
    "a band": (lc.window(last=1024), {}),
    "a band of a million tokens": (lc.window(last=1024), {"tokens": 1 << 20, "batch": 1}),
    "a wide band on both sides": (lc.window(before=4096, after=4096), LONG),
    "a prefix": (lc.causal() | lc.columns(first=4096), LONG),
    "causal chunks": (lc.chunks(2048) & lc.causal(), LONG),
    "rows that begin alike, and are so long that they start far apart": (lc.full(), LONG),
    "a head that sees nothing": (lc.heads([lc.causal(), lc.causal(), lc.causal() - lc.causal()]), {"heads": 3}),
}
SEVEN_PRODUCTS = {
    "short rows": (lc.window(last=512), {}),
    "scattered blocks": (lc.block(128, lc.random(32)), LONG),
    "neighbours that share few tiles": (lc.block(64, lc.random(36)), {}),
    "a tile of queries that all add to": (lc.window(last=2400) | lc.rows(first=64), LONG),
    "short rows that begin alike": (lc.chunks(1024), LONG),
    "too few rows to hide the last": (lc.causal(), {"batch": 16}),
    "the same of grouped heads": (lc.causal(), {"batch": 16, "heads": 4, "kv_heads": 1}),
    "padded heads": (lc.causal(), {"dim": 96}),
    "reordered": (lc.stride(2), {}),
    "a row that needs splits": (lc.window(last=2400) | lc.columns(first=64), LONG),
}


@pytest.mark.parametrize("name", FIVE_PRODUCTS | SEVEN_PRODUCTS)
def test_only_many_long_rows_whose_adds_seldom_wait_take_five_products(name):
    pattern, sizes = (FIVE_PRODUCTS | SEVEN_PRODUCTS)[name]
    call = call_of(pattern, **sizes)
    assert plans.adds_dq(call, H100) == (name in FIVE_PRODUCTS)
    batch, heads, tokens, dim = call.q.shape
    workload = Workload(batch, heads, call.k.shape[1], tokens, tokens, dim, dim, "float16", training=True)
    for layout in (None, call.layout):
        census = Census(call.layout.contents.request, heads, layout)
        assert launches.adds_dq(workload, census) == (name in FIVE_PRODUCTS)


@pytest.mark.parametrize(
    "option", [{"dropout_p": 0.1}, {"key_padding_mask": torch.zeros(64, 4096, dtype=torch.bool)}, {"softcap": 5.0}]
)
def test_options_that_keep_seven_products(option):
    assert not plans.adds_dq(call_of(lc.causal(), **option), H100)


@pytest.mark.parametrize("pattern", [lc.causal(), lc.heads([lc.block(128, lc.random(12, per_head=True)), lc.full()])])
def test_each_tile_is_added_to_in_the_order_of_the_tickets(pattern):
    """So no add waits for an item that no CTA has taken."""
    target = replace(H100, hopper_settings=from_steps(0))
    (plan,) = plans.plans_of(call_of(pattern, heads=4, kv_heads=2), target, is_backward=True)
    steps, places, counters = plan.tables.steps.view(-1, 3).numpy(), plan.tables.places.numpy(), np.zeros((4, 64), int)
    for item in plan.lists[0].records.view(plan.lists[0].most, -1).numpy():
        for head, _, _, begin, end in item[6:].reshape(-1, 5):
            assert (places[begin:end] == counters[head, steps[begin:end, 0]]).all()
            counters[head, steps[begin:end, 0]] += 1
    assert counters.min() > 0
