"""`layoutc.hf.Cache`, against transformers' own cache and against models that have none."""

import copy
import itertools
import random

import pytest
import torch

import layoutc as lc
from hf_models import (
    CACHE,
    PER_LAYER,
    SINKS,
    Reads,
    assert_same,
    build,
    greedy,
    hf,
    packed,
    padded,
    pair,
    texts,
    transformers,
    uncached_logits,
)
from sweeps import sweep

STREAMING = lc.window(last=4) | lc.columns(first=2)


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def cached(model, max_tokens=64):
    return {CACHE: hf.Cache(model, max_tokens)}


def streaming_llama():
    return hf.apply(build("llama"), STREAMING)


def random_spec(rng, depth=2):
    if depth and rng.random() < 0.8:
        name = rng.choice(["any", "any", "any", "all", "heads", "heads", "layers"])
        return {name: [random_spec(rng, depth - 1) for _ in range(2)]}
    size = rng.randint(1, 7)
    leaves = [
        {"window": {"last": size, "dilation": rng.choice([1, 1, 2, 3])}},
        {"block": rng.choice([2, 4]), "window": {"last": rng.randint(1, 3)}},
        {"chunks": {"size": size + 1}},
        {"stride": {"every": size + 1}},
        {"columns": {"first": size}},
        {"columns": {"every": size + 2, "shift_per_head": rng.randint(0, 1)}},
    ]
    # The reference has no rule for a query without keys.
    return {"any": [rng.choice(leaves), {"window": {"last": 1}}]}


ON_A_GPU = [pytest.param((seed, "cuda"), marks=pytest.mark.gpu) for seed in range(6)]


@pytest.mark.parametrize("case", [*sweep([(seed, "cpu") for seed in range(60)], quick=3), *ON_A_GPU], ids=str)
def test_random_patterns_generate_as_with_a_full_cache(case):
    rng, device = random.Random(case[0]), case[1]
    model, reference = pair(rng.choice(["llama", "llama", "gpt2", "gemma2"]), random_spec(rng))
    model.to(device), reference.to(device)
    rows, steps = texts(*(rng.randint(1, 50) for _ in range(rng.randint(1, 3)))), rng.randint(10, 30)
    room = max(map(len, rows)) + steps - 1 + rng.choice([0, 0, 40])
    chunk = rng.choice([None, 1, 5, 8, 9, 20])
    tokens, logits = greedy(model, rows, steps, prefill_chunk_size=chunk, **cached(model, room))
    assert torch.equal(tokens, greedy(model, rows, steps)[0])
    assert_same(logits, uncached_logits(reference, rows, tokens))


FAMILIES = ["gpt_oss", "gemma2", "mistral", "llama4", "deepseek", "gpt2"]


@pytest.mark.parametrize("case", sweep(list(itertools.product((SINKS, PER_LAYER), FAMILIES)), quick=2))
def test_the_model_s_own_features_hold(case):
    (model, reference), rows = pair(case[1], case[0]), texts(30, 11)
    tokens, logits = greedy(model, rows, **cached(model))
    assert_same(logits, uncached_logits(reference, rows, tokens))


@pytest.mark.parametrize(
    ("chunk", "device"), [(None, "cpu"), (7, "cpu"), pytest.param(7, "cuda", marks=pytest.mark.gpu)]
)
def test_beams_of_padded_rows(chunk, device):
    model = streaming_llama().to(device)
    inputs = {name: each.to(device) for name, each in padded(texts(26, 4), "left").items() if name != "position_ids"}
    options = {"max_new_tokens": 10, "num_beams": 3, "num_return_sequences": 2, "prefill_chunk_size": chunk}
    options |= {"output_scores": True, "return_dict_in_generate": True}
    ours, full = model.generate(**inputs, **options, **cached(model)), model.generate(**inputs, **options)
    assert torch.equal(ours.sequences, full.sequences)
    assert_same(ours.sequences_scores, full.sequences_scores)


def assistant(drafts):
    model = build("llama", num_hidden_layers=1)
    settings = {"num_assistant_tokens_schedule": "constant", "assistant_confidence_threshold": 0}
    model.generation_config.update(num_assistant_tokens=drafts, **settings)
    return model


@pytest.mark.parametrize("drafts", sweep([8, 1, 3]))
def test_assisted_generation(drafts):
    model, rows = streaming_llama(), texts(30)
    tokens, _ = greedy(model, rows, 14, assistant_model=assistant(drafts), **cached(model))
    assert torch.equal(tokens, greedy(model, rows, 14)[0])


