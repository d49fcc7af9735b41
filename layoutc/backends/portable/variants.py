"""Translates a call into the compile-time constants and the records that all the fused kernels take."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from layoutc.backends.call import LOG2_E, Call, Sequences
from layoutc.backends.dtypes import FLOAT64_TENSOR_CORES, is_exact_float32
from layoutc.kernels.records import KEY_AXIS, NO_GRADIENT, ONE_TO_ONE, QUERY_AXIS, Bounds, Strided, Variant, constants
from layoutc.kernels.scores import scoring_type
from layoutc.runtime.target import Target
from layoutc.schedule.settings import Slicing

VECTOR_BYTES = 16
_SMALLEST_SCALE = torch.finfo(torch.float32).tiny
_UNUSED = (None,) * len(Strided._fields)


def variant_of(call: Call, slicing: Slicing, fields: dict[str, Any]) -> Variant:
    """From all its fields but the head sizes."""
    sizes = {"head_dim": call.q.shape[3], "slice_dim": slicing.slice_dim, "slices": slicing.slices}
    return constants(Variant, **fields, **sizes, for_values=constants_for_values(call, slicing, fields))


def constants_for_values(call: Call, slicing: Slicing, fields: dict[str, Any]) -> Variant:
    sizes = {"head_dim": call.v.shape[3], "slice_dim": slicing.value_slice_dim, "slices": slicing.slices}
    return constants(Variant, **fields | {"allowed": None}, **sizes)


def call_constants(call: Call, target: Target, tensors: Iterable[Strided], reads_bytes: bool = False) -> dict[str, Any]:
    """The fields of `Variant` that no choice of tiles changes. `tensors` are those that hold token vectors."""
    itemsize, given, bias, is_exact = call.q.element_size(), call.given, call.given.bias, is_exact_float32(call.q)
    # Triton cannot compile a float64 product that depends on a load of fewer than 32 bits.
    reads_narrow = reads_bytes or any(term.element_size() < 4 and _is_matrix(term) for term in bias)
    exact_precision = "float64" if target.capability in FLOAT64_TENSOR_CORES and not reads_narrow else "ieee"
    return {
        "alignment": alignment_of(tensors, itemsize),
        "precision": exact_precision if is_exact else "tf32",
        "renormalises": is_exact,
        "has_padding": given.key_padding_mask is not None,
        "has_sequences": call.sequences is not None,
        "has_regions": call.regions is not None,
        "scales_late": score_scale(call) >= _SMALLEST_SCALE and not bias and given.alibi_slopes is None,
        "has_softcap": given.softcap is not None,
        "has_alibi": given.alibi_slopes is not None,
        "has_dropout": given.dropout_p > 0,
        "bias_terms": len(bias),
        "bias_axes": tuple(map(_axes, bias)),
        "bias_gradient_axes": tuple(_gradient_axes(gradient, call) for gradient in call.bias_gradients),
    }


def term_constants(call: Call, target: Target, allowed: Any) -> dict[str, Any]:
    """Those in which a term's launch differs. Its predicate may read bytes."""
    return {
        "is_term": True,
        "allowed": allowed,
        "precision": call_constants(call, target, (), reads_bytes=True)["precision"],
        "has_sequences": True,
        "has_regions": call.given.starts is not None,
        "own_all_real": False,
    }


def alignment_of(tensors: Iterable[Strided], itemsize: int) -> int:
    vector = VECTOR_BYTES // itemsize
    return 1 if any(stride % vector for tensor in tensors for stride in tensor[1:4]) else vector


def score_scale(call: Call) -> float:
    """From a product, or from its tanh under a cap, to a score in base-2 units."""
    return (call.given.softcap or call.given.actual_scale) * LOG2_E


def scoring_record(call: Call, target: Target) -> tuple[Any, ...] | None:
    if not call.scoring_options:
        return None
    given, drops = call.given, call.given.dropout_p > 0
    numbers = {
        "before_cap": given.softcap and given.actual_scale / given.softcap,
        "drop_threshold": given.drop_threshold if drops else None,
        "keep_scale": given.keep_scale if drops else None,
    }
    slopes = None if given.alibi_slopes is None else target.make(_float32_if_vector, given.alibi_slopes)
    terms = [slopes, given.query_words, given.key_words]
    for term, gradient in itertools.zip_longest(given.bias, call.bias_gradients):
        terms += target.make(_float32_if_vector, term), gradient
    return target.derive(_scoring_record, tuple(numbers.items()), *terms)


