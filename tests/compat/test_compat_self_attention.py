"""DeepSpeed's SparseSelfAttention: its numbers, its masks, and the life of its layout."""

import copy
import functools
import itertools
import pickle
import random
import types

import pytest
import torch

import reference
from compat_reference import additive, assert_same, dense_attention, precise, token_mask
from layoutc.compat import deepspeed as ds
from layoutc.compat import layouts
from processes import finish, start_python

HEADS, TOKENS = 2, 96
Q, K, V = (precise(3, HEADS, TOKENS, 8, seed=seed).requires_grad_() for seed in range(3))


def fixed(**options):
    return ds.FixedSparsityConfig(HEADS, 16, True, 2, num_different_global_patterns=2, **options)


def drawn(seed, **options):
    random.seed(seed)
    return ds.SparseSelfAttention(ds.BigBirdSparsityConfig(HEADS, 16, True, 2, 1, 0), max_seq_length=128, **options)


def expected(layout, *terms):
    return dense_attention(Q, K, V, layout[:, :6, :6], 16, *terms)


@pytest.mark.parametrize(("padding_mode", "mask_mode"), list(itertools.product(["add", "mul"], repeat=2)))
def test_masks_and_rpe(padding_mode, mask_mode):
    module = ds.SparseSelfAttention(fixed(), padding_mode, mask_mode)
    rpe = precise(1, HEADS, TOKENS, TOKENS).requires_grad_()
    padding, mask = precise(3, 1, 1, TOKENS).relu(), precise(1, 1, TOKENS, TOKENS).relu().mT
    padding[1] = 0
    terms = rpe, additive(padding, padding_mode), additive(mask, mask_mode)
    assert_same(module(Q, K, V, rpe, padding, mask), expected(module.master_layout, *terms), [Q, K, V, rpe])


@pytest.mark.parametrize("mode", ["add", "mul"])
@pytest.mark.parametrize("dtype", [torch.bool, torch.int64, torch.float32])
@pytest.mark.parametrize("shape", [(1, TOKENS), (1, 1, 1, TOKENS), (TOKENS, 1), (1, 1, TOKENS, 1), (1, 1, 1)])
def test_masks_are_cast_and_broadcast(mode, dtype, shape):
    module, mask = ds.SparseSelfAttention(fixed(), mode, mode), (precise(*shape) > -0.5).to(dtype)
    wanted = expected(module.master_layout, additive(mask, mode).double())
    assert_same(module(Q, K, V, attn_mask=mask), wanted)
    if shape[-2] == 1:
        assert_same(module(Q, K, V, key_padding_mask=mask), wanted)


def test_a_transposed_key_a_contiguous_result_and_the_staged_ops():
    module = drawn(0)
    out = module(Q.transpose(1, 2).contiguous().transpose(1, 2), K.mT, V)
    assert out.is_contiguous()
    assert_same(out, expected(module.master_layout))
    sdd, dsd, softmax = module.get_ops(HEADS, TOKENS)
    assert_same(dsd(softmax(sdd(Q, K), scale=8**-0.5), V), expected(module.master_layout), [Q, K, V])


