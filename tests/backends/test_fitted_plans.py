"""The plan of a capacity serves every shorter sequence, with its orders, passes and splits."""

import math
from dataclasses import replace

import pytest
import torch

import layoutc as lc
import oracle
import reference
from layoutc.compiler import cost
from layoutc.schedule import hopper, launches, portable
from random_specs import to_pattern
from sweeps import sweep
from targets import HOPPER_CUDA, HOPPER_INTERPRETED, TARGETS, TRITON_CUDA, TRITON_INTERPRETED, only_on
from test_attention_sequences import all_options, check_packed, check_started, indices

pytestmark = pytest.mark.usefixtures("poisoned_memory", "eager_planner")

NEAR = {"window": {"last": 5}}
SPECS = {
    "two passes": {"all": ["causal", {"any": [NEAR, {"stride": {"every": 16}}]}]},
    "tiles of two residues": {"window": {"before": 30, "after": 30, "dilation": 3}},
    "keys in their own order": {"any": [{"chunks": {"size": 64}}, {"columns": {"every": 4, "offset": 3}}]},
    "heads that differ": {"heads": [{"stride": {"every": 2}}, {"any": [NEAR, {"stride": {"every": 16}}]}]},
}
EACH_SPEC = pytest.mark.parametrize("spec", sweep(list(SPECS.values())), ids=SPECS)
FUSED = only_on(TRITON_INTERPRETED, HOPPER_INTERPRETED, TRITON_CUDA, HOPPER_CUDA)
EVERYWHERE = only_on(*TARGETS, HOPPER_INTERPRETED)


@pytest.fixture
def eager_planner(monkeypatch, cache_folder):
    """Reorders even short sequences."""
    eager = replace(cost.MODELS["portable"], row=0, gather=1.01, launch=0.1, key_launch=0, wide_row=0)
    monkeypatch.setattr(cost, "MODELS", dict.fromkeys(cost.MODELS, eager))


def scale_of(target):
    return 1 if target.device == "cpu" else 5


def inputs(target, batch, queries, keys=None, dim=64):
    return target.inputs(batch, 2, queries, dim, keys=keys, kv_heads=1, dtype=torch.float16)


def test_the_specs_are_planned_as_their_names_say():
    def shapes(name, tokens):
        plans = lc.compile(to_pattern(SPECS[name]), tokens, 2).contents.plans
        return [[tuple(order is not None for order in part.orders()) for part in plan] for plan in plans]

    natural, both = (False, False), (True, True)
    assert shapes("two passes", 64) == [[natural]] and shapes("two passes", 512) == [[natural, both]]
    assert shapes("tiles of two residues", 512) == [[both]]
    assert shapes("keys in their own order", 512) == [[natural, (False, True)]]
    assert shapes("heads that differ", 512) == [[both], [natural, both]]


@pytest.mark.long
@FUSED
@EACH_SPEC
def test_a_plain_call(target, spec):
    target.check(*inputs(target, 2, 270 * scale_of(target)), spec, return_lse=True)


@pytest.mark.long
@FUSED
@EACH_SPEC
def test_a_later_chunk(target, spec):
    target.check(*inputs(target, 1, 70 * scale_of(target), keys=300 * scale_of(target)), spec)


@EVERYWHERE
@EACH_SPEC
def test_documents_of_several_size_classes(target, spec):
    boundaries = [scale_of(target) * cut for cut in (0, 3, 3, 273, 340)]
    check_packed(target, spec, boundaries, *inputs(target, 1, boundaries[-1] + 70), return_lse=True)


@pytest.mark.long
@EVERYWHERE
@EACH_SPEC
def test_left_padded_rows_of_several_size_classes(target, spec):
    tokens = 280 * scale_of(target)
    check_started(target, spec, [10, tokens - 40], *inputs(target, 2, tokens))


@FUSED
@pytest.mark.long
def test_a_chunk_of_a_static_cache_beside_padding_and_dropout(target):
    q, k, v = inputs(target, 2, 90, keys=400, dim=128)
    k[:, :, 320:] = v[:, :, 320:] = math.nan
    options = {name: all_options(q, k)[name] for name in ("key_padding_mask", "dropout_p")}
    check_started(target, SPECS["two passes"], [0, 250], q, k, v, q_offset=indices(230, q), **options)


