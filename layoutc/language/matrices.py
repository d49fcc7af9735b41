"""Turns arrays, tensors, SciPy matrices and graphs into the data of a `matrix` node."""

from __future__ import annotations

import hashlib
import math
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse

from layoutc import limits
from layoutc.errors import SpecError
from layoutc.language.flex_advice import advice_for_flex
from layoutc.language.graphs import adjacency

# An additive mask blocks a pair with -100 or less, which a bias may lift a little. Read as "non-zero", it would mean
# the opposite. Signed weights differ from it in being small, or in having positive values of a like size.
_BLOCKING_VALUE = -50
_MOST_IMBALANCE = 4


@dataclass(frozen=True, eq=False)
class MatrixData:
    """Boolean CSR matrices, one per head, or a single one for all heads. Equal heads are the same object."""

    heads: tuple[sparse.csr_array, ...] = field(repr=False)
    shape: tuple[int, int]
    digest: str = field(repr=False)

    @cached_property
    def nbytes(self) -> int:
        distinct = {id(head): head for head in self.heads}.values()
        return sum(head.data.nbytes + head.indices.nbytes + head.indptr.nbytes for head in distinct)

    @classmethod
    def from_heads(cls, heads: Iterable[Any]) -> MatrixData:
        """Takes 2-D arrays or SciPy matrices, and copies them so that later edits do not reach the pattern."""
        distinct: dict[str, sparse.csr_array] = {}
        digests = []
        for head in heads:
            entries = _nonzero_entries(head)
            digests.append(_digest(entries))
            distinct.setdefault(digests[-1], entries)
        shapes = {entries.shape for entries in distinct.values()}
        if len(shapes) != 1:
            raise SpecError(f"expected one or more heads of one shape, got shapes {sorted(shapes)}", field="matrix")
        digest = hashlib.sha256(" ".join(digests).encode()).hexdigest()
        return cls(tuple(distinct[name] for name in digests), shapes.pop(), digest)


def matrix_from_object(source: Any) -> MatrixData:
    # Whoever passes a tensor or a graph has imported its library, so there is no need to import either here.
    torch, networkx = sys.modules.get("torch"), sys.modules.get("networkx")
    if networkx is not None and isinstance(source, networkx.Graph):
        source = adjacency(source, networkx)
    elif torch is not None and isinstance(source, torch.Tensor):
        return _from_tensor(source.detach().cpu(), torch)
    elif advice := advice_for_flex(source):
        raise SpecError("expected an array, got BlockMask", field="matrix", fix=advice)
    elif not sparse.issparse(source):
        source = _as_array(source)
    shape = _matrix_shape(source.shape)
    if source.ndim == 2:
        return MatrixData.from_heads([source])
    if sparse.issparse(source):
        return matrix_from_coordinates(source.coords, source.data, source.shape)
    return MatrixData.from_heads(source.reshape(shape))


def _as_array(source: Any) -> np.ndarray:
    try:
        array = np.asarray(source)
    except ValueError as error:
        raise SpecError(f"not a rectangular array ({error})", field="matrix") from None
    if array.ndim == 0 and array.dtype == object:
        raise SpecError(f"expected an array, a tensor or a graph, got {type(source).__name__}", field="matrix")
    return array


def check_sides(shape: Sequence[int]) -> None:
    if not all(0 < length <= limits.MAX_TOKENS for length in shape):
        raise SpecError(f"each side must be 1 to {limits.MAX_TOKENS:,} long, got {list(shape)}", field="matrix")


def check_size(needed: int) -> None:
    try:
        limits.check_table_bytes(needed, "the matrix")
    except ValueError as error:
        raise SpecError(str(error), field="matrix") from None


def _from_tensor(tensor: Any, torch: Any) -> MatrixData:
    # NumPy has neither bfloat16 nor the 8-bit floats.
    if tensor.is_floating_point() and tensor.dtype not in (torch.float16, torch.float32, torch.float64):
        tensor = tensor.float()
    if tensor.layout == torch.strided:
        return matrix_from_object(tensor.numpy())
    entries = tensor.to_sparse_coo().coalesce()
    if entries.dense_dim():
        return matrix_from_object(entries.to_dense().numpy())
    return matrix_from_coordinates(entries.indices().numpy(), entries.values().numpy(), entries.shape)


def matrix_from_coordinates(coords: Any, values: np.ndarray, shape: Sequence[int]) -> MatrixData:
    leading, shape = max(len(shape) - 3, 0), _matrix_shape(shape)
    if np.any(coords[:leading]):
        raise SpecError("an entry lies outside the leading axes of 1", field="matrix")
    coords = coords[leading:]
    # SciPy has no half precision.
    values = values.astype(np.float32) if values.dtype == np.float16 else values
    if len(shape) == 2:
        return MatrixData.from_heads([sparse.coo_array((values, tuple(coords)), shape=tuple(shape))])
    head, row, column = coords
    if head.size and not 0 <= head.min() <= head.max() < shape[0]:
        raise SpecError(f"an entry lies outside the {shape[0]} heads", field="matrix")
    check_size(4 * shape[0] * shape[1])
    in_head = (head == index for index in range(shape[0]))
    return MatrixData.from_heads(
        sparse.coo_array((values[here], (row[here], column[here])), shape=tuple(shape[1:])) for here in in_head
    )


def _matrix_shape(shape: Sequence[int]) -> Sequence[int]:
    """The last two or three axes. Any before them must be 1."""
    if len(shape) < 2 or any(length != 1 for length in shape[:-3]):
        raise SpecError(
            f"expected shape [queries, keys] or [heads, queries, keys], after any axes of 1; got {list(shape)}",
            field="matrix",
            fix="A batch shares one pattern, so take one sequence's mask, as in `mask[0]`." if shape[3:] else None,
        )
    shape = shape[-3:]
    if len(shape) == 3 and not 0 < shape[0] <= limits.MAX_PATTERN_NODES:
        raise SpecError(f"expected 1 to {limits.MAX_PATTERN_NODES:,} heads, got {shape[0]:,}", field="matrix")
    return shape


def _nonzero_entries(head: Any) -> sparse.csr_array:
    if head.dtype.kind not in "biuf":
        raise SpecError(f"expected booleans or real numbers, got dtype {head.dtype}", field="matrix")
    check_sides(head.shape)
    if sparse.issparse(head):
        head = sparse.csr_array(head, copy=True)
        head.sum_duplicates()
    _refuse_additive(head.data if sparse.issparse(head) else head)
    entries = sparse.csr_array(head != 0)
    entries.sort_indices()
    return entries


def _refuse_additive(values: np.ndarray) -> None:
    if values.dtype.kind in "bu" or not values.size:
        return
    least, greatest = float(values.min()), float(values.max())
    if not (math.isfinite(least) and math.isfinite(greatest)):
        found = "NaN or infinity"
    elif least <= _BLOCKING_VALUE and -least > _MOST_IMBALANCE * greatest:
        found = f"{least:g} and no positive value of a like size"
    else:
        return
    raise SpecError(
        f"it holds {found}, as an additive mask does; here non-zero means allowed",
        field="matrix",
        fix="Pass booleans: `mask == 0` for an additive mask, `mask > threshold` if it also holds a bias, "
        "or `weights != 0` for weights.",
    )


def _digest(entries: sparse.csr_array) -> str:
    digest = hashlib.sha256(repr(tuple(map(int, entries.shape))).encode())
    digest.update(entries.indptr.astype("<i8").data)
    digest.update(entries.indices.astype("<i4", copy=False).data)
    return digest.hexdigest()
