"""Checks a layout read from a file. Kernels follow its indices without further checks, so all of them are here."""

import numpy as np

from layoutc.compiler.arrays import pack_words
from layoutc.compiler.table import HOLE, TILE, full_word
from layoutc.layout.contents import Contents
from layoutc.layout.passes import Pass, slots

_RUNS_PER_BATCH = 1 << 15


def validate(contents: Contents) -> None:
    request, plans, head_plans = contents.request, contents.plans, contents.head_plans
    _require(all(plans), "a plan has no pass")
    if head_plans is None:
        _require(len(plans) == 1, "a layout without per-head plans must have one plan")
    else:
        _require(len(head_plans) == request.heads, "there is not one plan for each head")
        _require(all(type(index) is int and 0 <= index < len(plans) for index in head_plans), "no such plan")
        _require(len(set(head_plans)) == len(plans), "a plan serves no head")
    for plan in plans:
        for part in plan:
            _validate_pass(part, request.seq_len, request.kv_len)


def _validate_pass(part: Pass, queries: int, keys: int) -> None:
    query_words, key_words = _token_words(part.query_order, queries), _token_words(part.key_order, keys)
    table = part.table
    for name, array, dtype, width in (
        ("runs", table.runs, np.int32, 3),
        ("partials", table.partials, np.int32, 3),
        ("masks", table.masks, np.uint64, TILE),
    ):
        _require(array.dtype == dtype and array.shape[1:] == (width,), f"{name} has the wrong type or shape")
    whole = full_word(TILE)
    ragged_before = np.r_[0, np.cumsum(key_words != whole)].astype(np.int32)
    # Batches stay in the processor's cache. They overlap by one run, so that the order is checked across them too.
    for start in range(0, len(table.runs), _RUNS_PER_BATCH):
        row, begin, end = table.runs[start : start + _RUNS_PER_BATCH + 1].T.copy()
        _require_below("run's row", row, table.rows)
        _require_below("run's begin", begin, end)
        _require_below("run's end", end, table.columns + 1)
        is_sorted = (row[1:] > row[:-1]) | ((row[1:] == row[:-1]) & (begin[1:] > end[:-1]))
        _require(is_sorted.all(), "tiles are out of order or repeated")
        is_whole = (query_words.take(row) == whole) & (ragged_before.take(begin) == ragged_before.take(end))
        _require(is_whole.all(), "a full tile reaches outside the sequence")

    row, column, mask = table.partials.T.copy()
    _require_below("tile's row", row, table.rows)
    _require_below("tile's column", column, table.columns)
    _require_below("tile's mask", mask, len(table.masks))
    pitch = np.int64(table.columns + 1)
    places = row * pitch + column
    _require((np.diff(places) > 0).all(), "tiles are out of order or repeated")
    if len(table.runs):
        run = table.runs[np.searchsorted(table.runs[:, 0] * pitch + table.runs[:, 1], places, side="right") - 1]
        is_inside = (run[:, 0] == row) & (run[:, 1] <= column) & (column < run[:, 2])
        _require(not is_inside.any(), "a tile is both full and partial")
    ragged = (query_words[row] & key_words[column]) != whole
    words = table.masks[mask[ragged]]
    strays = pack_words(words != 0) & ~query_words[row[ragged]]
    strays |= np.bitwise_or.reduce(words, axis=1) & ~key_words[column[ragged]]
    _require(not strays.any(), "a mask reaches outside the sequence")


def _token_words(order: np.ndarray | None, length: int) -> np.ndarray:
    """For each tile, the slots that hold a token."""
    if order is not None:
        _require(order.dtype == np.int32 and order.ndim == 1 and len(order) % TILE == 0, "an order is misshapen")
        tokens = order[order != HOLE]
        _require(len(tokens) == length and tokens.min() >= 0 and tokens.max() < length, "a token is out of range")
        _require(np.bincount(tokens).max() == 1, "an order repeats a token")
    return pack_words(slots(order, length).reshape(-1, TILE) != HOLE)


def _require_below(name: str, values: np.ndarray, stop: np.ndarray | int) -> None:
    _require(((values >= 0) & (values < stop)).all(), f"a {name} is out of range")


def _require(condition: bool | np.bool_, otherwise: str) -> None:
    if not condition:
        raise ValueError(otherwise)
