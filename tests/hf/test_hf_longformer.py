"""Longformer: its own windows, each sample's global tokens, and their separate projections."""

import copy
import functools
import pickle

import pytest
import torch

import layoutc as lc
import oracle
from hf_models import PER_LAYER, SINKS, Reads, assert_same, build, gradients, hf, padded, texts
from random_specs import to_pattern
from sweeps import sweep
from targets import TRITON_CUDA, TRITON_INTERPRETED, only_on

ROWS = texts(21, 13, 9)


def batch(side, rows=ROWS):
    """Tokens below 10 are global, but not in the last row. Padding is flagged too, which must not count."""
    inputs = padded(rows, side)
    flags = inputs["input_ids"] < 10
    flags[-1] = False
    return {
        "input_ids": inputs["input_ids"],
        "attention_mask": inputs["attention_mask"],
        "global_attention_mask": flags.long(),
    }


def dense_attention(layer, spec, hidden, attention_mask, **_):
    """In a layer's place, with the oracle's pairs counted from each row's first real token."""
    out = torch.zeros_like(hidden)
    for row, marks in enumerate(attention_mask):
        x, is_global = hidden[row, marks >= 0], marks[marks >= 0] > 0
        index = torch.arange(len(x))
        allowed = torch.from_numpy(oracle.allowed(spec, len(x), len(x), heads=layer.num_heads, layer=layer.layer_id))
        near = (index[:, None] - index).abs() <= layer.one_sided_attn_window_size
        results = []
        for suffix, mask in (("_global", allowed), ("", allowed & (near | is_global))):
            projected = (getattr(layer, name + suffix)(x) for name in ("query", "key", "value"))
            q, k, v = (each.unflatten(1, (layer.num_heads, -1)).transpose(0, 1) for each in projected)
            results.append(torch.nn.functional.scaled_dot_product_attention(q, k, v, mask).transpose(0, 1).flatten(1))
        out[row, marks >= 0] = torch.where(is_global[:, None], *results)
    return (out,)


def assert_alike(model, reference, inputs):
    actual, expected = model(**inputs).logits, reference(**inputs).logits
    assert_same(actual, expected)
    assert_same(gradients(model, actual), gradients(reference, expected))


@pytest.mark.parametrize("how", ["right", "left", "no global tokens"])
def test_a_full_pattern_changes_nothing(how):
    inputs = {"input_ids": ROWS[0][None]} if how == "no global tokens" else batch(how)
    assert_alike(hf.apply(build("longformer"), lc.full()), build("longformer"), inputs)


@pytest.mark.parametrize(
    "case", sweep([(PER_LAYER, "left"), (SINKS, "left"), (SINKS, "right"), ({"heads": [SINKS, "causal"]}, "left")])
)
def test_the_pattern_narrows_local_and_global_attention(case):
    (spec, side), reference = case, build("longformer")
    for layer in reference.longformer.encoder.layer:
        layer.attention.self.forward = functools.partial(dense_attention, layer.attention.self, spec)
    assert_alike(hf.apply(build("longformer"), to_pattern(spec)), reference, batch(side))


@pytest.mark.long
@only_on(TRITON_INTERPRETED, TRITON_CUDA)
def test_the_kernels_serve_it(target):
    model, reference = (build("longformer").to(target.device) for _ in range(2))
    inputs = {name: tensor.to(target.device) for name, tensor in batch("left").items()}
    assert_alike(hf.apply(model, lc.full(), backend=target.backend), reference, inputs)


def test_dropout_is_drawn_in_training_only():
    model, inputs = hf.apply(build("longformer", hidden_dropout_prob=0.0), lc.full()), batch("right")
    assert torch.equal(model(**inputs).logits, model(**inputs).logits)
    assert not torch.allclose(model.train()(**inputs).logits, model(**inputs).logits, atol=0.01)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_has_the_pattern_and_its_own_life(duplicate):
    model, inputs = hf.apply(build("longformer"), to_pattern(SINKS)), batch("right")
    twin, expected = duplicate(model), model(**inputs).logits
    assert torch.equal(twin(**inputs).logits, expected)
    assert torch.equal(hf.remove(twin)(**inputs).logits, build("longformer")(**inputs).logits)
    assert torch.equal(model(**inputs).logits, expected)


def test_only_the_model_itself_reads_the_device_and_no_square_is_built():
    model, inputs = hf.apply(build("longformer"), to_pattern(SINKS)), batch("left", texts(300, 200))
    with Reads() as reads:
        model(**inputs)
    assert reads.count == 1
    assert reads.largest < 300 * 300


def test_what_is_refused():
    model, ids = hf.apply(build("longformer"), lc.full()), ROWS[0][None, :4]
    with pytest.raises(NotImplementedError, match="output_attentions"):
        model(ids, output_attentions=True)
    with pytest.raises(NotImplementedError, match=r"packed documents .* in Longformer"):
        model.longformer(ids, cu_seq_lens_q=torch.tensor([0, 2, 4]))
    with pytest.raises(RuntimeError, match=r"packed documents .* in Longformer"):
        model(ids, position_ids=torch.tensor([[1, 2, 1, 2]]))
    with pytest.raises(RuntimeError, match=r"left padding .* a negative `at`"):
        hf.apply(model, lc.columns(at=[-1]))(**batch("left"))
    layer = hf.remove(model).longformer.encoder.layer[0].attention.self
    layer.forward = layer.forward
    with pytest.raises(NotImplementedError, match="cannot serve LongformerForMaskedLM"):
        hf.apply(model, lc.full())
