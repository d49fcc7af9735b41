"""The modules against torch's own, alone and inside torch's transformer layers."""

import copy
import math

import pytest
import torch
from torch import nn

import layoutc as lc
import oracle
import reference
from layoutc.nn import MultiheadAttention, SparseSelfAttention
from random_specs import to_pattern
from targets import TORCH_CPU, TRITON_CUDA, USUAL, only_on

BATCH, HEADS, WIDTH, TOKENS = 3, 2, 64, 70
PATTERN = to_pattern(USUAL)

pytestmark = pytest.mark.filterwarnings("ignore:.*(nested tensors is in prototype|enable_nested_tensor is True)")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def forbidden(spec=USUAL, queries=TOKENS, keys=TOKENS, device="cpu", **options):
    return ~torch.tensor(oracle.allowed(spec, queries, keys, **options)[0], device=device)


def padding_after(*lengths, device="cpu"):
    return (torch.arange(TOKENS) >= torch.tensor(lengths)[:, None]).to(device)


def additive(mask):
    return torch.where(mask, -math.inf, 0.0)


def dense_and_sparse(pattern=PATTERN, backend="auto", **settings):
    dense = nn.MultiheadAttention(WIDTH, HEADS, **settings)
    for name, parameter in dense.named_parameters():
        if name.endswith("bias"):
            nn.init.normal_(parameter)
    sparse = MultiheadAttention(WIDTH, HEADS, pattern, backend=backend, **settings)
    sparse.load_state_dict(dense.state_dict(), strict=True)
    return dense, sparse


def output_and_gradients(module, *inputs, **options):
    out, weights = module(*inputs, need_weights=False, **options)
    assert weights is None
    leaves = [x for x in (*inputs, *module.parameters(), options.get("attn_mask")) if getattr(x, "requires_grad", 0)]
    return out, *torch.autograd.grad(out, leaves, reference.random_like(out))


def assert_close(got, expected):
    """Both sum hundreds of float32 terms, each in its own order. A single wrong pair is off by about 1e-2."""
    torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-4)


@only_on(TORCH_CPU, TRITON_CUDA)
def test_the_plain_module_hands_everything_to_attention(target):
    q, k, v = target.inputs(2, 2, 20, 32, keys=30, kv_heads=1)
    pattern, settings = lc.layers(lc.full(), lc.window(last=5)), {"layer": 1, "scale": 0.3, "softcap": 2.0}
    module = SparseSelfAttention(pattern, dropout=0.25, backend=target.backend, **settings)
    options = {
        "key_padding_mask": torch.arange(60, device=q.device).view(2, 30) % 7 == 0,
        "starts": torch.tensor([0, 9], device=q.device),
        "q_offset": 8,
        "bias": reference.random_like(q.new_empty(20, 30)),
        "alibi_slopes": torch.tensor([0.1, 0.2], device=q.device),
    }
    torch.manual_seed(1)
    out = module(q, k, v, **options)
    torch.manual_seed(1)
    assert torch.equal(out, target.attention(q, k, v, pattern, dropout_p=0.25, **settings, **options))


@pytest.mark.parametrize("settings", [{}, {"bias": False}, {"kdim": 5, "vdim": 7}, {"vdim": 7, "bias": False}], ids=str)
@pytest.mark.parametrize("axes", ["tb", "bt", "t"])
def test_torch_s_weights_give_torch_s_results_under_the_pattern_s_mask(settings, axes):
    dense, sparse = dense_and_sparse(batch_first=axes == "bt", **settings)
    query, key, value = (
        torch.randn(*(tokens if axis == "t" else BATCH for axis in axes), width, requires_grad=True)
        for tokens, width in ((40, WIDTH), (TOKENS, dense.kdim), (TOKENS, dense.vdim))
    )
    padding = padding_after(TOKENS, 50, 9) if "b" in axes else padding_after(50)[0]
    got = output_and_gradients(sparse, query, key, value, padding)
    assert_close(got, output_and_gradients(dense, query, key, value, padding, attn_mask=forbidden(queries=40)))
    assert got[0].is_contiguous()


