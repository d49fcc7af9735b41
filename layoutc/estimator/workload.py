"""The tensors of one attention call, and the four ways to run it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Set
from dataclasses import dataclass
from typing import Any

from layoutc import limits
from layoutc.compiler.cost import Kernels
from layoutc.layout.request import Request, checked_group, whole_number
from layoutc.schedule import policy

PATHS = ("fused", "staged", "dense_fused", "dense_naive")
ITEMSIZES = {"float16": 2, "bfloat16": 2, "float32": 4, "float64": 8}
DTYPES = ("bfloat16", "float16", "float32")
_SHORT_NAMES = {
    "bf16": "bfloat16",
    **dict.fromkeys(("fp16", "f16", "half"), "float16"),
    **dict.fromkeys(("fp32", "f32", "float"), "float32"),
}


@dataclass(frozen=True)
class Workload:
    """What one device computes."""

    batch: int
    heads: int
    kv_heads: int
    seq_len: int
    kv_len: int
    head_dim: int
    value_dim: int
    dtype: str
    training: bool
    # The lengths of those that are packed into the one batch row.
    documents: tuple[int, ...] | None = None

    @classmethod
    def checked(
        cls,
        request: Request,
        batch: Any,
        heads: int,
        kv_heads: Any,
        head_dim: Any,
        value_dim: Any,
        dtype: Any,
        training: Any,
    ) -> Workload:
        kv_heads = heads // checked_group(heads, kv_heads)
        dims = (
            _checked_dim(head_dim, "head_dim"),
            _checked_dim(head_dim if value_dim is None else value_dim, "value_dim"),
        )
        if dtype_name(dtype) not in DTYPES:
            raise ValueError(f"dtype must be float16, bfloat16 or float32, by name or as torch's, got {dtype!r}")
        if not isinstance(training, bool):
            raise TypeError(f"training must be a bool, got {type(training).__name__}")
        batch = whole_number(batch, "batch", 1)
        return cls(batch, heads, kv_heads, request.seq_len, request.kv_len, *dims, dtype_name(dtype), training)

    @property
    def kernels(self) -> Kernels:
        """Those that `backend="auto"` takes on an H100."""
        is_preferred = policy.prefers_hopper(self.dims, self.itemsize, max(self.seq_len, self.kv_len))
        return Kernels("hopper" if is_preferred else "portable", self.heads // self.kv_heads)

    @property
    def itemsize(self) -> int:
        return ITEMSIZES[self.dtype]

    @property
    def query_rows(self) -> int:
        return self.batch * self.heads * self.seq_len

    @property
    def q_bytes(self) -> int:
        return self.query_rows * self.head_dim * self.itemsize

    @property
    def k_bytes(self) -> int:
        return self.batch * self.kv_heads * self.kv_len * self.head_dim * self.itemsize

    @property
    def out_bytes(self) -> int:
        return self.query_rows * self.value_dim * self.itemsize

    @property
    def v_bytes(self) -> int:
        return self.batch * self.kv_heads * self.kv_len * self.value_dim * self.itemsize

    @property
    def kv_bytes(self) -> int:
        return self.k_bytes + self.v_bytes

    @property
    def dims(self) -> tuple[int, int]:
        return self.head_dim, self.value_dim

    @property
    def mean_dim(self) -> float:
        """About half of the products, and of the rows that ranks exchange, have each head size."""
        return (self.head_dim + self.value_dim) / 2

    @property
    def repeated_kv_bytes(self) -> int:
        """Of k and v with a copy for each query head, or 0 if they need none."""
        return self.kv_bytes * self.heads // self.kv_heads if self.heads > self.kv_heads else 0


def _checked_dim(dim: Any, name: str) -> int:
    if (dim := whole_number(dim, name, 1)) > limits.MAX_HEAD_DIM:
        raise ValueError(f"{name} must be at most {limits.MAX_HEAD_DIM}, got {dim}")
    return dim


def checked_documents(documents: Any) -> tuple[int, ...]:
    """As in `cu_seqlens`, a document may be empty."""
    listed = documents.tolist() if hasattr(documents, "tolist") else documents
    if not isinstance(listed, Iterable) or isinstance(listed, str | bytes | Mapping | Set):
        raise TypeError(f"documents must be a list of lengths, got {type(listed).__name__}")
    lengths = tuple(whole_number(length, f"documents[{nth}]", 0) for nth, length in enumerate(listed))
    if not any(lengths):
        raise ValueError("documents must hold at least one token")
    return lengths


def dtype_name(dtype: object) -> str:
    name = str(dtype).removeprefix("torch.")
    return _SHORT_NAMES.get(name, name)
