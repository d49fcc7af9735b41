"""Patterns from FlexAttention's mask functions and block masks."""

import pickle
import random

import numpy as np
import pytest
import torch
from torch.nn.attention.flex_attention import BlockMask, and_masks, create_block_mask, create_mask, noop_mask, or_masks

import layoutc as lc
import reference
from benchmarks import cases, masks
from plans import visited_per_allowed
from random_expressions import TorchExpressions
from sweeps import sweep


def pairs_of(mask_mod, queries, keys=None, heads=1):
    return create_mask(mask_mod, 1, heads, queries, keys or queries, "cpu")[0].numpy()


def assert_pairs(pattern, wanted, q_offset=0):
    heads, queries, keys = wanted.shape
    found = lc.compile(pattern, queries, heads, keys, q_offset).token_mask()
    np.testing.assert_array_equal(np.broadcast_to(found, wanted.shape), wanted)


def causal(b, h, i, j):
    return j <= i


@pytest.mark.parametrize("seed", sweep(range(1000), 30))
def test_a_function_allows_what_it_does_in_flex(seed):
    rng = random.Random(seed)
    tokens, heads = rng.randint(61, 300), rng.choice([1, 2])
    mask_mod, first = TorchExpressions(seed).mask_mod(tokens, heads), rng.choice([0, 0, rng.randrange(tokens)])
    assert_pairs(lc.from_mask_mod(mask_mod), pairs_of(mask_mod, tokens, heads=heads)[:, first:], first)


@pytest.mark.parametrize("name", sweep(list(cases.SUITE | cases.EXTRA)[::-1], 3))
def test_a_function_is_planned_as_its_spec_is(name):
    case = cases.CASES[name].resized(4096)
    patterns = lc.from_mask_mod(masks.mask_mod(case, torch.device("cpu"))), case.pattern()
    found, wanted = (visited_per_allowed(lc.compile(pattern, case.tokens, case.heads)) for pattern in patterns)
    assert found <= wanted


def test_flex_s_own_combinators():
    mask_mod = and_masks(or_masks(lambda b, h, i, j: j < 3, lambda b, h, i, j: i - j < 9 + h), causal, noop_mask)
    assert_pairs(lc.from_mask_mod(mask_mod), pairs_of(mask_mod, 70, heads=3))


WEIGHTS = torch.linspace(-1, 1, 10_000).view(2, 5000)


@pytest.mark.parametrize(
    "mask_mod",
    [
        lambda b, h, i, j: (WEIGHTS[h] * 9000).floor()[i - j] % 3 == 0,
        lambda b, h, i, j: torch.isin(3, torch.stack([i, j])),
        lambda b, h, i, j: torch.stack([i, j / 2]).amax() > 9,
    ],
    ids=["computed row", "isin", "mixed dtypes"],
)
def test_vectors_that_a_function_computes(mask_mod):
    wanted = [[[mask_mod(0, h, i, j) for j in torch.arange(20)] for i in torch.arange(20)] for h in range(2)]
    assert_pairs(lc.from_mask_mod(mask_mod), np.array(wanted))


def test_equal_functions_give_equal_patterns():
    assert lc.from_mask_mod(causal) == lc.from_mask_mod(lambda b, h, q, k: k <= q) == lc.where("j <= i")
    assert lc.from_mask_mod(causal) != lc.from_mask_mod(lambda b, h, i, j: j < i)


@pytest.fixture
def ids():
    return torch.arange(100) * 7 % 5


def test_captured_tensors_are_copied(ids):
    def same(b, h, i, j):
        return ids[i] == ids[j]

    pattern, wanted = lc.from_mask_mod(same), pairs_of(same, 100)
    ids.zero_()
    assert_pairs(pattern, wanted)
    assert_pairs(pattern, wanted[:, :70, :70])
    assert pattern != lc.from_mask_mod(same)
    with pytest.raises(
        lc.SpecError, match=r"test_from_flex.py:\d+: same: at 101 tokens, a captured tensor is too small"
    ):
        lc.compile(pattern, 101)


def test_a_length_that_the_tensors_just_cover(target, ids):
    q, k, v = target.inputs(1, 1, 100, 16)
    found = target.attention(q, k, v, lc.from_mask_mod(lambda b, h, i, j: ids[i] == ids[j]))
    reference.assert_accurate({"out": found}, q, k, v, (ids[:, None] == ids).numpy())


