"""The launch settings that `benchmarks.tune` tries."""

from dataclasses import replace

from layoutc.backends.settings import Kernel, Settings


def settings_to_try(kernel: Kernel, head_dim: int, itemsize: int) -> list[Settings]:
    def S(h, w, warps, stages, **k):
        return Settings(h, w, warps, stages, **({"descriptors": True, "formula_atoms": 0} | k))

    R = {"own_in_registers": True}
    if head_dim == 256:
        return [S(64, 32, 4, 2), S(64, 64, 4, 2), S(64, 64, 8, 2), S(64, 32, 8, 3), S(128, 32, 8, 3), S(128, 64, 8, 2)]
    if head_dim == 128:
        b = S(64, 64, 4, 3 if kernel == "forward" else 2)
        g = [S(64, 64, 4, 2), S(64, 64, 4, 3), replace(b, inline=False), replace(b, formula_atoms=2), S(128, 64, 8, 3), S(64, 32, 4, 3)]
        if kernel == "forward":
            g += [S(128, 64, 4, 2), S(128, 64, 4, 3), S(64, 64, 4, 3, **R), S(64, 64, 4, 2, **R, registers=168), S(128, 64, 8, 2, registers=128), S(128, 64, 8, 3, **R)]
        elif kernel == "dq":
            g += [S(64, 64, 4, 3, **R), S(64, 64, 4, 2, **R), S(128, 64, 8, 3, **R), S(128, 64, 8, 4), S(128, 64, 8, 5, **R)]
        else:
            g += [replace(b, statistics_descriptor=False), S(64, 32, 4, 4), S(128, 64, 8, 4), S(64, 64, 4, 3, statistics_descriptor=False)]
        return g
    if kernel == "dkv":
        b = S(64, 32, 4, 5)
        g = [b, S(64, 32, 4, 3), S(64, 32, 4, 3, registers=128), S(64, 32, 4, 5, **R, registers=168), replace(b, statistics_descriptor=False)]
        g += [S(64, 64, 4, 3), S(64, 64, 4, 3, registers=168), S(64, 64, 4, 2, registers=168), S(64, 64, 4, 3, **R), S(64, 64, 4, 5, **R)]
        g += [S(64, 64, 4, 3, registers=168, statistics_descriptor=False), S(64, 64, 4, 3, registers=168, one_loop_from=0), S(64, 32, 4, 3, registers=128, one_loop_from=0)]
    else:
        b = S(64, 64, 4, 3, registers=128)
        g = [b, S(64, 64, 4, 3), S(64, 64, 4, 2, registers=128), replace(b, **R), S(64, 64, 4, 3, **R, registers=168), S(64, 64, 4, 4, **R, registers=168)]
        g += [S(64, 64, 4, 2, **R, registers=128), S(64, 32, 4, 3, registers=96), S(64, 32, 4, 5, one_loop_from=0), S(64, 32, 4, 5, **R, one_loop_from=0, registers=128)]
        g += [S(64, 32, 4, 3, one_loop_from=0, registers=96), S(128, 64, 4, 3), S(64, 64, 4, 2, registers=96)]
    return g + [replace(b, inline=False), replace(b, formula_atoms=3), replace(b, one_loop_from=0), replace(b, descriptors=False)]
