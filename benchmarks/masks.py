"""Each case as a FlexAttention user would write it. These predicates also feed the reference."""

from __future__ import annotations

import torch
from torch import Tensor

import layoutc as lc
from benchmarks import cases
from benchmarks.cases import Case
from layoutc.bench.masks import Index, MaskMod


def mask_mod(case: Case, device: torch.device) -> MaskMod:
    # Flex passes i as a column and j as a row, so dividing each alone is much cheaper than dividing i - j.
    match case.pattern_name.removesuffix("_array"):
        case "causal":
            return lambda b, h, i, j: j <= i
        case "window":
            return lambda b, h, i, j: (j <= i) & (i - j < 1024)
        case "band":
            return lambda b, h, i, j: (i - j).abs() <= 256
        case "documents":
            lengths = torch.tensor(cases.document_bounds(case.tokens)).diff()
            document = torch.repeat_interleave(lengths).to(device, torch.int32)
            return lambda b, h, i, j: (j <= i) & (document[i] == document[j])
        case "random128":
            return _drawn_blocks(case, 128, device)
        case "phi3":
            return lambda b, h, i, j: (j <= i) & ((i // 64 - j // 64 < 16) | ((j // 64 + h + 1) % 8 == 0))
        case "longformer":
            return lambda b, h, i, j: ((i - j).abs() <= 256) | (i < 16) | (j < 16)
        case "bigbird":
            return _drawn_blocks(case, 64, device)
        case "fixed":
            return lambda b, h, i, j: (j <= i) & ((i // 128 == j // 128) | (j // 16 % 8 == 7 - h % 4))
        case "ds_fixed":
            return lambda b, h, i, j: (i // 64 == j // 64) | (j // 16 % 4 == 3 - h % 4)
        case "strided":
            return lambda b, h, i, j: (j <= i) & ((i - j < 128) | (i % 128 == j % 128))
        case "dilated":
            return lambda b, h, i, j: ((i - j).abs() <= 1024) & (i % 4 == j % 4)
        case "natten":
            height, width = cases.image_grid(case.tokens)
            return lambda b, h, i, j: _near(i // width, j // width, height, 6) & _near(i % width, j % width, width, 6)
        case "longnet":
            return _longnet
        case "video":
            frames, height, width = cases.video_grid(case.tokens)
            area = height * width
            return lambda b, h, i, j: (
                _near(i // area, j // area, frames, 2)
                & _near(i // width % height, j // width % height, height, 3)
                & _near(i % width, j % width, width, 3)
            )
        case "ragged_stride":
            return lambda b, h, i, j: ((i - j).abs() <= 48) | (i % 96 == j % 96) | (i < 3) | (j < 3)
        case "shuffled_clusters":
            cluster = torch.from_numpy(cases.cluster_of_token(case.tokens)).to(device, torch.int32)
            return lambda b, h, i, j: cluster[i] == cluster[j]
    raise ValueError(f"there is no predicate for the case {case.name!r}")


def _drawn_blocks(case: Case, block: int, device: torch.device) -> MaskMod:
    """The draw has no closed form, so it is looked up."""
    layout = lc.compile(case.pattern(), case.tokens, heads=case.heads)
    blocks = torch.tensor(layout.block_mask(block), device=device)
    return lambda b, h, i, j: blocks[h, i // block, j // block]


def _near(query: Tensor, key: Tensor, length: int, radius: int) -> Tensor:
    return (query.clamp(radius, length - 1 - radius) - key).abs() <= radius


def _longnet(b: Index, h: Index, i: Tensor, j: Tensor) -> Tensor:
    middle = (i // 2048 == j // 2048) & (i % 4 == j % 4)
    far = (i // 8192 == j // 8192) & (i % 16 == j % 16)
    return (j <= i) & ((i // 512 == j // 512) | middle | far)
