"""Finds the layout that serves a call's arguments, and where its sequences lie."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from dataclasses import replace
from typing import cast

from torch import Tensor

from layoutc import limits, registry
from layoutc.backends.bounds import check_offset, longest_document, read_bounds, read_offset
from layoutc.backends.call import PLACING_OPTIONS, Arguments, Call, Sequences, options_of
from layoutc.backends.paging import with_stand_ins
from layoutc.backends.terms.inputs import check_inputs, sizes_of
from layoutc.compiler.cost import Kernels
from layoutc.compiler.lower import Extent
from layoutc.estimator.once import warn_once
from layoutc.language.drawing import drawn_on_device
from layoutc.language.inputs import NOTHING, static_part, uses_in
from layoutc.language.narrowing import in_layer
from layoutc.language.nodes import Pattern
from layoutc.language.unused import warn_of_unused_entries
from layoutc.layout.build import compile_for
from layoutc.layout.capacity import capacity_for, keys_seen_in, layout_for, length_dependent_node
from layoutc.layout.layout import Layout
from layoutc.layout.reads import bytes_of_all_tiles, bytes_of_draws
from layoutc.layout.regions import Regions, obstacle_to_any_length, tail_of
from layoutc.layout.terms import Terms, fits_one_term, terms_of
from layoutc.lru import LruCache
from layoutc.runtime.target import target_of
from layoutc.schedule import policy
from layoutc.schedule.decoding import band_of
from layoutc.schedule.fitting import rounded_up

_NEEDS_THE_LAST_KEY = (
    "with `starts`, a negative `at` needs the last query to stand beside the last key and to see it. "
    "Leave out q_offset, and pass only the keys that are filled."
)
_MOST_EXTENTS = 32
# For tables on the device that only save time. Beyond these, a call takes so long that what they save matters little.
_MOST_SPARE_BYTES = 1 << 28

_over_the_table_limit: set[tuple[str, int, int]] = set()


def prepare(given: Arguments, may_decode: bool, is_fused: bool) -> Call | None:
    """None if there are no pairs."""
    call = _prepare(with_stand_ins(given), may_decode, is_fused)
    return call if call is None or given.page_table is None else replace(call, stored=given)


def _prepare(given: Arguments, may_decode: bool, is_fused: bool) -> Call | None:
    if isinstance(source := _source_of(given), Pattern) and source.inputs:
        check_inputs(given, source)
    if has_no_pairs(given):
        return None
    if isinstance(source, Pattern):
        source = _with_draws_on_device(given, source, is_fused)
    sequences = _sequences(given, source)
    kernels = _fused_kernels(given) if is_fused else None
    if isinstance(source, Layout):
        return Call(given, exact_layout(given))
    as_one = is_fused and sequences is not None and source.has_terms and _fits_one_term(given, source)
    static, may_decode = NOTHING if as_one else static_part(source), may_decode and not source.has_terms
    call = sequences and _on_a_capacity(given, static, sequences, may_decode, kernels)
    call = call or Call(given, exact_layout(given, kernels, static))
    return replace(call, terms=_terms(call, source, as_one)) if source.has_terms else call


def _affords(given: Arguments, bytes_per_head: int) -> bool:
    return given.q.shape[:2].numel() * bytes_per_head <= min(_MOST_SPARE_BYTES, limits.max_table_bytes() // 16)


def _fits_one_term(given: Arguments, pattern: Pattern) -> bool:
    capacity, tiles = capacity_for(keys := given.k.shape[2]), bytes_of_all_tiles(rounded_up(keys))
    key = (Extent(capacity, capacity, 0), given.q.shape[1], _affords(given, tiles))
    return _known(pattern).get(key, lambda: fits_one_term(pattern, *key))


def _known(pattern: Pattern) -> LruCache:
    return vars(pattern).setdefault("_terms", LruCache(_MOST_EXTENTS))


def _with_draws_on_device(given: Arguments, pattern: Pattern, is_fused: bool) -> Pattern:
    """Sequences with their own lengths need them there. For a whole plain one, they save a layout for each length."""
    if (drawn := drawn_on_device(pattern)) is pattern or given.cu_seqlens is not None or given.starts is not None:
        return drawn
    *_, queries, keys = sizes_of(given)
    is_whole = queries == keys and given.q_offset_tensor is None and not given.q_offset
    is_small = _affords(given, bytes_of_draws(drawn, rounded_up(keys)))
    pays = is_fused and is_whole and keys != capacity_for(keys) and is_small
    return drawn if pays and obstacle_to_sequences(drawn) is None else pattern


def _is_plain(sequences: Sequences) -> bool:
    return sequences.cu_seqlens is None and sequences.starts is None and not isinstance(sequences.q_offset, Tensor)


def _terms(call: Call, pattern: Pattern, as_one: bool) -> Terms:
    sizes, q_offset = sizes_of(call.given), 0 if isinstance(call.q_offset, Tensor) else call.q_offset
    for use in uses_in(pattern):
        use.check_own_keys(q_offset, sizes)
    extent = Extent(sizes.queries, sizes.keys, q_offset)
    if _length_dependent_node(weakref.ref(pattern)) is None and q_offset + sizes.queries <= sizes.keys:
        extent = Extent(capacity := capacity_for(sizes.keys), capacity, 0)
    key = (extent, sizes.heads, call.given.cu_seqlens is not None, as_one)
    return _known(pattern).get(key, lambda: terms_of(pattern, *key))


def _fused_kernels(given: Arguments) -> Kernels:
    """What to plan for. The few calls that `dispatch` then hands to the other family run on these plans too."""
    q, k, is_hopper = given.q, given.k, given.backend == "hopper"
    if given.backend == "auto" and q.is_cuda and target_of(q.device).runs_gluon:
        is_served = all(name in policy.HOPPER_SCORING or name in PLACING_OPTIONS for name in options_of(given))
        is_served &= given.page_table is None
        dims = q.shape[3], given.v.shape[3]
        is_hopper = is_served and policy.prefers_hopper(dims, q.element_size(), max(q.shape[2], k.shape[2]))
    return Kernels("hopper" if is_hopper else "portable", q.shape[1] // k.shape[1])


def _on_a_capacity(
    given: Arguments, pattern: Pattern, sequences: Sequences, may_decode: bool, kernels: Kernels | None
) -> Call | None:
    """None for a plain call that needs a layout of its exact lengths, or is better served by one."""

    def layout_of(pattern: Pattern, length: int = sequences.longest) -> Layout:
        return layout_for(pattern, length, given.q.shape[1], kernels or Kernels())

    queries, keys, is_packed = given.q.shape[2], given.k.shape[2], sequences.cu_seqlens is not None
    is_on_device = isinstance(sequences.q_offset, Tensor)
    is_plain = _is_plain(sequences)
    if (tail := tail_of(pattern)) is not None and (is_on_device or sequences.q_offset + queries < keys):
        # The queries move through a cache of one size.
        if sequences.starts is not None:
            raise ValueError(_NEEDS_THE_LAST_KEY)
        call = _on_a_capacity(given, tail.counted_from_start(pattern, keys), sequences, may_decode, kernels)
        return call and replace(call, depends_on_keys=True)
    decodes = (
        tail is None
        and queries <= policy.MOST_DECODING_QUERIES
        and not is_packed
        and not (is_plain and queries == keys)
    )
    if is_plain and decodes and may_decode:
        rows = band_of(int(sequences.q_offset), keys)
        layout = compile_for(kernels or Kernels(), pattern, len(rows), given.q.shape[1], capacity_for(keys), rows.start)
        return Call(given, layout, sequences, decodes=True)
    if not is_plain or (decodes and kernels is None):
        if tail is None:
            return Call(given, layout_of(pattern), sequences, decodes and may_decode)
        if (call := _call_in_regions(given, tail.regions(pattern, layout_of), sequences)) is None:
            raise ValueError(_NEEDS_THE_LAST_KEY)
        return call
    size_class = (pattern.digest, capacity_for(keys), given.q.shape[1])
    if kernels is None or queries == capacity_for(keys) or size_class in _over_the_table_limit:
        return None
    try:
        if tail is None:
            return _fitted_call(given, functools.partial(layout_of, pattern), sequences)
        return _call_in_regions(given, tail.regions(pattern, layout_of), sequences._replace(keys_seen=keys))
    except limits.TableLimitError:
        _over_the_table_limit.add(size_class)
        return None


def _fitted_call(given: Arguments, layout_at: Callable[[int], Layout], sequences: Sequences) -> Call | None:
    """For a plain call. None if the capacity's tables cannot tell its last key."""
    queries, keys, q_offset = given.q.shape[2], given.k.shape[2], int(sequences.q_offset)
    layout = layout_at(keys)
    if (seen := keys_seen_in(layout, q_offset, queries, keys)) is None:
        return None
    if capacity_for(longest := max(seen, q_offset + queries)) < layout.kv_len:
        layout = layout_at(longest)
    return Call(given, layout, sequences._replace(longest=longest, keys_seen=seen))


