"""`apply` and `remove`: put layoutc's processors on a model's self-attention, and take them off."""

from __future__ import annotations

from typing import Any, TypeVar

from torch import nn

from layoutc.backends.availability import BACKEND_NAMES
from layoutc.diffusers.families import find_transformer, self_attention_of
from layoutc.diffusers.processors import (
    TAG,
    Layer,
    ProcessorSetter,
    check_processor,
    refuse_parallelism,
    refuse_replaced_processor,
    unwrapped,
)
from layoutc.language.inputs import refuse_inputs
from layoutc.language.narrowing import in_layer
from layoutc.language.nodes import Pattern
from layoutc.language.unused import warn_of_unused_entries
from layoutc.layout.request import not_a_pattern
from layoutc.ops import checks

_Model = TypeVar("_Model", bound=nn.Module)


def apply(model: _Model, pattern: Pattern, backend: str = "auto") -> _Model:
    """Makes the self-attention of each block follow `pattern`, in place of any earlier one. Returns the model.

    Cross-attention and HunyuanVideo's text refiner stay dense, and padded text stays hidden.

    Args:
        model: the transformer of Wan, HunyuanVideo, CogVideoX or Flux, or a module that wraps one.
        pattern: over the model's own sequence. That is video alone in Wan, video and then text in HunyuanVideo, and
            text first in CogVideoX and Flux. `layers` counts the blocks in the order that they run.
        backend: as for `layoutc.attention`.
    """
    transformer = find_transformer(model)
    if not isinstance(pattern, Pattern):
        raise not_a_pattern(pattern, "a Pattern")
    refuse_inputs(pattern, "layoutc.diffusers.apply")
    checks.check_choice("backend", backend, BACKEND_NAMES)
    refuse_parallelism(transformer)
    modules = self_attention_of(transformer)
    for module in modules:
        check_processor(unwrapped(module.processor))
    patterns = [in_layer(pattern, index) for index in range(len(modules))]
    warn_of_unused_entries([pattern], "layers", len(modules))
    warn_of_unused_entries(patterns, "heads", transformer.config.num_attention_heads)

    # Nothing is refused from here on, so a refusal leaves the model as it was.
    _restore(transformer)
    for module, own in zip(modules, patterns, strict=True):
        setattr(module, TAG, Layer(own, backend, module.register_forward_pre_hook(refuse_replaced_processor)))
        module.set_processor = ProcessorSetter(module)
        module.set_processor(module.processor)
    return model


def remove(model: _Model) -> _Model:
    """Undoes `apply`, which restores the processors that the model had. Returns the model."""
    transformer = find_transformer(model)
    if not _restore(transformer):
        raise ValueError(f"no pattern is applied to this {type(transformer).__name__}")
    return model


def _restore(transformer: Any) -> bool:
    tagged = [module for module in self_attention_of(transformer) if TAG in vars(module)]
    for module in tagged:
        vars(module).pop(TAG).hook.remove()
        del module.set_processor
        module.set_processor(unwrapped(module.processor))
    # CogVideoX sets these aside while its projections are fused, and later puts them back.
    aside = getattr(transformer, "original_attn_processors", None) or {}
    aside.update({name: unwrapped(processor) for name, processor in aside.items()})
    return bool(tagged)
