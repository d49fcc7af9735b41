"""`apply` and `remove`: finds a model's attention modules, and routes them to layoutc and back."""

from __future__ import annotations

import inspect
import re
import weakref
from collections import defaultdict
from typing import Any, TypeVar

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel

from layoutc.backends.availability import BACKEND_NAMES
from layoutc.hf.attention import PASS_KEYWORD, attend
from layoutc.hf.caches import spans_of
from layoutc.hf.generation import Cache
from layoutc.hf.indexers import has_indexer, send_counts
from layoutc.hf.layers import TAG, Layer
from layoutc.hf.longformer import RoutedLongformerSelfAttention, is_longformer, refuse_packing
from layoutc.hf.masks import outline_mask
from layoutc.hf.passes import Pass
from layoutc.hf.unused import Site, warn_of_unused_parts
from layoutc.language.inputs import refuse_inputs
from layoutc.language.nodes import Pattern
from layoutc.layout.request import not_a_pattern
from layoutc.ops import checks

_Model = TypeVar("_Model", bound=nn.Module)

_NAME = "layoutc"
# The attribute of a stack that holds its _Routing. A stack is the innermost transformers model around some layers.
_ROUTING = "_layoutc_routing"
_CROSS = re.compile(r"cross_?att|encoder_attn|EncDecAttention", re.IGNORECASE)
# Linear attention is a recurrent layer, and has no pairs.
_ATTENTION = re.compile(r"(?<!Linear)Attention$")
_POOLING = re.compile(r"head|pool")

AttentionInterface.register(_NAME, attend)
AttentionMaskInterface.register(_NAME, outline_mask)

_routings: weakref.WeakSet[_Routing] = weakref.WeakSet()


def apply(model: _Model, pattern: Pattern, *, backend: str = "auto") -> _Model:
    """Makes each self-attention layer of `model` follow `pattern`, in place of any earlier one. Returns the model.

    The pattern only takes pairs away from the model's own mask, so `full()` keeps the model's results. Positions count
    from the first real token of each row or packed document. Cross-attention stays dense.

    Args:
        model: a transformers model, a module that wraps one, or a part such as `model.get_decoder()`.
        pattern: for `layers`, an encoder and a decoder each count their layers from 0.
        backend: as for `layoutc.attention`.
    """
    _check_module(model)
    if not isinstance(pattern, Pattern):
        raise not_a_pattern(pattern, "a Pattern")
    refuse_inputs(pattern, "layoutc.hf.apply")
    checks.check_choice("backend", backend, BACKEND_NAMES)
    modules = dict(model.named_modules())
    stacks = _find_stacks(modules)
    sites = {path: _sites(modules, path, layers, pattern, backend) for path, layers in stacks.items()}
    warn_of_unused_parts(pattern, [site for own in sites.values() for site in own])

    # Nothing is refused from here on, so a refusal leaves the model as it was.
    _restore(model)
    for path, layers in stacks.items():
        owners = [*_models_around(path, modules), *layers]
        configs = [modules[owner].config for owner in owners if hasattr(modules[owner], "config")]
        tags = dict.fromkeys(modules[layer] for layer in layers) | {site.module: site.layer for site in sites[path]}
        setattr(modules[path], _ROUTING, _Routing(modules[path], configs, tags))
    return model


def remove(model: _Model) -> _Model:
    """Undoes `apply`, which restores the attention that the model had. Returns the model."""
    _check_module(model)
    if not _restore(model):
        raise ValueError(f"no pattern is applied to this {type(model).__name__}")
    return model


def _check_module(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"expected a transformers model, got {type(model).__name__}")


def _restore(model: nn.Module) -> bool:
    routings = [vars(module).pop(_ROUTING) for module in model.modules() if _ROUTING in vars(module)]
    for routing in routings:
        routing.undo()
    return bool(routings)


