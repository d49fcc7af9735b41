"""The models that are served, and where their self-attention lies."""

from __future__ import annotations

from typing import Any

from diffusers import (
    CogVideoXTransformer3DModel,
    FluxTransformer2DModel,
    HunyuanVideoTransformer3DModel,
    ModelMixin,
    WanTransformer3DModel,
)
from torch import nn

_TWO_STAGES = ("transformer_blocks", "single_transformer_blocks")
# The lists of blocks in the order that they run, and a block's self-attention.
_FAMILIES = {
    WanTransformer3DModel: (("blocks",), "attn1"),
    HunyuanVideoTransformer3DModel: (_TWO_STAGES, "attn"),
    CogVideoXTransformer3DModel: (("transformer_blocks",), "attn1"),
    FluxTransformer2DModel: (_TWO_STAGES, "attn"),
}


def find_transformer(model: object) -> Any:
    """`model` itself, or what it wraps, as the result of `torch.compile` does."""
    name = type(model).__name__
    if not isinstance(model, nn.Module):
        raise TypeError(f"expected a diffusers transformer, got {name}{_advice_for_pipeline(model)}")
    found = _outermost_models(model)
    if len(found) > 1:
        names = ", ".join(type(part).__name__ for part in found)
        raise ValueError(f"{name} holds several models ({names}). Pass the one that the pattern is meant for.")
    transformer = found[0] if found else model
    if not isinstance(transformer, tuple(_FAMILIES)):
        served = ", ".join(family.__name__ for family in _FAMILIES)
        raise NotImplementedError(f"layoutc cannot serve {type(transformer).__name__}. It serves {served}.")
    return transformer


def self_attention_of(transformer: Any) -> list[Any]:
    """One module for each block, in the order that they run."""
    stages, name = next(places for family, places in _FAMILIES.items() if isinstance(transformer, family))
    return [getattr(block, name) for stage in stages for block in getattr(transformer, stage)]


def _outermost_models(module: nn.Module) -> list[nn.Module]:
    if isinstance(module, ModelMixin):
        return [module]
    return list(dict.fromkeys(model for child in module.children() for model in _outermost_models(child)))


def _advice_for_pipeline(pipeline: object) -> str:
    # Wan 2.2 has a second transformer for the later steps.
    held = [name for name in ("transformer", "transformer_2") if isinstance(getattr(pipeline, name, None), nn.Module)]
    return f". Pass its {' and then its '.join(f'`.{name}`' for name in held)}." if held else ""
