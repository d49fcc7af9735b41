"""An imported transformers config allows the pairs that the model attends to, but for the reported differences."""

import json

import numpy as np
import pytest
import torch

import layoutc as lc
from command_line import facts, fails
from layoutc.importers.hf_layer_types import CHUNKED, FAMILIES, FULL, SLIDING

TOKENS = 14
TINY = {
    "vocab_size": 16,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "num_hidden_layers": 7,
    **dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), 0),
}
EXPERTS = {"num_local_experts": 2, "num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 8}
GEMMA3N = {
    "vocab_size_per_layer_input": 16,
    "hidden_size_per_layer_input": 4,
    "laurel_rank": 2,
    "num_kv_shared_layers": 0,
}
MIXED = [SLIDING, FULL, FULL, SLIDING, SLIDING, FULL, SLIDING]
WINDOW = {"sliding_window": 5}
SWITCHED_ON = WINDOW | {"use_sliding_window": True, "max_window_layers": 3}
NEO = {"window_size": 5, "num_layers": 4, "num_hidden_layers": 4}
MODELS = [
    *((name, WINDOW) for name in ("mistral", "ministral", "phi3", "starcoder2", "gemma2", "gemma3_text", "olmo3")),
    *((name, WINDOW | {"layer_types": MIXED}) for name in ("mistral", "starcoder2", "gemma2", "gemma3_text")),
    *((name, WINDOW | EXPERTS) for name in ("mixtral", "phimoe", "gpt_oss")),
    *((name, WINDOW | {"sliding_window_pattern": 3}) for name in ("gemma3_text", "cohere2")),
    *((name, SWITCHED_ON) for name in ("qwen2", "qwen3")),
    ("qwen2_moe", SWITCHED_ON | EXPERTS | {"shared_expert_intermediate_size": 8}),
    ("qwen3_moe", SWITCHED_ON | EXPERTS),
    ("cohere2", WINDOW),
    ("gemma3n_text", WINDOW | GEMMA3N),
    ("gemma3_text", WINDOW | {"use_bidirectional_attention": True}),
    ("gemma2", WINDOW | {"is_causal": False}),
    ("llama4_text", EXPERTS | {"attention_chunk_size": 4, "intermediate_size_mlp": 8, "no_rope_layers": []}),
    ("llama4_text", EXPERTS | {"attention_chunk_size": 4, "no_rope_layers": [0, 1, 1, 0, 1, 0, 0]}),
    ("modernbert", {"local_attention": 6}),
    ("modernbert", {"local_attention": 5, "global_attn_every_n_layers": 2}),
    ("gpt_neo", NEO | {"attention_types": [[["global", "local"], 2]]}),
    ("gpt_neo", NEO | {"attention_types": [[["local"], 3], [["global"], 1]]}),
]


@pytest.fixture
def config_file(tmp_path):
    def write(**settings):
        (tmp_path / "config.json").write_text(json.dumps(settings, indent=2))
        return tmp_path / "config.json"

    return write


def imported(path):
    found = facts("import", path)
    assert found["format"] == "transformers"
    return lc.loads(found["spec"]), found["differences"]


def tiny_model(path):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    config = transformers.AutoConfig.from_pretrained(path.parent)
    return transformers.AutoModel.from_config(config, attn_implementation="eager").eval()


def influence(layer, tokens, *arguments, **options):
    """[query, key]: whether the layer's output at one token depends on its input at another."""
    hidden = torch.randn(1, tokens, TINY["hidden_size"])
    jacobian = torch.autograd.functional.jacobian(lambda x: layer(x, *arguments, **options)[0][0, :, 0], hidden)
    return (jacobian[:, 0] != 0).any(-1).numpy()


@pytest.mark.parametrize(("name", "settings"), MODELS, ids=[name for name, _ in MODELS])
def test_the_spec_is_the_mask_of_each_layer(name, settings, config_file):
    path = config_file(model_type=name, **TINY | settings)
    pattern, differences = imported(path)
    assert differences == {}
    model = tiny_model(path)
    with torch.no_grad():
        weights = model(torch.randint(1, 16, (1, TOKENS)), output_attentions=True, use_cache=False).attentions
    assert len(weights) == model.config.num_hidden_layers
    for layer, used in enumerate(weights):
        assert np.array_equal(lc.compile(pattern, TOKENS, layer=layer).token_mask()[0], used[0, 0] > 0), layer
    model.config.save_pretrained(path.parent)
    assert imported(path)[0] == pattern


@pytest.mark.parametrize("name", FAMILIES)
def test_missing_keys_take_the_models_defaults(name, config_file):
    transformers = pytest.importorskip("transformers")
    family, config = FAMILIES[name], transformers.AutoConfig.for_model(name)
    assert name in dict(MODELS) and family.layers == config.num_hidden_layers
    given = {"use_sliding_window": True} if family.has_switch else {}
    if name in ("mixtral", "phi3", "phimoe", "starcoder2"):
        assert config.sliding_window is None and "no sparse pattern" in fails("import", config_file(model_type=name))
        return
    path = config_file(model_type=name, **given)
    pattern, _ = imported(path)
    transformers.AutoConfig.for_model(name, **given).save_pretrained(path.parent)
    assert imported(path)[0] == pattern


@pytest.mark.parametrize("widths", [4, [4, 16, 8]])
def test_longformer_but_for_its_global_tokens(widths, config_file):
    path = config_file(model_type="longformer", **TINY | {"num_hidden_layers": 3, "attention_window": widths})
    pattern, differences = imported(path)
    assert set(differences) == {"global_tokens"}
    none = torch.zeros(1, 16)
    flags = {"is_index_masked": none.bool(), "is_index_global_attn": none.bool(), "is_global_attn": False}
    for nth, layer in enumerate(tiny_model(path).encoder.layer):
        used = influence(layer.attention.self, 16, attention_mask=none, **flags)
        assert np.array_equal(lc.compile(pattern, 16, layer=nth).token_mask()[0], used)


def test_big_bird_but_for_its_draws(config_file):
    sizes = {"num_hidden_layers": 1, "block_size": 2, "num_random_blocks": 1}
    path = config_file(model_type="big_bird", **TINY | sizes)
    pattern, differences = imported(path)
    assert set(differences) == {"random", "short_input"} and "up to 14 tokens" in differences["short_input"]
    assert pattern == lc.load("bigbird", block=2, random=1)
    model = tiny_model(path)
    used = influence(lambda x: model(inputs_embeds=x), 20)
    assert np.array_equal(lc.compile(lc.load("bigbird", block=2, random=0), 20).token_mask()[0], used)
    assert influence(lambda x: model(inputs_embeds=x), 14).all()


def test_phi3_small(config_file):
    assert imported(config_file(model_type="phi3small")) == (lc.load("phi3_small"), {})
    sizes = {"blocksparse_block_size": 2, "blocksparse_num_local_blocks": 3, "blocksparse_vert_stride": 4}
    head, i, j = np.ogrid[:2, :40, :40]
    for alike, step in ((False, 2), (True, 0)):
        others = {"blocksparse_homo_head_pattern": alike, "dense_attention_every_n_layers": 3, "num_attention_heads": 2}
        pattern, _ = imported(config_file(model_type="phi3small", **sizes, **others))
        for layer in range(4):
            allowed = (j <= i) & ((layer == 2) | (i // 2 - j // 2 < 3) | ((j // 2 + head * step + 1) % 4 == 0))
            assert np.array_equal(lc.compile(pattern, 40, heads=2, layer=layer).token_mask(), allowed)


@pytest.mark.parametrize("own_type", [{}, {"model_type": "gemma3_text"}])
def test_the_language_model_of_a_multimodal_one(own_type, config_file):
    text = {"sliding_window": 1024, "num_hidden_layers": 34, **own_type}
    pattern, differences = imported(config_file(model_type="gemma3", text_config=text, vision_config={}))
    assert pattern == lc.load("gemma3") and set(differences) == {"text_only"}


def test_an_unknown_model_is_read_by_its_layer_types_with_a_warning(config_file):
    sizes = {"sliding_window": 5, "attention_chunk_size": 4}
    pattern, differences = imported(config_file(model_type="new", layer_types=[SLIDING, CHUNKED, FULL] * 2, **sizes))
    assert pattern == lc.layers(lc.window(last=5), lc.chunks(4) & lc.causal(), lc.causal())
    assert set(differences) == {"unknown_model"}


@pytest.mark.parametrize(
    ("name", "settings", "words"),
    [
        ("llama", {}, "holds no sparse pattern: it sets no window"),
        ("mistral", {"sliding_window": None}, "holds no sparse pattern: it sets no window"),
        ("qwen2", {"sliding_window": 4096, "use_sliding_window": False}, "use_sliding_window is off"),
        ("qwen2", {"use_sliding_window": True, "num_hidden_layers": 28}, "every layer has full attention"),
        ("big_bird", {"attention_type": "original_full"}, "holds no sparse pattern"),
        ("new", WINDOW, "not known which layers of 'new'"),
        ("qwen3_next", {"layer_types": [FULL, "linear_attention"]}, "config.json:5: layer_types[1]: the layer type"),
        ("new", {"layer_types": [SLIDING]}, "no size for it"),
        ("gemma2", {"layer_types": MIXED, "num_hidden_layers": 3}, "lists 7 layers, but num_hidden_layers=3"),
        ("gemma2", {"num_hidden_layers": 10**7}, "limit of 4,096 layers"),
        ("gemma2", {"sliding_window": -1}, "config.json:3: sliding_window: expected a whole number from 1"),
        ("gemma2", {"use_bidirectional_attention": True}, "Gemma 3 alone"),
        ("gemma2", {"per_layer_config": {"1": WINDOW}}, "a setting for one layer"),
        ("led", {"is_encoder_decoder": True}, "no one pattern"),
        ("longformer", {"attention_window": 5}, "an even width"),
    ],
)
def test_refusals(name, settings, words, config_file):
    assert words in fails("import", config_file(model_type=name, **settings))
