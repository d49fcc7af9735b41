"""`layoutc presets`."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Annotated

import typer

from layoutc.cli import output
from layoutc.cli.options import Json
from layoutc.spec import preset_names, sources
from layoutc.spec.header import read_header
from layoutc.spec.values import normal_name, quote, suggest


def presets(
    name: Annotated[
        str | None, typer.Argument(metavar="NAME", help="Print this preset's YAML, to start a spec from.")
    ] = None,
    as_json: Json = False,
) -> None:
    """List the built-in patterns, or print one."""
    if name is None:
        _list(as_json)
        return
    preset = normal_name(name)
    if preset not in preset_names():
        raise ValueError(f"there is no preset {quote(name)}. {suggest(preset, preset_names())}")
    text = sources.find(preset, Path()).file.read_text(encoding="utf-8")
    if as_json:
        output.print_json(_facts(preset) | {"spec": text})
    else:
        output.say(text.rstrip("\n"))


def _list(as_json: bool) -> None:
    if as_json:
        output.print_json([_facts(name) for name in preset_names()])
        return
    rows = []
    for name in preset_names():
        header = read_header(name)
        defaults = (f"{key}={json.dumps(value, separators=(',', ':'))}" for key, value in header.params.items())
        rows.append((name, " ".join(defaults), header.description))
    output.print_table(("preset", "parameters", "description"), rows, left=range(3))


def _facts(name: str) -> dict[str, object]:
    header = read_header(name)
    return {"name": name, "description": header.description, "params": header.params}
