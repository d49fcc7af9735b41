"""What `apply` and `remove` do to a model, and what is refused."""

import copy
import itertools
import pickle
import subprocess
import sys

import pytest
import torch

import layoutc as lc
from hf_models import SINKS, Reads, alone, assert_same, build, hf, packed, padded, pair, texts, transformers
from processes import ROOT
from random_specs import to_pattern

pytestmark = pytest.mark.filterwarnings("ignore:.*the pattern looks ahead")

PATTERN = to_pattern(SINKS)
ROWS = texts(14, 9)


def snapshot(model):
    """Every attribute and hook of every module, and every config."""
    return [
        (type(module), sorted(vars(module)), len(module._forward_pre_hooks), len(module._forward_pre_hooks_with_kwargs))
        + ((module.config._attn_implementation, module.config.to_dict()) if hasattr(module, "config") else ())
        for module in model.modules()
    ]


@pytest.mark.parametrize(
    ("name", "implementation"),
    [
        *itertools.product(["llama", "bart", "t5"], ["eager", "sdpa"]),
        ("longformer", "eager"),
        ("deepseek_v32", "eager"),
    ],
)
def test_remove_restores_the_model(name, implementation):
    model, inputs = build(name), {"input_ids": ROWS[0][None], "labels": ROWS[0][None]}
    model.set_attn_implementation(implementation)
    expected, before, weights = model(**inputs).logits, snapshot(model), list(model.state_dict())
    assert hf.apply(hf.apply(model, lc.full()), PATTERN) is model
    assert list(model.state_dict()) == weights
    assert not torch.allclose(model(**inputs).logits, expected, atol=0.01)
    assert hf.remove(model) is model
    assert snapshot(model) == before
    assert torch.equal(model(**inputs).logits, expected)
    with pytest.raises(ValueError, match="no pattern is applied"):
        hf.remove(model)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_has_the_pattern_and_its_own_life(duplicate):
    (model, reference), dense = pair("llama"), alone(build("llama"), ROWS)
    first, second = duplicate(model), duplicate(model)
    hf.remove(first)
    assert torch.equal(alone(first, ROWS), dense)
    assert_same(alone(model, ROWS), alone(reference, ROWS))
    hf.remove(model)
    assert_same(alone(second, ROWS), alone(reference, ROWS))


def test_a_saved_model_is_an_ordinary_one(tmp_path):
    model, reference = pair("llama")
    model.save_pretrained(tmp_path)
    assert "layoutc" not in (tmp_path / "config.json").read_text()
    loaded = type(model).from_pretrained(tmp_path)
    assert_same(alone(loaded, ROWS), alone(build("llama"), ROWS))
    assert_same(alone(hf.apply(loaded, PATTERN), ROWS), alone(reference, ROWS))


def test_models_that_share_a_config_keep_their_own_attention():
    first, reference = pair("mistral")
    second = type(first)(first.config).eval()
    second.load_state_dict(first.state_dict())
    assert_same(alone(second, ROWS), alone(build("mistral"), ROWS))
    hf.apply(second, PATTERN)
    hf.remove(first)
    assert_same(alone(second, ROWS), alone(reference, ROWS))
    hf.remove(second)
    assert first.config._attn_implementation == "eager"


def test_a_wrapped_model_is_found():
    model, reference = build("llama"), pair("llama")[1]
    hf.apply(torch.nn.ModuleDict({"wrapped": model}), PATTERN)
    assert_same(alone(model, ROWS), alone(reference, ROWS))


def test_switching_the_attention_behind_the_pattern_raises():
    model, _ = pair("llama")
    model.set_attn_implementation("sdpa")
    with pytest.raises(RuntimeError, match="switched to 'sdpa'"):
        alone(model, ROWS)
    assert hf.remove(model).config._attn_implementation == "sdpa"


def test_the_backend_is_the_one_asked_for():
    model = hf.apply(build("gemma2"), PATTERN, backend="staged")
    with pytest.raises(NotImplementedError, match="backend='staged' does not take softcap"):
        alone(model, ROWS)


