"""`MatMul` and `Softmax` as objects: packing, copies, autocast, tracing and bad input."""

import copy
import gc
import pickle
import re

import numpy as np
import pytest
import torch

import layoutc as lc
from layoutc.backends.staged.attention import ops_for
from staged_reference import Matrix, awkward_layout, differentiate, matmul_operands, random_tensor
from targets import TORCH_CPU, TORCH_CUDA, only_on

LAYOUT = np.array([[[1, 0, 1], [0, 1, 0]]])


@only_on(TORCH_CPU, TORCH_CUDA)
@pytest.mark.parametrize("make", [awkward_layout, lambda: lc.compile(lc.causal(), 21, heads=2, kv_len=40)])
def test_packing_and_unpacking_follow_the_format(target, make):
    op, matrix = lc.Softmax(make(), 16), Matrix(make(), 16)
    dense, packed = random_tensor(target, 2, *matrix.shape), random_tensor(target, *matrix.packed_shape(2))
    for ours, theirs, given, grad in ((op.pack, matrix.pack, dense, packed), (op.unpack, matrix.unpack, packed, dense)):
        assert all(map(torch.equal, differentiate(ours, [given], grad), differentiate(theirs, [given], grad)))


@pytest.mark.parametrize("layout", [LAYOUT[0].tolist(), torch.tensor(LAYOUT).bool(), torch.tensor(LAYOUT).float()])
def test_a_layout_may_be_any_kind_of_array(layout):
    dense = torch.randn(1, 1, 32, 48)
    assert torch.equal(lc.MatMul(layout, 16, "sdd").pack(dense), Matrix(LAYOUT, 16).pack(dense))


def test_ops_with_different_layouts_of_one_size_share_nothing():
    layout, dense = LAYOUT.copy(), torch.randn(1, 1, 32, 48)
    first = lc.Softmax(layout, 16)
    layout[:] = 1 - layout
    second = lc.Softmax(layout, 16)
    assert torch.equal(first.unpack(first.pack(dense)) + second.unpack(second.pack(dense)), dense)


def test_used_ops_survive_pickle_deepcopy_and_their_originals(target):
    layout, backend = lc.compile(lc.causal(), 20), target.backend
    ops = [
        lc.MatMul(layout.block_mask(16), 16, "sdd", trans_b=True, backend=backend),
        lc.Softmax(layout, 16, backend=backend),
    ]
    x = random_tensor(target, 1, 1, 32, 8)
    expected, pickled = ops[1](ops[0](x, x)), pickle.dumps(ops)
    ops = copy.deepcopy(ops)
    assert torch.equal(ops[1](ops[0](x, x)), expected)
    del ops
    gc.collect()
    ops = pickle.loads(pickled)
    assert torch.equal(ops[1](ops[0](x, x)), expected)


def test_backward_outlives_the_op_and_serves_one_operand_after_inference_mode(target):
    a, b = matmul_operands(target, LAYOUT, 16, "dsd", batch=1)
    op = lc.MatMul(LAYOUT, 16, "dsd", backend=target.backend)
    with torch.inference_mode():
        expected = op(a, b)
    out, d_b = op(a, b.requires_grad_()), differentiate(op, [a, b], expected.clone())[2]
    del op
    gc.collect()
    assert torch.equal(torch.autograd.grad(out, b, expected.clone())[0], d_b)


def test_autocast_casts_operands_as_for_a_dense_product(target):
    a, b = matmul_operands(target, LAYOUT, 16, "dsd", batch=1, dtype=torch.float32)
    op = lc.MatMul(LAYOUT, 16, "dsd", backend=target.backend)
    with torch.autocast(target.device, torch.bfloat16):
        out = op(a, b.bfloat16())
    assert out.dtype == torch.bfloat16
    assert torch.equal(out, op(a.bfloat16(), b.bfloat16()))


def test_each_backend_runs_its_own_code(target):
    like = random_tensor(target, 1)
    assert ops_for(target.backend, like).__name__ == f"layoutc.backends.staged.{target.backend}_ops"
    assert ops_for("auto", like.cpu()).__name__ == "layoutc.backends.staged.torch_ops"


