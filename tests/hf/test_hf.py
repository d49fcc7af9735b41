"""Models under a pattern give what each text gives alone under dense attention with the pattern's mask."""

import inspect

import pytest
import torch

import layoutc as lc
from hf_models import (
    PER_LAYER,
    RELATIVE,
    SINKS,
    alone,
    assert_same,
    build,
    gradients,
    greedy,
    hf,
    masked,
    packed,
    padded,
    pair,
    texts,
    transformers,
    uncached_logits,
)
from random_specs import to_pattern
from targets import TRITON_CUDA, TRITON_INTERPRETED, only_on

pytestmark = pytest.mark.filterwarnings("ignore:.*the pattern looks ahead")

DECODERS = ["llama", "gpt2", "mistral", "gemma2", "gpt_oss", "llama4", "deepseek"]
ENCODERS = ["bert", "modernbert"]
SPECS = pytest.mark.parametrize("spec", [SINKS, RELATIVE, PER_LAYER], ids=["sinks", "relative", "per-layer"])


@pytest.mark.parametrize("name", DECODERS + ENCODERS)
def test_a_full_pattern_changes_nothing(name):
    model, rows = build(name), texts(17)
    expected = alone(model, rows)
    assert_same(alone(hf.apply(model, lc.full()), rows), expected)


@SPECS
@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("name", DECODERS + ENCODERS)
def test_padded_rows(name, side, spec):
    (model, reference), rows = pair(name, spec), texts(17, 10, 1)
    inputs = padded(rows, side)
    logits = model(**inputs).logits
    assert logits.isfinite().all()
    assert_same(logits[inputs["attention_mask"] == 1], alone(reference, rows))


def test_the_pattern_shows_in_the_reference():
    rows = texts(17)
    dense = alone(build("llama"), rows)
    for spec in (SINKS, RELATIVE, PER_LAYER):
        assert (alone(pair("llama", spec)[1], rows) - dense).abs().max() > 0.1 * dense.abs().max()


@pytest.mark.parametrize(
    "spec",
    [
        {"heads": [SINKS, RELATIVE, "full"]},
        {"all": [{"not": {"layers": [RELATIVE, {"stride": {"every": 2}}]}}, SINKS]},
        {"layers": [SINKS, RELATIVE], "block": 2},
    ],
)
def test_nested_heads_and_layers(spec):
    (model, reference), rows = pair("llama", {"any": [spec, {"window": {"last": 1}}]}), texts(17, 10)
    inputs = padded(rows, "left")
    assert_same(model(**inputs).logits[inputs["attention_mask"] == 1], alone(reference, rows))


def test_a_gap_in_the_mask_hides_keys_and_keeps_their_positions():
    (model, reference), (text,) = pair("llama"), texts(17)
    mask = torch.ones(1, 17).index_fill(1, torch.tensor([1, 8, 9]), 0)
    assert_same(model(text[None], mask).logits, reference(text[None], mask).logits)


def test_a_pattern_that_depends_on_the_length_spans_the_padded_row():
    model, reference = pair("bert", {"any": [SINKS, {"columns": {"at": [-4]}}]})
    inputs = padded(texts(17, 15), "right")
    assert_same(model(**inputs).logits, reference(**inputs).logits)


@pytest.mark.parametrize("how", ["left", "packed"])
@pytest.mark.parametrize("name", ["bert", pytest.param("llama", marks=pytest.mark.long)])
@pytest.mark.parametrize("node", [{"random": {"per_row": 2}}, {"global": {"at": [-2]}}], ids=["random", "from the end"])
def test_draws_and_positions_from_the_end_follow_each_text(node, name, how):
    (model, reference), rows = pair(name, {"any": [SINKS, node]}), texts(17, 10)
    inputs = packed(rows) if how == "packed" else padded(rows, how)
    assert_same(model(**inputs).logits[inputs["input_ids"] != 0], alone(reference, rows))


@pytest.mark.parametrize("name", ["llama", "gpt2", "gemma2"])
@pytest.mark.parametrize("pattern", [lc.full(), lc.window(before=2, after=9), lc.block(4, lc.causal())], ids=str)
def test_a_causal_model_never_sees_ahead(name, pattern):
    model, (text,) = hf.apply(build(name), pattern), texts(12)
    changed = torch.cat([text[:6], text[6:] - 1])
    assert torch.equal(alone(model, [text])[:6], alone(model, [changed])[:6])


