"""The pattern language as a dense NumPy predicate on plain spec dicts. It shares no code with layoutc."""

from dataclasses import dataclass, replace
from functools import reduce
from pathlib import Path

import numpy as np
import yaml


def allowed(spec, queries, keys=None, *, heads=1, q_offset=None, layer=None, inputs=None, batch_row=0, origin=(0, 0)):
    """Boolean [heads, queries, keys] for a whole spec (a dict with `pattern`) or a single node.

    `inputs` holds NumPy arrays with their batch axis, of which `batch_row` is read. They lie along the axes of a call
    in which this sequence's queries and keys begin at `origin`.
    """
    keys = queries if keys is None else keys
    q_offset = max(keys - queries, 0) if q_offset is None else q_offset
    r, j = np.arange(queries)[:, None], np.arange(keys)[None, :]
    i = r + q_offset
    sample = {name: array[batch_row if len(array) > 1 else 0] for name, array in (inputs or {}).items()}
    in_call = r + origin[0], i + origin[1], j + origin[1]
    masks = [_spec(as_spec(spec), _Pairs(h, layer, i, j, keys, j <= i, *in_call, heads, sample)) for h in range(heads)]
    return np.stack([np.broadcast_to(mask, (queries, keys)) for mask in masks])


def as_spec(spec):
    return spec if isinstance(spec, dict) and "pattern" in spec else {"pattern": spec}


def read_spec(path, **overrides):
    """A spec file as a dict, with each `$name` filled in. Arithmetic on parameters is not supported."""
    spec = yaml.safe_load(Path(path).read_text())
    params = spec.pop("params", {}) | overrides

    def fill(value):
        if isinstance(value, dict):
            return {key: fill(entry) for key, entry in value.items()}
        if isinstance(value, list):
            return [fill(entry) for entry in value]
        return params[value[1:]] if isinstance(value, str) and value.startswith("$") else value

    return fill(spec)


def any_in_blocks(mask, height, width):
    """[..., rows, columns] of a token mask: which blocks hold an allowed pair."""
    rows = np.logical_or.reduceat(mask, np.arange(0, mask.shape[-2], height), axis=-2)
    return np.logical_or.reduceat(rows, np.arange(0, mask.shape[-1], width), axis=-1)