def test_going_back_past_a_dropped_key_raises():
    model, (ids,) = streaming_llama(), texts(50)
    expected, options = model(ids[None]).logits, cached(model)
    model(ids[None], **options)
    for tokens, message in {
        -30: "layer 0 has dropped a key.*num_assistant_tokens",
        -51: "holds 50",
        3: "negative",
    }.items():
        with pytest.raises(ValueError, match=message):
            options[CACHE].crop(tokens)
    for back in (8, 50):
        options[CACHE].crop(-back)
        assert_same(model(ids[None, -back:], **options).logits, expected[:, -back:])


def test_a_crop_that_a_later_layer_refuses_changes_no_layer():
    model, (ids,) = hf.apply(build("llama"), lc.layers(lc.full(), STREAMING)), texts(50)
    model(ids[None, :-1], **(options := cached(model)))
    with pytest.raises(ValueError, match="layer 1 has dropped"):
        options[CACHE].crop(-30)
    assert_same(model(ids[None, -1:], **options).logits, model(ids[None]).logits[:, -1:])


def test_a_quarter_of_dense_heads_takes_under_three_tenths_of_the_cache():
    model = build("llama", num_attention_heads=8, num_key_value_heads=4)
    ids = texts(1024)[0][None]
    dense = sum(layer.keys.nbytes + layer.values.nbytes for layer in model(ids, use_cache=True)[CACHE].layers)
    hf.apply(model, lc.heads([lc.full()] * 2 + [lc.window(last=32) | lc.columns(first=4)] * 6))
    options = cached(model, 1024)
    assert options[CACHE].nbytes == 0
    model(ids, **options)
    assert 0.25 * dense < options[CACHE].nbytes <= 0.3 * dense


def test_a_copy_goes_on_from_a_shared_prefix():
    model, (ids,) = streaming_llama(), texts(30)
    model(ids[None, :20], **(prefix := cached(model)))
    expected, _ = greedy(model, [ids])
    for options in (copy.deepcopy(prefix), prefix):
        assert torch.equal(greedy(model, [ids], **options)[0], expected)


def test_masked_tokens_in_the_middle_and_a_batch_that_changes():
    model, inputs = streaming_llama(), padded(texts(30, 22), "left")
    ids, mask = inputs["input_ids"], inputs["attention_mask"]
    mask[0, [1, 18, 27]] = 0
    expected, options = model(ids, attention_mask=mask).logits, cached(model)
    model(ids[:, :20], attention_mask=mask[:, :20], **options)
    options[CACHE].batch_repeat_interleave(2)
    options[CACHE].batch_select_indices(torch.tensor([3, 0, 2]))
    rows = [1, 0, 1]
    for end in range(21, 31):
        logits = model(ids[rows, end - 1 : end], attention_mask=mask[rows, :end], **options).logits
        assert_same(logits[:, 0], expected[rows, end - 1])


def test_a_step_of_left_padded_rows_sends_the_layers_no_padding(monkeypatch):
    model, seen, attend = streaming_llama(), [], lc.KVCache.attend

    def watch(cache, *tensors, **options):
        seen.append(options.keys() & {"starts", "key_padding_mask"})
        return attend(cache, *tensors, **options)

    monkeypatch.setattr(lc.KVCache, "attend", watch)
    greedy(model, texts(12, 5), 3, **cached(model))
    assert seen == [{"starts"}] * 2 + [set()] * 4


def test_a_step_without_a_mask_reads_nothing_from_the_device(monkeypatch):
    model, (ids,) = streaming_llama(), texts(12)
    model(ids[None], **(options := cached(model)))
    monkeypatch.setattr(lc.KVCache, "attend", lambda _, q, *__, **___: q)
    monkeypatch.setattr(torch.Tensor, "tolist", None)
    with Reads() as reads:
        model(ids[None, :1], position_ids=torch.tensor([[12]]), **options)
    assert reads.count == 0


def test_a_step_whose_mask_hides_nothing_is_still_checked():
    model, (ids,) = streaming_llama(), texts(13)
    model(ids[None, :12], **(options := cached(model)))
    step, ones = ids[None, 12:], torch.ones(1, 13, dtype=torch.int64)
    with pytest.raises(ValueError, match="attention_mask"):
        model(step, attention_mask=ones * torch.arange(1, 14), **options)
    with pytest.raises(NotImplementedError, match="position_ids"):
        model(step, attention_mask=ones, position_ids=torch.tensor([[11]]), **options)
    assert_same(model(step, attention_mask=ones, **options).logits, model(ids[None]).logits[:, 12:])


