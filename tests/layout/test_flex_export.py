"""`to_flex` gives FlexAttention the same pairs."""

import numpy as np
import pytest
import torch
from torch.nn.attention.flex_attention import create_mask, flex_attention

import oracle
import reference
from random_specs import Case, random_case
from sweeps import sweep

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")

CASES = {
    "arithmetic mask, offset": Case({"window": {"before": 90, "after": 9, "dilation": 3}}, 150, 300),
    "full blocks beside a ragged edge": Case("causal", 300, heads=2),
    "lookup for each head": Case({"random": {"per_row": 5, "per_head": True}}, 200, heads=2),
    "lookup that all heads share": Case({"neighborhood": {"grid": [15, 20], "size": [5, 5]}}, 300, heads=2),
    "empty rows": Case({"rows": {"every": 3}}, 140, 70),
}


def listed(counts, indices):
    """int [heads, rows, columns]: how often a BlockMask's table names each block."""
    is_listed = torch.arange(indices.shape[-1]) < counts[..., None]
    return torch.zeros_like(indices).scatter_add(-1, indices.long(), is_listed.to(indices.dtype))[0].numpy()


@pytest.mark.parametrize("name", [*CASES, *sweep(range(300, 330))])
def test_the_block_tables_and_the_mask_function_hold_the_allowed_pairs(name, tmp_path):
    """Compiled Flex visits only the listed blocks, and calls the function only on the partial ones."""
    case = CASES.get(name) or random_case(name, tmp_path)
    expected = case.mask()
    heads, queries, keys = expected.shape
    for block in (32, 128):
        flex = case.compile().to_flex("cpu", block=block)
        assert flex.seq_lengths == (queries, keys)
        function = create_mask(flex.mask_mod, 1, heads, queries, keys, device="cpu")[0].numpy()
        np.testing.assert_array_equal(function, expected)

        partial, full = (
            listed(flex.kv_num_blocks, flex.kv_indices),
            listed(flex.full_kv_num_blocks, flex.full_kv_indices),
        )
        padded = np.pad(expected, [(0, 0), (0, -queries % block), (0, -keys % block)])
        assert (partial + full == oracle.any_in_blocks(expected, block, block)).all()
        assert (full == ~oracle.any_in_blocks(~padded, block, block)).all()
        assert (listed(flex.q_num_blocks, flex.q_indices) == partial.swapaxes(1, 2)).all()


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_flex_attention_gives_the_dense_result(case):
    q, k, v = reference.random_inputs(2, case.heads, case.queries, 16, keys=case.keys, dtype=torch.float64)
    expected, _ = reference.dense_attention(q, k, v, torch.from_numpy(case.mask())[None], scale=0.25)
    out = flex_attention(q, k, v, block_mask=case.compile().to_flex("cpu"))
    torch.testing.assert_close(out, expected, rtol=0, atol=1e-12)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["arithmetic mask, offset", "lookup for each head"])
def test_compiled_flex_attention_gives_the_dense_result(name):
    case = CASES[name]
    q, k, v = reference.random_inputs(2, case.heads, case.queries, 64, keys=case.keys, dtype=torch.half, device="cuda")
    out = torch.compile(flex_attention, dynamic=False)(q, k, v, block_mask=case.compile().to_flex("cuda"))
    reference.assert_accurate({"out": out}, q, k, v, case.mask())