def test_a_subclass_may_return_an_expanded_layout_with_any_block():
    class Diagonal(ds.SparsityConfig):
        def make_layout(self, seq_len):
            return torch.eye(seq_len // self.block, dtype=torch.long).expand(self.num_heads, -1, -1)

    module = ds.SparseSelfAttention(Diagonal(HEADS, block=3), max_seq_length=TOKENS)
    module.load_state_dict(module.state_dict())
    assert_same(module(Q, K, V), dense_attention(Q, K, V, torch.eye(32), 3))


def test_a_subclass_may_override_get_layout():
    class WithSinks(ds.SparseSelfAttention):
        def get_layout(self, L):
            return super().get_layout(L).index_fill(2, torch.tensor(0), 1)

    module = WithSinks(fixed())
    assert_same(module(Q, K, V), expected(module.get_layout(TOKENS)))


@pytest.mark.filterwarnings("error")
def test_a_unidirectional_layout_warns_once_unless_it_is_made_causal():
    config, past = fixed(attention="unidirectional"), torch.ones(TOKENS, TOKENS).tril()
    module = ds.SparseSelfAttention(config)
    strictly_causal = expected(module.master_layout, additive(past, "mul"))
    assert_same(module(Q, K, V, attn_mask=past), strictly_causal)
    assert_same(ds.SparseSelfAttention(config, causal=True)(Q, K, V), strictly_causal)
    with pytest.warns(UserWarning, match="causal=True"):
        module(Q, K, V)
    assert_same(module(Q, K, V), expected(module.master_layout))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda m: m(*[precise(1, HEADS, 144, 8)] * 3), ValueError, "144 tokens.*=128"),
        (lambda m: m(*[precise(1, HEADS, 40, 8)] * 3), ValueError, "40.*16"),
        (lambda m: m(*[precise(1, 4, 32, 8)] * 3), ValueError, "4 heads.*has 2"),
        (lambda m: m(Q, K[:, :, :32], V), NotImplementedError, r"96, 8\].*32, 8\]"),
        (lambda m: m(Q[0], K[0], V[0]), ValueError, r"\[2, 96, 8\]"),
        (lambda m: m(Q, K, V, key_padding_mask=precise(2, 96)), ValueError, r"batch=3.*\[2, 96\]"),
        (lambda m: m(Q, K, V, attn_mask=precise(3, 1, 96, 96)), ValueError, r"queries=96.*\[3, 1, 96, 96\]"),
        (lambda m: m(Q, K, V, attn_mask=precise(96, 1, 1, 96)), ValueError, r"\[96, 1, 1, 96\]"),
        (lambda m: m(Q, K, V, rpe=precise(3, 12, 16, 16)), ValueError, r"heads=2.*\[3, 12, 16, 16\]"),
        (lambda m: m(Q, K, V, rpe=torch.zeros(1, 1, 1, 1)), ValueError, "float64.*float32"),
        (lambda m: (m.master_layout.fill_(2), m(Q, K, V)), ValueError, "0 and 1, got 2"),
        (lambda m: ds.SparseSelfAttention(ds.SparsityConfig(4)), TypeError, "no make_layout"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call(drawn(0))


def test_the_default_works_and_saves_one_key():
    state = ds.SparseSelfAttention().state_dict()
    assert list(state) == ["master_layout"]
    assert torch.equal(state["master_layout"], ds.FixedSparsityConfig(4).make_layout(2048))


@pytest.mark.parametrize(
    "change",
    [
        lambda module, layout: module.load_state_dict({"master_layout": layout}),
        lambda module, layout: module.load_state_dict({"master_layout": layout}, assign=True),
        lambda module, layout: next(module.buffers()).copy_(layout),
        lambda module, layout: module.master_layout.data.copy_(layout),
        lambda module, layout: setattr(module, "master_layout", layout),
    ],
    ids=["load", "assign", "in place", "through data", "replace"],
)
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_each_module_follows_its_own_current_layout(change, mode):
    with mode():
        module, other = drawn(0), drawn(1)
        assert not torch.allclose(module(Q, K, V), other(Q, K, V))
        change(module, other.master_layout.clone())
        for each in (copy.deepcopy(module), pickle.loads(pickle.dumps(module)), module):
            assert_same(each(Q, K, V), expected(other.master_layout))
            assert torch.equal(each.get_ops(HEADS, TOKENS)[2].layout, other.get_layout(TOKENS))


def test_a_call_reads_no_layout_and_a_rewrite_with_equal_values_plans_nothing(monkeypatch):
    module = drawn(0).half().to("cpu")
    out = module(Q, K, V)
    monkeypatch.setattr(layouts, "BlockLayout", None)
    module.load_state_dict(module.state_dict())
    module(Q, K, V)
    monkeypatch.setattr(layouts, "_Reading", None)
    assert torch.equal(module(Q, K, V), out)


def test_a_compiled_module_follows_its_layout():
    module, other = drawn(0), drawn(1)
    compiled, padding = torch.compile(module, backend="aot_eager"), precise(3, TOKENS)
    compiled(Q, K, V, key_padding_mask=padding)
    module.load_state_dict(other.state_dict())
    wanted = expected(other.master_layout, padding[:, None, None])
    assert_same(compiled(Q, K, V, key_padding_mask=padding), wanted, [Q, K, V])


@pytest.mark.filterwarnings("error")
def test_random_layouts_from_deepspeed_are_reported_and_can_be_shared():
    model = torch.nn.ModuleList([drawn(0), drawn(1)])
    model.load_state_dict(model.state_dict())
    with pytest.warns(UserWarning, match="share_first_layout"):
        model.load_state_dict(dict(model.state_dict()))
    ds.share_first_layout(model)
    assert_same(model[1](Q, K, V), expected(drawn(0).master_layout))
    with pytest.raises(ValueError, match=r"\[2, 8, 8\].*\[4, 128, 128\]"):
        ds.share_first_layout(model.append(ds.SparseSelfAttention()))


def test_a_module_with_an_mpu_can_be_copied_and_pickled():
    module = drawn(0, mpu=types.ModuleType("mpu"))
    for each in (copy.deepcopy(module), pickle.loads(pickle.dumps(module))):
        assert_same(each(Q, K, V), expected(module.master_layout))


@pytest.mark.long
def test_the_first_call_broadcasts_within_the_chosen_group(tmp_path):
    source = """
        import json, os, types
        import torch.distributed as dist
        from layoutc.compat import deepspeed as ds

        rank = int(os.environ["RANK"])
        dist.init_process_group("gloo", init_method=os.environ["STORE"], rank=rank, world_size=2)
        alone = [dist.new_group([each]) for each in range(2)][rank]
        mpu = types.SimpleNamespace(get_data_parallel_group=lambda: alone)
        found = []
        for options in ({}, {"sync_layout": False}, {"sync_layout": alone}, {"mpu": mpu}):
            module = ds.SparseSelfAttention(ds.DenseSparsityConfig(1), max_seq_length=16, **options)
            for _ in range(2):
                module.master_layout.fill_(rank)
                found.append(module.get_layout(16).item())
        dist.destroy_process_group()
        print(json.dumps(found))
    """
    ranks = [start_python(source, RANK=rank, STORE=(tmp_path / "store").as_uri()) for rank in range(2)]
    assert [finish(rank) for rank in ranks] == [[0] * 8, [0] + [1] * 7]


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["add", "mul"])
def test_on_the_gpu_a_call_is_accurate_and_never_waits(mode):
    module = ds.SparseSelfAttention(fixed(), mode, "mul", max_seq_length=256).cuda().half()
    call = check_masked_call(module, mode, "cuda", torch.float16)
    torch.cuda.set_sync_debug_mode("error")
    try:
        call()
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("mode", ["add", "mul"])
def test_half_precision(mode):
    check_masked_call(ds.SparseSelfAttention(fixed(), mode, "mul", max_seq_length=256), mode, "cpu", torch.float16)


def check_masked_call(module, mode, device, dtype):
    q, k, v = reference.random_inputs(2, HEADS, 256, 64, dtype=dtype, device=device)
    is_real = torch.arange(256, device=device) < torch.tensor([[256], [170]], device=device)
    masks = {"key_padding_mask": is_real if mode == "mul" else ~is_real * -10000.0}
    masks["attn_mask"] = torch.ones(256, 256, device=device).tril()
    grad = reference.random_like(q)
    call = functools.partial(reference.differentiate, functools.partial(module, **masks), q, k, v, grad)
    allowed = token_mask(module.master_layout, 16).tril()
    reference.assert_accurate(call(), q, k, v, allowed, grad, key_padding_mask=~is_real)
    return call