class _Routing:
    """The changes to one stack. Stacks and even models share configs, so the last to leave one restores it."""

    # Pickles of earlier releases lack these.
    layer_hooks: tuple[RemovableHandle, ...] = ()
    classes: tuple[tuple[nn.Module, type[nn.Module]], ...] = ()

    def __init__(self, stack: nn.Module, configs: list[Any], tags: dict[nn.Module, Layer | None]) -> None:
        earlier = _earlier_implementations()
        self.configs = [(config, earlier.get(id(config), config._attn_implementation)) for config in configs]
        self.modules = list(tags)
        parameters = inspect.signature(stack.forward).parameters
        self.parameters = tuple(parameters)
        self.takes_keywords = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
        self.hook = stack.register_forward_pre_hook(_begin_pass, with_kwargs=True)
        indexed = filter(has_indexer, tags)
        self.layer_hooks = tuple(module.register_forward_pre_hook(send_counts, with_kwargs=True) for module in indexed)
        self.classes = tuple((module, type(module)) for module in tags if is_longformer(module))
        for module, _ in self.classes:
            module.__class__ = RoutedLongformerSelfAttention
        for module, tag in tags.items():
            setattr(module, TAG, tag)
        for config in configs:
            # The public setter would also switch sub-configs, whose models have no pattern.
            config._attn_implementation_internal = _NAME
        _routings.add(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        _routings.add(self)

    def undo(self) -> None:
        _routings.discard(self)
        for hook in (self.hook, *self.layer_hooks):
            hook.remove()
        for module, kind in self.classes:
            module.__class__ = kind
        for module in self.modules:
            delattr(module, TAG)
        in_use = _earlier_implementations()
        for config, implementation in self.configs:
            if id(config) not in in_use and config._attn_implementation == _NAME:
                config._attn_implementation_internal = implementation


def _earlier_implementations() -> dict[int, str | None]:
    return {id(config): implementation for routing in _routings for config, implementation in routing.configs}


def _begin_pass(stack: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Sends the caller's own arguments to the layers: by then the mask is cast to bool, and positions are filled in."""
    if stack.config._attn_implementation != _NAME:
        raise RuntimeError(
            f"{type(stack).__name__} has a pattern, but its attention was switched to "
            f"{stack.config._attn_implementation!r}. Call layoutc.hf.remove first, or layoutc.hf.apply again."
        )
    routing = getattr(stack, _ROUTING)
    given = dict(zip(routing.parameters, args, strict=False)) | kwargs
    wants_weights = given.get("output_attentions")
    if stack.config.output_attentions if wants_weights is None else wants_weights:
        raise NotImplementedError("layoutc cannot serve output_attentions: it never builds the weights")
    if stack.config.model_type == "longformer":
        refuse_packing(given)
    if not routing.takes_keywords:
        return args, kwargs
    # torch.compile allows no side effect inside a checkpoint.
    keeps_findings = not (torch.compiler.is_compiling() and stack.training and _has_checkpoints(stack))
    cache = next((value for value in given.values() if isinstance(value, Cache)), None)
    if cache is not None:
        cache._begin(routing.modules)
    spans = spans_of(given) if cache is None else ()
    forward = Pass(given.get("attention_mask"), given.get("position_ids"), tuple(kwargs), keeps_findings, spans, cache)
    return args, kwargs | {PASS_KEYWORD: forward}


def _has_checkpoints(stack: nn.Module) -> bool:
    return any(getattr(module, "gradient_checkpointing", False) for module in stack.modules())


def _find_stacks(modules: dict[str, nn.Module]) -> dict[str, list[str]]:
    """The paths of the attention modules, by the path of their stack."""
    name = type(modules[""]).__name__
    routed = [path for path, module in modules.items() if _uses_interface(type(module)) or is_longformer(module)]
    around = {outer for path in routed for outer in _paths_around(path)}
    for path, module in modules.items():
        # A pooling head uses torch's own layer, and is cross-attention from a learned query.
        is_pooling = isinstance(module, nn.MultiheadAttention) and _POOLING.search(path)
        is_attention = _ATTENTION.search(type(module).__name__) and not is_pooling
        if is_attention and path not in around and not set(routed).intersection(_paths_around(path)):
            raise NotImplementedError(
                f"layoutc cannot serve {name}: its {type(module).__name__} does not use transformers' "
                "AttentionInterface, and would ignore the pattern"
            )
    stacks = defaultdict(list)
    for path in routed:
        if not (models := _models_around(path, modules)):
            raise TypeError(f"expected a transformers PreTrainedModel, or a module that holds one, got {name}")
        stacks[models[-1]].append(path)
    if not stacks:
        raise NotImplementedError(f"layoutc cannot serve {name}: no layer uses transformers' AttentionInterface")
    if len({type(modules[path].config) for path in stacks}) > 1:
        parts = ", ".join(f"model.{path}" if path else name for path in stacks)
        raise ValueError(f"{name} joins different models ({parts}). Apply the pattern to the one that it is meant for.")
    return stacks


def _uses_interface(kind: type) -> bool:
    forwards = (inspect.unwrap(vars(base)["forward"]) for base in kind.__mro__ if "forward" in vars(base))
    return any("ALL_ATTENTION_FUNCTIONS" in getattr(getattr(f, "__code__", None), "co_names", ()) for f in forwards)


def _paths_around(path: str) -> list[str]:
    """From the root's down to `path` itself."""
    names = path.split(".") if path else []
    return [".".join(names[:count]) for count in range(len(names) + 1)]


def _models_around(path: str, modules: dict[str, nn.Module]) -> list[str]:
    return [outer for outer in _paths_around(path) if isinstance(modules[outer], PreTrainedModel)]


def _sites(modules: dict[str, nn.Module], stack: str, paths: list[str], pattern: Pattern, backend: str) -> list[Site]:
    config = modules[stack].config
    own = [modules[path] for path in paths if not _is_cross_attention(path.removeprefix(stack), modules[path])]
    if pattern.has_layers and getattr(config, "num_hidden_groups", None) not in (
        None,
        getattr(config, "num_hidden_layers", None),
    ):
        raise NotImplementedError(
            f"layoutc cannot serve `layers` on {type(modules[stack]).__name__}, whose layers share modules"
        )
    sites = []
    for nth, module in enumerate(own):
        index = getattr(module, "layer_idx", None)
        number = index if isinstance(index, int) else nth
        sites.append(Site(module, number, config, Layer(pattern, number, backend, config)))
    return sites


def _is_cross_attention(path: str, module: nn.Module) -> bool:
    """Models share no marker for it, and it may have as many queries as keys."""
    return getattr(module, "is_cross_attention", False) is True or bool(_CROSS.search(path + type(module).__name__))
