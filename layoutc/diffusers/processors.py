"""The attention processor, which runs one of diffusers' own and replaces only its attention."""

from __future__ import annotations

import weakref
from dataclasses import dataclass
from typing import Any

from diffusers.models.attention_dispatch import AttentionBackendName
from diffusers.models.attention_processor import CogVideoXAttnProcessor2_0, FusedCogVideoXAttnProcessor2_0
from diffusers.models.transformers.transformer_flux import FluxAttnProcessor
from diffusers.models.transformers.transformer_hunyuan_video import HunyuanVideoAttnProcessor2_0
from diffusers.models.transformers.transformer_wan import WanAttnProcessor
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from layoutc.diffusers.attention import PatternMask
from layoutc.language.nodes import Pattern

# The attribute of a self-attention module that holds its Layer.
TAG = "_layoutc_layer"

# Each has no weights, and attends once over the whole sequence. Nothing says that of a subclass.
_SERVED = (
    WanAttnProcessor,
    HunyuanVideoAttnProcessor2_0,
    CogVideoXAttnProcessor2_0,
    FusedCogVideoXAttnProcessor2_0,
    FluxAttnProcessor,
)


@dataclass(frozen=True)
class Layer:
    """The tag on a self-attention module. It outlasts the module's processors, which diffusers may replace."""

    pattern: Pattern
    backend: str
    hook: RemovableHandle


class PatternProcessor:
    """Stands in for `original`, and hands on to it the settings that diffusers makes meanwhile."""

    def __init__(self, original: Any) -> None:
        self.original = original
        # The original may be set to one of diffusers' backends that never calls SDPA.
        self.native = type(original)()
        self.native._attention_backend = AttentionBackendName.NATIVE

    @property
    def _attention_backend(self) -> Any:
        return self.original._attention_backend

    @_attention_backend.setter
    def _attention_backend(self, backend: Any) -> None:
        self.original._attention_backend = backend

    @property
    def _parallel_config(self) -> Any:
        return self.original._parallel_config

    @_parallel_config.setter
    def _parallel_config(self, config: Any) -> None:
        self.original._parallel_config = config

    # diffusers drops any keyword that this signature does not name.
    def __call__(
        self,
        attn: Any,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor | None = None,
        attention_mask: Tensor | None = None,
        image_rotary_emb: Any = None,
    ) -> Any:
        if (layer := getattr(attn, TAG, None)) is None:
            raise RuntimeError(
                f"this {type(attn).__name__} has no pattern, but was given a processor from a module that had one. "
                "Call layoutc.diffusers.remove before taking a model's processors."
            )
        refuse_parallelism(self.original)
        batch, tokens, _ = hidden_states.shape
        tokens += 0 if encoder_hidden_states is None else encoder_hidden_states.shape[1]
        mask = PatternMask(layer.pattern, layer.backend, (batch, attn.heads, tokens, tokens), attention_mask)
        result = self.native(_KeepingMasks(attn), hidden_states, encoder_hidden_states, mask, image_rotary_emb)
        if mask.uses != 1:
            raise NotImplementedError(
                f"layoutc cannot serve {type(self.original).__name__}: it passed its mask to "
                f"scaled_dot_product_attention {mask.uses} times instead of once"
            )
        return result


class _KeepingMasks:
    """An attention module, but for the method with which CogVideoX pads a mask and repeats it for each head."""

    def __init__(self, module: Any) -> None:
        self._module = module

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)

    def prepare_attention_mask(self, mask: PatternMask, *_sizes: int) -> PatternMask:
        return mask


class ProcessorSetter:
    """A module's `set_processor` under a pattern. diffusers calls it to fuse CogVideoX's projections, for one."""

    def __init__(self, module: Any) -> None:
        # In a cycle, the weights would outlive their model until the next collection.
        self._module = weakref.ref(module)

    def __reduce__(self) -> tuple[Any, ...]:
        return ProcessorSetter, (self._module(),)

    def __call__(self, processor: Any) -> None:
        module: Any = self._module()
        # Any other is refused when it is called. To raise here would leave an adapter half loaded.
        type(module).set_processor(module, PatternProcessor(processor) if type(processor) in _SERVED else processor)


def refuse_replaced_processor(module: Any, _arguments: tuple[Any, ...]) -> None:
    """A forward pre-hook: the module would run without its pattern."""
    if not isinstance(module.processor, PatternProcessor):
        check_processor(module.processor)
        raise RuntimeError(
            f"{type(module).__name__} has a pattern, but a {type(module.processor).__name__} was assigned to its "
            "`processor`. Use `set_processor`, or call layoutc.diffusers.apply again."
        )


def unwrapped(processor: Any) -> Any:
    return processor.original if isinstance(processor, PatternProcessor) else processor


def check_processor(processor: Any) -> None:
    if type(processor) not in _SERVED:
        raise NotImplementedError(
            f"layoutc cannot serve the attention processor {type(processor).__name__}. "
            "A pattern needs the model's default processors on its self-attention."
        )
    refuse_parallelism(processor)


def refuse_parallelism(owner: Any) -> None:
    """For a model or a processor. A rank would take its own share of tokens or heads for all of them."""
    if (config := getattr(owner, "_parallel_config", None)) is not None:
        kind = "tensor" if config.context_parallel_config is None else "context"
        raise NotImplementedError(f"layoutc cannot serve {kind} parallelism, which this {type(owner).__name__} has")
