"""The `Layout` class."""

from __future__ import annotations

import os
from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
from scipy import sparse

from layoutc import registry
from layoutc.compiler.predicate import Predicate, is_arithmetic
from layoutc.compiler.table import TileTable
from layoutc.language.nodes import Pattern
from layoutc.layout import file, masks, visible
from layoutc.layout.contents import Contents
from layoutc.layout.passes import Plan
from layoutc.layout.request import Request, whole_number
from layoutc.lru import LruCache

if TYPE_CHECKING:
    from torch.nn.attention.flex_attention import BlockMask

T = TypeVar("T")
_MOST_DERIVED_VALUES = 64


class Layout:
    """A pattern compiled for given lengths. Made by `compile` or `Layout.load`; immutable, and good on any device."""

    def __init__(self, contents: Contents) -> None:
        self.contents = contents
        self.digest = contents.digest()
        self._derived = LruCache(_MOST_DERIVED_VALUES)
        self._labelled: dict[Request, Layout] = {}
        self._registry_entry = registry.register(self.digest, self)

    @property
    def pattern(self) -> Pattern:
        return self.contents.request.pattern

    @property
    def seq_len(self) -> int:
        return self.contents.request.seq_len

    @property
    def kv_len(self) -> int:
        return self.contents.request.kv_len

    @property
    def q_offset(self) -> int:
        return self.contents.request.q_offset

    @property
    def heads(self) -> int:
        return self.contents.request.heads

    @property
    def layer(self) -> int | None:
        """None unless the pattern has `layers`."""
        return self.contents.request.layer

    @cached_property
    def density(self) -> float:
        """The share of all query-key pairs that is allowed, over all heads."""
        pairs = self._per_head(lambda plan: sum(int(part.table.pairs_per_row().sum()) for part in plan))
        return sum(pairs) / (self.heads * self.seq_len * self.kv_len)

    def token_mask(self) -> np.ndarray:
        """bool [heads, seq_len, kv_len], rebuilt from the tables. For small sizes."""
        return np.stack(self._per_head(lambda plan: masks.token_mask(plan, self.seq_len, self.kv_len)))

    def block_mask(self, block: int) -> np.ndarray:
        """bool [heads, ceil(seq_len / block), ceil(kv_len / block)]: the blocks that hold any allowed pair."""
        return np.stack(self._per_head(lambda plan: self._blocks(plan, block).toarray()))

    def to_scipy(self, block: int, head: int = 0) -> sparse.csr_array:
        """One head of `block_mask(block)` as a boolean sparse matrix."""
        if whole_number(head, "head", 0) >= self.heads:
            raise ValueError(f"head must be below the layout's {self.heads} heads, got {head}")
        return self._blocks(self.contents.plan_of(head), block)

    def to_flex(self, device: Any, *, block: int = 128) -> BlockMask:
        """The same pairs as a `BlockMask` for FlexAttention, with blocks of `block` tokens."""
        from layoutc.layout.flex import to_block_mask

        return to_block_mask(self.contents, device, whole_number(block, "block", 1))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes one self-contained file, atomically. docs/formats.md describes it."""
        file.write(Path(path).resolve(), self.contents)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Layout:
        """Reads what `save` wrote. A file that is damaged or inconsistent raises ValueError."""
        return cls(file.read(Path(path)))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Layout) and self.digest == other.digest

    def __hash__(self) -> int:
        return hash(self.digest)

    def __reduce__(self) -> tuple[type[Layout], tuple[Contents]]:
        return Layout, (self.contents,)

    def __repr__(self) -> str:
        layer = "" if self.layer is None else f", layer={self.layer}"
        return (
            f"Layout(seq_len={self.seq_len}, kv_len={self.kv_len}, q_offset={self.q_offset}, heads={self.heads}"
            f"{layer}, density={self.density:.2%}, passes={max(map(len, self.contents.plans))})"
        )

    # What follows serves the backends, and is not part of the public API.

    @property
    def nbytes(self) -> int:
        derived = sum(layout._derived.nbytes for layout in (self, *self._labelled.copy().values()))
        return self.contents.nbytes + self.pattern.data_bytes + derived

    def labelled(self, request: Request) -> Layout:
        """The same tables, as the layout of one layer of a pattern that has this mask there."""
        known = self._labelled.get(request)
        return known or self._labelled.setdefault(request, Layout(replace(self.contents, request=request)))

    @cached_property
    def keys_seen(self) -> int:
        """No query sees a key from this one on."""
        return visible.keys_seen(self.contents)

    @cached_property
    def formula(self) -> Predicate | None:
        """The whole layout as plain arithmetic on positions, if it is one pass that all heads share."""
        if [len(plan) for plan in self.contents.plans] != [1]:
            return None
        predicate = self.contents.request.lower()[0][0]
        return predicate if is_arithmetic(predicate) else None

    def tables(self, height: int, width: int, transposed: bool = False) -> list[TileTable]:
        return [part.tiles(height, width, transposed) for plan in self.contents.plans for part in plan]

    def derived(self, key: Hashable, build: Callable[[], T]) -> T:
        """Keeps what a backend makes of this layout, such as tables on a device, for as long as the layout lives."""
        return self._derived.get(key, build)

    def _blocks(self, plan: Plan, block: int) -> sparse.csr_array:
        return masks.pairs_per_block(plan, self.seq_len, self.kv_len, whole_number(block, "block", 1)).astype(bool)

    def _per_head(self, compute: Callable[[Plan], T]) -> list[T]:
        per_plan = [compute(plan) for plan in self.contents.plans]
        return [per_plan[self.contents.plan_index(head)] for head in range(self.heads)]
