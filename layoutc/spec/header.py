"""What a spec says about itself, apart from its pattern."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass
from pathlib import Path

from layoutc.errors import SpecError
from layoutc.spec import grammar, scalars, sources
from layoutc.spec.params import named_values
from layoutc.spec.values import Value


@dataclass(frozen=True)
class Header:
    name: str | None
    description: str | None
    params: dict[str, object]


def read_header(path_or_preset: str) -> Header:
    top = grammar.top_entries(sources.find(path_or_preset, Path()).read().root)
    name, description = (
        scalars.text(top[key]).strip() if key in top and top[key].content else None for key in ("name", "description")
    )
    return Header(name, description, {key: _plain(value) for key, value in named_values(top.get("params")).items()})


def _plain(value: Value) -> object:
    if isinstance(value.content, list):
        return [_plain(entry) for entry in value.content]
    for read in (scalars.integer, scalars.boolean):
        with contextlib.suppress(SpecError):
            return read(value)
    return value.content
