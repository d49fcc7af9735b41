"""Tiny random transformers models, and a reference that runs them on one plain sequence under the oracle's mask."""

import copy
import inspect
import sys

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import oracle
from random_specs import to_pattern

transformers = pytest.importorskip("transformers")

from transformers.masking_utils import eager_mask  # noqa: E402

from layoutc import hf  # noqa: E402

# Sinks tell where a sequence starts. Neither spec says `causal`, and both reach ahead.
SINKS = {"any": [{"window": {"before": 3, "after": 2}}, {"columns": {"first": 2}}]}
RELATIVE = {"any": [{"window": {"before": 1, "after": 1}}, {"stride": {"every": 3}}]}
PER_LAYER = {"layers": [SINKS, {"chunks": {"size": 5}}]}

# Releases of transformers differ in this keyword.
CACHE = "cache" if "cache" in inspect.signature(transformers.LlamaModel.forward).parameters else "past_key_values"

VOCABULARY = 50
# Weights this large make attention sharp, so that a wrong key or a dropped soft cap shows in the output.
_BASE = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None, "initializer_range": 0.3}
_STACK = _BASE | {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
_GROUPED = _STACK | {"num_key_value_heads": 2, "head_dim": 8}
_MIXED = _GROUPED | {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
_CAPPED = _MIXED | {"attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 3}
_BART = {"layers": 2, "attention_heads": 4, "ffn_dim": 32}
_LATENT = {"kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 4, "qk_nope_head_dim": 8, "v_head_dim": 8}
_CHUNKED = {"attention_chunk_size": 6, "no_rope_layers": [1, 0], "moe_layers": [], "intermediate_size_mlp": 32}
# With few heads, an indexer's scores tie at zero.
_INDEXER = {"index_topk": 5, "index_head_dim": 8, "index_n_heads": 32}
_EXPERTS = {"n_routed_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 8, "n_group": 1, "topk_group": 1}
_INDEXED = _STACK | _LATENT | _INDEXER | _EXPERTS | {"num_key_value_heads": 4}
_SHARED_INDICES = _INDEXED | {"indexer_types": ["full", "shared"]}
_BESIDE_A_WINDOW = {"layer_types": ["sliding_attention", "indexed_attention"], "sliding_window": 6}
_BESIDE_A_RECURRENCE = {
    "layer_types": ["linear_attention", "indexed_attention"],
    "linear_head_dim": 8,
    "linear_num_heads": 2,
    "qk_rope_head_dim": 0,
    "index_kpool": 2,
    "index_topk": 4,
}
_POOLED = {"indexer_budget": 4, "indexer_compress_ratio": 2, "indexer_head_dim": 8, "indexer_n_heads": 32}
_MINIMAX = {"layer_types": ["indexed_attention"] * 2, "num_local_experts": 2, "num_experts_per_tok": 2}
_VISION = _STACK | {"num_hidden_layers": 1, "image_size": 12, "patch_size": 4}
IMAGE_TOKEN, IMAGE_SIZE = 2, 9

_MODELS = {
    "llama": ("LlamaForCausalLM", _GROUPED),
    "gpt2": ("GPT2LMHeadModel", _BASE | {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 256}),
    "mistral": ("MistralForCausalLM", _GROUPED | {"sliding_window": 6}),
    "gemma2": ("Gemma2ForCausalLM", _CAPPED),
    "gpt_oss": ("GptOssForCausalLM", _MIXED | {"num_local_experts": 2, "num_experts_per_tok": 2}),
    "llama4": ("Llama4ForCausalLM", _GROUPED | _CHUNKED | {"attn_temperature_tuning": False}),
    "deepseek": ("DeepseekV3ForCausalLM", _STACK | _LATENT | {"num_key_value_heads": 4}),
    "deepseek_v32": ("DeepseekV32ForCausalLM", _INDEXED),
    "glm_moe_dsa": ("GlmMoeDsaForCausalLM", _SHARED_INDICES),
    "hy_v4": ("HYV4ForCausalLM", _SHARED_INDICES),
    "axk2": ("AXK2ForCausalLM", _INDEXED),
    "qwen4": ("Qwen4ForCausalLM", _GROUPED | _POOLED | {"layer_types": ["indexed_attention"] * 2}),
    "mistral_large4": ("MistralLarge4TextModel", _SHARED_INDICES),
    "dots3": ("Dots3NoteTextModel", _INDEXED | _BESIDE_A_WINDOW),
    "glm5": ("Glm5NextTextModel", _INDEXED | _BESIDE_A_RECURRENCE),
    "minimax": ("MiniMaxM3VLForCausalLM", _GROUPED | _MINIMAX),
    "gemma3": (
        "Gemma3ForConditionalGeneration",
        {"text_config": _MIXED | {"query_pre_attn_scalar": 3}, "vision_config": _VISION, "initializer_range": 0.3}
        | {"image_token_index": IMAGE_TOKEN, "mm_tokens_per_image": IMAGE_SIZE},
    ),
    "bert": ("BertForMaskedLM", _STACK),
    "modernbert": ("ModernBertForMaskedLM", _STACK | {"local_attention": 4, "cls_token_id": 1, "sep_token_id": 2}),
    "siglip": ("SiglipVisionModel", _STACK | {"image_size": 16, "patch_size": 4}),
    "albert": ("AlbertForMaskedLM", _STACK),
    "longformer": ("LongformerForMaskedLM", _STACK | {"attention_window": [4, 8], "sep_token_id": 2}),
    "bigbird": ("BigBirdModel", _STACK | {"sep_token_id": 2}),
    "t5gemma": ("T5GemmaForConditionalGeneration", {"vocab_size": VOCABULARY, "encoder": _CAPPED, "decoder": _CAPPED}),
    "bart": (
        "BartForConditionalGeneration",
        _BASE
        | {"d_model": 32, "init_std": 0.3, "forced_eos_token_id": None}
        | {f"{stack}_{name}": size for stack in ("encoder", "decoder") for name, size in _BART.items()},
    ),
    "t5": (
        "T5ForConditionalGeneration",
        _BASE | {"d_model": 32, "d_kv": 8, "d_ff": 32, "num_layers": 2, "num_heads": 4, "decoder_start_token_id": 1},
    ),
}


def build(name, **settings):
    class_name, defaults = _MODELS[name]
    if (kind := getattr(transformers, class_name, None)) is None:
        pytest.skip(f"this release of transformers has no {class_name}")
    torch.manual_seed(0)
    return kind(kind.config_class(**defaults | settings, attn_implementation="eager")).eval()


def _masked_eager(module, query, key, value, attention_mask, **options):
    """The model's own eager attention, with the pairs outside `module.spec` taken out of its mask."""
    if hasattr(module, "spec"):
        heads, queries, keys = query.shape[1], query.shape[2], key.shape[2]
        allowed = oracle.allowed(module.spec, queries, keys, heads=heads, layer=module.nth)
        base = query.new_zeros(()) if attention_mask is None else attention_mask
        attention_mask = torch.where(
            torch.from_numpy(allowed).to(query.device)[None], base, torch.finfo(query.dtype).min
        )
    eager = sys.modules[type(module).__module__].eager_attention_forward
    return eager(module, query, key, value, attention_mask, **options)


transformers.AttentionInterface.register("masked_eager", _masked_eager)
transformers.AttentionMaskInterface.register("masked_eager", eager_mask)

_SELF_ATTENTION = (".self_attn", ".attn", ".attention.self", ".SelfAttention")


def masked(model, spec, within=""):
    """A copy for reference. It knows nothing of padding on the left, of packing or of caches."""
    model, counts = copy.deepcopy(model), {}
    for path, module in model.named_modules():
        if hasattr(module, "config"):
            module.config._attn_implementation = "masked_eager"
        if path.endswith(_SELF_ATTENTION) and within in path:
            module.spec, module.nth = spec, counts.get("decoder" in path, 0)
            counts["decoder" in path] = module.nth + 1
    assert counts
    return model


def pair(name, spec=SINKS, **settings):
    """A model with the pattern applied, and its reference."""
    model = build(name, **settings)
    reference = masked(model, spec)
    return hf.apply(model, to_pattern(spec)), reference


def texts(*lengths):
    generator = torch.Generator().manual_seed(sum(lengths))
    return [torch.randint(3, VOCABULARY, (length,), generator=generator) for length in lengths]


def padded(rows, side):
    """The arguments that `generate` would pass."""
    ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_side=side)
    mask = (ids != 0).long()
    return {"input_ids": ids, "attention_mask": mask, "position_ids": (mask.cumsum(1) - 1) * mask}


def packed(*rows):
    """Each row is a list of documents."""
    return {
        "input_ids": torch.stack([torch.cat(row) for row in rows]),
        "position_ids": torch.stack([torch.cat([torch.arange(len(text)) for text in row]) for row in rows]),
    }


def alone(model, rows):
    """The logits of each text on its own, end to end."""
    return torch.cat([model(text[None].to(model.device)).logits[0] for text in rows])


def greedy(model, rows, steps=8, **options):
    """The new tokens and their logits, [batch, steps, ...]."""
    inputs = {name: ids.to(model.device) for name, ids in padded(rows, "left").items() if name != "position_ids"}
    result = model.generate(**inputs, max_new_tokens=steps, output_logits=True, return_dict_in_generate=True, **options)
    return result.sequences[:, -steps:].cpu(), torch.stack(result.logits, 1)


def uncached_logits(reference, rows, new_tokens):
    steps = new_tokens.shape[1]
    whole = [torch.cat([row, new[:-1]]) for row, new in zip(rows, new_tokens, strict=True)]
    return torch.stack([alone(reference, [text])[-steps:] for text in whole])


def gradients(model, logits):
    model.zero_grad()
    weights = torch.randn(logits.shape, generator=torch.Generator().manual_seed(0)).to(logits)
    (logits * weights).sum().backward()
    return torch.cat([parameter.grad.flatten() for parameter in model.parameters() if parameter.grad is not None])


class Reads(TorchDispatchMode):
    """Counts what would wait for a GPU, and finds the largest tensor. It does not see inside layoutc's own op."""

    count = largest = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.count += function in (torch.ops.aten._local_scalar_dense.default, torch.ops.aten.nonzero.default)
        result = function(*args, **kwargs or {})
        self.largest = max(self.largest, result.numel() if isinstance(result, torch.Tensor) else 0)
        return result


def assert_same(actual, expected):
    """Rounding in float32 stays below a tenth of this, and one wrong key costs over a hundred times as much."""
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-4 * expected.abs().max().item())
