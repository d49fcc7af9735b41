"""The rule of every op under `torch.func.vmap`: the mapped axis joins the batch, and the op runs once."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

_OFFSET = "q_offset_tensor"


def in_one_batch(op: Any, info: Any, axes: Sequence[Any], *arguments: Any) -> tuple[Any, int]:
    """A term that all batch rows share gets a gradient for each row. Autograd adds those up."""
    samples, names = info.batch_size, [argument.name for argument in op._schema.arguments]
    given = dict(zip(names, arguments, strict=True))
    mapped = {name: given[name].movedim(axis, 0) for name, axis in zip(names, axes, strict=True) if type(axis) is int}
    # A score function reads the batch row, and its tensors have no batch axis to join.
    # Nor have pages. An offset is one for all rows, or says where each row's keys end.
    is_by_row = given.get("page_table") is not None or (given.get(_OFFSET) is not None and given[_OFFSET].numel() > 1)
    if _OFFSET in mapped or is_by_row or "score_mod" in given:
        results = [op(*(given | {name: x[nth] for name, x in mapped.items()}).values()) for nth in range(samples)]
        return tree_map(_stack, *results), 0

    shared = {name: x[None] for name, x in given.items() if isinstance(x, Tensor) and name != _OFFSET}
    tensors = shared | mapped
    batch = tensors[names[0]].shape[1]
    for name, x in tensors.items():
        if name == "cu_seqlens" and x.ndim == 2:
            x = x[:, None]
        x = x.expand(samples, batch, *x.shape[2:]).flatten(0, 1)
        given[name] = x.contiguous() if name in ("cu_seqlens", "starts") else x
    return tree_map(lambda result: result.unflatten(0, (samples, batch)), op(*given.values())), 0


def _stack(*results: Tensor) -> Tensor:
    if any(result.shape != results[0].shape for result in results):
        raise NotImplementedError("layoutc cannot map backend='staged' over q_offset: each stores other blocks")
    return torch.stack(results)
