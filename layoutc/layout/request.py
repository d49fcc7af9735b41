"""What a layout is compiled for, checked and with its defaults filled in."""

from __future__ import annotations

import operator
from dataclasses import dataclass, replace
from typing import Any

from layoutc import limits
from layoutc.compiler.cost import Kernels
from layoutc.compiler.lower import Extent, Lowering
from layoutc.compiler.predicate import Predicate
from layoutc.language.binding import bind
from layoutc.language.flex_advice import advice_for_flex
from layoutc.language.inputs import Sizes
from layoutc.language.narrowing import in_layer
from layoutc.language.nodes import Pattern

_DEFAULT_KERNELS = Kernels()


@dataclass(frozen=True)
class Request:
    pattern: Pattern
    seq_len: int
    kv_len: int
    q_offset: int
    heads: int
    layer: int | None
    kernels: Kernels = _DEFAULT_KERNELS

    @classmethod
    def checked(
        cls,
        pattern: Any,
        seq_len: Any,
        heads: Any,
        kv_len: Any,
        q_offset: Any,
        layer: Any,
        kernels: Kernels = _DEFAULT_KERNELS,
    ) -> Request:
        if not isinstance(pattern, Pattern):
            raise not_a_pattern(pattern, "a Pattern")
        seq_len = whole_number(seq_len, "seq_len", 1)
        kv_len = seq_len if kv_len is None else whole_number(kv_len, "kv_len", 1)
        q_offset = max(kv_len - seq_len, 0) if q_offset is None else whole_number(q_offset, "q_offset", 0)
        limits.check_tokens(max(q_offset + seq_len, kv_len))
        heads = whole_number(heads, "heads", 1)
        return cls(pattern, seq_len, kv_len, q_offset, heads, checked_layer(pattern, layer), kernels)

    @property
    def extent(self) -> Extent:
        return Extent(self.seq_len, self.kv_len, self.q_offset)

    def bound(self, inputs: object, group: int) -> Request:
        """With one sample's inputs as part of its pattern. `group` query heads share a KV head."""
        sizes = Sizes(1, self.heads, self.heads // group, self.seq_len, self.kv_len)
        return replace(self, pattern=bind(self.pattern, inputs, sizes, self.q_offset, self.layer))

    def without_layer(self) -> Request:
        """The same pairs, in a request that every layer with this mask shares."""
        return self if self.layer is None else replace(self, pattern=in_layer(self.pattern, self.layer), layer=None)

    def lower(self) -> tuple[list[Predicate], bool]:
        """Each head's predicate, or a single one for all heads; and whether the pattern depends on the head."""
        lowering, pattern = Lowering(self.extent, self.heads), in_layer(self.pattern, self.layer)
        predicates = [lowering.lower(pattern, 0)]
        if lowering.read_head:
            predicates += [lowering.lower(pattern, head) for head in range(1, self.heads)]
        return predicates, lowering.read_head


def checked_layer(pattern: Pattern, layer: Any) -> int | None:
    """None for a pattern that is the same in every layer, so that all layers share one layout."""
    if layer is None:
        if pattern.has_layers:
            raise ValueError("the pattern has `layers`, so pass layer= to say which layer this is")
        return None
    layer = whole_number(layer, "layer", 0)
    return layer if pattern.has_layers else None


def checked_group(heads: Any, kv_heads: Any) -> int:
    """How many query heads share a KV head."""
    if kv_heads is None:
        return 1
    heads, kv_heads = whole_number(heads, "heads", 1), whole_number(kv_heads, "kv_heads", 1)
    if heads % kv_heads:
        raise ValueError(f"heads must be a multiple of kv_heads, got {heads} and {kv_heads}")
    return heads // kv_heads


def whole_number(value: Any, name: str, least: int) -> int:
    if isinstance(value, bool) or not (isinstance(value, int) or hasattr(value, "__index__")):
        raise TypeError(f"{name} must be an int, got {type(value).__name__}")
    # Under torch.compile an int may be symbolic, and converting it would fix its value.
    number = value if isinstance(value, int) else operator.index(value)
    if number < least:
        raise ValueError(f"{name} must be at least {least}, got {number}")
    return number


def not_a_pattern(value: object, expected: str) -> TypeError:
    fix = "Read a file or a preset with lc.load(...)."
    if hasattr(value, "shape"):
        fix = "A mask is not taken for a pattern: to mean its non-zero entries, pass lc.matrix(mask)."
    return TypeError(f"expected {expected}, got {type(value).__name__}. {advice_for_flex(value) or fix}")
