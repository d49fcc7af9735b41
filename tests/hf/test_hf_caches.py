"""A cache that slides gives the right logits for as long as it holds every key that is needed, and then raises."""

import pickle
import re

import numpy as np
import pytest
import torch

import oracle
from hf_models import CACHE, alone, assert_same, hf, padded, pair, texts, transformers

pytestmark = pytest.mark.filterwarnings("ignore:.*the pattern looks ahead")

caches = transformers.cache_utils
LENGTH = 16


def window(last):
    return {"window": {"last": last}}


def with_window(node):
    return {"any": [window(3), node]}


SINKS = with_window({"columns": {"first": 2}})
RANDOM = with_window({"random": {"per_row": 1, "among": "past", "per_head": True, "seed": 5}})


def cache_of(*sizes, static=False):
    """A layer that slides for each size, and one that keeps every key for None."""

    def layer(size):
        if size is None:
            return caches.StaticLayer(LENGTH + 4) if static else caches.DynamicLayer()
        return caches.StaticSlidingWindowLayer(LENGTH + 4, size) if static else caches.DynamicSlidingWindowLayer(size)

    return transformers.Cache(layers=list(map(layer, sizes)))


def step(model, inputs, cache, begin, end):
    mask = inputs.get("attention_mask")
    new = {name: inputs[name][:, begin:end] for name in ("input_ids", "position_ids") if name in inputs}
    with torch.no_grad():
        return model(**new, attention_mask=None if mask is None else mask[:, :end], **{CACHE: cache}).logits


def lost_pairs(spec, sizes, real, begin, end, reach="causal"):
    """(layer, row, query, key) for each pair that a step needs and its cache has dropped."""
    lost = set()
    for layer, size in enumerate(sizes):
        dropped = 0 if size is None else max(begin - size + 1, 0)
        for row, is_real in enumerate(real[:, :end].numpy()):
            if is_real.any():
                start = is_real.argmax()
                index, is_real = np.arange(start, end), is_real[start:]
                needed = oracle.allowed({"all": [spec, reach, "causal"]}, len(index), heads=4, layer=layer).any(0)
                needed &= (is_real & (index >= begin))[:, None] & (is_real & (index < dropped))
                lost |= {(layer, row, *map(int, found)) for found in np.argwhere(needed)}
    return lost


def run(model, expected, inputs, spec, sizes, *, static=False, first=3, rest=1, reach="causal"):
    """Holds each step to the oracle. Returns the index of the token at which the cache was refused, if it was."""
    cache, real = cache_of(*sizes, static=static), inputs.get("attention_mask", inputs["input_ids"]) != 0
    for begin, end in zip([0, *range(first, LENGTH, rest)], [*range(first, LENGTH, rest), LENGTH], strict=True):
        if lost := lost_pairs(spec, sizes, real, begin, end, reach):
            with pytest.raises(ValueError, match="Give that layer a cache that keeps every key") as caught:
                step(model, inputs, cache, begin, end)
            named = re.search(r"layer (\d+) has dropped key (\d+)(?: of row (\d+))?.* query (\d+)", str(caught.value))
            assert (int(named[1]), int(named[3] or 0), int(named[4]), int(named[2])) in lost
            return begin
        logits, is_real = step(model, inputs, cache, begin, end), real[:, begin:end]
        assert_same(logits[is_real], expected[:, begin:end][is_real])
    return None


def batch(reference, *lengths):
    """The logits that are expected, and the inputs."""
    rows = texts(*lengths)
    inputs = padded(rows, "left") if len(rows) > 1 else {"input_ids": rows[0][None]}
    logits = [alone(reference, [row]).detach() for row in rows]
    return torch.nn.utils.rnn.pad_sequence(logits, batch_first=True, padding_side="left"), inputs


@pytest.mark.parametrize(
    ("spec", "size", "refused_at"),
    [
        (SINKS, 5, 5),
        (window(6), 6, None),
        (window(7), 6, 6),
        ("causal", 6, 6),
        ({"stride": {"every": 9}}, 4, 9),
        ({"window": {"last": 3, "dilation": 3}}, 6, 6),
        ({"chunks": {"size": 6}}, 6, None),
        ({"chunks": {"size": 7}}, 6, 6),
        ({"block": 3, "window": {"last": 2}}, 6, None),
        ({"block": 3, "window": {"last": 2}}, 5, 5),
        ({"not": {"not": window(5)}}, 5, None),
        (with_window({"columns": {"at": [7]}}), 4, 11),
        (with_window({"rows": {"first": 4}}), 4, None),
        (with_window({"rows": {"at": [10]}}), 4, 10),
        ({"heads": [window(3), window(3), window(3), window(9)]}, 4, 4),
        (with_window({"columns": {"every": 32, "offset": 8, "shift_per_head": -1}}), 4, 9),
        (RANDOM, 8, 10),
    ],
    ids=str,
)
def test_a_cache_serves_until_it_has_dropped_a_key_that_is_needed(spec, size, refused_at):
    model, reference = pair("llama", spec)
    assert run(model, *batch(reference, LENGTH), spec, (size, size)) == refused_at


