"""Inputs on which other sparse attention libraries have gone wrong, where no test of a feature has them already."""

import itertools
import random

import numpy as np
import pytest
import torch

import layoutc as lc
import oracle
import reference
from layoutc.bench import memory
from layoutc.compat import deepspeed
from layoutc.schedule.settings import Settings
from random_specs import to_pattern
from staged_reference import check_matmul, check_softmax
from targets import TORCH_CPU, TRITON_CUDA, TRITON_INTERPRETED, only_on

WINDOW = {"window": {"before": 9, "after": 4}}


def side_by_side(spec, boundaries, tokens):
    """[tokens, tokens]: the mask of each document alone, along the diagonal."""
    mask = np.zeros((tokens, tokens), bool)
    for begin, end in itertools.pairwise(boundaries):
        mask[begin:end, begin:end] = oracle.allowed(spec, end - begin)[0]
    return mask


def check_packed(target, q, k, v, spec, boundaries, **options):
    options |= {"cu_seqlens": torch.tensor(boundaries, device=q.device), "backend": target.backend}
    reference.check_attention(q, k, v, to_pattern(spec), side_by_side(spec, boundaries, q.shape[2]), **options)


# The interpreter also warns of the lanes that are never stored.
@pytest.mark.filterwarnings("ignore:(overflow|invalid value) encountered")
@pytest.mark.parametrize("is_packed", [False, True], ids=["alone", "the only key left of each document"])
def test_many_large_causal_queries_on_one_key(target, is_packed):
    q, k, v = (3 * x for x in target.inputs(1, 1, 80, 32, dtype=torch.float16))
    if is_packed:
        padding = (torch.arange(80, device=q.device) % 40 != 0)[None]
        check_packed(target, q, k, v, "causal", [0, 40, 80], key_padding_mask=padding)
    else:
        target.check(q[:, :, :40], k[:, :, :1], v[:, :, :1], "causal")


@pytest.mark.parametrize("dim", [8, 24, 80, 96])
def test_odd_head_sizes_in_decoding_packing_and_staged_attention(target, dim):
    tokens = target.tokens
    q, k, v = target.inputs(1, 1, tokens, dim, dtype=torch.float16)
    out = target.attention(q[:, :, -1:], k, v, to_pattern(WINDOW))
    reference.assert_accurate({"out": out}, q[:, :, -1:], k, v, oracle.allowed(WINDOW, 1, tokens))
    check_packed(target, q, k, v, WINDOW, [0, tokens])
    if not target.is_interpreted:
        reference.check_attention(q, k, v, to_pattern(WINDOW), oracle.allowed(WINDOW, tokens), backend="staged")


@only_on(TORCH_CPU, TRITON_CUDA)
@pytest.mark.parametrize("block", [8, 12, 24])
def test_blocks_that_are_no_multiple_of_16(target, block):
    spec = {"block": block, "any": [{"window": {"last": 2}}, {"columns": {"first": 1}}]}
    target.check(*target.inputs(1, 2, 100, 32), spec)


@pytest.mark.parametrize("block", [0, 8, 12, 24])
def test_the_staged_ops_refuse_such_blocks_when_they_are_made(block):
    for make in (lambda: lc.MatMul([[1]], block, "sdd"), lambda: lc.Softmax([[1]], block)):
        with pytest.raises(ValueError, match=f"block.*got {block}"):
            make()


@only_on(TORCH_CPU, TRITON_CUDA)
def test_sdd_gives_each_block_of_a_random_layout_once_and_in_order(target):
    """Each block's product spells out its own head, row and column."""
    rng, side = np.random.default_rng(0), torch.arange(64.0, device=target.device).repeat_interleave(16)
    a, b = torch.ones(2, 1, 8, 1024, 3, device=target.device)
    a[..., 0], a[..., 1], b[..., 2] = torch.arange(8, device=target.device)[:, None] * 64 * 64, side * 64, side
    for density in rng.random(200 if target.device == "cuda" else 20) ** 3:
        layout = rng.random((8, 64, 64)) < density
        blocks = lc.MatMul(layout, 16, "sdd", trans_b=True, backend=target.backend)(a, b)[0].flatten(1)
        assert blocks.amin(1).tolist() == blocks.amax(1).tolist() == np.flatnonzero(layout).tolist()


@only_on(TORCH_CPU, TRITON_CUDA)
@pytest.mark.parametrize("mode", ["sdd", "dsd", "dds"])
def test_gradients_of_a_full_layout_that_is_not_square(target, mode):
    for transpositions in itertools.product([False, True], repeat=2):
        check_matmul(target, np.ones((1, 4, 3)), 16, mode, *transpositions)


