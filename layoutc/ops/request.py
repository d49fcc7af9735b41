"""The arguments of the attention op, and how they become a backend's call."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from layoutc import limits, registry
from layoutc.backends.bounds import check_offset, longest_document, read_bounds
from layoutc.backends.call import Call, Dropout, Scoring, Sequences
from layoutc.estimator.once import warn_once
from layoutc.language.narrowing import in_layer
from layoutc.language.nodes import Pattern
from layoutc.language.unused import warn_of_unused_entries
from layoutc.layout.build import compile
from layoutc.layout.capacity import capacity_for, length_dependent_node, natural_layout
from layoutc.layout.layout import Layout
from layoutc.ops.inputs import checked_q_offset

# The decoding kernel reads the keys once for each query. With more queries, sharing them in tiles is quicker.
MOST_DECODING_QUERIES = 8


class Arguments(NamedTuple):
    """In the order of SCHEMA, with the tensors first. Each bias term has a field: a list would slow every call."""

    q: Tensor
    k: Tensor
    v: Tensor
    bias_0: Tensor | None = None
    bias_1: Tensor | None = None
    bias_2: Tensor | None = None
    bias_3: Tensor | None = None
    key_padding_mask: Tensor | None = None
    alibi_slopes: Tensor | None = None
    dropout_words: Tensor | None = None
    cu_seqlens: Tensor | None = None
    starts: Tensor | None = None
    q_offset_tensor: Tensor | None = None
    digest: str = ""
    layer: int | None = None
    q_offset: int | None = None
    max_seqlen: int | None = None
    scale: float | None = None
    softcap: float | None = None
    dropout_p: float = 0.0
    backend: str = "auto"

    @property
    def actual_scale(self) -> float:
        """The default is not filled in earlier, where a trace would fix it."""
        return self.q.shape[3] ** -0.5 if self.scale is None else self.scale

    @property
    def bias(self) -> tuple[Tensor, ...]:
        return tuple(term for term in (self.bias_0, self.bias_1, self.bias_2, self.bias_3) if term is not None)


SCHEMA = (
    "Tensor q, Tensor k, Tensor v, Tensor? bias_0, Tensor? bias_1, Tensor? bias_2, Tensor? bias_3, "
    "Tensor? key_padding_mask, Tensor? alibi_slopes, Tensor? dropout_words, Tensor? cu_seqlens, Tensor? starts, "
    "Tensor? q_offset_tensor, str digest, SymInt? layer, SymInt? q_offset, SymInt? max_seqlen, float? scale, "
    "float? softcap, float dropout_p, str backend"
)
TENSOR_COUNT = Arguments._fields.index("digest")


def bias_fields(terms: Sequence[Tensor]) -> dict[str, Any]:
    return {f"bias_{nth}": term for nth, term in enumerate(terms)}


def prepare(given: Arguments, bias_gradients: tuple[Tensor | None, ...] | None = None) -> tuple[Call | None, bool]:
    """The call, which is None if there are no pairs, and whether to decode. The backward pass gives gradients."""
    source = _source_of(given)
    q, k, heads = given.q, given.k, given.q.shape[1]
    if q.numel() == 0 or k.numel() == 0:
        if isinstance(source, Layout):
            exact_layout(given)
        return None, False

    sequences, decodes = _sequences(given, source), False
    if sequences is None:
        layout = exact_layout(given)
    else:
        assert isinstance(source, Pattern)
        decodes = bias_gradients is None and sequences.cu_seqlens is None and q.shape[2] <= MOST_DECODING_QUERIES
        if decodes:
            layout = compile(source, capacity_for(sequences.longest), heads)
        else:
            layout = natural_layout(source, sequences.longest, heads)
    scale, scoring = given.actual_scale, _scoring(given, bias_gradients or ())
    return Call(q, k, given.v, given.key_padding_mask, layout, scale, scoring, sequences, given.backend), decodes


def _source_of(given: Arguments) -> Pattern | Layout:
    source = registry.lookup(given.digest)
    assert isinstance(source, Pattern | Layout)
    if isinstance(source, Layout):
        return source
    _warn_of_unused_heads(weakref.ref(source), int(given.q.shape[1]), given.layer)
    return in_layer(source, given.layer)


@functools.lru_cache(maxsize=1024)
def _warn_of_unused_heads(reference: weakref.ref[Pattern], heads: int, layer: int | None) -> None:
    """`compile` would see each layer's pattern apart, and take a single head for its default."""
    warn_of_unused_entries([cast(Pattern, reference())], "heads", heads, layer)


