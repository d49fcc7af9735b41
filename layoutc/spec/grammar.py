"""The keys that a spec may hold, and what to tell the author of one that holds others."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass

from layoutc.language import constructors
from layoutc.language.nodes import Pattern
from layoutc.spec.scalars import boolean, integer, integers, text, word
from layoutc.spec.sources import preset_names
from layoutc.spec.values import Value, normal_name, quote, suggest

VERSION = 1


@dataclass(frozen=True)
class Leaf:
    """A node without children. `options` maps each keyword of its constructor to the reader of that value."""

    constructor: Callable[..., Pattern]
    example: str
    options: Mapping[str, Callable[[Value], object]]
    required: tuple[str, ...] = ()


_POSITIONS = {
    "first": integer,
    "last": integer,
    "at": integers,
    "every": integer,
    "offset": integer,
    "width": integer,
    "shift_per_head": integer,
    "input": text,
}
LEAVES = {
    "full": Leaf(constructors.full, "{}", {}),
    "causal": Leaf(constructors.causal, "{}", {"tokens": boolean}),
    "window": Leaf(constructors.window, "{last: N}", dict.fromkeys(("last", "before", "after", "dilation"), integer)),
    "chunks": Leaf(constructors.chunks, "{size: N}", {"size": integer}, ("size",)),
    "stride": Leaf(constructors.stride, "{every: N}", {"every": integer}, ("every",)),
    "columns": Leaf(constructors.columns, "{first: N}", _POSITIONS),
    "rows": Leaf(constructors.rows, "{first: N}", _POSITIONS),
    "global": Leaf(constructors.global_, "{first: N}", _POSITIONS),
    "random": Leaf(
        constructors.random,
        "{per_row: N}",
        {"per_row": integer, "seed": integer, "per_head": boolean, "among": word},
        ("per_row",),
    ),
    "neighborhood": Leaf(
        constructors.neighborhood,
        "{grid: [64, 64], size: [7, 7]}",
        {"grid": integers, "size": integers, "dilation": integers, "edges": word, "tile": integers},
        ("grid", "size"),
    ),
    "matrix": Leaf(constructors.matrix, "{file: mask.npy}", {"file": text, "input": text}),
    "groups": Leaf(constructors.groups, "{input: ids}", {"input": text}, ("input",)),
    "selected": Leaf(
        constructors.selected, "{input: top, keys: N}", {"input": text, "queries": integer, "keys": integer}, ("input",)
    ),
}
GROUPS = {
    "any": constructors.any_,
    "all": constructors.all_,
    "heads": constructors.heads,
    "layers": constructors.layers,
}
NODE_NAMES = (*LEAVES, *GROUPS, "not", "where", "within", "use")
WITHIN_BOUNDS = ("start", "stop")
_NODE_KEYS = (*NODE_NAMES, "block", "with")
_TOP_KEYS = ("pattern", "causal", "params", "name", "description", "version", "$schema")


def top_entries(root: Value) -> dict[str, Value]:
    if not isinstance(root.content, dict):
        raise root.expected("a mapping with the key `pattern`", "The shortest spec is `pattern: causal`.")
    for name, value in root.content.items():
        if name not in _TOP_KEYS and name in _NODE_KEYS:
            raise value.place.error(f"`{name}` cannot stand at the top of a spec", "Indent it under `pattern:`.")
    _check_keys(root.content, _TOP_KEYS)
    if "pattern" not in root.content:
        raise root.place.child("pattern", root.place.line).error("is missing", "Add one, such as `pattern: full`.")
    return root.content


def node_entries(node: Value) -> tuple[str, dict[str, Value]]:
    """The name of a node, and its keys. A bare name stands for that node without options."""
    if isinstance(node.content, list):
        raise node.expected("one node", "Put the list under `any` for a union, or `all` for an intersection.")
    if not node.content:
        raise node.place.error("holds no node", "Write one, such as `causal` or `window: {last: 256}`.")
    entries = node.content if isinstance(node.content, dict) else {normal_name(node.content): Value(None, node.place)}
    names = [name for name in entries if name in NODE_NAMES]
    for name, value in entries.items():
        if name in _NODE_KEYS:
            continue
        if names and name in _options_of(names[0]):
            raise value.place.error(f"`{name}` is an option of `{names[0]}`", f"Indent it under `{names[0]}:`.")
        if names == ["where"] and value.content is None:
            raise value.place.error("a comma has cut the expression short", "Put it in quotes.")
        fix = f"For the preset, write `use: {name}`." if name in preset_names() else _key_fix(name, value, _NODE_KEYS)
        raise value.place.error(f"unknown node {quote(name)}", fix)
    if len(names) > 1:
        fix = "List them under `any` for a union, or `all` for an intersection."
        raise entries[names[1]].place.error(
            f"`{names[0]}` and `{names[1]}` are two nodes in one place",
            f"{fix} `causal: true` belongs at the top of the spec." if "causal" in names else fix,
        )
    if "with" in entries and names != ["use"]:
        raise entries["with"].place.error("`with` goes with `use`", "Add `use:` beside it, or remove it.")
    if not names:
        raise node.place.error("`block` has no node beside it", "Add one at the same indentation.")
    return names[0], entries


def _options_of(name: str) -> Collection[str]:
    return LEAVES[name].options if name in LEAVES else (*WITHIN_BOUNDS, "pattern") if name == "within" else ()


def within_entries(body: Value) -> dict[str, Value]:
    fix = "Write it as `within: {start: 1, pattern: causal}`."
    if not isinstance(body.content, dict):
        raise body.expected("a mapping with the key `pattern`", fix)
    for name, value in body.content.items():
        if name in _NODE_KEYS:
            raise value.place.error(f"`{name}` cannot stand beside the bounds", "Indent it under `pattern:`.")
    _check_keys(body.content, _options_of("within"))
    if "pattern" not in body.content:
        raise body.place.error("`pattern` is missing", fix)
    return body.content


def file_of_where(body: Value) -> Value | None:
    """None if it is text."""
    if isinstance(body.content, str):
        return None
    if not isinstance(body.content, dict) or list(body.content) != ["file"]:
        raise body.expected("the text of an expression", 'Write it as `where: "i - j < 256"`, with the quotes.')
    return body.content["file"]


def leaf_options(name: str, body: Value) -> dict[str, Value]:
    leaf = LEAVES[name]
    if isinstance(body.content, str | list):
        raise _bare_value(name, body)
    options = body.content or {}
    _check_keys(options, leaf.options)
    for option in leaf.required:
        if option not in options:
            raise body.place.error(f"`{option}` is missing", f"Write it as `{name}: {leaf.example}`.")
    if name == "matrix" and len(options) != 1:
        problem = "give `file` or `input`, not both" if options else "`file` is missing"
        raise body.place.error(problem, f"Write it as `matrix: {leaf.example}`, or as `matrix: {{input: mask}}`.")
    return options


def _bare_value(name: str, body: Value) -> Exception:
    bare = body.content if isinstance(body.content, str) else ""
    size = bare if len(bare) < 30 and bare.isascii() and (bare.isdecimal() or bare[1:].isidentifier()) else "256"
    if name == "window" and bare:
        return body.place.error(
            "a bare size is ambiguous",
            f"Write `window: {{last: {size}}}` for that many keys ending at the query, "
            f"or `window: {{before: {size}, after: {size}}}` for that many on each side of it.",
        )
    if name == "causal":
        return body.place.error(
            "within a pattern, `causal` is a node and not a switch",
            "Write `causal` alone, which compares blocks under `block`, or `causal: {tokens: true}`, which never does.",
        )
    return body.expected("a mapping of options", f"Write it as `{name}: {LEAVES[name].example.replace('N', size)}`.")


def _check_keys(entries: Mapping[str, Value], known: Collection[str]) -> None:
    for name, value in entries.items():
        if name not in known:
            raise value.place.error(f"unknown key {quote(name)}", _key_fix(name, value, known))


def _key_fix(name: str, value: Value, known: Collection[str]) -> str:
    if name.startswith(("//", "/*")):
        return "Comments start with #."
    if "\xa0" in name:
        return "It holds a no-break space: replace that with a plain one."
    if value.content is None and name.isdecimal():
        return "A comma ends a value: write numbers without separators, and lists in brackets."
    if value.content is None and (":" in name or "=" in name):
        return "Write `key: value`, with a space after the colon."
    if name == "block":
        return "`block` stands beside a node, not among its options."
    return suggest(name, known)
