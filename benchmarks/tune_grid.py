"""What `benchmarks.tune` tries: a few tile shapes and CTAs, and one change at a time to the likeliest."""

from dataclasses import replace
from functools import partial

from layoutc.schedule.settings import (
    STATISTICS,
    HopperSettings,
    Kernel,
    Settings,
    hopper_results,
    hopper_width,
    recorded_hopper_settings,
    recorded_settings,
    slice_dim_for,
)

# (height, width, warps, buffers, registers), by the slice of the head size.
_SHAPES: dict[int, list[tuple[int, int, int, int, int | None]]] = {
    64: [
        (64, 64, 4, 2, None),
        (64, 64, 4, 2, 128),
        (64, 64, 4, 2, 168),
        (64, 64, 4, 3, 168),
        (64, 32, 4, 2, 128),
        (64, 32, 4, 3, None),
    ],
    128: [(64, 64, 4, 2, None), (64, 32, 4, 3, None), (128, 64, 4, 2, None), (128, 64, 8, 3, None)],
    256: [(64, 32, 4, 2, None), (64, 64, 8, 2, None), (128, 64, 8, 2, None)],
}
_FLOAT32_SHAPES = [(32, 16, 4, 2, None), (32, 32, 4, 2, None), (32, 16, 8, 2, None), (64, 16, 8, 2, None)]

_WITH_DQ = partial(HopperSettings, producer_registers=24, adds_dq=True, fewest_steps=0)
# Besides the recorded ones. At 64 only dK/dV can keep its own tiles in registers.
_CTAS: dict[int, dict[Kernel, list[HopperSettings]]] = {
    64: {
        "forward": [HopperSettings(2, 2, 5, programs=2), HopperSettings(3, 2, 8), HopperSettings(4, 2, 8)],
        "dq": [HopperSettings(consumers, 2, 5) for consumers in (2, 3)],
        "dkv": [
            *(HopperSettings(consumers, 2, 7, early_dv=early) for consumers in (2, 3) for early in (False, True)),
            *(_WITH_DQ(2, 2, 5, held, d_scores_slots=slots) for held in (False, True) for slots in (2, 3)),
        ],
    },
    128: {
        "forward": [
            HopperSettings(3, 1, 5, own_in_registers=True),
            HopperSettings(3, 2, 4),
            *(HopperSettings(2, 2 - held, 5, own_in_registers=held, producer_registers=40) for held in (False, True)),
        ],
        "dq": [HopperSettings(2, 1, 4, own_in_registers=held, producer_registers=40) for held in (False, True)],
        "dkv": [
            *(HopperSettings(2, 2, 3, early_dv=early, producer_registers=40) for early in (False, True)),
            _WITH_DQ(2, 1, 2, in_turn=True),
        ],
    },
}


def ctas_to_try(kernel: Kernel, head_dim: int) -> list[HopperSettings]:
    """The recorded one first. Each is as a plain call launches it, with no more slots than fit."""
    slice_dim, vectors = hopper_width(head_dim, head_dim), STATISTICS if kernel == "dkv" else 0
    current = recorded_hopper_settings(kernel, slice_dim)
    found = [current, *_CTAS.get(slice_dim, {}).get(kernel, ()), replace(current, descriptors=False)]
    return list(
        dict.fromkeys(cta.fitted(hopper_results(kernel, slice_dim, cta)[-1], slice_dim, vectors) for cta in found)
    )


def settings_to_try(kernel: Kernel, head_dim: int, itemsize: int) -> list[Settings]:
    slice_dim = slice_dim_for(head_dim, itemsize)
    current = recorded_settings(kernel, 90, slice_dim, itemsize)[0]
    found = [current]
    for height, width, warps, buffers, registers in _FLOAT32_SHAPES if itemsize == 4 else _SHAPES[max(slice_dim, 64)]:
        # dK/dV holds two accumulators, which a tall tile on four warps spills.
        if kernel == "dkv" and height > 16 * warps:
            continue
        found.append(replace(current, height=height, width=width, warps=warps, buffers=buffers, registers=registers))
    found += [
        replace(current, inline_runs=False),
        replace(current, formula_comparisons=0),
        replace(current, formula_comparisons=4),
        replace(current, one_loop_from=0.0),
        replace(current, one_loop_from=1.0),
        replace(current, descriptors=False),
    ]
    return list(dict.fromkeys(found))