def test_self_attention_on_each_backend(target):
    dense, sparse = dense_and_sparse(backend=target.backend, device=target.device)
    tokens = 30 if target.is_interpreted else TOKENS
    x = torch.randn(tokens, 2, WIDTH, device=target.device, requires_grad=True)
    expected = output_and_gradients(dense, x, x, x, attn_mask=forbidden(USUAL, tokens, tokens, x.device))
    assert_close(output_and_gradients(sparse, x, x, x), expected)


@pytest.mark.parametrize("settings", [{}, {"bias": False}, {"kdim": 5}], ids=str)
def test_a_seed_gives_torch_s_state_dict_at_the_start_and_after_a_reset(settings):
    expected = nn.MultiheadAttention(WIDTH, HEADS, **settings).state_dict()
    torch.manual_seed(0)
    sparse = MultiheadAttention(WIDTH, HEADS, PATTERN, **settings)
    assert list(sparse.state_dict()) == list(expected)
    reference.assert_same_bits(sparse.state_dict(), expected)

    late = MultiheadAttention(WIDTH, HEADS, PATTERN, device="meta", **settings).to_empty(device="cpu")
    torch.manual_seed(0)
    late.reset_parameters()
    reference.assert_same_bits(late.state_dict(), expected)


@pytest.mark.parametrize("kind", ["bool", "additive", "learned"])
@pytest.mark.parametrize("leading", [(), (BATCH * HEADS,)], ids=["shared", "for each row and head"])
def test_both_masks_narrow_the_pattern(kind, leading):
    dense, sparse = dense_and_sparse(batch_first=True)
    x = torch.randn(BATCH, TOKENS, WIDTH)
    mask, padding = torch.rand(*leading, TOKENS, TOKENS) < 0.3, padding_after(TOKENS, 50, 0)
    if kind != "bool":
        mask, padding = (additive(each) + torch.randn(each.shape) for each in (mask, padding))
        mask.requires_grad_(kind == "learned")
    both = mask | forbidden() if kind == "bool" else mask + additive(forbidden())
    got = output_and_gradients(sparse, x, x, x, padding, attn_mask=mask)
    assert_close(got, output_and_gradients(dense, x, x, x, padding, attn_mask=both))


@pytest.mark.parametrize("convert", [torch.clone, additive], ids=["bool", "additive"])
def test_padded_keys_may_hold_nan(convert):
    _, sparse = dense_and_sparse(batch_first=True)
    x, padding = torch.randn(2, TOKENS, WIDTH), padding_after(TOKENS, 9)
    spoilt = x.masked_fill(padding[..., None], math.nan)
    assert_close(sparse(x, spoilt, spoilt, convert(padding)), sparse(x, x, x, padding))


@pytest.mark.parametrize("with_mask", [False, True])
@pytest.mark.parametrize("spec", [USUAL, {"block": 16, "window": {"before": 1, "after": 1}}], ids=["tokens", "blocks"])
@pytest.mark.filterwarnings("ignore:.*the pattern looks ahead")
def test_is_causal_hides_later_tokens_with_or_without_its_mask(spec, with_mask):
    dense, sparse = dense_and_sparse(to_pattern(spec))
    x, later = torch.randn(TOKENS, WIDTH), forbidden("causal")
    got = output_and_gradients(sparse, x, x, x, attn_mask=later if with_mask else None, is_causal=True)
    assert_close(got, output_and_gradients(dense, x, x, x, attn_mask=later | forbidden(spec)))


