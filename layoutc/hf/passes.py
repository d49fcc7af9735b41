"""What the layers of a stack share in one forward pass."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from layoutc.runtime.tables import is_capturing


class Rows(NamedTuple):
    """`is_shifted` says that a row begins with padding, and is None if that is not known on the host."""

    batch: int
    queries: int
    is_padded: bool
    is_shifted: bool | None
    cu_seqlens: Tensor | None
    max_seqlen: int | None


class Span(NamedTuple):
    """Where a layer's queries and keys lie among all tokens. A sliding cache has dropped those before `kv_offset`."""

    keys: int
    q_offset: int | Tensor
    kv_offset: int

    def may_read(self, queries: int, device: torch.device) -> bool:
        """Whether the host may wait for values. A step on a static cache must warm up as it will be captured."""
        is_static_step = queries == 1 and isinstance(self.q_offset, Tensor)
        return not (torch.compiler.is_compiling() or is_static_step or is_capturing(device))


@dataclass(eq=False)
class Pass:
    """What the stack's caller gave, and what its layers have found so far."""

    attention_mask: Any
    position_ids: Any
    keywords: tuple[str, ...]
    keeps_findings: bool = True
    # One for each layer of a cache in which some layer slides.
    spans: tuple[Span, ...] = ()
    # The layoutc.hf.Cache among the stack's arguments, if any.
    cache: Any = None
    # By whether the layer has an indexer, which allows less.
    rows: dict[bool, Rows] = field(default_factory=dict)
    # The digests of patterns that need no key before an offset, each with that offset.
    harmless_drops: list[tuple[str, int]] = field(default_factory=list)
