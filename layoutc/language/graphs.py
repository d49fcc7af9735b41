"""Places the nodes of a NetworkX graph at token positions."""

from __future__ import annotations

import reprlib
from typing import Any

from scipy import sparse

from layoutc.errors import SpecError, warn_at_caller


def adjacency(graph: Any, networkx: Any) -> sparse.csr_array:
    if len(graph) == 0:
        raise SpecError("the graph has no nodes", field="matrix")
    # Nodes 0..n-1 are token positions, in whatever order the edges happened to introduce them.
    positions = range(len(graph))
    tokens = list(positions) if set(graph) == set(positions) else list(graph)
    numbers = _as_whole_numbers(tokens)
    if numbers and numbers != list(positions):
        message = (
            f"layoutc: the graph's nodes are not the integers 0 to {len(graph) - 1}, so they are placed in order of "
            f"appearance, {reprlib.repr(tokens)}, and not by their numbers. To place them by number, pass "
            "nx.convert_node_labels_to_integers(nx.relabel_nodes(graph, int), ordering='sorted'). "
            "To keep this order, pass nx.convert_node_labels_to_integers(graph)."
        )
        warn_at_caller(UserWarning(message))
    return networkx.to_scipy_sparse_array(graph, nodelist=tokens, weight=None, format="csr")


def _as_whole_numbers(labels: list[Any]) -> list[int]:
    """Empty unless every label is a whole number or spells one."""
    try:
        numbers = [int(label) for label in labels]
    except (TypeError, ValueError, OverflowError):
        return []
    is_exact = (
        isinstance(label, str | bytes) or label == number for label, number in zip(labels, numbers, strict=True)
    )
    return numbers if all(is_exact) else []
