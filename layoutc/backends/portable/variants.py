"""Translates a call into the compile-time constants and the records that all the fused kernels take."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from layoutc.backends.call import LOG2_E, Call, Sequences
from layoutc.backends.dtypes import FLOAT64_TENSOR_CORES, is_exact_float32
from layoutc.backends.paging import page_size_of
from layoutc.backends.scoring import document_starts, scoring_of
from layoutc.codegen.scores import Generated, generate, operands_of
from layoutc.compiler.table import TILE
from layoutc.expression.scoring import Scoring
from layoutc.kernels.paging import Paging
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
        "page_size": page_size_of(call.stored or given),
        "scales_late": bool(_scoring_of(call)) or (given.actual_scale * LOG2_E >= _SMALLEST_SCALE and not bias),
        "has_dropout": given.dropout_p > 0,
        "bias_terms": len(bias),
        "bias_axes": tuple(map(_axes, bias)),
        "bias_gradient_axes": tuple(_gradient_axes(gradient, call) for gradient in call.bias_gradients),
    }


def stored_arguments(call: Call) -> tuple[dict[str, Tensor], Paging | None]:
    """k and v as they lie in memory, and how to find a key there."""
    stored = call.stored or call.given
    table, tensors = stored.page_table, {"k": stored.k, "v": stored.v}
    return tensors, None if table is None else Paging(
        table, table.stride(0), table.stride(1), len(stored.k), stored.slot_heads
    )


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


def _scoring_of(call: Call, is_term: bool = False) -> Scoring | None:
    given = call.given
    # A term counts along the call's own axes, and not from the start of each sequence.
    origins = "by token" if given.cu_seqlens is not None else None if given.starts is None else "by row"
    return scoring_of(
        call,
        origins=origins if is_term else None,
        scale=given.actual_scale,
        unit=LOG2_E,
        adds_bias=given.bias_0 is not None,
    )


def scoring_arguments(call: Call, target: Target, is_term: bool = False) -> tuple[dict[str, Any], dict[str, Any]]:
    """The kernels' `score_scale` and `scoring`, and the fields of `Variant` that hold generated functions."""
    given, drops, factor = call.given, call.given.dropout_p > 0, call.given.actual_scale * LOG2_E
    if not call.scoring_options:
        return {"score_scale": factor, "scoring": None}, {}
    terms = [given.query_words, given.key_words]
    for term, gradient in itertools.zip_longest(given.bias, call.bias_gradients):
        terms += target.make(_float32_if_vector, term), gradient
    generated, read = Generated({}, (), ()), list[Tensor | None]()
    if scoring := _scoring_of(call, is_term):
        tensors = _tensors_of(call, scoring, target)
        totals = [*call.captured_gradients, *[None] * (len(tensors) - len(call.captured_gradients))]
        generated = generate(scoring, tuple(x is not None for x in totals))
        factor, read = scoring.factor, list(itertools.chain(*zip(tensors, totals, strict=True)))
    numbers = (
        call.layout.q_offset if scoring else None,
        *((given.drop_threshold, given.keep_scale) if drops else (None, None)),
    )
    kind = scoring_type(len(given.bias), generated.fields)
    record = target.derive(_scoring_record, kind, numbers, generated.numbers, len(terms), *terms, *read)
    return {"score_scale": factor, "scoring": record}, generated.functions


def _scoring_record(kind: Any, first: tuple[Any, ...], last: tuple[Any, ...], terms: int, *tensors: Any) -> Any:
    """After the terms, each tensor of the generated functions is followed by its gradient."""
    records = (_UNUSED if term is None else term_record(term) for term in tensors[:terms])
    operands = map(operands_of, tensors[terms::2], tensors[terms + 1 :: 2])
    return kind(*first, *itertools.chain(*records, *operands), *last)


def _tensors_of(call: Call, scoring: Scoring, target: Target) -> list[Tensor]:
    given, tensors = call.given, list(call.given.captured)
    if given.alibi_slopes is not None:
        tensors.append(target.make(Tensor.float, given.alibi_slopes))
    if scoring.origins is not None:
        by_row = given.starts
        tensors.append(target.make(_origins_by_token, given.cu_seqlens, call.k) if by_row is None else by_row)
    return tensors


def _origins_by_token(cu_seqlens: Tensor, k: Tensor) -> Tensor:
    """In whole tiles, so that Triton assumes nothing of its size that another length of a replay would break."""
    tokens = torch.arange(-(-k.shape[2] // TILE) * TILE, dtype=cu_seqlens.dtype, device=k.device)
    return document_starts(cu_seqlens, tokens)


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
    tensor = q_offset if is_on_device else None
    return {
        "bounds": Bounds(cu_seqlens, call.given.starts, *(None, tensor) if call.given.has_row_offsets else (tensor,)),
        "cut_count": 0 if cu_seqlens is None else target.derive(Tensor.size, cu_seqlens, -1),
        "cut_halvings": 0 if cu_seqlens is None else target.derive(_halvings_to_search, cu_seqlens),
        "q_offset": 0 if is_on_device else q_offset,
        "queries": target.derive(tokens_of, call.q),
        "keys": target.derive(tokens_of, call.k),
    }


def _halvings_to_search(cu_seqlens: Tensor) -> int:
    return cu_seqlens.shape[-1].bit_length()


def count_operands(call: Call) -> int:
    """Those of the generated functions that give no gradient, in the launch that has most."""
    if (scoring := _scoring_of(call, is_term=call.terms is not None)) is None:
        return 0
    return len(generate(scoring, (False,) * len(scoring.tensors)).fields)


def matrix_terms(call: Call) -> dict[int, Tensor]:
    """The bias terms that have a value for each pair of a tile, by their numbers."""
    return {nth: term for nth, term in enumerate(call.given.bias) if _is_matrix(term)}


def _is_matrix(term: Tensor) -> bool:
    return _axes(term) == QUERY_AXIS.value | KEY_AXIS.value


def _axes(term: Tensor) -> int:
    strided = term_record(term)
    return QUERY_AXIS.value * (strided.token_stride != 0) | KEY_AXIS.value * (strided.dim_stride != 0)


def _gradient_axes(gradient: Tensor | None, call: Call) -> int:
    if gradient is None:
        return NO_GRADIENT.value
    return ONE_TO_ONE.value if gradient.shape == (*call.q.shape[:3], call.k.shape[2]) else _axes(gradient)
