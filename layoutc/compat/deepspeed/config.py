"""The `sparse_attention` section of a ds_config.json, read as DeepSpeed reads it."""

from __future__ import annotations

import copy
import inspect
import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from layoutc.compat.deepspeed import sparsity_config as classes
from layoutc.compat.deepspeed.parsing import parse_settings
from layoutc.compat.parts import BIDIRECTIONAL
from layoutc.spec.decoding import decode

__all__ = ["DeepSpeedConfig"]

MODES: dict[str, type[classes.SparsityConfig]] = {
    "dense": classes.DenseSparsityConfig,
    "fixed": classes.FixedSparsityConfig,
    "variable": classes.VariableSparsityConfig,
    "bigbird": classes.BigBirdSparsityConfig,
    "bslongformer": classes.BSLongformerSparsityConfig,
}
_UNREAD_KEYS = {"dense": "different_layout_per_head", "bigbird": "attention", "bslongformer": "attention"}


class DeepSpeedConfig:
    """`sparse_attention` is the section with its mode's defaults filled in, or None. No other section is read."""

    def __init__(self, config: str | os.PathLike[str] | Mapping[str, Any]) -> None:
        if not isinstance(config, Mapping):
            path = Path(config)
            config = parse_settings(decode(path.read_bytes(), str(path)), str(path))
        self.sparse_attention = _with_defaults(config["sparse_attention"]) if "sparse_attention" in config else None

    def sparsity_config(self, num_heads: int) -> classes.SparsityConfig:
        """An instance of the section's class."""
        if self.sparse_attention is None:
            raise ValueError("the config has no sparse_attention section")
        options = dict(self.sparse_attention)
        return MODES[options.pop("mode")](num_heads, **options)


def class_defaults(kind: type[classes.SparsityConfig]) -> dict[str, Any]:
    """Each parameter after `num_heads`."""
    parameters = list(inspect.signature(kind).parameters.values())[1:]
    return {parameter.name: copy.copy(parameter.default) for parameter in parameters}


def mode_defaults(mode: str) -> dict[str, Any]:
    """The keys that the section has in this mode. They are nearly the class's, with nearly the same defaults."""
    defaults = {key: value for key, value in class_defaults(MODES[mode]).items() if key != _UNREAD_KEYS.get(mode)}
    return defaults | {"num_random_blocks": 0} if mode == "bigbird" else defaults


def _with_defaults(section: Any) -> dict[str, Any]:
    if not isinstance(section, Mapping):
        raise ValueError(f"sparse_attention must be a mapping, got {type(section).__name__}")
    mode = section.get("mode", "fixed")
    if not isinstance(mode, str) or mode not in MODES:
        raise NotImplementedError(f"the sparse_attention mode must be one of {', '.join(MODES)}, got {mode!r}")
    if _UNREAD_KEYS.get(mode) == "attention" and section.get("attention", BIDIRECTIONAL) != BIDIRECTIONAL:
        warnings.warn(
            f"DeepSpeed drops attention={section['attention']!r} in mode {mode!r}, so the layout is bidirectional. "
            f"To have it otherwise, build {MODES[mode].__name__} yourself.",
            stacklevel=3,
        )
    return {"mode": mode} | {key: section.get(key, default) for key, default in mode_defaults(mode).items()}
