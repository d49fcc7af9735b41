"""The nodes of the pattern language. They trust their fields: `constructors` checks what users pass."""

from __future__ import annotations

import dataclasses
import hashlib
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NoReturn

from layoutc import limits, registry
from layoutc.errors import SpecError
from layoutc.expression.program import Program
from layoutc.language.matrices import MatrixData


@dataclass(frozen=True, eq=False)
class Pattern:
    """Which keys each query may attend to, at any length. Combine patterns with `|`, `&`, `-` and `~`."""

    digest: str = dataclasses.field(init=False, repr=False)
    has_layers: bool = dataclasses.field(init=False, repr=False)
    # Layers that are this far apart have the same pattern.
    layer_cycle: int = dataclasses.field(init=False, repr=False)
    # The names of the tensors that a call supplies, sorted.
    inputs: tuple[str, ...] = dataclasses.field(init=False, repr=False)
    # Whether a device decides some pairs, from inputs or by drawing.
    has_terms: bool = dataclasses.field(init=False, repr=False)
    data_bytes: int = dataclasses.field(init=False, repr=False)
    _digest_in_block: str = dataclasses.field(init=False, repr=False)
    _depth: int = dataclasses.field(init=False, repr=False)
    _node_count: int = dataclasses.field(init=False, repr=False)

    def __post_init__(self) -> None:
        children = self._children()
        depth = 1 + max((child._depth for child in children), default=0)
        node_count = 1 + sum(child._node_count for child in children)
        if depth > limits.MAX_PATTERN_DEPTH:
            raise SpecError(f"the pattern nests deeper than the limit of {limits.MAX_PATTERN_DEPTH} levels")
        if node_count > limits.MAX_PATTERN_NODES:
            raise SpecError(f"the pattern has more nodes than the limit of {limits.MAX_PATTERN_NODES:,}")
        inputs = {self.name} if isinstance(self, Input) else {name for child in children for name in child.inputs}
        if len(inputs) > limits.MAX_INPUTS:
            raise SpecError(f"the pattern has {len(inputs)} inputs, over the limit of {limits.MAX_INPUTS}")
        digest = self._hash(in_block=False)
        vars(self).update(
            digest=digest,
            has_layers=isinstance(self, Layers) or any(child.has_layers for child in children),
            layer_cycle=math.lcm(len(children) if isinstance(self, Layers) else 1, *(c.layer_cycle for c in children)),
            inputs=tuple(sorted(inputs)),
            has_terms=isinstance(self, Input | Drawn) or any(child.has_terms for child in children),
            data_bytes=self.data.nbytes
            if isinstance(self, Matrix | Where)
            else sum(child.data_bytes for child in children),
            _digest_in_block=self._hash(in_block=True),
            _depth=depth,
            _node_count=node_count,
            _registry_entry=registry.register(digest, self),
        )

    def _arguments(self) -> tuple[object, ...]:
        return tuple(getattr(self, field.name) for field in dataclasses.fields(self) if field.init)

    def _children(self) -> tuple[Pattern, ...]:
        return ()

    def _content(self, in_block: bool) -> object:
        """What tells this node from others of its class. `in_block` matters to `Causal` alone."""
        return self._arguments()

    def _digest_for(self, in_block: bool) -> str:
        return self._digest_in_block if in_block else self.digest

    def _hash(self, in_block: bool) -> str:
        return hashlib.sha256(repr((type(self).__name__, self._content(in_block))).encode()).hexdigest()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Pattern) and self.digest == other.digest

    def __hash__(self) -> int:
        return hash(self.digest)

    def __reduce__(self) -> tuple[type[Pattern], tuple[object, ...]]:
        # Rebuilding through the constructor registers the pattern in the process that unpickles it.
        return type(self), self._arguments()

    def __or__(self, other: Pattern) -> Pattern:
        return AnyOf.join((self, other)) if isinstance(other, Pattern) else NotImplemented

    def __and__(self, other: Pattern) -> Pattern:
        return AllOf.join((self, other)) if isinstance(other, Pattern) else NotImplemented

    def __sub__(self, other: Pattern) -> Pattern:
        return self & ~other if isinstance(other, Pattern) else NotImplemented

    def __invert__(self) -> Pattern:
        return Not(self)

    def __bool__(self) -> NoReturn:
        raise TypeError("a pattern has no truth value: combine patterns with |, & and ~, not with or, and, not")


@dataclass(frozen=True, eq=False)
class Full(Pattern):
    pass


@dataclass(frozen=True, eq=False)
class Causal(Pattern):
    """j <= i. With `tokens`, i and j stay token positions under `block`, as a spec's `causal: true` does."""

    tokens: bool = False

    def _content(self, in_block: bool) -> object:
        return self.tokens and in_block


@dataclass(frozen=True, eq=False)
class Window(Pattern):
    """`last: W` is stored as before = W - 1, after = 0."""

    before: int
    after: int
    dilation: int


@dataclass(frozen=True, eq=False)
class Chunks(Pattern):
    size: int


