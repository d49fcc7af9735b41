"""What both backends need in order to read one query's row of a layout."""

from __future__ import annotations

import numpy as np

from layoutc.layout.contents import Contents

MOST_HEADS_PER_BUNDLE = 16


def bundle_size(contents: Contents, heads: int, group: int) -> int:
    """How many neighbouring query heads always share both a KV head and a plan, and so read the same keys."""
    plans = contents.head_plans or (0,) * heads
    sizes = (size for size in range(min(group, MOST_HEADS_PER_BUNDLE), 0, -1) if group % size == 0)
    return next(size for size in sizes if all(plans[head] == plans[head - head % size] for head in range(heads)))


def slots_of_tokens(order: np.ndarray, length: int) -> np.ndarray:
    """The inverse of a token order. Holes sort last."""
    return np.argsort(order, kind="stable")[:length].astype(np.int32)