@pytest.mark.parametrize("name", ["llama", "gemma2"])
@pytest.mark.parametrize("how", ["plain", "left", "packed", "packed, without hooks"])
def test_a_forward_pass_reads_the_device_at_most_once_and_builds_no_square(name, how, monkeypatch):
    model, rows, reads = pair(name)[0], texts(300, 200), Reads()
    inputs = {"input_ids": rows[0][None]} if how == "plain" else padded(rows, how) if how == "left" else packed(rows)
    tolist = torch.Tensor.tolist

    def counted(tensor):
        reads.count += sys._getframe(1).f_globals["__name__"].startswith("layoutc.hf")
        return tolist(tensor)

    monkeypatch.setattr(torch.Tensor, "tolist", counted)
    with reads:
        (model.model.forward if "hooks" in how else model)(**inputs)
    masks = 2 if name == "gemma2" and "hooks" in how else 1
    assert reads.count == (0 if how == "plain" else masks)
    assert reads.largest < 300 * 300


def test_a_model_with_its_own_attention_is_refused_and_left_alone():
    model = build("bigbird")
    before = snapshot(model)
    with pytest.raises(NotImplementedError, match=f"{type(model).__name__}.*AttentionInterface"):
        hf.apply(model, PATTERN)
    assert snapshot(model) == before


def test_a_model_of_several_kinds_asks_which_part():
    model = transformers.EncoderDecoderModel(
        encoder=build("bert").bert, decoder=build("gpt2", add_cross_attention=True)
    )
    with pytest.raises(ValueError, match=r"model\.encoder, model\.decoder\.transformer"):
        hf.apply(model, PATTERN)


def test_bad_arguments():
    model = build("llama")
    with pytest.raises(TypeError, match="expected a transformers model, got str"):
        hf.apply("gpt2", PATTERN)
    with pytest.raises(TypeError, match=r"PreTrainedModel.*got LlamaDecoderLayer"):
        hf.apply(model.model.layers[0], PATTERN)
    with pytest.raises(NotImplementedError, match="Linear: no layer"):
        hf.apply(model.lm_head, PATTERN)
    with pytest.raises(TypeError, match="expected a Pattern, got Layout"):
        hf.apply(model, lc.compile(PATTERN, 16))
    with pytest.raises(ValueError, match=r"hf\.apply takes no pattern with inputs, but this one has 'mine'"):
        hf.apply(model, lc.layers(PATTERN, lc.global_(input="mine")))
    with pytest.raises(ValueError, match="backend must be one of"):
        hf.apply(model, PATTERN, backend="flash")
    with pytest.raises(NotImplementedError, match="`layers` on AlbertModel"):
        hf.apply(build("albert"), lc.layers(PATTERN, lc.full()))


def row(*values, dtype=None):
    return torch.tensor([values], dtype=dtype)


def boundaries(*values):
    return torch.tensor(values, dtype=torch.int32)


BAD_INPUTS = {
    "4D bool": ({"attention_mask": torch.ones(1, 1, 4, 4, dtype=torch.bool)}, "ready-made attention mask"),
    "4D additive": ({"attention_mask": torch.zeros(1, 1, 1, 4)}, "ready-made attention mask"),
    "3D": ({"attention_mask": torch.ones(1, 4, 4)}, r"must be \[batch, tokens\]"),
    "short": ({"attention_mask": row(1, 1, 1)}, r"must be \[batch, tokens\]"),
    "additive": ({"attention_mask": row(-torch.inf, 0, 0, 0)}, "cannot be additive"),
    "additive without padding": ({"attention_mask": torch.zeros(1, 4)}, "cannot be additive"),
    "document numbers": ({"attention_mask": row(1, 1, 2, 2)}, "must hold 1 for real tokens"),
    "positions that skip": ({"position_ids": row(0, 1, 5, 6)}, "must count up by one"),
    "positions that fall part of the way": ({"position_ids": row(0, 1, 2, 1)}, "must count up by one"),
    "short boundaries": ({"cu_seq_lens_q": boundaries(0, 1, 3)}, "cu_seq_lens_q must rise"),
    "unsorted boundaries": ({"cu_seq_lens_q": boundaries(0, 3, 1, 4)}, "cu_seq_lens_q must rise"),
    "other key boundaries": (
        {"cu_seq_lens_q": boundaries(0, 1, 4), "cu_seq_lens_k": boundaries(0, 2, 4)},
        "cu_seq_lens_k must equal",
    ),
    "key boundaries alone": ({"cu_seq_lens_k": boundaries(0, 2, 4)}, "cu_seq_lens_k must equal"),
}


