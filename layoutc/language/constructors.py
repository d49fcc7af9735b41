"""One function per node of the pattern language. h is the head, i the query position and j the key position."""

from __future__ import annotations

import math
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal, TypedDict, Unpack

from layoutc import limits
from layoutc.errors import SpecError
from layoutc.expression.parsing import parse
from layoutc.language import fields, nodes
from layoutc.language.data_files import matrix_from_file
from layoutc.language.flex_advice import advice_for_flex
from layoutc.language.matrices import matrix_from_object
from layoutc.language.nodes import Pattern


def full() -> Pattern:
    """Every pair."""
    return nodes.Full()


def causal(*, tokens: bool = False) -> Pattern:
    """j <= i. Under `block` it compares blocks, unless `tokens` is set."""
    return nodes.Causal(fields.boolean(tokens, "tokens"))


def window(
    _bare_size: None = None,
    /,
    *,
    last: int | None = None,
    before: int | None = None,
    after: int | None = None,
    dilation: int = 1,
) -> Pattern:
    """0 <= i - j < last, or -after <= i - j <= before. With a dilation, distances count in steps of that size."""
    if _bare_size is not None:
        raise SpecError(
            "a bare size is ambiguous",
            field="window",
            fix=f"Write window(last={_bare_size}) for that many keys ending at the query, "
            f"or window(before={_bare_size}, after={_bare_size}) for that many on each side of it.",
        )
    dilation = fields.integer(dilation, "dilation", 1)
    has_sides = before is not None or after is not None
    if has_sides == (last is not None):
        raise SpecError("give either `last`, or `before` and/or `after`", field="window")
    if last is not None:
        return nodes.Window(fields.integer(last, "last", 1) - 1, 0, dilation)
    return nodes.Window(
        0 if before is None else fields.integer(before, "before", 0),
        0 if after is None else fields.integer(after, "after", 0),
        dilation,
    )


def chunks(size: int) -> Pattern:
    """i // size == j // size."""
    return nodes.Chunks(fields.integer(size, "size", 1))


def stride(every: int) -> Pattern:
    """i mod every == j mod every."""
    return nodes.Stride(fields.integer(every, "every", 1))


class Positions(TypedDict, total=False):
    """The keywords of `columns`, `rows` and `global_`."""

    first: int
    last: int
    at: Iterable[int]
    every: int
    offset: int
    width: int
    shift_per_head: int
    input: str


def columns(**positions: Unpack[Positions]) -> Pattern:
    """Keys that every query sees, in one of five forms.

    `first=c`: j < c. `last=c`: the last c keys. `at=[p, ...]`: j is listed, a negative p counting from the last key.
    `every=s, offset=0, width=1, shift_per_head=0`: (j - offset - shift_per_head * h) mod s < width.
    `input=name`: j is flagged in the call's bool [batch, keys].
    """
    return _selected("columns", positions)


def rows(**positions: Unpack[Positions]) -> Pattern:
    """Queries that see every key. The keywords are those of `columns`, applied to i."""
    return _selected("rows", positions)


def global_(**positions: Unpack[Positions]) -> Pattern:
    """`rows(...) | columns(...)` with the same keywords."""
    return _selected("global", positions)


def _selected(axis: Literal["columns", "rows", "global"], positions: Positions) -> Pattern:
    for keyword in positions:
        if keyword not in Positions.__annotations__:
            raise TypeError(f"{axis} takes {', '.join(Positions.__annotations__)}; got the keyword {keyword!r}")
    forms = [form for form in ("first", "last", "at", "every", "input") if form in positions]
    if len(forms) != 1:
        raise SpecError("give exactly one of `first`, `last`, `at`, `every` and `input`", field=axis)
    if "every" in positions:
        every = nodes.Every(
            fields.integer(positions["every"], "every", 1),
            fields.integer(positions.get("offset", 0), "offset"),
            fields.integer(positions.get("width", 1), "width", 0),
            fields.integer(positions.get("shift_per_head", 0), "shift_per_head"),
        )
        return nodes.Selected(axis, every)
    for keyword in positions:
        if keyword != forms[0]:
            raise SpecError(f"goes with `every`, not with `{forms[0]}`", field=keyword)
    if "input" in positions:
        return nodes.Flags(fields.input_name(positions["input"]), axis)
    if "first" in positions:
        return nodes.Selected(axis, nodes.First(fields.integer(positions["first"], "first", 0)))
    if "last" in positions:
        return nodes.Selected(axis, nodes.Last(fields.integer(positions["last"], "last", 0)))
    return nodes.Selected(axis, nodes.At(tuple(sorted(set(fields.integers(positions["at"], "at"))))))


def random(per_row: int, *, seed: int = 0, per_head: bool = False, among: str = "all") -> Pattern:
    """`per_row` distinct keys for each query, drawn from `"all"` keys or from the `"past"` (j <= i).

    The draw is a pure function of the seed: the same in every process, on every platform and in every release.
    """
    return nodes.Random(
        fields.integer(per_row, "per_row", 0),
        fields.integer(seed, "seed", 0, (1 << 64) - 1),
        fields.boolean(per_head, "per_head"),
        fields.choice(among, "among", ("all", "past")),
    )