def test_is_causal_false_lets_a_decoder_see_ahead():
    (model, reference), (text,) = pair("llama"), texts(12)
    both_ways = model(text[None], is_causal=False).logits
    assert_same(both_ways, reference(text[None], is_causal=False).logits)
    assert (both_ways - model(text[None]).logits).abs().max() > 0.1


@pytest.mark.parametrize("name", ["llama", "gpt2", "gemma2", "gpt_oss", "bert", "modernbert"])
@pytest.mark.parametrize("how", ["no cache", "default cache", "all-ones mask", "cu_seq_lens", "cu_seq_lens alone"])
def test_packed_documents(name, how):
    (model, reference), documents = pair(name), texts(9, 1, 8, 11, 7)
    inputs = packed(documents[:3], documents[3:])
    boundaries = torch.tensor([0, 9, 10, 18, 29, 36], dtype=torch.int32)
    inputs |= {
        "no cache": {"use_cache": False},
        "default cache": {},
        "all-ones mask": {"attention_mask": torch.ones(2, 18, dtype=torch.long)},
        "cu_seq_lens": {"cu_seq_lens_q": boundaries, "cu_seq_lens_k": boundaries, "max_length_q": 11},
        "cu_seq_lens alone": {"cu_seq_lens_q": boundaries, "position_ids": None},
    }[how]
    if how == "cu_seq_lens alone" and name in ("gpt2", "bert"):
        pytest.skip("absolute position embeddings need position_ids")
    assert_same(model(**inputs).logits.flatten(0, 1), alone(reference, documents))


@pytest.mark.parametrize("side", ["left", "right"])
def test_packed_rows_with_padding(side):
    (model, reference), documents = pair("llama"), texts(9, 8, 7, 6)
    rows = [packed(documents[:2]), packed(documents[2:])]
    inputs = padded([row["input_ids"][0] for row in rows], side)
    real = inputs["attention_mask"] == 1
    inputs["position_ids"][real] = torch.cat([row["position_ids"][0] for row in rows])
    assert_same(model(**inputs).logits[real], alone(reference, documents))


def test_packing_is_found_when_forward_is_called_directly():
    (model, reference), documents = pair("llama"), texts(9, 8)
    hidden = model.model.forward(**packed(documents)).last_hidden_state
    assert_same(model.lm_head(hidden)[0], alone(reference, documents))


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize(
    ("name", "spec"),
    [*((name, SINKS) for name in DECODERS), ("llama", PER_LAYER), ("mistral", PER_LAYER), ("gemma2", RELATIVE)],
)
def test_generate_with_left_padding(name, spec, cache):
    chunked = inspect.signature(transformers.masking_utils.create_chunked_causal_mask)
    if (name, cache) == ("llama4", "static") and "block_sequence_ids" not in chunked.parameters:
        pytest.skip("this release of transformers cannot give chunked attention a static cache")
    (model, reference), rows = pair(name, spec), texts(11, 4, 1)
    tokens, logits = greedy(model, rows, cache_implementation=cache)
    assert_same(logits, uncached_logits(reference, rows, tokens))


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("name", ["llama", "gemma2"])
@pytest.mark.parametrize("chunk", [3, 10])
def test_chunked_prefill(name, chunk, cache):
    (model, reference), rows = pair(name), texts(25, 11)
    tokens, logits = greedy(model, rows, 3, cache_implementation=cache, prefill_chunk_size=chunk)
    assert_same(logits, uncached_logits(reference, rows, tokens))


def test_speculative_decoding_rolls_the_cache_back():
    (model, reference), rows = pair("llama"), [texts(6)[0].repeat(3)]
    tokens, logits = greedy(model, rows, assistant_model=build("llama"))
    assert_same(logits, uncached_logits(reference, rows, tokens))


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_beam_search(cache):
    (model, reference), rows = pair("llama"), texts(11, 4)
    tokens, _ = greedy(model, rows, num_beams=3, cache_implementation=cache)
    for row, found in zip(rows, tokens, strict=True):
        assert torch.equal(found, greedy(reference, [row], num_beams=3, use_cache=False)[0][0])


@pytest.mark.parametrize("name", ["bart", "t5"])
@pytest.mark.parametrize("target_length", [12, 7], ids=["as many queries as keys", "fewer"])
@pytest.mark.parametrize("part", ["", "encoder", "decoder"])
def test_encoder_and_decoder_follow_the_pattern_and_cross_attention_is_dense(name, target_length, part):
    model = build(name)
    reference = masked(model, PER_LAYER, within=part)
    hf.apply(getattr(model, f"get_{part}")() if part else model, to_pattern(PER_LAYER))
    inputs = padded(texts(12, 8), "right") | {"decoder_input_ids": torch.stack(texts(target_length, target_length))}
    del inputs["position_ids"]
    assert_same(model(**inputs).logits, reference(**inputs).logits)


