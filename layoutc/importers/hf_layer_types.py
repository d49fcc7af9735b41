"""The transformers models whose layers each have full, sliding or chunked attention."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from layoutc.importers.hf_settings import Settings, by_layer
from layoutc.importers.values import entries_of, list_of
from layoutc.language import constructors as lc
from layoutc.language.nodes import Pattern
from layoutc.spec import scalars
from layoutc.spec.values import Value, quote

FULL, SLIDING, CHUNKED = "full_attention", "sliding_attention", "chunked_attention"
Rule = Callable[[Settings, int], str]


def _all_sliding(settings: Settings, layer: int) -> str:
    return SLIDING


def _full_every(period: int, key: str | None = None) -> Rule:
    """`key` names the setting that replaces the period, if the model reads one."""
    return lambda settings, layer: SLIDING if (layer + 1) % (settings.number(key, period) if key else period) else FULL


def _qwen(settings: Settings, layer: int) -> str:
    return SLIDING if layer >= settings.number("max_window_layers", 28, least=0) else FULL


def _qwen2_moe(settings: Settings, layer: int) -> str:
    return SLIDING if layer % 2 == 0 and layer < settings.number("max_window_layers", 28, least=0) else FULL


def _llama4(settings: Settings, layer: int) -> str:
    listing = settings.get("no_rope_layers")
    if listing is None or not listing.content:
        return CHUNKED if (layer + 1) % settings.number("no_rope_layer_interval", 4) else FULL
    flags = list_of(listing, "a list of 0 and 1")
    if layer >= len(flags):
        raise listing.place.error(f"has no entry for layer {layer}")
    # Despite the name, 1 marks a layer with rotary positions.
    return CHUNKED if scalars.boolean(flags[layer]) else FULL


def _modernbert(settings: Settings, layer: int) -> str:
    return SLIDING if layer % settings.number("global_attn_every_n_layers", 3) else FULL


@dataclass(frozen=True)
class Family:
    """A model's defaults. `rule` gives a layer's type where the config lists none."""

    layers: int
    window: int | None
    rule: Rule = _all_sliding
    reads_layer_types: bool = True
    # Whether the window is off unless `use_sliding_window` turns it on.
    has_switch: bool = False
    chunk: int | None = None


FAMILIES = {
    "cohere2": Family(40, 4096, _full_every(4, "sliding_window_pattern")),
    "gemma2": Family(26, 4096, _full_every(2)),
    "gemma3_text": Family(26, 4096, _full_every(6, "sliding_window_pattern")),
    "gemma3n_text": Family(35, 512, _full_every(5)),
    "gpt_oss": Family(36, 128, _full_every(2)),
    "llama4_text": Family(48, None, _llama4, chunk=8192),
    "ministral": Family(32, 4096),
    "mistral": Family(32, 4096),
    "mixtral": Family(32, None, reads_layer_types=False),
    "modernbert": Family(22, None, _modernbert),
    "olmo3": Family(32, 4096, _full_every(4)),
    "phi3": Family(32, None, reads_layer_types=False),
    "phimoe": Family(32, None, reads_layer_types=False),
    "qwen2": Family(32, 4096, _qwen, has_switch=True),
    "qwen2_moe": Family(24, 4096, _qwen2_moe, has_switch=True),
    "qwen3": Family(32, 4096, _qwen, has_switch=True),
    "qwen3_moe": Family(24, 4096, reads_layer_types=False, has_switch=True),
    "starcoder2": Family(30, None, reads_layer_types=False),
}


def read_layered(settings: Settings) -> tuple[Pattern, dict[str, str]]:
    family, found = FAMILIES.get(settings.model_type), {}
    listing = settings.get("layer_types") if family is None or family.reads_layer_types else None
    types = None if listing is None else _listed_types(settings, listing)
    _refuse_settings_by_layer(settings)
    patterns = _patterns(settings, family)
    if types is None:
        if patterns.keys() == {FULL}:
            is_off = settings.get("sliding_window") is not None
            raise settings.no_pattern("use_sliding_window is off" if is_off else "it sets no window or chunk size")
        if family is None:
            raise settings.error(
                "model_type",
                f"it is not known which layers of {quote(settings.model_type)} use its window or chunks, if any do",
                f"List them in layer_types, each as {FULL}, {SLIDING} or {CHUNKED}.",
            )
        types = [family.rule(settings, layer) for layer in settings.layers(family.layers)]
    if set(types) == {FULL}:
        raise settings.no_pattern("every layer has full attention")
    if missing := sorted(set(types) - patterns.keys()):
        raise settings.error("layer_types", f"there are layers with {missing[0]}, but no size for it is in effect")
    if family is None:
        found["unknown_model"] = (
            f"the model type {quote(settings.model_type)} is not known here, so the spec reads layer_types as "
            "transformers does for most decoders. The model's own code may differ: an encoder also sees ahead."
        )
    return by_layer([patterns[name] for name in types]), found


def _listed_types(settings: Settings, listing: Value) -> list[str]:
    items = list_of(listing, "a list of layer types")
    settings.check_one_for_each_layer("layer_types", items)
    # transformers still reads this older name.
    types = [FULL if (word := scalars.word(item)) == "attention" else word for item in items]
    for item, name in zip(items, types, strict=True):
        if name not in (FULL, SLIDING, CHUNKED):
            raise item.place.error(
                f"the layer type {quote(name)} is not attention under a fixed mask, so no pattern describes it",
                f"Only {FULL}, {SLIDING} and {CHUNKED} are: write a spec for those layers.",
            )
    return types


def _refuse_settings_by_layer(settings: Settings) -> None:
    for layer in entries_of(settings.get("per_layer_config")).values():
        for key, value in entries_of(layer).items():
            if key in ("sliding_window", "attention_chunk_size", "is_causal"):
                raise value.place.error("a setting for one layer is not imported", "Write a spec with `layers`.")


def _patterns(settings: Settings, family: Family | None) -> dict[str, Pattern]:
    """By layer type, for each type whose size is set."""
    if settings.model_type == "modernbert":
        return _both_ways(settings.number("local_attention", 128) // 2)
    window, ignores_switch = None, family is not None and not family.has_switch
    if ignores_switch or settings.flag("use_sliding_window", default=family is None):
        window = settings.number_or_none("sliding_window", family.window if family else None)
    # Gemma 4 writes "vision" where only the tokens of an image see ahead.
    if (both := settings.get("use_bidirectional_attention")) and scalars.word(both) not in ("false", "vision"):
        if settings.model_type != "gemma3_text":
            raise both.place.error("is imported for Gemma 3 alone, since models differ in the window that it gives")
        if scalars.boolean(both):
            return _both_ways(window and window // 2)
    if not settings.flag("is_causal", default=True):
        return _both_ways(window)
    patterns = {FULL: lc.causal()}
    if window:
        patterns[SLIDING] = lc.window(last=window)
    if chunk := settings.number_or_none("attention_chunk_size", family.chunk if family else None):
        patterns[CHUNKED] = lc.chunks(chunk) & lc.causal()
    return patterns


def _both_ways(radius: int | None) -> dict[str, Pattern]:
    return {FULL: lc.full()} | ({} if radius is None else {SLIDING: lc.window(before=radius, after=radius)})
