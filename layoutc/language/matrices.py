"""Turns arrays, tensors, SciPy matrices, graphs and their files into the data of a `matrix` node."""

from __future__ import annotations

import hashlib
import os
import sys
import zipfile
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from tokenize import TokenError
from typing import Any, BinaryIO

import numpy as np
from numpy.lib.format import open_memmap
from scipy import sparse

from layoutc import limits
from layoutc.errors import SpecError


@dataclass(frozen=True, eq=False)
class MatrixData:
    """Boolean CSR matrices, one per head, or a single one for all heads. Equal heads are the same object."""

    heads: tuple[sparse.csr_array, ...] = field(repr=False)
    shape: tuple[int, int]
    digest: str = field(repr=False)

    @property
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
        source = _adjacency(source, networkx)
    elif torch is not None and isinstance(source, torch.Tensor):
        return _from_tensor(source.detach().cpu(), torch)
    elif not sparse.issparse(source):
        try:
            source = np.asarray(source)
        except ValueError as error:
            raise SpecError(f"not a rectangular array ({error})", field="matrix") from None
    _check_axes(source.shape)
    if source.ndim == 2:
        return MatrixData.from_heads([source])
    if sparse.issparse(source):
        return _from_coordinates(source.coords, source.data, source.shape)
    return MatrixData.from_heads(source)


def matrix_from_file(path: Path) -> MatrixData:
    suffix, shown = path.suffix.lower(), repr(str(path)[:500])
    if suffix not in (".npy", ".npz"):
        raise SpecError(f"{shown} is neither .npy nor .npz", field="file", fix=_HOW_TO_SAVE)
    # Unlike Path.is_file, this also answers for names that no file can have.
    if not os.path.isfile(path):  # noqa: PTH113
        raise SpecError(f"there is no file {shown}", field="file", fix="In a spec, paths start from the spec's folder.")
    try:
        # Mapping a .npy file checks its size against its header before anything is allocated.
        return matrix_from_object(open_memmap(path, mode="r")) if suffix == ".npy" else _read_npz(path)
    except SpecError as error:
        raise SpecError(f"in {shown}, {error.problem}", field="file", fix=error.fix) from None
    except _UNREADABLE as error:
        raise SpecError(f"cannot read {shown} ({error})", field="file", fix=_HOW_TO_SAVE) from None


def write_npz(data: MatrixData, stream: BinaryIO) -> None:
    """Writes SciPy's .npz format: CSR for one head, 3-D COO for several."""
    if len(data.heads) == 1:
        sparse.save_npz(stream, data.heads[0])
        return
    coords = np.concatenate(
        [np.stack([np.full(head.nnz, index, np.int32), *head.tocoo().coords]) for index, head in enumerate(data.heads)],
        axis=1,
    )
    shape = (len(data.heads), *data.shape)
    values = np.ones(coords.shape[1], bool)
    np.savez_compressed(stream, format=b"coo", shape=shape, coords=coords, data=values, _is_array=True)


def _read_npz(path: Path) -> MatrixData:
    with zipfile.ZipFile(path) as archive:
        _check_size(sum(member.file_size for member in archive.infolist()))
    with np.load(path, allow_pickle=False) as arrays:
        # Only recent releases of SciPy read their 3-D format themselves.
        if "coords" in arrays and len(arrays["shape"]) == 3:
            return _from_coordinates(arrays["coords"], arrays["data"], arrays["shape"].tolist())
    source = sparse.load_npz(path)
    if hasattr(source, "check_format"):
        source.check_format(full_check=True)
    return matrix_from_object(source)


_HOW_TO_SAVE = "Write it with numpy.save (.npy) or scipy.sparse.save_npz (.npz)."
_UNREADABLE = (
    OSError,
    EOFError,
    ValueError,
    LookupError,
    TypeError,
    ArithmeticError,
    AttributeError,
    MemoryError,
    SyntaxError,
    RuntimeError,
    TokenError,
    zipfile.BadZipFile,
    zlib.error,
)


