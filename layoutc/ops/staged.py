"""`MatMul` and `Softmax`: the stages of attention as separate ops on packed block-sparse tensors."""

from __future__ import annotations

from collections.abc import Sequence

from numpy.typing import ArrayLike
from torch import Tensor

from layoutc.layout.blocks import blocks_of
from layoutc.layout.layout import Layout
from layoutc.ops import checks, staged_library
from layoutc.ops.torch_masks import warn_of_zeros_and_ones

_MATRIX_AXES = ("batch", "heads", "queries", "keys")


class _PackedOp:
    """A packed tensor is [batch, blocks, block, block]: the layout's blocks in order of head, row and column."""

    def __init__(self, layout: Layout | Tensor | ArrayLike, block: int, backend: str, token_exact: bool) -> None:
        checks.check_choice("backend", backend, ("auto", "triton", "torch"))
        array_or_layout = layout.detach().cpu() if isinstance(layout, Tensor) else layout
        self._blocks = blocks_of(array_or_layout, block, token_exact)
        self._backend = backend

    def pack(self, dense: Tensor) -> Tensor:
        """The layout's blocks of `dense`, which is [batch, heads, queries, keys]. Differentiable."""
        checks.check_strided("dense", dense)
        _check_shape("dense", dense, _MATRIX_AXES, (None, *self._blocks.shape))
        return staged_library.pack(dense, self._blocks.digest)

    def unpack(self, packed: Tensor) -> Tensor:
        """[batch, heads, queries, keys], with zeros outside the layout's blocks. Differentiable."""
        checks.check_strided("packed", packed)
        self._check_packed("packed", packed)
        return staged_library.unpack(packed, self._blocks.shape, self._blocks.digest)

    def _check_packed(self, name: str, tensor: Tensor) -> None:
        size = self._blocks.size
        _check_shape(name, tensor, ("batch", "blocks", "block", "block"), (None, self._blocks.slots, size, size))


class MatMul(_PackedOp):
    """`op(a, b)` is a @ b for each batch row and head, where one of the three matrices is block-sparse and packed.

    Args:
        layout: a Layout, or a 0/1 array [heads, rows, columns] of blocks. It describes the packed matrix as it is
            stored, before any transposition.
        block: 16, 32, 64 or 128.
        mode: "sdd", "dsd" or "dds". The letters say which of the result, a and b is sparse, and which dense.
        trans_a, trans_b: transpose that operand first.
        backend: "triton", "torch", or "auto" for the fastest that applies.
    """

    def __init__(
        self,
        layout: Layout | Tensor | ArrayLike,
        block: int,
        mode: str,
        trans_a: bool = False,
        trans_b: bool = False,
        *,
        backend: str = "auto",
    ) -> None:
        checks.check_choice("mode", mode, ("sdd", "dsd", "dds"))
        for name, flag in (("trans_a", trans_a), ("trans_b", trans_b)):
            if not isinstance(flag, bool):
                raise TypeError(f"{name} must be a bool, got {type(flag).__name__}")
        super().__init__(layout, block, backend, token_exact=False)
        self.mode, self.trans_a, self.trans_b = mode, trans_a, trans_b

    def __call__(self, a: Tensor, b: Tensor) -> Tensor:
        """Dense operands are [batch, heads, rows, columns], with any strides."""
        checks.check_operand("a", a)
        checks.check_operand("b", b)
        if a.device != b.device:
            raise ValueError(f"a and b must be on one device, got {a.device} and {b.device}")
        self._check_shapes(a, b)
        a, b = checks.autocast(a, b)
        if a.dtype != b.dtype:
            raise TypeError(f"a and b must have one dtype, got {a.dtype} and {b.dtype}")

        source = self._blocks.digest, self._backend
        if self.mode == "sdd":
            return staged_library.sampled_product(a.mT if self.trans_a else a, b if self.trans_b else b.mT, *source)
        if self.mode == "dsd":
            return staged_library.sparse_product(a, b.mT if self.trans_b else b, self.trans_a, False, *source)
        # a @ b is the transpose of b.mT @ a.mT.
        return staged_library.sparse_product(b, a if self.trans_a else a.mT, not self.trans_b, True, *source)

    def _check_shapes(self, a: Tensor, b: Tensor) -> None:
        heads, queries, keys = self._blocks.shape
        sides = []
        for name, tensor, kind, transposed in (
            ("a", a, self.mode[1], self.trans_a),
            ("b", b, self.mode[2], self.trans_b),
        ):
            if kind == "s":
                self._check_packed(name, tensor)
            else:
                _check_shape(name, tensor, ("batch", "heads", "rows", "columns"), (None, heads, None, None))
            rows, columns = (queries, keys) if kind == "s" else tensor.shape[2:]
            sides.append((columns, rows) if transposed else (rows, columns))
        (rows, inner_of_a), (inner_of_b, columns) = sides
        if a.shape[0] != b.shape[0]:
            problem = f"the batch sizes differ: {a.shape[0]} and {b.shape[0]}"
        elif inner_of_a != inner_of_b:
            problem = f"the inner sizes differ: {inner_of_a} and {inner_of_b}"
        elif self.mode == "sdd" and (rows, columns) != (queries, keys):
            problem = f"the product is {rows} x {columns}, but the layout is {queries} x {keys}"
        else:
            return
        raise ValueError(
            f"{problem}; got a {list(a.shape)} and b {list(b.shape)} "
            f"for mode={self.mode!r}, trans_a={self.trans_a}, trans_b={self.trans_b}"
        )


