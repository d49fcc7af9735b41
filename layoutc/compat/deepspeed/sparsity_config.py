"""DeepSpeed's seven layout classes, bit for bit. Only making a layout imports torch.

Sizes and indices count blocks. Subclasses may override `make_layout`, or any `set_*` method: each takes a head's index
and the layout, and returns the layout.
"""

from __future__ import annotations

import copy
import itertools
import random
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

from layoutc.compat import parts
from layoutc.compat.parts import BIDIRECTIONAL, UNIDIRECTIONAL

if TYPE_CHECKING:
    from torch import Tensor

__all__ = [
    "BSLongformerSparsityConfig",
    "BigBirdSparsityConfig",
    "DenseSparsityConfig",
    "FixedSparsityConfig",
    "LocalSlidingWindowSparsityConfig",
    "SparsityConfig",
    "VariableSparsityConfig",
]


class SparsityConfig:
    """The base class. A subclass adds `make_layout(seq_len)`, which returns 0s and 1s as [heads, blocks, blocks]."""

    def __init__(self, num_heads: int, block: int = 16, different_layout_per_head: bool = False) -> None:
        self.num_heads = num_heads
        self.block = block
        self.different_layout_per_head = different_layout_per_head
        self.num_layout_heads = num_heads if different_layout_per_head else 1

    def setup_layout(self, seq_len: int) -> Tensor:
        """An empty layout."""
        return parts.empty_layout(self.num_heads, parts.count_blocks(seq_len, self.block))

    def check_and_propagate_first_head_layout(self, layout: Tensor) -> Tensor:
        """Copies head 0 over the others, unless each head has its own layout."""
        if not self.different_layout_per_head:
            layout[1:] = layout[0].clone()
        return layout

    def _assemble(self, seq_len: int, *steps: Callable[[int, Tensor], Tensor]) -> Tensor:
        layout = self.setup_layout(seq_len)
        for h, step in itertools.product(range(self.num_layout_heads), steps):
            layout = step(h, layout)
        return self.check_and_propagate_first_head_layout(layout)


class DenseSparsityConfig(SparsityConfig):
    """Every block."""

    def make_layout(self, seq_len: int) -> Tensor:
        return self.setup_layout(seq_len).fill_(1)


class FixedSparsityConfig(SparsityConfig):
    """Windows that see themselves, and in each of them a few global blocks that the other windows see too."""

    def __init__(
        self,
        num_heads: int,
        block: int = 16,
        different_layout_per_head: bool = False,
        num_local_blocks: int = 4,
        num_global_blocks: int = 1,
        attention: str = BIDIRECTIONAL,
        horizontal_global_attention: bool = False,
        num_different_global_patterns: int = 1,
    ) -> None:
        super().__init__(num_heads, block, different_layout_per_head)
        if num_global_blocks == 0 or num_local_blocks % num_global_blocks != 0:
            raise ValueError(f"num_global_blocks={num_global_blocks} must divide num_local_blocks={num_local_blocks}")
        _check_direction(attention, horizontal_global_attention)
        if num_different_global_patterns > 1 and not different_layout_per_head:
            raise ValueError(
                f"num_different_global_patterns={num_different_global_patterns} needs different_layout_per_head=True"
            )
        if num_global_blocks < 0 or not 1 <= num_different_global_patterns <= num_local_blocks // num_global_blocks:
            raise ValueError(
                f"num_different_global_patterns={num_different_global_patterns} groups of num_global_blocks="
                f"{num_global_blocks} must be positive and fit in a window of num_local_blocks={num_local_blocks}"
            )
        self.num_local_blocks = num_local_blocks
        self.num_global_blocks = num_global_blocks
        self.attention = attention
        self.horizontal_global_attention = horizontal_global_attention
        self.num_different_global_patterns = num_different_global_patterns

    def set_local_layout(self, h: int, layout: Tensor) -> Tensor:
        parts.set_windows(layout[h], itertools.repeat(self.num_local_blocks), self.attention == UNIDIRECTIONAL)
        return layout

    def set_global_layout(self, h: int, layout: Tensor) -> Tensor:
        blocks, window, width = layout.shape[1], self.num_local_blocks, self.num_global_blocks
        offset = window - width * (1 + h % self.num_different_global_patterns)
        # The span of an incomplete last window is pulled back to fit. If that makes its start negative, it wraps.
        starts = (min(start, blocks - width) for start in range(offset, blocks + offset, window))
        _set_global_spans(self, layout[h], (range(blocks)[start : start + width] for start in starts))
        return layout

    def make_layout(self, seq_len: int) -> Tensor:
        return self._assemble(seq_len, self.set_local_layout, self.set_global_layout)


