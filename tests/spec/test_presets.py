"""Each preset against its predicate, written out in NumPy."""

from importlib import resources

import numpy as np
import pytest
import yaml

import layoutc as lc
from layoutc import spec
from layoutc.language.draws import draw_keys
from processes import ROOT

HEADS = 5


def bigbird(h, i, j, block, random, seed):
    row, column = i // block, j // block
    blocks = int(column.max()) + 1
    drawn = np.stack(
        [draw_keys(seed, head, np.arange(blocks), np.full(blocks, blocks), random).toarray() for head in range(HEADS)]
    )
    ends = [0, blocks - 1]
    return np.isin(row, ends) | np.isin(column, ends) | (abs(row - column) <= 1) | drawn[h, row, column]


def natten(h, i, j, grid, size):
    allowed = True
    for a, b, length, side in zip(np.unravel_index(i, grid), np.unravel_index(j, grid), grid, size, strict=True):
        allowed = allowed & (abs(np.clip(a, side // 2, length - 1 - side // 2) - b) <= side // 2)
    return allowed


def fixed_per_head(h, i, j, stride, summary):
    return (j <= i) & ((i // stride == j // stride) | (j % stride // summary == (-1 - h) % (stride // summary)))


def beside_text(on_video):
    """Of a predicate whose positions count from the video's start."""

    def predicate(h, i, j, text_before, text_after, **params):
        tokens = i.size - text_before - text_after
        row, column = (np.clip(position - text_before, 0, tokens - 1) for position in (i, j))
        return on_video(row, column, **params) | (row + text_before != i) | (column + text_before != j)

    return predicate


@beside_text
def sliding_tile(i, j, grid, tile, size):
    tiles = np.array(grid) // tile
    i, j = (
        np.ravel_multi_index(tuple(map(np.floor_divide, np.unravel_index(each, grid), tile)), tiles) for each in (i, j)
    )
    return natten(0, i, j, tiles, size)


@beside_text
def radial(i, j, frame):
    doublings = np.log2(np.maximum(abs(i // frame - j // frame), 1)).astype(int)
    return (j < frame) | (abs(i % frame - j % frame) + 1 <= frame / 2**doublings)


# A preset's length, parameters and predicate. The lengths leave a ragged last block or chunk.
CASES = {
    "local": (150, {"keys": 33}, lambda h, i, j, keys: (i - j >= 0) & (i - j < keys)),
    "strided": (150, {"stride": 12}, lambda h, i, j, stride: (j <= i) & ((i - j < stride) | ((i - j) % stride == 0))),
    "fixed": (
        150,
        {"stride": 16, "summary": 3},
        lambda h, i, j, stride, summary: (j <= i) & ((i // stride == j // stride) | (j % stride >= stride - summary)),
    ),
    "fixed_per_head": (150, {"stride": 16, "summary": 4}, fixed_per_head),
    "bigbird": (150, {"block": 8, "random": 2, "seed": 7}, bigbird),
    "longformer": (
        150,
        {"radius": 9, "globals": 3},
        lambda h, i, j, radius, globals: (abs(i - j) <= radius) | (i < globals) | (j < globals),
    ),
    "streaming": (
        150,
        {"keys": 20, "sinks": 3},
        lambda h, i, j, keys, sinks: (j <= i) & ((i - j < keys) | (j < sinks)),
    ),
    "dilated": (
        150,
        {"radius": 5, "dilation": 3},
        lambda h, i, j, radius, dilation: ((i - j) % dilation == 0) & (abs(i - j) <= radius * dilation),
    ),
    "chunked": (150, {"size": 40}, lambda h, i, j, size: (j <= i) & (i // size == j // size)),
    "prefix_lm": (150, {"prefix": 37}, lambda h, i, j, prefix: (j <= i) | (j < prefix)),
    "natten": (5 * 6 * 7, {"grid": (5, 6, 7), "size": (3, 1, 5)}, natten),
    "sliding_tile": (
        8 * 4 * 9 + 5,
        {"grid": (8, 4, 9), "tile": (2, 2, 3), "size": (3, 1, 1), "text_before": 0, "text_after": 5},
        sliding_tile,
    ),
    "spatial": (
        150,
        {"radius": 11, "sinks": 9, "text_before": 6, "text_after": 0},
        beside_text(lambda i, j, radius, sinks: (abs(i - j) <= radius) | (j < sinks)),
    ),
    "temporal": (
        150,
        {"frame": 20, "radius": 2, "text_before": 6, "text_after": 4},
        beside_text(lambda i, j, frame, radius: abs(i % frame - j % frame) <= radius),
    ),
    "radial": (20 * 18 + 3, {"frame": 18, "text_before": 0, "text_after": 3}, radial),
    "axial": (
        7 * 12,
        {"width": 12},
        lambda h, i, j, width: np.where(h % 2 == 0, i // width == j // width, i % width == j % width),
    ),
}


def assert_means(pattern, length, predicate, layer=None):
    expected = np.broadcast_to(predicate(*np.ogrid[:HEADS, :length, :length]), (HEADS, length, length))
    assert np.array_equal(lc.compile(pattern, length, heads=HEADS, layer=layer).token_mask(), expected)


@pytest.mark.parametrize("name", CASES)
def test_preset_means_its_predicate(name):
    length, params, predicate = CASES[name]
    assert_means(spec.load(name, **params), length, lambda h, i, j: predicate(h, i, j, **params))


@pytest.mark.parametrize("layer", range(3))
def test_phi3_small(layer):
    def predicate(h, i, j):
        return (j <= i) & ((layer % 2 == 1) | (i // 64 - j // 64 < 16) | ((j // 64 + h + 1) % 8 == 0))

    assert_means(spec.load("phi3_small"), 25 * 64 + 5, predicate, layer)


@pytest.mark.parametrize("layer", range(7))
def test_gemma3(layer):
    assert_means(spec.load("gemma3", keys=10), 50, lambda h, i, j: (j <= i) & ((layer == 5) | (i - j < 10)), layer)


@pytest.mark.parametrize("layer", range(2))
def test_swin_is_windows_on_a_rolled_image_that_do_not_wrap(layer):
    def predicate(h, i, j):
        sides = zip(np.divmod(i, 15), np.divmod(j, 15), (10, 15), strict=True)
        rolled = [
            ((a - 2 * layer) % length // 5 == (b - 2 * layer) % length // 5) & (abs(a - b) < 5)
            for a, b, length in sides
        ]
        return rolled[0] & rolled[1]

    assert_means(spec.load("swin", width=15, window=5, shift=2), 150, predicate, layer)


def test_every_preset_is_tested():
    assert set(spec.preset_names()) == {*CASES, "phi3_small", "gemma3", "swin"}


@pytest.mark.parametrize("name", spec.preset_names())
def test_preset_is_documented_and_uses_its_parameters(name):
    text = (resources.files("layoutc.patterns") / f"{name}.yaml").read_text()
    defaults = yaml.safe_load(text)["params"]
    assert spec.load(name, **defaults) == spec.load(name)
    assert "# Source:" in text and "# Differences:" in text
    listed = ", ".join(f"{key}={value}" for key, value in defaults.items())
    assert f"| `{name}` | {listed} |" in (ROOT / "docs" / "language.md").read_text(encoding="utf-8")