def _scoring_record(numbers: tuple[tuple[str, Any], ...], *terms: Tensor | None) -> tuple[Any, ...]:
    kind = scoring_type((len(terms) - 3) // 2)
    values = itertools.chain(*(_UNUSED if term is None else term_record(term) for term in terms))
    return kind(**dict(numbers), **dict(zip(kind._fields[len(numbers) :], values, strict=True)))


def _float32_if_vector(term: Tensor) -> Tensor:
    """Asynchronous copies and float64 products take no narrower values, and shared memory holds no wider ones."""
    if term.dtype == torch.float32 or _is_matrix(term):
        return term
    return term[tuple(slice(None if stride else 1) for stride in term.stride())].float()


def term_record(term: Tensor) -> Strided:
    """An axis of one broadcasts."""
    return Strided(term, *(stride * (size > 1) for size, stride in zip(term.shape, term.stride(), strict=True)))


def tokens_of(tensor: Tensor) -> int:
    return tensor.shape[2]


def length_arguments(call: Call, target: Target) -> dict[str, Any]:
    """`keys` are those that may be read."""
    keys = call.keys_seen if call.sequences is None else target.derive(_keys_seen, call.sequences, call.k)
    return {"queries": target.derive(tokens_of, call.q), "keys": keys}


def _keys_seen(sequences: Sequences, k: Tensor) -> int:
    return k.shape[2] if sequences.keys_seen is None else sequences.keys_seen


def keys_seen_by_terms(call: Call, target: Target) -> int:
    """As far as the host can tell."""
    assert call.terms is not None
    if not call.terms.is_causal or isinstance(call.q_offset, Tensor):
        return target.derive(tokens_of, call.k)
    return target.derive(_keys_up_to_the_last_query, call.sequences or call.q_offset, call.q, call.k)


def _keys_up_to_the_last_query(offset: Sequences | int, q: Tensor, k: Tensor) -> int:
    return min(int(offset.q_offset if isinstance(offset, Sequences) else offset) + q.shape[2], k.shape[2])


def bounds_arguments(call: Call, target: Target) -> dict[str, Any]:
    assert call.sequences is not None
    offset = call.q_offset if isinstance(call.q_offset, Tensor) else target.derive(getattr, call.sequences, "q_offset")
    return term_bounds(call, target, offset) | length_arguments(call, target)


def term_bounds(call: Call, target: Target, q_offset: int | Tensor) -> dict[str, Any]:
    """With all the keys, whatever the layout reads."""
    cu_seqlens, is_on_device = call.given.cu_seqlens, isinstance(q_offset, Tensor)
    return {
        "bounds": Bounds(cu_seqlens, call.given.starts, q_offset if is_on_device else None),
        "cut_count": 0 if cu_seqlens is None else target.derive(Tensor.size, cu_seqlens, -1),
        "cut_halvings": 0 if cu_seqlens is None else target.derive(_halvings_to_search, cu_seqlens),
        "q_offset": 0 if is_on_device else q_offset,
        "queries": target.derive(tokens_of, call.q),
        "keys": target.derive(tokens_of, call.k),
    }


def _halvings_to_search(cu_seqlens: Tensor) -> int:
    return cu_seqlens.shape[-1].bit_length()


def count_matrices(call: Call) -> int:
    """The bias terms that have a value for each pair of a tile."""
    return sum(_is_matrix(term) for term in call.given.bias)


def _is_matrix(term: Tensor) -> bool:
    return _axes(term) == QUERY_AXIS.value | KEY_AXIS.value


def _axes(term: Tensor) -> int:
    strided = term_record(term)
    return QUERY_AXIS.value * (strided.token_stride != 0) | KEY_AXIS.value * (strided.dim_stride != 0)


def _gradient_axes(gradient: Tensor | None, call: Call) -> int:
    if gradient is None:
        return NO_GRADIENT.value
    return ONE_TO_ONE.value if gradient.shape == (*call.q.shape[:3], call.k.shape[2]) else _axes(gradient)