class Softmax(_PackedOp):
    """Softmax along each row of a packed matrix, over the pairs that the layout allows. An empty row gives zeros.

    Args:
        layout: a Layout, which is followed token by token, or a 0/1 array [heads, rows, columns] of whole blocks.
        block: 16, 32, 64 or 128.
        backend: "triton", "torch", or "auto" for the fastest that applies.
    """

    def __init__(self, layout: Layout | Tensor | ArrayLike, block: int, *, backend: str = "auto") -> None:
        super().__init__(layout, block, backend, token_exact=True)
        self._masks_looked_at: set[str] = set()

    def __call__(
        self,
        x: Tensor,
        scale: float = 1.0,
        rpe: Tensor | None = None,
        key_padding_mask: Tensor | None = None,
        attn_mask: Tensor | None = None,
        key_padding_mask_mode: str = "add",
        attn_mask_mode: str = "add",
    ) -> Tensor:
        """softmax(scale * x + rpe + masks), as a new packed tensor of x's dtype.

        Args:
            rpe: dense [batch, heads, queries, keys]. Here and in the masks, an axis of size 1 broadcasts.
            key_padding_mask: [batch, keys].
            attn_mask: [queries, keys].
            key_padding_mask_mode, attn_mask_mode: "add" adds the mask, and "mul" leaves out the pairs where it is 0.
        """
        checks.check_operand("x", x)
        self._check_packed("x", x)
        checks.check_choice("key_padding_mask_mode", key_padding_mask_mode, ("add", "mul"))
        checks.check_choice("attn_mask_mode", attn_mask_mode, ("add", "mul"))
        forbids = [False, key_padding_mask_mode == "mul", attn_mask_mode == "mul"]
        return staged_library.softmax(
            x,
            self._term("rpe", rpe, (0, 1, 2, 3), forbids[0], x),
            self._term("key_padding_mask", key_padding_mask, (0, 3), forbids[1], x),
            self._term("attn_mask", attn_mask, (2, 3), forbids[2], x),
            forbids,
            1.0 if scale is None else checks.checked_scale(scale),
            self._blocks.digest,
            self._backend,
        )

    def _term(self, name: str, term: Tensor | None, axes: tuple[int, ...], forbids: bool, x: Tensor) -> Tensor | None:
        """With all four axes of the matrix, of which it came with `axes`."""
        if term is None:
            return None
        checks.check_strided(name, term)
        if term.is_complex() or not (forbids or term.is_floating_point()):
            hint = "" if name == "rpe" else f' If 0 marks what to leave out, pass {name}_mode="mul".'
            raise TypeError(f"{name} must be floating-point, got {term.dtype}.{hint}")
        if term.device != x.device:
            raise ValueError(f"{name} must be on {x.device}, as x is, got {term.device}")
        sizes = (x.shape[0], *self._blocks.shape)
        _check_shape(name, term, [_MATRIX_AXES[n] for n in axes], [sizes[n] for n in axes], broadcasts=True)
        if not forbids and name != "rpe":
            warn_of_zeros_and_ones(name, term, self._masks_looked_at)
        term = term[tuple(slice(None) if axis in axes else None for axis in range(4))]
        return term.detach() if forbids else term


def _check_shape(
    name: str, tensor: Tensor, axes: Sequence[str], sizes: Sequence[int | None], broadcasts: bool = False
) -> None:
    """A size of None may be anything."""
    if tensor.ndim != len(sizes) or not all(
        size is None or given == size or (broadcasts and given == 1)
        for given, size in zip(tensor.shape, sizes, strict=True)
    ):
        wanted = ", ".join(axis if size is None else f"{axis}={size}" for axis, size in zip(axes, sizes, strict=True))
        raise ValueError(f"{name} must be [{wanted}]{', or 1 on any axis' * broadcasts}, got {list(tensor.shape)}")
