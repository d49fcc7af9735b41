"""The benchmark's cases: a shape and a pattern for each. Nothing here imports torch."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

import layoutc as lc

SUITE_FOLDER = Path(__file__).parent / "suite"
MIN_TOKENS = 256
VIDEO_GRID = (12, 36, 40)
VIDEO_SIZE = (5, 7, 7)


@dataclass(frozen=True)
class Case:
    name: str
    batch: int = 4
    heads: int = 16
    tokens: int = 16384
    head_dim: int = 64
    causal: bool = False
    distinct_heads: int = 1
    """Head h has the pattern of head h mod this."""
    baseline: Case | None = None
    """Another of our own runs to compare with, in place of FlexAttention and SDPA."""
    note: str = ""
    origin: str = ""
    """The case whose pattern this one takes, if it has none of its own."""
    dtype: str | None = None
    """In place of the run's."""
    kv_heads: int | None = None
    tokens_first: bool = False
    """The tensors are views of [batch, tokens, heads, dim]."""
    value_dim: int | None = None
    """The head size of v and the output, in place of `head_dim`."""
    softcap: float | None = None
    with_flex: bool = True

    @property
    def pattern_name(self) -> str:
        return self.origin or self.name

    @property
    def condition(self) -> str:
        """What sets it apart from the usual case, besides its shape."""
        grouped = self.kv_heads and f"{self.kv_heads} KV heads"
        views = self.tokens_first and "[batch, tokens, heads, dim] views"
        values = self.value_dim and f"values of size {self.value_dim}"
        capped = self.softcap and f"soft cap of {self.softcap:g}"
        return ", ".join(filter(None, (self.dtype, grouped, views, values, capped)))

    @property
    def shape(self) -> tuple[int, int, int, int]:
        return self.batch, self.heads, self.tokens, self.head_dim

    @property
    def head_dims(self) -> tuple[int, int]:
        """Of q and k, and of v and the output."""
        return self.head_dim, self.value_dim or self.head_dim

    def resized(self, tokens: int) -> Case:
        """The case at `tokens`, or at a nearby length that fills its grid."""
        if tokens < MIN_TOKENS:
            raise ValueError(f"the cases need at least {MIN_TOKENS} tokens, got {tokens}")
        baseline = self.baseline and self.baseline.resized(tokens)
        if self.pattern_name == "natten":
            tokens = math.prod(image_grid(tokens))
        elif self.pattern_name == "video":
            tokens = math.prod(video_grid(tokens))
        return replace(self, tokens=tokens, baseline=baseline)

    def pattern(self) -> lc.Pattern:
        """For `documents`, with the boundaries of `document_bounds` built in."""
        match self.pattern_name:
            case "documents":
                return lc.load(SUITE_FOLDER / "documents.yaml") & _same_document(self.tokens)
            case "natten":
                height, width = image_grid(self.tokens)
                return lc.load(SUITE_FOLDER / "natten.yaml", height=height, width=width)
            case "band":
                return lc.window(before=256, after=256)
            case "longnet":
                dilated = (lc.chunks(2048) & lc.stride(4)) | (lc.chunks(8192) & lc.stride(16))
                return (lc.chunks(512) | dilated) & lc.causal()
            case "video":
                return lc.neighborhood(video_grid(self.tokens), VIDEO_SIZE)
            case "ragged_stride":
                return lc.window(before=48, after=48) | lc.stride(96) | lc.global_(first=3)
            case "shuffled_clusters":
                cluster = cluster_of_token(self.tokens)
                return lc.matrix(cluster[:, None] == cluster)
            case "ds_fixed_array":
                return lc.block(16, lc.matrix(_ds_fixed_blocks(self.heads, math.ceil(self.tokens / 16))))
            case _:
                return lc.load(SUITE_FOLDER / f"{self.pattern_name}.yaml")


def image_grid(tokens: int) -> tuple[int, int]:
    height = 1 << (tokens.bit_length() - 1) // 2
    return height, tokens // height


