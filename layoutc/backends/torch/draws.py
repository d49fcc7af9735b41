"""What `kernels.planning.draws` works out, in torch and NumPy."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from layoutc.backends.call import Call
from layoutc.backends.terms.orders import as_order, tokens_at
from layoutc.compiler.table import HOLE
from layoutc.language import nodes
from layoutc.language.draws import draw_keys


class HostDraws:
    """An `operands.Draws`."""

    def __init__(self, call: Call) -> None:
        self._given = call.given

    def lists(self, node: nodes.Drawn, block: int, blocks: int, heads: int, k: int) -> Tensor:
        sequences = self._sequences(block, blocks)
        number, _, length = sequences.flatten(1).cpu().numpy()
        candidates, listed = np.maximum(-(-length // block), 1), np.full((heads, len(number), k), -1)
        firsts = np.arange(len(number)) % blocks - number
        for head in range(heads):
            drawn = draw_keys(node.random.seed, head, number, candidates, node.random.per_row).tocoo()
            rank = np.arange(drawn.nnz) - drawn.row.searchsorted(drawn.row)
            listed[head, drawn.row, rank] = firsts[drawn.row] + drawn.col
        return torch.as_tensor(listed, device=sequences.device).unflatten(1, sequences.shape[1:]).transpose(0, 1)

    def order(self, block: int, blocks: int, first: int | Tensor, count: int) -> Tensor:
        number, begin, length = self._sequences(block, blocks)[..., None]
        position = number * block + torch.arange(block, device=number.device)
        tokens = tokens_at(begin + position, first, count).where(position < length, HOLE)
        return as_order(tokens.flatten(1)[:, None, None])

    def _sequences(self, block: int, blocks: int) -> Tensor:
        """int64 [3, batch, blocks]: each block's number in its sequence, and that sequence's first key and length."""
        k, cu_seqlens, starts = self._given.k, self._given.cu_seqlens, self._given.starts
        numbers = torch.arange(blocks, device=k.device)[None]
        if cu_seqlens is None:
            begin = numbers.new_zeros((1, 1)) if starts is None else starts[:, None].long()
            return torch.stack(torch.broadcast_tensors(numbers, begin, k.shape[2] - begin))
        bounds = torch.atleast_2d(cu_seqlens).long()
        firsts = bounds // block + torch.arange(bounds.shape[1], device=k.device)
        nth = (torch.searchsorted(firsts, numbers.repeat(len(bounds), 1), right=True) - 1).clamp(min=0)
        begin, end = bounds.gather(1, nth), bounds.gather(1, (nth + 1).clamp(max=bounds.shape[1] - 1))
        return torch.stack([numbers - firsts.gather(1, nth), begin, end - begin])
