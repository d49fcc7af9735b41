"""FlexAttention at its default and at two 64-token settings. "Flex best" is, per direction, the fastest of them."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from layoutc.bench.contender import Attend


@dataclass(frozen=True)
class Setting:
    block: int
    kernel_options: Any = None


_TILES_OF_64 = {
    "fwd_BLOCK_M": 64,
    "fwd_BLOCK_N": 64,
    "fwd_num_warps": 4,
    "fwd_num_stages": 3,
    "bwd_BLOCK_M1": 64,
    "bwd_BLOCK_N1": 64,
    "bwd_BLOCK_M2": 64,
    "bwd_BLOCK_N2": 64,
    "bwd_num_warps": 4,
    "bwd_num_stages": 2,
}
DEFAULT = "flex default"
SETTINGS = {
    DEFAULT: Setting(128),
    "flex 64": Setting(64, _TILES_OF_64),
    "flex 64 tma": Setting(
        64, _TILES_OF_64 | {"fwd_USE_TMA": True, "bwd_BLOCK_M1": 32, "bwd_BLOCK_N2": 32, "bwd_num_stages": 3}
    ),
}


def compiled(setting: Setting, mask: BlockMask, score_mod: Callable[..., torch.Tensor] | None = None) -> Attend:
    """Kernels are compiled at the first forward and the first backward call."""
    # Eager Flex is many times slower, and must never be timed by accident.
    warnings.filterwarnings("error", message="flex_attention called without torch.compile")
    # Only under max-autotune does Inductor consider a backward kernel whose tiles fit a 64-token block.
    mode = "max-autotune-no-cudagraphs" if setting.kernel_options else None
    attend = torch.compile(flex_attention, dynamic=False, fullgraph=True, mode=mode)
    return lambda q, k, v: attend(
        q, k, v, score_mod, block_mask=mask, enable_gqa=q.shape[1] != k.shape[1], kernel_options=setting.kernel_options
    )


@contextmanager
def without_duplicate_candidates(block: int) -> Iterator[None]:
    """Shortens max-autotune for a setting whose `kernel_options` fix every launch parameter.

    Inductor overwrites each of its candidates with those options, then compiles and times all the copies. Keeping
    one candidate gives the same kernel, and the kernels around it are tuned as before.
    """
    from torch._inductor.choices import InductorChoices

    all_forward = InductorChoices.get_flex_attention_fwd_configs
    all_backward = InductorChoices.get_flex_attention_bwd_configs

    def forward(*args: Any, **kwargs: Any) -> list[Any]:
        return all_forward(*args, **kwargs)[:1]

    def backward(*args: Any, **kwargs: Any) -> list[Any]:
        # Inductor drops a backward candidate that does not divide the block before it applies the options.
        return [
            config
            for config in all_backward(*args, **kwargs)
            if not any(block % tile for tile in (config.block_m1, config.block_n1, config.block_m2, config.block_n2))
        ][:1]

    # The class is patched because a choices handler is local to a thread, and backward compiles on autograd's own.
    with mock.patch.multiple(
        InductorChoices, get_flex_attention_fwd_configs=forward, get_flex_attention_bwd_configs=backward
    ):
        yield