def test_a_refused_pass_leaves_the_cache_as_it_was():
    model, inputs = streaming_llama(), padded(texts(24, 20), "left")
    ids, mask = inputs["input_ids"], inputs["attention_mask"]
    model(ids[:, :20], attention_mask=mask[:, :20], **(options := cached(model, 24)))
    refused = {
        "max_tokens=24": (ids[:, 19:], torch.cat([mask, mask[:, -1:]], 1)),
        r"began at \[0, 4\], and now at \[0, 0\]": (ids[:, 20:], None),
        "a batch of 2": (ids[:1, 20:], mask[:1]),
        "cached tokens included": (ids[:, 20:], mask[:, 20:]),
    }
    for message, (new, its_mask) in refused.items():
        with pytest.raises(ValueError, match=message):
            model(new, attention_mask=its_mask, **options)
        assert options[CACHE].get_seq_length() == 20
    expected = model(ids, attention_mask=mask).logits[:, 20:]
    assert_same(model(ids[:, 20:], attention_mask=mask, **options).logits, expected)


def test_a_pass_that_fails_in_a_later_layer_is_reported_until_a_reset():
    model, (ids,) = streaming_llama(), texts(12)
    options = cached(model)
    with model.model.layers[1].register_forward_pre_hook(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
        model(ids[None], **options)
    cache = options[CACHE]
    for use in (lambda: model(ids[None], **options), lambda: cache.crop(-1), lambda: cache.reorder_cache([0])):
        with pytest.raises(RuntimeError, match="failed half way"):
            use()
    cache.reset()
    assert_same(model(ids[None], **options).logits, model(ids[None]).logits)


def test_the_pattern_must_stay():
    model, (ids,) = streaming_llama(), texts(12)
    model(ids[None, :8], **(options := cached(model)))
    for change, error, message in (
        (lambda: hf.apply(model, lc.layers(STREAMING, lc.full())), ValueError, "another pattern"),
        (lambda: hf.remove(model), RuntimeError, "Keep the pattern applied"),
        (lambda: build("llama"), RuntimeError, "Keep the pattern applied"),
    ):
        with pytest.raises(error, match=message):
            change()(ids[None, 8:], **options)
    hf.apply(model, lc.columns(first=2) | lc.window(last=4))
    with pytest.raises(RuntimeError, match="call the model itself"):
        model.model.forward(ids[None, 8:], **options)
    assert_same(model(ids[None, 8:], **options).logits, model(ids[None]).logits[:, 8:])


@pytest.mark.parametrize(
    ("name", "message"),
    [("bart", "encoder-decoder"), ("t5", "encoder-decoder"), ("bert", "not causal"), ("deepseek_v32", "indexer")],
)
def test_models_that_it_cannot_serve(name, message):
    with pytest.raises(NotImplementedError, match=message):
        hf.Cache(hf.apply(build(name), STREAMING), 64)


def test_recurrent_layers_are_refused():
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.Lfm2Config(
        vocab_size=50, num_hidden_layers=2, layer_types=["conv", "full_attention"], **sizes
    )
    with pytest.raises(NotImplementedError, match=r"recurrent.*\(conv\)"):
        hf.Cache(hf.apply(transformers.Lfm2ForCausalLM(config), STREAMING), 64)


def test_arguments_that_it_cannot_serve():
    model = build("llama", attention_dropout=0.1)
    with pytest.raises(ValueError, match="no pattern is applied"):
        hf.Cache(model, 64)
    with pytest.raises(TypeError, match="a transformers model"):
        hf.Cache(model.config, 64)
    with pytest.raises(ValueError, match="depends on the length"):
        hf.Cache(hf.apply(model, lc.columns(at=[-1])), 64)
    with pytest.raises(ValueError, match="max_tokens"):
        hf.Cache(hf.apply(model, STREAMING), 0)
    with pytest.raises(NotImplementedError, match="packed documents"):
        model(**packed(texts(5, 6)), **cached(model))
    with pytest.raises(NotImplementedError, match="not causal"):
        model(texts(5)[0][None], is_causal=False, **cached(model))
    with pytest.raises(NotImplementedError, match="dropout"):
        model.train()(texts(5)[0][None], **cached(model))
