"""Reads the blocks of tokens that see each other, such as images, out of a mask function.

transformers hands them to a backend only inside closures, which its own builders nest in a known order.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

MaskFunction = Callable[..., Tensor]


class Overlays(NamedTuple):
    """`window` is a sliding window that was laid over the blocks too. It counts the query's own key."""

    block_ids: Tensor | None = None
    window: int | None = None


def split_overlays(function: MaskFunction) -> tuple[MaskFunction, Overlays]:
    """The function that lies under the blocks. One without blocks comes back as it is."""
    if torch.compiler.is_compiling():
        # It cannot trace into a closure. The caller then takes the blocks for an unknown overlay.
        return function, Overlays()
    rest, window = _peeled(_unpacked(function), "and_masks", "sliding_window_overlay", "sliding_window")
    rest, block_ids = _peeled(rest, "or_masks", "blockwise_overlay", "block_sequence_ids")
    return (function, Overlays()) if block_ids is None else (_unpacked(rest), Overlays(block_ids, window))


def _unpacked(function: MaskFunction) -> MaskFunction:
    """The layers find packed documents by themselves."""
    function, _ = _peeled(function, "and_masks", "packed_sequence_mask_function", "packed_sequence_mask")
    inner = _captured(function, "remap_positions_for_packed_sequence", "mask_function")
    return function if inner is None else inner


def _peeled(function: MaskFunction, joiner: str, builder: str, argument: str) -> tuple[MaskFunction, Any]:
    """`rest` and `argument` of `joiner(rest, builder(argument))`. Any other function comes back with None."""
    parts = _captured(function, joiner, "mask_functions")
    if parts is None or len(parts) != 2 or (value := _captured(parts[1], builder, argument)) is None:
        return function, None
    return parts[0], value


def _captured(function: Any, builder: str, argument: str) -> Any:
    """What `builder` was given as `argument`, if it made this function."""
    if not getattr(function, "__qualname__", "").startswith(f"{builder}.<locals>."):
        return None
    names = function.__code__.co_freevars
    return function.__closure__[names.index(argument)].cell_contents if argument in names else None
