"""The launch settings that `benchmarks.tune` tries: a few tile shapes, and one change at a time to the likeliest."""

from dataclasses import replace

from layoutc.backends.settings import Kernel, Settings, recorded_settings, slice_dim_for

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
