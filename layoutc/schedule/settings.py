"""Launch settings for the fused kernels. Nothing autotunes: `python -m benchmarks.tune` measures, and this records.

docs/performance.md says where the present values come from.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import ClassVar, Literal

from layoutc.compiler.table import TILE

Kernel = Literal["forward", "dq", "dkv"]

TALLEST_TILE = 128
# A multiprocessor's 65,536 registers, over the 128 threads of a warpgroup.
_REGISTERS_PER_LANE = 512

# Shared memory that one program may use, in bytes, by compute capability. Other cards get the smallest's settings.
SHARED_MEMORY = {90: 232_448, 80: 166_912, 86: 101_376}
# What the system keeps for each program, and a bound on a CTA's barriers and tickets.
_RESERVED, _BOOKKEEPING = 1024, 768
_OPERAND_BYTES = 8
# The vectors that dK/dV needs of the walked queries: lse and delta.
STATISTICS = 2


@dataclass(frozen=True)
class Settings:
    """A program owns `height` tokens and walks `width` at a time. `cost` is the relative time of a visited pair."""

    height: int
    width: int
    warps: int
    # How many walked tiles are in shared memory at once.
    buffers: int
    cost: float = 1.0
    # Have TMA fetch the walked tiles, where they are consecutive tokens.
    descriptors: bool = False
    # A cap that fits one more program on a multiprocessor.
    registers: int | None = None
    # With at least this share of partial tiles, masking every tile beats running a second loop for the full ones.
    one_loop_from: float = 0.6
    # A formula with more comparisons than this costs more than fetching and testing a bitmask.
    formula_comparisons: int = 1
    # Keep a row's few runs of tiles in its work item, rather than in a list that each step reads.
    inline_runs: bool = True


@dataclass(frozen=True)
class HopperSettings:
    """For the Hopper kernels: `consumers` warpgroups each own a tile, and one more loads for them."""

    consumers: int
    # How many items' owned tiles, and how many steps' walked tiles, are in shared memory at once.
    own_buffers: int
    walked_slots: int
    # A consumer moves its tiles to registers, which frees their slot and halves what its products read.
    own_in_registers: bool = False
    # dK/dV starts on dV before the scores' gradients are ready, which takes more registers.
    early_dv: bool = False
    # How many CTAs share a multiprocessor.
    programs: int = 1
    descriptors: bool = True
    producer_registers: int = 32
    # Otherwise only long lists do.
    always_has_runs: bool = False

    height: ClassVar[int] = TILE
    width: ClassVar[int] = TILE

    @property
    def own_slots(self) -> int:
        return self.own_buffers * self.consumers

    @property
    def starting_registers(self) -> int:
        """Each thread's, before the producer hands some of its own to the consumers."""
        return _REGISTERS_PER_LANE // self.programs // (self.consumers + 1) // 8 * 8

    @property
    def consumer_registers(self) -> int:
        return (self.starting_registers * (self.consumers + 1) - self.producer_registers) // self.consumers // 8 * 8

    def fitted(self, kernel: Kernel, slice_dim: int, vectors: int, operands: int = 0) -> HopperSettings:
        """With no more walked slots than fit, given how many vectors come with each.

        The `operands` of a score function reach the consumers through shared memory too.
        """
        tile, vector = TILE * slice_dim * 2, TILE * 4
        own_slot = {"forward": tile, "dq": 3 * tile + vector, "dkv": 2 * tile}[kernel]
        room = (SHARED_MEMORY[90] + _RESERVED) // self.programs - _RESERVED - _BOOKKEEPING - self.own_slots * own_slot
        room -= operands * _OPERAND_BYTES
        return replace(self, walked_slots=min(self.walked_slots, room // (2 * tile + vectors * vector)))


def slice_dim_for(head_dim: int, itemsize: int) -> int:
    """A power of two that tensor cores take, and small enough for a tile's operands to fit every card."""
    return min(max(1 << (head_dim - 1).bit_length(), 16), 256 if itemsize == 2 else 128)


def hopper_slice_dim(head_dim: int) -> int:
    return max(slice_dim_for(head_dim, 2), 64)


def decoding_width(head_dim: int, itemsize: int) -> int:
    return 64 if slice_dim_for(head_dim, itemsize) * itemsize <= 256 else 32


def recorded_settings(kernel: Kernel, capability: int, slice_dim: int, itemsize: int) -> tuple[Settings, ...]:
    """The settings that are best on some layout. The launcher takes the one whose tiles cost least on its own."""
    if itemsize == 4:
        return (Settings(32, 32 if slice_dim <= 64 else 16, 4, 2),)
    table = _PORTABLE_ON_SM_90 if capability == 90 else _PORTABLE_ELSEWHERE
    return table[max(slice_dim, 64)][kernel]


def recorded_hopper_settings(kernel: Kernel, slice_dim: int) -> HopperSettings:
    return _HOPPER[slice_dim][kernel]


_HOPPER: dict[int, dict[Kernel, HopperSettings]] = {
    64: {"forward": HopperSettings(2, 2, 5, programs=2), "dq": HopperSettings(3, 2, 5), "dkv": HopperSettings(3, 2, 7)},
    128: {
        "forward": HopperSettings(3, 1, 5, own_in_registers=True),
        "dq": HopperSettings(2, 1, 4, own_in_registers=True, producer_registers=40),
        "dkv": HopperSettings(2, 2, 3, early_dv=True, producer_registers=40),
    },
}

# Half tiles cost 1.05 to 1.1. The margin keeps near ties from building a second kernel as the length changes.
_PORTABLE_ON_SM_90: dict[int, dict[Kernel, tuple[Settings, ...]]] = {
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

_PORTABLE_ELSEWHERE: dict[int, dict[Kernel, tuple[Settings, ...]]] = {
    64: {"forward": (Settings(64, 64, 4, 2),), "dq": (Settings(64, 64, 4, 2),), "dkv": (Settings(64, 32, 4, 2),)},
    128: {"forward": (Settings(64, 64, 4, 2),), "dq": (Settings(64, 32, 4, 2),), "dkv": (Settings(64, 32, 4, 2),)},
    256: {"forward": (Settings(32, 32, 4, 2),), "dq": (Settings(32, 16, 4, 2),), "dkv": (Settings(32, 16, 4, 2),)},
}
