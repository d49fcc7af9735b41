"""Writes a pattern as a spec."""

from __future__ import annotations

import dataclasses
import itertools
import json
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import yaml

from layoutc import limits
from layoutc.atomic import replacing
from layoutc.errors import SpecError
from layoutc.expression.writing import text_of
from layoutc.language import nodes
from layoutc.language.data_files import is_matrix_file, matrix_from_file, program_from_file, write_npz
from layoutc.language.matrices import MatrixData
from layoutc.language.nodes import Pattern
from layoutc.spec.decoding import check_size
from layoutc.spec.grammar import NODE_NAMES

_NameData = Callable[[nodes.Matrix | nodes.Where], str]
_GROUP_NAMES = {nodes.AnyOf: "any", nodes.AllOf: "all", nodes.Heads: "heads", nodes.Layers: "layers"}
_HEADS_FOR_EACH_SHARED_ENTRY = 3
_DEFAULTS = {"dilation": 1, "offset": 0, "width": 1, "shift_per_head": 0, "per_head": False, "among": "all", "start": 0}


def dumps(pattern: Pattern) -> str:
    """YAML that `loads` reads as an equal pattern. Its data must still be in the file that it was read from."""
    checked: set[tuple[Path, str]] = set()

    def name_data(node: nodes.Matrix | nodes.Where) -> str:
        field, what = ("matrix", "matrix") if isinstance(node, nodes.Matrix) else ("where", "mask function")
        fix = "Use lc.save(pattern, path), which writes the data beside the spec."
        if node.file is None:
            raise SpecError(f"text cannot hold a {what} that is only in memory", field=field, fix=fix)
        if (node.file, node.data.digest) not in checked and not _holds(node.file, node.data):
            raise SpecError(f"{node.file} has changed or gone since it was read", field=field, fix=fix)
        checked.add((node.file, node.data.digest))
        return str(node.file)

    text = _as_yaml(_document(pattern, name_data))
    check_size(text, None)
    return text


def save(pattern: Pattern, path: str | os.PathLike[str]) -> None:
    """Writes a spec, as JSON if `path` ends in .json and else as YAML, with its data in .npz files beside it."""
    path = Path(path)
    if is_matrix_file(path):
        raise ValueError(f"{path} names a matrix file; save the spec as .yaml or .json")
    if not path.parent.is_dir():
        raise FileNotFoundError(f"cannot save {path}: there is no folder {path.parent}")
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder; name the spec file within it")
    files: dict[str, tuple[Path, nodes.Data]] = {}

    def name_data(data: nodes.Data) -> str:
        if data.digest not in files:
            files[data.digest] = _data_path(path, data), data
        return files[data.digest][0].name

    document = to_plain(pattern, name_data)
    text = json.dumps(document, indent=2) + "\n" if path.suffix.lower() == ".json" else _as_yaml(document)
    check_size(text, str(path))
    # The spec goes last, so it never names data that is not there yet.
    for data_path, data in files.values():
        if not data_path.exists():
            with replacing(data_path) as stream:
                write_npz(data, stream)
    with replacing(path.resolve()) as stream:
        stream.write(text.encode())


def to_plain(pattern: Pattern, name_data: Callable[[nodes.Data], str]) -> object:
    """The spec as JSON data, with `name_data(data)` as the `file` of each node that has one."""
    return _document(pattern, lambda node: name_data(node.data))


def _document(pattern: Pattern, name_data: _NameData) -> dict[str, object]:
    if not isinstance(pattern, Pattern):
        raise TypeError(f"expected a pattern, got {type(pattern).__name__}")
    match pattern:
        case nodes.AllOf(parts=(*rest, nodes.Causal(tokens=True))):
            return {"causal": True, "pattern": _node(nodes.AllOf.join(tuple(rest)), name_data)}
    return {"pattern": _node(pattern, name_data)}


