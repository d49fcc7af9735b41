"""Patterns whose pairs a call's tensors decide, on every backend."""

import itertools

import numpy as np
import pytest
import torch

import layoutc as lc
import reference
import with_inputs
from input_kinds import KINDS, call_of, flags, ids, kinds, lists, top
from layoutc import limits
from layoutc.backends import dispatch
from layoutc.compiler.lower import Extent
from layoutc.language.drawing import drawn_on_device
from layoutc.layout import cache
from layoutc.layout.terms import fits_one_term, terms_of
from layoutc.schedule import routes
from random_specs import to_pattern
from sweeps import sweep
from targets import (
    HOPPER_CUDA,
    HOPPER_INTERPRETED,
    QUICK_OR_LONG,
    TARGETS,
    TRITON_CUDA,
    TRITON_INTERPRETED,
    only_on,
)

pytestmark = pytest.mark.usefixtures("poisoned_memory")
EVERY_TARGET = only_on(*TARGETS, HOPPER_INTERPRETED)
FUSED = only_on(TRITON_INTERPRETED, HOPPER_INTERPRETED, TRITON_CUDA, HOPPER_CUDA)


@EVERY_TARGET
@pytest.mark.parametrize("kind", sweep(KINDS, 2))
def test_each_kind_with_padding_bias_and_dropout(target, kind):
    spec, inputs, q, k, v = call_of(target, kind, dim=64, dtype=torch.float16)
    padding = (torch.arange(k.shape[2], device=q.device) % 7 == 3)[None]
    k, v = (x.masked_fill(padding[..., None], torch.nan) for x in (k, v))
    options = {"key_padding_mask": padding, "dropout_p": 0.2, "return_lse": True}
    with_inputs.check(target, spec, inputs, q, k, v, bias=[reference.random_like(q[:, :, None, :, 0])], **options)


@pytest.mark.parametrize("kind", sweep(KINDS, 0))
def test_each_kind_with_a_cap_slopes_and_learnt_terms(target, kind):
    spec, inputs, q, k, v = call_of(target, kind)
    shapes = (*q.shape[:3], k.shape[2]), (q.shape[1], 1, k.shape[2])
    bias = [reference.random_like(q.new_empty(shape)).requires_grad_() for shape in shapes]
    slopes = torch.linspace(0.01, 0.1, q.shape[1], device=q.device)
    with_inputs.check(target, spec, inputs, q, k, v, bias=bias, softcap=5.0, alibi_slopes=slopes, return_lse=True)


