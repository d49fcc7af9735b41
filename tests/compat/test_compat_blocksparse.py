"""torch_blocksparse's two attention modules."""

import copy
import pickle

import pytest
import torch
from torch import nn

from compat_reference import additive, assert_same, dense_attention, precise, token_mask
from layoutc.compat import torch_blocksparse as tb
from layoutc.compat.torch_blocksparse.attention import make_layout, replace_mha

WIDTH, HEADS, TOKENS, BATCH = 8, 2, 96, 3
INFO = tb.MultiheadAttention.SparsityInfo("fixed", 16, 32, False, numverts=2)
LAYOUT = make_layout(HEADS, 6, "fixed", 2, False, 2, 1)
X, Y, Z = (precise(TOKENS, BATCH, WIDTH, seed=seed) for seed in range(3))


def as_torch_mask(layout, *terms):
    """Additive, [batch * heads, tokens, tokens]."""
    return sum(terms, additive(token_mask(layout, 16), "mul").double()).expand(BATCH, -1, -1, -1).flatten(0, 1)


def dense_twin(sparse, layout, *terms):
    return nn.MultiheadAttention.forward(sparse, X, Y, Z, need_weights=False, attn_mask=as_torch_mask(layout, *terms))[
        0
    ]


@pytest.mark.parametrize(
    "build",
    [
        lambda: tb.MultiheadAttention(WIDTH, HEADS, LAYOUT, 16),
        lambda: tb.MultiheadAttention(WIDTH, HEADS, layout=LAYOUT.numpy(), block=16, bias=False),
        lambda: tb.MultiheadAttention(WIDTH, HEADS, INFO, 0.0, False),
        lambda: tb.MultiheadAttention(embed_dim=WIDTH, num_heads=HEADS, sparsity=INFO),
    ],
)
def test_both_forms_are_torchs_module_under_the_layout(build):
    torch.manual_seed(0)
    module = build().double()
    torch.manual_seed(0)
    usual = nn.MultiheadAttention(WIDTH, HEADS, bias=module.in_proj_bias is not None).double()
    torch.testing.assert_close(module.state_dict(), usual.state_dict(), rtol=0, atol=0)

    for parameter in module.parameters():
        nn.init.normal_(parameter)
    padding, mask = precise(BATCH, TOKENS), precise(TOKENS, TOKENS).relu()
    for each in (module, copy.deepcopy(module), pickle.loads(pickle.dumps(module))):
        out, weights = each(X, Y, Z, padding, True, mask)
        assert weights is None
        expected = dense_twin(each, LAYOUT, padding[:, None, None], additive(mask, "mul"))
        assert_same(out, expected, list(each.parameters()))


def test_the_layout_and_the_info_can_be_changed():
    module = tb.MultiheadAttention(WIDTH, HEADS, LAYOUT.clone(), 16).double()
    module(X, Y, Z)
    module.layout[:, :, 0] = 1
    assert_same(module(X, Y, Z)[0], dense_twin(module, module.layout))
    module = tb.MultiheadAttention(WIDTH, HEADS, copy.copy(INFO)).double()
    module(X, Y, Z)
    module.sparsity.unidirectional = True
    with pytest.warns(UserWarning, match="later tokens"):
        assert_same(module(X, Y, Z)[0], dense_twin(module, LAYOUT.tril()))
    past = additive(torch.ones(TOKENS, TOKENS).tril(), "mul")
    assert_same(module(X, Y, Z, is_causal=True)[0], dense_twin(module, LAYOUT, past))


def test_under_autocast_a_mask_keeps_its_own_dtype():
    module, x, padding = tb.MultiheadAttention(WIDTH, HEADS, INFO), X.float(), precise(BATCH, TOKENS).bfloat16()
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(module(x, x, x, padding.float())[0], module(x, x, x, padding)[0])


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda m: m(X[:64], Y[:64], Z[:64]), ValueError, "64 tokens.*96 x 96"),
        (lambda m: m(X, Y[:64], Z[:64]), NotImplementedError, r"\[96, 3, 8\].*\[64, 3, 8\]"),
        (lambda m: m(X, Y, Z, precise(BATCH, TOKENS) > 0), ValueError, "torch.bool"),
        (lambda m: m(X, Y, Z, attn_mask=precise(1, TOKENS)), AssertionError, r"\[96, 96\].*\[1, 96\]"),
        (lambda m: tb.MultiheadAttention(WIDTH, 4, LAYOUT, 16).double()(X, Y, Z), ValueError, "4 heads.*has 2"),
        (lambda m: tb.MultiheadAttention(WIDTH, HEADS, INFO, dropout=0.1), NotImplementedError, "dropout"),
        (lambda m: tb.MultiheadAttention(WIDTH, HEADS, INFO, add_zero_attn=True), NotImplementedError, "outside"),
        (lambda m: tb.MultiheadAttention(WIDTH, HEADS, INFO, batch_first=True), TypeError, "batch_first"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call(tb.MultiheadAttention(WIDTH, HEADS, LAYOUT, 16).double())


def test_replace_mha_in_a_torch_transformer():
    layer = nn.TransformerEncoderLayer(WIDTH, HEADS, 8, dropout=0.0)
    dense = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False).double().eval()
    sparse, is_real = copy.deepcopy(dense), precise(BATCH, TOKENS) > -1
    replace_mha(sparse, INFO)
    expected = dense(X, as_torch_mask(LAYOUT, additive(is_real, "mul")[:, None, None]))
    assert_same(sparse(X, src_key_padding_mask=is_real.double()), expected)
    with pytest.raises(ValueError, match="0 for padding"):
        sparse(X, None, ~is_real)


@pytest.mark.parametrize("options", [{"batch_first": True}, {"dropout": 0.1}])
def test_replace_mha_swaps_all_or_none(options):
    model = nn.ModuleList([nn.MultiheadAttention(WIDTH, HEADS), nn.MultiheadAttention(WIDTH, HEADS, **options)])
    with pytest.raises(NotImplementedError, match=next(iter(options))):
        replace_mha(model, INFO)
    assert type(model[0]) is nn.MultiheadAttention


@pytest.mark.parametrize("heads", [1, 3])
def test_the_stateless_module_takes_its_heads_from_the_query(heads):
    module = tb.DeepSpeedSparseSelfAttention(tb.SparsityConfig(stride=64, numverts=2, vertsize=2), "mul", "add")
    q, k, v = precise(3, 2, heads, 128, 8)
    padding, mask = precise(2, 1, 1, 128) > 0, precise(128, 128)
    layout = module._make_layout(heads, 8, "fixed", 4, "unidirectional", 2, 2)
    expected = dense_attention(q, k, v, layout, 16, additive(padding, "mul"), mask)
    assert_same(module(q, k, v, None, padding, mask), expected)
    assert not module.state_dict()