@pytest.mark.parametrize("use_cache", [False, True])
@pytest.mark.parametrize("case", BAD_INPUTS)
def test_input_of_unclear_meaning_raises(case, use_cache):
    inputs, message = BAD_INPUTS[case]
    with pytest.raises(ValueError, match=message):
        pair("llama")[0](row(5, 6, 7, 8), use_cache=use_cache, **inputs)


def test_a_mask_longer_than_the_keys_raises():
    with pytest.raises(ValueError, match=r"must be \[batch, tokens\] = \[1, 2\]"):
        pair("bert")[0](row(5, 6), row(0, 1, 1))


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_attention_weights_are_refused(name):
    with pytest.raises(NotImplementedError, match="output_attentions"):
        pair(name)[0](row(5, 6), output_attentions=True)


def test_an_unknown_keyword_is_refused_from_the_model_and_passes_from_the_caller():
    model, reference = pair("llama")
    assert_same(model(ROWS[0][None], sample_weights=torch.ones(1)).logits[0], alone(reference, ROWS[:1]))
    model.model.layers[1].self_attn.register_forward_pre_hook(
        lambda module, args, kwargs: (args, kwargs | {"indices": torch.zeros(1)}), with_kwargs=True
    )
    with pytest.raises(NotImplementedError, match="`indices`, which LlamaAttention passes"):
        alone(model, ROWS)


def test_a_model_that_computes_with_its_mask_is_refused():
    config = transformers.DogeConfig(vocab_size=50, hidden_size=32, num_hidden_layers=1, intermediate_size=32)
    with pytest.raises((NotImplementedError, AttributeError), match="computes with its attention mask"):
        hf.apply(transformers.DogeModel(config), PATTERN)(row(5, 6, 7))


def test_an_unknown_overlay_on_the_mask_is_refused():
    config = pair("llama")[0].config

    def create(**overlay):
        return transformers.masking_utils.create_causal_mask(config, torch.zeros(1, 4, 8), None, None, **overlay)

    for overlay in (
        {"or_mask_function": lambda batch, head, query, key: key == 3, "block_sequence_ids": row(-1, 0, 0, -1)},
        {"or_mask_function": lambda batch, head, query, key: key == 3},
        {"and_mask_function": lambda batch, head, query, key: key != 1},
    ):
        with pytest.raises(NotImplementedError, match=next(iter(overlay))):
            create(**overlay)


def cache_of(output):
    return {name: value for name, value in output.items() if isinstance(value, transformers.Cache)}


@pytest.mark.parametrize("positions", [(4, 0), (2, 3)], ids=["a new document", "an earlier restart"])
def test_packing_with_a_cache_is_refused(positions):
    model, _ = pair("llama")
    cache = cache_of(model(row(5, 6, 7, 8), position_ids=row(0, 1, 0, 1)))
    with pytest.raises(NotImplementedError, match=r"packed documents .* with a cache"):
        model(row(5, 6), position_ids=row(*positions), **cache)
    with pytest.raises(NotImplementedError, match="cu_seq_lens_q with a cache"):
        model(row(5, 6), cu_seq_lens_q=boundaries(0, 2), **cache_of(model(row(5, 6))))


def test_packing_is_refused_in_cross_attention():
    with pytest.raises(NotImplementedError, match="cu_seq_lens_q in cross-attention"):
        pair("bart")[0](row(5, 6, 7, 8), decoder_input_ids=row(5, 6, 7, 8), cu_seq_lens_q=boundaries(0, 2, 4))


def test_a_pattern_that_depends_on_the_length_needs_one_length():
    model = hf.apply(build("llama"), to_pattern({"neighborhood": {"grid": [14], "size": [3]}}))
    for feature, inputs in {"left padding": padded(ROWS, "left"), "packed documents": packed(ROWS)}.items():
        with pytest.raises(NotImplementedError, match=f"{feature}.*`neighborhood`"):
            model(**inputs)
    with pytest.raises(NotImplementedError, match=r"a cache.*`random` among all keys"):
        hf.apply(model, PATTERN | lc.random(2)).generate(ROWS[0][None], max_new_tokens=2)


def test_without_transformers_the_import_names_the_extra():
    source = "import sys; sys.modules['transformers'] = None; import layoutc.hf"
    done = subprocess.run([sys.executable, "-c", source], cwd=ROOT, capture_output=True, text=True, check=False)
    assert "pip install 'layoutc[hf]'" in done.stderr
