"""The three kinds of file that hold settings for DeepSpeed's sparse attention."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

from layoutc import limits
from layoutc.compat.deepspeed import sparsity_config as classes
from layoutc.compat.deepspeed.config import MODES, class_defaults, mode_defaults
from layoutc.compat.parts import BIDIRECTIONAL, UNIDIRECTIONAL
from layoutc.errors import SpecError
from layoutc.importers.reading import read_config
from layoutc.importers.sections import build_config, entries_of, whole_number
from layoutc.importers.translation import differences, is_unidirectional, pattern_of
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


@dataclass(frozen=True)
class Imported:
    format: str
    pattern: Pattern
    differences: dict[str, str]
    """Where the pattern is not what the config's library computes, by topic."""
    notes: list[str]
    """What in the file has no effect, or was read by a guess."""


def import_file(path: Path) -> Imported:
    """Tells the kind of file by its keys, whatever its name."""
    settings = read_config(path, _WANTED)
    if "attention_config" in settings:
        if other := settings.get("sparse_config_cls") or settings.get("sparse_attention"):
            raise other.place.error("is ambiguous beside GPT-NeoX's attention_config", "Keep one of the two.")
        return _from_neox(settings)
    if "sparse_config_cls" in settings:
        return _from_model_config(settings["sparse_config_cls"], settings.get("sparse_attention"))
    if "sparse_attention" in settings:
        return _from_ds_config(settings["sparse_attention"])
    raise SpecError(
        "found no sparse attention settings",
        fix="At the top level, a ds_config.json has sparse_attention, a model config has sparse_config_cls, "
        "and a GPT-NeoX config has attention_config.",
        file=str(path),
    )


def _from_ds_config(section: Value) -> Imported:
    entries = entries_of(section)
    if "num_heads" in entries and "mode" not in entries:
        raise entries["num_heads"].place.error(
            "is ambiguous: it belongs to a model config, but there is no sparse_config_cls to name the class",
            "Add that key, or give the section a mode.",
        )
    mode = _choice(entries["mode"], MODES, "mode") if "mode" in entries else "fixed"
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
    types, entries = _layer_types(listing, settings.get("num_layers")), entries_of(section)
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


def _layer_types(listing: Value, num_layers: Value | None) -> list[str]:
    """The shortest list that, repeated, gives each layer's type."""
    layers = None if num_layers is None else whole_number(num_layers, 1)
    items = _list(listing, "a list of layer types, or of [[types], count] pairs")
    if not any(isinstance(item.content, list) for item in items):
        types = [_choice(item, _NEOX_CLASSES, "layer type") for item in items]
    else:
        types = []
        for item in items:
            if len(pair := _list(item, "[[types], count]")) != 2:
                raise item.place.error(f"expected [[types], count], got a list of {len(pair)}")
            group = [_choice(each, _NEOX_CLASSES, "layer type") for each in _list(pair[0], "a list of layer types")]
            if isinstance(pair[1].content, str) and scalars.word(pair[1]) == "all":
                if len(items) > 1:
                    raise pair[1].place.error("`all` fills every layer, so it is ambiguous beside other pairs")
                if layers is not None and layers % len(group) != 0:
                    raise item.place.error(f"num_layers={layers} is not a multiple of its {len(group)} types")
                return _period(group)
            count = whole_number(pair[1], 0)
            if len(types) + count * len(group) > limits.MAX_PATTERN_NODES:
                raise item.place.error(f"lists more layers than the limit of {limits.MAX_PATTERN_NODES:,}")
            types += group * count
    if not types or layers not in (None, len(types)):
        raise listing.place.error(f"lists {len(types)} layers" + (f", but num_layers={layers}" if layers else ""))
    return _period(types)


def _period(types: list[str]) -> list[str]:
    lengths = (length for length in range(1, len(types) + 1) if len(types) % length == 0)
    return next(types[:length] for length in lengths if types[length:] == types[:-length])


def _list(value: Value, what: str) -> list[Value]:
    if not isinstance(value.content, list):
        raise value.expected(what)
    if not value.content:
        raise value.place.error(f"expected {what}, got an empty list")
    return value.content


def _choice(value: Value, known: Collection[str], what: str) -> str:
    if (word := scalars.word(value)) not in known:
        raise value.place.error(f"there is no pattern for the {what} {quote(word)}", suggest(word, known))
    return word


def _unread(entries: Collection[str], read: Collection[str], who: str) -> list[str]:
    unread = [quote(key) for key in entries if key not in read]
    named = ", ".join(unread[:_MOST_KEYS_NAMED]) + ", ..." * (len(unread) > _MOST_KEYS_NAMED)
    return [f"{who} ignores {named}, and so does the spec."] if unread else []
