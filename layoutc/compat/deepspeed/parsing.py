"""Parses a config as DeepSpeed does: as Hjson, which is JSON that needs neither commas nor quotes."""

from __future__ import annotations

import json
from collections.abc import Callable
from typing import Any


def parse_settings(
    text: str, file: str, parse_int: Callable[[str], Any] = int, parse_entry: Callable[[Any], Any] = lambda entry: entry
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
        try:
            settings = json.loads(text, object_pairs_hook=mapping, parse_int=parse_int)
        except json.JSONDecodeError:
            import hjson

            settings = hjson.loads(text, object_pairs_hook=mapping, parse_int=parse_int)
    # hjson runs off the end of some unfinished files.
    except (ValueError, IndexError, OverflowError, RecursionError) as error:
        raise ValueError(f"cannot read {file}: {error}") from None
    if not isinstance(settings, dict):
        raise ValueError(f"{file} must hold a mapping, got {type(settings).__name__}")
    return settings
