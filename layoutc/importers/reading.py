"""Reads a config file, in YAML, JSON or Hjson, into the values of the spec reader and within its limits."""

from __future__ import annotations

import os
import re
from collections.abc import Collection
from functools import partial
from pathlib import Path
from typing import Any

from layoutc import limits
from layoutc.compat.deepspeed.parsing import parse_settings
from layoutc.errors import SpecError
from layoutc.spec.decoding import clean_text
from layoutc.spec.syntax import parse
from layoutc.spec.values import Place, Value, add_entry, from_python, normal_name

_NOT_YAML = re.compile(
    r"""
    (?P<string> "(?:[^"\\\n]|\\.)*+"? | '[^'\n]*+'? )                   # matched so that it is left alone
    | (?<=[{,\n]) (?P<key> [ \t]*+ \w++: ) (?=\S)                      # YAML reads block:32 as one word
    | (?<![A-Za-z:/._]) (?: (?:\#|//).* | /\*(?s:.*?)(?:\*/|\Z) )      # a comment, but not within a word or a URL
    """,
    re.VERBOSE,
)
# hjson takes quadratic time in the length of a line.
_LONGEST_HJSON_LINE = 2000


def read_config(path: Path, wanted: Collection[str]) -> dict[str, Value]:
    """The top-level entries among `wanted`. As in GPT-NeoX, a hyphen in their keys stands for an underscore."""
    file = str(path)
    # Unlike Path.is_file, this also answers for names that no file can have.
    if not os.path.isfile(path):  # noqa: PTH113
        raise SpecError("is not a regular file" if os.path.exists(path) else "there is no such file", file=file)  # noqa: PTH110
    with path.open("rb") as stream:
        saved = stream.read(limits.MAX_SPEC_BYTES + 1)
    try:
        root = _parse(clean_text(saved, file), file, wanted)
        if not isinstance(root.content, dict):
            raise root.expected("a mapping of settings")
        entries: dict[str, Value] = {}
        for key, value in root.content.items():
            if (name := _setting_name(key)) in wanted:
                add_entry(entries, name, value)
    except SpecError as error:
        raise _about_a_config(error) from None
    return entries


def _setting_name(key: str) -> str:
    return normal_name(key).replace("-", "_")


def _respell(match: re.Match[str]) -> str:
    return match["string"] or f"{match['key'] or ''} " + "\n" * match[0].count("\n")


def _parse(text: str, file: str, wanted: Collection[str]) -> Value:
    bare = _NOT_YAML.sub(_respell, text)
    if not bare.lstrip().removeprefix("---").lstrip().startswith("{"):
        return parse(text, file).root
    # Without its comments and tabs, JSON with trailing commas is YAML, whose parser knows each value's line.
    try:
        return parse(clean_text(bare.replace("\t", " "), file), file).root
    except SpecError as error:
        may_be_hjson = error.problem.startswith(("not valid YAML", "duplicate key"))
        if not may_be_hjson or max(map(len, text.split("\n"))) > _LONGEST_HJSON_LINE:
            raise
        import hjson

        try:
            settings = parse_settings(text, file, partial(hjson.loads, parse_int=str), _as_written)
        except ValueError:
            raise error from None  # Unlike Hjson's, it names the line and a fix.
    return from_python({key: value for key, value in settings.items() if _setting_name(key) in wanted}, Place(file))


def _as_written(value: Any) -> Any:
    # In Hjson, a bare word such as `None,` runs to the end of its line.
    return "false" if value is False else value.removesuffix(",") if isinstance(value, str) else value


def _about_a_config(error: SpecError) -> SpecError:
    """The spec reader's message, without its advice on how to write a spec."""
    is_about_specs = error.fix is not None and re.search(r"`|\bspec\b|\$name", error.fix)
    return SpecError(
        re.sub(r"\b(the|a) spec\b", r"\1 config", error.problem).replace(", parameters and `use`", ""),
        field=error.field,
        fix=None if is_about_specs else error.fix,
        file=error.file,
        line=error.line,
    )
