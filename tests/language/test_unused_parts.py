"""A part of a pattern that can have no effect is warned of once, at the caller's line, and the result is kept."""

import contextlib
import warnings

import pytest
import torch

import layoutc as lc
from layoutc.backends import prepare
from layoutc.language import unused
from layoutc.layout import cache

A, B, C, D = (lc.window(last=keys) for keys in (2, 3, 4, 5))
PREFIX = lc.load("prefix_lm", prefix=4)
BOTH_SIDES = lc.window(before=2, after=2)
SINKS = lc.columns(first=4)


@pytest.fixture(autouse=True)
def nothing_warned_yet(monkeypatch, cache_folder):
    monkeypatch.setattr(unused, "_warned", set())
    prepare._warn_of_unused_heads.cache_clear()


@contextlib.contextmanager
def warns_once(text):
    """None expects silence."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield
    ours = [warning for warning in caught if str(warning.message).startswith("layoutc: ")]
    found = [(warning.category, warning.filename, text in str(warning.message)) for warning in ours if text]
    assert (found if text else ours) == ([(UserWarning, __file__, True)] if text else [])


@pytest.fixture
def models():
    return pytest.importorskip("hf_models")


@pytest.mark.parametrize(
    ("pattern", "text"),
    [
        (lc.heads(A, B, C), "a `heads` list has 3 entries for 2 heads, so entry 2"),
        (lc.heads(A, B, A, C), "entry 3"),
        (SINKS | ~lc.block(2, lc.heads(A, B, C)), "entry 2"),
        (lc.heads(A, lc.heads(B, C, D)), "entry 2"),
        (lc.heads(A, lc.heads(B, C, B)), "entry 2"),
        (lc.layers(A, lc.heads(A, B, C)), "entry 2"),
        (lc.layers(lc.heads(A, B, C), A), None),
        (lc.heads(A, B), None),
        (lc.heads(A, B, B, A), None),
        (lc.narrow_heads(lc.heads(A, lc.random(1, per_head=True), lc.heads(B, C, D), D), 1, 3), None),
        (lc.load("fixed_per_head"), None),
        (lc.load("gemma3"), None),
    ],
)
def test_a_heads_list_for_two_heads(pattern, text):
    with warns_once(text):
        for length in (8, 9):
            lc.compile(pattern, length, heads=2, layer=1)


def test_the_default_of_one_head_is_silent():
    with warns_once(None):
        lc.compile(lc.load("axial"), 8)
        lc.estimate(lc.load("axial"), 64)


def test_a_warm_disk_cache_does_not_hide_the_warning(monkeypatch):
    with warns_once("`heads` list"):
        lc.compile(lc.heads(A, B, C), 8, heads=2)
    cache.clear_memory()
    unused._warned.clear()
    monkeypatch.delattr("layoutc.compiler.planner.Planner")
    with warns_once("`heads` list"):
        lc.compile(lc.heads(A, B, C), 8, heads=2)


@pytest.mark.parametrize("how", ["plain", "staged", "packed", "decoding", "module"])
def test_attention_warns_once_for_all_layers_and_keeps_its_result(how):
    k = torch.randn(1, 2, 13, 8)
    q = k[:, :, -1:] if how == "decoding" else k
    options = {"staged": {"backend": "staged"}, "packed": {"cu_seqlens": torch.tensor([0, 5, 13])}}.get(how, {})
    pattern = lc.layers(lc.heads(A, B, C), lc.heads(A, B, D))
    with warns_once("3 entries for 2 heads"):
        for layer in (0, 1):
            if how == "module":
                out = lc.nn.SparseSelfAttention(pattern, layer=layer)(q, k, k)
            else:
                out = lc.attention(q, k, k, pattern, layer=layer, **options)
            assert torch.equal(out, lc.attention(q, k, k, lc.heads(A, B), **options))


def test_a_call_with_one_head_warns_too():
    x = torch.randn(1, 13, 8)
    with warns_once("2 entries for 1 head,"):
        assert torch.equal(lc.attention(x, x, x, lc.heads(C, D)), lc.attention(x, x, x, C))


@pytest.mark.parametrize("heads", [1, 2])
def test_a_module_that_knows_its_heads_warns_when_it_is_made(heads):
    x = torch.randn(5, 8)
    with warns_once(f"3 entries for {heads} head"):
        modules = [lc.nn.MultiheadAttention(8, heads, lc.heads(A, B, C)) for _ in range(2)]
    with warns_once(None):
        modules[0](x, x, x, is_causal=True)


@pytest.mark.parametrize(
    ("pattern", "text"),
    [
        (PREFIX, "what it adds to `causal`"),
        (lc.causal() | lc.block(4, lc.window(last=1)), "what it adds to `causal`"),
        (PREFIX & lc.chunks(4), "what it adds to `causal`"),
        (lc.load("longformer"), "a `window` with `after`"),
        (lc.heads(A, lc.block(2, BOTH_SIDES)), "a `window` with `after`"),
        (A | lc.global_(first=2), "`global` with `first`"),
        (lc.neighborhood([2, 3], [1, 3]), "a `neighborhood`"),
        (~lc.causal(), "the complement of `causal`"),
        *((omits, None) for omits in (lc.full(), SINKS, lc.stride(2), lc.chunks(2), A | SINKS, lc.random(2))),
        *((lc.load(name), None) for name in ("streaming", "strided", "fixed", "phi3_small", "axial")),
        (lc.block(2, A), None),
        (A | lc.rows(every=3), None),
        (lc.causal() | A, None),
        (lc.layers(A, lc.causal()) | SINKS, None),
        (lc.layers(BOTH_SIDES, A), None),
        (lc.full() - BOTH_SIDES, None),
        (PREFIX & lc.causal(), None),
        (lc.block(2, BOTH_SIDES & lc.causal()), None),
    ],
)
def test_looking_ahead_on_purpose_under_is_causal(pattern, text):
    module, x = lc.nn.MultiheadAttention(8, 2, pattern, layer=1), torch.randn(6, 8)
    with warns_once(None):
        module(x, x, x)
    with warns_once(text):
        outputs = [module(x, x, x, is_causal=True)[0] for _ in range(2)]
    module.pattern = pattern & lc.causal()
    assert torch.equal(outputs[0], module(x, x, x)[0])


@pytest.mark.parametrize(("pattern", "text"), [(PREFIX, "is_causal=True"), (lc.heads(A, B, C), "`heads` list")])
def test_compiled_code_warns_within_one_graph(pattern, text):
    module, x = lc.nn.MultiheadAttention(8, 2, A), torch.randn(7, 8)
    module.pattern = pattern
    torch.compiler.reset()
    with pytest.warns(UserWarning, match=text):
        out, _ = torch.compile(module, fullgraph=True, backend="eager")(x, x, x, is_causal=True)
    torch.compiler.reset()
    assert torch.equal(out, module(x, x, x, is_causal=True)[0])


@pytest.mark.parametrize(
    ("pattern", "text"),
    [
        (lc.layers(A, B, C), "a `layers` list has 3 entries for 2 layers, so entry 2"),
        (lc.heads(A, SINKS | lc.layers(A, B, C)), "`layers` list"),
        (lc.layers(A, B, A), None),
        (lc.heads(A, A, A, A, lc.layers(B, C)), "5 entries for 4 heads"),
        (lc.heads(A, B, C, D), None),
        (PREFIX, "the model is causal"),
        (lc.layers(A, BOTH_SIDES), "a `window` with `after`"),
        (lc.layers(A, lc.causal()) | SINKS, None),
    ],
)
def test_apply_warns_and_the_model_does_not_again(pattern, text, models):
    model = models.build("llama")
    with warns_once(text):
        models.hf.apply(model, pattern)
    with warns_once(None):
        model.generate(models.texts(5)[0][None], max_new_tokens=2)


def test_what_any_stack_uses_is_in_use(models):
    model = models.build("bart", encoder_layers=3, decoder_attention_heads=2)
    with warns_once(None):
        models.hf.apply(model, lc.layers(PREFIX, B, C))
        models.hf.apply(model.get_encoder(), lc.heads(A, B, C))
        models.hf.apply(models.build("bert"), PREFIX)
        models.hf.apply(models.build("llama", is_causal=False), PREFIX)
    for pattern, text in ((PREFIX, "is causal"), (lc.layers(A, B, C), "2 layers"), (lc.heads(A, B, C), "2 heads")):
        with warns_once(text):
            models.hf.apply(model.get_decoder(), pattern)


def test_flagged_rows_look_ahead_and_flagged_columns_do_not():
    found = [unused.look_ahead(A | node(input="g"), None) for node in (lc.rows, lc.global_, lc.columns)]
    assert found == ["`rows` with `input`", "`global` with `input`", None]