def _node(pattern: Pattern, name_data: _NameData) -> str | dict[str, object]:
    match pattern:
        case nodes.Full():
            return "full"
        case nodes.Causal():
            return {"causal": {"tokens": True}} if pattern.tokens else "causal"
        case nodes.Window(after=0) if pattern.before < limits.MAX_TOKENS:
            return {"window": _without_defaults({"last": pattern.before + 1, "dilation": pattern.dilation})}
        case nodes.Window() | nodes.Chunks() | nodes.Stride() | nodes.Random():
            return {type(pattern).__name__.lower(): _options(pattern)}
        case nodes.Selected():
            return {pattern.axis: _options(pattern.positions)}
        case nodes.Neighborhood():
            defaults = {"dilation": [1] * len(pattern.grid), "edges": "shift"}
            return {"neighborhood": _without_defaults(_options(pattern), defaults)}
        case nodes.Matrix():
            return {"matrix": {"file": name_data(pattern)}}
        case nodes.Where():
            return {"where": text_of(pattern.data) or {"file": name_data(pattern)}}
        case nodes.Flags():
            return {pattern.axis: {"input": pattern.name}}
        case nodes.Groups():
            return {"groups": {"input": pattern.name}}
        case nodes.InputMatrix():
            return {"matrix": {"input": pattern.name}}
        case nodes.Selection():
            return {"selected": {"input": pattern.name, "queries": pattern.queries, "keys": pattern.keys}}
        case nodes.Not():
            return {"not": _node(pattern.part, name_data)}
        case nodes.Within():
            bounds = _without_defaults({"start": pattern.start, "stop": pattern.stop})
            return {"within": bounds | {"pattern": _node(pattern.part, name_data)}}
        case nodes.Group():
            return {_GROUP_NAMES[type(pattern)]: [_node(part, name_data) for part in pattern.parts]}
        case nodes.Block():
            part = _node(pattern.part, name_data)
            if isinstance(part, str):
                return {"block": pattern.size, part: {}}
            # A mapping has room for one `block`, and a union of one node is that node.
            return {"block": pattern.size, **({"any": [part]} if "block" in part else part)}
    raise TypeError(f"{type(pattern).__name__} is not a node of the pattern language")


def _options(record: Any) -> dict[str, object]:
    names = (field.name for field in dataclasses.fields(record) if field.init and field.compare)
    values = {name: getattr(record, name) for name in names}
    return _without_defaults({name: list(value) if type(value) is tuple else value for name, value in values.items()})


def _without_defaults(options: dict[str, object], defaults: dict[str, Any] = _DEFAULTS) -> dict[str, object]:
    return {name: value for name, value in options.items() if value != defaults.get(name)}


class _Dumper(yaml.SafeDumper):
    """Indents lists, and keeps the options of a node on its line."""

    def increase_indent(self, flow: bool = False, indentless: bool = False) -> None:
        super().increase_indent(flow, indentless=False)

    def represent_mapping(self, tag: str, mapping: Any, flow_style: bool | None = None) -> yaml.MappingNode:
        return super().represent_mapping(tag, mapping, flow_style=mapping.keys().isdisjoint(("pattern", *NODE_NAMES)))

    def represent_sequence(self, tag: str, sequence: Any, flow_style: bool | None = None) -> yaml.SequenceNode:
        is_short = isinstance(sequence, _ShortList)
        return super().represent_sequence(tag, sequence, flow_style=is_short or flow_style)

    def generate_anchor(self, node: yaml.Node) -> str:
        """Its first option and that option's number, as in `last64`."""
        found = re.search(r"([a-z_]+) ([0-9]+)", " ".join(_words(node)))
        stem = "".join(found.groups()) if found else "node"
        names = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))
        return next(name for name in names if name not in self.anchors.values())


class _ShortList(list[object]):
    """A `heads` list whose entries are aliases and single words, which fits on a line."""


_Dumper.add_representer(_ShortList, _Dumper.represent_list)


def _words(node: yaml.Node) -> Iterator[str]:
    if isinstance(node, yaml.ScalarNode):
        yield node.value
    else:
        for part in itertools.chain(*node.value) if isinstance(node, yaml.MappingNode) else node.value:
            yield from _words(part)


def _heads_lists(data: object) -> Iterator[dict[str, Any]]:
    """The outermost nodes that have `heads`."""
    if isinstance(data, dict) and "heads" in data:
        yield data
    elif isinstance(data, dict | list):
        for part in data.values() if isinstance(data, dict) else data:
            yield from _heads_lists(part)


def _share_heads(document: object) -> bool:
    """Where many heads repeat a few entries, equal ones become one object, which YAML writes once and then names."""
    owners = list(_heads_lists(document))
    entries = [entry for owner in owners for entry in owner["heads"]]
    distinct = {repr(entry): entry for entry in entries}
    if not entries or len(entries) < _HEADS_FOR_EACH_SHARED_ENTRY * len(distinct):
        return False
    for owner in owners:
        owner["heads"] = _ShortList(distinct[repr(entry)] for entry in owner["heads"])
    return True


def _as_yaml(document: object) -> str:
    # Each of those lists stays on its line, since YAML would break it inside a node.
    width = limits.MAX_SPEC_BYTES if _share_heads(document) else 120
    return yaml.dump(document, Dumper=_Dumper, sort_keys=False, width=width)


def _holds(path: Path, data: nodes.Data) -> bool:
    try:
        return (matrix_from_file if isinstance(data, MatrixData) else program_from_file)(path).digest == data.digest
    except SpecError:
        return False


def _data_path(spec: Path, data: nodes.Data) -> Path:
    """A file named after its content, so that saving again never alters what another spec refers to."""
    suffixes = itertools.chain([""], (f"-{number}" for number in itertools.count(2)))
    paths = (spec.with_name(f"{spec.stem}.{data.digest[:12]}{suffix}.npz") for suffix in suffixes)
    return next(path for path in paths if not os.path.lexists(path) or _holds(path, data))
