"""The model while `fit` has it: frozen, in eval mode, and attending as each step of the fit asks."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from layoutc.hf.attention import attend_under
from layoutc.hf.generation import decoder_layers, refuse_reach
from layoutc.hf.layers import TAG, Layer
from layoutc.hf.masks import MaskOutline, Reach
from layoutc.hf.models import apply, remove
from layoutc.language.constructors import full
from layoutc.language.nodes import Pattern


class Form(NamedTuple):
    """What decides the size of a layer's cache, besides its pattern."""

    heads: int
    kv_heads: int
    head_dim: int
    value_dim: int
    reach: Reach


class Subject:
    def __init__(self, model: Any) -> None:
        self._model = model
        self._modules = [module for module in model.modules() if hasattr(module, TAG)]
        self._device = model.get_input_embeddings().weight.device
        self._can_skip_logits = "logits_to_keep" in inspect.signature(model.forward).parameters

    def layers_under(self, pattern: Pattern) -> list[Layer]:
        return [Layer(pattern, index, "auto") for index in range(len(self._modules))]

    def log_probabilities(self, ids: Tensor, positions: Tensor, tags: Sequence[Layer | Callable[..., Any]]) -> Tensor:
        """[positions, vocabulary], for the token after each."""
        for module, tag in zip(self._modules, tags, strict=True):
            setattr(module, TAG, tag)
        ids, positions = ids[None].to(self._device), positions.to(self._device)
        if self._can_skip_logits:
            logits = self._model(input_ids=ids, use_cache=False, return_dict=True, logits_to_keep=positions).logits[0]
        else:
            logits = self._model(input_ids=ids, use_cache=False, return_dict=True).logits[0, positions]
        return logits.float().log_softmax(-1)

    def forms(self, ids: Tensor) -> list[Form]:
        """Seen in a pass, since configs do not tell them alike."""
        dense, found = Layer(full(), 0, "auto"), {}

        def observe(module: nn.Module, q: Tensor, k: Tensor, v: Tensor, *rest: Any, **options: Any) -> Any:
            mask = rest[0] if rest else options.get("attention_mask")
            reach = mask.reach if isinstance(mask, MaskOutline) else Reach(causal=True)
            refuse_reach(reach, "layoutc.hf.fit")
            found[module] = Form(q.shape[1], k.shape[1], k.shape[3], v.shape[3], reach)
            return attend_under(dense, module, q, k, v, *rest, **options)

        self.log_probabilities(ids, torch.tensor([0]), [observe] * len(self._modules))
        if len(found) < len(self._modules):
            raise NotImplementedError("layoutc.hf.fit cannot serve a model that runs only some of its layers")
        return [found[module] for module in self._modules]


def vocabulary_of(model: Any) -> int:
    if not hasattr(model, "get_output_embeddings"):
        raise TypeError(f"expected a transformers language model, got {type(model).__name__}")
    if model.get_output_embeddings() is None:
        raise TypeError(f"{type(model).__name__} predicts no tokens: load it with AutoModelForCausalLM")
    return model.get_input_embeddings().num_embeddings


def check_length(model: Any, tokens: int) -> None:
    config = model.config.get_text_config()
    most = getattr(config, "max_position_embeddings", None)
    # Rotary positions have no table to run out of.
    if most and tokens > most and not getattr(config, "rope_parameters", None):
        raise ValueError(f"{type(model).__name__} has {most} positions, fewer than the {tokens} tokens of a row")


@contextmanager
def borrowed(model: nn.Module) -> Iterator[Subject]:
    """Afterwards the model is as it was, with the pattern that it had."""
    with ExitStack() as undo:
        if not any(hasattr(module, TAG) for module in model.modules()):
            undo.callback(remove, apply(model, full()))
        decoder_layers(model, "layoutc.hf.fit")
        for module in model.modules():
            undo.callback(setattr, module, "training", module.training)
            module.training = False
            if hasattr(module, TAG):
                undo.callback(setattr, module, TAG, getattr(module, TAG))
        # Frozen weights spare the memory of the activations that their gradients would need.
        for weight in model.parameters():
            if weight.is_inference():
                raise ValueError("fit takes gradients, so the model must not be made under torch.inference_mode()")
            undo.callback(weight.requires_grad_, weight.requires_grad)
            weight.requires_grad_(False)
        yield Subject(model)
