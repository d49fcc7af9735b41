"""Each contender's way from a batch's boundaries on the host to the attention that all layers of a step share."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch._inductor import list_mode_options
from torch.fx.experimental.symbolic_shapes import guard_scalar
from torch.nn.attention import SDPBackend
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention

import layoutc as lc
from benchmarks.cases import Case
from benchmarks.harness.sequences import positions_in_documents, within_documents
from benchmarks.lengths.batches import Padding, Placement
from benchmarks.masks import mask_mod
from layoutc.bench import flex
from layoutc.bench.contender import Attend
from layoutc.bench.masks import Index, MaskMod, token_mask
from layoutc.bench.race import dense_attention
from layoutc.bench.results import OURS

DENSE, MASKED = "dense SDPA", "masked SDPA"
# At multiples of this, Flex's kernels can leave out their checks of bounds.
_FLEX_MULTIPLE = 128
_FLEX_TABLES = [
    f"{full}{side}_{kind}" for side in ("kv", "q") for full in ("", "full_") for kind in ("num_blocks", "indices")
]


@dataclass(frozen=True)
class Problem:
    case: Case
    is_packed: bool
    """Packed documents take the case's pattern & causal, and padded rows take it as it is."""
    device: torch.device

    @property
    def _adds_causal(self) -> bool:
        return self.is_packed and not self.case.causal

    def pattern(self) -> lc.Pattern:
        return self.case.pattern() & lc.causal() if self._adds_causal else self.case.pattern()

    def within_sequence(self) -> MaskMod:
        allowed = mask_mod(self.case, self.device)
        return (lambda b, h, i, j: allowed(b, h, i, j) & (j <= i)) if self._adds_causal else allowed

    def upload(self, values: Sequence[int] | np.ndarray) -> Tensor:
        """From pinned memory, so that the host does not wait."""
        tensor = torch.as_tensor(values, dtype=torch.int32)
        return tensor.pin_memory().to(self.device, non_blocking=True) if self.device.type == "cuda" else tensor


class Ours:
    padding = Padding(on_the_left=True)

    def __init__(self, problem: Problem) -> None:
        self.problem, self.attend = problem, partial(lc.attention, pattern=problem.pattern())

    def plan(self, placement: Placement) -> Attend:
        starts = [span.start for span in placement.spans]
        if not self.problem.is_packed:
            return partial(self.attend, starts=self.problem.upload(starts))
        bounds = self.problem.upload([*starts, placement.tokens])
        return partial(self.attend, cu_seqlens=bounds, max_seqlen=max(placement.lengths))


class Dense:
    """Ignores the pattern, but for causality. It runs once on each sequence, so that no pair is wasted."""

    padding = Padding()

    def __init__(self, problem: Problem) -> None:
        # The cuDNN backend would build a plan for every length.
        causal = problem.is_packed or problem.case.causal
        self.attend = partial(dense_attention, backend=SDPBackend.FLASH_ATTENTION, causal=causal)

    def plan(self, placement: Placement) -> Attend:
        rows, tokens = placement.rows, placement.tokens
        sequences = {(row * tokens + start, row * tokens + end) for row, start, end in placement.spans}
        pieces = list(itertools.pairwise(sorted({rows * tokens}.union(*sequences))))
        sizes = [end - start for start, end in pieces]

        def attend(*qkv: Tensor) -> Tensor:
            split = [x.transpose(1, 2).flatten(0, 1)[None].transpose(1, 2).split(sizes, 2) for x in qkv]
            outs = [
                (self.attend(q, k, v) if piece in sequences else torch.zeros_like(q)).transpose(1, 2)
                for piece, q, k, v in zip(pieces, *split, strict=True)
            ]
            return torch.cat(outs, 1).squeeze(0).unflatten(0, (rows, tokens)).transpose(1, 2)

        return attend


class Predicate:
    """The mask of a whole batch, from one small table. Padding is on the right, where it shifts no position."""

    def __init__(self, problem: Problem) -> None:
        self.problem, self.allowed = problem, problem.within_sequence()

    def table(self, placement: Placement) -> Tensor:
        """Each packed token's position in its document, or each padded row's length."""
        lengths = placement.lengths
        return self.problem.upload(positions_in_documents(lengths) if self.problem.is_packed else lengths)

    def mask_mod(self, table: Tensor) -> MaskMod:
        allowed = self.allowed

        def padded(b: Index, h: Index, i: Tensor, j: Tensor) -> Tensor:
            return (i < table[b]) & (j < table[b]) & allowed(b, h, i, j)

        return within_documents(allowed, table) if self.problem.is_packed else padded


