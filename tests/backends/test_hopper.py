"""The Hopper kernels against dense attention: on an sm_90 card, or under `gluon_interpreter`.

Each test combines several features, since a tile takes long to interpret and a variant takes long to compile.
"""

import math
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch

import layoutc as lc
import oracle
import reference
from plans import candidate_layouts, forced_layout
from random_specs import Case, to_pattern
from targets import HOPPER_CUDA, HOPPER_INTERPRETED, USUAL, only_on
from test_attention_plans import FORCED, NEAR, TWO_PARTS
from test_attention_sequences import BAD_BOUNDS, SINKS, as_tensors, check_packed, check_started, indices

pytest.importorskip("triton")

from layoutc.backends import dispatch
from layoutc.backends.hopper import attention as hopper_backend
from layoutc.backends.portable import attention as portable
from layoutc.backends.portable.launch import Launch
from layoutc.compiler.cost import MOST_ROUNDINGS
from layoutc.compiler.table import TILE
from layoutc.runtime.recording import Replay
from layoutc.runtime.target import target_of
from layoutc.schedule import hopper
from layoutc.schedule.settings import recorded_hopper_settings

pytestmark = pytest.mark.usefixtures("poisoned_memory")

KERNELS = {"forward": "hopper_forward", "dq": "hopper_backward_q", "dkv": "hopper_backward_kv"}
EVERYWHERE = only_on(HOPPER_INTERPRETED, HOPPER_CUDA)
EACH_SLICE = pytest.mark.parametrize(("dim", "dtype"), [(64, torch.float16), (128, torch.bfloat16)], ids=["64", "128"])


class Card:
    """Has few multiprocessors, so that even in a small call a program takes several items. Notes what it launches."""

    def __init__(self):
        self.multiprocessors, self.launches = 2, {kernel: [] for kernel in KERNELS}

    def target_of(self, device):
        def launch(kernel, programs, arguments):
            for name in (name for name in KERNELS if KERNELS[name] == kernel.__name__):
                self.launches[name].append(arguments)
            return target_of(device).launch(kernel, programs, arguments)

        return replace(target_of(device), multiprocessors=self.multiprocessors, launch=launch)

    def kernels_with(self, condition=lambda launch: True):
        return {kernel for kernel, launches in self.launches.items() if any(map(condition, launches))}


@pytest.fixture
def card(target, request, monkeypatch):
    if target.is_interpreted:
        import gluon_interpreter

        gluon_interpreter.schedule.seed(request.node.name)
    card = Card()
    monkeypatch.setattr(dispatch, "target_of", card.target_of)
    monkeypatch.setattr(Replay, "would_hide_launches", staticmethod(lambda: True))
    yield card
    assert card.kernels_with(), "no Hopper kernel ran"


def padded(k, v, padding):
    """k and v with NaN in the padded keys, and the mask on their device."""
    padding = padding.to(k.device)
    return *(x.masked_fill(padding[:, None, :, None], math.nan) for x in (k, v)), padding


def key_bias(q, k):
    """Two terms: one for each head, and one for each batch row that forbids a few keys."""
    (batch, heads, _, _), keys = q.shape, k.shape[2]
    for_rows = reference.random_like(q.new_empty(batch, 1, 1, keys, dtype=torch.float32), seed=5)
    for_rows[..., 4::9] = -math.inf
    return [reference.random_like(q.new_empty(heads, 1, keys), seed=4), for_rows]


@pytest.mark.long
@EVERYWHERE
@EACH_SLICE
def test_views_of_grouped_heads_with_unequal_lengths_and_empty_rows(target, card, dim, dtype):
    """The second tile of queries is empty, and nothing attends to the last tile of keys."""
    spec = {"all": [USUAL, {"not": {"rows": {"at": [40, *range(94, 158)]}}}]}
    q, k, v = target.inputs(2, 2, 140, dim, keys=270, kv_heads=1, dtype=dtype)
    q = q.transpose(1, 2).contiguous().transpose(1, 2)
    k, v = torch.cat([k, torch.full_like(k, math.nan), v], 3).chunk(3, 3)[::2]
    target.check(q, k, v, spec, q_offset=30, return_lse=True)


