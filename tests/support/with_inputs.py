"""Runs a pattern with inputs, and holds it to dense attention under the oracle's mask."""

import itertools

import numpy as np
import torch

import oracle
import reference
from random_specs import to_pattern


def tensors_of(inputs, device):
    return {name: torch.as_tensor(array, device=device) for name, array in inputs.items()}


def mask_of(spec, inputs, q, k, q_offset=None, layer=None):
    """[batch, heads, queries, keys]."""
    (batch, heads, queries, _), keys = q.shape, k.shape[2]
    given = {"heads": heads, "q_offset": q_offset, "layer": layer, "inputs": inputs}
    return np.stack([oracle.allowed(spec, queries, keys, batch_row=row, **given) for row in range(batch)])


def check(target, spec, inputs, q, k, v, mask=None, **options):
    if mask is None:
        offset = options.get("q_offset")
        mask = mask_of(spec, inputs, q, k, None if offset is None else int(offset), options.get("layer"))
    options |= {"inputs": tensors_of(inputs, q.device), "backend": target.backend}
    return reference.check_attention(q, k, v, to_pattern(spec), mask, **options)


def mask_of_sequences(spec, inputs, q, k, extents, q_offset=0, layer=None):
    """`extents` are each sequence's row, first key and end. Static nodes count from there, and inputs do not."""
    (batch, heads, queries, _), keys = q.shape, k.shape[2]
    mask = np.zeros((batch, heads, queries, keys), bool)
    for row, begin, end in extents:
        first, last = max(begin - q_offset, 0), min(end - q_offset, queries)
        if first < last:
            given = {"heads": heads, "layer": layer, "inputs": inputs, "batch_row": row, "origin": (first, begin)}
            position = first + q_offset - begin
            mask[row, :, first:last, begin:end] = oracle.allowed(
                spec, last - first, end - begin, q_offset=position, **given
            )
    return mask


def documents(bounds):
    return [(0, *ends) for ends in itertools.pairwise(bounds)]
