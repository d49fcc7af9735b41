"""Where the drop-in MatMul and Softmax differ from `lc.MatMul` and `lc.Softmax`, which have tests of their own."""

import pytest
import torch

import layoutc as lc
from compat_reference import additive, assert_same, precise, token_mask
from layoutc.compat import deepspeed as ds
from layoutc.compat import torch_blocksparse as tb

LAYOUT = torch.tensor([[[1, 0, 1], [0, 1, 0]]])
PACKING = lc.Softmax(LAYOUT, 16)
both = pytest.mark.parametrize("library", [ds, tb], ids=["deepspeed", "torch_blocksparse"])


@both
@pytest.mark.parametrize("layout", [LAYOUT, LAYOUT.bool(), LAYOUT[0]], ids=["int", "bool", "2-D"])
def test_a_product_with_one_operand_that_needs_a_gradient(library, layout):
    a, b = precise(2, 1, 32, 5).requires_grad_(), precise(2, 1, 48, 5, seed=1)
    op = library.MatMul(layout, 16, "sdd", trans_b=1)
    assert_same(op(a, b), PACKING.pack(a @ b.mT), [a])
    assert op.layout is layout
    assert (op.spdims, op.block, op.mode, op.trans_a, op.bench, op.time_c) == ((1, 2, 3), 16, "sdd", False, False, None)


@pytest.mark.parametrize(
    ("library", "mode", "a", "b", "result"),
    [
        (ds, "sdd", (32, 4), (4, 48), (3, 16, 16)),
        (ds, "sdd", (1, 1, 32, 4), (4, 48), (1, 3, 16, 16)),
        (ds, "dsd", (3, 16, 16), (48, 4), (1, 32, 4)),
        (ds, "dds", (1, 4, 32), (1, 3, 16, 16), (1, 1, 4, 48)),
        (tb, "sdd", (32, 4), (4, 48), (1, 3, 16, 16)),
        (tb, "dsd", (1, 3, 16, 16), (1, 48, 4), (1, 1, 32, 4)),
    ],
)
def test_leading_axes_come_and_go(library, mode, a, b, result):
    a, b = precise(*a), precise(*b, seed=1)
    expected = lc.MatMul(LAYOUT, 16, mode)(*(x[(None,) * (4 - x.ndim)] for x in (a, b)))
    assert_same(library.MatMul(LAYOUT, 16, mode)(a, b), expected.reshape(result))


@both
def test_bad_products(library):
    with pytest.raises(NotImplementedError, match="'ssd'"):
        library.MatMul(LAYOUT, 16, "ssd")
    op = library.MatMul(LAYOUT, 16, "sdd")
    for b, message in [
        (precise(5, 48), "4 and 5"),
        (precise(4, 48).float(), "float64 and torch.float32"),
        (precise(2, 1, 4, 48), "1 and 2"),
        (precise(1, 1, 1, 4, 48), r"\[1, 1, 1, 4, 48\]"),
    ]:
        with pytest.raises(ValueError, match=message):
            op(precise(32, 4), b)


def test_what_only_one_library_checks():
    with pytest.raises(AssertionError, match=r"\[1, 1, 2, 3\]"):
        ds.MatMul(LAYOUT[None], 16, "sdd")
    with pytest.warns(UserWarning, match="times nothing"):
        tb.MatMul(LAYOUT, 16, "sdd", bench=True)


def masks():
    return precise(2, 48, seed=2).relu(), precise(32, 48, seed=3).relu()


def dense_softmax(x, *terms):
    scores = sum(terms, 0.5 * PACKING.unpack(x)).masked_fill(~token_mask(LAYOUT, 16), -torch.inf)
    return PACKING.pack(scores.softmax(-1))


@both
def test_softmax_works_in_place_and_trains_rpe(library):
    leaf, rpe = precise(2, 3, 16, 16).requires_grad_(), precise(1, 1, 32, 48, seed=1).requires_grad_()
    padding, mask = masks()
    op, x = library.Softmax(LAYOUT, 16), leaf.clone()
    assert op(x, 0.5, rpe, padding, mask, "add", "mul") is x
    assert_same(x, dense_softmax(leaf, rpe, padding[:, None, None], additive(mask, "mul")), [leaf, rpe])
    assert (op.num_blocks, op.spdims) == (3, (1, 2, 3))
    with pytest.raises(RuntimeError, match="leaf"):
        op(leaf)


@pytest.mark.parametrize("modes", [("add", "mul"), ("mul", "add"), ("mul",)])
def test_softmax_takes_the_old_positional_call(modes):
    x, (padding, mask), op = precise(2, 3, 16, 16), masks(), tb.Softmax(LAYOUT, 16)
    expected = dense_softmax(x, additive(padding, modes[0])[:, None, None], additive(mask, (*modes, "add")[1]))
    assert_same(op(x.clone(), 0.5, padding, mask, *modes), expected)
    assert_same(op(x.clone(), 0.5, padding, mask, modes[0], attn_mask_mode=(*modes, "add")[1]), expected)


def test_softmax_adds_under_a_misspelt_mode_and_refuses_another_dtype():
    x, (_, mask), op = precise(2, 3, 16, 16), masks(), ds.Softmax(LAYOUT, 16)
    with pytest.warns(UserWarning, match="'multiply'.*acts as 'add'"):
        assert_same(op(x.clone(), 0.5, attn_mask=mask, attn_mask_mode="multiply"), dense_softmax(x, mask))
    with pytest.raises(ValueError, match=r"float64.*torch\.bool"):
        op(x, attn_mask=mask.bool(), attn_mask_mode="mul")
