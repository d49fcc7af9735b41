"""Turns arrays, tensors, SciPy matrices, graphs and their files into the data of a `matrix` node."""

from __future__ import annotations

import hashlib
import sys
import zipfile
import zlib
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np
from scipy import sparse

from layoutc import limits
from layoutc.errors import SpecError


@dataclass(frozen=True, eq=False)
class MatrixData:
    """Boolean CSR matrices, one per head, or a single one for all heads. Equal heads are the same object."""

    heads: tuple[sparse.csr_array, ...] = field(repr=False)
    shape: tuple[int, int]
    digest: str = field(repr=False)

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
        source = _from_tensor(source.detach().cpu(), torch)
    elif not sparse.issparse(source):
        try:
            source = np.asarray(source)
        except ValueError as error:
            raise SpecError(f"not a rectangular array ({error})", field="matrix") from None
    if source.ndim not in (2, 3):
        raise SpecError(
            f"expected shape [queries, keys] or [heads, queries, keys], got {list(source.shape)}", field="matrix"
        )
    if source.ndim == 2:
        return MatrixData.from_heads([source])
    if sparse.issparse(source):
        return MatrixData.from_heads(_split_heads(source.coords, source.data, source.shape))
    return MatrixData.from_heads(source)


def matrix_from_file(path: Path) -> MatrixData:
    suffix = path.suffix.lower()
    if suffix not in (".npy", ".npz"):
        raise SpecError(f"{path} is neither .npy nor .npz", field="file", fix=_HOW_TO_SAVE)
    if not path.is_file():
        raise SpecError(f"there is no file {path}", field="file")
    try:
        # Mapping a .npy file checks its size against its header before anything is allocated.
        source = np.load(path, mmap_mode="r", allow_pickle=False) if suffix == ".npy" else sparse.load_npz(path)
        if hasattr(source, "check_format"):
            source.check_format(full_check=True)
    except _UNREADABLE as error:
        raise SpecError(f"cannot read {path} ({error})", field="file", fix=_HOW_TO_SAVE) from None
    return matrix_from_object(source)


_HOW_TO_SAVE = "Write it with numpy.save (.npy) or scipy.sparse.save_npz (.npz)."
_UNREADABLE = (
    OSError,
    EOFError,
    ValueError,
    KeyError,
    TypeError,
    AttributeError,
    SyntaxError,
    RuntimeError,
    TokenError,
    zipfile.BadZipFile,
    zlib.error,
)


def _adjacency(graph: Any, networkx: Any) -> sparse.csr_array:
    if len(graph) == 0:
        raise SpecError("the graph has no nodes", field="matrix")
    # Nodes 0..n-1 are token positions, in whatever order the edges happened to introduce them.
    positions = range(len(graph))
    tokens = list(positions) if set(graph) == set(positions) else list(graph)
    return networkx.to_scipy_sparse_array(graph, nodelist=tokens, weight=None, format="csr")


def _from_tensor(tensor: Any, torch: Any) -> Any:
    if tensor.dtype == torch.bfloat16:
        tensor = tensor.float()
    if tensor.layout == torch.strided:
        return tensor.numpy()
    entries = tensor.to_sparse_coo().coalesce()
    if entries.dense_dim() or entries.ndim != 2:
        return entries.to_dense().numpy()
    return sparse.coo_array((entries.values().double().numpy(), tuple(entries.indices().numpy())), shape=entries.shape)


def _split_heads(coords: tuple[np.ndarray, ...], values: np.ndarray, shape: tuple[int, ...]) -> Iterable[Any]:
    head, row, column = coords
    for index in range(shape[0]):
        here = head == index
        yield sparse.coo_array((values[here], (row[here], column[here])), shape=shape[1:])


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
            "it holds NaN, infinity or a large negative number, as an additive mask does, but here non-zero means allowed",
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