@pytest.mark.parametrize("name", ["bart", "t5"])
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_an_encoder_decoder_generates(name, cache):
    (model, reference), rows = pair(name), texts(12, 12)
    assert_same(greedy(model, rows, cache_implementation=cache)[1], greedy(reference, rows, use_cache=False)[1])


def test_cross_attention_keeps_its_soft_cap():
    inputs = padded(texts(12, 8), "right") | {"decoder_input_ids": torch.stack(texts(9, 9))}
    model, reference = pair("t5gemma", initializer_range=0.3)
    assert_same(model(**inputs).logits, reference(**inputs).logits)


def test_position_bias_serves_a_packed_row():
    (model, reference), documents = pair("t5"), texts(9, 7)
    hidden = model.encoder(torch.cat(documents)[None], cu_seq_lens_q=torch.tensor([0, 9, 16]))[0]
    assert_same(hidden, torch.cat([reference.encoder(text[None])[0] for text in documents], 1))
    with pytest.raises(NotImplementedError, match="position_bias with packed documents only in a batch of 1"):
        model.encoder(torch.stack(texts(4, 4)), cu_seq_lens_q=torch.tensor([0, 1, 4, 8]))


def test_values_may_be_wider_than_keys():
    (model, reference), rows = pair("deepseek", v_head_dim=16), texts(12)
    assert_same(alone(model, rows), alone(reference, rows))


def test_a_vision_transformer_has_no_mask_at_all():
    spec = {"neighborhood": {"grid": [4, 4], "size": [3, 3]}}
    model, pixels = build("siglip"), torch.randn(2, 3, 16, 16)
    expected = masked(model, spec)(pixels).last_hidden_state
    assert_same(hf.apply(model, to_pattern(spec))(pixels).last_hidden_state, expected)


@pytest.mark.parametrize("name", ["gpt2", "bert"])
def test_added_cross_attention_is_dense(name):
    model, reference = pair(name, add_cross_attention=True, is_decoder=True)
    inputs = {"input_ids": torch.stack(texts(12, 12)), "encoder_hidden_states": torch.randn(2, 12, 32)}
    inputs["encoder_attention_mask"] = padded(texts(12, 5), "left")["attention_mask"]
    assert_same(model(**inputs).logits, reference(**inputs).logits)


@pytest.mark.parametrize(
    ("name", "argument"), [("gemma2", "softcap"), ("gpt_oss", "s_aux"), ("t5", "position_bias"), ("gemma2", "scaling")]
)
def test_dropping_an_argument_would_show(name, argument, monkeypatch):
    (model, reference), (text,) = pair(name), texts(17)
    inputs = {"input_ids": text[None], "labels": text[None]}
    expected = reference(**inputs).logits
    assert_same(model(**inputs).logits, expected)

    def forgetful(*arguments, **options):
        return hf.attention.attend(*arguments, **options | {argument: None})

    monkeypatch.setitem(hf.models.AttentionInterface._global_mapping, "layoutc", forgetful)
    assert (model(**inputs).logits - expected).abs().max() > 0.01 * expected.abs().max()


@pytest.mark.parametrize("name", ["llama", "gemma2", "gpt_oss", "bert"])
@pytest.mark.parametrize("how", ["left", "packed"])
def test_gradients(name, how):
    (model, reference), rows = pair(name), texts(14, 8)
    inputs = packed(rows) if how == "packed" else padded(rows, how)
    actual = gradients(model, model(**inputs).logits[inputs["input_ids"] != 0])
    assert_same(actual, gradients(reference, alone(reference, rows)))


def test_position_bias_gets_its_gradient():
    inputs = {"input_ids": torch.stack(texts(12, 12)), "decoder_input_ids": torch.stack(texts(9, 9))}
    tables = []
    for model in pair("t5"):
        gradients(model, model(**inputs).logits)
        tables.append(model.decoder.block[0].layer[0].SelfAttention.relative_attention_bias.weight.grad)
    assert_same(*tables)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("how", ["left", "packed"])
