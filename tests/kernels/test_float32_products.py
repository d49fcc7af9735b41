"""What the precision of float32 gradients rests on: a score has the same bits wherever it stands in a tile."""

import pytest
import torch

from targets import TRITON_INTERPRETED, only_on

pytest.importorskip("triton")

import triton
import triton.language as tl

SIZE = 32


@triton.jit
def multiply(left, right, out, size: tl.constexpr):
    places = tl.arange(0, size)[:, None] * size + tl.arange(0, size)[None, :]
    tl.store(out + places, tl.dot(tl.load(left + places), tl.load(right + places), input_precision="ieee"))


def product(left, right):
    out = left.new_empty(SIZE, SIZE)
    multiply[(1,)](left.contiguous(), right.contiguous(), out, SIZE)
    return out


@only_on(TRITON_INTERPRETED)
def test_a_product_keeps_its_bits_when_transposed_or_shuffled(target):
    q, k = torch.randn(2, SIZE, SIZE, generator=torch.Generator().manual_seed(0))
    scores = product(q, k.T)
    torch.testing.assert_close(scores, q @ k.T)
    assert torch.equal(product(k, q.T).T, scores)
    assert torch.equal(product(q.roll(5, 0), k.roll(3, 0).T), scores.roll((5, 3), (0, 1)))


@only_on(TRITON_INTERPRETED)
def test_each_term_is_rounded_into_the_sum_in_turn(target):
    left = torch.ones(SIZE, SIZE)
    left[0, 0] = left[1, -1] = 2**24
    # After the large term, each 1 is lost. Before it, they add up to 31, and the tie goes to the even neighbour.
    assert product(left, torch.ones(SIZE, SIZE))[:2, 0].tolist() == [2**24, 2**24 + 32]
