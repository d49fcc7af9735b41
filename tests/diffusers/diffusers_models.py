"""Tiny random diffusers models, and a reference that hands their own processors the oracle's mask for SDPA."""

import copy

import pytest
import torch

import oracle
from random_specs import to_pattern
from reference import random_like

# Without the library, this folder would pass for `diffusers` itself.
models = pytest.importorskip("diffusers.models")

from layoutc.diffusers import apply, remove  # noqa: E402, F401

FAMILIES = ("wan", "hunyuan", "cogvideox", "flux")
BATCH, HEADS, BLOCKS, TEXT, WIDTH = 2, 2, 3, 5, 8
# Frames, rows and columns of tokens. Each is a patch of 2 x 2.
GRID = (2, 3, 4)
VIDEO = 24
REAL_TEXT = torch.arange(TEXT) < torch.tensor([[TEXT], [2]])

# Lopsided, so that a reversed or shifted sequence shows.
LOCAL = {"any": [{"window": {"before": 3, "after": 1}}, {"columns": {"first": 2}}]}
STRIDED = {"stride": {"every": 3}}
# No two blocks or heads are alike.
MIXED = {"layers": [{"heads": [LOCAL, STRIDED]}, {"heads": ["causal", LOCAL]}, {"heads": [STRIDED, "full"]}]}

_SHARED = {"num_attention_heads": HEADS, "attention_head_dim": 16, "in_channels": 4, "out_channels": 4}
_TWO_STAGES = {"num_layers": 1, "num_single_layers": 2, "pooled_projection_dim": WIDTH}
_CONFIGS = {
    "wan": (
        models.WanTransformer3DModel,
        {"num_layers": BLOCKS, "text_dim": WIDTH, "freq_dim": 8, "ffn_dim": 16, "rope_max_seq_len": 8},
    ),
    "hunyuan": (
        models.HunyuanVideoTransformer3DModel,
        _TWO_STAGES | {"num_refiner_layers": 1, "text_embed_dim": WIDTH, "rope_axes_dim": (4, 6, 6)},
    ),
    "cogvideox": (
        models.CogVideoXTransformer3DModel,
        {"num_layers": BLOCKS, "text_embed_dim": WIDTH, "time_embed_dim": 8, "use_rotary_positional_embeddings": True},
    ),
    "flux": (models.FluxTransformer2DModel, _TWO_STAGES | {"joint_attention_dim": WIDTH, "axes_dims_rope": (4, 6, 6)}),
}

each_family = pytest.mark.parametrize("family", FAMILIES)


def build(family, **config):
    torch.manual_seed(0)
    kind, own = _CONFIGS[family]
    return kind(**_SHARED | own | config)


def inputs_of(family, device="cpu", mask=None):
    """HunyuanVideo's second row has padded text. CogVideoX and Flux take a `mask` over the whole sequence."""
    generator = torch.Generator().manual_seed(1)

    def draw(*shape):
        return torch.randn(shape, generator=generator).to(device)

    video = draw(BATCH, 4, GRID[0], 2 * GRID[1], 2 * GRID[2])
    given = {"hidden_states": video, "encoder_hidden_states": draw(BATCH, TEXT, WIDTH), "timestep": draw(BATCH).abs()}
    masking = None if mask is None else {"attention_mask": mask.to(device)}
    match family:
        case "hunyuan":
            given |= {"encoder_attention_mask": REAL_TEXT.to(device), "guidance": draw(BATCH)}
            given |= {"pooled_projections": draw(BATCH, WIDTH)}
        case "cogvideox":
            angles = draw(VIDEO, 8).repeat_interleave(2, 1)
            given |= {"hidden_states": video.transpose(1, 2), "image_rotary_emb": (angles.cos(), angles.sin())}
            given |= {"attention_kwargs": masking}
        case "flux":
            given |= {"hidden_states": draw(BATCH, VIDEO, 4), "pooled_projections": draw(BATCH, WIDTH)}
            given |= {"img_ids": draw(VIDEO, 3), "txt_ids": draw(TEXT, 3), "joint_attention_kwargs": masking}
    return given


def tokens_of(family):
    return VIDEO if family == "wan" else VIDEO + TEXT


def masked(model, family, spec):
    """A copy. It numbers its layers as they are first called, so it owes nothing to layoutc's list of blocks."""
    model, numbers = copy.deepcopy(model), {}

    def add_mask(module, arguments, keywords):
        layer = numbers.setdefault(module, len(numbers))
        allowed = torch.tensor(oracle.allowed(spec, tokens_of(family), heads=HEADS, layer=layer).copy())
        allowed = allowed.expand(BATCH, -1, -1, -1).contiguous().to(model.device)
        if family == "wan":
            return (*arguments[:2], allowed, *arguments[3:]), keywords
        if (own := keywords.get("attention_mask")) is not None:
            allowed = allowed & own.reshape(len(own), 1, 1, -1)
        return arguments, keywords | {"attention_mask": allowed.flatten(0, 1) if family == "cogvideox" else allowed}

    for name, module in model.named_modules():
        if name.endswith((".attn", ".attn1")) and "refiner" not in name:
            module.register_forward_pre_hook(add_mask, with_kwargs=True)
    return model


def pair(family, spec=MIXED, backend="auto", **config):
    model = build(family, **config)
    reference = masked(model, family, spec)
    return apply(model, to_pattern(spec), backend), reference


def results(model, given):
    """The output, and the gradients of the video, the text and every weight that has one."""
    leaves = {name: given[name].clone().requires_grad_() for name in ("hidden_states", "encoder_hidden_states")}
    model.zero_grad()
    out = model(**given | leaves).sample
    out.backward(random_like(out))
    named = leaves | {name.removeprefix("_orig_mod."): weight for name, weight in model.named_parameters()}
    return {"out": out.detach()} | {name: leaf.grad for name, leaf in named.items() if leaf.grad is not None}


@torch.no_grad()
def output(model, given):
    return model(**given).sample


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, atol=2e-5, rtol=1e-4)