@pytest.mark.long
@pytest.mark.parametrize("block", [128, 64, 24])
def test_a_few_queries_of_many_heads_walk_their_own_blocks(target, block):
    q, k, v = target.inputs(1, 32, 3, 64, keys=300, kv_heads=2, dtype=torch.float16)
    with_inputs.check(target, top(1, block), lists((1, 2, 3, 3), -(-300 // block)), q, k, v)


@pytest.mark.long
@pytest.mark.parametrize("kind", ["flags", "by query"])
@pytest.mark.parametrize(("dim", "dtype"), [(300, torch.bfloat16), (128, torch.bfloat16), (24, torch.float32)])
def test_head_sizes_and_dtypes(target, kind, dim, dtype):
    with_inputs.check(target, *call_of(target, kind, dim=dim, dtype=dtype))


@pytest.mark.gpu
@pytest.mark.parametrize("dim", [64, 128])
@pytest.mark.parametrize("kind", KINDS)
@only_on(TRITON_CUDA, HOPPER_CUDA)
def test_long_calls_give_the_same_bits_twice(target, kind, dim):
    call = call_of(target, kind, tokens=5000, dim=dim, dtype=torch.bfloat16)
    reference.assert_same_bits(with_inputs.check(target, *call), with_inputs.check(target, *call))


@pytest.mark.long
@FUSED
@pytest.mark.parametrize("kind", ["flags", "blocks", "by rank"])
def test_long_rows_and_columns_are_split(target, kind, monkeypatch):
    from layoutc.backends.portable.launch import Launch

    combined, combine = [], Launch.combine_splits

    def count_and_combine(launch, *arguments, **keywords):
        for items in launch.plan.lists[1:] if launch.plan.term and not launch.target.only_builds else ():
            combined.append(int(items.records[items.start]))
        combine(launch, *arguments, **keywords)

    monkeypatch.setattr(Launch, "combine_splits", count_and_combine)
    with_inputs.check(target, *call_of(target, kind, tokens=1150, dtype=torch.float16))
    assert any(combined)


@only_on(HOPPER_INTERPRETED, HOPPER_CUDA)
@pytest.mark.parametrize("kind", sweep(["matrix", "groups", "flags"], 0))
def test_tiles_beyond_the_room_for_bitmasks_give_the_same_bits(target, kind, monkeypatch):
    call = call_of(target, kind, tokens=200, dim=64)
    expected, room_for = with_inputs.check(target, *call), routes.room_for
    cache.clear_memory()
    monkeypatch.setattr(routes, "room_for", lambda *arguments: room_for(*arguments)._replace(bitmasks=2))
    reference.assert_same_bits(with_inputs.check(target, *call), expected)


@only_on(HOPPER_INTERPRETED, HOPPER_CUDA)
def test_the_room_for_bitmasks_yields_to_the_table_limit(target, monkeypatch):
    from layoutc.backends.portable.listing import Lister

    spec, inputs, heads, _ = kinds(128)["matrix"]
    monkeypatch.setattr("layoutc.backends.portable.listing._SHARE_OF_LIMIT_FOR_BITMASKS", limits.max_table_bytes())
    list_steps, rooms = Lister.list_steps, []
    monkeypatch.setattr(Lister, "list_steps", lambda self, *rest: rooms.append(self._room) or list_steps(self, *rest))
    with_inputs.check(target, spec, inputs, *target.inputs(1, heads, 128, 64))
    assert {room.bitmasks for room in rooms} == {1}


@FUSED
@pytest.mark.parametrize("dtype", sweep([torch.float16, torch.float32], 0), ids=str)
@pytest.mark.parametrize("beside", sweep([None, {"window": {"last": 3}}]), ids=str)
def test_dq_adds_to_single_keys_unless_results_must_repeat(target, beside, dtype, monkeypatch):
    from layoutc.backends.portable.launch import Launch

    adds, run, tokens = [], Launch.run, 12 if target.is_interpreted else 300
    monkeypatch.setattr(Launch, "run", lambda launch: (adds.append(launch.plan.adds_to_keys), run(launch)))
    spec = {"causal": True, "pattern": {"any": [top(1, 1)["pattern"], *filter(None, [beside])]}}
    qkv, padding = target.inputs(1, 8, tokens, 16, kv_heads=2, dtype=dtype), torch.arange(tokens)[None] == 5
    options = {"key_padding_mask": padding.to(target.device), "dropout_p": 0.2}
    for must_repeat in (False, False, True):
        adds.clear()
        torch.use_deterministic_algorithms(must_repeat, warn_only=True)
        with_inputs.check(target, spec, lists((1, 2, tokens, 5), tokens), *qkv, **options)
        assert adds and any(adds) != must_repeat


WINDOW, BLOCKS = lc.window(before=100, after=100), lc.selected(input="top", queries=64, keys=64)


@pytest.mark.parametrize(
    ("pattern", "affords", "fits"),
    [
        (WINDOW | lc.global_(input="g"), False, True),
        (lc.global_(input="g"), False, True),
        (lc.causal() | lc.columns(input="g"), False, True),
        (WINDOW | BLOCKS, True, True),
        (drawn_on_device(lc.load("bigbird")), True, True),
        (WINDOW | BLOCKS, False, False),
        (WINDOW | BLOCKS | lc.global_(input="g"), True, False),
        (WINDOW | lc.rows(input="g") | lc.columns(input="h"), True, False),
        (WINDOW | lc.groups(input="ids"), True, False),
        (WINDOW | lc.selected(input="top"), True, False),
        (lc.stride(64) | lc.global_(input="g"), True, False),
        (lc.stride(64) & lc.global_(input="g"), True, False),
        (lc.block(64, lc.random(2, among="past")) | BLOCKS, True, False),
    ],
)
def test_only_a_static_part_that_would_lose_nothing_shares_its_term_s_launch(pattern, affords, fits):
    assert fits_one_term(pattern, Extent(8192, 8192, 0), 2, affords) == fits


@EVERY_TARGET
@pytest.mark.parametrize("kind", sweep(["flags", "groups", "by query"], 0))
def test_decoding_reads_nothing_past_its_position_under_a_causal_pattern(target, kind):
    spec, inputs, heads, kv_heads = kinds(100)[kind]
    spec = {"causal": True, "pattern": spec.get("pattern", spec)}
    inputs = {"top": inputs["top"][:, :, :3]} if "top" in inputs else inputs
    q, k, v = target.inputs(1, heads, 3, 16, keys=100, kv_heads=kv_heads)
    k[:, :, 73:] = v[:, :, 73:] = torch.nan
    slopes = {"alibi_slopes": torch.full((heads,), 0.1, device=q.device)}
    with_inputs.check(target, spec, inputs, q, k, v, q_offset=70, **slopes)
    on_device = with_inputs.tensors_of({"q_offset": 70, "starts": [0]}, q.device)
    with_inputs.check(target, spec, inputs, q, k, v, **on_device, **slopes)


@EVERY_TARGET
@pytest.mark.parametrize("kind", sweep(["flags", "blocks", "by query"], 0))
def test_what_lies_outside_the_sequences_may_hold_nan(target, kind):
    spec, inputs, q, k, v = call_of(target, kind, tokens=70, dim=64, dtype=torch.float16)
    for option, bounds, extents in (("cu_seqlens", [0, 9, 66], [(0, 0, 9), (0, 9, 66)]), ("starts", [5], [(0, 5, 70)])):
        tokens = torch.arange(70, device=q.device)[:, None]
        spoilt = [x.masked_fill((tokens < extents[0][1]) | (tokens >= extents[-1][2]), torch.nan) for x in (q, k, v)]
        mask = with_inputs.mask_of_sequences(spec, inputs, q, k, extents)
        with_inputs.check(target, spec, inputs, *spoilt, mask, **with_inputs.tensors_of({option: bounds}, q.device))


@EVERY_TARGET
@pytest.mark.parametrize(
    "late",
    sweep([{"groups": {"input": "ids"}}, {"not": {"columns": {"input": "g"}}}, {"columns": {"input": "g"}}], 0),
    ids=str,
)
def test_the_planner_s_passes_within_a_term(target, late):
    strided = {"any": [{"stride": {"every": 16}}, {"chunks": {"size": 64}}]}
    spec, tokens = {"all": [{"heads": [strided, {"stride": {"every": 4}}]}, late]}, 530
    inputs = {"ids": np.arange(tokens)[None] // 400} if "groups" in late else flags(1, tokens)
    assert any(
        term.orders != (None, None) for term in terms_of(to_pattern(spec), Extent(1024, 1024, 0), 2, False).by_keys
    )
    q, k, v = target.inputs(1, 2, 200, 16, keys=tokens, kv_heads=1, dtype=torch.float16)
    with_inputs.check(target, spec, inputs, q, k, v)


@only_on(*QUICK_OR_LONG)
def test_inputs_with_any_strides_and_a_negative_at(target):
    spec = {"all": [{"groups": {"input": "ids"}}, {"any": [{"matrix": {"input": "m"}}, {"global": {"at": [-2]}}]}]}
    rng, bounds = np.random.default_rng(0), [0, 11, 40]
    inputs = {"ids": rng.integers(2, size=(80, 1))[::2].T, "m": (rng.random((40, 40)) < 0.3).T[None, None]}
    q, k, v = target.inputs(1, 1, 40, 16)
    mask = with_inputs.mask_of_sequences(spec, inputs, q, k, with_inputs.documents(bounds))
    with_inputs.check(target, spec, inputs, q, k, v, mask, cu_seqlens=torch.tensor(bounds, device=q.device))


@only_on(*QUICK_OR_LONG)
def test_a_selection_of_no_blocks_gives_zeros(target):
    for queries in (1, 64):
        listed = {"top": np.zeros((1, 1, -(-9 // queries), 0), np.int64)}
        with_inputs.check(target, top(queries, 64), listed, *target.inputs(1, 1, 9, 16))


@only_on(*QUICK_OR_LONG)
def test_a_pattern_that_contradicts_itself_gives_zeros(target):
    g, h = {"global": {"input": "g"}}, {"rows": {"input": "h"}}
    spec = {"all": [{"not": {"all": [g, h]}}, {"not": {"window": {"last": 5}}}, h, g]}
    with_inputs.check(target, spec, flags(1, 40) | {"h": flags(1, 40, seed=1)["g"]}, *target.inputs(1, 1, 40, 16))


@only_on(TRITON_INTERPRETED, TRITON_CUDA)
def test_a_start_that_only_the_device_sees_spoils_its_own_row(target, monkeypatch):
    monkeypatch.setattr("layoutc.backends.prepare.read_bounds", lambda *_: None)
    qkv, given = target.inputs(2, 1, 8, 16, keys=40), with_inputs.tensors_of(ids(2, 40), target.device)

    def attend(starts):
        options = with_inputs.tensors_of({"starts": starts, "alibi_slopes": [0.5]}, target.device)
        return target.attention(*qkv, lc.groups(input="ids"), inputs=given, **options)

    spoilt = attend([-1, 3])
    assert spoilt[0].isnan().all() and torch.equal(spoilt[1], attend([0, 3])[1])


@only_on(TRITON_INTERPRETED, TRITON_CUDA)
@pytest.mark.parametrize(("block", "what"), [(16, "the map of selected blocks"), (500, "the map of tiles")])
def test_maps_count_against_the_table_limit(target, block, what, monkeypatch):
    monkeypatch.setattr("layoutc.backends.portable.terms.check_indices_fit", lambda *_: None)
    monkeypatch.setattr("layoutc.backends.portable.listing.check_indices_fit", lambda *_: None)
    q, k, v = target.inputs(1, 1, 2048, 16)
    monkeypatch.setenv("LAYOUTC_MAX_TABLE_BYTES", "900")
    inputs = with_inputs.tensors_of(lists((1, 1, -(-2048 // block), 1), 2), q.device)
    with pytest.raises(ValueError, match=f"{what} would need"):
        target.attention(q, k, v, to_pattern(top(block, block)), inputs=inputs)


@only_on(TRITON_INTERPRETED, TRITON_CUDA)
@pytest.mark.parametrize("blocks", sweep([(16, 16), (1, 16), (1, 4)], 1), ids=str)
def test_an_index_that_only_the_device_sees_spoils_its_own_queries(target, blocks, monkeypatch):
    monkeypatch.setattr(dispatch, "check_indices", lambda _: None)
    q, k, v = (x.requires_grad_() for x in target.inputs(1, 2, 48, 16))
    listed = torch.zeros(1, 2, 48 // blocks[0], 2, dtype=torch.int64, device=q.device)
    listed[0, 0, 0, 1], listed[0, 1, 1, 0], listed[0, 1, 2, 1] = 48 // blocks[1], -2, 1 << 32
    out, lse = target.attention(q, k, v, to_pattern(top(*blocks)), inputs={"top": listed}, return_lse=True)
    is_bad = (listed != 0).any(-1).repeat_interleave(blocks[0], 2)
    assert torch.equal(out.isnan(), is_bad[..., None].expand_as(out)) and torch.equal(lse.isnan(), is_bad)
    assert torch.equal(torch.autograd.grad(out, q, q)[0].isnan().any(-1), is_bad)


def tiles_visited(pattern, inputs, tokens, monkeypatch, heads=1, kv_heads=1):
    """By dK/dV, as the lists on the device have them."""
    from layoutc.kernels.planning.steps import GROUP_FIELDS
    from layoutc.runtime.target import Target

    visited = []

    def launch(kernel, programs, arguments):
        if not kernel.__name__.startswith(("attention", "combine", "spoil")):
            kernel[(programs,)](**arguments)
        if kernel.__name__ == "list_items" and arguments["L"].owns_keys:
            visited.append(int(arguments["groups_found"].view(-1, GROUP_FIELDS.value)[:, :2].sum()))

    monkeypatch.setattr(dispatch, "target_of", lambda _: Target(90, 1, launch=launch))
    q, k, v = (
        x.requires_grad_()
        for x in reference.random_inputs(1, heads, tokens, 128, kv_heads=kv_heads, dtype=torch.float16)
    )
    lc.attention(q, k, v, pattern, inputs=with_inputs.tensors_of(inputs, "cpu"), backend="triton").sum().backward()
    return sum(visited)


@only_on(TRITON_INTERPRETED)
@pytest.mark.parametrize("kind", sweep(["flags", "groups", "single queries", "a stride in groups"], 1))
def test_scattered_tokens_are_gathered_into_whole_tiles(target, kind, monkeypatch):
    tokens, tiles, rng = 1024, 16, np.random.default_rng(0)
    pattern, inputs, most = {
        "flags": (lc.global_(input="g"), {"g": np.arange(tokens)[None] % 50 == 0}, 2 * tiles),
        "groups": (lc.groups(input="ids"), {"ids": rng.permutation(tokens)[None] // 128}, 2 * tiles),
        "a stride in groups": (lc.groups(input="ids") & lc.stride(8), {"ids": np.arange(tokens)[None] // 512}, tiles),
        "single queries": (lc.selected(input="top"), {"top": rng.integers(tiles, size=(1, 1, tokens, 2))}, 3 * tiles),
    }[kind]
    # Two steps of dK/dV make a tile.
    assert tiles <= tiles_visited(pattern, inputs, tokens, monkeypatch) / 2 <= most


@pytest.mark.parametrize(("size", "unit"), list(itertools.product([1, 5, 16, 48, 64, 100, 128], [16, 64, 100])))
def test_the_bound_on_touched_units_holds(size, unit):
    begins = np.arange(unit) * size
    assert ((begins + size - 1) // unit - begins // unit + 1).max() <= routes.touched(size, unit)
