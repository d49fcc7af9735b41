"""torch_blocksparse's one layout rule: windows, and in each a stripe of columns that the other windows see."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable

from torch import Tensor

from layoutc.compat import parts
from layoutc.compat.layouts import MOST_LENGTHS, BlockLayout


def striped_layout(
    heads: int, blocks: int, mode: str, stride: int, unidirectional: bool, numverts: int, vertsize: int, width: int
) -> Tensor:
    """Heads take turns among `numverts` places, `vertsize` blocks apart, for their stripes of `width` blocks."""
    layout = parts.empty_layout(heads, blocks)
    if mode == "dense":
        return layout.fill_(1)
    if mode != "fixed":
        raise ValueError(f"mode must be 'dense' or 'fixed', got {mode!r}")
    check_stripes_fit(stride, numverts, vertsize)
    if blocks % stride != 0:
        raise ValueError(f"the sequence's {blocks} blocks must be a multiple of the stride's {stride}")
    for h, head in enumerate(layout):
        parts.set_windows(head, itertools.repeat(stride), unidirectional)
        for start in range(stride - vertsize * (1 + h % numverts), blocks, stride):
            parts.set_span(head, range(start, start + width), first_row=start + 1 if unidirectional else 0)
    return layout


def check_stripes_fit(stride: int, numverts: int, vertsize: int) -> None:
    if min(numverts, vertsize) < 1 or numverts * vertsize > stride:
        raise ValueError(
            f"numverts={numverts} stripes of vertsize={vertsize} must be positive and fit the stride's {stride} blocks"
        )


@functools.lru_cache(MOST_LENGTHS)
def cached_layout(block: int, make_layout: Callable[..., Tensor], *arguments: object) -> BlockLayout:
    """The rule draws nothing, so all modules with the same settings share its result."""
    return BlockLayout(make_layout(*arguments), block)
