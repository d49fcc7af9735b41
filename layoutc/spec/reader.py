"""Builds the pattern that a spec describes."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from layoutc import limits
from layoutc.errors import SpecError
from layoutc.expression.parsing import check_length
from layoutc.language import constructors, nodes
from layoutc.language.data_files import program_from_file
from layoutc.language.matrices import MatrixData
from layoutc.language.nodes import Pattern
from layoutc.spec import grammar, scalars, sources
from layoutc.spec.decoding import clean_text
from layoutc.spec.params import Params, named_values
from layoutc.spec.syntax import MAX_VALUES, TOO_MANY, Document, parse
from layoutc.spec.values import TOO_DEEP, Place, Value, from_python, located, quote

_TEXT_NAME = "<string>"
_CHARACTERS_PER_NODE = 4


def load(path_or_preset: str | os.PathLike[str], /, **params: object) -> Pattern:
    """The pattern of a YAML or JSON file, or of a preset. Keywords override the spec's `params`."""
    if not isinstance(path_or_preset, str | os.PathLike):
        raise TypeError(f"expected a path or a preset's name, got {type(path_or_preset).__name__}")
    if isinstance(path_or_preset, str) and ("\n" in path_or_preset or "pattern:" in path_or_preset):
        raise SpecError("expected a path or a preset's name, got the text of a spec", fix="Pass it to lc.loads.")
    try:
        source = sources.find(path_or_preset, Path())
    except SpecError as error:
        error.file = os.fspath(path_or_preset)
        raise
    overrides = _keywords(params, str(source.file))
    return _SpecReader(_Expansion(), source.read().root, overrides, source.folder, (source,)).pattern()


def loads(text: str | bytes, /, **params: object) -> Pattern:
    """The pattern of a spec given as text. Its paths start from the working directory."""
    if not isinstance(text, str | bytes):
        raise TypeError(f"expected the text of a spec, got {type(text).__name__}; lc.load reads files")
    document = parse(clean_text(text, _TEXT_NAME), _TEXT_NAME)
    return _SpecReader(_Expansion(), document.root, _keywords(params, _TEXT_NAME), Path()).pattern()


def use(name_or_path: str | os.PathLike[str], /, **params: object) -> Pattern:
    """Another spec or a preset as part of a pattern. Keywords are the node's `with`."""
    return load(name_or_path, **params)


def from_plain(document: object, find_data: Callable[[str], nodes.Data]) -> Pattern:
    """The inverse of `to_plain`. It opens no file; `find_data` raises LookupError for a name that it lacks."""
    return _EmbeddedReader(from_python(document, Place(None)), find_data).pattern()


def _keywords(params: Mapping[str, object], file: str) -> dict[str, Value]:
    return named_values(from_python(params, Place(file).child("params")))


@dataclass
class _Expansion:
    """What all the files of one load share. Repeats are built once and counted each time, so refusals are quick."""

    depth: int = 0
    node_count: int = 0
    value_count: int = 0
    documents: dict[str, Document] = field(default_factory=dict)
    built: dict[Hashable, tuple[Pattern, int]] = field(default_factory=dict)

    def spend_values(self, count: int, cause: Value) -> None:
        self.value_count += count
        if self.value_count > MAX_VALUES:
            raise cause.place.error(TOO_MANY)

    def spend_nodes(self, count: int, cause: Value) -> None:
        self.node_count += count
        if self.node_count > limits.MAX_PATTERN_NODES:
            raise cause.place.error(TOO_MANY)

    def once(self, key: Hashable, cause: Value, build: Callable[[], Pattern]) -> Pattern:
        if key in self.built:
            self.spend_nodes(self.built[key][1], cause)
        else:
            count_before = self.node_count
            self.built[key] = build(), self.node_count - count_before
        return self.built[key][0]


