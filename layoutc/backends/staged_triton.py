"""Launches the staged kernels. Each function fills `out`; `staged_torch` says with what."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import triton.language as tl
from torch import Tensor

from layoutc.backends.block_tiles import SOFTMAX_VALUES, product_tiles, softmax_rows
from layoutc.backends.launching import check_programs, is_exact_float32, on_device, strided_of
from layoutc.backends.packing import upload
from layoutc.backends.target import target_of
from layoutc.kernels import block_products, block_softmax
from layoutc.kernels.block_products import ProductVariant, TileTables
from layoutc.kernels.block_softmax import RowTables, SoftmaxVariant
from layoutc.kernels.records import Strided
from layoutc.layout.blocks import Blocks

# A tile's side, and the most of a dense operand's last axis that is taken at once. Such tiles fit every card.
_TILE_BYTES = 128


@dataclass(frozen=True)
class _Uploaded:
    """Tables on a device, and the compile-time constants that go with them."""

    tables: Any
    constants: dict[str, int]

    @property
    def nbytes(self) -> int:
        return sum(table.nbytes for table in self.tables if table is not None)


def sampled_product(blocks: Blocks, left: Tensor, right: Tensor, out: Tensor) -> None:
    uploaded = _tile_tables(blocks, False, left)
    tiles, dim_size = len(uploaded.tables.band_of), left.shape[3]
    arguments = {"left": strided_of(left), "right": strided_of(right), "tiles": tiles}
    arguments |= {"row_count": left.shape[2], "column_count": right.shape[2]}
    arguments |= {"heads_per_right": blocks.shape[0] // right.shape[1]}
    # With one slice there is nothing to overlap, and the shared memory is better spent on more programs.
    stages = 1 if dim_size <= _slice_dim(left) else 3
    _start(block_products.sampled_product, tiles, out, arguments | _product_arguments(uploaded, left, stages))


def sparse_product(blocks: Blocks, packed: Tensor, dense: Tensor, transposed: bool, out: Tensor) -> None:
    uploaded = _tile_tables(blocks, transposed, dense)
    bands, slices = len(uploaded.tables.bands), -(-dense.shape[3] // _slice_dim(dense))
    arguments = {"packed": strided_of(packed.mT if transposed else packed), "dense": strided_of(dense), "bands": bands}
    arguments |= {"row_count": out.shape[2], "column_count": dense.shape[2]}
    arguments |= {"heads_per_dense": blocks.shape[0] // dense.shape[1]}
    # Two of the stages go to looking the tiles up.
    _start(block_products.sparse_product, bands * slices, out, arguments | _product_arguments(uploaded, dense, 5))


def softmax(
    blocks: Blocks,
    x: Tensor,
    terms: Sequence[tuple[Tensor, bool]],
    scale: float,
    out: Tensor,
    lse: Tensor | None = None,
) -> None:
    arguments = {
        "x": strided_of(x),
        "terms": tuple(strided_of(term.expand(len(x), *blocks.shape)) for term, _ in terms),
        "lse": _per_query(lse),
        "key_count": blocks.shape[2],
        "scale": scale,
    }
    forbids = sum(forbids << nth for nth, (_, forbids) in enumerate(terms))
    _start_softmax(block_softmax.softmax_forward, blocks, forbids, out.dtype, out, arguments)


def softmax_backward(
    blocks: Blocks, y: Tensor, d_y: Tensor, scale: float, out: Tensor, d_lse: Tensor | None = None
) -> None:
    arguments = {"y": strided_of(y), "d_y": strided_of(d_y), "d_lse": _per_query(d_lse), "scale": scale}
    _start_softmax(block_softmax.softmax_backward, blocks, 0, y.dtype, out, arguments)


def _per_query(tensor: Tensor | None) -> Strided | None:
    return None if tensor is None else strided_of(tensor[..., None])


def _slice_dim(dense: Tensor) -> int:
    return min(max(1 << (dense.shape[3] - 1).bit_length(), 16), _TILE_BYTES // dense.element_size())


def _product_arguments(uploaded: _Uploaded, dense: Tensor, stages: int) -> dict[str, Any]:
    precision, total_dtype = ("ieee", tl.float64) if is_exact_float32(dense) else ("tf32", tl.float32)
    return {
        "tables": uploaded.tables,
        "dim_size": dense.shape[3],
        "V": _variant(
            ProductVariant,
            **uploaded.constants,
            slice_dim=_slice_dim(dense),
            precision=precision,
            total_dtype=total_dtype,
            stages=stages,
        ),
        "num_warps": 2 if uploaded.constants["height"] == 16 else 4,
    }


def _tile_tables(blocks: Blocks, transposed: bool, like: Tensor) -> _Uploaded:
    side = _TILE_BYTES // like.element_size()

    def build() -> _Uploaded:
        tiles = product_tiles(blocks, transposed, side)
        tables = TileTables(*(upload(getattr(tiles, name), like.device) for name in TileTables._fields))
        constants = {"block": blocks.size, "cell": tiles.cell, "height": tiles.height, "width": tiles.width}
        return _Uploaded(tables, constants)

    return blocks.derived(("tiles", transposed, side, like.device), build)


def _row_tables(blocks: Blocks, device: torch.device) -> _Uploaded:
    rows = softmax_rows(blocks)
    arrays = rows.rows, np.ascontiguousarray(blocks.places[:, 2]), blocks.mask_ids, blocks.masks
    tables = RowTables(*(None if array is None else upload(array, device) for array in arrays))
    height = min(SOFTMAX_VALUES // (rows.held * blocks.size), blocks.size)
    return _Uploaded(tables, {"block": blocks.size, "height": height, "held": rows.held, "streamed": rows.streamed})


def _start_softmax(
    kernel: Any, blocks: Blocks, forbids: int, dtype: torch.dtype, out: Tensor, arguments: dict[str, Any]
) -> None:
    uploaded = blocks.derived(("rows", out.device), lambda: _row_tables(blocks, out.device))
    rows, height, held = len(uploaded.tables.rows), uploaded.constants["height"], uploaded.constants["held"]
    sum_dtype = tl.float64 if dtype == torch.float32 else tl.float32
    arguments |= {
        "tables": uploaded.tables,
        "rows": rows,
        "query_count": blocks.shape[1],
        "V": _variant(SoftmaxVariant, **uploaded.constants, forbids=forbids, sum_dtype=sum_dtype),
        "num_warps": max(4 * held * height * blocks.size // SOFTMAX_VALUES, 1),
    }
    _start(kernel, rows * (blocks.size // height), out, arguments)


def _start(kernel: Any, programs_per_batch_row: int, out: Tensor, arguments: dict[str, Any]) -> None:
    programs = len(out) * programs_per_batch_row
    check_programs(programs)
    with on_device(out.device):
        target_of(out.device).launch(kernel, programs, arguments | {"out": strided_of(out)})


@functools.cache
def _variant(record: Any, **constants: object) -> Any:
    return record(**{name: tl.constexpr(value) for name, value in constants.items()})