def test_it_is_stored_like_any_pattern(ids, tmp_path):
    pattern = lc.from_mask_mod(lambda b, h, i, j: ids[i] / 2 < ids[j]) | lc.matrix(np.eye(100))
    lc.save(pattern, tmp_path / "mask.yaml")
    lc.compile(pattern, 100).save(tmp_path / "mask.layout")
    loaded = lc.load(tmp_path / "mask.yaml")
    assert loaded == lc.loads(lc.dumps(loaded)) == pattern == pickle.loads(pickle.dumps(pattern))
    assert lc.Layout.load(tmp_path / "mask.layout").pattern == pattern
    with pytest.raises(lc.SpecError, match="a mask function that is only in memory"):
        lc.dumps(pattern.parts[0])


@pytest.mark.parametrize(
    "steps",
    [b"[]", b'[["eval", [], null]]', b'[["add", [0, 1], null]]', b'[["const", [], "1"]]', b"[" * 100_000, b"7"],
    ids=lambda steps: steps[:20],
)
def test_a_damaged_function_file_is_refused(steps, tmp_path):
    np.savez(tmp_path / "f.npz", steps=np.frombuffer(steps, np.uint8))
    with pytest.raises(lc.SpecError, match=r"cannot read .*f\.npz"):
        lc.loads(f"pattern: {{where: {{file: '{tmp_path / 'f.npz'}'}}}}")


@pytest.mark.parametrize(
    ("mask_mod", "message"),
    [
        (lambda b, h, i, j: j < i + b, "uses the batch index.*inputs"),
        (lambda b, h, i, j: j <= i and i < 5, "a Python number or condition. Write &"),
        (lambda b, h, i, j: torch.lgamma(i) < j, "cannot trace `lgamma`"),
        (lambda b, h, i, j: torch.rand_like(i / 1) < 0.5, "cannot trace `rand_like`"),
        (lambda b, h, i, j: i.tolist() == j, "cannot trace `tolist`"),
        (lambda b, h, i, j: torch.arange(3) < i, r"one boolean for each pair, got a tensor of shape \[3\]"),
        (lambda b, h, i, j: torch.where(j <= i, 0.0, -torch.inf), "got torch.float32. Compare it: an additive mask"),
        (lambda b, h, i, j: None, "one boolean for each pair, got NoneType"),
    ],
)
def test_what_is_refused_is_named_with_its_line(mask_mod, message):
    with pytest.raises(lc.SpecError, match=message) as caught:
        lc.from_mask_mod(mask_mod)
    assert (caught.value.file, caught.value.line) == (__file__, mask_mod.__code__.co_firstlineno)


@pytest.mark.parametrize(("batch", "block", "keys"), [(None, 16, 50), (2, 16, 40), (None, (16, 8), 50)])
def test_a_block_mask_made_from_a_function(batch, block, keys):
    def allows(b, h, i, j):
        return (j <= i) & (i - j < 5 + 9 * h)

    pattern = lc.from_flex(create_block_mask(allows, batch, 2, 40, keys, "cpu", block))
    assert_pairs(pattern, pairs_of(allows, 40, keys, 2), q_offset=None)
    assert keys != 40 or pattern == lc.from_mask_mod(allows)


def test_full_blocks_ignore_the_function_and_unlisted_ones_are_empty():
    counts, columns = torch.tensor([[[1, 1]]]).int(), torch.tensor([[[[0, 1], [1, 0]]]]).int()
    mask = BlockMask.from_kv_blocks(counts, columns, counts * torch.tensor([1, 0]).int(), columns.flip(3), 16, causal)
    corner = np.tri(16, dtype=bool)
    assert_pairs(lc.from_flex(mask), np.block([[corner, np.ones_like(corner)], [np.zeros_like(corner), corner]])[None])


def test_blocks_that_differ_within_the_batch_are_refused():
    mask = BlockMask.from_kv_blocks(torch.ones(2, 1, 1).int(), torch.tensor([[0, 1], [1, 0]]).int().view(2, 1, 1, 2))
    with pytest.raises(lc.SpecError, match=r"differ between the rows of the batch.*inputs"):
        lc.from_flex(mask)