class VariableSparsityConfig(SparsityConfig):
    """Random blocks, windows of the listed sizes (the last one repeats), and listed global blocks or spans."""

    def __init__(
        self,
        num_heads: int,
        block: int = 16,
        different_layout_per_head: bool = False,
        num_random_blocks: int = 0,
        local_window_blocks: Sequence[int] = [4],
        global_block_indices: Sequence[int] = [0],
        global_block_end_indices: Sequence[int] | None = None,
        attention: str = BIDIRECTIONAL,
        horizontal_global_attention: bool = False,
    ) -> None:
        super().__init__(num_heads, block, different_layout_per_head)
        _check_ends(global_block_indices, global_block_end_indices)
        _check_direction(attention, horizontal_global_attention)
        self.num_random_blocks = num_random_blocks
        self.local_window_blocks = copy.copy(local_window_blocks)
        self.global_block_indices = copy.copy(global_block_indices)
        self.global_block_end_indices = global_block_end_indices
        self.attention = attention
        self.horizontal_global_attention = horizontal_global_attention

    def set_random_layout(self, h: int, layout: Tensor) -> Tensor:
        _set_random(layout[h], self.num_random_blocks, past_only=False)
        return layout

    def set_local_layout(self, h: int, layout: Tensor) -> Tensor:
        sizes = self._window_sizes()
        endless = itertools.chain(sizes, itertools.repeat(sizes[-1]))
        parts.set_windows(layout[h], endless, self.attention == UNIDIRECTIONAL)
        return layout

    def set_global_layout(self, h: int, layout: Tensor) -> Tensor:
        _set_global_spans(self, layout[h], _listed_spans(self, layout.shape[1]))
        return layout

    def make_layout(self, seq_len: int) -> Tensor:
        return self._assemble(seq_len, self.set_random_layout, self.set_local_layout, self.set_global_layout)

    def _window_sizes(self) -> list[int]:
        sizes = list(self.local_window_blocks)
        if not sizes or sizes[-1] == 0 or min(sizes) < 0:
            raise ValueError(f"local_window_blocks must end in a positive size and hold no negative one, got {sizes}")
        return sizes


class BigBirdSparsityConfig(SparsityConfig):
    """Random blocks, a sliding window, and leading blocks that see and are seen by all."""

    def __init__(
        self,
        num_heads: int,
        block: int = 16,
        different_layout_per_head: bool = False,
        num_random_blocks: int = 1,
        num_sliding_window_blocks: int = 3,
        num_global_blocks: int = 1,
        attention: str = BIDIRECTIONAL,
    ) -> None:
        super().__init__(num_heads, block, different_layout_per_head)
        parts.check_attention(attention)
        self.num_random_blocks = num_random_blocks
        self.num_sliding_window_blocks = num_sliding_window_blocks
        self.num_global_blocks = num_global_blocks
        self.attention = attention

    def set_random_layout(self, h: int, layout: Tensor) -> Tensor:
        _set_random(layout[h], self.num_random_blocks, past_only=self.attention == UNIDIRECTIONAL)
        return layout

    def set_sliding_window_layout(self, h: int, layout: Tensor) -> Tensor:
        _set_sliding_window(layout[h], self.num_sliding_window_blocks)
        return layout

    def set_global_layout_itc(self, h: int, layout: Tensor) -> Tensor:
        _check_fits("num_global_blocks", self.num_global_blocks, layout[h])
        parts.set_span(layout[h], range(max(self.num_global_blocks, 0)), rows_too=True)
        if self.attention == UNIDIRECTIONAL:
            layout[h].tril_()
        return layout

    def make_layout(self, seq_len: int) -> Tensor:
        return self._assemble(
            seq_len, self.set_random_layout, self.set_sliding_window_layout, self.set_global_layout_itc
        )


