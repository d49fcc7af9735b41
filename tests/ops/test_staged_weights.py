"""`attention_weights` against dense attention."""

import math
import re

import pytest
import torch

import layoutc as lc
import oracle
from random_specs import to_pattern
from reference import assert_accurate, differentiate, random_inputs, random_like
from targets import TORCH_CPU, TRITON_CUDA, USUAL, only_on

pytestmark = pytest.mark.usefixtures("poisoned_memory")


@only_on(TORCH_CPU, TRITON_CUDA)
@pytest.mark.parametrize("block", [None, 128])
def test_the_weights_times_the_values_are_attention(target, block):
    q, k, v = target.inputs(2, 4, 70, 32, keys=100, kv_heads=2)
    padding = torch.arange(200, device=target.device).view(2, 100) > 160
    k = k.masked_fill(padding[:, None, :, None], math.nan)
    options = {"scale": 0.3, "key_padding_mask": padding}

    def attend(q, k, v):
        weights = lc.attention_weights(q, k, to_pattern(USUAL), q_offset=5, block=block, **options)
        return weights.to_dense() @ v.repeat_interleave(2, 1)

    results = differentiate(attend, q, k, v, random_like(q))
    assert_accurate(results, q, k, v, oracle.allowed(USUAL, 70, 100, q_offset=5), random_like(q), **options)


def test_the_indices_place_the_blocks_as_matmul_does():
    layout = lc.compile(lc.layers(lc.full(), lc.heads(lc.causal(), lc.window(last=5))), 64, heads=2, layer=1)
    q, k, v = random_inputs(2, 2, 64, 8)
    weights = lc.attention_weights(q, k, layout.pattern, layer=1, block=16)
    dense = torch.zeros(weights.shape)
    for slot, (head, row, column) in enumerate(weights.indices.tolist()):
        dense[:, head, 16 * row : 16 * row + 16, 16 * column : 16 * column + 16] = weights.values[:, slot]
    assert torch.equal(dense, weights.to_dense())
    assert torch.equal(dense[0] > 0, torch.tensor(layout.token_mask()))
    torch.testing.assert_close(lc.MatMul(layout, 16, "dsd")(weights.values, v), lc.attention(q, k, v, layout))


def test_one_head_without_its_axis_and_the_gradients_of_bias():
    q, k, _ = (x[:, 0].requires_grad_() for x in random_inputs(2, 1, 20, 4, dtype=torch.float64))
    per_pair, per_key = (random_like(x).requires_grad_() for x in (q @ k.mT, k[0, :, 0]))

    def weights(q, k, per_pair, per_key):
        return lc.attention_weights(q, k, lc.causal(), bias=[per_pair, torch.ones(1), per_key]).to_dense()

    scores = (q @ k.mT / 2 + per_pair + per_key).masked_fill(~torch.ones(20, 20).tril().bool(), -math.inf)
    torch.testing.assert_close(weights(q, k, per_pair, per_key), scores.softmax(-1))
    assert torch.autograd.gradcheck(weights, (q, k, per_pair, per_key), fast_mode=True)


@pytest.mark.parametrize(("batch", "pattern"), [(0, lc.causal()), (1, lc.not_(lc.full()))], ids=["no rows", "no pairs"])
def test_nothing_to_store(batch, pattern):
    q = torch.ones(batch, 2, 20, 8, requires_grad=True)
    dense = lc.attention_weights(q, q, pattern).to_dense()
    assert torch.equal(dense, torch.zeros(batch, 2, 20, 20))
    assert torch.equal(torch.autograd.grad(dense.sum(), q)[0], torch.zeros_like(q))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"block": 24}, ValueError, "16, 32, 64, 128, got 24"),
        ({"pattern": torch.ones(20, 20)}, TypeError, "expected a Pattern or a Layout"),
        ({"pattern": lc.layers(lc.causal(), lc.full())}, ValueError, "pass layer="),
        ({"bias": torch.zeros(20, 21)}, ValueError, "[1, 1, 20, 20], got [20, 21]"),
        ({"key_padding_mask": torch.zeros(1, 20)}, TypeError, "must be a torch.bool tensor"),
    ],
)
def test_bad_input_is_named(options, error, message):
    q = torch.zeros(1, 1, 20, 8)
    with pytest.raises(error, match=re.escape(message)):
        lc.attention_weights(q, q, **{"pattern": lc.causal()} | options)