def neighborhood(
    grid: Iterable[int],
    size: Iterable[int],
    *,
    dilation: Iterable[int] | None = None,
    edges: str = "shift",
    tile: Iterable[int] | None = None,
) -> Pattern:
    """A box of `size` around each token of a raster-ordered `grid`. At the edges it can `"shift"` or `"clip"`.

    With `tile`, the box counts tiles of that shape, and all the tokens of a tile share it.
    """
    grid = fields.integers(grid, "grid", 1)
    if not grid or math.prod(grid) > limits.MAX_TOKENS:
        raise SpecError(f"needs one or more axes, and at most {limits.MAX_TOKENS:,} tokens in all", field="grid")
    size = fields.integers(size, "size", 1)
    dilation = (1,) * len(grid) if dilation is None else fields.integers(dilation, "dilation", 1)
    tile = (1,) * len(grid) if tile is None else fields.integers(tile, "tile", 1)
    for field, values in (("size", size), ("dilation", dilation), ("tile", tile)):
        if len(values) != len(grid):
            raise SpecError(f"expected one entry for each of the {len(grid)} axes, got {len(values)}", field=field)
    edges = fields.choice(edges, "edges", ("shift", "clip"))
    return nodes.Neighborhood(grid, size, dilation, edges, tile=tile if max(tile) > 1 else None)


def matrix(data: Any = None, *, file: str | os.PathLike[str] | None = None, input: str | None = None) -> Pattern:
    """Entry [i, j] or [h, i, j] is non-zero.

    `data` is an array, a tensor, a SciPy sparse matrix or a NetworkX graph (an edge u -> v lets u see v).
    `file` is a .npy file, a .npz of one array or of SciPy's, or MatrixMarket's .mtx or .mtx.gz.
    `input` names the call's bool [batch, heads, queries, keys].
    """
    if (data is not None) + (file is not None) + (input is not None) != 1:
        raise SpecError("give exactly one of data, `file` and `input`", field="matrix")
    if input is not None:
        return nodes.InputMatrix(fields.input_name(input))
    source = data if file is None else file
    if isinstance(source, str | os.PathLike):
        path = Path(source).absolute()
        return nodes.Matrix(matrix_from_file(path), path)
    if file is not None:
        raise SpecError(f"expected a path, got {type(file).__name__}", field="file")
    return nodes.Matrix(matrix_from_object(data))


def where(text: str) -> Pattern:
    """The pairs for which an expression in i, j, h and the length n is true, such as "(i - j) % 4 == 0"."""
    if not isinstance(text, str):
        fix = advice_for_flex(text) or 'Write it as lc.where("i - j < 256").'
        raise SpecError(f"expected the text of an expression, got {type(text).__name__}", field="where", fix=fix)
    return nodes.Where(parse(text))


def groups(*, input: str) -> Pattern:
    """i and j have the same id, and it is not negative. The call's ids are [batch, keys] or [batch, heads, keys]."""
    return nodes.Groups(fields.input_name(input))


def selected(*, input: str, queries: int = 1, keys: int = 64) -> Pattern:
    """Each block of `queries` sees the blocks of `keys` that the call lists for it, in [batch, heads, blocks, k].

    They may come in any order. -1 is none, and a repeat counts once.
    """
    sizes = fields.integer(queries, "queries", 1), fields.integer(keys, "keys", 1)
    return nodes.Selection(fields.input_name(input), *sizes)


def any_(*patterns: Pattern | Iterable[Pattern]) -> Pattern:
    """The union, as `a | b`."""
    return nodes.AnyOf.join(fields.patterns(patterns, "any"))


def all_(*patterns: Pattern | Iterable[Pattern]) -> Pattern:
    """The intersection, as `a & b`."""
    return nodes.AllOf.join(fields.patterns(patterns, "all"))


def not_(pattern: Pattern) -> Pattern:
    """The complement, as `~pattern`."""
    return nodes.Not(fields.pattern(pattern, "not"))


def heads(*patterns: Pattern | Iterable[Pattern]) -> Pattern:
    """Head h follows entry h mod the number of entries."""
    return nodes.Heads(fields.patterns(patterns, "heads"))


def layers(*patterns: Pattern | Iterable[Pattern]) -> Pattern:
    """Layer l follows entry l mod the number of entries. `compile` and `attention` then need `layer=`."""
    return nodes.Layers(fields.patterns(patterns, "layers"))


def within(pattern: Pattern, start: int = 0, stop: int | None = None) -> Pattern:
    """`pattern` on the positions from `start` to before `stop`, as on a sequence of their own. No other pair.

    Negative bounds count from the end, where `stop` lies by default.
    """
    if (pattern := fields.pattern(pattern, "within")).inputs:
        fix = "Move that node out, and intersect it with a `within` of `full`."
        raise SpecError("takes no inputs, which lie along the call's own axes", field="within", fix=fix)
    start = fields.integer(start, "start", -limits.MAX_TOKENS, limits.MAX_TOKENS)
    stop = None if stop is None else fields.integer(stop, "stop", -limits.MAX_TOKENS, limits.MAX_TOKENS)
    return nodes.Within(start, stop, pattern)


def block(size: int, pattern: Pattern) -> Pattern:
    """`pattern` on blocks of `size` tokens: i // size, j // size and ceil(n / size) stand for i, j and n."""
    size, pattern = fields.integer(size, "block", 1), fields.pattern(pattern, "block")
    return pattern if size == 1 else nodes.Block(size, pattern)
