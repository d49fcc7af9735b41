"""Builds one of DeepSpeed's config classes from the values of a section."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from layoutc import limits
from layoutc.compat.deepspeed import sparsity_config as classes
from layoutc.compat.deepspeed.config import class_defaults
from layoutc.compat.parts import BIDIRECTIONAL, UNIDIRECTIONAL
from layoutc.importers.values import whole_number
from layoutc.spec import scalars
from layoutc.spec.values import Place, Value, quote

# These two do not check `attention`, and take every other spelling for this value.
_OTHER_DIRECTION = {
    classes.BSLongformerSparsityConfig: BIDIRECTIONAL,
    classes.LocalSlidingWindowSparsityConfig: UNIDIRECTIONAL,
}


def build_config(
    kind: type[classes.SparsityConfig], given: Mapping[str, Value], defaults: Mapping[str, Any], place: Place
) -> classes.SparsityConfig:
    """`given` holds only parameters of the class, and `defaults` replace the class's own."""
    options = dict(defaults) | {key: _option(kind, key, value) for key, value in given.items()}
    try:
        # A pattern is the same for any number of heads.
        config = kind(num_heads=1, **options)
        if isinstance(config, classes.VariableSparsityConfig):
            config._window_sizes()
    except (ValueError, NotImplementedError) as error:
        raise place.error(str(error)[:300]) from None
    is_past_only = isinstance(config, classes.BigBirdSparsityConfig) and config.attention == UNIDIRECTIONAL
    if is_past_only and options.get("num_random_blocks", 1) > 1:
        raise given["num_random_blocks"].place.error(
            "unidirectional BigBird cannot draw more than one block, as its first row has only one", "Use 0 or 1."
        )
    return config


def _option(kind: type[classes.SparsityConfig], key: str, value: Value) -> Any:
    default = class_defaults(kind)[key]
    if key == "attention":
        return _direction(kind, value)
    if isinstance(default, bool):
        return scalars.boolean(value)
    if isinstance(default, int):
        return whole_number(value, 1 if key == "block" else 0)
    # DeepSpeed's reference page spells null as Python does.
    if default is None and not isinstance(value.content, list | dict) and (value.content or "none").lower() == "none":
        return None
    if not isinstance(value.content, list):
        raise value.expected("a list of whole numbers", "Write it in brackets, as in [4].")
    return [whole_number(entry, 0 if key == "local_window_blocks" else -limits.MAX_TOKENS) for entry in value.content]


def _direction(kind: type[classes.SparsityConfig], value: Value) -> str:
    written, word = scalars.text(value), scalars.word(value)
    if kind in _OTHER_DIRECTION and written not in (UNIDIRECTIONAL, BIDIRECTIONAL) and word != _OTHER_DIRECTION[kind]:
        raise value.place.error(
            f"{quote(written)} is ambiguous: {kind.__name__} takes it for {_OTHER_DIRECTION[kind]!r} without a word",
            f"Write exactly {UNIDIRECTIONAL!r} or {BIDIRECTIONAL!r}.",
        )
    if word not in (UNIDIRECTIONAL, BIDIRECTIONAL):
        raise value.expected(f"{UNIDIRECTIONAL!r} or {BIDIRECTIONAL!r}")
    return word
