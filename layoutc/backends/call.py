"""The one record of a call's arguments, and what every backend is given.

The op's schema and the replay key are derived from `Arguments`. A new field is in both at once, and the backends that
name what they serve refuse it until they are taught.
"""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from torch import Tensor

from layoutc.language.inputs import NOTHING
from layoutc.layout.layout import Layout
from layoutc.layout.regions import Regions
from layoutc.layout.terms import Terms
from layoutc.runtime import replay

LOG2_E = math.log2(math.e)
# The options that say which tokens take part. Every other one changes the scores or the weights.
PLACING_OPTIONS = frozenset(
    {"key_padding_mask", "cu_seqlens", "max_seqlen", "starts", "q_offset", "inputs", "page_table"}
)


class ScoreMod(NamedTuple):
    """The text of a `ScoreFunction`, and what it reads. A field of `Arguments` for each would slow every call."""

    text: str
    tensors: tuple[Tensor, ...]


class Arguments(NamedTuple):
    """Those of `attention`, with the tensors first. Once checked, each axis of a term is 1 or as in the scores.

    Each bias term has a field, since a list would slow every call. Dropout has an odd, random word for each query and
    each key, and drops a pair if their 32-bit product is at most `drop_threshold`. The products along any row or
    column are then independent and uniform, and no tiling or token order can change them.
    """

    q: Tensor
    k: Tensor
    v: Tensor
    bias_0: Tensor | None = None
    bias_1: Tensor | None = None
    bias_2: Tensor | None = None
    bias_3: Tensor | None = None
    key_padding_mask: Tensor | None = None
    alibi_slopes: Tensor | None = None
    query_words: Tensor | None = None
    key_words: Tensor | None = None
    cu_seqlens: Tensor | None = None
    starts: Tensor | None = None
    q_offset_tensor: Tensor | None = None
    # See `backends.paging`.
    page_table: Tensor | None = None
    slot_heads: Tensor | None = None
    # In the order of the pattern's names. Those that only other layers use may be missing.
    inputs_0: Tensor | None = None
    inputs_1: Tensor | None = None
    inputs_2: Tensor | None = None
    inputs_3: Tensor | None = None
    # An op takes no Python object, so the pattern or layout is found in `registry` by this.
    digest: str = ""
    layer: int | None = None
    q_offset: int | None = None
    max_seqlen: int | None = None
    scale: float | None = None
    softcap: float | None = None
    dropout_p: float = 0.0
    backend: str = "auto"
    score_mod: ScoreMod | None = None

    @property
    def bias(self) -> tuple[Tensor, ...]:
        return tuple([term for term in (self.bias_0, self.bias_1, self.bias_2, self.bias_3) if term is not None])

    @property
    def captured(self) -> tuple[Tensor, ...]:
        return () if self.score_mod is None else self.score_mod.tensors

    @property
    def learnable(self) -> tuple[Tensor, ...]:
        """Those after q, k and v that may get a gradient."""
        return self.bias + self.captured

    @property
    def inputs(self) -> tuple[Tensor | None, ...]:
        return self.inputs_0, self.inputs_1, self.inputs_2, self.inputs_3

    @property
    def has_row_offsets(self) -> bool:
        """Each batch row has its own `q_offset`, and its keys end with its last query."""
        return self.q_offset_tensor is not None and (self.page_table is not None or self.q_offset_tensor.numel() != 1)

    @property
    def actual_scale(self) -> float:
        """The default is not filled in earlier, where a trace would fix it."""
        return self.q.shape[3] ** -0.5 if self.scale is None else self.scale

    @property
    def drop_threshold(self) -> int:
        return min(round(self.dropout_p * (1 << 32)) - (1 << 31), (1 << 31) - 1)

    @property
    def keep_scale(self) -> float:
        return 1 / (1 - self.dropout_p) if self.dropout_p < 1 else 1.0


TENSOR_COUNT = Arguments._fields.index("digest")
_NOT_OPTIONS = (
    "q",
    "k",
    "v",
    "bias_1",
    "bias_2",
    "bias_3",
    "query_words",
    "key_words",
    "slot_heads",
    "digest",
    "layer",
    "backend",
)
_OPTIONS = [
    (nth, re.sub(r"_(\d|tensor)$", "", field), Arguments._field_defaults[field])
    for nth, field in enumerate(Arguments._fields)
    if field not in (*_NOT_OPTIONS, "scale")
]


