"""What the drop-in modules must compute, in dense PyTorch."""

import math

import torch


def token_mask(layout, block):
    return layout.bool().repeat_interleave(block, -2).repeat_interleave(block, -1)


def additive(mask, mode):
    return torch.zeros(mask.shape, device=mask.device).masked_fill(mask == 0, -math.inf) if mode == "mul" else mask


def dense_attention(q, k, v, layout, block, *terms):
    """Each term broadcasts to [batch, heads, queries, keys]. A row with nothing allowed gives zeros."""
    scores = sum(terms, q @ k.mT * q.shape[-1] ** -0.5)
    hidden = ~token_mask(layout, block).to(q.device) | scores.isneginf()
    is_empty = hidden.all(-1, keepdim=True)
    return scores.masked_fill(hidden, -math.inf).masked_fill(is_empty, 0).softmax(-1).masked_fill(is_empty, 0) @ v


def precise(*shape, seed=0):
    return torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))


def assert_same(out, expected, leaves=()):
    """In float64, with the gradients of `leaves`."""
    torch.testing.assert_close(out, expected)
    if leaves:
        grad = precise(*out.shape, seed=9)
        torch.testing.assert_close(torch.autograd.grad(out, leaves, grad), torch.autograd.grad(expected, leaves, grad))
