"""The staged ops in dense PyTorch, and checks by the accuracy rule that `reference` states."""

import math

import numpy as np
import torch

import layoutc as lc
from reference import misses_of_rule, random_like


def awkward_layout(rows=3, columns=5):
    """Not square, with an empty row, an empty column and an empty head."""
    layout = np.random.default_rng(3).random((3, rows, columns)) < 0.6
    layout[0, 1], layout[0, :, 1], layout[1] = False, False, False
    return layout


def random_tensor(target, *shape, dtype=None, seed=0):
    return random_like(torch.empty(shape, dtype=dtype or target.dtype, device=target.device), seed)


class Matrix:
    """Packs and unpacks by boolean indexing, whose order is the format's."""

    def __init__(self, layout, block):
        is_compiled = isinstance(layout, lc.Layout)
        grid = layout.block_mask(block) if is_compiled else np.asarray(layout, bool)
        self.block, self.grid = block, torch.tensor(grid)
        self.allowed = torch.tensor(layout.token_mask() if is_compiled else grid.repeat(block, 1).repeat(block, 2))
        self.shape = tuple(self.allowed.shape)

    def packed_shape(self, batch):
        return batch, int(self.grid.sum()), self.block, self.block

    def pack(self, dense):
        dense = torch.nn.functional.pad(dense, (0, -self.shape[2] % self.block, 0, -self.shape[1] % self.block))
        return dense.unfold(2, self.block, self.block).unfold(3, self.block, self.block)[:, self.grid]

    def unpack(self, packed):
        by_block = packed.new_zeros(len(packed), *self.grid.shape, self.block, self.block)
        by_block[:, self.grid] = packed
        return by_block.transpose(3, 4).flatten(4).flatten(2, 3)[..., : self.shape[1], : self.shape[2]]


def differentiate(function, operands, grad):
    """The result, then the gradient of each operand. Strides are left as they are."""
    leaves = [operand.detach().requires_grad_() for operand in operands]
    out = function(*leaves)
    return [out.detach(), *torch.autograd.grad(out, leaves, grad.to(out.dtype))]


def hold_to_rule(names, results, dense, operands, grad, magnitudes):
    plain, exact = differentiate(dense, operands, grad), differentiate(dense, [x.double() for x in operands], grad)
    misses = []
    for name, result, usual, precise, terms in zip(names, results, plain, exact, magnitudes, strict=True):
        assert (result.shape, result.dtype) == (usual.shape, usual.dtype), name
        assert (result[terms == 0] == 0).all(), f"{name} where nothing is summed"
        misses += misses_of_rule(name, result, usual, precise, terms)
    assert not misses, "; ".join(misses)


def matmul_operands(target, layout, block, mode, trans_a=False, trans_b=False, *, size=24, batch=2, dtype=None):
    """`size` is the one side that the layout leaves free."""
    matrix = Matrix(layout, block)
    heads, rows, columns = matrix.shape
    sides = {
        "sdd": [(rows, size), (size, columns)],
        "dsd": [None, (rows if trans_a else columns, size)],
        "dds": [(size, columns if trans_b else rows), None],
    }[mode]
    shapes = [
        matrix.packed_shape(batch) if side is None else (batch, heads, *(side[::-1] if transposed else side))
        for side, transposed in zip(sides, (trans_a, trans_b), strict=True)
    ]
    return [random_tensor(target, *shape, dtype=dtype, seed=seed) for seed, shape in enumerate(shapes, 2)]


def check_matmul(target, layout, block, mode, trans_a=False, trans_b=False, *, operands=None, grad=None, **sizes):
    matrix, op = Matrix(layout, block), lc.MatMul(layout, block, mode, trans_a, trans_b, backend=target.backend)
    operands = operands or matmul_operands(target, layout, block, mode, trans_a, trans_b, **sizes)

    def dense(a, b):
        a, b = (matrix.unpack(x) if kind == "s" else x for x, kind in zip((a, b), mode[1:], strict=True))
        product = (a.mT if trans_a else a) @ (b.mT if trans_b else b)
        return matrix.pack(product) if mode == "sdd" else product

    grad = random_like(dense(*operands)) if grad is None else grad
    results = differentiate(op, operands, grad)
    magnitudes = differentiate(dense, [x.double().abs() for x in operands], grad.abs())
    hold_to_rule(["out", "da", "db"], results, dense, operands, grad, magnitudes)
    return results


def check_softmax(target, layout, block, *, x=None, grad=None, scale=0.7, batch=2, dtype=None, **options):
    """Every term that is added has its gradient checked too."""
    matrix, op = Matrix(layout, block), lc.Softmax(layout, block, backend=target.backend)
    x = random_tensor(target, *matrix.packed_shape(batch), dtype=dtype) if x is None else x
    grad = random_like(x) if grad is None else grad
    views = {"rpe": lambda t: t, "key_padding_mask": lambda t: t[:, None, None], "attn_mask": lambda t: t}
    added = [name for name in views if name in options and options.get(f"{name}_mode") != "mul"]
    allowed = matrix.allowed.to(x.device)
    for name in views.keys() & options.keys():
        allowed = allowed & (views[name](options[name]) != (-math.inf if name in added else 0))
    is_empty = ~allowed.any(-1, keepdim=True)

    def scores(x, *terms):
        return sum((views[name](term) for name, term in zip(added, terms, strict=True)), matrix.unpack(x) * scale)

    def dense(*leaves):
        weights = scores(*leaves).masked_fill(~allowed, -math.inf).masked_fill(is_empty, 0).softmax(-1)
        return matrix.pack(weights.masked_fill(is_empty, 0)).to(leaves[0].dtype)

    operands = [x, *(options[name] for name in added)]
    results = differentiate(
        lambda x, *terms: op(x, scale, **options | dict(zip(added, terms, strict=True))), operands, grad
    )
    precise = [operand.double() for operand in operands]
    weights = matrix.unpack(dense(*precise))
    upstream = weights * matrix.unpack(grad.double()).abs()
    _, *magnitudes = differentiate(scores, precise, upstream + weights * upstream.sum(-1, keepdim=True))
    magnitudes = [matrix.pack(weights), *(each.abs() for each in magnitudes)]
    hold_to_rule(["out", "dx", *added], results, dense, operands, grad, magnitudes)
    return results