@pytest.mark.parametrize("static", [False, True], ids=["dynamic", "static"])
@pytest.mark.parametrize(("first", "rest"), [(3, 1), (7, 4)], ids=["tokens", "chunks"])
@pytest.mark.parametrize(
    ("spec", "sizes", "is_refused"),
    [
        ({"layers": [window(4), SINKS]}, (4, None), False),
        ({"layers": [{"chunks": {"size": 4}}, window(7)]}, (4, 7), False),
        ({"layers": [window(4), SINKS]}, (None, 8), True),
        ({"layers": [window(7), window(5)]}, (7, 4), True),
    ],
    ids=str,
)
def test_layers_that_differ_with_left_padding(spec, sizes, is_refused, first, rest, static):
    model, reference = pair("llama", spec)
    refused_at = run(model, *batch(reference, LENGTH, 10), spec, sizes, static=static, first=first, rest=rest)
    assert (refused_at is not None) == is_refused


@pytest.mark.parametrize("static", [False, True], ids=["dynamic", "static"])
@pytest.mark.parametrize(
    ("name", "reach", "sizes", "refused_at"),
    [
        ("mistral", window(6), (6, 6), None),
        ("mistral", window(6), (6, None), None),
        ("mistral", window(6), (6, 5), 5),
        ("llama4", {"layers": [{"chunks": {"size": 6}}, "full"]}, (6, None), None),
        ("llama4", {"layers": [{"chunks": {"size": 6}}, "full"]}, (5, None), 5),
    ],
    ids=str,
)
def test_keys_beyond_the_model_s_own_reach_are_no_loss(name, reach, sizes, refused_at, static):
    model, reference = pair(name, SINKS)
    assert run(model, *batch(reference, LENGTH, 14), SINKS, sizes, static=static, reach=reach) == refused_at


def test_dropped_padding_is_no_loss():
    (model, reference), (text,) = pair("llama", SINKS), texts(10)
    inputs = {name: ids[1:] for name, ids in padded([texts(LENGTH)[0], text], "left").items()}
    expected = torch.nn.functional.pad(alone(reference, [text]), (0, 0, 6, 0))[None]
    assert run(model, expected, inputs, SINKS, (5, 5), first=7) == 11


def test_a_masked_key_in_the_middle_is_no_loss_and_stays_hidden():
    spec = with_window({"columns": {"at": [2]}})
    (model, reference), (text,) = pair("llama", spec), texts(LENGTH)
    inputs = {"input_ids": text[None], "attention_mask": (torch.arange(LENGTH) != 2).long()[None]}
    assert run(model, reference(**inputs).logits, inputs, spec, (3, 3)) is None


def test_the_key_is_found_among_many_tiles():
    model, _ = pair("llama", with_window({"columns": {"at": [133]}}))
    inputs, cache = {"input_ids": texts(400)[0][None]}, cache_of(70, 70)
    step(model, inputs, cache, 0, 202)
    step(model, inputs, cache, 202, 300)
    with pytest.raises(ValueError, match=r"dropped key 133, which the pattern lets query 300 see: .* last 69 tokens"):
        step(model, inputs, cache, 300, 400)


def test_generate_with_chunked_prefill():
    (model, reference), (text,) = pair("llama", window(4)), texts(11)
    options = {"max_new_tokens": 3, "prefill_chunk_size": 3}
    expected = reference.generate(text[None], max_new_tokens=3, use_cache=False)
    assert torch.equal(model.generate(text[None], **{CACHE: cache_of(4, 4)}, **options), expected)
    with pytest.raises(ValueError, match="dropped key 0, which the pattern lets query 3 see"):
        model.generate(text[None], **{CACHE: cache_of(3, 3)}, **options)


def test_a_bias_that_cannot_follow_a_sliding_cache_is_refused():
    model, ids = pair("t5", window(4))[0], texts(6)[0][None]
    cache = transformers.EncoderDecoderCache(cache_of(4, 4), transformers.DynamicCache())
    model(ids, decoder_input_ids=ids, **{CACHE: cache})
    with pytest.raises(NotImplementedError, match="sliding cache in T5Attention"):
        model(ids, decoder_input_ids=ids[:, :1], **{CACHE: cache})


def test_a_window_that_fits_costs_no_search_even_in_an_earlier_pickle(monkeypatch):
    model, reference = pair("llama", window(4))
    for layer in model.model.layers:
        del layer.self_attn._layoutc_layer.farthest
    monkeypatch.delattr(hf.caches, "_check")
    assert run(pickle.loads(pickle.dumps(model)), *batch(reference, LENGTH, 10), window(4), (4, 4)) is None


@pytest.mark.long
def test_compiled_steps_are_checked_as_they_run():
    spec = with_window({"columns": {"at": [7]}})
    model, reference = pair("llama", spec, num_hidden_layers=1)
    (expected, inputs), cache = batch(reference, LENGTH, 14), cache_of(4, static=True)
    del inputs["position_ids"]
    step(model, inputs, cache, 0, 8)
    torch.compiler.reset()
    # This backend drops whatever the result does not depend on.
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    for at in range(8, 11):
        assert_same(step(compiled, inputs, cache, at, at + 1), expected[:, at : at + 1])
    with pytest.raises(ValueError, match="dropped key 7 of row 0"):
        step(compiled, inputs, cache, 11, 12)
    torch.compiler.reset()