def video_grid(tokens: int) -> tuple[int, int, int]:
    """`VIDEO_GRID` with a shorter or longer time axis. Where too few frames would remain, each is 7 x 8."""
    _, height, width = VIDEO_GRID
    if tokens < VIDEO_SIZE[0] * height * width:
        height, width = 7, 8
    return max(tokens // (height * width), VIDEO_SIZE[0]), height, width


def document_bounds(tokens: int) -> list[int]:
    """From 0 to `tokens`, for documents of 1024 tokens on average."""
    cuts = np.random.default_rng(0).choice(np.arange(1, tokens), max(tokens // 1024 - 1, 2), replace=False)
    return [0, *sorted(cuts.tolist()), tokens]


def cluster_of_token(tokens: int) -> np.ndarray:
    """Clusters of 150 to 450 tokens, scattered over the sequence."""
    generator = np.random.default_rng(0)
    sizes = generator.integers(150, 450, size=tokens // 150 + 1, endpoint=True)
    return generator.permutation(np.repeat(np.arange(len(sizes)), sizes)[:tokens])


def _same_document(tokens: int) -> lc.Pattern:
    return lc.any(
        (lc.rows(first=end) - lc.rows(first=start)) & (lc.columns(first=end) - lc.columns(first=start))
        for start, end in pairwise(document_bounds(tokens))
    )


def _ds_fixed_blocks(heads: int, blocks: int) -> np.ndarray:
    head, row, column = np.ogrid[:heads, :blocks, :blocks]
    return ((row // 4 == column // 4) | (column % 4 == 3 - head % 4)).astype(np.int64)


def _by_name(*cases: Case) -> dict[str, Case]:
    return {case.name: case for case in cases}


def _at_batch_one(name: str) -> Case:
    # With few heads there is little other work to hide a global row behind.
    few_heads = replace(SUITE[name], heads=4, distinct_heads=min(SUITE[name].distinct_heads, 4))
    return replace(few_heads, name=f"{name}_batch1", origin=name, batch=1, baseline=few_heads)


def _variant(name: str, suffix: str, **changes: Any) -> Case:
    """A case of the suite with `changes`, and the batch that keeps a call nearest to its size."""
    usual = SUITE[name]
    case = replace(usual, name=f"{name}_{suffix}", origin=name, **changes)
    return replace(case, batch=max(case.batch * math.prod(usual.shape) // math.prod(case.shape), 1))


def _for_flash(name: str, like: Case, **changes: Any) -> Case:
    """In FlashAttention's own memory layout."""
    return replace(like, name=name, origin=like.name, tokens_first=True, with_flex=False, note="", **changes)


SUITE = _by_name(
    Case("causal", batch=1, head_dim=128, causal=True),
    Case("window", batch=2, head_dim=128, causal=True),
    Case(
        "documents",
        batch=1,
        tokens=32768,
        head_dim=128,
        causal=True,
        note="our boundaries change with every call, and Flex's mask is built beforehand",
    ),
    Case("random128", batch=1, head_dim=128, distinct_heads=16),
    Case("phi3", batch=1, head_dim=128, causal=True, distinct_heads=8),
    Case("longformer"),
    Case("bigbird", distinct_heads=16),
    Case("fixed", batch=2, causal=True, distinct_heads=4),
    Case("ds_fixed", batch=8, tokens=4096, distinct_heads=4),
    Case("strided", causal=True),
    Case("dilated"),
    Case("natten"),
)
EXTRA = _by_name(
    Case("longnet", causal=True),
    Case("video", tokens=math.prod(VIDEO_GRID)),
    Case("ragged_stride", tokens=15000),
    Case("shuffled_clusters", batch=8, tokens=8192),
)
BASELINED = _by_name(
    replace(SUITE["ds_fixed"], name="ds_fixed_array", baseline=SUITE["ds_fixed"]),
    _at_batch_one("longformer"),
    _at_batch_one("bigbird"),
)
VARIANTS = _by_name(
    *(_variant(name, "fp16", dtype="float16") for name in ("causal", "random128", "bigbird")),
    *(_variant(name, "gqa", heads=32, kv_heads=8) for name in ("causal", "phi3", "longformer")),
    *(_variant(name, "views", tokens_first=True) for name in ("window", "documents", "strided")),
    _variant("causal", "2k", tokens=2048),
    *(_variant(name, f"{n}k", tokens=n * 1024) for name in ("window", "bigbird") for n in (2, 8, 64)),
)
FLASH = _by_name(
    *(_for_flash(f"flash_{name}", SUITE[name]) for name in ("causal", "window", "documents", "random128")),
    _for_flash("flash_causal64", SUITE["causal"], heads=32, head_dim=64),
    _for_flash("flash_band64", Case("band")),
    _for_flash("flash_causal256", SUITE["causal"], heads=8, head_dim=256),
    _for_flash("flash_softcap", SUITE["window"], softcap=30.0),
)
LATENT = _by_name(_for_flash("flash_latent", SUITE["causal"], head_dim=192, value_dim=128))
CASES = SUITE | EXTRA | BASELINED | VARIANTS | FLASH | LATENT
GROUPS = {"suite": SUITE, "extra": EXTRA, "baselined": BASELINED, "variants": VARIANTS, "flash": FLASH | LATENT}