def _check_size(needed: int) -> None:
    try:
        limits.check_table_bytes(needed, "the matrix")
    except ValueError as error:
        raise SpecError(str(error), field="matrix") from None


def _adjacency(graph: Any, networkx: Any) -> sparse.csr_array:
    if len(graph) == 0:
        raise SpecError("the graph has no nodes", field="matrix")
    # Nodes 0..n-1 are token positions, in whatever order the edges happened to introduce them.
    positions = range(len(graph))
    tokens = list(positions) if set(graph) == set(positions) else list(graph)
    return networkx.to_scipy_sparse_array(graph, nodelist=tokens, weight=None, format="csr")


def _from_tensor(tensor: Any, torch: Any) -> MatrixData:
    if tensor.dtype == torch.bfloat16:
        tensor = tensor.float()
    if tensor.layout == torch.strided:
        return matrix_from_object(tensor.numpy())
    entries = tensor.to_sparse_coo().coalesce()
    if entries.dense_dim():
        return matrix_from_object(entries.to_dense().numpy())
    return _from_coordinates(entries.indices().numpy(), entries.values().numpy(), entries.shape)


def _from_coordinates(coords: Any, values: np.ndarray, shape: Sequence[int]) -> MatrixData:
    _check_axes(shape)
    # SciPy has no half precision.
    values = values.astype(np.float32) if values.dtype == np.float16 else values
    if len(shape) == 2:
        return MatrixData.from_heads([sparse.coo_array((values, tuple(coords)), shape=tuple(shape))])
    head, row, column = coords
    if head.size and not 0 <= head.min() <= head.max() < shape[0]:
        raise SpecError(f"an entry lies outside the {shape[0]} heads", field="matrix")
    _check_size(4 * shape[0] * shape[1])
    in_head = (head == index for index in range(shape[0]))
    return MatrixData.from_heads(
        sparse.coo_array((values[here], (row[here], column[here])), shape=tuple(shape[1:])) for here in in_head
    )


def _check_axes(shape: Sequence[int]) -> None:
    if len(shape) not in (2, 3):
        raise SpecError(f"expected shape [queries, keys] or [heads, queries, keys], got {list(shape)}", field="matrix")
    if len(shape) == 3 and not 0 < shape[0] <= limits.MAX_PATTERN_NODES:
        raise SpecError(f"expected 1 to {limits.MAX_PATTERN_NODES:,} heads, got {shape[0]:,}", field="matrix")


def _nonzero_entries(head: Any) -> sparse.csr_array:
    if head.dtype.kind not in "biuf":
        raise SpecError(f"expected booleans or real numbers, got dtype {head.dtype}", field="matrix")
    if not all(0 < length <= limits.MAX_TOKENS for length in head.shape):
        raise SpecError(f"each side must be 1 to {limits.MAX_TOKENS:,} long, got {list(head.shape)}", field="matrix")
    if sparse.issparse(head):
        head = sparse.csr_array(head, copy=True)
        head.sum_duplicates()
    values = head.data if sparse.issparse(head) else head
    if values.dtype.kind == "f" and values.size and not (values.min() > _ADDITIVE_MASK and values.max() < np.inf):
        raise SpecError(
            "it holds NaN, infinity or a large negative number, as an additive mask does; here non-zero means allowed",
            field="matrix",
            fix="Pass booleans, such as `mask == 0`.",
        )
    entries = sparse.csr_array(head != 0)
    entries.sort_indices()
    return entries


# Additive masks block a pair with -10,000 or less; read as "non-zero", they would mean the opposite.
_ADDITIVE_MASK = -9_000


def _digest(entries: sparse.csr_array) -> str:
    digest = hashlib.sha256(repr(tuple(map(int, entries.shape))).encode())
    digest.update(entries.indptr.astype("<i8").data)
    digest.update(entries.indices.astype("<i4", copy=False).data)
    return digest.hexdigest()