def test_dropout_is_drawn_in_training_and_survives_checkpointing(how, reentrant):
    model, _ = pair("gpt2", attn_pdrop=0.3, resid_pdrop=0.0, embd_pdrop=0.0)
    inputs = (packed(texts(14, 8)) if how == "packed" else padded(texts(14, 8), how)) | {"use_cache": False}

    def step(seed):
        torch.manual_seed(seed)
        return gradients(model, model(**inputs).logits)

    assert torch.equal(step(1), step(2))
    model.train()
    expected = step(1)
    assert (step(2) - expected).abs().max() > 0.1 * expected.abs().max()
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_same(step(1), expected)


def assert_as_accurate(actual, rounded, exact):
    """Twice the mean error of the model's own attention in that precision."""
    assert (actual.float() - exact).abs().mean() <= 2 * (rounded.float() - exact).abs().mean()


@pytest.mark.parametrize("name", ["llama", "gpt_oss"])
@pytest.mark.parametrize("how", [torch.float16, torch.bfloat16, "autocast"], ids=str)
def test_half_precision(name, how):
    (model, reference), rows = pair(name), texts(17, 10)
    exact, inputs = alone(reference, rows), padded(rows, "left")
    if how != "autocast":
        model, reference = model.to(how), reference.to(how)
    with torch.autocast("cpu", enabled=how == "autocast"):
        assert_as_accurate(model(**inputs).logits[inputs["attention_mask"] == 1], alone(reference, rows), exact)


@only_on(TRITON_INTERPRETED, TRITON_CUDA)
def test_the_kernels_serve_a_model(target):
    model, rows = build("llama", num_hidden_layers=1, num_attention_heads=2, num_key_value_heads=1), texts(14, 9)
    reference = masked(model, SINKS).to(target.device)
    hf.apply(model.to(target.device), to_pattern(SINKS), backend=target.backend)
    inputs = {name: tensor.to(target.device) for name, tensor in packed(rows).items()}
    assert_same(gradients(model, model(**inputs).logits[0]), gradients(reference, alone(reference, rows)))
    for cache in ("dynamic", "static"):
        tokens, logits = greedy(model, rows, 3, cache_implementation=cache, disable_compile=True)
        assert_same(logits, uncached_logits(reference, rows, tokens))


@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "how"),
    [
        ("llama", "packed"),
        *(
            pytest.param(*case, marks=pytest.mark.long)
            for case in (("gemma2", "plain"), ("llama", "left"), ("bert", "cu_seq_lens"))
        ),
    ],
)
def test_compiles_to_one_graph(name, how, compiled):
    (model, reference), rows = pair(name, PER_LAYER), texts(14) if how == "plain" else texts(14, 8)
    inputs = {"input_ids": rows[0][None]} if how == "plain" else padded(rows, how) if how == "left" else packed(rows)
    if how == "left":
        del inputs["position_ids"]
    if how == "cu_seq_lens":
        inputs["cu_seq_lens_q"] = torch.tensor([0, 14, 22])
    logits = compiled(model)(**inputs, use_cache=False).logits[inputs["input_ids"] != 0]
    assert_same(gradients(model, logits), gradients(reference, alone(reference, rows)))


@pytest.mark.long
@pytest.mark.parametrize(
    ("spec", "backend"), [({"columns": {"at": [-9]}}, "auto"), ({"random": {"per_row": 9}}, "staged")]
)
def test_compiled_right_padding_needs_no_starts(spec, backend, compiled):
    model, inputs = hf.apply(build("bert"), to_pattern(spec), backend=backend), padded(texts(14, 8), "right")
    del inputs["position_ids"]
    assert_same(compiled(model)(**inputs).logits, model(**inputs).logits)


@pytest.mark.long
def test_compiles_with_checkpointing(compiled):
    (model, reference), rows = pair("gpt2", attn_pdrop=0.0, resid_pdrop=0.0, embd_pdrop=0.0), texts(14, 8)
    model.train().gradient_checkpointing_enable()
    logits = compiled(model)(**packed(rows), use_cache=False).logits[0]
    assert_same(gradients(model, logits), gradients(reference, alone(reference, rows)))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_generate_compiles_its_step_once(device, compiled):
    """On a GPU this is transformers' default for a static cache: Inductor, and CUDA graphs."""
    (model, reference), rows = pair("llama"), texts(11, 4)
    choices = {"backend": "eager", "mode": None} if device == "cpu" else {}
    config = transformers.CompileConfig(fullgraph=True, **choices)
    config._compile_all_devices = True
    graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    tokens, logits = greedy(model.to(device), rows, cache_implementation="static", compile_config=config)
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == graphs + 1
    assert_same(logits, uncached_logits(reference.to(device), rows, tokens))