@dataclass(frozen=True)
class _Pairs:
    """The names that the language uses. All that count tokens count blocks under a `block`, but for `past`."""

    h: int
    layer: int | None
    i: np.ndarray
    j: np.ndarray
    n: int
    past: np.ndarray
    # Along the call's axes: the query, the key beside it, and the key.
    r: np.ndarray
    own_key: np.ndarray
    key: np.ndarray
    heads: int
    sample: dict

    def of_head(self, name):
        array = self.sample[name]
        return array if array.ndim == 1 else array[self.h // (self.heads // len(array))]


def _spec(spec, at):
    mask = _node(spec["pattern"], at)
    return mask & at.past if spec.get("causal") else mask


def _node(node, at):
    node = {node: {}} if isinstance(node, str) else dict(node)
    block = node.pop("block", 1)
    params = node.pop("with", {})
    counts = {name: getattr(at, name) // block for name in ("i", "j", "r", "own_key", "key")}
    at = replace(at, n=-(-at.n // block), **counts)
    ((name, value),) = node.items()
    match name:
        case "any":
            return reduce(np.logical_or, (_node(part, at) for part in value))
        case "all":
            return reduce(np.logical_and, (_node(part, at) for part in value))
        case "not":
            return ~_node(value, at)
        case "heads":
            return _node(value[at.h % len(value)], at)
        case "layers":
            return _node(value[at.layer % len(value)], at)
        case "within":
            return _within(at, **value)
        case "where":
            return _where(at, value)
        case "use":
            return _spec(read_spec(value, **params), at)
    return _LEAVES[name](at, **value)


def _within(at, pattern, start=0, stop=None):
    start, stop = (max(at.n + bound, 0) if bound < 0 else bound for bound in (start, at.n if stop is None else stop))
    if start >= stop:
        return np.zeros((1, 1), bool)
    i, j = (np.clip(position - start, 0, stop - start - 1) for position in (at.i, at.j))
    return _node(pattern, replace(at, i=i, j=j, n=stop - start)) & (i + start == at.i) & (j + start == at.j)


def _where(at, text):
    """Python itself is the reference."""
    holds = np.frompyfunc(eval(f"lambda i, j: bool({text})", {"h": at.h, "n": at.n}), 2, 1)
    return holds(at.i.astype(object), at.j.astype(object)).astype(bool)


def _window(at, last=None, before=0, after=0, dilation=1):
    steps, remainder = np.divmod(at.i - at.j, dilation)
    inside = (steps >= 0) & (steps < last) if last is not None else (steps >= -after) & (steps <= before)
    return inside & (remainder == 0)


def _selected(
    position, pairs, first=None, last=None, at=None, every=None, offset=0, width=1, shift_per_head=0, input=None
):
    if input is not None:
        return pairs.sample[input][pairs.key if position is pairs.j else pairs.own_key]
    if first is not None:
        return position < first
    if last is not None:
        return (position >= pairs.n - last) & (position < pairs.n)
    if at is not None:
        return np.isin(position, [p if p >= 0 else pairs.n + p for p in at])
    return (position - offset - shift_per_head * pairs.h) % every < width


def _random(at, per_row, seed=0, per_head=False, among="all"):
    positions, index = np.unique(at.i[:, 0], return_inverse=True)
    drawn = np.zeros((len(positions), at.n), bool)
    for row, i in enumerate(positions.tolist()):
        candidates = min(i + 1, at.n) if among == "past" else at.n
        drawn[row, _draw(seed, at.h if per_head else 0, i, candidates, min(per_row, candidates))] = True
    return drawn[index[:, None], at.j]


def _draw(seed, head, i, candidates, wanted):
    by_exclusion = wanted > candidates / 2
    stream = _mix(_mix(_mix(seed) ^ head) ^ i)
    seen, t = set(), 0
    while len(seen) < (candidates - wanted if by_exclusion else wanted):
        seen.add(_mix(stream ^ t) % candidates)
        t += 1
    return sorted(set(range(candidates)) - seen if by_exclusion else seen)


def _mix(x):
    x = (x + 0x9E3779B97F4A7C15) % 2**64
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9 % 2**64
    x = (x ^ (x >> 27)) * 0x94D049BB133111EB % 2**64
    return x ^ (x >> 31)


def _neighborhood(at, grid, size, dilation=None, edges="shift", tile=None):
    mask, ones = True, [1] * len(grid)
    axes = np.unravel_index(at.i, grid), np.unravel_index(at.j, grid), grid, size, dilation or ones, tile or ones
    for a, b, length, side, step, tokens in zip(*axes, strict=True):
        a, b, length = a // tokens, b // tokens, -(-length // tokens)
        class_length, first = (length - a % step + step - 1) // step, a // step - side // 2
        if edges == "shift":
            first = np.minimum(np.maximum(first, 0), class_length - side)
        mask = mask & (a % step == b % step) & (b // step >= first) & (b // step < first + side)
    return mask


def _groups(at, input):
    ids = at.of_head(input)
    return (ids[at.own_key] == ids[at.key]) & (ids[at.key] >= 0)


def _listed_blocks(at, input, queries=1, keys=64):
    lists = at.of_head(input)
    return np.stack([np.isin(at.key[0] // keys, lists[r // queries]) for r in at.r[:, 0]])


def _matrix(at, file=None, input=None):
    if input is not None:
        return at.of_head(input)[at.r, at.key]
    data = np.load(file) != 0
    return (data if data.ndim == 2 else data[at.h])[at.i, at.j]


_LEAVES = {
    "full": lambda at: np.ones((1, 1), bool),
    "causal": lambda at, tokens=False: at.past if tokens else at.j <= at.i,
    "window": _window,
    "chunks": lambda at, size: at.i // size == at.j // size,
    "stride": lambda at, every: at.i % every == at.j % every,
    "columns": lambda pairs, **form: _selected(pairs.j, pairs, **form),
    "rows": lambda pairs, **form: _selected(pairs.i, pairs, **form),
    "global": lambda pairs, **form: _selected(pairs.i, pairs, **form) | _selected(pairs.j, pairs, **form),
    "random": _random,
    "neighborhood": _neighborhood,
    "matrix": _matrix,
    "groups": _groups,
    "selected": _listed_blocks,
}
