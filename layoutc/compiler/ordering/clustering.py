"""Token orders for patterns that are only data: they have no structure to read, so it is found in the matrix."""

from dataclasses import replace

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

from layoutc.compiler.ordering.orders import Arrangement
from layoutc.compiler.predicate import Entries, Feature, Lookup
from layoutc.compiler.table import TILE

# A row or column with this many times the median number of entries is treated as a global one.
_HEAVY = 4
# Entries this close to the diagonal are served well by the natural order.
_NEAR_TOKENS = 2 * TILE
_LEAST_SHARE_OF_A_PART = 0.1


def split_by_distance(atom: Entries) -> list[Entries]:
    """The entries near the diagonal and the others, which often want different orders, if both parts are sizeable."""
    entries = atom.matrix.tocoo()
    is_near = np.abs(entries.row + atom.first_row - entries.col) <= _NEAR_TOKENS // atom.block
    if min(is_near.sum(), (~is_near).sum()) <= _LEAST_SHARE_OF_A_PART * entries.nnz:
        return [atom]

    def part(name: str, kept: np.ndarray) -> Entries:
        matrix = sparse.csr_array((entries.data[kept], (entries.row[kept], entries.col[kept])), entries.shape)
        return replace(atom, name=f"{atom.name} {name}", make=lambda: matrix)

    return [part("near", is_near), part("far", ~is_near)]


def clustering_arrangements(atom: Entries) -> tuple[Arrangement, ...]:
    matrix = atom.matrix
    if matrix.nnz == 0:
        return ()

    def by(row_keys: list[np.ndarray], column_keys: list[np.ndarray], padded: bool = False) -> Arrangement:
        return Arrangement(
            tuple(Feature(atom.block, lookup=Lookup.of(np.pad(key, (atom.first_row, 0)))) for key in row_keys),
            tuple(Feature(atom.block, lookup=Lookup.of(key)) for key in column_keys),
            padded,
        )

    row_is_light = _is_light(np.diff(matrix.indptr))
    column_is_light = _is_light(np.bincount(matrix.indices, minlength=matrix.shape[1]))
    found = [by([row_is_light], [column_is_light])]

    # Global rows and columns connect everything to everything, and would hide the structure of the rest.
    light = sparse.csr_array(matrix.multiply(row_is_light[:, None]).multiply(column_is_light[None, :]))
    light.eliminate_zeros()
    graph = sparse.block_array([[None, light], [light.T, None]], format="csr")
    is_light = np.r_[row_is_light, column_is_light]
    _, component = csgraph.connected_components(graph, directed=False)
    component[np.diff(graph.indptr) == 0] = -1
    band_rank = np.argsort(csgraph.reverse_cuthill_mckee(graph, symmetric_mode=True))
    for keys, paddings in (
        ([is_light, component + 1], (False, True)),
        ([is_light, band_rank], (False,)),
        ([is_light, _like_neighbours_rank(graph, band_rank), band_rank], (False,)),
    ):
        row_keys, column_keys = [key[: matrix.shape[0]] for key in keys], [key[matrix.shape[0] :] for key in keys]
        found += [by(row_keys, column_keys, padded) for padded in paddings]
    found.append(by([_first_equal_row(matrix)], [_first_equal_row(sparse.csr_array(matrix.T))]))
    return tuple(found)


def _is_light(degrees: np.ndarray) -> np.ndarray:
    return degrees <= _HEAVY * np.median(degrees[degrees > 0])


def _random_labels(count: int) -> np.ndarray:
    return np.random.PCG64(0).random_raw(count)


def _first_equal_row(matrix: sparse.csr_array) -> np.ndarray:
    """For each row, the first that has the same entries, going by a hash."""
    hashes = matrix.astype(np.uint64) @ _random_labels(matrix.shape[1])
    _, first, group = np.unique(hashes, return_index=True, return_inverse=True)
    return first[group]


def _like_neighbours_rank(graph: sparse.csr_array, band_rank: np.ndarray) -> np.ndarray:
    """Min-hashing: the more neighbours two nodes share, the likelier they share the one with the least random label.

    On a mesh this gives compact patches, where bandwidth reduction gives long thin fronts.
    """
    by_label = np.argsort(_random_labels(graph.shape[0]))
    has_neighbours = np.diff(graph.indptr) > 0
    rank = band_rank.copy()
    if has_neighbours.any():
        least_label = np.minimum.reduceat(np.argsort(by_label)[graph.indices], graph.indptr[:-1][has_neighbours])
        rank[has_neighbours] = band_rank[by_label[least_label]]
    return rank
