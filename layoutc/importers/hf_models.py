"""The pattern of a transformers config.json, and the models that have settings of their own for it."""

from __future__ import annotations

from collections.abc import Mapping

from layoutc.importers.hf_layer_types import FAMILIES, read_layered
from layoutc.importers.hf_settings import Settings, by_layer
from layoutc.importers.layer_lists import grouped_types
from layoutc.importers.result import Imported
from layoutc.importers.values import choice, entries_of, list_of, whole_number
from layoutc.language import constructors as lc
from layoutc.language.nodes import Pattern
from layoutc.spec import scalars
from layoutc.spec.values import Place, Value

# A pattern, and by topic where it is not the model's mask.
Reading = tuple[Pattern, dict[str, str]]


def import_model(entries: Mapping[str, Value], place: Place) -> Imported:
    settings, found = _settings(entries, place), {}
    if text := settings.get("text_config"):
        nested = f"{settings.model_type}_text"
        settings = _settings(entries_of(text), text.place, nested if nested in FAMILIES else settings.model_type)
        found["text_only"] = (
            "the spec is for the language model on text. It leaves out the model's encoders, and any mask that lets "
            "the tokens of an image or a prompt see each other in both directions."
        )
    if settings.flag("is_encoder_decoder", default=False):
        raise settings.error(
            "is_encoder_decoder", "an encoder and a decoder have no one pattern", "Write a spec for each."
        )
    pattern, differences = _READERS.get(settings.model_type, read_layered)(settings)
    return Imported("transformers", pattern, found | differences, [])


def _settings(entries: Mapping[str, Value], place: Place, default_type: str = "") -> Settings:
    given = entries.get("model_type")
    return Settings(scalars.word(given) if given and given.content else default_type, entries, place)


def _gpt_neo(settings: Settings) -> Reading:
    patterns = {"global": lc.causal(), "local": lc.window(last=settings.number("window_size", 256))}
    # A saved config has both lists, and the expanded one wins.
    listing = settings.get("attention_layers") or settings.get("attention_types")
    types = grouped_types(listing, settings.get("num_layers"), patterns) if listing else ["global", "local"]
    if "local" not in types:
        raise settings.no_pattern("every layer is global")
    return lc.layers(patterns[name] for name in types) if len(types) > 1 else patterns[types[0]], {}


def _longformer(settings: Settings) -> Reading:
    given = settings.get("attention_window") or Value("512", settings.place)
    widths = [given]
    if isinstance(given.content, list):
        widths = list_of(given, "a width for each layer")
        settings.check_one_for_each_layer("attention_window", widths)
    windows = []
    for width in widths:
        radius, is_odd = divmod(whole_number(width, 2), 2)
        if is_odd:
            raise width.expected("an even width")
        windows.append(lc.window(before=radius, after=radius))
    return by_layer(windows), {
        "global_tokens": "the spec has no global tokens: Longformer takes them from each input's "
        "global_attention_mask, and gives them projections of their own. "
        "For the same ones in every input, join the spec with `global: {first: N}`."
    }


def _big_bird(settings: Settings) -> Reading:
    kind = settings.get("attention_type")
    if kind and choice(kind, ("block_sparse", "original_full"), "attention type") == "original_full":
        raise settings.no_pattern("attention_type is original_full")
    if settings.flag("is_decoder", default=False):
        raise settings.no_pattern("as a decoder with a cache, BigBird has full attention")
    block, drawn = settings.number("block_size", 64), settings.number("num_random_blocks", 3, least=0)
    pattern, found = lc.window(before=1, after=1) | lc.global_(at=[0, -1]), {}
    if drawn:
        pattern |= lc.random(drawn, per_head=True)
        found["random"] = (
            "the spec draws as many random blocks as BigBird, but other ones, and the same in every layer. "
            "Outside training, transformers draws none and counts the first block again in their place."
        )
    found["short_input"] = (
        f"BigBird has full attention on inputs of up to {(5 + 2 * drawn) * block:,} tokens. The spec stays sparse."
    )
    return lc.block(block, pattern), found


def _phi3_small(settings: Settings) -> Reading:
    stride = settings.number("blocksparse_vert_stride", 8)
    # With fewer heads than the stride has blocks, the heads spread out over it.
    step = max(stride // settings.number("num_attention_heads", 32), 1)
    shift = 0 if settings.flag("blocksparse_homo_head_pattern", default=False) else -step
    recent = lc.window(last=settings.number("blocksparse_num_local_blocks", 16))
    strided = lc.columns(every=stride, offset=stride - 1, shift_per_head=shift)
    sparse, dense = lc.block(settings.number("blocksparse_block_size", 64), recent | strided), lc.full()
    period = settings.number_or_none("dense_attention_every_n_layers", 2, least=0)
    if period == 1:
        raise settings.no_pattern("every layer is dense")
    layers = [dense if period and (layer + 1) % period == 0 else sparse for layer in settings.layers(32)]
    return by_layer(layers) & lc.causal(tokens=True), {}


_READERS = {"big_bird": _big_bird, "gpt_neo": _gpt_neo, "longformer": _longformer, "phi3small": _phi3_small}
