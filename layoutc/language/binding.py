"""Puts one sample's inputs in place of the nodes that read them, which leaves an ordinary pattern."""

from __future__ import annotations

import math
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np
from scipy import sparse

from layoutc import limits
from layoutc.language import constructors, nodes
from layoutc.language.inputs import NOTHING, Sizes, Use, missing, refuse_unused, uses_in
from layoutc.language.matrices import MatrixData
from layoutc.language.narrowing import in_layer, map_parts
from layoutc.language.nodes import Pattern

_BYTES_PER_ENTRY = 5
# A group of so many is cheaper to compile as whole rows and columns than as entries.
_LEAST_IN_RECTANGLE = 64
# The planner sorts by at most 64 terms, and the rest of the pattern needs some. It finds further groups in a matrix.
_MOST_UNSORTED_RECTANGLES = 48
_NODES_PER_RECTANGLE = 7


def named_inputs(inputs: object) -> Mapping[str, Any]:
    if inputs is not None and not isinstance(inputs, Mapping):
        raise TypeError(f"inputs must map names to arrays, as in {{'name': array}}, got {type(inputs).__name__}")
    return inputs or {}


def bind(pattern: Pattern, inputs: object, sizes: Sizes, q_offset: int, layer: int | None) -> Pattern:
    """The result has the pairs of `pattern` only at these sizes, and in this layer."""
    given = named_inputs(inputs)
    refuse_unused(pattern, given)
    if not pattern.inputs:
        return pattern
    reached = in_layer(pattern, layer)
    samples = {use: _checked_sample(use, given, sizes, q_offset) for use in uses_in(reached)}
    room = limits.MAX_PATTERN_NODES // (2 * reached._node_count)
    static = {use: _static_node(use, sample, sizes, q_offset, room) for use, sample in samples.items()}
    bound = _substituted(reached, 1, static)
    # So that a layout still tells which layer it is for.
    return nodes.Layers((bound,)) if pattern.has_layers else bound


def _checked_sample(use: Use, given: Mapping[str, Any], sizes: Sizes, q_offset: int) -> np.ndarray:
    """Without its batch axis."""
    name, torch = use.node.name, sys.modules.get("torch")
    if name not in given:
        raise missing(name)
    value = given[name]
    is_tensor = torch is not None and isinstance(value, torch.Tensor)
    if not (is_tensor or isinstance(value, np.ndarray)):
        raise TypeError(f"inputs[{name!r}] must be a NumPy array or a tensor, got {type(value).__name__}")
    if is_tensor and (value.is_meta or value.is_nested or str(value.layout) != "torch.strided"):
        raise TypeError(f"inputs[{name!r}] must be a dense tensor that holds its values")
    use.check(str(value.dtype).removeprefix("torch.") if is_tensor else value.dtype.name, value.shape, sizes)
    use.check_own_keys(q_offset, sizes)
    sample = np.asarray(value.numpy(force=True) if is_tensor else value)[0]
    if isinstance(use.node, nodes.Selection):
        use.check_indices(int(sample.min(initial=-1)), int(sample.max(initial=-1)), sizes.keys)
    return sample


def _substituted(node: Pattern, block: int, static: Mapping[Use, Pattern]) -> Pattern:
    """Each `block` moves down to the static parts, as a block of the call's rows need not be one of positions."""
    if not node.inputs:
        return constructors.block(min(block, limits.MAX_TOKENS), node)
    if isinstance(node, nodes.Input):
        return static[Use(node, block)]
    if isinstance(node, nodes.Block):
        return _substituted(node.part, block * node.size, static)
    return map_parts(node, lambda part: _substituted(part, block, static))


