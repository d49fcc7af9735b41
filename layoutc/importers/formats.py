"""Tells the kinds of config apart, and reads the three that hold settings for DeepSpeed's sparse attention."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from pathlib import Path

from layoutc.compat.deepspeed import sparsity_config as classes
from layoutc.compat.deepspeed.config import MODES, class_defaults, mode_defaults
from layoutc.compat.parts import BIDIRECTIONAL, UNIDIRECTIONAL
from layoutc.errors import SpecError
from layoutc.importers import hf_models
from layoutc.importers.hf_settings import KEYS
from layoutc.importers.layer_lists import grouped_types
from layoutc.importers.reading import read_config
from layoutc.importers.result import Imported
from layoutc.importers.sections import build_config
from layoutc.importers.translation import differences, is_unidirectional, pattern_of
from layoutc.importers.values import choice, entries_of
from layoutc.language import constructors as lc
from layoutc.language.nodes import Pattern
from layoutc.spec import scalars
from layoutc.spec.values import Place, Value, located, quote, suggest

_WANTED = (
    "sparse_attention",
    "sparse_config_cls",
    "attention_config",
    "sparsity_config",
    "num_layers",
    "sliding_window_width",
)
_CLASSES = {kind.__name__: kind for kind in (*MODES.values(), classes.LocalSlidingWindowSparsityConfig)}
_NEOX_CLASSES: dict[str, type[classes.SparsityConfig]] = {
    "global": classes.DenseSparsityConfig,
    "flash": classes.DenseSparsityConfig,
    "local": classes.LocalSlidingWindowSparsityConfig,
    "sparse_fixed": classes.FixedSparsityConfig,
    "sparse_variable": classes.VariableSparsityConfig,
    "bigbird": classes.BigBirdSparsityConfig,
    "bslongformer": classes.BSLongformerSparsityConfig,
}
_MOST_KEYS_NAMED = 10


def import_file(path: Path) -> Imported:
    """Tells the kind of file by its keys, whatever its name."""
    entries = read_config(path, (*_WANTED, *KEYS))
    settings = {name: value for name, value in entries.items() if value.content is not None}
    if "attention_config" in settings:
        if other := settings.get("sparse_config_cls") or settings.get("sparse_attention"):
            raise other.place.error("is ambiguous beside GPT-NeoX's attention_config", "Keep one of the two.")
        return _from_neox(settings)
    if "sparse_config_cls" in settings:
        return _from_model_config(settings["sparse_config_cls"], settings.get("sparse_attention"))
    if "sparse_attention" in settings:
        return _from_ds_config(settings["sparse_attention"])
    if settings.keys() & {"model_type", "layer_types", "sliding_window", "text_config"}:
        return hf_models.import_model(entries, Place(str(path)))
    raise SpecError(
        "found no sparse attention settings",
        fix="At the top level, a ds_config.json has sparse_attention, a model config has sparse_config_cls, "
        "a GPT-NeoX config has attention_config, and a transformers config has model_type.",
        file=str(path),
    )


def _from_ds_config(section: Value) -> Imported:
    entries = entries_of(section)
    if "num_heads" in entries and "mode" not in entries:
        raise entries["num_heads"].place.error(
            "is ambiguous: it belongs to a model config, but there is no sparse_config_cls to name the class",
            "Add that key, or give the section a mode.",
        )
    mode = choice(entries["mode"], MODES, "mode") if "mode" in entries else "fixed"
    defaults = mode_defaults(mode)
    given = {key: value for key, value in entries.items() if key in defaults}
    config = build_config(MODES[mode], given, defaults, section.place)
    notes = _unread(entries, {"mode", *defaults}, f"in mode {mode}, DeepSpeed")
    if "attention" in entries.keys() - defaults.keys() and entries["attention"].content != BIDIRECTIONAL:
        notes.append(f"so mode {mode} is bidirectional whatever `attention` says. To change that, add `causal: true`.")
    notes += [
        f"{key} is read as false. In a file, DeepSpeed would take {quote(scalars.text(value))} as text, which is true."
        for key, value in given.items()
        if getattr(config, key) is False and value.content not in ("false", "0")
    ]
    return _single("deepspeed", config, section.place, notes)


def _from_model_config(class_path: Value, section: Value | None) -> Imported:
    *modules, name = re.split(r"[:.]", scalars.text(class_path).strip())
    kind = next((kind for known, kind in _CLASSES.items() if known.lower() == name.lower()), None)
    if kind is None:
        raise class_path.place.error(
            f"{quote(name)} is not one of DeepSpeed's layout classes, and no code is imported", suggest(name, _CLASSES)
        )
    notes = []
    if modules and modules[0].lower() not in ("deepspeed", "layoutc"):
        notes.append(f"{quote('.'.join(modules))} is not imported: its class is taken for DeepSpeed's {kind.__name__}.")
    given = {key: value for key, value in entries_of(section).items() if key != "num_heads"}
    for key, value in given.items():
        if key not in class_defaults(kind):
            raise value.place.error(f"{kind.__name__} has no such parameter", suggest(key, class_defaults(kind)))
    place = (section or class_path).place
    return _single("model_config", build_config(kind, given, {}, place), place, notes)


def _single(format: str, config: classes.SparsityConfig, place: Place, notes: list[str]) -> Imported:
    with located(place):
        pattern = pattern_of(config) & lc.causal(tokens=True) if is_unidirectional(config) else pattern_of(config)
    return Imported(format, pattern, differences(config, has_causal_mask=False), notes)


def _from_neox(settings: Mapping[str, Value]) -> Imported:
    listing, section = settings["attention_config"], settings.get("sparsity_config")
    types, entries = grouped_types(listing, settings.get("num_layers"), _NEOX_CLASSES), entries_of(section)
    place = (section or listing).place
    patterns: dict[str, Pattern] = {}
    found: dict[str, str] = {}
    read: set[str] = set()
    for name in dict.fromkeys(types):
        kind = _NEOX_CLASSES[name]
        keys = class_defaults(kind).keys() - {"attention", "horizontal_global_attention"}
        given = {key: value for key, value in entries.items() if key in keys}
        defaults: dict[str, object] = {"attention": UNIDIRECTIONAL}
        if kind is classes.DenseSparsityConfig:
            given, defaults = {}, {}
        read |= given.keys()
        if name == "local":
            defaults["num_sliding_window_blocks"] = 4
            if "num_local_blocks" in entries:
                given["num_sliding_window_blocks"] = entries["num_local_blocks"]
                read.add("num_local_blocks")
        config = build_config(kind, given, defaults, place)
        with located(place):
            patterns[name] = pattern_of(config)
        found |= differences(config, has_causal_mask=True)
    if "flash" in types and "sliding_window_width" in settings:
        found["sliding_window"] = "the spec lets `flash` layers see the whole past, without sliding_window_width."
    with located(listing.place):
        by_layer = lc.layers(patterns[name] for name in types) if len(types) > 1 else patterns[types[0]]
        pattern = by_layer & lc.causal(tokens=True)
    return Imported("gpt_neox", pattern, found, _unread(entries, read, "for these layer types, GPT-NeoX"))


def _unread(entries: Collection[str], read: Collection[str], who: str) -> list[str]:
    unread = [quote(key) for key in entries if key not in read]
    named = ", ".join(unread[:_MOST_KEYS_NAMED]) + ", ..." * (len(unread) > _MOST_KEYS_NAMED)
    return [f"{who} ignores {named}, and so does the spec."] if unread else []