@pytest.mark.parametrize("is_causal", [False, True], ids=["both ways", "causal"])
@pytest.mark.parametrize("is_padded", [False, True], ids=["unpadded", "padded"])
@pytest.mark.parametrize("is_packed", [False, True], ids=["one sequence", "documents"])
def test_causality_padding_and_documents_each_act_whatever_the_others_do(target, is_causal, is_padded, is_packed):
    q, k, v = target.inputs(1, 1, 40, 32, dtype=torch.float16)
    spec = {"all": [WINDOW, "causal"]} if is_causal else WINDOW
    padding = (torch.arange(40, device=q.device) % 5 == 2)[None] if is_padded else None
    if is_packed:
        check_packed(target, q, k, v, spec, [0, 17, 40], key_padding_mask=padding)
    else:
        target.check(q, k, v, spec, key_padding_mask=padding)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("op", ["Softmax", "the drop-in for DeepSpeed"])
def test_a_mask_of_zeros_and_ones_is_not_silently_added(op):
    x, mask = torch.randn(1, 1, 16, 16), (torch.arange(16) < 9).float()[None]
    with pytest.raises((ValueError, UserWarning), match="key_padding_mask"):
        if op == "Softmax":
            lc.Softmax([[1]], 16)(x, key_padding_mask=mask)
        else:
            deepspeed.SparseSelfAttention(deepspeed.DenseSparsityConfig(1))(x, x, x, key_padding_mask=mask)


@only_on(TORCH_CPU, TRITON_CUDA)
def test_modules_that_take_turns_at_one_length_keep_their_own_patterns(target):
    q, k, v = target.inputs(1, 2, 64, 32)
    specs = [{"chunks": {"size": 16}}, *({"block": 16, "random": {"per_row": 2, "seed": seed}} for seed in (1, 2))]
    masks = [oracle.allowed(spec, 64, heads=2) for spec in specs]
    assert len({mask.tobytes() for mask in masks}) == len(specs)
    modules = [lc.nn.SparseSelfAttention(to_pattern(spec), backend=target.backend) for spec in specs]
    for module, mask in 2 * list(zip(modules, masks, strict=True)):
        reference.assert_accurate({"out": module(q, k, v)}, q, k, v, mask)


@pytest.mark.usefixtures("cache_folder")
def test_random_blocks_are_the_same_in_training_and_evaluation_and_touch_no_generator():
    def generators():
        return random.getstate(), np.random.get_state()[1].tolist(), np.random.get_state()[2], torch.get_rng_state()

    q, k, v = reference.random_inputs(1, 2, 200, 8)
    before = generators()
    module = lc.nn.SparseSelfAttention(lc.block(16, lc.random(2, per_head=True)))
    assert torch.equal(module.train()(q, k, v), module.eval()(q, k, v))
    after = generators()
    assert after[:3] == before[:3]
    assert torch.equal(after[3], before[3])


@only_on(TRITON_INTERPRETED, TRITON_CUDA)
def test_dropout_is_the_same_when_each_kernel_has_tiles_of_its_own(target, monkeypatch):
    tiles, asked = {"forward": (64, 64), "dq": (32, 64), "dkv": (64, 32)}, set()

    def choose(kernel, *_):
        asked.add(kernel)
        return (Settings(*tiles[kernel], 4, 2),)

    monkeypatch.setattr("layoutc.backends.portable.launch.Launch.choices", choose)
    target.check(*target.inputs(1, 1, 96, 32, dtype=torch.float16), "causal", dropout_p=0.3)
    assert asked == set(tiles)


@only_on(TRITON_CUDA)
def test_packed_matrices_of_more_than_2_to_the_31_elements_in_a_batch_past_65535(target):
    if torch.cuda.mem_get_info()[0] < 12 * 2**30:
        pytest.skip("needs 12 GiB of GPU memory")
    layout, batch = np.ones((1, 1, 1)), 2**17 + 2
    x = torch.randn(batch, 1, 128, 16, dtype=torch.float16, device="cuda")
    scores = lc.MatMul(layout, 128, "sdd", trans_b=True, backend="triton")(x, x)
    weights = lc.Softmax(layout, 128, backend="triton")(scores, scale=0.25)
    out = lc.MatMul(layout, 128, "dsd", backend="triton")(weights, x)
    assert scores.numel() > 2**31
    # The same rows in a small batch are held to the accuracy rule, and the large batch to them.
    rows = [0, 2**16, batch - 3, batch - 1]
    small = [
        check_matmul(target, layout, 128, "sdd", trans_b=True, operands=[x[rows], x[rows]]),
        check_softmax(target, layout, 128, x=scores[rows], scale=0.25),
        check_matmul(target, layout, 128, "dsd", operands=[weights[rows], x[rows]]),
    ]
    torch.testing.assert_close([large[rows] for large in (scores, weights, out)], [each[0] for each in small])


@only_on(TORCH_CPU, TRITON_CUDA)
def test_a_measured_peak_does_not_depend_on_what_ran_before(target):
    def peak(size):
        return memory.peak_bytes(lambda: torch.empty(size, dtype=torch.uint8, device=device), device)

    device = torch.device(target.device)
    assert [peak(size) for size in (2**10, 2**19, 2**10)] == [2**10, 2**19, 2**10]
