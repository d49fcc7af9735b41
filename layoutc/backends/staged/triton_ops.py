"""Launches the staged kernels. Each function fills `out`; `torch_ops` says with what."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import triton.language as tl
from torch import Tensor

from layoutc.backends.dtypes import is_exact_float32
from layoutc.kernels.records import Strided, constants, strided_of
from layoutc.kernels.staged import products as block_products
from layoutc.kernels.staged import softmax as block_softmax
from layoutc.kernels.staged.products import ProductVariant, TileTables
from layoutc.kernels.staged.softmax import RowTables, SoftmaxVariant
from layoutc.layout.blocks import Blocks
from layoutc.runtime.launching import check_programs, on_device
from layoutc.runtime.tables import DeviceTables, tables_for
from layoutc.runtime.target import target_of
from layoutc.schedule.block_tiles import product_tiles, softmax_rows
from layoutc.schedule.staged_settings import FLOAT32_PRODUCT, SAMPLED, SOFTMAX, SPARSE, ProductSettings, SoftmaxSettings

_WARP = 32


@dataclass(frozen=True)
class _Uploaded:
    """Tables on a device, and the compile-time constants that go with them."""

    tables: Any
    constants: dict[str, int]


def sampled_product(
    blocks: Blocks, left: Tensor, right: Tensor, out: Tensor, settings: ProductSettings | None = None
) -> None:
    settings = settings or (FLOAT32_PRODUCT if left.dtype == torch.float32 else SAMPLED[blocks.size])
    arguments = _product_arguments(blocks, False, left, settings)
    tiles = len(arguments["tables"].band_of)
    arguments |= {"left": strided_of(left), "right": strided_of(right), "tiles": tiles}
    arguments |= {"row_count": left.shape[2], "column_count": right.shape[2]}
    arguments |= {"heads_per_right": blocks.shape[0] // right.shape[1]}
    _start(block_products.sampled_product, tiles, out, arguments)


def sparse_product(
    blocks: Blocks,
    packed: Tensor,
    dense: Tensor,
    transposed: bool,
    out: Tensor,
    settings: ProductSettings | None = None,
) -> None:
    settings = settings or (FLOAT32_PRODUCT if dense.dtype == torch.float32 else SPARSE[blocks.size])
    arguments = _product_arguments(blocks, transposed, dense, settings)
    bands, slices = len(arguments["tables"].bands), -(-dense.shape[3] // _slice_dim(dense, settings))
    arguments |= {"packed": strided_of(packed.mT if transposed else packed), "dense": strided_of(dense), "bands": bands}
    arguments |= {"row_count": out.shape[2], "column_count": dense.shape[2]}
    arguments |= {"heads_per_dense": blocks.shape[0] // dense.shape[1]}
    _start(block_products.sparse_product, bands * slices, out, arguments)


def softmax(
    blocks: Blocks,
    x: Tensor,
    terms: Sequence[tuple[Tensor, bool]],
    scale: float,
    out: Tensor,
    lse: Tensor | None = None,
    settings: SoftmaxSettings | None = None,
) -> None:
    forbids = sum(forbids << nth for nth, (_, forbids) in enumerate(terms))
    programs, arguments = _softmax_arguments(blocks, out, forbids, settings)
    arguments |= {"x": strided_of(x), "lse": _per_query(lse), "key_count": blocks.shape[2], "scale": scale}
    arguments |= {"terms": tuple(strided_of(term.expand(len(x), *blocks.shape)) for term, _ in terms)}
    _start(block_softmax.softmax_forward, programs, out, arguments)


def softmax_backward(
    blocks: Blocks,
    y: Tensor,
    d_y: Tensor,
    scale: float,
    out: Tensor,
    d_lse: Tensor | None = None,
    settings: SoftmaxSettings | None = None,
) -> None:
    programs, arguments = _softmax_arguments(blocks, y, 0, settings)
    arguments |= {"y": strided_of(y), "d_y": strided_of(d_y), "d_lse": _per_query(d_lse), "scale": scale}
    _start(block_softmax.softmax_backward, programs, out, arguments)


def _per_query(tensor: Tensor | None) -> Strided | None:
    return None if tensor is None else strided_of(tensor[..., None])


def _slice_dim(dense: Tensor, settings: ProductSettings) -> int:
    return min(max(1 << (dense.shape[3] - 1).bit_length(), 16), settings.slice_dim)


def _product_arguments(blocks: Blocks, transposed: bool, dense: Tensor, settings: ProductSettings) -> dict[str, Any]:
    def build(owner: DeviceTables) -> _Uploaded:
        tiles = product_tiles(blocks, transposed, settings.width, settings.groups)
        tables = TileTables(*(owner.upload(getattr(tiles, name)) for name in TileTables._fields))
        return _Uploaded(
            tables, {"block": blocks.size, "cell": tiles.cell, "height": tiles.height, "width": tiles.width}
        )

    uploaded = tables_for(blocks, ("tiles", transposed, settings.width, settings.groups), dense.device, build)
    precision, total_dtype = ("ieee", tl.float64) if is_exact_float32(dense) else ("tf32", tl.float32)
    slice_dim = _slice_dim(dense, settings)
    variant = constants(
        ProductVariant,
        **uploaded.constants,
        slice_dim=slice_dim,
        is_one_slice=dense.shape[3] <= slice_dim,
        precision=precision,
        total_dtype=total_dtype,
        stages=settings.stages,
    )
    warps = settings.thin_warps if uploaded.constants["height"] == 16 else settings.warps
    return {"tables": uploaded.tables, "dim_size": dense.shape[3], "V": variant, "num_warps": warps}


def _softmax_arguments(
    blocks: Blocks, weights: Tensor, forbids: int, settings: SoftmaxSettings | None
) -> tuple[int, dict[str, Any]]:
    """The programs for each batch row, and the arguments that both directions take."""
    chosen, size = settings or SOFTMAX[blocks.size], blocks.size

    def build(owner: DeviceTables) -> _Uploaded:
        rows = softmax_rows(blocks, chosen.values // size, chosen.reread_cost)
        arrays = rows.rows, np.ascontiguousarray(blocks.places[:, 2]), blocks.mask_ids, blocks.masks
        tables = RowTables(*(owner.upload(array) for array in arrays))
        height = min(chosen.values // (rows.held * size), size)
        return _Uploaded(tables, {"block": size, "height": height, "held": rows.held, "streamed": rows.streamed})

    uploaded = tables_for(blocks, ("rows", chosen), weights.device, build)
    rows, height, held = len(uploaded.tables.rows), uploaded.constants["height"], uploaded.constants["held"]
    sum_dtype = tl.float64 if weights.dtype == torch.float32 else tl.float32
    return rows * (size // height), {
        "tables": uploaded.tables,
        "rows": rows,
        "query_count": blocks.shape[1],
        "V": constants(SoftmaxVariant, **uploaded.constants, forbids=forbids, sum_dtype=sum_dtype),
        "num_warps": max(held * height * size // (_WARP * chosen.values_per_thread), 1),
    }


def _start(kernel: Any, programs_per_batch_row: int, out: Tensor, arguments: dict[str, Any]) -> None:
    programs = len(out) * programs_per_batch_row
    check_programs(programs)
    with on_device(out.device):
        target_of(out.device).launch(kernel, programs, arguments | {"out": strided_of(out)})
