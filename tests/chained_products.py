"""Makes Triton's interpreter multiply float32 tiles as a card does: one chain of fused multiply-adds for each result.

It would call BLAS, whose order of sums depends on the processor and on a result's place in the tile. The backward pass
would then find other scores than the forward pass, and miss the precision rule on some machines.
"""

import numpy as np
from triton._C.libtriton import ir
from triton.runtime import interpreter


def install():
    by_blas = interpreter.InterpreterBuilder.create_dot

    def create_dot(self, left, right, total, precision, *others):
        if precision != ir.INPUT_PRECISION.IEEE or left.data.dtype != np.float32:
            return by_blas(self, left, right, total, precision, *others)
        return interpreter.TensorHandle(_chain(left.data, right.data, total.data), total.dtype.scalar)

    interpreter.InterpreterBuilder.create_dot = create_dot


def _chain(left, right, total):
    total = total.copy()
    # The product of two float32 numbers is exact in float64.
    for term in np.einsum("...mk,...kn->k...mn", left.astype(np.float64), right.astype(np.float64), order="C"):
        np.add(total, term, out=total, casting="same_kind")
    return total
