"""Hands the draws of `random` among all keys to the device, so that they follow each sequence's own length."""

from __future__ import annotations

from layoutc import limits
from layoutc.language import nodes
from layoutc.language.inputs import NOTHING
from layoutc.language.narrowing import map_parts
from layoutc.language.nodes import Pattern


def drawn_on_device(pattern: Pattern) -> Pattern:
    """The same pairs. It lives as long as `pattern`, and equals it if nothing is drawn."""
    if "_drawn" not in vars(pattern):
        drawn = _drawn(pattern)
        vars(pattern)["_drawn"] = None if drawn == pattern else drawn
    return pattern if (drawn := vars(pattern)["_drawn"]) is None else drawn


def _drawn(node: Pattern) -> Pattern:
    if isinstance(node, nodes.Random) and node.among == "all" and node.per_row <= limits.MAX_DRAWS_ON_DEVICE:
        return nodes.Drawn(node) if node.per_row else NOTHING
    # The draws under a `within` follow its length, not the sequence's.
    return node if isinstance(node, nodes.Within) else map_parts(node, _drawn)