def split(given: Arguments) -> tuple[replay.Signature, list[Tensor]]:
    """As `replay.split`, with the tensors of a score function last."""
    if given.score_mod is None:
        return replay.split(given, TENSOR_COUNT)
    signature, tensors = replay.split((*given[:-1], given.score_mod.text), TENSOR_COUNT)
    return signature, [*tensors, *given.score_mod.tensors]


def join(signature: replay.Signature, tensors: Sequence[Tensor]) -> Arguments:
    remaining = iter(tensors)
    *fields, text = replay.join(signature, remaining)
    return Arguments._make((*fields, text and ScoreMod(text, tuple(remaining))))


def options_of(given: Arguments) -> list[str]:
    """The keywords of `attention` that a call uses, and that a backend might not serve."""
    return [name for nth, name, unset in _OPTIONS if given[nth] is not None and (unset is None or given[nth] != unset)]


class Upstream(NamedTuple):
    """What a backward pass takes besides `Arguments`. `kept` is the output, or the weights of staged attention."""

    grad_out: Tensor
    grad_lse: Tensor | None
    lse: Tensor
    kept: Tensor
    # Bit n is set if the nth of `Arguments.learnable` needs a gradient.
    wanted_bias: int = 0

    def wants(self, nth_term: int) -> bool:
        return bool(self.wanted_bias >> nth_term & 1)


class Sequences(NamedTuple):
    """Where the sequences lie, each with positions from 0. What is on a GPU has not been checked.

    Either `cu_seqlens` packs them, or each row holds one from its entry of `starts` (by default 0) on. Query r stands
    beside key r + `q_offset`. `cu_seqlens` is [documents + 1] for one row, or under vmap [batch, documents + 1].
    `keys_seen` is set where every row holds the same sequence, and the host knows it.
    """

    cu_seqlens: Tensor | None
    starts: Tensor | None
    q_offset: int | Tensor
    longest: int
    keys_seen: int | None = None


@dataclass(frozen=True)
class Call:
    """Checked, non-empty arguments with their layout. q is [batch, heads, queries, dim].

    With `sequences`, the layout is that of the longest one's size class. With `regions` too, it is their body.
    A backend's forward pass gives the output and `lse`, the base-2 log of each query's normaliser: -inf for no key.
    Its backward pass gives dQ, dK and dV, and adds to `bias_gradients` and `captured_gradients`: zeros, or None.
    """

    given: Arguments
    layout: Layout
    sequences: Sequences | None = None
    decodes: bool = False
    bias_gradients: tuple[Tensor | None, ...] = ()
    regions: Regions | None = None
    # The layout is a capacity's, but holds for this number of keys alone.
    depends_on_keys: bool = False
    # The pairs that the device decides. The layout then holds the others.
    terms: Terms | None = None
    # In a backward pass: whether the normaliser has a gradient.
    has_grad_lse: bool = False
    # With a `page_table`, these hold k and v, and `given` has stand-ins.
    stored: Arguments | None = None
    captured_gradients: tuple[Tensor | None, ...] = ()

    @property
    def q(self) -> Tensor:
        return self.given.q

    @property
    def k(self) -> Tensor:
        return self.given.k

    @property
    def v(self) -> Tensor:
        return self.given.v

    @property
    def dims(self) -> tuple[int, int]:
        """The head size of q and k, and that of v."""
        return self.q.shape[3], self.v.shape[3]

    @property
    def widest_dim(self) -> int:
        return max(self.dims)

    @cached_property
    def scoring_options(self) -> list[str]:
        return [name for name in options_of(self.given) if name not in PLACING_OPTIONS]

    @property
    def learns_captured(self) -> bool:
        return any(gradient is not None for gradient in self.captured_gradients)

    @property
    def keys_seen(self) -> int:
        """The keys from this one on are never read. For sequences, the work lists narrow it further."""
        if self.sequences is None:
            return self.layout.keys_seen
        return self.k.shape[2] if self.sequences.keys_seen is None else self.sequences.keys_seen

    @property
    def q_offset(self) -> int | Tensor:
        return self.layout.q_offset if self.sequences is None else self.sequences.q_offset

    @property
    def has_static_pairs(self) -> bool:
        """Otherwise the first launch of the terms writes every result."""
        has_launches = self.terms is not None and self.terms.by_queries and self.terms.by_keys
        return not has_launches or (self.regions or self.layout).pattern != NOTHING

    @property
    def has_size_classes(self) -> bool:
        """Whether the device picks a plan for each sequence."""
        return self.sequences is not None and self.sequences.keys_seen is None
