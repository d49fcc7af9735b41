"""Which calls on sequences share a recording, although their lengths differ."""

from __future__ import annotations

from collections.abc import Hashable

import torch
from torch import Tensor

from layoutc.backends.call import TENSOR_COUNT, Arguments, Call, Sequences, split
from layoutc.backends.terms.inputs import named_inputs
from layoutc.language import nodes
from layoutc.layout.capacity import all_see_themselves, capacity_for
from layoutc.runtime import replay
from layoutc.schedule.decoding import rows_in_a_band
from layoutc.schedule.fitting import rounded_up
from layoutc.schedule.policy import MOST_DECODING_QUERIES

_OFFSET, _LONGEST = (Arguments._fields.index(name) - TENSOR_COUNT for name in ("q_offset", "max_seqlen"))
assert _LONGEST == _OFFSET + 1
_PLAIN_NUMBERS = {int, type(None)}
# A backward pass's tensors begin with the normaliser and the output.
_SAVED_RESULTS = 2


def find(key: replay.Key | None, signature: replay.Signature, wanted_bias: int | None = None) -> replay.Run | None:
    """For arguments that have the exact `key`, checked or not. `wanted_bias` is None for a forward pass."""
    if key is None or not replay.has_loose_replays():
        return None
    if not _PLAIN_NUMBERS.issuperset(signature[0][TENSOR_COUNT + _OFFSET : TENSOR_COUNT + _LONGEST + 1]):
        return None
    try:
        loose_key, offset, longest, keys = _describe(signature, key, wanted_bias)
        found = replay.find_loose(loose_key, key)
    except (TypeError, ValueError, IndexError):  # The checks will say what is wrong.
        return None
    if found is None:
        return None
    recorded, knows_last_key = found
    lengths = Sequences(None, None, offset, longest, keys if knows_last_key else None)
    return lambda tensors: recorded.run([*tensors, lengths])


def loose_of(call: Call, key: replay.Key, wanted_bias: int | None, has_read_bounds: bool) -> replay.Loose:
    """`find` gets the recording too, if the shapes alone tell what `prepare` makes of the call's lengths."""
    sequences = call.sequences
    assert sequences is not None
    loose_key, _, _, keys = _describe(split(call.given)[0], key, wanted_bias)
    knows_last_key, sees_last_key = sequences.keys_seen is not None, call.keys_seen == keys
    # The key has no offset that was read from a tensor.
    ends_at_last_key = not isinstance(sequences.q_offset, Tensor) and sequences.q_offset + call.q.shape[2] == keys
    follows_from_shapes = not (has_read_bounds or call.depends_on_keys or call.terms) and (
        not knows_last_key or (ends_at_last_key and (call.regions is not None or all_see_themselves(call.layout)))
    )
    variant = (knows_last_key, sees_last_key, ends_at_last_key, call.terms and _of_terms(call))
    return replay.Loose(loose_key, variant, sequences, knows_last_key if follows_from_shapes else None)


def _of_terms(call: Call) -> Hashable:
    """What else their launches depend on. An input's other sizes may equal a length by chance, and change with it."""
    assert call.terms is not None
    inputs, sizes = named_inputs(call.given), []
    for use in call.terms.uses:
        *leading, last = (given := inputs[use.node.name]).shape
        strides = tuple(map(replay.stride_form, given.stride()))
        sizes.append((*leading[:2], last if isinstance(use.node, nodes.Selection) else None, strides))
    cuts = 0 if call.given.cu_seqlens is None else call.given.cu_seqlens.shape[-1]
    rooms = map(rounded_up, (call.q.shape[2], call.k.shape[2], cuts))
    return torch.are_deterministic_algorithms_enabled(), *rooms, *sizes


def _describe(signature: replay.Signature, key: replay.Key, wanted_bias: int | None) -> tuple[Hashable, int, int, int]:
    """The loose key; and the first query's position, the longest sequence and the keys, as the shapes have them."""
    (types, numbers), first = signature, 0 if wanted_bias is None else _SAVED_RESULTS
    q, k, v = replay.shapes_in(key)[first : first + 3]
    (batch, heads, queries, head_dim), (_, kv_heads, keys, _) = q, k
    offset = keys - queries if numbers[_OFFSET] is None else numbers[_OFFSET]
    longest = keys if numbers[_LONGEST] is None else min(numbers[_LONGEST], keys)
    # All that the checks and `prepare` ask of the lengths.
    ahead, capacity = offset + queries - keys, capacity_for(keys)
    relations = (
        offset < 0,
        ahead < 0,
        ahead > 0,
        longest > 0 and (capacity if longest == keys else capacity_for(longest)),
        queries == capacity,
        queries <= MOST_DECODING_QUERIES and offset // rows_in_a_band(capacity),
    )
    sizes = (heads, kv_heads, head_dim, v[3])
    others = (types, numbers[:_OFFSET], numbers[_LONGEST + 1 :], wanted_bias, sizes, relations)
    return replay.loose_key_of(others, key, (batch, queries, keys)), offset, longest, keys