def _call_in_regions(given: Arguments, regions: Regions, sequences: Sequences) -> Call | None:
    """None if a row's last keys may be unwritten."""
    is_safe = regions.sees_last_key or sequences.cu_seqlens is not None
    return Call(given, regions.body, sequences, regions=regions) if is_safe else None


def has_no_pairs(given: Arguments) -> bool:
    """A `Layout` must fit even an empty call."""
    is_empty = given.q.numel() == 0 or given.k.numel() == 0
    if is_empty and isinstance(_source_of(given), Layout):
        exact_layout(given)
    return is_empty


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


def exact_layout(arguments: Arguments, kernels: Kernels | None = None, pattern: Pattern | None = None) -> Layout:
    """Of `pattern`, or by default of the call's own."""
    source, q_offset = _source_of(arguments) if pattern is None else pattern, _offset_on_host(arguments)
    (_, heads, queries, _), keys = arguments.q.shape, arguments.k.shape[2]
    if isinstance(source, Pattern):
        return compile_for(kernels or Kernels(), source, queries, heads, keys, q_offset)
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


def warn_if_wasteful(layout: Layout, path: str, given: Arguments) -> None:
    q, k, v = given.q, given.k, given.v
    sizes, dims = {"batch": len(q), "heads": q.shape[1], "kv_heads": k.shape[1]}, (q.shape[3], v.shape[3])
    training = q.requires_grad or k.requires_grad or v.requires_grad
    lengths = None
    if (layout.seq_len, layout.kv_len) != (q.shape[2], k.shape[2]):
        lengths = (q.shape[2], k.shape[2], _offset_on_host(given))
    warn_once(layout, path, **sizes, dims=dims, dtype=q.dtype, training=training, on_gpu=q.is_cuda, lengths=lengths)


