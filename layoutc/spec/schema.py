"""The JSON Schema of spec files, built from the grammar. schema.json is a copy: `layoutc schema` rewrites it.

It describes the plain spelling of a spec. The reader also takes others, such as "32" for 32, and checks what a schema
cannot, such as whether a parameter is declared.
"""

from __future__ import annotations

import inspect
from typing import Any

from layoutc import limits
from layoutc.spec import grammar, scalars
from layoutc.spec.params import NAME, REFERENCE, SUM
from layoutc.spec.sources import preset_names

Schema = dict[str, Any]

_NODE = {"$ref": "#/definitions/node"}
_REFERENCE = {"$ref": "#/definitions/parameter"}
_SUM = {"$ref": "#/definitions/sum"}

_SELECTIONS = ("columns", "rows", "global")
# What each option means, and the least whole number that it takes. "node.option" wins over "option".
_OPTIONS: dict[str, tuple[str, int | None]] = {
    "tokens": ("Compare tokens even under `block`.", None),
    "window.last": ("How many keys, ending at the query and including it.", 1),
    "before": ("How many keys before the query.", 0),
    "after": ("How many keys after the query.", 0),
    "window.dilation": ("The step between keys.", 1),
    "chunks.size": ("The length of a chunk.", 1),
    "every": ("The period.", 1),
    "first": ("How many positions from the start.", 0),
    "last": ("How many positions at the end.", 0),
    "at": ("Positions from 0. -1 is the last key.", None),
    "offset": ("Where the chosen positions begin in each period.", None),
    "width": ("How many positions of each period.", 0),
    "shift_per_head": ("Added to `offset` once for each head.", None),
    "per_row": ("How many distinct keys each query draws.", 0),
    "seed": ("The same seed gives the same draw everywhere.", 0),
    "per_head": ("Draw anew for each head.", None),
    "among": ("Draw from all keys, or from those up to the query.", None),
    "grid": ("The length of each axis. The last runs fastest.", 1),
    "neighborhood.size": ("The side of the box on each axis, in tiles.", 1),
    "tile": ("The side of a tile on each axis. Its tokens share one box.", 1),
    "neighborhood.dilation": ("The step between keys on each axis.", 1),
    "edges": ("At the border, shift the box to keep its size, or clip it.", None),
    "file": ("A .npy, .npz, .mtx or .mtx.gz file, relative to this spec.", None),
    "input": ("The name under which each call passes the tensor.", None),
    "queries": ("How many consecutive queries share a list.", 1),
    "keys": ("How many keys a listed block holds.", 1),
}
_WORDS = {"among": ["all", "past"], "edges": ["shift", "clip"]}
_DESCRIPTIONS = {
    "rows": "Queries that see every key, chosen as `columns` chooses keys.",
    "global": "Tokens that see every key and are seen by every query.",
    "matrix": "The non-zero entries of a [queries, keys] or [heads, queries, keys] matrix.",
    "any": "The union of these nodes.",
    "all": "The intersection of these nodes.",
    "heads": "Head h follows entry h mod the number of entries.",
    "layers": "Layer l follows entry l mod the number of entries.",
}


def build_schema() -> Schema:
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "layoutc spec",
        "description": "Which keys j each query i of head h may attend to.",
        "type": "object",
        "properties": {
            "pattern": _NODE,
            "causal": _boolean() | {"description": "Intersect the pattern with j <= i, on tokens."},
            "params": _values("Defaults for the parameters, which the pattern reads as $name."),
            "name": {"type": "string"},
            "description": {"type": "string"},
            "version": {"const": grammar.VERSION},
            "$schema": {"type": "string"},
        },
        "required": ["pattern"],
        "additionalProperties": False,
        "definitions": {
            "node": _node(),
            "parameter": {"type": "string", "pattern": f"^{REFERENCE.pattern}$"},
            "with_unit": {"type": "string", "pattern": f"^{scalars.WITH_UNIT}$"},
            "signed_with_unit": {"type": "string", "pattern": f"^-?{scalars.WITH_UNIT}$"},
            "sum": {"type": "string", "pattern": f"^(?=.*\\$){SUM.pattern}$"},
        },
    }


