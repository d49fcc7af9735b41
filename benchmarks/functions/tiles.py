"""Sliding tile attention on a video in raster order with its text, against tokens that are stored tile by tile."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

import layoutc as lc
from benchmarks.findings import default_dtype
from benchmarks.functions.duel import Side, flex_sides
from layoutc.bench.contender import Contender
from layoutc.bench.masks import Index, MaskMod
from layoutc.bench.reference import Inputs, Reference


@dataclass(frozen=True)
class Video:
    grid: tuple[int, int, int]
    tile: tuple[int, int, int]
    size: tuple[int, int, int]
    """Of a window, in tiles."""
    text: int
    heads: int
    head_dim: int

    @property
    def tiles(self) -> list[int]:
        return [length // side for length, side in zip(self.grid, self.tile, strict=True)]

    def allowed(self, is_tiled: bool) -> MaskMod:
        """Any text follows the video."""
        tokens = math.prod(self.grid)

        def tile_of(token: Tensor, axis: int) -> Tensor:
            if is_tiled:
                return token // (math.prod(self.tile) * math.prod(self.tiles[axis + 1 :])) % self.tiles[axis]
            return token // math.prod(self.grid[axis + 1 :]) % self.grid[axis] // self.tile[axis]

        def allowed(b: Index, h: Index, i: Tensor, j: Tensor) -> Tensor:
            near = (i < tokens) & (j < tokens)
            for axis, (count, size) in enumerate(zip(self.tiles, self.size, strict=True)):
                centre = tile_of(i, axis).clamp(size // 2, count - 1 - size // 2)
                near = near & ((centre - tile_of(j, axis)).abs() <= size // 2)
            return near | (i >= tokens) | (j >= tokens)

        return allowed


FULL = Video((30, 48, 80), (6, 8, 8), (3, 3, 3), text=256, heads=24, head_dim=128)
TOY = Video((4, 8, 16), (1, 2, 4), (3, 3, 3), text=16, heads=2, head_dim=16)


def sliding_tiles(video: Video, peers_text: int, device: torch.device) -> list[Side]:
    tokens = math.prod(video.grid)
    raster, tiled = (
        Inputs.random((1, video.heads, tokens + text, video.head_dim), default_dtype(device), device)
        for text in (video.text, peers_text)
    )
    shape = {name: list(getattr(video, name)) for name in ("grid", "tile", "size")}
    in_raster_order = lc.load("sliding_tile", **shape, text_after=video.text)
    by_tile = lc.block(math.prod(video.tile), lc.neighborhood(video.tiles, video.size))
    if peers_text:
        by_tile = lc.within(by_tile, stop=tokens) | lc.global_(last=peers_text)
    judge, tiled_judge = Reference(raster, video.allowed(False)).check, Reference(tiled, video.allowed(True)).check
    return [
        Side(
            "raster order and text", partial(Contender, partial(lc.attention, pattern=in_raster_order), raster), judge
        ),
        Side("tile by tile", partial(Contender, partial(lc.attention, pattern=by_tile), tiled), tiled_judge),
        *flex_sides(video.allowed(True), tiled.q, partial(Contender, inputs=tiled), tiled_judge),
    ]