def test_packed_left_padded_and_offset_queries_give_what_each_gives_alone():
    _, sparse = dense_and_sparse(batch_first=True)
    x, slopes = torch.randn(1, TOKENS, WIDTH), torch.tensor([0.1, 0.3])

    def attend(query, memory, **options):
        return sparse(query, memory, memory, **{"alibi_slopes": slopes} | options)[0]

    alone = attend(x[:, 9:], x[:, 9:])
    assert_close(attend(x, x, cu_seqlens=torch.tensor([0, 9, TOKENS]), max_seqlen=64)[:, 9:], alone)
    assert_close(attend(x, x, starts=torch.tensor([9]))[:, 9:], alone)
    assert_close(attend(x[:, 20:25], x[:, 9:], q_offset=11), alone[:, 11:16])
    assert not torch.allclose(attend(x[:, 9:], x[:, 9:], alibi_slopes=None), alone, atol=1e-2)


@pytest.mark.parametrize("shape", [(0, 2, WIDTH), (5, 0, WIDTH), (0, WIDTH)])
def test_empty_inputs(shape):
    x = torch.randn(shape)
    assert MultiheadAttention(WIDTH, HEADS, PATTERN)(x, x, x)[0].shape == shape


def test_from_torch_shares_the_parameters_and_keeps_the_settings():
    dense = nn.MultiheadAttention(WIDTH, HEADS, 0.3, False, kdim=5, batch_first=True, dtype=torch.float64).eval()
    dense.q_proj_weight.requires_grad_(False)
    random_state = torch.get_rng_state()
    sparse = MultiheadAttention.from_torch(dense, lc.layers(lc.full(), PATTERN), layer=1)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert list(map(id, sparse.parameters())) == list(map(id, dense.parameters()))
    assert (sparse.dropout, sparse.training, sparse.q_proj_weight.requires_grad) == (0.3, False, False)
    x = torch.randn(BATCH, TOKENS, WIDTH, dtype=torch.float64)
    expected = output_and_gradients(dense, x, x[..., :5], x, attn_mask=forbidden())
    torch.testing.assert_close(output_and_gradients(sparse, x, x[..., :5], x), expected)


def encoder_layer(device="cpu"):
    return nn.TransformerEncoderLayer(WIDTH, HEADS, 32, dropout=0.0, batch_first=True, device=device)


def made_sparse(model, pattern=PATTERN):
    model = copy.deepcopy(model)
    for layer in getattr(model, "layers", [model]):
        layer.self_attn = MultiheadAttention.from_torch(layer.self_attn, pattern)
    return model


@only_on(TORCH_CPU, TRITON_CUDA)
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("is_padded", [False, True])
@pytest.mark.parametrize("model", ["layer", "encoder of sparse layers", "encoder changed afterwards"])
def test_the_inference_shortcuts_of_torch_s_encoder_keep_the_pattern(target, model, is_padded, mode):
    dense = encoder_layer(target.device)
    sparse = made_sparse(dense)
    if model != "layer":
        dense = nn.TransformerEncoder(dense, 2)
        sparse = made_sparse(dense) if model == "encoder changed afterwards" else nn.TransformerEncoder(sparse, 2)
    x = torch.randn(BATCH, TOKENS, WIDTH, device=target.device)
    padding = padding_after(68, 50, 1, device=x.device) if is_padded else None
    is_real = ~padding if is_padded else ...
    expected = dense(x, forbidden(device=x.device), padding)
    with mode():
        assert_close(sparse.eval()(x, None, padding)[is_real], expected[is_real])


@torch.no_grad()
def test_an_encoder_that_drops_the_padded_length_is_refused_if_the_pattern_needs_it():
    spec = {"any": [USUAL, {"columns": {"at": [-30]}}]}
    dense = nn.TransformerEncoder(encoder_layer(), 1)
    sparse = made_sparse(dense, to_pattern(spec)).eval()
    x, padding = torch.randn(2, TOKENS, WIDTH), padding_after(68, 50)
    with pytest.raises(ValueError, match=r"negative `at`.* use_nested_tensor"):
        sparse(x, None, padding)
    sparse.use_nested_tensor = False
    assert_close(sparse(x, None, padding), dense(x, forbidden(spec), padding))