def exact_layout(arguments: Arguments) -> Layout:
    source, q_offset = _source_of(arguments), _offset_on_host(arguments)
    (_, heads, queries, _), keys = arguments.q.shape, arguments.k.shape[2]
    if isinstance(source, Pattern):
        return compile(source, queries, heads, keys, q_offset)
    serves_any_heads = source.heads == 1 and source.contents.head_plans is None
    for name, compiled_for, given in (
        ("seq_len", source.seq_len, queries),
        ("kv_len", source.kv_len, keys),
        ("heads", source.heads, None if serves_any_heads else heads),
        ("q_offset", source.q_offset, q_offset),
        ("layer", source.layer, arguments.layer),
    ):
        if given is not None and given != compiled_for:
            raise ValueError(
                f"the layout was compiled for {name}={compiled_for}, but this call has {name}={given}. "
                "Compile it again, or pass the pattern instead."
            )
    return source


def warn_if_wasteful(layout: Layout, path: str, q: Tensor, k: Tensor, v: Tensor) -> None:
    batch, heads, _, head_dim = q.shape
    sizes = {"batch": batch, "heads": heads, "kv_heads": k.shape[1], "head_dim": head_dim}
    training = q.requires_grad or k.requires_grad or v.requires_grad
    warn_once(layout, path, **sizes, dtype=q.dtype, training=training, on_gpu=q.is_cuda)


def draw_dropout_words(q: Tensor, k: Tensor) -> Tensor:
    """The seed of `backends.call.Dropout`. Torch's generator draws it, so checkpoints and CUDA graphs handle it."""
    shape = (*q.shape[:2], q.shape[2] + k.shape[2])
    return torch.randint(-(1 << 31), 1 << 31, shape, dtype=torch.int32, device=q.device) | 1


def split_dropout_words(words: Tensor, queries: int) -> tuple[Tensor, Tensor]:
    return words[:, :, :queries, None], words[:, :, None, queries:]


def _offset_on_host(given: Arguments) -> int | None:
    return given.q_offset if given.q_offset_tensor is None else checked_q_offset(given.q_offset_tensor, given.q)


def _sequences(given: Arguments, source: Pattern | Layout) -> Sequences | None:
    """None for a call that is best served, or can only be served, by a layout of its exact lengths."""
    queries, keys = given.q.shape[2], given.k.shape[2]
    required_by = "cu_seqlens" if given.cu_seqlens is not None else "starts" if given.starts is not None else None
    offset: int | Tensor | None = given.q_offset_tensor
    if not isinstance(offset, Tensor) or offset.is_cpu:
        offset = _offset_on_host(given)
        offset = max(keys - queries, 0) if offset is None else offset
        is_decoding = queries <= MOST_DECODING_QUERIES and queries < keys and 0 <= offset <= keys - queries
        if not (required_by or is_decoding):
            return None
        check_offset(offset, queries, keys)
    elif queries > keys:
        if required_by:
            raise ValueError(f"with `starts`, every query must have its own key: got {queries} queries and {keys} keys")
        return None

    obstacle = obstacle_to_sequences(source)
    if obstacle is not None:
        if required_by:
            raise ValueError(f"{required_by} gives sequences their own lengths, but {obstacle}")
        return None
    longest = keys
    if given.cu_seqlens is not None:
        longest = longest_document(given.cu_seqlens, keys) if given.max_seqlen is None else min(given.max_seqlen, keys)
    limits.check_tokens(keys)
    sequences = Sequences(given.cu_seqlens, given.starts, offset, longest)
    if given.q.is_cpu:
        read_bounds(sequences, given.q, keys)
    return sequences


def obstacle_to_sequences(source: Pattern | Layout) -> str | None:
    if isinstance(source, Layout):
        return "a Layout is compiled for one length. Pass its pattern instead."
    node = _length_dependent_node(weakref.ref(source))
    return node and f"the pattern has {node}, which depends on the length"


@functools.lru_cache(maxsize=1024)
def _length_dependent_node(reference: weakref.ref[Pattern]) -> str | None:
    pattern = reference()
    assert pattern is not None
    return length_dependent_node(pattern)


def _scoring(given: Arguments, bias_gradients: tuple[Tensor | None, ...]) -> Scoring | None:
    bias, dropout = given.bias, None
    if (words := given.dropout_words) is not None:
        dropout = Dropout(given.dropout_p, *split_dropout_words(words, given.q.shape[2]))
    if not bias and dropout is None and given.softcap is None and given.alibi_slopes is None:
        return None
    return Scoring(given.softcap, given.alibi_slopes, bias, dropout, bias_gradients)