@pytest.mark.long
@EVERYWHERE
@pytest.mark.parametrize("dims", [(192, 128), (136, 40), (256, 256), (200, 192)], ids=str)
@pytest.mark.parametrize("call", ["rings that wrap", "splits", "passes", "packed", "dropout"])
def test_wide_heads(target, card, dims, call):
    """Neighbouring rows of a narrow window skip each other's steps."""
    card.multiprocessors, tokens = 1, {"rings that wrap": 9 * TILE - 5, "splits": 3500}.get(call, TWO_PARTS.queries)
    q, k, v = target.inputs(1, 1, tokens, dims[0], value_dim=dims[1])
    if call == "passes":
        target.check(q, k, v, TWO_PARTS.spec, layout=forced_layout(TWO_PARTS, passes=2), return_lse=True)
    elif call == "packed":
        check_packed(target, SINKS, [0, 70, 70, 180], q, k, v)
    elif call == "dropout":
        target.check(q, k, v, USUAL, dropout_p=0.25)
    else:
        target.check(q, k, v, {"any": [{"window": {"last": 20}}, *[{"global": {"first": 2}}] * (call == "splits")]})
    assert card.kernels_with(lambda launch: launch["V"].has_splits) == (set(KERNELS) if call == "splits" else set())
    makes_both = all(None not in (launch["dk"], launch["dv"]) for launch in card.launches["dkv"])
    assert makes_both == (dims[1] <= 128 and call != "dropout")


@pytest.mark.long
@EVERYWHERE
@EACH_SLICE
def test_rings_that_wrap_several_times(target, card, dim, dtype):
    card.multiprocessors = 1
    settings = [recorded_hopper_settings(kernel, dim) for kernel in KERNELS]
    slots = max(max(each.own_slots, each.walked_slots) for each in settings)
    target.check(*target.inputs(1, 1, 3 * slots * TILE - 5, dim, dtype=dtype), {"window": {"last": 20}})


