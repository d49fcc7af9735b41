"""FlexAttention on a causal selection of square blocks, with its block mask built at every step.

It is told more than layoutc is: that every row lists its own block, no later one and none twice. So the diagonal
holds all the partial blocks, whose tables are made once, and the kernels look nothing up.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from benchmarks.inputs.expected import causal
from benchmarks.inputs.sides import Absent, Entry, Judge, Side, in_turn
from layoutc.bench import flex
from layoutc.bench.reference import Inputs


class Tables:
    """Each method gives the eight tables in the order that `BlockMask` takes them."""

    def __init__(self, like: Tensor, block: int) -> None:
        batch, heads, self.blocks, _ = like.shape
        self.block = block
        self.own = torch.arange(self.blocks, dtype=torch.int32, device=like.device)[:, None]
        self.diagonal = [self.own.new_ones(batch, heads, self.blocks), self.own.repeat(batch, heads, 1, self.blocks)]
        # Copies, so that Flex is compiled for distinct tensors, as `from_kv_blocks` gives them.
        self.diagonal_by_column = [table.clone() for table in self.diagonal]

    def by_hand(self, top: Tensor) -> list[Tensor]:
        """With one transposition, in bytes. `from_kv_blocks` works in int32, and transposes the diagonal too."""
        counts, indices = self._full_rows(top)
        # Row 0 takes the entries of -1.
        by_column = top.new_zeros((*top.shape[:2], self.blocks + 1, self.blocks), dtype=torch.uint8)
        by_column = by_column.scatter_(2, indices[..., : top.shape[3]].mT.long() + 1, 1)[:, :, 1:]
        rows = by_column.argsort(dim=-1, descending=True, stable=True).int().contiguous()
        columns = [by_column.sum(-1, dtype=torch.int32), rows]
        return [*self.diagonal, counts, indices.clamp_(min=0), *self.diagonal_by_column, *columns]

    def from_kv_blocks(self, top: Tensor) -> list[Tensor]:
        counts, indices = self._full_rows(top)
        by_row = [*self.diagonal, counts, indices.clamp_(min=0)]
        mask = BlockMask.from_kv_blocks(*by_row, BLOCK_SIZE=self.block, mask_mod=causal)
        return [*by_row, mask.q_num_blocks, mask.q_indices, mask.full_q_num_blocks, mask.full_q_indices]

    def _full_rows(self, top: Tensor) -> tuple[Tensor, Tensor]:
        """Flex wants room for every block in each row."""
        earlier = top.where(top < self.own, -1).sort(descending=True).values
        padded = torch.nn.functional.pad(earlier, (0, self.blocks - top.shape[3]))
        return (earlier >= 0).sum(-1, dtype=torch.int32), padded


BUILDERS = {"Flex best, tables by hand": Tables.by_hand, "Flex best, from_kv_blocks": Tables.from_kv_blocks}


def compiled(setting: flex.Setting, block: int) -> Callable[..., Tensor]:
    """The mask keeps the selection's blocks, whatever the setting's tiles, so its tables stay small."""

    def attend(q: Tensor, k: Tensor, v: Tensor, tables: list[Tensor]) -> Tensor:
        mask = BlockMask((q.shape[2], k.shape[2]), *tables, (block, block), causal)
        return flex_attention(q, k, v, block_mask=mask, kernel_options=setting.kernel_options)

    mode = "max-autotune-no-cudagraphs" if setting.kernel_options else None
    return torch.compile(attend, dynamic=False, fullgraph=True, mode=mode)


def entries(block: int, samples: Sequence[Tensor], inputs: Inputs, judge: Judge) -> list[Entry]:
    """Both builders, with each setting whose tiles fit the blocks."""
    tables = Tables(samples[0], block)

    def side(attention: Callable[..., Tensor], build: Callable[[Tables, Tensor], list[Tensor]]) -> Side:
        if not inputs.q.is_cuda:
            raise Absent("needs a GPU")

        def attend(top: Tensor, *qkv: Tensor) -> Tensor:
            return attention(*qkv, build(tables, top))

        return in_turn([partial(attend, top) for top in samples], inputs, judge)

    attentions = {name: compiled(each, block) for name, each in flex.SETTINGS.items() if each.block <= block}
    return [
        Entry(name, partial(side, attention, build), setting, is_layoutc=False)
        for setting, attention in attentions.items()
        for name, build in BUILDERS.items()
    ]
