"""DeepSpeed's replacement for the self-attention of a BERT layer."""

from __future__ import annotations

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from layoutc.compat.deepspeed.sparse_self_attention import SparseSelfAttention
from layoutc.compat.deepspeed.sparsity_config import FixedSparsityConfig, SparsityConfig

__all__ = ["BertSparseSelfAttention"]


class BertSparseSelfAttention(nn.Module):
    """The query, key and value projections and sparse attention, with no output projection.

    Args:
        config: has `hidden_size` and `num_attention_heads`.
        sparsity_config: by default `FixedSparsityConfig` with the model's heads.
        max_seq_length: the tokens that the stored layout covers. For longer inputs the config extends it.
        causal, sync_layout: as in `SparseSelfAttention`.
    """

    def __init__(
        self,
        config: Any,
        sparsity_config: SparsityConfig | None = None,
        *,
        max_seq_length: int = 2048,
        causal: bool = False,
        sync_layout: bool | torch.distributed.ProcessGroup = True,
    ) -> None:
        super().__init__()
        width, heads = config.hidden_size, config.num_attention_heads
        if heads < 1 or width % heads != 0:
            raise ValueError(f"hidden_size={width} must be a multiple of num_attention_heads={heads}")
        self.num_attention_heads = heads
        self.attention_head_size = width // heads
        self.all_head_size = width
        self.query = nn.Linear(width, width)
        self.key = nn.Linear(width, width)
        self.value = nn.Linear(width, width)
        self.sparse_self_attention = _ExtendingSelfAttention(
            FixedSparsityConfig(heads) if sparsity_config is None else sparsity_config,
            max_seq_length=max_seq_length,
            causal=causal,
            sync_layout=sync_layout,
        )

    def transpose_for_scores(self, x: Tensor) -> Tensor:
        """From [batch, tokens, hidden_size] to [batch, heads, tokens, dim]."""
        return x.unflatten(-1, (self.num_attention_heads, self.attention_head_size)).transpose(1, 2)

    def forward(self, hidden_states: Tensor, attention_mask: Tensor | None) -> Tensor:
        """Takes and returns [batch, tokens, hidden_size]. The mask is added to the scores of each key."""
        return self._attend(hidden_states, key_padding_mask=attention_mask)

    def _attend(self, hidden_states: Tensor, **terms: Tensor | None) -> Tensor:
        if hidden_states.ndim != 3 or hidden_states.shape[2] != self.all_head_size:
            raise ValueError(
                f"hidden_states must be [batch, tokens, {self.all_head_size}], got {list(hidden_states.shape)}"
            )
        q, k, v = (self.transpose_for_scores(project(hidden_states)) for project in (self.query, self.key, self.value))
        return self.sparse_self_attention(q, k, v, **terms).transpose(1, 2).flatten(2)


class _ExtendingSelfAttention(SparseSelfAttention):
    """Serves inputs longer than the buffer, whose shape checkpoints fix."""

    def _extended(self, blocks: Tensor, length: int) -> Tensor:
        _, rows, columns = blocks.shape
        covered = rows * self.sparsity_config.block
        with _fixed_seeds():
            longer = self._make_layout(length)
            is_as_configured = not self._is_random() and torch.equal(self._make_layout(covered).bool(), blocks)
        if len(longer) != len(blocks):
            raise ValueError(f"master_layout has {len(blocks)} heads, but the config that extends it {len(longer)}")
        # What was drawn, loaded or edited keeps its corner.
        if not is_as_configured:
            longer[:, :rows, :columns] = blocks
        return longer


@contextmanager
def _fixed_seeds() -> Iterator[None]:
    """No checkpoint or broadcast holds what is drawn here, so it must be the same in every run and on every rank."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            random.seed(0)
            np.random.seed(0)
            torch.default_generator.manual_seed(0)
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
