"""Launch settings for the fused kernels. Nothing autotunes: `python -m benchmarks.tune` measures, and this records.

docs/performance.md says where the present values come from.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import ClassVar, Literal, NamedTuple

from layoutc.compiler.table import TILE

Kernel = Literal["forward", "dq", "dkv"]
# Where a Hopper consumer has no room for both, dK and dV take a launch each.
# The backward pass in five products is "dqkv".
HopperKernel = Literal["forward", "dq", "dkv", "dqkv"]
Result = Literal["forward", "dq", "dkv", "dk", "dv"]

MOST_HEADS_PER_BUNDLE = 16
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
# Up to this head size a Hopper consumer holds dK, dV and two tiles of products.
WIDEST_FOR_BOTH = 128
# The warps that add dQ to its totals.
WRITERS = 2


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
    # dK/dV holds one tile of products at a time. That rules out dropout and score functions.
    in_turn: bool = False
    # How many CTAs share a multiprocessor.
    programs: int = 1
    descriptors: bool = True
    producer_registers: int = 32
    # Otherwise only long lists do.
    always_has_runs: bool = False
    # A step's two tiles take a walked slot each.
    is_apart: bool = False
    # dK/dV also makes dQ. That needs rows of so many tiles on average. With 0, a call takes it whatever its speed.
    adds_dq: bool = False
    fewest_steps: float = math.inf
    d_scores_slots: int = 2

    height: ClassVar[int] = TILE
    width: ClassVar[int] = TILE
    dq_registers: ClassVar[int] = 72

    @property
    def own_slots(self) -> int:
        return self.own_buffers * self.consumers

    @property
    def warpgroups(self) -> int:
        return self.consumers + 1 + self.adds_dq

    @property
    def producer_warps(self) -> int:
        """The writers are the rest of its warpgroup."""
        return 4 - self.adds_dq * WRITERS

    @property
    def starting_registers(self) -> int:
        """Each thread's, before the producer hands some of its own to the consumers."""
        return _REGISTERS_PER_LANE // self.programs // self.warpgroups // 8 * 8

    @property
    def consumer_registers(self) -> int:
        others = self.producer_registers + self.adds_dq * self.dq_registers
        return (self.starting_registers * self.warpgroups - others) // self.consumers // 8 * 8

    def fitted(
        self, result: Result, width: int, vectors: int, operands: int = 0, matrix_itemsize: int = 0
    ) -> HopperSettings:
        """With no more walked slots than fit, given how many vectors come with each.

        The `operands` of a score function reach the consumers through shared memory too, as do a bias matrix's tiles.
        """
        key, value, vector = TILE * width * 2, TILE * hopper_slice_dim(width) * 2, TILE * 4
        # dQ has the output's tile too, unless heads are wide.
        of_dq = (1 + (width <= WIDEST_FOR_BOTH)) * value + vector
        own_slot = key + {"forward": 0, "dv": 0, "dk": value, "dkv": value, "dq": of_dq}[result]
        room = (SHARED_MEMORY[90] + _RESERVED) // self.programs - _RESERVED - _BOOKKEEPING - self.own_slots * own_slot
        room -= self.adds_dq * (self.d_scores_slots * self.consumers * TILE * TILE * 2 + WRITERS * TILE * width * 4)
        room -= operands * _OPERAND_BYTES
        walked_slot = key + (not self.is_apart) * value + vectors * vector
        walked_slot += self.consumers * TILE * TILE * matrix_itemsize
        return replace(self, walked_slots=min(self.walked_slots, room // walked_slot))


def slice_dim_for(head_dim: int, itemsize: int) -> int:
    """A power of two that tensor cores take, and small enough for a tile's operands to fit every card."""
    return min(max(1 << (head_dim - 1).bit_length(), 16), 256 if itemsize == 2 else 128)


class Slicing(NamedTuple):
    """How much of k's and of v's vectors a tile holds, and how many programs share an item's results."""

    slice_dim: int
    value_slice_dim: int
    slices: int = 1

    @property
    def widest(self) -> int:
        return max(self.slice_dim, self.value_slice_dim)


def slicing_for(kernel: Kernel, head_dim: int, value_dim: int, itemsize: int) -> Slicing:
    """For a portable kernel."""
    result_dim = {"forward": value_dim, "dq": head_dim, "dkv": max(head_dim, value_dim)}[kernel]
    if result_dim > (widest := slice_dim_for(result_dim, itemsize)):
        return Slicing(widest, widest, -(-result_dim // widest))
    return Slicing(slice_dim_for(head_dim, itemsize), slice_dim_for(value_dim, itemsize))


def hopper_width(head_dim: int, value_dim: int) -> int:
    """What the Hopper kernels pad q and k to. 192 is a tile of 128, as for v, and a rest of 64."""
    width = max(slice_dim_for(max(head_dim, value_dim), 2), 64)
    return 192 if value_dim <= 128 < head_dim <= 192 else width


def hopper_slice_dim(width: int) -> int:
    """The width of a tile."""
    return 1 << (width.bit_length() - 1)


def hopper_slicing(width: int) -> Slicing:
    """For the portable kernel that combines splits."""
    return Slicing(slice_dim_for(width, 2), hopper_slice_dim(width))


def hopper_results(kernel: Kernel, width: int, settings: HopperSettings) -> tuple[Result, ...]:
    """One for each launch of a plan."""
    return ("dk", "dv") if kernel == "dkv" and width > WIDEST_FOR_BOTH and not settings.in_turn else (kernel,)


def decoding_settings(capability: int, head_dim: int, itemsize: int) -> Settings:
    """A tile's rows are heads. A second buffer hides the loads, where there is room: Triton may make it three."""
    slice_dim = slice_dim_for(head_dim, itemsize)
    has_room = capability == 90 and itemsize == 2 and head_dim <= slice_dim
    return Settings(MOST_HEADS_PER_BUNDLE, 64 if slice_dim * itemsize <= 256 else 32, 4, 1 + has_room)


def recorded_settings(kernel: Kernel, capability: int, slice_dim: int, itemsize: int) -> tuple[Settings, ...]:
    """The settings that are best on some layout. The launcher takes the one whose tiles cost least on its own."""
    if itemsize == 4:
        return (Settings(32, 32 if slice_dim <= 64 else 16, 4, 2),)
    table = _PORTABLE_ON_SM_90 if capability == 90 else _PORTABLE_ELSEWHERE
    return table[max(slice_dim, 64)][kernel]


def recorded_hopper_settings(kernel: HopperKernel, width: int) -> HopperSettings:
    return _HOPPER[width][kernel]


_HOPPER: dict[int, dict[HopperKernel, HopperSettings]] = {
    64: {
        "forward": HopperSettings(2, 2, 5, programs=2),
        "dq": HopperSettings(3, 2, 5),
        "dkv": HopperSettings(3, 2, 7),
        "dqkv": HopperSettings(2, 2, 5, own_in_registers=True, producer_registers=24, adds_dq=True, fewest_steps=14),
    },
    128: {
        "forward": HopperSettings(3, 1, 5, own_in_registers=True),
        "dq": HopperSettings(2, 1, 4, own_in_registers=True, producer_registers=40),
        "dkv": HopperSettings(2, 2, 3, early_dv=True, producer_registers=40),
        "dqkv": HopperSettings(2, 1, 2, in_turn=True, producer_registers=24, adds_dq=True, fewest_steps=14),
    },
    192: {
        "forward": HopperSettings(3, 1, 3, own_in_registers=True),
        "dq": HopperSettings(2, 1, 3, producer_registers=40),
        "dkv": HopperSettings(2, 1, 4, in_turn=True, producer_registers=24),
    },
    256: {
        "forward": HopperSettings(2, 1, 5, producer_registers=40, is_apart=True),
        "dq": HopperSettings(2, 1, 3, producer_registers=24, is_apart=True),
        "dkv": HopperSettings(2, 1, 5, producer_registers=24, is_apart=True),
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