@pytest.mark.parametrize("is_causal", [False, True])
def test_inputs_reach_the_pattern_with_their_batch_axis_first(is_causal):
    dense, sparse = dense_and_sparse(lc.groups(input="ids"))
    x, ids = torch.randn(TOKENS, BATCH, WIDTH, requires_grad=True), torch.randint(4, (BATCH, TOKENS))
    apart = (ids[:, :, None] != ids[:, None]) | (forbidden("causal") & is_causal)
    expected = output_and_gradients(dense, x, x, x, attn_mask=apart.repeat_interleave(HEADS, 0))
    assert_close(output_and_gradients(sparse, x, x, x, is_causal=is_causal, inputs={"ids": ids}), expected)
    nested = torch.nested.nested_tensor(list(x.detach().unbind(1)))
    with pytest.raises(ValueError, match="cannot go with inputs"):
        sparse(nested, nested, nested, inputs={"ids": ids})


def test_the_plain_module_takes_inputs_and_draws_for_each_document():
    (q, k, v), pattern = torch.randn(3, 1, HEADS, 30, 8), lc.random(2) | lc.global_(input="g")
    flags, module = torch.arange(30)[None] % 11 == 3, SparseSelfAttention(pattern)
    alone = [
        lc.attention(q[:, :, part], k[:, :, part], v[:, :, part], pattern, inputs={"g": flags[:, part]})
        for part in (slice(12), slice(12, 30))
    ]
    assert_close(module(q, k, v, inputs={"g": flags}, cu_seqlens=torch.tensor([0, 12, 30])), torch.cat(alone, 2))


def test_inside_torch_s_decoder():
    dense = nn.TransformerDecoder(nn.TransformerDecoderLayer(WIDTH, HEADS, 32, dropout=0.0), 1)
    sparse = made_sparse(dense)
    sparse.layers[0].multihead_attn = MultiheadAttention.from_torch(dense.layers[0].multihead_attn, lc.stride(3))
    x, memory, later = torch.randn(TOKENS, 2, WIDTH), torch.randn(90, 2, WIDTH), forbidden("causal")
    expected = dense(x, memory, later | forbidden(), forbidden({"stride": {"every": 3}}, keys=90))
    assert_close(sparse(x, memory, additive(later)), expected)


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ({"add_bias_kv": True}, NotImplementedError, "add_bias_kv"),
        ({"add_zero_attn": True}, NotImplementedError, "add_zero_attn"),
        ({"num_heads": 3}, ValueError, "embed_dim=64 and num_heads=3"),
        ({"num_heads": 0}, ValueError, "num_heads must be at least 1"),
        ({"embed_dim": 2048}, ValueError, "head size of 1 to 576"),
        ({"kdim": 2.5}, TypeError, "kdim must be an int"),
        ({"pattern": 0.1}, TypeError, "expected a Pattern, got float"),
        ({"pattern": torch.ones(4, 4)}, TypeError, "lc.matrix"),
        ({"pattern": nn.Parameter(torch.ones(4, 4))}, TypeError, "lc.matrix"),
        ({"pattern": lc.compile(lc.causal(), 8)}, TypeError, "layout.pattern"),
        ({"pattern": lc.layers(lc.full(), lc.causal())}, ValueError, "pass layer="),
        ({"dropout": 1.5}, ValueError, "between 0 and 1"),
        ({"scale": math.nan}, ValueError, "scale must be finite"),
        ({"softcap": 0}, ValueError, "softcap must be positive"),
        ({"backend": "flash"}, ValueError, "got 'flash'"),
    ],
)
def test_bad_settings_are_refused_when_the_module_is_made(settings, error, message):
    with pytest.raises(error, match=message):
        MultiheadAttention(**{"embed_dim": WIDTH, "num_heads": HEADS, "pattern": PATTERN} | settings)


