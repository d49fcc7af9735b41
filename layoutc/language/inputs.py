"""The nodes whose pairs a call's tensors decide: what each expects of its tensor, and what holds without it."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from layoutc import limits
from layoutc.language import nodes
from layoutc.language.narrowing import map_parts
from layoutc.language.nodes import Pattern

EVERYTHING, NOTHING = nodes.Full(), nodes.Not(nodes.Full())


class Sizes(NamedTuple):
    batch: int
    heads: int
    kv_heads: int
    queries: int
    keys: int


class Use(NamedTuple):
    """An input's node, under blocks of this many tokens."""

    node: nodes.Input
    block: int

    @property
    def query_block(self) -> int:
        return min(self.block * (self.node.queries if isinstance(self.node, nodes.Selection) else 1), limits.MAX_TOKENS)

    @property
    def key_block(self) -> int:
        return min(self.block * (self.node.keys if isinstance(self.node, nodes.Selection) else 1), limits.MAX_TOKENS)

    @property
    def reads_at_queries(self) -> bool:
        """Whether a query has an entry among those of the keys, and so needs a key of its own."""
        return isinstance(self.node, nodes.Groups) or (
            isinstance(self.node, nodes.Flags) and self.node.axis != "columns"
        )

    def check_dtype(self, dtype: str) -> None:
        """`dtype` is a name without its library's, such as "int64"."""
        dtypes = ("int32", "int64") if self.holds_integers else ("bool",)
        if dtype not in dtypes:
            raise TypeError(f"inputs[{self.node.name!r}] must be {' or '.join(dtypes)}, got {dtype}")

    def check(self, dtype: str, shape: Sequence[int], sizes: Sizes) -> None:
        self.check_dtype(dtype)
        label = f"inputs[{self.node.name!r}]"
        rows, columns = -(-sizes.queries // self.query_block), -(-sizes.keys // self.key_block)
        batch, heads = {1, sizes.batch}, {1, sizes.kv_heads, sizes.heads}
        keys, queries = _counted("keys", self.key_block), _counted("queries", self.query_block)
        axes: dict[str, set[int] | None]
        if isinstance(self.node, nodes.Flags) or (isinstance(self.node, nodes.Groups) and len(shape) != 3):
            axes = {"batch": batch, keys: {columns}}
        elif isinstance(self.node, nodes.Groups):
            axes = {"batch": batch, "heads": heads, keys: {columns}}
        else:
            last = {"k": None} if isinstance(self.node, nodes.Selection) else {keys: {columns}}
            axes = {"batch": batch, "heads": heads, queries: {rows}, **last}
        pairs = zip(shape, axes.values(), strict=True)
        if len(shape) != len(axes) or any(allowed is not None and size not in allowed for size, allowed in pairs):
            expected = ("any" if each is None else " or ".join(map(str, sorted(each))) for each in axes.values())
            raise ValueError(f"{label} must be [{', '.join(axes)}] = [{', '.join(expected)}], got {list(shape)}")

    def check_indices(self, least: int, most: int, keys: int) -> None:
        """For a `selected`, given its extremes."""
        blocks = -(-keys // self.key_block)
        if least < -1 or most >= blocks:
            raise ValueError(
                f"inputs[{self.node.name!r}] must list {_counted('keys', self.key_block)} from 0 to {blocks - 1}, "
                f"or -1 for none, got {least if least < -1 else most}"
            )

    def check_own_keys(self, q_offset: int, sizes: Sizes) -> None:
        if self.reads_at_queries and q_offset + sizes.queries > sizes.keys:
            raise ValueError(
                f"inputs[{self.node.name!r}] has an entry for each key, so every query must have its own key: "
                f"got {sizes.queries} queries from q_offset {q_offset}, and {sizes.keys} keys"
            )

    @property
    def holds_integers(self) -> bool:
        return isinstance(self.node, nodes.Groups | nodes.Selection)


def uses_in(pattern: Pattern) -> tuple[Use, ...]:
    """With `layers`, those of every layer."""
    if "_uses" not in vars(pattern):
        vars(pattern)["_uses"] = tuple(dict.fromkeys(_uses(pattern, 1)))
    return vars(pattern)["_uses"]


def _uses(node: Pattern, block: int) -> Iterator[Use]:
    if isinstance(node, nodes.Input):
        yield Use(node, block)
    elif node.inputs:
        for child in node._children():
            yield from _uses(child, block * node.size if isinstance(node, nodes.Block) else block)


def refuse_unused(pattern: Pattern, names: Collection[object]) -> None:
    for name in names:
        if name not in pattern.inputs:
            has = ", ".join(map(repr, pattern.inputs)) or "none"
            raise ValueError(f"inputs[{name!r}] is not used by the pattern, whose inputs are: {has}")


def refuse_inputs(pattern: Pattern, what: str) -> None:
    if pattern.inputs:
        raise ValueError(
            f"{what} takes no pattern with inputs, but this one has {', '.join(map(repr, pattern.inputs))}"
        )


def missing(name: str) -> ValueError:
    return ValueError(f"the pattern has the input {name!r}. Pass it, as in inputs={{{name!r}: tensor}}.")


def static_part(pattern: Pattern) -> Pattern:
    """The pairs that a pattern without `layers` allows whatever its inputs. It lives as long as `pattern`."""
    if pattern.has_terms and "_static_part" not in vars(pattern):
        vars(pattern)["_static_part"] = _replaced(pattern, NOTHING, EVERYTHING)
    return vars(pattern).get("_static_part", pattern)


def _replaced(node: Pattern, value: Pattern, value_under_not: Pattern) -> Pattern:
    if not node.has_terms:
        return node
    if isinstance(node, nodes.Input | nodes.Drawn):
        return value
    if isinstance(node, nodes.Not):
        part = _replaced(node.part, value_under_not, value)
        return part.part if isinstance(part, nodes.Not) else nodes.Not(part)
    node = map_parts(node, lambda part: _replaced(part, value, value_under_not))
    parts = node._children()
    if len(set(parts)) == 1 and parts[0] in (NOTHING, EVERYTHING):
        return parts[0]
    if not isinstance(node, nodes.SetOperation):
        return node
    neutral, absorbing = (NOTHING, EVERYTHING) if isinstance(node, nodes.AnyOf) else (EVERYTHING, NOTHING)
    return absorbing if absorbing in parts else node.join(tuple(part for part in parts if part != neutral))


def _counted(what: str, block: int) -> str:
    return what if block == 1 else f"blocks of {block} {what}"
