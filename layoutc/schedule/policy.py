"""Which kernel family `backend="auto"` takes, and which tile shape a launch takes. The estimator asks here too."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from layoutc.layout.passes import Pass
from layoutc.schedule.settings import WIDEST_FOR_BOTH, HopperSettings, Kernel, Settings, hopper_width

# Up to this length launching takes longer than computing, so a kernel of its own is not worth compiling.
LONGEST_UNSPECIALISED = 1024
# The decoding kernel reads the keys once for each query. With more queries, sharing them in tiles is quicker.
MOST_DECODING_QUERIES = 8
# The Hopper kernels take head sizes that are multiples of the second, up to the first.
LARGEST_HOPPER_HEAD, HOPPER_VECTOR = 256, 8
HOPPER_SCORING = ("bias", "dropout_p", "softcap", "score_mod", "alibi_slopes")
# Wider heads leave shared memory no room for the tiles of a bias matrix.
WIDEST_BESIDE_MATRIX = 192
# A score function's numbers, sizes and strides. So many cost the rings one slot at most.
MOST_HOPPER_OPERANDS = 512
# Their lists of the tiles outside runs take several times as long to make as the portable ones. This many take seconds.
MOST_LISTED_TILES = 1 << 22


def hopper_takes_head(head_dim: int) -> bool:
    return head_dim <= LARGEST_HOPPER_HEAD and not head_dim % HOPPER_VECTOR


def hopper_is_quicker(kernel: Kernel, head_dim: int, loads_more: bool = False) -> bool:
    """Than the portable kernel, at the wider head size. A step loads more with padding, inputs or a bias matrix."""
    if head_dim <= 32:
        return False  # Half of each product would be zeros.
    return head_dim > 64 or kernel != "dq" or loads_more


def prefers_hopper(dims: tuple[int, int], itemsize: int, tokens: int) -> bool:
    """For forward and dK/dV, on the longer side's `tokens`. dQ follows them where `hopper_is_quicker`."""
    is_served = itemsize == 2 and all(map(hopper_takes_head, dims))
    is_quicker = hopper_is_quicker("forward", max(dims)) and tokens > LONGEST_UNSPECIALISED
    return is_served and is_quicker


def may_add_up_dq(dims: tuple[int, int]) -> bool:
    """The float32 totals of a padded head would take more memory than dense attention's."""
    return dims[0] == hopper_width(*dims) <= WIDEST_FOR_BOTH


def can_list_for_hopper(tiles_outside_runs: float) -> bool:
    """Otherwise a call that prefers the Hopper kernels takes the portable ones."""
    return tiles_outside_runs <= MOST_LISTED_TILES


def beside_options(choices: Sequence[Settings], options: int, matrices: int) -> Settings:
    """For a portable kernel with so many options, of which `matrices` load or sum a value for each pair."""
    # The later choices suit the bare kernel alone. A cap on registers has room for one light option.
    settings = choices[0] if options <= 1 and not matrices else replace(choices[0], registers=None)
    if matrices:
        # Their tiles go through shared memory too.
        settings = replace(settings, width=min(settings.width, 32), buffers=2 if matrices == 1 else 1)
    return settings


def beside_changed_weights(settings: HopperSettings) -> HopperSettings:
    """For dropout, a score function or a bias matrix, with which dK/dV cannot make its products in turn."""
    return replace(settings, in_turn=False, producer_registers=40) if settings.in_turn else settings


def beside_score_function(settings: HopperSettings, kernel: Kernel, is_light: bool, only_adds: bool) -> HopperSettings:
    """With more registers for each consumer where it would spill. A derivative keeps another tile in them."""
    if is_light and (kernel != "dkv" or only_adds):
        return settings
    roomy = replace(settings, consumers=2, programs=1, producer_registers=40)
    return roomy if roomy.consumer_registers > settings.consumer_registers else settings


def beside_matrix(settings: HopperSettings, width: int) -> HopperSettings:
    """With the registers for a tile of bias, and as much shared memory for the walked ring as can be had."""
    own_buffers = settings.own_buffers if width < WIDEST_FOR_BOTH else 1
    return replace(settings, consumers=2, programs=1, producer_registers=40, own_buffers=own_buffers)


def cheapest(
    choices: Sequence[Settings], passes: list[Pass], transposed: bool, tokens: int | None
) -> tuple[Settings, bool]:
    """The settings under which these passes take least time, and whether one loop should then mask every tile."""
    if tokens is not None and tokens <= LONGEST_UNSPECIALISED:
        return choices[0], False

    def count_tiles(settings: Settings) -> tuple[int, int]:
        tables = [part.tiles(settings.height, settings.width, transposed) for part in passes]
        return sum(int(table.full_per_row().sum()) for table in tables), sum(len(table.partials) for table in tables)

    best = min(choices, key=lambda choice: sum(count_tiles(choice)) * choice.height * choice.width * choice.cost)
    full, partial = count_tiles(best)
    return best, partial / max(full + partial, 1) >= best.one_loop_from