def test_the_ops_trace_as_one_graph():
    sdd, softmax, dds = lc.MatMul(LAYOUT, 16, "sdd", trans_b=True), lc.Softmax(LAYOUT, 16), lc.MatMul(LAYOUT, 16, "dds")

    def stages(q, k, rpe):
        return dds(q.mT, softmax(sdd(q, k) + sdd.pack(rpe.expand(2, -1, -1, -1)), 0.5, rpe))

    operands, grad = (
        [torch.randn(2, 1, 32, 8), torch.randn(2, 1, 48, 8), torch.randn(1, 1, 32, 48)],
        torch.randn(2, 1, 8, 48),
    )
    traced = torch.compile(stages, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(differentiate(traced, operands, grad), differentiate(stages, operands, grad))


def matmul(mode, a, b, **options):
    return lc.MatMul(LAYOUT, 16, mode, **options)(torch.zeros(a), torch.zeros(b))


def softmax(**options):
    return lc.Softmax(LAYOUT, 16)(torch.zeros(2, 3, 16, 16), **options)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: lc.MatMul(LAYOUT, 24, "sdd"), ValueError, "16, 32, 64, 128, got 24"),
        (lambda: lc.MatMul(LAYOUT, 16, "ssd"), ValueError, "'sdd', 'dsd', 'dds', got 'ssd'"),
        (lambda: lc.MatMul(LAYOUT, 16, "sdd", "yes"), TypeError, "trans_a must be a bool"),
        (lambda: lc.Softmax(LAYOUT, 16, backend="fast"), ValueError, "got 'fast'"),
        (lambda: lc.Softmax(2 * LAYOUT, 16), ValueError, "only 0 and 1, got 2"),
        (lambda: lc.Softmax(LAYOUT[None], 16), ValueError, "got [1, 1, 2, 3]"),
        (lambda: lc.Softmax(lc.causal(), 16), TypeError, "as `compile` makes of a pattern"),
        (lambda: matmul("sdd", (1, 1, 32, 8), (1, 1, 9, 48)), ValueError, "inner sizes differ: 8 and 9"),
        (lambda: matmul("sdd", (1, 1, 32, 8), (1, 1, 8, 64)), ValueError, "32 x 64, but the layout is 32 x 48"),
        (lambda: matmul("sdd", (1, 1, 32, 8), (2, 1, 8, 48)), ValueError, "batch sizes differ: 1 and 2"),
        (lambda: matmul("sdd", (1, 4, 32, 8), (1, 4, 8, 48)), ValueError, "heads=1, rows, columns], got [1, 4, 32, 8]"),
        (lambda: matmul("dsd", (1, 4, 16, 16), (1, 1, 48, 8)), ValueError, "blocks=3, block=16, block=16], got [1, 4,"),
        (lambda: matmul("dsd", (1, 3, 16, 16), (1, 1, 48, 8), trans_a=True), ValueError, "differ: 32 and 48"),
        (lambda: softmax(rpe=torch.zeros(2, 3, 16, 16)), ValueError, "keys=48], or 1 on any axis, got [2, 3, 16, 16]"),
        (lambda: softmax(key_padding_mask=torch.zeros(2, 32)), ValueError, "[batch=2, keys=48]"),
        (lambda: softmax(attn_mask=torch.zeros(32, 48).bool()), TypeError, 'pass attn_mask_mode="mul"'),
        (lambda: softmax(attn_mask=torch.zeros(32, 48, device="meta")), ValueError, "on cpu, as x is, got meta"),
        (lambda: softmax(attn_mask_mode="multiply"), ValueError, "'add', 'mul', got 'multiply'"),
        (lambda: softmax(scale=float("nan")), ValueError, "scale must be finite"),
        (
            lambda: lc.MatMul(LAYOUT, 16, "dsd")(torch.zeros(1, 3, 16, 16).half(), torch.zeros(1, 1, 48, 8)),
            TypeError,
            "torch.float16 and torch.float32",
        ),
        (
            lambda: lc.Softmax(LAYOUT, 16, backend="triton")(torch.zeros(1, 3, 16, 16).double()),
            ValueError,
            "backend='triton' cannot run",
        ),
    ],
)
def test_bad_input_is_named(call, error, message):
    with pytest.raises(error, match=re.escape(message)):
        call()
