"""`MatMul` and its gradients against dense PyTorch."""

import numpy as np
import pytest
import torch

import layoutc as lc
from layoutc.layout.blocks import blocks_of
from layoutc.schedule.block_tiles import product_tiles
from layoutc.schedule.staged_settings import SAMPLED, SPARSE, ProductSettings
from staged_reference import awkward_layout, check_matmul, differentiate, matmul_operands, random_tensor
from targets import TORCH_CPU, TRITON_CUDA, TRITON_INTERPRETED, only_on

pytestmark = pytest.mark.usefixtures("poisoned_memory")
MODES = pytest.mark.parametrize("mode", ["sdd", "dsd", "dds"])


@MODES
@pytest.mark.parametrize("trans_a", [False, True])
@pytest.mark.parametrize("trans_b", [False, True])
def test_every_mode_and_transposition(target, mode, trans_a, trans_b):
    check_matmul(target, awkward_layout(), 16, mode, trans_a, trans_b, batch=1)


@pytest.mark.parametrize("block", [16, 32, 64, 128])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
def test_every_block_size_and_dtype(target, block, dtype):
    layout = np.array([[[1, 0, 1], [0, 0, 1]]])
    check_matmul(target, layout, block, "sdd", trans_b=True, size=32, batch=1 if block > 32 else 2, dtype=dtype)


@pytest.mark.parametrize("size", [1, 7, 80, 130])
def test_any_inner_size(target, size):
    check_matmul(target, np.array([[[1, 0], [1, 1]]]), 16, "sdd", size=size)


@pytest.mark.parametrize(("group", "every"), [(1, 9), (2, 4), (4, 2)])
def test_rows_that_share_columns_are_grouped_though_apart(target, group, every):
    layout = (np.arange(8)[:, None] % every == np.arange(4 * every) % every)[None]
    layout[0, 7, 7] = False
    assert product_tiles(blocks_of(layout, 16, False), False, 64).height == 16 * group
    check_matmul(target, layout, 16, "dsd", batch=1, dtype=torch.float16)


def test_a_long_float32_sum_loses_no_small_terms(target):
    """In a float32 total, each 1 would vanish beside 2^24."""
    a, b = torch.zeros(1, 5, 32, 32, device=target.device), torch.ones(1, 1, 160, 16, device=target.device)
    a[..., 0] = 1
    a[:, 0] *= 2**24
    assert (lc.MatMul(np.ones((1, 5)), 32, "dsd", backend=target.backend)(a, b) == 2**24 + 4).all()


@only_on(TRITON_INTERPRETED, TRITON_CUDA)
@pytest.mark.parametrize(
    "settings", [ProductSettings(16, thin_warps=1), ProductSettings(128, (1,), 16), ProductSettings(groups=(4,))]
)
def test_other_launch_settings(target, monkeypatch, settings):
    for recorded in (SAMPLED, SPARSE):
        monkeypatch.setitem(recorded, 16, settings)
    check_matmul(target, awkward_layout(), 16, "sdd", batch=1, dtype=torch.float16)


def test_a_row_far_longer_than_the_others(target):
    layout = np.eye(7, 41, dtype=bool)[None]
    layout[0, 5] = True
    check_matmul(target, layout, 16, "dsd", batch=1, dtype=torch.float16)


@MODES
def test_a_compiled_layout_with_ragged_lengths(target, mode):
    layout = lc.compile(lc.heads(lc.window(last=9), lc.columns(first=3)), 37, heads=2, kv_len=70)
    check_matmul(target, layout, 32, mode, batch=1)


@MODES
def test_any_strides(target, mode):
    layout = awkward_layout(2, 3)
    a, b = matmul_operands(target, layout, 16, mode)
    spaced = torch.stack([a, torch.full_like(a, torch.nan)], -1)[..., 0]
    one_for_all = b[:1].transpose(1, 3).contiguous().transpose(1, 3).expand_as(b)
    grad = a.new_ones(()).expand_as(lc.MatMul(layout, 16, mode, backend="torch")(a, b))
    check_matmul(target, layout, 16, mode, operands=[spaced, one_for_all], grad=grad)


@only_on(TRITON_INTERPRETED, TRITON_CUDA)
def test_offsets_past_32_bits(target):
    layout = np.ones((1, 1, 1))
    memory = torch.empty(0, dtype=torch.float16, device=target.device)
    memory.set_(torch.UntypedStorage(2 * (2**31 + 1024), device=target.device))
    a = memory.as_strided((3, 1, 16, 16), (2**30, 256, 16, 1))
    b = memory.as_strided((3, 1, 16, 3), (16, 48, 1, 2**30), 512)
    for seed, operand in enumerate((a, b)):
        operand.copy_(random_tensor(target, *operand.shape, seed=seed))
    check_matmul(target, layout, 16, "dsd", operands=[a, b])


@MODES
@pytest.mark.parametrize(("blocks", "batch", "size"), [(0, 1, 8), (1, 0, 8), (1, 1, 0)])
def test_nothing_to_sum_gives_zeros(target, mode, blocks, batch, size):
    layout = np.full((1, 2, 3), blocks)
    leaves = [x.requires_grad_() for x in matmul_operands(target, layout, 16, mode, batch=batch, size=size)]
    out = lc.MatMul(layout, 16, mode, backend=target.backend)(*leaves)
    assert all((x == 0).all() for x in (out, *torch.autograd.grad(out.sum(), leaves)))


def test_gradients_are_the_same_bits_on_every_run(target):
    side = 3 if target.is_interpreted else 40
    layout = np.ones((1, side, side))
    op, operands = lc.MatMul(layout, 16, "sdd", backend=target.backend), matmul_operands(target, layout, 16, "sdd")
    grad = random_tensor(target, 2, side * side, 16, 16)
    torch.use_deterministic_algorithms(False)
    assert all(map(torch.equal, differentiate(op, operands, grad), differentiate(op, operands, grad)))


@only_on(TORCH_CPU)
@MODES
def test_second_derivatives(target, mode):
    layout = awkward_layout(2, 3)
    leaves = [x.requires_grad_() for x in matmul_operands(target, layout, 16, mode, size=2, dtype=torch.float64)]
    assert torch.autograd.gradgradcheck(lc.MatMul(layout, 16, mode), leaves, fast_mode=True)


@pytest.mark.parametrize("transposed", [False, True])
def test_tiles_hold_every_cell_once_and_bands_every_row(transposed):
    generator = np.random.default_rng(0)
    for _ in range(100):
        layout = generator.random(generator.integers(1, [4, 20, 20])) < generator.random()
        tiles = product_tiles(blocks_of(layout, int(generator.choice([16, 32, 128])), False), transposed, 64)
        heads, rows = tiles.bands[:, 0], tiles.bands[:, 3:]
        cuts = 2 if tiles.cell == 64 else 1
        expected = np.where(layout, layout.cumsum().reshape(layout.shape), 0).repeat(cuts, 1).repeat(cuts, 2)
        expected = expected.mT if transposed else expected
        found = np.zeros_like(expected)
        tile, nth, member = np.nonzero(tiles.slots >= 0)
        band = tiles.band_of[tile]
        np.add.at(
            found, (heads[band], rows[band, member], tiles.columns[tile, nth]), tiles.slots[tile, nth, member] + 1
        )
        assert (found == expected).all()
        assert ((tiles.bands[band, 1] <= tile) & (tile < tiles.bands[band, 2])).all()
        for head in range(len(layout)):
            assert np.sort(rows[heads == head], None)[: expected.shape[1]].tolist() == [*range(expected.shape[1])]