def _static_node(use: Use, sample: np.ndarray, sizes: Sizes, q_offset: int, room: int) -> Pattern:
    """`room` is about how many nodes it may have."""
    if isinstance(use.node, nodes.Flags):
        return constructors.block(use.key_block, nodes.Selected(use.node.axis, _positions(np.flatnonzero(sample))))
    if isinstance(use.node, nodes.Groups):
        by_head = np.atleast_2d(sample)
        most_rectangles = room // (_NODES_PER_RECTANGLE * (sizes.heads if len(by_head) > 1 else 1))
        parts = [constructors.block(use.key_block, _groups(use, ids, most_rectangles)) for ids in by_head]
    else:
        parts = [_blocks(use, head, len(sample), sizes, q_offset) for head in sample]
    if len(set(parts)) == 1:
        return parts[0]
    return nodes.Heads(tuple(part for part in parts for _ in range(sizes.heads // len(parts))))


def _positions(ascending: np.ndarray) -> nodes.First | nodes.At:
    is_prefix = len(ascending) == 0 or ascending[-1] < len(ascending)
    return nodes.First(len(ascending)) if is_prefix else nodes.At(tuple(ascending.tolist()))


def _groups(use: Use, ids: np.ndarray, most_rectangles: int) -> Pattern:
    """The large groups as rectangles, which cost what they are long and not what they hold. The rest as a matrix."""
    members = np.flatnonzero(ids >= 0)
    members = members[np.argsort(ids[members], kind="stable")]
    _, starts, counts = np.unique(ids[members], return_index=True, return_counts=True)
    is_run = members[starts + counts - 1] - members[starts] < counts
    if not is_run.all():
        most_rectangles = min(most_rectangles, _MOST_UNSORTED_RECTANGLES)
    large = np.argsort(-counts, kind="stable")[: min(np.count_nonzero(counts >= _LEAST_IN_RECTANGLE), most_rectangles)]
    parts = [_rectangle(members[starts[nth] : starts[nth] + counts[nth]], is_run[nth]) for nth in large]

    group = np.repeat(np.arange(len(counts)), counts)
    if (is_left := ~np.isin(group, large)).any():
        _check_entries(use, int((np.delete(counts, large) ** 2).sum()))
        belongs = _entries(members[is_left], group[is_left], (len(ids), len(counts)))
        parts.append(nodes.Matrix(MatrixData.from_heads([belongs @ belongs.T])))
    return nodes.AnyOf.join(tuple(parts)) if parts else NOTHING


def _rectangle(members: np.ndarray, is_run: bool) -> Pattern:
    def on_both_sides(positions: nodes.First | nodes.At) -> tuple[Pattern, Pattern]:
        return nodes.Selected("rows", positions), nodes.Selected("columns", positions)

    if not is_run:
        return nodes.AllOf(on_both_sides(_positions(members)))
    before = on_both_sides(nodes.First(int(members[0])))
    return nodes.AllOf((*on_both_sides(nodes.First(int(members[-1]) + 1)), *map(nodes.Not, before)))


def _blocks(use: Use, head: np.ndarray, heads: int, sizes: Sizes, q_offset: int) -> Pattern:
    """A `matrix` has square blocks that count from position 0, so these are cut into the largest such."""
    side = math.gcd(use.query_block, use.key_block, q_offset)
    if isinstance(use.node, nodes.Selection):
        row, nth = np.nonzero(head >= 0)
        blocks = _entries(row, head[row, nth], (len(head), -(-sizes.keys // use.key_block)))
    else:
        blocks = sparse.csr_array(head)

    def cutter(tokens: int, block: int) -> sparse.csr_array:
        pieces = np.arange(-(-tokens // side))
        return _entries(pieces, pieces // (block // side), (len(pieces), -(-tokens // block)))

    down, across = cutter(sizes.queries, use.query_block), cutter(sizes.keys, use.key_block)
    _check_entries(use, heads * int(down.sum(0) @ (blocks @ across.sum(0))))
    return constructors.block(side, nodes.Matrix(MatrixData.from_heads([down @ (blocks @ across.T)])))


def _entries(rows: np.ndarray, columns: np.ndarray, shape: tuple[int, int]) -> sparse.csr_array:
    return sparse.csr_array((np.ones(len(rows), bool), (rows.astype(np.int32), columns.astype(np.int32))), shape)


def _check_entries(use: Use, count: int) -> None:
    limits.check_table_bytes(count * _BYTES_PER_ENTRY, f"the pairs of inputs[{use.node.name!r}]")