def _node() -> Schema:
    groups = {
        name: {"description": _DESCRIPTIONS[name], "type": "array", "items": _NODE, "minItems": 1}
        for name in grammar.GROUPS
    }
    mapping = {
        "properties": {
            **{name: _leaf(name) for name in grammar.LEAVES},
            **groups,
            "not": {"description": "The complement of this node.", "allOf": [_NODE]},
            "where": _where(),
            "within": _within(),
            "use": {"description": "A preset, or a spec file.", "type": "string", "examples": preset_names()},
            "with": _values("Overrides for the parameters of the spec in `use`."),
            "block": _integer(1) | {"description": "Apply the node beside this to blocks of so many tokens."},
        },
        "additionalProperties": False,
        "dependencies": {"with": ["use"]},
        "oneOf": _one_of(*grammar.NODE_NAMES),
    }
    bare_names = [name for name in grammar.LEAVES if not _needs_options(name)]
    return {"anyOf": [{"enum": bare_names}, {"type": "object", **mapping}]}


def _where() -> Schema:
    saved = {"description": "A mask function that lc.save wrote.", "type": "string"}
    return {
        "description": "The pairs for which an expression in i, j, h, the length n and $parameters is true.",
        "anyOf": [
            {"type": "string", "minLength": 1, "maxLength": limits.MAX_EXPRESSION_CHARACTERS},
            {"type": "object", "properties": {"file": saved}, "required": ["file"], "additionalProperties": False},
        ],
    }


def _within() -> Schema:
    return {
        "description": "A pattern on some of the positions, as on a sequence of their own. No other pair.",
        "type": "object",
        "properties": {
            "start": _integer(None) | {"description": "The first position. A negative one counts from the end."},
            "stop": _integer(None) | {"description": "The position after the last, by default the end."},
            "pattern": _NODE,
        },
        "required": ["pattern"],
        "additionalProperties": False,
    }


def _needs_options(name: str) -> bool:
    return grammar.LEAVES[name].example != "{}"


def _leaf(name: str) -> Schema:
    leaf = grammar.LEAVES[name]
    schema: Schema = {
        "description": _DESCRIPTIONS.get(name) or " ".join((inspect.getdoc(leaf.constructor) or "").split()),
        "type": "object" if _needs_options(name) else ["object", "null"],
        "properties": {option: _option(name, option) for option in leaf.options},
        "additionalProperties": False,
    }
    if leaf.required:
        schema["required"] = list(leaf.required)
    if name == "window":
        schema["oneOf"] = [*_one_of("last"), {"anyOf": _one_of("before", "after")}]
    if name == "matrix":
        schema["oneOf"] = _one_of("file", "input")
    if name in _SELECTIONS:
        schema["oneOf"] = _one_of("first", "last", "at", "every", "input")
        schema["dependencies"] = {option: ["every"] for option in ("offset", "width", "shift_per_head")}
    return schema


def _one_of(*keys: str) -> list[Schema]:
    return [{"required": [key]} for key in keys]


def _option(node: str, option: str) -> Schema:
    description, least = _OPTIONS.get(f"{node}.{option}") or _OPTIONS[option]
    entry = _integer(least)
    listed: Schema = {"type": "array", "items": entry}
    if least is not None:
        listed["minItems"] = 1
    if option == "input":
        return {"description": description, "anyOf": [{"type": "string", "pattern": f"^{NAME}$"}, _REFERENCE]}
    by_reader: dict[object, Schema] = {
        scalars.integer: entry,
        scalars.integers: {"anyOf": [listed, _REFERENCE]},
        scalars.boolean: _boolean(),
        scalars.text: {"type": "string"},
        scalars.word: {"anyOf": [{"enum": _WORDS.get(option)}, _REFERENCE]},
    }
    return {"description": description, **by_reader[grammar.LEAVES[node].options[option]]}


def _integer(least: int | None) -> Schema:
    if least is None:
        return {"anyOf": [{"type": "integer"}, {"$ref": "#/definitions/signed_with_unit"}, _SUM]}
    return {"anyOf": [{"type": "integer", "minimum": least}, {"$ref": "#/definitions/with_unit"}, _SUM]}


def _boolean() -> Schema:
    return {"anyOf": [{"type": "boolean"}, _REFERENCE]}


def _values(description: str) -> Schema:
    scalar = ["number", "boolean", "string"]
    return {
        "description": description,
        "type": ["object", "null"],
        "propertyNames": {"pattern": f"^{NAME}$"},
        "additionalProperties": {"type": [*scalar, "array", "null"], "items": {"type": scalar}},
    }