@only_on(TRITON_INTERPRETED, TRITON_CUDA)
@pytest.mark.long
def test_reordered_documents_with_every_option_in_float32(target):
    q, k, v = target.inputs(1, 1, 300, 16, dtype=torch.float32)
    check_packed(target, SPECS["two passes"], [0, 20, 290], q, k, v, **all_options(q, k))


@FUSED
@pytest.mark.parametrize("call", sweep(["packed", "plain", "left padding"]))
def test_long_rows_are_split(target, call, monkeypatch):
    monkeypatch.setattr(launches, "HEAVY", 1.5)
    monkeypatch.setattr(hopper, "FEWEST_TILES_PER_SPLIT", 1)
    monkeypatch.setattr(portable, "FEWEST_KEYS_PER_SPLIT", 128)
    monkeypatch.setattr(portable, "PROGRAMS_PER_MULTIPROCESSOR", 100)
    spec, counts = {"any": [{"chunks": {"size": 64}}, {"global": {"first": 2}}]}, []
    list_combines = portable.list_combines
    for family in (portable, hopper):
        monkeypatch.setattr(
            family, "list_combines", lambda rows, each: counts.extend(each) or list_combines(rows, each)
        )
    if call == "packed":
        check_packed(target, spec, [0, 270, 280, 600], *target.inputs(1, 1, 600, 64, dtype=torch.float16))
    else:
        check_started(
            target, spec, None if call == "plain" else [9, 3], *target.inputs(2, 1, 300, 64, dtype=torch.float16)
        )
    assert max(counts) > 1


@only_on(HOPPER_INTERPRETED, HOPPER_CUDA)
@pytest.mark.parametrize("spec", sweep(["full", "causal"], 1))
@pytest.mark.parametrize("call", sweep(["exact", "chunk", "packed", "padded"], 2))
def test_hopper_steps_that_are_runs(target, spec, call, monkeypatch):
    monkeypatch.setattr(hopper, "wants_runs", lambda *_: True)
    monkeypatch.setattr(hopper, "SHORTEST_CUT", 3)
    tokens = 270 * scale_of(target)
    q, k, v = target.inputs(1, 1, 70 if call == "chunk" else tokens, 64, keys=tokens, dtype=torch.float16)
    if call == "exact":
        mask = oracle.allowed(spec, tokens, tokens)
        reference.check_attention(q, k, v, lc.compile(to_pattern(spec), tokens), mask, backend=target.backend)
    elif call == "packed":
        check_packed(target, spec, [0, 130, tokens - 3], q, k, v)
    else:
        options = {"key_padding_mask": all_options(q, k)["key_padding_mask"]} if call == "padded" else {}
        check_started(target, spec, [5] if options else None, q, k, v, **options)


@only_on(TRITON_INTERPRETED, TRITON_CUDA, HOPPER_CUDA)
def test_new_lengths_and_offsets_share_one_layout(target, cache_folder):
    pattern = to_pattern(SPECS["two passes"])
    for queries, keys in [(130, 130), (131, 131), (20, 140), (9, 256)]:
        target.attention(*target.inputs(1, 1, queries, 16, keys=keys, dtype=torch.float16), pattern)
    assert len(list(cache_folder.rglob("*.layout"))) == 1


@only_on(TRITON_INTERPRETED, TRITON_CUDA, HOPPER_CUDA)
def test_earlier_calls_do_not_change_the_bits(target):
    def results(tokens):
        q, k, v = target.inputs(1, 1, tokens, 16, dtype=torch.float16)
        return reference.differentiate(lambda *qkv: target.attention(*qkv, pattern), q, k, v, q)

    pattern = to_pattern(SPECS["two passes"])
    first = results(140)
    results(300)
    reference.assert_same_bits(results(140), first)


@only_on(TRITON_INTERPRETED, TRITON_CUDA)
def test_a_length_whose_capacity_is_over_the_table_limit_gets_a_layout_of_its_own(target, monkeypatch):
    spec = {"random": {"per_row": 40, "among": "past"}}
    monkeypatch.setenv("LAYOUTC_MAX_TABLE_BYTES", "30000")
    with pytest.raises(ValueError, match="table limit"):
        lc.compile(to_pattern(spec), 128)
    target.check(*target.inputs(1, 1, 66, 16, dtype=torch.float16), spec)