class BSLongformerSparsityConfig(SparsityConfig):
    """A sliding window, and listed blocks or spans that see and are seen by all."""

    def __init__(
        self,
        num_heads: int,
        block: int = 16,
        different_layout_per_head: bool = False,
        num_sliding_window_blocks: int = 3,
        global_block_indices: Sequence[int] = [0],
        global_block_end_indices: Sequence[int] | None = None,
        attention: str = BIDIRECTIONAL,
    ) -> None:
        super().__init__(num_heads, block, different_layout_per_head)
        _check_ends(global_block_indices, global_block_end_indices)
        _warn_if_misspelt(attention, acts_as=BIDIRECTIONAL)
        self.num_sliding_window_blocks = num_sliding_window_blocks
        self.global_block_indices = copy.copy(global_block_indices)
        self.global_block_end_indices = global_block_end_indices
        self.attention = attention

    def set_sliding_window_layout(self, h: int, layout: Tensor) -> Tensor:
        _set_sliding_window(layout[h], self.num_sliding_window_blocks)
        return layout

    def set_global_layout(self, h: int, layout: Tensor) -> Tensor:
        for span in _listed_spans(self, layout.shape[1]):
            parts.set_span(layout[h], span, rows_too=True)
        if self.attention == UNIDIRECTIONAL:
            layout[h].tril_()
        return layout

    def make_layout(self, seq_len: int) -> Tensor:
        return self._assemble(seq_len, self.set_sliding_window_layout, self.set_global_layout)


class LocalSlidingWindowSparsityConfig(SparsityConfig):
    """A sliding window alone."""

    def __init__(
        self, num_heads: int, block: int = 16, num_sliding_window_blocks: int = 3, attention: str = UNIDIRECTIONAL
    ) -> None:
        super().__init__(num_heads, block)
        _warn_if_misspelt(attention, acts_as=UNIDIRECTIONAL)
        self.num_sliding_window_blocks = num_sliding_window_blocks
        self.attention = attention

    def set_sliding_window_layout(self, h: int, layout: Tensor) -> Tensor:
        _set_sliding_window(layout[h], self.num_sliding_window_blocks, past_only=self.attention != BIDIRECTIONAL)
        return layout

    def make_layout(self, seq_len: int) -> Tensor:
        return self._assemble(seq_len, self.set_sliding_window_layout)


def _check_direction(attention: str, horizontal: bool) -> None:
    parts.check_attention(attention)
    if horizontal and attention == UNIDIRECTIONAL:
        raise ValueError(f"horizontal_global_attention needs attention={BIDIRECTIONAL!r}")


def _warn_if_misspelt(attention: str, acts_as: str) -> None:
    if attention not in (UNIDIRECTIONAL, BIDIRECTIONAL):
        warnings.warn(f"attention={attention!r} is not a known value, and acts as {acts_as!r}", stacklevel=3)


def _check_ends(starts: Sequence[int], ends: Sequence[int] | None) -> None:
    if ends is None:
        return
    if isinstance(ends, str):
        raise ValueError(f"global_block_end_indices must be a list or None (null in JSON), got the text {ends!r}")
    if len(starts) != len(ends):
        raise ValueError(f"global_block_indices has {len(starts)} entries, but global_block_end_indices {len(ends)}")
    for start, end in zip(starts, ends, strict=True):
        if start >= end:
            raise ValueError(f"a global span must start before its end, got the start {start} and the end {end}")


def _check_fits(name: str, count: int, head: Tensor) -> None:
    if count > len(head):
        raise ValueError(f"{name}={count} is more than the {len(head)} blocks of the sequence")


def _set_random(head: Tensor, count: int, past_only: bool) -> None:
    _check_fits("num_random_blocks", count, head)
    if past_only and count > 1:
        raise ValueError(
            f"num_random_blocks={count} cannot be unidirectional: the first row has one block to draw from. Use 0 or 1."
        )
    # Checkpoints and seeded runs rely on exactly these calls to the global generator.
    for row in range(len(head) if count else 0):
        head[row, random.sample(range(row + 1 if past_only else len(head)), count)] = 1


def _set_sliding_window(head: Tensor, size: int, past_only: bool = False) -> None:
    _check_fits("num_sliding_window_blocks", size, head)
    parts.set_band(head, size // 2, 0 if past_only else size // 2)


def _listed_spans(config: VariableSparsityConfig | BSLongformerSparsityConfig, blocks: int) -> Iterator[range]:
    if config.global_block_end_indices is not None:
        for start, end in zip(config.global_block_indices, config.global_block_end_indices, strict=True):
            yield range(blocks)[start:end]
        return
    for index in config.global_block_indices:
        if index < -blocks:
            raise ValueError(f"the global block {index} lies before the first of the sequence's {blocks} blocks")
        yield range(blocks)[index:][:1]


def _set_global_spans(
    config: FixedSparsityConfig | VariableSparsityConfig, head: Tensor, spans: Iterator[range]
) -> None:
    for span in spans:
        first_row = span.start if config.attention == UNIDIRECTIONAL else 0
        parts.set_span(head, span, first_row=first_row, rows_too=config.horizontal_global_attention)
