"""`Softmax` and its gradients against dense PyTorch."""

import math

import numpy as np
import pytest
import torch

import layoutc as lc
from layoutc.layout.blocks import blocks_of
from layoutc.schedule.block_tiles import softmax_rows
from layoutc.schedule.staged_settings import SOFTMAX
from reference import assert_accurate, random_like
from reference import differentiate as differentiate_attention
from staged_reference import Matrix, awkward_layout, check_softmax, differentiate, random_tensor
from targets import TORCH_CPU, TORCH_CUDA, TRITON_CUDA, only_on

pytestmark = pytest.mark.usefixtures("poisoned_memory")
SMALL = awkward_layout(2, 3)


@pytest.mark.parametrize("block", [16, 32, 64, 128])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
def test_every_block_size_and_dtype(target, block, dtype):
    check_softmax(target, np.array([[[1, 0, 1], [0, 0, 0], [0, 1, 0]]]), block, batch=1, dtype=dtype)


@pytest.mark.parametrize("scale", [0.0, -2.0, 300.0])
def test_any_scale(target, scale):
    check_softmax(target, SMALL, 16, scale=scale, batch=1)


def test_a_row_longer_than_the_registers_hold_whose_first_blocks_are_masked(target):
    layout = np.eye(12, 11, dtype=bool)[None]
    layout[0, 4] = True
    assert softmax_rows(blocks_of(layout, 16, True), 256, SOFTMAX[16].reread_cost).held < 4
    mask = (torch.arange(176, device=target.device) >= 70)[None]
    check_softmax(target, layout, 16, batch=1, key_padding_mask=mask, key_padding_mask_mode="mul")


@only_on(TORCH_CPU, TORCH_CUDA, TRITON_CUDA)
def test_a_row_of_more_than_32768_keys(target):
    check_softmax(target, np.ones((1, 1, 2051)), 16, batch=1)


@pytest.mark.parametrize("padding_mode", ["add", "mul"])
@pytest.mark.parametrize("attn_mode", ["add", "mul"])
def test_rpe_and_both_masks_in_both_modes(target, padding_mode, attn_mode):
    padding, attn = random_tensor(target, 2, 48, seed=4), random_tensor(target, 48, 32, seed=5).T
    padding[1, 20:] = 0 if padding_mode == "mul" else -math.inf
    attn[7], attn[:, 3] = (0 if attn_mode == "mul" else -math.inf,) * 2
    rpe = random_tensor(target, 2, 3, 32, 48, seed=6)
    modes = {"key_padding_mask_mode": padding_mode, "attn_mask_mode": attn_mode}
    check_softmax(target, SMALL, 16, rpe=rpe, key_padding_mask=padding, attn_mask=attn, **modes)


@pytest.mark.parametrize("shape", [(1, 3, 32, 48), (2, 1, 32, 48), (1, 3, 1, 48)], ids=str)
def test_rpe_broadcasts(target, shape):
    check_softmax(target, SMALL, 16, rpe=random_tensor(target, *shape, seed=4))


@pytest.mark.parametrize("dtype", [torch.bool, torch.int64], ids=str)
def test_a_mask_that_multiplies_may_have_any_dtype(target, dtype):
    mask = torch.ones(32, 48, device=target.device).tril(-1).to(dtype)
    check_softmax(target, SMALL, 16, batch=1, attn_mask=mask, attn_mask_mode="mul")


@pytest.mark.filterwarnings("ignore:overflow encountered")
def test_a_float32_mask_of_the_lowest_value_serves_half_precision_scores(target):
    mask = torch.full((1, 48), torch.finfo(torch.float32).min, device=target.device)
    mask[0, 40:] = 0
    x = torch.zeros(1, 3, 16, 16, dtype=torch.float16, device=target.device)
    op = lc.Softmax([[1, 1, 0], [0, 0, 1]], 16, backend=target.backend)
    weights = op.unpack(op(x, key_padding_mask=mask))[0, 0]
    assert (weights[:16, :32] == 1 / 32).all()
    assert (weights[16:, 40:] == 1 / 8).all()


def test_a_layout_is_followed_token_by_token(target):
    pattern = lc.heads(lc.window(last=9) & lc.not_(lc.rows(first=2)), lc.stride(3))
    layout = lc.compile(pattern, 37, heads=2, kv_len=70, q_offset=0)
    check_softmax(target, layout, 32, batch=1, rpe=random_tensor(target, 1, 2, 37, 70, seed=4))


@pytest.mark.parametrize("block", [16, 128])
def test_block_masks_agree_with_reordered_passes(block):
    layout = lc.compile(lc.window(last=64) | lc.stride(32), 2001)
    assert any(part.key_order is not None for part in layout.contents.plans[0])
    blocks = blocks_of(layout, block, token_exact=True)
    masks = torch.tensor(blocks.masks[blocks.mask_ids])[None]
    assert torch.equal(masks, Matrix(layout, block).pack(torch.tensor(layout.token_mask())[None]))


def test_forbidden_pairs_may_hold_nan_and_inputs_are_left_alone(target):
    layout = lc.compile(lc.causal(), 32)
    op, matrix = lc.Softmax(layout, 16, backend=target.backend), Matrix(layout, 16)
    x, grad = (random_tensor(target, 1, 3, 16, 16, seed=seed) for seed in (0, 1))
    expected = differentiate(op, [x], grad)
    forbidden = ~matrix.pack(matrix.allowed[None]).to(x.device)
    spoilt = [tensor.masked_fill(forbidden, math.nan) for tensor in (x, grad)]
    assert all(map(torch.equal, differentiate(op, spoilt[:1], spoilt[1]), expected))
    assert all(
        torch.equal(after[~forbidden], before[~forbidden]) for after, before in zip(spoilt, (x, grad), strict=True)
    )


def test_any_strides(target):
    x = random_tensor(target, 16, 2, 16, int(SMALL.sum())).permute(1, 3, 2, 0)
    check_softmax(target, SMALL, 16, x=x, grad=random_like(x[:1, :, :1]).expand_as(x))


@only_on(TORCH_CPU)
def test_the_three_stages_make_attention(target):
    layout = lc.compile(lc.window(last=20) | lc.columns(first=3), 100, heads=2)
    sdd, softmax, dsd = lc.MatMul(layout, 16, "sdd", trans_b=True), lc.Softmax(layout, 16), lc.MatMul(layout, 16, "dsd")
    q, k, v = target.inputs(2, 2, 100, 16)
    grad = random_like(q)
    results = differentiate_attention(lambda q, k, v: dsd(softmax(sdd(q, k), scale=0.25), v), q, k, v, grad)
    assert_accurate(results, q, k, v, layout.token_mask(), grad)
