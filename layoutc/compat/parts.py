"""The parts that both libraries build their layouts from. Each sets blocks in one head's square of blocks."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor

UNIDIRECTIONAL, BIDIRECTIONAL = "unidirectional", "bidirectional"


def check_attention(attention: object) -> None:
    if attention not in (UNIDIRECTIONAL, BIDIRECTIONAL):
        raise NotImplementedError(f"attention must be {UNIDIRECTIONAL!r} or {BIDIRECTIONAL!r}, got {attention!r}")


def check_block(block: int | None) -> None:
    if block is None or block < 1:
        raise ValueError(f"block must be at least 1, got {block}")


def count_blocks(seq_len: int, block: int) -> int:
    check_block(block)
    if seq_len < 0 or seq_len % block != 0:
        raise ValueError(f"the sequence length, {seq_len}, must be a multiple of the block size, {block}")
    return seq_len // block


def empty_layout(heads: int, blocks: int) -> Tensor:
    # The importers read the config classes, and start without torch.
    import torch

    return torch.zeros(heads, blocks, blocks, dtype=torch.int64, device="cpu")


def set_windows(head: Tensor, sizes: Iterable[int], unidirectional: bool) -> None:
    """Cuts the axis into consecutive windows, each of which sees itself. `sizes` may be endless."""
    start = 0
    for size in sizes:
        if start >= len(head):
            return
        window = head[start : start + size, start : start + size]
        ones = window.new_ones(window.shape)
        window.copy_(window.maximum(ones.tril()) if unidirectional else ones)
        start += size


def set_band(head: Tensor, before: int, after: int) -> None:
    for offset in range(-before, after + 1):
        head.diagonal(offset).fill_(1)


def set_span(head: Tensor, span: range, *, first_row: int = 0, rows_too: bool = False) -> None:
    """Sets the span's columns from `first_row` down."""
    head[first_row:, span.start : span.stop] = 1
    if rows_too:
        head[span.start : span.stop] = 1