def _offset_on_host(given: Arguments) -> int | None:
    return given.q_offset if given.q_offset_tensor is None else read_offset(given.q_offset_tensor, given.q)


def _sequences(given: Arguments, source: Pattern | Layout) -> Sequences | None:
    """None for a call that can only be served by a layout of its exact lengths."""
    queries, keys = given.q.shape[2], given.k.shape[2]
    required_by = "cu_seqlens" if given.cu_seqlens is not None else "starts" if given.starts is not None else None
    offset: int | Tensor | None = given.q_offset_tensor
    if given.has_row_offsets:
        required_by = "a q_offset for each row" if given.page_table is None else "page_table"
    if not isinstance(offset, Tensor) or (offset.is_cpu and not given.has_row_offsets):
        offset = _offset_on_host(given)
        offset = max(keys - queries, 0) if offset is None else offset
        if not (required_by or 0 <= offset <= keys - queries):
            return None
        check_offset(offset, queries, keys)
    elif queries > keys:
        if required_by:
            raise ValueError(
                f"with {required_by}, every query must have its own key: got {queries} queries and {keys} keys"
            )
        return None

    obstacle = obstacle_to_sequences(source)
    if given.has_row_offsets and isinstance(source, Pattern) and (node := length_dependent_node(source)):
        obstacle = f"the pattern has {node}, which depends on the length"
    if obstacle is not None:
        if required_by:
            raise ValueError(f"{required_by} gives sequences their own lengths, but {obstacle}")
        return None
    longest = keys
    if given.cu_seqlens is not None:
        longest = longest_document(given.cu_seqlens, keys) if given.max_seqlen is None else min(given.max_seqlen, keys)
    limits.check_tokens(keys)
    sequences = Sequences(given.cu_seqlens, given.starts, offset, longest)
    if given.q.is_cpu and required_by:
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
    return obstacle_to_any_length(pattern)