class Masked(Predicate):
    """Stands in for Flex on the CPU, where that cannot train. It has Flex's predicate and padding."""

    padding = Padding(multiple=_FLEX_MULTIPLE)

    def plan(self, placement: Placement) -> Attend:
        allowed, device, heads = self.mask_mod(self.table(placement)), self.problem.device, self.problem.case.heads
        by_row = [
            token_mask(lambda _, h, i, j, row=row: allowed(row, h, i, j), placement.tokens, device, heads)
            for row in range(placement.rows)
        ]
        return partial(torch.nn.functional.scaled_dot_product_attention, attn_mask=torch.cat(by_row))


class Flex(Predicate):
    """Both the mask's builder and the attention are compiled, with no dynamic size but a length that changes."""

    padding = Padding(multiple=_FLEX_MULTIPLE)

    def __init__(self, setting: flex.Setting, problem: Problem) -> None:
        super().__init__(problem)
        self.block = setting.block
        # Inductor cannot tell that a dynamic length is such a multiple.
        self.options = (setting.kernel_options or {}) | {"IS_DIVISIBLE": True}
        # This leaves the four small sorts to ATen. Inductor's own take longer to compile than all the rest.
        aten_sorts = {"triton.persistent_reductions": False}
        self.build = torch.compile(self._build, dynamic=False, fullgraph=True, options=aten_sorts)
        mode = list_mode_options("max-autotune-no-cudagraphs" if setting.kernel_options else "default")
        # With a dynamic length the offsets of k and v are dynamic too, and Inductor would take them for unaligned.
        aligned = {"assume_aligned_inputs": True}
        self.attend = torch.compile(self._attend, dynamic=False, fullgraph=True, options=mode | aligned)

    def plan(self, placement: Placement) -> Attend:
        if placement.tokens % _FLEX_MULTIPLE:
            raise ValueError(f"expected a multiple of {_FLEX_MULTIPLE} tokens, got {placement.tokens}")
        table = self.table(placement)
        blocks = table.new_empty(placement.rows, placement.tokens // self.block)
        self._mark_lengths([blocks], slice(1, 2))
        tables = self.build(table, blocks)
        self._mark_lengths(tables, slice(2, None))

        def attend(*qkv: Tensor) -> Tensor:
            self._mark_lengths(qkv, slice(2, 3))
            return self.attend(*qkv, table, tables)

        return attend

    def _mark_lengths(self, tensors: Sequence[Tensor], axes: slice) -> None:
        if not self.problem.is_packed:
            for tensor in tensors:
                torch._dynamo.maybe_mark_dynamic(tensor, list(range(tensor.ndim)[axes]))

    def _build(self, table: Tensor, blocks: Tensor) -> list[Tensor]:
        """`blocks` gives only its shape, since an integer could not be marked as dynamic."""
        case, rows, tokens = self.problem.case, blocks.shape[0], blocks.shape[1] * self.block
        mask = create_block_mask(
            self.mask_mod(table), rows, case.distinct_heads, tokens, tokens, table.device, self.block
        )
        # Only the heads that differ are worked out.
        copies = case.heads // case.distinct_heads if case.distinct_heads > 1 else 1
        return [torch.cat([getattr(mask, name)] * copies, 1).contiguous() for name in _FLEX_TABLES]

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, table: Tensor, tables: list[Tensor]) -> Tensor:
        for tensor in (q, k, v):
            # Dynamo makes this stride dynamic too, and then the kernels could not count on aligned loads.
            guard_scalar(tensor.stride(2))
        mask = BlockMask((q.shape[2], k.shape[2]), *tables, (self.block, self.block), self.mask_mod(table))
        return flex_attention(q, k, v, block_mask=mask, kernel_options=self.options)


Planner = Ours | Dense | Masked | Flex
PLANNERS: dict[str, Callable[[Problem], Planner]] = {OURS: Ours, DENSE: Dense, MASKED: Masked} | {
    name: partial(Flex, setting) for name, setting in flex.SETTINGS.items()
}
