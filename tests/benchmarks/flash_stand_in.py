"""What FlashAttention-4 computes, in plain PyTorch, behind the part of its interface that layoutc calls."""

import itertools
from typing import NamedTuple

import torch

calls = []
"""The options of each call."""


class BlockSparseTensorsTorch(NamedTuple):
    mask_block_cnt: torch.Tensor
    mask_block_idx: torch.Tensor
    full_block_cnt: torch.Tensor
    full_block_idx: torch.Tensor
    block_size: tuple[int, int]


class Vector(torch.Tensor):
    """What a mask function computes with."""

    def __invert__(self):
        raise TypeError("the real compiler cannot go on from `~`")


def scalar_to_ssa(value, dtype):
    return value.to(dtype)[None]


def flash_attn_func(q, k, v, **options):
    calls.append(options)
    return _attend(q, k, v, **options), None


def flash_attn_varlen_func(q, k, v, *, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, **options):
    calls.append(options | {"bounds": cu_seqlens_q.tolist()})
    spans = []
    for bounds, longest, tensor in ((cu_seqlens_q, max_seqlen_q, q), (cu_seqlens_k, max_seqlen_k, k)):
        assert bounds.dtype == torch.int32 and bounds[-1] == len(tensor) and bounds.diff().max() == longest
        spans.append([slice(*pair) for pair in itertools.pairwise(bounds.tolist())])
    outs = [_attend(q[None, i], k[None, j], v[None, j], **options)[0] for i, j in zip(*spans, strict=True)]
    return torch.cat(outs), None


def _attend(
    q,
    k,
    v,
    *,
    causal=False,
    window_size=(None, None),
    softcap=0.0,
    deterministic=False,
    mask_mod=None,
    aux_tensors=None,
    block_sparse_tensors=None,
    block_sparse_tensors_bwd=None,
):
    assert q.dtype in (torch.float16, torch.bfloat16) and all(tensor.is_contiguous() for tensor in (q, k, v))
    _, tokens, heads, _ = q.shape
    head, i, j = (torch.arange(size, dtype=torch.int32) for size in (heads, tokens, tokens))
    head, i = head[:, None, None], i[:, None]
    inside = torch.ones(heads, tokens, tokens, dtype=torch.bool)
    left, right = window_size[0], 0 if causal else window_size[1]
    if left is not None and left >= 0:
        inside &= j >= i - left
    if right is not None and right >= 0:
        inside &= j <= i + right
    if block_sparse_tensors is None:
        return _masked(q, k, v, inside, softcap)

    assert not deterministic and inside.all()
    if mask_mod:
        vectors = (index[None].as_subclass(Vector) for index in (head, i, j))
        inside = mask_mod(None, *vectors, None, aux_tensors)[0].as_subclass(torch.Tensor)
    partial, whole = _pairs(block_sparse_tensors, tokens)
    out = _masked(q, k, v, whole | (partial & inside), softcap)
    # The backward pass knows only its own lists, which go by key.
    partial, whole = _pairs(block_sparse_tensors_bwd, tokens)
    for_gradients = _masked(q, k, v, whole.mT | (partial.mT & inside), softcap)
    return out.detach() + (for_gradients - for_gradients.detach())


def _pairs(lists, tokens):
    """Those in the blocks to mask, and those in the whole ones."""
    size, width = lists.block_size
    assert size == width and all(table.dtype == torch.int32 and table.is_contiguous() for table in lists[:4])
    blocks, block_of = -(-tokens // size), torch.arange(tokens) // size
    pairs = []
    for counts, indices in (lists[:2], lists[2:4]):
        grid = torch.zeros(counts.shape[1], blocks, blocks, dtype=torch.bool)
        for head, row in itertools.product(range(len(grid)), range(blocks)):
            listed = indices[0, head, row, : counts[0, head, row]]
            assert (listed.diff() > 0).all()
            grid[head, row, listed] = True
        pairs.append(grid[:, block_of][:, :, block_of])
    assert not (pairs[0] & pairs[1]).any()
    return pairs


def _masked(q, k, v, allowed, softcap):
    queries, keys, values = (
        x.float().repeat_interleave(q.shape[2] // x.shape[2], 2).transpose(1, 2) for x in (q, k, v)
    )
    scores = queries @ keys.mT / q.shape[3] ** 0.5
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    weights = scores.masked_fill(~allowed, -1e30).softmax(-1) * allowed
    return (weights @ values).transpose(1, 2).to(q.dtype)
