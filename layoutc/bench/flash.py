"""FlashAttention-4, which is no dependency: `pip install flash-attn-4`. The calls follow its 4.0.0b43."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib import import_module
from typing import Any

import numpy as np
import torch
from torch import Tensor

from layoutc.bench.contender import Attend, Contender, Unsupported
from layoutc.bench.flash_forms import Blocks, Window, best_form
from layoutc.bench.reference import Inputs
from layoutc.bench.results import FLASH_DETERMINISTIC, FLASH_PACKAGE, flash_version
from layoutc.compiler.table import TILE
from layoutc.layout.flex import formula_mask_mod, lookup_tables
from layoutc.layout.layout import Layout

_MODULE = "flash_attn.cute"
_HOPPER, _BLACKWELL = 9, (10, 11)
_HEAD_DIMS = range(8, 257, 8)


@dataclass(frozen=True)
class Problem:
    """What its two modes share."""

    layout: Layout
    form: Window | Blocks
    inputs: Inputs
    softcap: float | None

    @classmethod
    def of(cls, layout: Layout, inputs: Inputs, softcap: float | None) -> Problem:
        """Raises `Unsupported` with the reason if it cannot run forward and backward."""
        q, k, v, _ = inputs
        if flash_version() is None:
            raise Unsupported(f"{FLASH_PACKAGE} is not installed")
        generation = gpu_generation(q.device)
        if generation not in (_HOPPER, *_BLACKWELL):
            raise Unsupported("it is raced on GPUs of compute capability 9 to 11")
        if q.dtype not in (torch.bfloat16, torch.float16):
            raise Unsupported("it takes only bfloat16 and float16")
        if q.shape[3] not in _HEAD_DIMS or v.shape[3] not in _HEAD_DIMS:
            raise Unsupported("its head sizes are the multiples of 8 up to 256")
        if generation == _HOPPER and q.shape[1] != k.shape[1] and q.shape[3] != v.shape[3]:
            raise Unsupported("with grouped heads, its backward pass needs one head size for q and v")
        form = best_form(layout, q.shape[3], q.device)
        if generation != _HOPPER and isinstance(form, Blocks):
            raise Unsupported("it is given lists of blocks only on Hopper, whose tiles they fit")
        return cls(layout, form, inputs.with_tokens_first(), softcap)

    def contender(self, mode: str) -> Contender:
        options: dict[str, Any] = {"deterministic": mode == FLASH_DETERMINISTIC, "softcap": self.softcap or 0.0}
        if isinstance(self.form, Blocks):
            if options["deterministic"]:
                raise Unsupported("it has no deterministic backward pass for lists of blocks")
            return Contender(_unpacked(options | _block_options(self.form, self.layout, self.device)), self.inputs)
        window = self.form
        options |= {"causal": True} if window.is_causal else {"window_size": (window.before, window.after)}
        attend = _packed(options, window.bounds, self.inputs.q) if window.is_packed else _unpacked(options)
        return Contender(attend, self.inputs)

    @property
    def device(self) -> torch.device:
        return self.inputs.q.device


def gpu_generation(device: torch.device) -> int | None:
    return torch.cuda.get_device_capability(device)[0] if device.type == "cuda" else None


def _unpacked(options: dict[str, Any]) -> Attend:
    attention = import_module(_MODULE).flash_attn_func

    def attend(*qkv: Tensor) -> Tensor:
        out, _ = attention(*(tensor.transpose(1, 2) for tensor in qkv), **options)
        return out.transpose(1, 2)

    return attend


def _packed(options: dict[str, Any], bounds: Sequence[int], q: Tensor) -> Attend:
    """The rows of the batch are laid end to end."""
    attention = import_module(_MODULE).flash_attn_varlen_func
    batch, _, tokens, _ = q.shape
    lengths = np.tile(np.diff(bounds), batch)
    offsets, longest = torch.tensor([0, *lengths.cumsum()], dtype=torch.int32, device=q.device), int(lengths.max())
    documents = {"cu_seqlens_q": offsets, "cu_seqlens_k": offsets, "max_seqlen_q": longest, "max_seqlen_k": longest}

    def attend(*qkv: Tensor) -> Tensor:
        out, _ = attention(*(tensor.transpose(1, 2).flatten(0, 1) for tensor in qkv), **documents, **options)
        return out.unflatten(0, (batch, tokens)).transpose(1, 2)

    return attend


def _block_options(blocks: Blocks, layout: Layout, device: torch.device) -> dict[str, Any]:
    block_lists = import_module(f"{_MODULE}.block_sparsity").BlockSparseTensorsTorch

    def listed(kept: np.ndarray) -> list[Tensor]:
        # Ascending, since only the last block of a list is checked against the sequence's end.
        tables = kept.sum(-1), np.argsort(~kept, axis=-1, kind="stable")
        return [torch.tensor(np.ascontiguousarray(table[None], np.int32), device=device) for table in tables]

    def both_lists(partial: np.ndarray, whole: np.ndarray) -> Any:
        return block_lists(*listed(partial), *listed(whole), block_size=(blocks.size, blocks.size))

    options = {
        "block_sparse_tensors": both_lists(blocks.partial, blocks.whole),
        "block_sparse_tensors_bwd": both_lists(blocks.partial.mT, blocks.whole.mT),
    }
    if not blocks.partial.any():
        return options
    # In its compiler, `~` gives a value that no other operator takes.
    if formula := formula_mask_mod(layout.contents, negate=lambda holds: holds == 0):
        return options | {"mask_mod": _computed_mask(formula, layout.digest)}
    grid_of_head, *tables = lookup_tables(layout.contents, device)
    tables.insert(0, grid_of_head.expand(layout.heads).contiguous())
    return options | {"mask_mod": _looked_up_mask(), "aux_tensors": tables}


def _computed_mask(formula: Callable[..., Any], digest: str) -> Callable[..., Any]:
    def mask(row: Any, head: Any, query: Any, key: Any, lengths: Any, tables: Any) -> Any:
        return formula(row, head, query, key)

    # Its cache of kernels would otherwise tell two formulas apart by their addresses.
    vars(mask)["__cute_hash__"] = digest
    return mask


def _looked_up_mask() -> Callable[..., Any]:
    """The compiler traces it with vectors of one index each, but tables take and give scalars."""
    as_vector = import_module(f"{_MODULE}.utils").scalar_to_ssa

    def mask(row: Any, head: Any, query: Any, key: Any, lengths: Any, tables: Any) -> Any:
        grid_of_head, mask_of_tile, words = tables
        tile = mask_of_tile[grid_of_head[head[0]], query[0] // TILE, key[0] // TILE]
        word = words[tile, query[0] % TILE * 2 + key[0] % TILE // 32]
        return as_vector((word >> key[0] % 32) & 1, key.dtype) == 1

    return mask
