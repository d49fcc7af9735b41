"""How many layers it takes for each token to hear from each other.

In a layer a token hears from every key that any of its heads sees, and through the residual stream it keeps all that
it has heard. A search from one token is exact. Where searching from all would take too long, some stand for the rest.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import networkx as nx
import numpy as np

from layoutc.inspection.rows import Rows

# For each layer of one cycle, its passes over all heads, looked up by key.
Cycle = Sequence[Sequence[Rows]]
NEVER = -1

# Searching a graph costs by the edge and searching tables by the layer, so graphs suit thin masks with long paths.
_MOST_GRAPH_EDGES = 50_000
# Work is counted, not timed, so that the answer is the same on every machine. A unit takes roughly a microsecond.
_WORK_BUDGET = 3_000_000
_WORK_PER_TABLE_STEP = 100
_MOST_LAYERS_SEARCHED = 5000
_MOST_SOURCES = 8192
_GOLDEN_RATIO = (5**0.5 - 1) / 2


@dataclass(frozen=True)
class Search:
    """`layers[i]` is how many it takes for token i to hear from the source, or NEVER."""

    layers: np.ndarray
    work: int
    is_complete: bool = True


@dataclass
class Direction:
    """The pairs whose key lies before the query, or those where it lies after. Examples are (query, key)."""

    layers: int = 0
    slowest: tuple[int, int] | None = None
    unreachable: tuple[int, int] | None = None

    def add(self, source: int, first_query: int, layers: np.ndarray, is_complete: bool) -> None:
        if not len(layers):
            return
        if layers.max() > self.layers:
            self.layers, self.slowest = int(layers.max()), (first_query + int(layers.argmax()), source)
        if is_complete and self.unreachable is None and layers.min() == NEVER:
            self.unreachable = (first_query + int(layers.argmin()), source)


@dataclass(frozen=True)
class Reach:
    """Unless `is_exact`, the layers are a lower bound, and there may be unreachable pairs that were not found."""

    past: Direction
    future: Direction
    sources: int
    is_exact: bool


def measure_reach(cycle: Cycle, tokens: int, sees_future: bool) -> Reach:
    edges = sum(int(rows.counts().sum()) for layer in cycle for rows in layer) + tokens * len(cycle)
    search = GraphSearch(cycle, tokens) if edges <= _MOST_GRAPH_EDGES else TableSearch(cycle, tokens, sees_future)
    past, future = Direction(), Direction()
    searched, work, is_complete = 0, 0, True
    for source in _sources(tokens):
        found = search(source)
        past.add(source, source + 1, found.layers[source + 1 :], found.is_complete)
        future.add(source, 0, found.layers[:source], found.is_complete)
        searched, work, is_complete = searched + 1, work + found.work, is_complete and found.is_complete
        if work > _WORK_BUDGET and searched >= 4:
            break
    return Reach(past, future, searched, is_complete and searched == tokens)


def _sources(tokens: int) -> list[int]:
    """The ends first, as they lie furthest from the rest. Then an even spread, which keeps step with no stride."""
    spread = (np.arange(_MOST_SOURCES) * _GOLDEN_RATIO % 1 * tokens).astype(np.int64).tolist()
    rest = range(tokens if tokens <= _MOST_SOURCES else 0)
    # Token 0 is often a sink, so one a little further in may be the slowest to be heard.
    return list(dict.fromkeys([0, tokens - 1, min(tokens // 16, 257), *spread, *rest]))


class GraphSearch:
    """A node is a token on entering one layer of the cycle, and an edge leads to those that hear it in that layer."""

    def __init__(self, cycle: Cycle, tokens: int) -> None:
        self._tokens, self._graph = tokens, nx.DiGraph()
        for nth, layer in enumerate(cycle):
            entering, leaving = nth * tokens, (nth + 1) % len(cycle) * tokens
            for key in range(tokens):
                hearers = np.concatenate([[key], *(rows.partners(np.array([key])) for rows in layer)])
                self._graph.add_edges_from((entering + key, node) for node in (leaving + hearers).tolist())
        self._edges_per_node = self._graph.number_of_edges() / len(self._graph)

    def __call__(self, source: int) -> Search:
        lengths = nx.single_source_shortest_path_length(self._graph, source)
        tokens, first = np.unique(np.fromiter(lengths, np.int64) % self._tokens, return_index=True)
        layers = np.full(self._tokens, NEVER)
        # The search is breadth first, so a token's first node is its nearest.
        layers[tokens] = np.fromiter(lengths.values(), np.int64)[first]
        return Search(layers, int(len(lengths) * (8 + self._edges_per_node)) // 20 + self._tokens // 100)


class TableSearch:
    """The same search on tile tables, which takes a whole layer's news in one step."""

    def __init__(self, cycle: Cycle, tokens: int, sees_future: bool) -> None:
        self._cycle, self._tokens, self._sees_future = cycle, tokens, sees_future

    def __call__(self, source: int) -> Search:
        layers = np.full(self._tokens, NEVER, np.int32)
        layers[source] = 0
        known = {rows: rows.no_partners() for layer in self._cycle for rows in layer}
        # Each layer of the cycle has already passed on all that arrived before its last turn.
        arrivals, work = [np.array([source])], self._tokens // 20
        yet_to_hear = self._tokens - 1 - (0 if self._sees_future else source)
        for depth in range(_MOST_LAYERS_SEARCHED):
            news = np.concatenate(arrivals[-len(self._cycle) :])
            if not len(news) or not yet_to_hear:
                return Search(layers, work)
            heard = []
            for rows in self._cycle[depth % len(self._cycle)]:
                hearers = rows.partners(news, known[rows])
                heard.append(hearers[layers[hearers] == NEVER])
                layers[heard[-1]] = depth + 1
                work += _WORK_PER_TABLE_STEP + self._tokens // 10_000 + len(news) // 10
                work += rows.masks_read(len(news)) // 4
            arrivals.append(np.concatenate(heard))
            yet_to_hear -= len(arrivals[-1])
        return Search(layers, work, is_complete=False)