def climbing(target, dim, dtype):
    """In base-2 units, each next tile of keys scores higher by up to 12, or lower, according to the query."""
    q, k, v = target.inputs(1, 1, TILE, dim, keys=5 * TILE, dtype=dtype)
    q[..., 0] = torch.linspace(-2, 12, TILE) * math.log(2) * dim**0.5 / 4
    k[..., 0] = 4 * (torch.arange(5 * TILE) // TILE - 2)
    return q, k, v


@EVERYWHERE
@EACH_SLICE
def test_peaks_that_rise_slowly_and_quickly(target, card, dim, dtype):
    target.check(*climbing(target, dim, dtype), "full", return_lse=True)


@EVERYWHERE
def test_a_late_key_that_dominates_its_row_is_weighed_without_rounding(target, card):
    """Equal values then give themselves. Just below 2, a rounding of that weight would show."""
    q, k, v = (torch.zeros_like(x) for x in target.inputs(1, 1, TILE, 64, keys=2 * TILE, dtype=torch.bfloat16))
    q[..., 0], k[:, :, 1:, 0] = torch.linspace(16, 40, TILE), -10
    k[:, :, TILE, 0] = 1
    out = target.attention(q, k, v + 255 / 128, lc.full())
    assert (out == 255 / 128).all()


@EVERYWHERE
def test_a_row_s_bits_do_not_depend_on_when_its_neighbours_peak(target, card):
    q, k, v = climbing(target, 64, torch.float16)
    beside_climbers = target.attention(q, k, v, lc.full())
    q[:, :, 20:] = 0
    assert torch.equal(target.attention(q, k, v, lc.full())[:, :, :20], beside_climbers[:, :, :20])


@EVERYWHERE
def test_the_smallest_head_with_a_negative_scale_and_the_gradient_of_a_sum(target, card):
    q, k, v = (x.requires_grad_() for x in target.inputs(1, 2, 130, 8, dtype=torch.bfloat16))
    out = target.attention(q, k, v, lc.causal(), scale=-0.4)
    out.sum().backward()
    results = {"out": out.detach(), "dq": q.grad, "dk": k.grad, "dv": v.grad}
    reference.assert_accurate(results, q, k, v, oracle.allowed("causal", 130, 130), torch.ones_like(q), scale=-0.4)


@pytest.mark.long
@EVERYWHERE
def test_key_bias_and_dropout_beside_tma_with_a_head_of_80(target, card):
    q, k, v = target.inputs(2, 2, 100, 80, keys=150, kv_heads=1)
    target.check(q, k, v, USUAL, bias=key_bias(q, k), dropout_p=0.25)


BAND = {"window": {"before": 70, "after": 9}}


def bias_matrix(q, *shape, dtype=None):
    """A view of longer rows, which are NaN beyond it. It forbids a few pairs."""
    *leading, keys = shape
    rows = reference.random_like(q.new_empty(*leading, keys + 8, dtype=dtype), seed=6)
    rows[..., 3::7, 5::11], rows[..., keys:] = -math.inf, math.nan
    return rows[..., :keys]


@EVERYWHERE
def test_a_bias_matrix_beside_a_key_bias_on_grouped_heads_of_unequal_lengths(target, card):
    q, k, v = target.inputs(1, 2, 70, 64, keys=104, kv_heads=1)
    target.check(q, k, v, BAND, bias=[key_bias(q, k)[0], bias_matrix(q, 2, 70, 104)], return_lse=True)
    assert card.kernels_with(lambda launch: launch["V"].matrix_term == 1) == set(KERNELS)


@pytest.mark.long
@EVERYWHERE
@pytest.mark.parametrize("dims", [(64, 64), (128, 128), (192, 128)], ids=str)
@pytest.mark.parametrize("call", ["rings that wrap", "splits", "every option"])
def test_a_bias_matrix(target, card, dims, call):
    """The last key that a query sees cuts a vector, and what lies beyond it is NaN."""
    card.multiprocessors, keys = 1, {"rings that wrap": 9 * TILE - 8, "splits": 3504}.get(call, 200)
    q, k, v = target.inputs(1 + (call == "every option"), 1, keys - 13, dims[0], keys=keys, value_dim=dims[1])
    matrix = bias_matrix(q, len(q), 1, keys - 13, keys, dtype=torch.float32 if call == "every option" else None)
    spec, options = {"window": {"last": 20}}, {"bias": [matrix], "q_offset": 0}
    if call == "splits":
        spec = {"any": [spec, {"global": {"first": 2}}]}
    else:
        matrix[..., keys - 13 :] = math.nan
    if call == "every option":
        k, v, padding = padded(k, v, torch.stack([torch.arange(keys) % 3 == 1, torch.arange(keys) >= 50]))
        options |= {"bias": [matrix, *key_bias(q, k)], "key_padding_mask": padding, "dropout_p": 0.25, "softcap": 3.0}
    target.check(q, k, v, spec, **options)
    assert card.kernels_with(lambda launch: launch["V"].has_splits) == (set(KERNELS) if call == "splits" else set())


@pytest.mark.long
@EVERYWHERE
def test_a_learnt_bias_takes_the_portable_dq(target, card):
    q, k, v = target.inputs(1, 2, 136, 128)
    target.check(q, k, v, BAND, bias=[x.requires_grad_() for x in (bias_matrix(q, 136, 136), key_bias(q, k)[0])])
    assert card.kernels_with() == {"forward", "dkv"}


def check_two_passes(target):
    """The reference drops the pairs that the other backends drop."""
    q, k, v = target.inputs(2, 1, TWO_PARTS.queries, 64)
    k, v, padding = padded(k, v, torch.stack([torch.arange(190) % 3 == 1, torch.arange(190) >= 50]))
    options = {"key_padding_mask": padding, "dropout_p": 0.25, "bias": key_bias(q, k), "return_lse": True}
    target.check(q, k, v, TWO_PARTS.spec, layout=forced_layout(TWO_PARTS, passes=2), **options)


@EVERYWHERE
def test_padding_bias_and_dropout_follow_their_tokens_through_two_passes(target, card):
    check_two_passes(target)
    assert card.kernels_with(lambda launch: launch["V"].continues) == set(KERNELS)


@pytest.mark.long
@EVERYWHERE
@pytest.mark.parametrize("chosen", KERNELS)
def test_each_kernel_beside_the_portable_other_two(target, card, chosen, monkeypatch):
    def launch_type(kernel):
        return hopper_backend.HopperLaunch if kernel == chosen else Launch

    forward = partial(portable.forward, launch_type=launch_type("forward"))
    monkeypatch.setattr(hopper_backend, "forward", forward)
    monkeypatch.setattr(
        hopper_backend, "backward", partial(portable.backward, q_launch=launch_type("dq"), kv_launch=launch_type("dkv"))
    )
    check_two_passes(target)
    assert card.kernels_with() == {chosen}


@EVERYWHERE
def test_so_many_passes_that_they_add_up_in_float32(target, card):
    case, passes = FORCED["three passes"]
    assert passes > MOST_ROUNDINGS
    target.check(*target.inputs(1, 1, case.queries, 64), case.spec, layout=forced_layout(case, passes=passes))


@only_on(HOPPER_INTERPRETED)
@pytest.mark.parametrize("name", ["keys gathered", "queries gathered", "holes within the orders"])
def test_one_reordered_pass(target, card, name):
    case, passes = FORCED[name]
    q, k, v = target.inputs(1, 1, case.queries, 128, keys=case.keys)
    target.check(q, k, v, case.spec, layout=forced_layout(case, passes=passes))


@pytest.mark.long
@EVERYWHERE
def test_grouped_heads_with_unequal_numbers_of_passes(target, card):
    case = Case({"heads": [NEAR, TWO_PARTS.spec]}, 190, heads=2)
    layout = candidate_layouts(case)[-1]
    assert [len(plan) for plan in layout.contents.plans] == [1, 2]
    target.check(*target.inputs(1, 2, 190, 128, kv_heads=1, dtype=torch.bfloat16), case.spec, layout=layout)


@pytest.fixture
def small_splits(card, monkeypatch, cache_folder):
    card.multiprocessors = 132
    monkeypatch.setattr(hopper, "FEWEST_TILES_PER_SPLIT", 1)


@pytest.mark.long
@EVERYWHERE
@pytest.mark.usefixtures("small_splits")
def test_global_rows_in_splits_with_grouped_heads_padding_and_dropout(target, card):
    case = Case({"global": {"first": 20}}, 630, heads=2)
    q, k, v = target.inputs(1, 2, case.queries, 64, kv_heads=1)
    k, v, padding = padded(k, v, (torch.arange(case.queries) // 150 == 1)[None])
    layout = forced_layout(case, passes=1, reordered=False)
    target.check(q, k, v, case.spec, layout=layout, key_padding_mask=padding, dropout_p=0.25, return_lse=True)
    assert card.kernels_with(lambda launch: launch["splits"] > launch["C"].consumers) == set(KERNELS)


@pytest.mark.long
@only_on(HOPPER_INTERPRETED)
@pytest.mark.usefixtures("small_splits")
def test_splits_in_a_pass_that_continues_another(target, card):
    case = Case({"any": [{"stride": {"every": 32}}, {"global": {"at": [7]}}]}, 1024)
    layout = forced_layout(case, passes=2)
    reordered_first = sorted(layout.contents.plans[0], key=lambda part: part.key_order is None)
    layout = lc.Layout(replace(layout.contents, plans=(tuple(reordered_first),)))
    target.check(*target.inputs(1, 1, case.queries, 64), case.spec, layout=layout)
    assert card.kernels_with(lambda launch: launch["V"].continues and launch["splits"]) == set(KERNELS)


@EVERYWHERE
def test_packed_documents_with_an_empty_one_and_slack(target, card):
    """The longest has more rows of tiles than a CTA has consumers."""
    q, k, v = target.inputs(1, 2, 380, 64, kv_heads=1)
    check_packed(target, SINKS, [0, 1, 1, 271, 335, 360], q, k, v, return_lse=True)


@EVERYWHERE
def test_packed_documents_with_padding_bias_and_dropout(target, card):
    q, k, v = target.inputs(1, 2, 180, 128, dtype=torch.bfloat16)
    k, v, padding = padded(k, v, (torch.arange(180) % 7 == 2)[None])
    options = {"key_padding_mask": padding, "bias": key_bias(q, k), "dropout_p": 0.25}
    check_packed(target, {"heads": ["full", USUAL]}, [0, 30, 170], q, k, v, **options)


@EVERYWHERE
def test_left_padded_rows_in_a_static_cache(target, card):
    q, k, v = target.inputs(3, 2, 100, 64, keys=260, kv_heads=1)
    check_started(target, SINKS, [9, 148, 260], q, k, v, q_offset=indices(90, q), return_lse=True)


@EVERYWHERE
@pytest.mark.parametrize("options", [options for options, _ in BAD_BOUNDS])
def test_bad_bounds_that_only_the_kernels_see_give_nan(target, card, options, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    q, k, v = target.inputs(1, 1, 100, 64)
    options = as_tensors({"max_seqlen": 100} | options if "cu_seqlens" in options else options, q)
    results = reference.differentiate(lambda *qkv: target.attention(*qkv, lc.causal(), **options), q, k, v, q)
    assert results["out"].isnan().all()


def check_repeatedly(target, pattern, mask, q, k, v, **options):
    """Later runs are replayed. The dense reference takes one batch row at a time, to fit in memory."""
    upstream = reference.random_like(q)
    first, *others = (
        reference.differentiate(lambda *qkv: target.attention(*qkv, pattern, **options), q, k, v, upstream)
        for _ in range(5)
    )
    for results in others:
        reference.assert_same_bits(results, first)
    for row in range(len(q)):
        results = {name: result[row, None] for name, result in first.items()}
        reference.assert_accurate(results, *(x[row, None] for x in (q, k, v)), mask, upstream[row, None])


@only_on(HOPPER_CUDA)
@EACH_SLICE
@pytest.mark.parametrize(
    ("spec", "batch", "heads", "tokens"),
    [
        pytest.param("causal", 8, 8, 2900, id="causal"),
        pytest.param({"any": [{"window": {"last": 100}}, {"global": {"first": 2}}]}, 6, 4, 4500, id="global rows"),
    ],
)
def test_a_whole_card_gives_the_same_bits_on_every_run(target, spec, batch, heads, tokens, dim, dtype):
    layout = forced_layout(Case(spec, tokens, heads=heads), passes=1, reordered=False)
    q, k, v = target.inputs(batch, heads, tokens, dim, kv_heads=heads // 2, dtype=dtype)
    check_repeatedly(target, layout, oracle.allowed(spec, tokens, tokens), q, k, v)


@only_on(HOPPER_CUDA)
def test_a_whole_card_gives_the_same_bits_for_packed_documents(target):
    boundaries = [0, 1500, *range(1501, 3000, 37), 3000]
    document = np.searchsorted(boundaries, np.arange(3000), side="right")
    mask = np.tril(document[:, None] == document)
    q, k, v = target.inputs(1, 12, 3000, 64, kv_heads=6)
    check_repeatedly(target, to_pattern("causal"), mask, q, k, v, cu_seqlens=indices(boundaries, q), max_seqlen=1500)
