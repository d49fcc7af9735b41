"""Launch settings for the fused kernels. Nothing autotunes: `python -m benchmarks.tune` measures, and this records.

docs/performance.md says where the present values come from.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

Kernel = Literal["forward", "dq", "dkv"]

TALLEST_TILE = 128

# Shared memory that one program may use, in bytes, by compute capability. Other cards get the smallest's settings.
SHARED_MEMORY = {90: 232_448, 80: 166_912, 86: 101_376}


@dataclass(frozen=True)
class Settings:
    """A program owns `height` tokens and walks `width` at a time. `cost` is the relative time of a visited pair."""

    height: int
    width: int
    warps: int
    # How many walked tiles are in shared memory at once.
    buffers: int
    cost: float = 1.0
    # Have the copy engine fetch the walked tiles, where they are consecutive tokens.
    descriptors: bool = False
    # A cap that fits one more program on a multiprocessor.
    registers: int | None = None
    # With at least this share of partial tiles, masking every tile beats running a second loop for the full ones.
    one_loop_from: float = 0.6
    # A formula with more comparisons than this costs more than fetching and testing a bitmask.
    formula_comparisons: int = 1
    # Keep a row's few runs of tiles in its work item, rather than in a list that each step reads.
    inline_runs: bool = True


def slice_dim_for(head_dim: int, itemsize: int) -> int:
    """A power of two that tensor cores take, and small enough for a tile's operands to fit every card."""
    return min(max(1 << (head_dim - 1).bit_length(), 16), 256 if itemsize == 2 else 128)


def decoding_width(head_dim: int, itemsize: int) -> int:
    return 64 if slice_dim_for(head_dim, itemsize) * itemsize <= 256 else 32


def recorded_settings(kernel: Kernel, capability: int, slice_dim: int, itemsize: int) -> tuple[Settings, ...]:
    """The settings that are best on some layout. The launcher takes the one whose tiles cost least on its own."""
    if itemsize == 4:
        return (Settings(32, 32 if slice_dim <= 64 else 16, 4, 2),)
    table = _HOPPER if capability == 90 else _AMPERE
    return table[max(slice_dim, 64)][kernel]


# Half tiles cost 1.05 to 1.1. The margin keeps near ties from building a second kernel as the length changes.
_HOPPER: dict[int, dict[Kernel, tuple[Settings, ...]]] = {
    64: {
        "forward": (Settings(64, 64, 4, 2, 1.0, True, registers=128), Settings(64, 32, 4, 3, 1.2, True)),
        "dq": (Settings(64, 64, 4, 2, 1.0, True, registers=128), Settings(64, 32, 4, 3, 1.2, True)),
        "dkv": (Settings(64, 32, 4, 3, 1.0, True),),
    },
    128: {
        "forward": (Settings(64, 64, 4, 2, 1.0, True), Settings(128, 64, 4, 2, 0.92, True)),
        "dq": (Settings(64, 64, 4, 2, 1.0, True), Settings(128, 64, 8, 3, 0.97, True)),
        "dkv": (Settings(64, 64, 4, 2, 1.0, True),),
    },
    256: {
        "forward": (Settings(64, 32, 4, 2, 1.0, True),),
        "dq": (Settings(64, 32, 4, 2, 1.0, True),),
        "dkv": (Settings(64, 32, 8, 2, 1.0, True),),
    },
}

_AMPERE: dict[int, dict[Kernel, tuple[Settings, ...]]] = {
    64: {"forward": (Settings(64, 64, 4, 2),), "dq": (Settings(64, 64, 4, 2),), "dkv": (Settings(64, 32, 4, 2),)},
    128: {"forward": (Settings(64, 64, 4, 2),), "dq": (Settings(64, 32, 4, 2),), "dkv": (Settings(64, 32, 4, 2),)},
    256: {"forward": (Settings(32, 32, 4, 2),), "dq": (Settings(32, 16, 4, 2),), "dkv": (Settings(32, 16, 4, 2),)},
}