@pytest.mark.parametrize("name", ["add_bias_kv", "add_zero_attn"])
def test_from_torch_refuses_extra_keys(name):
    with pytest.raises(NotImplementedError, match=name):
        MultiheadAttention.from_torch(nn.MultiheadAttention(WIDTH, HEADS, **{name: True}), PATTERN)


def test_from_torch_refuses_a_subclass_whose_forward_would_be_lost():
    class Rotary(nn.MultiheadAttention):
        pass

    with pytest.raises(TypeError, match="got Rotary"):
        MultiheadAttention.from_torch(Rotary(WIDTH, HEADS), PATTERN)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"need_weights": True}, NotImplementedError, "need_weights"),
        ({"average_attn_weights": False}, NotImplementedError, "average_attn_weights"),
        ({"mask": torch.ones(5, 5)}, TypeError, "unexpected keyword argument 'mask'"),
        ({"key": None}, TypeError, "key must be a tensor"),
        ({"query": torch.ones(5, WIDTH)}, ValueError, r"\[tokens, batch, features\] .* got \[5, 64\]"),
        ({"value": torch.ones(5, 2, 8)}, ValueError, "64, 64 and 64 features"),
        ({"value": torch.ones(4, 2, WIDTH)}, ValueError, "same batch size and length"),
        ({"query": torch.ones(2, 5, WIDTH)}, ValueError, "batch_first=False"),
        ({"key_padding_mask": torch.ones(2, 5, dtype=torch.int64)}, TypeError, "must be bool .* got torch.int64"),
        ({"key_padding_mask": torch.ones(5, 2) > 0}, ValueError, r"\[batch, keys\] = \[2, 5\], got \[5, 2\]"),
        ({"key_padding_mask": torch.ones(2, 5).tril()}, ValueError, "key_padding_mask holds only 0 and 1"),
        ({"attn_mask": torch.ones(5, 5).tril()}, ValueError, "attn_mask holds only 0 and 1"),
        ({"attn_mask": torch.ones(5, 5, dtype=torch.uint8)}, TypeError, "attn_mask must be bool"),
        ({"attn_mask": torch.zeros(2, 5, 5)}, ValueError, r"\[4, 5, 5\], got \[2, 5, 5\]"),
        ({"attn_mask": torch.zeros(5, 5, device="meta")}, ValueError, "attn_mask must be on cpu"),
    ],
)
def test_bad_calls_are_refused_by_name(arguments, error, message):
    x = torch.randn(5, 2, WIDTH)
    with pytest.raises(error, match=message):
        MultiheadAttention(WIDTH, HEADS, PATTERN)(**{"query": x, "key": x, "value": x} | arguments)


def test_nested_tensors_take_no_masks_and_jagged_ones_are_refused():
    sparse, rows = MultiheadAttention(WIDTH, HEADS, PATTERN), [torch.randn(3, WIDTH), torch.randn(5, WIDTH)]
    nested, jagged = (torch.nested.nested_tensor(rows, layout=layout) for layout in (torch.strided, torch.jagged))
    with pytest.raises(ValueError, match="cannot go with attn_mask"):
        sparse(nested, nested, nested, attn_mask=torch.zeros(5, 5))
    with pytest.raises(TypeError, match="jagged"):
        sparse(jagged, jagged, jagged)


@pytest.mark.filterwarnings("ignore:All-NaN slice")
def test_a_mask_of_zeros_and_ones_that_the_host_cannot_see_gives_nan(target, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    _, sparse = dense_and_sparse(backend=target.backend, device=target.device)
    x, padding = torch.randn(TOKENS, WIDTH, device=target.device), padding_after(50, device=target.device)[0]
    assert sparse(x, x, x, padding.float())[0].isnan().all()
    assert sparse(x, x, x, additive(padding))[0].isfinite().all()