class _SpecReader:
    """Reads one spec with one set of parameters. `chain` is the files whose `use` led here, and this one."""

    def __init__(
        self,
        expansion: _Expansion,
        root: Value,
        overrides: Mapping[str, Value],
        folder: Path,
        chain: tuple[sources.Source, ...] = (),
    ) -> None:
        self._expansion = expansion
        self._folder = folder
        self._chain = chain
        self._top = grammar.top_entries(root)
        self._params = Params(self._top.get("params"), overrides, expansion.spend_values)

    def pattern(self) -> Pattern:
        if (version := self._top.get("version")) and scalars.integer(version) != grammar.VERSION:
            raise version.expected(f"version {grammar.VERSION}", "The spec may need a newer layoutc.")
        for key in ("name", "description", "$schema"):
            if key in self._top and isinstance(self._top[key].content, list | dict):
                raise self._top[key].expected("text", "Put it in quotes.")
        pattern = self._node(self._top["pattern"])
        if (causal := self._top.get("causal")) and scalars.boolean(self._params.resolve(causal)):
            with located(causal.place):
                pattern &= constructors.causal(tokens=True)
        self._params.check_overrides_were_read()
        return pattern

    def _node(self, node: Value) -> Pattern:
        self._expansion.depth += 1
        if self._expansion.depth > limits.MAX_PATTERN_DEPTH:
            raise Place(node.place.file, node.place.line).error(TOO_DEEP)
        # The aliases of a node share its content.
        pattern = self._expansion.once((self, id(node.content)), node, lambda: self._build(node))
        self._expansion.depth -= 1
        return pattern

    def _build(self, node: Value) -> Pattern:
        name, entries = grammar.node_entries(node)
        body = entries[name]
        if name == "use":
            pattern = self._use(body, entries.get("with"))
        else:
            self._expansion.spend_nodes(1, node)
            pattern = self._leaf(name, body) if name in grammar.LEAVES else self._branch(name, body)
        if "block" not in entries:
            return pattern
        size = self._params.resolve(entries["block"])
        tokens_per_block = scalars.integer(size)
        with located(node.place, {"block": size}):
            return constructors.block(tokens_per_block, pattern)

    def _branch(self, name: str, body: Value) -> Pattern:
        if name == "where":
            return _with_origin(self._where(body), body.place)
        if name == "not":
            part = self._node(body)
            with located(body.place):
                return ~part
        if name == "within":
            entries = grammar.within_entries(body)
            bounds = {key: self._params.resolve(entries[key]) for key in grammar.WITHIN_BOUNDS if key in entries}
            part, numbers = self._node(entries["pattern"]), {key: scalars.integer(each) for key, each in bounds.items()}
            # So that `stop: -$text` holds without any text.
            at_end = [
                key for key, number in numbers.items() if not number and str(entries[key].content).lstrip()[0] == "-"
            ]
            if "stop" in at_end:
                del numbers["stop"]
            if "start" in at_end:
                numbers["stop"] = 0
            with located(body.place, bounds):
                return constructors.within(part, **numbers)
        if not isinstance(body.content, list):
            raise body.expected("a list of nodes", "Start each with `- ` on a line of its own.")
        parts = [self._node(entry) for entry in body.content]
        with located(body.place):
            return grammar.GROUPS[name](parts)

    def _leaf(self, name: str, body: Value) -> Pattern:
        written = grammar.leaf_options(name, body)
        if "file" in written:
            return _with_origin(self._stored(nodes.Matrix, self._params.resolve_path(written["file"])), body.place)
        leaf = grammar.LEAVES[name]
        options = {option: self._params.resolve(value) for option, value in written.items()}
        keywords = {option: leaf.options[option](value) for option, value in options.items()}
        with located(body.place, options):
            pattern = leaf.constructor(**keywords)
        if "grid" not in options:
            return pattern
        # A parameter is best corrected where its value was given, unless that was outside any file.
        return _with_origin(pattern, (options if options["grid"].place.line else written)["grid"].place)

    def _where(self, body: Value) -> Pattern:
        if file := grammar.file_of_where(body):
            return self._stored(nodes.Where, self._params.resolve_path(file))
        with located(body.place):
            check_length(scalars.text(body))
        # An expression is work to parse, as so many nodes are.
        self._expansion.spend_nodes(len(scalars.text(body)) // _CHARACTERS_PER_NODE, body)
        text = self._params.resolve_within_text(body)
        with located(body.place):
            return constructors.where(text)

    def _stored(self, kind: type[nodes.Matrix | nodes.Where], file: Value) -> Pattern:
        path = (self._folder / scalars.text(file)).absolute()

        def read() -> Pattern:
            return (
                constructors.matrix(file=path) if kind is nodes.Matrix else nodes.Where(program_from_file(path), path)
            )

        with located(file.place):
            return self._expansion.once((kind.__name__, path), file, read)

    def _use(self, target: Value, arguments: Value | None) -> Pattern:
        target = self._params.resolve_path(target)
        if not isinstance(target.content, str):
            raise target.expected("a preset's name or a path", "Write `use: local`, and `with: {keys: 256}` beside it.")
        with located(target.place):
            source = sources.find(target.content, self._folder)
        chain = (*self._chain, source)
        if any(source.identity == earlier.identity for earlier in self._chain):
            cycle = " -> ".join(link.file.name for link in chain)
            raise target.place.error(f"`use` forms a cycle: {cycle}", "Remove one of these uses.")
        overrides = {name: self._params.resolve(value) for name, value in named_values(arguments).items()}
        setting = tuple((name, _contents(value)) for name, value in overrides.items())
        return self._expansion.once((source.identity, setting), target, lambda: self._read(chain, overrides, target))

    def _read(self, chain: tuple[sources.Source, ...], overrides: Mapping[str, Value], cause: Value) -> Pattern:
        source, documents = chain[-1], self._expansion.documents
        if source.identity not in documents:
            documents[source.identity] = source.read()
        document = documents[source.identity]
        self._expansion.spend_values(document.value_count, cause)
        return _SpecReader(self._expansion, document.root, overrides, source.folder, chain).pattern()


def _with_origin(node: Pattern, place: Place) -> Pattern:
    assert isinstance(node, nodes.Neighborhood | nodes.Matrix | nodes.Where)
    return node if place.file is None else replace(node, origin=nodes.Origin(place.file, place.line, place.field()))


def _contents(value: Value) -> Hashable:
    return tuple(map(_contents, value.content)) if isinstance(value.content, list) else repr(value.content)


class _EmbeddedReader(_SpecReader):
    """Reads a spec that is stored within another file, together with its data."""

    def __init__(self, root: Value, find_data: Callable[[str], nodes.Data]) -> None:
        super().__init__(_Expansion(), root, {}, Path())
        self._find_data = find_data

    def _stored(self, kind: type[nodes.Matrix | nodes.Where], file: Value) -> Pattern:
        with contextlib.suppress(LookupError):
            data = self._find_data(scalars.text(file))
            if isinstance(node := nodes.Matrix(data) if isinstance(data, MatrixData) else nodes.Where(data), kind):
                return node
        raise file.place.error(f"no {kind.__name__.lower()} {quote(scalars.text(file))} is stored with the pattern")

    def _use(self, target: Value, arguments: Value | None) -> Pattern:
        raise target.place.error("a stored pattern cannot hold `use`")
