"""Parses a config as DeepSpeed does: as Hjson, which is JSON that needs neither commas nor quotes."""

from __future__ import annotations

import json
from collections.abc import Callable
from typing import Any


def _json_or_hjson(text: str, **options: Any) -> Any:
    try:
        return json.loads(text, **options)
    except json.JSONDecodeError:
        import hjson

        return hjson.loads(text, **options)


def parse_settings(
    text: str, file: str, loads: Callable[..., Any] = _json_or_hjson, parse_entry: Callable[[Any], Any] = lambda x: x
) -> dict[str, Any]:
    """`parse_entry` is applied to the value of every key. Raises `ValueError` for all that is not a config."""

    def mapping(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        entries: dict[str, Any] = {}
        for key, value in pairs:
            if key in entries:
                raise ValueError(f"duplicate key {key!r}")
            entries[key] = parse_entry(value)
        return entries

    try:
        settings = loads(text, object_pairs_hook=mapping)
    # hjson runs off the end of some unfinished files.
    except (ValueError, IndexError, OverflowError, RecursionError) as error:
        raise ValueError(f"cannot read {file}: {error}") from None
    if not isinstance(settings, dict):
        raise ValueError(f"{file} must hold a mapping, got {type(settings).__name__}")
    return settings