@dataclass(frozen=True, eq=False)
class Stride(Pattern):
    every: int


@dataclass(frozen=True)
class First:
    first: int


@dataclass(frozen=True)
class Last:
    last: int


@dataclass(frozen=True)
class At:
    at: tuple[int, ...]


@dataclass(frozen=True)
class Every:
    every: int
    offset: int
    width: int
    shift_per_head: int


Positions = First | Last | At | Every


@dataclass(frozen=True, eq=False)
class Selected(Pattern):
    """Whole columns, whole rows or both, at the chosen positions."""

    axis: Literal["columns", "rows", "global"]
    positions: Positions


@dataclass(frozen=True, eq=False)
class Random(Pattern):
    per_row: int
    seed: int
    per_head: bool
    among: str


@dataclass(frozen=True)
class Origin:
    """Where a spec gave a node that may turn out not to fit a call. It takes no part in equality."""

    file: str
    line: int | None
    field: str


@dataclass(frozen=True, eq=False)
class Neighborhood(Pattern):
    grid: tuple[int, ...]
    size: tuple[int, ...]
    dilation: tuple[int, ...]
    edges: str
    origin: Origin | None = dataclasses.field(default=None, repr=False, compare=False)
    # None where each token is a tile of its own.
    tile: tuple[int, ...] | None = None

    def _content(self, in_block: bool) -> object:
        return self.grid, self.size, self.dilation, self.edges, *([self.tile] if self.tile else [])


@dataclass(frozen=True, eq=False)
class Matrix(Pattern):
    """`file` is the absolute path that the data came from, if any. It takes no part in equality."""

    data: MatrixData
    file: Path | None = None
    origin: Origin | None = dataclasses.field(default=None, repr=False, compare=False)

    def _content(self, in_block: bool) -> object:
        return self.data.digest


@dataclass(frozen=True, eq=False)
class Where(Pattern):
    """`file` is as for `Matrix`."""

    data: Program
    file: Path | None = None
    origin: Origin | None = dataclasses.field(default=None, repr=False, compare=False)

    def _content(self, in_block: bool) -> object:
        return self.data.digest


# What a spec may keep in a file of its own.
Data = MatrixData | Program


def misfit(node: Neighborhood | Matrix | Where, problem: str) -> SpecError:
    if node.origin is None:
        return SpecError(problem, field="grid" if isinstance(node, Neighborhood) else type(node).__name__.lower())
    return SpecError(problem, field=node.origin.field, file=node.origin.file, line=node.origin.line)


@dataclass(frozen=True, eq=False)
class Input(Pattern):
    """Its pairs are read from the tensor that each call supplies under `name`."""

    name: str


@dataclass(frozen=True, eq=False)
class Flags(Input):
    axis: Literal["columns", "rows", "global"]


class Groups(Input):
    pass


class InputMatrix(Input):
    pass


@dataclass(frozen=True, eq=False)
class Selection(Input):
    """Each block of `queries` lists blocks of `keys`."""

    queries: int
    keys: int


@dataclass(frozen=True, eq=False)
class Drawn(Pattern):
    """Stands for `random` within one call, whose device makes the draws. No spec holds it."""

    random: Random

    def _content(self, in_block: bool) -> object:
        return self.random.digest


@dataclass(frozen=True, eq=False)
class Not(Pattern):
    part: Pattern

    def _children(self) -> tuple[Pattern, ...]:
        return (self.part,)

    def _content(self, in_block: bool) -> object:
        return self.part._digest_for(in_block)


@dataclass(frozen=True, eq=False)
class Block(Pattern):
    size: int
    part: Pattern

    def _children(self) -> tuple[Pattern, ...]:
        return (self.part,)

    def _content(self, in_block: bool) -> object:
        return self.size, self.part._digest_in_block


@dataclass(frozen=True, eq=False)
class Within(Pattern):
    start: int
    stop: int | None
    part: Pattern

    def _children(self) -> tuple[Pattern, ...]:
        return (self.part,)

    def _content(self, in_block: bool) -> object:
        return self.start, self.stop, self.part._digest_for(in_block)


@dataclass(frozen=True, eq=False)
class Group(Pattern):
    parts: tuple[Pattern, ...]

    def _children(self) -> tuple[Pattern, ...]:
        return self.parts

    def _content(self, in_block: bool) -> list[str]:
        return [part._digest_for(in_block) for part in self.parts]


class Heads(Group):
    pass


class Layers(Group):
    pass


class SetOperation(Group):
    """Associative and commutative, so neither grouping nor order takes part in equality."""

    @classmethod
    def join(cls, parts: tuple[Pattern, ...]) -> Pattern:
        flat = tuple(leaf for part in parts for leaf in (part.parts if isinstance(part, cls) else (part,)))
        return flat[0] if len(flat) == 1 else cls(flat)

    def _content(self, in_block: bool) -> list[str]:
        return sorted(super()._content(in_block))


class AnyOf(SetOperation):
    pass


class AllOf(SetOperation):
    pass
